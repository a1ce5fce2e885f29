"""The record of one finished step, and its stored forms."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from typing import Any

import attrs

from rath._base.jsonvalue import FrozenDict, freeze
from rath.errors import DataError
from rath.llm.parts import Artifact
from rath.llm.usage import Usage
from rath.session.chunk import Chunk
from rath.session.trace import Step, Trace


@attrs.frozen
class Entry:
    """A finished step. A reply or a tool's result is its first chunk, so a store holds it once.

    `data` has the `step` for the trace, the `name` and `input` that a later attempt must match,
    and a `value` or an `error`. `prompt` and `last` are digests of chunks in this or an earlier
    entry, which show what was asked.
    """

    key: str
    data: Mapping[str, Any]
    chunks: tuple[Chunk, ...] = ()


def step_to_json(step: Step) -> dict[str, Any]:
    detail = {name: fact for name, fact in step.detail.items() if name != "result"}
    usage = None if step.usage is None else attrs.asdict(step.usage)
    return attrs.asdict(step, recurse=False) | {"detail": detail, "usage": usage}


def steps_of(entry: Entry) -> Iterator[Step]:
    """What the step put in the trace."""
    data = entry.data["step"]
    usage = None if data["usage"] is None else Usage(**data["usage"])
    step = Step(**{**data, "path": tuple(data["path"]), "usage": usage})
    if step.kind != "tool" or "error" in entry.data:
        yield step
        return
    yield attrs.evolve(step, detail=FrozenDict(step.detail, result=entry.chunks[0].text))
    if not entry.data["value"]["in_tool"]:
        yield from artifact_steps(step, entry.chunks[0])


def artifact_steps(call: Step, result: Chunk) -> list[Step]:
    ended, detail = call.started + call.seconds, FrozenDict(call_id=call.detail["call_id"])
    return [
        Step("artifact", artifact.label, call.path, call.scope_id, ended, 0.0, detail=detail)
        for artifact in result.parts_of(Artifact)
    ]


def trace_of(entries: Iterable[Entry]) -> Trace:
    return Trace(tuple(step for entry in entries for step in steps_of(entry)))


def error_to_json(error: Exception) -> dict[str, Any]:
    """An exception's class, and as much of its state as is plain JSON."""

    def plain(value: object) -> bool:
        with suppress(DataError):
            simple = value is None or isinstance(value, str | int | float | list | dict)
            return simple and bool(freeze(value) == value)
        return False

    args = error.args or ((text,) if not vars(error) and (text := str(error)) else ())
    if isinstance(error, OSError) and len(args) == 2 and error.filename is not None:
        args += (error.filename,)  # Its constructor takes the name out again.
    data = {
        "classes": [_class_name(kind) for kind in type(error).__mro__],
        "args": [value if plain(value) else str(value) for value in args],
        "fields": {name: value for name, value in vars(error).items() if plain(value)},
    }
    if isinstance(error, ExceptionGroup):
        data |= {"args": [error.message], "errors": list(map(error_to_json, error.exceptions))}
    return data


def error_from_json(data: Mapping[str, Any]) -> Exception:
    """Of the nearest class that is loaded. Nothing is imported, and no `__init__` runs."""
    loaded, queue = {}, [Exception]
    for kind in queue:
        loaded[_class_name(kind)] = kind
        queue += kind.__subclasses__()
    args = list(data["args"])
    if "errors" in data:
        args.append(list(map(error_from_json, data["errors"])))
    for name in data["classes"]:
        with suppress(KeyError, TypeError, ValueError, AttributeError):
            made = loaded[name].__new__(loaded[name], *args)
            made.args = made.args or tuple(args)
            vars(made).update(data["fields"])
            return made
    return Exception(*args)


def _class_name(kind: type) -> str:
    return f"{kind.__module__}:{kind.__qualname__}"
