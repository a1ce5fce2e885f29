"""Types that let a type checker infer a workflow's `deps` from its tools."""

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

    The type system has no negation. So this protocol requires `__sizeof__`, which every object has,
    and `Tool` tells type checkers that it lacks that method.
    """

    def __call__(self, *args: Any, **kwargs: Any) -> Any: ...
    def __sizeof__(self) -> int: ...


class SomeFunction(Protocol):
    """Matches `function`, the type that mypy infers for a list of different functions."""

    @property
    def __code__(self) -> CodeType: ...
