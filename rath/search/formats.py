"""Each kind of document as a run of headings and text."""

from __future__ import annotations

import io
import math
import re
import zipfile
from collections import Counter
from collections.abc import Callable, Iterator
from html.parser import HTMLParser
from typing import Any

from rath._base.extras import needs_extra
from rath._base.text import decode_text
from rath.errors import DataError

Block = tuple[int, str]
"""A heading's level, from 1, and its title. Or 0 and the text between two headings."""

MAX_BYTES = 50 * 2**20
MAX_PAGES = 5000

_FRONT_MATTER = re.compile(r"\A---\n(?=[\w-]+:)(.{0,10000}?)\n---\n", re.DOTALL)
_TIGHT_HEADING = re.compile(r"^(#{1,6})(?:\xa0|(?=[A-Z]))", re.MULTILINE)  # "##Salary"
_UNDERLINED = re.compile(
    r"(?:\A|(?<=\n\n))(?:[=~^*#-]{3,}\n)?(.{1,200})\n([=~^*#-])\2{2,} *$", re.M
)
_CHARSET = re.compile(rb"""(?:charset|encoding)\s*=\s*["']?([\w-]+)""", re.IGNORECASE)


def _text(data: bytes, name: str, declared: str | None = None) -> str:
    text = re.sub(r"\x1b\[[\d;]*m", "", decode_text(data, name, declared))  # A terminal's colours.
    return re.sub(r"\r\n?", "\n", text)


def _markdown(data: bytes, name: str) -> Iterator[Block]:
    from markdown_it import MarkdownIt

    # The rule that closes front matter would make a heading of it.
    text = _FRONT_MATTER.sub(r"\1\n\n", _text(data, name))
    tokens = MarkdownIt().disable("inline").parse(_TIGHT_HEADING.sub(r"\1 ", text))
    lines, start = text.split("\n"), 0
    for index, token in enumerate(tokens):
        if token.type == "heading_open" and token.map:
            yield 0, "\n".join(lines[start : token.map[0]])
            yield int(token.tag[1]), tokens[index + 1].content
            start = token.map[1]
    yield 0, "\n".join(lines[start:])


def _plain(data: bytes, name: str) -> Iterator[Block]:
    text, start = _text(data, name), 0
    levels: dict[str, int] = {}
    for heading in _UNDERLINED.finditer(text):
        yield 0, text[start : heading.start()]
        yield levels.setdefault(heading[2], len(levels) + 1), heading[1]
        start = heading.end()
    yield 0, text[start:]


class _Page(HTMLParser):
    """Collects what a reader of the page would see, apart from its navigation."""

    UNSEEN = ("script", "style", "template", "nav", "svg")
    BREAKS = re.compile("p|div|pre|blockquote|section|article|header|footer|table|[uod]l|hr")
    LINES = re.compile("br|li|tr|d[td]|caption|figcaption|summary|option")

    def __init__(self, html: str) -> None:
        super().__init__()
        self.blocks: list[tuple[int, list[str]]] = [(0, [])]
        self._open: Counter[str] = Counter()
        # The line end flushes the last text. `close()` would add only a tag or comment that never
        # ends, which no browser shows, and older Pythons take quadratic time over it.
        self.feed(html + "\n")

    def handle_starttag(self, tag: str, attrs: object) -> None:
        self._open[tag] += 1
        if re.fullmatch("h[1-6]|title", tag) and self._seen():
            self.blocks.append((1 if tag == "title" else int(tag[1]), []))
        elif tag == "p" and self.blocks[-1][0] and self.blocks[-1][1]:
            self.blocks.append((0, ["\n\n"]))  # The heading was never closed.
        elif tag in ("td", "th"):
            self.blocks[-1][1].append("\t")
        else:
            self._break(tag, "\n" if self.LINES.fullmatch(tag) else "")

    def handle_endtag(self, tag: str) -> None:
        self._open[tag] = max(0, self._open[tag] - 1)
        if re.fullmatch("h[1-6]|title", tag):
            self.blocks.append((0, []))
        else:
            self._break(tag, "")

    def handle_data(self, data: str) -> None:
        if self._seen():
            self.blocks[-1][1].append(data if self._open["pre"] else re.sub(r"\s+", " ", data))

    def _seen(self) -> bool:
        return not any(self._open[tag] for tag in self.UNSEEN)

    def _break(self, tag: str, otherwise: str) -> None:
        gap = " " if self._open["table"] and tag == "p" else "\n\n"  # A row stays on its line.
        self.blocks[-1][1].append(gap if self.BREAKS.fullmatch(tag) else otherwise)


def _from_html(html: str) -> Iterator[Block]:
    for level, parts in _Page(html).blocks:
        rows = (line.strip().split("\t") for line in "".join(parts).split("\n"))
        lines = (" | ".join(" ".join(cell.split()) for cell in row) for row in rows)
        yield level, re.sub(r"\n{3,}", "\n\n", "\n".join(lines))


def _html(data: bytes, name: str) -> Iterator[Block]:
    declared = _CHARSET.search(data[:4096])
    return _from_html(_text(data, name, declared[1].decode() if declared else None))


def _word(data: bytes, name: str) -> Iterator[Block]:
    with needs_extra("search", name):
        import mammoth

    if data.startswith(b"\xd0\xcf\x11\xe0"):
        raise DataError(f"{name} has a password or is an old .doc. Save it as a plain .docx.")
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        parts = archive.infolist()  # zipfile never unpacks more than the size that a part states.
    markup = sum(part.file_size for part in parts if part.filename.endswith((".xml", ".rels")))
    _check_unpacked(max(markup, *(part.file_size for part in parts)), name)
    page = mammoth.convert_to_html(
        io.BytesIO(data),
        style_map="p[style-name='Title'] => h1:fresh",
        include_embedded_style_map=False,
        convert_image=lambda image: [],
    )
    return _from_html(page.value)


def _pdf(data: bytes, name: str) -> Iterator[Block]:
    with needs_extra("search", name):
        from pypdf import PdfReader

    reader = PdfReader(io.BytesIO(data))
    if reader.is_encrypted and not reader.decrypt(""):
        raise DataError(f"{name} has a password. Save a copy without one.")
    if len(reader.pages) > MAX_PAGES:
        raise DataError(f"{name} has over {MAX_PAGES:,} pages. Split it.")
    unpacked = 0
    for page in reader.pages:
        if (contents := page.get_contents()) is not None:
            _check_unpacked(unpacked := unpacked + len(contents.get_data()), name)
    sizes: dict[str, int] = {}
    usage: Counter[int] = Counter()

    def measure(text: str, cm: Any, tm: Any, font: Any, points: float) -> None:
        size = round(points * math.hypot(*cm[2:4]) * math.hypot(*tm[2:4]))
        usage[size] += len(text.strip())
        sizes.update((line.strip(), size) for line in text.split("\n"))

    lines: list[tuple[int, str]] = []
    for page in reader.pages:
        sizes.clear()
        text = page.extract_text(visitor_text=measure)
        lines += ((sizes.get(line.strip(), 0), line) for line in [*text.split("\n"), ""])
    if not any(line.strip() for _, line in lines):
        raise DataError(f"{name} holds no text. If it is a scan, run OCR on it.")
    # A PDF does not mark its headings, so they are told by their larger type.
    usual = max(usage, key=usage.__getitem__, default=0)
    larger = sorted((size for size in usage if size > 1.12 * usual), reverse=True)
    levels = {size: level for level, size in enumerate(larger, 1)}
    for size, line in lines:
        yield levels.get(size, 0) if len(line.strip()) > 1 else 0, line


def _check_unpacked(size: int, name: str) -> None:
    if size > MAX_BYTES:
        raise DataError(f"{name} unpacks to over {MAX_BYTES >> 20} MiB. Split it.")


def _unsupported(data: bytes, name: str) -> Iterator[Block]:
    raise DataError(f"{name} is in a format that is not read. Save it as .docx or .pdf.")


READERS: dict[str, Callable[[bytes, str], Iterator[Block]]] = {
    **dict.fromkeys((".md", ".markdown", ".mdx"), _markdown),
    **dict.fromkeys((".txt", ".text", ".rst"), _plain),
    **dict.fromkeys((".html", ".htm", ".xhtml"), _html),
    ".pdf": _pdf,
    ".docx": _word,
    # Whoever put one of these in the folder expects it to be found, and so must be told.
    **dict.fromkeys((".doc", ".odt", ".rtf", ".pages"), _unsupported),
}
