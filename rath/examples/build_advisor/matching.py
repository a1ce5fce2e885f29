"""Finding things by a few words, and bounding what a tool returns."""

import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

T = TypeVar("T")
MAX_RESULTS = 20


def words(text: str) -> list[str]:
    """The words of a text, whatever their case, plural or spelling of "armour"."""
    text = re.sub("['\u2019]", "", text.casefold())
    found = re.findall(r"[^\W\d_]+", re.sub(r"armor\b", "armour", text))
    return [re.sub(r"(?<=\w\w[^s])s$", "", word) for word in found]


def mentions(text: str, wanted: Sequence[str]) -> bool:
    """Whether each of the wanted words starts a word of the text."""
    spaced = " " + " ".join(words(text))
    return all(f" {word}" in spaced for word in wanted)


def ranked(query: str, entries: Iterable[T], texts: Callable[[T], Sequence[str]]) -> list[T]:
    """The entries whose texts have every word of the query. An entry's first text is its name.

    The exact name comes first, then a part of a name, then a match within one text, then the rest.
    """
    wanted = words(query)
    found: list[tuple[int, T]] = []
    for entry in entries:
        name, *rest = parts = texts(entry)
        if mentions(" ".join(parts), wanted):
            tests = words(name) == wanted, mentions(name, wanted)
            found.append(
                ([*tests, any(mentions(t, wanted) for t in rest), True].index(True), entry)
            )
    return [entry for _, entry in sorted(found, key=lambda pair: pair[0])]


def page(matches: Sequence[object], limit: int = MAX_RESULTS) -> dict[str, Any]:
    """The first matches, their number, and a note if some are not shown."""
    result = {"total": len(matches), "results": list(matches[:limit])}
    if len(matches) > limit:
        result["more"] = f"{len(matches) - limit} more are not shown. Narrow the search."
    return result
