"""Exceptions as JSON, so that a resume can raise a recorded failure again."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import attrs

from rath._base.jsonvalue import freeze
from rath.errors import DataError
from rath.journal.entry import Entry
from rath.session.chunk import Chunk
from rath.session.session import Session
from rath.session.session_json import Lineage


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
    """Rebuild an exception as its class, or as the nearest base class that is loaded.

    This imports nothing and runs no `__init__`.
    """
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


def session_to_entry(session: Session) -> tuple[dict[str, Any], Sequence[Chunk]]:
    """Encode an error's partial session, as an entry's data and its first chunks."""
    size, lineage = len(session.chunk_table), attrs.asdict(session.lineage)
    return {"session": {"chunks": size, "lineage": lineage}}, session.chunk_table


def session_in_entry(entry: Entry) -> Session | None:
    if (held := entry.data.get("session")) is None:
        return None
    return Session(entry.chunks[: held["chunks"]], lineage=Lineage(**held["lineage"]))


def _class_name(kind: type) -> str:
    return f"{kind.__module__}:{kind.__qualname__}"
