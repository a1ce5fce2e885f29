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


class Queue:
    """One reply calls `look`, which fails, and then pays four orders, which each need a person."""

    def __init__(self, store, way="approval"):
        self.store, self.way, self.is_resumed = store, way, False
        self.running, self.most, self.paid, self.stop_at = 0, 0, [], None

    async def pay(self, order: int) -> str:
        """Pay."""
        self.running += 1
        self.most = max(self.most, self.running)
        await asyncio.sleep(0.05)  # Longer than `look` takes to fail again.
        self.running -= 1
        self.paid.append(order)
        if order == self.stop_at:
            raise rath.StopRun("Enough.")
        return "Paid."

    async def ask_and_pay(self, order: int, ctx: rath.Context[None]) -> str:
        """Pay."""
        await ctx.aask("Pay?", bool)
        return await self.pay(order)

    async def look(self) -> str:
        """Look."""
        while not self.is_resumed and len(self.store.get_run("a").pending) < 4:
            await asyncio.sleep(0.05)
        raise LookupError("Refused.")

    def runner(self, limit):
        def clerk(request):
            last = request.messages[-1]
            return "Paid." if last.role == "tool" else call("pay", order=int(last.content))

        pay = rath.tool(self.pay, approval=True)
        calls = [call("pay", order=order) for order in range(4)]
        if self.way == "question":
            pay = rath.tool(self.ask_and_pay, name="pay")
        elif self.way == "workflow":
            pay = rath.Agent(tools=[pay], provider=scripted(*[clerk] * 8)).as_tool(name="pay")
            calls = [call("pay", input=str(order)) for order in range(4)]
        tools = [pay, rath.tool(self.look, on_error="raise")]
        model = scripted([call("look"), *calls])
        desk = rath.Agent(tools=tools, provider=model, max_parallel_calls=limit)

        async def forward(session):
            try:
                return await desk.arun(session)
            except LookupError as error:
                return await rath.Agent(provider=scripted("Sorry.")).arun(error.session)

        return rath.Runner(Flow(forward), store=self.store)

    def grant_all(self, limit):
        run = self.runner(2).run("Pay.", id="a")
        self.is_resumed = True
        yes = rath.Answer(True) if self.way == "question" else True
        return self.runner(limit).resume("a", {pause.id: yes for pause in run.pending})


@pytest.mark.parametrize("way", ["approval", "question", "workflow"])
@pytest.mark.parametrize("limit", [1, 2])
def test_calls_that_waited_and_now_queue_for_a_slot_finish_too(limit, way, store):
    queue = Queue(store, way)
    run = queue.grant_all(limit)
    assert (run.status, run.session.text) == ("done", "Sorry.")
    assert (sorted(queue.paid), queue.most) == ([0, 1, 2, 3], limit)


def test_none_of_them_begins_once_the_run_is_stopped(store):
    queue = Queue(store)
    queue.stop_at = 1
    with pytest.raises(rath.StopRun):
        queue.grant_all(1)
    assert queue.paid == [0, 1]
