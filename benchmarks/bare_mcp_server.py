"""The least that relays a model's stream over MCP, on the libraries that rath uses.

`server.py` measures its memory beside rath's. With `--store PATH` it opens SQLite through
SQLAlchemy, but stores nothing.
"""

import json
import socket
import sys

import httpx2
import openai
import uvicorn
from mcp import types
from mcp.server import Server

if sys.argv[1:]:
    import sqlalchemy

    connection = sqlalchemy.create_engine(f"sqlite:///{sys.argv[2]}").connect()

unlimited = httpx2.Limits(max_connections=0)
client = openai.AsyncOpenAI(http_client=openai.DefaultAioHttpClient(limits=unlimited))


async def call_tool(ctx, params):
    body, deltas = {"messages": [{"role": "user", "content": params.arguments["input"]}]}, []
    reply = await client.post("/chat/completions", body=body, cast_to=httpx2.Response, stream=True)
    await ctx.session.report_progress(1, None, "Writing the answer")
    async for line in reply.aiter_lines():
        if line.startswith("data: {"):
            deltas.append(json.loads(line[6:])["choices"][0]["delta"].get("content", ""))
    return types.CallToolResult(content=[types.TextContent(text="".join(deltas))], is_error=False)


app = Server("bare", on_call_tool=call_tool).streamable_http_app(stateless_http=True)
listener = socket.create_server(("127.0.0.1", 0))
print(f"http://127.0.0.1:{listener.getsockname()[1]}/v1", flush=True)
uvicorn.Server(uvicorn.Config(app, log_config=None, ws="none")).run([listener])
