"""What a tool or middleware knows of the run that calls it."""

from collections.abc import Callable
from typing import Any, Generic, TypeVar

import attrs

from rath.errors import ConfigError
from rath.events import Event
from rath.llm.parts import Artifact

Deps = TypeVar("Deps", covariant=True)


def _drop(event: Event) -> None:
    """Outside a run, nobody listens."""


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
    """

    deps: Deps = attrs.field(repr=False)  # It often holds keys.
    call_id: str = attrs.field(default="", kw_only=True)
    idempotency_key: str = attrs.field(default="", kw_only=True)
    artifacts: tuple[Artifact, ...] = attrs.field(default=(), kw_only=True)
    path: tuple[str, ...] = attrs.field(default=(), kw_only=True)
    _emit: Callable[[Event], None] = attrs.field(
        default=_drop, alias="_emit", kw_only=True, repr=False, eq=False
    )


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
        "resume, or type the parameter as rath.Context[Deps | None]."
    )
