"""Passages ranked by meaning. Only this part of file search needs numpy."""

from __future__ import annotations

import re
import sqlite3
from collections.abc import Callable, Iterable, Sequence

import numpy as np
from numpy.typing import ArrayLike, NDArray

from rath.encoders.onnx import OnnxEncoder, unit_vectors
from rath.llm.encoder import Encoder
from rath.search.passages import PassageIndex

_PROBE = "How many days of paid leave does a new parent get, and who approves them?"
_MARKUP = re.compile(r"</?[a-z][^<>]{0,200}>|\]\([^()\s]*\)|https?://\S+|[*`\[\]]")
_MEANING_WEIGHT = 0.7
_UNRELATED = 0.2  # Below this cosine, a passage must share a word with the query to be found.


class Vectors:
    """One encoder's vectors: kept in the store, and searched in memory."""

    def __init__(self, encoder: Encoder) -> None:
        self._embed: Callable[[Sequence[str]], ArrayLike] = encoder.embed
        if isinstance(encoder, OnnxEncoder):
            # A quantised model rounds a batch as a whole, so one file would change another's rank.
            self._embed = lambda texts: [encoder.embed([text])[0] for text in texts]
        self._probe = unit_vectors(self._embed, [_PROBE])[0]
        self._ids: NDArray[np.int64] = np.empty(0, np.int64)
        self._matrix: NDArray[np.float32] = np.empty((0, len(self._probe)), np.float32)
        self._key = 0

    def missing(self, store: PassageIndex) -> list[int]:
        """The passages that this encoder has not yet seen."""
        if (key := self._find(store)) is None:
            with store.writing():
                add = "INSERT INTO encoders (probe) VALUES (?)"
                key = self._find(store) or store.db.execute(add, (self._probe.tobytes(),)).lastrowid
        self._key = key or 0
        rows = store.rows(
            "SELECT id FROM passages WHERE NOT EXISTS "
            "(SELECT 1 FROM vectors WHERE passage = id AND encoder = ?)",
            (int,),
            self._key,
        )
        return [number for (number,) in rows]

    def _find(self, store: PassageIndex) -> int | None:
        # An encoder is known by what it makes of one sentence: a name can come to mean another.
        for key, blob in store.rows("SELECT id, probe FROM encoders", (int, bytes)):
            if len(blob) == self._probe.nbytes and np.allclose(
                np.frombuffer(blob, np.float32), self._probe, atol=2e-3
            ):
                return int(key)
        return None

    def add(self, store: PassageIndex, numbers: Iterable[int]) -> None:
        """Embed these passages, each under its file's name, and store the vectors."""
        found = {number: passage for number in numbers if (passage := store.passage(number))}
        if not found:
            return
        rows = unit_vectors(self._embed, [_prose(name, text) for name, text in found.values()])
        with store.writing():
            store.db.executemany(
                "INSERT OR IGNORE INTO vectors SELECT id, ?, ? FROM passages WHERE id = ?",
                [(self._key, row.tobytes(), n) for n, row in zip(found, rows, strict=True)],
            )

    def load(self, store: PassageIndex) -> None:
        """Bring the stored vectors into memory."""
        query = "SELECT passage, vector FROM vectors WHERE encoder = ? ORDER BY passage"
        rows = store.rows(query, (int, bytes), self._key)
        if any(len(blob) != self._probe.nbytes for _, blob in rows):
            raise sqlite3.DatabaseError("a vector has the wrong length")
        self._ids = np.array([number for number, _ in rows], np.int64)
        flat = np.frombuffer(b"".join(blob for _, blob in rows), np.float32)
        self._matrix = flat.reshape(len(rows), len(self._probe))
        if not (np.einsum("ij,ij->i", self._matrix, self._matrix) < 1.01).all():  # NaN fails too.
            raise sqlite3.DatabaseError("a vector is longer than 1")

    def blend(self, query: str, keywords: dict[int, float], limit: int) -> dict[int, float]:
        """The best passages by meaning and by keyword score, which is from 0 to 1."""
        # einsum, because BLAS would wake a pool of threads for a millisecond's work.
        cosines = np.einsum("ij,j->i", self._matrix, unit_vectors(self._embed, [query])[0]).clip(0)
        matched = np.flatnonzero(np.isin(self._ids, list(keywords)))
        words = np.zeros(len(cosines))
        words[matched] = [keywords[number] for number in self._ids[matched].tolist()]
        scores = _MEANING_WEIGHT * cosines / max(cosines.max(initial=0), _UNRELATED)
        scores = scores + (1 - _MEANING_WEIGHT) * words
        related = np.flatnonzero((cosines >= _UNRELATED) | (words > 0))
        best = related[np.argsort(-scores[related], kind="stable")[: min(limit, len(related))]]
        return dict(zip(self._ids[best].tolist(), scores[best].tolist(), strict=True))


def _prose(filename: str, text: str) -> str:
    """A passage without its tags and addresses, which would drown its meaning."""
    title = filename.rpartition("/")[2].rpartition(".")[0]
    return f"{title}\n{' '.join(_MARKUP.sub(' ', text).split())}"
