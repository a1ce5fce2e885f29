"""Vectors kept in rath's cache folder, so that each process need not make them again."""

from __future__ import annotations

import hashlib
import sqlite3
import zlib
from collections.abc import Sequence
from contextlib import closing, suppress

from rath._base.cache import cache_dir
from rath.search.embedder import Embedder, logger
from rath.search.passages import FORMAT, PassageIndex

_BATCH = 128


def cached_vectors(embedder: Embedder, texts: Sequence[str]) -> list[bytes]:
    """Return a vector for each text. The cache stores no text, and is rebuilt if it is damaged."""
    path = cache_dir() / "search" / f"vectors-{FORMAT}.sqlite"
    known: dict[str, bytes] = {}
    try:
        store = PassageIndex(path)
        with closing(store.db):
            store.prepare(check=False)
            _fill(known, store, embedder, list(dict.fromkeys(texts)))
    except (sqlite3.Error, OSError) as error:
        if isinstance(error, OSError) and error.filename is None:
            raise  # It names no file, so it came from the encoder.
        logger.warning("Cannot use the cache %s (%s), so vectors are made again.", path, error)
        if not getattr(error, "sqlite_errorname", "").startswith("SQLITE_BUSY"):
            with suppress(OSError):
                path.unlink()
    for batch in _batches([text for text in texts if text not in known]):
        known.update(zip(batch, embedder.embed(batch), strict=True))
    return [known[text] for text in texts]


def _fill(
    known: dict[str, bytes], store: PassageIndex, embedder: Embedder, texts: list[str]
) -> None:
    encoder = embedder.key_in(store)
    query = "SELECT vector FROM vectors WHERE passage = ? AND encoder = ?"
    for text in texts:
        for (stored,) in store.rows(query, _number(text), encoder):
            if stored == _with_checksum(vector := stored[:-4]) and len(vector) == len(
                embedder.probe
            ):
                known[text] = vector
    for batch in _batches([text for text in texts if text not in known]):
        known.update(zip(batch, embedder.embed(batch), strict=True))
        with store.writing():
            rows = [(_number(text), encoder, _with_checksum(known[text])) for text in batch]
            store.db.executemany("INSERT OR REPLACE INTO vectors VALUES (?, ?, ?)", rows)


def _batches(texts: list[str]) -> list[list[str]]:
    return [texts[at : at + _BATCH] for at in range(0, len(texts), _BATCH)]


def _number(text: str) -> int:
    digest = hashlib.sha256(text.encode(errors="surrogatepass")).digest()
    return int.from_bytes(digest[:8], signed=True)


def _with_checksum(vector: bytes) -> bytes:
    """Append a checksum. SQLite has none, and a damaged vector would never match again."""
    return vector + zlib.crc32(vector).to_bytes(4)
