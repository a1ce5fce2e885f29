"""A search in plain words, and its translation to the ids in the site's published lists."""

import difflib
import re
from collections.abc import Callable, Mapping
from typing import Any

import attrs

from rath.errors import DataError
from rath.examples.build_advisor.matching import words
from rath.examples.build_advisor.trade.shapes import Entry, Published

EXALTED = "Exalted Orb"
Lists = Callable[[str], Published]
_FILLER = {"to", "total", "any"}
_PREFERRED = ("pseudo", "explicit", "implicit")  # A pseudo stat adds up all of an item's mods.
_LINK = re.compile(r"\[(?:[^\[\]|]*\|)?([^\[\]|]*)\]")


@attrs.frozen
class StatFilter:
    """A stat in plain words, such as "cold resistance", and the values to accept."""

    stat: str
    min: float | None = None
    max: float | None = None


@attrs.frozen
class Search:
    """What to look for. `query` is a unique's name, a base or a category."""

    query: str = ""
    name: str = ""
    base: str = ""
    category: str = ""
    rarity: str | None = None
    max_price: float | None = None
    currency: str = EXALTED
    stats: tuple[StatFilter, ...] = ()

    def __str__(self) -> str:
        parts = [self.query, self.name, self.base, self.category, self.rarity]
        for each in self.stats:
            bounds = ("at least", each.min), ("at most", each.max)
            given = [f"{word} {value:g}" for word, value in bounds if value is not None]
            parts.append(" ".join([each.stat, *given]))
        if self.max_price:
            parts.append(f"for at most {self.max_price:g} {self.currency}")
        return ", ".join(filter(None, parts))


def plain(text: str) -> str:
    """The text without the site's links, which look like `[Resistances|Cold Resistance]`."""
    return _LINK.sub(r"\1", text)


def translate(search: Search, lists: Lists) -> tuple[dict[str, Any], list[str]]:
    """The site's query, and what each part of the search was taken to mean.

    Raises:
        DataError: The search is empty, or a word fits nothing or several things.
    """
    if search.query.strip():
        search = _place_query(search, lists)
    query: dict[str, Any] = {"status": {"option": "available"}, "stats": [], "filters": {}}
    meant = []
    for key, what, text in ("name", "unique", search.name), ("type", "base", search.base):
        if text.strip():
            query[key] = _choose(what, text, _item_names(lists, key))
            meant.append(f"{what}: {query[key]}")
    kinds = {"rarity": {"option": search.rarity}} if search.rarity else {}
    if search.category.strip():
        categories = _categories(lists)
        category = _choose("category", search.category, categories)
        kinds["category"] = {"option": categories[category]}
        meant.append(f"category: {category}")
    if kinds:
        query["filters"]["type_filters"] = {"filters": kinds}
    for wanted in search.stats:
        text, group = _stat_group(wanted, lists)
        query["stats"].append(group)
        meant.append(f"stat: {text}")
    if not meant:
        raise DataError("Give a name, a base, a category or a stat to search for.")
    if search.max_price:
        name, id = find_currency(search.currency, lists)
        # With no currency the site converts prices to Exalted Orbs. With one, it shows no other.
        only = {} if id == "exalted" else {"option": id}
        query["filters"]["trade_filters"] = {"filters": {"price": {"max": search.max_price} | only}}
        others = "only listings in that currency" if only else "or its worth in another currency"
        meant.append(f"price: at most {search.max_price:g} {name}, {others}")
    return query, meant


def find_currency(text: str, lists: Lists) -> tuple[str, str]:
    """The name and the id of a currency, given by either."""
    ids = {entry.text: entry.id for entry in _entries(lists, "static") if entry.id and entry.text}
    names = {id: name for name, id in ids.items()}
    name = names.get("-".join(words(text))) or _choose("currency", text, ids)
    return name, ids[name]


def _entries(lists: Lists, name: str) -> list[Entry]:
    return [entry for group in lists(name).result for entry in group.entries]


def _item_names(lists: Lists, key: str) -> dict[str, None]:
    return dict.fromkeys(filter(None, (getattr(e, key) for e in _entries(lists, "items"))))


def _categories(lists: Lists) -> dict[str, str]:
    filters = (f for group in lists("filters").result for f in group.filters if f.id == "category")
    return {option.text: option.id for f in filters for option in f.option.options if option.id}


def _place_query(search: Search, lists: Lists) -> Search:
    fields = dict.fromkeys(_item_names(lists, "name"), "name")
    fields |= dict.fromkeys(_item_names(lists, "type"), "base")
    fields |= dict.fromkeys(_categories(lists), "category")
    chosen = _choose("unique, base or category", search.query, fields)
    if (given := getattr(search, fields[chosen])) and _key(given) != _key(chosen):
        raise DataError(f"The query and the {fields[chosen]} differ. Give only one of them.")
    change: dict[str, Any] = {fields[chosen]: chosen}
    return attrs.evolve(search, **change)


def _stat_group(wanted: StatFilter, lists: Lists) -> tuple[str, dict[str, Any]]:
    ids: dict[str, list[str]] = {}
    stats = [entry for entry in _entries(lists, "stats") if entry.id]
    first: dict[tuple[str, ...], str] = {}
    for entry in sorted(stats, key=_preference):
        assert entry.id
        text = plain(entry.text)
        # Of the entries that read the same, the first kind is used. "#%" and "#" do not.
        twin = first.setdefault((*_key(text), "%" * ("%" in text)), text)
        same = ids.setdefault(twin, [])
        if not same or same[0].partition(".")[0] == entry.id.partition(".")[0]:
            same.append(entry.id)
    text = _choose("stat", wanted.stat, ids)
    bounds = {key: v for key, v in (("min", wanted.min), ("max", wanted.max)) if v is not None}
    numbers = re.findall(r"-?\d+(?:\.\d+)?", wanted.stat)
    if not bounds and numbers and not re.search(r"\d", text):
        # The site compares "Adds 3 to 7" by its average.
        bounds = {"min": sum(map(float, numbers)) / len(numbers)}
    filters = [{"id": id, "value": bounds} for id in ids[text]]
    # One text can have several ids, and any of them will do.
    kind = {"type": "and"} if len(filters) == 1 else {"type": "count", "value": {"min": 1}}
    shown = "".join(f", {key} {value:g}" for key, value in bounds.items())
    return text + shown, kind | {"filters": filters}


def _preference(entry: Entry) -> int:
    kind = (entry.id or "").partition(".")[0]
    return _PREFERRED.index(kind) if kind in _PREFERRED else len(_PREFERRED)


def _key(text: str) -> tuple[str, ...]:
    return tuple(sorted(set(words(text)) - _FILLER))


def _choose(what: str, text: str, names: Mapping[str, object]) -> str:
    """The one name that the text means. It is never a guess among several."""
    if text in names:
        return text
    wanted = set(_key(text))
    keys = {name: set(_key(name)) for name in names}
    partial = [name for name, key in keys.items() if wanted and wanted <= key]
    # People say "life" for "maximum Life".
    fitting = (
        [name for name in partial if keys[name] == wanted]
        or [name for name in partial if keys[name] == wanted | {"maximum"}]
        or partial
    )
    if len(fitting) == 1:
        return fitting[0]
    if fitting:
        shown = "; ".join(sorted(fitting, key=len)[:10])
        raise DataError(
            f"The {what} {text[:60]!r} fits {len(fitting)} on the trade site. "
            f"Give one exactly, such as: {shown}"
        )
    near = "; ".join(difflib.get_close_matches(text[:100].title(), names, n=5))
    hint = f" Near names: {near}" if near else ""
    raise DataError(f"The trade site has no {what} {text[:60]!r}.{hint}")
