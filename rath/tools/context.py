"""The context that a run passes to tools and middleware."""

from collections.abc import Awaitable, Callable, Mapping
from typing import TYPE_CHECKING, Any, Generic, TypeVar, overload

import attrs

from rath._base.threads import block
from rath.errors import ConfigError
from rath.events import Event, ToolProgress
from rath.llm.parts import Artifact

if TYPE_CHECKING:
    from rath.session.session import Session

Deps = TypeVar("Deps", covariant=True)
T = TypeVar("T")


def _drop(event: Event) -> None:
    """Discard an event. Outside a run there are no listeners."""


async def _nobody_to_ask(text: str, kind: Any) -> Any:
    raise ConfigError(
        "ctx.ask works in a run's tools, middleware and forward. To test a tool that asks, run it "
        "with rath.testing.scripted and answer=."
    )


async def _not_in_a_tool(ctx: "Context[Any]", tool: Any, arguments: Mapping[str, Any]) -> Any:
    raise ConfigError("ctx.call works only with the context that a run has given to a tool.")


@attrs.frozen
class Context(Generic[Deps]):
    """Gives a tool or middleware access to the current run.

    Add a parameter of this type to a tool to receive it. The model does not see that parameter. To
    test a tool on its own, pass it `rath.Context(deps)`.

    Attributes:
        deps: What the program passed to the run as `deps=`.
        call_id: The id of this tool call.
        idempotency_key: A key for this call that stays the same when the run resumes. Pass it to
            any service that must not act twice.
        artifacts: What earlier tool calls produced, oldest first.
        path: The names of the workflows that are running, outermost first.
        session: The conversation so far. It is set for instructions, `forward` and model
            middleware, and is `None` in a tool.
        caller: The name of the tool that made this call, or `None` if the model did.
    """

    deps: Deps = attrs.field(repr=False)  # It often holds keys.
    call_id: str = attrs.field(default="", kw_only=True)
    idempotency_key: str = attrs.field(default="", kw_only=True)
    artifacts: tuple[Artifact, ...] = attrs.field(default=(), kw_only=True)
    path: tuple[str, ...] = attrs.field(default=(), kw_only=True)
    session: "Session | None" = attrs.field(default=None, kw_only=True, repr=False)
    caller: str | None = attrs.field(default=None, kw_only=True)
    _emit: Callable[[Event], None] = attrs.field(
        default=_drop, alias="_emit", kw_only=True, repr=False, eq=False
    )
    _ask: Callable[[str, Any], Awaitable[Any]] = attrs.field(
        default=_nobody_to_ask, alias="_ask", kw_only=True, repr=False, eq=False
    )

    _call: "Callable[[Context[Any], Any, Mapping[str, Any]], Awaitable[Any]]" = attrs.field(
        default=_not_in_a_tool, alias="_call", kw_only=True, repr=False, eq=False
    )

    @overload
    def ask(self, text: str) -> str: ...
    @overload
    def ask(self, text: str, type: type[T]) -> T: ...
    @overload
    def ask(self, text: str, type: Any) -> Any: ...
    def ask(self, text: str, type: Any = str) -> Any:
        """Ask the user a question, and return the answer as a value of `type`.

        The run's `answer=` callback supplies the answer. Without one, a `Runner` pauses the run.
        When it resumes, the calling code starts again from the top and `ask` returns the recorded
        answer. So ask before you do anything that has a side effect.

        Raises:
            AnswerRequired: There is no answer yet. Do not catch this error: it pauses the run.
            ConfigError: The type has no JSON form.
        """
        return block(lambda: self.aask(text, type))

    @overload
    async def aask(self, text: str) -> str: ...
    @overload
    async def aask(self, text: str, type: type[T]) -> T: ...
    @overload
    async def aask(self, text: str, type: Any) -> Any: ...
    async def aask(self, text: str, type: Any = str) -> Any:
        """The async form of `ask`."""
        return await self._ask(text, type)

    def call(self, tool: Any, /, **arguments: Any) -> Any:
        """Call another tool or a function from inside a tool, and return its result.

        The call is treated like one from the model. It is recorded as a step, and the tool's
        approval and the run's middleware and budget apply. The result is plain JSON, so that it is
        the same after a resume. Its artifacts and citations are added to those of the calling tool.

        Raises:
            ToolError: The arguments were refused, the tool failed, or a person denied the call.
            ApprovalRequired: The call is not approved yet. Do not catch this error: it pauses the
                run.
        """
        return block(lambda: self.acall(tool, **arguments))

    async def acall(self, tool: Any, /, **arguments: Any) -> Any:
        """The async form of `call`."""
        return await self._call(self, tool, arguments)

    def progress(self, text: str) -> None:
        """Send the run's listeners a `ToolProgress` event, from blocking or async code.

        It is not stored, and the model does not see it.
        """
        self._emit(ToolProgress(self.call_id, str(text)))


@attrs.frozen
class _MissingDeps:
    """A placeholder for `deps` that a tool requires and the run did not provide."""

    tool: str


class _ContextWithoutDeps(Context[Any]):
    def __getattribute__(self, name: str) -> Any:
        if isinstance(value := super().__getattribute__(name), _MissingDeps):
            raise no_deps(value.tool)
        return value


def without_deps(ctx: Context[Any], tool: str) -> Context[Any]:
    """Copy the context so that reading `deps` raises `ConfigError`."""
    rest = {field.name: getattr(ctx, field.name) for field in attrs.fields(Context)[1:]}
    return _ContextWithoutDeps(_MissingDeps(tool), **rest)


def no_deps(tool: str) -> ConfigError:
    """The error for a run that lacks the `deps` which a tool's type asks for."""
    return ConfigError(
        f"Tool '{tool}' needs ctx.deps, and this run was given none. Pass deps= on every turn and "
        "resume, or use make_deps with a Runner, a server or a command. If the tool can do "
        "without, type the parameter as rath.Context[Deps | None]."
    )
