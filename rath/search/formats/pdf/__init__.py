"""PDF files. pypdf gives the text, and pdfplumber tells which of its lines are a table's rows."""

from __future__ import annotations

import io
import math
import re
from collections import Counter, defaultdict, deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import TYPE_CHECKING, Any, NamedTuple

from rath._base.extras import needs_extra
from rath.errors import DataError
from rath.search.formats.pdf.tables import table_rows
from rath.search.pieces import Block, Row, check_size, table_text

if TYPE_CHECKING:
    from pypdf import PageObject

MAX_PAGES = 5000
_RULES = re.compile(rb"\d\s(?:l\s|re\s++[^W])")  # A line, or a rectangle that is not a clip.
_GAP = re.compile(r"\S  +\S")
_ROW_LINES = 100  # The most lines of text that one row of a table may take.
_MARGIN_LINES = 5  # The most that a footer and a header may put between two rows.
_HIDDEN, _PASSWORD = 1 << 1, 1 << 13  # Flags of an annotation, and of a form's field.


class _Line(NamedTuple):
    page: int
    size: int
    text: str


def pdf(data: bytes, name: str) -> Iterator[Block]:
    with needs_extra("search", name):
        import pdfplumber
        from pypdf import PdfReader

    reader = PdfReader(io.BytesIO(data))
    if reader.is_encrypted and not reader.decrypt(""):
        raise DataError(f"{name} has a password. Save a copy without one.")
    # The stated count is checked first, because listing the pages takes long.
    tree: Any = reader.root_object["/Pages"]
    stated = tree.get("/Count")
    if (isinstance(stated, int) and stated > MAX_PAGES) or len(reader.pages) > MAX_PAGES:
        raise DataError(f"{name} has over {MAX_PAGES:,} pages. Split it.")
    unpacked = 0
    for page in reader.pages:
        if (contents := page.get_contents()) is not None:
            check_size(name, unpacked=(unpacked := unpacked + len(contents.get_data())))
    rows: dict[int, dict[str, deque[Row]]] = defaultdict(lambda: defaultdict(deque))
    if likely := list(_likely_pages(reader.pages)):
        # pdfplumber refuses some damage that pypdf mends. The tables are then read as plain lines.
        with suppress(Exception), pdfplumber.open(io.BytesIO(data), pages=likely) as drawn:
            for number, text, cells in table_rows(drawn.pages):
                rows[number][_key(text)].append(cells)
    usage: Counter[int] = Counter()
    lines = [
        found
        for number, page in enumerate(reader.pages, 1)
        for found in _with_rows([*_lines(number, page, usage)], rows[number])
    ]
    # A PDF does not mark its headings, so they are told by their larger type.
    usual = max(usage, key=usage.__getitem__, default=0)
    larger = sorted((size for size in usage if size > 1.12 * usual), reverse=True)
    levels = {size: level for level, size in enumerate(larger, 1)}
    table: list[Row] = []
    between: list[Block] = []
    last_page = 0
    for line, row in lines:
        if row is None:
            between.append((levels.get(line.size, 0) * (len(line.text.strip()) > 1), line.text))
            continue
        room = _MARGIN_LINES if line.page != last_page else 0
        if not table or len(row) != len(table[0]) or len(between) > room or _heads(between):
            yield from [(0, table_text(table)), *between]
            table = []
        elif between:
            yield from between
        table.append(row)
        between, last_page = [], line.page
    yield from [(0, table_text(table)), *between]


def _likely_pages(pages: Iterable[PageObject]) -> Iterator[int]:
    """Yield the pages that may hold a table. pdfplumber is too slow to run on every page."""
    gaps = 0
    for number, page in enumerate(pages, 1):
        before, gaps = gaps, 2
        with suppress(Exception):  # Layout mode is stricter than the one that gives the text.
            if (contents := page.get_contents()) is None or not _RULES.search(contents.get_data()):
                gaps = len(_GAP.findall(page.extract_text(extraction_mode="layout")))
        if gaps > 1 or (gaps and before > 1):  # A table's last row may stand alone on a page.
            yield number


def _heads(blocks: list[Block]) -> bool:
    return any(level for level, _ in blocks)


def _lines(number: int, page: PageObject, usage: Counter[int]) -> Iterator[_Line]:
    """The page's lines. `usage` counts the characters in each size of type."""
    sizes: dict[str, int] = {}
    heights: dict[str, float] = {}

    def measure(text: str, cm: Any, tm: Any, font: Any, points: float) -> None:
        size = round(points * math.hypot(*cm[2:4]) * math.hypot(*tm[2:4]))
        usage[size] += len(text.strip())
        sizes.update((line.strip(), size) for line in text.split("\n"))
        heights[text.strip()] = tm[4] * cm[1] + tm[5] * cm[3] + cm[5]

    lines = page.extract_text(visitor_text=measure).split("\n")
    typed = list(_typed(page))
    for line in lines:
        # A field's name is often just "Text1", so its value goes beside the line that labels it.
        height = heights.get(line.strip()) if line.strip() else None
        beside = [item for item in typed if height and item[0] <= height <= item[1]]
        typed = [item for item in typed if item not in beside] if beside else typed
        size = 0 if beside else sizes.get(line.strip(), 0)
        yield _Line(number, size, line + "".join(f" [{text}]" for *_, text in beside))
    yield from (_Line(number, 0, text) for *_, text in [*typed, (0, 0, "")])


def _typed(page: PageObject) -> Iterator[tuple[float, float, str]]:
    """What was typed into a form's fields or onto the page, with its bottom and its top."""
    for link in page.annotations or ():
        note = link.get_object()
        if not isinstance(note, dict) or int(note.get("/F", 0)) & _HIDDEN:
            continue
        field: Any = note.get_inherited  # type: ignore[attr-defined]
        text = ""
        if note.get("/Subtype") == "/FreeText":
            text = str(field("/Contents", ""))
        elif note.get("/Subtype") == "/Widget" and not int(field("/Ff", 0)) & _PASSWORD:
            # Each button of a group has the group's value, and its own state.
            value = note.get("/AS", field("/V")) if field("/FT") == "/Btn" else field("/V")
            values = value if isinstance(value, list) else [value]
            shown = [v for v in values if isinstance(v, str) and v.strip() and v != "/Off"]
            names = [v.removeprefix("/") if field("/FT") == "/Btn" else v for v in shown]
            text = f"{field('/TU') or field('/T', '')}: {', '.join(names)}" if names else ""
        if text:
            heights = [float(height) for height in field("/Rect", [0] * 4)[1::2]]
            yield min(heights), max(heights), " ".join(text.split())


def _key(text: str) -> str:
    """Drop spacing and character order, on which pypdf and pdfplumber may disagree."""
    return "".join(sorted("".join(text.split())))


def _with_rows(
    lines: list[_Line], rows: dict[str, deque[Row]]
) -> Iterator[tuple[_Line, Row | None]]:
    """Each line, or each run of lines that has exactly a row's characters, with that row."""
    sizes, at = {len(key) for key in rows}, 0
    while at < len(lines):
        text, row, end = "", None, at + 1
        for last in range(at, min(at + _ROW_LINES, len(lines))) if sizes else ():
            if not (text := text + "".join(lines[last].text.split())):
                break
            if len(text) in sizes and (found := rows.get(_key(text))):
                row, end = found.popleft(), last + 1
                break
        yield lines[at], row
        at = end
