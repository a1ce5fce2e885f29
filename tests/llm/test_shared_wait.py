"""After a 429, the other callers of that endpoint wait too."""

import asyncio
import dataclasses
import time

import pytest

import rath
from rath.llm import client, limits
from rath.testing import scripted
from tests.support.asking import LITELLM, OPENAI
from tests.support.chat_server import ChatServer, error


def refused(provider):
    with pytest.raises(rath.ProviderError) as caught:
        rath.Agent().run("Hi", provider=provider)
    return caught.value


@pytest.mark.parametrize("model", [OPENAI, LITELLM])
def test_later_callers_wait_each_with_its_own_jitter_and_use_up_no_retry(model, monkeypatch):
    times, added, spread = [], [], limits._spread

    def reply(body):
        times.append(time.monotonic())
        return "Hello." if times[1:] else error(429, headers={"Retry-After": "1"})

    async def crowd():
        return await asyncio.gather(*(rath.Agent().arun("Hi", provider=provider) for _ in range(8)))

    monkeypatch.setattr(limits, "_spread", lambda wait: added.append(spread(wait)) or added[-1])
    with ChatServer(reply) as server:
        provider = rath.Provider(model, base_url=server.url, max_retries=0)
        refused(provider)
        assert [session.text for session in asyncio.run(crowd())] == ["Hello."] * 8
        assert min(times[1:]) >= times[0] + 1
        assert len(set(added)) > 1 and max(added) <= 0.25
        rath.Agent().run("Hi", provider=provider)
    assert not client.pauses


def test_a_long_wait_fails_others_unsent_but_not_those_of_another_model_or_key():
    with ChatServer(error(429, headers={"Retry-After": "3600"}), lambda body: "Hello.") as server:
        provider = rath.Provider(OPENAI, base_url=server.url)
        refused(provider)
        unsent = refused(provider)
        assert (unsent.status, unsent.code, len(server.requests)) == (429, "not_sent", 1)
        assert 3500 < unsent.retry_after <= 3600
        for other in ({"model": "openai/other"}, {"api_key": "made-up"}):
            assert rath.Agent().run("Hi", provider=dataclasses.replace(provider, **other)).text


def test_a_provider_that_never_retries_goes_straight_to_its_fallback():
    with ChatServer(error(429, headers={"Retry-After": "50"})) as server:
        backup = scripted("One.", "Two.")
        provider = rath.Provider(OPENAI, base_url=server.url, max_retries=0, fallback=backup)
        assert [rath.Agent().run("Hi", provider=provider).text for _ in "ab"] == ["One.", "Two."]
        assert len(server.requests) == 1


def test_a_spent_quota_makes_nobody_wait():
    with ChatServer(error(429, code="insufficient_quota")) as server:
        refused(rath.Provider(OPENAI, base_url=server.url))
    assert not client.pauses
