"""One round of tool calls."""

import asyncio
import logging
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from rath._base.jsonvalue import FrozenDict, digest, freeze, loads
from rath._base.threads import together
from rath.errors import ApprovalRequired, ConfigError, DataError, DivergedError, StoreError
from rath.events import ToolCallFinished, ToolCallStarted
from rath.llm.history import INTERRUPTED
from rath.llm.parts import Artifact, ToolCall, ToolOutput
from rath.session.approval import verdict_on
from rath.session.chunk import Chunk
from rath.session.entry import Entry, artifact_steps
from rath.session.scope import Scope, describe
from rath.session.steps import Asked, Doing
from rath.session.telemetry import tool_span
from rath.tools.context import Context
from rath.tools.result import ToolFailure, ToolResult, render
from rath.tools.tool import Tool

log = logging.getLogger("rath.tools")

_STOPS_THE_RUN = (ConfigError, ApprovalRequired, StoreError, DivergedError)
_MAX_ERROR_CHARS = 4000
_UNKNOWN = "The call was interrupted. The tool may still be running, so its outcome is unknown."


class _Refused(Exception):
    """The call did not run, for a reason that the model can act on."""


class Round:
    """The calls of one reply. However it ends, `results()` has exactly one for each call."""

    def __init__(
        self,
        scope: Scope,
        calls: Sequence[ToolCall],
        tools: Mapping[str, Tool],
        artifacts: tuple[Artifact, ...],
    ) -> None:
        self.scope, self.calls, self.tools, self.artifacts = scope, calls, tools, artifacts
        self._results: dict[str, Chunk] = {}
        self._running: set[str] = set()

    def results(self) -> list[Chunk]:
        """The results in call order. A call that never began was "interrupted"."""
        return [self._results.get(call.id) or self._never_began(call) for call in self.calls]

    def _never_began(self, call: ToolCall) -> Chunk:
        output = ToolOutput(call.id, INTERRUPTED, name=call.name, is_error=True)
        return Chunk("tool", [output], self.scope.author)

    async def run(self) -> None:
        """Run the calls concurrently, but each of a tool with `parallel=False` alone."""
        batch: list[ToolCall] = []
        for call in self.calls:
            if call.name in self.tools and not self.tools[call.name].parallel:
                await self._run_batch(batch)
                await self._run_batch([call])
                batch = []
            else:
                batch.append(call)
        await self._run_batch(batch)

    async def _run_batch(self, batch: list[ToolCall]) -> None:
        steps = [(call, self._begin(call)) for call in batch]
        if len(steps) == 1:
            await self._run_call(*steps[0])
        elif steps:
            await together(self._run_beside_others(*step) for step in steps)
            if waiting := self.scope.branch.halt:
                raise waiting
        for call in batch:
            self.artifacts += self._results[call.id].parts_of(Artifact)

    def _begin(self, call: ToolCall) -> Doing:
        doing = Doing(self.scope, "tool", call.name, lambda: Asked(digest(call.arguments)))
        doing.scope.in_tool = True
        return doing

    async def _run_beside_others(self, call: ToolCall, doing: Doing) -> None:
        try:
            await self._run_call(call, doing)
        except ApprovalRequired as waiting:  # The others go on until they finish or wait.
            self.scope.branch.halt_with(waiting)

    async def _run_call(self, call: ToolCall, doing: Doing) -> None:
        tool = self.tools.get(call.name)
        if entry := doing.recorded(look_inside=_ran_a_workflow(tool, doing.entry)):
            self._results[call.id] = entry.chunks[0]
            if doing.shown:
                self._announce(call, entry.data["step"]["detail"]["size_bytes"])
            return
        try:
            with tool_span(call, tool) as span:
                async with doing.scope:
                    result = await self._invoke(call, tool, doing.scope)
                rendered = render(result.value)
                span.returned(rendered[0])
        except _Refused as refusal:
            await self._finish(call, doing, error=str(refusal))
        except BaseException as error:
            stop = doing.scope.branch.halted or _stopper(error)
            if isinstance(stop, ApprovalRequired):
                raise stop from None
            if _is_interruption(error):
                unknown = tool and tool._blocking and call.id in self._running
                message = _UNKNOWN if unknown else "The call was interrupted before it finished."
                await self._finish(call, doing, error=message, raised=asyncio.CancelledError())
                raise
            if stop or (tool and tool.on_error == "raise"):
                await self._finish(call, doing, error=describe(error), raised=stop or error)
                raise stop or error from (stop or error).__cause__
            if isinstance(error, ToolFailure):  # The tool said so itself: no traceback helps.
                log.warning("The tool %s failed: %r", call.name, text := str(error))
            else:
                log.exception("The tool %s failed.", call.name)
                text = describe(error)
            await self._finish(call, doing, error=text)
        else:
            await self._finish(call, doing, rendered, result.artifacts)

    async def _invoke(self, call: ToolCall, tool: Tool | None, scope: Scope) -> ToolResult:
        if tool is None:
            known = ", ".join(self.tools) or "none"
            raise _Refused(f"There is no tool named {call.name!r}. The tools are: {known}.")
        context = Context(
            scope.deps,
            call_id=call.id,
            idempotency_key=digest([scope.id, call.id]),
            artifacts=self.artifacts,
            _emit=scope.emit,
        )
        try:
            bound = tool._bind(call.arguments, context)
            journal = scope.branch.run.journal
            granted = journal is not None and journal.is_replay  # It has steps inside, so it ran.
            needed = not granted and tool._needs_approval(call.arguments, context)
            verdict = await verdict_on(call, scope, needed=needed)
        except DataError as error:
            raise _Refused(error) from None
        if verdict is not True:
            raise _Refused(f"The call was denied, and did not run. {verdict or ''}".strip())
        self._running.add(call.id)
        scope.emit(ToolCallStarted(call.id, call.name))
        return await tool._invoke(bound)

    async def _finish(
        self,
        call: ToolCall,
        doing: Doing,
        rendered: tuple[str, int] | None = None,
        artifacts: Sequence[Artifact] = (),
        *,
        error: str | None = None,
        raised: BaseException | None = None,
    ) -> None:
        error = error and error[:_MAX_ERROR_CHARS]
        scope, usage = self.scope, doing.inner_usage
        text, size = rendered or render({"error": error})
        output = ToolOutput(call.id, text, name=call.name, is_error=error is not None)
        chunk = self._results[call.id] = Chunk(
            "tool", [output, *artifacts], scope.author, usage=usage
        )
        detail = {"call_id": call.id, "arguments": call.arguments, "result": text}
        step = doing.trace(call.name, usage, error, size_bytes=size, **detail)
        if artifacts and not scope.in_tool:  # Or they join those of the caller, who records them.
            for made in artifact_steps(step, chunk):
                scope.record(made)
        await doing.save(step, raised or (lambda: ({"in_tool": scope.in_tool}, chunk)))
        self._announce(call, size)

    def _announce(self, call: ToolCall, size: int) -> None:
        if self.scope.listeners:
            if call.id not in self._running:
                self.scope.emit(ToolCallStarted(call.id, call.name))
            [out] = self._results[call.id].parts_of(ToolOutput)
            arguments = arguments_of(call.arguments)
            self.scope.emit(
                ToolCallFinished(call.id, call.name, arguments, out.text, size, out.is_error)
            )


def arguments_of(text: str) -> Mapping[str, Any]:
    with suppress(DataError):
        if isinstance(arguments := freeze(loads(text)), dict):
            return arguments
    return FrozenDict()


def _ran_a_workflow(tool: Tool | None, entry: Entry | None) -> bool:
    """Whether the call ran a workflow to its end. Steps that were cut off have no record."""
    ended = entry is not None and entry.data["step"]["error"] is None
    return ended and hasattr(tool and tool.fn, "runs_a_workflow")


def _is_interruption(error: BaseException) -> bool:
    if isinstance(error, asyncio.CancelledError):  # A tool may await what somebody else cancelled.
        task = asyncio.current_task()
        return task is None or task.cancelling() > 0
    return not isinstance(error, Exception)


def _stopper(error: BaseException) -> BaseException | None:
    """The error that stops the whole run, also if a task group in the tool has wrapped it."""
    if isinstance(error, BaseExceptionGroup):
        return next(filter(None, map(_stopper, error.exceptions)), None)
    return error if isinstance(error, _STOPS_THE_RUN) else None
