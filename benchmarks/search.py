"""File search: how often it finds the right file, and how fast it is on a large folder.

    python benchmarks/search.py HANDBOOK [--files 10000]

HANDBOOK is a folder with the files of github.com/clef/handbook that the questions name. The
questions are model-written and model-labelled. Choose settings on other questions.
"""

import argparse
import csv
import random
import re
import statistics
import tempfile
import time
from pathlib import Path

import rath
from rath.encoders.onnx import SEARCH_ENCODER

with Path(__file__).with_name("search_questions.tsv").open(encoding="utf-8") as table:
    QUESTIONS = [(row["question"], row["file"]) for row in csv.DictReader(table, delimiter="\t")]


def quality(handbook: Path, scratch: Path) -> None:
    if absent := {file for _, file in QUESTIONS} - {path.name for path in handbook.rglob("*")}:
        raise SystemExit(f"{handbook} lacks {', '.join(sorted(absent))}.")
    for encoder in (None, SEARCH_ENCODER):
        search = rath.FileSearch(handbook, encoder=encoder, index_dir=scratch)
        first, missed = 0, []
        for question, file in QUESTIONS:
            found = [Path(hit.filename).name for hit in search.search(question, limit=3)]
            first += found[:1] == [file]
            if file not in found:
                missed.append(question)
        total = len(QUESTIONS)
        print(f"{encoder or 'keywords'}: first {first}, top 3 {total - len(missed)}, of {total}")
    print("missed:", *missed, sep="\n  ")


def speed(handbook: Path, scratch: Path, files: int) -> None:
    text = " ".join(path.read_text(encoding="utf-8") for path in sorted(handbook.rglob("*.md")))
    words, rng = re.findall(r"[A-Za-z]+", text), random.Random(0)
    for number in range(files):
        path = scratch / "docs" / str(number // 100) / f"{number}.md"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"# {rng.choice(words)}\n\n{' '.join(rng.choices(words, k=20))}\n")
    time.sleep(2)  # Files newer than this are read twice.

    for label in ("index", "reopen"):
        search = rath.FileSearch(scratch / "docs", encoder=SEARCH_ENCODER, index_dir=scratch)
        wall, cpu = time.perf_counter(), time.process_time()
        search.index()
        wall, cpu = time.perf_counter() - wall, time.process_time() - cpu
        print(f"{label} {files:,} files: {wall:.1f} s ({cpu:.1f} s of CPU)")
    latency(search, "in a row", 0, len(QUESTIONS))
    latency(search, "after a pause", 2, 8)  # Each first looks at every file for changes.


def latency(search: rath.FileSearch, label: str, pause: float, count: int) -> None:
    walls, cpus = [], []
    for question, _ in QUESTIONS[:count]:
        time.sleep(pause)
        wall, cpu = time.perf_counter(), time.thread_time()
        search.search(question)
        walls.append(1000 * (time.perf_counter() - wall))
        cpus.append(1000 * (time.thread_time() - cpu))
    for clock, times in (("wall", walls), ("CPU of this thread", cpus)):
        median, most = statistics.median(times), max(times)
        print(f"search {label}, {clock}: median {median:.0f} ms, most {most:.0f} ms")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("handbook", type=Path)
    parser.add_argument("--files", type=int, default=10_000, help="0 leaves out the speed run")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        quality(options.handbook, Path(folder))
        if options.files:
            speed(options.handbook, Path(folder), options.files)
