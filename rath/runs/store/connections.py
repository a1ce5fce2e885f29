"""A database's open connections, and what becomes of them when the process forks."""

from __future__ import annotations

import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import sqlalchemy as sa

from rath._base import forks
from rath.errors import StoreError
from rath.runs.store import engines

_inherited: list[sa.Pool] = []  # A parent process's connections are not ours to close or collect.


class Connections:
    """Lends connections. Make it inside `forks.between_forks`, and close it when done.

    It is kept apart from its `Database`, so that a fork still finds the connections of one that has
    been collected and is about to be closed.
    """

    def __init__(self, place: sa.URL | Path | None, label: str, *, create: bool) -> None:
        self._place, self._label, self._closed = place, label, False
        self._is_sqlite = not isinstance(place, sa.URL)
        # SQLite has one connection that writes, and for a file another that reads meanwhile.
        self._write_turn = threading.Lock()
        self._read_turn = threading.Lock() if place else self._write_turn
        self._kept: dict[object, sa.Connection] = {}
        self._drop_memory: Callable[[], None] = lambda: None
        if isinstance(place, sa.URL):
            self.engine = engines.postgres_engine(place)
        elif place:
            self.engine = engines.sqlite_engine(
                f"{place.as_uri()}?mode={'rwc' if create else 'rw'}"
            )
        else:
            uri = f"file:rath-{os.urandom(8).hex()}?mode=memory&cache=shared"
            # This keeps the data when Ctrl-C makes SQLAlchemy drop its own connection.
            self._drop_memory = engines.connect_sqlite(uri).close
            self.engine = engines.sqlite_engine(uri)
        forks.around_fork.add(self._during_fork)

    @contextmanager
    def lend(self, deadline: float, *, to_read: bool = False) -> Iterator[sa.Connection]:
        """A connection that is this thread's alone during the block."""
        turn = self._read_turn if to_read else self._write_turn
        if self._is_sqlite and not turn.acquire(timeout=max(deadline - time.monotonic(), 0)):
            raise StoreError(f"The store {self._label} stayed locked for {engines.WAIT_SECONDS} s.")
        connection, pool = None, self.engine.pool
        try:
            if self._closed:
                raise StoreError(f"The store {self._label} is closed.")
            connection = self._kept.pop(turn, None) or self.engine.connect()
            yield connection
            if self._is_sqlite:  # Going through the pool would take as long as a step's statements.
                self._kept[turn], connection = connection, None
        finally:
            try:
                if connection is not None:
                    connection.close()
                    if self._closed:  # Closing the store left out a connection in use.
                        pool.dispose()
                        self.engine.dispose()
            finally:
                if self._is_sqlite:
                    turn.release()

    @contextmanager
    def idle(self) -> Iterator[None]:
        """Keep every other thread out of SQLite during the block."""
        with ExitStack() as stack:
            for turn in dict.fromkeys([self._write_turn, self._read_turn]):
                stack.enter_context(turn)
            yield

    def close(self) -> None:
        """Close them all. While other threads may use them, call it inside `idle`."""
        if not self._closed:
            self._closed = True
            try:
                self._disconnect()
                self._drop_memory()
            finally:
                forks.around_fork.discard(self._during_fork)

    def _disconnect(self) -> None:
        while self._kept:
            self._kept.popitem()[1].close()
        self.engine.dispose()

    @contextmanager
    def _during_fork(self) -> Iterator[None]:
        parent = os.getpid()
        with self.idle():
            if isinstance(self._place, Path):
                # With one left open, SQLite in the child would believe that it holds our locks.
                self._disconnect()
            yield
        if os.getpid() != parent and not self._is_sqlite:
            _inherited.append(self.engine.pool)
            self.engine.dispose(close=False)
