"""Waits that end, runs that kill their process, and work that is not done twice."""

import asyncio
import os
import signal
import sqlite3
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
import sqlalchemy as sa

import rath
from rath import Agent, ConfigError, Runner, Session, StoreError
from rath.journal.entry import Entry
from rath.runs.attempt import AttemptRunner
from rath.runs.records import LeaseLost
from rath.runs.store import chains, engines
from rath.runs.temporal.steps import StepReader
from rath.testing import call, scripted
from tests.support.leaks import reply
from tests.support.processes import in_child
from tests.support.stores import create_run, sql

HELLO = Session.from_user_message("hello")


def claimed(store, id, **options):
    create_run(store, id, "desk", HELLO, None, None, None)
    return store._runs.claim(id, 60, **options).result()


def test_each_call_has_its_own_limit_on_a_lock_and_reads_do_not_wait(tmp_path, monkeypatch):
    def refused(write):
        with pytest.raises(StoreError, match="locked"):
            write()
        return time.monotonic()

    monkeypatch.setattr(engines, "WAIT_SECONDS", 2)
    path = tmp_path / "a.db"
    with rath.open_store(path) as store, closing(sqlite3.connect(path)) as other:
        store.save(HELLO, "s")
        lease = claimed(store, "r")
        other.execute("BEGIN IMMEDIATE")
        writes = [lambda: store.save(HELLO), lambda: lease.append([Entry("k", {})]).result()] * 6
        with ThreadPoolExecutor(len(writes)) as pool:
            ends = [pool.submit(refused, write) for write in writes]
            time.sleep(0.2)
            assert store.load("s") == HELLO and not any(end.done() for end in ends)
        times = [end.result() for end in ends]
        assert max(times) - min(times) < 6  # In turn, they would take 22 s more than the first.


def test_waiting_writes_share_a_commit_and_one_that_fails_takes_no_other_with_it(tmp_path):
    with rath.open_store(tmp_path / "a.db") as store:
        leases, commits = [claimed(store, str(n)) for n in range(40)], []
        store.cancel_run("20")
        with store._database.transaction("write"):
            written = [lease.append([Entry("k", {})]) for lease in leases]
            sa.event.listen(store._database._connections.engine, "commit", commits.append)
        failures = [type(each.exception()) for each in written if each.exception()]
        assert (failures, len(commits) < 20) == ([LeaseLost], True)
        kept = [len(store._runs.entries(str(n))) for n in range(40)]
        assert kept == [int(n != 20) for n in range(40)]


def test_one_thread_keeps_every_lease_and_tells_of_the_one_that_is_lost(store):
    async def wait() -> None:
        waiting.append(None)
        await over.wait()

    async def main():
        runs = [asyncio.create_task(runner.arun("Go.", id=str(n))) for n in range(20)]
        while len(waiting) < 20:
            await asyncio.sleep(0.01)
        assert [t.name for t in threading.enumerate()].count("rath-leases") == 1
        await store.acancel_run("7")
        assert (await runs[7]).status == "cancelled"
        await asyncio.sleep(2)
        assert not store._runs.unfinished()
        over.set()
        return [run.status for run in await asyncio.gather(*runs)]

    waiting, over = [], asyncio.Event()
    model = scripted(*[lambda r: "Ok." if r.messages[-1].role == "tool" else call("wait")] * 40)
    runner = Runner(Agent(tools=[wait]), store=store, provider=model, lease_seconds=1.8)
    assert asyncio.run(main()).count("done") == 19


def test_a_turn_reads_and_encodes_nothing_of_its_history(store, store_url, monkeypatch):
    def draw() -> rath.ToolResult:
        return rath.ToolResult("drawn", rath.Artifact("a.png", os.urandom(100)))

    def turn(on, text, *replies):
        runner = Runner(Agent(tools=[draw]), store=on, provider=scripted(*replies, "Ok."))
        return runner.run(text, conversation="c")

    def spy(name):
        real = getattr(chains, name)
        monkeypatch.setattr(chains, name, lambda chunk: seen.append(repr(chunk)) or real(chunk))

    seen = []
    turn(store, Session([c for n in range(300) for c in HELLO.user(f"old {n}").chunk_table]))
    turn(store, "old", call("draw"))
    with rath.open_store(store_url) as other:
        assert len(turn(other, "elsewhere").session.chunk_table) == 607
    spy("_body"), spy("chunk_from_json")
    run = turn(store, "new")
    assert store.get_run(run.id) == run and store.conversation("c") == run.session
    assert any("elsewhere" in each for each in seen)
    assert not any("old " in each or "a.png" in each for each in seen)
    with rath.open_store(store_url) as other:
        assert other.conversation("c").to_json() == run.session.to_json()


def test_a_run_that_keeps_killing_its_process_is_failed_until_it_is_resumed(store, store_url):
    def convert() -> None:
        os.kill(os.getpid(), signal.SIGKILL)

    def take_up():
        async def attempt():
            worker = AttemptRunner(agent, store._runs, scripted(call("convert")), None, ())
            if lease := await worker.claim(info, 60, {}, only_if_due=True):
                await worker.attempt(lease, {})

        sql(store_url, "UPDATE rath_runs SET leased_until = 0 WHERE leased_until IS NOT NULL")
        return in_child(lambda: asyncio.run(attempt()))

    agent = Agent(tools=[convert])
    info = create_run(store, "p", agent.name, HELLO, None, None, None)
    assert [take_up() for _ in range(5)] == [-signal.SIGKILL] * 3 + [None] * 2
    assert "died 3 times" in store.get_run("p").error
    store._runs.reopen("p")
    assert take_up() == -signal.SIGKILL


def test_runs_that_died_together_have_their_last_try_apart_and_a_step_clears_one(store, store_url):
    def after_a_death():
        sql(store_url, "UPDATE rath_runs SET leased_until = 0")
        return [store._runs.claim(id, 60, only_if_due=True).result() for id in "ab"]

    claimed(store, "a"), claimed(store, "b")
    assert all(after_a_death())
    first, second = after_a_death()
    assert first and not second
    first.append([Entry("k", {})]).result()
    assert store._runs.claim("b", 60, only_if_due=True).result()
    after_a_death()
    assert [store._runs.info(id).status for id in "ab"] == ["running", "failed"]


@pytest.mark.parametrize("given", ["call", "session", "runner"])
def test_a_run_does_not_go_on_with_another_provider_by_accident(store, given):
    def pay() -> str:
        return "paid"

    agent = Agent(tools=[rath.tool(pay, approval=True)])
    own = rath.Provider("own/model", client=scripted(call("pay"), "Paid.").client)
    waiting = Runner(agent, store=store, provider=own if given == "runner" else None).run(
        HELLO.to(own if given == "session" else None), provider=own if given == "call" else None
    )
    verdicts = {waiting.pending[0].id: True}
    for other in [None] if given == "runner" else [None, scripted("Wrong.")]:
        runner = Runner(agent, store=store, provider=other)
        runner.check(waiting.id)
        with pytest.raises(ConfigError, match=r"began with the provider 'own/model'.*provider="):
            runner.resume(waiting.id, verdicts)
        assert store.get_run(waiting.id).pending == waiting.pending
    assert runner.resume(waiting.id, verdicts, provider=own).session.text == "Paid."
    assert runner.resume(waiting.id).status == "done"


def test_the_events_made_from_a_journal_are_those_of_the_attempt(store):
    def draw(what: str) -> rath.ToolResult:
        return rath.ToolResult("drawn", rath.Artifact("a.png", b"x"))

    desk = rath.Router([Agent(name="other"), Agent(name="painter", tools=[draw])])
    info = create_run(store, "r", desk.name, HELLO, None, None, None)
    reader = StepReader(store._runs, info, desk, print)
    model = scripted("1", call("draw", what="a cat"), "Here.")
    *live, _ = Runner(desk, store=store, provider=model).stream_resume("r")
    assert len(live) == 5 and reader.read(store._runs.info("r")) == live


@pytest.mark.parametrize("middleware", [[], [rath.Guard(output=lambda text, ctx: None)]])
def test_replies_that_failed_the_run_count_in_its_budget_and_in_usage(middleware):
    cut = reply("Half", finish="length")  # Each reply has 12 tokens.
    model = scripted(cut, cut, reply("Whole."))
    runner = Runner(Agent(), store=":memory:", provider=model, middleware=middleware)
    with pytest.raises(rath.IncompleteError):
        runner.run("Hi", id="r", budget=rath.Budget(tokens=20, requests=1))
    with pytest.raises(rath.IncompleteError):
        runner.resume("r")
    for _ in range(2):
        with pytest.raises(rath.LimitError, match="tokens reached 24 of 20"):
            runner.resume("r")
    assert runner.resume("r", budget=rath.Budget(tokens=25)).session.text == "Whole."
    assert runner.store.usage().total_tokens == 36
