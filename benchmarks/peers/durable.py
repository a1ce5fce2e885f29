"""Measure durable runs on SQLite beside LangGraph's. The manual has the method.

Exits with 1 if rath misses a "must".
"""

import argparse
import resource
import sys
from pathlib import Path

from report import Row, caption
from rig import figure, machine, publish, serving, table
from workers import best_of, installed_peers, started, take_turns

OPEN_FILES = 4096
JOBS = [*["tool_round"] * 8, "concurrent", "conversation"]  # The rounds are short, and so noisy.
# Each line's title, and the share of LangGraph's figure that rath must reach.
LINES = {
    "round_ms": ("CPU for a durable tool round, ms", 0.5),
    "concurrent_s": ("1,000 durable runs at once, s", 0.4),
    "turn_ms": ("CPU for a turn of a conversation of 200, ms", 0.25),
    "disk_mb": ("Disk for that conversation, MB", 0.01),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=2, help="default: %(default)s")
    parser.add_argument("--peers", type=Path, help="a virtual environment that has peers.txt")
    parser.add_argument("--write", action="store_true", help="update the manual's table")
    args = parser.parse_args()
    if args.repeats < 1:
        parser.error("--repeats is at least 1")
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= hard < OPEN_FILES:
        sys.exit(f"1,000 runs need {OPEN_FILES} open files, and `ulimit -Hn` is {hard}. Raise it.")
    if 0 <= soft < OPEN_FILES:  # The server and the workers inherit it.
        resource.setrlimit(resource.RLIMIT_NOFILE, (OPEN_FILES, hard))

    peers = (args.peers or installed_peers()).absolute()
    pythons = {"rath": sys.executable, "langgraph": str(peers / "bin/python")}
    samples: dict[str, list[Row]] = {name: [] for name in pythons}
    versions: dict[str, str] = {}
    with serving() as port:
        for repeat in range(1, args.repeats + 1):
            print(f"Durable runs, process {repeat} of {args.repeats}", file=sys.stderr)
            with started(pythons, port, "durable_worker.py") as workers:
                for job in JOBS:
                    take_turns(workers, job, samples)
                for worker in workers.values():
                    versions |= worker.do("versions")
    rows = []
    for key, (title, must) in LINES.items():
        ours, theirs = (best_of(samples[name])[key] for name in pythons)
        verdict = f"{must}: {'pass' if ours / theirs <= must else 'miss'}"
        rows.append([title, figure(ours), figure(theirs), f"**{ours / theirs:.3f}**", verdict])
    head = ["", "rath", "LangGraph", "rath / LangGraph", "Must"]
    print(text := f"{table(head, rows)}\n\n{caption(machine(), versions, args.repeats)}")
    if args.write:
        publish("durable", text)
    if missed := [row[0] for row in rows if row[-1].endswith("miss")]:
        sys.exit(f"rath missed a must: {'; '.join(missed)}.")


if __name__ == "__main__":
    main()
