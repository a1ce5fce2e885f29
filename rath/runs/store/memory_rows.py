"""The memories of each owner, with their vectors."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import sqlalchemy as sa

from rath.runs.records import Page
from rath.runs.store.chains import batches
from rath.runs.store.database import Database, clock, lock_name, read_page
from rath.runs.store.lease import Lease
from rath.runs.store.schema import encoders, memories

_LOCK_CLASS = int.from_bytes(b"memo")
_OWNED = memories.c.owner == sa.bindparam("whose")
_STATE = sa.select(sa.func.count(), sa.func.coalesce(sa.func.max(memories.c.seq), 0)).where(_OWNED)
_RECORDS = sa.select(memories.c.seq, memories.c.id, memories.c.text, memories.c.created)
_NEWER = (
    sa.select(memories.c.seq, memories.c.text, memories.c.encoder, memories.c.vector)
    .where(_OWNED, memories.c.seq > sa.bindparam("last"))
    .order_by(memories.c.seq)
)
_SET_VECTOR = memories.update().where(memories.c.seq == sa.bindparam("number"))


class MemoryRows:
    """The queries on memories. Each one that reads or deletes a memory filters by its owner."""

    def __init__(self, database: Database) -> None:
        self.database = database

    def add(
        self, owner: str, rows: Mapping[str, Mapping[str, Any]], most: int, log: object
    ) -> dict[str, Any] | None:
        """Insert the rows that are new, and return the record for each id.

        If the owner would then have more than `most`, store nothing and return `None`. `log` is the
        calling run's lease, if there is one.
        """
        # This mode never overlaps a deletion.
        with self.database.transaction("link") as connection:
            if isinstance(log, Lease) and self._is_in(log._database):
                log._check(connection)  # Otherwise a fact could outlive its deleted owner.
            _lock(connection, owner)
            found = {row.id: row for row in _records(connection, owner, memories.c.id, list(rows))}
            if new := [id for id in rows if id not in found]:
                if connection.execute(_STATE, {"whose": owner}).one()[0] + len(new) > most:
                    return None
                shared = {"owner": owner, "created": clock(connection)}
                connection.execute(memories.insert(), [{"id": i, **rows[i], **shared} for i in new])
                found |= {row.id: row for row in _records(connection, owner, memories.c.id, new)}
            return found

    def _is_in(self, other: Database) -> bool:
        """Whether that is this database, which may have been opened twice."""
        place = self.database._place
        return other is self.database or (place is not None and other._place == place)

    def get(self, owner: str, numbers: Sequence[int]) -> list[Any]:
        """The records with these numbers, in this order, without any that is gone."""
        with self.database.transaction("read") as connection:
            found = {row.seq: row for row in _records(connection, owner, memories.c.seq, numbers)}
        return [found[number] for number in numbers if number in found]

    def page(self, owner: str, limit: int, after: str | None) -> Page[Any]:
        return read_page(self.database, memories, limit, after, memories.c.owner == owner)

    def delete(self, owner: str, id: str) -> bool:
        """Delete a memory, and return whether it existed."""
        with self.database.transaction("read") as connection:  # Erasing holds up other writers.
            if not _records(connection, owner, memories.c.id, [id]):
                return False
        with self.database.erasing() as connection:
            connection.execute(
                memories.delete().where(_OWNED, memories.c.id == id), {"whose": owner}
            )
        return True

    def changes(self, owner: str, known: Collection[int]) -> tuple[Sequence[Any], set[int]]:
        """Return the rows newer than the `known` numbers, and the known numbers that are gone."""
        newest = max(known, default=0)
        given = {"whose": owner, "last": newest}
        with self.database.transaction("read") as connection:
            count, last = connection.execute(_STATE, given).one()
            new = connection.execute(_NEWER, given).all() if last > newest else []
            if count == len(known) + len(new):
                return new, set()
            present = connection.scalars(sa.select(memories.c.seq).where(_OWNED), given)
            return new, set(known).difference(present)

    def encoder(self, probe: bytes, is_same: Callable[[bytes], bool]) -> int:
        """The number under which the store keeps the vectors of the encoder with this probe."""
        query = sa.select(encoders).order_by(encoders.c.seq)

        def find(connection: sa.Connection) -> int:
            return next((r.seq for r in connection.execute(query).all() if is_same(r.probe)), 0)

        with self.database.transaction("read") as connection:
            if number := find(connection):
                return number
        with self.database.transaction("write") as connection:
            _lock(connection, "")  # No owner has this name.
            if not find(connection):
                connection.execute(encoders.insert(), {"probe": probe})
            return find(connection)

    def set_vectors(self, owner: str, encoder: int, vectors: Mapping[int, bytes]) -> None:
        """Keep the vectors of the memories that are still there."""
        rows = [{"number": n, "encoder": encoder, "vector": v} for n, v in vectors.items()]
        # This mode never overlaps a deletion.
        with self.database.transaction("link") as connection:
            _lock(connection, owner)
            connection.execute(_SET_VECTOR, rows)


def _records(
    connection: sa.Connection, owner: str, column: sa.Column[Any], values: Sequence[Any]
) -> list[Any]:
    queries = (_RECORDS.where(_OWNED, column.in_(batch)) for batch in batches(values))
    return [row for query in queries for row in connection.execute(query, {"whose": owner})]


def _lock(connection: sa.Connection, owner: str) -> None:
    """One writer for an owner at a time, as SQLite has anyway.

    So the limit holds, and an owner's rows appear in the order of their numbers, on which
    `changes` relies.
    """
    lock_name(connection, _LOCK_CLASS, owner)
