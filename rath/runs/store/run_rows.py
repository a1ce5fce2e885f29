"""Runs in the database, and the lease under which one attempt writes to its run."""

from __future__ import annotations

import os
import time
from collections.abc import Iterable, Mapping
from typing import Any, TypeVar, get_args

import attrs
import sqlalchemy as sa

from rath._base.jsonvalue import dumps, loads
from rath.errors import ConfigError, DataError, NotFoundError, StoreError
from rath.runs.records import FINAL, LeaseLost, Page, Run, RunInfo, RunRow, Status, check_verdicts
from rath.runs.store.chains import (
    Chain,
    Chains,
    batches,
    begins_with,
    hashed,
    release,
    stored_session,
)
from rath.runs.store.database import Database, clock, insert_new, read_page
from rath.runs.store.schema import Now, approvals, checked_name, entries, runs, versions
from rath.session.approval import Approval, Verdict
from rath.session.budget import Budget
from rath.session.entry import Entry, trace_of
from rath.session.journal import Journal
from rath.session.session import Session

Info = TypeVar("Info", bound=RunInfo)

_HELD = sa.and_(
    runs.c.seq == sa.bindparam("run"),
    runs.c.fence == sa.bindparam("held"),
    runs.c.leased_until.is_not(None),
)
# Locking the row keeps a takeover from coming between this check and the write.
_STATUS_IF_HELD = sa.select(runs.c.status).where(_HELD).with_for_update()


def _record(kind: type[Info], row: Any, **given: Any) -> Info:
    """A record of a run, whose other fields are the row's columns."""
    given["budget"] = None if row.budget is None else Budget(**row.budget)
    names = (field.alias for field in attrs.fields(kind) if field.alias not in given)
    return kind(**{name: getattr(row, name) for name in names}, **given)


def _change(connection: sa.Connection, seq: int, **values: object) -> None:
    connection.execute(runs.update().where(runs.c.seq == seq).values(updated=Now(), **values))


def _reread(connection: sa.Connection, seq: int) -> Any:
    return connection.execute(runs.select().where(runs.c.seq == seq)).one()


def _is_leased(connection: sa.Connection, row: Any) -> bool:
    return row.leased_until is not None and row.leased_until > clock(connection)


def _entry_rows(connection: sa.Connection, run: int, after: int = 0) -> list[Any]:
    query = entries.select().where(entries.c.run == run, entries.c.seq > after)
    return list(connection.execute(query.order_by(entries.c.seq)))


def _checksum(key: str, data: str, head: str | None) -> str:
    return hashed(f"{key} {data} {head or ''}")


def _entry(row: Any, chains: Chains) -> Entry:
    if row.checksum != _checksum(row.key, row.data, row.head):
        raise DataError("A run's step is not what was recorded.")
    return Entry(row.key, loads(row.data), chains.chunks(row.head))


def _approval(run: int, id: str) -> sa.ColumnElement[bool]:
    return sa.and_(approvals.c.run == run, approvals.c.id == id)


def _pending(connection: sa.Connection, run: int) -> tuple[Approval, ...]:
    query = approvals.select().where(approvals.c.run == run).order_by(approvals.c.seq)
    found = [
        Approval(id=row.id, **{**row.call, "path": tuple(row.call["path"])})
        for row in connection.execute(query)
        if row.state == "pending"
    ]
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
            return _record(RunRow, self._row(connection, id))

    def store_id(self) -> str:
        with self.database.transaction("read") as connection:
            return str(connection.scalar(sa.select(versions.c.store_id)))

    def info(self, id: str, nonce: str | None = None) -> RunRow:
        with self.database.transaction("read") as connection:
            return _record(RunRow, self._row(connection, id, nonce))

    def entries(self, id: str, after: int = 0) -> list[tuple[int, Entry]]:
        """The journal past a sequence number. The numbers only grow, and may have gaps."""
        with self.database.transaction("read") as connection:
            rows = _entry_rows(connection, self._row(connection, id).seq, after)
            chains = Chains(connection, [row.head for row in rows])
        with self.database.guard():
            return [(row.seq, _entry(row, chains)) for row in rows]

    def get(self, id: str, nonce: str | None = None, known: Chain | None = None) -> Run:
        """The whole run. A session that `known` begins with is not read again."""
        with self.database.transaction("read") as connection:
            run = self._row(connection, id, nonce)
            rows = _entry_rows(connection, run.seq)
            held = {head: known and known.up_to(head) for head in (run.input_head, run.head)}
            unread = [head for head in held if not held[head]]
            chains = Chains(connection, [*unread, *[row.head for row in rows]])
            pending = _pending(connection, run.seq) if run.status in ("running", "waiting") else ()

        def session(head: str | None, lineage: Any) -> Session:
            return stored_session(held[head] or chains.chunks(head), lineage)

        with self.database.guard():
            journal = tuple(_entry(row, chains) for row in rows)
            return _record(
                Run,
                run,
                input=session(run.input_head, run.input_lineage),
                session=session(run.head, run.lineage),
                pending=pending,
                entries=journal,
                trace=trace_of(journal),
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
            return Page(tuple(_record(RunInfo, row) for row in rows), rows.next)

    def unfinished(self) -> list[RunRow]:
        """The runs that are due and that nobody holds, oldest first."""
        due = (runs.c.status == "running") | ((runs.c.status == "waiting") & runs.c.ready)
        due &= runs.c.leased_until.is_(None) | (runs.c.leased_until <= Now())
        with self.database.transaction("read") as connection:
            rows = connection.execute(runs.select().where(due).order_by(runs.c.seq))
            return [_record(RunRow, row) for row in rows]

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
            if only_if_due and not _record(RunRow, row).due:
                return None
            lease = {"fence": row.fence + 1, "leased_until": Now() + seconds}
            begun = {"status": "running", "ready": False, "error": None}
            _change(connection, row.seq, had_deps=row.had_deps or has_deps, **lease, **begun)
            return Lease(self.database, _reread(connection, row.seq), seconds, asked)

    def reopen(self, id: str) -> None:
        """Make a failed run due again."""
        with self.database.transaction("write") as connection:
            row = self._row(connection, id, lock=True)
            if row.status == "failed":
                _change(connection, row.seq, status="running", error=None)

    def cancel(self, id: str) -> None:
        with self.database.transaction("write") as connection:
            row = self._row(connection, id, lock=True)
            if row.status not in FINAL:
                _change(connection, row.seq, status="cancelled")

    def delete(self, id: str) -> None:
        with self.database.transaction("alone") as connection:
            row = self._row(connection, id, lock=True)
            if row.status == "running" and _is_leased(connection, row):
                raise StoreError(f"The run {id!r} is running. Cancel it, or wait for it to end.")
            journal = sa.select(entries.c.head).where(entries.c.run == row.seq)
            heads = [row.input_head, row.head, *connection.scalars(journal)]
            for column in (entries.c.run, approvals.c.run, runs.c.seq):
                connection.execute(sa.delete(column.table).where(column == row.seq))
            release(connection, heads)

    def decide(self, id: str, verdicts: Mapping[str, Verdict]) -> None:
        check_verdicts(verdicts)
        with self.database.transaction("write") as connection:
            run = self._row(connection, id, lock=True)
            news = [_decide(connection, run, key, verdict) for key, verdict in verdicts.items()]
            if any(news):
                _change(connection, run.seq, ready=True)


def _decide(connection: sa.Connection, run: Any, id: str, verdict: Verdict) -> bool:
    """Record one verdict, and say if it is new."""
    state = connection.scalar(sa.select(approvals.c.state).where(_approval(run.seq, id)))
    if state is None:
        waiting = ", ".join(repr(approval.id) for approval in _pending(connection, run.seq)[:10])
        raise ConfigError(
            f"The run {run.id!r} has no approval {id!r:.100}. Undecided: {waiting or 'none'}."
        )
    if state != "pending":
        if (state == "denied") == (verdict is True):
            earlier = "denied" if state == "denied" else "granted"
            raise ConfigError(f"The approval {id!r} was already {earlier}, and a verdict is final.")
        return False
    if run.status in FINAL:
        raise ConfigError(f"The run {run.id!r} is {run.status}, so {id!r} cannot be decided.")
    state = "granted" if verdict is True else "denied"
    reason = verdict if isinstance(verdict, str) and verdict else None
    change = approvals.update().where(_approval(run.seq, id))
    connection.execute(change.values(state=state, reason=reason))
    return True


class Lease:
    """One attempt's right to write. Each write raises `LeaseLost` once that is gone.

    Attributes:
        info: The run as it was when it was claimed.
        seconds: How long it lasts after each renewal.
        result: The session that `finish` stored.
    """

    def __init__(self, database: Database, row: Any, seconds: float, asked: float) -> None:
        self.info, self.seconds = _record(RunRow, row), seconds
        self.result: Chain | None = None
        self._database, self._row = database, row
        self._renewed, self._spent = asked, self.info.seconds
        self._run: int = row.seq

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
        info, row = self.info, self._row
        with self._database.transaction("read") as connection:
            rows = _entry_rows(connection, self._run)
            heads = [row.input_head] if input is None else []
            chains = Chains(connection, [*heads, *[entry.head for entry in rows]])
            asked = connection.execute(approvals.select().where(approvals.c.run == self._run))
            states = {approval.id: (approval.state, approval.reason) for approval in asked}
        with self._database.guard():
            if input is None:
                input = stored_session(chains.chunks(row.input_head), row.input_lineage)
                if input.id != info.input_id:
                    raise DataError("A run's input is not what was stored.")
            done = [_entry(entry, chains) for entry in rows]
        return input, Journal(done, self, nonce=info.nonce, approvals=states, seconds=info.seconds)

    def append(self, entry: Entry) -> None:
        """Add to the journal. Repeating an entry does nothing; another under its key raises."""
        with self._database.transaction("link") as connection:
            self._check(connection)
            chain, data = Chain(entry.chunks), dumps(entry.data)
            key = {"run": self._run, "key_digest": hashed(entry.key)}
            checksum = _checksum(entry.key, data, chain.head)
            row = {"key": entry.key, "data": data, "head": chain.head, "checksum": checksum}
            if insert_new(connection, entries, key | row):
                chain.write(connection)
            elif connection.scalar(sa.select(entries.c.checksum).filter_by(**key)) != checksum:
                raise StoreError(f"The run {self.info.id!r} already has a step {entry.key!r}.")

    def ask(self, approval: Approval) -> None:
        """Add a pending approval, unless the run has one with its id."""
        call = {name: getattr(approval, name) for name in ("name", "arguments", "call_id", "path")}
        row = {"run": self._run, "id": approval.id, "call": call, "state": "pending"}
        with self._database.transaction("write") as connection:
            self._check(connection)
            insert_new(connection, approvals, row)

    def use(self, approval_id: str) -> None:
        """Spend a granted approval, before its tool starts."""
        granted = _approval(self._run, approval_id) & (approvals.c.state == "granted")
        with self._database.transaction("write") as connection:
            self._check(connection)
            spend = approvals.update().where(granted).values(state="used")
            if not connection.execute(spend).rowcount:
                raise StoreError(f"The approval {approval_id!r} is not granted, or was used.")

    def renew(self, seconds_spent: float) -> None:
        """Extend the lease, and note the time that all of the run's attempts have taken."""
        asked = time.monotonic()
        with self._database.transaction("write") as connection:
            self._check(connection)
            _change(connection, self._run, leased_until=Now() + self.seconds, seconds=seconds_spent)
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
        forget_keys: Iterable[str] = (),
        failure: object = None,
    ) -> RunRow:
        """End the attempt, and delete the entries `forget_keys`. A cancelled run stays so."""
        values: dict[str, object] = {"leased_until": None, "seconds": seconds}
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
            for batch in batches(map(hashed, forget_keys)):
                forgotten = (entries.c.run == self._run) & entries.c.key_digest.in_(batch)
                unused += connection.scalars(sa.select(entries.c.head).where(forgotten))
                connection.execute(entries.delete().where(forgotten))
            _change(connection, self._run, **values)
            if any(unused):
                release(connection, unused)
            return _record(RunRow, _reread(connection, self._run))

    def _holds_more(self, connection: sa.Connection, chain: Chain) -> bool:
        """Whether an earlier attempt stored a session that goes further than `chain`."""
        head, input = self._row.head, self._row.input_head
        return head != input and (chain.head == input or begins_with(connection, head, chain.head))
