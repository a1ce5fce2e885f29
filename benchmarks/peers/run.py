"""Measure rath's own cost beside other agent libraries. The manual has the method.

Exits with 1 if rath misses a "must".
"""

import argparse
import json
import sys
from pathlib import Path
from typing import Any

from report import LIBRARIES, LINES, PEERS, Row, caption, plot, ratios, tables
from rig import PAGE, machine, publish, serving
from workers import best_of, installed_peers, process, started, take_turns

TURNS = 2  # In each process.
# One turn. The long job comes first, since a process that has slept is slow for a while. The rounds
# are the noisiest. One is subtracted from the other, so both need the same number of samples.
JOBS = "concurrent middleware token" + " tool_round long_round" * 4


def measure(pythons: dict[str, str], port: int, repeats: int) -> dict[str, Any]:
    # This untimed start also fills the bytecode cache.
    with started(pythons, port, "worker.py") as workers:
        versions = {name: worker.do("versions") for name, worker in workers.items()}
    samples: dict[str, list[Row]] = {name: [] for name in pythons}
    for repeat in range(1, repeats + 1):
        with started(pythons, port, "worker.py") as workers:
            for turn in range(1, TURNS + 1):
                print(f"Process {repeat} of {repeats}, turn {turn} of {TURNS}", file=sys.stderr)
                for job in JOBS.split():
                    take_turns(workers, job, samples)
                with started(pythons, port, "worker.py") as fresh:
                    for name, worker in fresh.items():
                        samples[name].append(worker.start)
    best = {name: lines_of(best_of(rows)) for name, rows in samples.items()}
    return {"best": best, "ratios": ratios(best), "samples": samples, "versions": versions}


def lines_of(best: Row) -> Row:
    figures = best | {"history_ms": best["long_round_ms"] - best["round_ms"]}
    return {key: figures[key] for key in LINES if key in figures}


def packages(versions: dict[str, dict[str, str]]) -> dict[str, str]:
    """Each package's version, or its versions if the two environments differ."""
    names = dict.fromkeys(name for found in versions.values() for name in found)
    return {n: " and ".join(sorted({v[n] for v in versions.values() if n in v})) for n in names}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default=",".join(LIBRARIES), help="default: %(default)s")
    parser.add_argument("--repeats", type=int, default=3, help="default: %(default)s")
    parser.add_argument("--peers", type=Path, help="a virtual environment that has peers.txt")
    parser.add_argument("--json", type=Path, help="also write every sample to this file")
    parser.add_argument("--profile", action="store_true", help="also profile rath on each line")
    parser.add_argument("--write", action="store_true", help="update the manual's table and plot")
    args = parser.parse_args()
    names = set(args.only.split(","))
    if not names <= set(LIBRARIES) or args.repeats < 1:
        parser.error(f"--only takes any of {','.join(LIBRARIES)}, and --repeats is at least 1")
    if args.write and names != set(LIBRARIES):
        parser.error("--write needs every library. Leave out --only.")
    if args.profile and "rath" not in names:
        parser.error("--profile needs rath in --only.")
    if args.peers and not (args.peers / "bin/python").exists():
        parser.error(f"--peers takes a virtual environment, and {args.peers} has no bin/python.")
    if args.json and not args.json.parent.is_dir():
        parser.error(f"--json cannot write in {args.json.parent}. Create that folder.")

    pythons = {name: sys.executable for name in LIBRARIES if name in names}
    if peers := names & set(PEERS):
        venv = (args.peers or installed_peers()).absolute()
        pythons |= dict.fromkeys(peers, str(venv / "bin/python"))
    with serving() as port:
        report = measure(pythons, port, args.repeats) | {"machine": machine()}
        note = caption(report["machine"], packages(report["versions"]), args.repeats)
        print(text := f"{tables(report['best'])}\n\n{note}", flush=True)
        if args.json:
            args.json.write_text(json.dumps(report, indent=2) + "\n")
        if args.write:
            (image := PAGE.parents[1] / "images/overhead.svg").parent.mkdir(exist_ok=True)
            image.write_text(plot(report["best"]), encoding="utf-8")
            publish("peers", f"{text}\n\n![The table as bar charts](../images/overhead.svg)")
        if args.profile:
            with process(sys.executable, port, "hot.py", "rath") as profile:
                print(profile.stdout.read(), end="")
    if missed := [LINES[k].title for k, ratio in report["ratios"].items() if ratio > LINES[k].must]:
        sys.exit(f"rath missed a must: {'; '.join(missed)}.")


if __name__ == "__main__":
    main()
