"""Numbered texts in SQLite, ranked by BM25 with English stemming."""

from __future__ import annotations

import re
import sqlite3
import unicodedata
from collections import Counter
from collections.abc import Iterable
from typing import Any

TABLE = """CREATE VIRTUAL TABLE IF NOT EXISTS words
    USING fts5(title, body, tokenize='porter unicode61 remove_diacritics 2')"""
MAX_QUERY_CHARS = 2000

_UNSPACED = re.compile("[\u3040-\u30ff\u3400-\u9fff\uac00-\ud7af]")  # Chinese, Japanese, Korean
_WORD = re.compile(r"[^\W_]+")
_STROKES = str.maketrans("øØłŁđĐħĦ\u0131", "oOlLdDhHi", "\u0640\xad")  # And two marks of spacing.
# Combining classes that change the letter, and so are kept: kana voicing marks, viramas, and Indic,
# Thai and Lao signs.
_SPELLING = frozenset((8, 9, *range(84, 133)))
_CAMEL_CASE_BOUNDARY = re.compile(r"(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z]{2})")
_STOP_WORDS = frozenset(
    _WORD.findall(
        "a about am an and any are as at be by can could did do does for from get has have how i "
        "if in is it many me much my of on or our s should that the there this to us was we what "
        "when where which who why will with would you your"
    )
)


class Keywords:
    """The words of each text, in a database that has `TABLE`. Errors are `sqlite3`'s."""

    def __init__(self, db: sqlite3.Connection) -> None:
        self.db = db

    def rows(self, query: str, *values: object) -> list[Any]:
        """Run a query and return its rows."""
        try:
            return self.db.execute(query, values).fetchall()
        except UnicodeDecodeError:  # SQLite's message quotes the damaged bytes.
            raise sqlite3.DatabaseError("its tables cannot be read") from None

    def add(self, number: int, title: str, body: str) -> None:
        """Index a text. A word of its title counts twice."""
        self.db.execute(
            "INSERT INTO words (rowid, title, body) VALUES (?, ?, ?)",
            (number, " ".join(_words(title)), " ".join(_words(body))),
        )

    def remove(self, numbers: Iterable[int]) -> None:
        """Forget these texts."""
        self.db.executemany("DELETE FROM words WHERE rowid = ?", [(n,) for n in numbers])

    def match(self, query: str, limit: int) -> dict[int, float]:
        """The best texts that share a word with the query, and their scores."""
        if not (terms := _terms(query)):
            return {}
        rows = self.rows(
            "SELECT rowid, -bm25(words, 2.0, 1.0) AS score FROM words "
            "WHERE words MATCH ? ORDER BY score DESC, rowid LIMIT ?",
            " OR ".join(terms),
            min(limit, 2**62),
        )
        return dict(rows)

    def evidence(self, query: str, limit: int) -> dict[int, float]:
        """Like `match`, but scores run from 0 to 1 and drop for each missing query word."""
        scores, terms = self.match(query, limit), _terms(query)
        ids = ",".join(map(str, scores))
        among = f"SELECT rowid FROM words WHERE words MATCH ? AND +rowid IN ({ids})"
        held = Counter(number for term in terms for (number,) in self.db.execute(among, (term,)))
        best = max(scores.values(), default=0)
        return {n: score / best * held[n] / len(terms) for n, score in scores.items()}


def _terms(query: str) -> list[str]:
    words = list(dict.fromkeys(_words(query)))
    # Words hold only letters and digits, so in quotes none of them is FTS5 syntax.
    return [f'"{word}"' for word in [word for word in words if word not in _STOP_WORDS] or words]


def spaced(name: str) -> str:
    """An identifier as the words that it is made of: "get HTTP status" for `getHTTP_status`."""
    return " ".join(
        part for word in _WORD.findall(name) for part in _CAMEL_CASE_BOUNDARY.split(word)
    )


def _words(text: str) -> list[str]:
    words = []
    for word in _WORD.findall(_UNSPACED.sub(r" \g<0> ", _unaccented(text))):
        words.append(word.casefold())
        if (
            len(parts := _CAMEL_CASE_BOUNDARY.split(word)) > 1
        ):  # Keep the whole too: "github" finds "GitHub".
            words += (part.casefold() for part in parts)
    return words


def _unaccented(text: str) -> str:
    """SQLite would remove only the accents of Latin letters."""
    if text.isascii():
        return text
    parts = ((char, unicodedata.combining(char)) for char in unicodedata.normalize("NFKD", text))
    kept = "".join(char for char, kind in parts if not kind or kind in _SPELLING)
    return unicodedata.normalize("NFC", kept).translate(_STROKES)
