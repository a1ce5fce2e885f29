"""Several processes on one store."""

import os
import signal
import threading
import time
from contextlib import ExitStack

import pytest

import rath
from rath import Agent, Runner
from rath.testing import call, scripted
from tests.support.processes import Child, around_writes, forking


def results(count, fn):
    with ExitStack() as stack:
        children = [stack.enter_context(Child(fn, number)) for number in range(count)]
        return [child.result() for child in children]


def test_of_two_processes_that_resume_one_run_only_one_runs_its_tools(store_url):
    ran, together = [], forking.Barrier(2)

    @rath.tool(approval=True)
    def pay() -> None:
        ran.append("pay")

    def ship() -> None:
        ran.append("ship")
        time.sleep(1.2)  # Longer than the lease, so only its renewals keep the other out.

    def runner(*replies):
        agent = Agent(tools=[pay, ship])
        return Runner(agent, store=store_url, provider=scripted(*replies), lease_seconds=0.9)

    [approval] = runner(call("pay")).run("Go.", id="a").pending

    def resume(number):
        mine = runner(call("ship"), f"By {number}.")
        together.wait(20)
        return mine.resume("a", {approval.id: True}).session.text, ran

    ends = results(2, resume)
    assert sorted(tools for _, tools in ends) == [[], ["pay", "ship"]]
    winner = 0 if ends[0][1] else 1
    assert [text for text, _ in ends] == [f"By {winner}."] * 2


@pytest.mark.parametrize("thawed", ["during the next attempt", "after it"])
def test_a_process_frozen_past_its_lease_cannot_write(store, thawed):
    def runner(work, *replies, **settings):
        agent = Agent(tools=[rath.tool(work, name="work")])
        return Runner(agent, store=store, provider=scripted(*replies), **settings)

    def sleeper():
        begun, awake = threading.Event(), threading.Event()

        def freeze(moment):  # Just after a renewal, so that it holds none of the database's locks.
            if moment == "after" and begun.is_set() and not awake.is_set():
                os.kill(os.getpid(), signal.SIGSTOP)
                awake.set()

        def work():
            begun.set()
            awake.wait(60)
            return "stale"

        around_writes(freeze, renewals=True)
        with pytest.raises(rath.StoreError, match="no longer holds the run"):
            runner(work, call("work"), "Stale.", lease_seconds=0.2).run("Go.", id="a")
        return "refused"

    def thaw():
        os.kill(child.process.pid, signal.SIGCONT)
        ends.append(child.result())

    def work():
        if thawed != "after it":
            thaw()
        return "fresh"

    ends = []
    with Child(sleeper) as child:
        assert os.WIFSTOPPED(os.waitpid(child.process.pid, os.WUNTRACED)[1])
        run = runner(work, "Fresh.").resume("a")
        if thawed == "after it":
            thaw()
    assert ends == ["refused"] and store.get_run("a") == run
    assert [chunk.text for chunk in run.session.chunk_table[2:]] == ["fresh", "Fresh."]
    assert run.status == "done" and "stale" not in store.export_run("a").lower()


@pytest.mark.parametrize("each", [5, pytest.param(100, marks=pytest.mark.service)])
@pytest.mark.timeout(300)  # 15 s on two idle cores, and many times that on busy ones.
@pytest.mark.slow
def test_eight_processes_on_one_new_sqlite_file_lose_nothing(tmp_path, capfd, each):
    path, together = tmp_path / "rath.db", forking.Barrier(8)
    rath.open_store(":memory:").close()  # Imports it, once for all.

    def echo(text: str) -> str:
        return text

    def work(number):
        together.wait(20)
        runner = Runner(Agent(tools=[echo]), store=path)
        for id in (f"{number}-{n}" for n in range(each)):
            runner.run(id, id=id, provider=scripted(call("echo", text=id), f"Did {id}."))

    assert results(8, work) == [None] * 8
    with rath.open_store(path) as store:
        runs = [store.get_run(info.id) for info in store.list_runs(limit=1000)]
    assert len(runs) == 8 * each and "locked" not in "".join(capfd.readouterr())
    for run in runs:
        texts = [chunk.text for chunk in run.session.chunk_table]
        assert (run.status, texts) == ("done", [run.id, "", run.id, f"Did {run.id}."])
        assert [step.kind for step in run.trace] == ["request", "tool", "request"]
