"""Word, Excel and PowerPoint files, which anydoc parses."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING
from xml.etree import ElementTree
from xml.parsers import expat

from rath._base.archive import unpack
from rath._base.extras import needs_extra
from rath.errors import DataError
from rath.search.pieces import Block, check_size, table_text

if TYPE_CHECKING:
    import anydoc

_MAX_TAGS = 2_000_000  # anydoc has the same limit, but needs 800 MB to reach it.
_MARGIN = re.compile(r"word/(header|footer)\d*\.xml")
_FILLED_CELL = re.compile(rb'<c r="([A-Z]{1,3})(\d{1,7})"[^<>]*+(?<!/)>')


def office(data: bytes, name: str) -> Iterator[Block]:
    with needs_extra("search", name):
        import anydoc

    if data.startswith(b"\xd0\xcf\x11\xe0"):
        raise DataError(f"{name} has a password or is in an old format. Save a plain copy.")
    parts = unpack(data, name)
    _check(parts, name)
    # anydoc leaves out a Word file's headers and footers.
    margins = (_margin(parts[path]) for path in sorted(parts) if _MARGIN.fullmatch(path))
    yield 0, "\n".join(dict.fromkeys(line for lines in margins for line in lines)) + "\n"
    document = anydoc.to_document(data)
    yield from _Document(document, name).blocks(document.blocks)


def _check(parts: dict[str, bytes], name: str) -> None:
    if any(markup.count(b"<") > _MAX_TAGS for markup in parts.values()):
        raise DataError(f"{name} has a part with over {_MAX_TAGS:,} XML tags. Split it.")
    cells = 0
    for path, markup in parts.items():
        if path.startswith("xl/worksheets/") and (filled := _FILLED_CELL.findall(markup)):
            last = max({column for column, _ in filled}, key=lambda column: (len(column), column))
            width = sum((letter - 64) * 26**n for n, letter in enumerate(reversed(last)))
            check_size(name, cells=(cells := cells + width * int(filled[-1][1])))
    for path, markup in parts.items():
        if re.match(r"(word|xl|ppt)/.*\.xml$", path):  # anydoc would skip a damaged one in silence.
            expat.ParserCreate().Parse(markup, True)


def _margin(markup: bytes) -> list[str]:
    marks = {"p": "\n", "br": "\n", "tab": " ", "ptab": " "}
    tags = ((e.tag.rpartition("}")[2], e.text) for e in ElementTree.fromstring(markup).iter())
    text = "".join(text or "" if tag == "t" else marks.get(tag, "") for tag, text in tags)
    return [line.strip() for line in text.split("\n") if line.strip()]


class _Document:
    def __init__(self, document: anydoc.Document, name: str) -> None:
        self._notes = {note.id: note for note in document.notes}
        self._name, self._chars = name, 0

    def blocks(self, blocks: Iterable[anydoc.Block] | None) -> Iterator[Block]:
        for block in blocks or ():
            if block.kind == "heading":
                yield block.level or 1, self._inline(block.content)
            elif table := block.table:
                yield from self._table(table)
            elif listed := block.list:
                for number, item in enumerate(listed.items, listed.start):
                    mark = item.marker_label or ("-" if listed.marker == "bullet" else f"{number}.")
                    (level, first), *rest = [*self.blocks(item.blocks)] or [(0, "")]
                    yield from [(level, f"{mark} {first.rstrip()}"), *rest]
            elif block.kind == "block_quote":
                yield from self.blocks(block.blocks)
            else:
                yield 0, (block.text or self._inline(block.content)) + "\n"

    def _table(self, table: anydoc.Table) -> Iterator[Block]:
        grid = table.grid
        if table.kind == "layout" or len(grid) == 1 == len(grid[0]):
            for cell in filter(None, (slot.cell for row in grid for slot in row)):
                yield from self.blocks(cell.blocks)
            return
        rows: list[list[str]] = []
        for slots in grid:
            rows.append([])
            for slot in slots:
                if slot.cell:
                    rows[-1].append(self._flat(slot.cell.blocks))
                else:  # A merged cell covers this position.
                    rows[-1].append(rows[slot.origin_row or 0][slot.origin_col or 0])
            self._chars += sum(map(len, rows[-1]))
            check_size(self._name, unpacked=self._chars)
        yield 0, table_text(rows, table.header_rows)

    def _flat(self, blocks: Iterable[anydoc.Block]) -> str:
        return " ".join(text for _, text in self.blocks(blocks)).strip()

    def _inline(self, content: Iterable[anydoc.Inline] | None) -> str:
        parts = []
        for inline in content or ():
            if note := self._notes.pop(inline.note_id or "", None):
                # Keep a footnote beside its reference.
                parts.append(f" [{self._flat(note.blocks)}]")
            elif inline.kind == "line_break":
                parts.append("\n")
            elif inline.kind == "checkbox":
                parts.append("[x] " if inline.checked else "[ ] ")
            else:
                parts.append(inline.text or self._inline(inline.content))
        return "".join(parts)
