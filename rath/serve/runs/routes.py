"""The routes under /runs."""

from __future__ import annotations

import asyncio
import uuid
from collections.abc import AsyncIterator
from contextlib import nullcontext
from functools import partial
from typing import Any

from starlette.requests import Request
from starlette.responses import Response, StreamingResponse

from rath._base.threads import in_thread
from rath.errors import ConflictError
from rath.runs.admission import same_input
from rath.runs.records import RunRow, served_owner
from rath.serve.access import Caller
from rath.serve.bodies import read_json, validated
from rath.serve.endpoints import Endpoint
from rath.serve.errors import ApiError, Json
from rath.serve.messages import read_session
from rath.serve.owned import Owned, conflict, unless_busy
from rath.serve.prompt import Prompt
from rath.serve.runs.events import Follower
from rath.serve.runs.request import Following, Listing, RunRequest, VerdictsRequest
from rath.serve.runs.state import RunPage, RunState, state_of, summary
from rath.serve.runs.work import BackgroundRuns
from rath.serve.screening import with_screened_history
from rath.serve.service import Service
from rath.session.session import Session

MAX_FOLLOWERS = 1000


class RunsApi:
    """Runs that go on in the background, whether or not a client follows them."""

    def __init__(self, service: Service) -> None:
        self._service, self._rows = service, service.rows
        self.work = BackgroundRuns(service, self._rows)
        self._followers = 0
        of_a_run, one = partial(Endpoint, answer=RunState), "/runs/{id}"
        self.endpoints = [
            of_a_run(
                "POST",
                "/runs",
                self._start,
                "startRun",
                "Start a run, or get the one with this id",
                body=RunRequest,
                statuses=(200, 201),
            ),
            Endpoint(
                "GET",
                "/runs",
                self._list,
                "listRuns",
                "List the caller's runs",
                parameters=Listing,
                answer=RunPage,
            ),
            of_a_run("GET", one, self._get, "getRun", "Get a run"),
            of_a_run("POST", f"{one}/cancel", self._cancel, "cancelRun", "End a run for good"),
            of_a_run("POST", f"{one}/resume", self._resume, "resumeRun", "Try a failed run again"),
            of_a_run(
                "POST",
                f"{one}/approvals",
                self._decide,
                "decideRun",
                "Decide tool calls and answer questions",
                body=VerdictsRequest,
            ),
            Endpoint(
                "GET",
                f"{one}/events",
                self._follow,
                "followRun",
                "Follow a run until it ends",
                parameters=Following,
                streams=True,
            ),
        ]

    async def _list(self, caller: Caller, request: Request) -> Response:
        asked, rows = validated(Listing, dict(request.query_params)), self._rows

        def read() -> RunPage:
            owner = served_owner(caller.owner)
            page = rows.page(asked.limit, asked.after, asked.status, owner, served=True)
            return RunPage(data=[summary(rows, run) for run in page], next=page.next)

        return Json(await in_thread(read))

    async def _start(self, caller: Caller, request: Request) -> Response:
        with self._service.body_slot():
            asked, message = await read_json(request, self._service.max_body_bytes, _read_run)
            return await self._create(caller, asked, message)

    async def _create(self, caller: Caller, asked: RunRequest, message: Session) -> Response:
        service, id = self._service, asked.id or uuid.uuid4().hex
        name = service.workflow(asked.workflow, "workflow").name
        owned, prompt = Owned(service, caller), Prompt(name, message)
        message = (await with_screened_history(service, caller, prompt)).session
        place = await owned.place(id, asked.conversation, asked.continues)
        info = known = await owned.find(id)
        if info is None:
            slot = nullcontext() if service.temporal else service.slot()  # Temporal has a queue.
            with slot, unless_busy(place.conversation):
                new = await owned.new_run(name, message, place)
                # This is another request's run, if that has just taken the id.
                info, _ = await asyncio.wrap_future(self._rows.begin(new))
        wanted = "server", owned.owner, name, place.conversation
        found = info.executor, info.owner, info.workflow, info.conversation
        is_same = found == wanted and same_input(info, message)
        if not is_same or (place.after and place.after != info.parent):
            why = f"The run {id!r} exists, with another workflow or input. Use a new id."
            raise ApiError(409, why, code="run_exists", param="id")
        if not known:
            self.work.begin(info)
        return await self._show(info, 200 if known else 201)

    async def _get(self, caller: Caller, request: Request) -> Response:
        return await self._show(await self._named(caller, request))

    async def _cancel(self, caller: Caller, request: Request) -> Response:
        info = await self._named(caller, request)
        await self.work.cancel(info.id)
        return await self._show(info)

    async def _decide(self, caller: Caller, request: Request) -> Response:
        service, info = self._service, await self._named(caller, request)
        with service.body_slot():
            read = partial(validated, VerdictsRequest)
            given = await read_json(request, service.max_body_bytes, read)
            await Owned(service, caller).decide(info, given.read(), "verdicts")
        return await self._go_on(info)

    async def _resume(self, caller: Caller, request: Request) -> Response:
        info = await self._named(caller, request)
        self._service.workflow(info.workflow, "workflow")
        if info.status == "cancelled":
            raise conflict(info, "Start a new one.")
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

    async def _follow(self, caller: Caller, request: Request) -> Response:
        info = await self._named(caller, request)
        last = {"Last-Event-ID": request.headers.get("last-event-id") or "0"}
        after = int(validated(Following, last).last_event)
        if self._followers >= MAX_FOLLOWERS:
            message = f"The server is at its limit of {MAX_FOLLOWERS} event streams."
            raise ApiError(429, message, code="too_many_streams", headers={"retry-after": "1"})
        live_paths = self._service.live_paths.get(info.workflow, set())
        follower = Follower(self._rows, info, after, self.work.previews, live_paths)

        async def counted() -> AsyncIterator[bytes]:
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
        return Json(await in_thread(lambda: state_of(self._rows, info.id)), status)

    async def _named(self, caller: Caller, request: Request) -> RunRow:
        return await Owned(self._service, caller).get(request.path_params["id"])


def _read_run(body: dict[str, Any]) -> tuple[RunRequest, Session]:
    asked = validated(RunRequest, body)
    return asked, read_session(asked.input, "input")
