"""The store's write queue, which batches commits on a thread and retries through outages."""

from __future__ import annotations

import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from typing import Any, TypeVar

import attrs
import sqlalchemy as sa

from rath._base import forks
from rath.errors import StoreError
from rath.runs.records import Outage
from rath.runs.store import engines
from rath.runs.store.database import Database

T = TypeVar("T")

OUTAGE_SECONDS = 30.0
_BATCH_SECONDS = 0.05  # Other processes, and the renewal of leases, wait for a batch.
_RETRY_SECONDS = 0.2
_POSTGRES_THREADS = 8
_NEW_RUNS_A_BATCH = 2


class NotYet(StoreError):
    """Raised by a write that wants to be tried again soon, once `prepare` has run."""

    def __init__(self, prepare: Callable[[], object] = lambda: None) -> None:
        super().__init__("The write has to wait.")
        self.prepare = prepare


@attrs.define
class _Write:
    work: Callable[[sa.Connection], Any]
    patient: bool
    asked: float = attrs.field(factory=time.monotonic)
    outcome: Future[Any] = attrs.field(factory=Future)


class Writer:
    """Executes queued writes. It keeps a thread only while writes are expected.

    SQLite allows one writer at a time, so queued writes share one transaction and one fsync.
    PostgreSQL groups its fsyncs by itself. There, each write has its own transaction, since a batch
    would wait for the locks of all its runs.
    """

    def __init__(self, database: Database) -> None:
        self._database = database
        self.reset()
        forks.reset_in_child.add(self)

    def reset(self) -> None:
        self._changed = threading.Condition(threading.Lock())
        self._threads, self._attempts, self._idle = 0, 0, False
        self._queue: deque[_Write] = deque()
        self._new_runs: deque[_Write] = deque()

    @contextmanager
    def expecting(self) -> Iterator[None]:
        """Keep a thread between writes during the block, since starting one takes time."""
        with self._changed:
            self._attempts += 1
        try:
            yield
        finally:
            with self._changed:
                self._attempts = max(self._attempts - 1, 0)  # It may have been reset by a fork.
                if not self._attempts:
                    self._changed.notify()

    def submit(
        self, work: Callable[[sa.Connection], T], *, patient: bool = False, new_run: bool = False
    ) -> Future[T]:
        """Queue `work` for a "link" transaction. The future completes once that is durable.

        `work` may be called again after a rollback. With `patient`, it is also retried through an
        outage, so it must cope with a commit whose acknowledgement was lost.

        On SQLite, only a few writes that add a `new_run` join each batch. Otherwise a burst of new
        runs would hold up every step of the runs that are in progress.
        """
        write = _Write(work, patient)
        write.outcome.set_running_or_notify_cancel()
        self._enqueue(write, new_run=new_run and self._database.is_sqlite)
        return write.outcome

    def _enqueue(self, write: _Write, *, new_run: bool = False) -> None:
        with self._changed:
            (self._new_runs if new_run else self._queue).append(write)
            if self._idle:
                self._idle = False
                self._changed.notify()
                return
            if self._threads >= (1 if self._database.is_sqlite else _POSTGRES_THREADS):
                return
            self._threads += 1
        try:
            threading.Thread(target=self._drain, name="rath-writer", daemon=True).start()
        except RuntimeError:  # The process can have no more threads.
            self._drain()

    def _drain(self) -> None:
        while True:
            with self._changed:
                while not (self._queue or self._new_runs) and self._attempts and not self._idle:
                    self._idle = True
                    self._changed.wait()
                    self._idle = False
                for _ in range(min(len(self._new_runs), _NEW_RUNS_A_BATCH)):
                    self._queue.append(self._new_runs.popleft())
                if not self._queue:
                    self._threads -= 1
                    return
                batch = [self._queue.popleft()]
            self._commit(batch, grow=self._database.is_sqlite)

    def _commit(self, batch: list[_Write], *, grow: bool) -> None:
        results: list[Any] = []
        deadline = batch[0].asked + engines.WAIT_SECONDS
        try:
            with self._database.transaction("link", deadline) as connection:
                full = time.monotonic() + _BATCH_SECONDS
                for write in batch:
                    results.append(write.work(connection))
                    if grow and self._queue and time.monotonic() < full:
                        batch.append(self._queue.popleft())
        except BaseException as error:
            if len(results) == len(batch):  # The commit failed.
                for write in batch:
                    self._fail(write, error if len(batch) == 1 else StoreError(str(error)))
                return
            # The failed write rolled back the others, so commit those again without it.
            culprit = batch.pop(len(results))
            if batch:
                self._commit(batch, grow=False)
            self._fail(culprit, error)
        else:
            for write, result in zip(batch, results, strict=True):
                write.outcome.set_result(result)

    def _fail(self, write: _Write, error: BaseException) -> None:
        if isinstance(error, NotYet):
            threading.Thread(target=self._later, args=(write, error), daemon=True).start()
        elif write.patient and isinstance(error, Outage):
            if time.monotonic() > write.asked + OUTAGE_SECONDS:
                write.outcome.set_exception(error)
            else:
                time.sleep(_RETRY_SECONDS)
                self._queue.append(write)
        else:
            write.outcome.set_exception(error)

    def _later(self, write: _Write, reason: NotYet) -> None:
        with suppress(StoreError):  # The write will meet it again, and report it.
            reason.prepare()
        time.sleep(0.02)
        self._enqueue(write)
