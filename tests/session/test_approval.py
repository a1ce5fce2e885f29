import asyncio
from decimal import Decimal

import pytest

import rath
from rath import Agent, events
from rath.testing import call, scripted


def desk(approval=True):
    paid = []

    @rath.tool(approval=approval)
    def pay(amount: Decimal = Decimal(500)) -> str:
        paid.append(amount)
        return "Paid."

    return Agent(tools=[pay]), paid


async def grant(approval):
    return approval.arguments == {"amount": 5}


@pytest.mark.parametrize(
    ("approve", "result"),
    [
        (grant, "Paid."),
        (lambda a: False, "denied"),
        (lambda a: "Too much.", "Too much."),
        (lambda a: "", "denied"),
    ],
)
def test_approve_decides(approve, result):
    agent, paid = desk()
    seen = list(
        agent.stream("Pay.", provider=scripted(call("pay", amount=5), "ok"), approve=approve)
    )
    assert result in seen[-1].session.chunk_table[2].text and len(paid) == (result == "Paid.")
    kinds = [events.ApprovalRequested, events.ToolCallStarted, events.ToolCallFinished]
    assert [type(event) for event in seen[:3]] == kinds


@pytest.mark.parametrize("approve", [lambda a: None, lambda a: 1, lambda a: 1 / 0, True])
def test_anything_but_a_verdict_stops_the_run(approve):
    agent, paid = desk()
    with pytest.raises(rath.ConfigError, match="approve="):
        agent.run("Pay.", provider=scripted(call("pay"), "ok"), approve=approve)
    assert not paid


@pytest.mark.parametrize(
    "predicate",
    [
        lambda amount: amount > 100,
        lambda ctx, args: args["amount"] > ctx.deps,
        lambda **all: all["amount"] > 100,
    ],
)
def test_a_predicate_sees_validated_arguments_and_defaults(predicate):
    agent, paid = desk(predicate)
    with pytest.raises(rath.ApprovalRequired, match="approve=") as caught:
        agent.run("Pay.", provider=scripted([call("pay"), call("pay", amount="5")]), deps=100)
    assert paid == [5] and [a.arguments for a in caught.value.approvals] == [{"amount": "500"}]
    assert [chunk.kind for chunk in caught.value.session.chunk_table].count("tool") == 2


def test_a_broken_predicate_runs_nothing():
    with pytest.raises(rath.ConfigError, match=r"'total'.*amount"):
        desk(lambda total: True)
    agent, paid = desk(lambda amount: amount / 0)
    agent.run("Pay.", provider=scripted(call("pay"), "ok"))
    assert not paid


@pytest.mark.parametrize("way", ["direct", "gather", "start", "stream", "unread"])
def test_a_wait_is_sticky(way):
    agent, paid = desk()

    class Careless(rath.Workflow):
        async def forward(self, session):
            try:
                if way == "unread":
                    await asyncio.to_thread(agent.start(session)._pending.outcome.exception)
                    return session
                if way == "gather":
                    await asyncio.gather(agent.arun(session), return_exceptions=True)
                elif way == "stream":
                    [event async for event in agent.stream(session)]
                else:
                    await (agent.start if way == "start" else agent.arun)(session)
            except Exception:
                pass
            try:
                rath.step(paid.append, "fallback")
            except Exception:
                return session

    with pytest.raises(rath.ApprovalRequired):
        Careless().run("Pay.", provider=scripted(call("pay")))
    assert not paid


def test_a_yes_in_words_is_not_taken_for_a_denial():
    agent = rath.Agent(tools=[rath.tool(lambda: "Paid.", name="pay", approval=True)])
    with pytest.raises(rath.ConfigError, match="True to grant"):
        agent.run("Pay.", provider=scripted(call("pay")), approve=lambda approval: "Yes")
