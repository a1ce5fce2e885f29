"""One poll of the store for all event streams, so that an idle stream only sleeps."""

from __future__ import annotations

import asyncio
import contextvars
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import TYPE_CHECKING

from rath._base.threads import in_thread
from rath.errors import StoreError

if TYPE_CHECKING:
    from rath.runs.store.run_rows import RunRows

POLL_SECONDS = 0.2
_RUNS_A_SECOND = 500  # With many runs to look at, it polls less often.


class Alarm:
    """Wakes one stream.

    Attributes:
        stale: Whether the store may have changed, and not only the text in this process's memory.
    """

    def __init__(self) -> None:
        self.stale = True
        self._loop, self._rung = asyncio.get_running_loop(), asyncio.Event()

    def ring(self, *, stale: bool) -> None:
        """Wake the stream. Any thread may call this."""
        self.stale = self.stale or stale
        with suppress(RuntimeError):  # The loop has closed.
            self._loop.call_soon_threadsafe(self._rung.set)

    async def wait(self, seconds: float) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await self._rung.wait()
        self._rung.clear()


class Watch:
    """Tells the streams of a run when it has changed, in this process or in any other."""

    def __init__(self, rows: RunRows, draining: Callable[[], bool]) -> None:
        self._rows, self._draining = rows, draining
        self._alarms: dict[str, set[Alarm]] = {}
        self._poller: asyncio.Task[None] | None = None

    @contextmanager
    def alarm(self, id: str) -> Iterator[Alarm]:
        self._alarms.setdefault(id, set()).add(alarm := Alarm())
        if self._poller is None:
            self._poller = asyncio.create_task(self._poll(), context=contextvars.Context())
        try:
            yield alarm
        finally:
            self._alarms[id].remove(alarm)
            if not self._alarms[id]:
                del self._alarms[id]
            if not self._alarms:
                self._poller.cancel()
                self._poller = None

    def ring(self, id: str, *, stale: bool = True) -> None:
        """Wake a run's streams without waiting for the poll. Any thread may call it."""
        for alarm in list(self._alarms.get(id, ())):
            alarm.ring(stale=stale)

    async def _poll(self) -> None:
        from rath.runs.store.polling import progress_of  # SQLAlchemy is slow to import.

        before: dict[str, object] = {}
        while True:
            await asyncio.sleep(max(POLL_SECONDS, len(self._alarms) / _RUNS_A_SECOND))
            ids, now = list(self._alarms), {}
            with suppress(StoreError):  # Each stream then meets the error itself, and reports it.
                now = await in_thread(partial(progress_of, self._rows.database, ids))
            for id in ids:
                if id not in now or now[id] != before.get(id) or self._draining():
                    self.ring(id)
            before = now
