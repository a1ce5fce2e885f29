"""A run's journal as one JSON file. A reader ignores the fields that it does not know."""

from __future__ import annotations

import json
from collections.abc import Iterable

from rath.errors import DataError
from rath.journal.entry import Entry
from rath.journal.trace import steps_of
from rath.session.session import Session
from rath.session.session_json import chunk_from_json, chunk_to_json, read_document
from rath.session.table import ChunkTable

FORMAT = "rath.run"
VERSION = 1


def write_journal(input: Session, entries: Iterable[Entry]) -> str:
    """Serialise a journal, indented because the file is meant for version control."""
    steps = [
        {"key": entry.key, "data": entry.data, "chunks": list(map(chunk_to_json, entry.chunks))}
        for entry in entries
    ]
    head = {"format": FORMAT, "version": VERSION}
    chunks = list(map(chunk_to_json, input.chunk_table))
    return json.dumps(head | {"input": chunks, "steps": steps}, indent=1) + "\n"


def read_journal(text: str | bytes) -> tuple[Session, list[Entry]]:
    """The input and the entries of an exported run, or a `DataError` if the file is not one.

    The input is empty in a file from release 0.1.0, which did not write it.
    """
    document = read_document(text, FORMAT, VERSION, "an exported run. Use `rath runs export`")
    entries: list[Entry] = []
    input = None
    try:
        input = Session(ChunkTable(map(chunk_from_json, document.get("input", ()))))
        for step in document["steps"]:
            entry = Entry(step["key"], step["data"], tuple(map(chunk_from_json, step["chunks"])))
            list(steps_of(entry))  # This reads the fields that every step has.
            entries.append(entry)
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        cause = f"{error} is missing" if isinstance(error, KeyError) else error
        where = "its input" if input is None else f"step {len(entries)}"
        raise DataError(
            f"The exported run is damaged at {where}: {cause!s:.200}. Export it again."
        ) from None
    return input, entries
