"""What type checkers are told of tools, so that they can work out a workflow's `deps`."""

from collections.abc import Callable
from types import CodeType
from typing import Any, Concatenate, Protocol, TypeAlias

from typing_extensions import TypeVar

from rath.tools.context import Context

Deps = TypeVar("Deps", contravariant=True, default=Any)

# A function with a `Context` among its first five parameters, of which one may be `self`.
UsesDeps: TypeAlias = (
    Callable[Concatenate[Context[Deps], ...], Any]
    | Callable[Concatenate[Any, Context[Deps], ...], Any]
    | Callable[Concatenate[Any, Any, Context[Deps], ...], Any]
    | Callable[Concatenate[Any, Any, Any, Context[Deps], ...], Any]
    | Callable[Concatenate[Any, Any, Any, Any, Context[Deps], ...], Any]
)


class PlainCallable(Protocol):
    """Any callable but a `Tool`, whose deps would otherwise go unchecked.

    Types cannot say "not". So this asks for a method that every object has, and `Tool` hides it.
    """

    def __call__(self, *args: Any, **kwargs: Any) -> Any: ...
    def __sizeof__(self) -> int: ...


class SomeFunction(Protocol):
    """All that mypy knows of the items of a list of different functions."""

    @property
    def __code__(self) -> CodeType: ...
