"""Conversations: how many turns a classifier alone sends to the right workflow.

    python benchmarks/conversations.py [dev | test | --fit]

The router's own decisions go into the history, so that a mistake can cost later turns too.
`--fit` prints the weights for rath/routing/classifier/cues.py, from the dev conversations.
"""

import argparse
import functools
import itertools
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

import rath
from rath.examples.hr_desk.routes import EXAMPLES
from rath.routing import Classifier
from rath.routing.classifier.embedding import vectors_of
from rath.routing.conversation import Exchange
from rath.testing import scripted

Line = tuple[str | None, list[str]]


class Scored(NamedTuple):
    kind: str
    text: str
    right: bool
    right_alone: bool
    confidence: float


def blocks(part: str) -> Iterator[tuple[str, list[Line]]]:
    """Each block of one part of the data, with the name of its set of routes."""
    data = Path(__file__).with_suffix(".txt").read_text(encoding="utf-8")
    for routes, body in re.findall(rf"^\[{part} (\w+)\]\n([^[]*)", data, re.MULTILINE):
        for block in body.strip().split("\n\n"):
            rows = [line.split(" | ") for line in block.splitlines()]
            yield routes, [(None if row[0] == "-" else row[0], row[1:]) for row in rows]


@functools.cache
def classifier_of(routes: str) -> Classifier:
    if routes == "hr":
        return Classifier.fit(EXAMPLES)
    lines = dict(blocks("examples"))[routes]
    return Classifier.fit([(text, label) for label, texts in lines for text in texts])


@functools.cache
def router_of(routes: str) -> rath.Router:
    classifier = classifier_of(routes)
    agents = [rath.Agent(name=label) for label in classifier.labels]
    return rath.Router(agents, default=rath.Agent(), classifier=classifier, min_confidence=0)


def score(part: str) -> list[Scored]:
    scored = []
    for routes, lines in blocks(part):
        session = rath.Session()
        for at, (label, (text, answer)) in enumerate(lines):
            chosen, *_, done = router_of(routes).stream(
                session.user(text), provider=scripted(answer)
            )
            session, decision = done.session, chosen.decision
            kind = "first" if not at else "follow-up" if label == lines[at - 1][0] else "change"
            right = label == (decision.workflow and decision.workflow.name)
            alone = label == classifier_of(routes).predict(text).label
            scored.append(Scored(kind, text, right, alone, decision.confidence))
    return scored


def report(part: str) -> None:
    scored = score(part)
    print(f"{len(list(blocks(part)))} conversations\n{'':10} turns  right  no context")
    for kind in ("first", "follow-up", "change", "all"):
        rows = [(s.right, s.right_alone) for s in scored if kind in (s.kind, "all")]
        right, alone = np.mean(rows, axis=0)
        print(f"{kind:10} {len(rows):5} {right:6.1%} {alone:11.1%}")
    later = [s for s in scored if s.kind != "first"]
    for name, sure in (("0.8 or more", True), ("under 0.8", False)):
        rows = [(s.confidence, s.right) for s in later if (s.confidence >= 0.8) == sure]
        said, right = np.mean(rows, axis=0)
        print(f"Later turns, confidence {name}: {len(rows)}, mean {said:.1%}, right {right:.1%}")
    for s in scored:
        if not s.right:
            print(f"  missed ({s.kind}, {s.confidence:.2f}): {s.text}")


def signs_of(classifier: Classifier, text: str, last: Exchange) -> np.ndarray:
    now, before = (vectors_of(classifier.encoder, [each]) for each in (text, last.text))
    alone = classifier._saved.model.ridge.read(now)
    return classifier._cues.signs([(text, last)], now, before, alone, len(classifier.labels))[0]


def fit() -> None:
    """Ridge-penalised logistic regression, on the turns whose guess is not the last route."""
    rows, stays = [], []
    for routes, lines in blocks("dev"):
        for (before, said), (label, (text, _)) in itertools.pairwise(lines):
            if classifier_of(routes).predict(text).label != before:
                rows.append(signs_of(classifier_of(routes), text, Exchange(before, *said)))
                stays.append(label == before)
    signs, weights = np.array(rows), np.zeros(len(rows[0]))
    for _ in range(25):
        chances = 1 / (1 + np.exp(-signs @ weights))
        curve = (signs.T * chances * (1 - chances)) @ signs + np.eye(len(weights))
        weights -= np.linalg.solve(curve, signs.T @ (chances - stays) + weights)
    print(f"_WEIGHTS = {tuple(weights.round(2).tolist())}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("part", nargs="?", choices=("dev", "test"), default="test")
    parser.add_argument("--fit", action="store_true")
    arguments = parser.parse_args()
    fit() if arguments.fit else report(arguments.part)
