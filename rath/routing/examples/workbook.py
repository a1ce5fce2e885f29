"""The rows of an xlsx file, as text."""

import io
import re
import warnings
from typing import Any

from openpyxl.reader.excel import ExcelReader
from openpyxl.utils import range_boundaries
from openpyxl.utils.escape import unescape

from rath._base.archive import MAX_UNPACKED
from rath._base.separated import TableRow, check_cells
from rath.errors import DataError
from rath.routing.examples.records import Fault, filled

# Only openpyxl's streaming mode has a bound on memory, and it does not report merged cells.
_MERGED = re.compile(rb"""mergeCell ref=["'](\w+:\w+)""")
_UNSAVED = re.compile(rb"(?:[/:]f>|[<:]f [^<>]*+(?<=/)>)\s*+(?!<(?:\w+:)?v>[^<])")


def xlsx_sheets(
    data: bytes, parts: dict[str, bytes], name: str
) -> dict[str, tuple[list[TableRow], bool]]:
    """Each sheet's rows, and whether the sheet is visible. `parts` is the file, unpacked."""
    check_cells(sum(part.count(b"<") - part.count(b"</") for part in parts.values()) // 2, name)
    try:
        # openpyxl warns of each feature that it would lose if it saved the file.
        with warnings.catch_warnings(action="ignore", category=UserWarning):
            return _sheets(data, parts, name)
    except DataError:
        raise
    except Exception as error:  # On a damaged file, openpyxl raises anything.
        raise DataError(f"{name} is damaged or not a workbook. Save it as xlsx or CSV.") from error


def _sheets(
    data: bytes, parts: dict[str, bytes], name: str
) -> dict[str, tuple[list[TableRow], bool]]:
    def load(*, results: bool) -> Any:
        reader = ExcelReader(io.BytesIO(data), read_only=True, data_only=results, keep_links=False)
        reader.read()
        return reader

    book, sheets, cells, chars = load(results=True), {}, 0, 0
    formulas = load(results=False) if any(map(_UNSAVED.search, parts.values())) else None
    paths = {sheet.name: link.target for sheet, link in book.parser.find_sheets()}
    for sheet in book.wb.worksheets:
        grid: dict[int, list[str]] = {}
        typed = _rows(formulas.wb[sheet.title]) if formulas else None
        for number, row in enumerate(_rows(sheet), 1):
            inputs = next(typed) if typed else row
            if number > 2**20:
                raise ValueError("No spreadsheet has this many rows.")
            if row:
                check_cells(cells := cells + len(row), name)
                grid[number] = [*map(_text, row, inputs)]
        last = max(grid, default=0)
        for merged in _MERGED.findall(parts[paths[sheet.title]]):
            column, top, _, bottom = (n or 1 for n in range_boundaries(merged.decode()))
            if value := TableRow("", grid.get(top, [])).cell(column - 1):
                for number in range(top + 1, min(bottom, last) + 1):
                    check_cells(cells := cells + column, name)
                    below = grid.setdefault(number, [])
                    below += [""] * (column - len(below))
                    below[column - 1] = value
        # One stored string can fill any number of cells.
        if (
            chars := chars + sum(len(cell) for row in grid.values() for cell in row)
        ) > MAX_UNPACKED:
            raise DataError(f"{name} unpacks to over {MAX_UNPACKED >> 20} MiB. Split it.")
        where = f"{name}, sheet {sheet.title!r:.60}"
        rows = filled(TableRow(f"{where}, row {number}", grid[number]) for number in sorted(grid))
        sheets[sheet.title] = rows, sheet.sheet_state == "visible"
    if not sheets:
        raise ValueError("openpyxl finds no sheet in a Strict Open XML file.")
    return sheets


def _rows(sheet: Any) -> Any:
    sheet.reset_dimensions()  # Some programs state them wrongly.
    return iter(sheet.rows)


def _text(cell: Any, typed: Any) -> str:
    """What a cell shows. `typed` is the same cell, with a formula in place of its result."""
    if cell.value is None:
        if typed.data_type == "f" and cell.data_type != "str":
            return Fault("is a formula with no saved result. Open it in a spreadsheet and save")
        return ""
    if cell.data_type == "e":
        return Fault(f"is the error {cell.value:.20}. Correct the cell")
    text = str(cell.value).lower() if cell.data_type == "b" else str(cell.value)
    return (unescape(text) if "_x00" in text else text).replace("\r\n", "\n")
