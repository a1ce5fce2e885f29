"""The routes under /runs."""

from __future__ import annotations

import re
from collections.abc import AsyncIterator
from contextlib import nullcontext, suppress
from functools import partial

from starlette.requests import Request
from starlette.responses import Response, StreamingResponse
from starlette.routing import Route

from rath._base.threads import in_thread
from rath.errors import ConfigError, ConflictError, NotFoundError
from rath.runs.records import RunRow, served_owner
from rath.runs.store import Store, rows_of
from rath.serve.access import Caller
from rath.serve.errors import ApiError, Json, invalid
from rath.serve.runs.events import Follower, summary, whole
from rath.serve.runs.request import (
    ID,
    NewRun,
    read_last_event,
    read_listing,
    read_new_run,
    read_verdicts,
)
from rath.serve.runs.work import Work
from rath.serve.service import Service

MAX_FOLLOWERS = 1000


class RunsApi:
    """A run is stored as `OWNER/ID`, so no request can name another owner's."""

    def __init__(self, service: Service, store: Store) -> None:
        self._service, self._rows = service, rows_of(store)
        self.work = Work(service, self._rows)
        self._followers = 0
        self.routes = [
            Route("/runs", self._runs, methods=["GET", "POST"]),
            Route("/runs/{id}", self._get),
            Route("/runs/{id}/events", self._follow),
            Route("/runs/{id}/cancel", self._cancel, methods=["POST"]),
            Route("/runs/{id}/approvals", self._decide, methods=["POST"]),
            Route("/runs/{id}/resume", self._resume, methods=["POST"]),
        ]

    async def _runs(self, request: Request) -> Response:
        caller = await self._service.caller(request)
        if request.method == "POST":
            with self._service.body_slot():
                new = await self._service.read_json(request, read_new_run)
                return await self._create(caller, new)
        asked = read_listing(request.query_params)
        page = await in_thread(
            lambda: self._rows.page(*asked, served_owner(caller.owner), served=True)
        )
        return Json({"object": "list", "data": list(map(summary, page)), "next": page.next})

    async def _create(self, caller: Caller, asked: NewRun) -> Response:
        service, id, owner = self._service, asked.id, served_owner(caller.owner)
        name = service.workflow(asked.workflow, "workflow").name
        conversation, after = await self._place(caller, asked)
        info = known = await self._find(caller, id)
        if info is None:
            new = (f"{owner}/{id}", name, asked.input, caller.context, service.budget, owner)
            create = partial(self._rows.create, *new, conversation=conversation, after=after)
            try:
                with nullcontext() if service.temporal else service.slot():  # Temporal has a queue.
                    # This is another request's run, if that has just taken the id.
                    info = await in_thread(lambda: create(executor="server"))
            except ConflictError:
                message = (
                    f"The latest turn of the conversation {conversation!r} is running or waiting. "
                    "Let it end or cancel it, and then send this one again."
                )
                raise ApiError(
                    409, message, code="conversation_busy", param="conversation"
                ) from None
        wanted = "server", owner, name, asked.input.id, conversation
        found = info.executor, info.owner, info.workflow, info.message_id, info.conversation
        if found != wanted or (after and after != info.parent):
            message = f"The run {id!r} exists, with another workflow or input. Use a new id."
            raise ApiError(409, message, code="run_exists", param="id")
        if not known:
            self.work.begin(info)
        return await self._show(info, 200 if known else 201)

    async def _place(self, caller: Caller, asked: NewRun) -> tuple[str | None, str | None]:
        """A new run's conversation, and its `after`. One that names neither begins its own."""
        if asked.continues is None:
            return (asked.conversation, None) if asked.conversation else (f"run:{asked.id}", "")
        earlier = await self._own(caller, asked.continues)
        if asked.conversation not in (None, earlier.conversation):
            raise invalid("continues", "must be a run of the conversation that is named")
        if earlier.status != "done":
            raise _conflict(earlier, "Only a run that is done can be continued.")
        return earlier.conversation, earlier.id

    async def _get(self, request: Request) -> Response:
        return await self._show(await self._named(request))

    async def _cancel(self, request: Request) -> Response:
        info = await self._named(request)
        await self.work.cancel(info.id)
        return await self._show(info)

    async def _decide(self, request: Request) -> Response:
        caller = await self._service.caller(request)
        info = await self._own(caller, request.path_params["id"])
        if not caller.can_approve:
            why = "the server was started without --can-approve (can_approve=True)"
            if self._service.identify:
                why = "`identify` gave it no can_approve"
            message = f"This caller may not decide approvals: {why}."
            raise ApiError(403, message, code="approval_not_allowed")
        self._service.workflow(info.workflow, "workflow")
        try:
            with self._service.body_slot():
                given = await self._service.read_json(request, read_verdicts)
                await in_thread(lambda: self._rows.decide(info.id, given))
        except ConfigError as error:
            message = str(error).replace(repr(info.id), repr(summary(info)["id"]))
            raise ApiError(409, message, code="not_pending", param="verdicts") from None
        return await self._go_on(info)

    async def _resume(self, request: Request) -> Response:
        info = await self._named(request)
        self._service.workflow(info.workflow, "workflow")
        if info.status == "cancelled":
            raise _conflict(info, "Start a new one.")
        try:
            await in_thread(lambda: self._rows.reopen(info.id))
        except ConflictError:
            message = "The conversation has gone on without this run. Send its request again."
            raise ApiError(409, message, code="conversation_moved_on") from None
        return await self._go_on(info)

    async def _go_on(self, info: RunRow) -> Response:
        now = await in_thread(lambda: self._rows.info(info.id))
        response = await self._show(now)
        if now.due:
            self.work.begin(now)
        return response

    async def _follow(self, request: Request) -> Response:
        info, after = await self._named(request), read_last_event(request.headers)
        if self._followers >= MAX_FOLLOWERS:
            message = f"The server is at its limit of {MAX_FOLLOWERS} event streams."
            raise ApiError(429, message, code="too_many_streams", headers={"retry-after": "1"})
        heard = self._service.live_paths.get(info.workflow, set())
        follower = Follower(self._rows, info, after, self.work.drafts, heard)

        async def counted() -> AsyncIterator[str]:
            self._followers += 1
            try:
                with self.work.watch.alarm(info.id) as alarm:
                    async for text in follower.events(alarm, lambda: self._service.draining):
                        yield text
            finally:
                self._followers -= 1

        headers = {"cache-control": "no-store", "x-accel-buffering": "no"}
        events = () if request.method == "HEAD" else counted()
        return StreamingResponse(events, headers=headers, media_type="text/event-stream")

    async def _show(self, info: RunRow, status: int = 200) -> Response:
        return Json(await in_thread(lambda: whole(self._rows, info.id)), status)

    async def _named(self, request: Request) -> RunRow:
        return await self._own(await self._service.caller(request), request.path_params["id"])

    async def _own(self, caller: Caller, id: str) -> RunRow:
        if info := await self._find(caller, id):
            return info
        raise ApiError(404, f"There is no run {id!r:.110}.", code="run_not_found")

    async def _find(self, caller: Caller, id: str) -> RunRow | None:
        owner = served_owner(caller.owner)
        with suppress(NotFoundError):
            if re.fullmatch(ID, id):
                info = await in_thread(lambda: self._rows.info(f"{owner}/{id}"))
                return info if (info.owner, info.executor) == (owner, "server") else None
        return None


def _conflict(info: RunRow, advice: str) -> ApiError:
    message = f"The run {summary(info)['id']!r} is {info.status}. {advice}"
    return ApiError(409, message, code=f"run_{info.status}")
