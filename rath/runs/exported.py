"""A run's journal as one JSON file. A reader ignores the fields that it does not know."""

from __future__ import annotations

import json
from collections.abc import Iterable

from rath.errors import DataError
from rath.journal.entry import Entry
from rath.journal.trace import steps_of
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
    """The entries of an exported run, or a `DataError` if the file is not one."""
    document = read_document(text, FORMAT, VERSION, "an exported run. Use `rath runs export`")
    entries: list[Entry] = []
    try:
        for step in document["steps"]:
            entry = Entry(step["key"], step["data"], tuple(map(chunk_from_json, step["chunks"])))
            list(steps_of(entry))  # This reads the fields that every step has.
            entries.append(entry)
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        cause = f"{error} is missing" if isinstance(error, KeyError) else error
        raise DataError(
            f"The exported run is damaged at step {len(entries)}: {cause!s:.200}. Export it again."
        ) from None
    return entries
