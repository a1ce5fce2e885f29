"""What Temporal keeps of a run: ids and statuses, and never content.

Temporal replays this code against the histories of unfinished runs. A change to the order of its
activities and timers needs `workflow.patched`.
"""

from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta

from temporalio import workflow
from temporalio.common import RetryPolicy
from temporalio.exceptions import ApplicationError

ATTEMPT = "rath.attempt"
_RETRY = RetryPolicy(maximum_interval=timedelta(seconds=10))
_FIRST_LOOK, _LAST_LOOK = 60, 3600


@dataclass(frozen=True)
class Ticket:
    run_id: str
    nonce: str
    lease_seconds: float


# Temporal's sandbox is off: it is slow, and no user code runs here.
@workflow.defn(name="rath.run", sandboxed=False)
class RunWorkflow:
    def __init__(self) -> None:
        self._woken = False

    @workflow.signal
    def wake(self) -> None:
        """Signals that the store has a new verdict, cancellation or resume for the run."""
        self._woken = True

    @workflow.run
    async def run(self, ticket: Ticket) -> str:
        look = _FIRST_LOOK
        while True:
            self._woken = False
            status: str = await workflow.execute_activity(
                ATTEMPT,
                ticket,
                result_type=str,
                start_to_close_timeout=timedelta(days=365),  # A run's budget limits its time.
                heartbeat_timeout=timedelta(seconds=ticket.lease_seconds),
                retry_policy=_RETRY,
            )
            if status == "waiting":
                # Poll too, in case the process that stored a verdict never sent the signal.
                with suppress(TimeoutError):
                    await workflow.wait_condition(lambda: self._woken, timeout=look)
                look = min(look * 2, _LAST_LOOK)
            elif status == "failed" and not self._woken:
                raise ApplicationError("The run failed. `rath runs show` says why.")
            elif status != "failed":
                return status
            if workflow.info().is_continue_as_new_suggested():
                workflow.continue_as_new(ticket)
