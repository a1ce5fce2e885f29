"""Bedrock, Ollama, OpenRouter and formats that only litellm reads."""

import gzip
import json
import subprocess
import sys
from contextlib import contextmanager

import attrs
import pytest

import rath
from rath.errors import ContextOverflowError, IncompleteError, ProviderError, RathError
from rath.events import Retrying
from rath.llm import Image, Provider, Reasoning, ToolCall
from rath.llm import RathLLMMessage as M
from rath.llm.litellm import litellm
from tests.support.asking import assert_a_timeout_hangs_up, stream
from tests.support.chat_server import DONE, ChatServer, Raw, events
from tests.support.platform_servers import (
    BedrockServer,
    CohereServer,
    InvokeServer,
    OllamaServer,
    OpenRouterServer,
)
from tests.support.vendor_servers import AnthropicServer, GeminiServer, MistralServer

every = pytest.mark.parametrize("vendor", [BedrockServer, OllamaServer, OpenRouterServer])
CALL = ToolCall("a", "add", '{"x": 1}')


@pytest.fixture
def serving(monkeypatch):
    @contextmanager
    def start(vendor, *replies):
        with vendor(*replies) as server:
            monkeypatch.setenv("OLLAMA_API_BASE", server.url)
            yield server

    return start


def add(x: int) -> int:
    """Add one."""
    return x + 1


@every
def test_a_tool_loop_ends_in_prose(vendor, serving):
    with serving(vendor, [Reasoning("Hm."), "Adding.", CALL], "It is 2.") as server:
        session = rath.Agent("Add.", tools=[add]).run("Go", provider=server.provider())
    reply, result = session.chunk_table[1:3]
    assert (reply.parts_of(Reasoning), reply.text, result.text) == (
        (Reasoning("Hm."),),
        "Adding.",
        "2",
    )
    assert (session.text, session.usage.input_tokens, session.usage.output_tokens) == (
        "It is 2.",
        20,
        10,
    )


@pytest.mark.parametrize("name", ["add-one", "1st"])
def test_a_tool_keeps_its_name_on_bedrock(name):
    def call(body):
        return attrs.evolve(CALL, name=body["toolConfig"]["tools"][0]["toolSpec"]["name"])

    with BedrockServer(call, "Done.") as server:
        session = rath.Agent(tools=[rath.tool(add, name=name)]).run(
            "Go", provider=server.provider()
        )
    assert session.chunk_table[2].text == "2"


@pytest.mark.parametrize("vendor", [BedrockServer, OllamaServer, InvokeServer])
@pytest.mark.parametrize("how", ["end", "drop"])
def test_a_cut_reply_is_retried_and_then_raises(vendor, how, serving):
    with serving(vendor, lambda _: server.stream("Hel", cut=how)) as server:
        with pytest.raises(IncompleteError) as caught:
            stream(server.provider())
        assert (caught.value.reason, caught.value.partial, len(server.requests)) == (
            "cut",
            "Hel",
            3,
        )


@every
def test_an_error_in_the_stream_voids_the_attempt(vendor, serving):
    with serving(vendor, lambda _: server.stream("Hel", failure="Overloaded"), "Hello") as server:
        items = stream(server.provider())
    assert ["Overloaded" in str(item.error) for item in items if type(item) is Retrying] == [True]
    assert items[-1].primary_choice.message.content == "Hello"


@pytest.mark.parametrize("vendor", [BedrockServer, OllamaServer, InvokeServer])
def test_a_stalled_reply_times_out(vendor, serving):
    with serving(vendor, "Warm.", lambda _: server.stream("Hel", cut="stall")) as server:
        assert stream(server.provider())[-1].primary_choice.message.content == "Warm."
        assert_a_timeout_hangs_up(
            server, lambda timeout: stream(server.provider(timeout=timeout, max_retries=0))
        )


@pytest.mark.parametrize(
    ("vendor", "finish", "raised"),
    [
        (BedrockServer, "malformed_tool_use", ProviderError),
        (BedrockServer, "malformed_model_output", ProviderError),
        (BedrockServer, "max_tokens", IncompleteError),
        (BedrockServer, "guardrail_intervened", IncompleteError),
        (OllamaServer, "length", IncompleteError),
        (InvokeServer, "length", IncompleteError),
        (CohereServer, "MAX_TOKENS", IncompleteError),
    ],
)
def test_a_broken_reply_raises(vendor, finish, raised, serving):
    with (
        serving(vendor, lambda _: server.stream("Hel", finish=finish)) as server,
        pytest.raises(raised),
    ):
        rath.Agent().run("Go", provider=server.provider(max_retries=0))


@every
def test_the_cause_of_a_refusal_is_shown(vendor, serving):
    with (
        serving(vendor, lambda _: server.error(400, "The prompt is too long: 9 > 8")) as server,
        pytest.raises(ContextOverflowError, match="9 > 8"),
    ):
        stream(server.provider())


def test_reasoning_details_go_back_whole_and_only_to_their_model():
    agent = rath.Agent(tools=[add])
    with OpenRouterServer([Reasoning("Let me add."), CALL], "Two.", "Yes.") as server:
        session = agent.run("Go", provider=server.provider())
        agent.run(
            session.user("Sure?"), provider=server.provider("openrouter/google/gemini-3.8-flash")
        )
    details = [{"type": "reasoning.text", "text": "Let me add.", "index": 0}]
    assert server.requests[1]["messages"][1]["reasoning_details"] == details
    assert "Let me add" not in json.dumps(server.requests[2])


@pytest.mark.parametrize("vendor", [AnthropicServer, GeminiServer, MistralServer])
def test_a_compressed_reply_is_read(vendor):
    def zipped(body):
        whole = b"".join(server.stream("Hello").body)
        return Raw(gzip.compress(whole), headers={"content-encoding": "gzip"})

    with vendor(zipped) as server:
        assert stream(server.provider())[-1].primary_choice.message.content == "Hello"


def test_a_usage_that_litellm_makes_up_is_not_believed():
    with InvokeServer("Hello") as server:
        response = stream(server.provider())[-1]
    assert (response.primary_choice.message.content, response.usage.input_tokens) == ("Hello", None)


def test_claude_is_read_through_invoke_model_too():
    with InvokeServer("Hello") as server:
        response = stream(server.provider("bedrock/invoke/us.anthropic.claude-sonnet-4-6"))[-1]
    assert (response.primary_choice.message.content, response.usage.output_tokens) == ("Hello", 5)


def test_a_vendor_whose_stream_rath_cannot_see_is_asked_for_a_whole_reply():
    with CohereServer("Hello") as server:
        *deltas, response = stream(server.provider())
    assert ([delta.text for delta in deltas], response.usage.total_tokens) == (["Hello"], 15)


UNLISTED = """
import sys, rath
from rath.llm.litellm import client
client._unseen.clear()
model = rath.Provider(sys.argv[1], base_url=sys.argv[2], api_key="key")
print(*(rath.Agent().run("Hi", provider=model).text for _ in "ab"))
"""


@pytest.mark.slow
def test_such_a_vendor_is_also_found_out_by_its_first_reply():
    with CohereServer(lambda _: "Hello") as server:  # In a process, since litellm leaves it open.
        command = [sys.executable, "-c", UNLISTED, server.model, server.url]
        printed = subprocess.run(command, capture_output=True, text=True).stdout
    assert printed == "Hello Hello\n"
    assert [bool(body.get("stream")) for body in server.requests] == [True, False, False]


def test_an_end_without_a_reply_is_cut():
    with MistralServer(Raw(DONE)) as server, pytest.raises(IncompleteError):
        stream(server.provider(max_retries=0))


@pytest.mark.parametrize("vendor", [AnthropicServer, GeminiServer])
@pytest.mark.parametrize(
    "event",
    [
        [1],
        {"type": "content_block_delta", "index": 7, "candidates": [{"content": {"parts": [1]}}]},
        {"type": "content_block_start", "index": 0, "content_block": 1, "candidates": 1},
    ],
)
def test_an_event_of_the_wrong_shape_is_a_provider_error(vendor, event):
    with vendor(events(event)) as server, pytest.raises(ProviderError, match="answered 200"):
        stream(server.provider())


def connections_for_an_image(server, model=None):
    """How often a server on loopback is contacted when a message has an image URL that names it."""
    with ChatServer() as private:
        try:
            stream(
                server.provider(model, max_retries=0),
                [M("user", "", parts=[Image(f"{private.url}/picture")])],
            )
        except RathError as error:
            assert server.requests == [], error
    return private.connections


@pytest.mark.parametrize("vendor", [AnthropicServer, GeminiServer, BedrockServer, OllamaServer])
def test_an_image_url_cannot_make_litellm_fetch_from_a_private_address(vendor, serving):
    with serving(vendor, "Fine.") as server:
        assert connections_for_an_image(server) == 0


def test_that_rests_on_the_check_in_litellm(monkeypatch):
    monkeypatch.setattr(litellm, "user_url_validation", False)
    with AnthropicServer("Fine.") as server:
        assert connections_for_an_image(server) > 0


def test_a_vendor_on_the_openai_package_is_asked_once_for_each_request():
    with ChatServer("a", "b") as server:
        provider = Provider("custom_openai/never-seen", base_url=server.url, max_retries=0)
        assert [rath.Agent().run("Hi", provider=provider).text for _ in "ab"] == ["a", "b"]


def test_ollama_is_told_to_refuse_a_prompt_that_it_would_truncate(serving):
    with serving(OllamaServer, "Fine.") as server:
        stream(server.provider(extra={"num_ctx": 8192, "truncate": True}))
    [chosen] = server.requests
    assert (chosen["truncate"], chosen["shift"]) == (True, False)
    assert chosen["options"] == {"num_ctx": 8192}

    refusal = OllamaServer.error(None, 400, "the input length exceeds the context length")
    with serving(OllamaServer, refusal) as server, pytest.raises(ContextOverflowError):
        stream(server.provider())
    assert server.requests[0]["truncate"] is server.requests[0]["shift"] is False


def test_the_query_of_a_url_is_not_logged_since_it_may_hold_a_key(caplog):
    caplog.set_level("INFO", "httpx")
    with GeminiServer("Fine.") as server:
        stream(server.provider())
    path, query = server.paths[0].split("?")
    assert path in caplog.text
    assert query not in caplog.text
