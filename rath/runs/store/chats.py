"""The queries that only the browser chat needs, and how it names its conversations' owners."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import attrs
import sqlalchemy as sa

from rath._base.jsonvalue import digest
from rath.runs.store.schema import chat_extras, contents, conversations, links, menus, routes, runs

if TYPE_CHECKING:
    from rath.runs.store.database import Database

_START_CHARS = 2_000  # A message can hold megabytes of attachments.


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


def add_extra(database: Database, run_id: str, data: Any) -> None:
    """Store JSON with a run, unless the run has been deleted."""
    with database.transaction("write") as connection:
        run = sa.select(runs.c.seq).filter_by(id=run_id).with_for_update()
        if (seq := connection.scalar(run)) is not None:
            connection.execute(chat_extras.insert(), {"run": seq, "data": data})


def extras_of(database: Database, run_id: str) -> list[Any]:
    query = sa.select(chat_extras.c.data).join(runs, runs.c.seq == chat_extras.c.run)
    with database.transaction("read") as connection:
        return list(
            connection.scalars(query.where(runs.c.id == run_id).order_by(chat_extras.c.seq))
        )


@attrs.frozen
class Routing:
    """One routing decision of a run.

    Attributes:
        number: What `Store.correct_route` knows it by.
        names: The routes that the router had.
        label: The right route, or `None` if none fits. It counts only if `corrected`.
    """

    number: int
    router: str
    names: tuple[str, ...]
    corrected: bool
    label: str | None


def routings_of(database: Database, run_id: str) -> list[Routing]:
    query = (
        sa.select(routes.c.seq, routes.c.router, routes.c.corrected, routes.c.correction)
        .add_columns(menus.c.menu)
        .join_from(routes, runs, runs.c.seq == routes.c.run)
        .join(menus, menus.c.id == routes.c.menu)
        .where(runs.c.id == run_id)
        .order_by(routes.c.seq)
    )
    with database.transaction("read") as connection:
        rows = connection.execute(query).all()
    return [
        Routing(r.seq, r.router, tuple(r.menu["names"]), r.corrected is not None, r.correction)
        for r in rows
    ]


def questions_of(database: Database, run_ids: Sequence[str]) -> dict[str, str]:
    """How the last message of each run's input begins. No history is read."""
    query = (
        sa.select(runs.c.id, sa.func.substr(contents.c.body, 1, _START_CHARS))
        .join_from(runs, links, links.c.id == runs.c.input_head)
        .join(contents, contents.c.id == links.c.content)
        .where(runs.c.id.in_(run_ids))
    )
    with database.transaction("read") as connection:
        return {id: _text_in(start) for id, start in connection.execute(query)}


def _text_in(start: str) -> str:
    import pydantic_core  # Opening a store imports this module, and must not wait for that.

    with suppress(ValueError):  # A damaged run is still listed, and says so when it is opened.
        chunk = pydantic_core.from_json(start, allow_partial="trailing-strings")
        return " ".join(part["text"] for part in chunk.get("parts", ()) if "text" in part)
    return ""
