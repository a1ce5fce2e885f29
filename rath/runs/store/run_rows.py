"""Runs in the database."""

from __future__ import annotations

import os
import time
from collections.abc import Mapping
from typing import Any, get_args

import attrs
import sqlalchemy as sa

from rath.engine.approval import approval_of
from rath.errors import ConfigError, NotFoundError, StoreError
from rath.journal.entry import Entry
from rath.journal.journal import Journal
from rath.journal.keys import is_real_call
from rath.journal.recovery import recovered_session
from rath.journal.trace import still_unfinished, trace_of, unfinished_step
from rath.runs.records import FINAL, Page, Run, RunInfo, RunRow, Status, check_verdicts
from rath.runs.store.chains import (
    Chain,
    Chains,
    release,
    stored_session,
)
from rath.runs.store.database import Database, clock, insert_new, read_page
from rath.runs.store.lease import Lease
from rath.runs.store.rows import (
    change_run,
    entry_rows,
    is_approval,
    read_entry,
    read_journal,
    read_pauses,
    read_unfinished,
    reread_run,
    run_record,
)
from rath.runs.store.schema import Now, approvals, checked_name, entries, routes, runs, versions
from rath.session.approval import Approval, Verdict
from rath.session.budget import Budget
from rath.session.session import Session
from rath.session.trace import Trace


def _is_leased(connection: sa.Connection, row: Any) -> bool:
    return row.leased_until is not None and row.leased_until > clock(connection)


def _pending(connection: sa.Connection, run: int) -> tuple[Approval, ...]:
    pauses = read_pauses(connection, run)
    found = [approval_of(pause.id, pause.data) for pause in pauses if pause.state == "pending"]
    # Parallel branches ask in any order.
    return tuple(sorted(found, key=lambda approval: approval.path))


class RunRows:
    """Given a `nonce`, a method takes a later run with the same id for missing."""

    def __init__(self, database: Database) -> None:
        self.database = database

    def _row(
        self, connection: sa.Connection, id: str, nonce: str | None = None, *, lock: bool = False
    ) -> Any:
        query = runs.select().where(runs.c.id == checked_name(id, "A run's id"))
        row = connection.execute(query.with_for_update() if lock else query).first()
        if row is None:
            raise NotFoundError(f"There is no run {id!r} in {self.database.label}.")
        if nonce not in (None, row.nonce):
            raise NotFoundError(f"The run {id!r} was deleted, and another has its id now.")
        return row

    def create(
        self,
        id: str,
        workflow: str,
        input: Session,
        context: Any,
        budget: Budget | None,
        owner: str | None,
    ) -> RunRow:
        """A new run that nobody has claimed, or else the one that has this id already."""
        row = {
            "id": checked_name(id, "A run's id"),
            "nonce": os.urandom(16).hex(),
            "workflow": workflow,
            "status": "running",
            "context": context,
            "budget": budget and attrs.asdict(budget),
            "owner": None if owner is None else checked_name(owner, "A run's owner"),
            "input_id": input.id,
            "ready": False,
            "had_deps": False,
            "failure": None,
            "unfinished": {},
            "fence": 0,
            "seconds": 0.0,
        }
        with self.database.guard():
            chain = Chain(input.chunk_table)
        row["input_head"] = row["head"] = chain.head
        row["input_lineage"] = row["lineage"] = attrs.asdict(input.lineage)
        with self.database.transaction("link") as connection:
            row["created"] = row["updated"] = clock(connection)
            if insert_new(connection, runs, row):
                chain.write(connection)
            return run_record(RunRow, self._row(connection, id))

    def store_id(self) -> str:
        with self.database.transaction("read") as connection:
            return str(connection.scalar(sa.select(versions.c.store_id)))

    def info(self, id: str, nonce: str | None = None) -> RunRow:
        with self.database.transaction("read") as connection:
            return run_record(RunRow, self._row(connection, id, nonce))

    def entries(self, id: str, after: int = 0) -> list[tuple[int, Entry]]:
        """The journal past a sequence number. The numbers only grow, and may have gaps."""
        with self.database.transaction("read") as connection:
            rows = entry_rows(connection, self._row(connection, id).seq, after)
            chains = Chains(connection, [row.head for row in rows])
        with self.database.guard():
            read = [(row.seq, read_entry(row, chains)) for row in rows]
        return [(seq, entry) for seq, entry in read if not is_real_call(entry.key)]

    def journal(self, id: str) -> tuple[Session, Journal]:
        """The run's input, and a journal that cannot be written to."""
        with self.database.transaction("read") as connection:
            row = self._row(connection, id)
        return read_journal(self.database, row, None)

    def get(self, id: str, nonce: str | None = None, known: Chain | None = None) -> Run:
        """The whole run. A session that `known` begins with is not read again."""
        with self.database.transaction("read") as connection:
            run = self._row(connection, id, nonce)
            rows = entry_rows(connection, run.seq)
            held = {head: known and known.up_to(head) for head in (run.input_head, run.head)}
            unread = [head for head in held if not held[head]]
            chains = Chains(connection, [*unread, *[row.head for row in rows]])
            pending = _pending(connection, run.seq) if run.status in ("running", "waiting") else ()
            live = run.status == "running" and _is_leased(connection, run)

        def session(head: str | None, lineage: Any) -> Session:
            return stored_session(held[head] or chains.chunks(head), lineage)

        with self.database.guard():
            journal = tuple(read_entry(row, chains) for row in rows)
            input, so_far = (
                session(run.input_head, run.input_lineage),
                session(run.head, run.lineage),
            )
            steps = list(trace_of(journal))
            if run.status != "done":
                so_far = recovered_session(input, so_far, journal)
                left = sorted(
                    still_unfinished(read_unfinished(run), journal), key=lambda e: -e.started
                )
                steps += [unfinished_step(entry, run.updated, live=live) for entry in left]
            return run_record(
                Run,
                run,
                input=input,
                session=so_far,
                pending=pending,
                entries=tuple(entry for entry in journal if not is_real_call(entry.key)),
                trace=Trace(tuple(steps)),
            )

    def page(
        self, limit: int, after: str | None, status: str | None, owner: str | None
    ) -> Page[RunInfo]:
        where = []
        if status is not None:
            if status not in get_args(Status):
                known = ", ".join(get_args(Status))
                raise ConfigError(f"A run's status is one of {known}, not {status!r:.60}.")
            where.append(runs.c.status == status)
        if owner is not None:
            where.append(runs.c.owner == checked_name(owner, "A run's owner"))
        rows = read_page(self.database, runs, limit, after, *where)
        with self.database.guard():
            return Page(tuple(run_record(RunInfo, row) for row in rows), rows.next)

    def unfinished(self) -> list[RunRow]:
        """The runs that are due and that nobody holds, oldest first."""
        due = (runs.c.status == "running") | ((runs.c.status == "waiting") & runs.c.ready)
        due &= runs.c.leased_until.is_(None) | (runs.c.leased_until <= Now())
        with self.database.transaction("read") as connection:
            rows = connection.execute(runs.select().where(due).order_by(runs.c.seq))
            return [run_record(RunRow, row) for row in rows]

    def claim(
        self,
        id: str,
        seconds: float,
        nonce: str | None = None,
        *,
        only_if_due: bool = False,
        has_deps: bool = False,
    ) -> Lease | None:
        """The right to write, or `None` if another has it or the run is done or cancelled."""
        asked = time.monotonic()
        with self.database.transaction("write") as connection:
            row = self._row(connection, id, nonce, lock=True)
            if row.status in FINAL or _is_leased(connection, row):
                return None
            if only_if_due and not run_record(RunRow, row).due:
                return None
            lease = {"fence": row.fence + 1, "leased_until": Now() + seconds}
            begun = {"status": "running", "ready": False, "error": None}
            change_run(connection, row.seq, had_deps=row.had_deps or has_deps, **lease, **begun)
            return Lease(self.database, reread_run(connection, row.seq), seconds, asked)

    def reopen(self, id: str) -> None:
        """Make a failed run due again."""
        with self.database.transaction("write") as connection:
            row = self._row(connection, id, lock=True)
            if row.status == "failed":
                change_run(connection, row.seq, status="running", error=None)

    def cancel(self, id: str) -> None:
        with self.database.transaction("write") as connection:
            row = self._row(connection, id, lock=True)
            if row.status not in FINAL:
                change_run(connection, row.seq, status="cancelled")

    def delete(self, id: str) -> None:
        with self.database.transaction("alone") as connection:
            row = self._row(connection, id, lock=True)
            if row.status == "running" and _is_leased(connection, row):
                raise StoreError(f"The run {id!r} is running. Cancel it, or wait for it to end.")
            journal = sa.select(entries.c.head).where(entries.c.run == row.seq)
            heads = [row.input_head, row.head, *connection.scalars(journal)]
            for column in (entries.c.run, approvals.c.run, routes.c.run, runs.c.seq):
                connection.execute(sa.delete(column.table).where(column == row.seq))
            release(connection, heads)

    def decide(self, id: str, verdicts: Mapping[str, Verdict]) -> None:
        check_verdicts(verdicts)
        with self.database.transaction("write") as connection:
            run = self._row(connection, id, lock=True)
            news = [_decide(connection, run, key, verdict) for key, verdict in verdicts.items()]
            if any(news):
                change_run(connection, run.seq, ready=True)


def _decide(connection: sa.Connection, run: Any, id: str, verdict: Verdict) -> bool:
    """Record one verdict, and say if it is new."""
    state = connection.scalar(sa.select(approvals.c.state).where(is_approval(run.seq, id)))
    if state is None:
        waiting = ", ".join(repr(approval.id) for approval in _pending(connection, run.seq)[:10])
        raise ConfigError(
            f"The run {run.id!r} has no approval {id!r:.100}. Undecided: {waiting or 'none'}."
        )
    if state == "withdrawn":
        raise ConfigError(f"The approval {id!r} was withdrawn: the run no longer makes that call.")
    if state != "pending":
        if (state == "denied") == (verdict is True):
            earlier = "denied" if state == "denied" else "granted"
            raise ConfigError(f"The approval {id!r} was already {earlier}, and a verdict is final.")
        return False
    if run.status in FINAL:
        raise ConfigError(f"The run {run.id!r} is {run.status}, so {id!r} cannot be decided.")
    state = "granted" if verdict is True else "denied"
    reason = verdict if isinstance(verdict, str) and verdict else None
    change = approvals.update().where(is_approval(run.seq, id))
    connection.execute(change.values(state=state, reason=reason))
    return True
