"""The classifier: how often it is right, how well it knows that, and how fast it is.

    python benchmarks/routing.py DATA [--encoder ID] [--only PART]

DATA has these folders. A CSV file has the columns text and label, and an empty label means that no
route fits.

    domains, intents, banking   examples.csv and dev.csv; banking also has stream.csv
    live/BOT                    examples.csv and traffic.csv
    dialogues                   examples.csv, and dev.jsonl as `read_conversations` reads it
"""

import argparse
import csv
import random
import resource
import statistics
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import numpy as np

import rath
from rath.encoders.onnx import load_encoder
from rath.routing import Classifier, evaluate, read_conversations
from rath.routing.classifier import ROUTING_ENCODER
from rath.testing import scripted

TASKS = ("domains", "intents", "banking")
STREAM_SETTINGS = {"min_confidence=0.8": None, "threshold(0.97)": 0.97}
COLUMNS = ("score", "routed", "none", "top 5", "at 0.8", "right", "for 97%", "right")


class Remembering:
    """Embeds each text once, however many fits it is in."""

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
    """The `COLUMNS`, in percent. "for 97%" is the share that `threshold(0.97)` settles."""
    guesses = [(classifier.predict(text), label) for text, label in requests]
    confidence = np.array([guess.confidence for guess, _ in guesses])
    right = np.array([guess.label == label for guess, label in guesses])
    routed = np.array([label is not None for _, label in guesses])
    accuracy, none = right[routed].mean(), np.nan if routed.all() else right[~routed].mean()
    score = accuracy if routed.all() else 0.8 * accuracy + 0.2 * none
    listed = np.mean([label in guess.shortlist for guess, label in guesses if label])
    bars = 0.8, classifier.threshold(accuracy=0.97)
    cells = [cell for bar in bars for cell in settling(right, confidence >= bar)]
    return [100 * x for x in (score, accuracy, none, listed)] + cells


def settling(right, settled) -> list[float]:
    """The share that is settled, and the share of that which is right, in percent."""
    return [100 * settled.mean(), 100 * right[settled].mean() if settled.any() else np.nan]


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


def judged(classifier: Classifier, requests, accuracy: float) -> list[tuple[bool, bool, bool]]:
    """For each request: is it right, settled by the default, and settled by the threshold?"""
    least = classifier.threshold(accuracy)
    guesses = [(classifier.predict(text), label) for text, label in requests]
    return [(g.label == label, g.confidence >= 0.8, g.confidence >= least) for g, label in guesses]


def show_bots(title: str, accuracy: float, rows: dict[str, list]) -> None:
    show(title, ("right", "at 0.8", "right", f"for {accuracy:.0%}", "right"))
    together = [row for some in rows.values() for row in some]
    for bot, some in {**rows, "together": together}.items():
        right, by_default, by_threshold = np.array(some).T
        show(
            bot, [100 * right.mean(), *settling(right, by_default), *settling(right, by_threshold)]
        )


def live(data: Path, name: str) -> None:
    """With traffic, each half is scored by a fit on the other half, in five random splits."""
    alone, taught, encoder = {}, {}, Remembering(name)
    for bot in sorted(folder.name for folder in (data / "live").iterdir() if folder.is_dir()):
        examples, traffic = (read(data, f"live/{bot}", part) for part in ("examples", "traffic"))
        alone[bot], taught[bot] = judged(Classifier.fit(examples, encoder=name), traffic, 0.97), []
        for seed in range(5):
            mixed = random.Random(seed).sample(traffic, len(traffic))
            for half, rest in ((mixed[::2], mixed[1::2]), (mixed[1::2], mixed[::2])):
                classifier = Classifier.fit(examples, traffic=half, encoder=encoder)
                taught[bot] += judged(classifier, rest, 0.95)
    show_bots("live, from examples", 0.97, alone)
    show_bots("live, and half of the traffic", 0.95, taught)


def dialogues(data: Path, name: str) -> None:
    """The first 100 teach. The others are played with the router's own choices in the history."""
    examples = read(data, "dialogues", "examples")
    conversations, traffic = read_conversations(data / "dialogues" / "dev.jsonl"), []
    for conversation in conversations[:100]:
        session = rath.Session()
        for text, route, answer in conversation.turns:
            traffic.append((session.user(text), route))
            session = session.user(text).assistant(answer, author=route)
    show("dialogues", ("right", "ms/turn"))
    for title, taught in (("from examples", []), ("and 100 dialogues", traffic)):
        classifier = Classifier.fit(examples, traffic=taught, encoder=name)
        team = [rath.Agent(name=label) for label in classifier.labels]
        router, cpu = (
            rath.Router(team, classifier=classifier, min_confidence=0),
            time.process_time(),
        )
        report = evaluate(router, conversations[100:], concurrency=1)
        show(title, [100 * report.accuracy, 1000 * (time.process_time() - cpu) / report.total])


class Desk(rath.Workflow):
    """Stands in for an agent."""

    def forward(self, session: rath.Session) -> rath.Session:
        return session.assistant("Done.", author=self.name)


def knowing(label: str) -> rath.Provider:
    """A model that picks this label if the menu has it, and else answers that none applies."""
    return scripted(lambda ask: str(ask.menu.index(label) if label in ask.menu else -1))


def stream(data: Path, name: str) -> None:
    """Each request is a stored run. The classifier is fitted again after every 700."""
    examples, requests = read(data, "banking", "examples"), read(data, "banking", "stream")
    encoder = Remembering(name)
    encoder.embed([text for text, _ in requests])
    show("banking stream", ("asked", "right", "dev.csv", "last 700"))
    for title, accuracy in STREAM_SETTINGS.items():
        classifier, rows = Classifier.fit(examples, encoder=encoder), []
        team, other = [Desk(name=label) for label in classifier.labels], Desk(name="other")
        with tempfile.TemporaryDirectory() as folder, rath.open_store(f"{folder}/runs.db") as store:
            for at in range(0, len(requests), 700):
                least = classifier.threshold(accuracy) if accuracy else 0.8
                options = {"classifier": classifier, "min_confidence": least, "audit": 0.05}
                desk = rath.Router(team, default=other, **options)
                for text, label in requests[at : at + 700]:
                    desk.provider = knowing(label)
                    decision = rath.Runner(desk, store=store).run(text).session.decision
                    rows.append((decision.decided_by == "model", decision.workflow == label))
                traffic = store.traffic(desk.name)
                classifier = Classifier.fit(examples, traffic=traffic, encoder=encoder)
        asked, right = np.array(rows).T
        final = figures(classifier, read(data, "banking", "dev"))[0]
        show(
            title,
            [100 * asked.mean(), 100 * right[~asked].mean(), final, 100 * asked[-700:].mean()],
        )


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
    parts = {part.__name__: part for part in (speed, large, scores, draws, live, dialogues, stream)}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path)
    parser.add_argument("--encoder", default=ROUTING_ENCODER)
    parser.add_argument("--only", choices=parts)
    arguments = parser.parse_args()
    for part in [arguments.only] if arguments.only else parts:
        parts[part](arguments.data, arguments.encoder)
