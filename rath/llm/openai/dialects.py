"""Each vendor's extra rules for Chat Completions, and the data that it needs sent back."""

import functools
import hashlib
import re
import string
from collections.abc import Callable, Mapping
from typing import Any

import attrs

from rath._base.jsonvalue import digest
from rath.llm.messages import RathLLMMessage
from rath.llm.provider import Provider, public_url, url_of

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
        rich_results: Whether a tool's result may hold images and files.
    """

    name: str
    call_id: Callable[[str], str] = wire_id
    answers_results: bool = False
    rich_results: bool = False


_CHAT = Dialect("chat")
_MISTRAL_TEMPLATE = Dialect("chat-mistral", mistral_id, True)
_VENDORS = {
    "anthropic": Dialect("anthropic", plain_id, rich_results=True),
    "gemini": Dialect("gemini", plain_id),
    "mistral": Dialect("mistral", mistral_id, True),
    "deepseek": Dialect("deepseek"),
}


def dialect_of(provider: Provider) -> Dialect:
    """The dialect of a provider. Through an OpenAI instance, a vendor's prefix is only a name."""
    return _dialect(provider.model or "", provider.client is None)


@functools.lru_cache(256)
def _dialect(model: str, prefixed: bool) -> Dialect:
    vendor, slash, name = model.lower().partition("/")
    if vendor in ("bedrock", "vertex_ai", "azure_ai") and "claude" in name:
        vendor = "anthropic"
    elif vendor == "vertex_ai" and "gemini" in name:
        vendor = "gemini"
    if prefixed and slash and vendor in _VENDORS:
        return _VENDORS[vendor]
    # Mistral's chat templates make the same demands on any server.
    return _MISTRAL_TEMPLATE if re.search("[sx]tral", name or vendor) else _CHAT


def server_of(provider: Provider) -> str:
    """Identify this model on this server, as the owner of `Opaque` parts meant only for it."""
    return _server(url_of(provider), provider.model)


@functools.lru_cache(256)
def _server(url: str, model: str | None) -> str:
    return f"chat:{digest([public_url(url), model])}"


def owned(message: RathLLMMessage, owner: str) -> Mapping[str, Any]:
    """The data of the message's `Opaque` part that has this owner, or nothing."""
    data = next((part.data for part in message.opaque if part.owner == owner), None)
    return data if isinstance(data, dict) else {}


def give_back(
    dialect: Dialect, server: str, message: RathLLMMessage, fields: dict[str, Any]
) -> None:
    """Add to an assistant message's `fields` what this vendor or server sent with it."""
    data, calls = owned(message, dialect.name), fields.get("tool_calls", ())
    # Signatures go by position, because a call's id may have been replaced.
    for call, signature in zip(calls, data.get("signatures", ()), strict=False):
        if signature:
            call["provider_specific_fields"] = {"thought_signature": signature}
    if signed := data.get("text"):
        fields["provider_specific_fields"] = {"thought_signatures": signed}
    if data.get("reasoning") and message.reasoning:
        fields["reasoning_content"] = message.reasoning
    elif dialect.name == "deepseek":  # DeepSeek rejects any turn without reasoning.
        fields["reasoning_content"] = " "

    data = owned(message, server)
    for call, extra in zip(calls, data.get("calls", ()), strict=False):
        if extra:
            call["extra_content"] = extra
    for name in ("extra_content", "reasoning_details"):
        if name in data:
            fields[name] = data[name]
    if data.get("reasoning_in") in ("reasoning_content", "reasoning"):
        fields[data["reasoning_in"]] = message.reasoning or " "
