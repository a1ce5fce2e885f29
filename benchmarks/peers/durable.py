"""Measure durable runs on SQLite beside LangGraph's. The manual has the method.

Exits with 1 if rath misses a "must".
"""

import argparse
import json
import resource
import sys
from pathlib import Path

from report import caption
from rig import figure, machine, publish, serving, table
from run import installed_peers, output

OPEN_FILES = 4096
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
    samples: dict[str, list[dict[str, float]]] = {name: [] for name in pythons}
    versions: dict[str, str] = {}
    with serving() as port:
        for repeat in range(1, args.repeats + 1):
            for name, python in pythons.items():
                print(f"{repeat}/{args.repeats} {name}, durable", file=sys.stderr)
                (_, figures), (_, packages) = output(python, port, "durable_worker.py", name)
                samples[name].append(json.loads(figures))
                versions |= json.loads(packages)
    rows = []
    for key, (title, must) in LINES.items():
        ours, theirs = (min(sample[key] for sample in samples[name]) for name in pythons)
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
