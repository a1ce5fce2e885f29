"""Runs in the database."""

from __future__ import annotations

import os
import time
from collections.abc import Mapping
from typing import Any, get_args

import attrs
import sqlalchemy as sa

from rath.engine.approval import approval_of
from rath.errors import ConfigError, ConflictError, NotFoundError, StoreError
from rath.journal.entry import Entry
from rath.journal.journal import Journal
from rath.journal.keys import is_real_call
from rath.journal.recovery import recovered_session
from rath.journal.trace import still_unfinished, trace_of, unfinished_step
from rath.runs.records import (
    FINAL,
    LEASE_SECONDS,
    Executor,
    Page,
    Run,
    RunInfo,
    RunRow,
    Status,
    check_verdicts,
)
from rath.runs.store.chains import (
    Chain,
    Chains,
    stored_session,
)
from rath.runs.store.conversation_rows import (
    add_conversation,
    latest_turn,
    set_latest_turn,
    turns_of,
)
from rath.runs.store.database import Database, clock, insert_new, read_page
from rath.runs.store.deletion import delete_runs, unlink_turn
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
from rath.runs.store.schema import Now, approvals, checked_name, runs, versions
from rath.runs.turns import after_unfinished
from rath.session.approval import Approval, Verdict
from rath.session.budget import Budget
from rath.session.session import Session
from rath.session.session_json import Lineage
from rath.session.trace import Trace

_STOPPING_SECONDS = 3.0


class _NotYet(StoreError):
    """A new turn has to look at its conversation again."""


def _is_leased(connection: sa.Connection, row: Any) -> bool:
    return row.leased_until is not None and row.leased_until > clock(connection)


def _is_open(connection: sa.Connection, row: Any) -> bool:
    """Whether a run waits, is being worked on, or will be without anyone asking for it."""
    if row.status != "running":
        return bool(row.status == "waiting")
    if row.executor != "program" or _is_leased(connection, row):
        return True
    return bool(row.fence == 0 and row.created + LEASE_SECONDS > clock(connection))


def _check_not_followed(connection: sa.Connection, row: Any) -> None:
    """The turns after a failed one would not know what it went on to do."""
    if row.status == "failed" and row.conversation is not None:
        later = turns_of(row.conversation, row.owner), runs.c.seq > row.seq, runs.c.parent == row.id
        if connection.scalar(sa.select(runs.c.seq).where(*later).limit(1)):
            raise ConflictError(
                f"The conversation {row.conversation!r} has gone on without the failed turn "
                f"{row.id!r}. Send its request again as a new turn."
            )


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
        message: Session,
        context: Any,
        budget: Budget | None,
        owner: str | None,
        *,
        conversation: str | None = None,
        after: str | None = None,
        executor: Executor = "program",
    ) -> RunRow:
        """A new run that nobody has claimed, or else the one that has this id already.

        In a `conversation`, its input is the history and then the message. It follows the turn
        whose id is `after`: by default the latest, and with `""` none.

        Raises:
            ConflictError: The turn that it would follow is live or waiting.
            NotFoundError: `after` is no turn of this conversation.
        """
        row = {
            "id": checked_name(id, "A run's id"),
            "nonce": os.urandom(16).hex(),
            "workflow": workflow,
            "status": "running",
            "context": context,
            "budget": budget and attrs.asdict(budget),
            "owner": None if owner is None else checked_name(owner, "A run's owner"),
            "executor": executor,
            "conversation": conversation,
            "message_id": message.id,
            "ready": False,
            "had_deps": False,
            "failure": None,
            "unfinished": {},
            "fence": 0,
            "seconds": 0.0,
        }
        if conversation is None and after is not None:
            raise ConfigError("after= names a turn of a conversation, so pass conversation= too.")
        deadline = time.monotonic() + _STOPPING_SECONDS
        while True:
            try:
                with self.database.transaction("link") as connection:
                    found = self._insert(connection, row, message, after, deadline)
                    return run_record(RunRow, found)
            except _NotYet:
                time.sleep(0.02)

    def _insert(
        self,
        connection: sa.Connection,
        row: dict[str, Any],
        message: Session,
        after: str | None,
        deadline: float,
    ) -> Any:
        input, latest, parent, name = message, None, None, row["conversation"]
        if name is not None:
            latest = latest_turn(connection, name, row["owner"], lock=True)
            if known := connection.execute(runs.select().where(runs.c.id == row["id"])).first():
                return known
            if parent := self._followed(connection, row, latest, after, deadline):
                history = self.left_by(connection, parent)
                table = history.chunk_table.appended(*message.chunk_table)
                input = Session(table, lineage=Lineage("user", [history.id]))
        chain, lineage, now = (
            Chain(input.chunk_table),
            attrs.asdict(input.lineage),
            clock(connection),
        )
        row = row | {
            "parent": parent and parent.id,
            "history": len(input.chunk_table) - len(message.chunk_table),
            "input_id": input.id,
            "input_head": chain.head,
            "head": chain.head,
            "input_lineage": lineage,
            "lineage": lineage,
            "created": now,
            "updated": now,
        }
        if not insert_new(connection, runs, row):
            return self._row(connection, row["id"])
        chain.write(connection)
        made = self._row(connection, row["id"])
        if latest is not None:
            set_latest_turn(connection, made)
        elif name is not None and not add_conversation(connection, made, message.user_text):
            raise _NotYet
        return made

    def _followed(
        self,
        connection: sa.Connection,
        new: Mapping[str, Any],
        latest: int | None,
        after: str | None,
        deadline: float,
    ) -> Any:
        """The row of the turn that a new one follows, which can do no more from now on."""
        if after == "" or (after is None and latest is None):
            return None
        name = new["conversation"]
        which = runs.c.seq == latest if after is None else runs.c.id == checked_name(after, "after")
        query = runs.select().where(which, turns_of(name, new["owner"])).with_for_update()
        if (row := connection.execute(query).first()) is None:
            raise NotFoundError(f"The conversation {name!r} has no turn {after!r}.")
        if _is_open(connection, row):
            how = "decide what it waits for" if row.status == "waiting" else "wait for it to end"
            raise ConflictError(
                f"The turn {row.id!r} of the conversation {name!r} is {row.status}. "
                f"Cancel it or {how}, and then send this one again."
            )
        if (
            row.status == "cancelled"
            and time.monotonic() < deadline
            and _is_leased(connection, row)
        ):
            raise _NotYet  # Its attempt is about to store the last that it did.
        if row.status == "running":  # Its process was stopped, or died.
            change_run(connection, row.seq, status="cancelled")
            return reread_run(connection, row.seq)
        return row

    def left_by(self, connection: sa.Connection, row: Any) -> Session:
        """The conversation after a turn, or as far as it has got if it is live or waiting."""
        if row.status == "done":
            return stored_session(Chains(connection, [row.head]).chunks(row.head), row.lineage)
        run = self._whole(connection, row)
        if _is_open(connection, row):
            return run.session
        history = Session(run.input.chunk_table[: row.history])
        return after_unfinished(history, run.session, failed=row.status == "failed")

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
            return self._whole(connection, self._row(connection, id, nonce), known)

    def _whole(self, connection: sa.Connection, run: Any, known: Chain | None = None) -> Run:
        rows = entry_rows(connection, run.seq)
        held = {head: known and known.up_to(head) for head in (run.input_head, run.head)}
        unread = [head for head in held if not held[head]]
        chains = Chains(connection, [*unread, *[row.head for row in rows]])
        pending = _pending(connection, run.seq) if run.status in ("running", "waiting") else ()
        live = run.status == "running" and _is_leased(connection, run)

        def session(head: str | None, lineage: Any) -> Session:
            return stored_session(held[head] or chains.chunks(head), lineage)

        journal = tuple(read_entry(row, chains) for row in rows)
        input, so_far = session(run.input_head, run.input_lineage), session(run.head, run.lineage)
        steps = list(trace_of(journal))
        if run.status != "done":
            so_far = recovered_session(input, so_far, journal)
            left = sorted(still_unfinished(read_unfinished(run), journal), key=lambda e: -e.started)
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
    ) -> Lease | None:
        """The right to write, or `None` if another has it or the run is done or cancelled."""
        asked = time.monotonic()
        with self.database.transaction("write") as connection:
            row = self._row(connection, id, nonce, lock=True)
            if row.status in FINAL or _is_leased(connection, row):
                return None
            if only_if_due and not run_record(RunRow, row).due:
                return None
            _check_not_followed(connection, row)
            lease = {"fence": row.fence + 1, "leased_until": Now() + seconds}
            begun = {"status": "running", "ready": False, "error": None}
            change_run(connection, row.seq, had_deps=row.had_deps or has_deps, **lease, **begun)
            return Lease(self.database, reread_run(connection, row.seq), seconds, asked)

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
            if row.status == "running" and _is_leased(connection, row):
                raise StoreError(f"The run {id!r} is running. Cancel it, or wait for it to end.")
            delete_runs(connection, runs.c.seq == row.seq)
            if row.conversation is not None:
                unlink_turn(connection, row)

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
