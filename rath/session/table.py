"""The persistent list that holds a session's chunks."""

from __future__ import annotations

import hashlib
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from typing import TYPE_CHECKING, Any, overload

import attrs

if TYPE_CHECKING:
    from rath.session.chunk import Chunk


class _Link:
    """A node of the linked list: one chunk, and a pointer to the chunks before it."""

    __slots__ = ("before", "chunk", "id", "length", "original", "skip", "stored")
    before: _Link
    chunk: Chunk
    id: str
    length: int
    original: str | None  # The `first_id` that it had before it was `rewritten`.
    skip: _Link
    stored: Any  # The store caches this node's row here.

    def then(self, chunk: Chunk) -> _Link:
        link = _Link()
        link.before, link.chunk, link.length = self, chunk, self.length + 1
        link.stored = link.original = None
        link.id = hashlib.sha256((self.id + chunk._digest).encode()).hexdigest()[:32]
        # Skew-binary skip pointers: with one per node, any prefix is O(log n) steps away.
        far = self.skip
        link.skip = far.skip if self.length - far.length == far.length - far.skip.length else self
        return link

    def prefix(self, length: int) -> _Link:
        link = self
        while link.length > length:
            link = link.skip if link.skip.length >= length else link.before
        return link

    def since(self, length: int) -> list[_Link]:
        links, link = [], self
        while link.length > length:
            links.append(link)
            link = link.before
        links.reverse()
        return links

    @property
    def first_id(self) -> str:
        return self.chunk.first_id or self.id

    @property
    def ids(self) -> tuple[str, ...]:
        """The ids by which a merge recognises this chunk."""
        return (self.first_id, self.original) if self.original else (self.first_id,)


_START = _Link()
_START.id, _START.length, _START.skip, _START.stored = "0" * 32, 0, _START, None


@attrs.frozen(init=False, eq=False, repr=False)
class ChunkTable(Sequence["Chunk"]):
    """An immutable sequence of chunks that shares its prefix with the table it grew from.

    Appending is O(1). Indexing and `table[:n]` are O(log n).
    """

    _last: _Link

    def __init__(self, chunks: Iterable[Chunk] = ()) -> None:
        object.__setattr__(self, "_last", _extend(_START, chunks))

    @property
    def id(self) -> str:
        """A hash of its content."""
        return self._last.id

    def appended(self, *chunks: Chunk) -> ChunkTable:
        """Return a new table with these chunks appended."""
        return _table(_extend(self._last, chunks))

    def merge(self, other: ChunkTable) -> ChunkTable:
        """Return this table followed by the chunks of `other` that it does not already have."""
        shortest = min(len(self), len(other))
        ours, theirs = self._last.prefix(shortest), other._last.prefix(shortest)
        while ours.id != theirs.id:
            ours, theirs = ours.before, theirs.before
        held = {id for link in self._last.since(ours.length) for id in link.ids}
        last = self._last
        for link in other._last.since(ours.length):
            if last.id == link.before.id:  # Its position does not change.
                last = last.then(link.chunk)
            elif held.isdisjoint(link.ids):
                last = last.then(attrs.evolve(link.chunk, first_id=link.first_id))
            else:
                continue
            last.original = link.original
        return _table(last)

    def __len__(self) -> int:
        return self._last.length

    def __iter__(self) -> Iterator[Chunk]:
        return reversed(list(reversed(self)))

    def __reversed__(self) -> Iterator[Chunk]:
        link = self._last
        while link.length:
            yield link.chunk
            link = link.before

    @overload
    def __getitem__(self, index: int) -> Chunk: ...
    @overload
    def __getitem__(self, index: slice) -> ChunkTable: ...
    def __getitem__(self, index: int | slice) -> Chunk | ChunkTable:
        if not isinstance(index, slice):
            if not -len(self) <= index < len(self):
                raise IndexError(f"There is no chunk {index} in a table of {len(self)}.")
            return self._last.prefix(index % len(self) + 1).chunk
        start, stop, step = index.indices(len(self))
        if step != 1:
            return ChunkTable(list(self)[index])
        head = _table(self._last.prefix(stop))
        if start == 0:
            return head
        return ChunkTable(list(islice(reversed(head), max(stop - start, 0)))[::-1])

    def __eq__(self, other: object) -> bool:
        return self.id == other.id if isinstance(other, ChunkTable) else NotImplemented

    def __hash__(self) -> int:
        return hash(self.id)

    def __reduce__(self) -> tuple[Any, ...]:
        return ChunkTable, (tuple(self),)

    def __repr__(self) -> str:
        return f"<ChunkTable {self.id[:8]}, {len(self)} chunks>"


def rewritten(table: ChunkTable, chunks: Iterable[Chunk]) -> ChunkTable:
    """A table with a new version of each chunk, which a merge treats as the same history.

    The connection is never saved, because a hash of the old text would give a short secret away.
    """
    last = _START
    for link, chunk in zip(table._last.since(0), chunks, strict=True):
        last = last.then(chunk)
        last.original = link.original or link.first_id
    return _table(last)


def chunks_added(before: ChunkTable, after: ChunkTable) -> list[Chunk]:
    """The chunks that a workflow added, even if it also rewrote the history."""
    if after[: len(before)] == before:
        return list(after[len(before) :])
    earlier, added = Counter(before), []
    for chunk in after:
        if earlier[chunk]:
            earlier[chunk] -= 1
        else:
            added.append(chunk)
    return added


def _extend(link: _Link, chunks: Iterable[Chunk]) -> _Link:
    for chunk in chunks:
        link = link.then(chunk)
    return link


def _table(last: _Link) -> ChunkTable:
    table = object.__new__(ChunkTable)
    object.__setattr__(table, "_last", last)
    return table
