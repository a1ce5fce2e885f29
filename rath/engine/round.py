"""One round of tool calls: their order, how many run at once, and their results."""

from __future__ import annotations

import asyncio
from collections.abc import Iterator, Mapping, Sequence

from rath._base.jsonvalue import digest
from rath._base.threads import together
from rath.engine.calls import CheckHandoff, ToolWork
from rath.engine.middleware import Layer
from rath.engine.scope import Scope
from rath.engine.step import ActiveStep, step
from rath.errors import LimitError, Paused
from rath.journal.entry import StepInput
from rath.llm.history import INTERRUPTED
from rath.llm.parts import Artifact, ToolCall, ToolOutput
from rath.session.chunk import Chunk
from rath.tools.collect import Dispatcher, enabled_tools
from rath.tools.context import Context
from rath.tools.result import Handoff
from rath.tools.tool import Tool


class Round:
    """The calls of one reply. However it ends, `results()` has exactly one for each call.

    A call to a `Dispatcher` is replaced here by the call that it names, so later code cannot tell
    the two apart.
    """

    def __init__(
        self,
        scope: Scope,
        calls: Sequence[ToolCall],
        tools: Mapping[str, Tool],
        artifacts: tuple[Artifact, ...],
        layers: Sequence[Layer],
        check_handoff: CheckHandoff | None,
    ) -> None:
        self.scope, self.tools, self.artifacts = scope, tools, artifacts
        self.calls = [
            tool.resolve(call) if isinstance(tool := tools.get(call.name), Dispatcher) else call
            for call in calls
        ]
        self._layers, self._check_handoff = layers, check_handoff
        self._steps: dict[str, tuple[ToolWork, ActiveStep[Chunk]]] = {}

    def results(self) -> list[Chunk]:
        """The results in call order. A call that never began gets an "interrupted" result."""
        return list(map(self._result, self.calls))

    def _result(self, call: ToolCall) -> Chunk:
        if call.id in self._steps:
            work, taken = self._steps[call.id]
            if work.chunk is not None:
                return work.chunk
            if taken.entry and "error" in taken.entry.data:
                return work.failed(taken, taken.entry.data["step"]["error"])
        output = ToolOutput(call.id, INTERRUPTED, name=call.name, is_error=True)
        return Chunk("tool", [output], self.scope.author)

    @property
    def handoff(self) -> Handoff | None:
        """The first hand-off among the results."""
        return next((work.handoff for work, _ in self._steps.values() if work.handoff), None)

    def produced(self) -> Iterator[tuple[Scope, Artifact]]:
        """Each artifact, with the scope of the call that made it."""
        for work, taken in self._steps.values():
            for artifact in work.chunk.parts_of(Artifact) if work.chunk else ():
                yield taken.scope, artifact

    async def run(self, max_parallel: int) -> None:
        """Run the calls concurrently, except that a tool with `parallel=False` runs alone."""
        dispatchers = [tool for tool in self.tools.values() if isinstance(tool, Dispatcher)]
        if targets := [tool for each in dispatchers for tool in each.targets.values()]:
            context = Context(self.scope.deps, artifacts=self.artifacts, path=self.scope.path)
            self.tools = _WithTargets(self.tools, await enabled_tools(targets, context))
        batch: list[ToolCall] = []
        for call in self.calls:
            if call.name in self.tools and not self.tools[call.name].parallel:
                await self._run_batch(batch, max_parallel)
                await self._run_batch([call], max_parallel)
                batch = []
            else:
                batch.append(call)
        await self._run_batch(batch, max_parallel)

    async def _run_batch(self, batch: list[ToolCall], max_parallel: int) -> None:
        steps = list(map(self._claim, batch))
        if len(steps) == 1:
            await steps[0]
        elif steps:
            await _Batch([self._steps[call.id] for call in batch], max_parallel).run()
            if waiting := self.scope.branch.halt:
                raise waiting
        for call in batch:
            self.artifacts += self._result(call).parts_of(Artifact)

    def _claim(self, call: ToolCall) -> ActiveStep[Chunk]:
        work = ToolWork(
            call, self.tools, self.artifacts, self._layers, self.scope.in_tool, self._check_handoff
        )
        taken = step("tool", call.name, lambda: StepInput(digest(call.arguments)), work, self.scope)
        self._steps[call.id] = work, taken
        return taken


class _WithTargets(Mapping[str, Tool]):
    """The offered tools. Those behind a dispatcher can be looked up, but are not listed."""

    def __init__(self, offered: Mapping[str, Tool], targets: Mapping[str, Tool]) -> None:
        self._offered, self._targets = offered, targets

    def __getitem__(self, name: str) -> Tool:
        return self._offered.get(name) or self._targets[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._offered)

    def __len__(self) -> int:
        return len(self._offered)


class _Batch:
    """Calls that run concurrently, up to a limit. A failure cancels the others."""

    def __init__(
        self, calls: Sequence[tuple[ToolWork, ActiveStep[Chunk]]], max_parallel: int
    ) -> None:
        self._calls, self._has_failed = calls, False
        self._slots = asyncio.Semaphore(max_parallel) if max_parallel < len(calls) else None
        self._failed: list[ToolWork] = []

    async def run(self) -> None:
        await together((self._run(*call) for call in self._calls), on_failure=self._on_failure)

    async def _run(self, work: ToolWork, call: ActiveStep[Chunk]) -> None:
        work.slots = self._slots
        try:
            await _until_done_or_halted(work, call)
        except BaseException:
            if self._has_failed:
                work.free_slot()
            else:  # It keeps its slot, so that no other call begins before it is cancelled.
                self._failed.append(work)
            raise
        work.free_slot()

    def _on_failure(self) -> set[int]:
        """Return the positions of the calls that go on: those that have waited for a person.

        A resume retries the failed call too. If that fails again at once, their verdicts would be
        lost. They cannot go on while the run has records to reach that are not inside them.
        """
        self._has_failed = True
        for work in self._failed:
            work.free_slot()
        run = self._calls[0][1].branch.run
        if run.stop or (journal := run.journal) is None:
            return set()
        waited = {at: call for at, (_, call) in enumerate(self._calls) if _has_waited(call)}
        with journal.lock:
            inside = sum(len(journal.unmatched_inside(call.key)) for call in waited.values())
            return set(waited) if inside == len(journal.unmatched) else set()


def _has_waited(call: ActiveStep[Chunk]) -> bool:
    return call.earlier is not None and call.earlier.data["step"]["status"] == "waiting"


async def _until_done_or_halted(work: ToolWork, call: ActiveStep[Chunk]) -> None:
    try:
        await call
    except Paused:
        pass  # It has halted the branch. The other calls continue until they finish or pause.
    except LimitError as error:  # The others also continue if a budget refuses this call.
        if work.running or error is not call.branch.halted:
            raise
