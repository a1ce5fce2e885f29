"""An index in memory, for short texts that are kept elsewhere, such as tools and memories."""

from __future__ import annotations

import sqlite3
from collections.abc import Collection, Mapping
from typing import NamedTuple

from rath._base import forks
from rath.errors import ConfigError
from rath.search.embedder import Embedder
from rath.search.keywords import MAX_QUERY_CHARS, TABLE, Keywords

_CANDIDATES = 100
_KEYWORD_WEIGHT = 0.35


class Text(NamedTuple):
    """What is indexed of one item. It needs a `vector` if the index has an embedder."""

    title: str
    body: str
    vector: bytes = b""


class TextIndex:
    """Numbered texts, searched by keywords, and by meaning too if there is an embedder.

    One thread at a time may use it. Another may fork meanwhile.

    Attributes:
        numbers: Those of the texts that it holds.
    """

    def __init__(self, embedder: Embedder | None) -> None:
        with forks.between_forks():
            db = sqlite3.connect(":memory:", check_same_thread=False)
            forks.finalize(self, db.close)
            db.execute("PRAGMA temp_store = MEMORY")  # No text may reach a file.
            try:
                db.execute(TABLE)
            except sqlite3.OperationalError as error:
                raise ConfigError(f"A search needs a SQLite that has FTS5 ({error}).") from error
        self.numbers: set[int] = set()
        self._keywords, self._vectors = Keywords(db), None
        if embedder:
            from rath.search.vectors import Vectors

            self._vectors = Vectors(embedder)

    def add(self, texts: Mapping[int, Text]) -> None:
        """Add texts under new numbers. A damaged vector is a `sqlite3.DatabaseError`."""
        if self._vectors and texts:
            self._vectors.extend({number: text.vector for number, text in texts.items()})
        with forks.between_forks(), self._keywords.db:
            for number in sorted(texts):  # FTS5 is much slower in any other order.
                self._keywords.add(number, texts[number].title, texts[number].body)
        self.numbers.update(texts)

    def remove(self, numbers: Collection[int]) -> None:
        """Forget these texts."""
        if self._vectors and numbers:
            self._vectors.remove(numbers)
        with forks.between_forks(), self._keywords.db:
            self._keywords.remove(sorted(numbers))
        self.numbers.difference_update(numbers)

    def search(self, query: str, limit: int) -> list[int]:
        """The numbers of the best texts, best first. Of two equals, the lower number is first."""
        query = query[:MAX_QUERY_CHARS]
        with forks.between_forks():
            scores = self._keywords.match(query, max(limit, _CANDIDATES))
        if self._vectors and self.numbers and any(map(str.isalnum, query)):
            # Unlike a passage, a short text is not marked down for the query's words that it
            # lacks: a request names cities and dates that no tool's description has.
            best = max(scores.values(), default=0)
            shares = {number: score / best for number, score in scores.items()}
            scores = self._vectors.blend(query, shares, _KEYWORD_WEIGHT, limit)
        return list(scores)[:limit]
