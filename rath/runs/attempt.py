"""Executing one attempt at a durable run, under a lease, for runners, servers and workers."""

from __future__ import annotations

import asyncio
import copy
import time
from collections.abc import Callable, Coroutine
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

import attrs

from rath._base.jsonvalue import digest
from rath._base.threads import call_user_function, in_thread, settled
from rath.engine.middleware import Middleware
from rath.engine.resume import check, resume
from rath.engine.scope import Listener, partial_session
from rath.errors import ConfigError, DivergedError, Paused, StoreError, describe
from rath.events import Done, Event, Failed
from rath.flow.workflow import RunOptions, Workflow
from rath.journal.errors import error_to_json
from rath.journal.journal import Journal
from rath.llm.masking import masked, masked_json
from rath.llm.provider import Provider, as_provider
from rath.llm.usage import Price
from rath.runs.instructions import only_the_latest
from rath.runs.records import FINAL, LeaseLost, NewRun, RunRow, Status
from rath.session.session import Session

if TYPE_CHECKING:
    from rath.runs.store.lease import Lease
    from rath.runs.store.run_rows import RunRows

T = TypeVar("T")

# An agent needs a provider even in `check`, which makes no request.
_NOT_ASKED = Provider("unused", price=Price(0, 0))


@attrs.frozen
class AttemptRunner:
    """Executes one workflow's stored runs in this process."""

    workflow: Workflow
    rows: RunRows
    provider: Provider | None
    make_deps: Callable[[Any], Any] | None
    middleware: tuple[Middleware, ...]

    def check_deps(self, info: RunRow, options: RunOptions) -> None:
        if info.had_deps and info.status not in FINAL and not self._has_deps(options):
            raise ConfigError(
                f"The run {info.id!r} began with deps, which are never stored, and its tools would "
                "now get None. Pass deps= again, or give the runner or worker a make_deps."
            )

    def _has_deps(self, options: RunOptions) -> bool:
        return options.get("deps") is not None or self.make_deps is not None

    def provider_mark(self, options: RunOptions, input: Session) -> dict[str, Any] | None:
        """Describe the run's provider for the store, without its key or address."""
        own = as_provider(options.get("provider")) or (None if self.provider else input.provider)
        if (provider := own or self.provider) is None:
            return None
        return {"model": provider.model, "endpoint": _endpoint(provider), "own": own is not None}

    def check_provider(self, info: RunRow, options: RunOptions, input: Session | None) -> None:
        """Raise if a resume would send the conversation to a provider not chosen for it."""
        began = info.provider
        if began is None or info.status in FINAL or options.get("provider") is not None:
            return
        now = self.provider or (None if input is None else input.provider)
        if now is None or (began["own"] and _endpoint(now) != began["endpoint"]):
            raise ConfigError(
                f"The run {info.id!r} began with the provider {began['model']!r}, which is never "
                "stored, and would now go on with another. Pass provider= again."
            )

    async def begin(
        self, new: NewRun, seconds: float, options: RunOptions
    ) -> tuple[RunRow, Lease | None]:
        """Store a run and claim it in one write. If its id already exists, nothing is claimed."""
        begun = self.rows.begin(new, seconds, has_deps=self._has_deps(options))
        return await _claimed(begun, lambda result: result[1])

    async def claim(
        self, info: RunRow, seconds: float, options: RunOptions, *, only_if_due: bool = False
    ) -> Lease | None:
        claim = partial(self.rows.claim, info.id, seconds, info.nonce, only_if_due=only_if_due)
        return await _claimed(claim(has_deps=self._has_deps(options)), lambda lease: lease)

    async def attempt(
        self,
        lease: Lease,
        options: RunOptions,
        *,
        input: Session | None = None,
        on_event: Listener | None = None,
        is_outage: Callable[[BaseException], bool] = lambda _: False,
    ) -> RunRow:
        """Run the workflow against the journal, and store the outcome. A failure is re-raised.

        Without `input`, the stored input is read. If `is_outage` accepts an error, the run keeps
        the status "running", so that it is retried.
        """

        # The final event is sent only after the outcome is stored.
        def all_but_the_end(event: Event) -> None:
            if on_event and not isinstance(event, Done | Failed):
                on_event(event)

        async def work(session: Session, journal: Journal) -> Session:
            given = await self._completed(lease.info, options)
            given["budget"] = options.get("budget") or lease.info.budget
            if lease.info.executor != "program":
                given["middleware"] = (*(given["middleware"] or ()), *only_the_latest(session))
            listener = on_event and all_but_the_end
            return await resume(journal, partial(self.workflow._run, session, given, listener))

        return await _under_lease(lease, input, work, is_outage)

    async def check(self, info: RunRow, options: RunOptions) -> None:
        """Raise the `DivergedError` that an attempt would raise, without any side effects."""
        session, journal = await in_thread(lambda: self.rows.journal(info.id))
        given = await self._completed(info, options)
        given["provider"], given["budget"] = given["provider"] or _NOT_ASKED, None
        await check(journal, partial(self.workflow._run, session, given, None))

    async def _completed(self, info: RunRow, options: RunOptions) -> RunOptions:
        """The options for one attempt, with this runner's defaults filled in."""
        self.check_deps(info, options)
        given = options.copy()
        given["provider"] = options.get("provider") or self.provider
        given["middleware"] = (*self.middleware, *(options.get("middleware") or ()))
        if options.get("deps") is None and self.make_deps is not None:
            given["deps"] = await call_user_function(self.make_deps, copy.deepcopy(info.context))
        return given


def _endpoint(provider: Provider) -> str:
    return digest([provider.model, provider.base_url])


async def _claimed(claim: Future[T], lease_in: Callable[[T], Lease | None]) -> T:
    """Wait for a claim. If the caller is cancelled meanwhile, release the lease."""

    def give_back(_: object) -> None:
        if not claim.exception() and (lease := lease_in(claim.result())):
            lease.finish("running", None, None, lease.info.seconds, patient=False)

    try:
        return await asyncio.wrap_future(claim)
    except asyncio.CancelledError:
        claim.add_done_callback(give_back)
        raise


async def _under_lease(
    lease: Lease,
    input: Session | None,
    work: Callable[[Session, Journal], Coroutine[Any, Any, Session]],
    is_outage: Callable[[BaseException], bool],
) -> RunRow:
    """Do the work while renewing the lease, and release the lease however the work ends."""
    loop, began, lost = asyncio.get_running_loop(), time.monotonic(), False
    journal: Journal | None = None

    async def start() -> Session:
        nonlocal journal
        begin = partial(lease.begin, input)
        session, journal = begin() if lease.is_new else await in_thread(begin)
        return await work(session, journal)

    def on_lost() -> None:
        nonlocal lost
        lost = True
        with suppress(RuntimeError):  # The loop has closed.
            loop.call_soon_threadsafe(task.cancel)

    async def finish(
        status: Status, session: Session | None, error: BaseException | None
    ) -> RunRow:
        text = masked(describe(error)) if error and status == "failed" else None
        failure = None
        if text and isinstance(error, Exception):
            failure = masked_json(error_to_json(error))
        forget = journal.uncaught(error) if journal and error else []
        seconds = lease.info.seconds + time.monotonic() - began
        patient = not isinstance(error, StoreError)  # A step's write has waited already.
        return await settled(
            lease.finish(status, session, text, seconds, forget, failure, patient=patient)
        )

    task = loop.create_task(start())
    try:
        with lease.kept(on_lost):
            session = await task
    except Paused as error:
        return await finish("waiting", partial_session(error), error)
    except BaseException as error:
        outer = asyncio.current_task()
        cancelled_here = outer is not None and outer.cancelling() > 0
        if (lost or isinstance(error, LeaseLost)) and not cancelled_here:
            # This raises if another attempt has taken over, and returns if the run was cancelled.
            return await finish("running", partial_session(error), error)
        with suppress(StoreError):  # Report the original error. The lease will expire by itself.
            failed = isinstance(error, Exception) and not is_outage(error)
            # A diverged attempt's session does not belong to this run.
            so_far = None if isinstance(error, DivergedError) else partial_session(error)
            await finish("failed" if failed else "running", so_far, error)
        raise
    return await finish("done", session, None)
