"""The records of a JSON or JSON Lines file, as rows of text."""

import json
import re
from collections.abc import Iterable, Iterator
from typing import Any

from rath._base.separated import TableRow, check_cells
from rath.errors import DataError

_START = re.compile(r"(?:\s|(?://|#)[^\n]*+)*+(?:\{\s*+(?:[\"'}]|//)|\[\s*+(?:[\[{\]\"]|//))")
_VALUE = re.compile(r"[^\s,]")


class Fault(str):
    """A placeholder that says why a cell is unreadable. It is an error only if the cell is used."""


def filled(rows: Iterable[TableRow]) -> list[TableRow]:
    """The rows that are not empty."""
    return [row for row in rows if any(map(str.strip, row.cells))]


def is_json(text: str) -> bool:
    return _START.match(text) is not None


def json_values(text: str, name: str) -> Iterator[tuple[str, Any]]:
    """Each value in the text, and where it starts. Keys are in lower case, and numbers are text."""
    check_cells(sum(map(text.count, ",[{")), name)
    decoder = json.JSONDecoder(
        object_pairs_hook=_json_object, parse_int=str, parse_float=str, parse_constant=str
    )
    start, end, line = 0, 0, 1
    while found := _VALUE.search(text, end):
        line, start = line + text.count("\n", start, found.start()), found.start()
        try:
            value, end = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            raise DataError(f"{name}, line {error.lineno} is not valid JSON. {error}.") from None
        except RecursionError:
            raise DataError(f"{name}, line {line} is nested too deeply.") from None
        if not isinstance(value, dict | list):
            raise _not_an_object(f"{name}, line {line}")
        yield f"{name}, line {line}", value


def json_rows(records: list[tuple[str, Any]], name: str) -> list[TableRow]:
    """A header of the keys and a row for each object, or only the rows if they are arrays."""
    if len(records) == 1 and (items := _items(records[0][1], name)) is not None:
        records = [(f"{name}, record {n}", item) for n, item in enumerate(items, 1)]
    if all(isinstance(record, list) for _, record in records):
        return filled(TableRow(where, [*map(json_cell, record)]) for where, record in records)
    for where, record in records:
        if not isinstance(record, dict):
            raise _not_an_object(where)
    keys = list(dict.fromkeys(key for _, record in records for key in record))
    check_cells(len(keys) * len(records), name)
    usual = max((record.keys() for _, record in records), key=len)
    rows = [TableRow(records[0][0], keys)]
    for where, record in records:
        # Exporters leave out a null, but a key in its place may be a misspelling.
        absent = "" if record.keys() < usual else Fault("is missing. Check this object's keys")
        rows.append(TableRow(where, [json_cell(record.get(key, absent)) for key in keys]))
    return filled(rows)


def _items(value: Any, name: str) -> list[Any] | None:
    """The records in a file's only value, as in `{"examples": [...]}`, unless it is one itself."""
    if isinstance(value, list):
        return None if value and isinstance(value[0], str) and len(value) == 2 else value
    nested = {
        key: inner for key, inner in value.items() if isinstance(inner, list | dict) and inner
    }
    if not nested or isinstance(value.get("text"), str):
        return None
    lists = [inner for inner in nested.values() if isinstance(inner, list)]
    if len(lists) == 1 and isinstance(lists[0][0], dict):
        return lists[0]
    raise DataError(
        f"{name} is one JSON object with the keys {[*nested]!r:.200}, not a list of examples. "
        'Give each request an object such as {"text": "...", "label": "..."}.'
    )


def _not_an_object(where: str) -> DataError:
    return DataError(f'{where} is not an object such as {{"text": "...", "label": "..."}}.')


def _json_object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    record: dict[str, Any] = {}
    for key, value in pairs:
        key = key.strip().casefold()
        record[key] = Fault("is given twice. Keep one") if key in record else value
    return record


def json_cell(value: object) -> str:
    """A JSON value as a cell's text."""
    if isinstance(value, list) and len(value) < 2:
        value = value[0] if value else None
    if isinstance(value, list | dict):
        return Fault("is a list or an object. Give one string")
    return value if isinstance(value, str) else "" if value is None else json.dumps(value)
