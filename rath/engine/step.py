"""Steps: units of work that appear in the trace, and that a journal replays on a resume.

Every request, tool call, routing decision, question and `rath.step` goes through `step`, and
nothing else looks a step up in the journal or writes to it.
"""

from __future__ import annotations

import asyncio
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterable, Sequence
from concurrent.futures import Future
from typing import TYPE_CHECKING, Any, Generic, TypeVar, cast

import attrs

from rath._base.jsonvalue import FrozenDict
from rath._base.threads import cancel_check, settled
from rath.engine.scope import Branch, Scope, attach_partial_result, current_scope, partial_session
from rath.errors import ConfigError, DivergedError, Paused, StoreError, describe
from rath.journal import keys
from rath.journal.entry import Entry, Pause, StepInput
from rath.journal.errors import error_from_json, error_to_json, session_in_entry, session_to_entry
from rath.journal.journal import Failure, Journal, Log, diverged
from rath.journal.trace import step_to_json, trace_of, wasted_so_far
from rath.llm.masking import masked, masked_json
from rath.llm.usage import Usage
from rath.session.chunk import Chunk
from rath.session.trace import Step, StepKind, StepStatus

if TYPE_CHECKING:
    from rath.engine.real_calls import RealCalls

T = TypeVar("T")
# A step's JSON value, and the chunk that holds its content.
Saved = tuple[Any, Chunk | None]

NO_INPUT = StepInput("")
_FIRST_POLL, _LAST_POLL = 0.001, 0.05


class Work(ABC, Generic[T]):
    """What one kind of step does, and how a journal keeps its result.

    Attributes:
        transparent: Whether it only runs rath's own steps. A test's replay then reruns it to
            compare those.
        attachment: Extra data for the store to keep with the step's entry.
    """

    transparent = False
    attachment: object = None

    @abstractmethod
    async def run(self, step: ActiveStep[T]) -> T:
        """Do the work. Before anything that has an effect, it must await `step.begin()`."""

    @abstractmethod
    def encode(self, result: T) -> Saved: ...

    @abstractmethod
    def decode(self, entry: Entry, step: ActiveStep[T]) -> T: ...

    def recover(self, error: BaseException, step: ActiveStep[T]) -> T:
        """Turn an exception of `run` into a result, or raise."""
        raise error

    def validate(self, result: T, step: ActiveStep[T]) -> None:
        """Raise if the result is unusable. Unless that is caught, a resume redoes the step."""

    def by_products(self, result: T, traced: Step) -> Iterable[Step]:
        """The extra steps, such as artifacts, that follow this one in the trace."""
        return ()

    def report(self, result: T, step: ActiveStep[T]) -> None:
        """Send the events of a step that has been recorded, or that a replay has answered."""


def step(
    kind: StepKind,
    name: str,
    input: Callable[[], StepInput],
    work: Work[T],
    scope: Scope | None = None,
) -> ActiveStep[T]:
    """Reserve the next position in the order of steps. Await the result to run the step.

    A finished step is answered from the journal. A new one is written to it before the run goes on.
    """
    outer = scope or current_scope()
    given = input() if outer.branch.run.journal else NO_INPUT
    branch = outer.branch.here().claim(lambda: (name, given.hash))
    return ActiveStep(kind, name, given, work, outer, branch, branch.key)


class ActiveStep(Generic[T]):
    """A step while it runs. Its work sets `title`, `usage`, `error` and `detail` for the trace.

    Attributes:
        scope: The scope for the work inside it.
        entry: Its entry in the journal, if it is already recorded.
        earlier: Its unfinished entry from an earlier attempt, if there is one.
        pauses: What it has asked of a person, in this and earlier attempts.
        calls: The real calls below its middleware.
        outdates: The keys of the entries that followed from an earlier try's failure.
        begun: Whether it has been cleared to have effects.
    """

    def __init__(
        self,
        kind: StepKind,
        name: str,
        input: StepInput,
        work: Work[T],
        outer: Scope,
        branch: Branch,
        key: str,
    ) -> None:
        self.kind, self.name, self.input, self.work = kind, name, input, work
        self.outer, self.branch, self.key = outer, branch, key
        self.journal = journal = branch.run.journal
        self.id = keys.step_id(key) if journal else f"{outer.id}-{next(branch.run.step_numbers)}"
        self.title, self.retries, self.begun = name, 0, False
        self.usage: Usage | None = None
        self.error: str | None = None
        self.detail: dict[str, Any] = {}
        self.entry: Entry | None = None
        self.earlier = journal.unfinished.get(key) if journal else None
        self.pauses = dict(journal.pauses.get(key, ())) if journal else {}
        self.outdates: list[str] = (
            list(self.earlier.data.get("outdates", ())) if self.earlier else []
        )
        self._started, self._blocking = time.time(), False
        self.calls: RealCalls | None = None
        in_tool = outer.in_tool or kind == "tool"
        self.scope: Scope = outer.child(branch, step=self, step_id=self.id, in_tool=in_tool)

    @property
    def label(self) -> str:
        return f"the {self.kind} {self.name!r}"

    @property
    def shown(self) -> bool:
        """Whether to send events. A resumed run does not repeat what an earlier attempt sent."""
        return self.entry is None or self.is_rehearsal

    @property
    def is_rehearsal(self) -> bool:
        """Whether the run is a replay or a check, in which nothing may have an effect."""
        return self.journal is not None and self.journal.log is None

    @property
    def inner_usage(self) -> Usage | None:
        return self.scope.trace.usage if self.scope.steps else None

    def __await__(self) -> Generator[Any, None, T]:
        return self._run().__await__()

    def result(self) -> T:
        """Do the step on this thread, for work that never waits for an event loop."""
        self._blocking = True
        try:
            self._run().send(None)
        except StopIteration as end:
            result: T = end.value
            return result
        raise AssertionError("The work of a blocking step was suspended.")

    async def _run(self) -> T:
        try:
            if (journal := self.journal) is None:
                return await self._do()
            if journal.outdated:
                await self._save((), journal.evict(self.key, self.label, self.input))
            try:
                self.entry = entry = journal.find(self.key, self.label, self.input)
            except DivergedError as error:
                self.branch.stop_run(error)
            if entry is None:
                self._check_pauses()
                return await self._do()
            if journal.is_replay and self.work.transparent:
                await self._look_inside(journal, entry)
            return await self._replay(journal, entry)
        except BaseException:
            if self.branch.halted and self.branch.parent:
                self.branch.parent.halt_with(self.branch.halted)
            raise
        finally:
            self.scope.step = None  # Or only the cycle collector could free the session.

    # A recorded step

    async def _look_inside(self, journal: Journal, entry: Entry) -> None:
        """Rerun the step to compare its nested steps, unless some were cut off and not recorded."""
        [traced, *_] = trace_of([entry])
        if traced.error is None and not traced.retries and self._own(journal.inside(self.key)):
            async with self.scope:
                await self.work.run(self)
            self._check_inside(journal)

    async def _replay(self, journal: Journal, entry: Entry) -> T:
        if "error" in entry.data and (gate := self.branch.run.gate):
            # This failure may cancel its siblings, so first let them get as far as they did before.
            await self._poll(lambda: gate.may_fail(self))
        result: Any = None if "error" in entry.data else self.work.decode(entry, self)
        inner = self._recorded_inside(journal)
        if self.scope.steps:  # A replay has rerun the step, and has matched the others already.
            inner = [each for each in inner if each.key in journal.unmatched]
        journal.match([self.key, *(each.key for each in inner)])
        for traced in trace_of(inner):
            self.scope.record(traced)
        for traced in trace_of([entry]):
            self.outer.record(traced)
        if "error" in entry.data:
            raise self._recorded_error(journal, entry)
        if self.shown:
            self.work.report(result, self)
        try:
            self.work.validate(result, self)
        except Exception as error:
            self._note_failure(journal, entry, error, forget_inside=True)
            raise
        return cast(T, result)

    def _recorded_inside(self, journal: Journal) -> list[Entry]:
        return journal.inside(self.key)

    def _own(self, inside: Iterable[Entry]) -> list[Entry]:
        return [
            entry for entry in inside if not keys.is_from_middleware(entry.key, self.branch.key)
        ]

    def _recorded_error(self, journal: Journal, entry: Entry) -> Exception:
        error = error_from_json(entry.data["error"])
        if (session := session_in_entry(entry)) is not None:
            bound = session.to(self.outer.bound)
            attach_partial_result(error, session=bound, trace=self.scope.trace)
        for owner in self.branch.lineage():
            if owner.key == entry.data.get("ends"):
                owner.contained.append(error)
                self.branch.halt_with(error)
                break
        for each in (*journal.inside(self.key), entry):  # It may have come from a nested step.
            if each.data.get("error") == entry.data["error"]:
                self._note_failure(journal, each, error)
        return error

    # A new step

    async def begin(self) -> None:
        """Wait until this step may have an effect.

        Raises:
            DivergedError: The code no longer reaches something that was recorded.
        """
        if (journal := self.journal) is None:
            self.begun = True
        if self.begun or journal is None:
            return
        if journal.is_replay:
            self.branch.stop_run(journal.not_recorded(self.label, self.input))
        if (gate := self.branch.run.gate) and gate.is_needed:
            with gate.holding(self):
                await self._poll(lambda: gate.admits(self))
        await self._clear()

    async def queue_for(self, slots: asyncio.Semaphore) -> bool:
        """Wait for one of the slots, and say whether the step took one."""
        if self.is_rehearsal:
            return False
        gate = self.branch.run.gate
        taken = await (gate.queue(self, slots) if gate else slots.acquire())
        self._started = time.time()
        return taken

    async def _clear(self) -> None:
        scope: Scope | None = self.outer
        # Save the real calls so far, since what middleware does next may depend on their results.
        while scope:
            if scope.step and scope.step.calls:
                await self._save(scope.step.calls.take_unsaved())
            scope = scope.parent
        await self._write(lambda log: log.confirm())
        self.begun, self._started = True, time.time()

    async def _do(self) -> T:
        if self.journal:
            self._track(self.journal)
        rejection = None
        try:
            try:
                with self.scope:
                    result = await self._work()
            except BaseException as error:
                result = self.work.recover(error, self)
            await self._conclude()
        except BaseException as error:
            await self._fail(error)
            raise
        finally:
            if self.journal:
                self.journal.running.pop(self.key, None)
        self.branch.end = "returned"  # Even if a failure inside it became its result.
        try:
            self.work.validate(result, self)
        except Exception as error:
            rejection, self.error = error, describe(error)
        await self._succeed(result, rejection)
        self.work.report(result, self)
        if rejection:
            raise rejection
        return result

    async def _work(self) -> T:
        try:
            return await self.work.run(self)
        except BaseException as error:
            if not (self._blocking or isinstance(error, Paused)):
                await self.scope.stop_jobs()
            raise

    def _track(self, journal: Journal) -> None:
        def describe_it() -> Entry:
            error = f"It is being tried again, after {self.error}" if self.error else None
            return self._entry(self._traced("running", error or "It has not finished."))

        journal.running[self.key] = describe_it

    async def _conclude(self) -> None:
        """Before the step is recorded, check that it has accounted for all its nested records."""
        if (journal := self.journal) and journal.unmatched and not self.is_rehearsal:
            # The code may no longer need to ask a question, for example if the order has since been
            # cancelled.
            unasked = [k for k in journal.unmatched_inside(self.key) if journal.is_question(k)]
            if unasked and not self.work.transparent:
                await self._withdraw(journal, unasked)
        if self.journal and (self.journal.unmatched or self.pauses):
            self._check_inside(self.journal)
        await self.begin()

    def _check_inside(self, journal: Journal) -> None:
        # A tool's own code may take another path, for example if its work is already done.
        strict = self.work.transparent and (self.kind == "tool" or journal.is_replay)
        left = journal.unmatched_inside(self.key)
        missed = [key for key in left if strict and not keys.is_from_middleware(key, self.key)]
        if not self.is_rehearsal:
            missed += filter(journal.is_pause, left)
            missed += [keys.pause(self.key, id) for id, p in self.pauses.items() if p.is_open]
        if missed:
            self.branch.stop_run(diverged(f"{self.label} ended without {journal.label(missed[0])}"))
        if not self.is_rehearsal:
            journal.match(left)

    async def _succeed(self, result: T, rejection: Exception | None) -> None:
        traced = self._traced("done" if self.error is None else "failed", self.error)
        self.outer.record(traced)
        for made in self.work.by_products(result, traced):
            self.outer.record(made)
        if journal := self.journal:
            value, content = self.work.encode(result)
            entry = self._entry(traced, {"value": value}, [content] if content else [])
            if self.work.attachment is not None:
                entry = attrs.evolve(entry, attachment=self.work.attachment)
            if rejection:
                self._note_failure(journal, entry, rejection, forget_inside=True)
            else:  # A failure may be forgotten, and its chunks with it.
                journal.chunks.update({chunk._digest: chunk for chunk in entry.chunks})
            await self._append(journal, entry, self.calls.stored() if self.calls else ())

    async def _fail(self, error: BaseException) -> None:
        paused, cancelled = isinstance(error, Paused), not isinstance(error, Exception)
        status: StepStatus = "waiting" if paused else "interrupted" if cancelled else "failed"
        if paused or self.kind != "tool" or self.error is None:
            self.error = "It waits for a person." if paused else describe(error)
        traced = self._traced(status, self.error)
        if self.begun or self.scope.steps:
            self.outer.record(traced)
        if (journal := self.journal) is None or self.is_rehearsal:
            return
        if (gate := self.branch.run.gate) and gate.is_closed:
            return
        if self.begun or not (self.earlier or isinstance(self.branch.run.stop, DivergedError)):
            journal.unfinished[self.key] = self._entry(traced)
        if self.calls and not isinstance(self.branch.run.stop, StoreError):
            await self._save(*self.calls.on_failure(error))
        if isinstance(error, Exception) and (outcome := self._failure(error)):
            session = partial_session(error) if self.kind == "step" else None
            held, chunks = ({}, ()) if session is None else session_to_entry(session)
            self._note_failure(journal, entry := self._entry(traced, outcome | held, chunks), error)
            journal.match(journal.unmatched_inside(self.key))
            await self._append(journal, entry)
            return
        if paused:
            journal.match(journal.unmatched_inside(self.key))

    def _failure(self, error: Exception) -> dict[str, Any] | None:
        """The outcome to record, if the error is the step's own and `forward` can catch it."""
        # A bad setting may be fixed before the resume.
        if not self.begun or isinstance(error, ConfigError):
            return None
        if (halt := self.branch.halted) is None:
            return {"error": error_to_json(error)}
        owner = next((b for b in self.branch.lineage() if halt in b.contained), None)
        if owner is None or owner.parent is None:
            return None
        return {"error": error_to_json(halt), "ends": owner.key}

    def _note_failure(
        self, journal: Journal, entry: Entry, error: Exception, *, forget_inside: bool = False
    ) -> None:
        branch = self.branch.parent or self.branch
        progress = branch.progress()
        failure = Failure(entry, error, forget_inside, lambda: branch.progress() != progress)
        journal.failures.append(failure)

    # Pauses

    def _check_pauses(self) -> None:
        """Check that a question's pauses are questions, and any other step's are approvals."""
        for pause in list(self.pauses.values()):
            if pause.is_question != (self.kind == "question"):
                if pause.is_open:
                    self.branch.stop_run(diverged(f"{self.label} stands where {pause.label} was"))
                del self.pauses[pause.id]

    def reach_pauses(self) -> None:
        """Mark this step's pauses as reached."""
        if self.journal:
            self.journal.match(keys.pause(self.key, id) for id in self.pauses)

    async def save_pauses(self, *pauses: Pause) -> None:
        self.pauses |= {pause.id: pause for pause in pauses}
        if self.journal:
            self.journal.pauses[self.key] = self.pauses
            await self._write(lambda log: log.save(pauses))

    async def abandon_inside(self) -> None:
        """After a denial, stop expecting the nested steps that the call had begun."""
        if (journal := self.journal) and (left := journal.unmatched_inside(self.branch.key)):
            await self._withdraw(
                journal, [k for k in left if not keys.is_from_middleware(k, self.key)]
            )

    async def _withdraw(self, journal: Journal, abandoned: Sequence[str]) -> None:
        if withdrawn := journal.withdraw(abandoned):
            await self._write(lambda log: log.save(withdrawn))

    # Plumbing

    def _traced(self, status: StepStatus, error: str | None) -> Step:
        seconds = 0.0 if status == "running" else max(time.time() - self._started, 0.0)
        where = self.outer.path, self.outer.id, self._started, seconds
        if error and status in ("failed", "interrupted"):
            error = masked(error, self.scope.known_providers())
        facts = self.usage, error, FrozenDict(self.detail)
        return Step(
            self.kind, self.title, *where, *facts, id=self.id, status=status, retries=self.retries
        )

    def _entry(
        self, traced: Step, outcome: dict[str, Any] | None = None, content: Sequence[Chunk] = ()
    ) -> Entry:
        data: dict[str, Any] = {
            "name": self.name,
            "input": self.input.hash,
            "step": step_to_json(traced),
        }
        data |= {"outdates": self.outdates} if self.outdates else {}
        if self.earlier and (wasted := wasted_so_far(self.earlier)):
            data["wasted"] = [attrs.asdict(usage) for usage in wasted]
        data |= {"model": self.input.model} if outcome and self.input.model else {}
        chunks = list(content)
        if outcome and "error" in outcome and self.scope.in_tool:
            safe = masked_json(outcome["error"], self.scope.known_providers())
            outcome = outcome | {"error": safe}
        for name, chunk in (("last", self.input.last), ("prompt", self.input.prompt)):
            if outcome and chunk is not None and self.journal:
                data[name] = chunk._digest
                chunks += [] if chunk._digest in self.journal.chunks else [chunk]
        return Entry(self.key, data | (outcome or {}), tuple(chunks))

    async def _append(self, journal: Journal, entry: Entry, replaced: Sequence[str] = ()) -> None:
        journal.unfinished.pop(self.key, None)
        journal.running.pop(self.key, None)
        journal.written.append(self.key)
        await self._save([entry], replaced)

    async def _save(self, entries: Sequence[Entry], replaced: Sequence[str] = ()) -> None:
        if entries or replaced:
            await self._write(lambda log: log.append(entries, replaced))

    async def _write(self, change: Callable[[Log], Future[Any] | None]) -> None:
        """Write to the journal. A cancellation waits for the write, so finished work is kept."""
        try:
            if self.journal and self.journal.log and (written := change(self.journal.log)):
                if not self._blocking:
                    await settled(written)
                written.result()
        except StoreError as error:
            self.branch.stop_run(error)

    async def _poll(self, ready: Callable[[], bool]) -> None:
        """Wait for other branches, which may be on any thread or event loop."""
        seconds, check_cancel = _FIRST_POLL, cancel_check()
        while not ready():
            if self._blocking:
                time.sleep(seconds)
                check_cancel()
            else:
                await asyncio.sleep(seconds)
            seconds = min(seconds * 2, _LAST_POLL)
