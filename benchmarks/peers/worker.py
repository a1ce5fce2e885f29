"""`worker.py NAME [--cold]` measures one driver. Prints JSON at the first answer, and at the end.

A driver has `load(messages)`, which builds its library's own form of a history, `run(prompt,
history)`, which gives the answer, `stream(prompt)`, which yields text deltas, and `PACKAGES`.
If its library has middleware, `run_wrapped` is `run` through three that pass everything on.
"""

import asyncio
import gc
import json
import resource
import sys
import time
from collections.abc import Awaitable, Callable
from importlib import import_module
from typing import Any

import task

ROUNDS, HISTORY, WORDS, CONCURRENT = 10, 1000, 2000, 200
EXPECTED_DELTAS = ["0:0", *(f" w{i}" for i in range(1, WORDS))]
driver = import_module(f"drivers.{sys.argv[1]}_driver")


def check(what: str, got: object, expected: object) -> None:
    if got != expected:
        raise RuntimeError(f"wrong {what}: expected {expected!r:.200}, got {got!r:.200}")


async def converse(
    rounds: int, history: Any = None, runs: int = 1, delay_ms: int = 0, run: Any = driver.run
) -> None:
    task.executions = 0
    prompt = f"rounds={rounds} words=1 delay_ms={delay_ms}"
    expected = f"{0 if history is None else HISTORY}:{sum(range(rounds + 1))}"
    for answer in await asyncio.gather(*(run(prompt, history) for _ in range(runs))):
        check("answer (earlier messages:sum of results)", answer, expected)
    check("number of tool executions", task.executions, rounds * runs)


async def converse_wrapped() -> None:
    task.passes = 0
    await converse(ROUNDS, run=driver.run_wrapped)
    check("number of passes through middleware", task.passes, task.LAYERS * (2 * ROUNDS + 1))


async def listen() -> None:
    deltas = [text async for text in driver.stream(f"rounds=0 words={WORDS} delay_ms=0") if text]
    check("number of text deltas", len(deltas), WORDS)
    check("text deltas", deltas, EXPECTED_DELTAS)


async def crowd() -> None:
    await converse(3, runs=CONCURRENT, delay_ms=50)


async def start_afresh() -> None:
    """Drop connections and garbage, so that no batch gains or pays for the one before it."""
    reader, writer = await asyncio.open_connection("127.0.0.1", task.PORT)
    writer.write(b"GET / HTTP/1.1\r\n\r\n")
    await reader.read()
    writer.close()
    await asyncio.sleep(0.1)
    await converse(1)  # A pool finds its dead connections only when it is used.
    gc.collect()


def long_history() -> Any:
    roles, text = ("user", "assistant"), "Some earlier words of the conversation. " * 4
    return driver.load([{"role": roles[i % 2], "content": f"{text}{i}"} for i in range(HISTORY)])


async def cpu_seconds(work: Callable[[], Awaitable[None]]) -> float:
    """Mean CPU time of `work` in all threads, in the fastest of four spells after a warm-up."""
    await work()
    means = []
    for _ in range(4):
        count, start, deadline = 0, time.process_time(), time.perf_counter() + 0.25
        while not count or time.perf_counter() < deadline:
            await work()
            count += 1
        means.append((time.process_time() - start) / count)
    return min(means)


async def main() -> None:
    await converse(1)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    print(json.dumps({"rss_mib": peak / 2 ** (20 if sys.platform == "darwin" else 10)}), flush=True)
    if "--cold" in sys.argv:
        from importlib.metadata import distributions  # late, to stay out of the cold start

        found = {d.name: d.version for p in driver.PACKAGES for d in distributions(name=p)}
        print(json.dumps(found | {"python": sys.version.split()[0]}))
        return

    short = await cpu_seconds(lambda: converse(ROUNDS))
    wrapped = await cpu_seconds(converse_wrapped) if hasattr(driver, "run_wrapped") else None
    streamed = await cpu_seconds(listen)
    history = long_history()
    long = await cpu_seconds(lambda: converse(ROUNDS, history))
    batches = []
    for _ in range(3):
        await start_afresh()
        start = time.process_time()
        await crowd()
        batches.append(time.process_time() - start)
    metrics = {
        "concurrent_s": min(batches),
        "round_ms": short / ROUNDS * 1e3,
        "long_round_ms": long / ROUNDS * 1e3,
        "token_us": streamed / WORDS * 1e6,
    }
    if wrapped is not None:
        metrics["middleware_ms"] = wrapped / ROUNDS * 1e3
    print(json.dumps(metrics))


if __name__ == "__main__":
    asyncio.run(asyncio.wait_for(main(), timeout=600))
