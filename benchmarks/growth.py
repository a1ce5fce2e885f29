"""Check that rath's cost grows no faster than the job. The manual has the method.

Exits with 1 if a figure is over its limit.
"""

import argparse
import asyncio
import gc
import resource
import sys
import time
from collections.abc import Callable
from functools import partial
from statistics import fmean
from typing import Any

from peers.rig import figure, machine, publish, serving, table

import rath
from rath.events import TextDelta

GROWTH_LIMIT = 12.5  # Ten times the job, and a quarter more for noise.
BLOCKING_LIMIT = 1.3
MEMORY_LIMIT = 1.02
OPEN_FILES = 4096
SPELL_SECONDS, SECONDS_A_REPEAT = 0.15, 1.5
Work = Callable[[], object]


async def add(a: int, b: int) -> int:
    """Add two integers."""
    return a + b


async def count(text: str) -> int:
    """Count characters."""
    return len(text)


def check(got: object, expected: object) -> None:
    if got != expected:
        raise RuntimeError(f"wrong answer: expected {expected!r:.200}, got {got!r:.200}")


class Jobs:
    """Each job takes a size, and gives the work to time."""

    def __init__(self, port: int, loop: asyncio.AbstractEventLoop) -> None:
        self.provider = rath.Provider("openai/gpt-4o", base_url=f"http://127.0.0.1:{port}/v1")
        # At its limit of rounds an agent adds a message, which the server would take for a script.
        self.agent = rath.Agent(
            "Use the tools.", provider=self.provider, tools=[add, count], max_tool_rounds=20
        )
        self.wait = loop.run_until_complete

    def ask(self, agent: rath.Agent, prompt: Any, expected: str) -> None:
        check(self.wait(agent.arun(prompt)).text, expected)

    def history(self, size: int, *, new: bool) -> Work:
        roles, text = ("user", "assistant"), "Some earlier words of the conversation. " * 4
        messages = [{"role": roles[i % 2], "content": f"{text}{i}"} for i in range(size)]
        load = partial(rath.Session.from_messages, messages)
        kept = None if new else load()
        return lambda: self.ask(self.agent, (load() if new else kept).user("rounds=3"), f"{size}:6")

    def tools(self, size: int, *, new: bool) -> Work:
        def build() -> rath.Agent:
            others = [rath.tool(add, name=f"add_{n}") for n in range(1, size)]
            return rath.Agent(provider=self.provider, tools=[*others, add])

        kept = build()
        return lambda: self.ask(build() if new else kept, "rounds=3", "0:6")

    def concurrent(self, size: int) -> Work:
        async def crowd() -> None:
            runs = (self.agent.arun("rounds=3 delay_ms=50") for _ in range(size))
            check([session.text for session in await asyncio.gather(*runs)], ["0:6"] * size)

        return lambda: asyncio.run(crowd())  # A new loop, so that each size opens its connections.

    def answer(self, size: int) -> Work:
        async def listen() -> None:
            events = self.agent.stream(f"answer_bytes={size}")
            text = "".join([event.text async for event in events if isinstance(event, TextDelta)])
            check(text, "0:0" + " ten bytes" * (size // 10))

        return lambda: self.wait(listen())

    def arguments(self, size: int) -> Work:
        prompt = f"rounds=1 argument_bytes={size}"
        return lambda: self.ask(self.agent, prompt, f"0:{size // 10 * 10}")

    def awaited_and_blocking(self, rounds: int, runs: int) -> tuple[Work, Work]:
        prompt, expected = f"rounds={rounds}", f"0:{sum(range(rounds + 1))}"

        async def awaited() -> None:  # All in one task, as a server would run them.
            for _ in range(runs):
                check((await self.agent.arun(prompt)).text, expected)

        def blocking() -> None:
            for _ in range(runs):
                check(self.agent.run(prompt).text, expected)

        return lambda: self.wait(awaited()), blocking


def spell(work: Work, seconds: float) -> float:
    """The mean CPU seconds of `work`, when it is repeated for at least this long."""
    gc.collect()
    calls, start, deadline = 0, time.process_time(), time.perf_counter() + seconds
    while not calls or time.perf_counter() < deadline:
        work()
        calls += 1
    return (time.process_time() - start) / calls


def cpu_ms(base: Work, other: Work, repeats: int) -> list[float]:
    """The mean CPU time of each work.

    A shared host changes speed every few seconds. So each spell of `other` lies between two of
    `base`, and short works take many turns.
    """
    base()
    seconds = max(spell(other, 0) / 2, SPELL_SECONDS)
    bases, others = [spell(base, seconds)], []
    deadline = time.perf_counter() + repeats * SECONDS_A_REPEAT
    while len(others) < repeats or time.perf_counter() < deadline:
        others.append(spell(other, SPELL_SECONDS))
        bases.append(spell(base, seconds))
    return [fmean(bases) * 1e3, fmean(others) * 1e3]


def memory(jobs: Jobs, runs: int) -> tuple[list[float], list[float]]:
    """Peak MiB and thousands of live blocks, after a tenth of the runs and after all."""
    peaks, blocks = [], []
    for n in range(1, runs + 1):
        jobs.ask(jobs.agent, f"rounds=1 run={n}", "0:1")  # No two alike, so that a cache shows.
        if n in (runs // 10, runs):
            gc.collect()
            peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
            peaks.append(peak / 2 ** (20 if sys.platform == "darwin" else 10))
            blocks.append(sys.getallocatedblocks() / 1000)
    return peaks, blocks


def row(title: str, pair: list[float], limit: float) -> list[str]:
    print(title, file=sys.stderr)
    ratio = pair[1] / pair[0]
    verdict = "pass" if ratio <= limit else "miss"
    return [title, *map(figure, pair), f"{ratio:.2f}", f"{limit}: {verdict}"]


def measure(jobs: Jobs, repeats: int, shrink: int) -> list[tuple[list[str], list[list[str]]]]:
    runs = 10_000 // shrink
    peaks, blocks = memory(jobs, runs)  # First, or a larger job's peak would hide a leak.
    kept = [row("Peak, MiB", peaks, MEMORY_LIMIT)]
    kept.append(row("Live Python blocks, thousands", blocks, MEMORY_LIMIT))
    grown = []
    for title, job, size in (
        ("History of {} messages, loaded and run", partial(jobs.history, new=True), 1000),
        ("History of {} messages, run again", partial(jobs.history, new=False), 1000),
        ("{} tools, built and run", partial(jobs.tools, new=True), 20),
        ("{} tools, run again", partial(jobs.tools, new=False), 20),
        ("{} concurrent runs", jobs.concurrent, 200),
        ("A streamed answer of {} bytes", jobs.answer, 100_000),
        ("Streamed arguments of {} bytes", jobs.arguments, 100_000),
    ):
        size //= shrink
        pair = cpu_ms(job(size), job(10 * size), repeats)
        grown.append(row(title.format(f"{size:,}"), pair, GROWTH_LIMIT))
    blocked = []
    for title, rounds, batch in (("One request", 0, 100), ("Ten tool rounds", 10, 10)):
        pair = cpu_ms(*jobs.awaited_and_blocking(rounds, batch), repeats)
        blocked.append(row(title, [ms / batch for ms in pair], BLOCKING_LIMIT))
    return [
        (["Job", "CPU ms", "At ten times the size"], grown),
        (["Memory", f"After {runs // 10:,} runs", f"After {runs:,}"], kept),
        (["Run", "`arun`, CPU ms", "`run`, CPU ms"], blocked),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=3, help="default: %(default)s")
    parser.add_argument("--small", action="store_true", help="a tenth of each size, as a trial")
    parser.add_argument("--write", action="store_true", help="update the manual's tables")
    args = parser.parse_args()
    if args.repeats < 1 or (args.small and args.write):
        parser.error("--repeats is at least 1, and --write needs the full sizes")
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= hard < OPEN_FILES:
        sys.exit(f"2,000 runs need {OPEN_FILES} open files, and `ulimit -Hn` is {hard}. Raise it.")
    if 0 <= soft < OPEN_FILES:  # The server inherits it.
        resource.setrlimit(resource.RLIMIT_NOFILE, (OPEN_FILES, hard))

    with serving() as port, asyncio.Runner() as runner:
        parts = measure(Jobs(port, runner.get_loop()), args.repeats, 10 if args.small else 1)
    tables = [table([*head, "Ratio", "Limit"], rows) for head, rows in parts]
    print(text := "\n\n".join([*tables, f"{machine()}."]))
    if args.write:
        publish("growth", text)
    if missed := [cells[0] for _, rows in parts for cells in rows if cells[-1].endswith("miss")]:
        sys.exit(f"Over the limit: {'; '.join(missed)}.")


if __name__ == "__main__":
    main()
