"""Sends through the user's own OpenAI instance, from any thread and any event loop.

This is the only file that uses private parts of another package. An async instance keeps its
connections in its HTTP client, and they work only on the loop that opened them. Neither openai nor
httpx2 has a public way to copy an HTTP client, with its proxy, certificates and hooks, and leave
its connections behind. If a release moves those parts, `for_this_loop` raises a `ConfigError`.
"""

import asyncio
import contextvars
import copy
import socket
import threading
from collections.abc import AsyncGenerator, Callable
from contextlib import AsyncExitStack, suppress
from typing import Any

import aiohttp

from rath.errors import ConfigError


def for_this_loop(client: Any, shared: Any, stack: AsyncExitStack) -> Any:
    """A copy of an async instance whose connections belong to the running loop.

    A connection works only on the loop that opened it. `shared` is this loop's HTTP client, if
    it can stand in for the SDK's default one.

    Raises:
        ConfigError: This version of openai or httpx keeps its connections elsewhere.
    """
    try:
        if shared and type(client._client).__name__ == "AsyncHttpxClientWrapper":
            return client.copy(http_client=shared)
        http = copy.copy(client._client)
        http._transport = _unconnected(http._transport, stack)
        http._mounts = {url: _unconnected(route, stack) for url, route in http._mounts.items()}
    except AttributeError as error:
        raise ConfigError(
            f"rath cannot share this async client between event loops ({error}). Pass a blocking "
            "OpenAI or AzureOpenAI instance, or base_url= and api_key=."
        ) from None
    return client.copy(http_client=http)


def _unconnected(transport: Any, stack: AsyncExitStack) -> Any:
    """A transport with the same proxy and certificates. httpx has no public way to get one."""
    fields, changes = getattr(transport, "__dict__", {}), dict[str, Any]()
    if hasattr(fields.get("_pool"), "_connections"):
        pool = changes["_pool"] = copy.copy(transport._pool)
        pool._connections, pool._requests = [], []
    elif hasattr(transport, "get_client") and isinstance(
        fields.get("client", ...), aiohttp.ClientSession | None
    ):
        changes["client"] = None
    connects = bool(changes)
    for name, inner in fields.items():  # One transport may wrap another, to log or to retry.
        wrapped = hasattr(inner, "handle_async_request") and name != "_pool"
        if wrapped and (fresh := _unconnected(inner, stack)) is not inner:
            changes[name] = fresh
    if changes:
        transport = copy.copy(transport)
        vars(transport).update(changes)
    if connects:
        stack.push_async_callback(transport.aclose)
    return transport


class BlockingExchange:
    """A blocking request on a thread of its own, read like an async response."""

    def __init__(self, send: Callable[[], Any]) -> None:
        self._loop = asyncio.get_running_loop()
        self._queue: asyncio.Queue[bytes | Exception | None] = asyncio.Queue()
        self._response: Any = None
        self._closed = False
        run = contextvars.copy_context().run
        threading.Thread(target=run, args=(self._pump, send), name="rath-http", daemon=True).start()

    def _put(self, item: bytes | Exception | None) -> None:
        with suppress(RuntimeError):  # The loop has closed.
            self._loop.call_soon_threadsafe(self._queue.put_nowait, item)

    def _pump(self, send: Callable[[], Any]) -> None:
        try:
            response = self._response = send()
            try:
                self._put(b"")
                pieces = response.iter_bytes()
                while not self._closed and (piece := next(pieces, None)) is not None:
                    self._put(piece)
            finally:
                response.close()
        except Exception as error:
            self._put(error)
        self._put(None)

    async def next(self) -> bytes | None:
        """Return `b""` once the headers arrive, then each piece of the body, and then `None`."""
        if isinstance(item := await self._queue.get(), Exception):
            raise item
        return item

    async def aiter_bytes(self) -> AsyncGenerator[bytes, None]:
        """The pieces of the body."""
        while (piece := await self.next()) is not None:
            yield piece

    async def aclose(self) -> None:
        """Close the connection, which also unblocks the thread's read."""
        self._closed, response = True, self._response
        # Once the response is closed, or with HTTP/2, the connection may serve another request.
        if response and response.http_version == "HTTP/1.1" and not response.is_closed:
            stream = response.extensions.get("network_stream")
            if stream and (connection := stream.get_extra_info("socket")):
                with suppress(OSError):
                    connection.shutdown(socket.SHUT_RDWR)
