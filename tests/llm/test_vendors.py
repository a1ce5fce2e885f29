"""Anthropic, Gemini, Mistral and DeepSeek, through the real litellm."""

import base64
import json

import pytest

import rath
from rath.errors import ConfigError, ContextOverflowError, IncompleteError, ProviderError
from rath.events import ReasoningDelta, Retrying
from rath.llm import File, Image, Provider, Reasoning, Text, ToolCall, ToolSpec
from rath.llm import RathLLMMessage as M
from tests.support.asking import HI, LITELLM, OPENAI, assert_a_timeout_hangs_up, stream
from tests.support.chat_server import ChatServer, Raw, error
from tests.support.vendor_servers import (
    AnthropicServer,
    DeepSeekServer,
    GeminiServer,
    MistralServer,
)

VENDORS = [AnthropicServer, GeminiServer, MistralServer, DeepSeekServer]
every = pytest.mark.parametrize("vendor", VENDORS)
CALL = ToolCall("a", "f", '{"x": 1}')
TOOLS = (ToolSpec("f", "Does it.", {"type": "object", "properties": {}}),)
SCHEMA = {
    "type": "object",
    "properties": {"colour": {"type": "string"}},
    "required": ["colour"],
    "additionalProperties": False,
}
PNG, PDF = Image(b"\x89PNG picture"), File(b"%PDF-1 document")


@every
def test_reasoning_text_calls_and_usage_are_read(vendor):
    with vendor([Reasoning("Hm, so."), "Hello", CALL, ToolCall("b", "f", "{}")]) as server:
        *deltas, response = stream(server.provider(store=False, max_tokens=50), tools=TOOLS)
    message = response.primary_choice.message
    assert "".join(d.text for d in deltas if isinstance(d, ReasoningDelta)) == "Hm, so."
    assert (message.reasoning, message.content) == ("Hm, so.", "Hello")
    assert [json.loads(call.arguments) for call in message.tool_calls] == [{"x": 1}, {}]
    assert (response.usage.input_tokens, response.usage.output_tokens) == (10, 5)
    assert (response.primary_choice.finish_reason, response.model) == ("tool_calls", "served")


@every
@pytest.mark.parametrize("how", ["end", "drop"])
def test_a_cut_reply_is_retried_and_then_raises(vendor, how):
    with vendor(lambda body: server.stream("Hel", CALL, cut=how)) as server:
        with pytest.raises(IncompleteError) as caught:
            stream(server.provider(), tools=TOOLS)
        assert (caught.value.reason, caught.value.partial) == ("cut", "Hel")
        assert len(server.requests) == 3


@every
def test_an_error_in_the_stream_voids_the_attempt(vendor):
    with vendor(lambda body: server.stream("Hel", failure="Overloaded"), "Hello") as server:
        items = stream(server.provider())
    [retry] = [item for item in items if isinstance(item, Retrying)]
    assert "Overloaded" in str(retry.error)
    assert items[-1].primary_choice.message.content == "Hello"


@every
def test_a_stalled_reply_times_out(vendor):
    with vendor("Warm.", lambda body: server.stream("Hel", cut="stall")) as server:
        stream(server.provider())
        assert_a_timeout_hangs_up(
            server, lambda timeout: stream(server.provider(timeout=timeout, max_retries=0))
        )


@pytest.mark.parametrize(
    ("vendor", "finish", "raised"),
    [
        (AnthropicServer, "max_tokens", IncompleteError),
        (AnthropicServer, "refusal", IncompleteError),
        (AnthropicServer, "a_new_reason", ProviderError),
        (GeminiServer, "MAX_TOKENS", IncompleteError),
        (GeminiServer, "SAFETY", IncompleteError),
        (GeminiServer, "MALFORMED_FUNCTION_CALL", ProviderError),
        (GeminiServer, "UNEXPECTED_TOOL_CALL", ProviderError),
        (MistralServer, "model_length", IncompleteError),
        (MistralServer, "error", ProviderError),
        (DeepSeekServer, "length", IncompleteError),
        (DeepSeekServer, "insufficient_system_resource", ProviderError),
    ],
)
def test_a_bad_ending_raises_and_runs_no_tool(vendor, finish, raised):
    ran = []

    def f(x: int) -> None:
        ran.append(x)

    with vendor(lambda body: server.stream("Hel", CALL, finish=finish)) as server:
        with pytest.raises(raised):
            rath.Agent(tools=[f], provider=server.provider(max_retries=0)).run("Go")
        assert (ran, len(server.requests)) == ([], 1)


@pytest.mark.parametrize(
    ("vendor", "words"),
    [
        (AnthropicServer, "prompt is too long: 201000 tokens > 200000 maximum"),
        (GeminiServer, "The input token count (9) exceeds the maximum number of tokens allowed"),
        (
            MistralServer,
            "Prompt contains 9 tokens, too large for model with 8 maximum context length",
        ),
        (DeepSeekServer, "This model's maximum context length is 8 tokens."),
    ],
)
def test_an_overflow_is_named_and_not_retried(vendor, words):
    with vendor(lambda body: server.error(400, words)) as server:
        with pytest.raises(ContextOverflowError):
            stream(server.provider(), output_schema=SCHEMA)
        assert len(server.requests) == 1


@every
def test_a_lasting_failure_takes_three_requests_and_shows_no_key(vendor):
    page = Raw(b"<html>Bad gateway</html>", status=502, content_type="text/html")
    with vendor(
        page, page, lambda body: server.error(429, "made-up-key", {"retry-after": "7"})
    ) as server:
        with pytest.raises(ProviderError) as caught:
            stream(server.provider(api_key="made-up-key"))
        assert (caught.value.status, caught.value.retry_after, len(server.requests)) == (429, 7, 3)
        assert "made-up-key" not in str(caught.value)


def test_a_setting_that_the_vendor_lacks_is_named():
    with AnthropicServer("Fine.") as server:
        with pytest.raises(ConfigError, match="frequency_penalty"):
            stream(server.provider(frequency_penalty=1))
        stream(server.provider(frequency_penalty=1, extra={"drop_params": True}))
    assert len(server.requests) == 1


RESULT = M("tool", "", tool_call_id="a", name="f")
HISTORIES = {
    "an answer last": [*HI, M("assistant", "a", name="x")],
    "an answer first": [M("assistant", None, [CALL]), RESULT],
    "systems": [M("system", "a"), *HI, M("system", "b"), M("assistant", " "), *HI],
    "a user after a result": [*HI, M("assistant", None, [CALL]), RESULT, *HI],
    "broken arguments": [*HI, M("assistant", " ", [ToolCall("a", "f", '{"x')]), RESULT],
    "two authors": [
        *HI,
        M("assistant", "a", name="x"),
        M("assistant", None, [CALL], name="y"),
        RESULT,
    ],
}


@every
@pytest.mark.parametrize("tools", [TOOLS, None])
def test_any_history_is_accepted(vendor, tools):
    with vendor(lambda body: "Fine.") as server:
        for messages in HISTORIES.values():
            stream(server.provider(reasoning_effort="high"), messages, tools=tools)
    assert [("tools" in body) for body in server.requests] == [bool(tools)] * len(HISTORIES)


@pytest.mark.parametrize("vendor", VENDORS[:3])
def test_images_and_files_arrive_in_order(vendor):
    parts = [Text("See"), PNG, PDF, File(b"a;b", filename="t.csv")]
    with vendor("Fine.", "Fine.") as server:
        stream(server.provider(), [M("user", "See", parts=parts)])
        stream(server.provider(), [M("user", "See", parts=[Text("See"), PDF])])
    picture, document = (base64.b64encode(part.data).decode() for part in (PNG, PDF))
    first, second = map(json.dumps, server.requests)
    places = [first.index(piece) for piece in ("See", picture, document, "a;b")]
    assert places == sorted(places)
    assert document in second


@pytest.mark.parametrize("vendor", [AnthropicServer, MistralServer])
def test_a_file_by_url_is_passed_on(vendor):
    with vendor("Fine.") as server:
        url = server.url.replace("http:", "https:") + "/report"
        stream(server.provider(), [M("user", "", parts=[File(url)])])
    [part] = server.requests[0]["messages"][-1]["content"]
    assert url == (part.get("document_url") or part["source"]["url"])


@pytest.mark.parametrize("part", [PNG, PDF])
def test_deepseek_refuses_a_new_attachment_and_is_told_of_an_old_one(part):
    asked = M("user", "See", parts=[Text("See"), part])
    with DeepSeekServer("Fine.") as server:
        with pytest.raises(ConfigError, match="cannot read"):
            stream(server.provider(), [asked])
        stream(server.provider(), [asked, M("assistant", "A cat."), *HI])
    assert "not shown" in server.requests[0]["messages"][0]["content"]


def test_a_deepseek_model_with_vision_gets_the_image():
    with DeepSeekServer("Fine.") as server:
        stream(server.provider("deepseek/deepseek-v4-flash"), [M("user", "", parts=[PNG])])
    assert PNG.as_url() in json.dumps(server.requests)


@pytest.mark.parametrize(
    ("vendor", "model", "sent"),
    [
        (AnthropicServer, None, True),
        (AnthropicServer, "anthropic/claude-3-haiku-20240307", False),
        (GeminiServer, None, True),
        (MistralServer, None, True),
        (DeepSeekServer, None, False),
    ],
)
def test_an_output_schema_goes_only_where_it_is_no_tool(vendor, model, sent):
    with vendor("{}", "{}") as server:
        stream(server.provider(model), output_schema=SCHEMA)
        stream(server.provider(model), output_schema=SCHEMA, tools=TOOLS)
    assert ["colour" in json.dumps(body) for body in server.requests] == [sent, False]
    assert "tools" not in server.requests[0]


@pytest.mark.parametrize("model", [OPENAI, LITELLM])
def test_an_output_schema_is_sent_for_an_object_without_tools(model):
    with ChatServer(lambda body: "{}") as server:
        provider = Provider(model, base_url=server.url)
        stream(provider, output_schema=SCHEMA)
        stream(provider, output_schema=SCHEMA, tools=TOOLS)
        stream(provider, output_schema={"type": "array"})
    form = {"name": "output", "schema": SCHEMA, "strict": False}
    forms = [body.get("response_format") for body in server.requests]
    assert forms == [{"type": "json_schema", "json_schema": form}, None, None]


@pytest.mark.parametrize("model", [OPENAI, LITELLM])
def test_a_refused_schema_is_dropped_and_remembered_only_if_that_helped(model):
    with ChatServer(error(400), error(400), error(400), "{}", "{}") as server:
        provider = Provider(f"{model}-old", base_url=server.url)
        with pytest.raises(ProviderError):
            stream(provider, output_schema=SCHEMA)
        stream(provider, output_schema=SCHEMA)
        stream(provider, output_schema=SCHEMA)
    sent = ["response_format" in body for body in server.requests]
    assert sent == [True, False, True, False, False]
