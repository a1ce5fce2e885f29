"""`worker.py NAME` measures one driver, for run.py.

A driver has `load(messages)`, which builds its library's own form of a history, `run(prompt,
history)`, which gives the answer, `stream(prompt)`, which yields text deltas, and `PACKAGES`.
If its library has middleware, `run_wrapped` is `run` through three that pass everything on.
"""

import asyncio
import gc
import resource
import sys
import time
from collections.abc import Awaitable, Callable
from functools import cache
from importlib import import_module
from typing import Any

import task
from jobs import serve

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


@cache
def long_history() -> Any:
    roles, text = ("user", "assistant"), "Some earlier words of the conversation. " * 4
    return driver.load([{"role": roles[i % 2], "content": f"{text}{i}"} for i in range(HISTORY)])


async def cpu_seconds(work: Callable[[], Awaitable[None]]) -> float:
    """Mean CPU time of `work` in all threads, over a quarter of a second after a warm-up."""
    await work()
    count, start, deadline = 0, time.process_time(), time.perf_counter() + 0.25
    while not count or time.perf_counter() < deadline:
        await work()
        count += 1
    return (time.process_time() - start) / count


async def tool_round() -> dict[str, float]:
    return {"round_ms": await cpu_seconds(lambda: converse(ROUNDS)) / ROUNDS * 1e3}


async def long_round() -> dict[str, float]:
    history = long_history()
    return {"long_round_ms": await cpu_seconds(lambda: converse(ROUNDS, history)) / ROUNDS * 1e3}


async def middleware() -> dict[str, float]:
    if not hasattr(driver, "run_wrapped"):
        return {}
    return {"middleware_ms": await cpu_seconds(converse_wrapped) / ROUNDS * 1e3}


async def token() -> dict[str, float]:
    return {"token_us": await cpu_seconds(listen) / WORDS * 1e6}


async def concurrent() -> dict[str, float]:
    await start_afresh()
    start = time.process_time()
    await crowd()
    seconds = time.process_time() - start
    await start_afresh()  # A pool with 200 idle connections would slow down the other jobs.
    return {"concurrent_s": seconds}


async def main() -> None:
    await converse(1)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    first = {"rss_mib": peak / 2 ** (20 if sys.platform == "darwin" else 10)}
    jobs = {job.__name__: job for job in (tool_round, middleware, token, long_round, concurrent)}
    await serve(first, jobs, driver.PACKAGES)


if __name__ == "__main__":
    asyncio.run(main())
