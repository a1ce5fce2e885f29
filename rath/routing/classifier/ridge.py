"""The classifier's arithmetic, kept apart so that `import rath.routing` needs no numpy."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import attrs
import numpy as np
from numpy.typing import NDArray

from rath.errors import ConfigError

Floats = NDArray[np.floating[Any]]
Ints = NDArray[np.intp]

_SHARPNESS = 2.0  # `guess` uses it too, so saved classifiers depend on it.
_LEAST_SPREAD = 0.01
_RIDGE = 0.1
_NONE_SHARE = 0.2  # Of real requests. Its share of the examples says only what was easy to write.
_PRIOR = 0.02  # Keeps the confidence short of certain when no left-out example was missed.
_MAX_CENTRES = 3500  # The fit inverts a matrix with a row and a column for each.
_MAX_TRIALS = 5000  # More left-out examples than this tell nothing new.
_CHUNK = 2000
_SUREST = 1 - 1e-6  # So that a threshold of 1 lets no guess through.


def _unit(vectors: Floats) -> Floats:
    return np.asarray(vectors / np.linalg.norm(vectors, axis=1, keepdims=True).clip(1e-12))


@attrs.frozen(eq=False)
class Ridge:
    """Kernel ridge regression, calibrated on the score that each example gets when left out.

    Attributes:
        centres: The examples' vectors, or a sample of them.
        weights: A row for each centre, and a column for each class.
        means: The direction of each class's mean vector.
        none: For each class, 1 if it is "none" and else 0.
        scales: The kernel's sharpness, then the scale of each of `_features`.
        trials: For each left-out example, the confidence, 1 if it was right, and its weight.
    """

    centres: Floats
    weights: Floats
    means: Floats
    none: Floats
    scales: Floats
    trials: Floats

    @classmethod
    def fit(cls, vectors: Floats, labels: Sequence[int], *, routes: int, examples: int) -> Ridge:
        """Classes below `routes` are routes, and the class `routes`, if it occurs, is "none".

        Rows after the first `examples` are hints: they teach, but are not like real requests.
        """
        classes, rng = np.array(labels), np.random.default_rng(0)
        # Encoders differ in how far apart they put unrelated texts.
        spread = 1 - float(np.square(vectors.mean(axis=0)).sum())
        sharpness = _SHARPNESS / max(spread, _LEAST_SPREAD)
        tried = rng.permutation(examples)[:_MAX_TRIALS]
        solve = _exact if len(vectors) <= _MAX_CENTRES else _sampled
        centres, weights, left_out = solve(vectors, classes, tried, sharpness)

        none = np.arange(weights.shape[1]) == routes
        truth = classes[tried]
        importance = np.ones(len(tried))
        if 0 < (share := (truth == routes).mean()) < 1:
            importance = np.where(none[truth], _NONE_SHARE / share, (1 - _NONE_SHARE) / (1 - share))
        sums = np.zeros((len(none), vectors.shape[1]), np.float32)
        np.add.at(sums, classes, vectors)
        means, rows = _unit(sums), vectors[tried]
        nearness = rows @ means.T
        nearness[np.arange(len(tried)), truth] = (rows * _unit(sums[truth] - rows)).sum(axis=1)
        features = _features(left_out, nearness, none, sharpness)
        scales = _calibrate(features, np.eye(len(none))[truth], importance)
        chances = _softmax(features @ scales)
        chosen = _choose(left_out, chances, none)
        trials = np.stack([chances[np.arange(len(tried)), chosen], chosen == truth, importance], 1)
        parts = (centres, weights, means, none, [sharpness, *scales], trials)
        return cls(*(np.ascontiguousarray(part, np.float32) for part in parts))

    def is_sound(self, routes: int, width: int) -> bool:
        """Whether `fit` could have made it, so that no guess can overflow or be NaN."""
        parts = attrs.astuple(self, recurse=False)
        centres, classes, trials = len(self.centres), len(self.none), len(self.trials)
        shapes = (
            (centres, width),
            (centres, classes),
            (classes, width),
            (classes,),
            (4,),
            (trials, 3),
        )
        return bool(
            tuple(part.shape for part in parts) == shapes
            and all(part.size and np.abs(part).max() < 1e12 for part in parts)
            and routes > 0
            and self.none.tolist() in ([0] * routes, [0] * routes + [1])
            and np.square(self.centres).sum(axis=1).max() < 1.01
            and 0 < self.scales[0] <= _SHARPNESS / _LEAST_SPREAD
            and self.trials.min() >= 0
            and self.trials[:, 2].min() > 0
        )

    def guess(self, vector: Floats) -> tuple[int, list[float]]:
        """The chosen class and the probability of each, for a matrix of one row."""
        if vector.shape[1] != self.centres.shape[1]:
            raise ConfigError("The encoder's vectors have changed their length since the fit.")
        # `einsum` stays on this thread. Waking the threads of BLAS can take longer than the sum.
        cosines = np.einsum("cd,d->c", self.centres, vector[0])
        scores = np.einsum("c,ck->k", np.exp(self.scales[0] * (cosines - 1)), self.weights)
        nearness = np.einsum("kd,d->k", self.means, vector[0])
        features = _features(scores[None], nearness[None], self.none, float(self.scales[0]))
        chances = _softmax(features @ self.scales[1:])
        chosen = int(_choose(scores[None], chances, self.none)[0])
        return chosen, [min(float(chance), _SUREST) for chance in chances[0]]

    def threshold(self, accuracy: float) -> float:
        """The lowest confidence from which on the left-out examples reach this accuracy."""
        confidence, right, weight = self.trials[np.argsort(-self.trials[:, 0])].astype(float).T
        total = weight.cumsum()
        share, count = (right * weight).cumsum() / total, total**2 / (weight**2).cumsum()
        # As if one more had been wrong, because the best-looking cut is partly luck.
        enough = share - 1 / count >= accuracy
        enough[:-1] &= confidence[:-1] > confidence[1:]  # No cut can part equal confidences.
        return min(float(confidence[enough][-1]), _SUREST) if enough.any() else 1.0


def _kernel(rows: Floats, columns: Floats, sharpness: float) -> Floats:
    return np.asarray(np.exp(sharpness * ((rows @ columns.T).astype(float) - 1)))


def _exact(vectors: Floats, classes: Ints, tried: Ints, sharpness: float) -> tuple[Floats, ...]:
    """The centres, their weights, and the scores of each `tried` row when it is left out."""
    targets = np.eye(classes.max() + 1)[classes]
    gram = _kernel(vectors, vectors, sharpness)
    gram[np.diag_indices_from(gram)] += _RIDGE
    inverse = np.linalg.inv(gram)
    weights = inverse @ targets
    return vectors, weights, (targets - weights / inverse.diagonal()[:, None])[tried]


def _sampled(vectors: Floats, classes: Ints, tried: Ints, sharpness: float) -> tuple[Floats, ...]:
    """Like `_exact`, in linear time: all rows teach, but only some are centres (Nystrom)."""
    rng, turn = np.random.default_rng(0), np.empty(len(classes))
    for each in np.unique(classes):  # The classes take turns, so that a rare one is not missed.
        turn[classes == each] = rng.permutation(int((classes == each).sum()))
    centres = vectors[np.argsort(turn, kind="stable")[:_MAX_CENTRES]]
    one_hot = np.eye(classes.max() + 1)
    gram = _RIDGE * _kernel(centres, centres, sharpness)
    gram[np.diag_indices_from(gram)] += 1e-4  # Two centres may be the same.
    sums = np.zeros((len(centres), len(one_hot)))
    for at in range(0, len(vectors), _CHUNK):
        rows = _kernel(vectors[at : at + _CHUNK], centres, sharpness)
        gram += rows.T @ rows
        sums += rows.T @ one_hot[classes[at : at + _CHUNK]]
    inverse = np.linalg.inv(gram)
    weights, left_out = inverse @ sums, []
    for at in range(0, len(tried), _CHUNK):
        some = tried[at : at + _CHUNK]
        rows = _kernel(vectors[some], centres, sharpness)
        leverage = np.einsum("nc,nc->n", rows @ inverse, rows)[:, None]
        left_out.append((rows @ weights - leverage * one_hot[classes[some]]) / (1 - leverage))
    return centres, weights, np.concatenate(left_out)


def _features(scores: Floats, nearness: Floats, none: NDArray[Any], sharpness: float) -> Floats:
    """For each class: its score, an offset if it is "none", and else how near its mean is.

    The scores of all but the best few classes are noise around 0. The means rank those.
    """
    near = np.where(none, 0, (nearness - 1) * sharpness / _SHARPNESS)
    return np.stack([scores, np.broadcast_to(none, scores.shape), near], axis=-1, dtype=float)


def _choose(scores: Floats, chances: Floats, none: NDArray[Any]) -> Ints:
    """The class "none" if it is the likeliest, or else the route with the best score.

    Between two close routes, the score alone is right more often than its blend with the means.
    """
    likeliest = chances.argmax(axis=1)
    route = np.where(none, -np.inf, scores).argmax(axis=1)
    return np.asarray(np.where(none[likeliest], likeliest, route), np.intp)


def _softmax(logits: Floats) -> Floats:
    powers = np.exp(logits - logits.max(axis=1, keepdims=True))
    return np.asarray(powers / powers.sum(axis=1, keepdims=True))


def _calibrate(features: Floats, targets: Floats, importance: Floats) -> Floats:
    """The scales under which `softmax(features @ scales)` best predicts the targets (Newton)."""

    def loss(scales: Floats) -> float:
        right = (_softmax(features @ scales) * targets).sum(axis=1).clip(1e-300)
        return float(_PRIOR * scales @ scales / 2 - importance @ np.log(right))

    scales: Floats = np.zeros(features.shape[2])
    for _ in range(50):
        chances = _softmax(features @ scales)
        centred = features - np.einsum("nc,ncf->nf", chances, features)[:, None]
        slope = _PRIOR * scales - np.einsum("n,nc,ncf->f", importance, targets, centred)
        flat = centred.reshape(-1, len(scales))
        curve = flat.T @ (flat * (importance[:, None] * chances).reshape(-1, 1))
        step = np.linalg.solve(curve + _PRIOR * np.eye(len(scales)), slope)
        before = loss(scales)
        while loss(scales - step) > before:
            step /= 2
        scales = scales - step
        if np.abs(step).max() < 1e-3:
            break
    # With one example a route, left-out scores point the wrong way. Keep the order, and be unsure.
    if scales[0] + scales[2] < 1:
        scales[0], scales[2] = 1, 0
    return scales
