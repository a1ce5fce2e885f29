import asyncio
import datetime

import pytest

import rath
from rath import Agent, Runner
from rath.errors import ToolError
from rath.events import ToolCallFinished
from rath.testing import call
from tests.support.shop import following, grants


def calling(fn, **options):
    model = following(call("outer"), lambda request: request.messages[-1].content)
    return Agent(tools=[rath.tool(fn, name="outer", **options)], provider=model)


class Seen(rath.Middleware):
    def __init__(self):
        self.calls = []

    async def tool(self, call, ctx, call_next):
        self.calls.append((call.name, ctx.caller))
        return await call_next(call)


def test_an_inner_call_passes_middleware_and_shows_in_events_and_the_trace():
    def day(offset: int) -> dict:
        return {"day": datetime.date(2030, 1, offset)}

    def outer(ctx: rath.Context) -> str:
        return repr(ctx.call(day, offset=2))

    *events, done = calling(outer).stream("Go.", middleware=[seen := Seen()])
    assert done.session.text == "{'day': '2030-01-02'}"
    assert seen.calls == [("outer", None), ("day", "outer")]
    assert [e.name for e in events if isinstance(e, ToolCallFinished)] == ["day", "outer"]
    inner, own = (step for step in done.trace if step.kind == "tool")
    assert (inner.name, inner.detail["caller"]) == ("day", own.detail["call_id"])


@pytest.mark.parametrize("layers", [[], [Seen()]], ids=["bare", "under middleware"])
def test_parallel_inner_calls_wait_together_and_the_outer_grant_holds(store, shop, layers):
    charge, ship, bill = (shop.tool(n, approval=n != "charge") for n in ("charge", "ship", "bill"))

    async def outer(ctx: rath.Context) -> list:
        return [await ctx.acall(charge), *await asyncio.gather(ctx.acall(ship), ctx.acall(bill))]

    runner = Runner(calling(outer, approval=True), store=store, middleware=layers)
    run = runner.resume("r", grants(runner.run("Go.", id="r")))
    assert sorted(approval.name for approval in run.pending) == ["bill", "ship"]
    for approval in run.pending:
        run = runner.resume("r", {approval.id: True})
    assert run.session.text == '["charge is done.","ship is done.","bill is done."]'
    assert sorted(shop.effects) == sorted(a.label for a in run.session.artifacts)
    assert len(shop.effects) == len(set(shop.keys)) == 3


def test_a_failure_and_a_denial_are_told_apart(shop):
    def outer(ctx: rath.Context) -> str:
        with pytest.raises(ToolError, match="ZeroDivisionError") as failure:
            ctx.call(rath.tool(lambda: 1 / 0, name="broken"))
        with pytest.raises(ToolError, match="Not today") as denial:
            ctx.call(shop.tool("ship", approval=True))
        assert (failure.value.denied, denial.value.denied) == (False, True)
        raise denial.value

    session = calling(outer).run("Go.", approve=lambda approval: "Not today.")
    assert session.text == '{"error":"The call was denied, and did not run. Not today."}'
    assert session.chunk_table[2].finish_reason is None


def test_a_tool_that_calls_itself_is_stopped():
    async def outer(ctx: rath.Context) -> str:
        return await ctx.acall(outer)

    assert "Does 'outer' call itself?" in calling(outer).run("Go.").text


def test_middleware_cannot_make_calls_that_it_would_see_again(shop):
    class Calls(rath.Middleware):
        def tool(self, call, ctx, call_next):
            return ctx.call(shop.tool("ship"))

    with pytest.raises(rath.ConfigError, match="given to a tool"):
        calling(lambda: 1).run("Go.", middleware=[Calls()])
