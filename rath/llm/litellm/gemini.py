"""Gemini's `streamGenerateContent`: its hosted tools, and its reply."""

from collections.abc import Iterator, Sequence
from typing import Any

from rath._base.jsonvalue import freeze
from rath.errors import ConfigError
from rath.llm import hosted
from rath.llm.failures import Failures
from rath.llm.litellm.native import NativeAssembler, call_chunk, chunk_of, usage_chunk
from rath.llm.messages import RathLLMChatRequest, RathLLMMessage
from rath.llm.openai.dialects import owned
from rath.llm.parts import Citation, Opaque

# The parts that record what a hosted tool did. Gemini wants them back.
_HOSTED_PARTS = {"toolCall", "toolResponse", "executableCode", "codeExecutionResult"}


def add_hosted_tools(
    body: dict[str, Any], request: RathLLMChatRequest, turns: Sequence[RathLLMMessage]
) -> None:
    """Add the request's hosted tools to a body, and what they did in earlier turns."""
    tools = [tool for tool in request.tools or () if tool.hosted]
    if request.tool_choice in [tool.name for tool in tools]:
        raise ConfigError(f"Gemini cannot be made to use {request.tool_choice!r}. Use 'auto'.")
    if not tools:
        return
    if body.get("tools"):  # Without this, Gemini refuses hosted tools beside functions.
        config = body.setdefault("toolConfig", {})
        config["includeServerSideToolInvocations"] = True
        if config.get("functionCallingConfig") == {"mode": "AUTO"}:  # It then picks its own mode.
            del config["functionCallingConfig"]
    if request.tool_choice != "none":
        body["tools"] = [*body.get("tools", ()), *(hosted.definition(t, "gemini") for t in tools)]
    said = [content for content in body["contents"] if content.get("role") == "model"]
    answers = [turn for turn in turns if turn.role == "assistant"]
    if len(said) == len(answers):
        for content, turn in zip(said, answers, strict=True):
            content["parts"][:0] = owned(turn, "gemini").get("hosted", ())


class GeminiAssembler(NativeAssembler):
    """Takes the events of one reply."""

    def __init__(self, failures: Failures) -> None:
        super().__init__(failures)
        self._saved: dict[str, list[Any]] = {"signatures": [], "text": [], "hosted": []}

    def chunks(self, event: Any) -> Iterator[dict[str, Any]]:
        yield {"id": event.get("responseId"), "model": event.get("modelVersion")}
        if (event.get("promptFeedback") or {}).get("blockReason"):
            yield chunk_of("content_filter")
        for candidate in (event.get("candidates") or ())[:1]:
            for part in (candidate.get("content") or {}).get("parts") or ():
                yield from self._part(part)
            for source in (candidate.get("groundingMetadata") or {}).get("groundingChunks") or ():
                for kind, found in source.items():
                    title = found.get("title")
                    name = title if kind == "retrievedContext" else None
                    self._citations.append(
                        Citation(url=found.get("uri"), filename=name, title=title)
                    )
            yield chunk_of(candidate.get("finishReason"))
        if "promptTokenCount" in (usage := event.get("usageMetadata") or {}):
            given, searched, read, said, thought = (
                usage.get(f"{name}TokenCount", 0)
                for name in ("prompt", "toolUsePrompt", "cachedContent", "candidates", "thoughts")
            )
            yield usage_chunk(given + searched, said + thought, read=read, thought=thought)

    def _part(self, part: Any) -> Iterator[dict[str, Any]]:
        signature = "" + part.get("thoughtSignature", "") or None
        if call := part.get("functionCall"):
            self._saved["signatures"].append(signature)
            index = len(self._saved["signatures"])
            yield call_chunk(index, call.get("args") or {}, call["name"], call.get("id"))
        elif part.keys() & _HOSTED_PARTS:
            self.progress += 1
            self._saved["hosted"].append(freeze(part, depth=8))
        else:
            self._saved["text"] += [signature] if signature else []
            name = "reasoning_content" if part.get("thought") else "content"
            yield chunk_of(**{name: part.get("text", "")})

    def _opaque(self, reasoned: bool) -> tuple[Opaque, ...]:
        saved = {name: values for name, values in self._saved.items() if any(values)}
        return (Opaque("gemini", saved),) if saved else ()
