"""`rath.step`: a function of the user's as a step of the run."""

import copy
import inspect
import typing
from collections.abc import Callable
from contextlib import suppress
from typing import Any, ParamSpec, TypeVar, cast

from rath._base.jsonvalue import digest, dumps, freeze
from rath._base.schema import parse_json
from rath._base.threads import is_async
from rath.engine.step import ActiveStep, Saved, Work
from rath.engine.step import step as take_step
from rath.errors import ConfigError, DataError
from rath.journal.entry import Entry, StepInput
from rath.session.session import Session
from rath.tools.signature import layers, name_of

P = ParamSpec("P")
T = TypeVar("T")


def step(fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
    """Call `fn` as a recorded step. On a resume, its result comes from the journal.

    Use this in `forward` for anything that has a side effect or can differ between runs, such as
    reading the time. Await it if `fn` is async. The result must be plain JSON, or match `fn`'s
    return annotation.

    Raises:
        ConfigError: The result would not survive being stored and read back. This is checked in
            every run, durable or not.
    """
    if not callable(fn):
        raise ConfigError("rath.step takes the function itself: rath.step(fn, argument).")

    def input() -> StepInput:
        given = [list(map(_hashable, args)), {k: _hashable(v) for k, v in kwargs.items()}]
        return StepInput(digest(given))

    def claim() -> ActiveStep[Any]:
        return take_step("step", name_of(fn), input, _Function(fn, args, kwargs))

    async def awaited() -> Any:
        return await claim()

    return cast(T, awaited() if is_async(fn) else claim().result())


class _Function(Work[Any]):
    def __init__(self, fn: Callable[..., Any], args: Any, kwargs: Any) -> None:
        self._fn, self._args, self._kwargs = fn, args, kwargs
        self._saved: Any = None

    async def run(self, step: ActiveStep[Any]) -> Any:
        await step.begin()
        try:
            result = self._fn(*self._args, **self._kwargs)
            self._saved, result = _checked(self._fn, await result if is_async(self._fn) else result)
        finally:
            step.usage = step.inner_usage
        return result

    def encode(self, result: Any) -> Saved:
        return self._saved, None

    def decode(self, entry: Entry, step: ActiveStep[Any]) -> Any:
        return restored(self._fn, entry.data["value"])


def _hashable(argument: object) -> object:
    """An argument as JSON. For an object such as a connection, only its type is compared."""
    if isinstance(argument, Session):
        return argument.id
    if not inspect.isgenerator(argument) and not hasattr(argument, "__next__"):
        with suppress(DataError):
            return freeze(argument)
    return type(argument).__name__


def restored(fn: Callable[..., Any], saved: Any) -> Any:
    """A result of `fn` from its JSON, as the type that its annotation names."""
    with suppress(Exception):  # An annotation is any expression, and need not have a JSON form.
        return parse_json(typing.get_type_hints(layers(fn)[-1])["return"], dumps(saved))
    return copy.deepcopy(saved)


def _checked(fn: Callable[..., Any], result: object) -> tuple[Any, Any]:
    """The result as JSON, and as a resumed run will see it."""
    if inspect.iscoroutine(result):
        result.close()
        raise ConfigError("rath.step got a coroutine back. Pass the async function itself.")
    with suppress(DataError, ValueError):
        if (again := restored(fn, saved := freeze(result))) == result:
            return saved, again
    raise ConfigError(
        f"The step {name_of(fn)!r} gave a {type(result).__name__}, which would not come back from "
        "a journal as it is. Return plain JSON, or annotate the function's return type."
    )
