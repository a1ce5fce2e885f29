"""The ASGI app: its settings, its routes, and its start and stop."""

from __future__ import annotations

import os
import re
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from contextlib import asynccontextmanager
from typing import Any, Literal

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware as AsgiMiddleware
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from rath._base.threads import in_thread
from rath.engine.middleware import Middleware, checked_middleware
from rath.errors import ConfigError
from rath.flow.workflow import Workflow, distinct_workflows
from rath.llm.provider import Provider, as_provider
from rath.runs.store import Store, open_store
from rath.serve.access import Caller
from rath.serve.agui.routes import ag_ui_endpoints
from rath.serve.bodies import Shape
from rath.serve.chat.routes import chat_endpoints
from rath.serve.endpoints import Endpoint, routes_of
from rath.serve.errors import FINAL, Json
from rath.serve.gate import Gate, http_error
from rath.serve.mcp.routes import mcp_endpoints
from rath.serve.openapi import document
from rath.serve.responses.routes import responses_endpoints
from rath.serve.runs.routes import RunsApi
from rath.serve.service import Service
from rath.session.budget import Budget


class Health(Shape):
    """Whether the server takes runs."""

    status: Literal["ok", "draining"]


def create_app(
    *workflows: Workflow,
    provider: Provider | str | None = None,
    store: Store | str | os.PathLike[str] | None = None,
    temporal: str | None = None,
    api_key: str | None = None,
    identify: Callable[[Request], Caller | Awaitable[Caller | None] | None] | None = None,
    can_approve: bool = False,
    make_deps: Callable[[Any], Any] | None = None,
    budget: Budget | None = None,
    middleware: Iterable[Middleware] = (),
    max_body_bytes: int = 32 * 2**20,
    max_runs: int = 1000,
    allowed_origins: Iterable[str] = (),
    allowed_hosts: Iterable[str] = (),
    drain_seconds: float = 25.0,
) -> Starlette:
    """Create an ASGI app that serves each workflow over OpenAI's two APIs, AG-UI and MCP.

    Args:
        provider: The provider for workflows that have none of their own.
        store: A `Store`, or its URL or path. With it the app keeps conversations, and has `/runs`.
        temporal: The address of a Temporal server, whose workers then execute `/runs`.
        api_key: What clients must send as their key. By default, `RATH_API_KEY`.
        identify: Turns a Starlette request into a `Caller`, or `None` for a 401. It may be async.
        can_approve: Lets every caller approve and deny tool calls. It cannot be used with
            `identify`.
        make_deps: Builds a run's `deps` from the caller's context. It may be async.
        budget: What each run may spend.
        middleware: `rath.Middleware` for every run in this process.
        max_body_bytes: A larger request gets a 413.
        max_runs: How many runs may execute at once. A request beyond that gets a 429.
        allowed_origins: Other sites whose pages may call it, such as `https://example.com`.
        allowed_hosts: The host names that it answers to, besides loopback's. If there is a key or
            `identify` and no names are given, it answers to any.
        drain_seconds: How long runs get to finish when the app stops.

    Raises:
        ConfigError: A setting is wrong, two workflows have one name, or a `speaker` has no
            name of its own.
    """
    key = (os.environ.get("RATH_API_KEY", "").strip() or None) if api_key is None else api_key
    if key is not None and not (isinstance(key, str) and re.fullmatch(r"[!-~]+", key)):
        raise ConfigError("The server's API key must be printable ASCII with no spaces, not empty.")
    for name, hook in (("identify", identify), ("make_deps", make_deps)):
        if hook is not None and not callable(hook):
            raise ConfigError(f"{name} must be a function, not {type(hook).__name__}.")
    if not isinstance(can_approve, bool):
        raise ConfigError(f"can_approve must be True or False, not {can_approve!r}.")
    if can_approve and identify is not None:
        raise ConfigError(
            "With an identify function, that says who may approve: have it return "
            "Caller(..., can_approve=True), and leave out the server's own can_approve."
        )
    for name, limit in (("max_body_bytes", max_body_bytes), ("max_runs", max_runs)):
        if not isinstance(limit, int) or limit < 1:
            raise ConfigError(f"{name} must be 1 or more, not {limit!r}.")
    if not isinstance(drain_seconds, int | float) or not 0 <= drain_seconds <= 86400:
        raise ConfigError(f"drain_seconds must be from 0 to 86400, not {drain_seconds!r}.")
    if budget is not None and not isinstance(budget, Budget):
        raise ConfigError(f"budget takes a rath.Budget, not {budget!r}.")
    if temporal is not None and store is None:
        raise ConfigError("Temporal needs a store too: the one that its workers use.")
    origins = _names(allowed_origins, r"[a-z][\w+.-]*://[^/\s*]+", "origin", "https://example.com")
    hosts = _names(allowed_hosts, r"[\w.-]+|[\da-f]*:[\da-f]*:[\da-f:]*", "host", "example.com")
    if "*" in origins and not key:
        raise ConfigError("The origin * lets any web page run workflows, so it needs an API key.")

    members = distinct_workflows("the server", workflows)
    service = Service(
        workflows={member.name: member for member in members},
        provider=as_provider(provider),
        store=store if isinstance(store, Store | None) else open_store(store),
        temporal=temporal,
        api_key=key,
        identify=identify,
        can_approve=can_approve,
        make_deps=make_deps,
        budget=budget,
        middleware=checked_middleware(middleware),
        max_body_bytes=max_body_bytes,
        max_runs=max_runs,
        drain_seconds=drain_seconds,
    )
    return _app(service, hosts, origins, owns_store=service.store is not store)


def _app(service: Service, hosts: list[str], origins: list[str], *, owns_store: bool) -> Starlette:
    async def health(caller: Caller, request: Request) -> Response:
        return (
            Json(Health(status="draining"), 503) if service.draining else Json(Health(status="ok"))
        )

    async def openapi(request: Request) -> Response:
        await service.caller(request)  # It names the workflows.
        root = request.scope.get("root_path") or "/"
        return Json(await in_thread(lambda: document(endpoints, [*service.workflows], root)))

    runs = None if service.store is None else RunsApi(service)
    work = runs.work if runs else None
    endpoints = [
        *chat_endpoints(service),
        *responses_endpoints(service),
        *ag_ui_endpoints(service),
        *mcp_endpoints(service),
        *(runs.endpoints if runs else ()),
        Endpoint(
            "GET",
            "/health",
            health,
            "health",
            "Check the server",
            answer=Health,
            statuses=(200, 503),
            is_public=True,
        ),
    ]

    @asynccontextmanager
    async def lifespan(_: object) -> AsyncIterator[None]:
        service.reopen()
        if work:
            work.start()
        try:
            yield
        finally:
            left = service.drain()
            if work:
                await work.stop(left)
            if service.store is not None and owns_store:
                service.store.close()

    cors = AsgiMiddleware(
        CORSMiddleware,
        origins,
        allow_methods=["*"],
        allow_headers=["*"],
        # Without these headers, a client in a web page would repeat a failed run.
        expose_headers=["retry-after", *FINAL],
    )
    # Another site's page cannot know the key, but the browser does add the cookies that `identify`
    # may read.
    hosts = hosts or (["*"] if service.api_key or service.identify else [])
    # A mounted app gets no lifespan, so its first request starts the work.
    gate = AsgiMiddleware(
        Gate, work.start if work else None, hosts, ["*"] if service.api_key else origins
    )
    app = Starlette(
        routes=[*routes_of(service, endpoints), Route("/openapi.json", openapi)],
        middleware=[cors, gate] if origins else [gate],
        exception_handlers={HTTPException: http_error},
        lifespan=lifespan,
    )
    app.router.redirect_slashes = False
    app.state._service = service
    return app


def _names(given: Iterable[str], pattern: str, kind: str, example: str) -> list[str]:
    names = [str(n).lower().rstrip("/") for n in ([given] if isinstance(given, str) else given)]
    for name in names:
        if name != "*" and not re.fullmatch(pattern, name):
            raise ConfigError(f"Write an allowed {kind} like {example}, not {name!r}.")
    return names
