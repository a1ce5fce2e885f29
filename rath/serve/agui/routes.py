"""AG-UI over HTTP: the server's route, and the same response for a user's own app.

AG-UI's models take 7 MiB, so they are loaded when they are first needed.
"""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING

from starlette.requests import Request
from starlette.responses import Response
from starlette.types import ASGIApp

from rath.errors import ConfigError
from rath.flow.stream import EventStream
from rath.runs.records import served_owner
from rath.serve.access import Caller
from rath.serve.answer import live_paths
from rath.serve.bodies import read_json, validated
from rath.serve.endpoints import Endpoint
from rath.serve.replies import StreamedReply
from rath.serve.service import Service
from rath.serve.turn import Turn

if TYPE_CHECKING:
    from ag_ui.core import RunAgentInput


def ag_ui(stream: EventStream, input: RunAgentInput | None = None) -> Response:
    """A Starlette or FastAPI response that sends a run to an AG-UI client.

    A failure is sent as `RUN_ERROR`, and a `Runner`'s approvals and questions as interrupts. A
    client that leaves stops the run, as closing the stream would.

    Args:
        stream: An unread stream from `stream` or `stream_resume`, of a workflow or a `Runner`.
        input: The client's request, for the ids of its thread and run and for what it has
            already been shown. Without it the ids are random.

    Raises:
        ConfigError: `stream` is not such a stream, or a `speaker` has no name of its own.
    """
    from ag_ui.core import RunAgentInput

    from rath.serve.agui.events import AgUiEncoder

    if not isinstance(stream, EventStream):
        raise ConfigError(
            f"ag_ui takes what workflow.stream(...) or runner.stream(...) gives, not a "
            f"{type(stream).__name__}."
        )
    if not isinstance(input, RunAgentInput | None):
        raise ConfigError(
            f"input= takes an ag_ui.core.RunAgentInput, not a {type(input).__name__}."
        )
    stream._require_unread()
    paths = live_paths(stream._workflow) if stream._workflow else set()
    encoder = AgUiEncoder(input)
    turn = Turn(stream._start, paths, streamed=True, shown=encoder.shown, context=stream._context)
    return StreamedReply(turn, encoder)


def ag_ui_endpoints(service: Service) -> list[Endpoint]:
    async def run(caller: Caller, request: Request) -> ASGIApp:
        from rath.serve.agui.events import AgUiEncoder
        from rath.serve.agui.request import AgUiRequest
        from rath.serve.agui.threads import run_thread

        name = service.workflow(request.path_params["workflow"], "workflow").name
        asked = await read_json(request, service.max_body_bytes, partial(validated, AgUiRequest))
        encoder = AgUiEncoder(asked, f"{served_owner(caller.owner)}/")
        start, paths = partial(run_thread, service, caller, name, asked), service.live_paths[name]
        turn = Turn(start, paths, streamed=True, service=service, shown=encoder.shown)
        return StreamedReply(turn, encoder)

    return [
        Endpoint(
            "POST",
            "/ag-ui/{workflow:path}",
            run,
            "runAgUi",
            "Run a workflow for an AG-UI client",
            body="rath.serve.agui.request:AgUiRequest",
            streams=True,
            takes_slot=True,
        )
    ]
