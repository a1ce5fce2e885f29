"""What a tool knows of the run that calls it."""

from collections.abc import Callable
from typing import Any, Generic, NoReturn, TypeVar

import attrs

from rath.errors import ConfigError
from rath.events import Event
from rath.llm.parts import Artifact

Deps = TypeVar("Deps", covariant=True)


def _drop(event: Event) -> None:
    """Outside a run, nobody listens."""


@attrs.frozen
class Context(Generic[Deps]):
    """A tool's view of the run. A parameter of this type is hidden from the model.

    To test a tool alone, pass it `rath.Context(deps)`.

    Attributes:
        deps: What the program passed to the run as `deps=`.
        call_id: The id of this tool call.
        idempotency_key: Names this call, for a service that must not act on it twice.
        artifacts: What earlier tool calls produced, oldest first.
    """

    deps: Deps = attrs.field(repr=False)  # It often holds keys.
    call_id: str = attrs.field(default="", kw_only=True)
    idempotency_key: str = attrs.field(default="", kw_only=True)
    artifacts: tuple[Artifact, ...] = attrs.field(default=(), kw_only=True)
    _emit: Callable[[Event], None] = attrs.field(
        default=_drop, alias="_emit", kw_only=True, repr=False, eq=False
    )


class WithoutDeps(Context[Any]):
    """The context of a tool that is typed to have `deps`, in a run that was given none."""

    def __init__(self, ctx: Context[Any], tool: str) -> None:
        for field in attrs.fields(Context)[1:]:
            object.__setattr__(self, field.name, getattr(ctx, field.name))
        vars(self)["_tool"] = tool

    @property
    def deps(self) -> NoReturn:
        raise no_deps(vars(self)["_tool"])


def no_deps(tool: str) -> ConfigError:
    """The error for a run that lacks the `deps` which a tool's type asks for."""
    return ConfigError(
        f"Tool '{tool}' needs ctx.deps, and this run was given none. Pass deps= on every turn and "
        "resume, or type the parameter as rath.Context[Deps | None]."
    )
