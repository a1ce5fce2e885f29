"""Reads the body of a model's response as server-sent events, within limits of time and size."""

import asyncio
import json
from codecs import BOM_UTF8
from collections.abc import AsyncGenerator, AsyncIterator
from typing import Any, Protocol

from pydantic_core import from_json

from rath._base.jsonvalue import freeze
from rath.errors import ProviderError
from rath.llm.client import Item
from rath.llm.failures import Failures
from rath.llm.messages import RathLLMChatResponse
from rath.llm.openai.chat.reply import Assembler

MAX_REPLY_BYTES = 256 * 2**20
USAGE_SECONDS = 5.0  # How long usage may lag behind the finish reason.
_END_SECONDS = 0.1  # How long a finished reply waits for a connection that can be used again.


class Reader(Protocol):
    """The interface of `Assembler`, for any wire format."""

    finish_reason: str | None
    ended: bool
    progress: int

    def feed(self, chunk: Any, /) -> list[Any]: ...
    def flush(self) -> list[Any]: ...
    def response(self, done: bool) -> RathLLMChatResponse: ...


class Parser(Protocol):
    """The interface of `EventParser`, for any framing."""

    def feed(self, piece: bytes) -> list[tuple[bytes, bytes]]: ...
    def finish(self) -> list[tuple[bytes, bytes]]: ...


def check_size(size: int, failures: Failures) -> None:
    """Raise `ProviderError` if a reply of `size` bytes is over the limit."""
    if size > MAX_REPLY_BYTES:
        raise ProviderError(
            f"The reply from {failures.where} is over the limit of {MAX_REPLY_BYTES >> 20} MiB. "
            "Set max_tokens.",
            code="too_large",
        )


async def read_body(
    pieces: AsyncIterator[bytes],
    failures: Failures,
    reader: Reader | None = None,
    parser: Parser | None = None,
) -> AsyncGenerator[Item, None]:
    """Yield the deltas and the response from a body of events or one JSON value."""
    assembler: Reader = reader or Assembler(failures)
    clock, timeout = asyncio.get_running_loop().time, failures.provider.timeout or 1e9
    deadline = clock() + timeout
    unframed: list[bytes] | None = None if parser else []  # The body, while it holds no event.
    parser = parser or EventParser()
    size, done, ended = 0, False, False
    while not ended:
        piece, late, progress = b"", False, assembler.progress
        try:
            async with asyncio.timeout_at(deadline):
                piece = await anext(pieces)
        except TimeoutError:
            ended = late = True
        except Exception:  # The connection closed or broke. The reply may still be complete.
            ended = True
        check_size(size := size + len(piece), failures)
        events = parser.finish() if ended else parser.feed(piece)
        for name, data in events:
            if done or name == b"ping":
                continue
            if name == b"error":
                raise failures.reported(data)
            if (chunk := _parse(data)) is not None:
                for delta in assembler.feed(chunk):
                    yield delta
                done = assembler.ended
            elif data.strip() == b"[DONE]":
                done = True
            elif not ended and data.strip():
                raise failures.unreadable(data)
        if late and not done and assembler.finish_reason is None:
            raise failures.silent()
        if done:
            deadline = min(deadline, clock() + _END_SECONDS)
        elif assembler.progress != progress:  # Keep-alives do not reset the timeout.
            if assembler.finish_reason is not None:
                timeout = min(timeout, USAGE_SECONDS)
            deadline = clock() + timeout
        if any(name != b"ping" for name, _ in events):
            unframed = None
        elif unframed is not None:
            unframed.append(piece)
    if body := b"".join(unframed or ()).removeprefix(BOM_UTF8).strip():
        if (whole := _parse(body)) is not None:
            for delta in assembler.feed(whole):
                yield delta
            if not (done := assembler.finish_reason is not None or _has_message(whole)):
                raise failures.unreadable(body)
        elif not body.startswith((b"{", b":", b"event:", b"id:", b"retry:", b"data"[: len(body)])):
            raise failures.unreadable(body)
    for delta in assembler.flush():
        yield delta
    yield assembler.response(done)


def _has_message(completion: Any) -> bool:
    match completion:
        case {"choices": [{"message": dict()}, *_]}:
            return True
    return False


def _parse(data: bytes) -> Any:
    try:
        return from_json(data)
    except ValueError:
        # `json` is slower, but accepts lone surrogates and broken UTF-8. `freeze` limits the depth.
        try:
            return freeze(json.loads(data.decode(errors="replace"), strict=False))
        except (ValueError, RecursionError):
            return None


class EventParser:
    """Gives each event as its name (empty if it has none) and its data."""

    def __init__(self) -> None:
        self._line: list[bytes] = []  # The pieces of a line that has not ended.
        self._data: list[bytes] = []
        self._name = b""
        self._after_cr = False
        self._first = True

    def feed(self, piece: bytes) -> list[tuple[bytes, bytes]]:
        """The events that `piece` completes."""
        if not piece:
            return []
        if self._after_cr:
            piece = piece.removeprefix(b"\n")
        self._after_cr = piece.endswith(b"\r")
        lines = piece.splitlines()
        rest = lines.pop() if lines and not piece.endswith((b"\n", b"\r")) else None
        if lines and self._line:
            lines[0] = b"".join([*self._line, lines[0]])
            self._line = []
        if lines and self._first:
            lines[0], self._first = lines[0].removeprefix(BOM_UTF8), False
        if rest:
            self._line.append(rest)
        events = []
        for line in lines:
            if not line:
                if data := b"\n".join(self._data):
                    events.append((self._name, data))
                self._data, self._name = [], b""
                continue
            field, _, value = line.partition(b":")
            if field == b"data":
                self._data.append(value.removeprefix(b" "))
            elif field == b"event":
                self._name = value.strip()
            elif field == b"error":  # Not in the standard, but older llama.cpp servers send it.
                self._name, self._data = field, [value.strip()]
        return events

    def finish(self) -> list[tuple[bytes, bytes]]:
        """The event that the body ended in, if any. Its data may be cut short."""
        return self.feed(b"\n\n\n")
