"""Runs a second on Temporal and PostgreSQL, with 1 and 2 workers. Run: python -m benchmarks.fleet

A run is two model requests and a tool call. The model answers at once, so this is the overhead.
All runs are queued before the workers start, and the time is from the first step to the last end.
"""

import asyncio
import os
import tempfile
import time
from pathlib import Path

import rath
from rath.runs.store import rows_of
from rath.runs.temporal.client import Fleet
from rath.testing import call, scripted
from tests.support.postgres import Cluster
from tests.support.stores import create_run, sql
from tests.support.temporal import Workers, temporal_server

RUNS = 300


def look_up(order: int) -> str:
    """Find an order."""
    return f"Order {order} has shipped."


def reply(request):
    last = request.messages[-1]
    return last.content if last.role == "tool" else call("look_up", order=7)


desk = rath.Agent(name="desk", tools=[look_up], provider=scripted(*[reply] * 2 * RUNS))


def cpu_seconds(process) -> float:
    fields = Path(f"/proc/{process.pid}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


def measure(address: str, url: str, count: int) -> None:
    with (
        rath.open_store(url) as store,
        tempfile.TemporaryDirectory() as folder,
        Workers(address, url, folder) as workers,
    ):
        rows = rows_of(store)
        fleet = Fleet(address, rows)

        async def queue() -> None:
            for id in map(str, range(RUNS)):
                create_run(store, id, desk.name, rath.Session().user("Order 7?"), None, None, None)
                await fleet.dispatch(id)

        asyncio.run(queue())
        started = workers.start("benchmarks.fleet:desk", count=count)
        before = sum(map(cpu_seconds, started))
        while sql(url, "SELECT 1 FROM rath_runs WHERE status = 'running' LIMIT 1"):
            time.sleep(0.5)
        cpu = sum(map(cpu_seconds, started)) - before
        runs = [store.get_run(info.id) for info in store.list_runs(limit=RUNS)]
        assert all(run.session.text == "Order 7 has shipped." for run in runs)
        took = max(run.updated for run in runs) - min(run.trace[0].started for run in runs)
        print(f"{count} workers: {RUNS / took:.1f} runs/s, {cpu / RUNS * 1000:.0f} ms of CPU a run")


if __name__ == "__main__":
    with Cluster() as cluster, temporal_server() as address:
        for count in (1, 2):
            print(f"Load average: {os.getloadavg()[0]:.1f} on {os.cpu_count()} cores")
            measure(address, cluster.new_database(), count)
