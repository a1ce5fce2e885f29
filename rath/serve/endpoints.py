"""`Endpoint`: one declaration from which both a route and its OpenAPI entry are generated."""

from collections.abc import Awaitable, Callable, Iterable, Mapping
from contextlib import nullcontext

import attrs
from pydantic import BaseModel
from starlette.requests import Request
from starlette.routing import Route
from starlette.types import ASGIApp, Receive, Scope, Send

from rath.serve.access import Caller
from rath.serve.service import Service

Handler = Callable[[Caller, Request], Awaitable[ASGIApp]]


@attrs.frozen
class Endpoint:
    """One method on one path. Its handler is called only after the caller is authenticated.

    Attributes:
        name: Its `operationId`.
        body: The model of its body, or where to import one that is costly to load.
        parameters: Its query's fields. One whose alias has a dash is a header.
        answer: The model of its JSON response, if it has one.
        statuses: Its success statuses.
        streams: It can answer with server-sent events.
        takes_slot: It holds one of the `max_runs` slots, from before its body is read until its
            response has ended, so that the slots bound memory too.
        own_errors: Its protocol has its own format for errors.
        is_public: It needs no key, and its handler is given an anonymous caller.
    """

    method: str
    path: str
    handler: Handler
    name: str
    summary: str
    body: type[BaseModel] | str | None = None
    parameters: type[BaseModel] | None = None
    answer: type[BaseModel] | None = None
    statuses: tuple[int, ...] = (200,)
    streams: bool = False
    takes_slot: bool = False
    own_errors: bool = False
    is_public: bool = False


def routes_of(service: Service, endpoints: Iterable[Endpoint]) -> list[Route]:
    by_path: dict[str, dict[str, Endpoint]] = {}
    for endpoint in endpoints:
        by_path.setdefault(endpoint.path, {})[endpoint.method] = endpoint
    return [
        Route(path, _Path(service, methods), methods=list(methods))
        for path, methods in by_path.items()
    ]


@attrs.frozen(eq=False)
class _Path:
    """The ASGI app of one path. Starlette would wrap a function in layers that cost memory."""

    service: Service
    methods: Mapping[str, Endpoint]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope, receive, send)
        endpoint = self.methods["GET" if request.method == "HEAD" else request.method]
        caller = Caller("anonymous") if endpoint.is_public else await self.service.caller(request)
        with self.service.slot() if endpoint.takes_slot else nullcontext():
            response = await endpoint.handler(caller, request)
            await response(scope, receive, send)
