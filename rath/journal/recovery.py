"""The session of an unfinished run, completed from its journal.

The stored session is the one that the last attempt ended with. It lacks anything that a crash
interrupted, and anything that a `forward` kept in its own variables. But the next turn must still
know which tool calls were made.
"""

from collections.abc import Iterator, Mapping, Sequence

import attrs

from rath._base.jsonvalue import dumps
from rath.journal import keys
from rath.journal.entry import Entry
from rath.llm.history import made_call_id
from rath.llm.parts import Artifact, ToolCall, ToolOutput
from rath.session.chunk import Chunk, Part
from rath.session.session import Session, continued
from rath.tools.result import render

_NO_RESULT = "The call was interrupted before it gave a result."
_RAN = "The tool ran, but the run was interrupted before its result was ready."


@attrs.frozen
class _Round:
    """A recorded reply that makes calls, and the key of each call's step."""

    reply: Chunk
    call_keys: tuple[str, ...]


def recovered_session(input: Session, stored: Session, entries: Sequence[Entry]) -> Session:
    """Return `stored` with any missing tool calls added, and wrong results corrected.

    An answer without calls is never added, since a `forward` may have meant to drop it.
    """
    by_key = {entry.key: entry for entry in entries}
    if not (rounds := list(_rounds(by_key))):
        return stored
    known = len(input.chunk_table)
    start = known if stored.chunk_table[:known] == input.chunk_table else 0
    held = list(stored.chunk_table[start:])
    places: dict[object, list[int]] = {}
    for at, chunk in enumerate(held):
        places.setdefault(_content(chunk), []).append(at)
    inner = _inner_calls(entries, {key for each in rounds for key in each.call_keys} - {*by_key})
    for each in rounds:
        if candidates := places.get(_content(each.reply)):
            at = next((at for at in candidates if held[at] == each.reply), candidates[0])
            candidates.remove(at)
        else:
            at, reply = len(held), _with_ids(each, by_key)
            held += [reply, *(_error(call, _NO_RESULT, reply) for call in reply.tool_calls)]
        reply = held[at]
        for offset, (call, key) in enumerate(zip(reply.tool_calls, each.call_keys, strict=True), 1):
            if at + offset < len(held) and _is_error_of(call, held[at + offset]):
                held[at + offset] = _result(call, key, reply, by_key, inner) or held[at + offset]
    table = stored.chunk_table[:start].appended(*held)
    if table == stored.chunk_table:
        return stored
    return Session(table, lineage=continued(input).lineage)


def _rounds(entries: Mapping[str, Entry]) -> Iterator[_Round]:
    """Yield the conversation's tool rounds, without those nested in a call or a request."""
    rounds = {
        key: _Round(reply, tuple(keys.following(key, n + 1) for n in range(len(reply.tool_calls))))
        for key, entry in entries.items()
        if entry.kind == "request" and entry.data["step"]["error"] is None and "/m" not in key
        if not keys.is_real_call(key) and (reply := entry.chunks[0]).tool_calls
    }
    closed = {key for each in rounds.values() for key in each.call_keys}
    closed |= {key for key, entry in entries.items() if entry.kind != "step"}
    for key, each in rounds.items():
        ran_by_rath = all(entries[k].kind == "tool" for k in each.call_keys if k in entries)
        if ran_by_rath and closed.isdisjoint(keys.ancestors(key)):
            yield each


def _inner_calls(entries: Sequence[Entry], unfinished: set[str]) -> dict[str, list[Entry]]:
    """Map each unfinished call to the calls that finished inside it, as with `as_tool`."""
    found: dict[str, list[Entry]] = {}
    for entry in entries:
        ran = "value" in entry.data or "withheld" in entry.data
        if entry.kind == "tool" and ran and "/m" not in entry.key:
            for key in unfinished.intersection(keys.ancestors(entry.key)):
                found.setdefault(key, []).append(entry)
    return found


def _content(reply: Chunk) -> object:
    """Identify a reply without its call ids, which release 0.1.0 recorded unnormalised."""
    return reply.author, reply.text, tuple((c.name, c.arguments) for c in reply.tool_calls)


def _with_ids(each: _Round, entries: Mapping[str, Entry]) -> Chunk:
    ids = (
        entries[key].data["step"]["detail"]["call_id"] if key in entries else call.id
        for call, key in zip(each.reply.tool_calls, each.call_keys, strict=True)
    )
    parts = [
        attrs.evolve(part, id=next(ids) or made_call_id(each.call_keys, at))
        if isinstance(part, ToolCall)
        else part
        for at, part in enumerate(each.reply.parts)
    ]
    return attrs.evolve(each.reply, parts=parts)


def _is_error_of(call: ToolCall, chunk: Chunk) -> bool:
    return any(out.call_id == call.id and out.is_error for out in chunk.parts_of(ToolOutput))


def _result(
    call: ToolCall,
    key: str,
    reply: Chunk,
    entries: Mapping[str, Entry],
    inner: Mapping[str, Sequence[Entry]],
) -> Chunk | None:
    """What the journal knows of a call's result, if anything."""
    if entry := entries.get(key):
        if "error" in entry.data:
            return _error(call, entry.data["step"]["error"], reply)
        [output] = (result := entry.chunks[0]).parts_of(ToolOutput)
        parts: list[Part] = [attrs.evolve(output, call_id=call.id), *result.parts_of(Artifact)]
        return attrs.evolve(result, parts=parts)
    if not (made := inner.get(key)):
        return None
    # The real call's result has not been through middleware yet, so the model must not see it.
    if any(keys.is_real_call(entry.key) for entry in made):
        return _error(call, _RAN, reply)
    calls = [
        f"{e.data['name']}({e.data['step']['detail']['arguments']}) gave {dumps(e.chunks[0].text)}"
        for e in made
    ]
    artifacts = dict.fromkeys(part for e in made for part in e.chunks[0].parts_of(Artifact))
    text = f"{_NO_RESULT} It had already made these calls: {'; '.join(calls)}"
    return _error(call, text, reply, *artifacts)


def _error(call: ToolCall, text: str, reply: Chunk, *artifacts: Artifact) -> Chunk:
    output = ToolOutput(call.id, render({"error": text}).text, name=call.name, is_error=True)
    return Chunk("tool", [output, *artifacts], reply.author)
