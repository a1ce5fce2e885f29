"""Where a step stands in a run, in a way that is the same each time the run's code runs."""

from __future__ import annotations

import asyncio
import threading
from collections import Counter
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from rath._base.jsonvalue import digest
from rath._base.loops import running_loop
from rath._base.threads import strand
from rath.errors import ApprovalRequired

if TYPE_CHECKING:
    from rath.session.approval import Approval
    from rath.session.journal import Journal
    from rath.session.scope import Scope

# Gives a step's name and a hash of its input. It is called only where they are needed.
Identity = Callable[[], tuple[str, str]]


class RunState:
    """What all the branches of one run share.

    Attributes:
        stop: The error after which no step may begin.
        approvals: What the run waits for.
        open: Its scopes that have been entered and not left.
        tasks: The tasks that user code started and that have called rath, with their branches.
    """

    def __init__(self, journal: Journal | None = None) -> None:
        self.journal = journal
        self.lock = threading.Lock()
        self.stop: Exception | None = None
        self.approvals: list[Approval] = []
        self.open: set[Scope] = set()
        self.tasks: dict[asyncio.Task[Any], Branch] = {}


class Branch:
    """Steps that happen one after another. A step's key is its branch's key and its ordinal.

    rath reserves a key for each branch that it starts. A task or thread that user code starts is
    named by its first step, because the order in which those start is not repeatable.

    Attributes:
        halt: A sticky error that came through here. The branch begins no further step.
        returned: Its scope was left without an error, or its step was recorded with a result.
    """

    def __init__(self, run: RunState, parent: Branch | None = None, key: str | None = "") -> None:
        self.run, self.parent, self.key = run, parent, key
        self.count = 0
        self.returned = False
        self._task: asyncio.Task[Any] | None = None
        self.strand: object = None
        self.halt: Exception | None = None
        self._halt_beside: Exception | None = None
        self._started_by_user = key is None
        self._spawned: dict[object, Branch] = {}
        self._equals: Counter[str] | None = None

    def here(self) -> Branch:
        """This branch, or the one for the caller if user code has started a task or a thread."""
        if self.strand is None or (token := strand()) is self.strand:
            return self
        if token not in self._spawned:
            self._spawned[token] = branch = Branch(self.run, self, None)
            branch.halt = self.halt
            if running_loop() and (task := asyncio.current_task()):
                branch._task = task
                self.run.tasks[task] = branch
                task.add_done_callback(lambda _: self.run.tasks.pop(task, None))
        return self._spawned[token]

    def holds(self, other: Branch | None) -> bool:
        """Whether `other` is this branch, or one inside it."""
        while other and other is not self:
            other = other.parent
        return other is self

    @property
    def halted(self) -> Exception | None:
        """The sticky error of this branch, or of a task or thread that it started."""
        return self.halt or self._halt_beside

    def halt_with(self, error: Exception) -> None:
        """Mark the branch. A wait gives way to any other sticky error."""
        if self.halt is None or isinstance(self.halt, ApprovalRequired):
            self.halt = error
        if self._started_by_user and self.parent:
            self.parent._halt_beside = self.halt

    def claim(self, identity: Identity) -> str:
        """The key of the next step. Raises the error that has stopped the branch, if one has."""
        if error := self.run.stop or self.halted:
            self.halt_with(error)
            raise error
        if self.key is None and self.parent and self.run.journal:
            name = digest(identity())[:12]
            with self.run.lock:
                equals = self.parent._equals = self.parent._equals or Counter()
                equals[name] += 1
                self.key = f"{self.parent.key}/{name}.{equals[name]}"
        self.count += 1
        return self.last_key

    @property
    def last_key(self) -> str:
        return f"{self.key}/{self.count}"

    def fork(self, identity: Identity) -> Branch:
        """A branch for a workflow, in the place of the next step."""
        key = self.claim(identity)
        if self.run.journal:
            self.run.journal.expect_workflow(self, key, identity)
        return Branch(self.run, self, f"{key}w")

    def progress(self) -> list[int]:
        """How far it, and each branch that it is part of, have got. Returning counts as a step."""
        counts = []
        branch: Branch | None = self
        while branch:
            task = branch._task
            ended_well = task and task.done() and not task.cancelled() and not task.exception()
            counts.append(branch.count + bool(branch.returned or ended_well))
            branch = branch.parent
        return counts
