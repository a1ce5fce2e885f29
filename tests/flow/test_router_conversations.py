import runpy
from pathlib import Path
from statistics import mean

import pytest

import rath
from rath import Agent, Router, Session
from rath.routing import Classifier
from rath.testing import scripted
from tests.support.hashing_encoder import HashingEncoder

billing, tech, other = Agent(name="billing"), Agent(name="tech"), Agent(name="other")
BILL, FAULT, JOKE = "send my invoice for the refund", "my screen is broken again", "tell me a joke"
EXAMPLES = [
    (f"{text} {word}", label)
    for text, label in ((BILL, "billing"), (FAULT, "tech"), (JOKE, None))
    for word in ("today", "now", "quickly", "friend", "kindly")
]
CLASSIFIER = Classifier.fit(EXAMPLES, encoder=HashingEncoder())


def desk(**options):
    settings = {"default": other, "classifier": CLASSIFIER, "min_confidence": 0} | options
    return Router([billing, tech], **settings)


def after(router, text, *replies):
    return router.run(text, provider=scripted(*replies or ["Which date?"]))


def menu(router, session, answer="0"):
    model = scripted(answer)
    decision = router.select(session, provider=model)
    return decision, model.client.requests[0].messages[-1].content


@pytest.mark.parametrize("text", ["and next year?", "yes, do it", "March 3rd"])
@pytest.mark.parametrize(("first", "workflow"), [(BILL, billing), (FAULT, tech)])
def test_a_follow_up_stays_with_no_model_also_in_a_saved_session(first, workflow, text):
    session = Session.from_json(after(desk(), first).to_json())
    assert desk().select(session.user(text)).workflow is workflow


@pytest.mark.parametrize(("text", "workflow"), [(FAULT, tech), (JOKE, None)])
def test_a_change_of_subject_leaves(text, workflow):
    assert desk().select(after(desk(), BILL, "Sent.").user(text)).workflow is workflow


def test_a_follow_up_to_the_default_stays_with_the_default():
    session = after(desk(), JOKE, "No.").user("why?")
    assert after(desk(), session).answers[0].author == "other"
    assert "came from -1." in menu(desk(classifier=None), session)[1]


def test_the_last_hop_that_ran_is_the_one_talking():
    router = desk(max_hops=5)
    session = after(router, BILL, "Sent.", "1", "Which date?", "-1")
    assert [answer.author for answer in session.answers] == ["billing", "tech"]
    assert router.select(session.user("March 3rd")).workflow is tech


@pytest.mark.parametrize("name", ["inner", "router"])
def test_nested_routers_each_read_their_own_decisions(name):
    inner = desk(name=name)
    outer = Router([Agent(name="sales"), inner])
    session = after(outer, FAULT, "1", "Which date?")
    assert "came from 1." in menu(outer, session.user("March 3rd"))[1]
    assert inner.select(session.user("March 3rd")).workflow is tech
    elsewhere = after(outer, session.user("prices"), "0", "Ten.").user("why?")
    assert "came from" not in menu(desk(name=name, classifier=None), elsewhere)[1]


def test_after_a_merge_the_last_branch_is_talking():
    bill, fault = after(desk(), BILL), after(desk(), FAULT)
    assert desk().select(bill.merge(fault).user("March 3rd")).workflow is tech
    assert desk().select(fault.merge(bill).user("March 3rd")).workflow is billing


@pytest.mark.parametrize(("first", "workflow"), [(BILL, billing), (FAULT, tech)])
def test_an_imported_history_is_classified_and_trusted_less(first, workflow):
    turns = [first, "Which date?", "March 3rd", "Sure?", "yes"]
    imported = Session.from_messages(zip(["user", "assistant"] * 3, turns, strict=False))
    own = after(desk(), after(desk(), first).user("March 3rd"), "Sure?").user("yes")
    assert desk().select(imported).workflow is workflow
    assert desk().select(imported).confidence < desk().select(own).confidence


def test_a_workflow_that_ran_alone_or_failed_is_still_talking():
    assert desk().select(after(tech, "hm").user("one moment").user("March 3rd")).workflow is tech
    with pytest.raises(rath.ProviderError) as caught:
        after(desk(), FAULT, rath.ProviderError("Down."))
    assert desk().select(caught.value.session.user("do it again")).workflow is tech


def test_a_turn_with_no_text_asks_the_model_unless_that_is_ruled_out():
    session = after(desk(), FAULT).user(" ")
    assert desk().select(session).workflow is tech
    assert desk().select(" ").outcome == "none"
    assert menu(desk(min_confidence=0.8), session)[0].decided_by == "model"


def crowd(size):
    agents = [Agent(name=f"r{n}", description=f"Topic {n}") for n in range(size)]
    pairs = [(f"a{n} b{n} c{n} {word}", f"r{n}") for n in range(size) for word in "xyz"]
    classifier = Classifier.fit(pairs, encoder=HashingEncoder())
    return Router(agents, classifier=classifier, min_confidence=1)


def test_150_routes_cost_no_more_tokens_than_5_and_each_index_maps_back():
    many, text = crowd(150), "a149 b149 c149 c3"
    few = crowd(5).select("a4 b4 c4 c3", provider=scripted("0"))
    for index in range(5):
        decision, lines = menu(many, text, str(index))
        assert f"\n{index}: {decision.workflow.description}\n" in lines
        assert decision.workflow.name == many.classifier.predict(text).shortlist[index]
        assert decision.usage.input_tokens == few.usage.input_tokens
    assert many.select(text, provider=scripted("5", "149")).outcome == "unreadable"


def test_an_unsure_menu_holds_the_workflow_that_was_talking_and_names_it():
    router, text = crowd(30), "a1 a2 a3 a4 a5 a6 b1 b2 b3 b4 b5 b6"
    assert "r29" not in router.classifier.predict(text).shortlist
    _, lines = menu(router, after(router.workflows[29], "hi").user(text))
    topics = [line.partition(": ")[2] for line in lines.splitlines() if ": Topic" in line]
    assert len(topics) == 5
    assert f"came from {topics.index('Topic 29')}." in lines


class Clarify(rath.Workflow):
    def forward(self, session):
        names = " or ".join(sorted(session.decision.candidates))
        return session.assistant(f"Do you mean {names}?", author=self.name)


@pytest.mark.parametrize(
    ("reply", "workflow", "decided_by"),
    [
        ("Tech, please", tech, "user"),
        ("the first one", billing, "user"),
        ("2", tech, "user"),
        (FAULT, tech, "classifier"),
        ("not billing", None, "classifier"),
        ("billing or tech?", None, "classifier"),
    ],
)
def test_an_unsure_router_asks_the_user_and_takes_the_answer(reply, workflow, decided_by):
    router = desk(min_confidence=0.6, unsure=Clarify())
    asked = Session.from_json(router.run("zebra").to_json())
    assert asked.text == "Do you mean billing or tech?"
    assert (asked.decision.outcome, asked.routes) == ("unsure", ())
    assert sorted(asked.decision.candidates) == ["billing", "tech"]
    assert asked.user(reply).decision is None
    decision = router.select(asked.user(reply))
    assert (decision.workflow, decision.decided_by) == (workflow, decided_by)
    assert decision.outcome == ("selected" if workflow else "unsure")


@pytest.mark.real
def test_nine_turns_in_ten_of_the_test_conversations_go_to_the_right_workflow():
    benchmark = runpy.run_path(str(Path(__file__).parents[2] / "benchmarks/conversations.py"))
    scored = benchmark["score"]("test")
    assert sum(turn.kind == "first" for turn in scored) >= 40
    assert mean(turn.right for turn in scored) >= 0.9
    # With no traffic the confidence is cautious, but what it settles must be right.
    assert mean(turn.confidence for turn in scored) <= mean(turn.right for turn in scored)
    settled = [turn.right for turn in scored if turn.confidence >= 0.8]
    assert len(settled) > len(scored) * 2 / 3
    assert mean(settled) >= 0.96
