"""Two parallel agents that each ask a question, and one that also needs an approval.

A third keeps the process busy until the file `go` exists, so that it can be killed mid-run.
"""

import asyncio

import rath
from rath.testing import call
from tests.support.shop import following
from tests.support.temporal_app import began, make_deps, steps

__all__ = ["desk", "make_deps", "strict"]


@rath.tool
def cancel_order(ctx: rath.Context) -> str:
    order = ctx.ask("Which order?", int)
    began(ctx.deps, f"cancel-{order}")
    return "Cancelled."


@rath.tool
async def redirect(ctx: rath.Context) -> str:
    began(ctx.deps, f"redirect-{await ctx.aask('Which town?')}")
    return "Redirected."


@rath.tool(approval=True)
def refund(amount: int, ctx: rath.Context) -> str:
    began(ctx.deps, f"refund-{amount}")
    return "Refunded."


@rath.tool
def look_up(ctx: rath.Context) -> str:
    began(ctx.deps, "look-up")
    return "Found."


@rath.tool
async def linger(ctx: rath.Context) -> str:
    while not (ctx.deps / "go").exists():
        await asyncio.sleep(0.02)
    return "Over."


def _agent(name, tools, *calls):
    return rath.Agent(name=name, tools=tools, provider=following(*calls, "Done.", author=name))


desk = rath.Parallel(
    [
        _agent("orders", [look_up, cancel_order], call("look_up"), call("cancel_order")),
        _agent("post", [redirect, refund], [call("redirect"), call("refund", amount=250)]),
        _agent("slow", [linger], call("linger")),
    ],
    name="desk",
)


class _Block(rath.Middleware):
    def model(self, request, ctx, call_next):
        raise rath.GuardError("We cannot help with that.")


strict = rath.Agent(name="strict", provider=following("Never sent."), middleware=[_Block()])

EFFECTS = ["cancel-7", "look-up", "redirect-Leeds", "refund-120"]


def verdict_for(asked):
    if isinstance(asked, rath.Approval):
        return rath.Grant(amount=120)
    return rath.Answer({"Which order?": 7, "Which town?": "Leeds"}[asked.text])


def effects(folder):
    return sorted(step for step, _, _ in steps(folder))
