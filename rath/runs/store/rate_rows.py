"""The requests that count against a shared rate limit. Times are by the database's clock."""

from __future__ import annotations

import zlib
from collections.abc import Callable
from typing import TYPE_CHECKING

import sqlalchemy as sa

from rath.runs.store.schema import Escaped, Now, metadata

if TYPE_CHECKING:
    from rath.runs.store.database import Database

counted = sa.Table(
    "rath_rate_limits",
    metadata,
    sa.Column("id", sa.Text, primary_key=True),
    sa.Column("name", Escaped, nullable=False, index=True),
    sa.Column("tokens", sa.BigInteger, nullable=False),
    sa.Column("ends", sa.Double, nullable=False),
)
_LOCK_CLASS = int.from_bytes(b"rate")
_NAMED = counted.c.name == sa.bindparam("limit")
_FORGET = counted.delete().where(_NAMED, counted.c.ends <= sa.select(Now()).scalar_subquery())
_SUMS = sa.select(sa.func.count(), sa.func.coalesce(sa.func.sum(counted.c.tokens), 0)).where(_NAMED)
_ADD = counted.insert().values(ends=Now() + sa.bindparam("seconds", type_=sa.Double))
_REMOVE = counted.delete().where(counted.c.id == sa.bindparam("request"))


class RateRows:
    def __init__(self, database: Database, name: str) -> None:
        self._database, self._name = database, name

    def take(
        self, id: str, tokens: int, seconds: float, fits: Callable[[int, int, int], bool]
    ) -> bool:
        """Add a request if `fits` accepts it, given the current request and token counts."""
        with self._database.transaction("write") as connection:
            self._lock(connection)
            connection.execute(_FORGET, {"limit": self._name})
            requests, total = connection.execute(_SUMS, {"limit": self._name}).one()
            if found := fits(requests, int(total), tokens):
                self._add(connection, id, tokens, seconds)
            return found

    def settle(self, id: str, tokens: int, seconds: float) -> None:
        with self._database.transaction("write") as connection:
            connection.execute(_REMOVE, {"request": id})
            self._add(connection, id, tokens, seconds)

    def _add(self, connection: sa.Connection, id: str, tokens: int, seconds: float) -> None:
        row = {"id": id, "name": self._name, "tokens": tokens, "seconds": seconds}
        connection.execute(_ADD, row)

    def _lock(self, connection: sa.Connection) -> None:
        """SQLite has one writer at a time anyway."""
        if connection.dialect.name == "postgresql":
            key = zlib.crc32(self._name.encode(errors="replace")) >> 1
            keys = (sa.cast(number, sa.Integer) for number in (_LOCK_CLASS, key))
            connection.execute(sa.select(sa.func.pg_advisory_xact_lock(*keys)))
