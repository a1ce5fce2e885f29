"""Taking stored runs further: in this process, or by handing them to Temporal."""

from __future__ import annotations

import asyncio
import contextvars
from collections.abc import Coroutine
from contextlib import ExitStack, suppress
from functools import partial
from typing import TYPE_CHECKING, Any

import attrs

from rath._base.terminal import one_line
from rath._base.threads import cancel_and_wait, in_thread
from rath.engine.scope import current_scope, override_provider
from rath.errors import NotFoundError, RathError, describe
from rath.events import Event, Retrying, TextDelta
from rath.journal import keys
from rath.runs.attempt import AttemptRunner
from rath.runs.records import LEASE_SECONDS, RunRow
from rath.serve.errors import ApiError, log
from rath.serve.service import Service

if TYPE_CHECKING:
    from rath.runs.store.run_rows import RunRows
    from rath.runs.temporal.client import Fleet

SWEEP_SECONDS = 1.0
_DISPATCHES = 32  # How many calls to Temporal may be under way.


@attrs.frozen(eq=False)
class Draft:
    """The text that one try of a model request has streamed so far."""

    path: tuple[str, ...]
    pieces: list[str] = attrs.field(factory=list)


class Work:
    """The store is the queue: whatever cannot begin now is found by a later sweep.

    Attributes:
        drafts: For each run that this process executes, its text by the key of the step.
    """

    def __init__(self, service: Service, rows: RunRows) -> None:
        self._service, self._rows = service, rows
        self._fleet: Fleet | None = None
        if service.temporal is not None:
            from rath.runs.temporal import client  # An extra, and slow to import.

            self._fleet = client.Fleet(service.temporal, rows, LEASE_SECONDS)
        self.drafts: dict[str, dict[str, Draft]] = {}
        self._tasks: dict[str, asyncio.Task[None]] = {}
        self._handed: dict[str, float] = {}  # When the run had last changed, as Temporal got it.
        self._sweeper: asyncio.Task[None] | None = None

    def start(self) -> None:
        """Look for unfinished runs from now on, if it does not yet."""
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
        if self._fleet:
            await self._fleet.wake(id)

    def begin(self, info: RunRow) -> None:
        """Take a run further in the background, if there is room."""
        service, id = self._service, info.id
        if id in self._tasks or service.draining:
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
            self.drafts.pop(id, None)
            if not task.cancelled() and (error := task.exception()):
                _report(f"The run {id!r}", error)

        self._tasks[id] = _detached(work)
        self._tasks[id].add_done_callback(ended)

    async def _sweep(self) -> None:
        while not self._service.draining:
            try:
                due = await in_thread(self._rows.unfinished)
            except RathError as error:
                _report("Looking for unfinished runs", error)
            else:
                self._handed = {i.id: self._handed[i.id] for i in due if i.id in self._handed}
                for info in due:
                    # Another run is some program's own, and may need that one's deps.
                    if info.executor == "server" and info.workflow in self._service.workflows:
                        self.begin(info)
                        if self._fleet and len(self._tasks) >= _DISPATCHES:
                            await asyncio.wait(self._tasks.values())
            await asyncio.sleep(SWEEP_SECONDS)

    async def _hand_over(self, fleet: Fleet, info: RunRow) -> None:
        # A sweep's list can be old, and dispatching a run that has failed since would repeat it.
        if (await in_thread(lambda: self._rows.info(info.id))).status != "failed":
            await fleet.dispatch(info.id)
        self._handed[info.id] = info.updated

    async def _execute(self, info: RunRow) -> None:
        service, workflow = self._service, self._service.workflows[info.workflow]
        attempt_runner = AttemptRunner(
            workflow, self._rows, service.provider, service.make_deps, service.middleware
        )
        # Unlike `Runner.resume`, this neither waits for another's attempt nor repeats its failure.
        with suppress(NotFoundError):  # It was deleted.
            while lease := await attempt_runner.claim(info, LEASE_SECONDS, {}, only_if_due=True):
                hear = partial(_note, self.drafts.setdefault(info.id, {}))
                info = await attempt_runner.attempt(lease, {}, hear=hear)
                if not info.ready or service.draining:
                    break


def _note(drafts: dict[str, Draft], event: Event) -> None:
    """A listener is called inside the step that speaks, on any thread."""
    step = current_scope().step
    while step and keys.is_real_call(step.key):
        step = step.outer.step
    if isinstance(event, TextDelta | Retrying) and step and (key := step.key):
        if isinstance(event, Retrying):
            drafts.pop(key, None)
        else:
            (drafts.get(key) or drafts.setdefault(key, Draft(event.path))).pieces.append(event.text)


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
