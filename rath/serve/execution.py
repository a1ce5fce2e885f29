"""Running a workflow while its client waits: in memory, or as a turn of a stored conversation."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING

from rath._base.threads import cancel_and_wait, in_thread
from rath.engine.run import done
from rath.engine.scope import Listener
from rath.errors import NotFoundError, Paused, StoreError
from rath.events import Waiting
from rath.flow.workflow import RunOptions
from rath.runs.records import LEASE_SECONDS, Run, RunRow, served_owner
from rath.serve.access import Caller
from rath.serve.errors import stored_error
from rath.serve.owned import Owned, Place, conflict, unless_busy
from rath.serve.prompt import Prompt
from rath.serve.service import Service
from rath.session.approval import Verdict
from rath.session.session import Session, continued

if TYPE_CHECKING:
    from rath.runs.store.lease import Lease

_POLL_SECONDS = 0.1
_Claim = tuple[RunRow, "Lease | None"]


async def execute(
    service: Service,
    caller: Caller,
    prompt: Prompt,
    place: Place | None,
    hear: Listener,
    *,
    store: bool = True,
    can_wait: bool = False,
) -> None:
    """Run a prompt, after the history at its place. `hear` gets `Done` or `Waiting` last.

    A prompt with a place is stored there, unless `store` is false. Unless the client's protocol
    `can_wait`, a run that needs a person is cancelled, and raises.
    """
    history = Session()
    if place is not None and place.after != "":
        history = await in_thread(partial(_history, service, caller, place))
    session, options = prompt.applied(service.provider, history)
    if place is None or not store:
        if history.chunk_table:
            session = continued(history, *session.chunk_table)
        options["middleware"] = (*service.middleware, *(options["middleware"] or ()))
        options |= RunOptions(deps=await service.deps(caller), budget=service.budget)
        await service.workflows[prompt.workflow]._run(session, options, hear)
        return
    new = await Owned(service, caller).new_run(prompt.workflow, session, place)
    begin = partial(service.attempts(prompt.workflow).begin, new, LEASE_SECONDS, options)
    with unless_busy(place.conversation):
        await _attend(service, new.id, begin, options, hear, can_wait=can_wait)


async def resume(
    service: Service, caller: Caller, run: RunRow, verdicts: Mapping[str, Verdict], hear: Listener
) -> None:
    """Store the verdicts, and see the run to its end or its next pause."""

    async def read() -> _Claim:
        return await in_thread(lambda: service.rows.info(run.id, run.nonce)), None

    service.attended.add(run.id)  # Or this server's sweep could take it, and send no text.
    try:
        if verdicts:
            await Owned(service, caller).decide(run, verdicts, "resume")
        await _attend(service, run.id, read, {}, hear, can_wait=True)
    finally:
        service.attended.discard(run.id)


def _history(service: Service, caller: Caller, place: Place) -> Session:
    assert service.store is not None
    with suppress(NotFoundError):
        if place.after:
            return service.rows.get(place.after).session
        if place.conversation:
            owner = served_owner(caller.owner)
            return service.store.conversation(place.conversation, owner=owner)
    return Session()


async def _attend(
    service: Service,
    id: str,
    claim: Callable[[], Awaitable[_Claim]],
    options: RunOptions,
    hear: Listener,
    *,
    can_wait: bool,
) -> None:
    stored = asyncio.Event()

    async def work() -> Run:
        try:
            info, lease = await claim()
        finally:
            stored.set()
        return await _drive(service, info, lease, options, hear)

    task = asyncio.create_task(work())
    try:
        run = await asyncio.shield(task)
    except asyncio.CancelledError:
        # The store is told first, since any server would take up a run that was only released.
        try:
            await stored.wait()
            with suppress(StoreError):
                await in_thread(lambda: service.rows.cancel(id))
        finally:
            await cancel_and_wait([task])
        raise
    if run.status == "done":
        hear(done(run.session, run.trace))
    elif run.status != "waiting":
        raise conflict(run, "Send a new message.")
    elif can_wait:
        hear(Waiting(run))
    else:
        await in_thread(lambda: service.rows.cancel(id))
        paused = Paused(f"The run {id!r} needed a person, and was cancelled.")
        paused.pending = run.pending
        raise paused


async def _drive(
    service: Service, info: RunRow, lease: Lease | None, options: RunOptions, hear: Listener
) -> Run:
    """Attempt the run while it is due. An attempt elsewhere is waited for, and not repeated."""
    attempts, rows, run = service.attempts(info.workflow), service.rows, None
    while info.due:
        if lease := lease or await attempts.claim(info, LEASE_SECONDS, {}, only_if_due=True):
            info = await attempts.attempt(lease, options, hear=hear)
            run, lease = lease.done_run(), None
        else:
            await asyncio.sleep(_POLL_SECONDS)
            info = await in_thread(partial(rows.info, info.id, info.nonce))
    if info.status == "failed":
        raise stored_error(info)
    run = run or await in_thread(partial(rows.get, info.id, info.nonce))
    if run.status in ("running", "failed") or (run.status == "waiting" and not run.pending):
        await asyncio.sleep(_POLL_SECONDS)  # A verdict has come in since `info` was read.
        info = await in_thread(partial(rows.info, info.id, info.nonce))
        if info.due or info.status != "waiting":
            return await _drive(service, info, None, options, hear)
    return run
