"""A step: work that goes into the trace, and that a journal answers the second time."""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import Any, NamedTuple

from rath._base.jsonvalue import FrozenDict
from rath.errors import ConfigError
from rath.llm.usage import Usage
from rath.session.branch import Branch
from rath.session.chunk import Chunk
from rath.session.entry import Entry, error_from_json, error_to_json, step_to_json, steps_of
from rath.session.journal import Journal, Log, diverge, label
from rath.session.scope import Scope, describe
from rath.session.session import Session
from rath.session.trace import Step, StepKind


class Asked(NamedTuple):
    """What a step is asked to do.

    Attributes:
        input: A hash of its session or its arguments.
        last: The end of that input, to show how it differs.
        prompt: Its instructions and tools, which only a replay compares.
    """

    input: str
    last: Chunk | None = None
    prompt: Chunk | None = None


# A step's JSON value, and the chunk that holds its content.
Saved = tuple[Any, Chunk | None]


class Doing:
    """One step, which takes its place in the order of its branch when it is made.

    Attributes:
        scope: For the work inside it.
        entry: What the journal has in its place, not yet compared with it.
        shown: Whether to send events. A resumed run does not repeat what an earlier attempt sent.
    """

    def __init__(self, outer: Scope, kind: StepKind, name: str, asked: Callable[[], Asked]) -> None:
        self._branch = branch = outer.branch.here()
        self._journal = branch.run.journal
        self._asked = what = asked() if self._journal else Asked("")
        self._key = branch.claim(lambda: (name, what.input))
        self._outer, self._kind, self._name = outer, kind, name
        self.scope = Scope(outer, Branch(branch.run, branch, self._key))
        self.entry = self._journal.entries.get(self._key) if self._journal else None
        self.shown = True
        self._started = time.time()

    def recorded(self, *, look_inside: bool = False) -> Entry | None:
        """Its entry, if it has been done. A recorded failure is raised again.

        With `look_inside`, a replay does the step again, so as to compare the steps inside it.
        """
        self._started = time.time()
        if (journal := self._journal) is None or (entry := self._matching(journal)) is None:
            return None
        if look_inside and journal.is_replay and journal.inside(self._key):
            del journal.unused[self._key]
            return None
        self.shown = journal.is_replay
        for step in (step for taken in journal.take(self._key) for step in steps_of(taken)):
            self._outer.record(step)
        if "error" in entry.data:
            journal.failed(self._key, error := error_from_json(entry.data["error"]), self._branch)
            raise error
        return entry

    def _matching(self, journal: Journal) -> Entry | None:
        now, asked = f"the {self._kind} {self._name!r}", self._asked
        entry = self.entry or next(iter(journal.inside(self._key + "w")), None)
        if entry is None:
            if not journal.is_replay:
                journal.write_now(self._branch, lambda log: log.confirm())
                return None
            if not journal.unused:
                diverge(self._branch, f"{now} is new, or the recorded run had not finished")
            others = (journal.entries[key] for key in journal.unused)
            like = next((other.data for other in others if label(other) == now), {})
            shown = journal.difference(like.get("last"), asked.last)
            diverge(self._branch, f"{now} was not recorded with this input", shown)
        if entry.key != self._key or label(entry) != now:
            diverge(self._branch, f"{now} stands where {label(entry)} was recorded")
        if entry.data["input"] != asked.input:
            shown = journal.difference(entry.data.get("last"), asked.last)
            diverge(self._branch, f"{now} has another input", shown)
        if journal.is_replay and asked.prompt and entry.data.get("prompt") != asked.prompt._digest:
            shown = journal.difference(entry.data.get("prompt"), asked.prompt)
            diverge(self._branch, f"{now} has other instructions or tools", shown)
        return entry

    def trace(
        self, name: str, usage: Usage | None, error: str | None = None, **detail: Any
    ) -> Step:
        """Put it in the trace, as ending now."""
        scope, seconds = self._outer, max(time.time() - self._started, 0.0)
        facts = FrozenDict(detail)
        step = Step(
            self._kind, name, scope.path, scope.id, self._started, seconds, usage, error, facts
        )
        scope.record(step)
        return step

    @property
    def inner_usage(self) -> Usage | None:
        return self.scope.trace.usage if self.scope.steps else None

    async def save(self, step: Step, outcome: Callable[[], Saved] | BaseException) -> None:
        """Write how it ended to the journal, if there is one, before the run goes on."""
        if self._journal and (change := self._change(self._journal, step, outcome)):
            await self._journal.write(self._branch, change)

    def save_now(self, step: Step, outcome: Callable[[], Saved] | BaseException) -> None:
        if self._journal and (change := self._change(self._journal, step, outcome)):
            self._journal.write_now(self._branch, change)

    async def fail(self, name: str, error: BaseException) -> None:
        await self.save(self.trace(name, self.inner_usage, describe(error)), error)

    def _change(
        self, journal: Journal, step: Step, outcome: Callable[[], Saved] | BaseException
    ) -> Callable[[Log], object] | None:
        # A cancel, a sticky error and a bad setting say nothing of how the step itself ends.
        interrupted = isinstance(outcome, BaseException) and not isinstance(outcome, Exception)
        unended = interrupted or self.scope.branch.halted or isinstance(outcome, ConfigError)
        if unended or journal.is_replay:
            return None
        data = {"name": self._name, "input": self._asked.input, "step": step_to_json(step)}
        chunks = []
        if isinstance(outcome, Exception):
            data["error"] = error_to_json(outcome)
            journal.failed(self._key, outcome, self._branch)
        elif callable(outcome):
            data["value"], content = outcome()
            chunks += [content] if content else []
            self.scope.branch.returned = True  # Also where a failure inside became its result.
        for name, chunk in (("last", self._asked.last), ("prompt", self._asked.prompt)):
            if chunk is not None:
                data[name] = chunk._digest
                chunks += [] if chunk._digest in journal.chunks else [chunk]
        if "error" not in data:  # A failure may be forgotten, and its chunks with it.
            journal.chunks.update({chunk._digest: chunk for chunk in chunks})
        entry = Entry(self._key, data, tuple(chunks))
        return lambda log: log.append(entry)


def about(session: Session) -> Asked:
    """A step's input, when that is a session."""
    return Asked(session.id, next(reversed(session.chunk_table), None))


def last_step_is_shown(scope: Scope) -> bool:
    """`Doing.shown` of the step that was just taken."""
    branch = scope.branch.here()
    journal = branch.run.journal
    return not journal or journal.is_replay or branch.last_key not in journal.entries


def blame_last_step(scope: Scope, error: Exception) -> None:
    """The step went through, but its result is unusable. A resume is to do it again."""
    branch = scope.branch.here()
    if journal := branch.run.journal:
        key = branch.last_key
        for blamed in (key, f"{key}/1", f"{key}/2"):  # A decision holds up to two requests.
            journal.failed(blamed, error, branch)
