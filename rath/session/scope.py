"""The scope of a run: what nested work inherits, and where its events and steps go."""

from __future__ import annotations

import copy
import os
from collections.abc import Callable
from contextlib import suppress
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any

from rath._base.loops import running_loop
from rath._base.threads import Job, strand
from rath.errors import ApprovalRequired, ConfigError
from rath.events import Event, ReasoningDelta, TextDelta
from rath.llm.provider import Provider
from rath.session.branch import Branch, Identity, RunState
from rath.session.session import Session
from rath.session.trace import Step, Trace
from rath.tools.context import Context

if TYPE_CHECKING:
    from rath.session.approval import Approver
    from rath.session.budget import Meter

Listener = Callable[[Event], object]

override_provider: ContextVar[Provider | None] = ContextVar("rath_override", default=None)
active_scope: ContextVar[Scope | None] = ContextVar("rath_scope", default=None)


class Scope:
    """One invocation of a workflow, or one part of it. `with` makes it the current one.

    Leaving it raises the sticky error that came up inside, even if user code caught that.

    Attributes:
        input: The session that the workflow was given.
        provider: The run's `provider=`.
        bound: The provider of the nearest session that has one, for the fresh session of a tool.
        menu: While a router asks the model, the names of the workflows that it offers.
        forked: Sibling branches will be merged with this one.
        in_tool: A tool call is running it.
        by_default: A router is running it because nothing else applies.
        detached: It runs in the background, so its errors reach only those who read its result.
        loop: The event loop on which it was made.
        jobs: What was started in the background here. A failure or a cancel stops it.
    """

    input: Session = Session()
    path: tuple[str, ...] = ()
    provider: Provider | None = None
    bound: Provider | None = None
    deps: Any = None
    approve: Approver | None = None
    meters: tuple[Meter, ...] = ()
    listeners: tuple[Listener, ...] = ()
    menu: tuple[str, ...] = ()
    forked = in_tool = by_default = False
    id: str

    def __init__(self, parent: Scope | None = None, branch: Branch | None = None) -> None:
        if parent:
            self.__dict__.update(parent.__dict__)
        else:
            self.id = os.urandom(8).hex()
        self.parent, self.loop = parent, running_loop()
        self.branch = branch or Branch(RunState())
        self.detached = self._gave_no_deps = False
        self.steps: list[Step] = []
        self.jobs: list[Job[Any]] = []

    def fork(self, identity: Identity) -> Scope:
        """A scope on a branch of its own, which takes its place in the order of steps now."""
        return Scope(self, self.branch.here().fork(identity))

    def __enter__(self) -> Scope:
        self._outer = active_scope.get()
        active_scope.set(self)
        self.branch.strand = strand()
        self.branch.run.open.add(self)
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        active_scope.set(self._outer)
        self.branch.run.open.discard(self)
        if self._gave_no_deps and isinstance(error, AttributeError | TypeError):
            _blame_deps(error)
        if self.parent:
            self.parent.jobs += [job for job in self.jobs if not job.outcome.done()]
        if (halt := self.branch.halted) is None:
            self.branch.returned = error is None
            return
        inherited = self.parent.meters if self.parent else ()
        own_budget = any(halt in meter.errors for meter in self.meters[len(inherited) :])
        if self.branch.parent and not (self.detached or own_budget):
            self.branch.parent.halt_with(halt)
        if error is not halt and isinstance(error, Exception | None):
            if error is not None and (so_far := held_session(error)):
                hold(halt, session=so_far)  # Its own may be that of one branch, or of a tool.
            raise halt

    async def __aenter__(self) -> Scope:
        return self.__enter__()

    async def __aexit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        try:
            if error is not None and not isinstance(error, ApprovalRequired):
                await self.stop_jobs()
        finally:
            self.__exit__(kind, error, traceback)

    async def stop_jobs(self) -> None:
        for job in self.jobs:
            job.cancel()
        for job in self.jobs:
            await job.wait()

    @property
    def author(self) -> str:
        return self.path[-1] if self.path else "agent"

    @property
    def trace(self) -> Trace:
        return Trace(tuple(self.steps))

    def context(self, session: Session) -> Context[Any]:
        """What instructions or a `forward` know of the run."""
        self._gave_no_deps = self.deps is None
        return Context(self.deps, artifacts=session.artifacts)

    def providers(self, own: Provider | None, session: Session) -> tuple[Provider | None, ...]:
        """The providers that could run, in their order of rank."""
        return override_provider.get(), own, self.provider, session.provider or self.bound

    def emit(self, event: Event) -> None:
        """Send an event up, marked as coming from here."""
        if self.listeners:
            event = self.marked(event)
            for listener in self.listeners:
                listener(event)

    def marked(self, event: Event) -> Event:
        if type(event) is TextDelta or type(event) is ReasoningDelta:  # The hot path.
            return type(event)(event.text, path=self.path, scope_id=self.id)
        event = copy.copy(event)
        object.__setattr__(event, "path", self.path)
        object.__setattr__(event, "scope_id", self.id)
        return event

    def record(self, step: Step) -> None:
        """Add a step to the trace of this scope, and of those around it."""
        scope: Scope | None = self
        while scope:
            scope.steps.append(step)
            scope = scope.parent


def _blame_deps(error: Exception) -> None:
    note = "This run has no deps, so ctx.deps was None. Pass deps= on every turn and resume."
    if "NoneType" in str(error) and note not in getattr(error, "__notes__", ()):
        error.add_note(note)


def current_scope() -> Scope:
    """The scope of the running workflow, or outside any an empty one."""
    return active_scope.get() or Scope()


def current_context() -> Context[Any]:
    """The run's `deps`, and the artifacts in the running workflow's input, for a `forward`.

    Raises:
        ConfigError: No workflow is running.
    """
    if (scope := active_scope.get()) is None:
        raise ConfigError("current_context() works only inside a run, such as in a forward.")
    return scope.context(scope.input)


def describe(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}" if str(error) else type(error).__name__


def held_session(error: BaseException) -> Session | None:
    session = getattr(error, "session", None)
    return session if isinstance(session, Session) else None


def hold(error: BaseException, **work: Session | Trace) -> None:
    """Put the work so far on any error that ends a run, unless it uses those names itself."""
    for name, value in work.items():
        if isinstance(getattr(error, name, None), Session | Trace | None):
            with suppress(AttributeError):  # The error is frozen.
                setattr(error, name, value)
