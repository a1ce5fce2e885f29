"""What the readers of vendors' own formats share."""

from collections.abc import Iterable
from typing import Any

from rath.llm.openai.chat.reply import Assembler
from rath.llm.think import Delta


class NativeAssembler(Assembler):
    """Translates a vendor's events to Chat Completions chunks, and assembles those."""

    def chunks(self, event: Any) -> Iterable[dict[str, Any]]:
        """The chunks that one event stands for."""
        raise NotImplementedError

    def feed(self, chunk: Any) -> list[Delta]:
        try:
            if chunk.get("error"):
                raise self._failures.reported(chunk)
            chunks = list(self.chunks(chunk))
        except (AttributeError, LookupError, TypeError, ValueError):
            pass
        else:
            return [delta for one in chunks for delta in Assembler.feed(self, one)]
        raise self._failures.unreadable(str(chunk))


def chunk_of(finish_reason: str | None = None, **delta: Any) -> dict[str, Any]:
    """A chunk with this delta."""
    return {"choices": [{"delta": delta, "finish_reason": finish_reason}]}


def call_chunk(index: int, arguments: Any, name: Any = None, id: Any = None) -> dict[str, Any]:
    """A chunk with a tool call, or with more of its arguments."""
    function = {"name": name, "arguments": arguments}
    return chunk_of(tool_calls=[{"index": index, "id": id, "function": function}])


def usage_chunk(
    given: int | None, made: int | None, *, read: int = 0, written: int = 0, thought: Any = None
) -> dict[str, Any]:
    """A chunk with a usage. `given` includes the cache's reads and writes."""
    usage: dict[str, Any] = {"prompt_tokens": given, "completion_tokens": made}
    usage["prompt_tokens_details"] = {"cached_tokens": read, "cache_write_tokens": written}
    return {"usage": usage | {"reasoning_tokens": thought}}
