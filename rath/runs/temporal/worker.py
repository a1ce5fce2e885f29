"""The Temporal worker, which executes the attempts that Temporal assigns to it."""

from __future__ import annotations

import asyncio
import logging
from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import timedelta

from temporalio import activity
from temporalio.exceptions import ApplicationError
from temporalio.worker import Worker

from rath._base.threads import Job, cancel_and_wait, in_thread, together
from rath.engine.run import stored_elsewhere
from rath.errors import NotFoundError, StoreError
from rath.runs.attempt import AttemptRunner
from rath.runs.records import LeaseLost, Outage
from rath.runs.temporal.client import Fleet
from rath.runs.temporal.workflow import ATTEMPT, RunWorkflow, Ticket

# If the store is reachable but every attempt fails on it, stop paying for model calls.
MAX_BROKEN_ATTEMPTS = 10
_POLL_SECONDS = 0.25
_log = logging.getLogger("rath.worker")


class _Assignment:
    """One activity's work on one run.

    Attributes:
        broken: How many of the run's attempts have ended in a store error.
    """

    def __init__(self, runner: AttemptRunner, ticket: Ticket, broken: int) -> None:
        self._runner, self._ticket, self.broken = runner, ticket, broken

    async def take(self) -> str:
        """Attempt the run until it is no longer due. Return its status then, or "deleted"."""
        runner, ticket = self._runner, self._ticket
        runs, id, nonce = runner.rows, ticket.run_id, ticket.nonce
        while True:
            try:
                info = await in_thread(lambda: runs.info(id, nonce))
                if not info.due:
                    return info.status
                lease = await runner.claim(info, ticket.lease_seconds, {}, only_if_due=True)
            except NotFoundError:
                return "deleted"
            if lease is None:  # A dead worker's lease has not expired yet.
                await asyncio.sleep(_POLL_SECONDS)
                continue
            try:
                await runner.attempt(lease, {}, is_outage=self._is_outage)
            except LeaseLost:
                continue
            except Exception as error:
                if self._is_outage(error):
                    self.broken += 1
                    raise
                if (await in_thread(lambda: runs.info(id))).status == "running":
                    raise  # The failure could not be stored.
                _log.warning("The run %r failed: %s", id, type(error).__name__)

    def _is_outage(self, error: BaseException) -> bool:
        return type(error) in (StoreError, Outage) and self.broken < MAX_BROKEN_ATTEMPTS


async def work(
    fleet: Fleet,
    runners: Sequence[AttemptRunner],
    *,
    concurrency: int,
    drain_seconds: float,
    stop: asyncio.Event,
    ready: Callable[[], object],
) -> None:
    """Serve these runners' workflows until `stop` is set, and then drain.

    The runs share the caller's event loop. Temporal's worker has its own loop, so that a tool which
    blocks the caller's loop does not stop the heartbeats.
    """
    main_loop, client = asyncio.get_running_loop(), await fleet.client()
    attempts: set[asyncio.Task[object]] = set()

    async def on_main_loop(assignment: _Assignment) -> str:
        task = asyncio.current_task()
        assert task
        attempts.add(task)
        task.add_done_callback(attempts.discard)
        stored_elsewhere.set(True)
        return await assignment.take()

    def worker_of(runner: AttemptRunner) -> Worker:
        @activity.defn(name=ATTEMPT)
        async def attempt(ticket: Ticket) -> str:
            assignment = _Assignment(
                runner, ticket, next(iter(activity.info().heartbeat_details), 0)
            )
            status = asyncio.wrap_future(
                asyncio.run_coroutine_threadsafe(on_main_loop(assignment), main_loop)
            )
            try:
                while not (await asyncio.wait([status], timeout=ticket.lease_seconds / 5))[0]:
                    activity.heartbeat(assignment.broken)
                return status.result()
            except Exception as error:
                activity.heartbeat(assignment.broken)
                why = error if type(error) in (StoreError, Outage) else type(error).__name__
                _log.warning("The run %r will be tried again: %s", ticket.run_id, why)
            finally:
                status.cancel()
            # Raised outside the `except` block, so that Temporal does not store the original
            # error's text as its cause.
            raise ApplicationError("The attempt was broken off. The worker's log says why.")

        return Worker(
            client,
            task_queue=fleet.queue(runner.workflow.name),
            workflows=[RunWorkflow],
            activities=[attempt],
            max_concurrent_activities=concurrency,
            graceful_shutdown_timeout=timedelta(seconds=drain_seconds),
            max_heartbeat_throttle_interval=timedelta(seconds=1),
            # Histories are short, and a cache would tie a waiting run to a worker that may be gone.
            max_cached_workflows=0,
        )

    async def poll() -> None:
        workers = [worker_of(runner) for runner in runners]
        running = asyncio.create_task(together(worker.run() for worker in workers))
        try:
            try:
                await asyncio.shield(running)
            except asyncio.CancelledError:  # The SDK does not promise that a cancelled one drains.
                await together(worker.shutdown() for worker in workers)
                await running
        except RuntimeError as error:
            raise fleet.failure(error) from None

    job = Job(poll)
    polling, stopping = asyncio.create_task(job.wait()), asyncio.create_task(stop.wait())
    try:
        ready()
        await asyncio.wait([polling, stopping], return_when=asyncio.FIRST_COMPLETED)
    finally:
        await cancel_and_wait([polling, stopping])
        await asyncio.gather(*attempts, return_exceptions=True)  # They give their leases back.
    with suppress(asyncio.CancelledError):
        job.outcome.result()
