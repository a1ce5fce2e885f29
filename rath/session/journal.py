"""What earlier attempts of a run did, and where this attempt writes what it does."""

from __future__ import annotations

import bisect
import difflib
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, NoReturn, Protocol

from rath._base.threads import in_thread, uninterrupted
from rath.errors import DivergedError, StoreError
from rath.session.branch import Branch, Identity
from rath.session.chunk import Chunk
from rath.session.entry import Entry

if TYPE_CHECKING:
    from rath.session.approval import Approval

_MAX_DIFF_CHARS = 4000


class Log(Protocol):
    """Durable storage for one attempt. Each method blocks, and may raise `StoreError`."""

    def append(self, entry: Entry) -> object: ...
    def ask(self, approval: Approval) -> object: ...
    def use(self, approval_id: str) -> object: ...
    def confirm(self) -> object: ...


class Journal:
    """Without a `log` it is a replay: every step must be in it, with the same prompt.

    Attributes:
        nonce: Tells this run from any other, in ids and idempotency keys.
        approvals: The state of each approval, and the reason if it was denied.
        seconds: How long the earlier attempts ran.
    """

    def __init__(
        self,
        entries: Iterable[Entry],
        log: Log | None = None,
        *,
        nonce: str = "",
        approvals: Mapping[str, tuple[str, str | None]] | None = None,
        seconds: float = 0.0,
    ) -> None:
        self.log, self.nonce, self.approvals, self.seconds = log, nonce, approvals or {}, seconds
        self.is_replay = log is None
        self.entries = {entry.key: entry for entry in entries}
        self.unused = {key: at for at, key in enumerate(self.entries)}
        self.chunks = {c._digest: c for entry in self.entries.values() for c in entry.chunks}
        self._keys = sorted(self.entries)
        self._failures: list[tuple[str, Exception, Branch, list[int]]] = []

    def inside(self, key: str) -> list[Entry]:
        """The entries that were made inside a step or a branch."""
        first = bisect.bisect_left(self._keys, key + "/")
        return [
            self.entries[k] for k in self._keys[first : bisect.bisect_left(self._keys, key + "0")]
        ]

    def take(self, key: str) -> list[Entry]:
        """A step's entry after those inside it, in the order in which they were written."""
        inner = sorted(self.inside(key), key=lambda entry: self.unused.get(entry.key, 0))
        taken = [*inner, self.entries[key]]
        for entry in taken:
            self.unused.pop(entry.key, None)
        return taken

    def expect_workflow(self, branch: Branch, key: str, identity: Identity) -> None:
        if entry := self.entries.get(key):
            diverge(
                branch, f"the workflow {identity()[0]!r} stands where {label(entry)} was recorded"
            )

    def check_used(self, branch: Branch) -> None:
        if self.is_replay and self.unused and branch.run.stop is None:
            diverge(branch, f"it ended without {label(self.entries[next(iter(self.unused))])}")

    def difference(self, recorded: str | None, now: Chunk | None) -> str:
        """How a chunk differs from the recorded one with that digest."""
        before = self.chunks.get(recorded or "")
        if before is None or now is None or before.text == now.text:
            return ""
        texts = before.text.splitlines(), now.text.splitlines()
        lines = difflib.unified_diff(*texts, "recorded", "now", lineterm="", n=2)
        return "\n" + "\n".join(lines)[:_MAX_DIFF_CHARS]

    def write_now(self, branch: Branch, change: Callable[[Log], object]) -> None:
        """Write to the log. A failure stops the whole run."""
        try:
            if self.log is not None:
                change(self.log)
        except StoreError as error:
            stop(branch, error)

    async def write(self, branch: Branch, change: Callable[[Log], object]) -> None:
        """`write_now` off the event loop. A cancel waits for it, so finished work is not lost."""
        await uninterrupted(in_thread(lambda: self.write_now(branch, change)))

    def failed(self, key: str, error: Exception, branch: Branch) -> None:
        self._failures.append((key, error, branch, branch.progress()))

    def uncaught(self, final: BaseException | None) -> list[str]:
        """The keys of the failures that the run did not go on from. They are to be tried again."""

        def ended_it(error: Exception) -> bool:
            grouped = isinstance(final, BaseExceptionGroup) and final.subgroup(lambda e: e is error)
            return error is final or bool(grouped)

        return [
            key
            for key, error, branch, progress in self._failures
            if ended_it(error) or branch.progress() == progress
        ]


def label(entry: Entry) -> str:
    return f"the {entry.data['step']['kind']} {entry.data['name']!r}"


def stop(branch: Branch, error: Exception) -> NoReturn:
    branch.run.stop = branch.run.stop or error
    branch.halt_with(error)
    raise error


def diverge(branch: Branch, how: str, difference: str = "") -> NoReturn:
    stop(branch, DivergedError(f"The run differs from its record: {how}.{difference}"))
