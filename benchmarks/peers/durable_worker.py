"""`durable_worker.py NAME` prints one sample of durable.py's lines, and then its versions."""

import asyncio
import json
import sys
import time
from collections.abc import Awaitable, Callable
from importlib import import_module
from importlib.metadata import version
from pathlib import Path

driver = import_module(f"drivers.{sys.argv[1]}_driver")
Turn = Callable[[str, str], Awaitable[str]]  # A conversation's name and a prompt give the answer.
BATCHES, RUNS, ROUNDS, CROWD, TURNS = 3, 20, 10, 1000, 200


async def ask(turn: Turn, name: str, rounds: int, earlier: int = 0, delay_ms: int = 0) -> None:
    answer = await turn(name, f"rounds={rounds} words=30 delay_ms={delay_ms}")
    if answer.split()[0] != f"{earlier}:{sum(range(rounds + 1))}":
        raise RuntimeError(f"wrong answer in {name}: {answer:.100}")


async def measure() -> dict[str, float]:
    figures = {}
    async with driver.durable("rounds.db") as turn:
        await ask(turn, "warm", ROUNDS)
        seconds = []
        for batch in range(BATCHES):
            start = time.process_time()
            for number in range(RUNS):
                await ask(turn, f"run {batch} {number}", ROUNDS)
            seconds.append(time.process_time() - start)
        figures["round_ms"] = min(seconds) / (RUNS * ROUNDS) * 1e3
        start = time.perf_counter()
        await asyncio.gather(*(ask(turn, f"crowd {n}", 3, delay_ms=50) for n in range(CROWD)))
        figures["concurrent_s"] = time.perf_counter() - start
    async with driver.durable("long.db") as turn:
        start = time.process_time()
        for number in range(TURNS):
            await ask(turn, "long", 1, earlier=4 * number)
        figures["turn_ms"] = (time.process_time() - start) / TURNS * 1e3
    return figures | {"disk_mb": sum(p.stat().st_size for p in Path().glob("long.db*")) / 1e6}


if __name__ == "__main__":
    print(json.dumps(asyncio.run(measure())))
    print(json.dumps({name: version(name) for name in driver.DURABLE_PACKAGES}))
