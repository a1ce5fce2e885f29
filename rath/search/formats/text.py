"""Markdown, plain text and CSV."""

import re
from collections import Counter
from collections.abc import Iterator

from rath._base.separated import SEPARATORS, first_rows, separated_rows, stated_separator
from rath._base.text import decode_text
from rath.search.formats.html import page_blocks
from rath.search.pieces import Block, Row, check_size, table_text

_FRONT_MATTER = re.compile(r"\A---\n(?=[\w-]+:)(.{0,10000}?)\n---\n", re.DOTALL)
_TIGHT_HEADING = re.compile(r"^(#{1,6})(?:\xa0|(?=[A-Z]))", re.MULTILINE)  # "##Salary"
_UNDERLINED = re.compile(
    r"(?:\A|(?<=\n\n))(?:[=~^*#-]{3,}\n)?(.{1,200})\n([=~^*#-])\2{2,} *$", re.M
)


def _text(data: bytes, name: str) -> str:
    text = re.sub(r"\x1b\[[\d;]*m", "", decode_text(data, name))  # A terminal's colours.
    return re.sub(r"\r\n?", "\n", text)


def markdown(data: bytes, name: str) -> Iterator[Block]:
    from markdown_it import MarkdownIt

    # The rule that closes front matter would make a heading of it.
    text = _FRONT_MATTER.sub(r"\1\n\n", _text(data, name))
    check_size(name, cells=text.count("|"))
    tokens = MarkdownIt().enable("table").disable("inline").parse(_TIGHT_HEADING.sub(r"\1 ", text))
    lines, start = text.split("\n"), 0
    for index, token in enumerate(tokens):
        first, end = token.map or (0, 0)
        if token.type == "heading_open":
            blocks = [(int(token.tag[1]), tokens[index + 1].content)]
        elif token.type == "table_open":  # The parser drops the cells past the header's last.
            rows = map(_cells, [lines[first], *lines[first + 2 : end]])
            blocks = [(0, table_text(rows))]
        elif token.type == "html_block" and re.match(r"(?is)\s*<table.*</table>", token.content):
            blocks = page_blocks(token.content, name)
        else:
            continue
        yield 0, "\n".join(lines[start:first]).rstrip("\n")
        yield from blocks
        start = end
    yield 0, "\n".join(lines[start:])


def _cells(line: str) -> Row:
    """The cells in a row of a Markdown table."""
    cells = re.split(r"(?<!\\)\|", line.lstrip("> \t").removeprefix("|"))
    return [cell.replace(r"\|", "|") for cell in cells]


def plain(data: bytes, name: str) -> Iterator[Block]:
    text, start = _text(data, name), 0
    levels: dict[str, int] = {}
    for heading in _UNDERLINED.finditer(text):
        yield 0, text[start : heading.start()]
        yield levels.setdefault(heading[2], len(levels) + 1), heading[1]
        start = heading.end()
    yield 0, text[start:]


def separated(data: bytes, name: str) -> Iterator[Block]:
    text, separator = stated_separator(_text(data, name))

    def evenness(separator: str) -> int:
        """How many of the first rows it splits alike. A comma may be decimal, and loses ties."""
        widths = Counter(len(row.cells) for row in first_rows(text, separator, 50))
        return max((count for width, count in widths.items() if width > 1), default=0)

    separator = separator or max(sorted(SEPARATORS, key=",".__eq__), key=evenness)
    check_size(name, cells=text.count(separator) + text.count("\n"))
    yield 0, table_text(row.cells for row in separated_rows(text, separator, name))
