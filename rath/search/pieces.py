"""Text and tables, cut into pieces that each fit a passage."""

import re
from bisect import bisect
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice, pairwise, zip_longest

from rath.errors import DataError

PASSAGE_CHARS = 700
MAX_BYTES = 50 * 2**20
MAX_CELLS = 1_000_000
_ROOM = PASSAGE_CHARS - 2  # A table's piece and the blank line after it fit a passage.
_LABEL_CHARS = 100
_DIGIT = re.compile(r"\d")

Block = tuple[int, str]
"""A heading's level, from 1, and its title. Or 0 and the text between two headings."""

Row = list[str]


def pieces(
    text: str, size: int = PASSAGE_CHARS, breaks: tuple[str, ...] = ("\n\n", "\n", ". ", " ")
) -> Iterator[str]:
    """Text in pieces of at most this size, cut at the widest kind of break that will do."""
    if len(text) <= size:
        yield from filter(None, [text.strip()])
    elif not breaks:
        for at in range(0, len(text), size):
            yield from pieces(text[at : at + size], size)
    else:
        piece = ""
        for part in re.split(f"(?<={re.escape(breaks[0])})", text):
            if len(piece) + len(part) > size:
                yield from pieces(piece, size, breaks[1:])
                piece = ""
            piece += part
        yield from pieces(piece, size, breaks[1:])


def check_size(name: str, *, unpacked: int = 0, cells: int = 0) -> None:
    """Raise `DataError` if a document has proved too large."""
    if unpacked > MAX_BYTES:
        raise DataError(f"{name} unpacks to over {MAX_BYTES >> 20} MiB. Split it.")
    if cells > MAX_CELLS:
        raise DataError(f"{name} has over {MAX_CELLS:,} cells, with the empty ones. Split it.")


def table_text(rows: Iterable[Sequence[str]], header_rows: int = 1) -> str:
    """A table as paragraphs that each fit a passage, and each carry the table's header.

    Args:
        rows: A merged cell's text is in every position that the cell covers.
        header_rows: How many rows the document marks as the header.
    """
    tidy = [[" ".join(cell.split()) for cell in row] for row in rows]
    used = sorted({column for row in tidy for column, cell in enumerate(row) if cell})
    if len(used) < 2:
        return "\n".join(map("".join, tidy))
    # Columns that are empty throughout are dropped, and a short row stays short.
    grid = [[row[n] for n in used[: bisect(used, len(row) - 1)]] for row in tidy]
    paragraphs = [part for table in _tables(grid) for part in _parts(table, header_rows)]
    return "\n\n".join(["", *paragraphs, ""])


def _tables(grid: list[Row]) -> Iterator[list[Row]]:
    """Each table of a sheet. After an empty row, a row of words heads a new table of figures."""
    table: list[Row] = []
    gap, figures = 0, 0  # Where the last empty row was, and how many rows in a run held digits.
    for row in grid:
        if not any(row):
            gap = gap or len(table)
            continue
        if len(set(row) - {""}) > 1:
            digits = any(map(_DIGIT.search, row))
            if gap and not digits and figures >= max(1, gap - 3):
                yield table[:gap]
                table = table[gap:]
            gap, figures = 0, figures + 1 if digits else 0
        table.append(row)
    yield table


def _parts(table: list[Row], header_rows: int) -> Iterator[str]:
    fullest = max(sum(map(bool, row)) for row in table)
    start = 0
    while start < min(len(table) - 1, 20) and _is_title(table[start], fullest):
        yield " ".join(dict.fromkeys(filter(None, table[start])))
        start += 1
    top, below = table[start], table[min(start + 1, len(table) - 1)]
    # Headings that are merged, or leave gaps, name groups. The next row then names the columns.
    merged = any(left and left == right for left, right in pairwise(top))
    gaps = any(not upper and lower for upper, lower in islice(zip_longest(top, below), 1, None))
    end = start + min(max(header_rows - start, 2 if merged or gaps else 1), 4)
    columns = zip_longest(*table[start:end], fillvalue="")
    header = [" ".join(dict.fromkeys(filter(None, column))) for column in columns]
    head = piece = "\n".join(map(_line, table[start:end]))
    headed = False
    for row in table[end:]:
        if row == top:  # Printed and joined tables repeat their header.
            continue
        line = _line(row)
        if len(head) > _ROOM // 2 or len(head) + len(line) >= _ROOM:
            if piece != head:
                yield piece
            yield from _record(header, row)
            piece = head
            continue
        if len(piece) + len(line) >= _ROOM:
            yield piece
            piece = head
        piece, headed = f"{piece}\n{line}", True
    if piece != head or not headed:  # Records may leave a heading out, or cut it short.
        yield piece


def _is_title(row: Row, fullest: int) -> bool:
    return bool(row[0]) and (len(set(row) - {""}) == 1 or 2 * sum(map(bool, row)) < fullest)


def _line(row: Row) -> str:
    return "|" + "".join(" " + cell.replace("|", r"\|") + " |" if cell else " |" for cell in row)


def _record(header: Row, row: Row) -> Iterator[str]:
    """A row too wide for a passage, as `heading: value` lines. Each piece repeats the first."""
    lines: list[str] = []
    for cell, heading in zip_longest(row, header[: len(row)], fillvalue=""):
        label = f"{heading[:_LABEL_CHARS]}: " if heading else ""
        lines += (label + part for part in pieces(cell, _ROOM - 3 * _LABEL_CHARS))
    key = lines[0][: 2 * _LABEL_CHARS - 10]
    rest = lines[1:] if key == lines[0] else lines
    for piece in list(pieces("\n".join(rest), _ROOM - len(key) - 1)) or [""]:
        yield piece if piece.startswith(key) else f"{key}\n{piece}"
