"""A run's events as an iterator, blocking or async."""

from __future__ import annotations

import asyncio
import contextvars
import queue
import threading
from collections import deque
from collections.abc import AsyncGenerator, Callable, Coroutine, Generator
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from rath._base.threads import cancel_and_wait, cancel_check
from rath.engine.run import Background, adopt_sticky_error, within
from rath.engine.scope import Listener, Scope
from rath.errors import ConfigError
from rath.events import Done, Event, Failed, Waiting

if TYPE_CHECKING:
    from rath.flow.workflow import Workflow

Start = Callable[[Listener], Coroutine[Any, Any, object]]


class EventStream:
    """The events of one run, to read with `for` or `async for`. The first read starts the run.

    Closing the stream cancels the run. So does leaving its `with` block, or dropping it.
    """

    def __init__(
        self, start: Start, scope: Scope | None = None, *, workflow: Workflow | None = None
    ) -> None:
        self._start, self._scope, self._workflow = start, scope, workflow
        self._context = contextvars.copy_context()
        # The generators do not refer to the stream, so dropping it closes them at once.
        self._blocking: Generator[Event, None, None] | None = None
        self._async: AsyncGenerator[Event, None] | None = None
        self._closed = False

    def __iter__(self) -> EventStream:
        return self

    def __next__(self) -> Event:
        if self._closed:
            raise StopIteration
        if self._blocking is None:
            self._require_unread()
            self._blocking = _blocking_events(self._start, self._scope, self._context)
        return next(self._blocking)

    def __aiter__(self) -> EventStream:
        return self

    async def __anext__(self) -> Event:
        if self._closed:
            raise StopAsyncIteration
        if self._async is None:
            self._require_unread()
            self._async = _async_events(self._start, self._scope, self._context)
        return await anext(self._async)

    def _require_unread(self) -> None:
        if self._blocking or self._async:
            raise ConfigError("Read a stream with `for` or with `async for`, not with both.")

    def close(self) -> None:
        """Cancel a run that is read with `for`, and wait until it has stopped."""
        if self._async:
            raise ConfigError("This stream is read with `async for`: use `await stream.aclose()`.")
        self._closed = True
        if self._blocking:
            self._blocking.close()

    async def aclose(self) -> None:
        """Cancel the run, and wait until it has stopped."""
        self._closed = True
        if self._async:
            await self._async.aclose()
        else:
            self.close()

    def __enter__(self) -> EventStream:
        return self

    def __exit__(self, *details: object) -> None:
        self.close()

    async def __aenter__(self) -> EventStream:
        return self

    async def __aexit__(self, *details: object) -> None:
        await self.aclose()


def _blocking_events(
    start: Start, scope: Scope | None, context: contextvars.Context
) -> Generator[Event, None, None]:
    events: queue.SimpleQueue[Event | None] = queue.SimpleQueue()
    job = context.run(Background, scope, lambda: start(events.put), start=False)
    job.outcome.add_done_callback(lambda _: events.put(None))
    try:
        job.start()
        while (event := _next_of(events)) is not None:
            if isinstance(event, Done | Waiting | Failed):  # The reader may never ask for more.
                job.outcome.exception()
            yield event
        job.result()
    finally:
        job.stop()
        adopt_sticky_error(scope)


def _next_of(events: queue.SimpleQueue[Event | None]) -> Event | None:
    check = cancel_check()
    while True:
        try:
            return events.get(timeout=0.2)  # An endless wait can miss a Ctrl-C that just came.
        except queue.Empty:
            continue
        finally:
            check()


async def _async_events(
    start: Start, scope: Scope | None, context: contextvars.Context
) -> AsyncGenerator[Event, None]:
    events: deque[Event] = deque()
    loop, thread, arrived = asyncio.get_running_loop(), threading.get_ident(), asyncio.Event()

    def put(event: Event) -> None:
        events.append(event)
        if threading.get_ident() == thread:
            arrived.set()
        else:
            with suppress(RuntimeError):  # The loop has closed.
                loop.call_soon_threadsafe(arrived.set)

    def end(task: asyncio.Task[object]) -> None:
        arrived.set()
        if not task.cancelled():
            task.exception()  # It is reported as `Failed`, even if the reader stops there.

    task = loop.create_task(within(scope, lambda: start(put)), context=context)
    task.add_done_callback(end)
    try:
        while events or not task.done():
            if not events:
                arrived.clear()
                await arrived.wait()
            while events:
                yield events.popleft()
        task.result()
    finally:
        if not task.done():
            await cancel_and_wait([task])
        adopt_sticky_error(scope)
