"""A run's session and trace say what really happened."""

import asyncio
import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import rath
from rath import Agent, Runner, events
from rath.testing import call, scripted
from tests.support.processes import in_child
from tests.support.replies import Hang, reply
from tests.support.shop import following, grants, workflow


def die(request):
    os.kill(os.getpid(), signal.SIGKILL)


def results(session):
    return [chunk.text for chunk in session.chunk_table if chunk.kind == "tool"]


def labels(session):
    return [artifact.label for artifact in session.artifacts]


def test_after_a_crash_the_session_has_results_in_place_of_an_earlier_attempts_gaps(store, shop):
    agent = shop.agent(provider=following(call("charge_orders"), call("ship_orders"), die))
    runner = Runner(workflow(lambda session: agent.run(session)), store=store)
    run = runner.run("hi", id="a")
    assert in_child(runner.resume, "a", grants(run)) == -signal.SIGKILL
    for session in (store.get_run("a").session, runner.cancel("a").session):
        assert results(session) == ["charge_orders is done.", "ship_orders is done."]
        assert labels(session) == ["charge_orders", "ship_orders"]
    model = scripted("You were charged.")
    Agent(tools=agent.tools).run(session.user("And?"), provider=model)
    assert [m.role for m in model.client.requests[0].messages].count("tool") == 2


def test_a_delegate_that_was_cut_off_says_which_calls_it_had_made(store, shop):
    aide = shop.agent(provider=following(call("charge_orders"), die))
    boss = Agent(tools=[aide.as_tool()], provider=following(call("orders", input="x")))
    assert in_child(lambda: Runner(boss, store=store).run("hi", id="a")) == -signal.SIGKILL
    session = store.get_run("a").session
    [result] = results(session)
    assert "charge_orders is done." in result and labels(session) == ["charge_orders"]


@pytest.mark.parametrize("end", ["failure", "cancel"])
def test_calls_below_a_blocking_forward_are_kept_and_a_dropped_answer_is_not(store, shop, end):
    def forward(session):
        shop.agent(waits=False).run(session)
        if end == "failure":
            raise ValueError("The answer is not allowed.")
        store.cancel_run("a")
        return Agent(provider=scripted("never stored")).run(session)

    runner = Runner(workflow(forward), store=store)
    if end == "failure":
        with pytest.raises(ValueError):
            runner.run("hi", id="a")
    else:
        runner.run("hi", id="a")
    session = store.get_run("a").session
    assert (labels(session), session.text) == (["charge_orders", "ship_orders"], "")


def test_the_trace_shows_the_step_that_failed_with_its_retries_until_it_succeeds(store):
    down = rath.ProviderError("Overloaded.", status=503, retry_after=0)
    model = rath.Provider("m", client=scripted(down, down, down, "ok").client)
    runner = Runner(workflow(lambda s: Agent(name="inner").run(s)), store=store, provider=model)
    with pytest.raises(rath.ProviderError):
        runner.run("hi", id="a")
    [step] = store.get_run("a").trace
    assert (step.kind, step.status, step.path, step.retries) == (
        "request",
        "failed",
        ("flow", "inner"),
        2,
    )
    assert "Overloaded." in step.error and 0 < step.seconds < time.time() - step.started
    assert [(s.id, s.status) for s in runner.resume("a").trace] == [(step.id, "done")]


def test_a_reply_that_was_cut_shows_as_failed(store):
    with pytest.raises(rath.IncompleteError) as caught:
        Runner(Agent(), store=store, provider=scripted(reply("cu", "length"))).run("hi", id="a")
    for [step] in (caught.value.trace, store.get_run("a").trace):
        assert step.status == "failed" and "token limit" in step.error and step.usage.total_tokens


def test_the_trace_shows_the_step_that_waits(store, shop):
    step = Runner(shop.agent(), store=store).run("hi").trace[-1]
    assert (step.kind, step.name, step.status) == ("tool", "ship_orders", "waiting")


def test_the_trace_shows_the_step_that_hangs(store):
    runner = Runner(Agent(), store=store, provider=scripted(hang := Hang()))
    with ThreadPoolExecutor(1) as pool:
        live = pool.submit(runner.run, "hi", id="a")
        assert hang.asked.wait(20)
        while not (trace := store.get_run("a").trace):
            time.sleep(0.02)
        runner.cancel("a")
    assert (trace[0].status, trace[0].name, trace[0].seconds > 0) == ("running", "scripted", True)
    assert [step.status for step in live.result().trace] == ["interrupted"]


def test_events_carry_the_id_of_their_step(store, shop):
    desk = rath.Router([shop.agent(waits=False)], provider=following("0"))
    for source in (desk, Runner(desk, store=store)):
        *seen, done = source.stream("hi")
        kinds = {step.id: step.kind for step in done.trace if step.id}
        assert len(kinds) == 7
        assert {(type(event), kinds[event.step_id]) for event in seen} == {
            (events.RouteChosen, "route"),
            (events.TextDelta, "request"),
            (events.ToolCallStarted, "tool"),
            (events.ToolCallFinished, "tool"),
            (events.ArtifactProduced, "tool"),
        }


class Handoff(Exception):
    pass


@pytest.mark.parametrize("way", ["tool", "beside a call", "parallel", "in a step", "delegate"])
def test_a_caught_error_has_the_same_session_on_a_resume(store, shop, way):
    @rath.tool(on_error="raise")
    async def transfer() -> None:
        await asyncio.sleep(0.2)
        raise Handoff("billing")

    async def slow() -> None:
        shop.effects.append("slow")
        await asyncio.sleep(20)

    def agent(name, *replies):
        tools = [transfer, slow, shop.tool("look")]
        return Agent(name=name, tools=tools, provider=following(*replies))

    tech = agent("tech", call("look"), call("transfer"))
    aide = rath.tool(tech.as_tool(), on_error="raise")
    failing = {
        "tool": tech.run,
        "beside a call": agent("tech", [call("transfer"), call("slow"), call("look")]).run,
        "parallel": rath.Parallel([tech, agent("other", call("look"), call("slow"))]).run,
        "in a step": lambda session: rath.step(lambda: tech.run(session).text),
        "delegate": Agent(tools=[aide], provider=following(call("tech", input="x"))).run,
    }[way]
    caught = []

    def forward(session):
        try:
            failing(session)
        except Handoff as error:
            caught.append(error.session)
        return shop.agent().run(caught[-1].user("Go on."))

    runner = Runner(workflow(forward), store=store)
    run = runner.run("hi")
    before = list(shop.effects)
    assert runner.resume(run.id, grants(run)).status == "done"
    assert caught[0] == caught[1] and "Handoff: billing" in "".join(results(caught[0]))
    assert shop.effects == [*before, "ship_orders"]
