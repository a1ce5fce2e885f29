"""Parsing a store's URL or path, and creating its SQLAlchemy engine."""

from __future__ import annotations

import os
import re
import sqlite3
from contextlib import suppress
from pathlib import Path
from typing import Any

import sqlalchemy as sa

from rath._base.extras import needs_extra
from rath.errors import ConfigError, StoreError

WAIT_SECONDS = 60
_FORMS = "Give a file's path, sqlite:///PATH or postgresql://USER:PASSWORD@HOST/DATABASE."


def locate(target: object) -> Path | sa.URL | None:
    """Parse the target as a SQLite path, a PostgreSQL URL, or `None` for memory.

    Errors never quote the target, which may contain a password.
    """
    if isinstance(target, os.PathLike):
        return _file(os.fsdecode(target))
    if not isinstance(target, str):
        raise StoreError(f"A store cannot be opened from a {type(target).__name__}. {_FORMS}")
    if not re.search(r"://|^\s*(sqlite|postgres|postgresql):|\b(password|dbname)\s*=", target):
        return _file(target)
    url = None
    with suppress(sa.exc.ArgumentError, ValueError):
        url = sa.make_url(target.strip())
    if url is None:
        raise StoreError(f"The store's URL cannot be read. {_FORMS}")
    scheme = url.drivername.partition("+")[0].lower()
    if scheme == "sqlite":
        if url.host or url.username or url.query:
            raise StoreError("A SQLite URL is sqlite:///PATH, with three slashes and no options.")
        if not url.database:  # As from a variable that is not set.
            raise ConfigError("The SQLite URL has no path. Write sqlite:///PATH, or :memory:.")
        return _file(url.database)
    if scheme not in ("postgres", "postgresql"):
        raise StoreError(f"A store is SQLite or PostgreSQL, not {scheme}. {_FORMS}")
    # After an @ in a password or an option, the rest would be taken for the host, and be shown.
    written, _, rest = target.split(":", 2)[-1].partition("@")
    if url.password is not None and ("@" in rest or re.match(r"\d+/.*\?.*=", written)):
        raise StoreError("The store's URL has an @ too many. In a password or option, write %40.")
    return url.set(drivername="postgresql+psycopg")


def _file(path: str) -> Path | None:
    if not path.strip() or "\0" in path:
        raise StoreError(f"The store's path is empty or holds a NUL. {_FORMS}")
    with suppress(ValueError, OSError):
        return None if path == ":memory:" else Path(os.path.abspath(os.path.expanduser(path)))
    raise StoreError("The store's path cannot be resolved. Give an absolute one.")


def connect_sqlite(uri: str) -> sqlite3.Connection:
    return sqlite3.connect(
        uri, timeout=WAIT_SECONDS, isolation_level=None, check_same_thread=False, uri=True
    )


def sqlite_engine(uri: str) -> sa.Engine:
    engine = sa.create_engine(
        "sqlite://", creator=lambda: connect_sqlite(uri), poolclass=sa.QueuePool, pool_size=2
    )
    _on_connect(engine, "PRAGMA synchronous = FULL", "PRAGMA secure_delete = ON")
    return engine


def postgres_engine(url: sa.URL) -> sa.Engine:
    with needs_extra("postgres", "A PostgreSQL store"):
        import psycopg  # noqa: F401

    # Without these timeouts, a connection to a vanished server can hang for hours.
    patience = {"connect_timeout": 10, "keepalives_idle": 30, "tcp_user_timeout": 60_000}
    options: dict[str, Any] = {k: v for k, v in patience.items() if k not in url.query}
    # A prepared plan that was made for an empty table would go on scanning it.
    options["prepare_threshold"] = None
    options["client_encoding"] = "utf8"  # Or a SQL_ASCII database would answer in bytes.
    engine = sa.create_engine(url, connect_args=options, pool_timeout=WAIT_SECONDS)
    _on_connect(
        engine,
        f"SET lock_timeout = '{WAIT_SECONDS}s'",
        # A process that freezes inside a transaction must not keep its locks.
        f"SET idle_in_transaction_session_timeout = '{WAIT_SECONDS // 2}s'",
        "SET default_transaction_isolation = 'read committed'",
        "SET jit = off",  # Compiling the recursive query on a chain takes longer than running it.
    )
    return engine


def _on_connect(engine: sa.Engine, *statements: str) -> None:
    @sa.event.listens_for(engine, "connect")
    def configure(connection: Any, record: object) -> None:
        try:
            for statement in statements:
                connection.execute(statement)
            connection.commit()
        except BaseException:
            connection.close()
            raise
