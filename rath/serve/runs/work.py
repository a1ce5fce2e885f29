"""Executing stored runs in the background, in this process or on Temporal."""

from __future__ import annotations

import asyncio
import contextvars
import time
from collections.abc import Coroutine
from contextlib import ExitStack, suppress
from functools import partial
from typing import TYPE_CHECKING, Any

from rath._base.terminal import one_line
from rath._base.threads import cancel_and_wait, in_thread
from rath.engine.scope import override_provider
from rath.errors import NotFoundError, RathError, describe
from rath.events import Event, PartialOutput, ReasoningDelta, TextDelta, ToolProgress
from rath.runs.records import LEASE_SECONDS, RunRow
from rath.serve.errors import ApiError, log
from rath.serve.runs.preview import Preview
from rath.serve.runs.watch import Watch
from rath.serve.service import Service

if TYPE_CHECKING:
    from rath.runs.store.run_rows import RunRows
    from rath.runs.temporal.client import Fleet

SWEEP_SECONDS = 1.0
_DISPATCHES = 32  # How many calls to Temporal may be under way.
_PAGE = 1000
# Temporal keeps its own queue, so most sweeps read only what has changed since the one before.
_OVERLAP_SECONDS = 5.0  # A change is stamped before it is committed.
_FULL_SWEEP_SECONDS = 600.0


class BackgroundRuns:
    """Starts due runs. The store is the queue, so a later sweep finds any that must wait.

    Attributes:
        previews: One for each run that this process executes.
        watch: Wakes the event streams.
    """

    def __init__(self, service: Service, rows: RunRows) -> None:
        self._service, self._rows = service, rows
        self._fleet: Fleet | None = None
        if service.temporal is not None:
            from rath.runs.temporal import client  # An extra, and slow to import.

            self._fleet = client.Fleet(service.temporal, rows, LEASE_SECONDS)
        self.previews: dict[str, Preview] = {}
        self.watch = Watch(rows, lambda: service.draining)
        self._tasks: dict[str, asyncio.Task[None]] = {}
        # Each run's `updated` time when it was last sent to Temporal.
        self._handed: dict[str, float] = {}
        self._seen: set[str] = set()  # The due runs since the last full sweep began.
        self._missed = False  # Temporal did not get a run.
        self._sweeper: asyncio.Task[None] | None = None

    def start(self) -> None:
        """Start sweeping for unfinished runs, if not already started."""
        if self._sweeper is None or self._sweeper.done():
            self._sweeper = _detached(self._sweep())

    async def stop(self, timeout: float) -> None:
        """Let attempts finish for a while. The rest release their leases as they are cancelled."""
        if self._sweeper:
            await cancel_and_wait([self._sweeper])
        if self._tasks:
            await asyncio.wait(self._tasks.values(), timeout=timeout)
        await cancel_and_wait(list(self._tasks.values()))

    async def cancel(self, id: str) -> None:
        await in_thread(lambda: self._rows.cancel(id))
        self.watch.ring(id)
        if self._fleet:
            await self._fleet.wake(id)

    def begin(self, info: RunRow) -> None:
        """Execute a run in the background, if there is capacity."""
        service, id = self._service, info.id
        if id in self._tasks or id in service.attended or service.draining:
            return
        slot = ExitStack()
        if self._fleet:
            if len(self._tasks) >= _DISPATCHES or self._handed.get(id) == info.updated:
                return
            work = self._hand_over(self._fleet, info)
        else:
            try:
                slot.enter_context(service.slot())
            except ApiError:
                return
            work = self._execute(info)

        def ended(task: asyncio.Task[None]) -> None:
            slot.close()
            del self._tasks[id]
            self.previews.pop(id, None)
            self.watch.ring(id)
            if not task.cancelled() and (error := task.exception()):
                self._missed = True
                _report(f"The run {id!r}", error)

        self._tasks[id] = _detached(work)
        self._tasks[id].add_done_callback(ended)

    async def _sweep(self) -> None:
        since, began = 0.0, time.monotonic()
        while not self._service.draining:
            if self._missed or time.monotonic() > began + _FULL_SWEEP_SECONDS:
                since, began, self._missed = 0.0, time.monotonic(), False
                self._handed = {id: at for id, at in self._handed.items() if id in self._seen}
                self._seen.clear()
            try:
                if self._fleet:
                    since = await self._hand_over_all(since) - _OVERLAP_SECONDS
                elif room := self._service.max_runs - self._service.running:
                    for _, info in (await self._due(min(room + len(self._tasks), _PAGE)))[0]:
                        self.begin(info)
            except RathError as error:
                _report("Looking for unfinished runs", error)
            await asyncio.sleep(SWEEP_SECONDS)

    async def _due(self, limit: int, **where: Any) -> tuple[list[tuple[int, RunRow]], float]:
        from rath.runs.store.polling import due_runs  # SQLAlchemy is slow to import.

        workflows = list(self._service.workflows)
        return await in_thread(lambda: due_runs(self._rows.database, workflows, limit, **where))

    async def _hand_over_all(self, since: float) -> float:
        """Give Temporal the due runs that have changed, and return the time at which that began."""
        page, began = await self._due(_PAGE, since=since)
        while page:
            for _, info in page:
                self._seen.add(info.id)
                while len(self._tasks) >= _DISPATCHES:
                    await asyncio.wait(self._tasks.values())
                self.begin(info)
            page, _ = await self._due(_PAGE, since=since, after=page[-1][0])
        return began

    async def _hand_over(self, fleet: Fleet, info: RunRow) -> None:
        # A sweep's list can be old, and dispatching a run that has failed since would repeat it.
        if (await in_thread(lambda: self._rows.info(info.id))).status != "failed":
            await fleet.dispatch(info.id)
        self._handed[info.id] = info.updated

    async def _execute(self, info: RunRow) -> None:
        service, attempt_runner = self._service, self._service.attempts(info.workflow)
        # Unlike `Runner.resume`, do not wait for another process's attempt, or retry its failure.
        with suppress(NotFoundError):  # It was deleted.
            while lease := await attempt_runner.claim(info, LEASE_SECONDS, {}, only_if_due=True):
                on_event = partial(
                    self._on_event, info.id, self.previews.setdefault(info.id, Preview())
                )
                info = await attempt_runner.attempt(lease, {}, on_event=on_event)
                if not info.ready or service.draining:
                    break

    def _on_event(self, id: str, preview: Preview, event: Event) -> None:
        preview.handle(event)
        if not isinstance(event, ReasoningDelta):
            self.watch.ring(
                id, stale=not isinstance(event, TextDelta | ToolProgress | PartialOutput)
            )


def _detached(work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
    """A task that inherits nothing from the request that happened to begin it.

    A test's `override` is the exception, or the test would reach a real model.
    """
    context = contextvars.Context()
    context.run(override_provider.set, override_provider.get())
    return asyncio.create_task(work, context=context)


def _report(what: str, error: BaseException) -> None:
    unexpected = None if isinstance(error, RathError) else error
    log.warning("%s failed: %s", what, one_line(describe(error)), exc_info=unexpected)
