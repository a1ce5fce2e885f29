"""A fault at each write of one run, which must then end as if nothing had happened."""

import asyncio
import itertools
import os
import resource
import signal
import threading
from collections import Counter
from contextlib import suppress

import pytest

import rath
from rath import Agent, Runner
from rath.llm import RathLLMChatResponse, RathLLMChoice, RathLLMMessage, ToolCall, Usage
from rath.testing import call, scripted
from tests.support.postgres import Cluster
from tests.support.processes import around_writes, in_child
from tests.support.stores import sql


def desk(store, note, first):
    """A router, two branches of which `first` ends first, and an approval.

    Each request, tool call and step passes a name of its own to `note` when it really runs.
    """

    def model(name, tool=None, text="Done."):
        def answer(request):
            calling = tool and request.messages[-1].role != "tool"
            note(label := f"{name}-calls" if calling else f"{name}-answers")
            calls = [ToolCall("call_0", tool, "{}")] if calling else []
            message = RathLLMMessage("assistant", None if calling else text, calls)
            choice = RathLLMChoice(message, "tool_calls" if calling else "stop")
            return RathLLMChatResponse(choice, Usage(len(label), 2), model=label)

        return scripted(answer, answer)

    def agent(name, approval=False):
        @rath.tool(name=f"{name}_tool", approval=approval)
        def work(ctx: rath.Context[None]) -> rath.ToolResult:
            note(f"{name}_tool {ctx.idempotency_key}")
            return rath.ToolResult(name, rath.Artifact(name, b"\0"))

        return Agent(name=name, tools=[work], provider=model(name, work.name, f"I am {name}."))

    def stamp():
        note("stamp")
        return "Ticket 7."

    class Side(rath.Workflow):
        def __init__(self, name, ended):
            super().__init__()
            self.name, self.ended = name, ended

        async def forward(self, session):
            if self.name != first:
                await self.ended.wait()
            session = await agent(self.name).arun(session)
            self.ended.set()
            return session

    class Job(rath.Workflow):
        async def forward(self, session):
            ended = asyncio.Event()
            session = session.user(rath.step(stamp))
            session = await rath.Parallel([Side("left", ended), Side("right", ended)]).arun(session)
            return await agent("clerk", approval=True).arun(session.user("Pay."))

    router = rath.Router([Agent(name="other"), Job()])
    return Runner(router, store=store, provider=model("router", text="1"))


def to_the_end(store, note, first):
    run = desk(store, note, first).run("Help.", id="a")
    while run.status == "waiting":
        run = desk(store, note, first).resume("a", {run.pending[0].id: True})
    return run


def uninterrupted(store):
    ran = []
    run = to_the_end(store, ran.append, "left")
    said = [chunk.text for chunk in run.session.chunk_table if chunk.text.startswith("I am")]
    assert said == ["I am left.", "I am right.", "I am clerk."]
    assert len(set(ran)) == len(ran) == 11
    store.delete_run("a")
    return run, names(ran)


def names(notes):
    return Counter(note.split()[0] for note in notes)


def check_resume(store, before, expected, steps):
    """Resume with the branches in the other order, and give the number of recorded steps."""
    with store._database.transaction("write") as connection:  # Instead of waiting for it to lapse.
        connection.exec_driver_sql("UPDATE rath_runs SET leased_until = 0")
    trace = store.get_run("a").trace if store.list_runs() else []
    recorded = Counter(
        s.name for s in trace if s.status == "done" and s.kind in ("request", "tool", "step")
    )
    after = []
    run = to_the_end(store, after.append, "right")
    assert (run.status, run.session) == ("done", expected.session)
    assert (run.session.usage, run.trace.usage) == (expected.session.usage, expected.trace.usage)
    assert Counter(s.name for s in run.trace) == Counter(s.name for s in expected.trace)
    assert recorded + names(after) == steps
    assert (names(before) - recorded).total() <= 1  # Only the step that was cut off is repeated,
    assert len({*before, *after}) == len(steps)  # and a tool then has the same key.
    store.delete_run("a")
    return recorded.total()


def at_write(number, moment, fault):
    count = itertools.count()
    around_writes(lambda now: now == moment and next(count) == number and fault())


@pytest.mark.parametrize("moment", ["before", "after"])
@pytest.mark.slow
def test_a_process_killed_at_any_write_resumes_to_the_same_session(store, tmp_path, moment):
    expected, steps = uninterrupted(store)
    notes, recorded = tmp_path / "notes", set()

    def doomed(number):
        at_write(number, moment, lambda: os.kill(os.getpid(), signal.SIGKILL))
        with notes.open("w", buffering=1) as file:
            return to_the_end(store, lambda note: file.write(f"{note}\n"), "left").status

    for number in itertools.count():
        if (end := in_child(doomed, number)) == "done":
            break
        assert end == -signal.SIGKILL
        recorded.add(check_resume(store, notes.read_text().splitlines(), expected, steps))
    assert recorded == set(range(len(steps) + 1))


def fail_each_write(store, fault, mend):
    expected, steps = uninterrupted(store)

    def attempt(number):
        before, struck = [], []
        at_write(number, "before", lambda: struck.append(fault()))
        try:
            to_the_end(store, before.append, "left")
        except rath.StoreError:
            mend()
            return check_resume(store, before, expected, steps)
        assert not struck
        return None

    numbers = itertools.count()
    recorded = iter(lambda: in_child(attempt, next(numbers)), None)
    assert set(recorded) == set(range(len(steps) + 1))


@pytest.mark.slow
def test_a_full_disk_at_any_write_raises_and_the_run_resumes(tmp_path):
    usual = resource.getrlimit(resource.RLIMIT_FSIZE)
    with rath.open_store(tmp_path / "rath.db") as store:
        fail_each_write(
            store,
            lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (0, usual[1])),
            lambda: resource.setrlimit(resource.RLIMIT_FSIZE, usual),
        )


@pytest.mark.service
def test_a_dropped_connection_at_any_write_repeats_no_step(postgres):
    import psycopg

    url = postgres.new_database()

    def drop(struck):
        struck.append("before")
        with psycopg.connect(url, autocommit=True) as connection:
            connection.execute(
                "SELECT pg_terminate_backend(pid, 5000) FROM pg_stat_activity WHERE "
                "datname = current_database() AND pid != pg_backend_pid() "
                "AND backend_xid IS NOT NULL"
            )

    with rath.open_store(url) as store:
        expected, steps = uninterrupted(store)

        def attempt(number, moment):
            def lose_the_answer():
                struck.append(moment)
                raise psycopg.OperationalError("made up: the connection was lost")

            ran, struck = [], []
            at_write(number, moment, lose_the_answer if moment == "after" else lambda: drop(struck))
            for _ in range(2):
                with suppress(
                    rath.StoreError
                ):  # Storing a run or a verdict is the caller's to retry.
                    run = to_the_end(store, ran.append, "left")
                    break
                sql(url, "UPDATE rath_runs SET leased_until = 0")
            assert (run.session, names(ran)) == (expected.session, steps)
            return bool(struck)

        for moment in ("before", "after"):
            for number in itertools.count():
                struck = in_child(attempt, number, moment)
                store.delete_run("a")
                if not struck:
                    break
            assert number > len(steps)


@pytest.mark.service
def test_a_step_is_recorded_through_a_restart_of_the_database():
    paid = []

    with Cluster() as cluster, rath.open_store(cluster.new_database()) as store:

        def pay() -> None:
            paid.append(cluster.stop())
            starting.start()

        starting = threading.Timer(1, cluster.start)
        model = scripted(call("pay"), "Paid.")
        run = Runner(Agent(tools=[pay]), store=store, provider=model).run("Pay.")
        starting.join()
        assert (run.status, len(paid), store.get_run(run.id)) == ("done", 1, run)
