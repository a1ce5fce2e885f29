"""Chunks in the database: chains of links that share their beginnings, and their content.

A link's id covers its parent, its content, and all that a session's id ignores. So a stored link
vouches for the whole chain before it, and equal sessions that differ in usage stay apart.
"""

from __future__ import annotations

import hashlib
from bisect import bisect_left
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import attrs
import sqlalchemy as sa

from rath._base.jsonvalue import dumps, loads
from rath.errors import DataError
from rath.llm.parts import Artifact, Opaque
from rath.runs.store.database import insert_new, try_alone
from rath.runs.store.schema import HEADS, contents, links, released
from rath.session.chunk import Chunk, part_to_json
from rath.session.session import Session
from rath.session.session_json import Lineage, chunk_from_json

_BATCH = 500
_CONTENT = ("kind", "author", "parts")
_EXTRAS = [f.name for f in attrs.fields(Chunk) if f.init and f.name not in _CONTENT]
_HAS_LINK = sa.select(links.c.id).where(links.c.id == sa.bindparam("link"))


def hashed(text: str) -> str:
    return hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()[:32]


def batches(ids: Iterable[str | None]) -> Iterator[list[str]]:
    distinct = sorted({id for id in ids if id})
    return (distinct[at : at + _BATCH] for at in range(0, len(distinct), _BATCH))


def _body(chunk: Chunk) -> str:
    parts = [part_to_json(part, content_only=True) for part in chunk.parts]
    return dumps({"kind": chunk.kind, "author": chunk.author, "parts": parts})


def _content_id(chunk: Chunk) -> str:
    # The digest ignores the order of keys, but a table in an artifact must keep its columns.
    holds_json = any(isinstance(part, Artifact | Opaque) for part in chunk.parts)
    return hashed(_body(chunk)) if holds_json else chunk._digest


def _extras(chunk: Chunk) -> str:
    extras = {name: value for name in _EXTRAS if (value := getattr(chunk, name)) is not None}
    if chunk.usage is not None:
        extras["usage"] = attrs.asdict(chunk.usage)
    parts = [
        # An empty list is left out, so that a link keeps the id that it had before the field came.
        {
            f.name: v
            for f in attrs.fields(type(part))
            if not f.eq and (v := getattr(part, f.name)) != ()
        }
        for part in chunk.parts
    ]
    if any(parts):
        extras["parts"] = parts
    return dumps(extras) if extras else ""


def _link_id(parent: str | None, content: str, extras: str) -> str:
    return hashed(f"{parent or ''} {content} {extras}")


class Chain:
    """Chunks on their way in. `head` is what to refer to them by, or `None` if there are none."""

    def __init__(self, chunks: Sequence[Chunk]) -> None:
        self.head: str | None = None
        self._chunks = chunks
        self._links: list[dict[str, Any]] = []
        for chunk in chunks:
            link: dict[str, Any] = {
                "parent": self.head,
                "content": _content_id(chunk),
                "extras": _extras(chunk),
            }
            self.head = _link_id(**link)
            self._links.append({"id": self.head, **link})

    def up_to(self, head: str | None) -> Sequence[Chunk] | None:
        """The chunks of a stored chain, if this one begins with it."""
        ends = (at for at, link in enumerate(self._links, 1) if link["id"] == head)
        return next((self._chunks[:at] for at in ends), None)

    def write(self, connection: sa.Connection) -> None:
        """Store what is new, in a "link" transaction."""

        def is_new(link: dict[str, Any]) -> bool:
            return connection.scalar(_HAS_LINK, {"link": link["id"]}) is None

        # For a journal entry's few chunks, asking costs more than offering them all.
        known = bisect_left(self._links, True, key=is_new) if len(self._links) > 2 else 0
        new = self._links[known:]
        chunks = dict(zip([link["content"] for link in new], self._chunks[known:], strict=True))
        # In one order for all writers, so that no two wait for each other.
        bodies = [{"id": id, "body": _body(chunks[id])} for id in sorted(chunks)]
        insert_new(connection, contents, *bodies)
        insert_new(connection, links, *new)


def _ancestry(*, stop_at_heads: bool) -> sa.CTE:
    """The ids of the links `heads` and of those before them."""
    start = sa.select(links.c.id).where(links.c.id.in_(sa.bindparam("heads", expanding=True)))
    walk = start.cte("walk", recursive=True)
    # A subquery and not a join, which a planner may turn into one scan for each link.
    parent = sa.select(links.c.parent).where(links.c.id == walk.c.id).scalar_subquery()
    step = sa.select(parent).select_from(walk).where(walk.c.id.is_not(None))
    return walk.union(step.where(~_is_head(walk.c.id)) if stop_at_heads else step)


def _is_head(id: Any) -> sa.ColumnElement[bool]:
    # With a limit, PostgreSQL looks each one up instead of hashing the whole table.
    holders = [
        sa.select(head).where(head == id).limit(1).correlate_except(head.table) for head in HEADS
    ]
    return sa.or_(*[holder.scalar_subquery().is_not(None) for holder in holders])


_all, _loose, _child = _ancestry(stop_at_heads=False), _ancestry(stop_at_heads=True), links.alias()
_READ = (
    sa.select(links, contents.c.body)
    .join_from(_all, links, links.c.id == _all.c.id)
    .join(contents, contents.c.id == links.c.content)
)
_children = sa.select(sa.func.count()).where(_child.c.parent == links.c.id).scalar_subquery()
_LOOSE = (
    sa.select(links.c.id, links.c.parent, links.c.content, _children.label("children"))
    .join_from(_loose, links, links.c.id == _loose.c.id)
    .where(~_is_head(links.c.id))
)


def begins_with(connection: sa.Connection, head: str | None, start: str | None) -> bool:
    """Whether the stored chain `head` begins with the chain `start`."""
    found = sa.select(_all.c.id).where(_all.c.id == start).limit(1)
    return start is None or connection.scalar(found, {"heads": [head]}) is not None


class Chains:
    """Chains on their way out. They are read at once, and parsed after the transaction."""

    def __init__(self, connection: sa.Connection, heads: Iterable[str | None]) -> None:
        self._rows = {
            row.id: row
            for batch in batches(heads)
            for row in connection.execute(_READ, {"heads": batch})
        }
        self._parsed: dict[str, Chunk] = {}

    def chunks(self, head: str | None) -> tuple[Chunk, ...]:
        chunks = []
        while head is not None:
            if head not in self._parsed:
                self._parsed[head] = self._parse(head)
            chunks.append(self._parsed[head])
            head = self._rows[head].parent
        return tuple(reversed(chunks))

    def _parse(self, id: str) -> Chunk:
        row = self._rows.get(id)
        if row is not None and _link_id(row.parent, row.content, row.extras) == id:
            data, extras = loads(row.body), loads(row.extras or "{}")
            for part, more in zip(data["parts"], extras.pop("parts", ()), strict=False):
                part.update(more)
            chunk = chunk_from_json(data | extras)
            if row.content == chunk._digest or row.content == hashed(row.body):
                return chunk
        raise DataError("A chunk is missing, or is not what was stored.")


def stored_session(chunks: Sequence[Chunk], lineage: Any) -> Session:
    return Session(chunks, lineage=Lineage(**lineage))


def release(connection: sa.Connection, heads: Iterable[str | None]) -> None:
    """Remove what only these heads used, now that no row refers to them.

    While another writer is at work, they are only noted, and the next release removes them.
    """
    rows = [{"head": head} for head in heads if head]
    if not try_alone(connection):
        insert_new(connection, released, *rows)
        return
    noted: list[str] = list(connection.scalars(sa.select(released.c.head)))
    if noted:
        connection.execute(released.delete())
    for batch in batches([*noted, *[row["head"] for row in rows]]):
        _sweep(connection, batch)


def _sweep(connection: sa.Connection, heads: list[str]) -> None:
    loose = {row.id: row for row in connection.execute(_LOOSE, {"heads": heads})}
    children = {id: row.children for id, row in loose.items()}
    dead = [row for row in loose.values() if not row.children]
    for row in dead:  # It grows by each parent that loses its last child.
        if row.parent in loose:
            children[row.parent] -= 1
            if not children[row.parent]:
                dead.append(loose[row.parent])
    for batch in batches(row.id for row in dead):
        connection.execute(links.delete().where(links.c.id.in_(batch)))
    user = sa.select(links.c.id).where(links.c.content == contents.c.id).limit(1).scalar_subquery()
    for batch in batches(row.content for row in dead):
        connection.execute(contents.delete().where(contents.c.id.in_(batch), user.is_(None)))
