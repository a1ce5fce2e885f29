"""The requests that count against a shared rate limit. Times are by the database's clock."""

from __future__ import annotations

from collections.abc import Callable

import sqlalchemy as sa

from rath.runs.store.database import Database, lock_name
from rath.runs.store.schema import Now, rate_limits

_LOCK_CLASS = int.from_bytes(b"rate")
_NAMED = rate_limits.c.name == sa.bindparam("limit")
_FORGET = rate_limits.delete().where(
    _NAMED, rate_limits.c.ends <= sa.select(Now()).scalar_subquery()
)
_SUMS = sa.select(sa.func.count(), sa.func.coalesce(sa.func.sum(rate_limits.c.tokens), 0)).where(
    _NAMED
)
_ADD = rate_limits.insert().values(ends=Now() + sa.bindparam("seconds", type_=sa.Double))
_REMOVE = rate_limits.delete().where(rate_limits.c.id == sa.bindparam("request"))


class RateRows:
    def __init__(self, database: Database, name: str) -> None:
        self._database, self._name = database, name

    def take(
        self, id: str, tokens: int, seconds: float, fits: Callable[[int, int, int], bool]
    ) -> bool:
        """Add a request if `fits` accepts it, given the current request and token counts."""
        with self._database.transaction("write") as connection:
            lock_name(connection, _LOCK_CLASS, self._name)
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
