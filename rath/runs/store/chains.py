"""Storing sessions as chains of links, so that a shared history is stored once.

A link is one occurrence of a chunk, and points to the link before it. A chain is named by its last
link, the head. A link's id is a hash of its parent, its content, and the fields that a session's id
ignores. So if a link is stored, its whole chain is too, and sessions that differ only in usage are
stored separately.
"""

from __future__ import annotations

import hashlib
from bisect import bisect_left
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import attrs
import sqlalchemy as sa

from rath._base.jsonvalue import dumps, loads
from rath.errors import DataError
from rath.llm.parts import Artifact, Opaque
from rath.runs.store.database import try_alone
from rath.runs.store.schema import HEADS, contents, links, released
from rath.runs.store.statements import insert_new
from rath.session.chunk import PART_FIELDS, Chunk, part_to_json
from rath.session.session import Session
from rath.session.session_json import Lineage, chunk_from_json
from rath.session.table import ChunkTable, _Link

Id = TypeVar("Id", str, int)

_BATCH = 500
_LINK_BYTES = 1500
_LINK_COLUMNS = ("id", "parent", "content", "extras")
_CONTENT = ("kind", "author", "parts")
_EXTRAS = [f.name for f in attrs.fields(Chunk) if f.init and f.name not in _CONTENT]
_PART_EXTRAS = {kind: [f.name for f in fields if not f.eq] for kind, fields in PART_FIELDS.items()}
_HAS_LINK = sa.select(links.c.id).where(links.c.id == sa.bindparam("link"))


def hashed(text: str) -> str:
    return hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()[:32]


def batches(ids: Iterable[Id | None]) -> Iterator[list[Id]]:
    """The distinct ids, in lists that are short enough to be one statement's parameters."""
    distinct = sorted({id for id in ids if id})
    return (distinct[at : at + _BATCH] for at in range(0, len(distinct), _BATCH))


def _body(chunk: Chunk) -> str:
    parts = [part_to_json(part, content_only=True) for part in chunk.parts]
    return dumps({"kind": chunk.kind, "author": chunk.author, "parts": parts})


def _content_id(chunk: Chunk, body: str) -> str:
    # The digest ignores the order of keys, but a table in an artifact must keep its columns.
    holds_json = any(isinstance(part, Artifact | Opaque) for part in chunk.parts)
    return hashed(body) if holds_json else chunk._digest


def _extras(chunk: Chunk) -> str:
    extras = {name: value for name in _EXTRAS if (value := getattr(chunk, name)) is not None}
    if chunk.usage is not None:
        extras["usage"] = attrs.asdict(chunk.usage, recurse=False)
    parts = [
        # Leave out an empty tuple, so that links from before the field existed keep their ids.
        {name: value for name in _PART_EXTRAS[type(part)] if (value := getattr(part, name)) != ()}
        for part in chunk.parts
    ]
    if any(parts):
        extras["parts"] = parts
    return dumps(extras) if extras else ""


def _link_id(parent: str | None, content: str, extras: str) -> str:
    return hashed(f"{parent or ''} {content} {extras}")


class _Stored(NamedTuple):
    """A link's row. It is cached on the session's node, so it is computed only once.

    Attributes:
        size: About how many bytes the chain up to here takes in memory.
    """

    id: str
    parent: str | None
    content: str
    extras: str
    size: int


def _mark(link: _Link, content: str, extras: str, body: str) -> None:
    before = link.before.stored
    parent, size = (before.id, before.size) if before else (None, 0)
    size += _LINK_BYTES + 2 * len(body)  # A client keeps the encoded message too.
    link.stored = _Stored(_link_id(parent, content, extras), parent, content, extras, size)


def _prefix(table: ChunkTable | None, head: str | None) -> ChunkTable | None:
    """The prefix of a stored table that ends at this head, if there is one."""
    if table is not None and head is not None:
        link = table._last
        while link.stored and link.stored.id != head:
            link = link.before
        if link.stored:
            return table[: link.length]
    return None


class Chain:
    """Chunks to be written. `head` identifies the chain, and is `None` if it is empty."""

    def __init__(self, chunks: Sequence[Chunk]) -> None:
        self._table = chunks if isinstance(chunks, ChunkTable) else ChunkTable(chunks)
        self._bodies: dict[str, str] = {}
        last = marked = self._table._last
        while marked.length and not marked.stored:
            marked = marked.before
        for link in last.since(marked.length):
            content = _content_id(link.chunk, body := _body(link.chunk))
            self._bodies[content] = body
            _mark(link, content, _extras(link.chunk), body)
        self.head: str | None = last.stored.id if last.length else None

    def write(self, connection: sa.Connection, *, after: str | None = None) -> None:
        """Write the missing links, in a "link" transaction. `after` is an already stored head."""
        last = self._table._last

        def is_new(length: int) -> bool:
            return connection.scalar(_HAS_LINK, {"link": last.prefix(length).stored.id}) is None

        if (start := _prefix(self._table, after)) is not None:
            known = len(start)
        # For a journal entry's few chunks, inserting them all is cheaper than a lookup.
        elif last.length <= 3:
            known = 0
        else:
            known = bisect_left(range(1, last.length + 1), True, key=is_new)
        new = last.since(known)
        chunks = {link.stored.content: link.chunk for link in new}
        # All writers insert in the same order, so that they cannot deadlock.
        bodies = [
            {"id": c, "body": self._bodies.get(c) or _body(chunks[c])} for c in sorted(chunks)
        ]
        insert_new(connection, contents, *bodies)
        rows = (dict(zip(_LINK_COLUMNS, link.stored, strict=False)) for link in new)
        insert_new(connection, links, *rows)


def _ancestry(*, stop_at_heads: bool) -> sa.CTE:
    """The ids of the links `heads` and of those before them, as far back as `known` or a head."""
    start = sa.select(links.c.id).where(links.c.id.in_(sa.bindparam("heads", expanding=True)))
    walk = start.cte("walk", recursive=True)
    # A subquery and not a join, which a planner may turn into one scan for each link.
    parent = sa.select(links.c.parent).where(links.c.id == walk.c.id).scalar_subquery()
    step = sa.select(parent).select_from(walk).where(walk.c.id.is_not(None))
    goes_on = ~_is_head(walk.c.id) if stop_at_heads else walk.c.id != sa.bindparam("known", "")
    return walk.union(step.where(goes_on))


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
    """Chains being read. The rows are fetched at once, and parsed after the transaction.

    Args:
        heads: The chains that will be read with `chunks`.
        sessions: The chains that will be read with `table`.
        known: A table that is already in memory. Links that a session shares with it are not read
            again.
    """

    def __init__(
        self,
        connection: sa.Connection,
        heads: Iterable[str | None],
        *,
        sessions: Sequence[str | None] = (),
        known: ChunkTable | None = None,
    ) -> None:
        self._tables = {h: start for h in sessions if h and (start := _prefix(known, h))}
        end = known._last.stored.id if known else ""
        if known:
            self._tables[end] = known
        unread = [head for head in sessions if head not in self._tables]
        self._rows = {
            row.id: row
            for wanted, stop in ((heads, ""), (unread, end))
            for batch in batches(wanted)
            for row in connection.execute(_READ, {"heads": batch, "known": stop}).all()
        }
        self._parsed: dict[str, Chunk] = {}

    def table(self, head: str | None) -> ChunkTable:
        ids, at = [], head
        while at is not None and at not in self._tables:
            ids.append(at)
            self._chunk(at)
            at = self._rows[at].parent
        start = ChunkTable() if at is None else self._tables[at]
        table = start.appended(*[self._parsed[id] for id in reversed(ids)])
        for link, id in zip(table._last.since(len(start)), reversed(ids), strict=True):
            row = self._rows[id]
            _mark(link, row.content, row.extras, row.body)
        if head is not None:
            self._tables[head] = table
        return table

    def chunks(self, head: str | None) -> tuple[Chunk, ...]:
        chunks = []
        while head is not None:
            chunks.append(self._chunk(head))
            head = self._rows[head].parent
        return tuple(reversed(chunks))

    def _chunk(self, id: str) -> Chunk:
        if id not in self._parsed:
            self._parsed[id] = self._parse(id)
        return self._parsed[id]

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
    """Delete the links and content that only these heads used, now that no row has them.

    If another writer is active, the heads are only noted, and the next release deletes them.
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
    for row in dead:  # The loop appends each parent that loses its last child.
        if row.parent in loose:
            children[row.parent] -= 1
            if not children[row.parent]:
                dead.append(loose[row.parent])
    for batch in batches(row.id for row in dead):
        connection.execute(links.delete().where(links.c.id.in_(batch)))
    user = sa.select(links.c.id).where(links.c.content == contents.c.id).limit(1).scalar_subquery()
    for batch in batches(row.content for row in dead):
        connection.execute(contents.delete().where(contents.c.id.in_(batch), user.is_(None)))
