import json
import re
from pathlib import Path

import pytest
from typer.testing import CliRunner

import rath
from rath import Session, Usage
from rath.cli import app
from rath.cli.target import load_workflow, shared_middleware
from rath.journal.entry import Pause
from rath.runs import Runner
from rath.runs.store import open_store
from rath.session.trace import Step, Trace
from rath.session.trace.tree import tree
from rath.testing import call, scripted
from tests.support import pausing_app
from tests.support.leaks import CARD, assert_clean
from tests.support.stores import create_run

ESCAPES = "\x1b[2J\x9b\u202e\u200b\ud800"
ARGUMENTS = {"note": "é" * 500 + ESCAPES + "\r\nend"}


def runs(*arguments):
    return CliRunner().invoke(app, ["runs", *arguments])


@pytest.fixture
def store(project):
    with open_store() as store:
        for id in (f"old{ESCAPES}", "t7"):
            create_run(store, id, ESCAPES, Session().user(ESCAPES), [ESCAPES], None, None)
        lease = store._runs.claim("t7", 60).result()
        call = {"name": "refund", "arguments": ARGUMENTS, "call_id": "c", "path": ["desk"]}
        lease.save(
            [Pause("a1", "/2", call), Pause("a2", "/3", call | {"warning": "Begun."})]
        ).result()
        lease.finish("waiting", None, None, 1.5, ()).result()
        yield store


def test_list_filters_and_pages(store):
    first = runs("list", "--limit", "1")
    assert first.stdout.splitlines()[1].split()[:2] == ["t7", "waiting"]
    rest = runs("list", "--after", first.stderr.split()[-1]).stdout
    assert "old\\u001b" in rest and "t7" not in rest and "\x1b" not in rest
    assert runs("list", "--status", "done").stdout == "No runs.\n"


def test_show_gives_the_exact_arguments_and_no_escapes(store):
    shown = runs("show", "t7").stdout
    assert not set("\x1b\x9b\u202e\r") & set(shown)
    assert 'Context: ["\\u001b' in shown and "rath runs approve t7 a2\n" in shown
    arguments = shown.partition("a1: desk wants to call refund")[2].partition("To grant")[0]
    assert json.loads(arguments) == ARGUMENTS
    assert "\u200b" not in arguments and shown.count("Warning: Begun.") == 1


def test_questions_are_answered_and_calls_edited_by_their_schemas(project):
    (project / "go").touch()
    runner = Runner(pausing_app.desk, store="rath.db")
    order, town, refund = sorted(
        runner.run("Help.", id="r", deps=project).pending, key=lambda p: getattr(p, "text", "Z")
    )
    shown = runs("show", "r").stdout
    assert f"Question {order.id}: desk > orders asks: Which order?" in shown
    assert f"with a whole number: rath runs answer r {order.id} ANSWER" in shown
    for wrong, status, message in [
        (["answer", "r", order.id, "seven"], 1, "'seven' is not of type 'integer'"),
        (["answer", "r", refund.id, "yes"], 1, "is an approval"),
        (["approve", "r", order.id], 1, "is a question"),
        (["approve", "r", refund.id, "--set", "amount=1.5"], 1, "amount: 1.5 is not of type"),
        (["approve", "r", refund.id, "--set", "amout=1"], 1, "no argument 'amout'"),
        (["approve", "r", refund.id, "--set", "amount"], 2, "NAME=VALUE"),
    ]:
        result = runs(*wrong)
        assert result.exit_code == status and message in result.stderr
    for _ in range(2):
        assert runs("answer", "r", order.id, "-7").exit_code == 0
        assert runs("answer", "r", town.id, "007").exit_code == 0
        assert runs("approve", "r", refund.id, "--set", "amount=120").exit_code == 0
    assert runner.resume("r", deps=project).status == "done"
    assert pausing_app.effects(project) == ["cancel--7", "look-up", "redirect-007", "refund-120"]
    shown = runs("show", "r").stdout
    assert "question Which order? -> -7" in shown
    assert 'refund (asked {"amount": 250}, ran {"amount":120})' in shown
    runner.store.close()


def test_a_blocked_run_is_shown_as_refused(project):
    with open_store() as store:
        runner = Runner(pausing_app.strict, store=store)
        for _ in range(2):
            with pytest.raises(rath.GuardError):
                runner.run("Hello.", id="r")
    assert "Refused by a guard: We cannot help with that.\n" in runs("show", "r").stdout


def test_verdicts_are_recorded_and_say_what_comes_next(store):
    assert "Still undecided: a2" in runs("approve", "t7", "a1").stdout
    assert "runner.resume('t7')" in runs("deny", "t7", "a2", "--reason", "too much").stdout
    contrary = runs("approve", "t7", "a2")
    assert contrary.exit_code == 1 and "already denied" in contrary.stderr
    _, journal = store._runs.claim("t7", 60).result().begin()
    states = [(id, p.state, p.answer) for step in journal.pauses.values() for id, p in step.items()]
    assert states == [("a1", "granted", None), ("a2", "denied", "too much")]


def test_a_decided_run_is_told_from_one_that_needs_a_verdict(store):
    assert "resumed" not in runs("list").output + runs("show", "t7").output
    runs("approve", "t7", "a1", "a2")
    assert runs("list").stderr == "With a new verdict, and not yet resumed: t7\n"
    assert "Everything is decided" in runs("show", "t7").stdout


def test_export_writes_the_journal_but_never_over_the_store(store, project):
    assert runs("export", "t7", "--out", "t7.json").exit_code == 0
    assert (project / "t7.json").read_text() == runs("export", "t7").stdout
    assert json.loads(runs("export", "t7").stdout) == json.loads(store.export_run("t7"))
    for own in ("rath.db", "rath.db-wal"):
        assert "store itself" in runs("export", "t7", "--out", own).stderr
    assert "cannot be written" in runs("export", "t7", "--out", "no/t7.json").stderr


def test_the_option_beats_the_variable_and_no_database_is_created(store, project, monkeypatch):
    monkeypatch.setenv("RATH_STORE", "other.db")
    missing = runs("list")
    assert missing.exit_code == 1 and "no store at" in missing.stderr
    assert not (project / "other.db").exists()
    assert "no run 'nope'" in runs("show", "nope", "--store", "rath.db").stderr


def test_the_tree_keeps_invocations_apart_and_counts_usage_once():
    usage = Usage(1000, 5, cost=0.01)
    steps = [
        Step("request", "m", ("desk", "hr"), "b", 0, 1, usage),
        Step("request", "m", ("desk", "hr"), "c", 0.5, 1, error="busy\x1b"),
        Step("tool", "find", ("desk", "hr"), "b", 1, 1, usage),
        Step("route", "hr", ("desk",), "a", 2, 1),
    ]
    assert list(tree(Trace(tuple(steps)))) == [
        "desk  3.00 s, 1,000 in, 5 out, $0.0100",
        "├─ hr  2.00 s, 1,000 in, 5 out, $0.0100",
        "│  ├─ request m  1.00 s, 1,000 in, 5 out, $0.0100",
        "│  └─ tool find  1.00 s, 1,000 in, 5 out, $0.0100",
        "├─ hr  1.00 s",
        "│  └─ request m  1.00 s  failed: busy\ufffd",
        "└─ route hr  1.00 s",
    ]


def test_a_real_run_is_shown_approved_and_resumed(project):
    @rath.tool(approval=True)
    def refund(order: int) -> str:
        """Pay money back."""
        return "Refunded."

    desk = rath.Agent("You handle refunds.", name="desk", tools=[refund])
    runner = rath.Runner(desk, store="rath.db", provider=scripted(call("refund", order=7), "Paid."))
    [approval] = runner.run("Refund order 7.", id="t7").pending
    assert f"Approval {approval.id}: desk wants to call refund" in runs("show", "t7").stdout
    assert runs("approve", "t7", approval.id).exit_code == 0
    assert runner.resume("t7").status == "done"
    shown = runs("show", "t7").stdout
    assert re.findall(r"─ (\w+)", shown) == ["request", "tool", "request"]
    assert "Answer: Paid." in shown


DESKS = """
import rath
from rath.testing import call, scripted

def desk(tool):
    pay = rath.tool(lambda: open("paid", "x").close(), name=tool, approval=True)
    return rath.Agent(name="desk", tools=[pay], provider=scripted(*[call(tool)] * 3))

old, new, other = desk("pay"), desk("refund"), rath.Agent(name="other")
"""


def test_check_names_the_runs_that_new_code_cannot_resume_and_changes_nothing(project):
    Path("desks.py").write_text(DESKS)
    with open_store() as store:
        runner = Runner(load_workflow("desks:old"), store=store)
        run = runner.run("hi", id="a")
        runner.cancel(runner.run("hi").id)
        store.decide("a", {run.pending[0].id: True})
        before = store.get_run("a")
        same, changed, unnamed = (runs("check", f"desks:{n}") for n in ("old", "new", "other"))
        assert (same.exit_code, same.stdout) == (0, "1 of 1 unfinished runs can resume.\n")
        assert changed.exit_code == 1 and "a: cannot resume." in changed.stdout
        assert unnamed.exit_code == 1 and "no target is named desk: 1" in unnamed.stdout
        assert store.get_run("a") == before and not Path("paid").exists()
        runner.run("hi", id="b", deps="made up")
        unchecked = runs("check", "desks:old")
        assert unchecked.exit_code == 1 and "b: not checked." in unchecked.stdout


def test_a_run_is_cancelled_and_deleted(store):
    store._runs.claim("t7", 60).result()
    assert "Cancel it" in runs("delete", "t7").stderr
    assert runs("cancel", "t7").stdout == "Cancelled: t7\n"
    assert store.get_run("t7").status == "cancelled"
    assert runs("delete", "t7").stdout == "Deleted: t7\n"
    for command in ("cancel", "delete"):
        assert (gone := runs(command, "t7")).exit_code == 1 and "no run 't7'" in gone.stderr
    Runner(rath.Agent(), store=store).run("Hi", id="over", provider=scripted("Hello."))
    assert (done := runs("cancel", "over")).exit_code == 1 and "is done" in done.stderr


GUARDED = """
import rath
from rath.testing import call, scripted

pay = rath.tool(lambda: "Paid.", name="pay", approval=True)
calls = [call("ask_user", question="Which card?"), call("pay")]
desk = rath.Agent(name="desk", tools=[rath.ask_user, pay], provider=scripted(calls, "Done."))
middleware = [rath.Guard(input=rath.redact())]
"""


def test_an_answer_or_a_reason_for_a_guarded_run_needs_its_target(project):
    Path("guarded.py").write_text(GUARDED)
    guards = shared_middleware(["guarded.py:desk"])
    runner = Runner(load_workflow("guarded.py:desk"), store="rath.db", middleware=guards)
    ids = {type(asked): asked.id for asked in runner.run("Hi", id="r").pending}
    answer = "answer", "r", ids[rath.Question], CARD
    for command in answer, ("deny", "r", ids[rath.Approval], "--reason", CARD):
        refused = runs(*command)
        assert refused.exit_code == 1 and "--target" in refused.stderr
        assert runs(*command, "--target", "guarded.py:desk").exit_code == 0
    assert all("[CARD]" in made.result for made in runner.resume("r").session.tool_calls)
    assert_clean(Path())
