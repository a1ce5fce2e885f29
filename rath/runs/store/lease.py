"""The lease under which one attempt writes to its run."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import attrs
import sqlalchemy as sa

from rath._base.jsonvalue import dumps, loads
from rath.errors import StoreError
from rath.journal.entry import OPEN_STATES, Entry, Pause
from rath.journal.journal import Failure, Journal
from rath.runs.records import LeaseLost, Run, RunRow, Status
from rath.runs.store.chains import Chain, batches, begins_with, hashed, release
from rath.runs.store.heartbeat import renew
from rath.runs.store.route_rows import record_route
from rath.runs.store.rows import (
    change_run,
    checksum_of,
    is_approval,
    read_journal,
    reread_run,
    run_record,
)
from rath.runs.store.schema import approvals, entries, runs
from rath.runs.store.statements import Lookup, insert_new
from rath.runs.store.stored_run import whole_run
from rath.session.session import Session

if TYPE_CHECKING:
    from rath.runs.store.run_rows import RunRows

_HELD = sa.and_(
    runs.c.seq == sa.bindparam("run"),
    runs.c.fence == sa.bindparam("held"),
    runs.c.leased_until.is_not(None),
)

# Locking the row keeps a takeover from coming between this check and the write.
_STATUS_IF_HELD = Lookup(sa.select(runs.c.status).where(_HELD).with_for_update())


class Lease:
    """One attempt's right to write to its run. Once that is lost, writes raise `LeaseLost`.

    A write returns at once, with a future that is set when it is durable.

    Attributes:
        info: The run as it was when it was claimed.
        run: The run's row number.
        fence: The number of this attempt, which serves as a fencing token.
        seconds: How long it lasts after each renewal.
        renewed: When it was last renewed, by `time.monotonic`.
        crashes: How many attempts have died since the run last recorded a step.
        shown: The unfinished steps as they were last stored, at the time `shown_at`.
        is_new: Whether the run was created with this lease, so that `begin` need not read anything.
    """

    def __init__(
        self, rows: RunRows, row: Any, seconds: float, asked: float, new_with: Session | None = None
    ) -> None:
        self.info, self.seconds, self.renewed = run_record(RunRow, row), seconds, asked
        self.run: int = row.seq
        self.fence: int = row.fence
        self.crashes: int = row.crashes
        self.shown: object = row.unfinished
        self.shown_at, self.is_new = asked, new_with is not None
        self._heartbeat, self._database, self._writer = rows.heartbeat, rows.database, rows.writer
        self._row, self._input = row, new_with
        self._journal: Journal | None = None
        self._entries: dict[str, Entry] = {}
        self._done: tuple[Any, Session] | None = None

    def _check(self, connection: sa.Connection, *, even_if_cancelled: bool = False) -> str:
        status = _STATUS_IF_HELD(connection, run=self.run, held=self.fence)
        if status is None:
            raise LeaseLost(f"This attempt no longer holds the run {self.info.id!r}.")
        if status == "cancelled" and not even_if_cancelled:
            raise LeaseLost(f"The run {self.info.id!r} was cancelled.")
        return status

    @contextmanager
    def kept(self, on_lost: Callable[[], object]) -> Iterator[None]:
        """Renew the lease during the block. `on_lost` is called on another thread."""
        with self._writer.expecting(), self._heartbeat.keeping(self, on_lost):
            yield

    def begin(self, input: Session | None = None) -> tuple[Session, Journal]:
        """The run's input, unless the caller has it, and a journal that writes under this lease."""
        if self._input is not None:
            input, journal = self._input, Journal((), self, nonce=self.info.nonce)
        else:
            input, journal = read_journal(self._database, self._row, self, input)
        self._input, self._journal, self._entries = input, journal, dict(journal.entries)
        return input, journal

    def append(self, added: Sequence[Entry], replaced: Sequence[str] = ()) -> Future[None]:
        """Append entries. Repeating one does nothing, but a different one with its key fails."""

        def write(connection: sa.Connection) -> None:
            self._check(connection)
            for entry in added:
                self._insert(connection, entry)
            if replaced and any(unused := self._delete(connection, replaced)):
                release(connection, unused)
            # A resume needs to know that the run continued past an unfinished step.
            values = self._unfinished() if self._journal and self._journal.unfinished else {}
            if values or self._row.crashes:
                self.crashes = 0
                change_run(connection, self.run, crashes=0, **values)

        return self._writer.submit(write, patient=True)

    def _insert(self, connection: sa.Connection, entry: Entry) -> None:
        chain, data = Chain(entry.chunks), dumps(entry.data)
        key = {"run": self.run, "key_digest": hashed(entry.key)}
        checksum = checksum_of(entry.key, data, chain.head)
        row = {"key": entry.key, "data": data, "head": chain.head, "checksum": checksum}
        if insert_new(connection, entries, key | row):
            chain.write(connection)
            if entry.attachment is not None:
                record_route(connection, self.run, entry)
        elif connection.scalar(sa.select(entries.c.checksum).filter_by(**key)) != checksum:
            raise StoreError(f"The run {self.info.id!r} already has a step {entry.key!r}.")
        self._entries[entry.key] = Entry(entry.key, loads(data), entry.chunks)

    def _delete(self, connection: sa.Connection, keys: Sequence[str]) -> list[str | None]:
        """Delete entries, and give the heads of their chunks."""
        heads: list[str | None] = []
        for batch in batches(map(hashed, keys)):
            these = (entries.c.run == self.run) & entries.c.key_digest.in_(batch)
            heads += connection.scalars(sa.select(entries.c.head).where(these))
            connection.execute(entries.delete().where(these))
        for key in keys:
            self._entries.pop(key, None)
        return heads

    def _steps_without_entry(self, forgotten: Sequence[Failure] = ()) -> dict[str, Any] | None:
        journal = self._journal
        if journal is None or (journal.lost_a_failure and journal.unmatched):
            return None
        return {entry.key: entry.data for entry in journal.unfinished_now(forgotten)}

    def _unfinished(self, forgotten: Sequence[Failure] = ()) -> dict[str, object]:
        """The new value of the `unfinished` column, or no values if it must not change."""
        self.shown = None
        steps = self._steps_without_entry(forgotten)
        return {} if steps is None else {"unfinished": steps}

    def steps_to_show(self) -> dict[str, Any] | None:
        """The unfinished steps, or `None` if the stored ones are up to date."""
        steps = self._steps_without_entry()
        return None if steps == self.shown else steps

    def save(self, pauses: Sequence[Pause]) -> Future[None]:
        """Add pauses, or change their states. Using a grant that is no longer valid fails."""
        tried = False

        def write(connection: sa.Connection) -> None:
            nonlocal tried
            self._check(connection)
            for pause in pauses:
                state = {"state": pause.state, "reason": pause.answer}
                row = {"run": self.run, "id": pause.id, "call": {**pause.data, "key": pause.key}}
                if insert_new(connection, approvals, row | state):
                    continue
                change = approvals.update().where(is_approval(self.run, pause.id))
                if pause.state == "pending":
                    if pause.answer is not None:  # Only the verdict that was refused is taken back.
                        again = {"state": "pending", "reason": None, "call": row["call"]}
                        refused = change.where(approvals.c.reason == pause.answer)
                        connection.execute(refused.values(again))
                    continue
                # A tool that pauses to ask a question returns its grant, for use on the resume.
                before: tuple[str, ...] = ("used",) if pause.state == "granted" else OPEN_STATES
                if tried or pause.is_question:  # An earlier try may have been committed.
                    before += (pause.state,)
                change = change.where(approvals.c.state.in_(before))
                if not connection.execute(change.values(state)).rowcount and pause.state == "used":
                    raise StoreError(f"The approval {pause.id!r} was denied, or was used.")
            change_run(connection, self.run, **self._unfinished())
            tried = True

        return self._writer.submit(write, patient=True)

    def confirm(self) -> Future[float] | None:
        """Check the lease before a step, if it may have expired while the process was frozen."""
        if time.monotonic() <= self.renewed + self.seconds:
            return None

        def write(connection: sa.Connection) -> float:
            asked = time.monotonic()
            self._check(connection)
            renew(connection, [self])
            return asked

        def note(written: Future[float]) -> None:
            if not written.exception():
                self.renewed = written.result()

        (written := self._writer.submit(write, patient=True)).add_done_callback(note)
        return written

    def finish(
        self,
        status: Status,
        session: Session | None,
        error: str | None,
        seconds: float,
        forgotten: Sequence[Failure] = (),
        failure: object = None,
        *,
        patient: bool = True,
    ) -> Future[RunRow]:
        """End the attempt, and delete the `forgotten` failures. A cancelled run stays so."""
        self.crashes, tried = 0, False
        ended: dict[str, object] = {"leased_until": None, "seconds": seconds, "crashes": 0}
        ended |= {"unfinished": {}} if status == "done" else self._unfinished(forgotten)

        def write(connection: sa.Connection) -> RunRow:
            nonlocal tried
            # An earlier try may have been committed.
            if tried and (row := reread_run(connection, self.run)).leased_until is None:
                return run_record(RunRow, row)
            values, chain = dict(ended), Chain(() if session is None else session.chunk_table)
            if self._check(connection, even_if_cancelled=True) != "cancelled":
                values |= {"status": status, "error": error, "failure": failure}
            unused: list[str | None] = []
            cut_short = status not in ("done", "waiting")
            if session is not None and not (cut_short and self._holds_more(connection, chain)):
                unused += {self._row.head} - {self._row.input_head, chain.head}
                values |= {"head": chain.head, "lineage": attrs.asdict(session.lineage)}
                chain.write(connection, after=self._row.input_head)
                self._database.recent.keep(self._row, session.chunk_table)
            if self._journal:
                unused += self._delete(connection, self._journal.keys_of(forgotten))
            change_run(connection, self.run, **values)
            if any(unused):
                release(connection, unused)
            row, tried = reread_run(connection, self.run), True
            self._done = (row, session) if session is not None and row.status == "done" else None
            return run_record(RunRow, row)

        written = self._writer.submit(write, patient=patient)
        # The journal refers to this lease, so only the cycle collector could free the two.
        written.add_done_callback(lambda _: setattr(self, "_journal", None))
        return written

    def done_run(self) -> Run | None:
        """The finished run, built without reading the store, if this attempt finished it."""
        if self._done is None or self._input is None:
            return None
        row, session = self._done
        return whole_run(row, self._input.to(None), session, list(self._entries.values()))

    def _holds_more(self, connection: sa.Connection, chain: Chain) -> bool:
        """Whether an earlier attempt stored a session that goes further than `chain`."""
        head, input = self._row.head, self._row.input_head
        return head != input and (chain.head == input or begins_with(connection, head, chain.head))
