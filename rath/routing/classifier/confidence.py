"""From scores to probabilities, and from a wanted accuracy to a threshold."""

from __future__ import annotations

import numpy as np

from rath.routing.classifier.kernel import Floats, Ints

SUREST = 1 - 1e-6  # So that a threshold of 1 lets no guess through.

# The "bar" is the score that counts as familiar. A best score right at the bar gives a familiarity
# of 0.8.
_AT_BAR, _SLOPE = 1.39, 12.0
_PERCENTILE = 55
_LOWEST_BAR, _HIGHEST_BAR = 0.4, 0.75
_LOWEST_TESTED_BAR = 0.3  # Even after much traffic, a text unlike all of it gets little confidence.
_BAR_SPREAD = 0.1  # How far traffic is expected to move the bar that the examples gave.


def sigmoid(logits: Floats) -> Floats:
    """Log odds as probabilities."""
    return np.asarray((1 + np.tanh(logits / 2)) / 2)


def softmax(logits: Floats) -> Floats:
    """Each row of logits as probabilities."""
    powers = np.exp(logits - logits.max(axis=1, keepdims=True))
    return np.asarray(powers / powers.sum(axis=1, keepdims=True))


def calibrate(
    features: Floats, truth: Ints, importance: Floats, prior: float, base: Floats | float = 0.0
) -> Floats:
    """The scales under which `softmax(base + features @ scales)` best predicts the truth.

    It uses Newton's method. `prior` is the penalty that holds the scales near 0.
    """
    rows = np.arange(len(truth))

    def loss(scales: Floats) -> float:
        right = softmax(base + features @ scales)[rows, truth].clip(1e-300)
        return float(prior * scales @ scales / 2 - importance @ np.log(right))

    scales: Floats = np.zeros(features.shape[2])
    for _ in range(50):
        chances = softmax(base + features @ scales)
        centred = features - np.einsum("nc,ncf->nf", chances, features)[:, None]
        slope = prior * scales - importance @ centred[rows, truth]
        flat = centred.reshape(-1, len(scales))
        curve = flat.T @ (flat * (importance[:, None] * chances).reshape(-1, 1))
        step = np.linalg.solve(curve + prior * np.eye(len(scales)), slope)
        before = loss(scales)
        while loss(scales - step) > before:
            step /= 2
        scales = scales - step
        if np.abs(step).max() < 1e-3:
            break
    return scales


def familiarity(best: Floats, bar: float) -> Floats:
    """Rate from 0 to 1 how much each request resembles the training data, given its best score.

    A softmax only compares the classes, so it is sure of a request that resembles none of them if
    one is slightly ahead. The scores themselves fall towards 0 far from all examples.
    """
    return sigmoid(_AT_BAR + _SLOPE * (best - bar))


def bar_from_examples(best: Floats) -> float:
    """The bar for `familiarity`, from the best scores of the left-out examples.

    Real requests are more varied than examples, so one must score as well as a typical example.
    """
    return float(np.clip(np.percentile(best, _PERCENTILE), _LOWEST_BAR, _HIGHEST_BAR))


def bar_from_traffic(best: Floats, chance: Floats, right: Floats, start: float) -> float:
    """The bar under which `chance * familiarity` best predicts which guesses were right."""

    def loss(bar: float) -> float:
        said = (chance * familiarity(best, bar)).clip(1e-6, SUREST)
        surprise = -np.log(np.where(right, said, 1 - said)).sum()
        return float(surprise + ((bar - start) / _BAR_SPREAD) ** 2 / 2)

    return float(min(np.arange(_LOWEST_TESTED_BAR, _HIGHEST_BAR, 0.01), key=loss))


def threshold(trials: Floats, accuracy: float, streak: int) -> float:
    """Return the lowest threshold at which the trials reach this accuracy, or 1 if none does.

    A trial is one cross-validated prediction: its confidence, 1 if it was right, and the number of
    requests that it represents. `streak` is the number of trials that one mistake tends to spoil.
    """
    confidence, right, weight = trials[np.argsort(-trials[:, 0])].astype(float).T
    # A single audited mistake with a weight of 20 would swing the threshold widely. So each outcome
    # counts for the square root of its weight, and a fitted curve supplies the rest.
    weight /= weight.min()
    own = np.sqrt(weight)
    expected = _smoothed(confidence, right, own)
    share = (own * right + (weight - own) * expected).cumsum() / weight.cumsum()
    # The effective sample size.
    count = own.cumsum() ** 2 / weight.cumsum() / streak
    # The best threshold on this sample is partly luck, so add a margin of one more error or half a
    # standard error, whichever is larger.
    margin = np.maximum(1 / count, np.sqrt(accuracy * (1 - accuracy) / count) / 2)
    enough = share - margin >= accuracy
    enough[:-1] &= confidence[:-1] > confidence[1:]  # A threshold cannot split a tie.
    return min(float(confidence[enough][-1]), SUREST) if enough.any() else 1.0


def _smoothed(confidence: Floats, right: Floats, importance: Floats) -> Floats:
    """How often guesses of each confidence are right, by logistic regression."""
    said = confidence.clip(1e-3, 1 - 1e-3)
    signs = np.stack([np.ones_like(said), np.log(said / (1 - said))], axis=1)
    features = np.stack([np.zeros_like(signs), signs], axis=1)
    return sigmoid(signs @ calibrate(features, right.astype(np.intp), importance, 1.0))
