"""A folder's passages in a SQLite file.

Each write is one transaction that leaves whole files behind, so a kill loses only the last batch
and two processes can fill one index.
"""

from __future__ import annotations

import hashlib
import os
import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from rath.search.documents import Passage, readable
from rath.search.keywords import TABLE, Keywords

FORMAT = 2
"""Part of an index's file name. Raise it when the tables, the readers or the passages change."""

_SCHEMA = f"""
BEGIN IMMEDIATE;
CREATE TABLE IF NOT EXISTS files (name BLOB PRIMARY KEY, stamp TEXT, digest BLOB);
CREATE TABLE IF NOT EXISTS passages (id INTEGER PRIMARY KEY AUTOINCREMENT, file BLOB, text TEXT);
CREATE INDEX IF NOT EXISTS passages_by_file ON passages (file);
{TABLE};
CREATE TABLE IF NOT EXISTS encoders (id INTEGER PRIMARY KEY, probe BLOB);
CREATE TABLE IF NOT EXISTS vectors
    (passage INT, encoder INT, vector BLOB, UNIQUE (passage, encoder));
CREATE TABLE IF NOT EXISTS state AS SELECT random() AS version;
PRAGMA user_version = 1;
COMMIT;
"""
_WAIT_SECONDS = 600  # Another process may be writing the passages of a very large file.


class PassageIndex(Keywords):
    """One connection to an index, for one thread and one search. Errors are `sqlite3`'s."""

    def __init__(self, path: Path) -> None:
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        if not path.exists():
            path.touch(0o600)  # It holds the documents' text.
        super().__init__(sqlite3.connect(path, timeout=_WAIT_SECONDS, isolation_level=None))

    def prepare(self, *, check: bool) -> None:
        """Make the tables of a new index. With `check`, look for damage in an old one."""
        if not self.rows("PRAGMA user_version")[0][0]:
            self.db.executescript(_SCHEMA)
        elif check and (found := self.rows("PRAGMA quick_check(1)")[0][0]) != "ok":
            raise sqlite3.DatabaseError(found)

    def version(self) -> int:
        """A number that every write changes, whichever process makes it."""
        return int(self.rows("SELECT total(version) FROM state")[0][0])

    @contextmanager
    def writing(self) -> Iterator[None]:
        """A transaction."""
        with self.db:
            self.db.execute("BEGIN IMMEDIATE")
            yield
            self.db.execute("UPDATE state SET version = random()")

    def stamps(self) -> dict[str, str]:
        """The stamp that each file had when it was read."""
        rows = self.rows("SELECT name, stamp FROM files")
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
            self.add(row.lastrowid or 0, title, passage.body)

    def drop(self, name: str) -> None:
        """Forget a file."""
        key = (os.fsencode(name),)
        if self.db.execute("DELETE FROM files WHERE name = ?", key).rowcount:
            ids = self.db.execute("SELECT id FROM passages WHERE file = ?", key).fetchall()
            self.remove(number for (number,) in ids)
            self.db.executemany("DELETE FROM vectors WHERE passage = ?", ids)
            self.db.execute("DELETE FROM passages WHERE file = ?", key)

    def passage(self, number: int) -> tuple[str, str] | None:
        """A passage's file name and text, unless another process has just removed it."""
        rows = self.rows("SELECT file, text FROM passages WHERE id = ?", number)
        return next(((file.decode(errors="replace"), text) for file, text in rows), None)
