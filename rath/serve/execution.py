"""Running a workflow while its client waits: in memory, or as a turn of a stored conversation."""

from __future__ import annotations

import asyncio
from collections.abc import Coroutine, Mapping
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any

from rath._base.threads import cancel_and_wait, in_thread
from rath.engine.run import done
from rath.engine.scope import Listener
from rath.errors import NotFoundError, Paused, StoreError
from rath.events import Event, Waiting
from rath.flow.workflow import RunOptions
from rath.runs.instructions import only_the_latest
from rath.runs.records import LEASE_SECONDS, NewRun, Run, RunRow, served_owner
from rath.serve.access import Caller
from rath.serve.errors import stored_error
from rath.serve.owned import Owned, Place, conflict, unless_busy
from rath.serve.prompt import Prompt
from rath.serve.screening import with_screened_history
from rath.serve.service import Service
from rath.session.approval import Verdict
from rath.session.session import Session, continued

if TYPE_CHECKING:
    from rath.runs.store.lease import Lease
    from rath.runs.store.run_rows import RunRows

_POLL_SECONDS = 0.1


async def execute(
    service: Service,
    caller: Caller,
    prompt: Prompt,
    place: Place | None,
    on_event: Listener,
    *,
    store: bool = True,
    can_wait: bool = False,
) -> None:
    """Run a prompt after the history at `place`. The last event is `Done` or `Waiting`.

    The run is stored at `place`, if there is one and `store` is true. If the run needs a person and
    the client's protocol cannot wait, the run is cancelled and `Paused` is raised.
    """
    prompt, history = await with_screened_history(service, caller, prompt), Session()
    if place is not None and place.after != "":
        history = await in_thread(partial(_history, service, caller, place))
    session, options = prompt.applied(service.provider, history)
    if place is None or not store:
        if history.chunk_table:
            session = continued(history, *session.chunk_table)
        given = *service.middleware, *(options["middleware"] or ())
        options["middleware"] = (*given, *only_the_latest(session))
        options |= RunOptions(deps=await service.deps(caller), budget=service.budget)
        await service.workflows[prompt.workflow]._run(session, options, on_event)
        return
    new = await Owned(service, caller).new_run(prompt.workflow, session, place)
    request_run = _RequestRun(service, new.id, options, on_event)
    with unless_busy(place.conversation):
        run = await request_run.until_it_stops(request_run.begin(new))
    if run.status == "waiting" and not can_wait:
        await in_thread(lambda: service.rows.cancel(run.id))
        paused = Paused(f"The run {run.id!r} needed a person, and was cancelled.")
        paused.pending = run.pending
        raise paused
    on_event(_last_event(run))


async def resume(
    service: Service,
    caller: Caller,
    run: RunRow,
    verdicts: Mapping[str, Verdict],
    on_event: Listener,
) -> None:
    """Store the verdicts, and continue the run until it ends or pauses again."""

    # Otherwise this server's sweep could take the run, and the client would get no text.
    service.attended.add(run.id)
    try:
        if verdicts:
            await Owned(service, caller).decide(run, verdicts, "resume")
        request_run = _RequestRun(service, run.id, {}, on_event)
        on_event(_last_event(await request_run.until_it_stops(request_run.drive(run, None))))
    finally:
        service.attended.discard(run.id)


def _last_event(run: Run) -> Event:
    if run.status == "cancelled":
        raise conflict(run, "Send a new message.")
    return Waiting(run) if run.status == "waiting" else done(run.session, run.trace)


def _history(service: Service, caller: Caller, place: Place) -> Session:
    assert service.store is not None
    with suppress(NotFoundError):
        if place.after:
            return service.rows.get(place.after).session
        if place.conversation:
            owner = served_owner(caller.owner)
            return service.store.conversation(place.conversation, owner=owner)
    return Session()


class _RequestRun:
    """Executes a stored run on behalf of one request.

    If the client disconnects, the run is cancelled only if this request has executed it. A request
    that only waited for another process must not cancel what an approver has resumed there.
    """

    def __init__(self, service: Service, id: str, options: RunOptions, on_event: Listener) -> None:
        self._service, self._id, self._options, self._on_event = service, id, options, on_event
        self._has_worked = False
        self._storing = asyncio.Lock()

    async def until_it_stops(self, work: Coroutine[Any, Any, Run]) -> Run:
        task = asyncio.create_task(work)
        try:
            return await asyncio.shield(task)
        except asyncio.CancelledError:
            try:
                # Store the cancellation first, since any server would pick up a run whose lease was
                # merely released.
                async with self._storing:
                    with suppress(StoreError):
                        if self._has_worked:
                            await in_thread(lambda: self._service.rows.cancel(self._id))
            finally:
                await cancel_and_wait([task])
            raise

    async def begin(self, new: NewRun) -> Run:
        async with self._storing:
            self._has_worked, attempts = True, self._service.attempts(new.workflow)
            info, lease = await attempts.begin(new, LEASE_SECONDS, self._options)
        return await self.drive(info, lease)

    async def drive(self, info: RunRow, lease: Lease | None) -> Run:
        """Make attempts until the run ends or waits. If another process holds it, wait for that."""
        attempts, rows = self._service.attempts(info.workflow), self._service.rows
        while True:
            if lease := lease or await attempts.claim(info, LEASE_SECONDS, {}, only_if_due=True):
                self._has_worked = True
                await attempts.attempt(lease, self._options, on_event=self._on_event)
                if run := lease.done_run():
                    return run
                lease = None
            if run := await in_thread(partial(_if_stopped, rows, info)):
                return run
            await asyncio.sleep(_POLL_SECONDS)


def _if_stopped(rows: RunRows, known: RunRow) -> Run | None:
    """The run if it has stopped, or `None` if it is still due. A failed run's error is raised."""
    info = rows.info(known.id, known.nonce)
    if info.status == "failed":
        raise stored_error(info)
    if info.due:
        return None
    run = rows.get(info.id, info.nonce)
    return run if (run.status, run.updated) == (info.status, info.updated) else None
