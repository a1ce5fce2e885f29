"""A session's tool calls, each with its result."""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

import attrs

from rath._base.jsonvalue import FrozenDict, dumps, freeze, loads
from rath.errors import DataError
from rath.llm.parts import ToolOutput
from rath.session.chunk import Chunk


@attrs.frozen
class ToolUse:
    """A tool call that the model made, with its result.

    Attributes:
        arguments: The arguments as the model wrote them. Empty if they were not a JSON object.
        result: The text that the model received, or `None` if the session has no result.
        is_error: Whether the call failed, or was refused.
    """

    name: str
    arguments: Mapping[str, Any]
    result: str | None = None
    is_error: bool = False
    id: str = attrs.field(default="", eq=False)


def tool_uses(chunks: Iterable[Chunk]) -> tuple[ToolUse, ...]:
    uses: list[ToolUse] = []
    unanswered: dict[str, int] = {}
    for chunk in chunks:
        for call in chunk.tool_calls:
            unanswered[call.id] = len(uses)
            uses.append(ToolUse(call.name, arguments_of(call.arguments), id=call.id))
        for output in chunk.parts_of(ToolOutput):
            if (at := unanswered.pop(output.call_id, None)) is not None:
                use = _dispatched(uses[at], output.name)
                uses[at] = attrs.evolve(use, result=output.text, is_error=output.is_error)
    return tuple(uses)


def _dispatched(use: ToolUse, ran: str | None) -> ToolUse:
    """Unwrap a call that went through a `Dispatcher`. `ran` is the tool that the result names."""
    if ran is None or ran == use.name or ran != use.arguments.get("name"):
        return use
    given = use.arguments.get("arguments")
    text = given if isinstance(given, str) else dumps(given)
    return attrs.evolve(use, name=ran, arguments=arguments_of(text))


def arguments_of(text: str) -> Mapping[str, Any]:
    """Parse a call's arguments. The result is empty if they are not a JSON object."""
    with suppress(DataError):
        if isinstance(arguments := freeze(loads(text)), dict):
            return arguments
    return FrozenDict()
