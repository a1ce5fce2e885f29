"""An inner run's own middleware, guard or budget ends it while another of its calls waits."""

import asyncio

import pytest

import rath
from rath.testing import call, replay, scripted

ERRORS = (LookupError, rath.GuardError, rath.LimitError)


class Refuse(rath.Middleware):
    async def tool(self, call, ctx, call_next):
        result = await call_next(call)
        if call.name == "look":
            raise LookupError("Refused.")
        return result


def block(text, ctx):
    if text == "Seen.":
        raise rath.GuardError("Blocked.")


CAUSES = {
    "middleware": lambda: {"middleware": [Refuse()]},
    "guard": lambda: {"middleware": [rath.Guard(tool_result=block)]},
    "budget": lambda: {"budget": rath.Budget(requests=1)},
}


class Desk:
    """An agent whose one reply calls `pay`, which needs approval, and `look`, which ends it."""

    def __init__(self, cause, store):
        self.paid, self.asked, self.options = 0, False, CAUSES[cause]()

        @rath.tool(approval=True)
        async def pay() -> str:
            """Pay."""
            await asyncio.sleep(0.02)  # Longer than `look` takes to fail again.
            self.paid += 1
            return "Paid."

        async def look() -> str:
            """Look."""
            while not self.asked:
                self.asked = bool(store.get_run("a").pending)
                await asyncio.sleep(0.05)
            if cause == "budget":  # Its request is one too many.
                await rath.Agent(provider=scripted("Never asked.")).arun("Look.")
            return "Seen."

        calls = scripted([call("pay"), call("look")])
        self.agent = rath.Agent(name="desk", tools=[pay, look], provider=calls)
        self.apology = rath.Agent(name="apology", provider=scripted("Sorry."))

    async def fail(self, session):
        return await self.agent.arun(session, **self.options)

    async def caught(self, session):
        try:
            return await self.fail(session)
        except ERRORS as error:
            return error.session


class Flow(rath.Workflow):
    def __init__(self, body):
        super().__init__()
        self.body = body

    async def forward(self, session):
        return await self.body(session)


async def in_forward(desk, session):
    return await desk.apology.arun(await desk.caught(session))


async def in_an_inner_forward(desk, session):
    return await desk.apology.arun(await Flow(desk.caught).arun(session))


async def in_a_task(desk, session):
    return await desk.apology.arun(await asyncio.create_task(desk.caught(session)))


async def in_a_tool(desk, session):
    async def delegate() -> str:
        """Delegate."""
        return (await desk.fail("Pay.")).text

    answer = lambda request: "Sorry." if request.messages[-1].role == "tool" else call("delegate")  # noqa: E731
    return await rath.Agent(tools=[delegate], provider=scripted(answer, answer)).arun(session)


@pytest.mark.parametrize("granted", [True, False])
@pytest.mark.parametrize("catch", [in_forward, in_an_inner_forward, in_a_task, in_a_tool])
@pytest.mark.parametrize("cause", ["middleware", "budget"])  # A guard's error ends the whole run.
def test_what_follows_the_caught_error_waits_for_the_verdict(cause, catch, granted, store):
    desk = Desk(cause, store)
    flow = Flow(lambda session: catch(desk, session))
    runner = rath.Runner(flow, store=store)
    run = runner.run("Pay.", id="a")
    [approval] = run.pending
    assert [step.kind for step in run.trace if step.path[-1] == "apology"] == []
    run = runner.resume("a", {approval.id: granted})
    assert (run.status, run.pending, run.session.text) == ("done", (), "Sorry.")
    assert desk.paid == granted
    with replay(run):
        assert flow.run("Pay.") == run.session


@pytest.mark.parametrize(("cause", "kind"), list(zip(CAUSES, ERRORS, strict=True)))
def test_an_uncaught_error_fails_the_run_instead_of_asking(cause, kind, store):
    desk = Desk(cause, store)
    with pytest.raises(kind):
        rath.Runner(Flow(Flow(desk.fail).arun), store=store).run("Pay.", id="a")
    assert store.get_run("a").status == "failed"
    assert desk.paid == 0


@pytest.mark.parametrize("limit", [1, 2])
def test_approved_calls_that_queue_for_a_slot_finish_too(limit, store):
    running, paid = set(), []

    @rath.tool(approval=True)
    async def pay(order: int) -> str:
        """Pay."""
        running.add(order)
        await asyncio.sleep(0.05)  # Longer than `look` takes to fail again.
        paid.append((order, len(running) <= limit))
        running.remove(order)
        return "Paid."

    async def look() -> str:
        """Look."""
        while not resumed and len(store.get_run("a").pending) < 4:
            await asyncio.sleep(0.05)
        return "Seen."

    def runner(limit):
        calls = scripted([call("look"), *(call("pay", order=order) for order in range(4))])
        desk = rath.Agent(tools=[pay, look], provider=calls, max_parallel_calls=limit)

        async def forward(session):
            try:
                return await desk.arun(session, middleware=[Refuse()])
            except LookupError as error:
                return await rath.Agent(provider=scripted("Sorry.")).arun(error.session)

        return rath.Runner(Flow(forward), store=store)

    resumed = False
    run = runner(2).run("Pay.", id="a")
    resumed = True
    run = runner(limit).resume("a", {approval.id: True for approval in run.pending})
    assert (run.status, run.session.text) == ("done", "Sorry.")
    assert sorted(paid) == [(order, True) for order in range(4)]
