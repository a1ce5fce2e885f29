"""What the browser chat keeps beside its conversations, and how it names their owners."""

from __future__ import annotations

import hashlib
import json
from typing import TYPE_CHECKING, Any

import sqlalchemy as sa

from rath._base.jsonvalue import digest
from rath.runs.store.schema import conversations, runs, searches

if TYPE_CHECKING:
    from rath.runs.store.database import Database


def name_digest(*parts: str | None) -> str:
    """Stored names contain it, so it must not change."""
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:32]


def hashed_owner(name: str) -> str:
    """The owner for a browser's cookie, which must not be stored.

    Release 0.1.0 kept only this digest of a signed-in user too, so their migrated conversations
    have such an owner until `claim` is told the name.
    """
    return f"browser/{name_digest(name)}"


def claim(database: Database, owner: str, prefix: str) -> None:
    """Give an owner the migrated conversations whose names have this prefix."""
    hashed = hashed_owner(owner)
    query = sa.select(conversations.c.seq, conversations.c.name).filter_by(owner=hashed)
    with database.transaction("read") as connection:
        found = [row for row in connection.execute(query) if row.name.startswith(prefix)]
    for seq, name in found:
        with database.transaction("write") as connection:
            own = conversations.update().filter_by(seq=seq)
            connection.execute(own.values(owner=owner, key_digest=digest([owner, name])))
            turns = runs.update().filter_by(conversation=name, owner=hashed)
            connection.execute(turns.values(owner=owner))


def add_search(database: Database, run_id: str, search: Any) -> None:
    """Keep a file search with its run, unless that has been deleted."""
    with database.transaction("write") as connection:
        run = sa.select(runs.c.seq).filter_by(id=run_id).with_for_update()
        if (seq := connection.scalar(run)) is not None:
            connection.execute(searches.insert(), {"run": seq, "data": search})


def searches_of(database: Database, run_id: str) -> list[Any]:
    query = sa.select(searches.c.data).join(runs, runs.c.seq == searches.c.run)
    with database.transaction("read") as connection:
        return list(connection.scalars(query.where(runs.c.id == run_id).order_by(searches.c.seq)))
