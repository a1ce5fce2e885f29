"""Chunks, which are the entries of a session, and their conversion to request messages."""

from __future__ import annotations

import base64
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any, Literal, TypeVar

import attrs

from rath._base.jsonvalue import digest, freeze
from rath.errors import DataError
from rath.llm.history import paired
from rath.llm.messages import RathLLMMessage
from rath.llm.parts import (
    Artifact,
    Citation,
    File,
    Image,
    Opaque,
    Reasoning,
    Text,
    ToolCall,
    ToolOutput,
)
from rath.llm.usage import Usage
from rath.session.notes import Route, ServerHistory, Summary
from rath.session.table import ChunkTable as ChunkTable

MessagePart = Text | Image | File | Reasoning | ToolCall | ToolOutput | Artifact | Opaque | Citation
Part = MessagePart | Route | Summary | ServerHistory

_TYPES: dict[str, type[Part]] = {
    "text": Text,
    "image": Image,
    "file": File,
    "reasoning": Reasoning,
    "tool_call": ToolCall,
    "tool_result": ToolOutput,
    "artifact": Artifact,
    "opaque": Opaque,
    "citation": Citation,
    "route": Route,
    "summary": Summary,
    "server_history": ServerHistory,
}
_NAMES = {kind: name for name, kind in _TYPES.items()}
PART_FIELDS = {kind: attrs.fields(kind) for kind in _NAMES}


def part_to_json(part: Part, *, content_only: bool = False) -> dict[str, Any]:
    """A part as a JSON object. `content_only` leaves out the fields that ids ignore."""
    data: dict[str, Any] = {"type": _NAMES[type(part)]}
    for field in PART_FIELDS[type(part)]:
        value = getattr(part, field.name)
        if isinstance(value, bytes):
            data["base64"] = base64.b64encode(value).decode()
        elif value is not field.default and (field.eq or not content_only):
            data[field.name] = value
    return data


def part_from_json(data: dict[str, Any]) -> Part:
    """The inverse of `part_to_json`. Bad input raises `KeyError`, `TypeError` or `ValueError`."""
    fields = {**data}
    if (name := fields.pop("type")) not in _TYPES:
        raise ValueError(f"{name!r} is not a type of part")
    kind = _TYPES[name]
    if "base64" in fields:
        fields["data"] = base64.b64decode(fields.pop("base64"), validate=True)
    if issubclass(kind, Image | File):
        url, content = fields.pop("url"), fields.pop("data")
        if isinstance(content, bytes):
            return kind(content, **fields)
        if not str(url).lower().startswith(("http://", "https://")):  # It would be read as a path.
            raise ValueError("an attachment needs content or an http(s) URL")
        return kind(url, **fields)
    return kind(**fields)


if TYPE_CHECKING:
    from rath.llm.messages import RathLLMChatResponse

P = TypeVar("P")
Kind = Literal["system", "user", "assistant", "tool", "note"]

_ALLOWED: dict[str, tuple[type, ...]] = {
    "system": (Text,),
    "user": (Text, Image, File),
    "assistant": (Text, Reasoning, ToolCall, Opaque, Citation),
    "tool": (ToolOutput, Artifact, Image, File, Citation),
    "note": (Route, Summary, ServerHistory),
}


def _parts(parts: Iterable[Part]) -> tuple[Part, ...]:
    return tuple(parts)


def _receipt(receipt: Mapping[str, Any] | None) -> Mapping[str, Any] | None:
    if receipt is not None and not isinstance(receipt, Mapping):
        raise DataError(f"A chunk's receipt is a JSON object, not {type(receipt).__name__}.")
    frozen: Mapping[str, Any] | None = freeze(receipt)
    return frozen


@attrs.frozen(eq=False)
class Chunk:
    """One message or note. Two chunks are equal if their kind, author and parts are.

    Attributes:
        author: The name of the workflow that wrote it.
        usage: What it cost. For a tool's result, this is the usage of any runs inside the tool.
        first_id: Set if a merge moved the chunk: the session's id just after the chunk was first
            appended. Later merges use it to avoid adding the chunk twice.
        receipt: JSON that the model's client keeps about the server's copy of this reply.
    """

    kind: Kind
    parts: tuple[Part, ...] = attrs.field(converter=_parts)
    author: str | None = None
    model: str | None = None
    finish_reason: str | None = None
    usage: Usage | None = None
    response_id: str | None = None
    first_id: str | None = attrs.field(default=None, repr=False)
    receipt: Mapping[str, Any] | None = attrs.field(default=None, repr=False, converter=_receipt)
    _digest: str = attrs.field(init=False, repr=False)
    _message: RathLLMMessage | None = attrs.field(init=False, repr=False, default=None)

    def __attrs_post_init__(self) -> None:
        if self.kind not in _ALLOWED:
            raise DataError(f"A chunk's kind is one of {', '.join(_ALLOWED)}, not {self.kind!r}.")
        for part in self.parts:
            if type(part) not in _ALLOWED[self.kind]:
                allowed = ", ".join(kind.__name__ for kind in _ALLOWED[self.kind])
                raise DataError(f"A {self.kind} chunk holds {allowed}, not {type(part).__name__}.")
        if self.kind == "tool" and len(self.parts_of(ToolOutput)) != 1:
            raise DataError("A tool chunk holds exactly one ToolOutput.")
        content = [part_to_json(part, content_only=True) for part in self.parts]
        object.__setattr__(self, "_digest", digest([self.kind, self.author, content]))

    def __eq__(self, other: object) -> bool:
        return self._digest == other._digest if isinstance(other, Chunk) else NotImplemented

    def __hash__(self) -> int:
        return hash(self._digest)

    def __reduce__(self) -> tuple[Any, ...]:
        return Chunk, tuple(getattr(self, f.name) for f in attrs.fields(Chunk) if f.init)

    def parts_of(self, kind: type[P]) -> tuple[P, ...]:
        """Its parts of one type, such as `chunk.parts_of(ToolCall)`."""
        return tuple([part for part in self.parts if isinstance(part, kind)])

    @property
    def text(self) -> str:
        """Its text, without reasoning. Several pieces are joined by a blank line."""
        return "\n\n".join(
            [p.text for p in self.parts if isinstance(p, Text | ToolOutput | Summary)]
        )

    @property
    def tool_calls(self) -> tuple[ToolCall, ...]:
        """The tool calls that this message makes."""
        return self.parts_of(ToolCall)


def reply_chunk(response: RathLLMChatResponse, author: str) -> Chunk:
    """A model's reply as a chunk."""
    choice = response.primary_choice
    reasoning, text = choice.message.reasoning, choice.message.content
    parts: list[Part] = [Reasoning(reasoning)] if reasoning else []
    parts += [Text(text)] if text else []
    parts += *choice.message.tool_calls, *choice.message.opaque, *choice.message.citations
    return Chunk(
        "assistant",
        parts,
        author,
        response.model,
        choice.finish_reason,
        response.usage,
        response.id,
        receipt=choice.message.receipt,
    )


def as_message(chunk: Chunk) -> RathLLMMessage | None:
    """The chunk as a request message. It is cached, so that clients encode it only once."""
    if chunk._message is None:
        object.__setattr__(chunk, "_message", _make_message(chunk))
    return chunk._message


def _make_message(chunk: Chunk) -> RathLLMMessage | None:
    if chunk.kind == "note":
        for held in chunk.parts_of(ServerHistory):
            return RathLLMMessage("assistant", response_id=held.response_id, held_by_server=True)
        return None
    if chunk.kind == "tool":
        [out] = chunk.parts_of(ToolOutput)
        shown = [part for part in chunk.parts if isinstance(part, Image | File)]
        return RathLLMMessage(
            "tool",
            out.text,
            tool_call_id=out.call_id,
            name=out.name,
            is_error=out.is_error,
            parts=(Text(out.text), *shown) if shown else (),
        )
    if chunk.kind == "assistant":
        return RathLLMMessage(
            "assistant",
            chunk.text or None,
            chunk.tool_calls,
            name=chunk.author,
            reasoning="".join([part.text for part in chunk.parts_of(Reasoning)]) or None,
            opaque=chunk.parts_of(Opaque),
            citations=chunk.parts_of(Citation),
            response_id=chunk.response_id,
            receipt=chunk.receipt,
        )
    content = [part for part in chunk.parts if isinstance(part, Text | Image | File)]
    only_text = all(isinstance(part, Text) for part in content)
    return RathLLMMessage(chunk.kind, chunk.text, parts=() if only_text else content)


def latest_summary(table: ChunkTable) -> Summary | None:
    """The newest summary that still applies to this table, if there is one."""
    for chunk in reversed(table):
        if chunk.kind == "note":
            for summary in chunk.parts_of(Summary):
                if table[: summary.covers].id == summary.prefix_id:
                    return summary
    return None


def chunk_table_to_messages(table: Iterable[Chunk]) -> tuple[RathLLMMessage, ...]:
    """The messages that a request sends for these chunks.

    Routing decisions are left out, and the latest summary replaces the chunks that it covers. Each
    tool call is followed by one result. If the table has none, the result says that the call was
    interrupted.
    """
    table = table if isinstance(table, ChunkTable) else ChunkTable(table)
    chunks = list(table)
    if summary := latest_summary(table):
        recap = Chunk("user", [Text(f"A summary of the conversation so far:\n{summary.text}")])
        kept = [
            c for c in chunks[: summary.covers] if c.kind == "system" or c.parts_of(ServerHistory)
        ]
        chunks = [*kept, recap, *chunks[summary.covers :]]
    return tuple(paired([m for chunk in chunks if (m := chunk._message or as_message(chunk))]))
