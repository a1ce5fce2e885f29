"""What a vendor gets back, and what it gets of a history that others wrote."""

import itertools
import json
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

import rath
from rath.errors import LimitError
from rath.llm import Provider, Reasoning, ToolCall
from rath.llm.openai.dialects import mistral_id, plain_id, wire_id
from tests.support.chat_server import ChatServer
from tests.support.vendor_servers import (
    SKIP_SIGNATURE,
    AnthropicServer,
    DeepSeekServer,
    GeminiServer,
    MistralServer,
)


class OpenAIServer(ChatServer):
    def __init__(self, *replies):
        plain = [[i for i in r if not isinstance(i, Reasoning)] for r in replies]
        super().__init__(*plain)

    def provider(self, model="openai/m", **settings):
        return Provider(model, base_url=self.url, api="chat", **settings)


VENDORS = [AnthropicServer, GeminiServer, MistralServer, DeepSeekServer]
PAIRS = list(itertools.permutations([*VENDORS, OpenAIServer], 2))
THINK = {"reasoning_effort": "high", "max_retries": 0}


def add(x: int) -> int:
    """Add one."""
    return x + 1


AGENT = rath.Agent("Add.", tools=[add])
STOPPING = rath.Agent("Add.", tools=[add], max_tool_rounds=0)


def calls(thought="Hm.", prefix="functions.add:" + "x" * 60):
    return [Reasoning(thought), *(ToolCall(f"{prefix}{x}", "add", f'{{"x": {x}}}') for x in (1, 2))]


def reloaded(session):
    return rath.Session.from_json(session.to_json())


def stopped_at_a_result(provider):
    with pytest.raises(LimitError) as caught:
        STOPPING.run("Go", provider=provider)
    return reloaded(caught.value.session)


def private(server, thought):
    """What only this server may be sent again."""
    return server.signatures[0] if isinstance(server, GeminiServer) else thought


@pytest.mark.parametrize(("one", "other"), PAIRS)
def test_a_conversation_moves_to_another_vendor_in_mid_turn_and_back(one, other):
    with (
        one(calls("First thought."), calls(), ["Back."]) as first,
        other(calls("Second thought."), ["There."]) as second,
    ):
        session = stopped_at_a_result(first.provider(**THINK))
        session = reloaded(AGENT.run(session, provider=second.provider(**THINK)))
        session = AGENT.run(session.user("More"), provider=first.provider(**THINK))
    assert (session.text, len(first.requests), len(second.requests)) == ("Back.", 3, 2)
    for own, foreign, thought in (
        (first, second, "First thought."),
        (second, first, "Second thought."),
    ):
        assert thought not in json.dumps(foreign.requests)
        assert private(own, thought) not in json.dumps(foreign.requests)
        if isinstance(own, OpenAIServer):
            sent = [m["tool_call_id"] for m in own.requests[-1]["messages"] if m["role"] == "tool"]
            assert 0 < max(map(len, sent)) <= 40
        else:
            assert private(own, thought) in json.dumps(own.requests[-1])


@pytest.mark.parametrize(("one", "other"), PAIRS)
def test_a_fallback_takes_over_in_mid_turn(one, other):
    with one(calls()) as first, other(["Done."]) as second:
        provider = first.provider(fallback=second.provider(**THINK), **THINK)
        assert AGENT.run("Go", provider=provider).text == "Done."
    assert (len(first.requests), len(second.requests)) == (2, 1)


@pytest.mark.parametrize("thoughts", [["One, é.\n", "[redacted]", " Two. "], [""]])
def test_thinking_blocks_return_exactly(thoughts):
    with AnthropicServer([*map(Reasoning, thoughts), *calls()[1:]], "Done.") as server:
        AGENT.run(stopped_at_a_result(server.provider(**THINK)), provider=server.provider(**THINK))
    assert server.requests[1]["messages"][1]["content"][:-2] == [
        {"type": "redacted_thinking", "data": server.sign("redacted")}
        if text == "[redacted]"
        else {"type": "thinking", "thinking": text, "signature": server.sign(text)}
        for text in thoughts
    ]
    assert server.requests[1]["thinking"]["type"] == "enabled"


@pytest.mark.parametrize(
    ("model", "thinking"),
    [(None, [False, False, True]), ("anthropic/claude-opus-4-6", [True, True, True])],
)
def test_thinking_on_a_budget_rests_for_a_turn_that_a_forced_call_began(model, thinking):
    with AnthropicServer(calls()[1:], "Done.", "Welcome.") as server:
        session = AGENT.run("Go", provider=server.provider(model, tool_choice="add", **THINK))
        AGENT.run(session.user("Thanks"), provider=server.provider(model, **THINK))
    assert ["thinking" in body for body in server.requests] == thinking


def signatures(body):
    turns = [turn["parts"] for turn in body["contents"] if turn["role"] == "model"]
    return [part.get("thoughtSignature") for parts in turns for part in parts]


def test_a_signature_stays_with_its_call_when_the_loop_replaces_the_id():
    with GeminiServer(calls(), calls(), "Done.") as server:
        session = rath.Parallel([AGENT]).run("Go", provider=server.provider())
    first, second, _ = server.signatures
    assert signatures(server.requests[2]) == [first, None, second, None]
    assert "__thought__" not in session.to_json()


def test_the_signature_of_an_answer_returns_too():
    with GeminiServer("Hello.", "Bye.") as server:
        session = reloaded(AGENT.run("Hi", provider=server.provider()))
        AGENT.run(session.user("Bye"), provider=server.provider())
    assert signatures(server.requests[1]) == server.signatures[:1]


@pytest.mark.parametrize("model", [None, "gemini/gemini-flash-latest"])
def test_gemini_gets_a_placeholder_for_a_foreign_call(model):
    with OpenAIServer(calls()) as first, GeminiServer("Done.") as server:
        AGENT.run(stopped_at_a_result(first.provider()), provider=server.provider(model))
    assert signatures(server.requests[0]) == [SKIP_SIGNATURE, None]


@pytest.mark.parametrize("vendor", [AnthropicServer, GeminiServer])
def test_signatures_that_a_server_does_not_accept_are_left_out(vendor):
    with vendor(calls()) as first, vendor("Done.") as second:
        session = stopped_at_a_result(first.provider(**THINK))
        assert AGENT.run(session, provider=second.provider(**THINK)).text == "Done."
    assert (len(second.refusals), len(second.requests)) == (1, 2)


def test_a_mistral_model_on_another_server_gets_mistral_ids_and_turns():
    with OpenAIServer(calls()) as first, MistralServer("Done.") as server:
        session = stopped_at_a_result(first.provider()).user("Well?")
        provider = server.provider("openai/Ministral-8B", extra={"stream_options": None})
        assert AGENT.run(session, provider=provider).text == "Done."


@given(st.text(), st.text())
def test_ids_fit_and_stay_apart(one, other):
    assert re.fullmatch("[a-zA-Z0-9]{9}", mistral_id(one))
    assert re.fullmatch("[a-zA-Z0-9_-]{1,64}", plain_id(one))
    assert 0 < len(wire_id(one * 9, 40)) <= 40
    for form in (mistral_id, plain_id, lambda text: wire_id(text * 9, 40)):
        assert (form(one) == form(other)) == (one == other)


def test_ids_that_fit_are_kept():
    assert (wire_id("a:1", 40), plain_id("a_1"), mistral_id("a" * 9)) == ("a:1", "a_1", "a" * 9)
