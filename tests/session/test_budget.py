import asyncio
import contextlib

import attrs
import pytest

import rath
from rath import Agent, Budget, Usage
from rath.llm import ToolCall
from rath.testing import call, scripted
from tests.support.replies import Hang, reply


def noop() -> None:
    pass


agent = Agent(name="inner", tools=[noop])
CALLING = reply(tool_calls=[ToolCall("", "noop")])  # 5 tokens


@pytest.mark.parametrize(
    ("budget", "made"), [(Budget(requests=2), 2), (Budget(tokens=11), 3), (Budget(requests=0), 0)]
)
def test_a_spent_budget_stops_the_next_request(budget, made):
    model = scripted(*[CALLING] * 5)
    with pytest.raises(rath.LimitError, match="budget is spent") as caught:
        agent.run("hi", provider=model, budget=budget)
    assert len(model.client.requests) == made
    assert len(caught.value.session.chunk_table) == 1 + 2 * made


def test_it_counts_across_branches_tools_and_routers_and_cannot_be_caught():
    def swallow(input: str) -> str:
        with contextlib.suppress(Exception):
            agent.run(input)
        return "fine"

    desk = rath.Router([Agent(tools=[swallow])])
    model = scripted("0", call("swallow", input="x"), CALLING, "never")
    with pytest.raises(rath.LimitError):
        desk.run("hi", provider=model, budget=Budget(requests=3))
    assert len(model.client.requests) == 3
    model = scripted(*"abc")
    with pytest.raises(rath.LimitError):
        rath.Parallel([Agent(name=name) for name in "abc"]).run(
            "hi", provider=model, budget=Budget(requests=2)
        )
    assert len(model.client.requests) == 2


def test_a_nested_runs_own_budget_ends_only_that_run():
    class Thrifty(rath.Workflow):
        def forward(self, session):
            with contextlib.suppress(rath.LimitError):
                agent.run(session, budget=Budget(requests=1))
            return agent.run(session)

    assert Thrifty().run("hi", provider=scripted(CALLING, "ok")).text == "ok"


def test_a_resumed_branch_cannot_spend_what_a_slower_sibling_has_spent():
    @rath.tool(approval=True)
    def pay() -> None:
        pass

    class Late(rath.Workflow):
        async def forward(self, session):
            if resuming:
                await asyncio.Event().wait()  # It never reads its part of the journal.
            return await Agent(provider=scripted("Done.")).arun(session)

    model, resuming = scripted(call("pay"), "Paid."), False
    both = rath.Parallel([Agent(tools=[pay], provider=model), Late()])
    with rath.open_store(":memory:") as store:
        runner = rath.Runner(both, store=store)
        run = runner.run("hi", budget=Budget(requests=2, seconds=20))
        resuming = True
        with pytest.raises(rath.LimitError, match="requests reached 2 of 2"):
            runner.resume(run.id, {run.pending[0].id: True})
    assert len(model.client.requests) == 1


def test_seconds_stop_a_request_that_hangs():
    hang = Hang()
    with pytest.raises(rath.LimitError, match="seconds") as caught:
        agent.run("hi", provider=scripted(hang), budget=Budget(seconds=0.05))
    assert hang.cancelled.is_set() and caught.value.session.chunk_table[0].text == "hi"


def test_a_cost_budget_needs_a_price():
    model = scripted(*[attrs.evolve(CALLING, usage=Usage(1_000_000, 0))] * 3)
    with pytest.raises(rath.ConfigError, match="price"):
        agent.run(
            "hi", provider=rath.Provider("homemade", client=model.client), budget=Budget(cost=3)
        )
    assert not model.client.requests
    with pytest.raises(rath.LimitError, match="cost reached 5 of 3"):
        agent.run(
            "hi", provider=rath.Provider("gpt-4o", client=model.client), budget=Budget(cost=3)
        )


def test_unknown_usage_is_not_free():
    model = scripted(attrs.evolve(CALLING, usage=Usage(None, None)), "ok")
    with pytest.raises(rath.LimitError, match="without its usage"):
        agent.run("hi", provider=model, budget=Budget(tokens=100))


def test_a_bad_budget_is_refused():
    with pytest.raises(rath.ConfigError, match="tokens"):
        Budget(tokens=-1)
    with pytest.raises(rath.ConfigError, match="Budget"):
        agent.run("hi", budget=100)
