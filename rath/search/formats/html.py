"""Web pages."""

import re
from collections import Counter
from html.parser import HTMLParser

import attrs

from rath._base.text import decode_text
from rath.errors import DataError
from rath.search.pieces import PASSAGE_CHARS, Block, Row, check_size, table_text

_CHARSET = re.compile(rb"""(?:charset|encoding)\s*=\s*["']?([\w-]+)""", re.IGNORECASE)
_HEADING = re.compile("h[1-6]|title")
_UNSEEN = ("script", "style", "template", "nav", "svg")
_BREAKS = re.compile("p|div|pre|blockquote|section|article|header|footer|[uod]l|hr")
_LINES = re.compile("br|li|d[td]|caption|figcaption|summary|option")
_MAX_NESTING = 100

_Flow = list[tuple[int, list[str]]]  # Blocks whose text is still in parts.


def html(data: bytes, name: str) -> list[Block]:
    declared = _CHARSET.search(data[:4096])
    return page_blocks(decode_text(data, name, declared[1].decode() if declared else None), name)


def page_blocks(markup: str, name: str) -> list[Block]:
    """What a reader of the page would see, apart from its navigation."""
    check_size(name, cells=sum(map(markup.count, ("<td", "<TD", "<th", "<TH"))))
    page = _Page(name)
    # The line end flushes the last text. `close()` would add only a tag or comment that never
    # ends, which no browser shows, and older Pythons take quadratic time over it.
    page.feed(markup + "\n")
    while page.tables:
        page.handle_endtag("table")
    return _blocks(page.flow)


def _blocks(flow: _Flow) -> list[Block]:
    texts = ((level, "".join(parts).split("\n")) for level, parts in flow)
    return [(level, "\n".join(" ".join(line.split()) for line in text)) for level, text in texts]


@attrs.define
class _Cell:
    columns: int
    rows: int
    flow: _Flow = attrs.Factory(lambda: [(0, [])])


@attrs.define
class _Table:
    outside: _Flow
    layout: bool
    rows: list[list[_Cell]] = attrs.Factory(list)
    header_rows: int = 0


class _Page(HTMLParser):
    def __init__(self, name: str) -> None:
        super().__init__()
        self.flow: _Flow = [(0, [])]  # Where text goes now: the page's own, or a cell's.
        self.tables: list[_Table] = []
        self._name = name
        self._open: Counter[str] = Counter()
        self._cells = self._chars = 0

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        self._open[tag] += 1
        if _HEADING.fullmatch(tag) and self._seen():
            self.flow.append((1 if tag == "title" else int(tag[1]), []))
        elif tag == "p" and self.flow[-1][0] and self.flow[-1][1]:
            self.flow.append((0, ["\n\n"]))  # The heading was never closed.
        elif tag == "table":
            if len(self.tables) == _MAX_NESTING:
                raise DataError(f"{self._name} nests over {_MAX_NESTING} tables.")
            self.tables.append(_Table(self.flow, dict(attrs).get("role") == "presentation"))
        elif tag in ("tr", "td", "th") and self.tables:
            table = self.tables[-1]
            if tag == "tr" or not table.rows:
                table.rows.append([])
                table.header_rows += self._open["thead"] > 0
            if tag != "tr":
                spans = (dict(attrs).get(key) or "" for key in ("colspan", "rowspan"))
                columns, rows = (int(n) if re.fullmatch(r"[1-9]\d{0,3}", n) else 1 for n in spans)
                table.rows[-1].append(cell := _Cell(columns, rows))
                self.flow = cell.flow
        else:
            self._break(tag, "\n" if _LINES.fullmatch(tag) else "")

    def handle_endtag(self, tag: str) -> None:
        self._open[tag] = max(0, self._open[tag] - 1)
        if _HEADING.fullmatch(tag):
            self.flow.append((0, []))
        elif tag == "table" and self.tables:
            self._close(self.tables.pop())
        elif tag in ("td", "th") and self.tables:
            self.flow = self.tables[-1].outside
        else:
            self._break(tag, "")

    def handle_data(self, data: str) -> None:
        if self._seen():
            self.flow[-1][1].append(data if self._open["pre"] else re.sub(r"\s+", " ", data))

    def _seen(self) -> bool:
        return not any(self._open[tag] for tag in _UNSEEN)

    def _break(self, tag: str, otherwise: str) -> None:
        self.flow[-1][1].append("\n\n" if _BREAKS.fullmatch(tag) else otherwise)

    def _close(self, table: _Table) -> None:
        self.flow = table.outside
        flows = [cell.flow for row in table.rows for cell in row]
        # Old pages are laid out as a table, whose cells hold whole sections and other tables.
        if table.layout or any(len(f) > 1 and len(_flat(f)) > PASSAGE_CHARS // 3 for f in flows):
            self.flow += (block for flow in flows for block in flow)
        else:
            self.flow.append((0, [table_text(self._grid(table), table.header_rows)]))
        self.flow.append((0, []))

    def _grid(self, table: _Table) -> list[Row]:
        """The table's rows, with a merged cell's text in every position that it covers."""
        grid: list[dict[int, str]] = [{} for _ in table.rows]
        for number, row in enumerate(table.rows):
            column = 0
            for cell in row:
                while column in grid[number]:
                    column += 1
                text, covered = _flat(cell.flow), grid[number : number + cell.rows]
                self._cells += (area := len(covered) * cell.columns)
                self._chars += area * len(text)
                check_size(self._name, unpacked=self._chars, cells=self._cells)
                for cells in covered:
                    cells.update(dict.fromkeys(range(column, column + cell.columns), text))
        width = max((max(cells, default=0) + 1 for cells in grid), default=0)
        check_size(self._name, cells=width * len(grid))
        return [[cells.get(column, "") for column in range(width)] for cells in grid]


def _flat(flow: _Flow) -> str:
    return " ".join(" ".join("".join(parts) for _, parts in flow).split())
