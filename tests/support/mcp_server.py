"""An MCP server on the official SDK: `python mcp_server.py [http PORT [legacy]]`."""

import base64
import os
import socket
import sys
from pathlib import Path

import anyio
import uvicorn
from mcp import types
from mcp.server.mcpserver import MCPServer
from mcp.server.mcpserver.exceptions import ToolError

KEY = "made-up-key-123"
PICTURE = b"\x89PNG" + bytes(2**21)


async def in_three_pages(ctx, call_next):
    result = await call_next(ctx)
    if ctx.method != "tools/list":
        return result
    page = int((ctx.params or {}).get("cursor") or 0)
    more = {"nextCursor": str(page + 1)} if page < 2 else {}
    return {**result, "tools": result["tools"][page::3], **more}


server = MCPServer("test", middleware=[in_three_pages], log_level="ERROR")


def named(name):
    server.tool(name=name)(lambda: f"I am {name}")


for odd in ("a.b", "a_b", "x" * 80):
    named(odd)


@server.tool()
def add(a: int, b: int) -> int:
    """Add two numbers."""
    return a + b


@server.tool()
def pid() -> int:
    return os.getpid()


@server.tool()
def refuse() -> str:
    raise ToolError(f"The key {KEY} has no access.")


@server.tool()
def die(log: str) -> str:
    with open(log, "a") as file:
        file.write("called\n")
    os._exit(1)


@server.tool()
async def hang(folder: str) -> str:
    Path(folder, "started").touch()
    try:
        await anyio.sleep_forever()
    finally:
        Path(folder, "cancelled").touch()


@server.tool()
def give(result: dict) -> types.CallToolResult:
    return types.CallToolResult.model_validate(result)


@server.tool()
def picture() -> types.ImageContent:
    return types.ImageContent(data=base64.b64encode(PICTURE).decode(), mime_type="image/png")


def serve_http(port, legacy):
    inner = server.streamable_http_app()

    async def app(scope, receive, send):
        headers = dict(scope.get("headers", ()))
        if scope["type"] == "http" and headers.get(b"authorization") != f"Bearer {KEY}".encode():
            status = 401
        elif legacy and headers.get(b"mcp-method") == b"server/discover":
            status = 400  # As the servers do that still have sessions.
        else:
            await inner(scope, receive, send)
            return
        await send({"type": "http.response.start", "status": status})
        await send({"type": "http.response.body"})

    listener = socket.create_server(("127.0.0.1", port))
    print(listener.getsockname()[1], flush=True)
    uvicorn.Server(uvicorn.Config(app, log_level="critical")).run([listener])


if __name__ == "__main__":
    if sys.argv[1:2] == ["http"]:
        serve_http(int(sys.argv[2]), "legacy" in sys.argv)
    else:
        print("chatter\n" * 20_000, file=sys.stderr)  # More than a pipe holds.
        server.run()
