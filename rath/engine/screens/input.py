"""Passing what the user has sent through `screen_input`."""

from __future__ import annotations

import itertools
import time
import weakref
from collections.abc import Iterable, Sequence
from typing import Any

import attrs

from rath._base.jsonvalue import FrozenDict, freeze
from rath.engine.middleware import INPUT_COST, Layer, Middleware, input_cost
from rath.engine.scope import Scope, attach_partial_result, current_scope
from rath.engine.screens.private import Charge, PrivateScope, charge, checked
from rath.errors import DataError
from rath.llm.parts import File, Image, Text
from rath.llm.usage import total_usage
from rath.session.approval import Answer
from rath.session.chunk import Chunk
from rath.session.notes import Summary
from rath.session.session import Session
from rath.session.table import rewritten
from rath.session.trace import Step

Part = Text | Image | File

MAX_ANSWER_VALUES = 1000  # Each may cost a request to a judge.

# The user turns in memory that have already passed a list of screens, so that a judge does not
# reread the whole conversation in each turn. Chunks and screens are keyed by identity, and an entry
# is removed when its chunk is collected.
_passed: dict[tuple[int, ...], list[Middleware]] = {}


async def screened_parts(
    layers: Iterable[Layer], private: PrivateScope, parts: Iterable[Any], *, remember: bool = False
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


async def screened_session(layers: Sequence[Layer], scope: Scope, session: Session) -> Session:
    """The session with each user turn screened. An error holds only what came before that turn.

    The screens' own requests go into the scope's trace, and their usage onto the last user turn.
    """
    private, kept, changed = PrivateScope(scope), list[Chunk](), False
    chunks, screens = list(session.chunk_table), [layer.middleware for layer in layers]
    answered = max((at for at, c in enumerate(chunks) if c.kind == "assistant"), default=0)
    try:
        for at, chunk in enumerate(chunks):
            if chunk.kind == "user" and (at >= answered or _key(chunk, screens) not in _passed):
                parts = await screened_parts(layers, private, chunk.parts)
                if parts != chunk.parts:
                    chunk, changed = attrs.evolve(chunk, parts=parts), True
            if changed and chunk.parts_of(Summary):  # It no longer applies, and may quote the text.
                chunk = attrs.evolve(chunk, parts=())
            kept.append(attrs.evolve(chunk, first_id=None) if changed and chunk.first_id else chunk)
    except BaseException as error:
        attach_partial_result(error, session=Session(kept, session.provider))
        raise
    finally:
        for request in (requests := private.take_requests()):
            scope.record(request)
    turns = [at for at, chunk in enumerate(kept) if chunk.kind == "user"]
    if requests:
        spent = total_usage([kept[turns[-1]].usage, *(request.usage for request in requests)])
        kept[turns[-1]] = attrs.evolve(kept[turns[-1]], usage=spent)
    for at in turns:
        if (key := _key(kept[at], screens)) not in _passed:
            _passed[key] = screens
            weakref.finalize(kept[at], _passed.pop, key, None)
    if not (changed or requests):
        return session
    table = rewritten(session.chunk_table, kept)
    if changed:  # Its lineage would hold a hash of the old text.
        return Session(table, session.provider)
    return attrs.evolve(session, chunk_table=table)


def _key(chunk: Chunk, screens: Iterable[Middleware]) -> tuple[int, ...]:
    return id(chunk), *map(id, screens)


async def screened_answer(scope: Scope, answer: Any) -> Any:
    """An answer with each text and number screened. A number that is replaced becomes text."""
    if not (layers := scope.screens):
        return answer
    private, count = PrivateScope(scope), itertools.count(1)

    async def screened(value: Any) -> Any:
        if isinstance(value, dict):  # A field's name is not user text, but a dict's key may be.
            names = [n if n.replace("_", "").isalpha() else await screened(n) for n in value]
            if len(set(names)) < len(names):
                raise DataError("A guard has given two keys of the answer the same text.")
            return dict(zip(names, await screened(list(value.values())), strict=True))
        if isinstance(value, list):
            return [await screened(inner) for inner in value]
        if isinstance(value, bool | None):
            return value
        if next(count) > MAX_ANSWER_VALUES:
            raise DataError(f"Under a guard, an answer holds up to {MAX_ANSWER_VALUES:,} values.")
        [part] = await screened_parts(layers, private, [Text(str(value))])
        text = checked(part, Text, layers[-1], "screen_input", "a Text for an answer").text
        return value if text == str(value) else text

    try:
        new = await screened(given := freeze(answer))
    finally:
        if step := current_scope().step:
            await charge(step, private.take_requests())
    return answer if new == given else new


async def screened_verdicts(scope: Scope, given: Sequence[Answer | str]) -> list[Answer | str]:
    """Answers, and reasons for denying a call, as the screens pass them."""
    values = [each.value if isinstance(each, Answer) else each for each in given]
    pairs = zip(given, await screened_answer(scope, values), strict=True)
    return [Answer(new) if isinstance(old, Answer) else new for old, new in pairs]


async def begin_screened(
    scope: Scope, session: Session, layers: Sequence[Layer], *, stored: bool
) -> Session:
    """The session that a workflow with these input screens begins from.

    A `stored` input was screened before it was stored, and its cost is still to be recorded.
    """
    scope.screens += tuple(layers)
    if layers and not stored:
        session = await screened_session(layers, scope, session)
    if (journal := scope.branch.run.journal) and scope.parent is None:
        usage = input_cost(session)
        if INPUT_COST in journal.entries or (usage and journal.log):
            facts = scope.path, scope.id, time.time(), 0.0, usage
            request = Step("request", "", *facts, detail=FrozenDict(screen=True))
            await Charge(scope, INPUT_COST, request)
    return session
