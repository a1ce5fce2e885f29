"""Which bases go in which slot, and which affixes explain an item's mods."""

import difflib
import re
from collections.abc import Iterable, Sequence
from typing import Any

from rath.errors import DataError
from rath.examples.build_advisor.matching import words
from rath.examples.build_advisor.pob.records import Affix, Base, Catalog
from rath.examples.build_export.items import NUMBER

_VALUE = re.compile(rf"([+-]?)(?:\(({NUMBER})-({NUMBER})\)|({NUMBER}))")
Families = list[list[Affix]]


def find_base(catalog: Catalog, name: str) -> Base:
    """The base of that name, whatever its case. Raises `DataError` with near names."""
    bases = {base.name.casefold(): base for base in catalog.bases}
    wanted = " ".join(name.casefold().split())
    if wanted not in bases:
        near = [bases[key].name for key in difflib.get_close_matches(wanted[:100], bases)]
        hint = f" Near names: {', '.join(near)}." if near else ""
        raise DataError(f"There is no base {name[:60]!r}.{hint} Find one with search_bases.")
    return bases[wanted]


def bases_for(catalog: Catalog, slot: str) -> list[Base]:
    """The bases for a slot, such as `Ring 1`, or of a kind, such as `bow`. Blank means all."""
    if not slot.strip():
        return catalog.bases
    wanted = [word for word in words(slot) if word != "swap"]
    bases = [base for base in catalog.bases if _fits(base, wanted, "2" in slot, "1" in slot)]
    if not bases:
        kinds = ", ".join(sorted({base.kind for base in catalog.bases if base.kind}))
        raise DataError(
            f"There is no slot {slot[:40]!r}. Use Weapon 1, Weapon 2 or one of: {kinds}."
        )
    return bases


def _fits(base: Base, slot: list[str], second: bool, first: bool) -> bool:
    if slot == ["weapon"]:
        if second and base.kind in ("Shield", "Focus", "Quiver"):
            return True
        return "onehand" in base.tags or (not second and "twohand" in base.tags)
    if slot == ["flask"] and (first or second):
        return ("life_flask" if first else "mana_flask") in base.tags
    if slot == ["quarterstaff"]:  # The data has the name that the first game used.
        return "warstaff" in base.tags
    return bool(slot) and words(base.kind)[-len(slot) :] == slot


def template(line: str, amounts_only: bool = False) -> str:
    """The line with `#` in place of each number or range, or only of those that can be added up."""
    shape = _VALUE.sub("#", line)
    if not amounts_only:
        return shape
    if re.search(r"#% (?:more|less)\b", shape):  # These multiply.
        return line
    return _VALUE.sub("#", line, count=2 if "# to #" in shape else 1)


def spans(line: str) -> list[tuple[float, float]]:
    """The lowest and highest value of each number or range in a line."""
    found = []
    for sign, low, high, fixed in _VALUE.findall(line):
        ends = [float(end or fixed) * (-1 if sign == "-" else 1) for end in (low, high)]
        found.append((min(ends), max(ends)))
    return found


def families(affixes: Iterable[Affix]) -> Families:
    """The affixes, grouped into the tiers of one mod. The best tier comes first."""
    groups: dict[tuple[str, ...], list[Affix]] = {}
    for affix in affixes:
        key = (*map(template, affix.lines), affix.pool, affix.kind, affix.group)
        groups.setdefault(key, []).append(affix)
    return [
        sorted(groups[key], key=lambda a: (a.level, spans(" ".join(a.lines)), a.name), reverse=True)
        for key in sorted(groups)
    ]


def analyze(
    catalog: Catalog, base: Base, level: int | None, mods: Sequence[str]
) -> list[dict[str, Any]]:
    """The affix and tier behind each mod of an item, whose `level` may be unknown."""
    possible = families(affix for affix in catalog.affixes if affix.rolls_on(base))
    # An export has the lines only. Each affix that could have made some of them is a candidate.
    candidates = [
        (tiers, affix, used)
        for tiers in possible
        for affix in tiers
        if (used := _lines_of(affix, mods))
    ]
    # Prefer what the item's level allows, and then the affix that explains the most lines.
    candidates.sort(key=lambda c: (level is not None and c[1].level > level, -len(c[2])))
    found: dict[int, dict[str, Any]] = {}
    taken: set[int] = set()
    for tiers, affix, used in candidates:
        if taken.isdisjoint(used):
            taken.update(used)
            found[min(used)] = entry = _describe(tiers, affix, [mods[at] for at in used], level)
            if others := [
                f"{other.name} ({other.kind.lower()}, tier {family.index(other) + 1})"
                for family, other, lines in candidates
                if other is not affix and set(lines) & set(used) and other.level <= (level or 100)
            ]:
                entry["could_also_be"] = others
    known = {template(line).casefold() for tiers in possible for line in tiers[0].lines}
    for at in set(range(len(mods))) - taken:
        note = "No prefix or suffix of this base gives this mod."
        if template(mods[at]).casefold() in known:
            note = "No single tier has this value. It may be the sum of two affixes."
        found[at] = {"mod": mods[at], "note": note}
    return [found[at] for at in sorted(found)]


def _lines_of(affix: Affix, mods: Sequence[str]) -> list[int]:
    """Where each line of the affix is among the mods, or nothing if one is not there."""
    used = []
    for line in affix.lines:
        shape = template(line).casefold()
        for at, mod in enumerate(mods):
            if template(mod).casefold() == shape and all(
                low <= value <= high
                for (low, high), (value, _) in zip(spans(line), spans(mod), strict=False)
            ):
                used.append(at)
                break
        else:
            return []
    return used


def _describe(
    tiers: list[Affix], affix: Affix, mods: list[str], level: int | None
) -> dict[str, Any]:
    pairs = zip(spans(" ".join(affix.lines)), spans(" ".join(mods)), strict=False)
    shares = [(value - low) / (high - low) for (low, high), (value, _) in pairs if high > low]
    tier = tiers.index(affix)
    entry = {
        "mod": ", ".join(mods),
        "affix": affix.name,
        "type": affix.kind.lower(),
        "tier": tier + 1,
        "tiers": len(tiers),
        "range": ", ".join(affix.lines),
        "roll_percent": round(100 * sum(shares) / len(shares)) if shares else 100,
    }
    if tier and level is None:
        return entry | {"item_level_allows_better": "unknown: the item has no level"}
    better = next((a for a in tiers[:tier] if level is not None and a.level <= level), None)
    entry["item_level_allows_better"] = better is not None
    if better:
        entry["best_allowed"] = {"tier": tiers.index(better) + 1, "range": ", ".join(better.lines)}
    return entry
