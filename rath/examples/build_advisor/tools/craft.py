"""The tool that makes an item and equips it."""

from collections.abc import Sequence
from typing import Annotated, Any

import pydantic

import rath
from rath.errors import DataError
from rath.examples.build_advisor.deps import EDITED, Deps, current
from rath.examples.build_advisor.edit import Rarity, equip, unequip, with_stats
from rath.examples.build_advisor.gear import analyze, find_base
from rath.examples.build_advisor.pob.engine import Computed
from rath.examples.build_advisor.pob.records import Base, Catalog, Item
from rath.examples.build_export import STALE
from rath.examples.build_export.export import SLOTS
from rath.examples.build_export.items import roll

# These are reported also if they did not change.
_MAIN_STATS = (
    *("Life", "EnergyShield", "Mana", "Spirit", "TotalEHP", "TotalDPS"),
    *("FireResist", "ColdResist", "LightningResist", "ChaosResist"),
)


@rath.tool(parallel=False)  # So that it sees an edit made earlier in the same round.
def create_item(
    slot: str,
    name: str,
    base: str,
    mods: list[str],
    ctx: rath.Context[Deps],
    implicits: Sequence[str] | None = None,
    rarity: Rarity = "RARE",
    item_level: Annotated[int, pydantic.Field(ge=1, le=100)] | None = None,
) -> rath.ToolResult:
    """Make a new item and equip it, in place of what the slot holds.

    Args:
        slot: Such as Helmet, Weapon 1 or Ring 2.
        base: The game's exact name for the base type.
        mods: One line each, worded as in the game, with one value in place of a range.
        implicits: Leave it out for the base's own, if the game's data is available.
    """
    export, engine = current(ctx), ctx.deps.engine
    slot = export.slot_name(slot)
    if engine is None:
        edited = equip(export, slot, name, base, mods, implicits or (), rarity, item_level)
        note = f"{STALE} The base and the mods were not checked against the game."
        result = {"note": note, "equipped": edited.item(slot)}
        return rath.ToolResult(result, rath.Artifact(EDITED, edited.xml))

    known = find_base(engine.catalog, base)
    given = [roll(line.strip()) for line in (*(implicits or ()), *mods)]
    if implicits is None:  # A tag marks one of several variants, and the model must choose.
        implicits = [line for line in known.implicits if "{" not in line]
    mods, implicits = ([roll(line.strip()) for line in lines] for lines in (mods, implicits))
    if other := {base.name for base in engine.catalog.bases}.intersection(given):
        raise DataError(f"{min(other)} is a base, not a mod.")
    edited = equip(export, slot, name, known.name, mods, implicits, rarity, item_level)
    before, after = engine.compute(export), engine.equip(export, edited, slot)
    item = after.items[slot]
    if item.base != known.name:
        raise DataError(f"Path of Building read the item as a {item.base}. Give it another name.")

    warnings = _warnings(engine.catalog, known, item)
    # A new weapon can rule out the off hand, or allow one that the engine dropped when it loaded.
    for held in [held for held in after.items.values() if held.slot in SLOTS and not held.fits]:
        previous, edited = edited, unequip(edited, held.slot)
        after = engine.equip(previous, edited, held.slot)
        warnings.append(f"{held.base} was taken out of {held.slot}, where it no longer fits.")
    off_hand = slot.replace("Weapon 1", "Weapon 2")
    if off_hand in edited.equipped()["items"] and off_hand not in after.items:
        after = engine.compute(edited, reload=True)

    counted = {line.text for line in item.implicits + item.mods if line.counted}
    result = {
        "equipped": edited.item(slot),
        "matched_mods": [line for line in (*implicits, *mods) if line in counted],
        "unmatched_mods": [line for line in given if line not in counted],
        **_compare(before, after),
    }
    if own := [line for line in implicits if line not in counted and line not in given]:
        warnings.append(f"The stats do not include the base's own mod: {', '.join(own)}")
    if warnings:
        result["warnings"] = warnings
    return rath.ToolResult(result, rath.Artifact(EDITED, with_stats(edited, after.export).xml))


def _compare(before: Computed, after: Computed) -> dict[str, dict[str, Any]]:
    """The main stats and all that changed, on each side."""
    sides = []
    for computed in before, after:
        found = computed.export.stats()
        minions = {f"Minion{name}": value for name, value in found.get("minion_stats", {}).items()}
        sides.append(found.get("stats", {}) | minions)
    old, new = sides
    names = [name for name in old | new if name in _MAIN_STATS or old.get(name) != new.get(name)]
    return {
        "stats_before": {name: old.get(name) for name in names},
        "stats_after": {name: new.get(name) for name in names},
    }


def _warnings(catalog: Catalog, base: Base, item: Item) -> list[str]:
    found = []
    if base.kind in ("Flask", "Charm") and not item.active:
        found.append(f"{item.slot} is switched off in the build, so the stats do not include it.")
    if item.rarity != "UNIQUE":
        entries = analyze(catalog, base, item.level, [m.text for m in item.mods if m.counted])
        found += [f"{entry['mod']}: {entry['note']}" for entry in entries if "note" in entry]
    return found
