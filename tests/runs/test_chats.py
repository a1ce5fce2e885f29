"""The reads that only the browser needs."""

import rath
from rath.runs.store import rows_of
from rath.runs.store.chats import questions_of, routings_of
from rath.testing import scripted


def test_a_runs_question_is_the_start_of_its_last_message(store):
    runner = rath.Runner(rath.Agent(), store=store, provider=scripted(*"abcd"))
    file = rath.File(b"x" * 100_000, filename="a.txt")
    messages = {
        "first": 'Wie "viele" Tage?',
        "long": "ü" * 5_000,
        "both": rath.Session().user("See this", file),
        "file": rath.Session().user(file),
    }
    for id, message in messages.items():
        runner.run(message, id=id, conversation="c")
    found = questions_of(rows_of(store).database, [*messages, "absent"])
    assert found.pop("long").startswith("ü" * 60)
    assert found == {"first": 'Wie "viele" Tage?', "both": "See this", "file": ""}


def test_a_correction_to_no_route_differs_from_no_correction(store):
    desk = rath.Router([rath.Agent(name="a"), rath.Agent(name="b")], name="desk")
    rath.Runner(desk, store=store, provider=scripted("0", "Hi.")).run("Hello", id="r")
    [before] = routings_of(rows_of(store).database, "r")
    store.correct_route("r", None, number=before.number)
    [after] = routings_of(rows_of(store).database, "r")
    assert (before.router, before.names, before.corrected) == ("desk", ("a", "b"), False)
    assert (after.corrected, after.label) == (True, None)
