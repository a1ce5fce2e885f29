"""Deleting runs and owners.

Tables are found by their columns, so that a new table cannot be forgotten. A row with a `run`
column is deleted with that run, and a row with an `owner` column with that owner.
"""

from __future__ import annotations

from typing import Any

import sqlalchemy as sa

from rath.runs.records import served_owner
from rath.runs.store.chains import release
from rath.runs.store.chats import hashed_owner
from rath.runs.store.schema import HEADS, conversations, metadata, runs


def delete_runs(connection: sa.Connection, which: sa.ColumnElement[bool]) -> None:
    """Remove runs, and the content that nothing else uses, in an "alone" transaction."""
    numbers = sa.select(runs.c.seq).where(which)
    # Lock the runs, so that a live attempt can add no more rows.
    connection.execute(numbers.with_for_update()).all()
    parts = {t: t.c.run.in_(numbers) for t in metadata.tables.values() if "run" in t.c}
    _delete(connection, parts | {runs: which})


def delete_owner(connection: sa.Connection, owner: str) -> None:
    names = owner, served_owner(owner), hashed_owner(owner)
    delete_runs(connection, runs.c.owner.in_(names))
    owned = (table for table in metadata.tables.values() if "owner" in table.c)
    _delete(connection, {table: table.c.owner.in_(names) for table in owned})


def _delete(connection: sa.Connection, rows: dict[sa.Table, sa.ColumnElement[bool]]) -> None:
    heads: set[str | None] = set()
    for head in HEADS:
        if head.table in rows:
            heads.update(connection.scalars(sa.select(head).where(rows[head.table])))
    for table, which in rows.items():
        connection.execute(table.delete().where(which))
    release(connection, heads)


def unlink_turn(connection: sa.Connection, run: Any) -> None:
    """Remove a deleted run from its conversation. Delete the conversation if it is now empty."""
    turns = (runs.c.conversation == run.conversation) & (runs.c.owner == run.owner)
    own = (conversations.c.name == run.conversation) & (conversations.c.owner == (run.owner or ""))
    connection.execute(
        runs.update().where(turns, runs.c.parent == run.id).values(parent=run.parent)
    )
    query = sa.select(runs.c.seq, runs.c.created).where(turns).order_by(runs.c.seq.desc())
    if (latest := connection.execute(query.limit(1)).first()) is None:
        connection.execute(conversations.delete().where(own))
    else:
        change = conversations.update().where(own)
        connection.execute(change.values(latest=latest.seq, updated=latest.created))
