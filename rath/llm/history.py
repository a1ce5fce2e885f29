"""Normalising a message history so that servers accept it, whatever the wire format."""

from collections.abc import Iterable, Sequence

import attrs

from rath._base.jsonvalue import digest, dumps, loads
from rath.errors import ConfigError, DataError
from rath.llm.messages import RathLLMMessage
from rath.llm.parts import SHOWN_TYPES, File, Image, Text, ToolCall, name_of, opened

INTERRUPTED = dumps({"error": "The call was interrupted before it gave a result."})


def paired(messages: Iterable[RathLLMMessage]) -> list[RathLLMMessage]:
    """Give every tool call a unique id, and follow it with exactly one result.

    A call with no result gets an "interrupted" one, and a result with no call becomes plain text.
    """
    ordered: list[RathLLMMessage | ToolCall] = []  # A call holds the place of its result.
    used: set[str] = set()
    # For each original call id, the positions that still need a result, and their calls.
    waiting: dict[str | None, list[tuple[int, ToolCall]]] = {}
    for message in messages:
        if message.tool_calls:
            waiting = {}
            calls: list[ToolCall] = []
            for call in message.tool_calls:
                places = waiting.setdefault(call.id, [])
                if not call.id or call.id in used:
                    call = attrs.evolve(call, id=made_call_id(call.id, len(used)))
                used.add(call.id)
                calls.append(call)
                places.append((len(ordered) + len(calls), call))
            same = tuple(calls) == message.tool_calls
            ordered += message if same else attrs.evolve(message, tool_calls=calls), *calls
        elif message.role != "tool":
            ordered.append(message)
        elif unanswered := waiting.get(message.tool_call_id):
            at, call = unanswered.pop(0)
            if (message.tool_call_id, message.name) != (call.id, call.name):
                message = attrs.evolve(message, tool_call_id=call.id, name=call.name)
            ordered[at] = message
        else:
            ordered.append(_plain(message))
    return [_interrupted(each) if isinstance(each, ToolCall) else each for each in ordered]


def _interrupted(call: ToolCall) -> RathLLMMessage:
    return RathLLMMessage("tool", INTERRUPTED, tool_call_id=call.id, name=call.name, is_error=True)


def made_call_id(*position: object) -> str:
    """Generate a call id that depends only on the call's position."""
    return f"call_{digest(position)[:24]}"


def as_plain_text(messages: Iterable[RathLLMMessage]) -> list[RathLLMMessage]:
    """Rewrite tool calls and results as plain text, for a request that offers no tools."""
    return [_plain(m) if m.tool_calls or m.role == "tool" else m for m in messages]


def _plain(message: RathLLMMessage) -> RathLLMMessage:
    plain: RathLLMMessage | None = message._encoded.get("plain")
    if plain is None:
        if message.role == "tool":
            text = f"[The tool {message.name or 'call'} returned: {message.content}]"
            shown = result_parts(message)[1:]
            plain = RathLLMMessage("user", text, parts=(Text(text), *shown) if shown else ())
        else:
            calls = [f"[I called the tool {c.name} with {c.arguments}]" for c in message.tool_calls]
            text = "\n".join(filter(None, [message.content, *calls]))
            plain = RathLLMMessage("assistant", text, name=message.name)
        message._encoded["plain"] = plain
    return plain


def result_parts(
    result: RathLLMMessage, *, files_by_url: bool = False
) -> list[Text | Image | File]:
    """Return a tool result's parts, with a note in place of any that a server would reject."""
    return [
        part
        if isinstance(part, Text)
        or (files_by_url or isinstance(part, Image) if part.url else part.media_type in SHOWN_TYPES)
        else _note(part)
        for part in map(opened, result.parts)
    ]


def _note(part: Image | File) -> Text:
    return Text(f"[{part.url or name_of(part)} cannot be shown to this model.]")


def with_text_results(messages: Iterable[RathLLMMessage]) -> list[RathLLMMessage]:
    """Replace each image or file from a tool with a note, for a model that cannot read them."""

    def text_only(result: RathLLMMessage) -> RathLLMMessage:
        texts = [p if isinstance(p, Text) else _note(p) for p in map(opened, result.parts)]
        return attrs.evolve(result, content="\n".join(part.text for part in texts), parts=())

    return [text_only(m) if m.parts and m.role == "tool" else m for m in messages]


def attachments_moved(messages: Iterable[RathLLMMessage]) -> list[RathLLMMessage]:
    """Move the attachments of each round of tool results into user turns after those results."""
    moved: list[RathLLMMessage] = []
    waiting: list[RathLLMMessage] = []
    for message in messages:
        if message.role != "tool":
            moved += waiting
            waiting = []
        elif message.parts:
            if "moved" not in message._encoded:
                label = f"[Attached to the result of the tool {message.name or 'call'}:]"
                turn = RathLLMMessage(
                    "user", label, parts=(Text(label), *result_parts(message)[1:])
                )
                message._encoded["moved"] = attrs.evolve(message, parts=()), turn
            message, turn = message._encoded["moved"]
            waiting.append(turn)
        moved.append(message)
    return moved + waiting


GO_ON = RathLLMMessage("user", "Continue, following your instructions.")
NOTED = RathLLMMessage("assistant", "Noted.")


def strict_turns(
    messages: Sequence[RathLLMMessage],
    has_tools: bool,
    answers_results: bool = False,
    *,
    rich_results: bool = False,
) -> list[RathLLMMessage]:
    """Reshape paired messages into one system message and alternating turns, the user's first.

    No message in the result is empty, and the last is never the assistant's. Unchanged messages are
    returned as the same objects, which keeps their cached encodings.

    With `answers_results`, an assistant turn is inserted between a tool result and a user turn.
    With `rich_results`, attachments stay in their tool result. Otherwise they move to a user turn.

    Raises:
        ConfigError: Part of the history is held by a server.
    """
    system: list[RathLLMMessage] = []
    turns: list[RathLLMMessage] = []
    runs: dict[int, list[RathLLMMessage]] = {}  # Neighbours to join, by their place in `turns`.
    last = None
    for message in messages if has_tools else as_plain_text(messages):
        role, content = message.role, message.content
        if message.parts and role == "tool" and not rich_results:
            return strict_turns(attachments_moved(messages), has_tools, answers_results)
        if message.held_by_server:
            raise ConfigError(
                "This session continues a history that only the server holds, which this model's "
                "API cannot refer to. Start from Session.from_messages(...) instead."
            )
        if not (content and not content.isspace()) and not message.tool_calls:
            if role == "tool":
                message = attrs.evolve(message, content="(no output)")
            elif all(isinstance(part, Text) for part in message.parts):
                continue
        if role == "system":
            system.append(message)
            continue
        if role == last != "tool":
            # Answers without an author were imported, and are two halves of one turn.
            if role == "user" or (message.name is None and turns[-1].name is None):
                runs.setdefault(len(turns) - 1, [turns[-1]]).append(message)
                continue
            turns.append(GO_ON)
        elif last is None and role == "assistant":
            turns.append(GO_ON)
        elif answers_results and last == "tool" and role == "user":
            turns.append(NOTED)
        turns.append(message)
        last = role
    if last in (None, "assistant"):
        turns.append(GO_ON)
    for at, run in runs.items():
        turns[at] = _joined(run)
    return [_joined(system), *turns] if system else turns


def _joined(run: list[RathLLMMessage]) -> RathLLMMessage:
    if len(run) == 1:
        return run[0]
    # The result is cached on the first message. Forks may share that message, so check that the
    # rest of the run is the same too.
    rest = run[1:]
    known: tuple[list[RathLLMMessage], RathLLMMessage] | None = run[0]._encoded.get("joined")
    if known and known[0] == rest:
        return known[1]
    parts: list[Text | Image | File] = []
    if any(message.parts for message in run):
        parts = [part for m in run for part in m.parts or (Text(m.content or ""),)]
    text = "\n\n".join(message.content for message in run if message.content)
    joined = attrs.evolve(run[-1], content=text, parts=tuple(parts))
    run[0]._encoded["joined"] = rest, joined
    return joined


def valid_arguments(arguments: str) -> str:
    """A call's arguments as the text of a JSON object, which servers demand of a history."""
    try:
        if isinstance(loads(arguments), dict):
            return arguments
    except DataError:
        pass
    return dumps({"invalid_arguments": arguments}) if arguments.strip() else "{}"
