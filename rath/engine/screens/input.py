"""Passing what the user has sent through `screen_input`."""

from __future__ import annotations

import weakref
from collections.abc import Iterable, Sequence
from typing import Any

import attrs

from rath._base.jsonvalue import freeze
from rath.engine.middleware import Layer, Middleware, wrapping
from rath.engine.scope import Scope, attach_partial_result
from rath.engine.screens.private import Private, checked
from rath.llm.parts import File, Image, Text
from rath.session.chunk import Chunk
from rath.session.notes import Summary
from rath.session.session import Session

Part = Text | Image | File

# The turns in memory that have passed some screens, so that a judge does not read a conversation
# anew in each turn. Both are known by identity, and the entry goes with its chunk.
_passed: dict[tuple[int, ...], list[Middleware]] = {}


async def screened_parts(
    layers: Iterable[Layer], private: Private, parts: Iterable[Any], *, remember: bool = False
) -> tuple[Part, ...]:
    """The parts after each layer, the outermost first."""
    result = list(parts)
    for layer in layers:
        known = layer.screened if remember else {}
        for at, part in enumerate(result):
            if part not in known:
                given = await private.call(layer, "screen_input", part, private.context)
                known[part] = checked(given, Part, layer, "screen_input", "a Text, Image or File")
            result[at] = known[part]
    return tuple(result)


async def screened_session(layers: Sequence[Layer], private: Private, session: Session) -> Session:
    """The session with each user turn screened. An error holds only what came before that turn."""
    chunks, changed = list(session.chunk_table), False
    answered = max((at for at, c in enumerate(chunks) if c.kind == "assistant"), default=0)
    screens = [layer.middleware for layer in layers]
    kept: list[Chunk] = []
    for at, chunk in enumerate(chunks):
        if chunk.kind == "user" and (at >= answered or _key(chunk, screens) not in _passed):
            try:
                parts = await screened_parts(layers, private, chunk.parts)
            except BaseException as error:
                attach_partial_result(error, session=Session(kept, session.provider))
                raise
            if parts != chunk.parts:
                chunk, changed = attrs.evolve(chunk, parts=parts, first_id=None), True
            if (key := _key(chunk, screens)) not in _passed:
                _passed[key] = screens
                weakref.finalize(chunk, _passed.pop, key, None)
        if not changed:
            kept.append(chunk)
        elif not chunk.parts_of(Summary):  # It no longer applies, and may quote what was replaced.
            kept.append(attrs.evolve(chunk, first_id=None) if chunk.first_id else chunk)
    return Session(kept, session.provider) if changed else session


def _key(chunk: Chunk, screens: Iterable[Middleware]) -> tuple[int, ...]:
    return id(chunk), *map(id, screens)


async def screened_value(layers: Sequence[Layer], private: Private, value: Any) -> Any:
    """JSON with each text and number screened. A number that is replaced becomes text."""
    if isinstance(value, dict):
        return {name: await screened_value(layers, private, each) for name, each in value.items()}
    if isinstance(value, list):
        return [await screened_value(layers, private, each) for each in value]
    if value is None or isinstance(value, bool):
        return value
    [part] = await screened_parts(layers, private, [Text(str(value))])
    text = checked(part, Text, layers[-1], "screen_input", "a Text for an answer").text
    return value if text == str(value) else text


async def screened_answer(scope: Scope, value: Any) -> Any:
    """The answer that a run's `answer=` has given, after the input screens that cover it."""
    if not (layers := wrapping(scope.middleware, "screen_input")):
        return value
    return await screened_value(layers, Private(scope), freeze(value))
