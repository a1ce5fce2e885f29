"""The reads that only the browser needs: what runs were asked, and how a turn was routed."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from typing import TYPE_CHECKING

import attrs
import pydantic_core
import sqlalchemy as sa

from rath.runs.store.schema import contents, links, menus, routes, runs

if TYPE_CHECKING:
    from rath.runs.store.database import Database

_START_CHARS = 2_000  # A message can hold megabytes of attachments.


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
    with suppress(ValueError):  # A damaged run is still listed, and says so when it is opened.
        chunk = pydantic_core.from_json(start, allow_partial="trailing-strings")
        return " ".join(part["text"] for part in chunk.get("parts", ()) if "text" in part)
    return ""
