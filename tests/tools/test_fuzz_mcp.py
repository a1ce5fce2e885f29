"""Whatever an MCP server sends ends in a result or a `RathError`."""

import asyncio
import json
import sys
from contextlib import suppress
from pathlib import Path

import pytest

import rath
from rath.errors import ConfigError, DataError, RunError
from tests.tools.fuzzing import ODD_JSON, rounds, with_junk

COMMAND = [sys.executable, "-IS", Path(__file__).parents[1] / "support" / "mcp_raw_server.py"]
# The SDK drops a line that it cannot parse, so the rest would each wait for a timeout.
JUNK = [text for text in ODD_JSON if len(text) <= 400 and text.isascii()]
RESULT = {
    "content": [
        {"type": "text", "text": "a"},
        {"type": "image", "data": "AAE=", "mimeType": "image/png"},
        {"type": "resource", "resource": {"uri": "a://b", "blob": "AgM=", "mimeType": "a/b"}},
        {"type": "resource_link", "name": "b", "uri": "a://b"},
    ],
    "structuredContent": {"a": 1},
    "isError": False,
}
TOOL = {
    "name": "a",
    "description": "A tool.",
    "inputSchema": {"$schema": "x", "type": "object", "properties": {"a": {"pattern": "a"}}},
}


def use(server, text):
    [tool] = server.tools()
    return asyncio.run(tool._invoke(tool._bind(tool._parse(text), rath.Context(None)))).value


def junked(rng, value):
    """An object with junk inside."""
    return text if (text := with_junk(rng, value, JUNK)).startswith("{") else "{}"


@pytest.fixture(scope="module")
def server():
    with rath.MCP(COMMAND) as server:
        yield server


def test_result_is_text_or_an_error_and_the_connection_lasts(server):
    before = use(server, "{}")
    for rng in rounds(150):
        with suppress(RunError, DataError):
            value = use(server, json.dumps({"raw": junked(rng, RESULT)}))
            parts = value if isinstance(value, list) else [value]
            assert all(isinstance(part, str | rath.Image | rath.File) for part in parts)
    assert use(server, "{}") == before


def test_list_of_tools_is_usable_or_a_config_error(tmp_path):
    for rng in rounds(10):
        (tmp_path / "list").write_text(junked(rng, {"tools": [TOOL]}))
        with suppress(ConfigError), rath.MCP(COMMAND, env={"LISTING": f"{tmp_path}/list"}) as it:
            assert all(tool.schema["type"] == "object" for tool in it.tools())


@pytest.mark.parametrize("value", [r'"\ud800"', "1e999"])
def test_arguments_that_the_sdk_cannot_send_are_refused_and_the_connection_lasts(server, value):
    before = use(server, "{}")
    with pytest.raises(DataError):
        use(server, f'{{"a": {value}}}')
    assert use(server, "{}") == before


def test_call_after_a_failure_of_the_transport_reconnects():
    with rath.MCP(COMMAND) as server:
        before = use(server, "{}")
        with pytest.raises(RunError):
            asyncio.run(server.tools()[0].fn(a="\ud800"))
        assert use(server, "{}") != before


def test_reply_that_is_no_json_ends_at_the_timeout():
    with rath.MCP(COMMAND, timeout=0.05) as server, pytest.raises(TimeoutError):
        use(server, '{"raw": "{"}')
