"""Handing runs to Temporal, and waiting for what its workers store.

The names of queues and workflows are stored formats, since runs outlive a deploy.
"""

from __future__ import annotations

import asyncio
import time
from contextlib import suppress
from datetime import timedelta
from functools import partial
from typing import TYPE_CHECKING

from rath._base.extras import needs_extra
from rath._base.jsonvalue import digest
from rath._base.threads import in_thread, uninterrupted
from rath.engine.scope import Listener, attach_partial_result
from rath.errors import ConfigError, NotFoundError, StoreError
from rath.flow.workflow import Workflow
from rath.journal.errors import error_from_json
from rath.runs.records import FINAL, LEASE_SECONDS, RunRow
from rath.runs.temporal.steps import StepReader

with needs_extra("temporal", "Running on Temporal"):
    from temporalio.api.enums.v1 import TaskQueueType
    from temporalio.api.taskqueue.v1 import TaskQueue
    from temporalio.api.workflowservice.v1 import DescribeTaskQueueRequest
    from temporalio.client import Client
    from temporalio.envconfig import ClientConfig
    from temporalio.service import RPCError

    from rath.runs.temporal.workflow import RunWorkflow, Ticket

if TYPE_CHECKING:
    from rath.runs.store.run_rows import RunRows

_CALL_SECONDS = 10
_OUTAGE_SECONDS = 60
_UNTAKEN_SECONDS = 30  # A worker may be starting. A live attempt changes its run every second.
_GONE_SECONDS = 120  # A worker asks for work at least once a minute.
_FIRST_POLL, _LAST_STREAM_POLL, _LAST_POLL = 0.02, 0.2, 0.5


def _label(name: str) -> str:
    """Shorten a name for a Temporal id, which may have up to 1,000 bytes of UTF-8."""
    return name.encode("unicode_escape").decode()[:100]


def workflow_id(info: RunRow) -> str:
    """The Temporal workflow's id. The nonce separates it from other runs with the same id."""
    return f"rath-{_label(info.id)}-{info.nonce}"


class Fleet:
    """The workers behind one Temporal address that share one store."""

    def __init__(
        self, address: object, runs: RunRows, lease_seconds: float = LEASE_SECONDS
    ) -> None:
        if not isinstance(address, str) or not address.strip() or {"/", "@"} & set(address):
            raise ConfigError("Write Temporal's address as HOST:PORT, such as localhost:7233.")
        if runs.database.label == ":memory:":
            raise ConfigError("Workers cannot share a store in memory. Use PostgreSQL.")
        if lease_seconds < 2:  # A worker sends up to one heartbeat a second.
            raise ConfigError("On Temporal lease_seconds is 2 or more, or live workers look dead.")
        self.address, self._runs, self._lease_seconds = address.strip(), runs, lease_seconds
        self._store_id = runs.store_id()
        self._client: Client | None = None

    def queue(self, workflow: str) -> str:
        """The task queue, which is specific to one workflow and one store."""
        return f"rath-{_label(workflow)}-{digest([self._store_id, workflow])[:16]}"

    async def client(self) -> Client:
        """The connection, which serves any event loop."""
        if self._client is None:
            try:
                settings = ClientConfig.load_client_connect_config()
            except Exception as error:  # Its text can quote the line that holds a key.
                failure = ConfigError(
                    f"Temporal's settings cannot be read ({type(error).__name__}). "
                    "Check the TEMPORAL_* variables and temporal.toml."
                )
            else:
                settings["target_host"] = self.address
                try:
                    async with asyncio.timeout(_CALL_SECONDS):
                        self._client = await Client.connect(**settings)
                    return self._client
                except (RuntimeError, ValueError, TimeoutError) as error:
                    raise self.failure(error) from None
            raise failure
        return self._client

    def failure(self, error: Exception) -> StoreError:
        return StoreError(
            f"Temporal at {self.address} failed: {str(error)[:300] or 'it did not answer'}. "
            "Check that it is running, and the TEMPORAL_* settings."
        )

    async def dispatch(self, id: str) -> None:
        """Ask a worker to execute the run. Repeating this starts no second Temporal workflow."""
        info = await in_thread(lambda: self._runs.info(id))
        if info.status in FINAL:
            return
        client = await self.client()

        async def send() -> None:
            # Only a caller reopens a failed run, so that no retry by Temporal can repeat one.
            if info.status == "failed":
                await in_thread(lambda: self._runs.reopen(id))
            await client.start_workflow(
                RunWorkflow.run,
                Ticket(id, info.nonce, self._lease_seconds),
                id=workflow_id(info),
                task_queue=self.queue(info.workflow),
                start_signal="wake",
                rpc_timeout=timedelta(seconds=_CALL_SECONDS),
            )

        try:
            await uninterrupted(send())
        except RPCError as error:
            raise self.failure(error) from None

    async def wake(self, id: str) -> None:
        """Signal a stored cancellation to Temporal. If the signal is lost, polling finds it."""
        with suppress(StoreError, RPCError):
            info = await in_thread(lambda: self._runs.info(id))
            handle = (await self.client()).get_workflow_handle(workflow_id(info))
            await handle.signal("wake", rpc_timeout=timedelta(seconds=_CALL_SECONDS))

    async def outcome(self, info: RunRow, workflow: Workflow, on_event: Listener | None) -> None:
        """Dispatch the run, and wait until it has ended or needs a verdict. Its failure is raised.

        `on_event` receives each step's events once the step is recorded.
        """
        id, nonce, pause = info.id, info.nonce, _FIRST_POLL
        steps: StepReader | None = None
        if on_event is not None:
            steps = await in_thread(partial(StepReader, self._runs, info, workflow, on_event))
        await self.dispatch(id)
        last_contact = changed = time.monotonic()
        while True:
            try:
                before, info = info, await in_thread(lambda: self._runs.info(id, nonce))
                if steps:
                    steps.tell(await in_thread(partial(steps.read, info)))
                if not info.due:
                    break
                if info.updated != before.updated:
                    changed = time.monotonic()
                elif time.monotonic() > changed + _UNTAKEN_SECONDS:
                    await self._fail_without_workers(info)
                    changed = time.monotonic()
                last_contact = time.monotonic()
            except StoreError as error:  # The run outlives an outage, and so should its caller.
                if (
                    isinstance(error, NotFoundError)
                    or time.monotonic() > last_contact + _OUTAGE_SECONDS
                ):
                    raise
            await asyncio.sleep(pause)
            pause = min(pause * 1.3, _LAST_STREAM_POLL if steps else _LAST_POLL)
        if info.status == "failed":
            with self._runs.database.guard():
                failure = error_from_json(info.failure)
            with suppress(StoreError):
                run = await in_thread(lambda: self._runs.get(id, nonce))
                attach_partial_result(failure, session=run.session, trace=run.trace)
            raise failure

    async def _fail_without_workers(self, info: RunRow) -> None:
        """Fail the run if its queue has no workers, so that it cannot start later by surprise."""
        client = await self.client()
        # A worker that is at capacity still polls for workflow tasks.
        request = DescribeTaskQueueRequest(
            namespace=client.namespace,
            task_queue=TaskQueue(name=self.queue(info.workflow)),
            task_queue_type=TaskQueueType.TASK_QUEUE_TYPE_WORKFLOW,
        )
        try:
            queue = await client.workflow_service.describe_task_queue(
                request, timeout=timedelta(seconds=_CALL_SECONDS)
            )
        except RPCError as error:
            raise self.failure(error) from None
        if any(p.last_access_time.seconds > time.time() - _GONE_SECONDS for p in queue.pollers):
            return
        failure = StoreError(
            f"No worker takes runs of {info.workflow!r}. Start `rath worker` with the store "
            f"{self._runs.database.label} and Temporal at {self.address}, and then resume the "
            f"run {info.id!r}."
        )
        await in_thread(lambda: self._runs.give_up(info.id, info.nonce, failure))
