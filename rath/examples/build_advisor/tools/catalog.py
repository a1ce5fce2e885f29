"""Tools that search the game's data."""

from collections.abc import Sequence
from typing import Any, Literal

import rath
from rath.errors import DataError
from rath.examples.build_advisor.deps import Deps, engine_of, has_engine
from rath.examples.build_advisor.gear import bases_for, families, find_base, template
from rath.examples.build_advisor.matching import mentions, page, ranked, words
from rath.examples.build_advisor.pob.records import Affix, Base, Catalog, Gem

MAX_MODS = 8  # Each comes with all its tiers.
MAX_CHARMS = 40


@rath.tool(enabled=has_engine)
def search_gems(
    ctx: rath.Context[Deps],
    query: str = "",
    type: Literal["active", "support"] | None = None,
    tags: Sequence[str] = (),
) -> object:
    """Search active and support gems, by name or description.

    Args:
        tags: The gem must have them all, such as Cold, Projectile or Spell.
    """
    gems = sorted(engine_of(ctx).catalog.gems, key=lambda gem: gem.name)
    _check_tags(tags, {tag for gem in gems for tag in _gem_tags(gem)})
    wanted = words(" ".join(tags))
    gems = [
        gem
        for gem in gems
        if type in (None, _gem_type(gem)) and mentions(" ".join(_gem_tags(gem)), wanted)
    ]
    return page(
        [
            {"name": g.name, "type": _gem_type(g), "tags": _gem_tags(g), "tier": g.tier}
            | {"description": g.description}
            for g in ranked(query, gems, lambda g: (g.name, g.tags, g.description))
        ]
    )


@rath.tool(enabled=has_engine)
def search_uniques(
    ctx: rath.Context[Deps],
    query: str = "",
    slot: str = "",
    min_level: int = 0,
    max_level: int = 100,
) -> object:
    """Search unique items, by name or by the text of their mods.

    Args:
        slot: A slot or a kind of item, such as Ring, Weapon 1 or Bow.
        min_level: The lowest level requirement.
        max_level: The highest level requirement.
    """
    catalog = engine_of(ctx).catalog
    bases = {base.name for base in bases_for(catalog, slot)}
    uniques = [u for u in catalog.uniques if u.base in bases and min_level <= u.level <= max_level]
    uniques.sort(key=lambda unique: (unique.name, unique.base))
    found = ranked(query, uniques, lambda u: (u.name, u.base, *u.implicits, *u.mods))
    return page([unique.model_dump() for unique in found])


@rath.tool(enabled=has_engine)
def list_charms(ctx: rath.Context[Deps]) -> object:
    """List the charm bases, with what triggers each and what it does."""
    charms = [
        {"name": b.name, "level": b.level, "trigger": b.implicits, "effect": b.effects}
        | {"properties": b.properties}
        for b in _in_game(bases_for(engine_of(ctx).catalog, "Charm"))
    ]
    return page(charms, MAX_CHARMS)


@rath.tool(enabled=has_engine)
def search_runes(ctx: rath.Context[Deps], query: str = "", slot: str = "") -> object:
    """Search runes and soul cores, with the bonus that each gives in each kind of item.

    Args:
        slot: Such as weapon, armour, Helmet or Bow.
    """
    catalog = engine_of(ctx).catalog
    fitting = _rune_slots(catalog, slot)
    runes: dict[str, dict[str, list[str]]] = {}
    for rune in sorted(catalog.runes, key=lambda rune: (rune.name, rune.slot)):
        if not slot.strip() or words(rune.slot) in fitting:
            runes.setdefault(rune.name, {})[rune.slot] = rune.mods
    found = ranked(query, runes, lambda name: (name, *map(" ".join, runes[name].values())))
    return page([{"name": name, "bonus": runes[name]} for name in found])


@rath.tool(enabled=has_engine)
def search_bases(ctx: rath.Context[Deps], query: str = "", slot: str = "") -> object:
    """Search the base types of items, by name, implicit mod or tag. The highest level is first.

    Args:
        slot: A slot or a kind of item, such as Ring, Weapon 1 or Bow.
    """
    bases = _in_game(bases_for(engine_of(ctx).catalog, slot))
    found = ranked(query, bases, lambda b: (b.name, b.kind, *b.implicits, *b.properties, *b.tags))
    return page([base.model_dump(exclude={"hidden", "effects"}) for base in found])


@rath.tool(enabled=has_engine)
def search_mods(ctx: rath.Context[Deps], query: str = "", tag: str = "", base: str = "") -> object:
    """Search prefixes and suffixes, with the range and item level of each tier. Tier 1 is best.

    Args:
        query: Words of the mod, such as "cold resistance".
        tag: A tag of the mod, such as life, or of the bases that it rolls on, such as ring.
        base: A base's name. Give it to get only the mods and tiers that roll on that base.
    """
    catalog = engine_of(ctx).catalog
    affixes = [affix for affix in catalog.affixes if any(affix.weights)]
    if tag.strip():
        wanted = words(tag)
        of_mods = {each for affix in affixes for each in affix.tags}
        of_bases = {each for known in catalog.bases for each in known.tags}
        _check_tags([tag], of_mods | of_bases)
        if same := {each for each in of_mods if words(each) == wanted}:
            affixes = [affix for affix in affixes if same.intersection(affix.tags)]
        else:
            same = {each for each in of_bases if words(each) == wanted}
            # Bases with the same tags roll the same mods.
            bases = {(b.kind, *b.tags): b for b in catalog.bases if same.intersection(b.tags)}
            affixes = [a for a in affixes if any(map(a.rolls_on, bases.values()))]
    if base.strip():
        chosen = find_base(catalog, base)
        affixes = [affix for affix in affixes if affix.rolls_on(chosen)]
    groups = sorted(families(affixes), key=lambda tiers: len(" ".join(tiers[0].lines)))
    found = ranked(query, groups, lambda t: (" ".join(t[0].lines), *(a.name for a in t)))
    return page([_show_mod(tiers) for tiers in found], MAX_MODS)


def _rune_slots(catalog: Catalog, slot: str) -> list[list[str]]:
    """The words of each kind of item whose bonus applies in a slot. A helmet is also armour."""
    if words(slot) in ([], ["armour"], ["caster"]):
        return [words(slot)]
    kinds = set()
    for base in bases_for(catalog, slot):
        kinds |= {base.kind, *{"weapon", "armour"}.intersection(base.tags)}
        if {"wand", "staff"}.intersection(base.tags):
            kinds.add("caster")
    return [words(kind) for kind in kinds]


def _show_mod(tiers: list[Affix]) -> dict[str, Any]:
    weights = (zip(affix.base_tags, affix.weights, strict=False) for affix in tiers)
    return {
        "mod": ", ".join(map(template, tiers[0].lines)),
        "type": tiers[0].kind.lower(),
        "for": tiers[0].pool.lower(),
        "tags": tiers[0].tags,
        "base_tags": sorted({tag for pairs in weights for tag, weight in pairs if weight}),
        "tiers": [
            {"tier": at, "affix": affix.name, "item_level": affix.level, "lines": affix.lines}
            for at, affix in enumerate(tiers, 1)
        ],
    }


def _in_game(bases: list[Base]) -> list[Base]:
    return sorted((b for b in bases if not b.hidden), key=lambda b: (-b.level, b.name))


def _gem_type(gem: Gem) -> str:
    return "support" if gem.support else "active"


def _gem_tags(gem: Gem) -> list[str]:
    return [tag for tag in dict.fromkeys([gem.kind, *gem.tags.split(", ")]) if tag]


def _check_tags(tags: Sequence[str], known: set[str]) -> None:
    """A tag that nothing has is a mistake, which an empty result would hide."""
    spelled = [words(tag) for tag in known]
    for tag in tags:
        if words(tag) not in spelled:
            raise DataError(f"There is no tag {tag[:40]!r}. Use: {', '.join(sorted(known))}.")
