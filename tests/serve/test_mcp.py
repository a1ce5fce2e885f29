"""The workflows as MCP tools, to the SDK's own client. test_clients.py has stdio."""

import asyncio

import pytest
from mcp import Client
from mcp.shared.exceptions import MCPError
from starlette.applications import Starlette
from starlette.routing import Mount

import rath
from rath.serve import create_app
from rath.testing import call, scripted
from tests.support.serving import serving


def look_up(ctx: rath.Context) -> str:
    """Find an order."""
    ctx.progress("Page 1 of 2")
    return "Shipped."


@pytest.mark.parametrize("mode", ["auto", "legacy"])
def test_a_workflow_is_a_tool_with_progress_also_in_a_mounted_app(mode):
    orders = rath.Agent(name="orders", tools=[look_up])
    desk = rath.Router([orders], name="desk", description="The shop's desk.")
    namesakes = rath.Agent(name="a b"), rath.Agent(name="a_b", provider=scripted("Own \ud83d"))
    app = create_app(desk, *namesakes, provider=scripted("0", call("look_up"), "It is sent."))
    heard = []

    async def progress(count, total, message):
        heard.append(message)

    async def talk(url):
        async with Client(f"{url}/ai/mcp", mode=mode) as client:
            first, renamed, kept = (await client.list_tools()).tools
            assert (first.name, first.description) == ("desk", "The shop's desk.")
            assert list(first.input_schema["properties"]) == ["input"]
            assert renamed.name.startswith("a_b_") and kept.name == "a_b"
            result = await client.call_tool("desk", {"input": "Where?"}, progress_callback=progress)
            assert (result.content[0].text, result.is_error) == ("It is sent.", False)
            assert (await client.call_tool("a_b", {"input": "Hi"})).content[0].text == "Own \ufffd"
            for bad, name in (
                ({}, "input"),
                ({"input": "Hi", "conversation": "c"}, "conversation"),
            ):
                result = await client.call_tool("desk", bad)
                assert result.is_error and name in result.content[0].text
            with pytest.raises(MCPError, match="Use one of: desk"):
                await client.call_tool("other", {"input": "Hi"})

    with serving(Starlette(routes=[Mount("/ai", app)])) as url:
        asyncio.run(talk(url))
    assert heard == ["Asking orders", "Calling look_up", "Page 1 of 2", "Writing the answer"]
