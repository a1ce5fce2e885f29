"""Reading and changing the rows of a run."""

from __future__ import annotations

from typing import Any, TypeVar

import attrs
import sqlalchemy as sa

from rath._base.jsonvalue import loads
from rath.errors import DataError
from rath.journal.entry import Entry, Pause
from rath.journal.journal import Journal, Log
from rath.runs.records import RunInfo
from rath.runs.store.chains import (
    Chains,
    hashed,
    stored_session,
)
from rath.runs.store.database import Database
from rath.runs.store.schema import Now, approvals, entries, runs
from rath.session.budget import Budget
from rath.session.session import Session

Info = TypeVar("Info", bound=RunInfo)

# Building a statement takes longer than running it.
_CHANGE = runs.update().where(runs.c.seq == sa.bindparam("run")).values(updated=Now())
_BY_NUMBER = runs.select().where(runs.c.seq == sa.bindparam("run"))
_BY_ID = runs.select().where(runs.c.id == sa.bindparam("wanted"))
_LOCK_BY_ID = _BY_ID.with_for_update()
_ENTRIES = (
    entries.select()
    .where(entries.c.run == sa.bindparam("of"), entries.c.seq > sa.bindparam("after"))
    .order_by(entries.c.seq)
)


def run_record(kind: type[Info], row: Any, **given: Any) -> Info:
    """Build a run's record from its row. `given` supplies the fields that are not columns."""
    given["budget"] = None if row.budget is None else Budget(**row.budget)
    names = (field.alias for field in attrs.fields(kind) if field.alias not in given)
    return kind(**{name: getattr(row, name) for name in names}, **given)


def change_run(connection: sa.Connection, seq: int, **values: object) -> None:
    connection.execute(_CHANGE, {"run": seq, **values})


def reread_run(connection: sa.Connection, seq: int) -> Any:
    return connection.execute(_BY_NUMBER, {"run": seq}).one()


def find_run(connection: sa.Connection, id: str, *, lock: bool = False) -> Any:
    return connection.execute(_LOCK_BY_ID if lock else _BY_ID, {"wanted": id}).first()


def entry_rows(connection: sa.Connection, run: int, after: int = 0) -> list[Any]:
    return list(connection.execute(_ENTRIES, {"of": run, "after": after}).all())


def checksum_of(key: str, data: str, head: str | None) -> str:
    return hashed(f"{key} {data} {head or ''}")


def read_entry(row: Any, chains: Chains) -> Entry:
    if row.checksum != checksum_of(row.key, row.data, row.head):
        raise DataError("A run's step is not what was recorded.")
    return Entry(row.key, loads(row.data), chains.chunks(row.head))


def is_approval(run: int, id: str) -> sa.ColumnElement[bool]:
    return sa.and_(approvals.c.run == run, approvals.c.id == id)


def read_pauses(connection: sa.Connection, run: int) -> list[Pause]:
    query = approvals.select().where(approvals.c.run == run).order_by(approvals.c.seq)
    return [
        Pause(row.id, row.call["key"], row.call, row.state, row.reason)
        for row in connection.execute(query)
    ]


def read_unfinished(row: Any) -> list[Entry]:
    return [Entry(key, data) for key, data in (row.unfinished or {}).items()]


def read_journal(
    database: Database, row: Any, log: Log | None, input: Session | None = None
) -> tuple[Session, Journal]:
    """A run's input, unless the caller has it, and its journal."""
    with database.transaction("read") as connection:
        rows = entry_rows(connection, row.seq)
        heads = [row.input_head] if input is None else []
        known = database.recent.of(row)
        chains = Chains(connection, [entry.head for entry in rows], sessions=heads, known=known)
        pauses = read_pauses(connection, row.seq)
    with database.guard():
        if input is None:
            input = stored_session(chains.table(row.input_head), row.input_lineage)
            if input.id != row.input_id:
                raise DataError("A run's input is not what was stored.")
        journal = Journal(
            [read_entry(entry, chains) for entry in rows],
            log,
            nonce=row.nonce,
            pauses=pauses,
            unfinished=read_unfinished(row),
            # Release 0.1.0 kept nothing of the step that a run failed at.
            lost_a_failure=row.unfinished is None and row.failure is not None,
            seconds=row.seconds,
        )
    return input, journal
