"""The rows of a CSV or TSV file."""

import csv
import io
import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from typing import Any, NamedTuple

from rath.errors import DataError

MAX_CELLS = 2_000_000
SEPARATORS = "\t,;|"

# Quotes are doubled, or escaped by a backslash, or else part of the text, as in most TSV files.
_QUOTING: tuple[dict[str, Any], ...] = ({}, {"escapechar": "\\"}, {"quoting": csv.QUOTE_NONE})


class TableRow(NamedTuple):
    where: str
    cells: list[str]

    def cell(self, column: int) -> str:
        return self.cells[column] if column < len(self.cells) else ""


def check_cells(count: int, name: str) -> None:
    """Raise `DataError` if a file with this many cells is too large."""
    if count > MAX_CELLS:
        raise DataError(f"{name} has over {MAX_CELLS:,} cells. Keep only what is needed.")


def stated_separator(text: str) -> tuple[str, str | None]:
    """The text with Excel's `sep=;` line blanked, and the separator that the line states."""
    stated = re.match(r'(?i)(\n*+)"?sep=([^"\n])"?[,;\t ]*+(?=\n)', text)
    return (stated[1] + text[stated.end() :], stated[2]) if stated else (text, None)


def first_rows(text: str, separator: str, count: int) -> list[TableRow]:
    """Return the first non-empty rows, for guessing the separator. A parse error ends the list."""
    rows: list[TableRow] = []
    with suppress(DataError):
        found = separated_rows(text.lstrip("\n")[: 2**18], separator, "")
        rows.extend(islice((row for row in found if any(map(str.strip, row.cells))), count))
    return rows


def separated_rows(text: str, separator: str, name: str) -> Iterator[TableRow]:
    """Rows, numbered as a spreadsheet would. Only unquoted cells keep their leading spaces.

    Raises:
        DataError: A quote is not closed, or there are too many cells.
    """
    check_cells(text.count(separator) + text.count("\n"), name)
    if separator != " ":  # The csv module allows no space outside a cell's quotes.
        sep, quote = re.escape(separator), '(?:"")*+"(?!")'
        text = re.sub(rf"(?m)(^|{sep}) ++(?={quote})", r"\1", text)
        text = re.sub(rf'(?m)(?<!")({quote}) ++(?={sep}|$)', r"\1", text)
    lines, start, number = io.StringIO(text).readlines(), 0, 1
    while start < len(lines):
        where = f"{name}, row {number}" + (f" (line {start + 1})" if start + 1 != number else "")
        cells, end = _record(lines, start, separator, where)
        if '"' in (raw := "".join(lines[start:end])):
            cells = [cell if separator + cell in raw else cell.lstrip(" ") for cell in cells]
            cells = ["" if cell.strip(" ") == '""' != cell else cell for cell in cells]
        yield TableRow(where, cells)
        start, number = end, number + 1


def _record(lines: list[str], start: int, separator: str, where: str) -> tuple[list[str], int]:
    """The cells of the row that starts at this line, and the line at which the next one starts."""
    for quoting in _QUOTING:
        rest = map(lines.__getitem__, range(start, len(lines)))
        reader = csv.reader(rest, delimiter=separator, strict=True, **quoting)
        with suppress(csv.Error, ValueError):  # The separator may be the backslash.
            cells = next(reader)
            if "quoting" not in quoting:
                return cells, start + reader.line_num
            if not (unclosed := [c for c in cells if c.startswith('"') and c.count('"') % 2]):
                return [re.sub(r'^"([^"]*)"$', r"\1", cell) for cell in cells], start + 1
            break
    else:
        raise DataError(f"{where} has a cell of over {csv.field_size_limit():,} characters.")
    raise DataError(
        f"{where}: the quote that opens {unclosed[0]!r:.60} is not closed at the end of its cell. "
        'Close it, and write a quote inside a cell as "".'
    )
