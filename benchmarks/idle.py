"""What an idle `rath serve` costs, with 1,000 open event streams and with a backlog. For Linux.

Exits with 1 if a figure is over its limit.

    python benchmarks/idle.py
"""

import asyncio
import os
import re
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import AsyncExitStack, contextmanager
from pathlib import Path

import aiohttp

import rath
from rath.runs.records import NewRun
from rath.runs.store import rows_of
from rath.testing import call, scripted

STREAMS, BACKLOG, SECONDS, LIMIT = 1000, 10_000, 25, 0.05  # 25 s holds one keep-alive each.
pay = rath.tool(lambda: "Paid.", name="pay", description="Pay.", approval=True)
desk = rath.Agent(name="desk", tools=[pay], provider=scripted(*[call("pay")] * STREAMS))


@contextmanager
def server(store: Path) -> Iterator[tuple[str, int]]:
    command = [sys.executable, "-m", "rath", "serve", f"{__file__}:desk", "--port", "0"]
    command += ["--store", str(store)]
    env = os.environ | {"RATH_API_KEY": ""}
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=env) as process:
        try:
            yield re.search(r"(http://\S+)/v1", process.stdout.readline())[1], process.pid
        finally:
            process.terminate()


async def share_of_a_core(pid: int) -> float:
    def cpu() -> float:
        fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
        return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")

    await asyncio.sleep(5)
    before, start = cpu(), time.monotonic()
    await asyncio.sleep(SECONDS)
    return (cpu() - before) / (time.monotonic() - start)


async def idle_streams(store: Path) -> float:
    with server(store) as (url, pid):
        async with AsyncExitStack() as stack:
            http = aiohttp.ClientSession(url, connector=aiohttp.TCPConnector(limit=0))
            await stack.enter_async_context(http)
            for n in range(STREAMS):
                new = {"workflow": "desk", "input": "Pay.", "id": f"r{n}"}
                (await http.post("/runs", json=new, raise_for_status=True)).release()
            for n in range(STREAMS):
                events = await stack.enter_async_context(http.get(f"/runs/r{n}/events"))
                while (line := await events.content.readline()) != b"event: waiting\n":
                    assert line, "The stream ended."
            return await share_of_a_core(pid)


async def backlog(store: Path) -> float:
    with rath.open_store(store) as opened:
        asked = rath.Session.from_user_message("Hi.")
        for n in range(BACKLOG):
            new = f"default/r{n}", "retired", asked, None, None, "default"
            rows_of(opened).begin(NewRun(*new, executor="server")).result()
    with server(store) as (_, pid):
        return await share_of_a_core(pid)


def main() -> None:
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(hard, 4096), hard))
    shares = []
    for title, job in (
        (f"{STREAMS:,} idle event streams, each of its own run", idle_streams),
        (f"{BACKLOG:,} unfinished runs of a workflow that is not served", backlog),
    ):
        with tempfile.TemporaryDirectory() as folder:
            shares.append(asyncio.run(job(Path(folder, "rath.db"))))
        print(f"{title}: {shares[-1]:.1%} of a core (limit {LIMIT:.0%})", flush=True)
    sys.exit(max(shares) > LIMIT)


if __name__ == "__main__":
    main()
