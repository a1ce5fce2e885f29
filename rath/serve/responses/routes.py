"""The routes under /v1/responses. A stored response is a run, under the response's id."""

import os
import time
from functools import partial
from typing import Literal

from starlette.requests import Request
from starlette.types import ASGIApp

from rath._base.threads import in_thread
from rath.serve.access import Caller
from rath.serve.bodies import Shape, read_json
from rath.serve.endpoints import Endpoint
from rath.serve.errors import Json, invalid
from rath.serve.execution import execute
from rath.serve.owned import Owned, conflict
from rath.serve.replies import StreamedReply, WholeReply
from rath.serve.responses.events import ResponseEncoder
from rath.serve.responses.request import ResponseRequest
from rath.serve.responses.response import Response, stored_response
from rath.serve.service import Service
from rath.serve.turn import Turn


class DeletedResponse(Shape):
    """The response is gone."""

    id: str
    object: Literal["response"] = "response"
    deleted: Literal[True] = True


def responses_endpoints(service: Service) -> list[Endpoint]:
    one = "/v1/responses/{id}"
    return [
        Endpoint(
            "POST",
            "/v1/responses",
            partial(_create, service),
            "createResponse",
            "Run a workflow",
            body=ResponseRequest,
            answer=Response,
            streams=True,
            takes_slot=True,
        ),
        Endpoint(
            "GET",
            one,
            partial(_get, service),
            "getResponse",
            "Get a stored response",
            answer=Response,
        ),
        Endpoint(
            "DELETE",
            one,
            partial(_delete, service),
            "deleteResponse",
            "Delete a stored response",
            answer=DeletedResponse,
        ),
    ]


async def _create(service: Service, caller: Caller, request: Request) -> ASGIApp:
    asked, prompt = await read_json(request, service.max_body_bytes, ResponseRequest.read)
    paths = service.live_paths[service.workflow(asked.model).name]
    id, place = f"resp_{os.urandom(16).hex()}", None
    conversation, previous = asked.conversation_name, asked.previous_response_id
    if conversation is not None or previous is not None or (asked.store and service.store):
        place = await Owned(service, caller).place(id, conversation, previous, "response")
    response = Response(
        id=id,
        model=asked.model,
        created_at=int(time.time()),
        store=asked.store and place is not None,
        previous_response_id=previous,
        conversation={"id": conversation} if conversation else None,
        instructions=asked.instructions or None,
        max_output_tokens=asked.max_output_tokens,
    )
    start = partial(execute, service, caller, prompt, place, store=asked.store)
    turn = Turn(start, paths, streamed=asked.stream, service=service)
    if asked.stream:
        return StreamedReply(turn, ResponseEncoder(response))
    return WholeReply(turn, response.ended)


async def _get(service: Service, caller: Caller, request: Request) -> ASGIApp:
    if request.query_params.get("stream", "false") != "false":
        raise invalid("stream", "must be false: a stored response is given whole")
    row = await Owned(service, caller).get(request.path_params["id"], "response")
    return Json(await in_thread(lambda: stored_response(row, service.rows.get(row.id))))


async def _delete(service: Service, caller: Caller, request: Request) -> ASGIApp:
    row = await Owned(service, caller).get(id := request.path_params["id"], "response")
    if not id.startswith("resp_"):
        raise invalid("id", "must be that of a response, and not of another run")
    if row.status in ("running", "waiting"):
        raise conflict(row, "Let it end, or cancel it.")
    await in_thread(lambda: service.rows.delete(row.id))
    return Json(DeletedResponse(id=id))
