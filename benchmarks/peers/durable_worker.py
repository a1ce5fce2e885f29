"""`durable_worker.py NAME` measures one driver's durable runs, for durable.py."""

import asyncio
import sys
import time
import uuid
from collections.abc import Awaitable, Callable
from functools import partial
from importlib import import_module
from pathlib import Path

from jobs import serve

driver = import_module(f"drivers.{sys.argv[1]}_driver")
Turn = Callable[[str, str], Awaitable[str]]  # A conversation's name and a prompt give the answer.
RUNS, ROUNDS, CROWD, TURNS = 20, 10, 1000, 200


async def ask(turn: Turn, name: str, rounds: int, earlier: int = 0, delay_ms: int = 0) -> None:
    answer = await turn(name, f"rounds={rounds} words=30 delay_ms={delay_ms}")
    if answer.split()[0] != f"{earlier}:{sum(range(rounds + 1))}":
        raise RuntimeError(f"wrong answer in {name}: {answer:.100}")


async def tool_round(turn: Turn) -> dict[str, float]:
    await ask(turn, uuid.uuid4().hex, ROUNDS)  # A warm-up.
    start = time.process_time()
    for _ in range(RUNS):
        await ask(turn, uuid.uuid4().hex, ROUNDS)
    return {"round_ms": (time.process_time() - start) / (RUNS * ROUNDS) * 1e3}


async def concurrent(turn: Turn) -> dict[str, float]:
    start = time.perf_counter()
    await asyncio.gather(*(ask(turn, uuid.uuid4().hex, 3, delay_ms=50) for _ in range(CROWD)))
    return {"concurrent_s": time.perf_counter() - start}


async def conversation() -> dict[str, float]:
    async with driver.durable("long.db") as turn:
        start = time.process_time()
        for number in range(TURNS):
            await ask(turn, "long", 1, earlier=4 * number)
        turn_ms = (time.process_time() - start) / TURNS * 1e3
    disk_mb = sum(path.stat().st_size for path in Path().glob("long.db*")) / 1e6
    return {"turn_ms": turn_ms, "disk_mb": disk_mb}


async def main() -> None:
    async with driver.durable("rounds.db") as turn:
        await ask(turn, "first", ROUNDS)
        jobs = {job.__name__: partial(job, turn) for job in (tool_round, concurrent)}
        await serve({}, jobs | {"conversation": conversation}, driver.DURABLE_PACKAGES)


if __name__ == "__main__":
    asyncio.run(main())
