"""The rows of a PDF's tables, told by their ruling lines or else by how their text lines up."""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from rath.search.pieces import Row

# Distances are in multiples of the font size.
_WORD_GAP = 0.15  # TeX draws no spaces.
_CELL_GAP = 0.7  # Wider than a space in any font.
_ROW_GAP = 2.0
_WRAP_GAP = 0.35  # The lines of one cell are closer than this.
_MAX_ROW_HEIGHT = 15
_MAX_COLUMNS = 100


class _Box(NamedTuple):
    left: float
    right: float
    top: float
    bottom: float
    text: str

    @property
    def height(self) -> float:
        return self.bottom - self.top


_Band = list[_Box]  # The phrases that stand side by side: a row of a table, or a line of prose.
_Span = tuple[float, float]  # A column's left and right.


def table_rows(pages: Iterable[Any]) -> Iterator[tuple[int, str, Row]]:
    """Each row on pdfplumber's pages: the page's number, the text that is drawn, and the cells."""
    carried: list[_Span] = []  # A table may go on from the page before, with no header.
    for page in pages:
        ruled = [table for table in page.filter(_no_shading).find_tables() if table.columns[1:]]
        for table in ruled:
            yield from ((page.page_number, *row) for row in _ruled_rows(table))
        words = (
            _Box(word["x0"], word["x1"], word["top"], word["bottom"], word["text"])
            for word in page.extract_words(
                x_tolerance_ratio=_WORD_GAP, use_text_flow=True, expand_ligatures=False
            )
        )
        free = (word for word in words if not any(_inside(word, table.bbox) for table in ruled))
        columns, carried = carried, []
        for bands in _aligned(_bands(_phrases(free))):
            goes_on = all(_fits(band, columns) for band in bands)
            spans = columns if goes_on else _columns(bands)
            # Two columns are more often a list than a table, and their values cannot be confused
            # anyway.
            if len(spans) > 2 and sum(len(band) > 1 for band in bands) > (0 if goes_on else 1):
                carried = spans
                yield from ((page.page_number, "".join(row), row) for row in _rows(bands, spans))
        page.close()


def _no_shading(item: dict[str, Any]) -> bool:
    thick = item["object_type"] == "rect" and min(item["width"], item["height"]) > 3
    return not thick or bool(item["stroke"])


def _inside(word: _Box, area: tuple[float, float, float, float]) -> bool:
    left, top, right, bottom = area
    return left <= word.left <= right and top <= word.top + word.height / 2 <= bottom


def _ruled_rows(table: Any) -> Iterator[tuple[str, Row]]:
    lefts = sorted({box[0] for box in table.cells})
    above: list[tuple[float, str]] = [(0, "")] * len(lefts)  # Each column's bottom and text.
    for row, texts in zip(table.rows, table.extract(x_tolerance_ratio=_WORD_GAP), strict=True):
        above = [(end, text if end > row.bbox[1] + 1 else "") for end, text in above]
        for box, text in zip(row.cells, texts, strict=True):
            for column, left in enumerate(lefts) if box else ():
                if box[0] <= left < box[2]:  # A merged cell covers several.
                    above[column] = (box[3], text)
        yield "".join(filter(None, texts)), [text for _, text in above]


def _phrases(words: Iterable[_Box]) -> list[_Box]:
    """The words, joined wherever only a space lies between them."""
    phrases: list[_Box] = []
    for word in words:
        last = phrases[-1] if phrases else None
        if (
            last
            and abs(word.bottom - last.bottom) < last.height / 2
            and last.left < word.left < last.right + _CELL_GAP * last.height
        ):
            phrases[-1] = last._replace(right=word.right, text=f"{last.text} {word.text}")
        else:
            phrases.append(word)
    return phrases


def _bands(phrases: list[_Box]) -> list[_Band]:
    """A table is drawn cell by cell, so a phrase joins the earlier lines that it stands beside.

    A page's second column starts beside too many lines for that, and so stays prose.
    """
    bands: list[_Band] = []
    bottoms: list[float] = []
    for phrase in phrases:
        start, middle = len(bands), phrase.top + phrase.height / 2
        if bands and bands[-1][-1].right <= phrase.left:
            while start and middle < bottoms[start - 1] < middle + _MAX_ROW_HEIGHT * phrase.height:
                start -= 1
        elif bands and bands[-1][-1].top < middle < bottoms[-1]:  # A cell's next line.
            start -= 1
        if sum(map(len, bands[start:])) > _MAX_COLUMNS:
            start = len(bands)
        bands[start:] = [[*(box for band in bands[start:] for box in band), phrase]]
        bottoms[start:] = [max([*bottoms[start:], phrase.bottom])]
    return bands


def _spans(spans: Iterable[_Span]) -> list[_Span]:
    """From left to right, with those that overlap joined."""
    joined: list[_Span] = []
    for left, right in sorted(spans):
        if joined and left < joined[-1][1]:
            joined[-1] = joined[-1][0], max(right, joined[-1][1])
        else:
            joined.append((left, right))
    return joined


def _cells(band: _Band) -> list[_Span]:
    return _spans((box.left, box.right) for box in band)


def _under(span: _Span, columns: list[_Span]) -> list[int]:
    return [n for n, (left, right) in enumerate(columns) if left <= span[1] and span[0] <= right]


def _fits(band: _Band, columns: list[_Span]) -> bool:
    cells = _cells(band)
    return _agree(cells, columns) and all(_under(cell, columns) for cell in cells)


def _agree(one: list[_Span], other: list[_Span]) -> bool:
    """Whether no span of either reaches over two of the other's."""
    return all(len(_under(span, b)) < 2 for a, b in ((one, other), (other, one)) for span in a)


def _aligned(bands: list[_Band]) -> Iterator[list[_Band]]:
    """Each run of bands in which the gaps between the cells line up."""
    run: list[_Band] = []
    header: list[_Span] = []
    values: list[_Span] = []
    for band in [*bands, []]:
        # Dots that lead to a page's number mark a list of contents.
        cells = [] if any(". . . ." in box.text for box in band) else _cells(band)
        if run and cells and len(values) <= _MAX_COLUMNS:
            height = run[0][0].height
            gap = min(box.top for box in band) - max(box.bottom for box in run[-1])
            if (
                -height / 2 < gap < _ROW_GAP * height
                and band[0].height < 1.12 * height  # Larger type is a heading.
                and _agree(cells, header)
                and _agree(cells, values)
            ):
                run.append(band)
                values = _spans(values + cells)
                continue
        while run and _cells(run[-1])[-1][0] < min(header + values)[1]:
            run.pop()  # A short line below the table.
        if run:
            yield run
        run, header, values = [band] if len(cells) > 1 else [], cells, []


def _columns(bands: list[_Band]) -> list[_Span]:
    """The columns of a table. In a wide one, a centred heading may stand clear of its values."""
    header, values = _cells(bands[0]), _cells([box for band in bands[1:] for box in band])
    columns = _spans(header + values)
    unused = [n for n, column in enumerate(columns) if not _under(column, values)]
    unnamed = [n for n, column in enumerate(columns) if not _under(column, header)]
    if unnamed[:1] == [0] and (len(unnamed) == 1 or len(unnamed) > len(unused)):
        del unnamed[0]  # The first column often has no heading.
    pairs = [sorted(pair) for pair in zip(unused, unnamed, strict=False)]
    if len(unused) != len(unnamed) or any(last != first + 1 for first, last in pairs):
        return columns
    return _spans(columns + [(columns[first][0], columns[last][1]) for first, last in pairs])


def _rows(bands: list[_Band], columns: list[_Span]) -> list[Row]:
    rows: list[Row] = []
    before, column = bands[0][0], 0
    for band in bands:
        wraps = column > 0 and all(_under((b.left, b.right), columns) == [column] for b in band)
        if not (wraps and band[0].top - before.bottom < _WRAP_GAP * before.height):
            rows.append([""] * len(columns))
        for box in band:
            before, column = box, _under((box.left, box.right), columns)[0]
            rows[-1][column] = f"{rows[-1][column]} {box.text}".lstrip()
    return rows
