"""What the clients send, and on which connections."""

import asyncio
import json
import resource
import subprocess
import sys
import threading

import pytest

from rath.errors import ConfigError
from rath.llm import File, Image, Provider, Text, ToolCall, ToolSpec
from rath.llm import RathLLMMessage as M
from rath.llm.history import GO_ON, strict_turns
from rath.llm.openai.sdk import endpoint_of
from tests.support.asking import HI, LITELLM, OPENAI, TRANSLATED, astream, stream
from tests.support.chat_server import ChatServer, error, stall

both = pytest.mark.parametrize("model", [OPENAI, LITELLM])
every = pytest.mark.parametrize("model", [OPENAI, LITELLM, *TRANSLATED])
TOOLS = (ToolSpec("f", "Does it.", {"type": "object", "properties": {}}),)
ON = GO_ON.content


def sent(model, messages=HI, settings=None, **request):
    with ChatServer("Fine.") as server:
        stream(Provider(model, base_url=server.url, **settings or {}), messages, **request)
    return server.requests[0]


def call_user_function(arguments="{}", result="1"):
    call = M("assistant", None, [ToolCall("a", "f", arguments)])
    return [*HI, call, M("tool", result, tool_call_id="a", name="f")]


@both
def test_only_what_is_set_is_sent_and_no_tool_settings_without_tools(model):
    settings = {"temperature": 0, "parallel_tool_calls": True, "extra": {"top_k": 3}}
    assert sent(model, settings=settings, tools=(), tool_choice="none") == {
        "model": "m",
        "messages": [{"role": "user", "content": "Hi"}],
        "stream": True,
        "stream_options": {"include_usage": True},
        "temperature": 0,
        "top_k": 3,
    }


@both
def test_tool_choice_is_a_mode_a_name_or_a_dict(model):
    named = {"type": "function", "function": {"name": "f"}}
    for choice, wire in [("required", "required"), ("f", named), (named, named)]:
        assert sent(model, tools=TOOLS, tool_choice=choice)["tool_choice"] == wire
    with pytest.raises(ConfigError, match=r"one of \['f'\]"):
        sent(model, tools=TOOLS, tool_choice="g")


HISTORIES = {
    "systems": ([M("system", "a"), *HI, M("system", "b")], ["a\n\nb", "Hi"]),
    "users": ([*HI, M("assistant", " "), M("user", "b"), M("user", "")], ["Hi\n\nb"]),
    "an answer last": ([*HI, M("assistant", "a", name="x")], ["Hi", "a", ON]),
    "two authors": (
        [*HI, M("assistant", "a", name="x"), M("assistant", "b", name="y"), *HI],
        ["Hi", "a", ON, "b", "Hi"],
    ),
    "imported": ([*HI, M("assistant", "a"), M("assistant", "b"), *HI], ["Hi", "a\n\nb", "Hi"]),
    "an answer first": ([M("assistant", "a"), *HI], [ON, "a", "Hi"]),
    "only instructions": ([M("system", "a")], ["a", ON]),
    "tool traffic": (
        call_user_function(),
        ["Hi", "[I called the tool f with {}]", "[The tool f returned: 1]"],
    ),
    "a lone surrogate": ([M("user", "a\ud800é\0")], ["a\ufffdé\0"]),
}


@both
@pytest.mark.parametrize("case", HISTORIES)
def test_any_history_is_shaped_for_a_strict_server(model, case):
    messages, contents = HISTORIES[case]
    assert [message["content"] for message in sent(model, messages)["messages"]] == contents


def test_forks_that_share_a_message_are_each_joined_with_their_own():
    for text in "aba":
        assert strict_turns([*HI, M("user", text)], False)[0].content == f"Hi\n\n{text}"


@both
@pytest.mark.parametrize(
    ("arguments", "replayed"),
    [
        ('{"x":"ab', {"invalid_arguments": '{"x":"ab'}),
        ("[1]", {"invalid_arguments": "[1]"}),
        ('{"x":"\\ud800"}', {"x": "\ufffd"}),
        ("", {}),
    ],
)
def test_arguments_are_replayed_as_a_valid_object(model, arguments, replayed):
    call = sent(model, call_user_function(arguments, result=""), tools=TOOLS)["messages"][1][
        "tool_calls"
    ][0]
    assert json.loads(call["function"]["arguments"]) == replayed


@both
def test_attachments_go_as_parts_in_order(model):
    image, pdf = Image(b"\x89PNG"), File(b"%PDF-1")
    parts = [Text("See"), image, pdf, File("é".encode("utf-16"), filename="a.txt")]
    assert sent(model, [*HI, M("user", "See", parts=parts)])["messages"][0]["content"] == [
        {"type": "text", "text": "Hi"},
        {"type": "text", "text": "See"},
        {"type": "image_url", "image_url": {"url": image.as_url()}},
        {"type": "file", "file": {"filename": "file.pdf", "file_data": pdf.as_url()}},
        {"type": "text", "text": "[The file a.txt:]\né"},
    ]


@both
def test_a_history_that_a_server_holds_is_refused(model):
    with pytest.raises(ConfigError, match="only the server holds"):
        sent(model, [M("assistant", response_id="r", held_by_server=True), *HI])


@both
def test_the_name_of_max_tokens_is_swapped_once_and_remembered(model):
    refusal = error(400, "No.", code="unsupported_parameter", param="max_tokens")
    with ChatServer(refusal, "a", "b") as server:
        provider = Provider(f"{model}-new", base_url=server.url, max_tokens=9, max_retries=0)
        stream(provider)
        stream(provider)
    limits = [(r.get("max_tokens"), r.get("max_completion_tokens")) for r in server.requests]
    assert limits == [(9, None), (None, 9), (None, 9)]


@every
def test_the_openai_key_never_goes_to_another_server(model, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "made-up-ambient")
    with ChatServer("a", "b") as server:
        stream(Provider(model, base_url=server.url))
        stream(Provider(model, base_url=server.url, api_key="own\n", headers={"X-Team": "t"}))
    assert "ambient" not in str(server.headers)
    assert (server.headers[1]["authorization"], server.headers[1]["x-team"]) == ("Bearer own", "t")


@pytest.mark.parametrize("key", [None, "own"])
def test_openais_other_variables_go_only_where_its_key_goes(key, monkeypatch):
    monkeypatch.setenv("OPENAI_ORG_ID", "ambient-org")
    monkeypatch.setenv("OPENAI_PROJECT_ID", "ambient-project")
    monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", "x-gate: ambient\nauthorization: Bearer ambient")
    with ChatServer("a", "b") as server:
        stream(Provider(OPENAI, base_url=server.url, api_key=key, headers={"X-Gate": "g"}))
        monkeypatch.setenv("OPENAI_BASE_URL", server.url)
        stream(Provider(OPENAI, api_key=key))
    other, named = server.headers
    assert "ambient" not in str(other)
    assert (other.get("authorization"), other["x-gate"]) == (key and "Bearer own", "g")
    assert (named["openai-organization"], named["x-gate"]) == ("ambient-org", "ambient")


@pytest.mark.parametrize("key", [None, "own"])
@pytest.mark.parametrize("vendor", ["custom_openai", "aiohttp_openai", "deepinfra", "groq"])
def test_openais_variables_reach_no_other_vendor(vendor, key, monkeypatch):
    for name in ("API_KEY", "ADMIN_KEY", "ORG_ID", "ORGANIZATION", "PROJECT_ID"):
        monkeypatch.setenv(f"OPENAI_{name}", "ambient")
    lines = ["x-gate: ambient", "x-team: ambient", "authorization: Bearer ambient"]
    monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", "\n".join(lines))
    with ChatServer("a") as server:
        stream(Provider(f"{vendor}/m", base_url=server.url, api_key=key, headers={"X-Team": "t"}))
    [sent] = server.headers
    assert "ambient" not in str(sent)
    assert sent["authorization"] == f"Bearer {key or 'none'}"
    assert vendor == "aiohttp_openai" or sent["x-team"] == "t"  # There litellm drops all headers.


def test_a_vendors_own_key_outranks_one_in_openais_custom_headers(monkeypatch):
    monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", "Authorization: Bearer ambient")
    monkeypatch.setenv("DEEPINFRA_API_KEY", "own")
    with ChatServer("a") as server:
        stream(Provider("deepinfra/m", base_url=server.url))
    assert server.headers[0]["authorization"] == "Bearer own"


def test_the_openai_key_goes_to_openai_and_to_the_url_in_the_environment(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "k")
    assert endpoint_of(Provider("m", base_url="https://eu.api.openai.com/v1")).key == "k"
    assert endpoint_of(Provider("m", base_url="https://api.openai.com.invalid/v1")).key == ""
    with ChatServer("a") as server:
        monkeypatch.setenv("OPENAI_BASE_URL", server.url)
        stream(Provider("m"))
    assert (server.paths, server.headers[0]["authorization"]) == (
        ["/v1/chat/completions"],
        "Bearer k",
    )


@pytest.mark.parametrize(
    ("tail", "path", "header"),
    [
        ("/", "/openai/deployments/d/chat/completions?api-version=2024-10-21", "api-key"),
        (
            "/openai?api-version=v",
            "/openai/deployments/d/chat/completions?api-version=v",
            "api-key",
        ),
        ("/openai/v1/", "/openai/v1/chat/completions", "authorization"),
    ],
)
def test_azure_is_asked_at_its_deployment(monkeypatch, tail, path, header):
    with ChatServer("a") as server:
        monkeypatch.setenv("AZURE_OPENAI_ENDPOINT", server.url.removesuffix("/v1") + tail)
        monkeypatch.setenv("AZURE_OPENAI_API_KEY", "azure-key")
        stream(Provider("azure/d", max_tokens=9))
    assert (server.paths, server.requests[0]["max_completion_tokens"]) == ([path], 9)
    assert server.headers[0][header].endswith("azure-key")


def test_a_proxy_in_the_environment_is_used(monkeypatch):
    with ChatServer("a") as proxy, ChatServer() as server:
        monkeypatch.setenv("http_proxy", proxy.url.removesuffix("/v1"))
        monkeypatch.setenv("no_proxy", "")
        stream(Provider(OPENAI, base_url=server.url))
    assert proxy.paths == [f"{server.url}/chat/completions"]


def test_the_bytes_of_a_message_and_a_tool_are_made_once_and_sent_as_they_are():
    message, tool = M("user", "first"), ToolSpec("f", "first", {})
    sent(OPENAI, [message], tools=(tool,))
    for cache in (message._encoded, tool._encoded):
        cache["chat"] = cache["chat"].replace(b"first", b"kept")
    assert json.dumps(sent(OPENAI, [message], tools=(tool,))).count("kept") == 2


@both
def test_blocking_calls_share_one_connection_whatever_their_keys(model):
    with ChatServer(lambda body: "a") as server:
        for key in "abcd":
            stream(Provider(model, base_url=server.url, api_key=key))
    assert server.connections == 1


@pytest.fixture
def many_open_files():
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, 2048), hard))
    yield
    resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))


# By default, aiohttp allows 100 connections, and litellm 500 to a host.
@pytest.mark.parametrize(
    ("model", "count"), [(OPENAI, 300), pytest.param(LITELLM, 510, marks=pytest.mark.slow)]
)
def test_no_pool_caps_the_requests_in_flight(model, count, many_open_files):
    everyone = threading.Barrier(count, timeout=60)

    def echo(body):
        everyone.wait()
        return body["messages"][0]["content"]

    async def ask_all(provider):
        return await asyncio.gather(*(astream(provider, [M("user", str(n))]) for n in range(count)))

    with ChatServer(echo) as server:
        results = asyncio.run(ask_all(Provider(model, base_url=server.url, max_retries=0)))
    assert [int(items[-1].primary_choice.message.content) for items in results] == [*range(count)]


@every
def test_a_cancel_drops_the_connection_and_leaves_no_task(model):
    async def cancel(server):
        task = asyncio.create_task(astream(Provider(model, base_url=server.url)))
        assert await asyncio.to_thread(server.stalled.wait, 60)
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task
        assert await asyncio.to_thread(server.hung_up.wait, 5)
        assert asyncio.all_tasks() == {asyncio.current_task()}

    with ChatServer(stall()) as server:
        asyncio.run(cancel(server))


SIX_RUNS = """
import asyncio, sys, rath
for model in sys.argv[2:]:
    agent = rath.Agent(provider=rath.Provider(model, base_url=sys.argv[1]))
    sessions = [agent.run("Hi") for _ in range(3)]
    sessions += [asyncio.run(agent.arun("Hi")) for _ in range(2)] + [agent.run("Hi")]
    assert [session.text for session in sessions] == ["Hello"] * 6
"""


@pytest.mark.slow
def test_runs_on_several_loops_print_nothing():
    with ChatServer(lambda body: "Hello") as server:
        command = [sys.executable, "-Wdefault", "-c", SIX_RUNS, server.url, OPENAI, LITELLM]
        done = subprocess.run([*command, *TRANSLATED], capture_output=True, text=True)
    assert (done.stdout, done.stderr, len(server.requests)) == ("", "", 24)


@pytest.mark.parametrize(("tail", "header"), [("", "api-key"), ("/openai/v1", "authorization")])
def test_azure_gets_none_of_openais_variables(tail, header, monkeypatch):
    monkeypatch.setenv("OPENAI_ORG_ID", "ambient")
    monkeypatch.setenv("OPENAI_PROJECT_ID", "ambient")
    lines = ["x-gate: ambient", "authorization: Bearer ambient", "Api-Key: ambient"]
    monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", "\n".join(lines))
    monkeypatch.setenv("AZURE_OPENAI_API_KEY", "azure-key")
    with ChatServer("a", "b") as server:
        url = server.url.removesuffix("/v1") + tail
        stream(Provider("azure/d", base_url=url, api="chat"))
        stream(Provider("azure/d", base_url=url, api="chat", headers={"Authorization": "own"}))
    assert "ambient" not in str(server.headers)
    assert server.headers[0][header].endswith("azure-key")
    assert server.headers[1]["authorization"] == "own"


def test_a_key_in_the_url_is_not_logged(caplog):
    caplog.set_level("INFO")
    with ChatServer("a") as server:
        stream(Provider(OPENAI, base_url=f"{server.url}?key=made-up-key"))
    assert "made-up-key" in server.paths[0]
    assert f"POST {server.url}/chat/completions " in caplog.text
    assert "made-up-key" not in caplog.text
