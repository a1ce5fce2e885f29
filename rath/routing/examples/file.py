"""Labelled requests from a file, as people save it. The bytes tell the format, not the name."""

import os
import re
import reprlib
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import suppress

from rath._base.text import decode_text
from rath.errors import ConfigError, DataError
from rath.routing.examples import Example, check_labels, commonest_spellings, loose
from rath.routing.examples.columns import TOP, Column, check_separators, find_header, lay_out
from rath.routing.examples.tables import Fault, TableRow, filled, is_json, json_rows, separated_rows

_MAX_BYTES = 20 * 2**20
_SEPARATORS = "\t,;|"
_RARE_SEPARATORS = ":~^\x1f\x01\uff0c\uff1b"  # Only a header can vouch for one of these.
_PILE_OF_MARKS = re.compile(r"([^\w\0-\x7f]{50,})")


def read_examples(
    path: str | os.PathLike[str],
    *,
    labels: Iterable[str] | None = None,
    text_column: str | int | None = None,
    label_column: str | int | None = None,
    sheet: str | None = None,
    separator: str | None = None,
) -> list[Example]:
    """Read labelled requests from a CSV, TSV, JSON Lines, JSON or xlsx file.

    An empty label, or one such as "none" that is not in `labels`, means that no route fits.

    Args:
        path: The file. Its content tells its format and encoding.
        labels: The routes' names, which every label must match. Without them, labels that differ
            only in case or spacing take their commonest spelling.
        text_column: The requests' column, by its name or its number from 1.
        label_column: The labels' column, likewise.
        sheet: The name of a workbook's sheet.
        separator: The character between a text file's cells.

    Raises:
        DataError: The file is unreadable, ambiguous or too large, or a label matches no name.
        ConfigError: An option is malformed.
    """
    choices = text_column, label_column
    _check_options(path, choices, sheet, separator)
    names = None if labels is None else _names(labels)
    known = set(map(loose, names or ()))
    name, data = os.path.basename(path), _read(path)
    if data.startswith(b"PK\x03\x04"):
        rows, separator = _sheet_rows(data, name, sheet, choices), None
    elif sheet is not None:
        raise DataError(f"{name} is not a workbook, so it has no sheet {sheet!r}. Drop sheet=.")
    else:
        rows, separator = _text_rows(data, name, separator, choices)
    if not rows or not (layout := lay_out(rows, choices, known)).rows:
        raise DataError(f"{name} has no examples. Give each request a row, with its label.")
    if max(layout.text, layout.label) >= (width := max(len(row.cells) for row in rows)):
        raise DataError(f"{name} has {width} columns. Check text_column= and label_column=.")
    if separator:
        check_separators(layout, separator, known)
    examples = [e for row in layout.rows if (e := _example(row, layout.text, layout.label))]
    if not examples:
        raise DataError(f"{name} has nothing in its text and label columns.")
    return check_labels(examples, commonest_spellings(examples) if names is None else names)


def _names(names: object) -> list[str]:
    if isinstance(names, Iterable) and not isinstance(names, str):
        listed = list(names)
        if all(isinstance(name, str) for name in listed):
            return listed
    raise ConfigError(f"labels must be a list of the routes' names, not {reprlib.repr(names)}.")


def _check_options(
    path: object, choices: Sequence[object], sheet: object, separator: object
) -> None:
    if not isinstance(path, str | os.PathLike):
        raise ConfigError(f"read_examples takes a file's path, not a {type(path).__name__}.")
    for choice in choices:
        if not (isinstance(choice, str | None) or (type(choice) is int and choice > 0)):
            raise ConfigError(f"A column is a name or a number from 1, not {choice!r}.")
    if choices[0] is not None and choices[0] == choices[1]:
        raise ConfigError(f"text_column= and label_column= are both {choices[0]!r}.")
    if not isinstance(sheet, str | None):
        raise ConfigError(f"sheet= is a sheet's name, not {sheet!r}.")
    if separator is not None and not (
        isinstance(separator, str) and re.fullmatch(r'[^"\r\n]', separator)
    ):
        raise ConfigError(f"separator= must be one character, such as ';', not {separator!r}.")


def _read(path: str | os.PathLike[str]) -> bytes:
    try:
        with open(path, "rb") as file:
            data = file.read(_MAX_BYTES + 1)
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", error)
        raise DataError(f"Cannot read {os.fspath(path)!r}: {reason}. Check the path.") from error
    if len(data) > _MAX_BYTES:
        raise DataError(f"{path} is over {_MAX_BYTES >> 20} MiB. Read a sample of it.")
    if data.startswith(b"\xd0\xcf\x11\xe0"):
        raise DataError(f"{path} has a password or is an old .xls. Save it as xlsx or CSV.")
    return data


def _sheet_rows(
    data: bytes, name: str, sheet: str | None, choices: Sequence[Column]
) -> list[TableRow]:
    from rath.routing.examples.workbook import xlsx_sheets

    sheets = xlsx_sheets(data, name)
    if sheet is not None:
        titles = [sheet] if sheet in sheets else [t for t in sheets if loose(t) == loose(sheet)]
        if not titles:
            raise DataError(f"{name} has no sheet {sheet!r}. Pass sheet= with one of {[*sheets]}.")
    else:
        titles = [title for title, (rows, visible) in sheets.items() if rows and visible]
        titles = [title for title in titles if find_header(sheets[title][0], choices)[1]] or titles
    if len(titles) > 1:
        raise DataError(f"{name} has several sheets that may be meant: {titles}. Pass sheet=.")
    return [row for title in titles for row in sheets[title][0]]


def _text_rows(
    data: bytes, name: str, separator: str | None, choices: Sequence[Column]
) -> tuple[list[TableRow], str | None]:
    unpadded = re.sub(rb'(?<!\0)\0++(?=["\t,;|\r\n])', b"", data)  # Fixed-width exports pad cells.
    with suppress(UnicodeError):
        data = data if "\0" in unpadded.decode() else unpadded
    text = decode_text(data, name).replace("\r\n", "\n").replace("\r", "\n")
    # What is not data is blanked, not removed, so that rows keep their numbers.
    if fence := re.match(r"(\s*+)```\w*+ *+(?=\n)", text):
        text = fence[1] + text[fence.end() :].rstrip().removesuffix("```")
    if separator is None and is_json(text):
        return json_rows(text, name), None
    if stated := re.match(r'(?i)(\n*+)"?sep=([^"\n])"?[,;\t ]*+(?=\n)', text):
        text, separator = stated[1] + text[stated.end() :], separator or stated[2]
    separator = separator or _separator(text, name, choices)
    rows = filled(separated_rows(text, separator, name), name)
    return [r for r in rows if len(r.cells) > 1 or not r.cells[0].startswith("# ")], separator


def _separator(text: str, name: str, choices: Sequence[Column]) -> str:
    """The separator that gives a header, or else the one that splits the first rows most evenly."""
    start, evenness = text.lstrip()[: 2**18], {}
    for separator in _SEPARATORS + _RARE_SEPARATORS:
        rows: list[TableRow] = []
        with suppress(DataError):  # The full read will report it, if this is the separator.
            for row in separated_rows(start, separator, name):
                rows += filled([row], name)
                if len(rows) == TOP:
                    break
        widths = Counter(len(row.cells) for row in rows if len(row.cells) > 1)
        if widths and find_header(rows, [None if type(c) is int else c for c in choices])[1]:
            return separator
        if widths and separator in _SEPARATORS:
            evenness[separator] = max(widths.values())
    best = [separator for separator, even in evenness.items() if even == max(evenness.values())]
    if len(best) > 1 and best[0] != "\t":
        raise DataError(f"{name}, row 1: the separator may be any of {best}. Pass separator=.")
    return best[0] if best else ","


def _example(row: TableRow, text_column: int, label_column: int) -> Example | None:
    text, label = row.cell(text_column), row.cell(label_column)
    for role, cell in (("text", text), ("label", label)):
        if isinstance(cell, Fault):
            raise DataError(f"{row.where}: the {role} {cell}.")
    text, label = _tidy(text), _tidy(label)
    if not text and label:
        raise DataError(f"{row.where} has the label {label!r:.100} but no text. Add its request.")
    # pandas writes 3 as 3.0 in a column that has an empty cell.
    label = re.sub(r"^(-?\d++)\.0$", r"\1", label)
    return Example(text, label or None, where=row.where) if text else None


def _tidy(cell: str) -> str:
    parts = _PILE_OF_MARKS.split(cell.replace("\xa0", " ").replace("\0", "").strip())
    # The piles are left as they are, because the time to sort one grows with its square.
    parts[::2] = [unicodedata.normalize("NFC", part) for part in parts[::2]]
    return "".join(parts)
