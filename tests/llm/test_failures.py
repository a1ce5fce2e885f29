"""Errors, retries and fallback."""

import socket
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from email.utils import formatdate
from pathlib import Path

import pytest

from rath.errors import ConfigError, ContextOverflowError, ProviderError
from rath.events import Retrying, TextDelta
from rath.llm import Provider
from rath.llm.client import client_for
from rath.llm.openai.sdk import endpoint_of
from tests.support.asking import (
    LITELLM,
    OPENAI,
    TRANSLATED,
    answer,
    assert_a_timeout_hangs_up,
    stream,
)
from tests.support.chat_server import ChatServer, Raw, as_json, chunk, drop, error, events, stall

both = pytest.mark.parametrize("model", [OPENAI, LITELLM])
every = pytest.mark.parametrize("model", [OPENAI, LITELLM, *TRANSLATED])
OVERFLOW = (Path(__file__).parents[1] / "fixtures" / "captures" / "overflow.json").read_bytes()
KEY = "made-up-0123456789"


def fail(model, reply, **settings):
    """The error from a server that always gives `reply`, and how often it was asked."""
    with ChatServer(lambda body: reply) as server, pytest.raises(ProviderError) as caught:
        stream(Provider(model, base_url=server.url, **settings))
    return caught.value, len(server.requests)


STATUSES = {
    "lasting 500": (error(500, "Boom."), 500, 3, "Boom"),
    "bad request": (error(400, "Boom."), 400, 1, "Boom"),
    "unprocessable": (error(422, "Boom."), 422, 1, "Boom"),
    "quota": (error(429, code="insufficient_quota"), 429, 1, "billing"),
    "long wait": (error(429, headers={"Retry-After": "61"}), 429, 1, "wait 61 s"),
    "unknown model": (error(404), 404, 1, "Check that it serves '.*/m'"),
    "wrong key": (error(401), 401, 1, "api_key="),
    "proxy": (Raw(b"<html><h1>Bad Gateway</h1>", status=502), 502, 3, "127.0.0.1.*502: Bad Gate"),
}


@every
@pytest.mark.parametrize("case", STATUSES)
def test_an_error_status_is_explained_and_retried_only_if_transient(model, case):
    reply, status, requests, words = STATUSES[case]
    with ChatServer(lambda body: reply) as server:
        with pytest.raises(ProviderError, match=words) as caught:
            stream(Provider(model, base_url=server.url))
        assert (caught.value.status, len(server.requests)) == (status, requests)


@both
@pytest.mark.parametrize(
    ("reply", "requests"),
    [
        (events(chunk(content="Hel"), {"error": {"message": "Boom", "type": "server_error"}}), 3),
        (events({"error": {"message": "Boom", "code": 400}}), 1),
        (events({"error": {"message": "Boom", "type": "invalid_request_error"}}), 1),
        (events(b"event: error\ndata: Boom\n\n"), 3),
        (events(b"data: Boom\n\n"), 1),
        (events({"choices": "Boom"}), 1),
        (error(200, "Boom", code=503), 3),
        (as_json({"status": "Boom"}), 1),
        (Raw(b"<html>Boom</html>", content_type="text/html"), 1),
    ],
)
def test_an_error_inside_a_200_raises(model, reply, requests):
    raised, asked = fail(model, reply)
    assert "Boom" in str(raised)
    assert asked == requests


@every
@pytest.mark.parametrize(
    "reply", [error(400, code="context_length_exceeded"), Raw(OVERFLOW, status=400)]
)
def test_an_overflow_has_its_own_error_and_no_retry(model, reply):
    raised, asked = fail(model, reply)
    assert (type(raised), asked) == (ContextOverflowError, 1)


@both
@pytest.mark.parametrize("headers", [{"Retry-After": "0.1"}, {"retry-after-ms": "100"}])
def test_retry_after_is_waited_for(model, headers):
    times = []

    def reply(body):
        times.append(time.monotonic())
        return "Hello" if times[1:] else error(429, headers=headers)

    assert answer(model, reply, max_retries=1).primary_choice.message.content == "Hello"
    assert times[1] - times[0] >= 0.1


def test_retry_after_may_be_a_date():
    headers = {"Retry-After": formatdate(time.time() + 600, usegmt=True), "x-request-id": "r1"}
    raised, asked = fail(OPENAI, error(503, headers=headers))
    assert (raised.retry_after, raised.request_id, asked) == (pytest.approx(600, abs=60), "r1", 1)


@every
def test_silence_times_out_and_hangs_up(model):
    def check(reply):
        def ask(timeout):
            stream(Provider(model, base_url=server.url, timeout=timeout, max_retries=0))

        with ChatServer(lambda body: reply) as server:
            assert_a_timeout_hangs_up(server, ask)

    answer(model, "Warm.")
    with ThreadPoolExecutor() as pool:  # So that they wait together.
        list(pool.map(check, [stall(), Raw(then="ping"), Raw(then="stall", status=None)]))


@every
def test_a_refused_connection_says_what_to_check(model):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{closed.getsockname()[1]}/v1"
        with pytest.raises(ProviderError, match=f"Cannot reach {url}.*is running"):
            stream(Provider(model, base_url=url, max_retries=0))


@every
def test_an_echoed_key_is_in_no_error_or_cause(model, capfd):
    raised, _ = fail(model, error(401, f"Wrong key {KEY} \x1b[2J"), api_key=KEY)
    assert "Wrong key ***" in str(raised)
    assert "\x1b" not in str(raised)
    assert KEY not in "".join(traceback.format_exception(raised))
    assert raised.__cause__ is raised.__context__ is None
    assert capfd.readouterr() == ("", "")


def test_a_key_in_the_environments_url_is_in_no_error(monkeypatch):
    with ChatServer(error(401, f"Wrong key {KEY}")) as server:
        monkeypatch.setenv("OPENAI_BASE_URL", f"{server.url}?code={KEY}")
        with pytest.raises(ProviderError, match=r"Wrong key \*\*\*"):
            stream(Provider(OPENAI))


def test_a_fallback_that_fails_too_names_both_failures():
    with ChatServer(error(500, "First."), error(400, "Second.")) as server:
        provider = Provider(OPENAI, base_url=server.url, max_retries=0, fallback=Provider(seed=1))
        with pytest.raises(ProviderError, match="Second") as caught:
            stream(provider)
    assert "First" in caught.value.__notes__[0]


def test_the_fallback_answers_with_its_own_settings_after_the_retries():
    with ChatServer(error(500), drop()) as first, ChatServer(error(503), "Hello") as second:
        fallback = Provider("other", base_url=second.url)
        main = Provider(OPENAI, base_url=first.url, api_key=KEY, max_retries=1, fallback=fallback)
        items = stream(main)
    assert [item.attempt for item in items if isinstance(item, Retrying)] == [1, 2, 3]
    assert items[1] == TextDelta("Hel")
    assert items[-1].primary_choice.message.content == "Hello"
    assert second.requests[0]["model"] == "other"
    assert "authorization" not in second.headers[0]


@pytest.mark.parametrize(
    ("provider", "words"),
    [
        (Provider(client=object()), "must be a ChatClient"),
        (Provider("m", fallback=Provider(client="m")), "must be a ChatClient"),
        (Provider("anthropic/m", api="responses"), "api='chat'"),
        (Provider(), "no model"),
    ],
)
def test_an_unusable_provider_is_a_config_error(provider, words):
    with pytest.raises(ConfigError, match=words):
        client_for(provider)


@pytest.mark.parametrize(
    ("provider", "words"),
    [
        (Provider("gpt-5.2"), "Set OPENAI_API_KEY"),
        (Provider("azure/d"), "Set AZURE_OPENAI_ENDPOINT"),
        (Provider("m", base_url="http://127.0.0.1:port"), "not a base URL"),
    ],
)
def test_an_endpoint_that_lacks_something_names_it(provider, words):
    with pytest.raises(ConfigError, match=words):
        endpoint_of(provider)


@pytest.mark.parametrize("vendor", ["hosted_vllm", "lm_studio"])
def test_a_self_hosted_vendor_needs_a_server(vendor, monkeypatch):
    from rath.llm.litellm.options import _key  # Not through a run: without it, OpenAI is asked.

    monkeypatch.delenv(f"{vendor.upper()}_API_BASE", raising=False)
    with pytest.raises(ConfigError, match="needs a server"):
        _key(Provider(f"{vendor}/m"))


def test_a_missing_key_or_unknown_vendor_sends_nothing(monkeypatch, capfd):
    monkeypatch.delenv("ANTHROPIC_AUTH_TOKEN", raising=False)
    with ChatServer() as server:
        monkeypatch.setenv("ANTHROPIC_API_BASE", server.url)
        with pytest.raises(ConfigError, match="Set ANTHROPIC_API_KEY"):
            stream(Provider("anthropic/m"))
        with pytest.raises(ConfigError, match="write 'openai/nobody/m'"):
            stream(Provider("nobody/m", base_url=server.url))
        with pytest.raises(ConfigError, match="'api_key' cannot be sent"):
            stream(Provider(OPENAI, base_url=server.url, api_key="two\nlines"))
    assert (server.requests, capfd.readouterr()) == ([], ("", ""))
