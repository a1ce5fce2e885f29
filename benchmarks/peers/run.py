"""Measure rath's own cost beside other agent libraries. The manual has the method.

Exits with 1 if rath misses a "must".
"""

import argparse
import json
import os
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from report import LIBRARIES, LINES, PEERS, Row, caption, plot, ratios, tables
from rig import HERE, PAGE, machine, publish, serving

CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "rath-bench"


def installed_peers() -> Path:
    """An environment with the pins in peers.txt, which is built again when they change."""
    venv, pins = CACHE / "venv", HERE / "peers.txt"
    stamp = venv / pins.name
    if not stamp.exists() or stamp.read_text() != sys.version + pins.read_text():
        print(f"Installing the peers in {venv}", file=sys.stderr)
        subprocess.run([sys.executable, "-m", "venv", "--clear", venv], check=True)
        subprocess.run([venv / "bin/pip", "install", "-qr", pins], check=True, stdout=sys.stderr)
        stamp.write_text(sys.version + pins.read_text())
    return venv


def output(python: str, port: int, script: str, *args: str) -> list[tuple[float, str]]:
    """The lines that a fresh process prints, each with the seconds since its start."""
    # Nothing else is inherited: no key, proxy or tracing switch can reach a library.
    env = {k: os.environ[k] for k in ("PATH", "HOME", "LD_LIBRARY_PATH") if k in os.environ}
    env |= {"BENCH_PORT": str(port), "PYTHONPYCACHEPREFIX": str(CACHE / "bytecode")}
    command = [python, HERE / script, *args]
    with TemporaryDirectory() as cwd:
        start = time.perf_counter()
        with subprocess.Popen(command, stdout=subprocess.PIPE, env=env, cwd=cwd, text=True) as job:
            lines = [(time.perf_counter() - start, line) for line in job.stdout]
    if job.returncode:
        sys.exit(f"{script} {' '.join(args)} failed with status {job.returncode}.")
    return lines


def measure(pythons: dict[str, str], port: int, repeats: int) -> dict[str, Any]:
    versions = {}
    for name, python in pythons.items():  # This untimed start also fills the bytecode cache.
        versions[name] = json.loads(output(python, port, "worker.py", name, "--cold")[1][1])
    samples: dict[str, list[Row]] = {name: [] for name in pythons}
    for repeat in range(1, repeats + 1):
        for name, python in pythons.items():
            print(f"{repeat}/{repeats} {name}", file=sys.stderr)
            (seconds, first), (_, last) = output(python, port, "worker.py", name)
            samples[name].append({"cold_ms": seconds * 1e3} | json.loads(first) | json.loads(last))
        for name, python in pythons.items():  # A start is short, so noise affects it the most.
            samples[name].append(
                {"cold_ms": output(python, port, "worker.py", name, "--cold")[0][0] * 1e3}
            )
    best = {name: best_of(rows) for name, rows in samples.items()}
    return {"best": best, "ratios": ratios(best), "samples": samples, "versions": versions}


def best_of(samples: list[Row]) -> Row:
    """The lowest figure on each line, since other work on the machine can only add to a time."""
    best = {key: min(row[key] for row in samples if key in row) for key in samples[0]}
    best["history_ms"] = best["long_round_ms"] - best["round_ms"]
    return {key: best[key] for key in LINES if key in best}


def packages(versions: dict[str, dict[str, str]]) -> dict[str, str]:
    """Each package's version, or its versions if the two environments differ."""
    names = dict.fromkeys(name for found in versions.values() for name in found if name != "python")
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
            print(*(line for _, line in output(sys.executable, port, "hot.py", "rath")), sep="")
    if missed := [LINES[k].title for k, ratio in report["ratios"].items() if ratio > LINES[k].must]:
        sys.exit(f"rath missed a must: {'; '.join(missed)}.")


if __name__ == "__main__":
    main()
