"""Repairs and views of a list of messages that hold for every wire format."""

from collections.abc import Iterable

import attrs

from rath._base.jsonvalue import digest, dumps
from rath.llm.messages import RathLLMMessage
from rath.llm.parts import ToolCall

INTERRUPTED = dumps({"error": "The call was interrupted before it gave a result."})


def paired(messages: Iterable[RathLLMMessage]) -> list[RathLLMMessage]:
    """The messages with each call followed by exactly one result, under an id of its own.

    A call with no result gets an "interrupted" one, and a result with no call becomes plain text.
    """
    groups: list[RathLLMMessage | list[RathLLMMessage]] = []
    used: set[str] = set()
    # For each id as it was written: the places that wait for its result.
    waiting: dict[str | None, list[tuple[list[RathLLMMessage], int]]] = {}
    for message in messages:
        if message.tool_calls:
            waiting = {}
            results: list[RathLLMMessage] = []
            calls: list[ToolCall] = []
            for call in message.tool_calls:
                waiting.setdefault(call.id, []).append((results, len(calls)))
                if not call.id or call.id in used:
                    call = attrs.evolve(call, id=made_call_id(call.id, len(used)))
                used.add(call.id)
                calls.append(call)
                results.append(
                    RathLLMMessage(
                        "tool", INTERRUPTED, tool_call_id=call.id, name=call.name, is_error=True
                    )
                )
            same = tuple(calls) == message.tool_calls
            groups += message if same else attrs.evolve(message, tool_calls=calls), results
        elif message.role != "tool":
            groups.append(message)
        elif places := waiting.get(message.tool_call_id):
            results, at = places.pop(0)
            call_id, name = results[at].tool_call_id, results[at].name
            same = (message.tool_call_id, message.name) == (call_id, name)
            results[at] = (
                message if same else attrs.evolve(message, tool_call_id=call_id, name=name)
            )
        else:
            groups.append(_plain(message))
    return [m for group in groups for m in (group if isinstance(group, list) else (group,))]


def made_call_id(*position: object) -> str:
    """A call id that depends on nothing but where the call stands."""
    return f"call_{digest(position)[:24]}"


def as_plain_text(messages: Iterable[RathLLMMessage]) -> list[RathLLMMessage]:
    """The messages with tool calls and results retold as text, for a request with no tools."""
    return [_plain(m) if m.tool_calls or m.role == "tool" else m for m in messages]


def _plain(message: RathLLMMessage) -> RathLLMMessage:
    plain: RathLLMMessage | None = message._encoded.get("plain")
    if plain is None:
        if message.role == "tool":
            text = f"[The tool {message.name or 'call'} returned: {message.content}]"
            plain = RathLLMMessage("user", text)
        else:
            calls = [f"[I called the tool {c.name} with {c.arguments}]" for c in message.tool_calls]
            text = "\n".join(filter(None, [message.content, *calls]))
            plain = RathLLMMessage("assistant", text, name=message.name)
        message._encoded["plain"] = plain
    return plain
