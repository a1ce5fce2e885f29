"""What the routes of one server share."""

from __future__ import annotations

import asyncio
import copy
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, TypeVar

import attrs
from starlette.requests import Request

from rath._base.jsonvalue import MAX_DEPTH, loads, too_deep
from rath._base.threads import call_user_function, in_thread
from rath.engine.middleware import Middleware
from rath.errors import ConfigError, DataError
from rath.flow.workflow import Workflow
from rath.llm.provider import Provider
from rath.runs.store import Store
from rath.serve.access import Caller, require_key
from rath.serve.answer import Paths
from rath.serve.errors import ApiError
from rath.session.budget import Budget

T = TypeVar("T")
BODY_SECONDS = 60.0
_LARGE_BYTES = 2**18  # Reading more than this would hold up the other requests.
_SOON = {"retry-after": "1"}


@attrs.define(kw_only=True, repr=False)
class Service:
    """The settings and the state of one app.

    Attributes:
        live_paths: For each workflow, the agents whose words a client may see as they come.
        running: How many of the `max_runs` slots are taken.
        bodies: How many requests to /runs hold a body.
        cut_offs: Called when `drain_seconds` have passed since the server began to stop.
    """

    workflows: Mapping[str, Workflow]
    live_paths: Mapping[str, Paths]
    provider: Provider | None
    store: Store | None
    temporal: str | None
    api_key: str | None
    identify: Callable[[Request], Any] | None
    can_approve: bool
    make_deps: Callable[[Any], Any] | None
    budget: Budget | None
    middleware: tuple[Middleware, ...]
    max_body_bytes: int
    max_runs: int
    drain_seconds: float
    running: int = 0
    bodies: int = 0
    cut_offs: set[Callable[[], None]] = attrs.field(factory=set)
    _deadline: asyncio.TimerHandle | None = attrs.field(init=False, default=None)

    @property
    def draining(self) -> bool:
        """The server has begun to stop, and begins no run."""
        return self._deadline is not None

    def drain(self) -> float:
        """Begin to stop, unless it has. It gives the seconds that runs have left."""
        loop = asyncio.get_running_loop()
        if self._deadline is None:
            self._deadline = loop.call_later(self.drain_seconds, self._cut_off)
        return max(0.0, self._deadline.when() - loop.time())

    def reopen(self) -> None:
        """Take runs again, since an app can be served twice."""
        if self._deadline is not None:
            self._deadline.cancel()
            self._deadline = None

    def _cut_off(self) -> None:
        for cut in list(self.cut_offs):
            cut()

    def workflow(self, name: str, param: str = "model") -> Workflow:
        """The workflow of that name, or a 404."""
        if name in self.workflows:
            return self.workflows[name]
        message = f"There is no {param} {name!r:.80}. Use one of: {', '.join(self.workflows)}."
        raise ApiError(404, message, code=f"{param}_not_found", param=param)

    async def caller(self, request: Request) -> Caller:
        """Who is asking, or a 401. With both a key and `identify`, both must pass."""
        if self.api_key is not None:
            require_key(request, self.api_key)
        if self.identify is None:
            return Caller("default", can_approve=self.can_approve)
        caller = await call_user_function(self.identify, request)
        if caller is None:
            message = "This request's credentials are missing or wrong."
            raise ApiError(401, message, code="invalid_api_key")
        if not isinstance(caller, Caller):
            raise ConfigError(
                f"identify must return a rath.serve.Caller or None, not {type(caller).__name__}."
            )
        return caller

    async def deps(self, caller: Caller) -> Any:
        if self.make_deps is None:
            return None
        return await call_user_function(
            self.make_deps, copy.deepcopy(caller.context)
        )  # As a Runner's is.

    async def read_json(self, request: Request, read: Callable[[dict[str, Any]], T]) -> T:
        """What `read` makes of the body, which must be a JSON object within the limits."""
        body = await self._read(request)
        if len(body) > _LARGE_BYTES:
            return await in_thread(lambda: read(_parsed(body)))
        return read(_parsed(body))

    async def _read(self, request: Request) -> bytearray:
        body, stated = bytearray(), request.headers.get("content-length", "")
        if not (stated.isdecimal() and float(stated) > self.max_body_bytes):
            try:
                async with asyncio.timeout(BODY_SECONDS):
                    async for piece in request.stream():
                        body += piece
                        if len(body) > self.max_body_bytes:
                            break
                    else:
                        return body
            except TimeoutError:
                message = f"The body took over {BODY_SECONDS:g} s to arrive."
                raise ApiError(408, message, code="body_too_slow") from None
        message = f"The body is larger than this server's limit of {self.max_body_bytes} bytes."
        raise ApiError(413, message, code="body_too_large")

    @contextmanager
    def slot(self) -> Iterator[None]:
        """Hold a place for one run. It raises a 429 if none is free, and a 503 while draining."""
        if self.draining:
            raise ApiError(503, "The server is stopping.", code="draining", headers=_SOON)
        if self.running >= self.max_runs:
            message = f"The server is at its limit of {self.max_runs} runs. Try again soon."
            raise ApiError(429, message, code="too_many_runs", headers=_SOON)
        self.running += 1
        try:
            yield
        finally:
            self.running -= 1

    @contextmanager
    def body_slot(self) -> Iterator[None]:
        """Hold a place for the body of a request that may start no run here, or raise a 429."""
        if self.bodies >= self.max_runs:
            message = f"The server is reading its limit of {self.max_runs} bodies. Try again soon."
            raise ApiError(429, message, code="too_many_runs", headers=_SOON)
        self.bodies += 1
        try:
            yield
        finally:
            self.bodies -= 1


def _parsed(body: bytearray) -> dict[str, Any]:
    try:
        value = loads(body.decode("utf-8-sig") or "{}")
    except UnicodeDecodeError:
        raise ApiError(400, "The body must be JSON in UTF-8.", code="invalid_json") from None
    except DataError as error:
        raise ApiError(400, f"The body cannot be read. {error}", code="invalid_json") from None
    if not isinstance(value, dict):
        raise ApiError(400, "The body must be a JSON object.", code="invalid_json")
    if too_deep(value):
        message = f"The body is nested more than {MAX_DEPTH} levels deep."
        raise ApiError(400, message, code="invalid_json")
    return value
