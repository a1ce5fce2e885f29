"""In-memory search indexes for recently used owners, kept in sync with the store."""

from __future__ import annotations

import threading
from collections import OrderedDict
from collections.abc import Sequence
from typing import Any

import attrs

from rath._base import forks
from rath.llm.encoder import Encoder
from rath.runs.store.memory_rows import MemoryRows
from rath.search.embedder import Embedder, load_embedder
from rath.search.texts import Text, TextIndex

_MAX_OWNERS = 256
_MAX_MEMORIES = 100_000  # About 200 MB with the default encoder.
_BATCH = 128


@attrs.define
class _Slot:
    """One owner's index.

    Each memory is indexed under the negative of its row number, so that the newer of two equal
    matches comes first.
    """

    lock: threading.Lock = attrs.field(factory=threading.Lock)
    index: TextIndex | None = None
    size: int = 0


class Indexes:
    """One index for each owner, so that no owner's text affects another's results."""

    def __init__(self, rows: MemoryRows, encoder: str | Encoder | None) -> None:
        self._rows, self._encoder = rows, encoder
        self._loaded: tuple[Embedder | None, int | None] | None = None
        self.reset()
        forks.reset_in_child.add(self)

    def reset(self) -> None:
        """Forget every index, and the locks of the process that this one forked from."""
        self._lock = threading.Lock()
        self._slots: OrderedDict[str, _Slot] = OrderedDict()

    def columns(self, texts: Sequence[str]) -> list[dict[str, Any]]:
        """The column values to store for each of these new memories."""
        embedder, key = self._embedder()
        if embedder is None:
            return [{"text": text} for text in texts]
        batches = (texts[at : at + _BATCH] for at in range(0, len(texts), _BATCH))
        vectors = [vector for batch in batches for vector in embedder.embed(batch)]
        pairs = zip(texts, vectors, strict=True)
        return [{"text": text, "encoder": key, "vector": vector} for text, vector in pairs]

    def search(self, owner: str, query: str, limit: int) -> list[int]:
        """The numbers of the owner's best memories, best first."""
        with self._lock:
            slot = self._slots.setdefault(owner, _Slot())
            self._slots.move_to_end(owner)
        with slot.lock:
            # A failed update must not leave a half-updated index.
            index, slot.index = slot.index, None
            index = index or TextIndex(self._embedder()[0])
            self._update(owner, index)
            slot.index, slot.size = index, len(index.numbers)
            found = index.search(query, limit)
        with self._lock:
            held = sum(each.size for each in self._slots.values())
            while len(self._slots) > (1 if held > _MAX_MEMORIES else _MAX_OWNERS):
                held -= self._slots.popitem(last=False)[1].size
        return [-number for number in found]

    def _update(self, owner: str, index: TextIndex) -> None:
        new, gone = self._rows.changes(owner, [-number for number in index.numbers])
        vectors = self._vectors(owner, new)
        index.remove([-number for number in gone])
        with self._rows.database.guard():  # A damaged vector is a fault of the store.
            index.add({-row.seq: Text("", row.text, vectors.get(row.seq, b"")) for row in new})

    def _vectors(self, owner: str, rows: Sequence[Any]) -> dict[int, bytes]:
        """Get the rows' vectors, and embed any that were saved with another encoder or none."""
        embedder, key = self._embedder()
        if embedder is None or key is None:
            return {}
        vectors = {row.seq: row.vector for row in rows if row.encoder == key}
        missing = [row for row in rows if row.encoder != key]
        for at in range(0, len(missing), _BATCH):
            batch = {row.seq: row.text for row in missing[at : at + _BATCH]}
            made = dict(zip(batch, embedder.embed(list(batch.values())), strict=True))
            self._rows.set_vectors(owner, key, made)
            vectors |= made
        return vectors

    def _embedder(self) -> tuple[Embedder | None, int | None]:
        """The embedder, if there is one, and its number in the store."""
        if self._loaded is None:
            embedder = load_embedder(self._encoder, "Memory")
            key = self._rows.encoder(embedder.probe, embedder.made) if embedder else None
            with self._lock:  # All threads must agree, also if a download failed for one of them.
                self._loaded = self._loaded or (embedder, key)
        return self._loaded
