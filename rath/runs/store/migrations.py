"""The store's schema version, and the migrations from older versions."""

from __future__ import annotations

import os
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import sqlalchemy as sa

from rath._base.jsonvalue import digest, loads
from rath.errors import DataError, StoreError
from rath.journal import keys
from rath.runs.store.schema import (
    approvals,
    chat_extras,
    conversations,
    due_index,
    encoders,
    entries,
    memories,
    menus,
    metadata,
    rate_limits,
    routes,
    runs,
    versions,
)


def _to_version_2(connection: sa.Connection) -> None:
    """Migrate a store of release 0.1.0.

    Runs gain their unfinished steps and their conversations. Approvals gain their step's key and
    the model's raw arguments. The other new tables start empty.
    """
    connection.exec_driver_sql(
        "ALTER TABLE rath_runs ADD COLUMN unfinished TEXT DEFAULT 'null' NOT NULL"
    )
    due_index.create(connection)
    _add_conversations(connection)
    metadata.create_all(connection, [menus, routes, encoders, memories], checkfirst=False)
    unended = sa.select(runs.c.seq).where(runs.c.status.not_in(("done", "cancelled")))
    going_on = set(connection.scalars(unended))
    for run in list(connection.scalars(sa.select(approvals.c.run).distinct())):
        # One damaged run must not make the whole store unusable. It is reported when it is read.
        with suppress(DataError, LookupError, TypeError, ValueError, AttributeError):
            _locate_approvals(
                connection, run, _recorded_calls(connection, run) if run in going_on else []
            )
    from rath.runs.store.released_chats import migrate_chats  # It needs this module.

    rate_limits.create(connection)
    chat_extras.create(connection)
    migrate_chats(connection)


def _add_conversations(connection: sa.Connection) -> None:
    """A run may be a turn. Only a server gave runs an owner, and now a program can."""
    added = "executor", "conversation", "parent", "history", "message_id", "provider", "crashes"
    for name in (*added, "screens"):
        column = sa.schema.CreateColumn(runs.c[name]).compile(connection)
        connection.exec_driver_sql(f"ALTER TABLE rath_runs ADD COLUMN {column}")
    [index] = [index for index in runs.indexes if "conversation" in index.columns]
    index.create(connection)
    conversations.create(connection)
    executor = sa.case((runs.c.owner.is_(None), "program"), else_="server")
    connection.execute(runs.update().values(message_id=runs.c.input_id, executor=executor))


def _locate_approvals(
    connection: sa.Connection, run: int, calls: list[tuple[str, str, str, str]]
) -> None:
    columns = approvals.c.seq, approvals.c.id, approvals.c.call
    asked = list(connection.execute(sa.select(*columns).where(approvals.c.run == run)))
    for row in asked:
        # An id is a digest of its call, and of how many grants for that call were used before.
        found = (
            {"key": key, "text": text}
            for key, scope, name, text in calls
            for used in range(len(asked) if name == row.call["name"] else 0)
            if digest([scope, row.call["call_id"], name, text, used])[:16] == row.id
        )
        call = {**row.call, **next(found, {"key": "", "text": ""})}
        connection.execute(approvals.update().where(approvals.c.seq == row.seq).values(call=call))


def _recorded_calls(connection: sa.Connection, run: int) -> list[tuple[str, str, str, str]]:
    """The step key, the scope, the tool and the arguments of each call in a recorded reply."""
    from rath.runs.store.chains import Chains  # It needs the database, which needs this module.

    query = sa.select(entries.c.key, entries.c.data, entries.c.head).where(entries.c.run == run)
    rows = list(connection.execute(query))
    chains, calls = Chains(connection, [row.head for row in rows]), []
    for row in rows:
        if (data := loads(row.data))["step"]["kind"] == "request" and "value" in data:
            for at, call in enumerate(chains.chunks(row.head)[0].tool_calls, 1):
                key = keys.following(row.key, at)
                calls.append((key, data["step"]["scope_id"], call.name, call.arguments))
    return calls


# MIGRATIONS[0] takes version 1 to version 2, and so on. The new version is also what keeps an older
# rath out.
MIGRATIONS: list[Callable[[sa.Connection], object]] = [_to_version_2]


def current_version() -> int:
    return len(MIGRATIONS) + 1


def stored_version(connection: sa.Connection, label: str) -> int:
    """The version of the tables, or 0 in an empty database. Raises if they are not ours to use."""
    inspector = sa.inspect(connection)
    names = {*inspector.get_table_names(), *inspector.get_view_names()}
    if not names:
        return 0
    if versions.name not in names:
        raise StoreError(
            f"{label} is not a rath store: it holds other tables, such as {min(names)!r}. "
            "Give rath a file, a database or a schema of its own."
        )
    found: list[Any] = list(connection.scalars(sa.select(versions.c.version)))
    if len(found) != 1 or not isinstance(version := found[0], int) or version < 1:
        raise StoreError(f"{label} is damaged: it has no schema version. Restore it from a backup.")
    if version > current_version():
        raise StoreError(
            f"{label} has schema version {version}, and this rath knows versions up to "
            f"{current_version()}. Upgrade rath to open it."
        )
    if version == current_version() and (missing := metadata.tables.keys() - names):
        raise StoreError(f"{label} is damaged: {min(missing)} is gone. Restore it from a backup.")
    return version


def upgrade(connection: sa.Connection, label: str) -> None:
    """Create or migrate the tables, in a transaction that keeps other writers out."""
    version = stored_version(connection, label)
    if version == 0:
        metadata.create_all(connection, checkfirst=False)
        row = {"version": current_version(), "store_id": os.urandom(8).hex()}
        connection.execute(versions.insert(), row)
    elif version < current_version():
        for step in MIGRATIONS[version - 1 :]:
            step(connection)
        connection.execute(versions.update().values(version=current_version()))
