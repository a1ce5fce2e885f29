"""Builds one response from Chat Completions chunks, as servers really send them."""

import json
from typing import Any

import attrs

from rath._base.jsonvalue import freeze, loads, well_formed
from rath.errors import DataError, IncompleteError
from rath.events import ReasoningDelta, TextDelta
from rath.llm.client import remember
from rath.llm.failures import Failures
from rath.llm.messages import RathLLMChatResponse, RathLLMChoice, RathLLMMessage
from rath.llm.openai.constraints import saw_llama_cpp
from rath.llm.openai.dialects import dialect_of, server_of
from rath.llm.openai.wire import (
    read_arguments,
    read_citations,
    read_logprobs,
    read_usage,
)
from rath.llm.parts import Citation, Opaque, ToolCall
from rath.llm.think import Delta, ThinkSplitter, split_unopened
from rath.llm.usage import UNKNOWN_USAGE

_SYNONYMS = {
    "stop": "stop eos eos_token end end_turn stop_sequence complete",
    "length": "length max_tokens max_output_tokens model_length",
    "tool_calls": "tool_calls tool_call tool_use function_call",
    "content_filter": "content_filter content_filtered safety recitation blocklist spii sensitive "
    "prohibited_content guardrail_intervened refusal image_safety",
    "error": "abort aborted cancelled canceled failed timeout insufficient_system_resource "
    "malformed_function_call malformed_response unexpected_tool_call too_many_tool_calls "
    "missing_thought_signature malformed_tool_use malformed_model_output "
    "schema_enforcement_failed",
}
_FINISH = {word: reason for reason, words in _SYNONYMS.items() for word in words.split()}
_MAX_NAME = 1024  # Longer than any real name. The cap bounds the work on a runaway stream.
_MAX_PROBES = 64  # How often a call's unfinished arguments are parsed, to keep the work linear.
_opens_think: set[str] = set()  # The servers whose chat template opens `<think>` for the model.


@attrs.define
class _Call:
    id: str = ""
    name: str = ""
    pieces: list[str] = attrs.Factory(list)
    named_again: bool = False
    probes: int = 0
    extra: Any = None

    def is_whole(self) -> bool:
        if not self.pieces or not self.pieces[-1].rstrip().endswith("}"):
            return False
        self.probes += 1
        try:
            return self.probes <= _MAX_PROBES and loads("".join(self.pieces)) is not None
        except DataError:
            return False


class Assembler:
    """Builds a response from the chunks of one reply.

    Attributes:
        finish_reason: The server's finish reason, or `None` while the reply is incomplete.
        ended: Whether the server has said that nothing follows.
        progress: A counter that increases with each chunk that has content.
    """

    def __init__(self, failures: Failures) -> None:
        self.finish_reason: str | None = None
        self._failures = failures
        self.ended, self.progress = False, 0
        self._server = server_of(failures.provider)
        self._opened = self._server in _opens_think
        self._think = ThinkSplitter(self._opened)
        self._deltas: dict[type[Delta], list[str]] = {TextDelta: [], ReasoningDelta: []}
        self._refusal: list[str] = []
        self._citations: list[Citation] = []
        self._details: list[list[Any]] = []  # The fragments of each of OpenRouter's entries.
        self._echo: dict[str, Any] = {}  # Data to send back with this turn in later requests.
        self._logprobs: list[tuple[str, float]] = []
        self._calls: list[_Call] = []
        self._places: dict[object, _Call] = {}  # By index, and by index and id.
        self._usage = UNKNOWN_USAGE
        self._id = self._model = None
        self._begun = False  # Whether any chunk had a choice. An end marker alone is not a reply.

    def feed(self, chunk: Any) -> list[Delta]:
        """Take a chunk, or a whole completion, and give the deltas in it.

        Raises:
            ProviderError: The server sent an error, or something that is not a chunk.
        """
        try:
            if chunk.get("error") or chunk.get("object") == "error":
                raise self._failures.reported(chunk)
            self._id = self._id or chunk.get("id")
            self._model = self._model or chunk.get("model")
            if usage := chunk.get("usage") or chunk.get("x_groq", {}).get("usage"):
                self._usage = read_usage(usage, "prompt_tokens", "completion_tokens")
            if "timings" in chunk and "predicted_n" in str(chunk["timings"]):
                saw_llama_cpp(self._failures.provider)
            for choice in chunk.get("choices") or ():
                if not choice.get("index"):
                    self._begun = True
                    return self._kept(self._choice(choice))
            return []
        except (AttributeError, LookupError, TypeError, ValueError):
            pass
        raise self._failures.unreadable(str(chunk))

    def flush(self) -> list[Delta]:
        """The text that was held back in case it began a tag."""
        unclosed = self._opened and self._think.thinking and self.finish_reason != "length"
        deltas = self._kept(self._think.finish())
        if unclosed:  # The model did not think this time, so that was its answer.
            _opens_think.discard(self._server)
            text, self._deltas[ReasoningDelta] = "".join(self._deltas[ReasoningDelta]), []
            return self._kept([TextDelta(text)] if text else [])
        return deltas

    def response(self, done: bool) -> RathLLMChatResponse:
        """The whole response. `done` says that the server marked the end of the stream.

        Raises:
            IncompleteError: The stream ended with no sign that the reply is complete.
            ProviderError: The finish reason reports a failure.
        """
        text, reasoning = (well_formed("".join(pieces)) for pieces in self._deltas.values())
        if self.finish_reason is None and not (done and self._begun):
            raise IncompleteError("cut", text)
        templated = dialect_of(self._failures.provider).name not in ("anthropic", "gemini")
        if templated and not reasoning and (split := split_unopened(text)):
            reasoning, text = split
            remember(_opens_think, self._server)
        given = self.finish_reason or "stop"
        if given == "model_context_window_exceeded":
            raise self._failures.reported(f"The reply ended with {given!r}.")
        reason = _FINISH.get(given.lower(), given)
        if "error" in reason.lower() or (reason == "tool_calls" and not (self._calls or text)):
            raise self._failures.reported(f"The reply ended with {given!r}, and is not usable.")
        if reason in ("stop", "tool_calls"):
            reason = "tool_calls" if self._calls else "stop"
        calls = [ToolCall(c.id, c.name, read_arguments("".join(c.pieces))) for c in self._calls]
        response_id, model = (str(value) if value else None for value in (self._id, self._model))
        message = RathLLMMessage(
            "assistant",
            text or None,
            tuple(calls),
            reasoning=reasoning if reasoning.strip() else None,
            refusal="".join(self._refusal) or None,
            opaque=self._opaque(bool(reasoning.strip())),
            citations=tuple(dict.fromkeys(self._citations)),
            response_id=response_id,
        )
        choice = RathLLMChoice(message, reason, logprobs=tuple(self._logprobs))
        return RathLLMChatResponse(choice, self._usage, id=response_id, model=model)

    def _opaque(self, reasoned: bool) -> tuple[Opaque, ...]:
        """Return the data that later requests must send back with this reply."""
        if (vendor := dialect_of(self._failures.provider).name) in ("deepseek", "mistral"):
            # The reasoning text is in the message. This marker records which vendor wrote it.
            return (Opaque(vendor, {"reasoning": True}),) if reasoned else ()
        data = dict(self._echo)
        if self._details:
            data["reasoning_details"] = [_whole_detail(pieces) for pieces in self._details]
        # For a turn without tool calls, servers only ever require `reasoning_content` back.
        if data.get("reasoning_in") == "reasoning" and (self._details or not self._calls):
            del data["reasoning_in"]
        if any(extras := [call.extra for call in self._calls]):
            data["calls"] = extras
        return (Opaque(self._server, data),) if data else ()

    def _kept(self, deltas: list[Delta]) -> list[Delta]:
        for delta in deltas:
            self._deltas[type(delta)].append(delta.text)
        return deltas

    def _choice(self, choice: Any) -> list[Delta]:
        if choice.get("error"):
            raise self._failures.reported(choice)
        reason = choice.get("finish_reason")
        # A later "stop" must not overwrite an earlier "length".
        if reason and (self.finish_reason is None or reason not in ("stop", "tool_calls")):
            self.progress += self.finish_reason is None
            self.finish_reason = _text(reason) or None
        if isinstance(scores := choice.get("logprobs"), dict):
            self._logprobs += read_logprobs(scores.get("content"))
        whole = "delta" not in choice
        delta = choice.get("message" if whole else "delta") or {}
        content = delta.get("content")
        if len(delta) == 1 and type(content) is str:  # Nearly every chunk.
            self.progress += len(content)
            return self._think.feed(content)
        deltas: list[Delta] = []
        if reasoning := delta.get("reasoning_content") or delta.get("reasoning"):
            if self._opened:  # The server separates reasoning from the answer itself.
                self._opened, self._think = False, ThinkSplitter()
                _opens_think.discard(self._server)
            self.progress += 1
            deltas.append(ReasoningDelta(_text(reasoning)))
            name = "reasoning_content" if delta.get("reasoning_content") else "reasoning"
            self._echo["reasoning_in"] = name
        for part in content if isinstance(content, list) else ({"text": content},):
            self.progress += bool(part.get("thinking") or part.get("text"))
            if part.get("thinking"):
                deltas.append(ReasoningDelta(_text(part["thinking"])))
            elif part.get("text"):
                deltas += self._think.feed(_text(part["text"]))
        for detail in delta.get("reasoning_details") or ():
            self._detail(freeze(detail, depth=8))
        if extra := delta.get("extra_content"):
            self._echo["extra_content"] = freeze(extra, depth=8)
        self._citations += read_citations(delta.get("annotations"))
        if refusal := delta.get("refusal"):
            self.progress += 1
            self._refusal.append(_text(refusal))
        for position, fragment in enumerate(delta.get("tool_calls") or ()):
            self._fragment(fragment, position if whole else fragment.get("index"))
        return deltas

    def _detail(self, detail: Any) -> None:
        """Take an entry of `reasoning_details`. One that holds text comes in fragments."""
        self.progress += any(_text(detail.get(name) or "") for name in ("text", "summary", "data"))
        last = self._details[-1][-1] if self._details else {}
        same = all(last.get(name) == detail.get(name) for name in ("type", "index"))
        if last and same and "data" not in detail and not last.get("signature"):
            self._details[-1].append(detail)
        else:
            self._details.append([detail])

    def _fragment(self, fragment: Any, index: object) -> None:
        function = fragment.get("function") or {}
        call_id, name = str(fragment.get("id") or ""), _text(function.get("name") or "")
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
        call.id = call.id or call_id
        call.extra = call.extra or freeze(fragment.get("extra_content"), depth=8)
        self.progress += bool(piece or (name and name != call.name))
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


def _whole_detail(fragments: list[Any]) -> dict[str, Any]:
    whole = fragments[0] | {key: v for piece in fragments for key, v in piece.items() if v}
    for name in whole.keys() & {"text", "summary"}:
        whole[name] = "".join(_text(piece.get(name) or "") for piece in fragments)
    return dict(whole)


def _text(value: Any) -> str:
    """A string, or the text of a list of parts."""
    return value if isinstance(value, str) else "".join(part.get("text", "") for part in value)
