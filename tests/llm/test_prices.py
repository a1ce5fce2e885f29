import dataclasses
import pickle
import subprocess
import sys
import time
from datetime import UTC, datetime

import attrs
import genai_prices
import pytest
from genai_prices.data_snapshot import get_snapshot

from rath import Agent, ConfigError, Price, Provider, Session, Usage, Workflow
from rath.llm import RathLLMChatResponse, RathLLMChoice, RathLLMMessage
from rath.llm.client import has_price, priced
from rath.llm.prices import cost_of
from rath.testing import scripted
from tests.support.chat_server import ChatServer, error

LOOPBACK = "http://127.0.0.1:1/v1"  # No request goes there.
USED = Usage(1000, 100)


def billed(provider, usage=USED, served=None):
    response = RathLLMChatResponse(RathLLMChoice(RathLLMMessage("assistant", "Hi")), usage)
    provider = Provider(provider) if isinstance(provider, str) else provider
    return priced(attrs.evolve(response, model=served), provider).usage


@pytest.mark.parametrize(
    ("provider", "usage", "served", "cost"),
    [
        ("gpt-4o", USED, None, 0.0035),
        ("openai/gpt-4o", Usage(1000, 100, None, None), None, 0.0035),
        ("gpt-4o", Usage(1000, 100, 400, 60), None, 0.003),
        ("gpt-4o", Usage(1000, 100, 5000, 5000), None, 0.00225),
        ("gpt-4o", USED, "gpt-4o-mini-2024-07-18", 0.00021),
        ("gpt-4o", USED, "an-alias", 0.0035),
        ("azure/my-deployment", USED, "gpt-4o-2024-08-06", 0.0035),
        (Provider("gpt-4o", base_url=LOOPBACK), USED, None, 0.0035),
        (Provider("openai/claude-sonnet-4-5", base_url=LOOPBACK), USED, None, 0.0045),
        (Provider("openai/anthropic/claude-sonnet-4-5", base_url=LOOPBACK), USED, None, 0.0045),
        ("anthropic/claude-sonnet-4-5", USED, None, 0.0045),
        ("gemini/gemini-2.5-flash", USED, None, 0.00055),
        ("gpt-4o", Usage(1000, 100, cost=0.5), None, 0.5),
        ("gpt-4o", Usage(None, 100), None, None),
        ("openai/my-own", USED, None, None),
        ("ollama/deepseek-r1", USED, None, None),
        ("local/some/model", Usage(None, None), None, 0),
        (scripted(), USED, "scripted", None),
        (Provider("gpt-4o", price=Price(1, 10)), Usage(1000, 100, 400), None, 0.002),
        (Provider("mine", price=Price(1, 10, cached=0)), Usage(1000, 100, 400), None, 0.0016),
    ],
)
def test_the_cost_of_a_response(provider, usage, served, cost):
    assert billed(provider, usage, served).cost == pytest.approx(cost)


@pytest.mark.parametrize(
    ("provider", "known"),
    [
        (Provider("gpt-4o", fallback="anthropic/claude-sonnet-4-5"), True),
        (Provider("bedrock/anthropic.claude-3-haiku-20240307-v1:0"), True),
        (Provider("xai/grok-4", fallback="mistral/mistral-large-latest"), True),
        (Provider("openrouter/openai/gpt-4o", fallback="local/some/model"), True),
        (Provider("mine", price=Price(0, 0), fallback=Provider(temperature=0)), True),
        (Provider("mine", price=Price(1, 1), fallback="yours"), False),
        (Provider("gpt-4o", fallback=Provider(temperature=0, fallback="mine")), False),
        (Provider("azure/my-deployment"), False),
        (Provider(client=scripted().client), False),
    ],
)
def test_a_price_is_known_only_if_each_fallback_has_one(provider, known):
    assert has_price(provider) is known


def test_the_price_is_that_of_the_requests_time(monkeypatch):
    with monkeypatch.context() as patch:  # The price of o3 fell in June 2025.
        patch.setattr(time, "time", datetime(2025, 5, 1, tzinfo=UTC).timestamp)
        then = billed("o3")
    assert (then.cost, billed("o3").cost) == pytest.approx((0.014, 0.0028))


def test_a_cost_that_was_not_read_yet_is_an_ordinary_value():
    plain = Usage(1000, 100, cost=0.0035)
    for view in repr, hash, attrs.asdict, pickle.dumps, attrs.evolve, lambda usage: usage:
        assert view(billed("gpt-4o")) == view(plain)
    assert (billed("gpt-4o") + billed("mine")).cost is None
    assert (billed("gpt-4o") + Usage() + plain) == plain + plain


def test_a_long_running_sum_does_not_recurse():
    total, one = Usage(), billed(Provider("mine", price=Price(0, 10_000)))
    for _ in range(5000):
        total += one
    assert (total.cost, total.output_tokens) == (5000, 500_000)


@pytest.mark.parametrize("bad", [-1, "2.5", None, float("nan"), float("inf")])
def test_a_bad_price_is_refused(bad):
    with pytest.raises(ConfigError, match="Price's output"):
        Price(1, bad)
    with pytest.raises(ConfigError, match=r"rath\.Price"):
        Provider("mine", price=(1, bad))


@pytest.mark.parametrize(("model", "cost"), [("gpt-4o-mini", 4.5e-6), ("mine", None)])
def test_a_fallbacks_answer_has_the_fallbacks_price(model, cost):
    with ChatServer(error(500), "Hi") as server:
        first = Provider("gpt-4o", base_url=server.url, max_retries=0)
        provider = dataclasses.replace(first, fallback=Provider(model, base_url=server.url))
        assert Agent().run("Hi", provider=provider).usage.cost == pytest.approx(cost)


def test_a_runs_cost_adds_up_and_is_saved():
    with ChatServer("Hi", "Bye") as server:
        agent = Agent(provider=Provider("gpt-4o", base_url=server.url))
        session = agent.run(agent.run("Hi").user("Bye"))
    assert Session.from_json(session.to_json()).usage.cost == pytest.approx(2 * 75e-6)


def test_the_price_list_loads_only_when_a_cost_is_read():
    code = """
import sys, rath
from rath.llm.prices import cost_of
from rath.testing import call, scripted
model = rath.Provider("gpt-4o", client=scripted(call("missing"), "Hi").client)
*_, done = rath.Agent().stream("Hi", provider=model)
assert done.usage.total_tokens and done.session.usage.total_tokens
assert "genai_prices" not in sys.modules
assert done.usage.cost > 0
"""
    subprocess.run([sys.executable, "-c", code], check=True)


def test_every_kind_of_listed_price_gives_what_genai_prices_gives():
    now, usage = datetime.now(UTC).replace(second=0), Usage(300_000, 900, 5000, 200, None, 700)
    counts = genai_prices.Usage(
        input_tokens=300_000,
        output_tokens=900,
        cache_read_tokens=5000,
        cache_write_tokens=700,
        output_reasoning_tokens=200,
    )
    kinds = {
        str({key: type(rate) for key, rate in vars(model.get_prices(now)).items()}): (seller, model)
        for seller in get_snapshot().providers
        for model in seller.models
        if model.is_match(model.id)
    }
    assert len(kinds) > 20
    for seller, model in kinds.values():
        theirs = genai_prices.calc_price(
            counts, model.id, provider_id=seller.id, genai_request_timestamp=now
        )
        ours = cost_of(usage, None, None, f"{seller.id}/{model.id}", "", now.timestamp())
        assert ours == pytest.approx(float(theirs.total_price)), (seller.id, model.id)


def test_a_turn_with_no_model_call_costs_nothing():
    class Canned(Workflow):
        def forward(self, session):
            return session.assistant("Closed today.")

    *_, done = Canned().stream("Hi")
    assert done.usage.cost == done.session.usage.cost == Session().usage.cost == 0
