"""Builds one response from Chat Completions chunks, as servers really send them."""

import json
from typing import Any

import attrs

from rath.errors import IncompleteError
from rath.events import ReasoningDelta, TextDelta
from rath.llm.failures import Failures
from rath.llm.messages import RathLLMChatResponse, RathLLMChoice, RathLLMMessage
from rath.llm.openai.constraints import saw_llama_cpp
from rath.llm.openai.dialects import dialect_of, kept
from rath.llm.openai.wire import read_arguments, read_logprobs, read_usage, well_formed
from rath.llm.parts import ToolCall
from rath.llm.think import Delta, ThinkSplitter
from rath.llm.usage import UNKNOWN_USAGE

_SYNONYMS = {
    "stop": "stop eos eos_token end end_turn stop_sequence complete",
    "length": "length max_tokens max_output_tokens model_length model_context_window_exceeded",
    "tool_calls": "tool_calls tool_call tool_use function_call",
    "content_filter": "content_filter content_filtered safety recitation blocklist spii sensitive "
    "prohibited_content guardrail_intervened refusal",
    "error": "abort aborted cancelled canceled failed timeout insufficient_system_resource "
    "malformed_function_call malformed_response unexpected_tool_call too_many_tool_calls "
    "missing_thought_signature",
}
_FINISH = {word: reason for reason, words in _SYNONYMS.items() for word in words.split()}
_BLOCK_FIELDS = ("type", "thinking", "signature", "data")
_MAX_NAME = 1024  # No tool has such a name. More pieces of one would only cost time.
_MAX_PROBES = 64  # How often a call's unfinished arguments are parsed, to keep the work linear.


@attrs.define
class _Call:
    id: str = ""
    name: str = ""
    pieces: list[str] = attrs.Factory(list)
    named_again: bool = False
    probes: int = 0
    signature: str | None = None

    def is_whole(self) -> bool:
        if not self.pieces or not self.pieces[-1].rstrip().endswith("}"):
            return False
        self.probes += 1
        try:
            return self.probes <= _MAX_PROBES and json.loads("".join(self.pieces)) is not None
        except (ValueError, RecursionError):
            return False


class Assembler:
    """Takes the chunks of one reply.

    Attributes:
        finish_reason: As the server gave it, or `None` while the reply is not whole.
    """

    def __init__(self, failures: Failures) -> None:
        self.finish_reason: str | None = None
        self._failures = failures
        self._think = ThinkSplitter()
        self._deltas: dict[type[Delta], list[str]] = {TextDelta: [], ReasoningDelta: []}
        self._refusal: list[str] = []
        self._blocks: list[dict[str, str]] = []
        self._signed: list[str] = []
        self._logprobs: list[tuple[str, float]] = []
        self._calls: list[_Call] = []
        self._places: dict[object, _Call] = {}  # By index, and by index and id.
        self._usage = UNKNOWN_USAGE
        self._id = self._model = None
        self._begun = False  # Whether any chunk had a choice: an end alone is no reply.

    def feed(self, chunk: Any) -> list[Delta]:
        """Take a chunk, or a whole completion, and give the deltas in it.

        Raises:
            ProviderError: It is an error, or no chunk at all.
        """
        try:
            if chunk.get("error") or chunk.get("object") == "error":
                raise self._failures.reported(chunk)
            self._id = self._id or chunk.get("id")
            self._model = self._model or chunk.get("model")
            if usage := chunk.get("usage"):
                self._usage = read_usage(usage, "prompt_tokens", "completion_tokens")
            if "timings" in chunk and "predicted_n" in str(chunk["timings"]):
                saw_llama_cpp(self._failures.provider)
            for choice in chunk.get("choices") or ():
                if not choice.get("index"):
                    self._begun = True
                    return self._kept(self._choice(choice))
            return []
        except (AttributeError, TypeError):
            pass
        raise self._failures.unreadable(str(chunk))

    def flush(self) -> list[Delta]:
        """The text that was held back in case it began a tag."""
        return self._kept(self._think.finish())

    def response(self, done: bool) -> RathLLMChatResponse:
        """The whole response. `done` says that the server marked the end of the stream.

        Raises:
            IncompleteError: Nothing says that the reply is whole.
            ProviderError: The finish reason reports a failure.
        """
        text, reasoning = (well_formed("".join(pieces)) for pieces in self._deltas.values())
        if self.finish_reason is None and not (done and self._begun):
            raise IncompleteError("cut", text)
        given = self.finish_reason or "stop"
        reason = _FINISH.get(given.lower(), given)
        if "error" in reason.lower() or (reason == "tool_calls" and not (self._calls or text)):
            raise self._failures.reported(f"The reply ended with {given!r}, and is not usable.")
        if reason in ("stop", "tool_calls"):
            reason = "tool_calls" if self._calls else "stop"
        calls = [ToolCall(c.id, c.name, read_arguments("".join(c.pieces))) for c in self._calls]
        response_id, model = (str(value) if value else None for value in (self._id, self._model))
        dialect = dialect_of(self._failures.provider.model)
        signatures = [call.signature for call in self._calls]
        message = RathLLMMessage(
            "assistant",
            text or None,
            tuple(calls),
            reasoning=reasoning if reasoning.strip() else None,
            refusal="".join(self._refusal) or None,
            opaque=kept(dialect, self._blocks, signatures, self._signed, bool(reasoning.strip())),
            response_id=response_id,
        )
        choice = RathLLMChoice(message, reason, logprobs=tuple(self._logprobs))
        return RathLLMChatResponse(choice, self._usage, id=response_id, model=model)

    def _kept(self, deltas: list[Delta]) -> list[Delta]:
        for delta in deltas:
            self._deltas[type(delta)].append(delta.text)
        return deltas

    def _choice(self, choice: Any) -> list[Delta]:
        if choice.get("error"):
            raise self._failures.reported(choice)
        reason = choice.get("finish_reason")
        # A last "stop" hides no "length".
        if reason and (self.finish_reason is None or reason not in ("stop", "tool_calls")):
            self.finish_reason = _text(reason) or None
        if isinstance(scores := choice.get("logprobs"), dict):
            self._logprobs += read_logprobs(scores.get("content"))
        whole = "delta" not in choice
        delta = choice.get("message" if whole else "delta") or {}
        content = delta.get("content")
        if len(delta) == 1 and type(content) is str:  # Nearly every chunk.
            return self._think.feed(content)
        deltas: list[Delta] = []
        if reasoning := delta.get("reasoning_content") or delta.get("reasoning"):
            deltas.append(ReasoningDelta(_text(reasoning)))
        for part in content if isinstance(content, list) else ({"text": content},):
            if part.get("thinking"):
                deltas.append(ReasoningDelta(_text(part["thinking"])))
            elif part.get("text"):
                deltas += self._think.feed(_text(part["text"]))
        for block in delta.get("thinking_blocks") or ():
            self._blocks.append({name: _text(block.get(name) or "") for name in _BLOCK_FIELDS})
        if own := delta.get("provider_specific_fields"):
            self._signed += map(_text, own.get("thought_signatures") or ())
        if refusal := delta.get("refusal"):
            self._refusal.append(_text(refusal))
        for position, fragment in enumerate(delta.get("tool_calls") or ()):
            self._fragment(fragment, position if whole else fragment.get("index"))
        return deltas

    def _fragment(self, fragment: Any, index: object) -> None:
        function = fragment.get("function") or {}
        call_id, name = str(fragment.get("id") or ""), _text(function.get("name") or "")
        own = fragment.get("provider_specific_fields") or {}
        signature = _text(own.get("thought_signature") or "") or None
        if signature:  # litellm also appends it to the id.
            call_id = call_id.partition("__thought__")[0]
        piece = function.get("arguments")
        if not isinstance(piece, str):
            piece = "" if piece is None else json.dumps(piece, ensure_ascii=False)
        call = self._places.get((index, call_id)) or self._places.get(index)
        if call is None:
            call = self._begin("", "")
        elif call_id and call.id and call_id != call.id:
            if name or not piece:  # Otherwise the server makes up an id for every fragment.
                call = self._begin("", "")
        elif name and call.name and name != call.name:
            if call.pieces or index is None:  # Otherwise it is the rest of the name.
                call = self._begin("", "")
        elif (name or call.named_again) and piece.lstrip()[:1] == "{" and call.is_whole():
            if call_id and piece == "".join(call.pieces):  # The finished call, sent once more.
                return
            call = self._begin(call.id, call.name)
        call.named_again = bool(name) and not piece
        call.id, call.signature = call.id or call_id, call.signature or signature
        if name != call.name and len(call.name) < _MAX_NAME:
            call.name += name
        if piece:
            call.pieces.append(piece)
        self._places[index] = self._places[None] = call
        if call.id:
            self._places[index, call.id] = self._places[None, call.id] = call

    def _begin(self, call_id: str, name: str) -> _Call:
        self._calls.append(call := _Call(call_id, name))
        return call


def _text(value: Any) -> str:
    """A string, or the text of a list of parts."""
    return value if isinstance(value, str) else "".join(part.get("text", "") for part in value)
