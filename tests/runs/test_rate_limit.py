"""A `RateLimit`, as the model's server sees it. A minute is shortened here."""

import asyncio
import dataclasses
import pickle
import time
from contextlib import ExitStack

import pytest

import rath
from rath.runs import rate_limit
from rath.testing import scripted
from tests.support.chat_server import ChatServer, error
from tests.support.processes import Child

MINUTE = 1.0


@pytest.fixture(autouse=True)
def short_minute(monkeypatch):
    monkeypatch.setattr(rate_limit, "MINUTE", MINUTE)
    monkeypatch.setattr(rate_limit, "_POLL_SECONDS", 0.02)


def busiest_minute(times):
    return max(sum(start <= at < start + MINUTE for at in times) for start in times)


def noting(times, reply="Hello."):
    return lambda *_: times.append(time.monotonic()) or reply


def at_once(provider, questions):
    async def ask_all():
        return await asyncio.gather(*(rath.Agent().arun(q, provider=provider) for q in questions))

    return [session.text for session in asyncio.run(ask_all())]


def limited(model, limit, **settings):
    return dataclasses.replace(model, rate_limit=limit, **settings)


@pytest.mark.slow
def test_three_worker_processes_never_exceed_one_limit(store_url):
    def worker(url):
        with rath.open_store(store_url) as store:
            limit = rath.RateLimit(requests=6, store=store)
            return at_once(rath.Provider("openai/m", base_url=url, rate_limit=limit), "abcdefgh")

    with ChatServer("Hello.") as server:  # The workers inherit the imports that this makes.
        rath.Agent().run("Hi", provider=rath.Provider("openai/m", base_url=server.url))
    rath.open_store(store_url).close()
    with ChatServer(noting(times := [])) as server, ExitStack() as stack:
        workers = [stack.enter_context(Child(worker, server.url)) for _ in range(3)]
        assert [each.result() for each in workers] == [["Hello."] * 8] * 3
    assert len(times) == 24 and 1 < busiest_minute(times) <= 6


def test_in_one_process_callers_are_served_in_order_and_on_any_thread():
    model = limited(scripted(*[noting(times := [])] * 9), rath.RateLimit(requests=3))
    at_once(model, "abcde")
    assert [request.messages[-1].content for request in model.client.requests] == list("abcde")
    started = [rath.Agent().start("Hi", provider=model) for _ in range(4)]
    assert [session.text for session in started] == ["Hello."] * 4
    assert busiest_minute(times) <= 3


def test_a_retry_counts():
    with ChatServer(noting(times := [], error(500))) as server, pytest.raises(rath.ProviderError):
        limit = rath.RateLimit(requests=2)
        rath.Agent().run(
            "Hi", provider=rath.Provider("openai/m", base_url=server.url, rate_limit=limit)
        )
    assert len(times) == 3 and busiest_minute(times) <= 2


@pytest.fixture(params=["in process", "in the store"])
def shared(request, store, monkeypatch):
    """Where the count is kept. With it, nothing lapses during the test."""
    monkeypatch.setattr(rate_limit, "MINUTE", 600)
    return store if request.param == "in the store" else None


def must_wait(model, question="Hi"):
    with pytest.raises(rath.LimitError):
        rath.Agent().run(question, provider=model, budget=rath.Budget(seconds=0.2))


def test_reported_usage_replaces_the_estimate(shared):
    limit = rath.RateLimit(tokens=100, store=shared)
    model = limited(scripted("Hi", "Hi", "word " * 50, "Late."), limit, max_tokens=60)
    assert len(at_once(model, "abc")) == 3  # Their estimates alone would be too much.
    must_wait(model)
    assert len(model.client.requests) == 3
    assert at_once(limited(model, limit, max_tokens=10), "d") == ["Late."]


def test_a_request_over_the_whole_limit_goes_alone(shared):
    model = limited(scripted("Hi", "Hi"), rath.RateLimit(tokens=10, store=shared))
    assert at_once(model, ["word " * 50]) == ["Hi"]
    must_wait(model)


def test_limits_on_a_store_are_told_apart_by_name_or_else_by_their_numbers(store, monkeypatch):
    def model(**options):
        return limited(scripted("Hi"), rath.RateLimit(store=store, **options))

    monkeypatch.setattr(rate_limit, "MINUTE", 600)
    for options in ({}, {"name": "é\0"}, {"tokens": 99}):
        assert at_once(model(requests=1, **options), "a") == ["Hi"]
        must_wait(model(requests=1, **options))


def test_nothing_is_sent_while_the_store_is_down(store):
    model = limited(scripted("Hi"), rath.RateLimit(requests=1, store=store))
    store.close()
    with pytest.raises(rath.StoreError):
        rath.Agent().run("Hi", provider=model)
    assert not model.client.requests


@pytest.mark.parametrize(
    "options",
    [{}, {"requests": 0}, {"tokens": 1.5}, {"requests": True}, {"requests": 1, "name": "a"}],
)
def test_a_bad_limit_is_refused(options):
    with pytest.raises(rath.ConfigError):
        rath.RateLimit(**options)


def test_a_provider_checks_its_limit_and_can_be_pickled_with_it():
    with pytest.raises(rath.ConfigError, match="RateLimit"):
        rath.Provider("m", rate_limit=500)
    provider = rath.Provider("m", rate_limit=rath.RateLimit(requests=5))
    assert pickle.loads(pickle.dumps(provider)).rate_limit.requests == 5


def test_a_request_that_is_repaired_and_sent_again_counts_twice(monkeypatch):
    monkeypatch.setattr(rate_limit, "MINUTE", 600)
    refusal = error(400, "Unsupported parameter: max_tokens")
    with ChatServer(refusal, "Hello.", "Late.") as server:
        limit = rath.RateLimit(requests=2)
        model = rath.Provider("openai/m", base_url=server.url, max_tokens=9, rate_limit=limit)
        assert at_once(model, "a") == ["Hello."]
        must_wait(model)
    assert len(server.requests) == 2
