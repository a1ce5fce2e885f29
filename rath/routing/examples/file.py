"""Reading labelled requests from a file. The format is detected from the content."""

import os
import re
import reprlib
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence

from rath._base.archive import unpack
from rath._base.jsonvalue import well_formed
from rath._base.separated import SEPARATORS, TableRow, first_rows, separated_rows, stated_separator
from rath._base.text import decode_text
from rath.errors import ConfigError, DataError
from rath.routing.examples import Example, check_labels, commonest_spellings, exports, loose
from rath.routing.examples.columns import (
    TOP,
    Column,
    Layout,
    check_separators,
    find_header,
    lay_out,
)
from rath.routing.examples.records import Fault, filled, is_json, json_rows, json_values

_MAX_BYTES = 20 * 2**20
_RARE_SEPARATORS = ":~^\x1f\x01\uff0c\uff1b"  # Accepted only if the file has a header.
_LONG_RUN_OF_MARKS = re.compile(r"([^\w\0-\x7f]{50,})")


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

    Rasa's NLU data, in YAML or JSON, and the zip file of a Dialogflow agent are read too.

    An empty label, or one such as "none" that is not in `labels`, means that no route fits.

    Args:
        path: The file. Its content tells its format and encoding.
        labels: The routes' names, which every label must match. Without them, labels that differ
            only in case or spacing take their commonest spelling.
        text_column: The requests' column, by its name or its number from 1.
        label_column: The labels' column, by its name or its number from 1.
        sheet: The name of a workbook's sheet.
        separator: The character between a text file's cells.

    Raises:
        DataError: The file is unreadable, ambiguous or too large, or a label matches no name.
        ConfigError: An option is malformed.
    """
    choices = text_column, label_column
    _check_options(path, choices, sheet, separator)
    names = None if labels is None else _names(labels)
    name = os.path.basename(path)
    layout = _layout(_read(path), name, choices, sheet, separator, set(map(loose, names or ())))
    if not layout.rows:
        raise DataError(f"{name} has no examples. Give each request a row, with its label.")
    examples = [e for row in layout.rows if (e := _example(row, layout.text, layout.label))]
    if not examples:
        raise DataError(f"{name} has nothing in its text and label columns.")
    return check_labels(examples, commonest_spellings(examples) if names is None else names)


def _layout(
    data: bytes,
    name: str,
    choices: Sequence[Column],
    sheet: str | None,
    separator: str | None,
    known: set[str],
) -> Layout:
    """Tell the file's format, and find its examples."""
    parts = unpack(data, name) if data.startswith(b"PK\x03\x04") else None
    if parts and any(path.startswith("xl/") for path in parts):
        return _table(_sheet_rows(data, parts, name, sheet, choices), name, choices, known)
    if sheet is not None:
        raise DataError(f"{name} is not a workbook, so it has no sheet {sheet!r}. Drop sheet=.")
    if parts is not None:
        return _export(exports.dialogflow_rows(parts, name), name, choices)
    exports.refuse_other_format(data[:16].decode("latin-1"), name)
    text = decode_text(data, name).replace("\r\n", "\n").replace("\r", "\n")
    # What is not data is blanked, not removed, so that rows keep their numbers.
    if fence := re.match(r"(\s*+)```\w*+ *+(?=\n)", text):
        text = fence[1] + text[fence.end() :].rstrip().removesuffix("```")
    if separator is None and is_json(text):
        records = list(json_values(text, name))
        if (rows := exports.exported_json(records[0][1], name)) is not None:
            return _export(rows, name, choices)
        return _table(json_rows(records, name), name, choices, known)
    if separator is None and exports.RASA_YAML.search(text):
        return _export(exports.rasa_rows(text, name), name, choices)
    exports.refuse_other_format(text[:4096], name)
    text, stated = stated_separator(text)
    separator = separator or stated or _separator(text, name, choices)
    rows = filled(separated_rows(text, separator, name))
    rows = [row for row in rows if len(row.cells) > 1 or not row.cells[0].startswith("# ")]
    if (layout := _table(rows, name, choices, known)).rows:
        check_separators(layout, separator, known)
    return layout


def _table(rows: list[TableRow], name: str, choices: Sequence[Column], known: set[str]) -> Layout:
    if not rows:
        return Layout(0, 1, None, [])
    layout = lay_out(rows, choices, known)
    if max(layout.text, layout.label) >= (width := max(len(row.cells) for row in rows)):
        raise DataError(f"{name} has {width} columns. Check text_column= and label_column=.")
    return layout


def _export(rows: list[TableRow], name: str, choices: Sequence[Column]) -> Layout:
    if any(choices):
        raise DataError(f"{name} is not a table. Drop text_column= and label_column=.")
    return Layout(0, 1, None, rows)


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
    except IsADirectoryError:
        raise DataError(f"{path} is a folder. Name one file, or a Dialogflow zip file.") from None
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", error)
        raise DataError(f"Cannot read {os.fspath(path)!r}: {reason}. Check the path.") from error
    if len(data) > _MAX_BYTES:
        raise DataError(f"{path} is over {_MAX_BYTES >> 20} MiB. Read a sample of it.")
    return data


def _sheet_rows(
    data: bytes, parts: dict[str, bytes], name: str, sheet: str | None, choices: Sequence[Column]
) -> list[TableRow]:
    from rath.routing.examples.workbook import xlsx_sheets  # It imports openpyxl.

    sheets = xlsx_sheets(data, parts, name)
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


def _separator(text: str, name: str, choices: Sequence[Column]) -> str:
    """The separator that gives a header, or else the one that splits the first rows most evenly."""
    evenness = {}
    for separator in SEPARATORS + _RARE_SEPARATORS:
        rows = first_rows(text, separator, TOP)
        widths = Counter(len(row.cells) for row in rows if len(row.cells) > 1)
        if widths and find_header(rows, [None if type(c) is int else c for c in choices])[1]:
            return separator
        if widths and separator in SEPARATORS:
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
    parts = _LONG_RUN_OF_MARKS.split(
        well_formed(cell).replace("\xa0", " ").replace("\0", "").strip()
    )
    # Skip long runs of combining marks, because normalising one takes quadratic time.
    parts[::2] = [unicodedata.normalize("NFC", part) for part in parts[::2]]
    return "".join(parts)
