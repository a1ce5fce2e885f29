"""Tool search: how often it finds the right tool, what it saves, and how fast it is.

    python benchmarks/tool_search.py DATA [--tools 2000]

DATA has a folder for each data set, with tools.csv (name, description) and queries.csv (query,
tool). The speed run repeats those tools under new names, and asks the same queries.
"""

import argparse
import csv
import itertools
import json
import math
import os
import random
import statistics
import tempfile
import time
from pathlib import Path

import rath
from rath.encoders.onnx import SEARCH_ENCODER
from rath.llm.openai.chat.client import request_body
from rath.testing import call, scripted

ENCODERS = {"keywords": None, "with the encoder": SEARCH_ENCODER}
TIMED_QUERIES = 300


def read(path: Path) -> list[dict[str, str]]:
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def make_tool(name: str, description: str) -> rath.Tool:
    """The data sets have no parameters."""
    return rath.Tool(name, description, {"type": "object"}, lambda **arguments: "Done.")


def recall(folder: Path) -> None:
    tools = [make_tool(row["name"], row["description"]) for row in read(folder / "tools.csv")]
    queries = read(folder / "queries.csv")
    for label, encoder in ENCODERS.items():
        search, first, five = rath.ToolSearch(tools, encoder=encoder), 0, 0
        for row in queries:
            names = [tool.name for tool in search.search(row["query"], limit=5)]
            first, five = first + (names[:1] == [row["tool"]]), five + (row["tool"] in names)
        share = five / len(queries)
        margin = 1.96 * math.sqrt(share * (1 - share) / len(queries))
        print(
            f"{folder.name}, {len(tools)} tools, {len(queries):,} queries, {label}: "
            f"recall at 1 {first / len(queries):.3f}, at 5 {share:.3f} ± {margin:.3f}"
        )


def sizes(tools: list[rath.Tool]) -> None:
    """The bytes of the Chat Completions requests of a job that makes one call."""
    wanted = tools[0]
    searching = [
        call("search_tools", query=wanted.description),
        call("call_tool", name=wanted.name),
    ]
    for label, offered, calls in (
        ("all offered", tools, [call(wanted.name)]),
        ("ToolSearch", [rath.ToolSearch(tools, encoder=None)], searching),
    ):
        model = scripted(*calls, "Done.")
        rath.Agent(tools=offered).run("Do it.", provider=model)
        bodies = [request_body(each, "m", "max_tokens") for each in model.client.requests]
        schemas = json.dumps(json.loads(bodies[0])["tools"], separators=(",", ":"))
        print(
            f"{len(tools):,} tools, {label}: {len(schemas):,} bytes of schemas in a request, "
            f"{sum(map(len, bodies)):,} bytes in the job's {len(bodies)} requests"
        )


def speed(tools: list[rath.Tool], queries: list[str]) -> None:
    for label, encoder in ENCODERS.items():
        indexing = []
        for _ in range(2):  # The second finds the vectors in the cache.
            began = time.process_time()
            (search := rath.ToolSearch(tools, encoder=encoder)).index()
            indexing.append(time.process_time() - began)
        times = []
        for query in queries:
            began = time.process_time()
            search.search(query)
            times.append(1000 * (time.process_time() - began))
        print(
            f"{len(tools):,} tools, {label}, CPU: indexing {indexing[0]:.2f} s, again "
            f"{indexing[1]:.2f} s; search median {statistics.median(times):.1f} ms, "
            f"95th percentile {statistics.quantiles(times, n=20)[-1]:.1f} ms, "
            f"most {max(times):.1f} ms"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--tools", type=int, default=2000, help="0 leaves out the speed run")
    options = parser.parse_args()
    if not (folders := sorted(path.parent for path in options.data.glob("*/queries.csv"))):
        raise SystemExit(f"No folder in {options.data} has a queries.csv.")
    for folder in folders:
        recall(folder)
    if options.tools:
        rows = itertools.cycle(row for folder in folders for row in read(folder / "tools.csv"))
        numbered = zip(range(options.tools), rows, strict=False)
        tools = [make_tool(f"{row['name'][:56]}_{n}", row["description"]) for n, row in numbered]
        queries = [row["query"] for folder in folders for row in read(folder / "queries.csv")]
        sizes(tools)
        speed(tools, random.Random(0).sample(queries, min(TIMED_QUERIES, len(queries))))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as cache:
        os.environ["RATH_CACHE_DIR"] = cache
        main()
