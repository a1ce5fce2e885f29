"""The classifier: how often it is right, how well it knows that, and how fast it is.

    python benchmarks/routing.py DATA [--encoder ID] [--only scores|draws|speed|large]

DATA has the folders domains, intents and banking, each with examples.csv and dev.csv. These have
the columns text and label, and an empty label means that no route fits.
"""

import argparse
import csv
import random
import resource
import statistics
import sys
import time
from collections import Counter
from pathlib import Path

import numpy as np

from rath.encoders.onnx import load_encoder
from rath.routing import Classifier
from rath.routing.classifier import ROUTING_ENCODER

TASKS = ("domains", "intents", "banking")
COLUMNS = ("score", "routed", "none", "ECE", "top 5", "settled", "right")


class Remembering:
    """Embeds each text once, however many draws it is in."""

    def __init__(self, name: str) -> None:
        self.encoder, self.seen = load_encoder(name), {}

    def embed(self, texts):
        new = [text for text in dict.fromkeys(texts) if text not in self.seen]
        self.seen.update(zip(new, self.encoder.features(new), strict=True))
        return [self.seen[text] for text in texts]


def read(data: Path, task: str, part: str) -> list[tuple[str, str | None]]:
    with (data / task / f"{part}.csv").open(encoding="utf-8", newline="") as file:
        return [(row["text"], row["label"] or None) for row in csv.DictReader(file)]


def figures(classifier: Classifier, requests) -> list[float]:
    """The `COLUMNS`, in percent. The last two are for `threshold(accuracy=0.97)`."""
    guesses = [(classifier.predict(text), label) for text, label in requests]
    confidence = np.array([guess.confidence for guess, _ in guesses])
    right = np.array([guess.label == label for guess, label in guesses])
    routed = np.array([label is not None for _, label in guesses])
    accuracy, none = right[routed].mean(), np.nan if routed.all() else right[~routed].mean()
    score = accuracy if routed.all() else 0.8 * accuracy + 0.2 * none
    bins = (confidence[routed] * 10).astype(int)
    error = np.abs(np.bincount(bins, (confidence - right)[routed])).sum() / routed.sum()
    listed = np.mean([label in guess.shortlist for guess, label in guesses if label])
    settled = confidence >= classifier.threshold(accuracy=0.97)
    sure = right[settled].mean() if settled.any() else np.nan
    return [100 * x for x in (score, accuracy, none, error, listed, settled.mean(), sure)]


def show(name: str, cells) -> None:
    texts = [cell if isinstance(cell, str) else f"{cell:.1f}".replace("nan", "-") for cell in cells]
    print(f"{name:32}" + "".join(f"{text:>9}" for text in texts), flush=True)


def scores(data: Path, name: str) -> None:
    show("examples.csv, on dev.csv", COLUMNS)
    for task in TASKS:
        classifier = Classifier.fit(read(data, task, "examples"), encoder=name)
        show(task, figures(classifier, read(data, task, "dev")))


def draws(data: Path, name: str) -> None:
    """Examples drawn from both files, scored on the rest: the mean of three draws."""
    encoder = Remembering(name)
    show("other draws", COLUMNS)
    for task in TASKS:
        pool = read(data, task, "examples") + read(data, task, "dev")
        encoder.embed([text for text, _ in pool])
        for size in (5, 10, 20):
            for nones in (100, 0) if any(label is None for _, label in pool) else (0,):
                rows = []
                for seed in range(3):
                    taken, examples, rest = Counter(), [], []
                    for text, label in random.Random(seed).sample(pool, len(pool)):
                        taken[label] += 1
                        if taken[label] <= (size if label else nones):
                            examples.append((text, label))
                        elif label or nones:
                            rest.append((text, label))
                    rows.append(figures(Classifier.fit(examples, encoder=encoder), rest))
                show(f"{task}, {size} a route, {nones} none", np.mean(rows, axis=0))


def timed_fit(examples, name: str, requests) -> None:
    load_encoder(name)
    wall, cpu = time.perf_counter(), time.process_time()
    classifier = Classifier.fit(examples, encoder=name)
    wall, cpu = time.perf_counter() - wall, time.process_time() - cpu
    times = []
    for text, _ in requests[::10]:
        start = time.thread_time()
        classifier.predict(text)
        times.append(1000 * (time.thread_time() - start))
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    print(
        f"{len(examples):,} examples: fit {wall:.1f} s ({cpu:.1f} s of CPU), "
        f"peak {peak / (2**30 if sys.platform == 'darwin' else 2**20):.2f} GiB; "
        f"a prediction {statistics.median(times):.1f} ms of its thread's CPU, "
        f"95% within {statistics.quantiles(times, n=20)[-1]:.1f} ms"
    )


def speed(data: Path, name: str) -> None:
    timed_fit(read(data, "intents", "examples"), name, read(data, "intents", "dev"))


def large(data: Path, name: str) -> None:
    """Ten numbered copies of each example, because the classifier drops exact repeats."""
    examples = read(data, "intents", "examples")
    copies = [(f"{text} {n}", label) for n in range(10) for text, label in examples]
    timed_fit(copies, name, read(data, "intents", "dev"))


if __name__ == "__main__":
    parts = {part.__name__: part for part in (speed, large, scores, draws)}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path)
    parser.add_argument("--encoder", default=ROUTING_ENCODER)
    parser.add_argument("--only", choices=parts)
    arguments = parser.parse_args()
    for part in [arguments.only] if arguments.only else parts:
        parts[part](arguments.data, arguments.encoder)
