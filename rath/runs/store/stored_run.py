"""A run with its content, and what it leaves to the next turn of its conversation."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import sqlalchemy as sa

from rath.engine.pause import asked_in
from rath.journal.entry import Entry
from rath.journal.keys import is_real_call
from rath.journal.recovery import recovered_session
from rath.journal.trace import still_unfinished, trace_of, unfinished_step
from rath.runs.records import LEASE_SECONDS, Run
from rath.runs.store.chains import Chains, stored_session
from rath.runs.store.database import Database, clock
from rath.runs.store.rows import entry_rows, read_entry, read_pauses, read_unfinished, run_record
from rath.runs.turns import after_unfinished
from rath.session.approval import Approval, Question
from rath.session.session import Session
from rath.session.trace import Step, Trace


def is_leased(connection: sa.Connection, row: Any) -> bool:
    return row.leased_until is not None and row.leased_until > clock(connection)


def is_open(connection: sa.Connection, row: Any) -> bool:
    """Whether a run is waiting, is being executed, or will be picked up automatically."""
    if row.status != "running":
        return bool(row.status == "waiting")
    if row.executor != "program" or is_leased(connection, row):
        return True
    return bool(row.fence == 0 and row.created + LEASE_SECONDS > clock(connection))


def pending_of(connection: sa.Connection, run: int) -> tuple[Approval | Question, ...]:
    pauses = read_pauses(connection, run)
    found = [asked_in(pause) for pause in pauses if pause.state == "pending"]
    # Parallel branches ask in any order.
    return tuple(sorted(found, key=lambda asked: asked.path))


def whole_run(
    row: Any,
    input: Session,
    session: Session,
    journal: Sequence[Entry],
    pending: tuple[Approval | Question, ...] = (),
    unfinished: Sequence[Step] = (),
) -> Run:
    return run_record(
        Run,
        row,
        input=input,
        session=session,
        pending=pending,
        entries=tuple(entry for entry in journal if not is_real_call(entry.key)),
        trace=Trace((*trace_of(journal), *unfinished)),
    )


class StoredRun:
    """The rows of a run. They are read at once, and can be parsed after the transaction.

    With `only_session_after`, no more is read than `session_after` needs.
    """

    def __init__(
        self,
        database: Database,
        connection: sa.Connection,
        row: Any,
        *,
        only_session_after: bool = False,
    ) -> None:
        self._database, self._row = database, row
        brief = only_session_after and row.status == "done"
        self._entries = [] if brief else entry_rows(connection, row.seq)
        self._chains = Chains(
            connection,
            [entry.head for entry in self._entries],
            sessions=[row.head] if brief else [row.input_head, row.head],
            known=database.recent.of(row),
        )
        unended = row.status in ("running", "waiting")
        self._pending = pending_of(connection, row.seq) if unended else ()
        self._live = row.status == "running" and is_leased(connection, row)
        self._open = self._live or is_open(connection, row)

    def _session(self, head: str | None, lineage: Any) -> Session:
        self._database.recent.keep(self._row, table := self._chains.table(head))
        return stored_session(table, lineage)

    def run(self) -> Run:
        row = self._row
        with self._database.guard():
            journal = [read_entry(entry, self._chains) for entry in self._entries]
            input = self._session(row.input_head, row.input_lineage)
            session = self._session(row.head, row.lineage)
            if row.status == "done":
                return whole_run(row, input, session, journal)
            so_far = recovered_session(input, session, journal)
            left = sorted(still_unfinished(read_unfinished(row), journal), key=lambda e: -e.started)
            steps = [unfinished_step(entry, row.updated, live=self._live) for entry in left]
            return whole_run(row, input, so_far, journal, self._pending, steps)

    def session_after(self) -> Session:
        """The conversation after this turn, or so far if the turn is live or waiting."""
        row = self._row
        if row.status == "done":
            with self._database.guard():
                return self._session(row.head, row.lineage)
        run = self.run()
        if self._open:
            return run.session
        history = Session(run.input.chunk_table[: row.history])
        return after_unfinished(history, run.session, failed=row.status == "failed")
