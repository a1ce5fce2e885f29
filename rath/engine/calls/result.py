"""A tool call's result, as the model and the run's listeners get it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from rath._base.jsonvalue import dumps
from rath.engine.approval import last_edit
from rath.engine.step import ActiveStep
from rath.events import ToolCallFinished
from rath.llm.parts import Artifact, Citation, ToolCall, ToolOutput
from rath.session.chunk import Chunk
from rath.session.tool_calls import arguments_of
from rath.tools.result import (
    Rendered,
    ToolResult,
    render,
)

_EDITED = "A person changed the call, and the tool ran with these arguments in place of yours:"
_INNER_EDITED = "A person changed the call {}, and it ran with these arguments in their place:"


def result_chunk(
    step: ActiveStep[Chunk],
    call: ToolCall,
    rendered: Rendered,
    extras: Sequence[Artifact | Citation],
    *,
    is_error: bool = False,
) -> Chunk:
    """The chunk that answers the call. This also completes the step's usage and detail."""
    text, size, attachments = rendered
    denied = "denied" in step.detail
    if step.pauses and not denied and (edit := last_edit(step)):
        # The model is not shown the other arguments, to which middleware may have added some.
        shown, changes = edit
        step.detail["edited"] = dumps({**shown, **changes})
        step.detail["changes"] = render(changes).text
        text += f"\n[{_EDITED} {step.detail['changes']}]"
    for inner in step.scope.steps:
        if "changes" in inner.detail and "caller" in inner.detail:
            made = f"{inner.name} {inner.detail['arguments']:.300}"
            text += f"\n[{_INNER_EDITED.format(made)} {inner.detail['changes']}]"
    step.usage = step.inner_usage
    step.detail |= {"size_bytes": size, "result": text}
    output = ToolOutput(call.id, text, name=call.name, is_error=is_error)
    parts, ending = (output, *attachments, *extras), "denied" if denied else None
    return Chunk("tool", parts, step.outer.author, finish_reason=ending, usage=step.usage)


def with_parts(value: Any, parts: Sequence[Artifact | Citation]) -> Any:
    """A tool's value, with these artifacts and citations before its own."""
    if not parts:
        return value
    own = value if isinstance(value, ToolResult) else ToolResult(value)
    artifacts = [*(p for p in parts if isinstance(p, Artifact)), *own.artifacts]
    citations = dict.fromkeys([*(p for p in parts if isinstance(p, Citation)), *own.citations])
    return ToolResult(own.value, artifacts, citations=citations)


def found_file(filename: str) -> Citation:
    """The citation for a file that a search has found."""
    return Citation(filename=filename, title=filename)


def finished_event(
    call: ToolCall, result: Chunk, size: int, detail: Mapping[str, Any]
) -> ToolCallFinished:
    """The event for a call whose step has this `detail`."""
    [out] = result.parts_of(ToolOutput)
    facts = arguments_of(call.arguments), out.text, size, out.is_error
    edited = arguments_of(detail["edited"]) if "edited" in detail else None
    return ToolCallFinished(call.id, call.name, *facts, denied="denied" in detail, edited=edited)
