"""One tool call, as a step: middleware, the approval, and then the tool.

`result` and `failure` build what the model reads, and `record` what a resume needs.
"""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any

import attrs

from rath._base.jsonvalue import digest, dumps, freeze
from rath.engine.approval import Denied, Refused, approved, check_approvals
from rath.engine.calls.failure import (
    for_the_model,
    interruption,
    is_interruption,
    logged,
    mask_arguments,
)
from rath.engine.calls.record import (
    RealToolCall,
    RecordedHandoff,
    first_call,
    handoff_to_json,
    last_call,
    recorded_inner_parts,
)
from rath.engine.calls.result import (
    finished_event,
    found_file,
    result_chunk,
    with_parts,
)
from rath.engine.middleware import Layer, ToolRequest, through, wrapping
from rath.engine.real_calls import RealCall, RealCalls, recall_screening, recorded_calls
from rath.engine.scope import Scope, active_scope, find_error
from rath.engine.step import ActiveStep, Saved, Work
from rath.errors import (
    AnswerRequired,
    ConfigError,
    DataError,
    DivergedError,
    Paused,
    StoreError,
    describe,
)
from rath.events import Event, FileSearchDone, ToolCallStarted
from rath.journal.entry import Entry, StepInput
from rath.journal.trace import artifact_steps
from rath.llm.parts import Artifact, Citation, ToolCall
from rath.session.chunk import Chunk
from rath.session.tool_calls import arguments_of
from rath.session.trace import Step
from rath.tools.context import Context
from rath.tools.result import (
    Handoff,
    ToolResult,
    render,
)
from rath.tools.tool import Tool

if TYPE_CHECKING:
    from rath.engine.screens.tool import ToolScreens

__all__ = ["CheckHandoff", "RecordedHandoff", "ToolWork", "finished_event"]

_STOPS_THE_RUN = (ConfigError, Paused, StoreError, DivergedError)

CheckHandoff = Callable[[Handoff], None]


async def _in_own_scope(scope: Scope, invoke: Callable[[], Any], *_: object, stream: bool) -> Any:
    """Run the tool in its own scope, so that a budget or spans do not change its step keys."""
    token = active_scope.set(scope)
    try:
        return await invoke()
    finally:
        active_scope.reset(token)


class ToolWork(Work[Chunk]):
    """The work of one tool call: middleware, and then the tool.

    Attributes:
        chunk: The call's result, even if it raised.
        slots: The semaphore to wait on, if the reply has more calls than may run at once.
        handoff: The hand-off that the tool returned.
        caller: The tool that made this call with `ctx.call`. `depth` counts such callers.
        inner_parts: The artifacts and citations of the calls that this tool has made itself.
        inner_raised: Whether one of those calls paused, or failed with `on_error="raise"`.
    """

    caller: str | None = None
    depth = 0
    inner_parts: tuple[Artifact | Citation, ...] = ()
    inner_raised = False

    def __init__(
        self,
        call: ToolCall,
        tools: Mapping[str, Tool],
        artifacts: tuple[Artifact, ...],
        layers: Sequence[Layer],
        in_tool: bool,
        check_handoff: CheckHandoff | None,
    ) -> None:
        self._call, self._tools, self._artifacts, self._layers = call, tools, artifacts, layers
        self._in_tool, self._tool = in_tool, tools.get(call.name)
        self.transparent = _runs_a_workflow(self._tool)
        self.chunk: Chunk | None = None
        self.slots: asyncio.Semaphore | None = None
        self._has_slot = self._announced = self.running = False
        self.handoff: Handoff | None = None
        self._check_handoff = check_handoff
        self._first: ToolCall | None = None
        self._searched: dict[Citation, None] = {}

    async def run(self, step: ActiveStep[Chunk]) -> Chunk:
        call = self._call
        step.detail |= {"call_id": call.id, "arguments": call.arguments}
        if step.pauses:
            check_approvals(step, self._tools)
        recall_screening(step)
        if self.slots:
            self._has_slot = await step.queue_for(self.slots)
            step.branch.check()  # The run may have been stopped meanwhile.
        layers = wrapping(self._layers, "tool")
        # Middleware may have effects, so skip it and use the call that it made.
        if step.is_rehearsal:
            value = await self._real(step, first_call(step, self._call), step)
        elif layers or wrapping(self._layers, "screen_tool"):
            value = await self._with_middleware(step, layers)
        elif step.earlier or step.pauses or recorded_calls(step):
            value = await self._continue_last_call(step)
        else:
            value = await self._real(step, call, step)
        result = value if isinstance(value, ToolResult) else ToolResult(value)
        extras: list[Artifact | Citation] = [*result.artifacts, *result.citations, *self._searched]
        value = result.value
        if isinstance(value, Handoff):
            value = self._hand_off(value, step)
        return self._returned(step, value, extras)

    def free_slot(self) -> None:
        if self.slots and self._has_slot:
            self.slots.release()

    def _returned(
        self, step: ActiveStep[Chunk], value: Any, extras: Sequence[Artifact | Citation]
    ) -> Chunk:
        self.chunk = result_chunk(step, self._call, render(value), extras)
        return self.chunk

    def _hand_off(self, handoff: Handoff, step: ActiveStep[Chunk]) -> str:
        """Accept a hand-off, and return the tool result that the next model reads."""
        if self._check_handoff is None:
            raise ConfigError(f"{self._call.name!r} returned a Handoff, which needs an Agent.")
        self._check_handoff(handoff)
        self.handoff, step.detail["handoff"] = handoff, handoff_to_json(handoff)
        return f"{step.outer.author} has passed the request on. Whoever has it now must answer it."

    async def _with_middleware(self, step: ActiveStep[Chunk], layers: Sequence[Layer]) -> Any:
        await step.begin()
        calls = step.calls = RealCalls(step)
        asked, context = self._request(self._call), self._context(step.scope, self._call)
        screens = self._screens(step, self._call, context) if layers else None

        async def last(request: ToolRequest, *, stream: bool) -> Any:
            call = self._call if request == asked else self._changed(request, asked)
            self._note_first(step, self._first or call)
            value = await self._record(step, calls, call)
            return screens.has_passed(value) if screens else value

        screen = screens.from_middleware if screens else None
        return await through(
            layers, "tool", step, context, lambda value, _: value, last, asked, screen=screen
        )

    def _screens(
        self, step: ActiveStep[Chunk], call: ToolCall, context: Context[Any]
    ) -> ToolScreens | None:
        if step.is_rehearsal or not (layers := wrapping(self._layers, "screen_tool")):
            return None
        from rath.engine.screens.tool import ToolScreens  # Most runs have none.

        return ToolScreens(layers, step, self._request(call), context)

    async def _continue_last_call(self, step: ActiveStep[Chunk]) -> Any:
        """Continue the last call that began, which since-removed middleware may have changed."""
        self._note_first(step, first := first_call(step, self._call))
        number, call = last_call(step, first)
        if number == 1 and not recorded_calls(step):
            self._note_first(step, call)
            return await self._real(step, call, step)
        await step.begin()
        step.calls = RealCalls(step, number)
        return await self._record(step, step.calls, call)

    def _note_first(self, step: ActiveStep[Chunk], call: ToolCall) -> None:
        self._first = call
        if call != self._call:
            step.detail["ran"] = {"name": call.name, "arguments": call.arguments}

    async def _record(self, step: ActiveStep[Chunk], calls: RealCalls, call: ToolCall) -> Any:
        """One real call, which a resume does not make again."""
        invoke = partial(self._real, step, call)
        work = RealToolCall(call, self._tools.get(call.name), invoke, self._searched)
        real = calls.add(step, lambda: StepInput(digest([call.name, call.arguments])), work)
        try:
            return await real
        except Exception:
            if real.entry:  # The recorded failure must be handled as it was in the first attempt.
                self._tool, self.inner_parts = work.tool, recorded_inner_parts(real, call)
                self.inner_raised = "inner_raised" in real.entry.data["step"]["detail"]
            raise

    def _request(self, call: ToolCall) -> ToolRequest:
        return ToolRequest(call.name, arguments_of(call.arguments), call.id, _tools=self._tools)

    def _changed(self, request: ToolRequest, asked: ToolRequest) -> ToolCall:
        if request.arguments == asked.arguments:
            return attrs.evolve(self._call, name=request.name)
        with suppress(DataError):
            if isinstance(request.arguments, Mapping):
                return ToolCall(self._call.id, request.name, dumps(freeze(request.arguments)))
        raise ConfigError(f"Middleware gave {request.name!r} arguments that are no JSON object.")

    def _context(self, scope: Scope, call: ToolCall, **more: Any) -> Context[Any]:
        # If middleware makes a different call in the same step, that needs its own idempotency key.
        # A retry does not.
        other = [call.name, call.arguments] if self._first and call != self._first else []
        return Context(
            scope.deps,
            call_id=call.id,
            idempotency_key=digest([scope.id, call.id, *other]),
            artifacts=self._artifacts,
            path=scope.path,
            caller=self.caller,
            _emit=partial(self._emit, scope),
            _ask=scope.ask,
            **more,
        )

    async def _call_another(self, scope: Scope, name: str, *call: Any) -> Any:
        from rath.engine.inner_calls import call_tool  # Most tools call none.

        return await call_tool(self, scope, name, *call)

    def _emit(self, scope: Scope, event: Event) -> None:
        """Pass on a tool's event. The files that a search found are sources of the answer."""
        for found in event.results if isinstance(event, FileSearchDone) else ():
            self._searched[found_file(found.filename)] = None
        scope.emit(event)

    async def _real(self, step: ActiveStep[Chunk], call: ToolCall, real: ActiveStep[Any]) -> Any:
        """One real call, through rath's own middleware."""
        calling = partial(self._call_another, real.scope, call.name)
        context = self._context(real.scope, call, _call=calling)
        invoke = partial(self._invoke, step, real, call, context)
        if layers := wrapping(step.scope.innermost, "tool"):
            request, last = self._request(call), partial(_in_own_scope, real.scope, invoke)
            return await through(layers, "tool", real, context, lambda v, _: v, last, request)
        return await invoke()

    async def _invoke(
        self,
        step: ActiveStep[Chunk],
        real: ActiveStep[Any],
        call: ToolCall,
        context: Context[Any],
    ) -> Any:
        tool = self._tool = self._tools.get(call.name)
        if tool is None:
            self.transparent = True  # No code of the user's could account for steps inside it.
            known = ", ".join(self._tools) or "none"
            raise Refused(f"There is no tool named {call.name!r}. The tools are: {known}.")
        grant = None
        try:
            values: Mapping[str, Any] = tool._parse(call.arguments)
            tool._check_deps(context)
            if step.entry is None:  # Or a replay is looking inside a call that has run.
                needed = await tool._needs_approval(values, context)
                number = real.number if isinstance(real, RealCall) else 1
                if not (step.is_rehearsal and _runs_a_workflow(tool)):
                    values, grant = await approved(step, number, tool, call, values, needed=needed)
        except DataError as error:
            self.transparent = True
            raise Refused(str(error)) from None
        # For a workflow, its own steps wait at the gate instead.
        if real is not step or not _runs_a_workflow(tool):
            await real.begin()
        self._announce(step)
        self.running, self.inner_parts, self.inner_raised = True, (), False

        async def invoke(ctx: Context[Any]) -> Any:
            value = await tool._invoke(tool._bind(values, ctx))
            parts, self.inner_parts = self.inner_parts, ()
            return with_parts(value, parts)

        try:
            screens = self._screens(step, call, context)
            return await (screens.run(real, invoke) if screens else invoke(context))
        except Paused as pause:
            # The tool paused and was not interrupted, so it keeps this grant for when it restarts.
            if grant and (self.inner_raised or isinstance(pause, AnswerRequired)):
                await step.save_pauses(grant)
            raise
        finally:
            if self.inner_raised and real is not step:
                real.detail["inner_raised"] = True

    def recover(self, error: BaseException, step: ActiveStep[Chunk]) -> Chunk:
        stop, tool = step.branch.halted or find_error(error, *_STOPS_THE_RUN), self._tool
        if isinstance(stop, Paused):
            raise stop from None
        if is_interruption(error):
            self.failed(step, interruption(step, tool, running=self.running))
            self.report(self.chunk, step)
            raise error
        if isinstance(error, Refused) and not stop:
            if isinstance(error, Denied):
                step.detail["denied"] = error.reason
            return self.failed(step, str(error))
        if stop or self.inner_raised or (tool and tool.on_error == "raise"):
            mask_arguments(step, error)
            self.report(self.failed(step, describe(error)), step)
            raise stop or error from (stop or error).__cause__
        return self.failed(step, logged(step, self._call.name, error))

    def failed(self, step: ActiveStep[Chunk], error: str) -> Chunk:
        step.error = for_the_model(step, error)
        rendered = render({"error": step.error})
        self.chunk = result_chunk(step, self._call, rendered, self.inner_parts, is_error=True)
        return self.chunk

    def encode(self, result: Chunk) -> Saved:
        return {"in_tool": self._in_tool}, result

    def decode(self, entry: Entry, step: ActiveStep[Chunk]) -> Chunk:
        self.chunk = entry.chunks[0]
        if saved := entry.data["step"]["detail"].get("handoff"):
            self.handoff = RecordedHandoff(**saved)
        return self.chunk

    def by_products(self, result: Chunk, traced: Step) -> list[Step]:
        # Inside a tool, artifacts are added to the caller's, which records them.
        return [] if self._in_tool else artifact_steps(traced, result)

    def _announce(self, step: ActiveStep[Chunk]) -> None:
        if not self._announced:
            self._announced = True
            step.scope.emit(ToolCallStarted(self._call.id, self._call.name))

    def report(self, result: Chunk | None, step: ActiveStep[Chunk]) -> None:
        if result and step.scope.listeners:
            self._announce(step)
            detail = step.entry.data["step"]["detail"] if step.entry else step.detail
            step.scope.emit(finished_event(self._call, result, detail["size_bytes"], detail))


def _runs_a_workflow(tool: Tool | None) -> bool:
    return hasattr(tool and tool.fn, "runs_a_workflow")
