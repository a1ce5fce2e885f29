"""The model that predicts a text's route, with a calibrated confidence."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import attrs
import numpy as np
from numpy.typing import NDArray

from rath.errors import ConfigError
from rath.routing.classifier import confidence, kernel
from rath.routing.classifier.kernel import SHARPNESS, Floats, Ints, unit
from rath.routing.classifier.lessons import Lesson

# The assumed share of real requests that fit no route. Their share of the examples is arbitrary.
_NONE_SHARE = 0.2
_PRIOR = 0.02  # Keeps the confidence below 1 even if cross-validation finds no errors.
_MAX_TRIALS = 5000  # More left-out requests than this tell nothing new.
_EXAMPLES_WORTH = 30  # In calibration, all examples together count as this much traffic.
_CORRECTION_TRUST, _EXAMPLE_TRUST = 20.0, 0.3  # Other traffic has a trust of 1.
# As the score for "unreadable" rises through this range, the confidence falls to 0.
_FOREIGN = (0.04, 0.15)
_PLAIN_SCORE = 0.8
_MAX_READABLE = 1000  # Enough centres to represent the readable languages.


@attrs.frozen(eq=False)
class Readings:
    """The model's predictions for some texts, with a row for each.

    Attributes:
        scores: The regression's score for each class.
        chances: The probability of each class, if the text is like the known ones.
        chosen: The class that it picks.
        familiar: How like the known texts it is, from 0 to 1.
        readable: 1, or less if it seems to be in a language that the encoder cannot read.
    """

    scores: Floats
    chances: Floats
    chosen: Ints
    familiar: Floats
    readable: Floats

    @property
    def chance(self) -> Floats:
        """The probability of the chosen class, if the text is like the known ones."""
        return self.chances[np.arange(len(self.chosen)), self.chosen]

    @property
    def confidence(self) -> Floats:
        """The probability that the chosen class is right."""
        return self.chance * self.familiar * self.readable


@attrs.frozen(eq=False)
class Ridge:
    """Kernel ridge regression, calibrated on the score that each request gets when left out.

    Attributes:
        centres: The requests' vectors, or a sample of them.
        weights: A row for each centre. A column for each class, and a last one for "unreadable".
        means: The direction of each class's mean vector.
        none: For each class, 1 if it is "none" and else 0.
        scales: The kernel's sharpness, the bar for familiarity, and a scale for each feature.
    """

    centres: Floats
    weights: Floats
    means: Floats
    none: Floats
    scales: Floats

    @classmethod
    def fit(
        cls,
        lessons: Sequence[Lesson],
        vectors: Floats,
        labels: Sequence[int],
        foreign: Floats,
        routes: int,
    ) -> tuple[Ridge, Ints, Readings]:
        """Return the model, the lessons that were cross-validated, and their left-out predictions.

        Args:
            lessons: The labelled requests, which are the first rows. The remaining rows are route
                names, which do not resemble real requests.
            vectors: A vector for each row.
            labels: Each row's class. The class `routes`, if it occurs, is "none".
            foreign: The vectors of texts that the encoder cannot read.
            routes: The number of routes.
        """
        classes, sharpness = np.array(labels), kernel.sharpness_for(vectors)
        none = np.arange(classes.max() + 1) == routes
        real = np.array([lesson.source is not None for lesson in lessons])
        order = np.random.default_rng(0).permutation(len(lessons))
        tried = np.r_[order[real[order]][:_MAX_TRIALS], order[~real[order]][:_MAX_TRIALS]]
        trust = np.r_[trust_in(lessons), np.ones(len(vectors) - len(lessons))]
        centres, weights, left_out = kernel.fit_classes(vectors, classes, trust, tried, sharpness)
        centres, weights = _with_foreign(centres, weights, foreign, sharpness)
        left_out = widened(left_out, len(none) + 1)

        truth, rows, real = classes[tried], vectors[tried], real[tried]
        sums = np.zeros((len(none), vectors.shape[1]), np.float32)
        np.add.at(sums, classes, vectors)
        means = unit(sums)
        nearness = rows @ means.T
        nearness[np.arange(len(tried)), truth] = (rows * unit(sums[truth] - rows)).sum(axis=1)
        scales = _scales(_features(left_out[:, :-1], nearness, none, sharpness), truth, none, real)
        best = left_out[:, :-1].max(axis=1)
        bar = confidence.bar_from_examples(best)
        parts = (centres, weights, means, none, [sharpness, bar, *scales])
        model = cls(*(np.ascontiguousarray(part, np.float32) for part in parts))
        if real.any():
            first = model._readings(left_out[real], nearness[real])
            right = first.chosen == truth[real]
            model.scales[1] = confidence.bar_from_traffic(best[real], first.chance, right, bar)
        return model, tried, model._readings(left_out, nearness)

    def read(self, vectors: Floats) -> Readings:
        """What it makes of the texts with these vectors."""
        if vectors.shape[1] != self.centres.shape[1]:
            raise ConfigError("The encoder's vectors have changed their length since the fit.")
        scores = kernel.scores_of(vectors, self.centres, self.weights, float(self.scales[0]))
        return self._readings(scores, np.einsum("kd,nd->nk", self.means, vectors))

    def _readings(self, columns: Floats, nearness: Floats) -> Readings:
        scores, foreign = columns[:, :-1].astype(float), columns[:, -1]
        features = _features(scores, nearness, self.none, float(self.scales[0]))
        chances = confidence.softmax(features @ self.scales[2:])
        # Between two close routes, the score alone is right more often than its blend with the
        # means. So the probabilities only decide between "none" and the route with the best score.
        likeliest = chances.argmax(axis=1)
        route = np.where(self.none, -np.inf, scores).argmax(axis=1)
        chosen = np.where(self.none[likeliest], likeliest, route)
        # One example of "none" cannot be calibrated, but a text just like it still belongs there.
        chosen = np.where(scores.max(axis=1) > _PLAIN_SCORE, scores.argmax(axis=1), chosen)
        familiar = confidence.familiarity(scores.max(axis=1), float(self.scales[1]))
        return Readings(scores, chances, chosen, familiar, np.interp(foreign, _FOREIGN, (1, 0)))


def trust_in(lessons: Sequence[Lesson]) -> Floats:
    """How much each lesson counts in a regression. A correction outweighs its near neighbours."""
    example = _EXAMPLE_TRUST if any(lesson.source for lesson in lessons) else 1.0
    trust = {None: example, "correction": _CORRECTION_TRUST}
    return np.array([trust.get(lesson.source, 1.0) for lesson in lessons])


def widened(matrix: Floats, columns: int) -> Floats:
    """The matrix with columns of zeros added, up to this many."""
    return np.pad(matrix, ((0, 0), (0, columns - matrix.shape[1])))


def example_importance(is_none: NDArray[np.bool_]) -> Floats:
    """Weights for examples, under which "none" has its assumed share of real requests."""
    if not 0 < (share := is_none.sum() / max(len(is_none), 1)) < 1:
        return np.ones(len(is_none))
    return np.asarray(np.where(is_none, _NONE_SHARE / share, (1 - _NONE_SHARE) / (1 - share)))


def _with_foreign(
    centres: Floats, weights: Floats, foreign: Floats, sharpness: float
) -> tuple[Floats, Floats]:
    """The centres and weights with a column for "unreadable", which changes no other score.

    The known requests count as readable, so a desk whose examples are German keeps its confidence.
    """
    weights = np.pad(weights, ((0, len(foreign)), (0, 1)))
    if len(foreign):
        own = np.random.default_rng(0).permutation(len(centres))[:_MAX_READABLE]
        rows = np.r_[own, len(centres) + np.arange(len(foreign))]
        is_foreign, centres = (rows >= len(centres)).astype(float), np.r_[centres, foreign]
        weights[rows, -1] = kernel.fit_contrast(centres[rows], is_foreign, sharpness)
    return centres, weights


def _features(scores: Floats, nearness: Floats, none: NDArray[Any], sharpness: float) -> Floats:
    """For each class: its score, how near its mean is, and for "none" an offset and a slope.

    The scores of all but the best few classes are noise around 0. The means rank those.
    """
    near = np.where(none, 0, (nearness - 1) * sharpness / SHARPNESS)
    offset = np.broadcast_to(none, scores.shape)
    return np.stack([scores, offset, near, scores * none], axis=-1, dtype=float)


def _scales(features: Floats, truth: Ints, none: NDArray[Any], real: NDArray[np.bool_]) -> Floats:
    """The scale of each feature. `real` marks the rows that are traffic."""
    importance = np.ones(len(truth))
    importance[~real] = example_importance(none[truth[~real]])
    if real.any():
        importance[~real] *= min(1, _EXAMPLES_WORTH / max((~real).sum(), 1))
    else:  # Written examples of "none" are too unlike real ones to give it a slope of its own.
        features[..., 3] = 0
    scales = confidence.calibrate(features, truth, importance, _PRIOR)
    # With one example for each route, leave-one-out scores are misleading. Keep the ranking, but
    # lower the confidence.
    if scales[0] + scales[2] < 1:
        scales[0], scales[2] = 1, 0
    scales[3] = max(scales[3], -scales[0])  # The same holds for one example of "none".
    return scales
