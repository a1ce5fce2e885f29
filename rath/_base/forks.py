"""Makes `os.fork` wait for a moment at which a child process can use what it inherits.

A child has only the thread that forked. A lock that another thread held stays locked in the child,
and SQLite has locks that all of a process's connections share. Even a program with no threads of
its own is at risk, because a finalizer runs on whichever thread drops the last reference.
"""

from __future__ import annotations

import os
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Protocol


class Resettable(Protocol):
    """Something that has threads or locks of its own."""

    def reset(self) -> None:
        """Forget the threads, the locks and the work of the process that this one forked from."""


reset_in_child: weakref.WeakSet[Resettable] = weakref.WeakSet()

around_fork: set[Callable[[], AbstractContextManager[None]]] = set()
"""Blocks that are entered before each fork, and left after it in both processes."""

_gate = threading.Lock()
_forking = False
_busy: list[int] = []  # The threads that a fork has to wait for.
_due: deque[Callable[[], object]] = deque()


@contextmanager
def between_forks() -> Iterator[None]:
    """Keep other threads from forking during the block. Many threads may be in one at once.

    Such blocks do not nest, and must not wait for a user's code or an event loop, which may fork.
    """
    me = threading.get_ident()
    with ExitStack() as stack:
        with _gate:
            _busy.append(me)
            stack.callback(_busy.remove, me)
        yield


def finalize(owner: object, close: Callable[[], object]) -> None:
    """Call `close` when `owner` is collected, or at exit, but never in the middle of a fork."""
    weakref.finalize(owner, _collected, close)


def _collected(close: Callable[[], object]) -> None:
    # This must not wait at the gate. The collector may have interrupted a thread that holds a lock
    # which the fork needs, such as that of `logging`. So a fork closes what it has held up.
    _due.append(close)
    _close_due()


def _close_due() -> None:
    _busy.append(me := threading.get_ident())  # First, so that we see the fork or it sees us.
    try:
        while not _forking:
            try:
                close = _due.popleft()
            except IndexError:
                return
            close()
    finally:
        _busy.remove(me)


@contextmanager
def _fork() -> Iterator[None]:
    global _forking
    me, parent = threading.get_ident(), os.getpid()
    with _gate:
        try:
            _forking = True
            while set(_busy) - {me}:
                time.sleep(0.001)
            with ExitStack() as blocks:
                for block in list(around_fork):
                    blocks.enter_context(block())
                yield
            if os.getpid() != parent:
                _busy[:] = [thread for thread in _busy if thread == me]
                for part in reset_in_child:
                    part.reset()
        finally:
            _forking = False


class _Handlers(threading.local):
    """The two halves of `_fork`, for each thread that forks."""

    def __init__(self) -> None:
        self.entered = ExitStack()

    def before(self) -> None:
        self.entered.callback(_close_due)
        self.entered.enter_context(_fork())

    def after(self) -> None:
        self.entered.close()


if hasattr(os, "register_at_fork"):
    _handlers = _Handlers()
    os.register_at_fork(
        before=_handlers.before, after_in_parent=_handlers.after, after_in_child=_handlers.after
    )
