"""Tools that read the passive tree."""

from collections import Counter
from collections.abc import Iterable
from itertools import zip_longest
from typing import Annotated, Any

import pydantic

import rath
from rath.errors import DataError
from rath.examples.build_advisor.deps import Deps, current, engine_of, has_engine
from rath.examples.build_advisor.gear import spans, template
from rath.examples.build_advisor.matching import mentions, page, words
from rath.examples.build_advisor.pob.records import Node

MAX_NODES = 60
_KINDS = {
    "Keystone": "keystones",
    "Notable": "notables",
    "Ascendancy": "ascendancy",
    "Mastery": "masteries",
    "Socket": "jewel_sockets",
}


@rath.tool
def get_passive_tree(ctx: rath.Context[Deps]) -> object:
    """Get the allocated nodes of the passive tree, and the nodes that hold jewels."""
    export, engine = current(ctx), ctx.deps.engine
    tree = export.tree()
    if engine is None:
        return tree
    nodes = [node for node in engine.passives(export) if node.allocated]
    jewels = {jewel["node_id"]: jewel["jewel"] for jewel in tree["jewels"]}
    groups: dict[str, list[object]] = {name: [] for name in _KINDS.values()}
    small: Counter[str] = Counter()
    for node in nodes:
        kind = "Ascendancy" if node.ascendancy and node.kind != "Socket" else node.kind
        if kind == "Socket":
            groups["jewel_sockets"].append({"node_id": node.id, "jewel": jewels.get(node.id)})
        elif kind in _KINDS:
            groups[_KINDS[kind]].append(_show(node, node.stats))
        else:
            small[node.name] += 1
    groups["small_nodes"] = [{"name": name, "count": n} for name, n in small.most_common()]
    return {"node_count": len(nodes)} | {name: page(g, MAX_NODES) for name, g in groups.items()}


@rath.tool(enabled=has_engine)
def query_passive_stats(
    stat: str,
    ctx: rath.Context[Deps],
    radius: Annotated[int, pydantic.Field(ge=0, le=30)] = 3,
) -> object:
    """Get how much of a stat the allocated passives give, and the free nodes nearby that give it.

    Args:
        stat: Words of the stat, such as "evasion" or "cold resistance".
        radius: How many passive points away to look.
    """
    if not (wanted := words(stat)):
        raise DataError('Name a stat in words, such as "evasion".')
    taken, nearby = [], []
    for node in engine_of(ctx).passives(current(ctx), radius):
        if lines := [line for line in node.stats if mentions(line, wanted)]:
            if node.allocated:
                taken.append((node, lines))
            elif node.steps is not None and node.steps <= radius:
                nearby.append(_show(node, lines) | {"steps": node.steps})
    return {
        "totals": page(_totals(taken)),
        "allocated": page([_show(node, lines) for node, lines in taken]),
        "nearby": page(nearby),
    }


@rath.tool(enabled=has_engine)
def get_unallocated_ascendancy(ctx: rath.Context[Deps]) -> object:
    """List the taken and the free nodes of the build's ascendancy, with their stats."""
    nodes = [node for node in engine_of(ctx).passives(current(ctx)) if node.ascendancy]
    if not nodes:
        return {"note": "The build has not chosen an ascendancy."}
    free = [_show(n, n.stats) | {"steps": n.steps} for n in nodes if not n.allocated]
    return {
        "ascendancy": nodes[0].ascendancy,
        "taken": page([_show(node, node.stats) for node in nodes if node.allocated], MAX_NODES),
        "free": page(free, MAX_NODES),
    }


def _show(node: Node, stats: list[str]) -> dict[str, Any]:
    shown = {"node_id": node.id, "name": node.name, "stats": stats}
    if node.ascendancy:
        shown["ascendancy"] = node.ascendancy
    if node.allocated and node.weapon_set:
        shown["only_in_weapon_set"] = node.weapon_set
    return shown


def _totals(taken: Iterable[tuple[Node, list[str]]]) -> list[dict[str, Any]]:
    """Add up the lines that differ only in their amount. Each weapon set has sums of its own."""
    sums: dict[tuple[str, int], list[float]] = {}
    counts: Counter[tuple[str, int]] = Counter()
    for node, lines in taken:
        for line in lines:
            # Later numbers are conditions, as in "per 10 Dexterity", but "Adds 1 to 4" has two.
            shape = template(line, amounts_only=True)
            values = [value for value, _ in spans(line)][: shape.count("#")]
            key = shape, node.weapon_set
            sums[key] = [a + b for a, b in zip_longest(sums.get(key, []), values, fillvalue=0)]
            counts[key] += 1
    totals = []
    for (shape, weapon_set), count in counts.most_common():
        text = shape
        for value in sums[shape, weapon_set]:
            text = text.replace(
                "#", f"{value:+g}" if text.startswith(("# to", "#% to")) else f"{value:g}", 1
            )
        only = {"only_in_weapon_set": weapon_set} if weapon_set else {}
        totals.append({"stat": text, "nodes": count} | only)
    return totals
