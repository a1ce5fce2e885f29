"""Reads a reply through litellm, for a wire format that rath does not know.

litellm ends every stream with a finish reason and a usage, even a stream that was cut off. So rath
checks them against the last bytes that the server sent. If litellm does not expose those bytes, the
reply is requested without streaming, where truncation cannot go unnoticed.
"""

import asyncio
import base64
import re
from collections.abc import AsyncGenerator, Iterator
from contextlib import suppress
from typing import Any

from rath._base.jsonvalue import loads
from rath._base.threads import in_thread
from rath.errors import DataError
from rath.llm.client import Item
from rath.llm.failures import Failures
from rath.llm.litellm import litellm
from rath.llm.litellm.native import chunk_of
from rath.llm.litellm.transport import Exchange
from rath.llm.openai.body import check_size
from rath.llm.openai.chat.reply import Assembler

_REASON = re.compile(r'"(?:finish|stop|done|completion)_?reason"\s*:\s*"([^"]{1,100})"', re.I)
_END = re.compile(
    r'data: ?\[DONE]|"response\.(completed|incomplete)"|"(done|is_finished)"\s*:\s*true'
    r'|"amazon-bedrock-invocationMetrics"'
)


class Unseen(Exception):
    """litellm streams this vendor's replies over a connection of its own."""


async def read_whole(options: dict[str, Any], failures: Failures) -> AsyncGenerator[Item, None]:
    """Ask for a whole response, and give its text as one delta."""
    asked = {name: value for name, value in options.items() if not name.startswith("stream")}
    asked["timeout"] = failures.provider.timeout or asked["timeout"]
    # litellm's async function would leave tasks and open connections on the loop.
    reply = (await in_thread(lambda: litellm.completion(**asked))).model_dump(warnings=False)
    assembler = Assembler(failures)
    for delta in assembler.feed(reply):
        yield delta
    for delta in assembler.flush():
        yield delta
    yield assembler.response(done=True)


async def read_stream(
    stream: Any, exchange: Exchange, failures: Failures
) -> AsyncGenerator[Item, None]:
    """The deltas and the response in what `acompletion` returned.

    Raises:
        Unseen: The vendor's raw bytes are not visible. This is raised before the first item.
    """
    assembler, size, guessed, usage = Assembler(failures), 0, None, None
    clock, patience = asyncio.get_running_loop().time, failures.provider.timeout or 1e9
    deadline = clock() + patience
    while True:
        try:
            async with asyncio.timeout_at(deadline):
                chunk = (await anext(stream)).model_dump(warnings=False)
        except StopAsyncIteration:
            break
        except Exception as error:
            if exchange.tap and is_broken(error):
                break
            raise
        if exchange.tap is None:
            break
        usage, progress = chunk.pop("usage", None) or usage, assembler.progress
        for choice in chunk.get("choices") or ():
            guessed = choice.pop("finish_reason", None) or guessed
        check_size(size := size + len(str(chunk)), failures)
        for delta in assembler.feed(chunk):
            yield delta
        if assembler.progress != progress:
            deadline = clock() + patience
    if exchange.tap is None:
        raise Unseen
    end = _readable(bytes(exchange.tap.tail))
    reasons = _REASON.findall(end) or ([guessed or "stop"] if _is_whole(end) else [None])
    assembler.feed(chunk_of(reasons[-1]) | {"usage": _if_reported(usage, end)})
    for delta in assembler.flush():
        yield delta
    yield assembler.response(done=False)


def _if_reported(usage: Any, original: str) -> Any:
    """Return litellm's usage only if its counts appear in the server's own reply."""
    counts = [(usage or {}).get(f"{name}_tokens") for name in ("prompt", "completion")]
    found = all(re.search(rf'(?i)token\w*"\s*:\s*{count}\b', original) for count in counts)
    return usage if found else None


def _readable(tail: bytes) -> str:
    """The end of a body as text, with the events that Bedrock wraps in base64."""
    wrapped = re.findall(rb'"bytes":\s*"((?:[A-Za-z0-9+/=]{4})+)"', tail)
    with suppress(ValueError):
        tail += b"".join(map(base64.b64decode, wrapped))
    return tail.decode(errors="replace")


def _is_whole(end: str) -> bool:
    with suppress(DataError):
        return bool(loads(end))  # The server did not stream.
    return bool(_END.search(end))


def causes_of(error: BaseException | None) -> Iterator[BaseException]:
    """The error, and those that led to it."""
    for _ in range(20):
        if error is not None:
            yield error
            error = error.__cause__ or error.__context__


def is_a(error: BaseException, *names: str) -> bool:
    """`isinstance` by name, because litellm's vendors use httpx, httpx2 and aiohttp."""
    return any(kind.__name__ in names for kind in type(error).__mro__)


def is_broken(error: BaseException) -> bool:
    """Whether a connection failed, whatever litellm calls it."""
    kinds = ("TransportError", "ClientError", "ConnectionError")
    return any(is_a(cause, *kinds) for cause in causes_of(error))
