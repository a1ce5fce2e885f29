"""What each release wrote must still open. If one of these fails, mend the code, not the files."""

import asyncio
import json
from typing import get_args

import attrs
import pytest
import sqlalchemy as sa

import rath
from rath.journal.errors import error_from_json
from rath.runs.store import schema
from rath.session.chunk import Part
from rath.testing import replay
from tests.support.released import FOLDER, QUESTION, desk, every_part, temporal_names


@pytest.fixture(params=sorted(path.name for path in FOLDER.iterdir()))
def folder(request):
    return FOLDER / request.param


@pytest.fixture
def facts(folder):
    return json.loads((folder / "facts.json").read_text())


@pytest.fixture
def store(folder, open_copy):
    with open_copy(folder / "rath.db") as store:
        yield store


def test_the_fixtures_hold_every_type_of_part_or_will_at_the_next_release():
    sessions = [rath.Session.from_json(file.read_text()) for file in FOLDER.glob("*/session.json")]
    sessions.append(rath.Session.from_json(every_part().to_json()))
    chunks = [chunk for session in sessions for chunk in session.chunk_table]
    assert {type(part) for chunk in chunks for part in chunk.parts} == set(get_args(Part))


def test_a_session_file_and_a_named_session_open(folder, store, facts):
    def fields(session):  # Equality alone would ignore usage, receipts and confidence.
        return [attrs.asdict(c, filter=lambda field, _: field.init) for c in session.chunk_table]

    from_file = rath.Session.from_json((folder / "session.json").read_text())
    expected = fields(every_part())[: len(from_file.chunk_table)]
    for session in (from_file, store.load("every part")):
        assert (session.id, fields(session)) == (facts["session"], expected)


def test_a_done_run_is_returned_and_runs_nothing(store, facts):
    run = rath.Runner(desk(ran := []), store=store).run(QUESTION, id="done")
    assert (run.status, run.session.id, ran) == ("done", facts["done"], [])
    assert [run.trace.usage.input_tokens, run.trace.usage.output_tokens] == facts["tokens"]


def test_a_waiting_run_resumes_with_the_same_approval_and_idempotency_key(store, facts):
    waiting = store.get_run("waiting")
    [approval] = waiting.pending
    assert (approval.id, approval.arguments) == (facts["approval"], {"order": 7})
    assert (waiting.context, waiting.budget) == ({"user": 7}, rath.Budget(requests=20))
    run = rath.Runner(desk(ran := []), store=store).resume("waiting", {approval.id: True})
    assert (run.status, run.session.id, ran) == ("done", facts["done"], facts["resume runs"])
    assert [name.split()[0] for name in ran] == ["refund", "clerk", "manager"]


def test_a_failed_run_keeps_its_error_and_resumes(store, facts):
    assert type(error_from_json(store._runs.info("failed").failure)) is rath.LimitError
    runner = rath.Runner(desk(ran := []), store=store)
    with pytest.raises(rath.ConfigError, match="began with deps"):
        runner.resume("failed")
    run = runner.resume("failed", budget=rath.Budget(), deps="made up", approve=lambda _: True)
    assert (run.session.id, "router" in ran) == (facts["done"], False)


def test_an_exported_run_and_a_stored_one_replay(folder, store, facts):
    for record in (folder / "run.json", store.get_run("done")):
        with replay(record):
            assert (desk(ran := []).run(QUESTION).id, ran) == (facts["done"], [])


def test_an_opened_store_has_the_tables_of_a_new_one(store, store_url, request):
    """If not, the schema has changed without a step in MIGRATIONS."""

    def shape(store):
        with store._database.transaction("read") as connection:
            seen = sa.inspect(connection)
            return {
                table: (
                    {(c["name"], str(c["type"]), c["nullable"]) for c in seen.get_columns(table)},
                    {index["name"] for index in seen.get_indexes(table)},
                    {unique["name"] for unique in seen.get_unique_constraints(table)},
                )
                for table in schema.metadata.tables
            }

    on_sqlite = store_url.startswith("sqlite")
    empty = ":memory:" if on_sqlite else request.getfixturevalue("postgres").new_database()
    with rath.open_store(empty) as new:
        assert shape(store) == shape(new)


@pytest.mark.service
def test_a_run_that_temporal_holds_is_found_and_its_history_replays(folder, store, facts):
    from temporalio.client import WorkflowHistory
    from temporalio.worker import Replayer

    from rath.runs.temporal.workflow import RunWorkflow

    history = WorkflowHistory.from_json("run", (folder / "temporal.json").read_text())
    asyncio.run(Replayer(workflows=[RunWorkflow]).replay_workflow(history))
    assert temporal_names(store) == facts["temporal"]
