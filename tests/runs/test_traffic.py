from types import SimpleNamespace

import pytest

import rath
from rath import Agent, Router, Runner, Session
from rath.routing import Classifier, Guess
from rath.testing import call, route, scripted
from tests.support.hashing_encoder import HashingEncoder

TEAM = [Agent(name="billing"), Agent(name="tech")]
# It is sure of "billing" for a text with an exclamation mark.
EAGER = SimpleNamespace(
    labels=("billing", "tech"),
    predict=lambda text: Guess("billing", 0.9 if "!" in text else 0.3, ("billing", "tech")),
)


def desk(**options):
    return Router(TEAM, **{"name": "desk", "default": Agent(name="other")} | options)


def ask(store, router, text, *replies, id=None):
    return Runner(router, store=store, provider=scripted(*replies, "Which one?")).run(text, id=id)


def labels(store, **options):
    return [(i.text, i.label, i.source, i.weight) for i in store.traffic("desk", **options)]


def test_labels_are_the_models_choices_audits_hand_offs_and_corrections(store):
    router = desk(classifier=EAGER, handoffs=True)
    ask(store, router, "unchecked!")
    ask(store, router, "odd \0 \ud800", route("tech"))
    ask(store, router, "hello", route(None))
    ask(store, router, "passed on!", call("hand_off", reason="No."), route("tech"))
    ask(store, router, "wrong!", id="wrong")
    ask(store, desk(name="elsewhere"), "another router's", "0")
    store.correct_route("wrong", "Tech")
    assert labels(store) == [
        ("odd \0 \ud800", "tech", "model", 1),
        ("hello", None, "model", 1),
        ("passed on!", "tech", "handoff", 1),
        ("wrong!", "tech", "correction", 1),
    ]
    assert [(r.text, r.confidence) for r in store.list_routes("desk", limit=2)] == [
        ("wrong!", 0.9),
        ("passed on!", 0.9),
    ]


def test_an_audit_stands_for_the_guesses_that_went_unchecked(store):
    router = desk(classifier=EAGER, audit=0.5)
    for n in range(8):
        ask(store, router, f"sure {n}!", route("billing"))
    assert 0 < len(audits := labels(store)) < 8
    assert {label[1:] for label in audits} == {("billing", "audit", 2)}


def test_a_later_turn_comes_with_the_exchange_before_it(store):
    first = ask(store, desk(), "my bill", "0").session
    ask(store, desk(), first.user("March"), "0")
    imported = Session.from_messages([("user", "a"), ("assistant", "b"), ("user", "yes")])
    ask(store, desk(), imported, "1")
    opening, later = traffic = store.traffic("desk")
    assert opening.conversation == later.conversation
    said = [(c.author, c.text) for c in later.request.chunk_table if c.kind != "note"]
    assert said == [(None, "my bill"), ("billing", "Which one?"), (None, "March")]
    classifier = Classifier.fit([("crash", "tech")], traffic=traffic, encoder=HashingEncoder())
    assert classifier.predict(first.user("March")).label == "billing"


def test_the_latest_correction_wins_and_outlasts_the_limit(store):
    for id in "abc":
        ask(store, desk(), "same", "0", id=id)
    store.correct_route("b", "tech")
    assert store.correct_route("a", "other").source == "correction"
    assert [label for _, label, *_ in labels(store, limit=2)] == ["tech", None]
    assert labels(store, labels=["tech", "sales"]) == labels(store, limit=2)
    assert labels(store, labels=["sales"]) == []


def test_a_run_that_failed_to_route_can_be_corrected_and_resumed(store):
    with pytest.raises(rath.RoutingError):
        ask(store, desk(default=None), "my bill", "?", "?", id="r")
    assert labels(store) == []
    store.correct_route("r", "billing")
    Runner(desk(default=None), store=store, provider=scripted("1", "Hm.")).resume("r")
    [record] = store.list_routes()
    assert (record.workflow, record.label) == ("tech", "billing")


def test_a_correction_finds_its_decision_or_says_why_not(store):
    ask(store, Router([desk(), Agent(name="sales")], name="front"), "hi", "0", "0", id="r")
    assert store.correct_route("r", "tech").router == "desk"
    assert store.correct_route("r", None, router="front").label is None
    with pytest.raises(rath.ConfigError, match="several decisions"):
        store.correct_route("r", None)
    assert store.correct_route("r", None, number=store.list_routes()[0].number).router == "desk"
    with pytest.raises(rath.ConfigError, match="nearest is 'billing'"):
        store.correct_route("r", "biling")
    ask(store, TEAM[0], "no router", id="plain")
    for id in ("plain", "absent"):
        with pytest.raises(rath.NotFoundError, match=id):
            store.correct_route(id, "tech")


def test_deleting_a_run_deletes_its_traffic(store):
    ask(store, desk(), "secret", "0", id="r")
    store.delete_run("r")
    assert (labels(store), len(store.list_routes())) == ([], 0)
