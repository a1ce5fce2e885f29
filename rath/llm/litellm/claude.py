"""Adapting a request to Claude: thinking blocks, prompt caching and token limits.

Claude binds a thinking block to the system prompt, the tools and the turns before it. So each reply
is saved with a digest of those, and its blocks go back only while that digest still fits.
"""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from rath._base.jsonvalue import digest, dumps, loads
from rath.llm import hosted
from rath.llm.litellm import litellm, translated
from rath.llm.messages import RathLLMChatRequest, RathLLMMessage
from rath.llm.openai.dialects import owned

THINKING = ("thinking", "redacted_thinking")
_MIN_BUDGET = 1024
_UNLISTED_LIMIT = 32_000  # Every Claude model since the fourth generation can write this much.
_CACHED = {"type": "ephemeral"}


class ClaudeRequest:
    """Changes the arguments for litellm, and then the body that litellm makes of them.

    Attributes:
        prefix: The digest that the reply will be bound to.
    """

    def __init__(
        self, request: RathLLMChatRequest, turns: Sequence[RathLLMMessage], options: dict[str, Any]
    ) -> None:
        self._request, self._options, self._model = request, options, options["model"]
        self._hosted = [hosted.definition(t, "anthropic") for t in request.tools or () if t.hosted]
        self._layouts: list[tuple[Any, str]] = []  # For each assistant turn, with its text.
        self.prefix = digest([options["api_base"], self._model, options.get("tools"), self._hosted])
        asked = {
            name: options[name] for name in ("thinking", "reasoning_effort") if name in options
        }
        budget = translated(self._model, **asked).get("thinking", {}) if asked else {}
        budget = budget if budget.get("type") == "enabled" else {}
        began_thinking = self._restore_thinking(turns, keep_last_turn=bool(budget))
        if budget:
            self._fit_budget(budget, began_thinking)
        if "max_tokens" not in options and "max_completion_tokens" not in options:
            options["max_tokens"] = _output_limit(self._model)
        self._caches = wants_cache(request)
        # Only Anthropic's own API takes a top-level field that follows the end of the request.
        self._automatic = self._model.startswith("anthropic/")
        if self._caches and (not self._model.startswith("bedrock/") or _has_cache(self._model)):
            mark_for_cache(options["messages"], last=not self._automatic)

    def _restore_thinking(self, turns: Sequence[RathLLMMessage], keep_last_turn: bool) -> bool:
        """Restore still-valid thinking blocks. Return whether the last turn began with one."""
        start = max(
            at
            for at, turn in enumerate(turns)
            if turn.role == "user" and (at == 0 or turns[at - 1].role != "tool")
        )
        for at, (turn, message) in enumerate(zip(turns, self._options["messages"], strict=True)):
            if turn.role == "assistant":
                data = owned(turn, "anthropic")
                # Release 0.1.0 saved only the thinking, and no digest.
                blocks = data.get("blocks") or data.get("thinking_blocks") or []
                # With a thinking budget, Claude requires the current turn's blocks, and does not
                # check them against the history.
                needed = at > start and (keep_last_turn or "prefix" not in data)
                if data.get("prefix") != self.prefix and not needed:
                    blocks = []
                if thinking := [block for block in blocks if block["type"] in THINKING]:
                    message["thinking_blocks"] = loads(dumps(thinking))
                self._layouts.append((blocks, turn.content or ""))
            self.prefix = digest([self.prefix, message])
        first = self._options["messages"][start + 1 : start + 2]
        return not first or "thinking_blocks" in first[0]

    def _fit_budget(self, thinking: dict[str, Any], began_thinking: bool) -> None:
        """Adjust or drop a thinking budget that Claude would reject.

        A budget cannot be used with a forced tool call, in a turn that began without thinking, or
        if it would use up `max_tokens`.
        """
        options = self._options
        limit = options.get("max_tokens") or options.get("max_completion_tokens")
        forced = self._request.tools and self._request.tool_choice not in (None, "auto", "none")
        if forced or not began_thinking or (limit and limit <= _MIN_BUDGET):
            options.pop("thinking", None)
            options.pop("reasoning_effort", None)
        elif limit and thinking.get("budget_tokens", 0) >= limit:
            options.pop("reasoning_effort", None)
            options["thinking"] = thinking | {"budget_tokens": max(_MIN_BUDGET, limit // 2)}

    def finish(self, body: dict[str, Any]) -> None:
        """Put into a body of the Messages API what litellm would reorder or leave out."""
        said = [message for message in body["messages"] if message["role"] == "assistant"]
        if len(said) == len(self._layouts):
            for message, (layout, text) in zip(said, self._layouts, strict=True):
                if layout:
                    calls = [block for block in message["content"] if block["type"] == "tool_use"]
                    message["content"] = _original_blocks(layout, text, calls)
        if self._hosted:
            body["tools"] = [*body.get("tools", ()), *self._hosted]
            body["tool_choice"] = body.get("tool_choice", {}) | self._choice()
            if body["tool_choice"]["type"] == "none":
                body["tool_choice"] = {"type": "none"}
        if self._caches and self._automatic:
            body["cache_control"] = _CACHED

    def _choice(self) -> dict[str, Any]:
        choice = self._request.tool_choice or "auto"
        for tool in self._request.tools or ():
            if tool.name == choice:
                name = (hosted.definition(tool, "anthropic") or {}).get("name", tool.name)
                return {"type": "tool", "name": name}
        return (
            {"type": "any" if choice == "required" else choice} if isinstance(choice, str) else {}
        )


def _original_blocks(layout: Any, text: str, calls: list[Any]) -> list[Any]:
    """Rebuild a reply's blocks in their original order, from the session's text and calls."""
    blocks, calls = [], calls[::-1]
    for block in layout:
        if block["type"] == "text":
            piece, text = text[: block["length"]], text[block["length"] :]
            cited = {"citations": block["citations"]} if block.get("citations") else {}
            if piece.strip():
                blocks.append({"type": "text", "text": piece, **cited})
            elif blocks and blocks[-1]["type"] == "text":  # A blank block would be refused.
                blocks[-1]["text"] += piece
        elif block["type"] != "tool_use":
            blocks.append(block)
        elif calls:
            blocks.append(calls.pop())
    return blocks + ([{"type": "text", "text": text}] if text.strip() else []) + calls[::-1]


def wants_cache(request: RathLLMChatRequest) -> bool:
    """Whether rath should place cache breakpoints. It does not if the user places them."""
    provider = request.provider
    return provider.cache and "cache_control" not in dumps(provider.extra)


def mark_for_cache(messages: list[Any], *, last: bool) -> None:
    """Set a breakpoint after the instructions, which conversations share, and one at the end."""
    marked = [message for message in messages[:1] if message["role"] == "system"]
    for message in marked + (messages[-1:] if last else []):
        if isinstance(message["content"], str):
            message["content"] = [{"type": "text", "text": message["content"]}]
        message["content"][-1]["cache_control"] = dict(_CACHED)


def _listed(model: str) -> dict[str, Any]:
    with suppress(Exception):  # litellm has no one class for a model that it does not know.
        return dict(litellm.get_model_info(model))
    return {}


def _output_limit(model: str) -> int:
    """With no limit in the request, Claude would stop at 4,096 tokens."""
    return _listed(model).get("max_output_tokens") or _UNLISTED_LIMIT


def _has_cache(model: str) -> bool:
    """Bedrock refuses a breakpoint for its oldest models. One that is not listed is new."""
    return not (listed := _listed(model)) or bool(listed.get("supports_prompt_caching"))
