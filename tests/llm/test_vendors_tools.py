"""Hosted tools, citations, and what each wire format gets of tool calls and results."""

import base64
import json
import re

import pytest

import rath
from rath import Citation
from rath.errors import ConfigError
from rath.llm import Provider, ToolCall
from tests.support.chat_server import ChatServer, as_json, error
from tests.support.platform_servers import BedrockServer, OllamaServer
from tests.support.responses_server import Browse, ResponsesServer, Say
from tests.support.vendor_servers import (
    AnthropicServer,
    DeepSeekServer,
    Found,
    GeminiServer,
    MistralServer,
)


class OpenAIServer(ChatServer):
    def provider(self, **settings):
        return Provider("openai/m", base_url=self.url, **settings)


SEEING = [
    OpenAIServer,
    ResponsesServer,
    AnthropicServer,
    GeminiServer,
    MistralServer,
    BedrockServer,
]
URL = "https://example.com/tides"
PAGE = Citation(url=URL, title="Tides")
PNG, PDF = rath.Image(b"\x89PNG picture"), rath.File(b"%PDF-1 document", filename="a.pdf")


def report() -> list:
    """Make a report."""
    return ["See these.", PNG, PDF, rath.File(b"PK\0\1", filename="a.zip")]


def point(at: tuple[float, float], tags: dict, rest: list) -> str:
    """Describe a point."""
    return "Dry."


def encoded(part):
    return base64.b64encode(part.data).decode()


def searching(vendor):
    if vendor is not ResponsesServer:
        return [Found(URL, "Tides", "At six.")]
    note = {"type": "url_citation", "url": URL, "title": "Tides", "start_index": 0, "end_index": 1}
    return [Browse("tides"), Say("At six.", annotations=(note, note))]


@pytest.mark.parametrize("functions", [[], [point]])
@pytest.mark.parametrize(
    ("vendor", "sent", "replayed"),
    [
        (ResponsesServer, {"type": "web_search"}, "web_search_call"),
        (AnthropicServer, {"type": "web_search_20250305", "name": "web_search"}, "encrypted_index"),
        (GeminiServer, {"googleSearch": {}}, "toolCall"),
    ],
)
def test_a_web_search_runs_on_the_provider_and_is_cited(vendor, sent, replayed, functions):
    agent = rath.Agent(tools=[rath.WebSearch(), *functions])
    with (
        vendor(searching(vendor), "You are welcome.") as server,
        rath.open_store(":memory:") as store,
    ):
        provider = server.provider(store=False)
        store.save(agent.run("When is high tide?", provider=provider), "s")
        session = store.load("s")
        assert (session.text, session.citations) == ("At six.", (PAGE,))
        assert agent.run(session.user("Thanks."), provider=provider).citations == ()
    assert sent in server.requests[0]["tools"]
    assert len(server.requests) == 2 and replayed in json.dumps(server.requests[1])


@pytest.mark.parametrize("vendor", [AnthropicServer, GeminiServer])
def test_an_agent_without_the_search_continues_its_session(vendor):
    with vendor(searching(vendor), "Fine.") as server:
        session = rath.Agent(tools=[rath.WebSearch()]).run("When?", provider=server.provider())
        rath.Agent().run(session.user("So?"), provider=server.provider())
    later = json.dumps(server.requests[1])
    assert "At six." in later and not re.search("server_tool_use|toolCall", later)


def test_the_sources_of_a_workflow_that_is_a_tool_are_its_callers_too():
    with (
        AnthropicServer(searching(AnthropicServer)) as inner,
        OpenAIServer(ToolCall("a", "look", '{"input": "When?"}'), "Six.") as outer,
    ):
        look = rath.Agent(name="look", tools=[rath.WebSearch()], provider=inner.provider())
        assert rath.Agent(tools=[look]).run("?", provider=outer.provider()).citations == (PAGE,)


def test_domains_and_a_forced_search_are_sent_in_each_vendors_words():
    agent = rath.Agent(tools=[rath.WebSearch(allowed_domains=["example.com"])])
    with ResponsesServer("a") as openai, AnthropicServer("a") as anthropic:
        for server in (openai, anthropic):
            agent.run("Hi", provider=server.provider(tool_choice="web_search"))
    assert openai.requests[0]["tools"][0]["filters"] == {"allowed_domains": ["example.com"]}
    assert openai.requests[0]["tool_choice"] == {"type": "web_search"}
    assert anthropic.requests[0]["tools"][0]["allowed_domains"] == ["example.com"]
    assert anthropic.requests[0]["tool_choice"] == {"type": "tool", "name": "web_search"}


OWN_TOOLS = {
    ResponsesServer: {"type": "code_interpreter", "container": {"type": "auto"}},
    AnthropicServer: {"type": "code_execution_20250825", "name": "code_execution"},
    GeminiServer: {"codeExecution": {}},
}


@pytest.mark.parametrize("vendor", OWN_TOOLS)
def test_a_hosted_tool_goes_as_it_is_to_its_vendor_and_to_no_other(vendor):
    with vendor("Fine.") as server:
        for owner, definition in OWN_TOOLS.items():
            agent = rath.Agent(tools=[rath.HostedTool(definition)])
            if owner is vendor:
                agent.run("Hi", provider=server.provider())
            else:
                with pytest.raises(ConfigError, match="cannot run it"):
                    agent.run("Hi", provider=server.provider())
    assert [body["tools"] for body in server.requests] == [[OWN_TOOLS[vendor]]]


@pytest.mark.parametrize(
    ("vendor", "tool", "words"),
    [
        (OpenAIServer, rath.WebSearch(), "api='responses', or an anthropic/ model, or a gemini/"),
        (MistralServer, rath.WebSearch(), "cannot run it"),
        (BedrockServer, rath.WebSearch(), "cannot run it"),
        (GeminiServer, rath.WebSearch(allowed_domains=["example.com"]), "cannot run it"),
        (AnthropicServer, rath.FileSearch(vector_store_ids=["a"]), r"FileSearch\(folder\)"),
        (ResponsesServer, rath.FileSearch(vector_store_ids=[*"abc"]), "3 vector stores.*at most 2"),
    ],
)
def test_a_provider_that_lacks_a_hosted_tool_is_not_asked(vendor, tool, words):
    with vendor() as server, ResponsesServer() as first:
        for provider in (server.provider(), first.provider(fallback=server.provider())):
            with pytest.raises(ConfigError, match=words):
                rath.Agent(tools=[tool]).run("Hi", provider=provider)
    assert server.requests == first.requests == []


@pytest.mark.parametrize(
    "make",
    [
        lambda: rath.HostedTool("web_search"),
        lambda: rath.HostedTool({"type": "function", "name": "f"}),
        lambda: rath.HostedTool({"type": object()}),
        lambda: rath.WebSearch(allowed_domains="example.com"),
        lambda: rath.WebSearch(allowed_domains=["https://example.com"]),
    ],
)
def test_a_wrong_definition_is_refused(make):
    with pytest.raises(ConfigError):
        make()


def test_a_hosted_tool_that_waits_for_the_client_is_no_empty_answer():
    reply = as_json({"id": "r", "output": [{"type": "mcp_approval_request", "id": "m"}]})
    agent = rath.Agent(tools=[rath.HostedTool({"type": "mcp", "server_label": "wiki"})])
    with ResponsesServer(reply) as server, pytest.raises(ConfigError, match="mcp_approval_request"):
        agent.run("Hi", provider=server.provider())


def test_a_hosted_file_search_is_cited():
    note = {"type": "file_citation", "file_id": "f1", "filename": "leave.md", "index": 0}
    with ResponsesServer(Say("25 days.", annotations=(note,))) as server:
        session = rath.Agent().run("Leave?", provider=server.provider())
    assert session.citations == (Citation(filename="leave.md", title="leave.md"),)


@pytest.mark.parametrize("vendor", SEEING)
def test_a_tools_image_and_file_arrive_as_such(vendor):
    calls = [ToolCall(id, "report", "{}") for id in "ab"]
    with vendor(calls, "Seen.", "Still.") as server:
        provider = server.provider(store=False)
        session = rath.Agent(tools=[report]).run("Go", provider=provider)
        rath.Agent().run(rath.Session.from_json(session.to_json()).user("And?"), provider=provider)
    assert len(session.chunk_table[2].text) < 200
    assert len(server.requests) == 3
    for sent in map(json.dumps, server.requests[1:]):
        for part in (PNG, PDF):  # As the whole value of a field, and so not inside a text.
            assert len(re.findall(f'(": "|base64,){re.escape(encoded(part))}"', sent)) == 2
        assert "a.zip cannot be shown" in sent


def test_a_tools_image_arrives_at_ollama(monkeypatch):
    with OllamaServer(ToolCall("a", "picture", "{}"), "Seen.") as server:
        monkeypatch.setenv("OLLAMA_API_BASE", server.url)
        picture = rath.tool(lambda: PNG, name="picture")
        rath.Agent(tools=[picture]).run("Go", provider=server.provider())
    assert server.requests[1]["messages"][-1]["images"] == [encoded(PNG)]


@pytest.mark.parametrize("vendor", [OpenAIServer, ResponsesServer, DeepSeekServer])
def test_a_model_that_reads_no_images_gets_a_note(vendor):
    def blind(body):
        return error(400, "No image input.") if encoded(PNG) in json.dumps(body) else "Blind."

    with vendor(ToolCall("a", "report", "{}"), blind) as server:
        assert rath.Agent(tools=[report]).run("Go", provider=server.provider()).text == "Blind."
    assert "image cannot be shown" in json.dumps(server.requests[-1])


@pytest.mark.parametrize("name", ["functions.point", "point<|channel|>x", "地点", "x" * 200])
@pytest.mark.parametrize("vendor", SEEING)
def test_a_name_that_no_server_accepts_does_not_end_the_conversation(vendor, name):
    with vendor(ToolCall("a", name, "{}"), "Sorry.", "Yes.") as server:
        agent = rath.Agent(tools=[point], provider=server.provider())
        assert agent.run(agent.run("Go").user("Again")).text == "Yes."
    assert len(server.requests) == 3


def test_the_members_of_a_tuple_are_told_to_servers_that_read_only_items():
    with OpenAIServer("a") as chat, GeminiServer("a") as gemini:
        for server in (chat, gemini):
            rath.Agent(tools=[point]).run("Go", provider=server.provider())
    ours = chat.requests[0]["tools"][0]["function"]["parameters"]["properties"]
    assert (ours["at"]["items"], ours["tags"]["properties"]) == ({"type": "number"}, {})
    [declared] = next(iter(gemini.requests[0]["tools"][0].values()))
    assert '"items": {"type": "number"}' in json.dumps(declared).lower()


@pytest.mark.parametrize("vendor", [*SEEING, OllamaServer])
def test_on_the_last_round_the_model_is_told_to_answer_and_can_call_nothing(vendor, monkeypatch):
    with vendor(ToolCall("a", "point", '{"at": [1, 2], "tags": {}, "rest": []}'), "Dry.") as server:
        monkeypatch.setenv("OLLAMA_API_BASE", server.url)
        agent = rath.Agent(tools=[point], max_tool_rounds=1)
        session = agent.run("Go", provider=server.provider(parallel_tool_calls=None))
    first, last = map(json.dumps, server.requests)
    assert "Answer now" in last and "Answer now" not in first + session.to_json()
    assert '"none"' in last.lower() or "Describe a point" not in last
