"""Attempts at durable runs, each under a lease. A runner, a server and a worker make them alike."""

from __future__ import annotations

import asyncio
import copy
import threading
import time
from collections.abc import Callable, Coroutine
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any

import attrs

from rath._base.threads import call_user_function, in_thread, uninterrupted
from rath.errors import ApprovalRequired, ConfigError, StoreError
from rath.events import Done, Event, Failed
from rath.flow.workflow import RunOptions, Workflow
from rath.llm.provider import Provider
from rath.runs.records import FINAL, LeaseLost, RunRow, Status
from rath.session.entry import error_to_json
from rath.session.journal import Journal
from rath.session.scope import Listener, describe, held_session
from rath.session.session import Session

if TYPE_CHECKING:
    from rath.runs.store.run_rows import Lease, RunRows

_LONGEST_BEAT = 1.0  # Also how soon an attempt learns of a cancel.


@attrs.frozen
class AttemptRunner:
    """Executes one workflow's stored runs in this process."""

    workflow: Workflow
    rows: RunRows
    provider: Provider | None
    make_deps: Callable[[Any], Any] | None

    def check_deps(self, info: RunRow, options: RunOptions) -> None:
        if info.had_deps and info.status not in FINAL and not self._has_deps(options):
            raise ConfigError(
                f"The run {info.id!r} began with deps, which are never stored, and its tools would "
                "now get None. Pass deps= again, or give the runner or worker a make_deps."
            )

    def _has_deps(self, options: RunOptions) -> bool:
        return options.get("deps") is not None or self.make_deps is not None

    async def claim(
        self, info: RunRow, seconds: float, options: RunOptions, *, only_if_due: bool = False
    ) -> Lease | None:
        claim = partial(self.rows.claim, info.id, seconds, info.nonce, only_if_due=only_if_due)
        return await in_thread(lambda: claim(has_deps=self._has_deps(options)))

    async def attempt(
        self,
        lease: Lease,
        options: RunOptions,
        *,
        input: Session | None = None,
        hear: Listener | None = None,
        is_outage: Callable[[BaseException], bool] = lambda _: False,
    ) -> RunRow:
        """Run the workflow against the journal, and store how it ended. A failure is raised too.

        Without an `input`, the stored one is read. An error that `is_outage` leaves the run
        running, for whoever will try it again.
        """
        options = options.copy()
        options["provider"] = options.get("provider") or self.provider
        options["budget"] = options.get("budget") or lease.info.budget

        def all_but_the_end(event: Event) -> None:  # The end is told once it has been stored.
            if hear and not isinstance(event, Done | Failed):
                hear(event)

        async def work(session: Session, journal: Journal) -> Session:
            self.check_deps(lease.info, options)
            if options.get("deps") is None and self.make_deps is not None:
                options["deps"] = await call_user_function(
                    self.make_deps, copy.deepcopy(lease.info.context)
                )
            return await self.workflow._run(session, options, hear and all_but_the_end, journal)

        return await _under_lease(lease, input, work, is_outage)


async def _under_lease(
    lease: Lease,
    input: Session | None,
    work: Callable[[Session, Journal], Coroutine[Any, Any, Session]],
    is_outage: Callable[[BaseException], bool],
) -> RunRow:
    """Do the work while renewing the lease, and give the lease back however that ends."""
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
