"""Reads a reply of Bedrock's ConverseStream, which is Anthropic's format under other names."""

import base64
from collections.abc import Iterator, Mapping
from typing import Any

from botocore.eventstream import EventStreamBuffer, ParserError

from rath._base.jsonvalue import dumps, loads
from rath.llm.failures import Failures
from rath.llm.litellm.anthropic import AnthropicAssembler

_STATUSES = {"throttlingException": 429, "validationException": 400}
_COUNTS = {
    "input_tokens": "inputTokens",
    "output_tokens": "outputTokens",
    "cache_read_input_tokens": "cacheReadInputTokens",
    "cache_creation_input_tokens": "cacheWriteInputTokens",
}


class FrameParser:
    """Gives each message of AWS's binary event stream as the JSON object `{NAME: PAYLOAD}`."""

    def __init__(self) -> None:
        self._buffer = EventStreamBuffer()

    def feed(self, piece: bytes) -> list[tuple[bytes, bytes]]:
        """The events that `piece` completes."""
        self._buffer.add_data(piece)
        events: list[tuple[bytes, bytes]] = []
        try:
            for frame in self._buffer:
                name = frame.headers.get(":event-type") or frame.headers.get(":exception-type")
                if not name:
                    return [*events, (b"error", dumps(str(frame.headers)).encode())]
                events.append((b"", b"{%b:%b}" % (dumps(name).encode(), frame.payload or b"{}")))
        except ParserError:
            events.append((b"error", b"The reply is not a valid AWS event stream."))
        return events

    def finish(self) -> list[tuple[bytes, bytes]]:
        """Nothing, since half a message cannot be read."""
        return []


class BedrockAssembler(AnthropicAssembler):
    """Takes the events of one reply. `names` restores the tool names that litellm changed."""

    def __init__(self, failures: Failures, prefix: str | None, names: Mapping[str, str]) -> None:
        super().__init__(failures, prefix)
        self._names = names

    def chunks(self, event: Any) -> Iterator[dict[str, Any]]:
        [(kind, fields)] = event.items()
        if kind.endswith("Exception"):
            raise self._failures.reported(fields | {"code": kind}, _STATUSES.get(kind, 500))
        index = fields.get("contentBlockIndex")
        if kind == "chunk":  # InvokeModel wraps Anthropic's own events.
            yield from super().chunks(loads(base64.b64decode(fields["bytes"]).decode()))
        elif kind == "contentBlockStart" and (call := fields["start"].get("toolUse")):
            name = self._names.get(call["name"], call["name"])
            yield from self._start(
                index, {"type": "tool_use", "id": call["toolUseId"], "name": name}
            )
        elif kind == "contentBlockDelta":
            yield from self._piece(index, fields["delta"])
        elif kind == "messageStop":
            stop = {"stop_reason": fields["stopReason"]}
            yield from super().chunks({"type": "message_delta", "delta": stop})
        elif kind == "metadata":
            usage = fields.get("usage") or {}
            self.ended = self.finish_reason is not None
            yield self._count({ours: usage.get(theirs) for ours, theirs in _COUNTS.items()})

    def _piece(self, index: object, delta: Any) -> Iterator[dict[str, Any]]:
        """Bedrock announces only the blocks that are calls. Others begin with their first piece."""
        thought = delta.get("reasoningContent") or {}
        if "redactedContent" in thought:
            redacted = {"type": "redacted_thinking", "data": thought["redactedContent"]}
            yield from self._start(index, redacted)
            return
        if "toolUse" in delta:
            pieces = [{"type": "input_json_delta", "partial_json": delta["toolUse"]["input"]}]
        else:
            kind = "thinking" if thought else "text"
            if index not in self._open or self._blocks[self._open[index]][0]["type"] != kind:
                yield from self._start(index, {"type": kind, kind: ""})
            pieces = [{"type": f"{kind}_delta", kind: (thought or delta).get("text")}]
            if "signature" in thought:
                pieces.append({"type": "signature_delta", "signature": thought["signature"]})
        for piece in pieces:
            yield from self._delta(self._open[index], piece)
