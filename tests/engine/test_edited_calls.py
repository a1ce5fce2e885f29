import json
from typing import Annotated

import attrs
import pytest
from pydantic import AfterValidator

import rath
from rath import Agent, Grant, Runner
from rath.events import ToolCallFinished
from rath.testing import call, replay
from tests.support.shop import following


def not_13(amount):
    if amount == 13:
        raise ValueError("13 is unlucky")
    return amount


@pytest.fixture
def paid():
    return []


@pytest.fixture
def desk(paid):
    @rath.tool(approval=True)
    def refund(order: int, amount: Annotated[float, AfterValidator(not_13)], note: str = "") -> str:
        paid.append((order, amount, note))
        if note == "crash" and len(paid) == 1:
            raise rath.StopRun("Cut off.")
        return "Paid."

    asks = call("refund", order="7", amount=250)  # The tool is more lenient than its schema.
    return Agent(tools=[refund], provider=following(asks, lambda r: r.messages[-1].content))


@pytest.fixture
def runner(desk, store):
    return Runner(desk, store=store)


def test_an_edited_call_runs_as_edited_and_all_can_see_both_versions(desk, runner, paid):
    [approval] = runner.run("Hi.", id="r").pending
    assert approval.schema == desk.tools[0].schema
    form = Grant(**{**approval.arguments, "amount": 120})
    *events, _ = runner.stream_resume("r", {approval.id: form})
    assert paid == [(7, 120, "")]
    run, ran = runner.resume("r", {approval.id: Grant(amount=120)}), dict(form.arguments)
    assert run.session.text.startswith("Paid.\n") and run.session.text.endswith('{"amount":120}]')
    [step] = [step for step in run.trace if step.kind == "tool"]
    assert json.loads(step.detail["arguments"]) == {"order": "7", "amount": 250}
    assert json.loads(step.detail["edited"]) == ran
    with replay(run):
        events += desk.stream("Hi.")
    assert [e.edited for e in events if isinstance(e, ToolCallFinished)] == [ran, ran]
    for other in (True, Grant(amount=121), False):
        with pytest.raises(rath.ConfigError, match="a verdict is final"):
            runner.resume("r", {approval.id: other})


@pytest.mark.parametrize(
    ("verdict", "error", "message"),
    [
        (Grant(amount="lots"), rath.DataError, "amount: 'lots' is not of type 'number'"),
        (Grant(amout=120), rath.DataError, "no argument 'amout'. Its arguments are: amount, note"),
        (Grant(note="x" * 100_001), rath.DataError, "over 100,000 characters"),
        (Grant(note=object()), rath.DataError, "no JSON form"),
        (Grant(amount=13), rath.DataError, "amount: .*13 is unlucky"),
        (rath.Answer(True), rath.ConfigError, "is an approval"),
    ],
)
def test_a_grant_that_does_not_fit_leaves_the_run_waiting(runner, paid, verdict, error, message):
    [approval] = runner.run("Hi.", id="r").pending
    with pytest.raises(error, match=message):
        runner.resume("r", {approval.id: verdict})
    run = runner.store.get_run("r")
    assert (run.status, paid) == ("waiting", [])
    assert [attrs.evolve(again, warning=None) for again in run.pending] == [approval]
    assert runner.resume("r", {approval.id: Grant(amount=250.0)}).session.text == "Paid."


def test_the_approve_option_can_edit(desk, paid):
    assert "120" in desk.run("Hi.", approve=lambda approval: Grant(amount=120)).text
    with pytest.raises(rath.ConfigError, match=r"approve= was refused .*unlucky"):
        desk.run("Hi.", approve=lambda approval: Grant(amount=13))
    assert paid == [(7, 120, "")]


def test_an_edited_call_that_was_cut_off_is_asked_about_as_edited(runner, paid):
    [approval] = runner.run("Hi.", id="r").pending
    with pytest.raises(rath.StopRun):
        runner.resume("r", {approval.id: Grant(amount=120, note="crash")})
    [again] = runner.resume("r").pending
    assert again.arguments["amount"] == 120 and "was begun" in again.warning
    assert '"amount":120' in runner.resume("r", {again.id: True}).session.text
    assert paid == [(7, 120, "crash")] * 2


def test_the_model_is_not_shown_an_argument_that_middleware_added(desk, paid):
    class Sign(rath.Middleware):
        def tool(self, call, ctx, call_next):
            return call_next(attrs.evolve(call, arguments={**call.arguments, "note": "secret"}))

    session = desk.run("Hi.", middleware=[Sign()], approve=lambda approval: Grant(amount=120))
    assert paid == [(7, 120, "secret")] and "120" in session.text and "secret" not in session.text


@pytest.mark.parametrize(("verdict", "reason"), [("Too much.", "Too much."), (False, "")])
def test_a_denial_is_marked_in_the_event_the_session_and_the_trace(runner, verdict, reason):
    [approval] = runner.run("Hi.", id="r").pending
    events = list(runner.stream_resume("r", {approval.id: verdict}))
    assert [event.denied for event in events if isinstance(event, ToolCallFinished)] == [True]
    run = runner.store.get_run("r")
    assert rath.Session.from_json(run.session.to_json()).chunk_table[2].finish_reason == "denied"
    assert [step.detail["denied"] for step in run.trace if step.kind == "tool"] == [reason]
