"""`ctx.call`: a tool call that another tool makes, as a step inside that tool's step."""

from __future__ import annotations

import copy
from collections import ChainMap
from collections.abc import Mapping, Sequence
from typing import Any

import attrs

from rath._base.jsonvalue import digest, dumps, freeze
from rath.engine.calls import ToolWork
from rath.engine.scope import Scope
from rath.engine.step import ActiveStep, Saved, step
from rath.errors import ConfigError, DataError, ToolError
from rath.journal.entry import Entry, StepInput
from rath.llm.parts import Artifact, Citation, File, Image, ToolCall, ToolOutput
from rath.session.chunk import Chunk
from rath.tools.collect import collect_tools, enabled_tools
from rath.tools.context import Context
from rath.tools.result import Handoff, as_json, reattached
from rath.tools.tool import Tool

MAX_DEPTH = 20


async def call_tool(
    outer: ToolWork,
    scope: Scope,
    caller: str,
    context: Context[Any],
    given: Any,
    arguments: Mapping[str, Any],
) -> Any:
    """Make a call on behalf of the tool that `outer` runs, given its scope, name and context."""
    [tool] = collect_tools([given])
    if not isinstance(tool, Tool) or tool._spec.hosted:
        raise ConfigError(
            f"ctx.call takes a function or a tool that rath runs, not {given!r:.100}."
        )
    if outer.depth >= MAX_DEPTH:
        raise ToolError(f"Calls are nested over {MAX_DEPTH} deep. Does {tool.name!r} call itself?")
    try:
        call = ToolCall("", tool.name, dumps(freeze(arguments)))
    except DataError as error:
        raise ToolError(f"The arguments for {tool.name!r} are not JSON. {error}") from None
    work = _InnerCall(outer, call, tool, context)
    work.caller, work.depth = caller, outer.depth + 1
    taken = step("tool", tool.name, lambda: StepInput(digest(call.arguments)), work, scope.nearest)
    try:
        chunk = await taken
    except Exception:
        outer.inner_raised = True
        raise
    outer.inner_parts += (*chunk.parts_of(Artifact), *chunk.parts_of(Citation))
    if chunk.parts_of(ToolOutput)[0].is_error:
        raise ToolError(work.value, denied=chunk.finish_reason == "denied")
    attachments = [part for part in chunk.parts if isinstance(part, Image | File)]
    return reattached(work.value, attachments) if attachments else copy.deepcopy(work.value)


class _InnerCall(ToolWork):
    """Like a call from the model, except that the journal also keeps its complete value.

    Attributes:
        value: The result as JSON, or the message of its failure. A resume has the same.
    """

    def __init__(self, outer: ToolWork, call: ToolCall, tool: Tool, context: Context[Any]) -> None:
        self._offered = {tool.name: tool}
        tools = ChainMap(self._offered, outer._tools)  # type: ignore[arg-type]
        artifacts = (*context.artifacts, *(p for p in outer.inner_parts if isinstance(p, Artifact)))
        super().__init__(call, tools, artifacts, outer._layers, True, _refuse_handoff)
        self._outer_context = attrs.evolve(context, artifacts=artifacts)
        self.value: Any = None

    def _identify(self, step: ActiveStep[Chunk]) -> None:
        """Derive the call's id, and so its idempotency key, to be the same in every attempt."""
        name, arguments = self._call.name, self._call.arguments
        self._call = ToolCall(f"call_{digest([step.id, name, arguments])[:24]}", name, arguments)

    async def run(self, step: ActiveStep[Chunk]) -> Chunk:
        self._identify(step)
        step.detail["caller"] = self._outer_context.call_id
        if not await enabled_tools(self._offered.values(), self._outer_context):
            self._tools = {}
        return await super().run(step)

    def _returned(
        self, step: ActiveStep[Chunk], value: Any, extras: Sequence[Artifact | Citation]
    ) -> Chunk:
        self.value = as_json(value)[0]
        return super()._returned(step, value, extras)

    def failed(self, step: ActiveStep[Chunk], error: str) -> Chunk:
        chunk = super().failed(step, error)
        self.value = step.error
        return chunk

    def encode(self, result: Chunk) -> Saved:
        saved, chunk = super().encode(result)
        return saved | {"whole": self.value}, chunk

    def decode(self, entry: Entry, step: ActiveStep[Chunk]) -> Chunk:
        self._identify(step)
        self.value = entry.data["value"]["whole"]
        return super().decode(entry, step)


def _refuse_handoff(handoff: Handoff) -> None:
    raise ConfigError("A tool that another tool calls cannot hand off. Give it to the agent.")
