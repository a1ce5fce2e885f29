"""The lease under which one attempt writes to its run."""

from __future__ import annotations

import time
from collections.abc import Iterable, Sequence
from typing import Any

import attrs
import sqlalchemy as sa

from rath._base.jsonvalue import dumps
from rath.errors import StoreError
from rath.journal.entry import Entry, Pause
from rath.journal.journal import Failure, Journal
from rath.runs.records import LeaseLost, RunRow, Status
from rath.runs.store.chains import (
    Chain,
    batches,
    begins_with,
    hashed,
    release,
)
from rath.runs.store.database import Database, insert_new
from rath.runs.store.route_rows import record_route
from rath.runs.store.rows import (
    change_run,
    checksum_of,
    is_approval,
    read_journal,
    reread_run,
    run_record,
)
from rath.runs.store.schema import Now, approvals, entries, runs
from rath.session.session import Session

_HELD = sa.and_(
    runs.c.seq == sa.bindparam("run"),
    runs.c.fence == sa.bindparam("held"),
    runs.c.leased_until.is_not(None),
)

# Locking the row keeps a takeover from coming between this check and the write.
_STATUS_IF_HELD = sa.select(runs.c.status).where(_HELD).with_for_update()


class Lease:
    """One attempt's right to write. Each write raises `LeaseLost` once that is gone.

    Attributes:
        info: The run as it was when it was claimed.
        seconds: How long it lasts after each renewal.
        result: The session that `finish` stored.
    """

    def __init__(self, database: Database, row: Any, seconds: float, asked: float) -> None:
        self.info, self.seconds = run_record(RunRow, row), seconds
        self.result: Chain | None = None
        self._database, self._row = database, row
        self._renewed, self._spent = asked, self.info.seconds
        self._run: int = row.seq
        self._journal: Journal | None = None

    def _check(self, connection: sa.Connection, *, even_if_cancelled: bool = False) -> str:
        held = {"run": self._run, "held": self._row.fence}
        status: str | None = connection.scalar(_STATUS_IF_HELD, held)
        if status is None:
            raise LeaseLost(f"This attempt no longer holds the run {self.info.id!r}.")
        if status == "cancelled" and not even_if_cancelled:
            raise LeaseLost(f"The run {self.info.id!r} was cancelled.")
        return status

    def begin(self, input: Session | None = None) -> tuple[Session, Journal]:
        """The run's input, unless the caller has it, and a journal that writes under this lease."""
        input, self._journal = read_journal(self._database, self._row, self, input)
        return input, self._journal

    def append(self, added: Sequence[Entry], replaced: Sequence[str] = ()) -> None:
        """Add to the journal. Repeating an entry does nothing; another under its key raises."""
        with self._database.transaction("link") as connection:
            self._check(connection)
            for entry in added:
                self._insert(connection, entry)
            if any(unused := self._delete(connection, replaced)):
                release(connection, unused)
            # A resume needs to know that the run went on from a step that it left unfinished.
            if self._journal and self._journal.unfinished_changed:
                change_run(connection, self._run, **self._unfinished())

    def _insert(self, connection: sa.Connection, entry: Entry) -> None:
        chain, data = Chain(entry.chunks), dumps(entry.data)
        key = {"run": self._run, "key_digest": hashed(entry.key)}
        checksum = checksum_of(entry.key, data, chain.head)
        row = {"key": entry.key, "data": data, "head": chain.head, "checksum": checksum}
        if insert_new(connection, entries, key | row):
            chain.write(connection)
            if entry.attachment is not None:
                record_route(connection, self._run, entry)
        elif connection.scalar(sa.select(entries.c.checksum).filter_by(**key)) != checksum:
            raise StoreError(f"The run {self.info.id!r} already has a step {entry.key!r}.")

    def _delete(self, connection: sa.Connection, keys: Iterable[str]) -> list[str | None]:
        """Delete entries, and give the heads of their chunks."""
        heads: list[str | None] = []
        for batch in batches(map(hashed, keys)):
            these = (entries.c.run == self._run) & entries.c.key_digest.in_(batch)
            heads += connection.scalars(sa.select(entries.c.head).where(these))
            connection.execute(entries.delete().where(these))
        return heads

    def _unfinished(self, forgotten: Sequence[Failure] = ()) -> dict[str, object]:
        """The column of the steps that have no entry, unless it stays as it is."""
        journal = self._journal
        if journal is None or (journal.lost_a_failure and journal.unmatched):
            return {}
        return {"unfinished": {e.key: e.data for e in journal.unfinished_now(forgotten)}}

    def save(self, pauses: Sequence[Pause]) -> None:
        """Add pauses, or close open ones. Using a grant that is not there any more raises."""
        with self._database.transaction("write") as connection:
            self._check(connection)
            for pause in pauses:
                state = {"state": pause.state, "reason": pause.answer}
                row = {"run": self._run, "id": pause.id, "call": {**pause.data, "key": pause.key}}
                if insert_new(connection, approvals, row | state) or pause.state == "pending":
                    continue
                is_open = approvals.c.state.in_(("pending", "granted"))
                close = approvals.update().where(is_approval(self._run, pause.id), is_open)
                if not connection.execute(close.values(state)).rowcount and pause.state == "used":
                    raise StoreError(f"The approval {pause.id!r} was denied, or was used.")
            change_run(connection, self._run, **self._unfinished())

    def renew(self, seconds_spent: float) -> None:
        """Extend the lease, and note the time that the run has taken and the steps under way."""
        asked = time.monotonic()
        with self._database.transaction("write") as connection:
            self._check(connection)
            lease = {"leased_until": Now() + self.seconds, "seconds": seconds_spent}
            change_run(connection, self._run, **lease, **self._unfinished())
        self._renewed, self._spent = asked, seconds_spent

    def confirm(self) -> None:
        """Before a step begins. After a freeze, another attempt may have recorded that step."""
        if time.monotonic() > self._renewed + self.seconds:
            self.renew(self._spent)

    def finish(
        self,
        status: Status,
        session: Session | None,
        error: str | None,
        seconds: float,
        forgotten: Sequence[Failure] = (),
        failure: object = None,
    ) -> RunRow:
        """End the attempt, and delete the `forgotten` failures. A cancelled run stays so."""
        values: dict[str, object] = {"leased_until": None, "seconds": seconds}
        values |= {"unfinished": {}} if status == "done" else self._unfinished(forgotten)
        with self._database.guard():
            self.result = chain = Chain(() if session is None else session.chunk_table)
        with self._database.transaction("link") as connection:
            if self._check(connection, even_if_cancelled=True) != "cancelled":
                values |= {"status": status, "error": error, "failure": failure}
            unused: list[str | None] = []
            cut_short = status not in ("done", "waiting")
            if session is not None and not (cut_short and self._holds_more(connection, chain)):
                unused += {self._row.head} - {self._row.input_head, chain.head}
                values |= {"head": chain.head, "lineage": attrs.asdict(session.lineage)}
                chain.write(connection)
            if self._journal:
                unused += self._delete(connection, self._journal.keys_of(forgotten))
            change_run(connection, self._run, **values)
            if any(unused):
                release(connection, unused)
            return run_record(RunRow, reread_run(connection, self._run))

    def _holds_more(self, connection: sa.Connection, chain: Chain) -> bool:
        """Whether an earlier attempt stored a session that goes further than `chain`."""
        head, input = self._row.head, self._row.input_head
        return head != input and (chain.head == input or begins_with(connection, head, chain.head))
