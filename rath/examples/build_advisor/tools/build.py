"""Tools that read the character, its skills and its gear."""

from typing import Any

import rath
from rath.errors import DataError
from rath.examples.build_advisor.deps import Deps, current, engine_of, has_engine
from rath.examples.build_advisor.gear import analyze, find_base
from rath.examples.build_advisor.matching import page
from rath.examples.build_advisor.pob.engine import Computed


def fresh_stats(computed: Computed) -> dict[str, Any]:
    """The character and its computed stats, with whatever those do not include."""
    stats = computed.export.stats()
    return stats | {"left_out_of_stats": page(computed.left_out)} if computed.left_out else stats


@rath.tool
def get_build_stats(ctx: rath.Context[Deps]) -> object:
    """Get the class, level and stats: life, damage (DPS), defences and resistances."""
    export, engine = current(ctx), ctx.deps.engine
    return fresh_stats(engine.compute(export)) if engine else export.stats()


@rath.tool
def get_skill_list(ctx: rath.Context[Deps]) -> object:
    """List the skills and their gems, and which is the main skill."""
    return current(ctx).skills()


@rath.tool
def get_config(ctx: rath.Context[Deps]) -> object:
    """Get the settings that the stats assume, such as the enemy and charges."""
    return current(ctx).config()


@rath.tool
def get_equipped_items(ctx: rath.Context[Deps]) -> object:
    """List the name of the item in each slot."""
    return current(ctx).equipped()


@rath.tool
def get_item(slot: str, ctx: rath.Context[Deps]) -> object:
    """Get the mods of the item in one slot, such as Helmet, Weapon 1 or Ring 2."""
    export, engine = current(ctx), ctx.deps.engine
    item = export.item(slot)
    if engine and (loaded := engine.compute(export).items.get(item["slot"])):
        item["mods"] = [line.text for line in loaded.mods]
        if ignored := [line.text for line in loaded.implicits + loaded.mods if not line.counted]:
            item["left_out_of_stats"] = ignored
    return item


@rath.tool
def get_jewel(node_id: int, ctx: rath.Context[Deps]) -> object:
    """Get the mods of the jewel in one node of the passive tree."""
    return current(ctx).jewel(node_id)


@rath.tool(enabled=has_engine)
def analyze_gear_mods(slot: str, ctx: rath.Context[Deps]) -> object:
    """Get the affix, tier, range and roll of a slot's mods. Not for uniques, flasks, charms."""
    export, engine = current(ctx), engine_of(ctx)
    slot = export.slot_name(slot)
    if (item := engine.compute(export).items.get(slot)) is None:
        if slot in export.equipped()["items"]:
            raise DataError(f"Path of Building did not accept the item in {slot}. Use get_item.")
        raise DataError(f"{slot} is empty.")
    base = find_base(engine.catalog, item.base)
    if item.rarity in ("UNIQUE", "RELIC") or base.kind in ("Flask", "Charm"):
        raise DataError("Uniques, flasks and charms are not analyzed. Use get_item.")
    mods = analyze(engine.catalog, base, item.level, [line.text for line in item.mods])
    note = "Tier 1 is the best."
    return {"slot": slot, "base": base.name, "item_level": item.level, "note": note} | page(mods)
