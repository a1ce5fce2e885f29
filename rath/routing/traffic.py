"""Requests from real use, each with a label and the source of that label."""

from __future__ import annotations

import reprlib
from collections.abc import Iterable, Iterator, Mapping, Set
from itertools import islice
from typing import Any, Literal, get_args

import attrs

from rath.errors import DataError
from rath.routing.conversation import Exchange, checked_request
from rath.session.session import Session

Source = Literal["sample", "model", "audit", "handoff", "correction"]


class TrafficExample(tuple[str | Session, str | None]):
    """A pair of a real request and its route, or `None` if no route fits.

    It is a tuple, and equality ignores the attributes below.

    Attributes:
        source: Where the label came from: `"model"` if the classifier was unsure and the model
            decided, `"audit"` if the model checked a confident prediction, `"handoff"`, or
            `"correction"` from a person. A plain pair has the source `"sample"`.
        weight: The sampling weight. With `audit=0.05`, each audited request represents 20 requests.
        conversation: Any text that is the same for all turns of one conversation. By default it
            is the request's first message.
    """

    source: Source
    weight: float
    conversation: str | None

    def __new__(
        cls,
        request: str | Session,
        label: str | None,
        *,
        source: Source = "sample",
        weight: float = 1.0,
        conversation: str | None = None,
    ) -> TrafficExample:
        if source not in get_args(Source):
            raise DataError(f"source is one of {', '.join(get_args(Source))}, not {source!r:.40}.")
        if not isinstance(weight, int | float) or not 1e-9 <= weight <= 1e9:
            raise DataError(f"weight is a positive number, not {weight!r:.40}.")
        self = super().__new__(cls, (request, label))
        self.source, self.weight, self.conversation = source, float(weight), conversation
        return self

    def __getnewargs__(self) -> tuple[str | Session, str | None]:
        return self[0], self[1]

    @property
    def request(self) -> str | Session:
        """A first turn's text, or a session that ends with a later turn."""
        return self[0]

    @property
    def label(self) -> str | None:
        """The route's name, or `None`."""
        return self[1]

    @property
    def text(self) -> str:
        """The text of the turn that was routed."""
        return self.request if isinstance(self.request, str) else self.request.user_text


@attrs.frozen(kw_only=True)
class RoutedTurn:
    """What a store keeps of a turn's first decision, beside the decision itself.

    Attributes:
        names: The router's workflows.
        last: The exchange before it.
        teaches: Whether the turn has enough context to be used for training.
        opening: The conversation's first request.
        confidence: The classifier's, or with no classifier the model's.
        source: Who made the decision, if that makes it a label.
    """

    router: str
    names: tuple[str, ...]
    default: str | None
    text: str
    last: Exchange | None
    teaches: bool
    opening: str
    confidence: float | None
    source: Source | None
    weight: float


@attrs.frozen
class HandedOff:
    """Tells a store that a decision takes the place of the one whose step has this key."""

    key: str


def as_traffic(traffic: object) -> Iterator[TrafficExample]:
    """Check the shape of each pair."""
    if isinstance(traffic, str | bytes | Mapping) or not isinstance(traffic, Iterable):
        raise DataError(
            f"Expected pairs of (request, label), not a {type(traffic).__name__}. "
            "Pass store.traffic(name), or for a file rath.routing.read_examples(path)."
        )
    for number, pair in enumerate(traffic, 1):
        where = getattr(pair, "where", "") or f"Traffic item {number}"
        row = isinstance(pair, Iterable) and not isinstance(pair, str | bytes | Mapping | Set)
        cells: list[Any] = list(islice(pair, 3)) if row else []
        if len(cells) != 2:
            raise DataError(f"{where} is not a pair of (request, label): {reprlib.repr(pair)}")
        request, label = checked_request(cells[0], where), cells[1]
        if not isinstance(label, str | None):
            raise DataError(f"{where} needs a route's name or None, not {reprlib.repr(label)}.")
        facts = vars(pair) if isinstance(pair, TrafficExample) else {}
        example = TrafficExample(request, (label or "").strip() or None, **facts)
        if not example.text.strip():
            raise DataError(f"{where} needs a request that is not blank.")
        yield example
