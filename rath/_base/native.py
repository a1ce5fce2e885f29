"""Lets calls into compiled libraries end before the process does.

Python ends a daemon thread that asks for the GIL during shutdown by unwinding its stack. Through
C++ or Rust frames, that aborts the process.
"""

import asyncio
import atexit
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

_WAIT_SECONDS = 5.0

_calls: list[tuple[threading.Thread, threading.Event | None]] = []
_abandoned: set[threading.Thread] = set()


@contextmanager
def native_call(stop: threading.Event | None = None) -> Iterator[None]:
    """An exiting process sets `stop`, and waits for the block to end. Its thread enters no more."""
    _calls.append(call := (threading.current_thread(), stop))
    try:
        if call[0] in _abandoned:
            raise asyncio.CancelledError
        yield
    finally:
        _calls.remove(call)


@atexit.register
def _let_calls_end() -> None:
    _abandoned.update(set(threading.enumerate()) - {threading.current_thread()})
    for _, stop in list(_calls):
        if stop:
            stop.set()
    deadline = time.monotonic() + _WAIT_SECONDS
    # In a forked child, the parent's calls are listed, but their threads are gone.
    while any(thread.is_alive() for thread, _ in list(_calls)) and time.monotonic() < deadline:
        time.sleep(0.005)
