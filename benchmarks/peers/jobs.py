"""The worker's side of workers.py: it reads a job's name, and prints the result as JSON."""

import asyncio
import json
import sys
from collections.abc import Awaitable, Callable, Iterable, Mapping

JOB_SECONDS = 600
Job = Callable[[], Awaitable[Mapping[str, float]]]


async def serve(first: Mapping[str, float], jobs: Mapping[str, Job], pins: Iterable[str]) -> None:
    """Print the first answer's figures, and then do jobs until the input ends."""
    print(json.dumps(first), flush=True)
    for name in map(str.strip, sys.stdin):  # This blocks the loop, so a waiting worker uses no CPU.
        if name == "versions":
            from importlib.metadata import version  # Late, to stay out of the start.

            result = {package: version(package) for package in pins}
        else:
            result = await asyncio.wait_for(jobs[name](), JOB_SECONDS)
        print(json.dumps(result), flush=True)
