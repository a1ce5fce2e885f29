"""A run's journal as one JSON file. A reader ignores the fields that it does not know."""

from __future__ import annotations

import json
from collections.abc import Iterable, Mapping
from typing import Any

import attrs

from rath._base.jsonvalue import MAX_DEPTH, freeze
from rath.errors import DataError
from rath.journal.entry import Entry
from rath.journal.trace import steps_of
from rath.session.notes import Route
from rath.session.session_json import chunk_from_json, chunk_to_json, read_document

FORMAT = "rath.run"
VERSION = 1


def write_journal(entries: Iterable[Entry]) -> str:
    """It is indented, since it is meant for version control."""
    steps = [
        {"key": entry.key, "data": entry.data, "chunks": list(map(chunk_to_json, entry.chunks))}
        for entry in entries
    ]
    return json.dumps({"format": FORMAT, "version": VERSION, "steps": steps}, indent=1) + "\n"


def read_journal(text: str | bytes) -> list[Entry]:
    """Entries with all that a replay reads from them, or a `DataError`."""
    document = read_document(text, FORMAT, VERSION, "an exported run. Use `rath runs export`")
    entries: dict[str, Entry] = {}
    try:
        for step in document["steps"]:
            data, chunks = step["data"], map(chunk_from_json, step["chunks"])
            # A step's value may have the greatest depth itself.
            _need(freeze(data, depth=-MAX_DEPTH) == data, "data")
            entry = Entry(step["key"], data, tuple(chunks))
            _need(_texts(entry.key) and entry.key not in entries, "key")
            _check_step(entry)
            _need(_is_error(data["error"]) if "error" in data else _has_result(entry), "outcome")
            entries[entry.key] = entry
    except (LookupError, TypeError, ValueError, AttributeError, OverflowError) as error:
        cause = f"{error} is missing" if isinstance(error, KeyError) else error
        raise DataError(
            f"The exported run is damaged at step {len(entries)}: {cause!s:.200}. Export it again."
        ) from None
    return list(entries.values())


def _need(sound: bool, what: str) -> None:
    if not sound:
        raise ValueError(f"its {what} is not as rath writes it")


def _texts(*values: object) -> bool:
    return all(isinstance(value, str) for value in values)


def _figures(*values: object) -> bool:
    return all(isinstance(value, int | float) and abs(value) < 2**63 for value in values)


def _check_step(entry: Entry) -> None:
    data, (step, *_) = entry.data, steps_of(entry)
    asked = data["name"], data["input"], data.get("last", ""), data.get("prompt", "")
    _need(_texts(*asked), "name or input")
    _need(_texts(step.name, step.scope_id, step.error or "", *step.path), "place in the trace")
    _need(_figures(step.started, step.seconds), "time")
    _need(isinstance(data["step"]["detail"], Mapping), "detail")
    for usage in filter(None, [step.usage, *[chunk.usage for chunk in entry.chunks]]):
        _need(_figures(*[n for n in attrs.astuple(usage) if n is not None]), "usage")


def _has_result(entry: Entry) -> bool:
    step, value = entry.data["step"], entry.data["value"]
    match step["kind"], [chunk.kind for chunk in entry.chunks[:1]], value:
        case "request", ["assistant"], {"refusal": str() | None}:
            return True
        case "tool", ["tool"], {"in_tool": bool()}:
            return _figures(step["detail"]["size_bytes"])
        case "route", _, _:
            return bool(Route(**step["detail"]))
    return bool(step["kind"] == "step")


def _is_error(error: Any) -> bool:
    match error:
        case {"classes": [*classes], "args": [*_], "fields": {}}:
            return _texts(*classes) and all(map(_is_error, error.get("errors", ())))
    return False
