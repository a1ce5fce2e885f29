"""Resuming: no new step begins until the code has reached everything that was recorded.

A step's key says where it stands in the code. After a deploy, a finished step may stand elsewhere,
and would then look new. Its record is left over in that case, so new steps wait at a gate while any
record is unmatched, and a record that the code cannot reach any more raises `DivergedError`.

A branch that waits at the gate may hold a lock that another needs in order to reach its records.
So when nothing moves, the gate closes: the waiting branches unwind as they would for a pause, the
others get their turn, and if that accounts for every record, `forward` starts again from the top.
"""

from __future__ import annotations

import asyncio
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from typing import Any

from rath._base.threads import cancel_and_wait
from rath.engine.scope import Branch, RunState
from rath.engine.step import ActiveStep
from rath.errors import ConfigError, DivergedError, Paused, StoreError, describe
from rath.journal import keys
from rath.journal.journal import Journal, diverged
from rath.session.session import Session

# How long a record is waited for, beyond the time that the recorded run took to come to it.
PATIENCE_SECONDS = 0.5
_LONGEST_GAP_SECONDS = 30.0
_POLL_SECONDS, _LONGEST_LOOK_SECONDS = 0.01, 0.06


class _Closed(Paused):
    """The gate has closed, and the step has not begun."""


class Gate:
    """Decides, for one pass over `forward`, when a new step may begin.

    Attributes:
        is_closed: No step begins in this pass.
        closed_with: What a step that was turned away has raised.
    """

    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self.is_closed = False
        self.closed_with: Paused | None = None
        self._branches: dict[str, Branch] = {}
        self._held: dict[Branch, ActiveStep[Any]] = {}
        self._turned_away: set[Branch] = set()
        self._busy: set[Branch] = set()
        self._left, self._idle_seconds, self._looked = len(journal.unmatched), 0.0, time.monotonic()
        self._gaps: dict[tuple[str, str], float] = {}

    @property
    def is_needed(self) -> bool:
        return bool(self._journal.unmatched) or self.is_closed or self._journal.log is None

    def reached(self, branch: Branch) -> None:
        with self._journal.lock:  # A branch must not appear while records are being judged.
            if self._journal.unmatched:
                self._branches[branch.key] = branch

    @contextmanager
    def holding(self, step: ActiveStep[Any]) -> Iterator[None]:
        with self._journal.lock:
            self._held[step.branch] = step
        try:
            yield
        finally:
            with self._journal.lock:
                del self._held[step.branch]

    def admits(self, step: ActiveStep[Any]) -> bool:
        """Whether the step may begin now. It raises if it never will."""
        step.branch.check()
        with self._journal.lock:
            try:
                awaited = None if self.is_closed else self._awaited(step)
            except DivergedError as error:
                step.branch.stop_run(error)
            if awaited is not None and not self.is_closed:
                return False
            if not self.is_closed and self._journal.log:
                return True
            self._turned_away.add(step.branch)
            self.is_closed = self.is_closed or not self._journal.unmatched
        closed = self.closed_with = _Closed("The run is only being compared with its record.")
        step.branch.halt_with(closed)
        raise closed

    def may_fail(self, step: ActiveStep[Any]) -> bool:
        """Whether a recorded failure may be raised: the records before it have been reached."""
        with self._journal.lock:
            return self._journal.is_first(step.key) or self._idle() > PATIENCE_SECONDS

    async def account_for_the_rest(self) -> None:
        """Once no step can begin any more, raise unless the records that are left are in order."""
        while True:
            with self._journal.lock:
                if (key := self._awaited(None)) is None:
                    return
                if self._is_late(key, self._owner(key)[0]):
                    raise self._unreached(key)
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
                elif owner in self._held:
                    if not reenters:
                        return key
                elif self._stands_before(key, owner, segment, step):
                    return key
            return None
        finally:
            self._journal.match(passed)

    def _owner(self, key: str) -> tuple[Branch, str]:
        """The innermost branch on the way to a record, and the next segment of the way."""
        known = next(each for each in (key, *keys.ancestors(key)) if each in self._branches)
        return self._branches[known], key[len(known) + 1 :].partition("/")[0]

    def _is_obsolete(self, key: str, owner: Branch) -> bool:
        """Whether the code is right not to reach it.

        It is in a branch that has been cancelled, or it followed from a failure that is now being
        tried again, as the steps in a `finally` block do.
        """
        journal = self._journal
        if any(branch.outcome == "cancelled" for branch in owner.lineage()):
            return not self.is_closed or owner not in self._turned_away
        for step in self._held.values() if journal.unfinished or journal.lost_a_failure else ():
            if step.branch is owner or not owner.holds(step.branch):
                continue
            way = step.branch.lineage()
            inline = not any(b.namespace or b.detached for b in way[: way.index(owner)])
            if (earlier := step.earlier) is None:
                if journal.lost_a_failure and inline and not self._has_a_double(step, ""):
                    return True
            elif (earlier.label, earlier.data["input"]) == (step.label, step.input.hash):
                status, record = earlier.data["step"]["status"], journal.entries.get(key)
                after = record is None or record.started >= earlier.ended
                # What was cut off, as by a timeout, first gets the time to be cut off again.
                due = (status == "failed" and inline) or self._is_late(key, owner)
                if status in ("failed", "interrupted") and after and due:
                    return True
        return False

    def _stands_before(
        self, key: str, owner: Branch, segment: str, step: ActiveStep[Any] | None
    ) -> bool:
        """Whether to wait for the record. It raises if the code has gone past it."""
        if owner in self._turned_away:
            return False
        of_middleware = step is not None and step.key.startswith(f"{owner.key}/m")
        if step and of_middleware and self._has_a_double(step, f"{owner.key}/m"):
            raise self._unreached(key)
        # Middleware can come and go, and runs before the call whose steps these may be.
        if segment.startswith("m") or of_middleware:
            return False
        place, late = keys.ordinal(segment), self._is_late(key, owner)
        if place is not None and (owner.count >= place or owner.outcome == "returned"):
            raise self._unreached(key)
        if place is None and segment and not segment.startswith("p"):
            if late and not self.is_closed:  # No task or thread has come for it.
                self.is_closed, self._idle_seconds = True, 0.0
            return True
        if not late and owner not in self._busy:
            return True
        if owner.outcome or any(map(owner.holds, self._held)):
            if late:
                raise self._unreached(key)
            return True
        self._busy.add(owner)  # It is in the user's code, and is compared once it goes on.
        return False

    def _has_a_double(self, step: ActiveStep[Any], prefix: str) -> bool:
        """Whether a record in another place has the same input, and so is likely this step."""
        journal = self._journal
        others = (journal.entries.get(key) for key in journal.unmatched if key.startswith(prefix))
        return any(
            entry.kind == step.kind
            and entry.data["input"] == step.input.hash
            and entry.data["name"].rpartition("/")[2] == step.name.rpartition("/")[2]
            for entry in others
            if entry
        )

    def _idle(self) -> float:
        """The seconds since a record was last reached.

        A long time between two looks counts as a short one. The process was overloaded or frozen
        then, so the other branches had no chance to move either.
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
        """How long the user's own code ran before this record's step began, at most."""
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


async def resume(journal: Journal, run: Callable[[RunState], Awaitable[Session]]) -> Session:
    """Run a workflow against its journal."""
    while True:
        if (session := await _one_pass(journal, run)) is not None:
            return session
        journal.failures.clear()


async def check(journal: Journal, run: Callable[[RunState], Awaitable[Session]]) -> None:
    """Raise the `DivergedError` that a resume would. The journal has no log, so no step begins."""
    try:
        if journal.unmatched:
            await _one_pass(journal, run)
    except (DivergedError, ConfigError, StoreError):
        raise
    except Exception as error:
        replayed = any(error is failure.error for failure in journal.uncaught(error))
        if journal.unmatched and not replayed:
            left = journal.label(next(iter(journal.unmatched)))
            raise diverged(f"it raised {describe(error)} before it reached {left}") from error


async def _one_pass(
    journal: Journal, run: Callable[[RunState], Awaitable[Session]]
) -> Session | None:
    """The run's result, or `None` if the gate closed and every record was accounted for."""
    if not journal.unmatched:
        return await run(RunState(journal))
    gate, outer = Gate(journal), asyncio.current_task()
    work = asyncio.ensure_future(run(RunState(journal, gate)))

    async def stop_once_closed() -> None:
        # A branch may wait for ever for one that has unwound, so this does not wait for the end.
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
