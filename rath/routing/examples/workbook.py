"""The rows of an xlsx file, as text."""

import io
import posixpath
import re
import zipfile
import zlib
from collections.abc import Iterator
from xml.etree.ElementTree import Element, TreeBuilder
from xml.parsers import expat

from rath.errors import DataError
from rath.routing.examples.tables import Fault, TableRow, check_cells, filled

_MAX_UNPACKED = 50 * 2**20
_ELEMENT_BYTES = 12  # The least that an element counts for: even `<a/>` takes time and memory.
_MAX_DEPTH = 100
_CHUNK = 2**20


def xlsx_sheets(data: bytes, name: str) -> dict[str, tuple[list[TableRow], bool]]:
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
        *(zipfile.BadZipFile, zlib.error, expat.ExpatError),
        *(EOFError, LookupError, OSError, RuntimeError, ValueError),
    ) as error:
        raise DataError(f"{name} is damaged or not a workbook. Save it as xlsx or CSV.") from error


class _Workbook:
    def __init__(self, archive: zipfile.ZipFile, name: str) -> None:
        self.archive, self.name = archive, name
        self.unpacked = self.cells = 0

    def sheets(self) -> dict[str, tuple[list[TableRow], bool]]:
        parts, strings, sheets = {}, [], {}
        for link in self._part("xl/_rels/workbook.xml.rels", "Relationship"):
            path = posixpath.normpath(posixpath.join("/xl", link.attrib["Target"])).lstrip("/")
            parts[link.attrib["Id"]] = path
            if link.attrib["Type"].endswith("/sharedStrings"):
                strings = [_string(item) for item in self._part(path, "si")]
        for sheet in self._part("xl/workbook.xml", "sheet"):
            title = sheet.attrib["name"]
            part = parts[[value for key, value in sheet.items() if key.endswith(":id")].pop()]
            where, grid = f"{self.name}, sheet {title!r:.60}", self._grid(part, strings)
            rows = [TableRow(f"{where}, row {number}", grid[number]) for number in sorted(grid)]
            sheets[title] = filled(rows, self.name), sheet.get("state", "visible") == "visible"
        return sheets

    def _unpack(self, size: int) -> None:
        self.unpacked += size
        if self.unpacked > _MAX_UNPACKED:
            raise DataError(
                f"{self.name} unpacks to over {_MAX_UNPACKED >> 20} MiB. Save the sheet as CSV."
            )

    def _part(self, path: str, *tags: str) -> Iterator[Element]:
        part = self.archive.getinfo(path)
        self._unpack(part.file_size)
        if part.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise ValueError("zipfile bounds no other kind of compression.")
        with self.archive.open(part) as file:  # A sized read holds even if the stated size lies.
            markup = file.read(part.file_size)
        elements = markup.count(b"<") - markup.count(b"</")
        self._unpack(max(elements * _ELEMENT_BYTES - len(markup), 0))
        return _elements(markup, tags)

    def _grid(self, path: str, strings: list[str]) -> dict[int, list[str]]:
        grid: dict[int, list[str]] = {}

        def put(number: int, column: int, value: str) -> None:
            self._unpack(len(value))  # One stored string can fill any number of cells.
            cells = grid.setdefault(number, [])
            padding = [""] * (column - len(cells))
            self.cells += len(padding) or 1
            check_cells(self.cells, self.name)
            cells += padding
            cells[column - 1] = value

        number, merges = 0, []
        for element in self._part(path, "row", "mergeCell"):
            if element.tag == "mergeCell":
                merges.append(element.attrib["ref"].split(":"))
                continue
            number, column = int(element.get("r", number + 1)), 0
            for cell in element:
                column = _address(cell.attrib["r"])[1] if "r" in cell.attrib else column + 1
                if value := _value(cell, strings):
                    put(number, column, value)
        last = max(grid, default=0)
        for corners in merges:
            (top, column), (bottom, _) = _address(corners[0]), _address(corners[-1])
            if value := TableRow("", grid.get(top, [])).cell(column - 1):
                for number in range(top + 1, min(bottom, last) + 1):
                    put(number, column, value)
        return grid


def _elements(markup: bytes, tags: tuple[str, ...]) -> Iterator[Element]:
    """The elements with these tags, whatever their prefix. Each is emptied once it has been used.

    `iterparse` allows a DOCTYPE, and copies a namespace of any length into every tag.
    """
    parser, builder = expat.ParserCreate(), TreeBuilder()
    found: list[Element] = []
    depth = 0

    def start(tag: str, attributes: dict[str, str]) -> None:
        nonlocal depth
        if (depth := depth + 1) > _MAX_DEPTH:
            raise ValueError("The XML is nested too deeply.")
        builder.start(tag.rpartition(":")[2], attributes)

    def end(tag: str) -> None:
        nonlocal depth
        depth -= 1
        if (element := builder.end(tag.rpartition(":")[2])).tag in tags:
            found.append(element)

    def doctype(*_: object) -> None:
        raise ValueError("A workbook has no DOCTYPE, whose entities could expand without bound.")

    parser.buffer_text = True
    parser.StartElementHandler, parser.EndElementHandler = start, end
    parser.CharacterDataHandler, parser.StartDoctypeDeclHandler = builder.data, doctype
    for at in range(0, len(markup) + 1, _CHUNK):
        parser.Parse(markup[at : at + _CHUNK], at + _CHUNK > len(markup))
        for element in found:
            yield element
            element.clear()
        found.clear()


def _address(reference: str) -> tuple[int, int]:
    if not (match := re.fullmatch(r"([A-Z]{1,3})(\d{1,7})", reference)):
        raise ValueError("A cell's address is malformed.")
    return int(match[2]), sum((ord(c) - 64) * 26**n for n, c in enumerate(reversed(match[1])))


def _value(cell: Element, strings: list[str]) -> str:
    children = {child.tag: child for child in cell}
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


def _string(item: Element) -> str:
    runs = [*item.findall("t"), *item.findall("r/t")]  # Not the phonetic guides.
    text = "".join(run.text or "" for run in runs)
    text = re.sub("_x(00[0-9A-Fa-f]{2})_", lambda match: chr(int(match[1], 16)), text)
    return text.replace("\r\n", "\n")
