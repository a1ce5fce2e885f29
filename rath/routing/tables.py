"""The rows of a CSV, JSON or xlsx file, as text. The bytes tell the format, not the extension."""

import io
import json
import posixpath
import re
import zipfile
import zlib
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple
from xml.etree import ElementTree

from rath.errors import DataError

MAX_BYTES = 20 * 2**20
MAX_UNPACKED = 50 * 2**20
MAX_CELLS = 2_000_000

_JSON_START = re.compile(r"(?:\s|//[^\n]*+|#[^\n]*+)*+(?:\{\s*+[\"'}]|\[\s*+[\[{\]\"])")
_JSON_GAP = re.compile(r"(?:[\s,]|//[^\n]*+|#[^\n]*+)*+")
_LAST_COMMA = re.compile(r'("(?:[^"\\\n]++|\\.)*+"?)|,(?=\s*+[}\]])')  # Or a string, to keep.


class Fault(str):
    """Stands for a cell that cannot be read, and says why. It matters only if the cell is used."""


class Row(NamedTuple):
    where: str
    cells: list[str]

    def cell(self, column: int) -> str:
        return self.cells[column] if column < len(self.cells) else ""


def filled(rows: Iterable[Row], name: str) -> list[Row]:
    """The rows that are not empty."""
    kept, cells = [], 0
    for row in rows:
        cells += len(row.cells)
        _check_cells(cells, name)
        if any(map(str.strip, row.cells)):
            kept.append(row)
    return kept


def _check_cells(count: int, name: str) -> None:
    if count > MAX_CELLS:
        raise DataError(f"{name} has over {MAX_CELLS:,} cells. Keep only the text and the label.")


def separated_rows(text: str, separator: str, name: str) -> Iterator[Row]:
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
            yield Row(_place(name, number, line), cells)
            line += text.count("\n", start, match.end())
            cells, number, start = [], number + 1, match.end()
        elif len(cells) > MAX_CELLS:
            _check_cells(len(cells), name)


def _place(name: str, row: int, line: int) -> str:
    return f"{name}, row {row}" + (f" (line {line})" if line != row else "")


def is_json(text: str) -> bool:
    return _JSON_START.match(text) is not None


def json_rows(text: str, name: str) -> list[Row]:
    """A header of the keys and a row for each object, or only the rows if they are arrays."""
    records = list(_json_values(_LAST_COMMA.sub(lambda match: match[1] or " ", text), name))
    if len(records) == 1 and isinstance(records[0][1], dict):  # As in {"examples": [...]}.
        lists = [v for v in records[0][1].values() if isinstance(v, list) and v]
        if len(lists) == 1 and isinstance(lists[0][0], dict):
            records = [(f"{name}, record {n}", item) for n, item in enumerate(lists[0], 1)]
    if all(isinstance(record, list) for _, record in records):
        return filled((Row(where, [*map(_json_cell, record)]) for where, record in records), name)
    for where, record in records:
        if not isinstance(record, dict):
            raise DataError(f'{where} is not an object such as {{"text": "...", "label": "..."}}.')
    keys = list(dict.fromkeys(key for _, record in records for key in record))
    _check_cells(len(keys) * len(records), name)
    usual = max((record.keys() for _, record in records), key=len)
    rows = [Row(records[0][0], keys)]
    for where, record in records:
        # Exporters leave out a null, but a key in its place may be a misspelling.
        absent = "" if record.keys() < usual else Fault("is missing. Check this object's keys")
        rows.append(Row(where, [_json_cell(record.get(key, absent)) for key in keys]))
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
        _check_cells(2 * number, name)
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


def xlsx_sheets(data: bytes, name: str) -> dict[str, tuple[list[Row], bool]]:
    """Each sheet's rows, and whether the sheet is visible.

    openpyxl's streaming mode reads merged labels and formulas that were never calculated as
    empty, which would mean "no route". Its other mode has no bound on memory.
    """
    try:
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            return _Workbook(archive, name).sheets()
    except DataError:
        raise
    except (
        *(zipfile.BadZipFile, zlib.error, ElementTree.ParseError),
        *(EOFError, LookupError, OSError, RuntimeError, ValueError),
    ) as error:
        raise DataError(f"{name} is damaged or not a workbook. Save it as xlsx or CSV.") from error


class _Builder(ElementTree.TreeBuilder):
    def doctype(self, *_: object) -> None:
        raise ValueError("A workbook has no DOCTYPE, whose entities could expand without bound.")


class _Workbook:
    def __init__(self, archive: zipfile.ZipFile, name: str) -> None:
        self.archive, self.name = archive, name
        self.unpacked = self.cells = 0

    def sheets(self) -> dict[str, tuple[list[Row], bool]]:
        parts, strings, sheets = {}, [], {}
        for link in self._xml("xl/_rels/workbook.xml.rels"):
            path = posixpath.normpath(posixpath.join("/xl", link.attrib["Target"])).lstrip("/")
            parts[link.attrib["Id"]] = path
            if link.attrib["Type"].endswith("/sharedStrings"):
                strings = [_string(item) for item in self._xml(path).iterfind("{*}si")]
        for sheet in self._xml("xl/workbook.xml").iterfind("{*}sheets/{*}sheet"):
            title = sheet.attrib["name"]
            part = parts[[value for key, value in sheet.items() if key.endswith("}id")].pop()]
            rows = [
                Row(f"{self.name}, sheet {title!r}, row {number}", cells)
                for number, cells in sorted(self._grid(self._xml(part), strings).items())
            ]
            sheets[title] = filled(rows, self.name), sheet.get("state", "visible") == "visible"
        return sheets

    def _unpack(self, size: int) -> None:
        self.unpacked += size
        if self.unpacked > MAX_UNPACKED:
            raise DataError(
                f"{self.name} unpacks to over {MAX_UNPACKED >> 20} MiB. Save the sheet as CSV."
            )

    def _xml(self, path: str) -> ElementTree.Element:
        part = self.archive.getinfo(path)
        self._unpack(part.file_size)
        if part.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise ValueError("zipfile bounds no other kind of compression.")
        with self.archive.open(part) as file:  # A sized read holds even if the stated size lies.
            markup = file.read(part.file_size)
        return ElementTree.fromstring(markup, ElementTree.XMLParser(target=_Builder()))

    def _grid(self, sheet: ElementTree.Element, strings: list[str]) -> dict[int, list[str]]:
        grid: dict[int, list[str]] = {}

        def put(number: int, column: int, value: str) -> None:
            self._unpack(len(value))  # One stored string can fill any number of cells.
            cells = grid.setdefault(number, [])
            padding = [""] * (column - len(cells))
            self.cells += len(padding) or 1
            _check_cells(self.cells, self.name)
            cells += padding
            cells[column - 1] = value

        number = 0
        for row in sheet.iterfind("{*}sheetData/{*}row"):
            number, column = int(row.get("r", number + 1)), 0
            for cell in row:
                column = _address(cell.attrib["r"])[1] if "r" in cell.attrib else column + 1
                if value := _value(cell, strings):
                    put(number, column, value)
        last = max(grid, default=0)
        for merge in sheet.iterfind("{*}mergeCells/{*}mergeCell"):
            corners = merge.attrib["ref"].split(":")
            (top, column), (bottom, _) = _address(corners[0]), _address(corners[-1])
            if value := Row("", grid.get(top, [])).cell(column - 1):
                for number in range(top + 1, min(bottom, last) + 1):
                    put(number, column, value)
        return grid


def _address(reference: str) -> tuple[int, int]:
    if not (match := re.fullmatch(r"([A-Z]{1,3})(\d{1,7})", reference)):
        raise ValueError("A cell's address is malformed.")
    return int(match[2]), sum((ord(c) - 64) * 26**n for n, c in enumerate(reversed(match[1])))


def _value(cell: ElementTree.Element, strings: list[str]) -> str:
    children = {child.tag.rpartition("}")[2]: child for child in cell}
    kind, value = cell.get("t"), children["v"].text or "" if "v" in children else ""
    if "is" in children:
        return _string(children["is"])
    if "f" in children and not value and kind != "str":
        return Fault("is a formula with no saved result. Open the file in a spreadsheet and save")
    if kind == "e":
        return Fault(f"is the error {value:.20}. Correct the cell")
    if kind == "b":
        return "true" if value == "1" else "false"
    return strings[int(value)] if kind == "s" and value else value


def _string(item: ElementTree.Element) -> str:
    runs = [*item.iterfind("{*}t"), *item.iterfind("{*}r/{*}t")]  # Not the phonetic guides.
    text = "".join(run.text or "" for run in runs)
    text = re.sub("_x(00[0-9A-Fa-f]{2})_", lambda match: chr(int(match[1], 16)), text)
    return text.replace("\r\n", "\n")
