"""One request and its reply on the Responses API. Chaining is in test_responses_chain.py."""

import json
from pathlib import Path

import attrs
import pytest

import rath
from rath.errors import ConfigError, ContextOverflowError, IncompleteError, ProviderError
from rath.events import Done, ReasoningDelta, Retrying, SearchResult, TextDelta
from rath.llm import Provider, ToolCall, Usage
from rath.llm.client import _RESPONSES, _backend
from tests.support.asking import stream
from tests.support.chat_server import DONE, ChatServer, Raw, error, events
from tests.support.responses_server import End, ResponsesServer, Say, Think

CAPTURES = Path(__file__).parents[1] / "fixtures" / "captures"


def captured(name, status=200):
    return Raw((CAPTURES / name).read_bytes(), status=status)


def said(items, kind):
    return "".join(item.text for item in items if isinstance(item, kind))


def test_reasoning_text_and_usage_stream():
    reply = [Think("First."), Think("Second."), Say("Looking.", "commentary"), "Hello"]
    with ResponsesServer(reply) as server:
        provider = server.provider(reasoning_effort="low", max_tokens=50, temperature=0)
        *items, done = rath.Agent("Be kind.").stream("Hi", provider=provider)
    assert isinstance(done, Done)
    assert said(items, ReasoningDelta) == "First.\n\nSecond.\n\nLooking."
    assert said(items, TextDelta) == done.session.text == "Hello"
    assert (done.usage, done.response_id) == (Usage(10, 5, 4, 2), *server.stored)
    assert server.requests[0] == {
        "model": "m",
        "stream": True,
        "instructions": "Be kind.",
        "input": [{"type": "message", "role": "user", "content": "Hi"}],
        "reasoning": {"effort": "low", "summary": "auto"},
        "max_output_tokens": 50,
        "temperature": 0,
    }


@pytest.mark.parametrize(
    ("provider", "responses"),
    [
        (Provider("gpt-5.2"), True),
        (Provider("openai/m", base_url="https://eu.api.openai.com/v1"), True),
        (Provider("openai/m", base_url="https://api.openai.com.invalid/v1"), False),
        (Provider("gpt-5.2", api="chat"), False),
        (Provider("azure/d"), False),
        (Provider("azure/d", api="responses"), True),
    ],
)
def test_responses_is_the_default_on_openais_own_endpoint(provider, responses):
    assert (_backend(provider) is _RESPONSES) == responses


@pytest.mark.parametrize(
    ("tail", "path"),
    [
        ("", "/openai/v1/responses"),
        ("/openai/v1/", "/openai/v1/responses"),
        ("?api-version=2025-04-01-preview", "/openai/responses?api-version=2025-04-01-preview"),
    ],
)
def test_azure_names_the_deployment_in_the_body(tail, path):
    with ResponsesServer("Hi") as server:
        url = server.url.removesuffix("/v1") + tail
        stream(server.provider("azure/d", base_url=url, api_key="azure-key"))
    assert (server.paths, server.requests[0]["model"]) == ([path], "d")
    assert "azure-key" in str(server.headers[0])


@pytest.mark.parametrize(
    ("reply", "reason"),
    [
        ([ToolCall("a", "f", '{"x'), End("incomplete", "max_output_tokens")], "length"),
        (["Hel", End("incomplete", "content_filter")], "content_filter"),
        (Say("No.", refusal=True), "refusal"),
        ([ToolCall("a", "f"), End("cut")], "cut"),
        (events({"type": "response.output_text.delta", "delta": "Hel"}, DONE), "cut"),
    ],
)
def test_a_reply_that_is_not_whole_raises_and_runs_no_tool(reply, reason):
    ran = []
    agent = rath.Agent(tools=[rath.tool(lambda: ran.append(1), name="f")])
    with ResponsesServer(reply) as server, pytest.raises(IncompleteError) as caught:
        agent.run("Hi", provider=server.provider(max_retries=0))
    assert (caught.value.reason, ran) == (reason, [])


@pytest.mark.parametrize(
    ("reply", "kind", "words"),
    [
        ([End("failed", "invalid_prompt")], ProviderError, "invalid_prompt: It failed"),
        (events({"type": "error", "code": "invalid_x", "message": "No."}), ProviderError, "No."),
        (error(400, code="context_length_exceeded"), ContextOverflowError, "Shorten"),
        (Raw(b"<html>Log in</html>"), ProviderError, "/v1/responses answered 200.*Log in"),
        (events({"type": "response.output_item.done", "item": 3}), ProviderError, "answered 200"),
    ],
)
def test_a_lasting_failure_is_not_retried(reply, kind, words):
    with ResponsesServer(reply) as server, pytest.raises(kind, match=words):
        stream(server.provider())
    assert len(server.requests) == 1


def test_a_failed_or_cut_reply_is_retried():
    with ResponsesServer([End("failed", "server_error")], ["Hel", End("cut")], "Hello") as server:
        *items, done = rath.Agent().stream("Hi", provider=server.provider())
    assert [item.attempt for item in items if isinstance(item, Retrying)] == [1, 2]
    assert done.session.text == "Hello"


def test_a_stall_times_out_and_the_fallback_answers():
    with ResponsesServer(Raw(then="ping")) as first, ChatServer("Hello") as second:
        spare = Provider("m", base_url=second.url)
        items = stream(first.provider(timeout=0.1, max_retries=0, fallback=spare))
    assert items[0].error.code == "timeout"
    assert items[-1].primary_choice.message.content == "Hello"


def test_images_and_files_are_sent_as_input_parts():
    session = rath.Session().user(
        "Look",
        rath.Image(b"\x89PNG"),
        rath.File(b"%PDF-1", filename="a.pdf"),
        rath.File("https://files.invalid/b.pdf"),
        rath.File(b"x,y", filename="c.csv"),
    )
    with ResponsesServer("Seen") as server:
        rath.Agent().run(session, provider=server.provider())
    pdf = "data:application/pdf;base64,JVBERi0x"
    assert server.requests[0]["input"][0]["content"] == [
        {"type": "input_text", "text": "Look"},
        {"type": "input_image", "image_url": "data:image/png;base64,iVBORw==", "detail": "auto"},
        {"type": "input_file", "filename": "a.pdf", "file_data": pdf},
        {"type": "input_file", "file_url": "https://files.invalid/b.pdf"},
        {"type": "input_text", "text": "[The file c.csv:]\nx,y"},
    ]


@attrs.frozen
class Count:
    n: int


def test_an_output_type_goes_with_tools_and_a_correction_does_not_enter_the_chain():
    agent = rath.Agent(output=Count, tools=[rath.tool(lambda: 1, name="f")])
    with ResponsesServer(ToolCall("a", "f"), "one", '{"n": 1}', '{"n": 2}', "[1]") as server:
        provider = server.provider(tool_choice="f", extra={"text": {"verbosity": "low"}})
        session = agent.run("Count", provider=provider)
        assert agent.run(session.user("Again")).parse(Count) == Count(2)
        rath.Agent(output=list[int]).run("List", provider=server.provider())
    first, second, *_, last = server.requests
    assert first["tool_choice"] == {"type": "function", "name": "f"}
    assert second["tool_choice"] == "auto"
    assert (first["text"]["format"]["strict"], first["text"]["verbosity"]) == (False, "low")
    assert "text" not in last
    assert '"one"' in json.dumps(server.seen[2]) and '"one"' not in json.dumps(server.seen[3])


@pytest.mark.parametrize("setting", [{"seed": 1}, {"stop": "x"}, {"extra": {"input": []}}])
def test_a_setting_that_cannot_be_sent_is_named(setting):
    with ResponsesServer() as server, pytest.raises(ConfigError, match=r"'seed'|'stop'|'input'"):
        stream(server.provider(**setting))
    assert server.requests == []


@pytest.mark.parametrize("name", ["responses_stream.sse", "responses.json"])
def test_llama_cpp_captures_of_text(name):
    with ResponsesServer(captured(name)) as server:
        response = stream(server.provider())[-1]
    assert response.primary_choice.message.content == "The capital of France is Paris."
    assert (response.usage.input_tokens, response.usage.reasoning_tokens) == (37, None)


def test_llama_cpp_captures_of_a_call_and_a_refusal_to_chain():
    cities = []

    def get_temperature(city: str) -> int:
        cities.append(city)
        return 17

    replies = [captured("responses_tool_stream.sse"), captured("responses_previous_id.json", 400)]
    replies += [captured("responses_tool_result.json"), captured("responses_stream.sse")]
    agent = rath.Agent(tools=[get_temperature])
    with ChatServer(*replies, strict=False) as server:
        session = agent.run("Paris?", provider=Provider("m", base_url=server.url, api="responses"))
        assert "17 degrees" in session.text
        agent.run(session.user("And its country's capital?"))
    assert cities == ["Paris"]
    assert ["previous_response_id" in r for r in server.requests] == [False, True, False, False]
    assert [len(request["input"]) for request in server.requests] == [1, 1, 3, 5]


def whole(*output):
    return Raw(json.dumps({"status": "completed", "output": output}).encode())


def test_search_results_of_any_shape_are_text_and_numbers():
    hit = {"text": ["t"], "score": float("nan"), "filename": 7}
    search = {"type": "file_search_call", "queries": [1], "results": [hit]}
    with ResponsesServer(whole(search)) as server:
        _, done, _ = stream(server.provider())
    assert (done.queries, done.results) == (("1",), (SearchResult("['t']", 0.0, "7"),))


@pytest.mark.parametrize(
    "item",
    [
        {"type": "file_search_call", "results": [{"score": 10**400}]},
        {"type": "reasoning", "more": json.loads("[" * 150 + "]" * 150)},
    ],
)
def test_output_that_could_not_be_kept_is_refused(item):
    with ResponsesServer(whole(item)) as server, pytest.raises(ProviderError, match="200"):
        stream(server.provider())
