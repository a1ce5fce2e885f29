"""Requests to a model, its responses, and the protocol of a client."""

from __future__ import annotations

import re
from collections.abc import AsyncIterator, Mapping
from typing import Any, Literal, Protocol, get_args, runtime_checkable

import attrs

from rath._base.jsonvalue import as_tuple, freeze
from rath.events import Event
from rath.llm.parts import Citation, File, Image, Opaque, Text, ToolCall
from rath.llm.provider import Provider, ToolChoice
from rath.llm.usage import NO_USAGE, UNKNOWN_USAGE, Usage

Role = Literal["system", "user", "assistant", "tool"]


def _schema(schema: Mapping[str, Any]) -> Mapping[str, Any]:
    frozen: Mapping[str, Any] = freeze(schema)
    return frozen


def legal_name(name: str) -> str:
    """Turn any name into a tool name that every server accepts."""
    return re.sub(r"[^A-Za-z0-9_-]", "_", name[:64]) or "unnamed"


@attrs.frozen
class RathLLMMessage:
    """One message of a request or a response, in no vendor's format.

    Attributes:
        content: All of its text.
        parts: Its text and attachments in order, if it has attachments.
        tool_calls: The calls that an assistant message makes.
        tool_call_id: The call that a tool message answers.
        name: The tool of a tool message, or the workflow that wrote an assistant message.
        is_error: Whether a tool message reports a failure.
        reasoning: What the model thought before it answered.
        opaque: Vendor data that must be sent back with the message, such as a signature.
        citations: The sources that the server says it used.
        refusal: The words with which the model refused.
        response_id: The server's id for the reply that an assistant message came in.
        held_by_server: Whether this is a placeholder for the history up to `response_id`, which
            only the server has. A client that cannot continue from that id must raise an error.
        receipt: JSON in which a client records how the server stored this reply. It is saved with
            the session, but is not part of the message's content.
    """

    role: Role = attrs.field(validator=attrs.validators.in_(get_args(Role)))
    content: str | None = None
    tool_calls: tuple[ToolCall, ...] = attrs.field(default=(), converter=as_tuple)
    tool_call_id: str | None = attrs.field(default=None, kw_only=True)
    name: str | None = attrs.field(default=None, kw_only=True)
    is_error: bool = attrs.field(default=False, kw_only=True)
    parts: tuple[Text | Image | File, ...] = attrs.field(
        default=(), converter=as_tuple, kw_only=True
    )
    reasoning: str | None = attrs.field(default=None, kw_only=True)
    refusal: str | None = attrs.field(default=None, kw_only=True)
    opaque: tuple[Opaque, ...] = attrs.field(default=(), converter=as_tuple, kw_only=True)
    citations: tuple[Citation, ...] = attrs.field(default=(), converter=as_tuple, kw_only=True)
    response_id: str | None = attrs.field(default=None, eq=False, kw_only=True)
    held_by_server: bool = attrs.field(default=False, kw_only=True)
    receipt: Mapping[str, Any] | None = attrs.field(
        default=None, eq=False, repr=False, kw_only=True
    )
    # Clients keep its encoded forms here, so that a long history is encoded once.
    _encoded: dict[Any, Any] = attrs.field(factory=dict, init=False, eq=False, repr=False)


@attrs.frozen
class ToolSpec:
    """A tool as the model sees it. `schema` is the JSON schema of its arguments.

    `hosted` is set for a tool that the server runs itself, and holds its definition.
    """

    name: str
    description: str
    schema: Mapping[str, Any] = attrs.field(converter=_schema)
    hosted: Mapping[str, Any] | None = attrs.field(default=None, kw_only=True)
    _encoded: dict[Any, Any] = attrs.field(factory=dict, init=False, eq=False, repr=False)


@attrs.frozen
class RathLLMChatRequest:
    """One request. `provider` carries the model's name and the sampling settings.

    `output_schema` is the JSON schema for structured output. The messages describe it too, so a
    client needs to send it only to servers that support it. `choices` lists the only valid replies,
    and a client may constrain the model to them. In a router's request, `menu` lists the workflows'
    names in the order in which they are numbered.
    """

    messages: tuple[RathLLMMessage, ...] = attrs.field(converter=as_tuple)
    tools: tuple[ToolSpec, ...] | None = None
    tool_choice: ToolChoice | None = None
    provider: Provider = attrs.field(factory=Provider)
    output_schema: Mapping[str, Any] | None = attrs.field(default=None, kw_only=True)
    choices: tuple[str, ...] = attrs.field(default=(), kw_only=True)
    menu: tuple[str, ...] = attrs.field(default=(), kw_only=True)


@attrs.frozen
class RathLLMChoice:
    """A reply, and why it ended: `stop`, `length`, `tool_calls` or `content_filter`.

    `logprobs` holds each token with its log probability, if the server gave them.
    """

    message: RathLLMMessage
    finish_reason: str = "stop"
    logprobs: tuple[tuple[str, float], ...] = attrs.field(default=(), repr=False, kw_only=True)


@attrs.frozen
class RathLLMChatResponse:
    """A whole response. `id` and `model` are as the server gave them.

    `notes` are parts that middleware adds to the agent's session just before the reply, such as a
    `Summary`. They are recorded with the reply.
    """

    primary_choice: RathLLMChoice
    usage: Usage = UNKNOWN_USAGE
    id: str | None = attrs.field(default=None, kw_only=True)
    model: str | None = attrs.field(default=None, kw_only=True)
    notes: tuple[Any, ...] = attrs.field(default=(), kw_only=True)

    @classmethod
    def from_text(cls, text: str) -> RathLLMChatResponse:
        """Make a response from plain text, for middleware that answers without the model."""
        return cls(RathLLMChoice(RathLLMMessage("assistant", text)), NO_USAGE)

    @property
    def text(self) -> str:
        """The reply's text, or `""` if it only calls tools."""
        return self.primary_choice.message.content or ""


@runtime_checkable
class ChatClient(Protocol):
    """The protocol of a model client. Pass your own as `Provider(client=...)`."""

    def stream(self, request: RathLLMChatRequest) -> AsyncIterator[Event | RathLLMChatResponse]:
        """Yield `TextDelta` and `ReasoningDelta` events, followed by the complete response.

        Tool call ids may be empty or repeated. rath makes them unique.

        Raises:
            ProviderError: The server failed. It is retried if it is `transient`.
            IncompleteError: The reply was `"cut"`. It is retried.
        """
        ...
