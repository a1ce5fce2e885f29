"""Labelled requests, and matching their labels with the routes' names."""

from __future__ import annotations

import difflib
import re
import reprlib
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence, Set
from itertools import islice
from typing import Any

from rath.errors import DataError

_NO_ROUTE = {"", "none", "(none)", "null", "nil", "nan", "n/a", "-", "\u2013", "—", "\\n"}
_NO_ROUTE |= {"noroute", "oos", "outofscope"}
_LONGEST_NAME = 300


class Example(tuple[str, str | None]):
    """A pair of a request and its route, or `None` if no route fits.

    Attributes:
        where: Where it came from, such as `"dev.csv, row 7"`. Comparisons ignore it.
    """

    where: str
    _written: str | None  # The label as written, since "none" may turn out to be a route's name.

    def __new__(cls, text: str, label: str | None, *, where: str = "") -> Example:
        self = super().__new__(cls, (text, label))
        self.where, self._written = where, label
        return self

    def __getnewargs__(self) -> tuple[str, str | None]:
        return self[0], self[1]

    @property
    def text(self) -> str:
        """The request."""
        return self[0]

    @property
    def label(self) -> str | None:
        """The route's name, or `None`."""
        return self[1]


def loose(name: str) -> str:
    """Normalise a name for comparison: ignore case, spacing and a final full stop."""
    if len(name := name.strip()) > _LONGEST_NAME:  # Too long for a name, and slow to normalise.
        return name
    name = unicodedata.normalize("NFKC", name).casefold().replace("_", " ").replace("\u200b", "")
    return re.sub(r"(?<=[^\W\d])[ -]++(?=\w)", "", " ".join(name.split()).rstrip("."))


class Names:
    """The routes' names, which a label may spell with other case or spacing."""

    def __init__(self, names: Iterable[str]) -> None:
        self._exact = dict.fromkeys(names)
        self._similar: dict[str, list[str]] = {}
        for name in self._exact:
            self._similar.setdefault(loose(name), []).append(name)

    def match(self, label: str) -> str | None:
        """The name that the label spells, if there is just one."""
        matches = [label] if label in self._exact else self._similar.get(loose(label), [])
        return matches[0] if len(matches) == 1 else None

    def means_none(self, label: str) -> bool:
        """Whether the label is a word for "no route", and like no name."""
        # "NA" is not in `_NO_ROUTE`: until the names are known, it could be a region's route.
        return (key := loose(label)) not in self._similar and (key in _NO_ROUTE or key == "na")

    def complaint(self, label: str, where: str) -> str:
        """The start of the error for a label that has no match."""
        close = difflib.get_close_matches(loose(label)[:100], self._similar, 1, 0.5)
        nearest = f" The nearest is {self._similar[close[0]][0]!r}." if close else ""
        return f"{where}: the label {label!r:.100} is not the name of a workflow.{nearest}"


def commonest_spellings(examples: Sequence[Example]) -> Iterable[str]:
    """The routes that the examples name."""
    spellings: dict[str, str] = {}
    for label, _ in Counter(example.label or "" for example in examples).most_common():
        spellings.setdefault(loose(label), label)
    return [label for key, label in spellings.items() if key not in _NO_ROUTE]


def check_labels(examples: Iterable[tuple[str, str | None]], names: Iterable[str]) -> list[Example]:
    """Match each example's label to one of `names`, ignoring case and spacing.

    Raises:
        DataError: An example is malformed, or its label matches no name. The message gives the
            row, and the nearest name if one is near.
    """
    routes, checked = Names(names := list(names)), []
    for example in as_examples(examples):
        written = example._written
        label = routes.match(written) if written else None
        if written and label is None and not routes.means_none(written):
            complaint = routes.complaint(written, example.where)
            raise DataError(
                f"{complaint} The names are {names!r:.300}. Correct it, or leave it empty if no "
                "route fits."
            )
        checked.append(Example(example.text, label, where=example.where))
        checked[-1]._written = label or written
    return checked


def numbered(examples: object) -> Iterator[tuple[int, Any]]:
    """Number the examples from 1, or raise `DataError` if they are not a collection."""
    if isinstance(examples, str | bytes | Mapping) or not isinstance(examples, Iterable):
        raise DataError(
            f"Examples are pairs of (text, label), not a {type(examples).__name__}. "
            "For a file, pass rath.routing.read_examples(path)."
        )
    return enumerate(examples, 1)


def as_examples(examples: object) -> Iterator[Example]:
    """Validate each pair, and record its position for error messages."""
    for number, pair in numbered(examples):
        if isinstance(pair, Iterable) and not isinstance(pair, tuple | str | bytes | Mapping | Set):
            pair = tuple(islice(pair, 3))  # A list, or a row of an array.
        if not isinstance(pair, tuple) or len(pair) != 2:
            problem = "is not a pair of (text, label)"
        elif not isinstance(pair[0], str) or not pair[0].strip():
            problem = "needs a text that is a string and not blank"
        elif not isinstance(pair[1], str | None):
            problem = "needs a label that is a route's name or None"
        else:
            plain = Example(pair[0], (pair[1] or "").strip() or None, where=f"Example {number}")
            yield pair if isinstance(pair, Example) and pair.where else plain
            continue
        raise DataError(f"Example {number} {problem}: {reprlib.repr(pair)}")
