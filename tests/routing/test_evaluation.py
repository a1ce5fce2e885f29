import asyncio
import io
import json
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest

from rath import ConfigError, DataError, ProviderError, Router, Usage, Workflow
from rath.routing import Classifier, Guess, aevaluate, evaluate
from rath.testing import scripted
from tests.support.hashing_encoder import HashingEncoder

TRAINING = [
    *((f"refund invoice {word}", "billing") for word in ("now", "please", "today", "again")),
    *((f"printer crash {word}", "tech") for word in ("now", "please", "today", "again")),
]


def desk(**options):
    return Router([Workflow(name="billing"), Workflow(name="tech")], name="desk", **options)


def fit():
    return Classifier.fit(TRAINING, encoder=HashingEncoder())


def in_order(router, labels, *replies):
    examples = [(f"request {number}", label) for number, label in enumerate(labels)]
    return evaluate(router, examples, provider=scripted(*replies), concurrency=1)


def test_router_is_scored_on_its_choices_and_runs_no_workflow():
    report = in_order(desk(), ["billing", "billing", "tech", None, None], "0", "1", "1", "-1", "1")
    assert [r.chosen for r in report.results] == ["billing", "tech", "tech", None, "tech"]
    assert (report.name, report.accuracy, report.none_recall) == ("desk", 0.6, 0.5)
    assert (report.model_share, report.usage.output_tokens, report.usage.cost) == (1, 5, None)


def test_classifier_is_scored_with_its_confidence_and_costs_nothing():
    classifier = fit()
    report = evaluate(classifier, [("refund invoice", "billing"), ("printer crash", "billing")])
    assert [r.correct for r in report.results] == [True, False]
    assert report.results[0].confidence == classifier.predict("refund invoice").confidence
    assert (report.model_share, report.usage) == (0, Usage(cost=0.0))


def baseline(predict):
    return SimpleNamespace(labels=["billing", "tech"], predict=predict)


def test_own_predictor_is_scored_and_its_exception_is_one_failure():
    guesses = {"a": Guess("tech", np.float32(0.5), ())}
    report = evaluate(baseline(guesses.__getitem__), [("a", "tech"), ("b", "tech")])
    assert (report.correct, report.results[1].error) == (1, "KeyError: 'b'")
    assert json.loads(report.to_json())["results"][0]["confidence"] == 0.5


@pytest.mark.parametrize(
    "guess",
    [
        "tech",
        Guess("sales", 1, ()),
        Guess(["tech"], 1, ()),
        Guess("tech", float("nan"), ()),
        Guess("tech", None, ()),
        Guess("tech", "0.9", ()),
    ],
)
def test_own_predictor_must_return_a_sound_guess(guess):
    with pytest.raises(ConfigError, match="must return a Guess"):
        evaluate(baseline(lambda text: guess), [("a", "tech")])


def test_only_unsure_requests_count_as_needing_the_model():
    classifier, texts = fit(), ("refund invoice", "hello there")
    sure, unsure = (classifier.predict(text).confidence for text in texts)
    router = desk(classifier=classifier, min_confidence=(sure + unsure) / 2)
    report = evaluate(router, zip(texts, ("billing", None), strict=True), provider=scripted("-1"))
    assert [r.asked_model for r in report.results] == [False, True]
    assert (report.model_share, report.accuracy) == (0.5, 1)


def test_failed_and_unreadable_requests_are_wrong_even_where_none_is_expected():
    replies = (ProviderError("It is down."), "eh", "what", "0")
    report = in_order(desk(), [None, None, "billing"], *replies)
    assert (report.failed, report.correct, report.none_recall) == (2, 1, 0)
    assert "It is down." in report.results[0].error
    assert "'what'" in report.results[1].error
    assert (report.model_share, report.usage.output_tokens, report.confusions) == (1, 3, ())


def test_tokens_spent_before_a_failure_are_counted():
    report = in_order(desk(), ["tech"], "no idea", ProviderError("It is down."))
    assert (report.failed, report.usage.output_tokens) == (1, 2)


def test_config_error_ends_the_run():
    provider = scripted(ConfigError("No key."), "0", "0")
    with pytest.raises(ConfigError, match="No key"):
        evaluate(desk(), [("a", "tech")] * 3, provider=provider, concurrency=1)
    assert len(provider.client.requests) == 1


@pytest.mark.parametrize(
    ("examples", "message"),
    [
        ([("a", "tech"), ("b", "biling")], "2.*'biling'.*'billing'"),
        ([("a", "tech"), "b"], "2"),
        ([("a", "tech"), (" ", "tech")], "2"),
        ([], "no examples"),
        ("dev.csv", "pairs"),
    ],
)
def test_examples_are_checked_before_any_request(examples, message):
    provider = scripted("0")
    with pytest.raises(DataError, match=message):
        evaluate(desk(), examples, provider=provider)
    assert not provider.client.requests


def test_wrong_settings_are_refused():
    for chooser, options, message in [
        (Workflow(), {}, "Router or a Classifier"),
        (Classifier, {}, "Router or a Classifier"),
        (desk(), {"concurrency": 0}, "concurrency"),
        (fit(), {"provider": "openai/any"}, "calls no model"),
    ]:
        with pytest.raises(ConfigError, match=message):
            evaluate(chooser, [("a", "tech")], **options)


def test_default_workflow_and_none_are_the_same_answer():
    report = in_order(desk(default=Workflow(name="chat")), ["chat", None], "-1", "-1")
    assert (report.none_recall, report.routes[-1].requests) == (1, 2)
    tech = Workflow(name="tech")
    router = Router([Workflow(name="billing"), tech], default=tech)
    report = in_order(router, ["tech", None, "billing"], "-1", "1", "-1")
    assert [r.correct for r in report.results] == [True, True, False]


def test_requests_run_together_up_to_the_limit_and_keep_their_order():
    running, seen, ticks = set(), [], []

    async def reply(request):
        running.add(id(request))
        seen.append(len(running))
        while max(seen) < 3:
            await asyncio.sleep(0.001)
        await asyncio.sleep(0.02 if len(seen) == 3 else 0)
        running.remove(id(request))
        return "0"

    examples = [(str(number), "billing") for number in range(9)]
    options = {"provider": scripted(*[reply] * 9), "progress": lambda *tick: ticks.append(tick)}
    report = evaluate(desk(), examples, concurrency=3, **options)
    assert max(seen) == 3
    assert [r.text for r in report.results] == list("012345678")
    assert ticks == [(done, 9) for done in range(1, 10)]


def test_deps_reach_the_instructions_also_under_a_running_loop():
    async def main():
        provider, router = scripted("1"), desk(instructions=lambda ctx: ctx.deps)
        assert evaluate(router, [("a", "tech")], provider=provider, deps="Be brief.").accuracy == 1
        assert provider.client.requests[0].messages[0].content == "Be brief."

    asyncio.run(main())


def test_cancel_stops_the_requests_and_starts_no_more():
    async def main():
        started = asyncio.Event()

        async def hang(request):
            started.set()
            await asyncio.Event().wait()

        provider = scripted(hang, "0")
        work = aevaluate(desk(), [("a", "tech")] * 2, provider=provider, concurrency=1)
        task = asyncio.create_task(work)
        await started.wait()
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task
        assert len(provider.client.requests) == 1

    asyncio.run(main())


def test_overlap_with_training_is_found_whatever_the_case_and_spacing():
    tests = [("Refund  invoice now!", "billing"), ("refund", "billing")]
    report = evaluate(fit(), tests, training=TRAINING)
    assert [r.in_training for r in report.results] == [True, False]
    assert "1 of 2 test requests are also training examples" in str(report)


@pytest.mark.parametrize(("terminal", "progress"), [(True, True), (True, False), (False, True)])
def test_bar_shows_only_on_a_terminal(monkeypatch, terminal, progress):
    class Stream(io.StringIO):
        def isatty(self):
            return terminal

    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(sys, "stderr", stream := Stream())
    evaluate(desk(), [("a", "tech")], provider=scripted("1"), progress=progress)
    assert ("1/1" in stream.getvalue()) == (terminal and progress)


def test_plain_router_needs_no_numpy():
    code = """
import sys; sys.modules["numpy"] = None
import rath
router = rath.Router([rath.Workflow(name="a")], provider=rath.testing.scripted("0"))
report = rath.routing.evaluate(router, [("hi", "a")])
assert report.accuracy == 1 and str(report) and report.to_json() and report.to_html()
"""
    subprocess.run([sys.executable, "-c", code], check=True)
