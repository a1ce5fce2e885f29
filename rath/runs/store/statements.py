"""Fast paths for the statements that every step of a run executes.

On SQLite they go straight to the driver, because SQLAlchemy takes several times as long to run one
as SQLite does. SQLAlchemy still writes their SQL, once.
"""

from __future__ import annotations

import functools
import sqlite3
from collections.abc import Callable
from typing import Any, cast

import sqlalchemy as sa
from sqlalchemy.dialects import sqlite

Encoder = Callable[[Any], Any]

_SQLITE = sqlite.dialect(paramstyle="named")


def sqlite_driver(connection: sa.Connection) -> sqlite3.Connection | None:
    driver = connection.connection.dbapi_connection
    return driver if isinstance(driver, sqlite3.Connection) else None


class Lookup:
    """A query for one text value, whose parameters are plain strings or numbers."""

    def __init__(self, query: sa.Select[Any]) -> None:
        self._query, self._sql = query, str(query.compile(dialect=_SQLITE))

    def __call__(self, connection: sa.Connection, **values: str | int) -> str | None:
        if (driver := sqlite_driver(connection)) is None:
            return cast(str | None, connection.scalar(self._query, values))
        rows = driver.execute(self._sql, values).fetchall()
        return rows[0][0] if rows else None


@functools.cache
def _postgres_insert(table: sa.Table) -> sa.Insert:
    from sqlalchemy.dialects import postgresql  # It takes 2 MiB, which SQLite does without.

    insert = postgresql.insert(table).on_conflict_do_nothing()
    return insert.inline().execution_options(preserve_rowcount=True)


@functools.cache
def _sqlite_insert(table: sa.Table, *columns: str) -> tuple[str, list[tuple[str, Encoder]]]:
    """The SQL, and the encoder of each column that has one."""
    insert = sqlite.insert(table).on_conflict_do_nothing().inline()
    encoders = {name: table.c[name].type.bind_processor(_SQLITE) for name in columns}
    sql = str(insert.compile(dialect=_SQLITE, column_keys=columns))
    return sql, [(name, encode) for name, encode in encoders.items() if encode]


def insert_new(connection: sa.Connection, table: sa.Table, *rows: dict[str, Any]) -> bool:
    """Insert the rows that the table does not have yet, and say if there were any."""
    if not rows:
        return False
    if (driver := sqlite_driver(connection)) is None:
        return connection.execute(_postgres_insert(table), rows).rowcount > 0
    sql, encoders = _sqlite_insert(table, *rows[0])
    if encoders:
        rows = tuple(row | {name: encode(row[name]) for name, encode in encoders} for row in rows)
    return driver.executemany(sql, rows).rowcount > 0
