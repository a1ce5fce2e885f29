"""An AG-UI thread as a stored conversation of its caller.

The client sends every message each time, and may have edited or dropped some. So each run's id is
derived from the id of the user message that it answers, and a new run follows the latest run whose
message the client still has.
"""

from collections.abc import Sequence
from functools import partial

from rath._base.jsonvalue import digest
from rath._base.threads import in_thread
from rath.engine.scope import Listener
from rath.runs.records import RunInfo
from rath.serve.access import Caller
from rath.serve.agui.events import new_id
from rath.serve.agui.interrupts import verdict_of
from rath.serve.agui.request import AgUiRequest
from rath.serve.errors import ApiError, invalid
from rath.serve.execution import execute, resume
from rath.serve.owned import Owned, Place, public_id
from rath.serve.service import Service
from rath.session.approval import Approval, Verdict

_PREFIX = "ag-ui-"


async def run_thread(
    service: Service, caller: Caller, workflow: str, asked: AgUiRequest, on_event: Listener
) -> None:
    """Answer a thread's new message, or go on with its run that was interrupted."""
    if asked.resume:
        turns = [t for t in await _turns(service, caller, asked) if t.workflow == workflow]
        return await _resume(service, caller, asked, turns, on_event)
    place, start = None, 0
    if service.store is not None:
        place, start = _place(asked, await _turns(service, caller, asked))
    prompt = await in_thread(partial(asked.prompt, workflow, start))
    del asked  # It is a second copy of the conversation, which the run does not need.
    return await execute(service, caller, prompt, place, on_event, can_wait=True)


async def _turns(service: Service, caller: Caller, asked: AgUiRequest) -> list[RunInfo]:
    turns = await Owned(service, caller).turns(asked.thread_id)
    return [turn for turn in turns if public_id(turn.id).startswith(_PREFIX)]


def _stem(message_id: str) -> str:
    return _PREFIX + digest(message_id)


def _place(asked: AgUiRequest, turns: Sequence[RunInfo]) -> tuple[Place, int]:
    """Where the new run goes, and the index of the first message that the store lacks there."""
    users = [(at, m.id) for at, m in enumerate(asked.messages) if m.role == "user"]
    if not users:
        raise invalid("messages", "must end with a user's message")
    id = f"{_stem(users[-1][1])}.{new_id()}"
    by_stem = {public_id(turn.id).partition(".")[0]: turn.id for turn in turns}
    for (_, message_id), (following, _) in zip(users[-2::-1], users[::-1], strict=False):
        if after := by_stem.get(_stem(message_id)):
            return Place(id, asked.thread_id, after), following
    return Place(id, asked.thread_id, ""), 0


async def _resume(
    service: Service,
    caller: Caller,
    asked: AgUiRequest,
    turns: Sequence[RunInfo],
    on_event: Listener,
) -> None:
    """Resume the thread's run. An interrupt that someone else has settled takes no verdict."""
    stems = [_stem(message.id) for message in asked.messages if message.role == "user"]
    own = [turn for turn in turns if stems and public_id(turn.id).startswith(stems[-1])] or turns
    if not own:
        message = f"The thread {asked.thread_id!r} has no run to resume."
        raise ApiError(404, message, code="run_not_found")
    owned = Owned(service, caller)
    row = await owned.get(public_id(own[-1].id))
    run = await in_thread(lambda: service.rows.get(row.id))
    pending = {pause.id: pause for pause in run.pending}
    named = {entry.interrupt_id for entry in asked.resume or ()}
    if named - pending.keys() and (unknown := named - await owned.pause_ids(row)):
        message = f"The thread's run has no interrupt {min(unknown)!r:.100}."
        raise ApiError(409, message, code="not_pending", param="resume")
    verdicts: dict[str, Verdict] = {}
    for entry in asked.resume or ():
        pause, cancelled = pending.get(entry.interrupt_id), entry.status == "cancelled"
        if cancelled and caller.can_approve and isinstance(pause, Approval):
            verdicts[pause.id] = False
        elif cancelled and (pause or run.status == "failed"):
            await in_thread(lambda: service.rows.cancel(row.id))
            return await resume(service, caller, row, {}, on_event)
        elif pause and (entry.payload is not None or not isinstance(pause, Approval)):
            verdicts[pause.id] = verdict_of(entry, pause)
    return await resume(service, caller, row, verdicts, on_event)
