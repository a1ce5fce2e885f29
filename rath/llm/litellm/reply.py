"""Reads a reply below litellm's stream wrapper.

The wrapper makes up finish reasons and usage, and leaves tasks on the loop. What lies below it is
not public, and differs between minor versions in ways that no check can see: with 1.100, some cut
replies pass for whole ones. So only the tested one is used, and what is not as expected raises.
To move to another, change `TESTED` and the bound in pyproject.toml, and run tests/llm.
"""

import asyncio
import importlib.metadata
from collections.abc import AsyncGenerator, AsyncIterable, Iterator
from contextlib import aclosing
from typing import Any

from rath.errors import ConfigError, IncompleteError
from rath.llm.client import Item
from rath.llm.failures import Failures
from rath.llm.openai.body import check_size, read_body
from rath.llm.openai.chat.reply import Assembler

TESTED = "1.114.2"
_INSTALLED = importlib.metadata.version("litellm")
_WRAPPER_PARTS = ("completion_stream", "fetch_stream", "chunk_creator", "aclose")
# The vendors whose own finish reason rath promises to report.
_WATCHED = ("anthropic/", "gemini/", "mistral/", "deepseek/")


def _changed(what: str) -> ConfigError:
    return ConfigError(
        f"rath cannot safely read replies from litellm {_INSTALLED}: {what}. Install "
        f"'litellm=={TESTED}', or reach an OpenAI-compatible server as 'openai/NAME' with a "
        "base_url."
    )


def require_tested_version() -> None:
    """Raise `ConfigError` unless the installed litellm has the minor version of `TESTED`."""
    if not _INSTALLED.startswith(TESTED.rpartition(".")[0] + "."):
        raise _changed("that version is untested")


def require_parts(stream: Any, names: tuple[str, ...] = _WRAPPER_PARTS) -> None:
    """Raise `ConfigError` unless litellm's stream wrapper has these attributes."""
    for name in names:
        if not hasattr(stream, name):
            raise _changed(f"its stream has no {name}")


def read_stream(stream: Any, failures: Failures) -> AsyncGenerator[Item, None]:
    """The deltas and the response in a stream wrapper whose request has been sent."""
    source = stream.completion_stream
    plain = type(source).__name__ == "OpenAIChatCompletionStreamingHandler"
    if plain and hasattr(getattr(source, "http_response", None), "aiter_bytes"):
        return _read_bytes(source.http_response, failures)  # There is nothing to translate.
    return _read_chunks(stream, failures)


async def _read_bytes(response: Any, failures: Failures) -> AsyncGenerator[Item, None]:
    async with (
        aclosing(response.aiter_bytes()) as pieces,
        aclosing(read_body(pieces, failures)) as items,
    ):
        async for item in items:
            yield item


async def _read_chunks(stream: Any, failures: Failures) -> AsyncGenerator[Item, None]:
    assembler, size = Assembler(failures), 0
    direct = isinstance(stream.completion_stream, AsyncIterable)
    chunks = aiter(stream.completion_stream if direct else stream)
    if not direct:
        require_parts(stream, ("received_finish_reason", "intermittent_finish_reason"))
    watch = _FinishWatch(stream.completion_stream, assembler)
    while True:
        try:
            async with asyncio.timeout(failures.provider.timeout):
                chunk = _as_json(await anext(chunks), stream)
        except StopAsyncIteration:
            break
        except Exception as error:
            whole = assembler.finish_reason is not None
            if is_broken(error) or (whole and isinstance(error, TimeoutError)):
                break
            raise
        if not direct:  # The wrapper's own guesses.
            chunk.pop("usage", None)
            if not (stream.received_finish_reason or stream.intermittent_finish_reason):
                chunk["choices"] = [c | {"finish_reason": None} for c in chunk.get("choices", ())]
        check_size(size := size + len(str(chunk)), failures)
        for delta in assembler.feed(chunk):
            yield delta
    for delta in assembler.flush():
        yield delta
    response = assembler.response(done=False)
    if not watch.heard and (failures.provider.model or "").startswith(_WATCHED):
        if not (said := response.primary_choice.message).content and not said.tool_calls:
            raise IncompleteError("cut")  # Nothing came but the mark of the end.
        raise _changed("it hides the server's own finish reason")
    yield response


def _as_json(chunk: Any, stream: Any) -> dict[str, Any]:
    """Any of litellm's kinds of chunk, as one of Chat Completions."""
    if isinstance(chunk, dict) and "is_finished" in chunk:
        call, usage = chunk.get("tool_use"), chunk.get("usage")
        delta = {"content": chunk.get("text"), "tool_calls": call and [call]}
        reason = chunk.get("finish_reason") or ("stop" if chunk["is_finished"] else None)
        usage = usage if not usage or isinstance(usage, dict) else usage.model_dump()
        return {"choices": [{"delta": delta, "finish_reason": reason}], "usage": usage}
    if chunk is not None and not hasattr(chunk, "choices"):
        chunk = stream.chunk_creator(chunk)
    if chunk is not None and not hasattr(chunk, "model_dump"):
        raise _changed(f"it gave a chunk of type {type(chunk).__name__}")
    return {} if chunk is None else dict(chunk.model_dump(warnings=False))


class _FinishWatch:
    """Notes the server's own finish reason: litellm turns "error", and any new one, into "stop".

    Attributes:
        heard: Whether any of the server's own chunks came this way.
    """

    def __init__(self, source: Any, assembler: Assembler) -> None:
        self.heard, self._assembler = False, assembler
        if hasattr(source, "chunk_parser"):
            self._parse, source.chunk_parser = source.chunk_parser, self._noting

    def _noting(self, chunk: Any, *args: Any, **more: Any) -> Any:
        self.heard = self.heard or isinstance(chunk, dict)
        match chunk:
            case (
                {"choices": [{"finish_reason": str(reason)}, *_]}
                | {"candidates": [{"finishReason": str(reason)}, *_]}
                | {"delta": {"stop_reason": str(reason)}}
            ):
                self._assembler.finish_reason = self._assembler.finish_reason or reason or None
        return self._parse(chunk, *args, **more)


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
