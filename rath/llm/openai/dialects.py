"""What vendors demand beyond Chat Completions, and the data that only they may get back."""

import hashlib
import re
import string
from collections.abc import Callable, Sequence
from typing import Any

import attrs

from rath.llm.messages import RathLLMMessage
from rath.llm.parts import Opaque

_ALPHANUMERIC = string.ascii_letters + string.digits


def wire_id(call_id: str, max_length: int = 40) -> str:
    """The id itself if it has at most `max_length` characters, or else a hash of it."""
    return call_id if 0 < len(call_id) <= max_length else _hashed(call_id, min(max_length, 24))


def plain_id(call_id: str) -> str:
    """An id of at most 64 letters, digits, `_` and `-`, as Anthropic and Bedrock demand."""
    return call_id if re.fullmatch(r"[\w-]{1,64}", call_id, re.ASCII) else _hashed(call_id, 24)


def mistral_id(call_id: str) -> str:
    """An id of exactly 9 letters and digits."""
    return call_id if re.fullmatch("[a-zA-Z0-9]{9}", call_id) else _hashed(call_id, 9)


def _hashed(call_id: str, length: int) -> str:
    """A stable hash, so that every request sends the same id."""
    digest = hashlib.sha256(call_id.encode(errors="surrogatepass")).digest()
    return "".join(_ALPHANUMERIC[byte % len(_ALPHANUMERIC)] for byte in digest[:length])


@attrs.frozen
class Dialect:
    """One vendor's kind of Chat Completions, as litellm takes it.

    Attributes:
        name: The owner of its `Opaque` parts, and the key of a message's encoded form.
        answers_results: Whether an assistant turn must stand between a result and a user turn.
    """

    name: str
    call_id: Callable[[str], str] = wire_id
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
