"""Resuming: no new step begins until the code has reached everything that was recorded.

A step's key is its position in the code. After a deploy, a finished step may be at another
position, where it looks new. Its old record is then never reached. So new steps wait at a gate
while any record is unmatched, and a record that the code can no longer reach raises
`DivergedError`.

A branch that waits at the gate may hold a lock that another branch needs in order to reach its
records. So if nothing makes progress before any new step has begun, the gate closes. The waiting
branches then unwind as they would for a pause, the other branches proceed, and `forward` starts
again from the top.
"""

from __future__ import annotations

import asyncio
import gc
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import Context
from typing import Any, cast

from rath._base.loops import running_loop
from rath._base.threads import cancel_and_wait
from rath.engine.scope import Branch, RunState, active_scope
from rath.engine.step import ActiveStep
from rath.errors import ConfigError, DivergedError, Paused, StoreError, describe
from rath.journal import keys
from rath.journal.journal import Journal, diverged
from rath.session.session import Session

# How long to wait for a record, beyond the time that the recorded run took to reach it.
PATIENCE_SECONDS = 0.5
_LONGEST_GAP_SECONDS = 30.0
# How long to wait while a task or thread that could reach the record is still alive.
_STRAGGLER_SECONDS = 60.0
_POLL_SECONDS, _LONGEST_LOOK_SECONDS = 0.01, 0.06
_WITH_EFFECTS = ("step", "tool")


class _Closed(Paused):
    """The gate has closed, and the step has not begun."""


class Gate:
    """Decides, for one pass over `forward`, when a new step may begin.

    Attributes:
        is_closed: No step begins in this pass.
        closed_with: The exception that the last rejected step raised.
    """

    def __init__(self, journal: Journal, earlier: Gate | None = None) -> None:
        """`earlier` is the closed gate of the first pass. The second gate cannot close."""
        self._journal = journal
        self.is_closed, self._may_close = False, earlier is None
        self.closed_with: Paused | None = None
        self._branches: dict[str, Branch] = {}
        self._held: dict[Branch, ActiveStep[Any]] = {}
        self._queued: dict[Branch, Callable[[], object]] = {}
        self._loops: set[asyncio.AbstractEventLoop] = set()
        self._rejected: set[str] = set()
        self._reached_before: set[str] = earlier._rejected if earlier else set()
        self._stragglers_at_closing: list[asyncio.Task[Any]] = []
        self._busy: set[Branch] = set()
        self._left, self._idle_seconds, self._looked = len(journal.unmatched), 0.0, time.monotonic()
        self._gaps: dict[tuple[str, str], float] = {}

    @property
    def is_needed(self) -> bool:
        return bool(self._journal.unmatched) or self.is_closed or self._journal.log is None

    def reached(self, branch: Branch) -> None:
        """Register a branch that the code has entered."""
        with self._journal.lock:  # A branch must not appear while records are being judged.
            if self._journal.unmatched:
                self._branches[branch.key] = branch
                self._loops |= {loop} if (loop := running_loop()) else set()

    @contextmanager
    def holding(self, step: ActiveStep[Any]) -> Iterator[None]:
        """Mark a step as waiting at the gate during the block."""
        with self._journal.lock:
            self._held[step.branch] = step
            if any(owner.holds(step.branch) for owner in self._busy):
                self._idle_seconds = 0.0
        try:
            yield
        finally:
            with self._journal.lock:
                del self._held[step.branch]

    async def queue(self, step: ActiveStep[Any], slots: asyncio.Semaphore) -> bool:
        """Wait for a slot, and say whether the step took one.

        The calls that hold the slots cannot wait for the records inside this step, so those are
        compared when its turn comes. If one may be a new step that has moved, the step goes on
        without a slot, so that the effect is not repeated.
        """
        loop = asyncio.get_running_loop()

        def stop_waiting() -> None:
            if step.branch in self._queued and not wait.expired():
                wait.reschedule(0)

        with suppress(TimeoutError):
            async with asyncio.timeout(None) as wait:
                with self._journal.lock:
                    self._queued[step.branch] = lambda: loop.call_soon_threadsafe(stop_waiting)
                try:
                    return await slots.acquire()
                finally:
                    with self._journal.lock:
                        del self._queued[step.branch]
                        self._idle_seconds = 0.0
        return False

    def admits(self, step: ActiveStep[Any]) -> bool:
        """Whether the step may begin now. Raises if it never will."""
        step.branch.check()
        with self._journal.lock:
            try:
                awaited = None if self.is_closed else self._awaited(step)
            except DivergedError as error:
                step.branch.stop_run(error)
            if awaited is not None and not self.is_closed:
                return False
            if not self.is_closed and self._journal.log:
                self._may_close = False  # A second pass would not know of this step.
                return True
            self._rejected.add(step.key)
            self.is_closed = self.is_closed or not self._journal.unmatched
        closed = self.closed_with = _Closed("The run is only being compared with its record.")
        step.branch.halt_with(closed)
        raise closed

    def may_fail(self, step: ActiveStep[Any]) -> bool:
        """Whether a recorded failure may be raised: the records before it have been reached."""
        with self._journal.lock:
            return self._journal.is_first(step.key) or self._idle() > PATIENCE_SECONDS

    async def account_for_the_rest(self) -> None:
        """Once no step can begin, wait for the remaining records. Raises if any is unreachable."""
        while True:
            with self._journal.lock:
                self._may_close = False
                if self._awaited(None) is None:
                    return
            await asyncio.sleep(_POLL_SECONDS)

    def _awaited(self, step: ActiveStep[Any] | None) -> str | None:
        """The first record that must be reached before this step, or before the end."""
        passed: list[str] = []
        # A step that an earlier attempt left open must be entered to reach the records inside it.
        reenters = step is not None and bool(self._journal.unmatched_inside(step.key))
        try:
            for key in self._journal.unmatched:
                owner, segment = self._owner(key)
                if self._is_obsolete(key, owner):
                    passed.append(key)
                elif owner in self._queued:
                    if step and step.kind in _WITH_EFFECTS and self._is_a_double(key, step):
                        self._queued[owner]()
                        return key
                elif owner in self._held:
                    if not reenters:
                        return key
                elif self._must_wait_for(key, owner, segment, step):
                    return key
            return None
        finally:
            self._journal.match(passed)

    def _owner(self, key: str) -> tuple[Branch, str]:
        """The innermost entered branch that contains a record, and the key's next segment."""
        known = next(each for each in (key, *keys.ancestors(key)) if each in self._branches)
        return self._branches[known], key[len(known) + 1 :].partition("/")[0]

    def _is_obsolete(self, key: str, owner: Branch) -> bool:
        """Whether the code is right to skip this record.

        That is so if the record is in a cancelled branch. It is also so if the record followed from
        a failure that is now being retried, as the steps in a `finally` block do.
        """
        journal = self._journal
        if any(branch.outcome == "cancelled" for branch in owner.lineage()):
            return not self.is_closed
        held = self._held.values() if journal.unfinished or journal.lost_a_failure else ()
        for step in held:
            if (
                step.branch is not owner
                and owner.holds(step.branch)
                and self._led_to(key, owner, step)
            ):
                step.outdates.append(key)
                journal.outdated.add(key)
                return True
        return False

    def _led_to(self, key: str, owner: Branch, step: ActiveStep[Any]) -> bool:
        """Whether the record was made after an earlier try of this step failed or was cut off."""
        record, way = self._journal.entries.get(key), step.branch.lineage()
        inline = not any(each.namespace or each.detached for each in way[: way.index(owner)])
        if (earlier := step.earlier) is None:
            # If it is unknown which step failed, assume that only clean-up steps followed from it.
            is_cleanup = record is not None and record.kind == "step" and inline
            lost = self._journal.lost_a_failure
            return lost and is_cleanup and not self._is_recorded_elsewhere(step, "", any_input=True)
        if (earlier.label, earlier.data["input"]) != (step.label, step.input.hash):
            return False
        status = earlier.data["step"]["status"]
        if status not in ("failed", "interrupted") or (record and record.started < earlier.ended):
            return False
        # A step that was interrupted, as by a timeout, first gets time to be interrupted again.
        return (status == "failed" and inline) or self._is_late(key, owner)

    def _must_wait_for(
        self, key: str, owner: Branch, segment: str, step: ActiveStep[Any] | None
    ) -> bool:
        """Whether to wait for the record. Raises if the code has gone past it."""
        way = {*keys.ancestors(key)}
        if way & self._rejected or (way - {*self._branches}) & self._reached_before:
            return False  # Its enclosing step has been reached, and is compared when it is entered.
        of_middleware = step is not None and step.key.startswith(f"{owner.key}/m")
        if step and of_middleware and self._is_recorded_elsewhere(step, f"{owner.key}/m"):
            raise self._unreached(key)
        # Middleware may have been added or removed, and it runs before the call that these steps
        # may belong to.
        if segment.startswith("m") or of_middleware:
            return False
        place, late = keys.ordinal(segment), self._is_late(key, owner)
        if place is not None and (owner.count >= place or owner.outcome == "returned"):
            raise self._unreached(key)
        if self.is_closed and any(each.outcome == "cancelled" for each in owner.lineage()):
            return False
        moves = owner.outcome is None and not any(map(owner.holds, self._held))
        if moves and (owner in self._busy or (late and not self.is_closed)):
            # The branch is busy in user code, and is compared when it continues.
            self._busy.add(owner)
            return False
        if not late:
            return True
        if place is None and "." in segment:
            return self._awaits_a_task(key, owner, moves)
        if moves:
            return False
        raise self._unreached(key)

    def _awaits_a_task(self, key: str, owner: Branch, moves: bool) -> bool:
        """Whether a task or thread may still arrive for a record that none has reached yet."""
        stragglers = self._stragglers(owner)
        if self._may_close:
            self.is_closed, self._may_close, self._idle_seconds = True, False, 0.0
            self._stragglers_at_closing = stragglers
            return True
        if any(task.cancelled() for task in self._stragglers_at_closing):
            return False  # A task group has cancelled it, so only the second pass can tell.
        if (stragglers or moves) and self._idle() < _STRAGGLER_SECONDS + self._journal.seconds:
            return True
        raise self._unreached(key)

    def _stragglers(self, owner: Branch) -> list[asyncio.Task[Any]]:
        """The live tasks that were started in this branch, and have not called rath yet."""
        tasks = (task for loop in self._loops for task in asyncio.all_tasks(loop))
        return [
            task
            for task in tasks
            if task not in owner.run.tasks and task is not owner.host
            if (scope := _context_of(task).get(active_scope)) and scope.branch is owner
        ]

    def _is_recorded_elsewhere(
        self, step: ActiveStep[Any], prefix: str, *, any_input: bool = False
    ) -> bool:
        """Whether a record elsewhere has the same name and input, and so may be this step."""
        others = (key for key in self._journal.unmatched if key.startswith(prefix))
        return any(self._is_a_double(key, step, any_input=any_input) for key in others)

    def _is_a_double(self, key: str, step: ActiveStep[Any], *, any_input: bool = False) -> bool:
        return (
            (entry := self._journal.entries.get(key)) is not None
            and entry.kind == step.kind
            and (any_input or entry.data["input"] == step.input.hash)
            and entry.data["name"].rpartition("/")[2] == step.name.rpartition("/")[2]
        )

    def _idle(self) -> float:
        """The seconds since a record was last reached.

        A long gap between two polls counts as a short one. The process was overloaded or frozen
        then, so the other branches could not make progress either.
        """
        before, self._looked = self._looked, time.monotonic()
        self._idle_seconds += min(self._looked - before, _LONGEST_LOOK_SECONDS)
        if self._left != len(self._journal.unmatched):
            self._left, self._idle_seconds = len(self._journal.unmatched), 0.0
        return self._idle_seconds

    def _is_late(self, key: str, owner: Branch) -> bool:
        if (idle := self._idle() - PATIENCE_SECONDS) <= 0:
            return False
        if (key, owner.key) not in self._gaps:
            self._gaps[key, owner.key] = self._gap(key, owner)
        return idle > self._gaps[key, owner.key]

    def _gap(self, key: str, owner: Branch) -> float:
        """An upper bound on how long user code ran before this record's step began."""
        if (record := self._journal.entries.get(key)) is None:
            return 0.0
        line = {branch.key for branch in owner.lineage()}

        def precedes(other: str) -> bool:
            fork = next(each for each in keys.ancestors(other) if each in line)
            return keys.ordinal(other[len(fork) + 1 :].partition("/")[0]) is not None

        entries = self._journal.entries.values()
        ends = [e.ended for e in entries if e.ended <= record.started and precedes(e.key)]
        since = max(ends, default=record.started - self._journal.seconds)
        return min(record.started - since, self._journal.seconds, _LONGEST_GAP_SECONDS)

    def _unreached(self, key: str) -> DivergedError:
        new = next((f", and {step.label} is new" for step in self._held.values()), "")
        return diverged(f"the code no longer reaches {self._journal.label(key)}{new}")


def _context_of(task: asyncio.Task[Any]) -> Context:
    if get_context := getattr(task, "get_context", None):
        return cast(Context, get_context())
    # Python 3.11 has no such method.
    return next((held for held in gc.get_referents(task) if isinstance(held, Context)), Context())


async def resume(journal: Journal, run: Callable[[RunState], Awaitable[Session]]) -> Session:
    """Run a workflow against its journal."""
    gate = Gate(journal)
    if (session := await _one_pass(journal, gate, run)) is None:
        journal.failures.clear()
        session = await _one_pass(journal, Gate(journal, gate), run)
    assert session is not None  # A second gate does not close.
    return session


async def check(journal: Journal, run: Callable[[RunState], Awaitable[Session]]) -> None:
    """Raise the `DivergedError` that a resume would. The journal has no log, so no step begins."""
    gate = Gate(journal)
    try:
        if journal.unmatched:
            await _one_pass(journal, gate, run)
        if journal.unmatched and gate.is_closed:
            await _one_pass(journal, Gate(journal, gate), run)
    except (DivergedError, ConfigError, StoreError):
        raise
    except Exception as error:
        replayed = any(error is failure.error for failure in journal.uncaught(error))
        if journal.unmatched and not replayed:
            left = journal.label(next(iter(journal.unmatched)))
            raise diverged(f"it raised {describe(error)} before it reached {left}") from error


async def _one_pass(
    journal: Journal, gate: Gate, run: Callable[[RunState], Awaitable[Session]]
) -> Session | None:
    """Run `forward` once. Return `None` if the gate closed and no record was unreachable."""
    if not journal.unmatched:
        return await run(RunState(journal))
    outer = asyncio.current_task()
    work = asyncio.ensure_future(run(RunState(journal, gate)))

    async def stop_once_closed() -> None:
        # A branch may wait forever for one that has unwound, so do not wait for the run to end.
        while not gate.is_closed:
            await asyncio.sleep(_POLL_SECONDS if journal.unmatched else PATIENCE_SECONDS)
        try:
            await gate.account_for_the_rest()
        finally:
            work.cancel()

    watch = asyncio.create_task(stop_once_closed())
    try:
        return await work
    except (asyncio.CancelledError, _Closed):
        if outer and outer.cancelling():
            raise
        if watch.done():
            watch.result()
        elif work.cancelled():
            raise
        return None
    finally:
        await cancel_and_wait([watch])
