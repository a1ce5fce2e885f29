"""Which rows of a table are examples, and which columns hold their text and label."""

import re
from collections import Counter
from collections.abc import Collection, Sequence
from typing import NamedTuple

from rath._base.separated import TableRow
from rath.errors import DataError
from rath.routing.examples import loose

TOP = 50  # The header is among this many first rows.

Column = str | int | None

_ROLES = ("text", "label")
_SYNONYMS = (
    "text request utterance query question message input prompt sentence example phrase content "
    "body texte texto testo tekst anfrage frage nachricht demande pregunta mensaje",
    "label route workflow intent category class target topic agent team department queue tag "
    "expected output kategorie catégorie categoría categoria étiquette etiqueta",
)
_WORDS = [{word + end for word in line.split() for end in ("", "s")} for line in _SYNONYMS]


class Layout(NamedTuple):
    text: int
    label: int
    header: TableRow | None
    rows: list[TableRow]


def _rank(cell: str, column: int, role: int, choice: Column) -> int:
    """How surely a cell heads the role's column, from 0 to 3."""
    if isinstance(choice, str):
        return 3 * (loose(cell) == loose(choice))
    if len(cell) > 60 or choice not in (None, column + 1):
        return 0
    words = re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z])|\(.*\)", " ", cell).casefold())
    if words[-1:] == ["name"] or (words[1:] == ["text"] and words[0] in _WORDS[1]):
        words.pop()  # "Intent name" and "label_text" are labels.
    if not words or len(words) > 3 or words[-1] not in _WORDS[role]:
        return 0
    return 3 if cell.strip().casefold() == _ROLES[role] else 2 if len(words) == 1 else 1


def find_header(rows: Sequence[TableRow], choices: Sequence[Column]) -> tuple[int, list[list[int]]]:
    """The header's index and each role's likeliest columns. Without a header, no columns."""
    found: tuple[int, list[list[int]]] = (0, [])
    best = 0
    for index, row in enumerate(rows[:TOP]):
        score, columns = 0, []
        for role, choice in enumerate(choices):
            ranks = [_rank(cell, n, role, choice) for n, cell in enumerate(row.cells[:1000])]
            score += (top := max(ranks))
            likeliest = [n for n, rank in enumerate(ranks) if rank == top > 0]
            columns.append([choice - 1] if isinstance(choice, int) else likeliest)
        if not score or not all(columns) or columns[0] == columns[1]:
            continue
        if score < 4:  # "send a text,card_type" is an example if other requests have that label.
            label = columns[1][0]
            if any(r.cell(label) == row.cell(label) and r.cells != row.cells for r in rows[:TOP]):
                continue
        if score > best or (score == best and index == found[0] + 1):  # Below a row of groups.
            best, found = score, (index, columns)
    return found


def lay_out(rows: list[TableRow], choices: Sequence[Column], names: Collection[str]) -> Layout:
    """Find the examples in rows that are not empty. `names` are the routes' loose names."""
    index, columns = find_header(rows, choices)
    if not columns:
        return _without_header(rows, choices, names)
    header = rows[index]
    for role, candidates in zip(_ROLES, columns, strict=True):
        if len(candidates) > 1:
            shown = " or ".join(f"{header.cells[n]!r} (column {n + 1})" for n in candidates[:5])
            raise DataError(f"{header.where}: the {role} may be {shown}. Pass {role}_column=.")
    (text,), (label,) = columns
    below = rows[index + 1 :]
    known = {*names, *(loose(cell) for cell in {row.cell(label) for row in below})} - {""}
    # Sorting a sheet moves its header down among the examples, and joining files repeats it.
    above = rows[:index]
    if not any(loose(row.cell(label)) in known and row.cell(text).strip() for row in above):
        above = []

    def heading(row: TableRow) -> tuple[str, str]:
        return row.cell(text).strip().casefold(), row.cell(label).strip().casefold()

    repeat = heading(header)
    return Layout(text, label, header, [row for row in above + below if heading(row) != repeat])


def _without_header(
    rows: list[TableRow], choices: Sequence[Column], names: Collection[str]
) -> Layout:
    text, label = choices
    if isinstance(text, int) and isinstance(label, int):
        return Layout(text - 1, label - 1, None, rows)
    first = next((row for row in rows if sum(map(bool, row.cells)) > 1), rows[0])
    unclear = DataError(
        f"{first.where}: cannot tell the text and label columns from {first.cells[:12]!r:.200}. "
        "Head them 'text' and 'label', or pass text_column= and label_column=: their names, "
        "or their numbers from 1 if there is no header."
    )
    counts = Counter(n for row in rows for n, cell in enumerate(row.cells) if cell.strip())
    used = sorted(counts)
    if len(used) > 2 and counts[used[2]] < len(rows) / 2:
        del used[2:]  # A few rows spill over, and get an error of their own.
    if len(used) != 2 or isinstance(text, str) or isinstance(label, str):
        raise unclear
    values = {n: Counter(loose(row.cell(n)) for row in rows) for n in used}
    spaces = {n: sum(row.cell(n).strip().count(" ") for row in rows) for n in used}
    label, text = sorted(
        used, key=lambda n: (-sum(v in names for v in values[n]), len(values[n]), spaces[n])
    )
    name, labels = loose(first.cell(label)), values[label]
    repeats = len(labels) < len(rows)
    # A first row whose label is on no other row may be a header in words that we don't know.
    sentence = len(first.cell(text).split()) > 2 and not repeats and spaces[label] == 0
    if (
        not (name in names or labels[name] > 1 or sentence)
        or not any(char.isalpha() for char in rows[-1].cell(text) + first.cell(text))
        or (spaces[label] > spaces[text] and name not in names)
        or choices[0] not in (None, text + 1)
        or choices[1] not in (None, label + 1)
    ):
        raise unclear
    if rows[0] is not first and not rows[0].cell(label).strip():
        raise DataError(
            f"{rows[0].where}: {rows[0].cell(text)!r:.60} may be a title or a request with no "
            f"route. Add a header, or pass text_column={text + 1} and label_column={label + 1}."
        )
    return Layout(text, label, None, rows)


def check_separators(layout: Layout, separator: str, names: Collection[str]) -> None:
    """Refuse a row that an unquoted separator has split, or that a stray quote has joined."""
    text, label, header, rows = layout
    lengths = Counter(len(row.cells) for row in rows)
    width = len(header.cells) if header else max(lengths, key=lengths.__getitem__)
    named = max(n for n, cell in enumerate(header.cells) if cell.strip()) if header else width
    if not header and max(text, label) < 2 and not any(row.cell(width - 1) for row in rows[:1]):
        named = 1
    spelt = Counter(row.cell(label) for row in rows)
    counts = Counter(loose(row.cell(label)) for row in rows)
    usual = {*names, *(name for name, count in counts.items() if count > 1)} - {""}
    known = {*names, *counts} - {""}
    regular = {row.cell(label) for row in rows if len(row.cells) <= width} or set(spelt)
    spaced = sum(row.cell(text + 1).startswith(" ") for row in rows) > len(rows) / 2
    if header:
        spaced = header.cell(text + 1).startswith(" ") or (spaced and len(rows) > 3)
    second_labels = sum(loose(row.cell(label + 1)) in known for row in rows) > len(rows) / 2
    numbers = _split_numbers(layout, names) if separator == "," else ()
    # A file with other requests of several lines was written by something that quotes properly.
    multiline = (cell for row in rows for cell in row.cells if "\n" in cell)
    trusted = not all(_ends_rows(cell, separator) for cell in multiline)
    for row in rows:
        if row.where in numbers:
            raise DataError(
                f"{row.where}: the ',' in {','.join(row.cells)!r:.100} seems to split a number. "
                f"Quote the request. If {row.cell(label)!r:.30} is a route, pass labels=."
            )
        cells, after, own = row.cells, row.cell(text + 1), loose(row.cell(label))
        odd = own not in usual
        if (
            any(map(str.strip, cells[width:]))
            or (len(cells) > width and own and row.cell(label) not in regular)
            or (odd and own and any(map(str.strip, cells[max(named, text, label) + 1 :])))
            or (odd and own and not second_labels and loose(row.cell(label + 1)) in usual)
            or (
                not spaced
                and re.fullmatch(r"(?s) \S.*(?<! )", after)
                and (odd or label != text + 1)
            )
        ):
            raise DataError(
                f"{row.where}: a {separator!r} seems to split the request in "
                f"{separator.join(cells)!r:.100}. Put the request in double quotes, and leave no "
                "stray space or cell after it."
            )
        if len(cells) <= label and separator != "\t":  # Editors strip a tab from a line's end.
            raise DataError(
                f"{row.where}: {separator.join(cells)!r:.100} has no label cell. End the row with "
                f"{separator!r} if no route fits, or quote a request that has several lines."
            )
        for column, cell in enumerate(cells):
            if "\n" in cell and (
                _holds_rows(cell, separator, column, label, width, known)
                or (column < label and not trusted and _ends_rows(cell, separator))
            ):
                raise DataError(
                    f"{row.where}: the quote before {cell!r:.60} seems to take in the next rows. "
                    "Close it. If this is one request, save the file as xlsx or JSON Lines."
                )


def _split_numbers(layout: Layout, names: Collection[str]) -> set[str]:
    """The places of rows such as `pay 1,000`, in a file whose other labels are words."""
    text, label, _, rows = layout
    digits = [row for row in rows if row.cell(label)[:1].isdecimal()]
    split = [row for row in digits if row.cell(text)[-1:].isdecimal()]
    if label != text + 1 or len(split) < len(digits):
        return set()
    return {row.where for row in split if loose(row.cell(label)) not in names}


def _ends_rows(cell: str, separator: str) -> bool:
    """Whether each line of the cell but the last could be a row with an empty label."""
    return all(line.rstrip(" ").endswith(separator) for line in cell.split("\n")[:-1])


def _holds_rows(
    cell: str, separator: str, column: int, label: int, width: int, known: Collection[str]
) -> bool:
    lines = [line.split(separator) for line in cell.split("\n")]
    if label < column:
        return any(len(parts) > label + 1 and loose(parts[label]) in known for parts in lines[1:])
    back = max(width - label, 1)
    ends = [parts[-back] for parts in lines[:-1] if len(parts) > back]
    return column == label or any(
        loose(end) in known or re.fullmatch(r"[^\W\d][\w-]*", end, re.ASCII) for end in ends
    )
