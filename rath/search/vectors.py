"""Numbered texts ranked by meaning. Only this part of a search needs numpy."""

from __future__ import annotations

import re
import sqlite3
from collections.abc import Collection, Iterable, Mapping

import numpy as np
from numpy.typing import NDArray

from rath.search.embedder import Embedder
from rath.search.passages import PassageIndex

_MARKUP = re.compile(r"</?[a-z][^<>]{0,200}>|\]\([^()\s]*\)|https?://\S+|[*`\[\]]")
_UNRELATED = 0.2  # Below this cosine, a text must share a word with the query to be found.


class Vectors:
    """One encoder's vectors, searched in memory."""

    def __init__(self, embedder: Embedder) -> None:
        self._embedder = embedder
        self._ids: NDArray[np.int64] = np.empty(0, np.int64)
        self._matrix = self._rows([])  # Its rows past those of `_ids` are room to grow.

    def _rows(self, vectors: Collection[bytes]) -> NDArray[np.float32]:
        size = len(self._embedder.probe)
        if any(len(vector) != size for vector in vectors):
            raise sqlite3.DatabaseError("a vector has the wrong length")
        rows = np.frombuffer(b"".join(vectors), np.float32).reshape(len(vectors), size // 4)
        if not (np.einsum("ij,ij->i", rows, rows) < 1.01).all():  # NaN fails too.
            raise sqlite3.DatabaseError("a vector is longer than 1")
        return rows

    def extend(self, vectors: Mapping[int, bytes]) -> None:
        """Add vectors by their texts' numbers. A damaged one is a `sqlite3.DatabaseError`."""
        rows, start = self._rows(vectors.values()), len(self._ids)
        if (end := start + len(rows)) > len(self._matrix):
            grown = np.empty((end + end // 8, rows.shape[1]), np.float32)
            grown[:start], self._matrix = self._matrix[:start], grown
        self._matrix[start:end] = rows
        self._ids = np.concatenate([self._ids, np.array(list(vectors), np.int64)])

    def remove(self, numbers: Collection[int]) -> None:
        """Forget these texts. The last rows take their places, so the others are not copied."""
        gone = np.isin(self._ids, list(numbers))
        end = len(gone) - int(gone.sum())
        holes, last = np.flatnonzero(gone[:end]), end + np.flatnonzero(~gone[end:])
        self._ids[holes], self._matrix[holes] = self._ids[last], self._matrix[last]
        self._ids = self._ids[:end]

    def blend(
        self, query: str, keywords: Mapping[int, float], weight: float, limit: int
    ) -> dict[int, float]:
        """Rank texts by a mix of similarity and keyword score. `weight` is the keywords' share."""
        asked = np.frombuffer(self._embedder.embed([query])[0], np.float32)
        # einsum, because BLAS would wake a pool of threads for a millisecond's work.
        cosines = np.einsum("ij,j->i", self._matrix[: len(self._ids)], asked).clip(0)
        matched = np.flatnonzero(np.isin(self._ids, list(keywords)))
        words = np.zeros(len(cosines))
        words[matched] = [keywords[number] for number in self._ids[matched].tolist()]
        scores = (1 - weight) * cosines / max(cosines.max(initial=0), _UNRELATED) + weight * words
        related = np.flatnonzero((cosines >= _UNRELATED) | (words > 0))
        order = np.lexsort((self._ids[related], -scores[related]))
        best = related[order[: min(limit, len(related))]]
        return dict(zip(self._ids[best].tolist(), scores[best].tolist(), strict=True))


class PassageVectors(Vectors):
    """The vectors of a folder's passages, which its index file keeps."""

    _key = 0

    def missing(self, store: PassageIndex) -> list[int]:
        """The passages that this encoder has not yet seen."""
        self._key = self._embedder.key_in(store)
        rows = store.rows(
            "SELECT id FROM passages WHERE NOT EXISTS "
            "(SELECT 1 FROM vectors WHERE passage = id AND encoder = ?)",
            self._key,
        )
        return [number for (number,) in rows]

    def add(self, store: PassageIndex, numbers: Iterable[int]) -> None:
        """Embed these passages, each under its file's name, and store the vectors."""
        found = {number: passage for number in numbers if (passage := store.passage(number))}
        if not found:
            return
        rows = self._embedder.embed([_prose(name, text) for name, text in found.values()])
        with store.writing():
            store.db.executemany(
                "INSERT OR IGNORE INTO vectors SELECT id, ?, ? FROM passages WHERE id = ?",
                [(self._key, row, n) for n, row in zip(found, rows, strict=True)],
            )

    def load(self, store: PassageIndex) -> None:
        """Bring the stored vectors into memory, in place of those that were there."""
        query = "SELECT passage, vector FROM vectors WHERE encoder = ? ORDER BY passage"
        stored = dict(store.rows(query, self._key))
        self._ids, self._matrix = np.array(list(stored), np.int64), self._rows(stored.values())


def mean(*vectors: bytes) -> bytes:
    """The vector of length 1 that lies between these."""
    total = np.sum([np.frombuffer(each, np.float32) for each in vectors], axis=0)
    return bytes((total / (np.linalg.norm(total) or 1)).astype(np.float32).tobytes())


def _prose(filename: str, text: str) -> str:
    """Strip markup and URLs from a passage, because they would dominate its embedding."""
    title = filename.rpartition("/")[2].rpartition(".")[0]
    return f"{title}\n{' '.join(_MARKUP.sub(' ', text).split())}"
