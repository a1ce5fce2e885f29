"""Conversations in the database.

A conversation is a tree of runs. Each names its conversation and the turn that it follows, and the
conversation's own row names the latest of them.
"""

from __future__ import annotations

from typing import Any

import sqlalchemy as sa

from rath._base.jsonvalue import digest
from rath.errors import NotFoundError
from rath.runs.records import ConversationInfo, Page, RunInfo
from rath.runs.store.chains import Chains
from rath.runs.store.database import Database, read_page
from rath.runs.store.deletion import delete_runs
from rath.runs.store.rows import reread_run, run_record
from rath.runs.store.schema import checked_name, conversations, runs
from rath.runs.store.statements import insert_new
from rath.runs.store.stored_run import StoredRun
from rath.session.session import Session

_TITLE_CHARS = 80
_NAMED = conversations.c.key_digest == sa.bindparam("digest")
_FIND = conversations.select().where(_NAMED)
_LOCK = _FIND.with_for_update()
_MOVE = conversations.update().where(_NAMED)


def _key(name: str, owner: str | None) -> dict[str, str]:
    checked_name(name, "A conversation's name")
    return {"digest": digest([owner if owner is None else checked_name(owner, "An owner"), name])}


def turns_of(name: str, owner: str | None) -> sa.ColumnElement[bool]:
    return (runs.c.conversation == name) & (runs.c.owner == owner)


def latest_turn(
    connection: sa.Connection, name: str, owner: str | None, *, lock: bool = False
) -> int | None:
    """The number of the conversation's latest run, or `None` if there is no such conversation."""
    row = connection.execute(_LOCK if lock else _FIND, _key(name, owner)).first()
    return None if row is None else int(row.latest)


def add_conversation(connection: sa.Connection, run: Any, first_message: str) -> bool:
    """Create a conversation from its first run's row. Return `False` if it already exists."""
    row = {
        "owner": run.owner or "",
        "name": run.conversation,
        "key_digest": _key(run.conversation, run.owner)["digest"],
        "title": _title(first_message),
        "latest": run.seq,
        "created": run.created,
        "updated": run.created,
    }
    return insert_new(connection, conversations, row)


def _title(message: str) -> str:
    return " ".join(message[: _TITLE_CHARS * 10].split())[:_TITLE_CHARS]


def retitle(connection: sa.Connection, deleted: Any) -> None:
    """The title quotes the oldest turn, so it must not outlive that turn's deletion."""
    name, owner = deleted.conversation, deleted.owner
    query = sa.select(runs.c.seq, runs.c.input_head).where(turns_of(name, owner))
    oldest = connection.execute(query.order_by(runs.c.seq).limit(1)).first()
    if oldest is not None and oldest.seq > deleted.seq:
        chunks = Chains(connection, [oldest.input_head]).chunks(oldest.input_head)
        first = next((chunk.text for chunk in chunks if chunk.kind == "user"), "")
        connection.execute(_MOVE, _key(name, owner) | {"title": _title(first)})


def set_latest_turn(connection: sa.Connection, run: Any) -> None:
    latest = {"latest": run.seq, "updated": run.created}
    connection.execute(_MOVE, _key(run.conversation, run.owner) | latest)


class ConversationRows:
    def __init__(self, database: Database) -> None:
        self._database = database

    def _latest(self, connection: sa.Connection, name: str, owner: str | None) -> int:
        if (latest := latest_turn(connection, name, owner)) is None:
            whose = "without an owner" if owner is None else f"of {owner!r}"
            raise NotFoundError(
                f"There is no conversation {name!r} {whose} in {self._database.label}."
            )
        return latest

    def session(self, name: str, owner: str | None) -> Session:
        with self._database.transaction("read") as connection:
            row = reread_run(connection, self._latest(connection, name, owner))
            stored = StoredRun(self._database, connection, row, only_session_after=True)
        return stored.session_after()

    def turns(self, name: str, owner: str | None) -> tuple[RunInfo, ...]:
        with self._database.transaction("read") as connection:
            self._latest(connection, name, owner)
            query = runs.select().where(turns_of(name, owner)).order_by(runs.c.seq)
            return tuple(run_record(RunInfo, row) for row in connection.execute(query))

    def page(self, owner: str | None, limit: int, after: str | None) -> Page[ConversationInfo]:
        own = conversations.c.owner == ("" if owner is None else checked_name(owner, "An owner"))
        rows = read_page(
            self._database, conversations, limit, after, own, by=conversations.c.latest
        )
        found = (
            ConversationInfo(
                name=row.name,
                owner=owner,
                title=row.title,
                created=row.created,
                updated=row.updated,
            )
            for row in rows
        )
        return Page(tuple(found), rows.next)

    def delete(self, name: str, owner: str | None) -> None:
        with self._database.erasing() as connection:
            self._latest(connection, name, owner)
            connection.execute(conversations.delete().where(_NAMED), _key(name, owner))
            delete_runs(connection, turns_of(name, owner))
