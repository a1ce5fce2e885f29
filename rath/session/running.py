"""Running a workflow's body in a scope of its own, in the foreground or the background."""

from __future__ import annotations

import asyncio
import os
import time
from collections.abc import Awaitable, Callable
from contextlib import nullcontext
from contextvars import ContextVar
from typing import Any, TypeVar

from rath._base.jsonvalue import digest
from rath._base.loops import Work
from rath._base.threads import Job
from rath.errors import ApprovalRequired, ConfigError, LimitError, RunError
from rath.events import ArtifactProduced, Done, Event, Failed
from rath.llm.provider import Provider, as_provider, layered
from rath.session.approval import Approver
from rath.session.branch import Branch, RunState
from rath.session.budget import Budget, Meter
from rath.session.entry import trace_of
from rath.session.journal import Journal
from rath.session.scope import Listener, Scope, active_scope, held_session, hold
from rath.session.session import Session
from rath.session.trace import Trace

T = TypeVar("T")

MAX_NESTING = 100
_LEVELS_A_STACK = 20  # A new task has a new stack, so Python's own limit is never met first.
_IDLE_SECONDS = 1.0  # How long a waiting run gives a user's task to begin its next step.
replayed: ContextVar[Callable[[], Journal] | None] = ContextVar("rath_replayed", default=None)


async def run_scoped(
    name: str | None,
    session: Session,
    body: Callable[[Session], Awaitable[Session]],
    *,
    provider: Provider | str | None = None,
    deps: Any = None,
    budget: Budget | None = None,
    approve: Approver | None = None,
    on_event: Listener | None = None,
    journal: Journal | None = None,
) -> Session:
    """Run `body` in a scope of its own. `on_event` gets its events, up to `Done` or `Failed`.

    With a `journal` it is a run of its own, even inside another.
    """
    given = as_provider(provider)
    scope, start, audience = None, None, None
    try:
        start = await session
        scope = _open_scope(name, start, journal)
        scope.provider = layered(given, scope.provider)
        scope.deps = scope.deps if deps is None else deps
        scope.approve = _checked(approve) or scope.approve
        meter = None if budget is None else _meter(budget, scope)
        scope.meters += (meter,) if meter else ()
        audience = _Audience(scope, on_event) if on_event else None
        async with meter.clock() if meter else nullcontext():
            work = (_nested if scope.parent else _outermost)(scope, body)
            deep = name and len(scope.path) % _LEVELS_A_STACK == 0
            result = await (asyncio.create_task(work) if deep else work)
    except BaseException as error:
        if so_far := held_session(error) or start:
            hold(
                error, session=_bound(so_far, given, start), trace=scope.trace if scope else Trace()
            )
        if audience:
            audience.ended = True
        if on_event and isinstance(error, Exception):
            on_event(scope.marked(Failed(error)) if scope else Failed(error))
        raise
    result = _bound(result, given, start)
    if audience:
        audience.end(done(result, scope.trace))
    return result


def _open_scope(name: str | None, session: Session, journal: Journal | None) -> Scope:
    if journal is None and (parent := active_scope.get()):
        scope = parent.fork(lambda: (name or "", session.id))
    else:
        replay = replayed.get()
        scope = Scope(None, Branch(RunState(journal or (replay() if replay else None))))
    journal = scope.branch.run.journal
    scope.id = digest([journal.nonce, scope.branch.key])[:16] if journal else os.urandom(8).hex()
    scope.path += (name,) if name else ()
    scope.input, scope.bound = session, session.provider or scope.bound
    if len(scope.path) > MAX_NESTING:
        raise LimitError(f"Workflows are nested over {MAX_NESTING} deep. Does {name!r} run itself?")
    return scope


def _meter(budget: Budget, scope: Scope) -> Meter:
    if (journal := scope.branch.run.journal) is None:
        return Meter(budget, 0.0, ())
    earlier = trace_of(journal.inside(scope.branch.key or ""))
    return Meter(budget, 0.0 if scope.parent else journal.seconds, earlier)


def _checked(approve: Approver | None) -> Approver | None:
    if approve is not None and not callable(approve):
        raise ConfigError("approve= takes a function of the approval, such as lambda a: True.")
    return approve


async def _nested(scope: Scope, body: Callable[[Session], Awaitable[Session]]) -> Session:
    try:
        async with scope:
            return await body(scope.input)
    except ApprovalRequired:
        # A loop that ends with this scope would cut off the tasks that user code has on it.
        if scope.parent and scope.parent.loop is not scope.loop and _has_tasks(scope):
            await _settle(scope)
        raise


async def _outermost(scope: Scope, body: Callable[[Session], Awaitable[Session]]) -> Session:
    """A whole run. On a wait, and under a journal, it ends only once all its branches have."""
    run = scope.branch.run
    try:
        try:
            result = await _nested(scope, body)
        except ApprovalRequired as error:
            await _settle(scope)
            error.approvals = tuple(run.approvals) or error.approvals
            if run.stop is None:
                raise
            result = held_session(error) or scope.input
        if run.journal:
            await _settle(scope)
            run.journal.check_used(scope.branch)
        # What came up in the background may have reached nobody.
        spent = next((error for meter in scope.meters for error in meter.errors), None)
        waiting = ApprovalRequired(run.approvals) if run.approvals else None
        if unseen := run.stop or spent or waiting:
            hold(unseen, session=result)
            raise unseen
        return result
    except BaseException:
        await scope.stop_jobs()
        raise
    finally:
        if run.journal:
            run.stop = run.stop or RunError("The run has ended, so it takes no further step.")
            for task in list(run.tasks):
                task.get_loop().call_soon_threadsafe(task.cancel)


async def _settle(scope: Scope) -> None:
    """Wait until the branches inside a scope that has been left have ended, or wait too."""
    run, busy_at = scope.branch.run, time.monotonic()
    while run.stop is None:
        working = any(scope.branch.holds(inner.branch) for inner in list(run.open))
        if working or any(not job.outcome.done() for job in scope.jobs):
            busy_at = time.monotonic()
        elif not _has_tasks(scope) or time.monotonic() - busy_at > _IDLE_SECONDS:
            return
        await asyncio.sleep(0.005)


def _has_tasks(scope: Scope) -> bool:
    return any(map(scope.branch.holds, list(scope.branch.run.tasks.values())))


def _bound(result: Session, given: Provider | None, start: Session | None) -> Session:
    provider = layered(given, result.provider or (start.provider if start else None))
    return result if provider is result.provider else result.to(provider)


def done(session: Session, trace: Trace) -> Done:
    replies = (chunk for chunk in reversed(session.chunk_table) if chunk.kind == "assistant")
    return Done(session, trace.usage, trace, next((chunk.response_id for chunk in replies), None))


class _Audience:
    """One caller's view of a run: artifacts come after the answer, and nothing after the end."""

    def __init__(self, scope: Scope, listener: Listener) -> None:
        self.scope, self.listener = scope, listener
        self.artifacts: list[Event] = []
        self.ended = False
        scope.listeners += (self,)

    def __call__(self, event: Event) -> None:
        if type(event) is ArtifactProduced:
            self.artifacts.append(event)
        elif not self.ended:
            self.listener(event)

    def __eq__(self, other: object) -> bool:
        return other is self or other == self.listener

    def end(self, last: Done) -> None:
        self.ended = True
        for event in (*self.artifacts, self.scope.marked(last)):
            self.listener(event)


def aside(name: str, session: Session) -> Scope | None:
    """Inside a run, the place for work that will begin on another task or thread."""
    if (parent := active_scope.get()) is None:
        return None
    scope = parent.fork(lambda: (name, session.id))
    scope.detached = True
    return scope


async def within(scope: Scope | None, work: Work[T]) -> T:
    async with scope or nullcontext():
        return await work()


class Background(Job[T]):
    """Work that stops if the workflow that started it fails or is cancelled."""

    def __init__(self, scope: Scope | None, work: Work[T], *, start: bool = True) -> None:
        super().__init__(lambda: within(scope, work), start=False)
        self._scope = scope
        if scope and scope.parent:
            scope.parent.jobs.append(self)  # First, or a cancel could pass over running work.
        if start:
            self.start()

    def result(self) -> T:
        try:
            return super().result()
        except Exception:
            reached(self._scope)
            raise
        except asyncio.CancelledError as cancel:
            if not (self.outcome.done() and cancel is self.outcome.exception()):
                raise
            # The reader was not cancelled itself, and must not believe so.
            error = RunError("The run was cancelled.")
            vars(error).update(vars(cancel))
            raise error from None


def reached(scope: Scope | None) -> None:
    """The caller has read the end of background work, so a sticky error there is now its own."""
    reader = active_scope.get()
    if scope and reader and reader.branch.run is scope.branch.run and scope.branch.halted:
        reader.branch.here().halt_with(scope.branch.halted)
