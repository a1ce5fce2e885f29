"""A classifier's fitted parameters, and prediction with them."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

import attrs
import numpy as np

from rath.routing.classifier import confidence, languages
from rath.routing.classifier.cues import Cues
from rath.routing.classifier.followup import MAX_TURNS, FollowUpModel, LaterTurns
from rath.routing.classifier.kernel import Floats, Ints
from rath.routing.classifier.lessons import Lesson, Lessons
from rath.routing.classifier.ridge import Readings, Ridge, example_importance
from rath.routing.conversation import Exchange

_STREAK = 4  # In a conversation, a missed change of subject also costs the turns after it.

Embed = Callable[[Sequence[str]], Floats]
Ranking = tuple[str | None, float, list[str]]
"""A label, the confidence in it, and all routes with the likeliest first."""


@attrs.frozen(eq=False)
class Model:
    """The fitted parameters of a classifier.

    Attributes:
        ridge: Gives the route of a text.
        follow_ups: Gives the route of a later turn, if conversations were learnt from.
        trials: For each left-out request: the confidence, 1 if it was right, and its weight.
        untested: Whether the trials are examples, which are easier than real requests.
        corrections: The class of each corrected request, by its fingerprint.
    """

    labels: tuple[str, ...]
    ridge: Ridge
    follow_ups: FollowUpModel | None
    trials: Floats
    untested: bool
    corrections: Mapping[str, int]

    @classmethod
    def fit(cls, lessons: Lessons, embed: Embed, cues: Callable[[], Cues]) -> Model:
        """Learn from the lessons. `cues` is called only if they hold conversations."""
        labels, requests = lessons.labels, lessons.requests
        columns = {label: column for column, label in enumerate((*labels, None))}
        rows = [*((lesson.text, lesson.label) for lesson in requests), *lessons.hints]
        classes = [columns[label] for _, label in rows]
        vectors = embed([text for text, _ in rows])
        foreign = languages.unreadable(embed(languages.SENTENCES))
        ridge, tried, left_out = Ridge.fit(requests, vectors, classes, foreign, len(labels))

        lessons_tried, truth = [requests[row] for row in tried], np.array(classes)[tried]
        trials = _trials(lessons_tried, left_out.chosen == truth, left_out.confidence)
        untested = not lessons.turns and all(lesson.source is None for lesson in requests)
        if untested:
            trials[:, 2] = example_importance(truth == len(labels))
        else:
            trials = trials[[bool(n.source) and not n.last for n in lessons_tried]]
        corrections = {key: columns[label] for key, label in lessons.corrections.items()}
        model = cls(labels, ridge, None, trials, untested, corrections)
        if not (turns := lessons.turns[-MAX_TURNS:]):
            return model

        pairs = [(turn.text, turn.last) for turn in turns if turn.last]
        now = embed([turn.text for turn in turns])
        alone = ridge.read(now)
        # A change of subject is also a training row of the ridge, so use its leave-one-out scores.
        places = {lesson.text: place for place, lesson in enumerate(lessons_tried)}
        own = [row for row, turn in enumerate(turns) if not turn.stays and turn.text in places]
        for field in attrs.fields(Readings):
            replacements = getattr(left_out, field.name)[[places[turns[row].text] for row in own]]
            getattr(alone, field.name)[own] = replacements
        before = embed([_context(*pair) for pair in pairs])
        later = model._later(pairs, now, before, alone, cues())
        truth = np.array([columns[turn.label] for turn in turns])
        follow_ups, chosen, sure = FollowUpModel.fit(turns, later, truth)
        trials = np.concatenate([trials, _trials(turns, chosen == truth, sure)])
        return attrs.evolve(model, follow_ups=follow_ups, trials=trials)

    def threshold(self, accuracy: float) -> float:
        """Return the lowest confidence at which predictions reach this accuracy."""
        least = confidence.threshold(self.trials, accuracy, _STREAK if self.follow_ups else 1)
        # Examples do not show how many real requests fall near the threshold, so each prediction
        # must itself be that confident.
        return max(least, float(accuracy)) if self.untested else least

    def first_turn(self, text: str, embed: Embed) -> Ranking:
        """The guess at a request that opens a conversation."""
        alone = self.ridge.read(embed([text]))
        label = (*self.labels, None)[alone.chosen[0]]
        return self._ranking(label, alone.confidence, alone.chances)

    def later_turn(
        self, text: str, last: Exchange, certainty: float, embed: Embed, cues: Cues
    ) -> Ranking:
        """The guess at a later turn. `certainty` is the probability that `last.route` is right."""
        # One at a time, because a batch pads the shorter text to the length of the longer.
        now, before = embed([text]), embed([_context(text, last)])
        later = self._later([(text, last)], now, before, self.ridge.read(now), cues)
        if self.follow_ups is None:
            chances, (chosen, sure) = later.chances, later.by_cues(certainty)
        else:
            chances = self.follow_ups.chances(later)
            chosen, sure = later.by_chances(chances, certainty)
        return self._ranking((*self.labels, None, last.route)[chosen[0]], sure, chances)

    def _later(
        self,
        turns: Sequence[tuple[str, Exchange]],
        now: Floats,
        before: Floats,
        alone: Readings,
        cues: Cues,
    ) -> LaterTurns:
        columns = {label: column for column, label in enumerate((*self.labels, None))}
        last: Ints = np.array([columns.get(last.route, len(columns)) for _, last in turns])
        stays = cues.stays(cues.signs(turns, now, before, alone, len(self.labels)))
        return LaterTurns(now, before, alone, last, stays, len(columns) + 1)

    def _ranking(self, label: str | None, sure: Floats, chances: Floats) -> Ranking:
        order = np.argsort(-chances[0, : len(self.labels)], kind="stable")
        return label, min(float(sure[0]), confidence.SUREST), [self.labels[n] for n in order]


def _context(text: str, last: Exchange) -> str:
    return last.text or text


def _trials(lessons: Sequence[Lesson], right: Floats, sure: Floats) -> Floats:
    return np.stack([sure, right, [lesson.weight for lesson in lessons]], axis=1, dtype=np.float32)
