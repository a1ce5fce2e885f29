"""Fitting a new classifier on a router's traffic, and measuring what that gains."""

from __future__ import annotations

from collections.abc import Sequence

import attrs

from rath._base.progress import progress_bar
from rath.llm.encoder import Encoder
from rath.routing.classifier import Classifier, fitted
from rath.routing.classifier.embedding import Embeddings
from rath.routing.classifier.lessons import gather
from rath.routing.examples import Example
from rath.routing.traffic import TrafficExample

MIN_TRAFFIC = 20  # With fewer requests, the held-out set is too small to measure anything.
_HELD_OUT, _MAX_HELD_OUT = 0.2, 2000


@attrs.frozen
class Score:
    """A classifier on the held-out traffic, with each request weighted for how it was sampled.

    Attributes:
        accuracy: The share that the classifier alone gets right.
        model_share: The share that is below `min_confidence`, and so needs the model.
        settled_accuracy: The share of the others that is right, if there are any.
    """

    min_confidence: float
    accuracy: float
    model_share: float
    settled_accuracy: float | None


@attrs.frozen
class Learnt:
    """A classifier fitted on all the traffic, with scores measured on a held-out part of it.

    Attributes:
        held_out: How many requests the scores are from.
        before: The score of the router's present classifier, if it has one.
        after: The score of a fit on the rest of the traffic.
    """

    classifier: Classifier
    held_out: int
    before: Score | None
    after: Score | None


def learn(
    examples: Sequence[Example],
    traffic: Sequence[TrafficExample],
    *,
    encoder: Encoder,
    present: Classifier | None,
    min_confidence: float,
    accuracy: float | None,
) -> Learnt:
    """Fit and compare. With an `accuracy`, the new one is tried at its threshold for that."""
    embeddings = Embeddings(encoder, progress=True)
    classifier = fitted(gather(examples, traffic), embeddings)
    rest, held_out = _split(traffic)
    if not held_out or len({label for _, label in (*examples, *rest)}) < 2:
        return Learnt(classifier, 0, None, None)
    trial = fitted(gather(examples, rest), embeddings)
    least = min_confidence if accuracy is None else trial.threshold(accuracy)
    before = _score(present, held_out, min_confidence, "Before") if present else None
    return Learnt(classifier, len(held_out), before, _score(trial, held_out, least, "After"))


def _split(traffic: Sequence[TrafficExample]) -> tuple[list[TrafficExample], list[TrafficExample]]:
    """Hold out the latest conversations, which the old classifier is unlikely to have seen."""
    conversations: dict[object, list[TrafficExample]] = {}
    for item in traffic:
        conversations.setdefault(item.conversation or item.text, []).append(item)
    groups, held_out = list(conversations.values()), list[TrafficExample]()
    wanted = min(_HELD_OUT * len(traffic), _MAX_HELD_OUT) if len(traffic) >= MIN_TRAFFIC else 0
    while len(held_out) < wanted and len(groups) > 1:
        held_out += groups.pop()
    taken = set(map(id, held_out))
    return [item for item in traffic if id(item) not in taken], held_out


def _score(
    classifier: Classifier, traffic: Sequence[TrafficExample], least: float, title: str
) -> Score:
    total = right = settled = settled_right = 0.0
    with progress_bar(title, len(traffic), wanted=True, transient=True) as advance:
        for item in traffic:
            guess = classifier.predict(item.request)
            hit, sure = guess.label == item.label, guess.confidence >= least
            total, right = total + item.weight, right + item.weight * hit
            settled += item.weight * sure
            settled_right += item.weight * (sure and hit)
            advance(1)
    return Score(
        least, right / total, 1 - settled / total, settled_right / settled if settled else None
    )
