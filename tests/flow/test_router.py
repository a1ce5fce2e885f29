from types import SimpleNamespace

import pytest

import rath
from rath import Agent, Router, events
from rath.testing import call, scripted
from tests.support.replies import reply

billing = Agent(name="billing", description="Invoices")
tech, sales, other = Agent(name="tech"), Agent(name="sales"), Agent(name="other")


def guessing(label, confidence, shortlist=("tech", "billing")):
    guess = SimpleNamespace(label=label, confidence=confidence, shortlist=shortlist)
    return SimpleNamespace(labels=("billing", "tech"), predict=lambda text: guess)


def test_a_router_runs_its_choice_and_never_sends_the_decision():
    model = scripted(reply("1"), reply("Reboot."))
    chosen, delta, done = Router([billing, tech]).stream("Help", provider=model)
    assert chosen.decision == rath.Decision("selected", tech, None, "model", "1", rath.Usage(3, 2))
    assert (delta.text, delta.path) == ("Reboot.", ("router", "tech"))
    assert "0: Invoices\n1: tech" in model.client.requests[0].messages[-1].content
    assert [m.content for m in model.client.requests[1].messages] == ["Help"]
    assert done.session.usage == done.usage == rath.Usage(6, 4)
    assert [step.kind for step in done.trace] == ["request", "route", "request"]


def test_a_routers_own_provider_serves_only_its_choosing():
    desk = Router([billing], provider=scripted("0"))
    assert desk.run("hi", provider=scripted("Paid.")).text == "Paid."


@pytest.mark.parametrize("bad", ["billing", "5", "0 or 1", "", call("f"), "0, else -1"])
def test_an_unreadable_reply_is_asked_for_once_more(bad):
    desk = Router([billing, tech], default=other)
    assert desk.select("hi", provider=scripted(bad, "1. Yes, 1.")).workflow is tech
    assert desk.select("hi", provider=scripted(bad, bad)).outcome == "unreadable"
    with pytest.raises(rath.RoutingError, match="twice") as caught:
        desk.run("hi", provider=scripted(bad, bad))
    assert caught.value.session.usage.output_tokens == caught.value.trace.usage.output_tokens


def test_none_at_first_runs_the_default_or_raises():
    desk = Router([billing], default=other, max_hops=3)
    assert desk.run("hi", provider=scripted("-1", "Hello.")).answers[0].author == "other"
    with pytest.raises(rath.RoutingError, match="default="):
        Router([billing]).run("hi", provider=scripted("-1"))


def test_hops_end_at_none_or_at_the_limit():
    desk = Router([billing, tech], default=other, max_hops=2)
    assert desk.run("hi", provider=scripted("0", "a", "-1")).text == "a"
    assert desk.run("hi", provider=scripted("0", "a", "1", "b")).text == "b"
    with pytest.raises(rath.RoutingError) as caught:
        desk.run("hi", provider=scripted("0", "a", "?", "?"))
    assert caught.value.session.text == "a"


def test_a_confident_guess_costs_no_call_and_only_the_first_hop_guesses():
    desk = Router([billing, tech], classifier=guessing("tech", 0.99), max_hops=2)
    seen = desk.stream("hi", provider=scripted("a", "-1"))
    decisions = [event.decision for event in seen if isinstance(event, events.RouteChosen)]
    assert [(d.decided_by, d.confidence) for d in decisions] == [
        ("classifier", 0.99),
        ("model", None),
    ]
    assert Router([billing, tech], classifier=guessing(None, 0.99)).select("hi").outcome == "none"


def test_an_unsure_guess_asks_with_the_shortlist_and_the_routes_without_examples():
    model = scripted("1")
    desk = Router([billing, sales, tech], classifier=guessing("tech", 0.3, ("tech",)))
    assert desk.select("hi", provider=model).workflow is sales
    assert "\n0: tech\n1: sales\nReply" in model.client.requests[0].messages[-1].content


def test_a_very_unsure_guess_gives_the_model_the_whole_menu():
    model = scripted("0")
    decision = Router([billing, tech], classifier=guessing("tech", 0.05, ("tech",))).select(
        "hi", provider=model
    )
    assert (decision.workflow, decision.candidates) == (billing, ("tech",))
    assert model.client.requests[0].menu == ("billing", "tech")


def test_an_assigned_classifier_is_checked_and_used():
    desk = Router([billing, tech], classifier=guessing("tech", 0.99))
    desk.classifier = guessing("billing", 0.99)
    with pytest.raises(rath.ConfigError, match="takes a Classifier"):
        desk.classifier = "routes.rath"
    assert desk.select("hi").workflow is billing
    desk.classifier = None
    assert desk.select("hi", provider=scripted("1")).decided_by == "model"


def test_audits_take_their_share_of_confident_guesses_and_the_same_ones_each_time():
    desk = Router([billing, tech], classifier=guessing("tech", 0.99), audit=0.25)

    def audited():
        choices = (desk.select(f"text {n}", provider=scripted("1")) for n in range(200))
        return [n for n, choice in enumerate(choices) if choice.workflow is billing]

    first = audited()
    assert 35 < len(first) < 65
    assert audited() == first
    unread = desk.select(f"text {first[0]}", provider=scripted("?", "?"))
    assert (unread.workflow, unread.decided_by, unread.usage.output_tokens) == (
        tech,
        "classifier",
        2,
    )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"workflows": [tech, Agent(name="tech")]}, "named 'tech'"),
        ({"workflows": [tech], "default": Agent(name="tech")}, "named 'tech'"),
        ({"workflows": tech}, "a list"),
        ({"workflows": [tech], "classifier": guessing(None, 1)}, "'billing' is not the name"),
        ({"workflows": [tech], "audit": 5}, "audit must be from 0 to 1"),
        ({"workflows": [tech], "handoffs": [tech]}, "True or False"),
        ({"workflows": [tech], "unsure": other}, "needs one"),
        ({"workflows": [tech], "max_hops": 0}, "max_hops"),
        ({"workflows": [tech], "min_confidence": 80}, "from 0 to 1"),
    ],
)
def test_a_bad_router_is_refused_at_once(arguments, message):
    with pytest.raises(rath.ConfigError, match=message):
        Router(**arguments)


@pytest.mark.parametrize("option", ["min_confidence", "audit"])
def test_a_share_that_is_assigned_is_checked(option):
    router = Router([billing, tech])
    setattr(router, option, 0.97)
    for wrong in 97, None, float("nan"):
        with pytest.raises(rath.ConfigError, match=f"{option} must be from 0 to 1"):
            setattr(router, option, wrong)
    assert getattr(router, option) == 0.97
