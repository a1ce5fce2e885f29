"""OpenAI's list of models, and its chat completions."""

import time
from functools import partial
from typing import Literal

from starlette.requests import Request
from starlette.types import ASGIApp

from rath.serve.access import Caller
from rath.serve.bodies import Shape, read_json
from rath.serve.chat.completion import Completion, CompletionEncoder
from rath.serve.chat.request import ChatRequest
from rath.serve.endpoints import Endpoint
from rath.serve.errors import Json
from rath.serve.execution import execute
from rath.serve.replies import StreamedReply, WholeReply
from rath.serve.service import Service
from rath.serve.turn import Turn


class Model(Shape):
    """A workflow."""

    id: str
    object: Literal["model"] = "model"
    created: int = int(time.time())
    owned_by: str = "rath"


class ModelList(Shape):
    """The workflows."""

    object: Literal["list"] = "list"
    data: list[Model]


def chat_endpoints(service: Service) -> list[Endpoint]:
    async def list_models(caller: Caller, request: Request) -> ASGIApp:
        return Json(ModelList(data=[Model(id=name) for name in service.workflows]))

    async def get_model(caller: Caller, request: Request) -> ASGIApp:
        return Json(Model(id=service.workflow(request.path_params["model"]).name))

    async def complete(caller: Caller, request: Request) -> ASGIApp:
        asked, prompt = await read_json(request, service.max_body_bytes, ChatRequest.read)
        paths = service.live_paths[service.workflow(asked.model).name]
        start = partial(execute, service, caller, prompt, None)
        turn = Turn(start, paths, streamed=asked.stream, service=service)
        usage = bool(asked.stream_options and asked.stream_options.include_usage)
        encoder = CompletionEncoder(asked.model, include_usage=usage)
        return StreamedReply(turn, encoder) if asked.stream else WholeReply(turn, encoder.whole)

    return [
        Endpoint(
            "POST",
            "/v1/chat/completions",
            complete,
            "createChatCompletion",
            "Run a workflow",
            body=ChatRequest,
            answer=Completion,
            streams=True,
            takes_slot=True,
        ),
        Endpoint(
            "GET", "/v1/models", list_models, "listModels", "List the workflows", answer=ModelList
        ),
        Endpoint(
            "GET", "/v1/models/{model:path}", get_model, "getModel", "Get a workflow", answer=Model
        ),
    ]
