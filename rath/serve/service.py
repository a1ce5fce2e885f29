"""What the routes of one server share."""

from __future__ import annotations

import asyncio
import copy
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import attrs
from starlette.requests import Request

from rath._base.threads import call_user_function
from rath.engine.middleware import Middleware
from rath.errors import ConfigError
from rath.flow.workflow import Workflow
from rath.llm.provider import Provider
from rath.runs.attempt import AttemptRunner
from rath.runs.records import Executor
from rath.runs.store import Store, rows_of
from rath.serve.access import Caller, require_key
from rath.serve.answer import Paths, live_paths
from rath.serve.errors import ApiError
from rath.session.budget import Budget

if TYPE_CHECKING:
    from rath.runs.store.run_rows import RunRows

_SOON = {"retry-after": "1"}


@attrs.define(kw_only=True, repr=False)
class Service:
    """The settings and the state of one server. On stdio it has none of the limits of HTTP.

    Attributes:
        live_paths: For each workflow, the agents whose text can be streamed.
        executor: The executor to store with a run, which says who finishes it if it outlives its
            request.
        attended: The ids of the stored runs that a request is executing.
        running: How many of the `max_runs` slots are taken.
        bodies: How many requests to /runs hold a body.
        cut_offs: Callbacks to call once `drain_seconds` have passed after shutdown began.
    """

    workflows: Mapping[str, Workflow]
    live_paths: Mapping[str, Paths] = attrs.field(init=False)
    provider: Provider | None = None
    store: Store | None = None
    temporal: str | None = None
    api_key: str | None = None
    identify: Callable[[Request], Any] | None = None
    can_approve: bool = False
    make_deps: Callable[[Any], Any] | None = None
    budget: Budget | None = None
    middleware: tuple[Middleware, ...] = ()
    max_body_bytes: int = 0
    max_runs: int = 0
    drain_seconds: float = 0.0
    executor: Executor = "server"
    attended: set[str] = attrs.field(factory=set)
    running: int = 0
    bodies: int = 0
    cut_offs: set[Callable[[], None]] = attrs.field(factory=set)
    _deadline: asyncio.TimerHandle | None = attrs.field(init=False, default=None)

    def __attrs_post_init__(self) -> None:
        self.live_paths = {name: live_paths(each) for name, each in self.workflows.items()}

    @property
    def draining(self) -> bool:
        """The server has begun to stop, and begins no run."""
        return self._deadline is not None

    def drain(self) -> float:
        """Begin to shut down, if not already begun. Return the seconds that runs have left."""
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

    @property
    def rows(self) -> RunRows:
        """The stored runs, or a 400 from a server that has no store."""
        if self.store is None:
            message = (
                "This server has no store (--store), so it keeps no conversation to go on with."
            )
            raise ApiError(400, message, code="no_store")
        return rows_of(self.store)

    def attempts(self, name: str) -> AttemptRunner:
        """What executes the stored runs of a workflow."""
        workflow = self.workflow(name, "workflow")
        return AttemptRunner(workflow, self.rows, self.provider, self.make_deps, self.middleware)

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
        return await call_user_function(self.make_deps, copy.deepcopy(caller.context))

    @contextmanager
    def slot(self) -> Iterator[None]:
        """Hold a slot for one run. Raises a 429 if none is free, and a 503 while draining."""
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
        """Hold a slot for the body of a request that takes no run slot, or raise a 429."""
        if self.bodies >= self.max_runs:
            message = f"The server is reading its limit of {self.max_runs} bodies. Try again soon."
            raise ApiError(429, message, code="too_many_runs", headers=_SOON)
        self.bodies += 1
        try:
            yield
        finally:
            self.bodies -= 1
