"""Equipping a new item, and recording new stats.

Edits are spliced into the export's own bytes. Writing the tree out again would join the lines of
custom mods, or spell them as `&#10;`, which Path of Building drops.
"""

import re
from collections.abc import Sequence
from itertools import count
from typing import Literal
from xml.etree.ElementTree import Element
from xml.sax.saxutils import escape, quoteattr

from rath.errors import DataError
from rath.examples.build_export.export import STALE_MARK, STAT_TAGS, Export, number

Rarity = Literal["NORMAL", "MAGIC", "RARE", "UNIQUE"]
MAX_MODS = 40
MAX_LINE_CHARS = 300

# What Path of Building obeys in an item: tags, colour codes, dividers and `Key: value` lines.
_MARKUP = re.compile(
    r"[{}^]|^--|\((?:implicit|enchant|rune|crafted|fractured|desecrated)\)"
    r"|^(?!Grants Skill:|Bonded:)[A-Za-z ()]+:"
)


def equip(
    export: Export,
    slot: str,
    name: str,
    base: str,
    mods: Sequence[str],
    implicits: Sequence[str] = (),
    rarity: Rarity = "RARE",
    item_level: int | None = None,
) -> Export:
    """The export with a new item in a slot of the active set. The old item stays in the list.

    Raises:
        DataError: There is no such slot, or some text is not one plain line.
    """
    slot = export.slot_name(slot)
    if len(mods) + len(implicits) > MAX_MODS:
        raise DataError(f"An item can have at most {MAX_MODS} mods.")
    title = [_plain("name", name), _plain("base", base)]
    if rarity in ("NORMAL", "MAGIC"):  # These have one line, in which the base must be found.
        title = title[:1] if rarity == "MAGIC" and title[1] in title[0] else title[1:]
    level = [f"Item Level: {item_level}"] if item_level else []
    lines = [f"Rarity: {rarity}", *title, *level, f"Implicits: {len(implicits)}"]
    lines += (_plain("mod", mod) for mod in (*implicits, *mods))

    # An id that a slot names is taken even if its item is gone.
    taken = {number(item.get("id")) for item in export.root.iter("Item")}
    taken |= {number(element.get("itemId")) for element in export.root.iter()}
    id = next(free for free in count(1) if free not in taken)

    if export.root.find("Items") is None:
        export = _prepend(export, export.root, "\n\t<Items/>")
    mark = "" if STALE_MARK in export.xml else f"\n\t\t{STALE_MARK}"
    text = escape("\n".join(lines))
    item = f'{mark}\n\t\t<Item id="{id}">\n\t\t\t{text}\n\t\t</Item>'
    export = _prepend(export, export.root.findall("Items")[0], item)

    if (holder := export.slots().get(slot)) is None:
        entry = f'\n\t\t\t<Slot name={quoteattr(slot)} itemId="{id}"/>'
        return _prepend(export, export.active("Items", "ItemSet"), entry)
    if span := export.value_span(holder, "itemId"):
        return _splice(export, *span, str(id))
    at = export.start_tag(holder)[0] + len("<Slot")
    return _splice(export, at, at, f' itemId="{id}"')


def unequip(export: Export, slot: str) -> Export:
    """The export with nothing in a slot that holds an item. The item stays in the list."""
    span = export.value_span(export.slots()[slot], "itemId")
    assert span, "The slot names its item."
    return _splice(export, *span, "0")


def with_stats(export: Export, computed: Export) -> Export:
    """The export with the stats of `computed` in place of its own, and not marked as stale."""
    export = Export(export.without_stats())
    stats = ""
    for stat in computed.root.iterfind("Build/*"):
        if stat.tag in STAT_TAGS:
            values = "".join(f" {key}={quoteattr(text)}" for key, text in sorted(stat.items()))
            stats += f"\n\t\t<{stat.tag}{values}/>"
    return _prepend(export, export.root.findall("Build")[0], stats)


def _plain(what: str, text: str) -> str:
    text = text.strip()
    if not 0 < len(text) <= MAX_LINE_CHARS or not text.isprintable() or _MARKUP.search(text):
        raise DataError(
            f"The {what} {text[:60]!r} must be one plain line of 1 to {MAX_LINE_CHARS} characters, "
            "with no tag, no '^' and no 'Key: value' form."
        )
    return text


def _prepend(export: Export, parent: Element, child: str) -> Export:
    _, end = export.start_tag(parent)
    if export.data[end - 2 : end] == b"/>":
        return _splice(export, end - 2, end, f">{child}\n\t</{parent.tag}>")
    return _splice(export, end, end, child)


def _splice(export: Export, start: int, end: int, text: str) -> Export:
    if b"\r\n" in export.data:
        text = text.replace("\n", "\r\n")
    return Export(export.data[:start] + text.encode() + export.data[end:])
