"""Token counts and prices."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any

import attrs

from rath.errors import ConfigError


def _dollars(price: object, field: attrs.Attribute[Any], value: object) -> None:
    if not isinstance(value, int | float) or not 0 <= value < math.inf:
        raise ConfigError(
            f"Price's {field.name} is US dollars for a million tokens, such as 2.5, not {value!r}."
        )


@attrs.frozen
class Price:
    """US dollars for a million tokens.

    `cached` is for input that is read from the prompt cache, and `cache_write` for input that is
    written to it. By default both cost as much as `input`.
    """

    input: float = attrs.field(validator=_dollars)
    output: float = attrs.field(validator=_dollars)
    cached: float | None = attrs.field(
        default=None, validator=attrs.validators.optional(_dollars), kw_only=True
    )
    cache_write: float | None = attrs.field(
        default=None, validator=attrs.validators.optional(_dollars), kw_only=True
    )


class _Deferred:
    """Adds a slot that is not an attrs field, so that equality, pickles and JSON ignore it."""

    __slots__ = ("_pending_cost",)
    # Until `cost` is first read, this holds a function that computes it, or the usages to add up.
    _pending_cost: Callable[[], float | None] | list[Usage] | None


@attrs.frozen
class Usage(_Deferred):
    """Token counts and cost. An unknown figure is `None`, and so is any sum that includes it.

    Attributes:
        cached_tokens: The part of `input_tokens` that the server had cached.
        reasoning_tokens: The part of `output_tokens` that was spent on reasoning.
        cost: In US dollars, at the prices of the request's time. It is 0 if there are no tokens.
        cache_write_tokens: The part of `input_tokens` that the server wrote to its cache. It is 0
            if the server reports its input and no writes.
    """

    input_tokens: int | None = 0
    output_tokens: int | None = 0
    cached_tokens: int | None = 0
    reasoning_tokens: int | None = 0
    cost: float | None = None
    cache_write_tokens: int | None = 0

    def __attrs_post_init__(self) -> None:
        if self.input_tokens is None:
            object.__setattr__(self, "cache_write_tokens", None)
        elif self.cost is None and self.input_tokens == self.output_tokens == 0:
            object.__setattr__(self, "cost", 0.0)

    @property
    def total_tokens(self) -> int | None:
        """Input and output together."""
        if self.input_tokens is None or self.output_tokens is None:
            return None
        return self.input_tokens + self.output_tokens

    def __add__(self, other: Usage) -> Usage:
        return total_usage((self, other))

    if not TYPE_CHECKING:  # Otherwise a type checker would accept any attribute name.

        def __getattr__(self, name):
            if name == "_pending_cost":
                return None
            if name == "cache_write_tokens":  # A pickle of release 0.1.0 does not set it.
                return None if self.input_tokens is None else 0
            if name == "cost":
                _compute_cost(self)
            return object.__getattribute__(self, name)


NO_USAGE = Usage()
UNKNOWN_USAGE = Usage(None, None, None, None)


def counts_of(usage: Usage) -> tuple[Any, ...]:
    """Return the token counts without reading the cost, which could load the price list."""
    read, written = usage.cached_tokens, usage.cache_write_tokens
    return usage.input_tokens, usage.output_tokens, read, usage.reasoning_tokens, written


def _from_counts(counts: Sequence[Any], cost: float | None = None) -> Usage:
    given, made, read, reasoning, written = counts
    return Usage(given, made, read, reasoning, cost, written)


def deferred(counts: Sequence[Any], owed: Callable[[], float | None] | list[Usage]) -> Usage:
    """A usage whose cost is worked out when it is first read: the price list is slow to load."""
    usage = _from_counts(counts)
    object.__delattr__(usage, "cost")
    object.__setattr__(usage, "_pending_cost", owed)
    return usage


def is_deferred(usage: Usage) -> bool:
    return usage._pending_cost is not None


def _compute_cost(usage: Usage) -> None:
    stack = [usage]  # No recursion: `total += usage` nests as deep as it is repeated.
    while stack:
        owed = (top := stack[-1])._pending_cost
        if isinstance(owed, list) and (open_parts := [*filter(is_deferred, owed)]):
            stack += open_parts
            continue
        if owed is not None:
            cost = _sum([part.cost for part in owed]) if isinstance(owed, list) else owed()
            object.__setattr__(top, "cost", cost)  # First, since another thread may be reading.
            object.__setattr__(top, "_pending_cost", None)
        stack.pop()


def _sum(column: Any) -> Any:
    return None if None in column else sum(column)


def total_usage(usages: Iterable[Usage | None]) -> Usage:
    """The sum of some usages. `None` stands for work that made no request."""
    parts = [u for u in usages if u is not None and (counts_of(u) != (0,) * 5 or u != NO_USAGE)]
    if len(parts) < 2:
        return parts[0] if parts else NO_USAGE
    counts = [_sum(column) for column in zip(*map(counts_of, parts), strict=True)]
    if any(map(is_deferred, parts)):
        return deferred(counts, parts)
    return _from_counts(counts, _sum([part.cost for part in parts]))
