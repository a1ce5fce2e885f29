"""Saved sessions in the database."""

from __future__ import annotations

from typing import Any

import attrs
import sqlalchemy as sa

from rath.errors import ConfigError, ConflictError, NotFoundError
from rath.runs.records import Page, SavedSession
from rath.runs.store.chains import Chain, Chains, release, stored_session
from rath.runs.store.database import Database, clock, read_page
from rath.runs.store.schema import checked_name, sessions
from rath.runs.store.statements import insert_new
from rath.session.session import Session


class SessionRows:
    def __init__(self, database: Database) -> None:
        self._database = database

    def save(self, session: Session, name: str | None, replace: bool) -> str:
        if not isinstance(session, Session):
            raise ConfigError(f"save takes a Session, not a {type(session).__name__}.")
        id = session.id  # A pending session raises its own error here.
        name = id if name is None else checked_name(name, "A session's name")
        with self._database.guard():
            chain = Chain(session.chunk_table)
        row = {
            "name": name,
            "id": id,
            "head": chain.head,
            "lineage": attrs.asdict(session.lineage),
            "chunks": len(session.chunk_table),
        }
        with (
            self._database.erasing()
            if replace
            else self._database.transaction("link") as connection
        ):
            replaced = []
            while not insert_new(connection, sessions, row | {"saved": clock(connection)}):
                same_name = sessions.select().where(sessions.c.name == name).with_for_update()
                for old in connection.execute(same_name).all():
                    if not replace and session.chunk_table[: old.chunks].id != old.id:
                        raise ConflictError(
                            f"The session {name!r} has messages that this one lacks. Load it "
                            "and go on from there, or pass replace=True to drop them."
                        )
                    connection.execute(sessions.delete().where(sessions.c.seq == old.seq))
                    replaced.append(old.head)
            chain.write(connection)
            if replaced:
                release(connection, replaced)
        return id

    def load(self, name_or_id: str) -> Session:
        with self._database.transaction("read") as connection:
            row = self._find(connection, name_or_id)[0]
            chains = Chains(connection, (), sessions=[row.head])
        with self._database.guard():
            return stored_session(chains.table(row.head), row.lineage)

    def page(self, limit: int, after: str | None, prefix: str) -> Page[SavedSession]:
        where = []
        if prefix != "":
            checked_name(prefix, "A prefix")
            # LIKE would ignore letter case on SQLite only.
            start = sa.literal(prefix, sessions.c.name.type)
            where.append(sa.func.substr(sessions.c.name, 1, sa.func.length(start)) == start)
        rows = read_page(self._database, sessions, limit, after, *where)
        saved = [
            SavedSession(
                id=row.id,
                name=None if row.name == row.id else row.name,
                chunks=row.chunks,
                saved=row.saved,
            )
            for row in rows
        ]
        return Page(tuple(saved), rows.next)

    def delete(self, name_or_id: str) -> None:
        with self._database.erasing() as connection:
            row, *others = self._find(connection, name_or_id)
            if others:
                raise ConfigError(
                    f"The session {row.id} is saved under several names, such as {row.name!r} "
                    f"and {others[0].name!r}. Delete it by name."
                )
            connection.execute(sessions.delete().where(sessions.c.seq == row.seq))
            release(connection, [row.head])

    def _find(self, connection: sa.Connection, name_or_id: str) -> list[Any]:
        checked_name(name_or_id, "A session's name or id")
        for column in (sessions.c.name, sessions.c.id):
            query = sessions.select().where(column == name_or_id).order_by(sessions.c.seq.desc())
            if rows := connection.execute(query.limit(2)).all():
                return list(rows)
        raise NotFoundError(f"There is no session {name_or_id!r} in {self._database.label}.")
