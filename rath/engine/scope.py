"""The scope of a run: what nested work inherits, and the order in which its steps happen.

A *sticky* error, such as a pause or an exceeded budget, halts the branch in which it was raised.
User code may catch it, but the branch begins no further step, and the error is raised again when
the scope exits.
"""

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
# Returns a step's name and a hash of its input. It is a function so that they are computed only if
# needed.
Identity = Callable[[], tuple[str, str]]

override_provider: ContextVar[Provider | None] = ContextVar("rath_override", default=None)
active_scope: ContextVar[Scope | None] = ContextVar("rath_scope", default=None)


class RunState:
    """What all the branches of one run share.

    Attributes:
        gate: On a resume, it holds new steps back until the recorded ones have been reached.
        stop: The error after which no step may begin.
        pauses: One `Paused` error for each approval or question that the run waits for.
        overriding: The errors that ended an inner run in which a call was waiting for a person.
        open: The scopes that have been entered and not yet exited.
        tasks: The tasks that user code started and that have called rath, with their branches.
        providers: The providers whose models have called tools, by `id()`. Their keys are masked in
            errors.
    """

    def __init__(self, journal: Journal | None = None, gate: Gate | None = None) -> None:
        self.journal, self.gate = journal, gate
        self.lock = threading.Lock()
        self.stop: Exception | None = None
        self.pauses: list[Paused] = []
        self.overriding: list[Exception] = []
        self.open: set[Scope] = set()
        self.tasks: dict[asyncio.Task[Any], Branch] = {}
        self.step_numbers = itertools.count(1)
        self.branch_names: Counter[str] = Counter()
        self.providers: dict[int, Provider] = {}


class Branch:
    """Steps that happen one after another. A step's key is its branch's key and its ordinal.

    rath reserves a key for each branch that it starts. A task or thread that user code starts has
    only a `namespace`, and is named after its first step, because such tasks do not start in a
    repeatable order. A middleware's steps are named in the same way, because middleware can be
    added or removed.

    Attributes:
        halt: The sticky error that halted this branch, if any.
        pause: A pause inside it that a person must decide, even if another error is its `halt`.
        contained: The sticky errors that end this branch but not its parent, such as that of its
            own budget.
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
        self.pause: Exception | None = None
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
        """Reserve the next step's key, or with the suffix `w` a workflow's, as a new branch.

        This raises the error that has stopped this branch, if there is one.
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
        # Count it last, or the gate could think that this position had been skipped.
        self.count += 1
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
        """Halt the branch with a sticky error. Any other error takes priority over a pause."""
        if self.halt is None or isinstance(self.halt, Paused):
            self.halt = error
        if error in self.run.pauses:
            self.pause = error
        if self.namespace and self.parent:
            self.parent._halt_beside = self.halt
            self.parent.pause = self.parent.pause or self.pause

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
        """This branch and all its ancestors, innermost first."""
        branches = [self]
        while parent := branches[-1].parent:
            branches.append(parent)
        return branches

    def progress(self) -> list[int]:
        """The step counts of this branch and its ancestors. Returning counts as a step."""
        return [branch.count + (branch.outcome == "returned") for branch in self.lineage()]


@attrs.define(eq=False, repr=False, kw_only=True)
class Scope:
    """One invocation of a workflow, or one part of it. `with` makes it the current one.

    Exiting it re-raises any sticky error from inside, even if user code caught that error.

    Attributes:
        id: Names the invocation of the workflow.
        input: The session that the workflow was given.
        provider: The run's `provider=`.
        bound: The provider of the nearest bound session, which a tool's new session inherits.
        model: The model that the program configured for its requests, ignoring any test override.
        middleware: The run's, outermost first.
        screens: The input screens that have already checked the session of the workflow that owns
            them.
        innermost: rath's own middleware. It sees each real call, but no call that other middleware
            answered.
        step: The nearest step that it is part of.
        step_id: The `step_id` for its events.
        forked: Whether this is a parallel branch, which will be merged with its siblings.
        in_tool: Whether a tool or middleware is running it, in which case its answer is not for the
            user.
        loop: The event loop on which it was made.
        steps: Its trace so far.
        jobs: The background work started here. A failure or a cancellation stops it.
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
        """A scope for a nested workflow, whose position in the order of steps is reserved now."""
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
        if branch.parent and not branch.detached:
            if branch.pause:
                # The verdict will change this branch's session, so no later step may build on it.
                branch.parent.halt_with(branch.pause)
            if halt not in branch.contained:
                branch.parent.halt_with(halt)
            elif branch.pause:
                branch.run.overriding.append(halt)
        if isinstance(halt, Paused) and error in branch.run.overriding:
            return  # If nobody catches it, the run fails instead of waiting.
        if error is not halt and ordinary:
            if error is not None and (so_far := partial_session(error)):
                # The sticky error's own session may hold only one branch's work.
                attach_partial_result(halt, session=so_far)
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
        """The `Context` for instructions, a `forward`, or a request's middleware."""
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
        """The scope in which a `Context` from here is being used. A plain thread inherits none."""
        active = active_scope.get()
        return active if active and active.branch.run is self.branch.run else self

    async def ask(self, text: str, kind: Any) -> Any:
        from rath.engine.question import ask

        return await ask(self.nearest, text, kind)

    def providers(self, own: Provider | None, session: Session) -> tuple[Provider | None, ...]:
        """The candidate providers, highest priority first."""
        return override_provider.get(), own, self.provider, session.provider or self.bound

    def known_providers(self) -> list[Provider]:
        """The providers whose keys could appear in an error here."""
        return [*filter(None, (self.provider, self.bound)), *self.branch.run.providers.values()]

    def emit(self, event: Event) -> None:
        """Send an event to the listeners, labelled with this scope's path and ids."""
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
    """Return the running workflow's `Context`, for use in a `forward`.

    It has the run's `deps`, `ask`, and the artifacts in the workflow's input.

    Raises:
        ConfigError: No workflow is running.
    """
    if (scope := active_scope.get()) is None:
        raise ConfigError("current_context() works only inside a run, such as in a forward.")
    return scope.context(scope.input)


def find_error(error: BaseException | None, *kinds: type[Exception]) -> Exception | None:
    """The error if it is of one of these kinds, or such an error inside an exception group."""
    if isinstance(error, BaseExceptionGroup):
        return next(filter(None, (find_error(inner, *kinds) for inner in error.exceptions)), None)
    return error if isinstance(error, kinds) else None


def partial_session(error: BaseException) -> Session | None:
    """The work so far that an error holds."""
    session = getattr(error, "session", None)
    return session if isinstance(session, Session) else None


def attach_partial_result(error: BaseException, **work: Session | Trace) -> None:
    """Attach the session and trace so far to an error, unless it uses those names itself."""
    for name, value in work.items():
        if isinstance(getattr(error, name, None), Session | Trace | None):
            with suppress(AttributeError):  # The error is frozen.
                setattr(error, name, value)
