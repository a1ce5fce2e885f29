"""The real calls below a step's middleware, each as a nested step.

Middleware may pause, or take further steps, after the model has answered or the tool has run. A
resume then runs the middleware again, and these records keep it from repeating the call. One is
written only at that point, and the step's own entry replaces it. So a result that middleware
replaces at once is never stored.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from rath.engine.scope import Branch
from rath.engine.step import NO_INPUT, ActiveStep, Work
from rath.errors import ConfigError, DivergedError, Paused, RunError, StopRun
from rath.journal import keys
from rath.journal.entry import Entry, StepInput
from rath.journal.errors import error_to_json
from rath.journal.journal import Journal

T = TypeVar("T")

_WITHHELD = "The tool ran, but the run was stopped and its result was withheld."


class RealCalls:
    """Those of one step, in the order in which they began."""

    def __init__(self, step: ActiveStep[Any], *, only_the_last: bool) -> None:
        """With `only_the_last`, the step's middleware is gone, and its last call stands for it."""
        self._kind, self._lock = step.kind, step.branch.run.lock
        self._earlier = recorded_calls(step)
        self._number = len(self._earlier) - 1 if only_the_last else 0
        self._calls: list[RealCall[Any]] = []

    def add(
        self, step: ActiveStep[Any], input: Callable[[], StepInput], work: Work[T]
    ) -> RealCall[T]:
        """The next call. Awaiting it makes the call, unless an earlier attempt has."""
        step.branch.check()
        given = input() if step.journal else NO_INPUT
        with self._lock:
            self._number += 1
            self._calls.append(call := RealCall(step, self._number, given, work))
        step.retries += len(self._calls) > 1
        return call

    def stored(self) -> list[str]:
        return [*self._earlier, *(call.key for call in self._calls if call.saved)]

    def take_unsaved(self, calls: Sequence[RealCall[Any]] | None = None) -> list[Entry]:
        """The entries of the finished calls that nobody has taken to be written yet."""
        with self._lock:
            new = [c for c in (self._calls if calls is None else calls) if c.made and not c.saved]
            for call in new:
                call.saved = True
        return [call.made() for call in new if call.made]

    def on_failure(self, error: BaseException) -> tuple[list[Entry], list[str]]:
        """The step is left unfinished: the entries to write, and the keys to forget."""
        if not isinstance(error, Exception) or isinstance(error, Paused | DivergedError):
            return self.take_unsaved(), []
        kept, retried = list(self._calls), []
        while kept and not kept[-1].returned:
            if (call := kept.pop()).saved or call.entry:
                retried.append(call.key)
        if self._kind == "request":  # Asking again has no effect, and may give a better answer.
            kept = []
        for call in kept if isinstance(error, StopRun) else ():
            call.withhold()
        return self.take_unsaved(kept), retried


def recorded_calls(step: ActiveStep[Any]) -> list[str]:
    """The keys of the real calls that earlier attempts of an unfinished step have stored."""
    inside = step.journal.inside(step.key) if step.journal else ()
    return [
        e.key for e in inside if keys.is_real_call(e.key) and e.key.rpartition("/")[0] == step.key
    ]


class RealCall(ActiveStep[T]):
    """One `call_next` that has reached the model or the tool. It has no place in the trace.

    Attributes:
        made: Gives its entry, once it has ended in this attempt.
    """

    def __init__(self, step: ActiveStep[Any], number: int, input: StepInput, work: Work[T]) -> None:
        key = keys.real_call(step.key, number)
        branch = Branch(step.branch.run, step.branch, step.key if number == 1 else key)
        super().__init__(step.kind, step.name, input, work, step.scope, branch, key)
        self.scope.step_id = step.id
        self.number, self.saved, self.returned = number, False, False
        self.made: Callable[[], Entry] | None = None

    async def begin(self) -> None:
        """The step that it is part of has waited for the rest of the journal already."""
        if self.journal and not self.begun:
            await self._clear()

    def withhold(self) -> None:
        """Record that it ran, and not what it gave."""
        if self.made and self.returned:
            self._keep({"error": error_to_json(RunError(_WITHHELD)), "withheld": True}, _WITHHELD)

    def _keep(self, outcome: dict[str, Any], error: str) -> None:
        traced = self._traced("failed", error)
        self.made = lambda: self._entry(traced, outcome)

    def _recorded_inside(self, journal: Journal) -> list[Entry]:
        self.returned = self.entry is not None and "value" in self.entry.data
        return self._own(journal.inside(self.branch.key))

    async def _succeed(self, result: T, rejection: Exception | None) -> None:
        self.returned = True
        if self.journal:
            traced, (value, chunk) = self._traced("done", None), self.work.encode(result)
            self.made = lambda: self._entry(traced, {"value": value}, [chunk] if chunk else [])

    async def _fail(self, error: BaseException) -> None:
        own = isinstance(error, Exception) and not isinstance(error, ConfigError)
        if self.journal and isinstance(error, Exception) and own and not self.branch.halted:
            self._keep({"error": error_to_json(error)}, str(error))

    async def _conclude(self) -> None:
        """The step that it is part of accounts for what lies inside."""

    def _track(self, journal: Journal) -> None:
        """The step that it is part of is the one that shows as running."""

    def _note_failure(self, *failure: Any, **how: Any) -> None:
        """`RealCalls.on_failure` decides which calls are tried again."""
