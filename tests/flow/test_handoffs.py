import gc
import json
import os
import sqlite3
from contextlib import closing

import pytest

import rath
from rath import Agent, Handoff, Router, Runner, events
from rath.routing import Classifier
from rath.serve.answer import Channel
from rath.testing import call, replay, route, scripted
from tests.support.hashing_encoder import HashingEncoder
from tests.support.processes import in_child
from tests.support.served_runs import served

PASS = call("hand_off", reason="Not mine.")
TOPICS = {"billing": "refund my invoice", "tech": "screen is broken", "sales": "buy more seats"}
CLASSIFIER = Classifier.fit(
    [(f"{text} {word}", name) for name, text in TOPICS.items() for word in "abcde"],
    encoder=HashingEncoder(),
)


def desk(*tools, **options):
    team = [Agent(name=name, tools=tools) for name in TOPICS]
    return Router(team, name="desk", **{"handoffs": True} | options)


def offered(request):
    return [tool.name for tool in request.tools or ()]


def test_the_router_chooses_again_without_the_agent_that_handed_off():
    model = scripted("0", PASS, "0", "Rebooted.")
    *seen, done = desk().stream("Help", provider=model)
    assert (done.session.text, done.session.routes) == ("Rebooted.", ("billing", "tech"))
    assert model.client.requests[2].menu == ("tech", "sales")
    chosen = [event.decision for event in seen if isinstance(event, events.RouteChosen)]
    assert [(d.decided_by, d.reply) for d in chosen] == [("model", "0"), ("handoff", "Not mine.")]
    assert seen[-1].path == ("desk", "tech")
    assert done.session.usage == done.usage


def test_without_the_option_no_agent_gets_the_tool():
    model = scripted("0", "Hello.")
    desk(handoffs=False).run("Help", provider=model)
    assert offered(model.client.requests[1]) == []


@pytest.mark.parametrize("default", [None, Agent(name="other")])
def test_agents_that_always_hand_off_come_to_an_end(default):
    def stubborn(request):
        return "0" if request.menu else PASS if offered(request) else "I will do it."

    session = desk(default=default).run("Help", provider=scripted(*[stubborn] * 9))
    assert session.routes == tuple(TOPICS)
    assert session.answers[-1].author == (default.name if default else "sales")


def test_a_hand_off_that_nobody_takes_runs_the_default_or_raises():
    model = scripted("0", PASS, "-1", "Sorry.", "0")
    router = desk(default=Agent(name="other"))
    session = router.run("Help", provider=model)
    assert session.answers[-1].author == "other"
    router.select(session.user("why?"), provider=model)
    assert "came from -1." in model.client.requests[-1].messages[-1].content
    with pytest.raises(rath.RoutingError, match="default=") as caught:
        desk().run("Help", provider=scripted("0", PASS, "-1"))
    assert caught.value.session.decision.decided_by == "handoff"


@pytest.mark.parametrize("text", ["yes, do it", TOPICS["billing"]])
def test_the_next_turn_stays_with_the_agent_that_took_over(text):
    router = desk(classifier=CLASSIFIER, min_confidence=0)
    session = router.run("refund my invoice screen", provider=scripted(PASS, "Shall I?"))
    assert session.routes == ("billing", "tech")
    assert router.select(session.user(text)).workflow.name == "tech"
    assert router.select(session.user(TOPICS["sales"])).workflow.name == "sales"


def transfer(to: str) -> Handoff:
    return Handoff(to)


def test_a_tool_hands_off_by_name_but_not_back_and_not_to_a_stranger():
    stranger = Agent(name="admin")
    calls = [call("transfer", to=name) for name in ("sales", "billing", stranger.name)]
    model = scripted("0", *calls, "Here is a quote.")
    session = desk(transfer, handoffs=False).run("Help", provider=model)
    assert (session.routes, session.text) == (("billing", "sales"), "Here is a quote.")
    refusals = [request.messages[-1].content for request in model.client.requests[-2:]]
    assert "already had this request" in refusals[0] and "no workflow 'admin'" in refusals[1]


def triage(approval=False, note=lambda: None):
    @rath.tool(approval=approval)
    def wipe() -> str:
        return "Wiped."

    expert = Agent(name="expert", tools=[wipe])

    def escalate() -> Handoff:
        note()
        return Handoff(expert, "Too hard.")

    return Agent(name="triage", tools=[escalate])


def test_an_agent_with_no_router_hands_off_to_any_workflow():
    session = triage().run("Help", provider=scripted(call("escalate"), "Done."))
    assert (session.routes, session.answers[-1].author) == (("expert",), "expert")
    assert session.decision.reply == "Too hard."
    assert session.lineage.parents == (rath.Session().user("Help").id,)


def test_two_agents_with_no_router_cannot_pass_a_request_back():
    one = Agent(name="one", tools=[rath.tool(lambda: Handoff(two), name="go")])
    two = Agent(name="two", tools=[rath.tool(lambda: Handoff(one), name="go")])
    session = one.run("Help", provider=scripted(call("go"), call("go"), "Fine."))
    assert (session.routes, session.answers[-1].author) == (("two",), "two")


def test_a_workflow_from_outside_the_router_keeps_the_conversation():
    router = Router([triage(), Agent(name="sales")])
    model = scripted("0", call("escalate"), "Which disk?", *[route("expert"), "Sure?"] * 2)
    session = router.run("Help", provider=model)
    for text in ("The first", "Yes"):
        session = router.run(session.user(text))
        assert session.routes == ("expert",)


class Passing(rath.Middleware):
    async def tool(self, call, ctx, call_next):
        return await call_next(call)


@pytest.mark.parametrize("middleware", [[], [Passing()]])
def test_a_hand_off_survives_an_approval_and_its_tool_runs_once(tmp_path, middleware):
    ran = []

    def runner(*replies):
        agent = triage(approval=True, note=lambda: ran.append(1))
        return Runner(
            agent, store=tmp_path / "db", provider=scripted(*replies), middleware=middleware
        )

    first = runner(call("escalate"), call("wipe"))
    [approval] = first.run("Help", id="r").pending
    run = runner("Done.").resume("r", {approval.id: True})
    assert (run.status, run.session.routes, ran) == ("done", ("expert",), [1])
    with replay(run):
        assert triage(approval=True).run("Help") == run.session


@pytest.mark.parametrize("survived", range(4))
def test_a_hand_off_survives_a_crash_at_any_request(tmp_path, survived):
    replies = ["0", PASS, "1", "A quote."]

    def crash():
        model = scripted(*replies[:survived], lambda request: os._exit(9))
        Runner(desk(), store=tmp_path / "db", provider=model).run("Help", id="r")

    assert in_child(crash) == 9
    runner = Runner(desk(), store=tmp_path / "db", provider=scripted(*replies[survived:]))
    with closing(sqlite3.connect(tmp_path / "db")) as database, database:
        database.execute("UPDATE rath_runs SET leased_until = 0")
    assert runner.resume("r").session.routes == ("billing", "sales")
    [label] = runner.store.traffic("desk")
    assert (label, label.source) == (("Help", "sales"), "handoff")


def test_a_workflow_that_a_resume_could_not_find_is_refused_in_a_stored_run():
    def make() -> Handoff:
        return Handoff(Agent(name="made_in_a_tool"))

    agent = Agent(tools=[make])
    assert agent.run("Help", provider=scripted(call("make"), "Hi.")).text == "Hi."
    gc.collect()
    with pytest.raises(rath.ConfigError, match="make it outside the tool"):
        Runner(agent, store=":memory:", provider=scripted(call("make"))).run("Help")


@pytest.mark.parametrize("target", [None, "tech", 7])
def test_a_hand_off_to_no_workflow_is_a_config_error(target):
    agent = Agent(tools=[rath.tool(lambda: Handoff(target), name="go")])
    with pytest.raises(rath.ConfigError, match="Handoff"):
        agent.run("Help", provider=scripted(call("go")))


@pytest.mark.parametrize(
    ("workflow", "replies"), [(desk(), ["0", PASS, "0"]), (triage(), [call("escalate")])]
)
def test_the_server_streams_the_words_of_the_agent_that_took_over(workflow, replies, monkeypatch):
    live = []
    monkeypatch.setattr("rath.serve.answer.Channel.add", recording(live))
    body = {"model": workflow.name, "messages": [{"role": "user", "content": "Hi"}], "stream": True}
    with served(workflow, provider=scripted(*replies, "One two")) as http:
        *chunks, _ = http.post("/v1/chat/completions", json=body).text.split("data: ")[1:]
    deltas = [json.loads(chunk)["choices"][0]["delta"].get("content") or "" for chunk in chunks]
    assert (live, "".join(deltas)) == (["One", " two"], "One two")


def recording(texts):
    add = Channel.add
    return lambda channel, text: (texts.append(text), add(channel, text))
