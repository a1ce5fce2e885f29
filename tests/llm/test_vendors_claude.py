"""Claude's cache, its thinking and its pauses, at Anthropic and on Bedrock."""

import json

import attrs
import pytest

import rath
from rath.errors import ContextOverflowError, ProviderError
from rath.llm import Opaque, Reasoning, ToolCall
from rath.llm import RathLLMMessage as M
from rath.testing import scripted
from tests.support.asking import HI, stream
from tests.support.platform_servers import BedrockServer, OpenRouterServer
from tests.support.vendor_servers import AnthropicServer, Found

NEW, OLD = "anthropic/claude-sonnet-5", "anthropic/claude-haiku-4-5"


def weather(city: str) -> str:
    """The weather."""
    return "Sunny."


def asking(id="a"):
    return ToolCall(id, "weather", '{"city": "Oslo"}')


def ten_rounds(cache):
    agent = rath.Agent("Rule" * 20_000, tools=[weather], max_tool_rounds=11)
    with AnthropicServer(*(asking(f"t{n}") for n in range(10)), "Done.") as server:
        server.caches = True
        return agent.run("Hi", provider=server.provider(NEW, cache=cache)).usage


def test_caching_makes_a_tool_loop_cost_under_three_tenths():
    cached, plain = ten_rounds(True), ten_rounds(False)
    assert cached.input_tokens == plain.input_tokens > 11 * 20_000
    assert (plain.cached_tokens, plain.cache_write_tokens) == (0, 0)
    assert 20_000 < cached.cache_write_tokens < 21_000
    assert 0.1 < cached.cost / plain.cost <= 0.3


def test_another_conversation_reads_the_instructions_from_the_cache():
    agent = rath.Agent("Rule" * 2_000)
    with AnthropicServer("a", "b") as server:
        server.caches = True
        first, second = (agent.run(text, provider=server.provider(NEW)).usage for text in "12")
    assert first.cached_tokens == 0 and second.cached_tokens >= 2_000


@pytest.mark.parametrize(
    ("vendor", "mark"), [(BedrockServer, "cachePoint"), (OpenRouterServer, "cache_control")]
)
def test_claude_is_asked_to_cache_on_other_platforms_too(vendor, mark):
    agent = rath.Agent("Be brief.", tools=[weather])
    with vendor(asking(), "a", "b") as server:
        agent.run("Hi", provider=server.provider())
        agent.run("Hi", provider=server.provider(cache=False))
    assert [json.dumps(body).count(mark) for body in server.requests] == [2, 2, 0]


def thinks_then_calls(server):
    def reply(body):
        thought = Reasoning(f"Thought {len(server.requests)}.")
        answered = "tool_result" in json.dumps(body["messages"][-1])
        return [thought, "Sunny. " * 30 if answered else asking(f"t{len(server.requests)}")]

    return reply


def thoughts(body):
    blocks = (block for message in body["messages"] for block in message["content"])
    return [int(block["thinking"][8:-1]) for block in blocks if block["type"] == "thinking"]


def test_a_change_of_agent_drops_only_the_stale_thinking_and_sends_nothing_twice():
    one, other = (rath.Agent(f"You are {name}.", name=name, tools=[weather]) for name in "ab")
    with AnthropicServer() as server:
        server.binds, server.replies = True, [thinks_then_calls(server)]
        session = rath.Session().to(server.provider(NEW))
        for agent in (one, other, other, one):
            saved = rath.Session.from_json(session.user("More").to_json())
            session = agent.run(saved.to(session.provider))
    assert server.refusals == []
    sent = [thoughts(body) for body in server.requests]
    assert sent == [[], [1], [], [3], [3, 4], [3, 4, 5], [1, 2], [1, 2, 7]]


def test_a_summary_drops_the_thinking_that_was_written_without_it():
    agent = rath.Agent("Help.", tools=[weather])
    with AnthropicServer() as server:
        server.binds, server.replies = True, [thinks_then_calls(server)]
        session = rath.Session().to(server.provider(NEW))
        for _ in range(4):
            session = agent.run(session.user("More"))
        compact = rath.Compact(max_tokens=300, provider=scripted("A summary."))
        agent.run(compact.run(session.user("More")))
    assert "A summary." in json.dumps(server.requests[-1])
    assert (server.refusals, thoughts(server.requests[-1])) == ([], [9])


def test_blocks_go_back_in_their_order_with_the_ids_that_the_session_has():
    reply = [Reasoning("One."), "First.", asking("x"), Reasoning("Two."), "Then.", asking("x")]
    with AnthropicServer(reply, "Done.") as server:
        rath.Agent(tools=[weather]).run("Hi", provider=server.provider(NEW))
    blocks = server.requests[1]["messages"][1]["content"]
    said = [block.get("thinking") or block.get("text") or block["name"] for block in blocks]
    assert said == ["One.", "First.", "weather", "Two.", "Then.", "weather"]
    assert server.refusals == []


def test_text_that_was_replaced_does_not_come_back_with_the_thinking():
    with AnthropicServer([Reasoning("Hm."), "A secret."], "Fine.") as server:
        said = stream(server.provider(NEW))[-1].primary_choice.message
        stream(server.provider(NEW), [*HI, attrs.evolve(said, content="Hidden."), *HI])
    assert "secret" not in str(said.opaque)
    assert server.requests[1]["messages"][1]["content"][1] == {"type": "text", "text": "Hidden."}


def test_thinking_as_release_0_1_0_saved_it_goes_back_within_its_turn():
    with AnthropicServer("Done.") as server:
        block = {"type": "thinking", "thinking": "Hm.", "signature": server.sign("Hm.")}
        said = M(
            "assistant",
            None,
            [asking()],
            opaque=[Opaque("anthropic", {"thinking_blocks": [block]})],
        )
        messages = [*HI, said, M("tool", "Sunny.", tool_call_id="a")]
        stream(
            server.provider(OLD, reasoning_effort="low"), messages, tools=[rath.tool(weather)._spec]
        )
    assert server.requests[0]["messages"][1]["content"][0] == block


def test_thinking_goes_back_on_bedrock():
    with BedrockServer([Reasoning("Hm."), asking()], "Done.") as server:
        rath.Agent(tools=[weather]).run("Hi", provider=server.provider(reasoning_effort="high"))
    thought = server.requests[1]["messages"][1]["content"][0]["reasoningContent"]["reasoningText"]
    assert thought == {"text": "Hm.", "signature": server.sign("Hm.")}


@pytest.mark.parametrize(("limit", "budget"), [(2000, 1024), (4096, 2048), (1024, None)])
@pytest.mark.parametrize(
    ("vendor", "model"),
    [
        (AnthropicServer, OLD),
        (BedrockServer, "bedrock/us.anthropic.claude-haiku-4-5-20251001-v1:0"),
    ],
)
def test_the_thinking_budget_stays_below_max_tokens(vendor, model, limit, budget):
    with vendor("Fine.") as server:
        stream(server.provider(model, max_tokens=limit, reasoning_effort="high"))
    [body] = server.requests
    thinking = body.get("additionalModelRequestFields", body).get("thinking", {})
    assert thinking.get("budget_tokens") == budget


@pytest.mark.parametrize("model", [None, "bedrock/converse/us.anthropic.claude-unlisted-9"])
def test_bedrock_is_sent_the_models_own_limit(model):
    with BedrockServer("Fine.") as server:
        stream(server.provider(model))
    assert server.requests[0]["inferenceConfig"]["maxTokens"] >= 32_000


def test_a_paused_turn_is_continued_and_is_one_answer():
    page = Found("https://example.com/a", "A", "So far. ")
    with AnthropicServer(lambda _: server.stream(page, finish="pause_turn"), "Done.") as server:
        session = rath.Agent(tools=[rath.WebSearch()]).run("Hi", provider=server.provider())
    assert (session.text, len(session.chunk_table)) == ("So far. Done.", 2)
    assert (session.usage.input_tokens, session.usage.output_tokens) == (20, 10)
    kinds = [block["type"] for block in server.requests[1]["messages"][-1]["content"]]
    assert kinds == ["server_tool_use", "web_search_tool_result", "text"]


def test_a_turn_that_pauses_for_ever_raises():
    with AnthropicServer(lambda _: server.stream("On.", finish="pause_turn")) as server:
        with pytest.raises(ProviderError, match="paused one turn more than 20 times"):
            stream(server.provider())
        assert len(server.requests) == 21


@pytest.mark.parametrize("vendor", [AnthropicServer, BedrockServer])
def test_a_full_context_window_is_an_overflow(vendor):
    with vendor(lambda _: server.stream("So", finish="model_context_window_exceeded")) as server:
        with pytest.raises(ContextOverflowError):
            stream(server.provider())
        assert len(server.requests) == 1
