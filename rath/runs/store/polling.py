"""The queries that a server polls. Each reads little more than it returns."""

from __future__ import annotations

from collections.abc import Collection

import sqlalchemy as sa

from rath.runs.records import RunRow
from rath.runs.store.chains import batches
from rath.runs.store.database import Database, clock
from rath.runs.store.rows import run_record
from rath.runs.store.schema import Now, entries, runs

_LAST_ENTRY = sa.select(sa.func.max(entries.c.seq)).where(entries.c.run == runs.c.seq)
_PROGRESS = sa.select(
    runs.c.id, runs.c.seq, runs.c.status, runs.c.ready, runs.c.fence, _LAST_ENTRY.scalar_subquery()
).where(runs.c.id.in_(sa.bindparam("ids", expanding=True)))


def progress_of(database: Database, ids: Collection[str]) -> dict[str, object]:
    """For each run, a value that changes with its status and steps, but not its lease."""
    with database.transaction("read") as connection:
        found = (connection.execute(_PROGRESS, {"ids": batch}).all() for batch in batches(ids))
        return {row[0]: tuple(row) for rows in found for row in rows}


def due_runs(
    database: Database, workflows: Collection[str], limit: int, *, after: int = 0, since: float = 0
) -> tuple[list[tuple[int, RunRow]], float]:
    """Return the oldest unleased server runs that are due, and the database's time.

    Each run comes with its row number, for a later call's `after`. With `since`, only runs that
    changed or lost their lease at that time or later are returned.
    """
    where = (
        runs.c.workflow.in_(workflows),
        # A program's own run may need that program's deps.
        runs.c.executor == "server",
        runs.c.leased_until.is_(None) | (runs.c.leased_until <= Now()),
        runs.c.seq > after,
        (runs.c.updated >= since) | (runs.c.leased_until >= since),
    )
    # Two queries, so that each can use the index.
    kinds = runs.c.status == "running", (runs.c.status == "waiting") & (runs.c.ready == sa.true())
    due = sa.union_all(*(sa.select(runs.c.seq).where(kind, *where) for kind in kinds))
    query = runs.select().where(runs.c.seq.in_(due.order_by("seq").limit(limit)))
    with database.transaction("read") as connection:
        now, rows = clock(connection), connection.execute(query.order_by(runs.c.seq))
        return [(row.seq, run_record(RunRow, row)) for row in rows], now
