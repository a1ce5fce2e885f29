"""Kernel ridge regression, with leave-one-out scores."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.floating[Any]]
Ints = NDArray[np.intp]

SHARPNESS = 2.0  # Guesses use it too, so saved classifiers depend on it.
_LEAST_SPREAD = 0.01
_RIDGE = 0.1
_MAX_CENTRES = 3500  # The fit inverts a matrix with a row and a column for each.
_CHUNK = 2000


def unit(vectors: Floats) -> Floats:
    """Each row, scaled to length 1."""
    return np.asarray(vectors / np.linalg.norm(vectors, axis=1, keepdims=True).clip(1e-12))


def sharpness_for(vectors: Floats) -> float:
    """The kernel's sharpness. Encoders differ in how far apart they put unrelated texts."""
    spread = 1 - float(np.square(vectors.mean(axis=0)).sum())
    return SHARPNESS / max(spread, _LEAST_SPREAD)


def scores_of(rows: Floats, centres: Floats, weights: Floats, sharpness: float) -> Floats:
    """What a fitted regression gives for these rows."""
    if len(rows) > 1:
        return np.asarray(_kernel(rows, centres, sharpness) @ weights)
    # `einsum` stays on this thread. Waking the threads of BLAS can take longer than the sum.
    cosines = np.einsum("cd,d->c", centres, rows[0])
    return np.asarray(np.einsum("c,ck->k", np.exp(sharpness * (cosines - 1)), weights)[None])


def fit_classes(
    vectors: Floats, classes: Ints, trust: Floats, tried: Ints, sharpness: float
) -> tuple[Floats, Floats, Floats]:
    """The centres, their weights for each class, and the left-out scores of the `tried` rows.

    A row with a `trust` of 10 counts as much as ten copies of it.
    """
    if len(vectors) > _MAX_CENTRES:
        return _sampled(vectors, classes, trust, tried, sharpness)
    targets = np.eye(classes.max() + 1)[classes]
    inverse = _inverse(vectors, trust, sharpness)
    weights = inverse @ targets
    return vectors, weights, (targets - weights / inverse.diagonal()[:, None])[tried]


def fit_contrast(vectors: Floats, targets: Floats, sharpness: float) -> Floats:
    """The weights of all rows. They sum to 0, so a text that is far from all rows scores 0."""
    inverse = _inverse(vectors, np.ones(len(vectors)), sharpness)
    weights, shift = inverse @ targets, inverse.sum(axis=1)
    return np.asarray(weights - shift * weights.sum() / shift.sum())


def fit_groups(
    vectors: Floats, targets: Floats, trust: Floats, groups: Ints, sharpness: float
) -> tuple[Floats, Floats]:
    """The weights of all rows, and the scores of each row when its whole group is left out."""
    inverse = _inverse(vectors, trust, sharpness)
    weights, left_out = inverse @ targets, targets.astype(float)
    for group in np.unique(groups):
        rows = np.flatnonzero(groups == group)
        left_out[rows] -= np.linalg.solve(inverse[np.ix_(rows, rows)], weights[rows])
    return weights, left_out


def _kernel(rows: Floats, columns: Floats, sharpness: float) -> Floats:
    return np.asarray(np.exp(sharpness * ((rows @ columns.T).astype(float) - 1)))


def _inverse(vectors: Floats, trust: Floats, sharpness: float) -> Floats:
    gram = _kernel(vectors, vectors, sharpness)
    gram[np.diag_indices_from(gram)] += _RIDGE / trust
    return np.linalg.inv(gram)


def _sampled(
    vectors: Floats, classes: Ints, trust: Floats, tried: Ints, sharpness: float
) -> tuple[Floats, Floats, Floats]:
    """Fit in linear time with Nystrom's method: use all rows, but only some as centres."""
    rng, turn = np.random.default_rng(0), np.empty(len(classes))
    for each in np.unique(classes):  # The classes take turns, so that a rare one is not missed.
        turn[classes == each] = rng.permutation(int((classes == each).sum()))
    centres = vectors[np.argsort(turn / trust, kind="stable")[:_MAX_CENTRES]]
    one_hot = np.eye(classes.max() + 1)
    gram = _RIDGE * _kernel(centres, centres, sharpness)
    gram[np.diag_indices_from(gram)] += 1e-4  # Two centres may be the same.
    sums, root = np.zeros((len(centres), len(one_hot))), np.sqrt(trust)[:, None]
    for at in range(0, len(vectors), _CHUNK):
        chunk = slice(at, at + _CHUNK)
        rows = root[chunk] * _kernel(vectors[chunk], centres, sharpness)
        gram += rows.T @ rows
        sums += rows.T @ (root[chunk] * one_hot[classes[chunk]])
    inverse = np.linalg.inv(gram)
    weights, left_out = inverse @ sums, []
    for at in range(0, len(tried), _CHUNK):
        some = tried[at : at + _CHUNK]
        rows = _kernel(vectors[some], centres, sharpness)
        leverage = (trust[some] * np.einsum("nc,nc->n", rows @ inverse, rows))[:, None]
        left_out.append((rows @ weights - leverage * one_hot[classes[some]]) / (1 - leverage))
    return centres, weights, np.concatenate(left_out)
