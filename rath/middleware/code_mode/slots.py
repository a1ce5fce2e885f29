"""The limit on how many sandboxes a process has at once.

A program keeps its sandbox while it waits for a tool, and that tool may wait for a person or for
another program. A plain semaphore could then deadlock. So a program that is mostly waiting can be
preempted: its sandbox is stopped, and it restarts in a new one once the tool has answered.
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
class Slot:
    """Permission to run one sandbox.

    Attributes:
        stop: Ends the sandbox's process.
        lost: Whether another program has taken the slot.
    """

    stop: Callable[[], None]
    lost: bool = False
    taken_at: float = 0.0
    waited: float = 0.0
    waiting_since: float | None = None

    def idleness(self, now: float) -> float:
        """Time spent waiting, minus the time spent working, which a restart would repeat."""
        if self.waiting_since is None:
            return 0.0
        waited = self.waited + now - self.waiting_since
        return waited - (now - self.taken_at - waited)


class Slots:
    """Hands out up to `count` slots, in the order in which threads ask."""

    def __init__(self, count: int) -> None:
        self.count = count
        self._changed = threading.Condition()
        self._held: set[Slot] = set()
        self._queue: deque[Slot] = deque()

    @contextmanager
    def take(self, stop: Callable[[], None], cancelled: Callable[[], bool]) -> Iterator[Slot]:
        """Wait for a slot. To end the wait, make `cancelled()` true and call `wake`."""
        slot = Slot(stop)
        with self._changed:
            self._queue.append(slot)
            try:
                while not cancelled() and not (self._queue[0] is slot and self._make_room()):
                    self._changed.wait(_POLL_SECONDS if self._queue[0] is slot else None)
            finally:
                self._queue.remove(slot)
                self._changed.notify_all()
            if cancelled():
                raise asyncio.CancelledError
            slot.taken_at = time.monotonic()
            self._held.add(slot)
        try:
            yield slot
        finally:
            with self._changed:
                self._held.discard(slot)
                self._changed.notify_all()

    @contextmanager
    def waiting(self, slot: Slot) -> Iterator[None]:
        """Mark the program as waiting. Only inside this block can it lose its slot."""
        with self._changed:
            began = slot.waiting_since = time.monotonic()
        try:
            yield
        finally:
            with self._changed:
                slot.waiting_since = None
                slot.waited += time.monotonic() - began

    def wake(self) -> None:
        """Let the waiting threads see whether they are cancelled."""
        with self._changed:
            self._changed.notify_all()

    def _make_room(self) -> bool:
        if len(self._held) < self.count:
            return True
        now = time.monotonic()
        idlest = max(self._held, key=lambda slot: slot.idleness(now))
        if idlest.idleness(now) < _PATIENCE_SECONDS:
            return False
        idlest.lost = True
        idlest.stop()
        self._held.remove(idlest)
        return True


SLOTS = Slots(max(32, os.cpu_count() or 1))
