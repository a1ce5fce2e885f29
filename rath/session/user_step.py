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
from rath.errors import ConfigError, DataError
from rath.session.scope import current_scope, describe
from rath.session.session import Session
from rath.session.steps import Asked, Doing
from rath.tools.signature import layers, name_of

P = ParamSpec("P")
T = TypeVar("T")


def step(fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
    """Call `fn` once in a durable run: on a resume, its result comes from the journal.

    Use it in `forward` for whatever has an effect or can differ between runs, such as the time.
    Await it if `fn` is async. The result is plain JSON, or a value of `fn`'s return annotation.

    Raises:
        ConfigError: The result could not be read back as it is. That is checked in every run.
    """
    if not callable(fn):
        raise ConfigError("rath.step takes the function itself: rath.step(fn, argument).")
    name = name_of(fn)

    def begin() -> Doing:
        given = [list(map(_hashable, args)), {k: _hashable(v) for k, v in kwargs.items()}]
        return Doing(current_scope(), "step", name, lambda: Asked(digest(given)))

    async def awaited() -> Any:
        doing = begin()
        if entry := doing.recorded():
            return _restored(fn, entry.data["value"])
        try:
            async with doing.scope:
                saved, result = _checked(fn, await cast(Any, fn(*args, **kwargs)))
        except BaseException as error:
            await doing.fail(name, error)
            raise
        await doing.save(doing.trace(name, doing.inner_usage), lambda: (saved, None))
        return result

    if is_async(fn):
        return cast(T, awaited())
    doing = begin()
    if entry := doing.recorded():
        return cast(T, _restored(fn, entry.data["value"]))
    try:
        with doing.scope:
            saved, result = _checked(fn, fn(*args, **kwargs))
    except BaseException as error:
        doing.save_now(doing.trace(name, doing.inner_usage, describe(error)), error)
        raise
    doing.save_now(doing.trace(name, doing.inner_usage), lambda: (saved, None))
    return cast(T, result)


def _hashable(argument: object) -> object:
    """An argument as JSON. Of a connection and its like, only the type can be compared."""
    if isinstance(argument, Session):
        return argument.id
    if not inspect.isgenerator(argument) and not hasattr(argument, "__next__"):
        with suppress(DataError):
            return freeze(argument)
    return type(argument).__name__


def _restored(fn: Callable[..., Any], saved: Any) -> Any:
    with suppress(Exception):  # An annotation is any expression, and need not have a JSON form.
        return parse_json(typing.get_type_hints(layers(fn)[-1])["return"], dumps(saved))
    return copy.deepcopy(saved)


def _checked(fn: Callable[..., Any], result: object) -> tuple[Any, Any]:
    """The result as JSON, and as a resumed run will see it."""
    if inspect.iscoroutine(result):
        result.close()
        raise ConfigError("rath.step got a coroutine back. Pass the async function itself.")
    with suppress(DataError, ValueError):
        if (restored := _restored(fn, saved := freeze(result))) == result:
            return saved, restored
    raise ConfigError(
        f"The step {name_of(fn)!r} gave a {type(result).__name__}, which would not come back from "
        "a journal as it is. Return plain JSON, or annotate the function's return type."
    )
