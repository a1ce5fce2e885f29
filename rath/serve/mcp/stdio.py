"""MCP on this process's standard input and output."""

import sys
from contextlib import redirect_stdout

from mcp.server.stdio import stdio_server

from rath.serve.access import Caller
from rath.serve.mcp.tools import mcp_server
from rath.serve.service import Service


async def serve_stdio(service: Service, caller: Caller) -> None:
    """Serve the one client that started this process, until it closes the input."""
    server = mcp_server(service, lambda _: caller)
    async with stdio_server() as (incoming, outgoing):
        with redirect_stdout(sys.stderr):  # Or a tool's print could wait in the buffer until exit.
            await server.run(incoming, outgoing, server.create_initialization_options())
