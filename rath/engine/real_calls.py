"""The real calls below a step's middleware, each as a nested step.

A *real call* is a `call_next` that reaches the model or the tool. After one, middleware may pause
or take further steps. A resume then runs the middleware again, and these records keep it from
repeating the call. A record is written only when such a pause or step comes, and the step's own
entry later replaces it. So a result that middleware replaces immediately is never stored.
"""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from rath.engine.scope import Branch
from rath.engine.step import NO_INPUT, ActiveStep, Work
from rath.errors import ConfigError, DataError, DivergedError, Paused, RunError, StopRun
from rath.journal import keys
from rath.journal.entry import Entry, StepInput
from rath.journal.errors import error_to_json
from rath.journal.journal import Journal
from rath.journal.trace import steps_of

T = TypeVar("T")

_WITHHELD = "The tool ran, but the run was stopped and its result was withheld."
_LOST = "The tool ran, but its result could not be kept."
_CUT_OFF = "The call was interrupted before it finished."


class RealCalls:
    """The real calls of one step, in the order in which they began."""

    def __init__(self, step: ActiveStep[Any], first: int = 1) -> None:
        """If the step's middleware has been removed, `first` is the number of its last call."""
        self._kind, self._lock = step.kind, step.branch.run.lock
        self._earlier = [entry.key for entry in recorded_calls(step)]
        self._number = first - 1
        if step.journal and first > 1:
            own = f"{keys.real_call(step.key, first)}/"
            inside = step.journal.inside(step.key)
            step.journal.match(e.key for e in inside if not e.key.startswith(own))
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

    @property
    def any_returned(self) -> bool:
        return any(call.returned for call in self._calls)

    def stored(self) -> list[str]:
        return [*self._earlier, *(call.key for call in self._calls if call.saved)]

    def take_unsaved(self, calls: Sequence[RealCall[Any]] | None = None) -> list[Entry]:
        """Take the entries of the finished calls that have not been saved yet."""
        with self._lock:
            new = [c for c in (self._calls if calls is None else calls) if c.made and not c.saved]
            for call in new:
                call.saved = True
        return [call.made() for call in new if call.made]

    def on_failure(self, error: BaseException) -> tuple[list[Entry], list[str]]:
        """For a step that is left unfinished, the entries to write and the keys to delete."""
        if isinstance(error, Paused | DivergedError):
            return self.take_unsaved(), []
        # A call that was interrupted along with the step must run again.
        if not isinstance(error, Exception):
            return self.take_unsaved([call for call in self._calls if not call.cut_off]), []
        kept, retried = list(self._calls), []
        while kept and not kept[-1].returned:
            if (call := kept.pop()).saved or call.entry:
                retried.append(call.key)
        if self._kind == "request":  # Asking again has no effect, and may give a better answer.
            kept = []
        for call in kept if isinstance(error, StopRun) else ():
            call.withhold()
        return self.take_unsaved(kept), retried


def recorded_calls(step: ActiveStep[Any]) -> list[Entry]:
    """The real calls that earlier attempts of an unfinished step have stored, in their order."""
    inside = step.journal.inside(step.key) if step.journal else ()
    own = (e for e in inside if keys.is_real_call(e.key) and e.key.rpartition("/")[0] == step.key)
    return sorted(own, key=lambda entry: keys.real_call_number(entry.key))


def recall_screening(step: ActiveStep[Any]) -> None:
    """Add to an unfinished step the requests that its screens made in earlier attempts."""
    if (journal := step.journal) is None or step.entry or not journal.unmatched:
        return
    for key in journal.unmatched_inside(step.key):
        is_own = keys.is_from_middleware(key, step.key) and key.rsplit("/", 2)[0] == step.key
        entry = journal.entries.get(key)
        if is_own and entry and "screen" in entry.data["step"]["detail"]:
            journal.match([key])
            step.scope.record(*steps_of(entry))


class RealCall(ActiveStep[T]):
    """One `call_next` that has reached the model or the tool. It is not listed in the trace.

    Attributes:
        cut_off: It was cancelled, as by a timeout of the middleware's.
        made: Builds its entry, once the call has ended in this attempt.
    """

    def __init__(self, step: ActiveStep[Any], number: int, input: StepInput, work: Work[T]) -> None:
        key = keys.real_call(step.key, number)
        branch = Branch(step.branch.run, step.branch, step.key if number == 1 else key)
        super().__init__(step.kind, step.name, input, work, step.scope, branch, key)
        self.scope.step_id = step.id
        self.number, self.saved, self.returned = number, False, False
        self.cut_off = False
        self.made: Callable[[], Entry] | None = None

    async def begin(self) -> None:
        """The step that it is part of has waited for the rest of the journal already."""
        if self.journal and not self.begun:
            await self._clear()

    def withhold(self) -> None:
        """Record that the call ran, but not its result."""
        if self.made and self.returned:
            self.withhold_unchecked()

    def withhold_unchecked(self) -> None:
        """Record that the tool ran, although a screen blocked its result or was interrupted."""
        self.returned = True
        self._keep({"error": error_to_json(RunError(_WITHHELD)), "withheld": True}, _WITHHELD)

    def _keep(self, outcome: dict[str, Any], error: str) -> None:
        traced = self._traced("failed", error)
        self.made = lambda: self._entry(traced, outcome)

    async def _replay(self, journal: Journal, entry: Entry) -> T:
        if "cut_off" in entry.data:  # Give whatever interrupted it the time to do so again.
            journal.match(inner.key for inner in self._recorded_inside(journal))
            await asyncio.sleep(entry.ended - entry.started + 1)
        return await super()._replay(journal, entry)

    def _recorded_inside(self, journal: Journal) -> list[Entry]:
        self.returned = self.entry is not None and "value" in self.entry.data
        return self._own(journal.inside(self.branch.key))

    async def _succeed(self, result: T, rejection: Exception | None) -> None:
        self.returned = True
        if self.journal is None:
            return
        try:
            traced, (value, chunk) = self._traced("done", None), self.work.encode(result)
            self.made = lambda: self._entry(traced, {"value": value}, [chunk] if chunk else [])
        except DataError:  # Only middleware could give it a JSON form.
            self._keep({"error": error_to_json(RunError(_LOST)), "withheld": True}, _LOST)

    async def _fail(self, error: BaseException) -> None:
        if self.returned:
            return
        if self.journal is None or self.branch.halted or isinstance(error, ConfigError):
            return
        if isinstance(error, Exception):
            self._keep({"error": error_to_json(error)}, str(error))
        else:
            self.cut_off = True
            self._keep({"error": error_to_json(TimeoutError(_CUT_OFF)), "cut_off": True}, _CUT_OFF)

    async def _conclude(self) -> None:
        """The step that it is part of accounts for what lies inside."""

    def _track(self, journal: Journal) -> None:
        """The step that it is part of is the one that shows as running."""

    def _note_failure(self, *failure: Any, **how: Any) -> None:
        """`RealCalls.on_failure` decides which calls are tried again."""
