"""One connection to an MCP server, on a thread of its own.

The SDK's client must be opened and closed by one task, and used on that task's loop. Callers come
from any thread or loop, so they hand their calls over.
"""

from __future__ import annotations

import asyncio
import atexit
import contextvars
import logging
import os
import threading
from collections import deque
from collections.abc import AsyncIterator, Iterable
from concurrent.futures import Future
from contextlib import asynccontextmanager, suppress
from typing import TYPE_CHECKING, Any

from rath._base.http_logs import urls_logged_as
from rath._base.threads import Job
from rath.errors import ConfigError, RunError
from rath.tools.mcp.target import Target, origin_of

if TYPE_CHECKING:
    import httpx2
    import mcp
    from mcp.types import CallToolResult, Tool

log = logging.getLogger("rath.mcp")

MAX_PAGES = 1000
MAX_EVENT_BYTES = 100 * 2**20  # The SDK's 1 MiB is less than a screenshot.
_TAIL_CHARS = 2000
_GOODBYE_SECONDS = 2


class SessionExpired(RunError):
    """The server has forgotten the session, and so refused the call without running it."""


class Connection:
    """A connection that starts opening at once. It cannot be reopened after it has ended.

    Attributes:
        instructions: What the server says about using its tools, once it is connected.
    """

    def __init__(self, target: Target, start_timeout: float) -> None:
        self._target, self._start_timeout = target, start_timeout
        self._pid = os.getpid()
        self._lock = threading.Lock()
        self._stderr: deque[str] = deque(maxlen=20)
        self._status = self.instructions = ""
        self._stop: Future[None] = Future()  # Cancelled to request a stop, which is safe to repeat.
        self._ready: Future[list[Tool] | str] = Future()
        self._ready.set_running_or_notify_cancel()  # One waiter's cancel must not reach the rest.
        # In an empty context, or it would keep the run that opened it in memory.
        self.job = contextvars.Context().run(Job, self._own)
        _open.add(self)
        self.job.outcome.add_done_callback(lambda _: _open.discard(self))

    @property
    def running(self) -> bool:
        """Whether its thread has work left. After a fork, that thread is the parent's."""
        return self._pid == os.getpid() and not self.job.outcome.done()

    @property
    def usable(self) -> bool:
        """Whether it may take more calls."""
        return self.running and not self._stop.done()

    def stop(self) -> None:
        """Begin to close, and return at once. A finalizer can call it."""
        self._stop.cancel()

    async def tools(self) -> list[Tool]:
        """What the server listed, once it is connected, or a `ConfigError` that says why not."""
        listed = await asyncio.wrap_future(self._ready)
        if isinstance(listed, str):
            raise ConfigError(listed)
        return listed

    async def call(self, name: str, arguments: dict[str, Any]) -> CallToolResult:
        """Send one call, after `tools()`. A cancel goes on to the server.

        Raises:
            RunError: There is no result.
        """
        from mcp.shared.exceptions import ConnectionClosedError, SessionNotFoundError

        label = self._target.label
        with self._lock:
            if self._stop.done():
                raise RunError(f"The MCP server '{label}' closed before the call was sent.")
            work = self._client.call_tool(name, arguments)
            with urls_logged_as(origin_of):  # The SDK sends it in the caller's context.
                sent = asyncio.run_coroutine_threadsafe(work, self._loop)
        kind = RunError
        problem = "went away during the call. The call was not repeated, and its outcome is unknown"
        try:
            return await asyncio.wrap_future(sent)
        except asyncio.CancelledError:
            if (task := asyncio.current_task()) and task.cancelling():
                raise
        except ConnectionClosedError as error:
            problem += f" ({_reason(error)})"
        except SessionNotFoundError:
            self.stop()
            kind, problem = SessionExpired, "has forgotten the session"
        except Exception as error:
            problem = f"could not answer the call ({_reason(error)}) {self._status}".rstrip()
        # Raise outside the `except` block, so that the SDK's error, which may quote a key, is not
        # chained.
        raise kind(self._target.without_keys(f"The MCP server '{label}' {problem}."))

    async def _own(self) -> None:
        problem = "it was closed"
        try:
            with urls_logged_as(origin_of):
                await self._serve()
        except TimeoutError:
            if not self._stop.done():
                problem = f"no answer within start_timeout={self._start_timeout:g} s"
        except Exception as error:
            problem = self._status or _reason(error)
        finally:
            with self._lock:
                self.stop()
            if not self._ready.done():
                self._ready.set_result(self._explain(problem))
            await asyncio.sleep(0)  # Calls just handed over become tasks, which the job cancels.

    async def _serve(self) -> None:
        import anyio
        import mcp

        self._loop, closing = asyncio.get_running_loop(), asyncio.Event()

        # Not `Job.cancel`: a native cancel would cut through the SDK's ending of the process.
        def close() -> None:
            closing.set()
            scope.deadline = self._loop.time() + (_GOODBYE_SECONDS if self._ready.done() else 0)

        with anyio.fail_after(self._start_timeout) as scope:
            self._stop.add_done_callback(lambda _: self._loop.call_soon_threadsafe(close))
            transport = self._http() if self._target.url else self._stdio()
            async with mcp.Client(transport, cache=None) as self._client:
                listed = await _list_tools(self._client)
                self.instructions = self._client.instructions or ""
                scope.deadline = float("inf")
                self._ready.set_result(listed)
                await closing.wait()

    @asynccontextmanager
    async def _http(self) -> AsyncIterator[Any]:
        import httpx2
        from mcp.client.streamable_http import streamable_http_client

        async def note(response: httpx2.Response) -> None:  # The SDK's errors omit the status.
            self._status = f"HTTP {response.status_code}" if response.is_error else ""

        async with (
            httpx2.AsyncClient(
                headers=self._target.headers,
                timeout=httpx2.Timeout(None, connect=self._start_timeout),
                event_hooks={"response": [note]},
            ) as http,
            streamable_http_client(
                self._target.url,
                http_client=http,
                max_sse_event_size=MAX_EVENT_BYTES,
                keep_open_on_network_error=True,  # One lost request must not fail the others.
            ) as streams,
        ):
            yield streams

    @asynccontextmanager
    async def _stdio(self) -> AsyncIterator[Any]:
        import anyio
        import mcp

        target = self._target
        server = mcp.StdioServerParameters(
            command=target.command[0],
            args=target.command[1:],
            env=target.env,
            cwd=os.fspath(target.cwd) if target.cwd else None,
        )
        forward, received = anyio.create_memory_object_stream[Any]()

        # The SDK does not report a server that exits while idle, so the next call would be lost.
        async def watch(messages: Any) -> None:
            with forward, suppress(anyio.BrokenResourceError, anyio.ClosedResourceError):
                try:
                    async for message in messages:
                        await forward.send(message)
                finally:  # Also if the transport fails, which cancels this task.
                    if self._ready.done():
                        self.stop()

        read_end, write_end = os.pipe()
        reader = threading.Thread(target=self._read_stderr, args=[read_end], daemon=True)
        reader.start()
        try:
            with open(write_end, "w") as stderr, forward, received:
                async with (
                    mcp.stdio_client(server, stderr) as (messages, requests),
                    anyio.create_task_group() as group,
                ):
                    group.start_soon(watch, messages)
                    yield received, requests
                    group.cancel_scope.cancel()
        finally:
            # Wait briefly for the last lines of stderr. A child of the server may keep the pipe
            # open.
            reader.join(0.5)

    def _read_stderr(self, pipe: int) -> None:
        with open(pipe, encoding="utf-8", errors="replace") as lines:
            while line := lines.readline(2**16):
                self._stderr.append(line := self._target.without_keys(line.rstrip()))
                log.debug("%s: %s", self._target.label, line)

    def _explain(self, problem: str) -> str:
        target = self._target
        check = "URL and headers=" if target.url else "command, env= and cwd="
        text = f"Cannot connect to the MCP server '{target.label}': {problem.rstrip('.')}."
        if tail := "\n".join(self._stderr.copy())[-_TAIL_CHARS:]:
            return f"{target.without_keys(text)} Its stderr ends:\n{tail}"
        return f"{target.without_keys(text)} Check the {check}."


async def _list_tools(client: mcp.Client) -> list[Tool]:
    tools: list[Tool] = []
    cursor = None
    for _ in range(MAX_PAGES):
        page = await client.list_tools(cursor=cursor)
        tools += page.tools
        if not (cursor := page.next_cursor):
            return tools
    raise RunError(f"its list of tools has over {MAX_PAGES:,} pages")


def _reason(error: BaseException) -> str:
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    return str(error) or type(error).__name__


def stop_all(connections: Iterable[Connection]) -> list[Job[None]]:
    """Begin to close them, and give the jobs to wait for."""
    running = [connection for connection in list(connections) if connection.running]
    for connection in running:
        connection.stop()
    return [connection.job for connection in running]


_open: set[Connection] = set()


@atexit.register  # It runs before the hook of `Job`, which would not wait for a stubborn server.
def _close_at_exit() -> None:
    for job in stop_all(_open):
        job.outcome.exception()
