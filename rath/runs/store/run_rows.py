"""Runs in the database."""

from __future__ import annotations

import threading
import time
import weakref
from collections.abc import Mapping
from concurrent.futures import Future
from typing import Any, get_args

import sqlalchemy as sa

from rath._base import forks
from rath.engine.verdict import decided
from rath.errors import ConfigError, ConflictError, NotFoundError, RunError, StoreError, describe
from rath.journal.entry import Entry, Pause
from rath.journal.errors import error_to_json
from rath.journal.journal import Journal
from rath.journal.keys import is_real_call
from rath.runs.records import (
    FINAL,
    NewRun,
    Page,
    Run,
    RunInfo,
    RunRow,
    Status,
    check_verdicts,
)
from rath.runs.store.chains import Chains
from rath.runs.store.conversation_rows import retitle, turns_of
from rath.runs.store.database import Database, clock, read_page
from rath.runs.store.deletion import delete_runs, unlink_turn
from rath.runs.store.heartbeat import Heartbeat
from rath.runs.store.lease import Lease
from rath.runs.store.new_run import Insertion
from rath.runs.store.rows import (
    change_run,
    entry_rows,
    find_run,
    is_approval,
    read_entry,
    read_journal,
    read_pauses,
    reread_run,
    run_record,
)
from rath.runs.store.schema import Now, approvals, checked_name, runs, versions
from rath.runs.store.stored_run import StoredRun, is_leased
from rath.runs.store.writer import Writer
from rath.session.approval import Verdict
from rath.session.session import Session

MAX_CRASHES = 3


def _fail(connection: sa.Connection, run: int, error: Exception) -> None:
    failure = {"error": describe(error), "failure": error_to_json(error)}
    change_run(connection, run, status="failed", leased_until=None, crashes=0, **failure)


def _check_not_followed(connection: sa.Connection, row: Any) -> None:
    """Refuse to resume a failed turn that has later turns, which would not know its result."""
    if row.status == "failed" and row.conversation is not None:
        later = turns_of(row.conversation, row.owner), runs.c.seq > row.seq, runs.c.parent == row.id
        if connection.scalar(sa.select(runs.c.seq).where(*later).limit(1)):
            raise ConflictError(
                f"The conversation {row.conversation!r} has gone on without the failed turn "
                f"{row.id!r}. Send its request again as a new turn."
            )


class RunRows:
    """The queries on runs.

    A method that is given a `nonce` treats a newer run with the same id as not found.
    """

    def __init__(self, database: Database) -> None:
        self.database = database
        self.writer, self.heartbeat = Writer(database), Heartbeat(database)
        self.reset()
        forks.reset_in_child.add(self)

    def reset(self) -> None:
        self._suspect_lock = threading.Lock()
        self._suspect: weakref.ref[Lease] | None = None

    def _row(
        self, connection: sa.Connection, id: str, nonce: str | None = None, *, lock: bool = False
    ) -> Any:
        row = find_run(connection, checked_name(id, "A run's id"), lock=lock)
        if row is None:
            raise NotFoundError(f"There is no run {id!r} in {self.database.label}.")
        if nonce not in (None, row.nonce):
            raise NotFoundError(f"The run {id!r} was deleted, and another has its id now.")
        return row

    def begin(
        self, new: NewRun, lease_seconds: float | None = None, *, has_deps: bool = False
    ) -> Future[tuple[RunRow, Lease | None]]:
        """Create a run, or give the one that has its id. `lease_seconds` also claims a new run.

        The future fails with `ConflictError` if the turn that it would follow is live or waiting,
        and with `NotFoundError` if `after` is no turn of its conversation.
        """
        insertion = Insertion(self.database, new, lease_seconds, has_deps)

        def write(connection: sa.Connection) -> tuple[RunRow, Lease | None]:
            asked = time.monotonic()
            row, added = insertion.write(connection)
            if not added or lease_seconds is None:
                return run_record(RunRow, row), None
            lease = Lease(self, row, lease_seconds, asked, new_with=insertion.input)
            return lease.info, lease

        return self.writer.submit(write, new_run=True)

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

    def pauses(self, id: str) -> list[Pause]:
        """All that the run has asked of people, decided or not."""
        with self.database.transaction("read") as connection:
            return read_pauses(connection, self._row(connection, id).seq)

    def journal(self, id: str) -> tuple[Session, Journal]:
        """The run's input, and a journal that cannot be written to."""
        with self.database.transaction("read") as connection:
            row = self._row(connection, id)
        return read_journal(self.database, row, None)

    def get(self, id: str, nonce: str | None = None) -> Run:
        with self.database.transaction("read") as connection:
            stored = StoredRun(self.database, connection, self._row(connection, id, nonce))
        return stored.run()

    def page(
        self,
        limit: int,
        after: str | None,
        status: str | None,
        owner: str | None,
        *,
        served: bool = False,
    ) -> Page[RunInfo]:
        where = [runs.c.executor == "server"] if served else []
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
    ) -> Future[Lease | None]:
        """Take the run's lease. The result is `None` if it is held, or if the run has ended.

        `only_if_due` is for automatic claims. It fails a run whose last few attempts all died,
        since that run would otherwise kill every process that picks it up.
        """

        def write(connection: sa.Connection) -> Lease | None:
            asked, row = time.monotonic(), self._row(connection, id, nonce, lock=True)
            if row.status in FINAL or is_leased(connection, row):
                return None
            if only_if_due and not run_record(RunRow, row).due:
                return None
            _check_not_followed(connection, row)
            # An attempt that did not crash has released its lease.
            crashes = row.crashes + (row.leased_until is not None) if only_if_due else 0
            if crashes >= MAX_CRASHES:
                why = (
                    f"Its process died {crashes} times in a row at the same step. Look for a tool "
                    "that uses all memory or crashes, and then resume the run."
                )
                _fail(connection, row.seq, RunError(why))
                return None
            if crashes < MAX_CRASHES - 1:
                return self._take(connection, row, seconds, asked, has_deps, crashes)
            # A crash kills every run in the process. So each suspected run has its last try alone,
            # and an innocent one is not failed.
            with self._suspect_lock:
                other = self._suspect and self._suspect()
                if other and other.crashes and other.run != row.seq:
                    return None
                lease = self._take(connection, row, seconds, asked, has_deps, crashes)
                self._suspect = weakref.ref(lease)
                return lease

        return self.writer.submit(write)

    def _take(
        self,
        connection: sa.Connection,
        row: Any,
        seconds: float,
        asked: float,
        has_deps: bool,
        crashes: int,
    ) -> Lease:
        lease = {"fence": row.fence + 1, "leased_until": clock(connection) + seconds}
        begun = {"status": "running", "ready": False, "error": None, "crashes": crashes}
        change_run(connection, row.seq, had_deps=row.had_deps or has_deps, **lease, **begun)
        return Lease(self, reread_run(connection, row.seq), seconds, asked)

    def give_up(self, id: str, nonce: str, error: Exception) -> None:
        """Fail a run that is due, unless an attempt holds it."""
        with self.database.transaction("write") as connection:
            row = self._row(connection, id, nonce, lock=True)
            if run_record(RunRow, row).due and not is_leased(connection, row):
                _fail(connection, row.seq, error)

    def reopen(self, id: str) -> None:
        """Make a failed run due again."""
        with self.database.transaction("write") as connection:
            row = self._row(connection, id, lock=True)
            _check_not_followed(connection, row)
            if row.status == "failed":
                change_run(connection, row.seq, status="running", error=None)

    def cancel(self, id: str) -> None:
        with self.database.transaction("write") as connection:
            row = self._row(connection, id, lock=True)
            if row.status not in FINAL:
                change_run(connection, row.seq, status="cancelled")

    def delete(self, id: str) -> None:
        with self.database.erasing() as connection:
            row = self._row(connection, id, lock=True)
            if row.status == "running" and is_leased(connection, row):
                raise StoreError(f"The run {id!r} is running. Cancel it, or wait for it to end.")
            delete_runs(connection, runs.c.seq == row.seq)
            if row.conversation is not None:
                unlink_turn(connection, row)
                retitle(connection, row)

    def decide(self, id: str, verdicts: Mapping[str, Verdict]) -> None:
        check_verdicts(verdicts)
        # What a pause asks never changes, so no lock is held while its schema is checked.
        with self.database.transaction("read") as connection:
            run = self._row(connection, id)
            asked = {pause.id: pause for pause in read_pauses(connection, run.seq)}
        if unknown := verdicts.keys() - asked.keys():
            waiting = [repr(pause.id) for pause in asked.values() if pause.state == "pending"]
            raise ConfigError(
                f"The run {id!r} has no approval or question {min(unknown)!r:.100}. "
                f"Undecided: {', '.join(waiting[:10]) or 'none'}."
            )
        given = [decided(asked[key], verdict) for key, verdict in verdicts.items()]
        with self.database.transaction("write") as connection:
            run = self._row(connection, id, run.nonce, lock=True)
            stored = {pause.id: pause for pause in read_pauses(connection, run.seq)}
            news = [_decide(connection, run, stored[new.id], new) for new in given]
            if any(news):
                change_run(connection, run.seq, ready=True)


def _decide(connection: sa.Connection, run: Any, pause: Pause, new: Pause) -> bool:
    """Record one verdict, and say if it is new."""
    what = f"The {'question' if pause.is_question else 'approval'} {pause.id!r}"
    if pause.state == "withdrawn":
        does = "asks it" if pause.is_question else "makes that call"
        raise ConfigError(f"{what} was withdrawn: the run no longer {does}.")
    if pause.state != "pending":
        earlier = "answered" if pause.is_question else pause.state.replace("used", "granted")
        if new.state != earlier or (earlier != "denied" and new.answer != pause.answer):
            how = " with other arguments" if new.state == earlier == "granted" else ""
            raise ConfigError(f"{what} was already {earlier}{how}, and a verdict is final.")
        return False
    if run.status in FINAL:
        raise ConfigError(f"The run {run.id!r} is {run.status}, so {pause.id!r} cannot be decided.")
    change = approvals.update().where(is_approval(run.seq, pause.id))
    connection.execute(change.values(state=new.state, reason=new.answer))
    return True
