"""What vendors demand beyond Chat Completions, and the data that only they may get back."""

import re
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import attrs

from rath.llm.call_ids import mistral_id, plain_id, wire_id
from rath.llm.messages import RathLLMMessage
from rath.llm.parts import Opaque

_chat_id = partial(wire_id, max_length=40)


@attrs.frozen
class Dialect:
    """One vendor's kind of Chat Completions, as litellm takes it.

    Attributes:
        name: The owner of its `Opaque` parts, and the key of a message's encoded form.
        answers_results: Whether an assistant turn must stand between a result and a user turn.
    """

    name: str
    call_id: Callable[[str], str] = _chat_id
    answers_results: bool = False


_CHAT = Dialect("chat")
_MISTRAL_TEMPLATE = Dialect("chat-mistral", mistral_id, True)
_VENDORS = {
    "anthropic": Dialect("anthropic", plain_id),
    "gemini": Dialect("gemini", plain_id),
    "mistral": Dialect("mistral", mistral_id, True),
    "deepseek": Dialect("deepseek"),
}


def dialect_of(model: str | None) -> Dialect:
    """The dialect for a provider's `model`."""
    vendor, slash, name = (model or "").lower().partition("/")
    if vendor in ("bedrock", "vertex_ai", "azure_ai") and "claude" in name:
        vendor = "anthropic"
    elif vendor == "vertex_ai" and "gemini" in name:
        vendor = "gemini"
    if slash and vendor in _VENDORS:
        return _VENDORS[vendor]
    # Mistral's chat templates make the same demands on any server.
    return _MISTRAL_TEMPLATE if re.search("[sx]tral", name or vendor) else _CHAT


def kept(
    dialect: Dialect,
    blocks: Sequence[dict[str, str]],
    signatures: Sequence[str | None],
    unplaced: Sequence[str],
    reasoned: bool,
) -> tuple[Opaque, ...]:
    """What a reply's vendor will want back.

    Args:
        dialect: The vendor's.
        blocks: The fragments of its thinking blocks, in order.
        signatures: One for each call. They go by position, because a call's id may be replaced.
        unplaced: All of its thought signatures, also those that came with text.
        reasoned: Whether it has reasoning text.
    """
    data: dict[str, Any] = {}
    if dialect.name == "anthropic" and (whole := _whole_blocks(blocks)):
        data = {"thinking_blocks": whole}
    elif dialect.name == "gemini" and (unplaced or any(signatures)):
        placed = set(signatures)
        data = {"signatures": signatures, "text": [s for s in unplaced if s not in placed]}
    elif dialect.name in ("deepseek", "mistral") and reasoned:
        data = {"reasoning": True}  # The text is in the message. This says whose it is.
    return (Opaque(dialect.name, data),) if data else ()


def _whole_blocks(fragments: Sequence[dict[str, str]]) -> list[dict[str, str]]:
    blocks, pieces = [], []
    for fragment in fragments:
        if fragment["type"] == "redacted_thinking":
            blocks.append({"type": "redacted_thinking", "data": fragment["data"]})
            continue
        pieces.append(fragment["thinking"])
        if signature := fragment["signature"]:
            blocks.append({"type": "thinking", "thinking": "".join(pieces), "signature": signature})
            pieces = []
    return blocks


def give_back(dialect: Dialect, message: RathLLMMessage, fields: dict[str, Any]) -> None:
    """Add to an assistant message's `fields` what this vendor, and no other, sent with it."""
    data = next((part.data for part in message.opaque if part.owner == dialect.name), None)
    data = data if isinstance(data, dict) else {}
    if blocks := data.get("thinking_blocks"):
        fields["thinking_blocks"] = blocks
    for call, signature in zip(
        fields.get("tool_calls", ()), data.get("signatures", ()), strict=False
    ):
        if signature:
            call["provider_specific_fields"] = {"thought_signature": signature}
    if signed := data.get("text"):
        fields["provider_specific_fields"] = {"thought_signatures": signed}
    if data.get("reasoning") and message.reasoning:
        fields["reasoning_content"] = message.reasoning
    elif dialect.name == "deepseek":  # It refuses a turn that has none, whoever wrote it.
        fields["reasoning_content"] = " "
