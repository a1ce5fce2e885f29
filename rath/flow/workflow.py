"""`Workflow`, the base class of everything that takes a session and returns one."""

from __future__ import annotations

import inspect
import itertools
import re
import weakref
from collections.abc import Awaitable, Callable, Coroutine, Iterable, Sequence
from contextlib import AbstractAsyncContextManager, nullcontext
from typing import Any, Generic, TypedDict, TypeVar, Unpack, overload

from rath._base.threads import block, call_user_function
from rath.engine.middleware import Layer, Middleware, checked_middleware
from rath.engine.run import Background, reserve_scope, run_scoped, spent_before
from rath.engine.scope import Listener, RunState, Scope
from rath.errors import ConfigError, RunError
from rath.flow.stream import EventStream
from rath.llm.messages import legal_name
from rath.llm.provider import Provider
from rath.middleware.budget import Meter
from rath.middleware.spans import add_spans, workflow_span
from rath.session.approval import Answerer, Approver
from rath.session.budget import Budget
from rath.session.session import Out, Session, as_session, pending_session
from rath.tools.result import ToolResult
from rath.tools.static_types import Deps, UsesDeps
from rath.tools.tool import Tool, tool

T = TypeVar("T")

# A journal records a hand-off's target by name, so a resumed run looks it up among these.
_instances: weakref.WeakValueDictionary[int, Workflow] = weakref.WeakValueDictionary()
_numbers = itertools.count()


class OptionsWithoutDeps(TypedDict, total=False):
    provider: Provider | str | None
    budget: Budget | None
    approve: Approver | None
    answer: Answerer | None
    middleware: Sequence[Middleware] | None


class RunOptions(OptionsWithoutDeps, total=False):
    """The options of a run. Nested workflows inherit them.

    Attributes:
        provider: The provider for workflows that have none of their own. The returned session is
            bound to it.
        deps: Any object, which tools and instructions can read as `ctx.deps`.
        budget: What the run may spend, with all its nested workflows.
        approve: A function that receives each `Approval`, and returns `True`, `False`, a reason to
            deny, or a `Grant`.
        answer: A function that receives each `Question`, and returns the answer.
        middleware: Wraps every request and tool call. The first is the outermost.
    """

    deps: Any


class Workflow(Generic[Deps, Out]):
    """Takes a session and returns one. Subclass it and write `forward`, blocking or async.

    A workflow keeps no per-run state, so one object can serve many threads and tasks at once. A
    `Workflow[Deps, Out]` needs `deps` of the type `Deps`, and returns sessions whose `output` is an
    `Out`.

    Attributes:
        name: Used in event paths, as the author of messages, and as a routing label. By default,
            the class's name in snake case.
        description: Describes it to the model, in a router's menu and in `as_tool`. By default, the
            first paragraph of a subclass's docstring.
        speaker: The inner workflow whose text begins the answer, so that the server can stream it.
            It needs a name that no other inner workflow has.
    """

    name: str = "workflow"
    description: str = ""
    speaker: Workflow | None = None
    _is_agent = False

    def __init__(self, *, name: str | None = None, description: str | None = None) -> None:
        _instances[workflow_count()] = self
        if name is not None:
            if not isinstance(name, str) or not name.strip():
                raise ConfigError(f"A workflow's name must be some text, not {name!r}.")
            self.name = name
        if description is not None:
            if not isinstance(description, str):
                raise ConfigError(f"The description of {self.name!r} must be a string.")
            self.description = description

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if "name" not in vars(cls):
            cls.name = re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "_", cls.__name__).lower()
        if "description" not in vars(cls) and cls.__doc__:
            cls.description = inspect.cleandoc(cls.__doc__).partition("\n\n")[0]
        # `inspect.signature` would evaluate annotations, which may be forward references.
        if inspect.isfunction(forward := vars(cls).get("forward")) and (
            forward.__code__.co_argcount - len(forward.__defaults__ or ()) > 2
        ):
            raise ConfigError(
                f"{cls.__name__}.forward must take only (self, session). "
                "For deps, call rath.current_context() in it."
            )

    def forward(self, session: Session) -> Session | Awaitable[Session]:
        """Do the workflow's work. Override this. A blocking `forward` runs in a thread."""
        raise ConfigError(f"{type(self).__name__} needs a method forward(self, session).")

    @overload
    def run(
        self: Workflow[None, T],
        input: Session | str,
        *,
        deps: Deps = ...,
        **options: Unpack[OptionsWithoutDeps],
    ) -> Session[T]: ...
    @overload
    def run(
        self, input: Session | str, *, deps: Deps, **options: Unpack[OptionsWithoutDeps]
    ) -> Session[Out]: ...
    def run(self, input: Session | str, **options: Unpack[RunOptions]) -> Session:
        """Run the workflow, and block until it ends. This also works inside an event loop.

        A string `input` is a new conversation's first message. `RunOptions` lists the options.
        """
        return block(lambda: self.arun(input, **options))

    @overload
    async def arun(
        self: Workflow[None, T],
        input: Session | str,
        *,
        deps: Deps = ...,
        **options: Unpack[OptionsWithoutDeps],
    ) -> Session[T]: ...
    @overload
    async def arun(
        self, input: Session | str, *, deps: Deps, **options: Unpack[OptionsWithoutDeps]
    ) -> Session[Out]: ...
    async def arun(self, input: Session | str, **options: Unpack[RunOptions]) -> Session:
        """The async form of `run`. Cancelling it stops the model's request and any async tools."""
        return await self._run(as_session(input), checked_options(options), None)

    @overload
    def stream(
        self: Workflow[None, Any],
        input: Session | str,
        *,
        deps: Deps = ...,
        **options: Unpack[OptionsWithoutDeps],
    ) -> EventStream: ...
    @overload
    def stream(
        self, input: Session | str, *, deps: Deps, **options: Unpack[OptionsWithoutDeps]
    ) -> EventStream: ...
    def stream(self, input: Session | str, **options: Unpack[RunOptions]) -> EventStream:
        """Run the workflow as a stream of events, which ends with `Done` or `Failed`.

        Closing the stream cancels the run.
        """
        session, checked = as_session(input), checked_options(options)
        return EventStream(
            lambda listener: self._run(session, checked, listener),
            reserve_scope(self.name, session),
            workflow=self,
        )

    @overload
    def start(
        self: Workflow[None, T],
        input: Session | str,
        *,
        deps: Deps = ...,
        **options: Unpack[OptionsWithoutDeps],
    ) -> Session[T]: ...
    @overload
    def start(
        self, input: Session | str, *, deps: Deps, **options: Unpack[OptionsWithoutDeps]
    ) -> Session[Out]: ...
    def start(self, input: Session | str, **options: Unpack[RunOptions]) -> Session:
        """Start the workflow in the background, and return a pending session at once."""
        session, checked = as_session(input), checked_options(options)
        scope = reserve_scope(self.name, session)
        job = Background(scope, lambda: self._run(session, checked, None))
        return pending_session(job)

    def as_tool(
        self, *, name: str | None = None, description: str | None = None
    ) -> Tool[UsesDeps[Deps]]:
        """Wrap the workflow as a tool, which runs it on one string in a new session.

        The tool's result is the answer. Its usage, artifacts and citations are added to the
        caller's session.
        """

        inheriting: Workflow = self  # It inherits the caller's deps.

        async def delegate(input: str) -> ToolResult:
            session = await inheriting.arun(input)
            if not session.answers:
                raise RunError(f"{self.name!r} ended without an answer.")
            return ToolResult(session.text, session.artifacts, citations=session.citations)

        vars(delegate)["runs_a_workflow"] = True  # So a replay compares the steps inside it.
        return tool(
            delegate,
            name=name or legal_name(self.name),
            description=description or self.description or f"Ask {self.name}.",
        )

    def _run(
        self,
        session: Session,
        options: RunOptions,
        listener: Listener | None,
        run: RunState | None = None,
    ) -> Coroutine[Any, Any, Session]:
        own = self._own_middleware
        return run_with_options(self.name, session, self._forward, options, listener, run, own)

    @property
    def _own_middleware(self) -> Sequence[Middleware]:
        return getattr(self, "middleware", ()) if self._is_agent else ()

    async def _forward(self, session: Session) -> Session:
        with workflow_span(self.name, agent=self._is_agent):
            result = await call_user_function(self.forward, session)
            if not isinstance(result, Session):
                hint = " To answer with text, return session.assistant(text)."
                raise ConfigError(
                    f"{type(self).__name__}.forward must return a Session, "
                    f"not {type(result).__name__}.{hint * isinstance(result, str)}"
                )
            return await result  # It may be pending.

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.name!r}>"


def workflow_count() -> int:
    """A number above that of every workflow that has been made so far."""
    return next(_numbers)


def workflows_made_before(count: int | None) -> list[Workflow]:
    """The live workflows that were created before this `workflow_count()`, or all for `None`."""
    found = (ref() for ref in _instances.valuerefs() if count is None or ref.key < count)
    return [workflow for workflow in found if workflow is not None]


def run_with_options(
    name: str,
    session: Session,
    body: Callable[[Session], Awaitable[Session]],
    options: RunOptions,
    listener: Listener | None = None,
    run: RunState | None = None,
    own_middleware: Sequence[Middleware] = (),
) -> Coroutine[Any, Any, Session]:
    """Run `body` as a workflow of this name, with rath's own middleware for budgets and spans."""

    def set_up(scope: Scope) -> AbstractAsyncContextManager[object]:
        add_spans(scope)
        if (budget := options.get("budget")) is None:
            return nullcontext()
        meter = Meter(budget, *spent_before(scope))
        # Put it outside the enclosing budgets, so that they do not count what it refuses.
        scope.innermost = (Layer(meter, scope.branch), *scope.innermost)
        return meter.clock()

    return run_scoped(
        name,
        session,
        body,
        provider=options.get("provider"),
        deps=options.get("deps"),
        approve=options.get("approve"),
        answer=options.get("answer"),
        middleware=options.get("middleware"),
        own_middleware=own_middleware,
        on_event=listener,
        set_up=set_up,
        run=run,
    )


def checked_options(options: RunOptions) -> RunOptions:
    if unknown := options.keys() - RunOptions.__optional_keys__:
        known = ", ".join(RunOptions.__annotations__)
        raise ConfigError(f"A run has no option {min(unknown)!r}. The options are: {known}.")
    if "middleware" in options:
        options["middleware"] = checked_middleware(options["middleware"]) or None
    return options


def distinct_workflows(owner: str, workflows: Iterable[Workflow]) -> tuple[Workflow, ...]:
    """Validate the members of a `Router` or a `Parallel`, whose names must differ."""
    members = tuple(workflows) if isinstance(workflows, Iterable) else ()
    if not members:
        raise ConfigError(f"Give {owner} a list of at least one workflow.")
    names = set()
    for member in members:
        if not isinstance(member, Workflow):
            example = f"{member.__name__}()" if isinstance(member, type) else "Agent(...)"
            raise ConfigError(f"Give {owner} Workflow objects, such as {example}, not {member!r}.")
        if member.name in names:
            raise ConfigError(
                f"Two workflows in {owner} are named {member.name!r}. Give each its own name=."
            )
        names.add(member.name)
    return members
