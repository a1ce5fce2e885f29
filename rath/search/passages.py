"""A folder's passages in a SQLite file, ranked by BM25 with English stemming.

Each write is one transaction that leaves whole files behind, so a kill loses only the last batch
and two processes can fill one index.
"""

from __future__ import annotations

import hashlib
import os
import re
import sqlite3
import unicodedata
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from rath.search.documents import Passage, readable

FORMAT = 2
"""Part of an index's file name. Raise it when the tables, the readers or the passages change."""

_SCHEMA = """
BEGIN IMMEDIATE;
CREATE TABLE IF NOT EXISTS files (name BLOB PRIMARY KEY, stamp TEXT, digest BLOB);
CREATE TABLE IF NOT EXISTS passages (id INTEGER PRIMARY KEY AUTOINCREMENT, file BLOB, text TEXT);
CREATE INDEX IF NOT EXISTS passages_by_file ON passages (file);
CREATE VIRTUAL TABLE IF NOT EXISTS words
    USING fts5(title, body, tokenize='porter unicode61 remove_diacritics 2');
CREATE TABLE IF NOT EXISTS encoders (id INTEGER PRIMARY KEY, probe BLOB);
CREATE TABLE IF NOT EXISTS vectors
    (passage INT, encoder INT, vector BLOB, UNIQUE (passage, encoder));
CREATE TABLE IF NOT EXISTS state AS SELECT random() AS version;
PRAGMA user_version = 1;
COMMIT;
"""
_WAIT_SECONDS = 600  # Another process may be writing the passages of a very large file.
_UNSPACED = re.compile("[\u3040-\u30ff\u3400-\u9fff\uac00-\ud7af]")  # Chinese, Japanese, Korean
_WORD = re.compile(r"[^\W_]+")
_STROKES = str.maketrans("øØłŁđĐħĦ\u0131", "oOlLdDhHi", "\u0640\xad")  # And two marks of spacing.
# Combining classes that spell another sound: kana voicing, viramas, and Indic, Thai and Lao signs.
_SPELLING = frozenset((8, 9, *range(84, 133)))
_HUMP = re.compile(r"(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z]{2})")
_FILLER = frozenset(
    _WORD.findall(
        "a about am an and any are as at be by can could did do does for from get has have how i "
        "if in is it many me much my of on or our s should that the there this to us was we what "
        "when where which who why will with would you your"
    )
)


class PassageIndex:
    """One connection to an index, for one thread and one search. Errors are `sqlite3`'s."""

    def __init__(self, path: Path) -> None:
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        if not path.exists():
            path.touch(0o600)  # It holds the documents' text.
        self.db = sqlite3.connect(path, timeout=_WAIT_SECONDS, isolation_level=None)

    def rows(self, query: str, kinds: tuple[type, ...], *values: object) -> list[Any]:
        """A query's rows, whose columns have these types unless the file is damaged."""
        try:
            rows = self.db.execute(query, values).fetchall()
        except UnicodeDecodeError:  # SQLite's message quotes the damaged bytes.
            raise sqlite3.DatabaseError("its tables cannot be read") from None
        if any(tuple(map(type, row)) != kinds for row in rows):
            raise sqlite3.DatabaseError("a value has the wrong type")
        return rows

    def prepare(self, *, check: bool) -> None:
        """Make the tables of a new index. With `check`, look for damage in an old one."""
        if not self.rows("PRAGMA user_version", (int,))[0][0]:
            self.db.executescript(_SCHEMA)
        elif check and (found := self.rows("PRAGMA quick_check(1)", (str,))[0][0]) != "ok":
            raise sqlite3.DatabaseError(found)

    def version(self) -> int:
        """A number that every write changes, whichever process makes it."""
        return int(self.rows("SELECT total(version) FROM state", (float,))[0][0])

    @contextmanager
    def writing(self) -> Iterator[None]:
        """A transaction."""
        with self.db:
            self.db.execute("BEGIN IMMEDIATE")
            yield
            self.db.execute("UPDATE state SET version = random()")

    def stamps(self) -> dict[str, str]:
        """The stamp that each file had when it was read."""
        rows = self.rows("SELECT name, stamp FROM files", (bytes, str))
        return {os.fsdecode(name): stamp for name, stamp in rows}

    def is_empty(self) -> bool:
        """Whether there is no passage."""
        return self.db.execute("SELECT 1 FROM passages LIMIT 1").fetchone() is None

    def put(self, name: str, stamp: str, passages: Sequence[Passage]) -> None:
        """Replace a file's passages. If they are the same, they keep their vectors."""
        key, digest = os.fsencode(name), hashlib.sha256(ascii(passages).encode()).digest()
        same = "UPDATE files SET stamp = ? WHERE name = ? AND digest = ?"
        if self.db.execute(same, (stamp, key, digest)).rowcount:
            return
        self.drop(name)
        self.db.execute("INSERT INTO files VALUES (?, ?, ?)", (key, stamp, digest))
        for passage in passages:
            text = f"{' > '.join(passage.headings)}\n{passage.body}".strip()
            row = self.db.execute("INSERT INTO passages (file, text) VALUES (?, ?)", (key, text))
            title = " ".join((readable(name).rpartition(".")[0], *passage.headings))
            self.db.execute(
                "INSERT INTO words (rowid, title, body) VALUES (?, ?, ?)",
                (row.lastrowid, " ".join(_words(title)), " ".join(_words(passage.body))),
            )

    def drop(self, name: str) -> None:
        """Forget a file."""
        key = (os.fsencode(name),)
        if self.db.execute("DELETE FROM files WHERE name = ?", key).rowcount:
            ids = self.db.execute("SELECT id FROM passages WHERE file = ?", key).fetchall()
            self.db.executemany("DELETE FROM words WHERE rowid = ?", ids)
            self.db.executemany("DELETE FROM vectors WHERE passage = ?", ids)
            self.db.execute("DELETE FROM passages WHERE file = ?", key)

    def passage(self, number: int) -> tuple[str, str] | None:
        """A passage's file name and text, unless another process has just removed it."""
        rows = self.rows("SELECT file, text FROM passages WHERE id = ?", (bytes, str), number)
        return next(((file.decode(errors="replace"), text) for file, text in rows), None)

    def match(self, query: str, limit: int) -> dict[int, float]:
        """The best passages that share a word with the query, and their scores."""
        if not (terms := _terms(query)):
            return {}
        rows = self.rows(
            "SELECT rowid, -bm25(words, 2.0, 1.0) AS score FROM words "
            "WHERE words MATCH ? ORDER BY score DESC, rowid LIMIT ?",
            (int, float),
            " OR ".join(terms),
            min(limit, 2**62),
        )
        return dict(rows)

    def evidence(self, query: str, limit: int) -> dict[int, float]:
        """As `match`, but from 0 to 1, and lower for each query word that a passage lacks."""
        scores, terms = self.match(query, limit), _terms(query)
        ids = ",".join(map(str, scores))
        among = f"SELECT rowid FROM words WHERE words MATCH ? AND +rowid IN ({ids})"
        held = Counter(number for term in terms for (number,) in self.db.execute(among, (term,)))
        best = max(scores.values(), default=0)
        return {n: score / best * held[n] / len(terms) for n, score in scores.items()}


def _terms(query: str) -> list[str]:
    words = list(dict.fromkeys(_words(query)))
    # Words hold only letters and digits, so in quotes none of them is FTS5 syntax.
    return [f'"{word}"' for word in [word for word in words if word not in _FILLER] or words]


def _words(text: str) -> list[str]:
    words = []
    for word in _WORD.findall(_UNSPACED.sub(r" \g<0> ", _unaccented(text))):
        words.append(word.casefold())
        if len(parts := _HUMP.split(word)) > 1:  # Keep the whole too: "github" finds "GitHub".
            words += (part.casefold() for part in parts)
    return words


def _unaccented(text: str) -> str:
    """SQLite would remove only the accents of Latin letters."""
    if text.isascii():
        return text
    parts = ((char, unicodedata.combining(char)) for char in unicodedata.normalize("NFKD", text))
    kept = "".join(char for char, kind in parts if not kind or kind in _SPELLING)
    return unicodedata.normalize("NFC", kept).translate(_STROKES)
