"""What a tool or middleware knows of the run that calls it."""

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
    """Outside a run, nobody listens."""


async def _nobody_to_ask(text: str, kind: Any) -> Any:
    raise ConfigError(
        "ctx.ask works in a run's tools, middleware and forward. To test a tool that asks, run it "
        "with rath.testing.scripted and answer=."
    )


async def _not_in_a_tool(ctx: "Context[Any]", tool: Any, arguments: Mapping[str, Any]) -> Any:
    raise ConfigError("ctx.call works only with the context that a run has given to a tool.")


@attrs.frozen
class Context(Generic[Deps]):
    """The run as a tool or middleware sees it. A tool's parameter of this type is hidden.

    To test a tool alone, pass it `rath.Context(deps)`.

    Attributes:
        deps: What the program passed to the run as `deps=`.
        call_id: The id of this tool call.
        idempotency_key: Names this call, for a service that must not act on it twice.
        artifacts: What earlier tool calls produced, oldest first.
        path: The names of the workflows that are running, outermost first.
        session: The conversation so far, for instructions, a `forward` and a request's middleware.
            A tool has none.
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
        """Ask the user a question, and give the answer as a value of `type`.

        The run's `answer=` answers it, or else a `Runner` waits. On the resume the calling code
        starts again and gets the recorded answer, so ask before anything that has an effect.

        Raises:
            AnswerRequired: Nobody has answered yet. Let it pass, so that the run can wait.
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
        """From a tool, call another tool or a function as the model would, and give its value.

        The call is a recorded step, with that tool's approval and the run's middleware and budget.
        The value is plain JSON, the same on a resume. Its artifacts and citations join this call's.

        Raises:
            ToolError: The arguments were refused, the tool failed, or a person denied the call.
            ApprovalRequired: Nobody has decided yet. Let it pass, so that the run can wait.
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
class _Missing:
    """Stands for the `deps` that this tool's type asks for."""

    tool: str


class _Guarded(Context[Any]):
    def __getattribute__(self, name: str) -> Any:
        if isinstance(value := super().__getattribute__(name), _Missing):
            raise no_deps(value.tool)
        return value


def without_deps(ctx: Context[Any], tool: str) -> Context[Any]:
    """A copy whose `deps` raises when it is read, for a tool that is typed to have some."""
    rest = {field.name: getattr(ctx, field.name) for field in attrs.fields(Context)[1:]}
    return _Guarded(_Missing(tool), **rest)


def no_deps(tool: str) -> ConfigError:
    """The error for a run that lacks the `deps` which a tool's type asks for."""
    return ConfigError(
        f"Tool '{tool}' needs ctx.deps, and this run was given none. Pass deps= on every turn and "
        "resume, or use make_deps with a Runner, a server or a command. If the tool can do "
        "without, type the parameter as rath.Context[Deps | None]."
    )
