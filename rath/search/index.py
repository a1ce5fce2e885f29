"""An index on disk that keeps up with its folder."""

from __future__ import annotations

import hashlib
import logging
import os
import shutil
import sqlite3
import tempfile
import threading
import time
import weakref
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from rath._base.cache import cache_dir
from rath._base.progress import progress_bar
from rath.errors import ConfigError, RathError
from rath.events import SearchResult
from rath.llm.encoder import Encoder
from rath.search.documents import Stamp, in_words, no_text, read_passages, readable, walk
from rath.search.embedder import Embedder, load_embedder
from rath.search.keywords import MAX_QUERY_CHARS
from rath.search.passages import FORMAT, PassageIndex

if TYPE_CHECKING:
    from rath.search.vectors import PassageVectors

T = TypeVar("T")
logger = logging.getLogger("rath.tools.search")

_BATCH = 128
_CANDIDATES = 100
_SAME_FILE_PENALTY = (
    0.9  # Lowers a file's further hits, so that one long file cannot fill the results.
)
_KEYWORD_WEIGHT = 0.3
_LARGE_FOLDER = 1000
_MAX_WARNINGS = 20
_CLOCK_TICK_NS = 2 * 10**9  # The coarsest that file systems keep times.
_NO_ACCESS = ("SQLITE_CANTOPEN", "SQLITE_READONLY", "SQLITE_PERM", "SQLITE_FULL", "SQLITE_IOERR")


class Index:
    """The index of one folder. It is opened at first use, and threads can share it."""

    def __init__(
        self,
        folder: Path,
        encoder: str | Encoder | None,
        home: Path | None,
        progress: bool,
        *,
        outside_links: bool,
    ) -> None:
        self._folder, self._encoder, self._home, self._progress = folder, encoder, home, progress
        self._may_move, self._outside_links = home is None, outside_links
        self._lock = threading.Lock()
        self._vectors: PassageVectors | None = None
        self._version: int | None = None  # The index file's version when it was last loaded.
        self._seen: dict[str, Stamp] = {}  # The stamp of each file that is already indexed.
        self._failures: dict[str, str] = {}
        self._skipped: list[str] = []
        self._next_scan = 0.0

    def update(self) -> tuple[str, ...]:
        """Update the index from the folder, and return the reason for each skipped file."""
        return self._with_store(self._catch_up)

    def search(self, query: str, limit: int) -> dict[int, SearchResult]:
        """Return the best passages, best first, keyed by ids that follow reading order."""
        return self._with_store(lambda store: self._search(store, query[:MAX_QUERY_CHARS], limit))

    def _search(self, store: PassageIndex, query: str, limit: int) -> dict[int, SearchResult]:
        if time.monotonic() >= self._next_scan or store.version() != self._version:
            self._catch_up(store)
        wanted = max(limit, _CANDIDATES)
        if self._vectors and any(map(str.isalnum, query)):
            keywords = store.evidence(query, wanted)
            scores = self._vectors.blend(query, keywords, _KEYWORD_WEIGHT, wanted)
        else:
            scores = store.match(query, wanted)
        results = {}
        earlier: Counter[str] = Counter()
        for number, score in scores.items():
            if hit := store.passage(number):
                name, text = hit
                share = _SAME_FILE_PENALTY ** min(earlier[name], 2)
                results[number] = SearchResult(text, score * share, name)
                earlier[name] += 1
        return dict(sorted(results.items(), key=lambda item: -item[1].score)[:limit])

    def _with_store(self, work: Callable[[PassageIndex], T]) -> T:
        """Run `work` on a connection of its own, so the file may be replaced between two uses."""
        with self._lock:
            if self._encoder is not None:
                self._vectors = _vectors(load_embedder(self._encoder, "File search"))
                self._encoder = None
            key = hashlib.sha256(os.fsencode(os.path.realpath(self._folder))).hexdigest()[:32]
            key += "+links" * self._outside_links  # No other search may find those passages.
            for retries in (2, 1, 0):
                self._home = self._home or cache_dir() / "search"
                path = self._home / f"{key}-{FORMAT}.sqlite"
                try:
                    store = PassageIndex(path)
                    with closing(store.db):
                        store.prepare(check=self._version is None)
                        return work(store)
                except (sqlite3.Error, OSError) as error:
                    if isinstance(error, OSError) and error.filename is None:
                        raise  # It names no file, so it came from the encoder.
                    self._version, self._next_scan = None, 0.0
                    if not retries or not self._recover(path, error):
                        raise ConfigError(
                            f"Cannot keep a search index in {path} ({error}). It needs a folder "
                            "that can be written (index_dir=), and a SQLite that has FTS5."
                        ) from error
            raise AssertionError("unreachable")

    def _recover(self, path: Path, error: Exception) -> bool:
        code = getattr(error, "sqlite_errorname", "")
        if code.startswith("SQLITE_BUSY"):
            return False
        if code == "SQLITE_READONLY_DBMOVED":  # Another process has replaced a damaged index.
            return True
        if isinstance(error, sqlite3.Error) and not code.startswith(_NO_ACCESS):
            logger.warning("The search index %s is damaged (%s), and is made again.", path, error)
            try:
                path.unlink(missing_ok=True)
            except OSError:
                return False
        elif self._may_move:
            logger.warning("Cannot write %s (%s), so the index is temporary.", path, error)
            self._home, self._may_move = Path(tempfile.mkdtemp(prefix="rath-search-")), False
            weakref.finalize(self, shutil.rmtree, self._home, ignore_errors=True)
        return True

    def _catch_up(self, store: PassageIndex) -> tuple[str, ...]:
        self._next_scan = 0.0
        problems: dict[str, str] = {}
        began = time.monotonic()
        files = dict(walk(self._folder, problems, outside_links=self._outside_links))
        large = len(files) + len(problems) > _LARGE_FOLDER
        rest = max(1, 10 * (time.monotonic() - began)) if large else 0
        if files != self._seen or store.version() != self._version:
            self._read(store, files)
            version = store.version()  # Taken first: a write that we then miss will change it.
            if self._vectors and version != self._version:
                missing = self._vectors.missing(store)
                for batch in self._batches("Embedding passages", missing):
                    self._vectors.add(store, batch)
                version = store.version()
                self._vectors.add(store, self._vectors.missing(store))
                self._vectors.load(store)
            self._version = version
        skipped = sorted([*in_words(problems), *self._failures.values()])
        news = sorted(set(skipped).difference(self._skipped))
        for reason in news[:_MAX_WARNINGS]:
            logger.warning("File search leaves out a file: %r", reason)
        if more := len(news[_MAX_WARNINGS:]):
            logger.warning("File search leaves out %d more files. index() lists them.", more)
        self._skipped = skipped
        if store.is_empty():
            raise no_text(self._folder, skipped)
        self._next_scan = time.monotonic() + rest
        return tuple(skipped)

    def _read(self, store: PassageIndex, files: dict[str, Stamp]) -> None:
        stored = store.stamps()
        self._failures = {
            name: reason
            for name, reason in self._failures.items()
            if name in files and files[name] == self._seen.get(name)
        }
        if gone := stored.keys() - files.keys():
            with store.writing():
                for name in gone:
                    store.drop(name)
        # A file that was just written could change again within the same timestamp, so reread it
        # next time.
        now = time.time_ns()
        settled = {
            name: stamp
            for name, stamp in files.items()
            if abs(now - stamp[1]) > _CLOCK_TICK_NS and abs(now - stamp[2]) > _CLOCK_TICK_NS
        }
        stale = [n for n in files if stored.get(n) != str(files[n]) and n not in self._failures]
        for batch in self._batches("Reading files", stale, lambda name: files[name][0] >> 14):
            read = {}
            for name in batch:
                try:
                    read[name] = read_passages(self._folder / name, readable(name))
                except RathError as error:
                    self._failures[name] = str(error)
            with store.writing():
                for name in batch:
                    if name in read:
                        store.put(name, str(settled.get(name)), read[name])
                    else:
                        store.drop(name)
        self._seen = settled

    def _batches(
        self, label: str, items: Sequence[T], extra: Callable[[T], int] = lambda item: 0
    ) -> Iterator[list[T]]:
        """Items in batches, where one counts as 1 + `extra`. A terminal shows the progress."""
        batches: list[list[T]] = []
        load = _BATCH
        for item in items:
            if load >= _BATCH:
                batches.append([])
                load = 0
            batches[-1].append(item)
            load += 1 + extra(item)
        with progress_bar(label, len(items), wanted=self._progress and len(batches) > 1) as advance:
            for batch in batches:
                yield batch
                advance(len(batch))


def _vectors(embedder: Embedder | None) -> PassageVectors | None:
    if embedder is None:
        return None
    from rath.search.vectors import PassageVectors

    return PassageVectors(embedder)
