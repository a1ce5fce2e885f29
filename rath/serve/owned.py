"""One caller's stored runs. Their ids are `OWNER/ID`, so no request can name another owner's."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Annotated

import attrs
from pydantic import Field

from rath._base.threads import in_thread
from rath.errors import ConfigError, ConflictError, DataError, NotFoundError
from rath.runs.admission import admitted, admitted_verdicts
from rath.runs.records import NewRun, RunInfo, RunRow, served_owner
from rath.serve.access import Caller
from rath.serve.errors import ApiError, invalid
from rath.serve.service import Service
from rath.session.approval import Answer, Verdict
from rath.session.session import Session

_ID = "[A-Za-z0-9_:@-][A-Za-z0-9_.:@-]{0,99}"
RunId = Annotated[str, Field(pattern=f"^{_ID}$")]
ConversationName = Annotated[str, Field(pattern=f"^(?:run:)?{_ID}$")]


@attrs.frozen
class Place:
    """Where a new run goes.

    Attributes:
        id: The id that the caller uses, without the owner.
        after: The stored id of the turn that it follows: by default the latest, and with "" none.
    """

    id: str
    conversation: str | None
    after: str | None = None


def public_id(stored_id: str) -> str:
    return stored_id.rpartition("/")[2]


def conflict(run: RunInfo, advice: str) -> ApiError:
    message = f"The run {public_id(run.id)!r} is {run.status}. {advice}"
    return ApiError(409, message, code=f"run_{run.status}")


@contextmanager
def unless_busy(conversation: str | None) -> Iterator[None]:
    """Turn a conflict while storing a new turn into a 409."""
    try:
        yield
    except ConflictError:
        message = (
            f"The latest turn of the conversation {conversation!r} is running or waiting. "
            "Let it end or cancel it, and then send this one again."
        )
        raise ApiError(409, message, code="conversation_busy", param="conversation") from None


class Owned:
    """The store as one caller may use it, on every protocol."""

    def __init__(self, service: Service, caller: Caller) -> None:
        self._service, self._caller = service, caller
        self.rows, self.owner = service.rows, served_owner(caller.owner)

    async def find(self, id: str) -> RunRow | None:
        with suppress(NotFoundError):
            if re.fullmatch(_ID, id):
                run = await in_thread(lambda: self.rows.info(f"{self.owner}/{id}"))
                return run if (run.owner, run.executor) == (self.owner, "server") else None
        return None

    async def get(self, id: str, kind: str = "run") -> RunRow:
        """The caller's run of that id, or a 404."""
        if run := await self.find(id):
            return run
        raise ApiError(404, f"There is no {kind} {id!r:.110}.", code=f"{kind}_not_found")

    async def turns(self, conversation: str) -> tuple[RunInfo, ...]:
        """The runs of the caller's conversation of that name, oldest first."""
        assert self._service.store is not None
        try:
            return await self._service.store.alist_turns(conversation, owner=self.owner)
        except NotFoundError:
            return ()

    async def pause_ids(self, run: RunRow) -> set[str]:
        """The ids of all the approvals and questions that a run has had, also the settled ones."""
        return {pause.id for pause in await in_thread(lambda: self.rows.pauses(run.id))}

    async def place(
        self, id: str, conversation: str | None, continues: str | None, kind: str = "run"
    ) -> Place:
        """Place a new run. If it names no conversation and no earlier run, it starts a new one."""
        if continues is None:
            return Place(id, conversation) if conversation else Place(id, f"run:{id}", "")
        earlier = await self.get(continues, kind)
        if conversation not in (None, earlier.conversation):
            raise invalid("conversation", f"must be that of the {kind} which is continued")
        if earlier.status != "done":
            raise conflict(earlier, f"Only a {kind} that is done can be continued.")
        return Place(id, earlier.conversation, earlier.id)

    async def new_run(self, workflow: str, message: Session, place: Place) -> NewRun:
        """Build a new run, and apply the input guards so that it is ready to store."""
        service, id = self._service, f"{self.owner}/{place.id}"
        known = id, workflow, message, self._caller.context, service.budget, self.owner
        new = NewRun(*known, place.conversation, place.after, service.executor)
        return await admitted(service.attempts(workflow), new)

    async def decide(self, run: RunRow, verdicts: Mapping[str, Verdict], param: str) -> None:
        """Store all the verdicts or none. Without `can_approve`, only answers are allowed."""
        only_answers = all(isinstance(verdict, Answer) for verdict in verdicts.values())
        if not (only_answers or self._caller.can_approve):
            why = "the server was started without --can-approve (can_approve=True)"
            if self._service.identify:
                why = "`identify` gave it no can_approve"
            message = f"This caller may not decide approvals: {why}."
            raise ApiError(403, message, code="approval_not_allowed")
        verdicts = await admitted_verdicts(self._service.attempts(run.workflow), run, verdicts)
        try:
            await in_thread(lambda: self.rows.decide(run.id, verdicts))
        except (ConfigError, DataError) as error:
            message = str(error).replace(repr(run.id), repr(public_id(run.id)))
            if isinstance(error, DataError):
                raise ApiError(400, message, code="invalid_value", param=param) from None
            raise ApiError(409, message, code="not_pending", param=param) from None
