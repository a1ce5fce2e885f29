"""The limit on how many sandboxes a process has at once.

A program keeps its sandbox while it waits for a tool, and that tool may wait for a person or for
another program. A plain semaphore could then deadlock. So a program that mostly waits gives way:
its sandbox is stopped, and it starts again in a new one once the tool has answered.
"""

from __future__ import annotations

import asyncio
import os
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import attrs

_PATIENCE_SECONDS = 0.05
_POLL_SECONDS = 0.02


@attrs.define(eq=False)
class Place:
    """The right to have one sandbox.

    Attributes:
        stop: Ends the sandbox's process.
        lost: Another program has taken the place.
    """

    stop: Callable[[], None]
    lost: bool = False
    taken_at: float = 0.0
    waited: float = 0.0
    waiting_since: float | None = None

    def idleness(self, now: float) -> float:
        """How much longer it has waited than worked, which is what starting again would repeat."""
        if self.waiting_since is None:
            return 0.0
        waited = self.waited + now - self.waiting_since
        return waited - (now - self.taken_at - waited)


class Places:
    """Gives out up to `count` places, in the order in which threads ask."""

    def __init__(self, count: int) -> None:
        self.count = count
        self._changed = threading.Condition()
        self._held: set[Place] = set()
        self._queue: deque[Place] = deque()

    @contextmanager
    def take(self, stop: Callable[[], None], cancelled: Callable[[], bool]) -> Iterator[Place]:
        """Wait for a place. Call `wake` when `cancelled` becomes true, to end that wait."""
        place = Place(stop)
        with self._changed:
            self._queue.append(place)
            try:
                while not cancelled() and not (self._queue[0] is place and self._make_room()):
                    self._changed.wait(_POLL_SECONDS if self._queue[0] is place else None)
            finally:
                self._queue.remove(place)
                self._changed.notify_all()
            if cancelled():
                raise asyncio.CancelledError
            place.taken_at = time.monotonic()
            self._held.add(place)
        try:
            yield place
        finally:
            with self._changed:
                self._held.discard(place)
                self._changed.notify_all()

    @contextmanager
    def waiting(self, place: Place) -> Iterator[None]:
        """Only inside this block can the place be lost."""
        with self._changed:
            began = place.waiting_since = time.monotonic()
        try:
            yield
        finally:
            with self._changed:
                place.waiting_since = None
                place.waited += time.monotonic() - began

    def wake(self) -> None:
        """Let the waiting threads see whether they are cancelled."""
        with self._changed:
            self._changed.notify_all()

    def _make_room(self) -> bool:
        if len(self._held) < self.count:
            return True
        now = time.monotonic()
        idlest = max(self._held, key=lambda place: place.idleness(now))
        if idlest.idleness(now) < _PATIENCE_SECONDS:
            return False
        idlest.lost = True
        idlest.stop()
        self._held.remove(idlest)
        return True


PLACES = Places(max(32, os.cpu_count() or 1))
