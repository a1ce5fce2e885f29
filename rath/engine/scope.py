"""The scope of a run: what nested work inherits, and the order in which its steps happen."""

from __future__ import annotations

import asyncio
import copy
import itertools
import os
import threading
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, Literal, NoReturn

import attrs

from rath._base.jsonvalue import digest
from rath._base.loops import running_loop
from rath._base.threads import Job, strand
from rath.errors import ConfigError, Paused, StopRun
from rath.events import Event, ReasoningDelta, TextDelta
from rath.llm.provider import Provider
from rath.session.session import Session
from rath.session.trace import Step, Trace
from rath.tools.context import Context

if TYPE_CHECKING:
    from rath.engine.middleware import Layer
    from rath.engine.resume import Gate
    from rath.engine.step import ActiveStep
    from rath.flow.handoff import Relay
    from rath.journal.journal import Journal
    from rath.session.approval import Answerer, Approver

Listener = Callable[[Event], object]
# Gives a step's name and a hash of its input. It is called only where they are needed.
Identity = Callable[[], tuple[str, str]]

override_provider: ContextVar[Provider | None] = ContextVar("rath_override", default=None)
active_scope: ContextVar[Scope | None] = ContextVar("rath_scope", default=None)


class RunState:
    """What all the branches of one run share.

    Attributes:
        gate: On a resume, it holds new steps back until the recorded ones have been reached.
        stop: The error after which no step may begin.
        pauses: One error for each thing that the run waits for.
        open: Its scopes that have been entered and not left.
        tasks: The tasks that user code started and that have called rath, with their branches.
        providers: Those whose models have called tools, by `id`. Their keys are masked in errors.
    """

    def __init__(self, journal: Journal | None = None, gate: Gate | None = None) -> None:
        self.journal, self.gate = journal, gate
        self.lock = threading.Lock()
        self.stop: Exception | None = None
        self.pauses: list[Paused] = []
        self.open: set[Scope] = set()
        self.tasks: dict[asyncio.Task[Any], Branch] = {}
        self.step_numbers = itertools.count(1)
        self.branch_names: Counter[str] = Counter()
        self.providers: dict[int, Provider] = {}


class Branch:
    """Steps that happen one after another. A step's key is its branch's key and its ordinal.

    rath reserves a key for each branch that it starts. A task or thread that user code starts has
    only a `namespace`, and is named by its first step, because the order in which those start is
    not repeatable. So are the steps of middleware, which can come and go.

    Attributes:
        halt: A sticky error that came through here. The branch begins no further step.
        contained: The sticky errors that end this branch and no more, such as its own budget's.
        detached: It runs in the background, so its errors reach only those who read its result.
        end: How its scope was left.
        host: On a resume, the task that entered its scope.
    """

    def __init__(
        self, run: RunState, parent: Branch | None = None, key: str = "", namespace: str = ""
    ) -> None:
        self.run, self.parent, self.key, self.namespace = run, parent, key, namespace
        self.count = 0
        self.strand: object = None
        self.halt: Exception | None = None
        self.contained: list[Exception] = []
        self.detached = False
        self.end: Literal["returned", "raised", "cancelled"] | None = None
        self.host: asyncio.Task[Any] | None = None
        self._task: asyncio.Task[Any] | None = None
        self._halt_beside: Exception | None = None
        self._spawned: dict[object, Branch] = {}
        if run.gate and not namespace:
            run.gate.reached(self)

    def here(self) -> Branch:
        """This branch, or the one for the caller if user code has started a task or a thread."""
        if self.strand is None or (token := strand()) is self.strand:
            return self
        if token not in self._spawned:
            branch = Branch(self.run, self, namespace=self.namespace or f"{self.key}/")
            self._spawned[token], branch.halt = branch, self.halt
            if running_loop() and (task := asyncio.current_task()):
                branch._task = task
                self.run.tasks[task] = branch
                task.add_done_callback(lambda _: self.run.tasks.pop(task, None))
        return self._spawned[token]

    def claim(self, identity: Identity, suffix: str = "") -> Branch:
        """The branch inside the next step, or with the suffix `w` inside the next workflow.

        It raises the error that has stopped this branch, if one has.
        """
        self.check()
        if self.namespace and not self.count and self.run.journal:
            name = self.namespace + digest(identity())[:12]
            with self.run.lock:
                self.run.branch_names[name] += 1
                self.key = f"{name}.{self.run.branch_names[name]}"
            if self.run.gate:
                self.run.gate.reached(self)
        inner = Branch(self.run, self, f"{self.key}/{self.count + 1}{suffix}")
        self.count += 1  # Only now, or the gate could take the place for one that was passed over.
        return inner

    def check(self) -> None:
        """Raise the error that has stopped the branch, if one has."""
        if error := self.run.stop or self.halted:
            self.halt_with(error)
            raise error

    def holds(self, other: Branch | None) -> bool:
        """Whether `other` is this branch, or one inside it."""
        while other and other is not self:
            other = other.parent
        return other is self

    @property
    def halted(self) -> Exception | None:
        """The sticky error of this branch, or of a task or thread that it started."""
        return self.halt or self._halt_beside

    def halt_with(self, error: Exception) -> None:
        """Mark the branch. A pause gives way to any other sticky error."""
        if self.halt is None or isinstance(self.halt, Paused):
            self.halt = error
        if self.namespace and self.parent:
            self.parent._halt_beside = self.halt

    def stop_run(self, error: Exception) -> NoReturn:
        """Raise an error after which no branch of the run takes another step."""
        self.run.stop = self.run.stop or error
        self.halt_with(error)
        raise error

    @property
    def outcome(self) -> str | None:
        """Its `end`, or that of the user's task which it stands for."""
        if (task := self._task) is None or not task.done():
            return self.end
        return "cancelled" if task.cancelled() else "raised" if task.exception() else "returned"

    def lineage(self) -> list[Branch]:
        """This branch and each that it is part of."""
        branches = [self]
        while parent := branches[-1].parent:
            branches.append(parent)
        return branches

    def progress(self) -> list[int]:
        """How far its lineage has got. Returning counts as a step."""
        return [branch.count + (branch.outcome == "returned") for branch in self.lineage()]


@attrs.define(eq=False, repr=False, kw_only=True)
class Scope:
    """One invocation of a workflow, or one part of it. `with` makes it the current one.

    Leaving it raises the sticky error that came up inside, even if user code caught that.

    Attributes:
        id: Names the invocation of the workflow.
        input: The session that the workflow was given.
        provider: The run's `provider=`.
        bound: The provider of the nearest session that has one, for the fresh session of a tool.
        model: The model that the program names for its requests, whatever overrides that.
        middleware: The run's, outermost first.
        screens: The input screens that have seen the session of the workflow that owns them.
        innermost: rath's own middleware. It sees each real call, and none that others answered.
        step: The nearest step that it is part of.
        step_id: What its events carry.
        forked: Sibling branches will be merged with this one.
        in_tool: A tool call or middleware is running it, so its answer is not the user's.
        loop: The event loop on which it was made.
        steps: Its trace so far.
        jobs: What was started in the background here. A failure or a cancel stops it.
        relay: Follows the hand-offs of the agents that run directly inside it.
    """

    branch: Branch = attrs.field(factory=lambda: Branch(RunState()))
    parent: Scope | None = None
    id: str = attrs.field(factory=lambda: os.urandom(8).hex())
    input: Session = attrs.field(default=Session())
    path: tuple[str, ...] = ()
    provider: Provider | None = None
    bound: Provider | None = None
    model: str | None = None
    deps: Any = None
    approve: Approver | None = None
    answer: Answerer | None = None
    middleware: tuple[Layer, ...] = ()
    screens: tuple[Layer, ...] = ()
    innermost: tuple[Layer, ...] = ()
    listeners: tuple[Listener, ...] = ()
    step: ActiveStep[Any] | None = None
    step_id: str = ""
    forked: bool = False
    in_tool: bool = False
    loop: asyncio.AbstractEventLoop | None = attrs.field(init=False, factory=running_loop)
    steps: list[Step] = attrs.field(init=False, factory=list)
    jobs: list[Job[Any]] = attrs.field(init=False, factory=list)
    relay: Relay | None = attrs.field(init=False, default=None)
    _outer: Scope | None = attrs.field(init=False, default=None)
    _gave_no_deps: bool = attrs.field(init=False, default=False)

    def child(self, branch: Branch, **changes: Any) -> Scope:
        """A scope inside this one, which inherits all but the `changes`."""
        return attrs.evolve(self, parent=self, branch=branch, **changes)

    def fork(self, identity: Identity) -> Scope:
        """A scope for a workflow, which takes its place in the order of steps now."""
        return self.child(self.branch.here().claim(identity, "w"), step_id="")

    def __enter__(self) -> Scope:
        self._outer = active_scope.get()
        active_scope.set(self)
        self.branch.strand = strand()
        self.branch.run.open.add(self)
        if self.branch.run.gate and running_loop():
            self.branch.host = asyncio.current_task()
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        branch = self.branch
        active_scope.set(self._outer)
        branch.run.open.discard(self)
        if self._gave_no_deps and isinstance(error, AttributeError | TypeError):
            _blame_deps(error)
        if self.parent:
            self.parent.jobs += [job for job in self.jobs if not job.outcome.done()]
        if stop := find_error(error, StopRun):
            branch.run.stop = branch.run.stop or stop
            branch.halt_with(stop)
        halt, ordinary = branch.halted, isinstance(error, Exception | None)
        branch.end = "cancelled" if not ordinary else "raised" if error or halt else "returned"
        if halt is None:
            return
        if branch.parent and not (branch.detached or halt in branch.contained):
            branch.parent.halt_with(halt)
        if error is not halt and ordinary:
            if error is not None and (so_far := partial_session(error)):
                attach_partial_result(halt, session=so_far)  # Its own may be one branch's.
            raise halt

    async def __aenter__(self) -> Scope:
        return self.__enter__()

    async def __aexit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        try:
            if error is not None and not isinstance(error, Paused):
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
        """What instructions, a `forward` or the middleware of a request know of the run."""
        self._gave_no_deps = self.deps is None
        return Context(
            self.deps,
            artifacts=session.artifacts,
            path=self.path,
            session=session,
            _emit=self.emit,
            _ask=self.ask,
        )

    @property
    def nearest(self) -> Scope:
        """Where a `Context` that was made here is being used. A plain thread inherits no scope."""
        active = active_scope.get()
        return active if active and active.branch.run is self.branch.run else self

    async def ask(self, text: str, kind: Any) -> Any:
        from rath.engine.question import ask

        return await ask(self.nearest, text, kind)

    def providers(self, own: Provider | None, session: Session) -> tuple[Provider | None, ...]:
        """The providers that could run, in their order of rank."""
        return override_provider.get(), own, self.provider, session.provider or self.bound

    def known_providers(self) -> list[Provider]:
        """Those whose keys an error here could hold."""
        return [*filter(None, (self.provider, self.bound)), *self.branch.run.providers.values()]

    def emit(self, event: Event) -> None:
        """Send an event up, marked as coming from here."""
        if self.listeners:
            event = self.marked(event)
            for listener in self.listeners:
                listener(event)

    def marked(self, event: Event) -> Event:
        if type(event) is TextDelta or type(event) is ReasoningDelta:  # The hot path.
            return type(event)(event.text, path=self.path, scope_id=self.id, step_id=self.step_id)
        event = copy.copy(event)
        object.__setattr__(event, "path", self.path)
        object.__setattr__(event, "scope_id", self.id)
        object.__setattr__(event, "step_id", self.step_id)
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
    """The run's `deps`, `ask`, and the artifacts in the running workflow's input, for a `forward`.

    Raises:
        ConfigError: No workflow is running.
    """
    if (scope := active_scope.get()) is None:
        raise ConfigError("current_context() works only inside a run, such as in a forward.")
    return scope.context(scope.input)


def find_error(error: BaseException | None, *kinds: type[Exception]) -> Exception | None:
    """The error if it is of one of these kinds, also where a task group has wrapped it."""
    if isinstance(error, BaseExceptionGroup):
        return next(filter(None, (find_error(inner, *kinds) for inner in error.exceptions)), None)
    return error if isinstance(error, kinds) else None


def partial_session(error: BaseException) -> Session | None:
    """The work so far that an error holds."""
    session = getattr(error, "session", None)
    return session if isinstance(session, Session) else None


def attach_partial_result(error: BaseException, **work: Session | Trace) -> None:
    """Put the work so far on any error that ends a run, unless it uses those names itself."""
    for name, value in work.items():
        if isinstance(getattr(error, name, None), Session | Trace | None):
            with suppress(AttributeError):  # The error is frozen.
                setattr(error, name, value)
