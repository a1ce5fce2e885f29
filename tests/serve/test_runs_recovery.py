import asyncio
import socket
import subprocess
import sys
from contextlib import contextmanager

import pytest

import rath
from rath.serve.runs import work as runs_work
from rath.testing import call, scripted
from tests.support.served_runs import Runs, refund_desk, served, up_to
from tests.support.serving import until


@pytest.fixture(autouse=True)
def quick_sweeps(monkeypatch):
    monkeypatch.setattr(runs_work, "SWEEP_SECONDS", 0.02)


class Held:
    """An agent whose tool does not return until `free` is set."""

    def __init__(self, free=False):
        self.free, self.inside, self.most, self.users = free, 0, 0, []

        async def hold(ctx: rath.Context) -> str:
            """Wait."""
            self.inside += 1
            self.most = max(self.most, self.inside)
            try:
                await asyncio.sleep(0.05)
                while not self.free:
                    await asyncio.sleep(0.005)
            finally:
                self.inside -= 1
            self.users.append(ctx.deps and ctx.deps["user"])
            return "Done."

        def reply(request):
            return "Done." if request.messages[-1].role == "tool" else call("hold")

        self.agent = rath.Agent(name="desk", tools=[hold], provider=scripted(*[reply] * 20))


def test_a_full_server_refuses_a_new_run_and_a_cancel_makes_room():
    held = Held()
    with served(held.agent, max_runs=1) as runs:
        runs.start("a")
        until(lambda: held.inside)
        assert (runs.start("a").status_code, runs.start("b").status_code) == (200, 429)
        assert runs.get("/runs/b").status_code == 404
        runs.post("/runs/a/cancel")
        until(lambda: not held.inside)
        held.free = True
        until(lambda: runs.start("b").status_code == 201)
        runs.when("b", "done")


def test_a_stop_releases_leases_and_the_next_server_keeps_to_its_limit():
    first, second = Held(), Held(free=True)
    with rath.open_store(":memory:") as store:
        with served(first.agent, store=store, drain_seconds=0) as runs:
            for id in "abc":
                runs.start(id)
            until(lambda: first.inside == 3)
        assert len(store._runs.unfinished()) == 3
        with served(second.agent, store=store, max_runs=1, make_deps=dict) as runs:
            assert [runs.when(id, "done")["text"] for id in "abc"] == ["Done."] * 3
    assert (second.most, second.users) == (1, ["ann"] * 3)
    assert len(second.agent.provider.client.requests) == 3


def test_a_stop_lets_a_short_run_finish():
    with rath.open_store(":memory:") as store:
        with served(Held(free=True).agent, store=store) as runs:
            runs.start("a")
        assert store.get_run("ann/a").status == "done"


def test_two_servers_on_one_store_run_each_step_once():
    held = Held()
    with (
        rath.open_store(":memory:") as store,
        served(held.agent, store=store) as one,
        served(held.agent, store=store) as other,
    ):
        one.start("a")
        with other.follow("a") as events:
            up_to(events, "reply")
            assert other.post("/runs/a/resume").json()["status"] == "running"
            held.free = True
            assert up_to(events, "done")[-1]["data"]["text"] == "Done."
    assert len(held.users) == 1


def test_the_sweep_takes_a_verdict_from_elsewhere_but_no_run_of_another_program():
    with rath.open_store(":memory:") as store, served(refund_desk(), store=store) as runs:
        own = rath.Runner(refund_desk(), store=store).run("Go.", id="own")
        store.decide("own", {own.pending[0].id: True})
        runs.start("a")
        store.decide("ann/a", {runs.when("a", "waiting")["pending"][0]["id"]: True})
        assert runs.when("a", "done")["text"].startswith("Paid 250")
        assert store.get_run("own").status == "waiting"


SERVER = """
import pathlib, socket, sys, time
import uvicorn
import rath
from rath.serve import create_app
from rath.serve.runs import work as runs_work

runs_work.LEASE_SECONDS, runs_work.SWEEP_SECONDS = 1.0, 0.05

def note(text: str) -> None:
    with open("effects", "a") as file:
        print(text, file=file)

class Desk(rath.Workflow):
    def forward(self, session):
        rath.step(note, "before")
        while not pathlib.Path("free").exists():
            time.sleep(0.01)
        rath.step(note, "after")
        return session

app = create_app(Desk(), store="rath.db")
server = uvicorn.Server(uvicorn.Config(app, log_config=None, ws="none"))
server.run([socket.socket(fileno=int(sys.argv[1]))])
"""


@contextmanager
def process(folder):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        fd, url = listener.fileno(), f"http://127.0.0.1:{listener.getsockname()[1]}"
        command = [sys.executable, "-c", SERVER, str(fd)]
        with subprocess.Popen(command, cwd=folder, pass_fds=[fd]) as server, Runs(url) as runs:
            try:
                yield runs
            finally:
                server.kill()


@pytest.mark.slow
def test_after_sigkill_a_new_server_finishes_the_run_and_the_stream_goes_on(tmp_path):
    with process(tmp_path) as runs:
        runs.start("a", workflow=runs.get("/v1/models").json()["data"][0]["id"])
        with runs.follow("a") as events:
            [before] = up_to(events, "step")
    (tmp_path / "free").touch()
    with process(tmp_path) as runs:
        rest = runs.events("a", before["id"])
        assert [event["event"] for event in rest] == ["step", "done"]
        assert runs.events("a") == [before, *rest]
    assert (tmp_path / "effects").read_text().split() == ["before", "after"]
