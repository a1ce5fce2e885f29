"""Runs that a release left unfinished must still finish. Mend the code, never the files."""

import json
import pickle

import attrs
import pytest

import rath
from tests.support.released_waiting import FOLDER, workflows
from tests.support.shop import workflow

FACTS = {path.parent: json.loads(path.read_text()) for path in FOLDER.glob("*/waiting.json")}
RUNS = [
    pytest.param(folder, id, facts, id=f"{folder.name}-{id}")
    for folder, runs in FACTS.items()
    for id, facts in runs.items()
]


@pytest.fixture
def store(folder, open_copy):
    with open_copy(folder / "waiting.db") as store:
        yield store


@pytest.mark.parametrize(("folder", "id", "facts"), RUNS)
def test_it_finishes_with_the_same_approvals_keys_and_session(store, id, facts):
    pending = [approval.id for approval in store.get_run(id).pending]
    assert pending == ([] if id == "granted" else facts["pending"])
    runner = rath.Runner(workflows(ran := [])[id], store=store)
    runner.check(id)
    assert ran == []
    run = runner.resume(id, dict.fromkeys(pending, True))
    assert (run.status, run.session.id) == ("done", facts["done"])
    assert sorted(ran) == facts["resume runs"]


@pytest.mark.parametrize("folder", FACTS, ids=lambda folder: folder.name)
def test_pickled_values_open(folder, store):
    session, trace, pending = pickle.loads((folder / "run.pickle").read_bytes())
    run = store.get_run("routed")
    assert (session, pending) == (run.session, run.pending)
    without_ids = {"id": ""} if folder.name == "0.1.0" else {}
    assert list(trace) == [attrs.evolve(step, **without_ids) for step in run.trace] != []


@pytest.mark.parametrize("folder", FACTS, ids=lambda folder: folder.name)
def test_a_failed_runs_finished_step_does_not_repeat_when_it_moves(folder, store):
    ran = []
    moved = workflow(lambda session: rath.step(lambda: ran.append("cleanup")) or session)
    with pytest.raises(rath.DivergedError):
        rath.Runner(moved, store=store).resume("cleanup")
    assert ran == []
