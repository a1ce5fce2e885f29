"""Routing a later turn of a conversation: stay with the previous route, or switch.

The classes are the routes, then "none", then one class for any workflow that has no examples. A
conversation can stay with that last class, but never switch to it.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import attrs
import numpy as np

from rath.routing.classifier import confidence, kernel
from rath.routing.classifier.kernel import Floats, Ints
from rath.routing.classifier.lessons import Lesson
from rath.routing.classifier.ridge import Readings, trust_in, widened
from rath.routing.conversation import CONTEXT

MAX_TURNS = 2500  # A fit inverts a matrix of this size, and a prediction reads every row.
_TURN_SHARE = 0.7  # The turn's share of a joint vector. The previous exchange has the rest.
_PRIOR = 0.3  # With few conversations, this keeps the fit close to the cues' prediction.
_MISROUTED = 0.03  # The share of turns whose history is assumed to name the wrong route.


@attrs.frozen(eq=False)
class LaterTurns:
    """The features of some later turns, with a row for each.

    Attributes:
        now: The vector of its text.
        before: The vector of the exchange before it.
        alone: What the classifier makes of its text alone.
        last: The class that answered the previous turn.
        stays: The probability that it is a follow-up, by its form.
        classes: The number of classes.
    """

    now: Floats
    before: Floats
    alone: Readings
    last: Ints
    stays: Floats
    classes: int

    @property
    def joint(self) -> Floats:
        """One unit vector for the text and the exchange before it."""
        parts = self.now * _TURN_SHARE**0.5, self.before * (1 - _TURN_SHARE) ** 0.5
        return np.concatenate(parts, axis=1)

    @property
    def previous(self) -> Floats:
        """The previous turn's class, one-hot encoded."""
        return np.asarray(np.arange(self.classes) == self.last[:, None], float)

    @property
    def chances(self) -> Floats:
        """The probability of each class, by the cues and the text alone."""
        stays = self.stays[:, None]
        return stays * self.previous + (1 - stays) * widened(self.alone.chances, self.classes)

    def only(self, row: int) -> LaterTurns:
        """One of the turns."""
        alone = Readings(*(part[[row]] for part in attrs.astuple(self.alone, recurse=False)))
        now, before, stays = (part[[row]] for part in (self.now, self.before, self.stays))
        return LaterTurns(now, before, alone, self.last[[row]], stays, self.classes)

    def by_cues(self, certainty: float) -> tuple[Ints, Floats]:
        """The chosen class and the confidence, when no conversations were learnt from.

        `certainty` is the probability that `last` really answered the previous turn.
        """
        alone, agrees = self.alone, self.alone.chosen == self.last
        stay = agrees | (self.stays > (1 - self.stays) * alone.chance)
        by_text = (1 - self.stays) * alone.chance * alone.familiar
        sure = np.where(stay, self.stays * certainty + agrees * by_text, by_text)
        return np.where(stay, self.last, alone.chosen), sure * alone.readable

    def by_chances(self, chances: Floats, certainty: float) -> tuple[Ints, Floats]:
        """Like `by_cues`, from the probabilities that `FollowUpModel` gave."""
        chosen = chances.argmax(axis=1)
        # A follow-up need not resemble any example, but a change of subject must.
        doubt = np.where(chosen == self.last, certainty, self.alone.familiar)
        return chosen, chances.max(axis=1) * doubt * self.alone.readable


@attrs.frozen(eq=False)
class FollowUpModel:
    """A model of when conversations stay with a route or switch, fitted on real traffic.

    Attributes:
        centres: The joint vector of each turn.
        weights: A row for each centre. A column for each class, and a last one for "it switched".
        switches: How often a conversation went from each class to each other one.
        scales: The kernel's sharpness, and a scale for each feature.
    """

    centres: Floats
    weights: Floats
    switches: Floats
    scales: Floats

    @classmethod
    def fit(
        cls, lessons: Sequence[Lesson], turns: LaterTurns, truth: Ints
    ) -> tuple[FollowUpModel, Ints, Floats]:
        """The model, and each turn's guess and confidence when its conversation is left out."""
        numbers: dict[str, int] = {}
        groups = np.array([numbers.setdefault(n.conversation, len(numbers)) for n in lessons])
        joint, right = turns.joint, np.eye(turns.classes)[truth]
        sharpness, switched = kernel.sharpness_for(joint), truth != turns.last
        targets = np.c_[right, switched]
        weights, left_out = kernel.fit_groups(joint, targets, trust_in(lessons), groups, sharpness)
        moves = right * switched[:, None]
        switches = turns.previous.T @ moves
        base, features = _evidence(turns, left_out, switches[turns.last] - moves)

        # Labelled histories are correct, but a router's own history can hold mistakes. Training on
        # copies with a wrong previous route teaches the model to recover instead of repeating them.
        misrouted = attrs.evolve(turns, last=np.random.default_rng(0).permutation(turns.last))
        other_base, other_features = _evidence(misrouted, left_out, switches[misrouted.last])
        scales = confidence.calibrate(
            np.concatenate([features, other_features]),
            np.tile(truth, 2),
            np.repeat([1, _MISROUTED], len(truth)),
            _PRIOR,
            np.concatenate([base, other_base]),
        )
        parts = (joint, weights, switches, [sharpness, *scales])
        model = cls(*(np.ascontiguousarray(part, np.float32) for part in parts))
        chances = confidence.softmax(base + features @ scales)

        # A mistake also costs the turns after it, and a threshold must allow for that.
        believed = turns.last.copy()
        for row, earlier in _predecessors(lessons):
            if (last := chances[earlier].argmax()) != turns.last[row]:
                turn = attrs.evolve(turns.only(row), last=np.array([last]))
                base, features = _evidence(turn, left_out[[row]], switches[turn.last])
                chances[row] = confidence.softmax(base + features @ scales)[0]
                believed[row] = last
        return model, *attrs.evolve(turns, last=believed).by_chances(chances, 1.0)

    def chances(self, turns: LaterTurns) -> Floats:
        """The probability of each class."""
        scores = kernel.scores_of(turns.joint, self.centres, self.weights, float(self.scales[0]))
        base, features = _evidence(turns, scores, self.switches[turns.last])
        return confidence.softmax(base + features @ self.scales[1:])


def _predecessors(lessons: Sequence[Lesson]) -> Iterator[tuple[int, int]]:
    """The row of each turn, with that of the turn before it if that is a lesson too."""
    rows: dict[tuple[str, str], int] = {}
    for row, lesson in enumerate(lessons):
        before = lesson.conversation, lesson.last.request if lesson.last else ""
        if before in rows:
            yield row, rows[before]
        rows[lesson.conversation, lesson.text[:CONTEXT]] = row


def _evidence(turns: LaterTurns, scores: Floats, switches: Floats) -> tuple[Floats, Floats]:
    """For each class: its log probability by the cues, and the features that adjust that."""
    previous, by_cues = turns.previous, np.log(turns.chances.clip(1e-4))
    possible = np.maximum(previous, widened(np.ones_like(turns.alone.scores), turns.classes))
    usual = (switches + 0.5) / (switches + 0.5).mean(axis=1, keepdims=True)
    features = (
        by_cues,
        widened(turns.alone.scores, turns.classes),
        scores[:, :-1],
        previous,
        previous * scores[:, -1:],
        (1 - previous) * np.log(usual),
    )
    return np.where(possible, by_cues, -1e4), np.stack(features, axis=-1, dtype=float)
