"""What a journal keeps of a tool call that has not finished, and of a hand-off."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

import attrs

from rath._base.jsonvalue import FrozenDict
from rath.engine.calls.result import found_file
from rath.engine.function import restored
from rath.engine.real_calls import RealCall, recorded_calls
from rath.engine.step import ActiveStep, Saved, Work
from rath.errors import (
    DataError,
)
from rath.journal import keys
from rath.journal.entry import Entry
from rath.llm.parts import Artifact, Citation, File, Image, ToolCall, ToolOutput
from rath.session.chunk import Chunk
from rath.tools.result import (
    Handoff,
    ToolResult,
    as_json,
    reattached,
)
from rath.tools.tool import Tool


@attrs.define
class RealToolCall(Work[Any]):
    """The work of one real call, whose result is the tool's value before middleware changes it.

    Attributes:
        searched: The files that the step's searches have found. Replaying a call adds its own.
    """

    call: ToolCall
    tool: Tool | None
    invoke: Callable[[ActiveStep[Any]], Any]
    searched: dict[Citation, None]

    async def run(self, step: ActiveStep[Any]) -> Any:
        step.detail |= {"call_id": self.call.id, "call": [self.call.name, self.call.arguments]}
        return await self.invoke(step)

    def encode(self, result: Any) -> Saved:
        whole = result if isinstance(result, ToolResult) else ToolResult(result)
        hands_off = isinstance(whole.value, Handoff)
        value, shown = as_json(handoff_to_json(whole.value) if hands_off else whole.value)
        parts = (ToolOutput(self.call.id, ""), *shown, *whole.artifacts, *whole.citations)
        saved = {"value": value, "wrapped": whole is result, "in_tool": True}
        saved |= {"searched": [each.filename for each in self.searched]} if self.searched else {}
        return saved | ({"handoff": True} if hands_off else {}), Chunk("tool", parts)

    def decode(self, entry: Entry, step: ActiveStep[Any]) -> Any:
        saved, chunk = entry.data["value"], entry.chunks[0]
        self.searched |= dict.fromkeys(map(found_file, saved.get("searched", ())))
        value = reattached(saved["value"], [p for p in chunk.parts if isinstance(p, Image | File)])
        if "handoff" in saved:
            value = RecordedHandoff(**saved["value"])
        if saved["wrapped"]:
            return ToolResult(value, chunk.parts_of(Artifact), citations=chunk.parts_of(Citation))
        if "handoff" in saved:
            return value
        typed = restored(self.tool.fn, saved["value"]) if self.tool else value
        # Keep the plain JSON if the typed value would look different to the model, as when a mask
        # is applied twice.
        with suppress(DataError):
            return typed if as_json(typed) == as_json(value) else value
        return value


class RecordedHandoff(Handoff):
    """A hand-off from a journal. It names its workflow, which need not be a router's member."""


def handoff_to_json(handoff: Handoff) -> Mapping[str, Any]:
    return FrozenDict(workflow=handoff.name, reason=handoff.reason)


def first_call(step: ActiveStep[Chunk], asked: ToolCall) -> ToolCall:
    """The first real call that an earlier attempt made for the call that the model asked for."""
    record = step.entry or step.earlier
    ran = record.data["step"]["detail"].get("ran") if record else None
    return ToolCall(asked.id, **ran) if ran else asked


def last_call(step: ActiveStep[Chunk], first: ToolCall) -> tuple[int, ToolCall]:
    """The last real call that an earlier attempt began, and its number."""
    begun = {
        p.data.get("number", 1): (p.data["name"], p.data["text"]) for p in step.pauses.values()
    }
    for entry in recorded_calls(step):
        begun[keys.real_call_number(entry.key)] = tuple(entry.data["step"]["detail"]["call"])
    number = max(begun, default=1)
    return number, ToolCall(first.id, *begun[number]) if begun else first


def recorded_inner_parts(real: RealCall[Any], call: ToolCall) -> tuple[Artifact | Citation, ...]:
    """The artifacts and citations of what a recorded call has run with `ctx.call`."""
    inside = real.journal.inside(real.branch.key) if real.journal else ()
    return tuple(
        part
        for entry in inside
        if "value" in entry.data and not keys.is_from_middleware(entry.key, real.branch.key)
        if entry.data["step"]["detail"].get("caller") == call.id
        for part in entry.chunks[0].parts
        if isinstance(part, Artifact | Citation)
    )
