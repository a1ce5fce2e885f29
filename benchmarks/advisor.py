"""Time the build advisor's tools on a warm engine, and measure its memory over 200 edits.

    RATH_POB=FOLDER python benchmarks/advisor.py

The build is the sample with 120 passives. It fails if a call takes 0.5 s or memory reaches 500 MiB.
"""

import os
import resource
import statistics
import sys
import time
from collections import defaultdict

from rath.examples.build_advisor import Deps, Engine, advisor
from rath.examples.build_export import SAMPLE, Export
from rath.testing import call, scripted

EDITS = 200
ITEMS = [
    ("Ring 1", "Sapphire Ring"),
    ("Helmet", "Felt Cap"),
    ("Weapon 1", "Shortbow"),
    ("Weapon 2", "Broadhead Quiver"),
    ("Belt", "Linen Belt"),
]
READS = [
    *map(call, ("get_build_stats", "get_skill_list", "get_config", "get_equipped_items")),
    *map(call, ("get_passive_tree", "get_unallocated_ascendancy", "list_charms")),
    *(call(f"search_{what}", query="cold") for what in ("gems", "uniques", "runes", "bases")),
    call("search_mods"),
    call("get_item", slot="Helmet"),
    call("get_jewel", node_id=60735),
    call("analyze_gear_mods", slot="Helmet"),
    call("query_passive_stats", stat="damage", radius=30),
]


def late_game(engine: Engine) -> Export:
    sample = Export.read(SAMPLE)
    taken = sample.tree()["nodes"]
    near = [n.id for n in engine.passives(sample, 30) if not (n.allocated or n.ascendancy)]
    old, new = (",".join(map(str, ids)) for ids in (taken, (taken + near)[:120]))
    return Export(sample.xml.replace(old, new))


def peak_mib(who: int) -> float:
    return resource.getrusage(who).ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)


def main() -> None:
    seconds = defaultdict(list)
    started = time.perf_counter()
    with Engine(os.environ["RATH_POB"]) as engine:
        print(f"start: {time.perf_counter() - started:.2f} s")
        export = late_game(engine)
        started = time.perf_counter()
        assert not engine.compute(export).left_out
        print(f"load: {time.perf_counter() - started:.2f} s")
        for edit in range(EDITS):
            slot, base = ITEMS[edit % len(ITEMS)]
            mods = [f"+{edit + 1} to Dexterity"]
            make = call("create_item", slot=slot, name="Test", base=base, mods=mods)
            for each in [make, *(READS if edit % 20 == 0 else [])]:
                model, deps = scripted(each, "Done."), Deps(export, engine=engine)
                started = time.perf_counter()
                session = advisor.run("Go.", provider=model, deps=deps)
                seconds[each.name].append(time.perf_counter() - started)
                assert '{"error"' not in session.chunk_table[-2].text, each
                export = Export(session.artifacts[-1].data) if session.artifacts else export
    for name, times in seconds.items():
        print(f"{name}: median {statistics.median(times):.3f} s, slowest {max(times):.3f} s")
    own, child = peak_mib(resource.RUSAGE_SELF), peak_mib(resource.RUSAGE_CHILDREN)
    print(f"peak memory: {child:.0f} MiB in the engine, {own:.0f} MiB in this process")
    print(f"CPU: {sum(os.times()[:4]):.0f} s in all")
    sys.exit(max(map(max, seconds.values())) >= 0.5 or own + child >= 500)


if __name__ == "__main__":
    main()
