"""What today's OpenAI, Azure and compatible servers do, beyond their wire format."""

import asyncio
import dataclasses
import json
import pickle

import attrs
import genai_prices
import openai
import pytest

import rath
from rath.errors import ConfigError, ContextOverflowError, ProviderError
from rath.events import ReasoningDelta, TextDelta
from rath.llm import Price, Provider, RathLLMChatRequest, ToolCall, Usage
from rath.llm.failures import Failures
from rath.llm.openai.body import read_body
from rath.llm.openai.responses.continuation import Continuation
from rath.llm.openai.responses.reply import ResponseAssembler
from rath.llm.openai.wire import complete, read_usage
from tests.support.asking import HI, LITELLM, OPENAI, answer, stream
from tests.support.chat_server import DONE, ChatServer, chunk, error, events, fragment, usage
from tests.support.responses_server import ResponsesServer, Say

both = pytest.mark.parametrize("model", [OPENAI, LITELLM])
FAILURES = Failures(Provider(), "here", "")


def stock() -> int:
    """How many are left."""
    return 3


AGENT, CALL = rath.Agent(tools=[stock]), ToolCall("a", "stock", "{}")


def azure(server, **settings):
    return Provider("azure/d", base_url=server.url.removesuffix("/v1"), api_key="k", **settings)


def test_azure_is_asked_on_responses():
    with ResponsesServer(CALL, "Three.") as server:
        assert AGENT.run("Any?", provider=azure(server)).text == "Three."
    assert server.paths == ["/openai/v1/responses"] * 2


@pytest.mark.parametrize("own", [False, True])
def test_an_azure_endpoint_without_responses_is_asked_for_it_only_once(own):
    with (
        ChatServer(CALL, "Three.") as server,
        openai.AzureOpenAI(azure_endpoint=server.url, api_key="k", api_version="v") as client,
    ):
        provider = Provider("d", client=client) if own else azure(server)
        assert AGENT.run("Any?", provider=provider).text == "Three."
    assert (len(server.lacked), len(server.requests)) == (1, 2)


def test_a_setting_that_only_chat_has_keeps_azure_on_chat():
    with ChatServer("Fine.") as server:
        stream(azure(server, seed=1))
    assert (server.lacked, server.requests[0]["seed"]) == ([], 1)


def test_a_missing_deployment_is_not_taken_for_a_missing_api():
    with ResponsesServer(error(404, code="DeploymentNotFound")) as server:
        with pytest.raises(ProviderError, match="DeploymentNotFound"):
            stream(azure(server))
        assert len(server.requests) == 1


def test_a_gateway_that_refuses_tools_on_chat_names_the_setting():
    words = "Function tools are not supported in /v1/chat/completions. Please use /v1/responses."
    with pytest.raises(ProviderError, match='api="responses"'):
        answer(OPENAI, error(400, words))


def test_only_the_final_answer_is_parsed_and_routed_on():
    @dataclasses.dataclass
    class Out:
        answer: str

    def phases(text):
        return [Say("Comparing the 2.", "commentary"), Say(text, "final_answer")]

    desk = rath.Router([rath.Agent(name="a"), rath.Agent(name="b")])
    with ResponsesServer(phases('{"answer": "yes"}'), phases("1")) as server:
        assert rath.Agent(output=Out).run("?", provider=server.provider()).parse(Out) == Out("yes")
        assert desk.select("?", provider=server.provider()).outcome == "selected"


def test_commentary_with_no_answer_after_it_is_the_text():
    with ResponsesServer([Say("Looking.", "commentary"), CALL]) as server:
        *deltas, response = stream(server.provider())
    assert (deltas, response.primary_choice.message.content) == (
        [TextDelta("Looking.")],
        "Looking.",
    )


def test_summaries_that_are_refused_are_not_asked_for_again():
    with ResponsesServer("a", "b") as server:
        server.verified = False
        for _ in "ab":
            stream(server.provider(reasoning_effort="low", max_tokens=5, max_retries=0))
    assert ["summary" in body["reasoning"] for body in server.requests] == [True, False, False]
    assert server.requests[-1]["max_output_tokens"] == 16


def test_cache_false_stops_cache_writes_on_the_models_that_can_be_told():
    refusal = error(400, "Not supported with this model.", param="prompt_cache_options")
    with ResponsesServer("a", "b", refusal, "c", "d") as server:
        for cache in (True, False, False, False):
            stream(azure(server, cache=cache))
    off = {"mode": "explicit"}
    assert [b.get("prompt_cache_options") for b in server.requests] == [None, off, off, None, None]


def test_cache_writes_are_counted_and_priced():
    details = {"cached_tokens": 200, "cache_write_tokens": 700}
    counted = usage(prompt_tokens=1000, prompt_tokens_details=details) | {"model": "gpt-6-astra"}
    with ChatServer(lambda _: events(counted, chunk("stop", content="a"))) as server:
        listed, own = (
            rath.Agent().run("?", provider=Provider("gpt-6-astra", base_url=server.url, price=p))
            for p in (None, Price(1, 0, cached=0.1, cache_write=2))
        )
    counts = genai_prices.Usage(
        input_tokens=1000, output_tokens=5, cache_read_tokens=200, cache_write_tokens=700
    )
    price = genai_prices.calc_price(counts, "gpt-6-astra", provider_id="openai").total_price
    assert listed.usage.cost == pytest.approx(float(price))
    assert own.usage.cost == pytest.approx((100 + 20 + 1400) / 1e6)
    assert (own.usage + rath.Session.from_json(listed.to_json()).usage).cache_write_tokens == 1400


def test_a_usage_that_was_pickled_without_cache_writes_has_none():
    old = Usage.__new__(Usage)
    state = attrs.asdict(Usage(1, 2, 0, 0, 0.5))
    del state["cache_write_tokens"]
    old.__setstate__(state)
    assert pickle.loads(pickle.dumps(old)) == Usage(1, 2, 0, 0, 0.5)


@pytest.mark.parametrize(
    ("reported", "output"),
    [
        ({"total_tokens": 15, "completion_tokens_details": {"reasoning_tokens": 3}}, 5),
        ({"total_tokens": 18, "completion_tokens_details": {"reasoning_tokens": 3}}, 8),
        ({"completion_tokens_details": {"reasoning_tokens": 30}}, 35),
        ({"total_tokens": 45}, 35),
        ({"total_tokens": 45, "prompt_tokens_details": {"cached_tokens": 30}}, 5),
    ],
)
def test_reasoning_that_is_counted_beside_the_completion_is_part_of_the_output(reported, output):
    names = "prompt_tokens", "completion_tokens"
    assert read_usage({names[0]: 10, names[1]: 5, **reported}, *names).output_tokens == output


@both
@pytest.mark.parametrize(("status", "told", "requests"), [(500, "false", 1), (400, "true", 3)])
def test_x_should_retry_is_obeyed(model, status, told, requests):
    with ChatServer(lambda _: error(status, headers={"x-should-retry": told})) as server:
        with pytest.raises(ProviderError):
            stream(Provider(model, base_url=server.url))
        assert len(server.requests) == requests


@pytest.mark.parametrize("status", [429, None])
@pytest.mark.parametrize(
    "code",
    [
        "credit_balance_exhausted",
        "project_spend_limit_exceeded",
        "organization_spend_limit_exceeded",
        "organization_usage_limit_exceeded",
        "billing_not_active",
    ],
)
def test_a_billing_limit_is_not_retried(code, status):
    raised = FAILURES.reported({"error": {"message": "No.", "code": code}}, status)
    assert not raised.transient and "billing" in str(raised)


@pytest.mark.parametrize(
    ("body", "wait"),
    [
        ({"message": "Quota.", "details": [{}, {"retryDelay": "3s"}]}, 3),
        ({"message": "Please retry in 34.5s."}, 34.5),
        ({"message": "Please try again in 1m30s."}, 90),
        ({"message": "Please try again in 250ms."}, 0.25),
        ({"message": "Please retry after 6 seconds."}, 6),
        ({"message": "Too many tokens, please wait before trying again."}, None),
    ],
)
def test_a_wait_in_the_body_is_read(body, wait):
    raised = FAILURES.reported({"error": body}, 429)
    assert (type(raised), raised.transient, raised.retry_after) == (ProviderError, True, wait)


@pytest.mark.parametrize(
    "words",
    [
        "Input is too long for requested model.",
        "Too many input tokens. Max input tokens: 8192",
        "Input tokens exceed the configured limit of 272000 tokens.",
        "The input (9000 tokens) is longer than the model's context length (8192 tokens).",
        "Current length is 9000 while limit is 8192",
        "`inputs` tokens + `max_new_tokens` must be <= 8192.",
        "input length and `max_tokens` exceed context limit",
        "The model is loaded with context length of only 4096 tokens, which is not enough.",
        "This model's maximum prompt length is 131072",
        "prompt tokens (9) exceed model maximum (8)",
    ],
)
def test_an_overflow_is_known_in_any_servers_words(words):
    assert type(FAILURES.reported({"message": words}, 400)) is ContextOverflowError


def test_a_thought_that_the_template_opened_is_not_the_answer():
    with ChatServer("Hm.\n</think>\n\nHello!", "So.\n</think>\n\nBye!", "Plain.") as server:
        replies = [stream(Provider(OPENAI, base_url=server.url)) for _ in range(3)]
    said = [items[-1].primary_choice.message for items in replies]
    assert [(m.reasoning, m.content) for m in said] == [
        ("Hm.\n", "Hello!"),
        ("So.\n", "Bye!"),
        (None, "Plain."),
    ]
    streamed = [
        "".join(item.text for item in replies[1] if type(item) is kind)
        for kind in (ReasoningDelta, TextDelta)
    ]
    assert streamed == ["So.\n", "Bye!"]


def test_reasoning_in_a_field_of_its_own_stays_apart_after_such_a_reply():
    apart = events(chunk(reasoning_content="So."), chunk("stop", content="Bye!"))
    with ChatServer("Hm.\n</think>\nHello!", apart) as server:
        replies = [stream(Provider(OPENAI, base_url=server.url)) for _ in range(2)]
    said = replies[1][-1].primary_choice.message
    assert (said.reasoning, said.content) == ("So.", "Bye!")


@pytest.mark.parametrize(
    "text", ["Close it with </think> there.", "Use:\n```\n</think>\n```", "A <think>\n</think>"]
)
def test_an_answer_may_speak_of_the_tag(text):
    assert answer(OPENAI, text).primary_choice.message.content == text


@pytest.mark.parametrize(
    "empty",
    [chunk(), chunk(content=""), chunk(role="assistant", content=None), fragment(""), usage()],
)
def test_empty_deltas_are_silence(empty):
    async def pieces():
        for _ in range(3000):
            yield events(empty).body[0]
            await asyncio.sleep(0.01)

    async def read():
        return [item async for item in read_body(pieces(), Failures(Provider(timeout=0.1), "", ""))]

    with pytest.raises(ProviderError, match="timed out"):
        asyncio.run(read())


def test_empty_deltas_are_silence_on_responses_too():
    request = RathLLMChatRequest(HI)
    reader = ResponseAssembler(FAILURES, Continuation(request, "here"), "m")
    for kind in ("keepalive", "response.in_progress", "response.output_text.delta"):
        reader.feed({"type": kind, "delta": ""})
    assert reader.progress == 0
    reader.feed({"type": "response.output_text.delta", "delta": "a"})
    assert reader.progress == 1


def assistant_turns(body):
    return [message for message in body["messages"] if message["role"] == "assistant"]


SIGNED = {"google": {"thought_signature": "c2ln"}}


@both
@pytest.mark.parametrize(
    ("delta", "kept"),
    [
        (fragment("{}", name="stock", id="a", extra_content=SIGNED), "c2ln"),
        (
            chunk(
                reasoning_content="Count.",
                tool_calls=fragment("{}", name="stock", id="a")["choices"][0]["delta"][
                    "tool_calls"
                ],
            ),
            "Count.",
        ),
    ],
)
def test_a_server_gets_its_own_reasoning_back_and_no_other_does(model, delta, kept):
    with ChatServer(events(delta, DONE), "Three.") as own, ChatServer("Yes.") as other:
        session = AGENT.run("Any?", provider=Provider(model, base_url=own.url))
        AGENT.run(session.user("Sure?"), provider=Provider(model, base_url=other.url))
    assert kept in json.dumps(own.requests[1]) and kept not in json.dumps(other.requests)


def test_a_server_that_refuses_its_own_reasoning_is_not_sent_it_again():
    def reply(body):
        if "reasoning_content" in json.dumps(body):
            return error(400, "Property 'reasoning_content' is unsupported.")
        return events(chunk(reasoning_content="Hm."), chunk("stop", content="Fine."))

    with ChatServer(reply) as server:
        session = rath.Session().to(Provider(OPENAI, base_url=server.url))
        for _ in range(3):
            session = AGENT.run(session.user("Hi"))
    assert len(server.requests) == 4


@pytest.mark.parametrize(
    ("model", "field", "words"),
    [
        ("gemini-3-pro", "thought_signature", "Function call is missing a thought_signature."),
        (
            "kimi",
            "reasoning_content",
            "reasoning_content is missing in assistant tool call message",
        ),
    ],
)
def test_a_gateway_that_demands_reasoning_gets_a_placeholder_for_foreign_calls(model, field, words):
    def reply(body):
        return "Yes." if field in json.dumps(assistant_turns(body)[0]) else error(400, words)

    with ChatServer(CALL, "Three.") as first, ChatServer(reply) as server:
        session = AGENT.run("Any?", provider=Provider(OPENAI, base_url=first.url))
        for _ in range(2):
            session = AGENT.run(
                session.user("Sure?"), provider=Provider(model, base_url=server.url)
            )
    assert len(server.requests) == 3


def test_a_schema_is_completed_at_any_depth_and_its_values_are_left_alone():
    bare, pair = {"type": "object"}, [{"type": "string"}, {"type": "integer"}]
    properties = {"type": {"type": ["array", "null"]}, "pair": {"type": "array", "items": pair}}
    done = complete({"properties": properties, "$defs": {"a": {"anyOf": [bare]}}, "default": bare})
    assert done["properties"]["type"]["items"] == {}
    assert done["properties"]["pair"]["items"] == {"anyOf": pair}
    assert (done["$defs"]["a"]["anyOf"], done["default"]) == ([bare | {"properties": {}}], bare)


@both
@pytest.mark.parametrize("scheme", ["socks", "socks5", "socks5h"])
@pytest.mark.parametrize("variable", ["ALL_PROXY", "http_proxy"])
def test_a_socks_proxy_is_named_unless_the_server_is_exempt(model, scheme, variable, monkeypatch):
    for kind in ("http", "https", "all", "no"):
        monkeypatch.delenv(f"{kind}_proxy", raising=False)
        monkeypatch.delenv(f"{kind.upper()}_PROXY", raising=False)
    with ChatServer("Hello") as server, ChatServer() as proxy:
        monkeypatch.setenv(variable, proxy.url.replace("http", scheme).removesuffix("/v1"))
        provider = Provider(model, base_url=server.url)
        with pytest.raises(ConfigError, match=f"{variable.upper()} names a SOCKS proxy"):
            asyncio.run(AGENT.arun("Hi", provider=provider))
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        assert asyncio.run(AGENT.arun("Hi", provider=provider)).text == "Hello"
    assert proxy.connections == 0
