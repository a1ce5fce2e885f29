import itertools
import os
import signal

import pytest

import rath
from rath.events import QuestionAsked, ToolCallFinished
from tests.support import pausing_app as app
from tests.support.processes import Child, in_child
from tests.support.temporal import Workers, temporal_server, until

ORDERS = list(itertools.permutations(range(3)))
TARGETS = "tests.support.pausing_app:desk", "tests.support.pausing_app:strict"


def all_asked(store, id):
    """The two questions and the approval, once the live run has stored them."""
    found = [run.id for run in store.list_runs()]
    return id in found and len(pending := store.get_run(id).pending) == 3 and pending


@pytest.mark.parametrize("order", ORDERS[::2])
@pytest.mark.slow
def test_on_sqlite_they_are_answered_in_any_order_from_other_processes(tmp_path, order):
    def runner():
        store = tmp_path / "rath.db"
        return rath.Runner(app.desk, store=store, make_deps=app.make_deps, lease_seconds=0.5)

    def start():
        runner().run("Help.", id="r", context={"folder": str(tmp_path)})

    def settle(asked):
        rath.open_store(tmp_path / "rath.db").decide("r", {asked.id: app.verdict_for(asked)})
        os.kill(os.getpid(), signal.SIGKILL)

    def resume():
        with rath.open_store(tmp_path / "rath.db") as store:
            run = rath.Runner(app.desk, store=store, make_deps=app.make_deps).resume("r")
        return run.status, len(run.pending)

    rath.open_store(tmp_path / "rath.db").close()
    with Child(start) as child, rath.open_store(tmp_path / "rath.db") as store:
        pending = until(lambda: all_asked(store, "r"))
        child.process.kill()
        assert child.result() == -signal.SIGKILL
        assert store.get_run("r").status == "running"
    (tmp_path / "go").touch()
    seen = []
    for at in order:
        assert in_child(settle, pending[at]) == -signal.SIGKILL
        seen.append(in_child(resume))
    assert seen == [("waiting", 2), ("waiting", 1), ("done", 0)]
    assert app.effects(tmp_path) == app.EFFECTS


@pytest.mark.service
@pytest.mark.timeout(300)
def test_on_temporal_they_are_answered_in_any_order_after_the_worker_was_killed(postgres, tmp_path):
    url = postgres.new_database()
    with (
        temporal_server() as address,
        rath.open_store(url) as store,
        Workers(address, url, tmp_path) as workers,
    ):
        runner = rath.Runner(app.desk, store=store, temporal=address, lease_seconds=4)
        [worker] = workers.start(*TARGETS)
        folders = {"".join(map(str, order)): order for order in (ORDERS[1], ORDERS[-1])}
        pending, streams = {}, []
        for id in folders:
            (tmp_path / id).mkdir()
            streams.append(runner.stream("Help.", id=id, context={"folder": str(tmp_path / id)}))
            next(streams[-1])
            pending[id] = until(lambda id=id: all_asked(store, id))
        worker.kill()
        assert worker.wait() == -signal.SIGKILL
        for id in folders:
            (tmp_path / id / "go").touch()
        workers.start(*TARGETS)
        for stream in streams:
            asked = [event.question.text for event in stream if isinstance(event, QuestionAsked)]
            assert sorted(asked) == ["Which order?", "Which town?"]

        for id, order in folders.items():
            events = []
            for asked in (pending[id][at] for at in order):
                if isinstance(asked, rath.Question):
                    with pytest.raises(rath.DataError, match="does not fit"):
                        runner.resume(id, {asked.id: rath.Answer([])})
                events += runner.stream_resume(id, {asked.id: app.verdict_for(asked)})
            assert store.get_run(id).status == "done"
            assert app.effects(tmp_path / id) == app.EFFECTS
            edits = [e.edited for e in events if isinstance(e, ToolCallFinished) and e.edited]
            assert edits == [{"amount": 120}]

        strict = rath.Runner(app.strict, store=store, temporal=address)
        with pytest.raises(rath.GuardError, match=r"^We cannot help with that\.$"):
            strict.run("Hello.", context={"folder": str(tmp_path)})
