"""A finished step never runs again, whatever a deploy changed."""

import asyncio
import contextlib
import contextvars
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import rath
from rath import Agent, Runner
from rath.testing import call, scripted
from tests.support.shop import Shop, following, grants, workflow


def gathered(*jobs):
    async def forward(session):
        ends = await asyncio.gather(*(flow.arun(text) for flow, text in jobs))
        return session.merge(*ends)

    return workflow(forward)


def threaded(*jobs, workers=4):
    def forward(session):
        with ThreadPoolExecutor(workers) as pool:
            ends = [pool.submit(contextvars.copy_context().run, f.run, text) for f, text in jobs]
        return session.merge(*(end.result() for end in ends))

    return workflow(forward)


def in_turn(*flows):
    def forward(session):
        for flow in flows:
            session = flow.run(session)
        return session

    return workflow(forward)


def with_ship(shop, ship):
    return shop.agent(tools=[shop.tool("charge_orders"), *ship])


def needs_more(address: str) -> None: ...
def has_more(express: bool = True) -> None: ...


def ship_as(fn):
    return [rath.tool(fn, name="ship_orders", approval=True)]


def delegating(flow):
    return Agent(
        tools=[flow.as_tool(name="aide")], provider=following(call("aide", input="x"), "ok")
    )


def deploys(shop):
    """The code before and after."""
    a, b, c, idle = shop.agent("a"), shop.agent("b"), shop.agent("c"), rath.Compact()
    orders, eager = shop.agent(), shop.agent("eager", waits=False)
    off = shop.tool("ship_orders", approval=True, enabled=lambda ctx: False)
    cases = {
        "idle workflow added": (in_turn(a), in_turn(idle, a)),
        "idle workflow removed": (in_turn(idle, a), in_turn(a)),
        "idle workflow added in a delegate": (delegating(in_turn(a)), delegating(in_turn(idle, a))),
        "delegate renamed": (delegating(a), Agent(tools=[a.as_tool()], provider=scripted())),
        "agent added in front": (in_turn(idle, a), in_turn(eager, a)),
        "waiting agent removed": (in_turn(eager, a), in_turn(eager)),
        "waiting agent replaced by nothing": (in_turn(a), in_turn()),
        "parallel branch removed": (rath.Parallel([a, b]), rath.Parallel([a])),
        "parallel branches swapped": (rath.Parallel([a, b]), rath.Parallel([b, a])),
        "tool renamed": (orders, with_ship(shop, [shop.tool("send", approval=True)])),
        "tool disabled": (orders, with_ship(shop, [off])),
        "tool needs a new parameter": (orders, with_ship(shop, ship_as(needs_more))),
        "tool has a new default": (orders, with_ship(shop, ship_as(has_more))),
        "sibling's tool renamed": (
            rath.Parallel([a, orders]),
            rath.Parallel([a, with_ship(shop, [])]),
        ),
    }
    for name, way in (("task", gathered), ("thread", threaded)):
        old = way((a, "x"), (b, "y"))
        cases[f"{name} has another input"] = old, way((a, "x"), (b, "z"))
        cases[f"{name} has another name"] = old, way((a, "x"), (c, "y"))
        cases[f"{name} removed"] = old, way((a, "x"))
    return cases


@pytest.mark.parametrize("deploy", deploys(Shop()))
def test_a_change_diverges_before_any_new_step_and_the_old_code_finishes(store, shop, deploy):
    old, new = (Runner(flow, store=store) for flow in deploys(shop)[deploy])
    run = old.run("hi", id="a")
    before, journal = list(shop.effects), store.export_run("a")
    old.check("a")
    with pytest.raises(rath.DivergedError):
        new.check("a")
    assert store.get_run("a") == run
    with pytest.raises(rath.DivergedError):
        new.resume("a", grants(run))
    assert (shop.effects, store.export_run("a")) == (before, journal)
    assert store.get_run("a").session == run.session
    old.check("a")
    assert old.resume("a").status == "done"
    assert len(set(shop.effects)) == len(shop.effects) == len(before) + len(run.pending)


def test_what_comes_after_or_beside_the_record_may_change(store, shop):
    a, b, eager = shop.agent("a"), shop.agent("b"), shop.agent("eager", waits=False)
    for old, new in (
        (in_turn(a), in_turn(a, rath.Compact(), eager)),
        (gathered((b, "x")), gathered((shop.agent("new", waits=False), "y"), (b, "x"))),
    ):
        run = Runner(old, store=store).run("hi")
        Runner(new, store=store).check(run.id)
        assert Runner(new, store=store).resume(run.id, grants(run)).status == "done"
    assert len(set(shop.effects)) == len(shop.effects) == 8


@pytest.mark.parametrize("way", ["semaphore", "one thread", "lock in parallel"])
@pytest.mark.parametrize("logged", [False, True])
def test_branches_that_take_turns_resume_with_unchanged_code(store, shop, way, logged):
    class Log(rath.Middleware):
        def tool(self, call, ctx, call_next):
            rath.step(len, call.name)
            return call_next(call)

    agents = [shop.agent(name, middleware=[Log()] * logged) for name in "abc"]

    async def limited(session):
        turn = asyncio.Semaphore(1)

        async def one(agent):
            async with turn:
                return await agent.arun(session)

        return session.merge(*await asyncio.gather(*map(one, agents)))

    def locked(agent, lock=threading.Lock()):  # noqa: B008
        def forward(session):
            with lock:
                return agent.run(session)

        return workflow(forward, f"locked_{agent.name}")

    flow = {
        "semaphore": workflow(limited),
        "one thread": threaded(*[(agent, "x") for agent in agents], workers=1),
        "lock in parallel": rath.Parallel(map(locked, agents)),
    }[way]
    runner = Runner(flow, store=store)
    run = runner.run("hi")
    runner.check(run.id)
    while run.status == "waiting":
        run = runner.resume(run.id, grants(run))
    assert (run.status, len(set(shop.effects)), len(shop.effects)) == ("done", 6, 6)


def test_a_task_that_starts_late_is_waited_for_as_long_as_it_took(store, shop):
    async def late(session):
        await asyncio.sleep(0.9)
        return await shop.agent("late").arun(session)

    async def patient(session):
        both = shop.agent().arun(session), late(session)
        ends = await asyncio.gather(*both, return_exceptions=True)
        return session.merge(*(end for end in ends if isinstance(end, rath.Session)))

    runner = Runner(workflow(patient), store=store)
    run = runner.run("hi")
    assert len(run.pending) == 2
    assert runner.resume(run.id, grants(run)).status == "done" and len(shop.effects) == 4


@pytest.mark.parametrize("way", ["gather", "task group", "threads", "behind a busy branch"])
def test_a_branch_that_is_slower_on_the_resume_is_not_taken_for_gone(store, shop, way):
    quick, other = shop.agent("quick", waits=False), shop.agent("other", waits=False)
    flaky = Agent(provider=scripted(down_after(shop, 4), "ok"))

    async def slow(session):
        await asyncio.sleep(delay)
        return await other.arun(session)

    async def both(session):
        return await flaky.arun(await quick.arun(session))

    async def gather(session):
        return session.merge(*await asyncio.gather(both(session), slow(session)))

    async def group(session):
        async with asyncio.TaskGroup() as tasks:
            ends = [tasks.create_task(work(session)) for work in (both, slow)]
        return session.merge(*(end.result() for end in ends))

    def threads(session):
        def slow_thread():
            time.sleep(delay)
            return other.run(session)

        with ThreadPoolExecutor() as pool:
            jobs = slow_thread, lambda: flaky.run(quick.run(session))
            ends = [pool.submit(contextvars.copy_context().run, job) for job in jobs]
        return session.merge(*(end.result() for end in ends))

    async def busy(session):
        await asyncio.sleep(delay)
        return (await asyncio.gather(other.arun(session)))[0]

    flow = {
        "gather": workflow(gather),
        "task group": workflow(group),
        "threads": workflow(threads),
        "behind a busy branch": rath.Parallel([workflow(both), workflow(busy, "busy")]),
    }[way]
    delay, runner = 0, Runner(flow, store=store)
    with pytest.raises((rath.ProviderError, ExceptionGroup)):
        runner.run("hi", id="a")
    delay = 2
    assert runner.resume("a").status == "done" and len(shop.effects) == 4


def down_after(shop, effects):
    async def reply(request):
        while len(shop.effects) < effects:
            await asyncio.sleep(0.01)
        await asyncio.sleep(0.2)
        return rath.ProviderError("Down.")

    return reply


def test_a_failed_step_is_tried_again_although_its_cleanup_was_recorded(store, shop):
    def forward(session):
        try:
            session = Agent(provider=model).run(session)
        except rath.ProviderError:
            rath.step(shop.effects.append, "alert")
            raise
        return shop.agent().run(session) if goes_on else session

    runner = Runner(workflow(forward), store=store)
    for goes_on in (False, True):
        shop.effects.clear()
        model = scripted(rath.ProviderError("x"), rath.ProviderError("y"), "ok")
        for _ in range(2):
            with pytest.raises(rath.ProviderError):
                runner.run("hi", id=str(goes_on))
        runner.check(str(goes_on))
        run = runner.resume(str(goes_on))
        assert runner.resume(run.id, grants(run)).status == "done"
        assert shop.effects == ["alert", *["charge_orders", "ship_orders"] * goes_on]


def test_a_delegate_that_is_renamed_after_a_failure_inside_it_does_not_start_over(store, shop):
    def boss(name):
        aide = shop.agent(provider=following(call("charge_orders"), rath.ProviderError("x")))
        tool = rath.tool(aide.as_tool(name=name), on_error="raise")
        return Runner(Agent(tools=[tool], provider=following(call(name, input="x"))), store=store)

    with pytest.raises(rath.ProviderError):
        boss("billing").run("hi", id="a")
    for attempt in (boss("payments").check, boss("payments").resume):
        with pytest.raises(rath.DivergedError):
            attempt("a")
    assert shop.effects == ["charge_orders"]


def test_a_step_that_timed_out_times_out_again(store, shop):
    async def hang(request):
        shop.effects.append("asked")
        await asyncio.sleep(20)

    async def forward(session):
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(0.2):
                await Agent(provider=scripted(hang)).arun(session)
        return await shop.agent().arun(session)

    runner = Runner(workflow(forward), store=store)
    run = runner.run("hi")
    assert runner.resume(run.id, grants(run)).status == "done"
    assert shop.effects == ["asked", "charge_orders", "ship_orders"]


def test_a_tool_whose_own_agent_waits_is_entered_again_but_not_by_a_check(store, shop):
    def errand() -> str:
        entered.append(time.time())
        return shop.agent().run("x").text

    entered, boss = [], Agent(tools=[errand], provider=following(call("errand"), "ok"))
    runner = Runner(rath.Parallel([boss, shop.agent("b")]), store=store)
    run = runner.run("hi")
    runner.check(run.id)
    assert len(entered) == 1
    assert runner.resume(run.id, grants(run)).status == "done" and len(shop.effects) == 4


def test_a_check_needs_no_provider_and_names_a_forward_that_now_fails(store, shop):
    agent = shop.agent(provider=None)
    model = following(call("charge_orders"), call("ship_orders"))
    Runner(in_turn(agent), store=store, provider=model).run("hi", id="a")
    Runner(in_turn(agent), store=store).check("a")
    with pytest.raises(rath.DivergedError, match="ZeroDivisionError"):
        Runner(workflow(lambda session: 1 / 0), store=store).check("a")
    store.cancel_run("a")
    Runner(in_turn(), store=store).check("a")


def test_denying_a_delegate_that_had_begun_withdraws_what_it_was_waiting_for(store, shop):
    aide = rath.tool(shop.agent().as_tool(), approval=True)
    runner = Runner(
        Agent(tools=[aide], provider=following(call("orders", input="x"), "ok")), store=store
    )
    run = runner.resume("a", grants(runner.run("hi", id="a")))
    [again] = runner.resume("a", grants(run)).pending
    assert runner.resume("a", {again.id: False}).status == "done"
    assert shop.effects == ["charge_orders"]


def test_a_process_that_stalls_does_not_take_a_slow_branch_for_gone(store, shop):
    async def forward(session):
        async def later():
            for _ in range(3):
                await asyncio.sleep(0.002)
                time.sleep(stall)
            return await shop.agent("b").arun(session)

        ends = await asyncio.gather(shop.agent("a").arun(session), later(), return_exceptions=True)
        return session.merge(*(end for end in ends if isinstance(end, rath.Session)))

    stall, runner = 0, Runner(workflow(forward), store=store)
    run = runner.run("hi")
    stall = 0.5
    assert runner.resume(run.id, grants(run)).status == "done"
