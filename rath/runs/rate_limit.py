"""A limit on the requests and tokens of each minute, for one process or for all on a store."""

from __future__ import annotations

import asyncio
import heapq
import os
import threading
import time
import weakref
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable
from concurrent.futures import Future, InvalidStateError
from contextlib import asynccontextmanager, suppress
from typing import TYPE_CHECKING, Protocol

import attrs

from rath._base.threads import in_thread, uninterrupted
from rath.errors import ConfigError, StoreError
from rath.llm.provider import Limiter
from rath.runs.store import Store, open_store, rows_of

if TYPE_CHECKING:
    from rath.llm.limits import Spent

MINUTE = 60.0
_POLL_SECONDS = 0.25
_MAX_NAME = 256


def _opened(store: Store | str | os.PathLike[str] | None) -> Store | None:
    return store if isinstance(store, Store | None) else open_store(store)


@attrs.frozen(kw_only=True, eq=False)
class RateLimit(Limiter):
    """A limit on requests and tokens per minute. Requests over it wait, in order of arrival.

    All the providers that are given one object share its limit.

    Attributes:
        requests: The most requests per minute. Each retry counts as one.
        tokens: The most input and output tokens per minute. A request's tokens are estimated until
            its usage is known.
        store: A `Store`, or its URL or path. The limit then holds across all processes that have a
            `RateLimit` of the same name on that store.
        name: Tells apart the limits on one store. By default, limits with the same numbers are
            shared.
    """

    requests: int | None = None
    tokens: int | None = None
    store: Store | None = attrs.field(default=None, converter=_opened)
    name: str | None = None

    def __attrs_post_init__(self) -> None:
        for what, most in (("requests", self.requests), ("tokens", self.tokens)):
            if most is not None and (type(most) is not int or most < 1):
                raise ConfigError(f"A rate limit's {what} must be 1 or more, not {most!r}.")
        if self.requests is None and self.tokens is None:
            raise ConfigError("A RateLimit needs requests=, tokens=, or both.")
        name = self.name
        if name is not None and not (isinstance(name, str) and 0 < len(name) <= _MAX_NAME):
            raise ConfigError(f"A rate limit's name has 1 to {_MAX_NAME} characters: {name!r:.60}.")
        if name is not None and self.store is None:
            raise ConfigError("A rate limit's name is for store=. Without one, share the object.")

    @asynccontextmanager
    async def _counting(
        self, spent: Spent, ready: Callable[[], Awaitable[None]]
    ) -> AsyncIterator[None]:
        """Wait for capacity, and count the request until a minute after its reply began.

        Counting from its admission would be too early, since it can reach the server much later.
        """
        queue, id = (
            _queues.get(self) or _queues.setdefault(self, _Queue(self)),
            os.urandom(12).hex(),
        )
        async with queue.first():
            while True:
                await ready()
                # If this process dies, the reservation expires by itself.
                if await queue.window.take(id, spent.tokens, 2 * MINUTE):
                    break
                await asyncio.sleep(_POLL_SECONDS)
        try:
            yield
        finally:
            left = MINUTE - (time.monotonic() - spent.arrived if spent.arrived else 0)
            with suppress(StoreError):  # The reply is worth more than an exact count.
                await queue.window.settle(id, spent.tokens, left)


class _Window(Protocol):
    """The requests that still count."""

    async def take(self, id: str, tokens: int, seconds: float) -> bool:
        """Count a request for `seconds` if the limit allows it, and return whether it did."""

    async def settle(self, id: str, tokens: int, seconds: float) -> None:
        """Replace a request's reservation with its real count, even if that exceeds the limit."""


@attrs.frozen
class _Capacity:
    requests: int | None
    tokens: int | None

    def fits(self, requests: int, tokens: int, more: int) -> bool:
        """Whether a request fits. One larger than the whole limit fits if nothing else counts."""
        if self.requests is not None and requests >= self.requests:
            return False
        return self.tokens is None or tokens == 0 or tokens + more <= self.tokens


class _InProcess:
    def __init__(self, capacity: _Capacity) -> None:
        self._capacity, self._lock, self._total = capacity, threading.Lock(), 0
        self._counted: dict[str, tuple[float, int]] = {}
        self._ends: list[tuple[float, str]] = []

    async def take(self, id: str, tokens: int, seconds: float) -> bool:
        with self._lock:
            while self._ends and self._ends[0][0] <= time.monotonic():
                end, old = heapq.heappop(self._ends)
                if old in self._counted and self._counted[old][0] == end:
                    self._total -= self._counted.pop(old)[1]
            if fits := self._capacity.fits(len(self._counted), self._total, tokens):
                self._count(id, tokens, seconds)
            return fits

    async def settle(self, id: str, tokens: int, seconds: float) -> None:
        with self._lock:
            self._count(id, tokens, seconds)

    def _count(self, id: str, tokens: int, seconds: float) -> None:
        end = time.monotonic() + seconds
        self._total += tokens - self._counted.get(id, (0, 0))[1]
        self._counted[id] = end, tokens
        heapq.heappush(self._ends, (end, id))


class _InStore:
    def __init__(self, capacity: _Capacity, store: Store, name: str) -> None:
        from rath.runs.store.rate_rows import RateRows  # SQLAlchemy is slow to import.

        self._capacity, self._rows = capacity, RateRows(rows_of(store).database, name)

    async def take(self, id: str, tokens: int, seconds: float) -> bool:
        return await in_thread(lambda: self._rows.take(id, tokens, seconds, self._capacity.fits))

    async def settle(self, id: str, tokens: int, seconds: float) -> None:
        await uninterrupted(in_thread(lambda: self._rows.settle(id, tokens, seconds)))


class _Queue:
    """The queue of this process's callers of one limit. Only the first polls for capacity."""

    def __init__(self, limit: RateLimit) -> None:
        capacity, name = _Capacity(limit.requests, limit.tokens), f"{limit.requests}/{limit.tokens}"
        self.window: _Window = (
            _InStore(capacity, limit.store, limit.name or name)
            if limit.store
            else _InProcess(capacity)
        )
        self._lock, self._waiting = threading.Lock(), deque[Future[None]]()

    @asynccontextmanager
    async def first(self) -> AsyncIterator[None]:
        turn: Future[None] = Future()
        with self._lock:
            self._waiting.append(turn)
            is_first = len(self._waiting) == 1
        try:
            if not is_first:
                await asyncio.wrap_future(turn)
            yield
        finally:
            with self._lock:
                self._waiting.remove(turn)
                following = self._waiting[0] if self._waiting else None
            with suppress(InvalidStateError):  # It is awake already, or has been cancelled.
                if following:
                    following.set_result(None)


# Kept outside the limit, so that a provider can be copied and pickled.
_queues: weakref.WeakKeyDictionary[RateLimit, _Queue] = weakref.WeakKeyDictionary()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_queues.clear)
