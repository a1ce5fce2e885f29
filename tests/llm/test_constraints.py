import json
import math
import uuid
from pathlib import Path

import pytest

import rath
from rath import Agent, Provider, Router, events
from rath.session import select_session
from tests.support import chat_server as wire
from tests.support.chat_server import DONE, ChatServer, as_json, chunk, error

CAPTURES = Path(__file__).parents[1] / "fixtures/captures"
DESK = Router([Agent(name=f"r{n}") for n in range(13)])
TWO = Router(DESK.workflows[:2])
AIDS = {"grammar", "structured_outputs", "logprobs", "top_logprobs", "include"}


def provider(server, vendor="openai", **settings):
    """What is learnt of a server is kept by model, so each test has its own."""
    return Provider(f"{vendor}/{uuid.uuid4().hex}", base_url=server.url, api_key="k", **settings)


def scored(*tokens):
    chunks = [chunk(content=token) for token, _ in tokens]
    for piece, (token, chance) in zip(chunks, tokens, strict=True):
        entry = {"token": token, "logprob": math.log(chance)}
        piece["choices"][0]["logprobs"] = {"content": [entry]}
    return wire.events(*chunks, chunk("stop"), DONE)


@pytest.mark.parametrize(
    ("tokens", "name", "confidence"),
    [
        ([("3", 0.7), ("\n", 0.1)], "r3", 0.7),
        ([("12", 0.6)], "r12", 0.6),
        ([("1", 0.8), ("2", 0.5)], "r12", 0.4),
        ([("1", 0.8), ("\n", 0.5)], "r1", 0.4),
        ([("-", 0.5), ("1", 0.9)], None, 0.45),
        ([("Index", 0.1), (" 4", 0.9), (".", 0.1)], "r4", 0.9),
        ([("<think>", 0.5), ("4", 0.1), ("</think>", 0.5), ("4", 0.9)], "r4", 0.9),
    ],
)
def test_confidence_is_the_probability_of_the_tokens_of_the_index(tokens, name, confidence):
    with ChatServer(scored(*tokens)) as server:
        decision = DESK.select("hi", provider=provider(server, extra={"logprobs": True}))
    assert (decision.workflow and decision.workflow.name) == name
    assert decision.confidence == pytest.approx(confidence)


@pytest.mark.parametrize("scores", [None, [], {"content": 3}, {"content": [{"token": "1"}]}])
def test_missing_or_malformed_log_probabilities_cost_only_the_confidence(scores):
    piece = chunk("stop", content="1")
    piece["choices"][0]["logprobs"] = scores
    with ChatServer(wire.events(piece, DONE)) as server:
        decision = TWO.select("hi", provider=provider(server, "azure"))
    assert (decision.workflow.name, decision.confidence) == ("r1", None)


def llama_cpp():
    return as_json(json.loads((CAPTURES / "chat_logprobs.json").read_bytes()))


def test_llama_cpp_gets_a_grammar_once_a_reply_has_shown_what_it_is():
    with ChatServer(llama_cpp(), "1", "0") as server:
        model = provider(server)
        assert TWO.select("hi", provider=model).workflow.name == "r1"
        assert select_session("hi", "", "a", "b", agent_provider=model) == (0, "a")
    first, second, plain = server.requests
    assert not AIDS & (first.keys() | plain.keys())
    assert (second["grammar"], second["logprobs"]) == ('root ::= "-1" | "0" | "1"', True)
    assert not second.keys() & {"tools", "tool_choice", "response_format"}


def test_a_grammar_that_binds_the_thinking_is_dropped():
    thought = wire.events(chunk("stop", reasoning_content="1"), DONE)
    with ChatServer(llama_cpp(), thought, "0") as server:
        model = provider(server)
        assert TWO.select("hi", provider=model).outcome == "unreadable"
        assert TWO.select("hi", provider=model).outcome == "selected"
    assert ["grammar" in body for body in server.requests] == [False, True, False]


def test_vllm_gets_the_choices():
    with ChatServer(scored(("1", 0.75))) as server:
        decision = TWO.select("hi", provider=provider(server, "hosted_vllm"))
    assert server.requests[0]["structured_outputs"] == {"choice": ["-1", "0", "1"]}
    assert decision.confidence == pytest.approx(0.75)


def test_the_responses_api_gives_log_probabilities_when_they_are_included():
    part = {"type": "output_text", "text": "1", "logprobs": [{"token": "1", "logprob": -0.5}]}
    whole = as_json({"id": "r", "output": [{"type": "message", "content": [part]}]})
    with ChatServer(whole, strict=False) as server:
        decision = TWO.select("hi", provider=provider(server, "azure", api="responses"))
    assert "message.output_text.logprobs" in server.requests[0]["include"]
    assert decision.confidence == pytest.approx(math.exp(-0.5))


@pytest.mark.parametrize("vendor", ["azure", "hosted_vllm"])
@pytest.mark.parametrize("status", [400, 403, 422])
def test_a_refusal_is_remembered_and_is_no_retry(vendor, status):
    with ChatServer(error(status, "Not with this model."), "1", "Done.", "0") as server:
        model = provider(server, vendor, max_retries=0)
        seen = list(TWO.stream("hi", provider=model))
        assert TWO.select("hi", provider=model).workflow.name == "r0"
    assert seen[-1].session.text == "Done."
    assert not any(isinstance(event, events.Retrying) for event in seen)
    assert [bool(AIDS & body.keys()) for body in server.requests] == [True, False, False, False]


def test_an_error_with_another_cause_is_raised_and_keeps_the_constraints():
    with ChatServer(error(400, "Bad."), error(400, "Bad."), "1") as server:
        model = provider(server, "azure")
        with pytest.raises(rath.ProviderError, match="Bad"):
            TWO.select("hi", provider=model)
        TWO.select("hi", provider=model)
    assert server.requests[-1]["logprobs"] is True


def test_a_reasoning_model_and_an_unknown_fallback_get_no_constraints():
    with ChatServer(error(404), "1", "1") as server:
        TWO.select("hi", provider=provider(server, "azure", fallback=provider(server)))
        TWO.select("hi", provider=provider(server, "azure", reasoning_effort="low"))
    assert [bool(AIDS & body.keys()) for body in server.requests] == [True, False, False]


@pytest.mark.real
@pytest.mark.timeout(900)
def test_a_local_model_can_only_write_an_index():
    decision = DESK.select("Write a poem.", provider="local/HuggingFaceTB/SmolLM2-135M-Instruct")
    assert decision.reply in [str(n) for n in range(-1, 13)]
