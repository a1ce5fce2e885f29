"""MCP's Streamable HTTP at /mcp. It keeps no MCP session, so any server can take any request."""

from functools import partial
from importlib import import_module
from typing import Any, Literal

from pydantic import BaseModel, Field
from starlette.requests import Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from rath._base.threads import in_thread
from rath.serve.access import Caller
from rath.serve.bodies import read_bytes
from rath.serve.endpoints import Endpoint
from rath.serve.replies import send_in_time
from rath.serve.service import Service

_CALLER = "rath.caller"


class JsonRpcMessage(BaseModel):
    """A message of the Model Context Protocol. Its SDK checks it, and answers in JSON-RPC."""

    jsonrpc: Literal["2.0"]
    id: int | str | None = None
    method: str = Field(examples=["tools/list", "tools/call"])
    params: dict[str, Any] | None = None


def mcp_endpoints(service: Service) -> list[Endpoint]:
    server: Any = None

    async def post(caller: Caller, request: Request) -> ASGIApp:
        nonlocal server
        unread = [bytes(await read_bytes(request, service.max_body_bytes))]
        if server is None:  # The SDK takes a second and much memory to load, and few use it.
            tools = await in_thread(partial(import_module, "rath.serve.mcp.tools"))
            server = server or tools.mcp_server(service, lambda ctx: ctx.request.scope[_CALLER])
        from mcp.server.streamable_http_manager import StreamableHTTPSessionManager

        async def respond(scope: Scope, receive: Receive, send: Send) -> None:
            async def replayed() -> Message:
                return {"type": "http.request", "body": unread.pop()} if unread else await receive()

            # One for each request, since a mounted app has no lifespan in which to run it.
            manager = StreamableHTTPSessionManager(
                server, stateless=True, max_request_body_size=service.max_body_bytes
            )
            async with manager.run():
                await manager.handle_request(
                    {**scope, _CALLER: caller}, replayed, partial(send_in_time, send)
                )

        return respond

    return [
        Endpoint(
            "POST",
            "/mcp",
            post,
            "mcp",
            "Send an MCP message",
            body=JsonRpcMessage,
            streams=True,
            takes_slot=True,
            own_errors=True,
        )
    ]
