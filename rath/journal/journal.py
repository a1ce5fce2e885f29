"""`Journal`: what a run's earlier attempts recorded, and where this attempt records its steps."""

from __future__ import annotations

import bisect
import difflib
import math
import threading
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future
from typing import Any, Protocol

import attrs

from rath.errors import DivergedError
from rath.journal import keys
from rath.journal.entry import Entry, Pause, StepInput
from rath.session.chunk import Chunk

_MAX_DIFF_CHARS = 4000
# An entry's data without its outcome.
_IDENTITY = ("name", "input", "step", "outdates", "wasted")


class Log(Protocol):
    """Durable storage for one attempt.

    No method blocks. Each returns a future, which may fail with `StoreError`.
    """

    def append(self, entries: Sequence[Entry], replaced: Sequence[str] = ()) -> Future[Any]:
        """Add the entries, and delete those whose keys are in `replaced`."""

    def save(self, pauses: Sequence[Pause]) -> Future[Any]:
        """Add the pauses, or change their states."""

    def confirm(self) -> Future[Any] | None:
        """Check that this attempt still owns the run. `None` means that no check is needed."""


@attrs.frozen
class Failure:
    """A recorded step that raised. A resume retries it, unless the run `went_on` past it.

    Attributes:
        with_inside: Whether to redo its nested steps too, because they led to an unusable result.
    """

    entry: Entry
    error: Exception
    with_inside: bool
    went_on: Callable[[], bool]


class Journal:
    """The records of one run. With no `log`, nothing can be written to it.

    Attributes:
        nonce: A value unique to this run, which goes into its ids and idempotency keys.
        seconds: How long the earlier attempts ran.
        is_replay: Whether this is a test's replay, in which every step must already be recorded
            with the same prompt.
        unfinished: The steps that failed, waited or were cut off, and have no entry.
        lost_a_failure: Whether an earlier attempt failed without recording which step failed.
        written: The keys of the entries that this attempt has added.
        running: A description of each step that is under way.
        outdated: The keys of entries that came after a failure which has since been retried. Such
            an entry is reused if the same step comes again, and is otherwise replaced.
        unmatched: The keys of the entries and open pauses that the code has not reached yet, each
            with its position in the order of writing.
    """

    def __init__(
        self,
        entries: Iterable[Entry],
        log: Log | None = None,
        *,
        nonce: str = "",
        pauses: Iterable[Pause] = (),
        unfinished: Iterable[Entry] = (),
        lost_a_failure: bool = False,
        seconds: float = 0.0,
        is_replay: bool = False,
    ) -> None:
        self.log, self.nonce, self.seconds, self.is_replay = log, nonce, seconds, is_replay
        self.entries = {entry.key: entry for entry in entries}
        self.chunks = {c._digest: c for entry in self.entries.values() for c in entry.chunks}
        self.unfinished = {entry.key: entry for entry in unfinished}
        self.lost_a_failure = lost_a_failure
        self.running: dict[str, Callable[[], Entry]] = {}
        self.written: list[str] = []
        self.failures: list[Failure] = []
        self.lock = threading.RLock()
        self.pauses: dict[str, dict[str, Pause]] = {}
        self._open_pauses: dict[str, Pause] = {}
        for pause in pauses:
            if pause.key and self.entries.keys().isdisjoint(
                [pause.key, *keys.ancestors(pause.key)]
            ):
                self.pauses.setdefault(pause.key, {})[pause.id] = pause
                if pause.is_open:
                    self._open_pauses[keys.pause(pause.key, pause.id)] = pause
        self._places = {key: at for at, key in enumerate([*self.entries, *self._open_pauses])}
        self.outdated = {
            key
            for retry in (*self.entries.values(), *self.unfinished.values())
            for key in retry.data.get("outdates", ())
            if key in self.entries and self._places[key] < self._places.get(retry.key, math.inf)
        }
        self.unmatched = {
            key: at
            for key, at in self._places.items()
            if not keys.is_real_call(key) and key not in self.outdated
        }
        self._keys = sorted(self._places)

    def _keys_inside(self, key: str) -> list[str]:
        if not self._keys:  # A first attempt.
            return []
        first, last = (bisect.bisect_left(self._keys, key + end) for end in "/0")
        return sorted(self._keys[first:last], key=self._places.__getitem__)

    def inside(self, key: str) -> list[Entry]:
        """The entries that earlier attempts made inside a step or a branch, oldest first."""
        return [self.entries[inner] for inner in self._keys_inside(key) if inner in self.entries]

    def unmatched_inside(self, key: str) -> list[str]:
        return [inner for inner in self._keys_inside(key) if inner in self.unmatched]

    def is_pause(self, key: str) -> bool:
        return key in self._open_pauses

    def is_question(self, key: str) -> bool:
        return key in self._open_pauses and self._open_pauses[key].is_question

    def match(self, matched: Iterable[str]) -> None:
        """Mark these records as reached, or as no longer expected."""
        with self.lock:
            for key in matched:
                self.unmatched.pop(key, None)

    def withdraw(self, abandoned: Sequence[str]) -> list[Pause]:
        """Stop expecting these records. Return the pauses among them, marked as withdrawn."""
        self.match(abandoned)
        asked = filter(None, map(self._open_pauses.get, abandoned))
        withdrawn = [attrs.evolve(pause, state="withdrawn") for pause in asked]
        for pause in withdrawn:
            self.pauses[pause.key][pause.id] = pause
        return withdrawn

    def is_first(self, key: str) -> bool:
        """Whether everything that was written before this entry has been reached."""
        with self.lock:
            return next(iter(self.unmatched.values()), len(self._places)) >= self._places[key]

    def evict(self, key: str, label: str, input: StepInput) -> list[str]:
        """Drop outdated entries that another step left at this key, and return their keys."""
        entry = self.entries.get(key)
        if entry and (entry.label, entry.data["input"]) == (label, input.hash):
            return []
        there = [key, *self._keys_inside(key), *self._keys_inside(key + "w")]
        evicted = [each for each in there if each in self.outdated]
        for each in evicted:
            self.outdated.discard(each)
            self.entries.pop(each, None)
        return evicted

    def find(self, key: str, label: str, input: StepInput) -> Entry | None:
        """The entry of the step with this key, if it has one.

        Raises:
            DivergedError: Something else was recorded in its place.
        """
        entry = self.entries.get(key) or next(iter(self.inside(key + "w")), None)
        if entry is None:
            return None
        if entry.key != key or entry.label != label:
            raise diverged(f"{label} stands where {entry.label} was recorded")
        if entry.data["input"] != input.hash:
            shown = self._difference(entry.data.get("last"), input.last)
            if self.is_replay and not shown:
                shown = (
                    " If the run was a later turn of a conversation, its input has the earlier "
                    "turns too. Use the session that `with replay(...) as input` gives."
                )
            raise diverged(f"{label} has another input", shown)
        if self.is_replay and input.prompt and entry.data.get("prompt") != input.prompt._digest:
            shown = self._difference(entry.data.get("prompt"), input.prompt)
            raise diverged(f"{label} has other instructions or tools", shown)
        if (
            self.is_replay
            and input.model
            and (was := entry.data.get("model", input.model)) != input.model
        ):
            raise diverged(f"{label} is for the model {input.model!r}, and was for {was!r}")
        return entry

    def not_recorded(self, label: str, input: StepInput) -> DivergedError:
        """The error for a step that a replay has no entry for."""
        if not self.unmatched:
            return diverged(f"{label} is new, or the recorded run had not finished")
        others = (self.entries[key] for key in list(self.unmatched))
        like = next((other.data for other in others if other.label == label), {})
        shown = self._difference(like.get("last"), input.last)
        return diverged(f"{label} was not recorded with this input", shown)

    def label(self, key: str) -> str:
        """What an entry or an open pause is, for a message."""
        if pause := self._open_pauses.get(key):
            return pause.label
        return self.entries[key].label

    def unused_grant(self) -> Pause | None:
        pauses = (pause for of_step in self.pauses.values() for pause in of_step.values())
        return next((pause for pause in pauses if pause.state == "granted"), None)

    def _difference(self, recorded: str | None, now: Chunk | None) -> str:
        """A diff between a chunk and the recorded chunk that has this digest."""
        before = self.chunks.get(recorded or "")
        if before is None or now is None or before.text == now.text:
            return ""
        texts = before.text.splitlines(), now.text.splitlines()
        lines = difflib.unified_diff(*texts, "recorded", "now", lineterm="", n=2)
        return "\n" + "\n".join(lines)[:_MAX_DIFF_CHARS]

    def uncaught(self, final: BaseException) -> list[Failure]:
        """The failures that the run did not recover from, which a resume must retry."""

        def ended_it(error: Exception) -> bool:
            grouped = isinstance(final, BaseExceptionGroup) and final.subgroup(lambda e: e is error)
            return error is final or bool(grouped)

        # Leave the journal as it is, for the old code to resume.
        if isinstance(final, DivergedError):
            return []
        return [f for f in self.failures if ended_it(f.error) or not f.went_on()]

    def keys_of(self, failures: Sequence[Failure]) -> list[str]:
        """The entries to delete so that a resume tries these steps again."""
        found = {failure.entry.key for failure in failures}
        whole = {failure.entry.key for failure in failures if failure.with_inside}
        inner = (key for key in (*self.entries, *self.written) if whole & {*keys.ancestors(key)})
        return [*found, *(inner if whole else ())]

    def unfinished_now(self, forgotten: Iterable[Failure] = ()) -> list[Entry]:
        """The steps that have no entry, including the running ones and those in `forgotten`."""
        found = dict(self.unfinished)
        found |= {key: describe() for key, describe in list(self.running.items())}
        for entry in (failure.entry for failure in forgotten):
            facts = {name: entry.data[name] for name in _IDENTITY if name in entry.data}
            found[entry.key] = Entry(entry.key, facts)
        return list(found.values())


def diverged(how: str, difference: str = "") -> DivergedError:
    return DivergedError(f"The run differs from its record: {how}.{difference}")
