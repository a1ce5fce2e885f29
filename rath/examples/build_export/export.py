"""What a Path of Building 2 export says of a build. Nothing here knows any game data."""

from __future__ import annotations

import functools
import math
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import Element, fromstring

from rath.errors import DataError
from rath.examples.build_export.file import MAX_BYTES, parse_xml, refuse_link, xml_of
from rath.examples.build_export.items import lines_of, read_item

SAMPLE = Path(__file__).with_name("sample.xml")
SLOTS = (
    *("Weapon 1", "Weapon 2", "Weapon 1 Swap", "Weapon 2 Swap", "Helmet", "Body Armour", "Gloves"),
    *("Boots", "Amulet", "Ring 1", "Ring 2", "Belt", "Charm 1", "Charm 2", "Charm 3"),
    *("Flask 1", "Flask 2"),
)
NO_STATS = "This export holds no stats. Open it in Path of Building and export it again."
STALE = "The stats are stale until the edited build is opened in Path of Building."
# Path of Building drops comments, so this lasts exactly until it has computed the stats again.
STALE_MARK = f"<!-- {STALE} -->"
STAT_TAGS = ("PlayerStat", "MinionStat", "FullDPSSkill")

_STATS = re.compile(
    rf"(?:\r?\n[ \t]{{0,40}})?(?:{re.escape(STALE_MARK)}"
    rf"|<({'|'.join(STAT_TAGS)})\s[^<>]*+(?:(?<=/)>|>\s*</\1>))"
)
_ATTRIBUTE = re.compile(rb"""\s([^\s=/>]+)\s*=\s*("[^"]*"|'[^']*')""")
_START_TAG = re.compile(rb"""<[^\s/>]+(?:[^"'>]++|"[^"]*"|'[^']*')*+>""")


class Export:
    """A build, from its XML or its share code. It never changes: an edit makes another.

    Raises:
        DataError: It is not an export of Path of Building 2, or is over a limit.
    """

    def __init__(self, source: str | bytes) -> None:
        self.xml = xml_of(source)
        self.data = self.xml.encode()
        self.root, self._offsets = parse_xml(self.data)
        if (build := self.root.find("Build")) is None:
            raise DataError("The XML has no <Build> element. Export the build again.")
        self._build = build
        self._items = {number(item.get("id")): item for item in self.root.iterfind("Items/Item")}

    @classmethod
    def read(cls, path: str | os.PathLike[str]) -> Export:
        """The export in a file."""
        try:
            try:
                with open(path, "rb") as file:
                    return cls(file.read(MAX_BYTES + 1))
            except OSError as error:
                if not Path(path).suffix:  # Or a folder with a dot would pass for a site.
                    refuse_link(os.fspath(path))
                raise DataError(f"The file cannot be read ({error.strerror}).") from None
        except DataError as error:
            raise DataError(f"{os.fspath(path)[:200]}: {error}") from None

    def stats(self) -> dict[str, Any]:
        """The character and its stats, with a `note` if those are missing or stale."""
        found: dict[str, Any] = {
            "class": self._build.get("className"),
            "ascendancy": self._build.get("ascendClassName"),
            "level": number(self._build.get("level")),
        }
        for key, tag in (("stats", "PlayerStat"), ("minion_stats", "MinionStat")):
            if stats := {s.get("stat", ""): number(s.get("value")) for s in self._build.iter(tag)}:
                found[key] = stats
        if "stats" not in found:
            return {"note": NO_STATS} | found
        return {"note": STALE} | found if STALE_MARK.encode() in self.data else found

    def without_stats(self) -> str:
        """The XML without its stats and the mark that they are stale. The rest decides them."""
        return _STATS.sub("", self.xml)

    def skills(self) -> list[dict[str, Any]]:
        """The gem groups of the active skill set."""
        main = number(self._build.get("mainSocketGroup"))
        return [
            {
                "main": at == main,
                "enabled": _flag(group.get("enabled", "true")),
                "gems": [_gem(gem) for gem in group.iterfind("Gem")],
            }
            for at, group in enumerate(self.active("Skills", "SkillSet").iterfind("Skill"), 1)
        ]

    def config(self) -> dict[str, Any]:
        """The settings of the active config set. `defaults` has the values of those left unset."""
        settings = self.active("Config", "ConfigSet")
        found = {e.get("name", ""): self._setting(e) for e in settings.iterfind("Input")}
        mods = [
            line
            for block in settings.iterfind("CustomModifierBlock")
            if _flag(block.get("enabled", "true"))
            for line in lines_of(block.text or "")
        ]
        if mods:
            found["customMods"] = "\n".join(mods)
        unset = (e for e in settings.iterfind("Placeholder") if e.get("name") not in found)
        defaults = {entry.get("name", ""): self._setting(entry) for entry in unset}
        return found | {"defaults": defaults} if defaults else found

    def equipped(self) -> dict[str, Any]:
        """The name of the item in each slot of the active item set."""
        items = self._held(dict.fromkeys(SLOTS) | self.slots())
        swapped = _flag(self.active("Items", "ItemSet").get("useSecondWeaponSet", ""))
        return {
            "items": {slot: _title(item) for slot, item in items.items()},
            "empty": [slot for slot in SLOTS if slot not in items],
            "weapons_in_use": "the Swap slots" if swapped else "Weapon 1 and Weapon 2",
        }

    def item(self, slot: str) -> dict[str, Any]:
        """The whole item in a slot of the active item set."""
        slot = self.slot_name(slot)
        held = self._held({slot: self.slots().get(slot)})
        return {"slot": slot} | held.get(slot, {"note": "It is empty."})

    def item_text(self, slot: str) -> str | None:
        """The lines of the item in one of `slots()`, as the export has them, if it has one."""
        item = self._items.get(number(self.slots()[slot].get("itemId")))
        return None if item is None else "\n".join(item.itertext())

    def tree(self) -> dict[str, Any]:
        """The node ids and the jewels of the active passive tree."""
        spec = self._spec()
        nodes = _nodes(spec)
        return {
            "note": "The export has node ids only, not their names or effects.",
            "version": spec.get("treeVersion"),
            "node_count": len(nodes),
            "jewels": [
                {"node_id": node, "jewel": _title(jewel), "allocated": jewel["allocated"]}
                for node, jewel in self._jewels().items()
            ],
            "nodes": nodes,
        } | {f"{s.tag}_only": _nodes(s) for s in spec if s.tag.startswith("WeaponSet")}

    def jewel(self, node_id: int) -> dict[str, Any]:
        """The whole jewel in a socket of the active passive tree."""
        jewels = self._jewels()
        if node_id not in jewels:
            known = ", ".join(map(str, jewels)) or "none"
            raise DataError(f"Node {node_id} holds no jewel. The nodes with one are: {known}.")
        return jewels[node_id]

    def active(self, section: str, kind: str) -> Element:
        """A section's set in use: as in Path of Building, the first if none has the active id."""
        if (parent := self.root.find(section)) is None:
            return Element(section)
        sets, wanted = parent.findall(kind), number(parent.get(f"active{kind}", "1"))
        chosen = [each for each in sets if number(each.get("id")) == wanted]
        return (chosen or sets or [parent])[0]  # Old exports have no sets.

    def slots(self) -> dict[str, Element]:
        """The `Slot` elements of the active item set, by name."""
        return {s.get("name", ""): s for s in self.active("Items", "ItemSet").iterfind("Slot")}

    def slot_name(self, text: str) -> str:
        """The slot that is meant, whatever its case and spacing. Raises `DataError` if none is."""
        names = {_loose(name): name for name in (*SLOTS, *self.slots()) if name}
        if _loose(text) not in names:
            raise DataError(f"There is no slot {text[:40]!r}. Use: {', '.join(names.values())}.")
        return names[_loose(text)]

    def start_tag(self, element: Element) -> tuple[int, int]:
        """Where an element's start tag is in `data`."""
        tag = _START_TAG.match(self.data, self._offsets[element])
        assert tag, "The parser found a tag here."
        return tag.span()

    def value_span(self, element: Element, name: str) -> tuple[int, int] | None:
        """Where the value of an attribute is in `data`, without its quotes."""
        for found in _ATTRIBUTE.finditer(self.data, *self.start_tag(element)):
            if found[1] == name.encode():
                return found.start(2) + 1, found.end(2) - 1
        return None

    def _setting(self, entry: Element) -> object:
        if span := self.value_span(entry, "string"):
            # Custom mods are lines in an attribute, which an XML parser joins into one.
            value = self.data[slice(*span)].replace(b">", b"&gt;")
            return "\n".join(lines_of(fromstring(b"<a>%b</a>" % value).text or ""))
        if "boolean" in entry.attrib:
            return _flag(entry.attrib["boolean"])
        return number(entry.get("number"))

    def _spec(self) -> Element:
        if (tree := self.root.find("Tree")) is None or not (specs := tree.findall("Spec")):
            return Element("Spec")
        at = number(tree.get("activeSpec"))  # A position: specs have no id.
        return specs[min(max(at, 1), len(specs)) - 1 if isinstance(at, int) else 0]

    def _jewels(self) -> dict[Any, dict[str, Any]]:
        spec = self._spec()
        allocated = set(_nodes(spec))
        sockets = self._held({number(s.get("nodeId")): s for s in spec.iterfind("Sockets/Socket")})
        return {node: item | {"allocated": node in allocated} for node, item in sockets.items()}

    def _held(self, holders: Mapping[Any, Element | None]) -> dict[Any, dict[str, Any]]:
        """The item in each slot or socket that has one."""
        ids = {key: number(h.get("itemId")) for key, h in holders.items() if h is not None}
        read = functools.cache(self._item)  # Any number of them may name one item.
        return {key: read(id) for key, id in ids.items() if id}

    def _item(self, id: float | str) -> dict[str, Any]:
        if id not in self._items:
            return {"name": f"unknown: the export lacks item {id}"}
        return read_item(self._items[id])


def number(text: str | None) -> int | float | str | None:
    """The number that a value spells. Any other value, such as `inf`, stays as it is written."""
    try:
        value = float(text or "")
    except ValueError:
        return text
    if not math.isfinite(value):
        return text
    return int(value) if value.is_integer() else value


def _flag(text: str) -> bool:
    return text.strip().lower() == "true"


def _loose(name: str) -> str:
    return re.sub(r"[\s_-]", "", name.lower()).replace("armor", "armour")


def _nodes(element: Element) -> list[Any]:
    return [number(node) for node in element.get("nodes", "").replace(",", " ").split()]


def _gem(gem: Element) -> str:
    facts = [f"{key} {gem.get(key)}" for key in ("level", "quality") if gem.get(key)]
    if isinstance(change := number(gem.get("corruptLevel")), int) and change:
        facts.append(f"corrupted for {change:+} to level")
    elif _flag(gem.get("corrupted", "")):
        facts.append("corrupted")
    facts += [] if _flag(gem.get("enabled", "true")) else ["disabled"]
    return ", ".join([gem.get("nameSpec") or gem.get("skillId") or "unnamed", *facts])


def _title(item: dict[str, Any]) -> str:
    return ", ".join(item[key][:100] for key in ("name", "base", "rarity") if item.get(key))
