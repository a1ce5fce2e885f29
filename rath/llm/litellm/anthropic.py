"""Reads a reply of Anthropic's Messages API."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from rath._base.jsonvalue import freeze, loads
from rath.errors import DataError
from rath.llm.failures import Failures
from rath.llm.litellm.native import NativeAssembler, call_chunk, chunk_of, usage_chunk
from rath.llm.parts import Citation, Opaque

# For each kind of delta: the field that holds its piece, in the delta and in the block.
_PIECES = {
    "text_delta": "text",
    "thinking_delta": "thinking",
    "signature_delta": "signature",
    "input_json_delta": "partial_json",
    "compaction_delta": "content",
}


class AnthropicAssembler(NativeAssembler):
    """Takes the events of one reply, and of the replies that continue it after `pause_turn`.

    `prefix` is the digest of the history that Claude's thinking blocks are bound to, or `None` for
    other models.
    """

    def __init__(self, failures: Failures, prefix: str | None) -> None:
        super().__init__(failures)
        self._prefix = prefix
        self._blocks: list[tuple[dict[str, Any], dict[str, list[str]]]] = []  # With their pieces.
        self._open: dict[object, int] = {}  # The place of each block, by the server's index.
        self._counts: list[dict[str, Any]] = [{}]  # The usage of each request.

    def resume(self) -> None:
        """Get ready for the reply that continues this one."""
        self.finish_reason, self.ended = None, False
        self._counts.append({})

    def chunks(self, event: Any) -> Iterator[dict[str, Any]]:
        kind = event["type"]
        if kind == "message_start":
            message = event["message"]
            self.progress += 1
            yield {"id": message.get("id"), "model": message.get("model")}
            yield self._count(message.get("usage"))
        elif kind == "content_block_start":
            yield from self._start(event["index"], event["content_block"])
        elif kind == "content_block_delta":
            yield from self._delta(self._open[event["index"]], event["delta"])
        elif kind == "message_delta":
            yield chunk_of(event["delta"].get("stop_reason")) | self._count(event.get("usage"))
        elif kind == "message_stop":
            self.ended = self.finish_reason is not None
        elif kind == "message":  # The server did not stream.
            yield from self.chunks({"type": "message_start", "message": event})
            for index, block in enumerate(event["content"]):
                yield from self._start(index, block)
            yield chunk_of(event["stop_reason"])

    def _start(self, index: object, block: Any) -> Iterator[dict[str, Any]]:
        self.progress += 1
        at = self._open[index] = len(self._blocks)
        self._blocks.append(({**freeze(block, depth=8), "type": "" + block["type"]}, {}))
        if block["type"] == "tool_use":
            yield call_chunk(at, block.get("input") or "", block["name"], block.get("id"))
        elif block["type"] == "text":
            self._blocks[at][0]["citations"] = []
            for citation in block.get("citations") or ():
                self._cite(at, citation)
            yield chunk_of(content="" + block.get("text", ""))
        elif block["type"] == "thinking":
            yield chunk_of(reasoning_content="" + block.get("thinking", ""))

    def _delta(self, at: int, delta: Any) -> Iterator[dict[str, Any]]:
        block, pieces = self._blocks[at]
        if delta["type"] == "citations_delta":
            self._cite(at, delta["citation"])
        elif name := _PIECES.get(delta["type"]):
            pieces.setdefault(name, []).append(piece := "" + (delta[name] or ""))
            self.progress += len(piece)
            if name == "text":
                yield chunk_of(content=piece)
            elif name == "thinking":
                yield chunk_of(reasoning_content=piece)
            elif block["type"] == "tool_use":
                yield call_chunk(at, piece)

    def _cite(self, at: int, source: Any) -> None:
        self._blocks[at][0]["citations"].append(freeze(source, depth=8))
        url, name = source.get("url"), source.get("document_title") or source.get("source")
        if url or name:
            self._citations.append(
                Citation(url=url, filename=name, title=source.get("title") or name)
            )

    def _count(self, usage: Any) -> dict[str, Any]:
        """Return a chunk with the usage so far. Anthropic's input count excludes cached tokens."""
        self._counts[-1] |= {name: n for name, n in (usage or {}).items() if type(n) is int}
        if not all("input_tokens" in counts for counts in self._counts):
            return {}
        fresh, read, written, made = (
            sum(counts.get(f"{name}_tokens", 0) for counts in self._counts)
            for name in ("input", "cache_read_input", "cache_creation_input", "output")
        )
        return usage_chunk(fresh + read + written, made, read=read, written=written)

    def content(self) -> list[dict[str, Any]]:
        """The blocks so far, as the API takes them back."""
        blocks = []
        for start, pieces in self._blocks:
            block = start | {n: (start.get(n) or "") + "".join(more) for n, more in pieces.items()}
            with suppress(DataError):
                block["input"] = freeze(loads(block.pop("partial_json", "")), depth=8)
            if not block.get("citations"):
                block.pop("citations", None)
            blank = block["type"] == "thinking" and not block.get("signature")
            if not blank and (block["type"] != "text" or block.get("text")):
                blocks.append(block)
        return blocks

    def _opaque(self, reasoned: bool) -> tuple[Opaque, ...]:
        """The order of the blocks. The text and the calls themselves are in the message."""
        if not self._prefix or all(b["type"] in ("text", "tool_use") for b, _ in self._blocks):
            return ()
        layout = []
        for block in self.content():
            if block["type"] == "text":
                block["length"] = len(block.pop("text"))
            layout.append({"type": "tool_use"} if block["type"] == "tool_use" else block)
        return (Opaque("anthropic", {"prefix": self._prefix, "blocks": layout}),)
