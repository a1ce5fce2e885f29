"""Memory: how fast a search is among one owner's many memories, and that it finds only theirs.

    python benchmarks/memory.py [--memories 10000] [--store URL]

The facts are made up from templates. Each begins with "The user", as those that a model saves do,
and so does each query, which is the slowest case for a keyword search.
"""

import argparse
import os
import random
import statistics
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import rath
from rath.encoders.onnx import SEARCH_ENCODER

VERBS = ("likes", "avoids", "ordered", "returned", "asked about", "is saving for", "lost", "sold")
THINGS = ("tea", "a bicycle", "running shoes", "a piano", "concert tickets", "a tent", "a laptop")
PLACES = ("Oslo", "Lima", "Accra", "Hanoi", "Perth", "Quebec", "Porto", "Tunis", "Osaka")
SEARCHES = 100


def fact(rng: random.Random, number: int) -> str:
    verb, thing, place = map(rng.choice, (VERBS, THINGS, PLACES))
    return f"The user {verb} {thing} in {place}, according to ticket {number}."


def timed(work: Callable[[], object]) -> tuple[float, float]:
    """Milliseconds of this process's CPU, and of the clock."""
    cpu, wall = time.process_time(), time.perf_counter()
    work()
    return 1000 * (time.process_time() - cpu), 1000 * (time.perf_counter() - wall)


def report(label: str, times: list[tuple[float, float]]) -> None:
    cpus, walls = zip(*times, strict=True)
    print(
        f"  {label}: CPU median {statistics.median(cpus):.1f} ms, most {max(cpus):.1f} ms; "
        f"wall median {statistics.median(walls):.1f} ms, most {max(walls):.1f} ms"
    )


def measure(store: rath.Store, encoder: str | None, count: int) -> None:
    rng, tag = random.Random(0), os.urandom(4).hex()
    owner, other = f"benchmark/{tag}", f"benchmark/{tag}/other"
    writer, memory = (rath.Memory(store, encoder=encoder) for _ in range(2))
    facts = [fact(rng, number) for number in range(count)]
    queries = [f"The user {rng.choice(VERBS)} {rng.choice(THINGS)}?" for _ in range(SEARCHES)]
    print(f"{count:,} memories, {encoder or 'keywords'}")
    try:
        own = {record.id for record in writer.add_all(owner, facts)}
        writer.add_all(other, queries)  # These would be the best matches.
        memory.search(other, "tea")

        def search(query: str) -> None:
            found = memory.search(owner, query)
            if not found or not own.issuperset(record.id for record in found):
                raise SystemExit(f"A search for {query!r} gave {found}.")

        def add(number: int) -> None:
            own.add(writer.add(owner, fact(rng, number)).id)

        report("first search, which loads them", [timed(partial(search, queries[0]))])
        report("search", [timed(partial(search, query)) for query in queries])
        pairs = [
            (timed(partial(add, count + at)), timed(partial(search, query)))
            for at, query in enumerate(queries)
        ]
        report("add", [added for added, _ in pairs])
        report("search after an add", [searched for _, searched in pairs])
        after_forget = []
        for query in queries[:20]:
            writer.forget(owner, memory.search(owner, query)[0].id)
            after_forget.append(timed(partial(search, query)))
        report("search after a forget", after_forget)
    finally:
        store.delete_owner(owner)
        store.delete_owner(other)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--memories", type=int, default=10_000)
    parser.add_argument("--store", help="by default, a temporary SQLite file")
    options = parser.parse_args()
    with (
        tempfile.TemporaryDirectory() as folder,
        rath.open_store(options.store or Path(folder, "rath.db")) as opened,
    ):
        for name in (None, SEARCH_ENCODER):
            measure(opened, name, options.memories)
