"""Transactions on SQLite and PostgreSQL, and the translation of their errors."""

from __future__ import annotations

import math
import sqlite3
import threading
import time
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, Literal

import sqlalchemy as sa

from rath._base import forks
from rath.errors import ConfigError, DataError, StoreError
from rath.runs.records import Outage, Page
from rath.runs.store import engines, migrations, schema
from rath.runs.store.connections import Connections
from rath.runs.store.recent import RecentSessions
from rath.runs.store.statements import sqlite_driver

MAX_PAGE = 10_000
_CHECKED_BYTES = 16 << 20  # A larger file would take too long to check at each open.
_ERASING_SECONDS = 10
_EMPTY_LOG = "PRAGMA wal_checkpoint(TRUNCATE)"  # Its first column is 1 if it failed.
# Of PostgreSQL: a lost connection, a deadlock, too many connections, a shutdown, and a standby.
_OUTAGES = ("08", "40", "53300", "57P", "25006")
_CONTENT_LOCK = int.from_bytes(b"rath")

# A "link" transaction may add references to stored content. An "alone" transaction may delete
# content, so it never overlaps a "link" one.
Mode = Literal["read", "write", "link", "alone"]
_BEGIN_POSTGRES = {
    "read": "SET TRANSACTION ISOLATION LEVEL REPEATABLE READ",
    "link": f"SELECT pg_advisory_xact_lock_shared({_CONTENT_LOCK})",
    "alone": f"SELECT pg_advisory_xact_lock({_CONTENT_LOCK})",
}
_NOW = sa.select(schema.Now())
_creating = threading.Lock()


class Database:
    """A database with the current schema. Without `create`, a missing or empty one is refused."""

    def __init__(self, target: object, *, create: bool = True) -> None:
        self._place = place = engines.locate(target)
        self.is_sqlite, self.recent = not isinstance(place, sa.URL), RecentSessions()
        self._secrets: list[str] = []
        if isinstance(place, sa.URL):
            port = f":{place.port}" if place.port else ""
            self.label = f"postgresql://{place.host or ''}{port}/{place.database or ''}"
            given = place.normalized_query
            self._secrets = [*given.get("password", ()), *given.get("sslpassword", ())]
            self._secrets.append(place.password or "")
        else:
            self.label = str(place or ":memory:")
        with self.guard(), forks.between_forks():
            if isinstance(place, Path):
                self._find_file(place, create)
            self._connections = Connections(place, self.label, create=create)
            forks.finalize(self, self._connections.close)
        try:
            with self.guard():
                self._prepare(create)
        except BaseException:
            self.close()
            raise

    def _find_file(self, path: Path, create: bool) -> None:
        if (path.exists() and not path.is_file()) or not path.parent.is_dir():
            raise StoreError(f"{path} cannot be a store: name a file in a folder that exists.")
        with _creating:  # Closing a new file would drop the locks of a connection to it.
            if path.exists():
                self._check_file(path)
            elif create:
                path.touch(0o600)  # SQLite gives its other files the same mode.
            else:
                raise StoreError(f"There is no store at {path}.")

    def _check_file(self, path: Path) -> None:
        size = path.stat().st_size
        if size == 1:  # SQLite would take it for empty, and overwrite it.
            raise StoreError(f"{path} is damaged, or is not a database.")
        # Closing a connection that may write would fold a log that it finds into the file.
        mode = "ro" if Path(f"{path}-wal").exists() else "rw"
        engine = engines.sqlite_engine(f"{path.as_uri()}?mode={mode}")
        with ExitStack() as stack:
            stack.callback(engine.dispose)
            connection = stack.enter_context(engine.connect())
            connection.exec_driver_sql("BEGIN")
            migrations.stored_version(connection, self.label)
            if size <= _CHECKED_BYTES:
                verdict = connection.exec_driver_sql("PRAGMA quick_check(1)").scalar()
                if verdict != "ok":
                    raise StoreError(f"{path} is damaged. Restore it from a backup.")

    def _prepare(self, create: bool) -> None:
        with self.transaction("read") as connection:
            version = migrations.stored_version(connection, self.label)
        if version == 0 and not create:
            raise StoreError(f"There is no store at {self.label}: the database is empty.")
        if version < migrations.current_version():
            with self.transaction("alone") as connection:
                migrations.upgrade(connection, self.label)
        deadline = time.monotonic() + engines.WAIT_SECONDS
        while isinstance(self._place, Path):
            try:
                with self._connections.lend(deadline) as connection, connection.begin():
                    connection.exec_driver_sql("PRAGMA journal_mode = WAL").all()
                return
            except sa.exc.OperationalError as error:  # This switch does not wait for its lock.
                if _sqlite_code(error.orig) == sqlite3.SQLITE_READONLY:
                    return
                if _sqlite_code(error.orig) != sqlite3.SQLITE_BUSY or time.monotonic() > deadline:
                    raise
                time.sleep(0.01)

    def close(self) -> None:
        with self._connections.idle():
            self._connections.close()
        self.recent.reset()

    @contextmanager
    def transaction(self, mode: Mode, deadline: float | None = None) -> Iterator[sa.Connection]:
        """A transaction that is durable when the block ends. A "read" sees a single snapshot.

        The waits for this process's threads and for other processes' locks share one deadline.
        """
        deadline = deadline or time.monotonic() + engines.WAIT_SECONDS
        lent = self._connections.lend(deadline, to_read=mode == "read")
        with self.guard(), lent as connection, connection.begin():
            left = max(math.ceil(deadline - time.monotonic()), 0)
            if driver := sqlite_driver(connection):
                _wait_at_most(connection, left)
                # A read that turns into a write would fail at once instead of waiting.
                driver.execute("BEGIN" if mode == "read" else "BEGIN IMMEDIATE")
            else:
                if left < engines.WAIT_SECONDS:
                    connection.exec_driver_sql(f"SET LOCAL lock_timeout = {left * 1000 + 1}")
                if mode in _BEGIN_POSTGRES:
                    connection.exec_driver_sql(_BEGIN_POSTGRES[mode])
            yield connection

    @contextmanager
    def erasing(self, *, rebuild: bool = False) -> Iterator[sa.Connection]:
        """An "alone" transaction that also wipes its deleted rows from SQLite's files.

        SQLite may have left a copy of a row in the unused part of a page that it once rearranged.
        Only `rebuild` removes those too, and it takes as long as writing the whole file.
        """
        with self.transaction("alone") as connection:
            yield connection
        self.recent.reset()
        if rebuild and isinstance(self._place, Path):
            self._maintain("VACUUM", engines.WAIT_SECONDS)
        deadline = time.monotonic() + _ERASING_SECONDS
        # Every writer waits while this waits for a reader, so each try is short.
        while isinstance(self._place, Path) and self._maintain(_EMPTY_LOG, 0.25)[0]:
            if time.monotonic() > deadline:
                raise StoreError(
                    f"The change to {self.label} is stored, but a long read by another program "
                    "keeps the deleted text in its files. The next deletion will remove it."
                )
            time.sleep(0.05)

    def _maintain(self, statement: str, wait_seconds: float) -> Any:
        """Run a statement that SQLite allows only outside a transaction. Return its first row."""
        deadline = time.monotonic() + engines.WAIT_SECONDS
        with self.guard(), self._connections.lend(deadline) as connection, connection.begin():
            _wait_at_most(connection, wait_seconds)
            result = connection.exec_driver_sql(statement)
            return result.first() if result.returns_rows else None

    @contextmanager
    def guard(self) -> Iterator[None]:
        """Turn any failure into a `StoreError` from which no password can be reached."""
        try:
            yield
        except (StoreError, ConfigError):
            raise
        except Exception as error:
            failure = (Outage if self._is_outage(error) else StoreError)(self._explain(error))
            try:
                raise failure from None
            finally:
                failure.__context__ = None  # A driver's error holds the connection's settings.

    def _is_outage(self, error: Exception) -> bool:
        if self.is_sqlite or not isinstance(error, sa.exc.DBAPIError):
            return False
        if (state := getattr(error.orig, "sqlstate", None)) is None:  # The server said nothing.
            return isinstance(error, sa.exc.OperationalError)
        return error.connection_invalidated or state.startswith(_OUTAGES)

    def _explain(self, error: Exception) -> str:
        cause = getattr(error, "orig", None) or error
        text = f"{type(cause).__name__}: {cause}"
        for secret in filter(None, self._secrets):
            text = text.replace(secret, "***")
        text = " ".join(text.split())[:400]
        if _sqlite_code(cause) in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB):
            return f"{self.label} is damaged, or is not a database ({text})."
        if isinstance(cause, DataError):
            return f"{self.label} is damaged: {cause} Restore it from a backup."
        return f"The store {self.label} failed: {text}"


def _wait_at_most(connection: sa.Connection, seconds: float) -> None:
    if connection.info.get("wait", engines.WAIT_SECONDS) != seconds:
        connection.exec_driver_sql(f"PRAGMA busy_timeout = {int(seconds * 1000)}").all()
        connection.info["wait"] = seconds


def _sqlite_code(error: object) -> int:
    return getattr(error, "sqlite_errorcode", 0) & 0xFF


def try_alone(connection: sa.Connection) -> bool:
    """Try to upgrade a "link" transaction to an "alone" one, without waiting."""
    if connection.dialect.name == "sqlite":
        return True
    return bool(connection.scalar(sa.select(sa.func.pg_try_advisory_xact_lock(_CONTENT_LOCK))))


def lock_name(connection: sa.Connection, lock_class: int, name: str) -> None:
    """Lock a name until the transaction ends. SQLite has only one writer at a time anyway."""
    if connection.dialect.name == "postgresql":
        key = zlib.crc32(name.encode(errors="replace")) >> 1
        keys = (sa.cast(number, sa.Integer) for number in (lock_class, key))
        connection.execute(sa.select(sa.func.pg_advisory_xact_lock(*keys)))


def clock(connection: sa.Connection) -> float:
    if connection.dialect.name == "sqlite":  # Its clock is this machine's.
        return time.time()
    return connection.execute(_NOW).scalar_one()


def read_page(
    database: Database,
    table: sa.Table,
    limit: int,
    after: str | None,
    *where: Any,
    by: sa.Column[Any] | None = None,
) -> Page[Any]:
    """Read a page of rows, newest first. Concurrent changes do not shift the next page."""
    if type(limit) is not int or not 1 <= limit <= MAX_PAGE:
        raise ConfigError(f"limit is a whole number from 1 to {MAX_PAGE}, not {limit!r:.60}.")
    by = table.c.seq if by is None else by
    query = table.select().where(*where).order_by(by.desc()).limit(limit + 1)
    if after is not None:
        if not (isinstance(after, str) and after.isdecimal() and len(after) < 19):
            raise ConfigError(f"after takes the `next` of an earlier page, not {after!r:.60}.")
        query = query.where(by < int(after))
    with database.transaction("read") as connection:
        rows = connection.execute(query).all()
    more = len(rows) > limit
    return Page(tuple(rows[:limit]), str(getattr(rows[limit - 1], by.name)) if more else None)
