import asyncio
import contextlib
import dataclasses

import attrs
import pytest

import rath
from rath import Agent, Budget, Middleware, Runner, events
from rath.llm import RathLLMChatResponse, ToolCall
from rath.testing import call, override, replay, scripted
from tests.support.shop import following, grants, workflow


def on_model(method):
    return type("OnModel", (Middleware,), {"model": staticmethod(method)})()


def on_tool(method):
    return type("OnTool", (Middleware,), {"tool": staticmethod(method)})()


class Log(Middleware):
    def __init__(self, name="", seen=None):
        self.name, self.seen = name, [] if seen is None else seen

    async def model(self, request, ctx, call_next):
        self.seen.append(f"{self.name}model {'/'.join(ctx.path)}")
        return await call_next(request)

    def tool(self, call, ctx, call_next):
        self.seen.append(f"{self.name}tool {call.name}")
        return call_next(call)


def add(a: int, b: int) -> int:
    """Add."""
    return a + b


def results(session):
    return [chunk.text for chunk in session.chunk_table if chunk.kind == "tool"]


def shown_text(stream):
    text = ""
    for event in stream:
        if isinstance(event, events.Retrying | events.TextDelta):
            text = text + event.text if isinstance(event, events.TextDelta) else ""
    return text


def test_the_first_is_outermost_and_a_runs_is_outside_an_agents(store):
    seen = []
    a, b, c, d = (Log(f"{name} ", seen) for name in "abcd")
    agent = Agent(tools=[add], middleware=[d])
    runner = Runner(agent, store=store, middleware=[a])
    runner.run("hi", provider=scripted(call("add", a=1, b=2), "3"), middleware=[b, c])
    assert "".join(line[0] for line in seen) == "abcd" * 3


def test_it_sees_routers_summaries_delegates_and_blocking_forwards_but_an_agents_only_its_own():
    run_wide, own = Log(), Log()
    boss = Agent(name="boss", tools=[Agent(name="aide").as_tool()], middleware=[own])
    desk = workflow(lambda s: rath.Router([boss]).run(rath.Compact(10).run(s)))
    long = rath.Session().user("word " * 50).assistant("word " * 50).user("hi")
    model = scripted("Summary.", "0", call("aide", input="x"), "y", "z")
    desk.run(long, provider=model, middleware=[run_wide])
    boss_asks = "model flow/router/boss"
    inner = [boss_asks, "tool aide", f"{boss_asks}/aide", boss_asks]
    assert run_wide.seen == ["model flow/compact", "model flow/router", *inner]
    assert own.seen == [boss_asks, "tool aide", boss_asks]


def test_passing_through_changes_no_key_session_usage_or_trace(store, shop):
    def ran(id, middleware):
        boss = Agent(
            tools=[shop.agent().as_tool()], provider=following(call("orders", input="x"), "ok")
        )
        runner = Runner(boss, store=store, middleware=middleware)
        run = runner.resume(id, grants(runner.run("hi", id=id)))
        with replay(run):
            assert boss.run("hi", middleware=middleware) == run.session
        return run.session, run.session.usage, [(s.id, s.name, s.usage) for s in run.trace]

    assert ran("a", []) == ran("b", [Log(), Log()])


@pytest.mark.parametrize("before", [False, True])
def test_middleware_that_takes_steps_comes_and_goes_while_a_delegate_waits(store, shop, before):
    def audit(call, ctx, call_next):
        rath.step(shop.effects.append, f"audit {call.name}")
        return call_next(call)

    boss = Agent(
        tools=[shop.agent().as_tool()], provider=following(call("orders", input="x"), "ok")
    )
    old, new = ([on_tool(audit)] * wanted for wanted in (before, not before))
    run = Runner(boss, store=store, middleware=old).run("hi")
    runner = Runner(boss, store=store, middleware=new)
    runner.check(run.id)
    assert runner.resume(run.id, grants(run)).status == "done"
    assert len(set(shop.effects)) == len(shop.effects)
    assert [name for name in shop.effects if "audit" not in name] == [
        "charge_orders",
        "ship_orders",
    ]


def test_a_resume_does_not_run_it_again_for_a_recorded_step(store, shop):
    runner = Runner(shop.agent(), store=store, middleware=[log := Log()])
    run = runner.run("hi")
    log.seen.clear()
    runner.resume(run.id, grants(run))
    assert log.seen == ["tool ship_orders", "model orders"]


@pytest.mark.parametrize("hook", [on_model, on_tool])
@pytest.mark.parametrize("removed", [False, True])
def test_a_pause_after_the_real_call_does_not_repeat_it(store, shop, hook, removed):
    @dataclasses.dataclass
    class Receipt:
        total: int

    def book() -> Receipt:
        shop.effects.append("book")
        return Receipt(3)

    def review(argument, ctx, call_next):
        got.append(result := call_next(argument))
        if not getattr(result, "text", ""):  # Not for the final answer.
            shop.agent("review").run("Check it.")
        return result

    got, model = [], following(call("book"), "ok")
    agent = Agent(tools=[book], provider=model)
    runner = Runner(agent, store=store, middleware=[hook(review)])
    run = runner.run("hi")
    if removed:  # Its grant could never be used.
        with pytest.raises(rath.DivergedError, match="ship_review"):
            Runner(agent, store=store).resume(run.id, grants(run))
    assert runner.resume(run.id, grants(run)).session.text == "ok"
    assert sorted(shop.effects) == ["book", "charge_review", "ship_review"]
    assert len(model.client.requests) == 2 and type(got[0]) is type(got[1])


def test_only_what_it_returned_is_stored(store, tmp_path):
    def secret() -> str:
        return "card 4111"

    async def redact(request, ctx, call_next):
        response = await call_next(request, stream=False)
        return RathLLMChatResponse.from_text("[gone]") if response.text else response

    layers = [on_tool(lambda call, ctx, call_next: call_next(call)[:4]), on_model(redact)]
    runner = Runner(Agent(tools=[secret]), store=store, middleware=layers)
    seen = list(runner.stream("hi", provider=scripted(call("secret"), "It is 4111.")))
    assert (results(seen[-1].session), shown_text(seen)) == (["card"], "[gone]")
    assert seen[-1].usage == seen[-1].session.usage and seen[-1].usage.output_tokens == 4
    assert "4111" not in repr([getattr(event, "text", "") for event in seen])
    stored = b"".join(file.read_bytes() for file in tmp_path.iterdir())
    assert b"card 4111" not in stored and b"is 4111" not in stored


def test_streamed_text_that_is_replaced_or_asked_again_is_voided():
    def twice(request, ctx, call_next):
        call_next(request)
        return call_next(request)

    def replace(request, ctx, call_next):
        return RathLLMChatResponse.from_text(call_next(request).text.upper())

    for method, expected in ((twice, "c d"), (replace, "A B")):
        stream = Agent().stream(
            "hi", provider=scripted("a b", "c d"), middleware=[on_model(method)]
        )
        assert shown_text(stream) == expected
    seen = Agent().stream("hi", provider=scripted("a b"), middleware=[Log()])
    assert [e.text for e in seen if isinstance(e, events.TextDelta)] == ["a", " b"]


def test_usage_and_budgets_count_what_was_really_asked(store):
    def cached(request, ctx, call_next):
        return answer

    def judged(request, ctx, call_next):
        call_next(request)
        Agent(name="judge").run("Is it fine?")
        return call_next(request)

    answer = attrs.evolve(RathLLMChatResponse.from_text("hit"), usage=rath.Usage(9, 9))
    free = {"provider": scripted(), "budget": Budget(requests=0)}
    assert Agent().run("hi", middleware=[on_model(cached)], **free).usage.total_tokens == 0
    agent = Agent(middleware=[on_model(judged)])
    *seen, done = agent.stream("hi", provider=scripted("a", "yes", "b"), budget=Budget(requests=3))
    assert done.usage == done.session.usage and done.usage.output_tokens == 3
    assert shown_text(seen) == "b" and "yes" not in [getattr(e, "text", "") for e in seen]
    with pytest.raises(rath.LimitError):
        agent.run("hi", provider=scripted("a", "yes", "b"), budget=Budget(requests=2))


def test_a_test_override_also_replaces_the_provider_that_middleware_picks():
    def other(request, ctx, call_next):
        return call_next(attrs.evolve(request, provider="openai/other"))

    with override(scripted("ok")):
        assert Agent(middleware=[on_model(other)]).run("hi").text == "ok"


def test_a_tools_exception_passes_up_and_then_goes_to_the_model():
    def broken() -> None:
        raise KeyError("boom")

    async def watch(call, ctx, call_next):
        try:
            return await call_next(call)
        except Exception as error:
            seen.append((call.tool is not None, type(error).__name__))
            raise

    seen = []
    model = scripted(call("broken"), call("nope"), ToolCall("", "broken", '{"a'), "ok")
    session = Agent(tools=[broken]).run("hi", provider=model, middleware=[on_tool(watch)])
    assert seen == [(True, "KeyError"), (False, "Refused"), (True, "Refused")]
    assert "boom" in results(session)[0] and session.text == "ok"


@pytest.mark.parametrize("hook", [on_model, on_tool])
def test_its_own_exception_ends_the_run_that_was_given_it(store, shop, hook):
    def fail(argument, ctx, call_next):
        tries.append(1)
        raise KeyError("mine")

    def careless(session, middleware=()):
        with contextlib.suppress(KeyError):
            inner.run(session, middleware=middleware)
        return shop.agent().run(session)

    tries, inner = [], Agent(tools=[add], provider=following(call("add", a=1, b=2), "3"))
    with pytest.raises(KeyError, match="mine"):
        workflow(careless).run("hi", middleware=[hook(fail)])
    assert shop.effects == []
    runner = Runner(workflow(lambda session: careless(session, [hook(fail)])), store=store)
    run = runner.run("hi")
    assert runner.resume(run.id, grants(run)).status == "done" and len(tries) == 2


@pytest.mark.parametrize("error", [KeyError("bug"), rath.StopRun("Not that result.")], ids=repr)
def test_a_failure_after_the_tool_ran_does_not_run_it_again(store, shop, error):
    def fail(call, ctx, call_next):
        call_next(call)
        raise error

    agent = shop.agent(waits=False)
    with pytest.raises(type(error)):
        Runner(agent, store=store, middleware=[on_tool(fail)]).run("hi", id="a")
    assert "The tool ran" in results(store.get_run("a").session)[0]
    session = Runner(agent, store=store).resume("a").session
    assert shop.effects == ["charge_orders", "ship_orders"]
    assert ("withheld" if isinstance(error, rath.StopRun) else "is done") in results(session)[0]


def test_a_retry_keeps_the_idempotency_key_and_another_call_gets_its_own():
    def pay(amount: int, ctx: rath.Context[None]) -> None:
        keys.append(ctx.idempotency_key)

    def thrice(call, ctx, call_next):
        keys.append(ctx.idempotency_key)
        for each in (call, call, attrs.evolve(call, arguments={"amount": 2})):
            call_next(each)

    keys = []
    Agent(tools=[pay], middleware=[on_tool(thrice)]).run(
        "hi", provider=scripted(call("pay", amount=1), "ok")
    )
    assert keys[0] == keys[1] == keys[2] != keys[3]


def test_approval_is_asked_for_the_arguments_that_the_tool_really_gets(store):
    @rath.tool(approval=True)
    def pay(amount: int) -> str:
        paid.append(amount)
        return "Paid."

    def cap(call, ctx, call_next):
        return call_next(attrs.evolve(call, arguments={"amount": 100}))

    paid, agent = [], Agent(tools=[pay], provider=following(call("pay", amount=500), "ok"))
    first = Runner(agent, store=store).run("hi", id="a")
    runner = Runner(agent, store=store, middleware=[on_tool(cap)])
    second = runner.resume("a", grants(first))
    assert ([a.arguments for a in second.pending], paid) == ([{"amount": 100}], [])
    with pytest.raises(rath.ConfigError, match="withdrawn"):
        store.decide("a", grants(first))
    runner.check("a")
    run = runner.resume("a", grants(second))
    assert (run.status, paid) == ("done", [100])
    assert run.trace[1].detail["ran"] == {"name": "pay", "arguments": '{"amount":100}'}


def test_answering_in_place_of_a_granted_call_diverges(store, shop):
    run = Runner(shop.agent(), store=store).run("hi")
    stub = on_tool(lambda call, ctx, call_next: "Cached.")
    with pytest.raises(rath.DivergedError, match="granted call of 'ship_orders'"):
        Runner(shop.agent(), store=store, middleware=[stub]).resume(run.id, grants(run))
    assert Runner(shop.agent(), store=store).resume(run.id).status == "done"


async def forgets_to_await(request, ctx, call_next):
    return call_next(request)


@pytest.mark.parametrize(
    ("middleware", "message"),
    [
        (Log(), "takes a list"),
        ([Log], r"Write Log\(\)"),
        ([lambda: None], "instances of rath.Middleware"),
        ([Middleware()], "would do nothing"),
        ([on_model(lambda request, ctx, call_next: "text")], "from_text"),
        ([on_model(lambda request, ctx, call_next: call_next("text"))], "attrs.evolve"),
        ([on_model(forgets_to_await)], "await call_next"),
    ],
)
def test_mistakes_are_named(middleware, message):
    with pytest.raises(rath.ConfigError, match=message):
        Agent().run("hi", provider=scripted("ok"), middleware=middleware)


class Enough(rath.StopRun):
    pass


@pytest.mark.parametrize("source", ["tool", "task group", "middleware", "forward", "background"])
def test_stop_run_ends_the_whole_run_from_inside_as_tool_even_if_it_is_caught(source):
    def stop(*ignored):
        raise Enough("Enough.")

    async def grouped() -> None:
        async with asyncio.TaskGroup() as group:
            group.create_task(asyncio.to_thread(stop))

    def unread(session):
        workflow(stop).start(session)._pending.outcome.exception()
        return session.assistant("Fine.")

    inner = {
        "tool": Agent(tools=[rath.tool(lambda: stop(), name="t")], provider=scripted(call("t"))),
        "task group": Agent(tools=[grouped], provider=scripted(call("grouped"))),
        "middleware": Agent(middleware=[on_model(stop)], provider=scripted()),
        "forward": workflow(stop),
        "background": workflow(unread),
    }[source]
    model = scripted(call("inner", input="x"), "never")
    boss = Agent(tools=[inner.as_tool(name="inner")], provider=model)

    def careless(session):
        with contextlib.suppress(Exception):
            boss.run(session)
        return session.assistant("All is well.")

    with pytest.raises(Enough) as stopped:
        workflow(careless).run("hi")
    assert len(model.client.requests) == 1 and stopped.value.session.chunk_table[0].text == "hi"


def test_a_try_that_timed_out_is_not_made_again_once_a_later_one_has_succeeded(store):
    async def book() -> str:
        tries.append(1)
        await asyncio.sleep(20 if len(tries) == 1 else 0)
        return "Booked."

    async def patient(call, ctx, call_next):
        with contextlib.suppress(TimeoutError):
            return await asyncio.wait_for(call_next(call), 0.3)
        result = await call_next(call)
        rath.step(audit)
        return result

    def audit():
        if outages:
            raise outages.pop()

    tries, outages = [], [ConnectionError()]
    agent = Agent(
        tools=[book], middleware=[on_tool(patient)], provider=following(call("book"), "ok")
    )
    with pytest.raises(ConnectionError):
        Runner(agent, store=store).run("hi", id="a")
    assert results(Runner(agent, store=store).resume("a").session) == ["Booked."]
    assert len(tries) == 2


def test_the_call_that_removed_middleware_had_begun_goes_on(store, shop):
    def two(call, ctx, call_next):
        call_next(call)
        return call_next(attrs.evolve(call, name="ship_orders"))

    agent = shop.agent(provider=following(call("charge_orders"), "ok"))
    run = Runner(agent, store=store, middleware=[on_tool(two)]).run("hi")
    assert run.pending[0].warning is None
    Runner(agent, store=store).check(run.id)
    assert Runner(agent, store=store).resume(run.id, grants(run)).status == "done"
    assert shop.effects == ["charge_orders", "ship_orders"]


def test_of_two_requests_at_once_only_one_streams():
    async def slow(request):
        await asyncio.sleep(0.05)
        return "one one"

    async def hedge(request, ctx, call_next):
        return (await asyncio.gather(call_next(request), call_next(request)))[pick]

    for pick, expected in enumerate(["one one", "two two"]):  # noqa: B007
        agent = Agent(provider=scripted(slow, "two two"), middleware=[on_model(hedge)])
        assert shown_text(agent.stream("hi")) == expected


def test_a_session_says_that_the_tool_ran_when_middleware_fails_after_it(shop):
    def fail(call, ctx, call_next):
        call_next(call)
        raise KeyError("bug")

    with pytest.raises(KeyError) as caught:
        shop.agent().run("hi", middleware=[on_tool(fail)])
    assert "The tool ran" in results(caught.value.session)[0]


def forgets_to_return(call, ctx, call_next):
    call_next(call)


@pytest.mark.parametrize(
    ("layer", "message"),
    [
        (on_tool(forgets_to_return), "OnTool.tool returned None"),
        (on_tool(lambda call, ctx, call_next: None), "OnTool.tool returned None"),
        (type("Backup", (Log,), {"model": "gpt"})(), "attribute Backup.model hides"),
    ],
)
def test_a_slip_in_middleware_is_named_and_gives_the_model_no_result(layer, message):
    model = scripted(call("add", a=1, b=2), "Done.")
    with pytest.raises(rath.ConfigError, match=message):
        Agent(tools=[add]).run("Add.", provider=model, middleware=[layer])


@pytest.mark.parametrize("layer", [Log(), on_tool(lambda *_: rath.ToolResult(None))])
def test_middleware_can_pass_on_or_give_a_result_of_none(layer):
    agent = Agent(tools=[rath.tool(lambda: None, name="ring")], middleware=[layer])
    assert results(agent.run("Ring.", provider=scripted(call("ring"), "Done."))) == ["null"]
