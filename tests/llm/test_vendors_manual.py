"""Runs the manual's example for each vendor, with only its address changed."""

import dataclasses
import re
from pathlib import Path

import pytest

from rath.llm import ToolCall
from tests.support.chat_server import ChatServer
from tests.support.platform_servers import AWS, BedrockServer, OllamaServer, OpenRouterServer
from tests.support.responses_server import ResponsesServer
from tests.support.vendor_servers import AnthropicServer, Found, GeminiServer


def page(name):
    text, names = (Path(__file__).parents[2] / "docs/guides" / name).read_text(encoding="utf-8"), {}
    exec("".join(re.findall(r"^```python\n(.*?)^```$", text, re.DOTALL | re.MULTILINE)), names)
    return names


@pytest.mark.parametrize(
    ("name", "vendor", "variables"),
    [
        ("azure", ResponsesServer, ["AZURE_OPENAI_API_KEY"]),
        ("anthropic", AnthropicServer, ["ANTHROPIC_API_KEY"]),
        ("gemini", GeminiServer, ["GEMINI_API_KEY"]),
        ("bedrock", BedrockServer, [name.upper() for name in AWS]),
        ("openrouter", OpenRouterServer, ["OPENROUTER_API_KEY"]),
        ("ollama", OllamaServer, []),
        ("vllm", ChatServer, []),
    ],
)
def test_each_vendors_example_runs_a_tool_and_answers(name, vendor, variables, monkeypatch):
    names = page("vendors.md")
    with vendor(ToolCall("a", "weather", '{"city": "Oslo"}'), "Sunny.") as server:
        monkeypatch.setenv("OLLAMA_API_BASE", server.url)
        for variable in variables:
            monkeypatch.setenv(variable, "made-up-key")
        assert names["ask"](dataclasses.replace(names[name], base_url=server.url)) == "Sunny."
    assert "Sunny, 21" in str(server.requests[1])
    assert not variables or "made-up-key" in str([server.headers, server.paths])


def test_the_example_of_a_web_search_lists_its_sources():
    with AnthropicServer(Found("https://example.com", "Tides", "At six.")) as server:
        told = page("hosted-tools.md")["research"]("When?", server.provider())
    assert told == "At six.\n- Tides: https://example.com"
