"""Builds one response from the events of the Responses API."""

import json
import math
from typing import Any

from rath._base.jsonvalue import well_formed
from rath.errors import ConfigError, IncompleteError, ProviderError
from rath.events import (
    Event,
    FileSearchDone,
    FileSearchStarted,
    ReasoningDelta,
    SearchResult,
    TextDelta,
)
from rath.llm.failures import Failures
from rath.llm.messages import (
    RathLLMChatResponse,
    RathLLMChoice,
    RathLLMMessage,
)
from rath.llm.openai.responses.continuation import Continuation
from rath.llm.openai.wire import (
    read_arguments,
    read_citations,
    read_logprobs,
    read_usage,
)
from rath.llm.parts import ToolCall
from rath.llm.think import ThinkSplitter, split_unopened

_ENDS = ("response.completed", "response.incomplete", "response.failed")
_THOUGHTS = ("response.reasoning_summary_text.delta", "response.reasoning_text.delta")
_IDLE = (None, "keepalive", "ping", "response.in_progress", "response.queued")
# Items with which a hosted tool asks the client to act.
_REQUESTS = {"computer_call", "local_shell_call", "apply_patch_call", "custom_tool_call"}
_REQUESTS |= {"mcp_approval_request"}


class ResponseAssembler:
    """Builds a response from the finished items of one reply. Deltas are only for display.

    Attributes:
        finish_reason: `None` while the reply is incomplete.
        ended: Whether the server has said that nothing follows.
        progress: A counter that increases with each event that has content.
    """

    def __init__(self, failures: Failures, continuation: Continuation, model: str) -> None:
        self.finish_reason: str | None = None
        self._failures, self._continuation, self._model = failures, continuation, model
        self.ended, self.progress = False, 0
        self._think = ThinkSplitter()
        self._commenting = False  # Whether the message that is streaming is commentary.
        self._comments: list[str] = []  # They are held until it is known if an answer follows.
        self._shown: list[str] = []
        self._thought = False
        self._gap = ""  # Goes in front of the next text, between two messages.
        self._items: list[Any] = []
        self._searches: dict[str, str | None] = {}  # The status of each, once it has ended.
        self._response: RathLLMChatResponse | None = None

    def feed(self, event: Any) -> list[Any]:
        """Take an event, or a whole response, and give the events to report.

        Raises:
            ProviderError: The server sent an error, or something that is not an event.
        """
        try:
            return self._event(event)
        except ConfigError:
            raise
        except (AttributeError, KeyError, TypeError, ValueError, OverflowError):
            pass
        raise self._failures.unreadable(str(event))

    def flush(self) -> list[Any]:
        """The text that was held back in case it began a tag."""
        return self._think.finish()

    def response(self, done: bool) -> RathLLMChatResponse:
        """The whole response, or `IncompleteError` if no event has ended it."""
        if self._response is None:
            raise IncompleteError("cut", well_formed("".join(self._shown)))
        return self._response

    def _event(self, event: Any) -> list[Any]:
        kind = event.get("type")
        self.progress += kind not in _IDLE and event.get("delta") != ""
        if kind == "response.output_text.delta":
            if self._commenting:
                self._comments[-1] += event["delta"]
                return []
            self._shown.append(text := self._gap + event["delta"])
            self._gap = ""
            return self._think.feed(text)
        if kind in _THOUGHTS:
            self._thought = True
            return [ReasoningDelta("" + event["delta"])]
        if kind == "response.reasoning_summary_part.added":
            return [ReasoningDelta("\n\n")] if self._thought else []
        if kind == "response.output_item.added":
            if event["item"]["type"] == "message":
                return self._begin_message(event["item"].get("phase") == "commentary")
            return self._search(event["item"], ended=False)
        if kind == "response.output_item.done":
            self._items.append(event["item"])
            return self._search(event["item"], ended=True)
        if kind == "response.created":
            self._check_chained(event["response"])
        elif kind in _ENDS:
            return self._end(event["response"], kind.removeprefix("response."))
        elif kind == "error" or event.get("error"):
            raise self._failures.reported(event)
        elif kind is None and "output" in event:  # A server that does not stream.
            self._check_chained(event)
            return self._end(event, event.get("status") or "completed")
        elif kind is None and event.get("choices"):
            raise TypeError
        return []

    def _begin_message(self, commentary: bool) -> list[Event]:
        self._commenting, self._gap = commentary, "\n\n" if self._shown else ""
        if commentary:
            self._comments.append("")
            return []
        comments, self._comments = "\n\n".join(self._comments), []
        return [ReasoningDelta("\n\n" * self._thought + comments)] if comments else []

    def _check_chained(self, response: Any) -> None:
        if (
            self._continuation.previous_id
            and response.get("previous_response_id", "unsaid") is None
        ):
            raise ProviderError(f"{self._failures.where} ignores previous_response_id.", status=200)

    def _search(self, item: Any, *, ended: bool) -> list[Event]:
        if item["type"] != "file_search_call":
            return []
        call_id = str(item.get("id") or "")
        events: list[Event] = [] if call_id in self._searches else [FileSearchStarted(call_id)]
        if self._searches.setdefault(call_id, None) is None and ended:
            self._searches[call_id] = item.get("status") or "completed"
            queries = tuple(map(str, item.get("queries") or ()))
            results = tuple(map(_result, item.get("results") or ()))
            events.append(FileSearchDone(call_id, queries, results))
        return events

    def _end(self, response: Any, status: str) -> list[Event]:
        status = response.get("status") or status
        if response.get("error") or status not in ("completed", "incomplete"):
            raise self._failures.reported(
                response if response.get("error") else f"The response ended as {status!r}."
            )
        # Only the streamed items are sure to have their encrypted content.
        final = response.get("output") or []
        output = self._items if len(self._items) >= len(final) else final
        output = [{k: v for k, v in item.items() if v is not None} for item in output]
        events = [event for item in output for event in self._search(item, ended=True)]
        if set(self._searches.values()) == {"failed"}:  # The answer would have no sources.
            raise self._failures.reported("Its file search failed. Check the vector store.")
        if asked := _REQUESTS.intersection(item["type"] for item in output):
            raise ConfigError(
                f"The model sent a {min(asked)}, which the client would have to act on. rath takes "
                "only hosted tools that the provider runs by itself, without approval."
            )
        if comments := "\n\n".join(filter(None, self._comments)):
            events.append((ReasoningDelta if self._shown else TextDelta)(comments))
        message = self._message(output, response.get("id"))
        reason = "tool_calls" if message.tool_calls else "stop"
        if status == "incomplete" or any(
            item.get("status") == "incomplete" and item["type"] in ("message", "function_call")
            for item in output
        ):
            given = (response.get("incomplete_details") or {}).get("reason")
            reason = "content_filter" if given == "content_filter" else "length"
        if message.reasoning and not self._thought and not self._shown:
            events.append(ReasoningDelta(message.reasoning))
        stored = response.get("store") is not False
        parts = [p for item in output if item["type"] == "message" for p in item.get("content", ())]
        scores = tuple(pair for part in parts for pair in read_logprobs(part.get("logprobs")))
        message = self._continuation.signed(message, output, self._model, stored=stored)
        choice = RathLLMChoice(message, reason, logprobs=scores)
        usage = read_usage(response.get("usage") or {}, "input_tokens", "output_tokens")
        model = str(response["model"]) if response.get("model") else None
        self._response = RathLLMChatResponse(choice, usage, id=message.response_id, model=model)
        self.finish_reason, self.ended = reason, True
        return events

    def _message(self, output: list[Any], response_id: object) -> RathLLMMessage:
        texts: list[str] = []
        thoughts: list[str] = []
        refusals, calls, citations = [], [], []
        said = [item for item in output if item["type"] == "message"]
        answered = any(item.get("phase") != "commentary" for item in said)
        for item in output:
            if item["type"] == "message":
                aside = answered and item.get("phase") == "commentary"
                (thoughts if aside else texts).append(text_of(item))
                for part in item.get("content") or ():
                    citations += read_citations(part.get("annotations"))
                refusals.append(text_of(item, "refusal"))
            elif item["type"] == "reasoning":
                thoughts += [p["text"] for p in item.get("summary") or item.get("content") or ()]
            elif item["type"] == "function_call":
                given = item.get("arguments", "")
                arguments = read_arguments(given if isinstance(given, str) else json.dumps(given))
                calls.append(ToolCall(item.get("call_id", ""), item.get("name", ""), arguments))
        splitter = ThinkSplitter()
        pieces = splitter.feed("\n\n".join(filter(None, texts)) or "".join(self._shown))
        pieces = [*pieces, *splitter.finish()]
        thoughts.append("".join([p.text for p in pieces if isinstance(p, ReasoningDelta)]))
        text = "".join([p.text for p in pieces if isinstance(p, TextDelta)])
        if not any(thoughts) and (split := split_unopened(text)):
            thoughts, text = [split[0]], split[1]
        return RathLLMMessage(
            "assistant",
            well_formed(text) or None,
            tuple(calls),
            reasoning=well_formed("\n\n".join(filter(str.strip, thoughts))) or None,
            refusal="".join(refusals) or None,
            citations=tuple(dict.fromkeys(citations)),
            response_id=str(response_id) if response_id else None,
        )


def _result(hit: Any) -> SearchResult:
    score, name = float(hit.get("score") or 0), hit.get("filename") or hit.get("file_id")
    return SearchResult(
        str(hit.get("text") or ""), score if math.isfinite(score) else 0.0, str(name or "")
    )


def text_of(item: Any, kind: str = "text") -> str:
    """The text, or the refusal, in a message item."""
    return "".join([part.get(kind) or "" for part in item.get("content") or ()])
