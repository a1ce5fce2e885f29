"""The rows of a CSV or JSON file, as text."""

import json
import re
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from rath.errors import DataError

_MAX_CELLS = 2_000_000

_JSON_START = re.compile(r"(?:\s|//[^\n]*+|#[^\n]*+)*+(?:\{\s*+[\"'}]|\[\s*+[\[{\]\"])")
_JSON_GAP = re.compile(r"(?:[\s,]|//[^\n]*+|#[^\n]*+)*+")
_LAST_COMMA = re.compile(r'("(?:[^"\\\n]++|\\.)*+"?)|,(?=\s*+[}\]])')  # Or a string, to keep.


class Fault(str):
    """Stands for a cell that cannot be read, and says why. It matters only if the cell is used."""


class TableRow(NamedTuple):
    where: str
    cells: list[str]

    def cell(self, column: int) -> str:
        return self.cells[column] if column < len(self.cells) else ""


def filled(rows: Iterable[TableRow], name: str) -> list[TableRow]:
    """The rows that are not empty."""
    kept, cells = [], 0
    for row in rows:
        cells += len(row.cells)
        check_cells(cells, name)
        if any(map(str.strip, row.cells)):
            kept.append(row)
    return kept


def check_cells(count: int, name: str) -> None:
    if count > _MAX_CELLS:
        raise DataError(f"{name} has over {_MAX_CELLS:,} cells. Keep only the text and the label.")


def separated_rows(text: str, separator: str, name: str) -> Iterator[TableRow]:
    """Rows, numbered as a spreadsheet would. Unquoted cells keep their spaces.

    The csv module either drops stray quotes in silence or refuses harmless ones, and it does not
    tell whether a cell was quoted.
    """
    sep, pad = re.escape(separator), "" if separator == " " else " *+"
    pattern = re.compile(
        rf'(?:{pad}"((?:[^"]++|"")*+)"{pad}|{pad}"((?:[^"\\]++|\\.)*+)"{pad}|([^{sep}\n]*+))'
        rf"({sep}|\n|\Z)"
    )
    cells: list[str] = []
    number, line, start = 1, 1, 0
    for match in pattern.finditer(text):
        doubled, escaped, bare, end = match.groups()
        if bare is None:
            cell = doubled.replace('""', '"') if escaped is None else escaped.replace('\\"', '"')
            cells.append(cell.strip(" "))
        elif bare.lstrip().startswith('"') and bare.count('"') % 2:
            raise DataError(
                f"{_place(name, number, line)}: the quote that opens {bare!r:.60} is not closed "
                'at the end of its cell. Close it, and write a quote inside a cell as "".'
            )
        else:
            cells.append(bare)
        if end != separator:
            yield TableRow(_place(name, number, line), cells)
            line += text.count("\n", start, match.end())
            cells, number, start = [], number + 1, match.end()
        elif len(cells) > _MAX_CELLS:
            check_cells(len(cells), name)


def _place(name: str, row: int, line: int) -> str:
    return f"{name}, row {row}" + (f" (line {line})" if line != row else "")


def is_json(text: str) -> bool:
    return _JSON_START.match(text) is not None


def json_rows(text: str, name: str) -> list[TableRow]:
    """A header of the keys and a row for each object, or only the rows if they are arrays."""
    records = list(_json_values(_LAST_COMMA.sub(lambda match: match[1] or " ", text), name))
    if len(records) == 1 and isinstance(records[0][1], dict):  # As in {"examples": [...]}.
        lists = [v for v in records[0][1].values() if isinstance(v, list) and v]
        if len(lists) == 1 and isinstance(lists[0][0], dict):
            records = [(f"{name}, record {n}", item) for n, item in enumerate(lists[0], 1)]
    if all(isinstance(record, list) for _, record in records):
        return filled(
            (TableRow(where, [*map(_json_cell, record)]) for where, record in records), name
        )
    for where, record in records:
        if not isinstance(record, dict):
            raise DataError(f'{where} is not an object such as {{"text": "...", "label": "..."}}.')
    keys = list(dict.fromkeys(key for _, record in records for key in record))
    check_cells(len(keys) * len(records), name)
    usual = max((record.keys() for _, record in records), key=len)
    rows = [TableRow(records[0][0], keys)]
    for where, record in records:
        # Exporters leave out a null, but a key in its place may be a misspelling.
        absent = "" if record.keys() < usual else Fault("is missing. Check this object's keys")
        rows.append(TableRow(where, [_json_cell(record.get(key, absent)) for key in keys]))
    return filled(rows, name)


def _json_values(text: str, name: str) -> Iterator[tuple[str, Any]]:
    """Each value of JSON Lines, or each item of one array, and where it starts."""
    decoder = json.JSONDecoder(
        object_pairs_hook=_json_object, parse_int=str, parse_float=str, parse_constant=str
    )

    def after_gap(position: int) -> int:
        gap = _JSON_GAP.match(text, position)
        return gap.end() if gap else position

    at, counted, line, number = after_gap(0), 0, 1, 0
    if in_array := text.startswith("[", at) and not text.startswith('"', after_gap(at + 1)):
        at += 1
    while (at := after_gap(at)) < len(text):
        if in_array and text[at] == "]":
            at, in_array = at + 1, False
            continue
        line, counted, number = line + text.count("\n", counted, at), at, number + 1
        where = f"{name}, line {line}" + (f", record {number}" if in_array else "")
        check_cells(2 * number, name)
        try:
            value, at = decoder.raw_decode(text, at)
        except json.JSONDecodeError as error:
            raise DataError(f"{where} is not valid JSON. {error}.") from None
        except RecursionError:
            raise DataError(f"{where} is nested too deeply. Keep only text and label.") from None
        yield where, value
    if in_array:
        raise DataError(f"{name} ends before its array is closed. Export it again.")


def _json_object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    record: dict[str, Any] = {}
    for key, value in pairs:
        key = key.strip().casefold()
        record[key] = Fault("is given twice. Keep one") if key in record else value
    return record


def _json_cell(value: object) -> str:
    if isinstance(value, list) and len(value) < 2:
        value = value[0] if value else None
    if isinstance(value, list | dict):
        return Fault("is a list or an object. Give one string")
    if isinstance(value, str):
        broken = re.search("[\ud800-\udfff]", value)
        return Fault("holds half of a \\u pair. Remove it") if broken else value
    return "" if value is None else json.dumps(value)
