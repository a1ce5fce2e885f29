"""Lets calls into compiled libraries end before the process does.

Python ends a daemon thread that asks for the GIL during shutdown by unwinding its stack. Through
C++ or Rust frames, that aborts the process.
"""

import asyncio
import atexit
import os
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

_QUIET_SECONDS = 3.0
_INTERRUPTED = 130

_calls: list[tuple[threading.Thread, threading.Event | None]] = []
_abandoned: set[threading.Thread] = set()


@contextmanager
def native_call(stop: threading.Event | None = None) -> Iterator[None]:
    """Mark a call into native code. At exit, the process sets `stop` and waits for the block.

    Once the process is exiting, entering the block from another thread raises `CancelledError`.
    """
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
    try:
        if not _ended(within=_QUIET_SECONDS):
            print("rath: waiting for the model to stop. Ctrl-C ends at once.", file=sys.stderr)
            _ended(within=float("inf"))
    except KeyboardInterrupt:  # Without the interpreter's shutdown, no thread is unwound.
        sys.stdout.flush()
        os._exit(_INTERRUPTED)


def _ended(*, within: float) -> bool:
    deadline = time.monotonic() + within
    # In a forked child, the parent's calls are listed, but their threads are gone.
    while any(thread.is_alive() for thread, _ in list(_calls)):
        if time.monotonic() > deadline:
            return False
        time.sleep(0.005)
    return True
