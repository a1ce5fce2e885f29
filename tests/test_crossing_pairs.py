"""Features that meet in ways that the random trees do not reach."""

import asyncio
import queue
import threading
import time

import pytest

import rath
from rath.events import Retrying
from rath.llm import RathLLMChatResponse, RathLLMChoice, RathLLMMessage, ToolCall, Usage
from rath.testing import call, replay, scripted
from tests.support.responses_server import ResponsesServer
from tests.support.trees import Typed


@pytest.fixture
def store():
    with rath.open_store(":memory:") as store:
        yield store


@rath.tool(approval=True)
def pay() -> str:
    return "Paid."


def workflow(forward, name="flow"):
    return type(name, (rath.Workflow,), {"forward": staticmethod(forward)})()


def payer():
    return rath.Agent(name="payer", tools=[pay], provider=scripted(call("pay"), "Settled."))


def granted(runner, run):
    return runner.resume(run.id, {run.pending[0].id: True})


def reply(text, finish="stop", **more):
    choice = RathLLMChoice(RathLLMMessage("assistant", text), finish, **more)
    return RathLLMChatResponse(choice, Usage(1, 1))


async def never(request):
    await asyncio.sleep(60)


@pytest.mark.parametrize("unusable", [reply("The user", "length"), " "])
def test_a_resume_asks_again_for_a_summary_that_was_unusable(store, unusable):
    runner = rath.Runner(rath.Compact(10, provider=scripted(unusable, "Short.")), store=store)
    with pytest.raises((rath.IncompleteError, rath.OutputError)):
        runner.run(rath.Session().user("word " * 50).assistant("Yes.").user("And?"), id="a")
    assert runner.resume("a").session.chunk_table[-1].text == "Short."


@pytest.mark.parametrize("replies", [["no"] * 3, [rath.ProviderError("Down.")]])
def test_a_failure_that_became_a_tools_result_stays_recorded_through_a_wait(store, replies):
    child = rath.Agent(name="child", output=Typed, provider=scripted(*replies))
    model = scripted([call("child", input="Hi"), call("pay")], "Done.")
    boss = rath.Agent(tools=[child, pay], provider=model)
    runner = rath.Runner(boss, store=store)
    run = granted(runner, runner.run("Go."))
    assert sum(step.kind == "request" for step in run.trace) == 2 + len(replies)
    with replay(run):
        assert boss.run("Go.") == run.session


def test_a_resume_does_not_report_an_earlier_attempts_invalid_answer(store):
    typed = rath.Agent(output=Typed, provider=scripted("no", '{"mark": 1}'))
    second = payer()
    flow = workflow(lambda session: second.run(typed.run(session)))
    runner = rath.Runner(flow, store=store)
    first = list(runner.stream("Go.", id="a"))
    later = list(runner.stream_resume("a", {first[-1].run.pending[0].id: True}))
    with replay(store.get_run("a")):
        again = list(flow.stream("Go."))
    retries = [sum(isinstance(e, Retrying) for e in events) for events in (first, later, again)]
    assert retries == [1, 0, 1]


@pytest.mark.parametrize("budget", [None, rath.Budget(requests=2)])
def test_a_typed_answer_is_mended_across_attempts_and_all_of_it_is_counted(store, budget):
    invalid = ["no"] * (2 if budget else 3)
    agent = rath.Agent(output=Typed, provider=scripted(*invalid, '{"mark": 1}'))
    runner = rath.Runner(agent, store=store)
    with pytest.raises(rath.LimitError if budget else rath.OutputError):
        runner.run("Go.", id="a", budget=budget)
    run = runner.resume("a", budget=rath.Budget(requests=3))
    assert (run.session.parse(Typed), run.session.usage) == (Typed(1), run.trace.usage)
    with replay(run):
        assert agent.run("Go.") == run.session


def test_a_replay_keeps_the_models_confidence(store):
    model = scripted(reply("0", logprobs=(("0", -0.1),)))
    router = rath.Router([rath.Agent(name="a"), rath.Agent(name="b")], provider=model)
    flow = workflow(lambda session: session.assistant(str(router.select(session).confidence)))
    run = rath.Runner(flow, store=store).run("Go.")
    assert run.session.text.startswith("0.90")
    with replay(run):
        assert flow.run("Go.") == run.session


def test_branches_that_spend_one_budget_each_keep_their_work():
    both = asyncio.Barrier(2)

    def branch(name):
        agent = rath.Agent(name=name, provider=scripted(name))

        async def forward(session):
            session = await agent.arun(session)
            await both.wait()
            try:
                return await agent.arun(session)
            finally:
                await both.wait()

        return workflow(forward, name)

    with pytest.raises(rath.LimitError) as spent:
        rath.Parallel([branch("a"), branch("b")]).run("Go.", budget=rath.Budget(requests=2))
    assert [answer.text for answer in spent.value.session.answers] == ["a", "b"]


@pytest.mark.parametrize("rival", ["clock", "failure"])
def test_a_race_holds_inside_a_step(store, rival):
    slow, second = rath.Agent(name="slow", provider=scripted(never, "Late.")), payer()
    down = rath.Agent(name="down", provider=scripted(rath.ProviderError("Down.")))

    def race(session) -> str:
        try:
            if rival == "clock":
                return slow.run(session, budget=rath.Budget(seconds=0.1)).text
            return rath.Parallel([slow, down]).run(session).text
        except (rath.LimitError, rath.ProviderError):
            return "Never mind."

    flow = workflow(lambda session: second.run(session.user(rath.step(race, session))))
    runner = rath.Runner(flow, store=store)
    run = granted(runner, runner.run("Go."))
    assert (run.session.user_text, run.session.text) == ("Never mind.", "Settled.")
    with replay(run):
        assert flow.run("Go.") == run.session


def test_a_wait_for_approval_spends_no_seconds(store):
    runner = rath.Runner(payer(), store=store)
    began = time.monotonic()
    waiting = runner.run("Go.", budget=rath.Budget(seconds=60))
    time.sleep(pause := 0.1)
    run = granted(runner, waiting)
    assert 0 < waiting.seconds < run.seconds <= time.monotonic() - began - pause
    assert run.session.text == "Settled."


def test_a_resume_counts_the_seconds_of_earlier_attempts(store):
    runner = rath.Runner(payer(), store=store)
    waiting = runner.run("Go.")
    limit = waiting.seconds / 2
    with pytest.raises(rath.LimitError, match=f"reached {waiting.seconds:g} of {limit:g}"):
        runner.resume(waiting.id, budget=rath.Budget(seconds=limit))


@pytest.mark.parametrize("asked", ["Go.", rath.Session()])
def test_a_resume_with_no_seconds_left_keeps_the_stored_session(store, asked):
    agent = payer()
    runner = rath.Runner(workflow(lambda _: agent.run("Pay.")), store=store)
    waiting = runner.run(asked)
    with pytest.raises(rath.LimitError, match="seconds"):
        runner.resume(waiting.id, budget=rath.Budget(seconds=0))
    failed = store.get_run(waiting.id)
    assert (failed.status, failed.session) == ("failed", waiting.session)


@pytest.mark.parametrize("how", ["cancel", "close"])
def test_stopping_a_run_reaches_what_its_tools_started(how):
    asked, stopped = threading.Event(), threading.Event()

    async def hang(request):
        asked.set()
        try:
            await never(request)
        finally:
            stopped.set()

    inner = rath.Agent(name="inner", provider=scripted(hang))
    child = workflow(lambda session: inner.start(session), "child")
    boss = rath.Agent(tools=[child], provider=scripted(call("child", input="Hi")))
    if how == "cancel":
        pending = boss.start("Go.")
        assert asked.wait(10)
        pending.cancel()
        with pytest.raises(rath.RunError, match="cancelled") as error:
            pending.synchronize()
        assert [c.kind for c in error.value.session.chunk_table] == ["user", "assistant", "tool"]
    else:
        with boss.stream("Go.") as events:
            next(events)
            assert asked.wait(10)
    assert stopped.is_set()


def test_a_delegate_that_timed_out_replays(store):
    child = rath.Agent(name="child", provider=scripted(call("unknown"), never))
    hurried = rath.tool(child.as_tool(), timeout=0.3)
    boss = rath.Agent(tools=[hurried], provider=scripted(call("child", input="Hi"), "Done."))
    run = rath.Runner(boss, store=store).run("Go.")
    with replay(run):
        assert boss.run("Go.") == run.session


def test_a_wait_inside_a_delegate_holds_the_callers_session_when_a_sibling_fails():
    waiting = asyncio.Event()

    @rath.tool(on_error="raise")
    async def broken() -> str:
        await waiting.wait()
        await asyncio.sleep(0.02)
        raise rath.RunError("Broken.")

    paying = scripted(lambda _: waiting.set() or call("pay"))
    child = rath.Agent(name="child", tools=[pay], provider=paying)
    model = scripted([call("child", input="Inner."), call("broken")])
    with pytest.raises(rath.RunError) as error:
        rath.Agent(tools=[child, broken], provider=model).run("Go.")
    assert error.value.session.user_text == "Go."


def test_a_delegate_that_needed_approval_replays(store):
    child = rath.Agent(name="child", provider=scripted("Here."))
    guarded = rath.tool(child.as_tool(), approval=True)
    boss = rath.Agent(tools=[guarded], provider=scripted(call("child", input="Hi"), "Done."))
    runner = rath.Runner(boss, store=store)
    run = granted(runner, runner.run("Go."))
    with replay(run):
        assert boss.run("Go.") == run.session
        child.instructions = "Be brief."
        with pytest.raises(rath.DivergedError, match="Be brief"):
            boss.run("Go.")


def test_a_response_id_that_expired_during_a_wait_is_replaced_by_the_history(store):
    replies = iter([[ToolCall("call_1", "pay", "{}")], ["Settled."]])
    with ResponsesServer(lambda body: next(replies)) as server:
        runner = rath.Runner(rath.Agent(tools=[pay], provider=server.provider()), store=store)
        run = runner.run("Go.")
        server.expire()
        assert granted(runner, run).session.text == "Settled."
    assert ["previous_response_id" in body for body in server.requests] == [False, True, False]


def test_a_forward_that_was_cancelled_starts_nothing_in_the_background():
    began, cancelled, started = threading.Event(), threading.Event(), queue.SimpleQueue()
    model = scripted("Too late.")

    def forward(session):
        began.set()
        assert cancelled.wait(10)
        started.put(late := rath.Agent(provider=model).start(session))
        return late

    pending = workflow(forward, "slow").start("Go.")
    assert began.wait(10)
    pending.cancel()
    with pytest.raises(rath.RunError, match="cancelled"):
        pending.synchronize()
    cancelled.set()
    with pytest.raises(rath.RunError, match="cancelled"):
        started.get(timeout=10).synchronize()
    assert model.client.requests == []
