"""The HTTP response that reports a turn: one JSON value, or a stream of server-sent events."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from functools import partial
from typing import Protocol

from pydantic import BaseModel
from starlette.requests import ClientDisconnect
from starlette.responses import StreamingResponse
from starlette.types import Message, Receive, Scope, Send

from rath._base.jsonvalue import dumps
from rath.events import Event
from rath.serve.errors import ApiError, Json, public_error
from rath.serve.turn import Outcome, Turn

STALL_SECONDS = 60.0  # How long a client may leave what was sent unread.
DONE = b"data: [DONE]\n\n"


class Encoder(Protocol):
    """One stream in one protocol's events.

    Attributes:
        shows: The classes of the events that it encodes.
        begins_at_once: Whether to start the response at once, and report every failure as an event.
            Otherwise the response waits for the first event, so that an early failure gets a real
            HTTP status.
    """

    shows: tuple[type[Event], ...]
    begins_at_once: bool

    def opening(self) -> bytes: ...
    def event(self, event: Event) -> bytes: ...
    def closing(self, outcome: Outcome) -> bytes: ...
    def failure(self, error: ApiError) -> bytes: ...


def sse(data: object, name: str | None = None) -> bytes:
    return ((f"event: {name}\n" if name else "") + f"data: {dumps(data)}\n\n").encode()


class WholeReply:
    """Answers when the run has ended. A client that leaves cancels the run."""

    def __init__(self, turn: Turn, shape: Callable[[Outcome], BaseModel]) -> None:
        self._turn, self._shape = turn, shape

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with _while_connected(self._turn, receive):
            outcome = await self._turn.follow()
            await Json(self._shape(outcome))(scope, receive, partial(send_in_time, send))


class StreamedReply(StreamingResponse):
    """Answers as the run goes. Once it has begun, any failure is sent as an event."""

    def __init__(self, turn: Turn, encoder: Encoder) -> None:
        headers = {"cache-control": "no-cache", "x-accel-buffering": "no"}
        super().__init__((), headers=headers | {"content-type": "text/event-stream"})
        self._turn, self._encoder, self._begun = turn, encoder, False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._send, encoder = partial(send_in_time, send), self._encoder
        async with _while_connected(self._turn, receive):
            try:
                if encoder.begins_at_once:
                    await self._begin()
                outcome = await self._turn.follow(self._report)
                await self._report(ping=False)
                await self._begin()
                end = encoder.closing(outcome)
            except ClientDisconnect:
                raise
            except Exception as error:
                await self._report(ping=False)
                if not self._begun:
                    raise
                end = encoder.failure(public_error(error))
            await self._send({"type": "http.response.body", "body": end})
        if self.background:
            await self.background()

    async def _report(self, ping: bool) -> None:
        for event in self._turn.answer.new_events():
            if isinstance(event, self._encoder.shows):
                await self._begin()
                await self._write(self._encoder.event(event))
        if ping:
            await self._begin()
            await self._write(b": ping\n\n")

    async def _begin(self) -> None:
        if not self._begun:
            self._begun = True
            start = {"status": self.status_code, "headers": self.raw_headers}
            await self._send({"type": "http.response.start"} | start)
            await self._write(self._encoder.opening())

    async def _write(self, data: bytes) -> None:
        await self._send({"type": "http.response.body", "body": data, "more_body": True})


async def send_in_time(send: Send, message: Message) -> None:
    """Send a message, or give up on a client that has disconnected or stopped reading."""
    try:
        async with asyncio.timeout(STALL_SECONDS):
            await send(message)
    except OSError:  # This includes `TimeoutError`.
        raise ClientDisconnect from None


@asynccontextmanager
async def _while_connected(turn: Turn, receive: Receive) -> AsyncIterator[None]:
    async def watch() -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        turn.interrupt(ClientDisconnect())

    watcher = asyncio.create_task(watch())
    try:
        with suppress(ClientDisconnect):
            async with turn:
                yield
    finally:
        watcher.cancel()
