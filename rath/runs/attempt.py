"""One attempt at a durable run, under a lease."""

from __future__ import annotations

import asyncio
import threading
import time
from collections.abc import Callable, Coroutine
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from rath._base.threads import in_thread, uninterrupted
from rath.errors import ApprovalRequired, StoreError
from rath.runs.records import LeaseLost, RunRow, Status
from rath.session.entry import error_to_json
from rath.session.journal import Journal
from rath.session.scope import describe, held_session
from rath.session.session import Session

if TYPE_CHECKING:
    from rath.runs.run_rows import Lease

_LONGEST_BEAT = 1.0  # Also how soon an attempt learns of a cancel.


async def attempt(
    lease: Lease,
    input: Session | None,
    work: Callable[[Session, Journal], Coroutine[Any, Any, Session]],
    is_outage: Callable[[BaseException], bool],
) -> RunRow:
    """Do the work while renewing the lease, and store how it ended. A failure is raised too.

    Without an `input`, the stored one is read. An error that `is_outage` leaves the run
    running, for whoever will try it again.
    """
    loop, began, over = asyncio.get_running_loop(), time.monotonic(), threading.Event()
    journal: Journal | None = None
    lost = threading.Event()

    async def start() -> Session:
        nonlocal journal
        session, journal = await in_thread(lambda: lease.begin(input))
        return await work(session, journal)

    def seconds() -> float:
        return lease.info.seconds + time.monotonic() - began

    def beat() -> None:
        # On a thread, so that a tool which blocks the event loop does not lose the lease.
        while not over.wait(min(lease.seconds / 3, _LONGEST_BEAT)):
            try:
                lease.renew(seconds())
            except LeaseLost:
                lost.set()
                with suppress(RuntimeError):  # The loop has closed.
                    loop.call_soon_threadsafe(task.cancel)
                return
            except StoreError:
                continue  # The fence keeps this safe, and the next write will report the fault.

    async def finish(
        status: Status, session: Session | None, error: BaseException | None
    ) -> RunRow:
        over.set()
        text = describe(error) if error and status == "failed" else None
        failure = error_to_json(error) if text and isinstance(error, Exception) else None
        forget = journal.uncaught(error) if journal and error else []

        def write() -> RunRow:
            heart.join()
            return lease.finish(status, session, text, seconds(), forget, failure)

        return await uninterrupted(in_thread(write))

    task = loop.create_task(start())
    heart = threading.Thread(target=beat, name="rath-lease", daemon=True)
    heart.start()
    try:
        session = await task
    except ApprovalRequired as error:
        return await finish("waiting", held_session(error), error)
    except BaseException as error:
        outer = asyncio.current_task()
        cancelled_here = outer is not None and outer.cancelling() > 0
        if (lost.is_set() or isinstance(error, LeaseLost)) and not cancelled_here:
            # This raises if another attempt has taken over, and returns if the run was cancelled.
            return await finish("running", held_session(error), error)
        with suppress(StoreError):  # The first error is the one to know. The lease will lapse.
            failed = isinstance(error, Exception) and not is_outage(error)
            await finish("failed" if failed else "running", held_session(error), error)
        raise
    return await finish("done", session, None)
