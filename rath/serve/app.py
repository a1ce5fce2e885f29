"""The ASGI app: its settings, its routes, and its start and stop."""

from __future__ import annotations

import os
import re
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from contextlib import asynccontextmanager
from functools import partial
from typing import Any

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware as AsgiMiddleware
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from rath.engine.middleware import Middleware, checked_middleware
from rath.errors import ConfigError
from rath.flow.workflow import Workflow, distinct_workflows
from rath.llm.provider import Provider, as_provider
from rath.runs.store import Store, open_store
from rath.serve.access import Caller, require_host, require_origin
from rath.serve.answer import live_paths
from rath.serve.chat.routes import complete, list_models, show_model
from rath.serve.errors import FINAL, ApiError, Json, public_error
from rath.serve.runs.routes import RunsApi
from rath.serve.runs.work import Work
from rath.serve.service import Service
from rath.session.budget import Budget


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
    """An ASGI app that serves each workflow as a model of its name.

    Args:
        provider: For the workflows that have none of their own.
        store: A `Store`, or its URL or path. With it the app has `/runs`.
        temporal: The address of a Temporal server, whose workers then execute `/runs`.
        api_key: What clients must send as their key. By default, `RATH_API_KEY`.
        identify: Turns a Starlette request into a `Caller`, or `None` for a 401. It may be async.
        can_approve: Without `identify`, lets every caller grant and deny tool calls.
        make_deps: Builds a run's `deps` from the caller's context. It may be async.
        budget: What each run may spend.
        middleware: `rath.Middleware` for every run in this process.
        max_body_bytes: A larger request gets a 413.
        max_runs: How many may run at once. One more gets a 429.
        allowed_origins: Other sites whose pages may call it, such as `https://example.com`.
        allowed_hosts: The names that it answers to, beside loopback's. With a key or `identify`,
            and none given, it answers to any.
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
        live_paths={member.name: live_paths(member) for member in members},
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
    routes = [
        Route("/v1/chat/completions", partial(complete, service), methods=["POST"]),
        Route("/v1/models", partial(list_models, service)),
        Route("/v1/models/{model:path}", partial(show_model, service)),
        Route("/health", partial(_health, service)),
        Route("/openapi.json", partial(_openapi, service)),
    ]
    work = None
    if service.store is not None:
        runs = RunsApi(service, service.store)
        work, routes = runs.work, routes + runs.routes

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
        expose_headers=["retry-after", *FINAL],  # Or a page's client would repeat a failed run.
    )
    # A page has no way to the key, but a browser adds the cookies that `identify` may read.
    hosts = hosts or (["*"] if service.api_key or service.identify else [])
    guard = AsgiMiddleware(_Guard, work, hosts, ["*"] if service.api_key else origins)
    app = Starlette(
        routes=routes,
        middleware=[cors, guard] if origins else [guard],
        exception_handlers={HTTPException: _http_error},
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


class _Guard:
    """Keeps other sites out, and gives every error OpenAI's shape."""

    def __init__(
        self, app: ASGIApp, work: Work | None, hosts: list[str], origins: list[str]
    ) -> None:
        self.app, self.work, self.hosts, self.origins = app, work, hosts, origins

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self.app(scope, receive, send)
        begun = False

        async def watched(message: Message) -> None:
            nonlocal begun
            begun = True
            await send(message)

        try:
            request = Request(scope)
            if scope["path"] != scope.get("root_path", "") + "/health":  # Probes go by address.
                require_host(request, self.hosts)
            require_origin(request, self.origins)
            if self.work:  # A mounted app gets no lifespan.
                self.work.start()
            await self.app(scope, receive, watched)
        except ClientDisconnect:
            pass
        except Exception as error:
            if begun:
                raise
            await public_error(error).response()(scope, receive, send)
        return None


async def _http_error(request: Request, error: Exception) -> Response:
    assert isinstance(error, HTTPException)
    message = f"{error.detail}: {request.method} {request.scope['path']:.200}."
    if error.status_code == 404:
        message += " A client's base URL ends in /v1, and /runs needs a server with a store."
    code = {404: "unknown_url", 405: "method_not_allowed"}.get(error.status_code)
    return ApiError(error.status_code, message, code=code, headers=error.headers).response()


async def _openapi(service: Service, request: Request) -> Response:
    from rath.serve.openapi import document

    await service.caller(request)  # It names the workflows.
    return Json(document(service, request.scope.get("root_path") or "/"))


async def _health(service: Service, request: Request) -> Response:
    if service.draining:
        return Json({"status": "draining"}, 503)
    return Json({"status": "ok"})
