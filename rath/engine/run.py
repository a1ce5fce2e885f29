"""Running a workflow's body in a scope of its own, in the foreground or the background."""

from __future__ import annotations

import asyncio
import os
import time
from collections.abc import Awaitable, Callable, Iterable, Sequence
from contextlib import AbstractAsyncContextManager, nullcontext
from contextvars import ContextVar
from typing import Any, TypeVar

from rath._base.jsonvalue import FrozenDict, digest
from rath._base.loops import Work, wait_for_turn
from rath._base.threads import Job
from rath.engine.middleware import INPUT_COST, Layer, Middleware, input_cost, with_layers, wrapping
from rath.engine.scope import (
    Branch,
    Listener,
    RunState,
    Scope,
    active_scope,
    attach_partial_result,
    partial_session,
)
from rath.errors import ConfigError, LimitError, Paused, RunError
from rath.events import ArtifactProduced, Done, Event, Failed
from rath.journal.journal import Journal, diverged
from rath.journal.trace import paid_for
from rath.llm.provider import Provider, as_provider, layered
from rath.session.approval import Answerer, Approver
from rath.session.session import Session
from rath.session.trace import Step, Trace

T = TypeVar("T")

MAX_NESTING = 100
# Every so many levels, a new task gets a fresh stack, to stay below Python's recursion limit.
_LEVELS_A_STACK = 20
_IDLE_SECONDS = 1.0  # How long a waiting run gives a user's task to begin its next step.
replayed: ContextVar[Callable[[], Journal] | None] = ContextVar("rath_replayed", default=None)
# True if another process stored the run. That process may not have had this one's middleware.
stored_elsewhere: ContextVar[bool] = ContextVar("rath_stored_elsewhere", default=False)


async def run_scoped(
    name: str | None,
    session: Session,
    body: Callable[[Session], Awaitable[Session]],
    *,
    provider: Provider | str | None = None,
    deps: Any = None,
    middleware: Iterable[Middleware] | None = None,
    own_middleware: Sequence[Middleware] = (),
    approve: Approver | None = None,
    answer: Answerer | None = None,
    on_event: Listener | None = None,
    set_up: Callable[[Scope], AbstractAsyncContextManager[object]],
    run: RunState | None = None,
) -> Session:
    """Run `body` in a scope of its own. `on_event` gets its events, up to `Done` or `Failed`.

    `set_up` receives the new scope, and returns a context manager that is entered around all the
    work. If `run` is given, this is a separate run, even inside another. `own_middleware` is an
    agent's middleware, whose input screens count as the run's if the agent is the whole run.
    """
    given = as_provider(provider)
    scope, start, caller_listener = None, None, None
    try:
        start = await session
        scope = _open_scope(name, start, run)
        scope.provider = layered(given, scope.provider)
        scope.deps = scope.deps if deps is None else deps
        scope.approve = _checked("approve", approve) or scope.approve
        scope.answer = _checked("answer", answer) or scope.answer
        if middleware:
            scope.middleware = with_layers(scope.middleware, middleware, scope.branch)
        around = set_up(scope)
        caller_listener = _CallerListener(scope, on_event) if on_event else None
        async with around:
            screens = _input_screens(scope, own_middleware) if middleware or own_middleware else ()
            journal = scope.branch.run.journal
            if screens or (journal and not scope.parent and INPUT_COST in journal.entries):
                from rath.engine.screens.input import begin_screened  # Most runs have none.

                # So that an error does not carry the unscreened session.
                unscreened, start = start, None
                start = await begin_screened(scope, unscreened, screens, stored=run is not None)
                scope.input = start
            work = (_nested if scope.parent else _outermost)(scope, body)
            deep = name and len(scope.path) % _LEVELS_A_STACK == 0
            result = await (asyncio.create_task(work) if deep else work)
    except BaseException as error:
        if so_far := partial_session(error) or start:
            attach_partial_result(
                error, session=_bound(so_far, given, start), trace=scope.trace if scope else Trace()
            )
        if caller_listener:
            caller_listener.ended = True
        if on_event and isinstance(error, Exception):
            on_event(scope.marked(Failed(error)) if scope else Failed(error))
        raise
    result = _bound(result, given, start)
    if caller_listener:
        caller_listener.end(done(result, scope.trace))
    return result


def _input_screens(scope: Scope, own: Sequence[Middleware]) -> list[Layer]:
    """The screens that check the input session up front. Any others check each request."""
    given = [
        each for each in wrapping(scope.middleware, "screen_input") if each.owner is scope.branch
    ]
    if scope.parent and not given:
        return []
    inner = with_layers(scope.middleware, own, scope.branch)[len(scope.middleware) :]
    unseen = scope.parent is None and stored_elsewhere.get()
    return [*(() if unseen else given), *wrapping(inner, "screen_input")]


def _open_scope(name: str | None, session: Session, run: RunState | None) -> Scope:
    if run is None and (parent := active_scope.get()):
        scope = parent.fork(lambda: (name or "", session.id))
    else:
        replay = replayed.get()
        scope = Scope(branch=Branch(run or RunState(replay() if replay else None)))
    journal = scope.branch.run.journal
    scope.id = digest([journal.nonce, scope.branch.key])[:16] if journal else os.urandom(8).hex()
    scope.path += (name,) if name else ()
    scope.input, scope.bound = session, session.provider or scope.bound
    if len(scope.path) > MAX_NESTING:
        raise LimitError(f"Workflows are nested over {MAX_NESTING} deep. Does {name!r} run itself?")
    return scope


def spent_before(scope: Scope) -> tuple[list[Step], float]:
    """The steps that a scope paid for before this attempt, and the seconds that they ran."""
    if (journal := scope.branch.run.journal) is None:
        return [], 0.0
    below = f"{scope.branch.key}/"
    left = [entry for key, entry in list(journal.unfinished.items()) if key.startswith(below)]
    steps, wasted = paid_for(journal.inside(scope.branch.key), left)
    # A resume is a retry, so only the tokens of its failed tries count.
    spent = [(usage, 0) for usage in wasted]
    unrecorded = not scope.parent and journal.log and INPUT_COST not in journal.entries
    if unrecorded and (judged := input_cost(scope.input)):
        spent.append((judged, 1))
    for usage, requests in spent:
        facts = scope.path, scope.id, 0.0, 0.0, usage
        steps.append(Step("request", "", *facts, detail=FrozenDict(requests=requests)))
    return steps, 0.0 if scope.parent else journal.seconds


def _checked(option: str, respond: T) -> T:
    if respond is not None and not callable(respond):
        raise ConfigError(f"{option}= takes a function of what is asked, such as lambda a: True.")
    return respond


async def _nested(scope: Scope, body: Callable[[Session], Awaitable[Session]]) -> Session:
    try:
        async with scope:
            return await body(scope.input)
    except Paused:
        # This scope's event loop is about to end, which would cancel user code's tasks on it.
        if scope.parent and scope.parent.loop is not scope.loop and _has_tasks(scope):
            await _settle(scope)
        raise


async def _outermost(scope: Scope, body: Callable[[Session], Awaitable[Session]]) -> Session:
    """Run a top-level workflow. If it pauses or is durable, wait for all its branches too."""
    await wait_for_turn()
    run = scope.branch.run
    try:
        waiting: Paused | None = None
        try:
            result = await _nested(scope, body)
        except Paused as error:
            waiting, result = error, partial_session(error) or scope.input
        if waiting or run.journal:
            await _settle(scope)
        if run.gate and not run.stop:
            await run.gate.account_for_the_rest()
            waiting = run.gate.closed_with or waiting
        # A pause or an error in background work may not have reached any caller.
        waiting = waiting or next(iter(run.pauses), None)
        if unseen := run.stop or next(iter(scope.branch.contained), waiting):
            if isinstance(unseen, Paused):
                unseen.pending = (
                    tuple(p for each in run.pauses for p in each.pending) or unseen.pending
                )
            attach_partial_result(unseen, session=result)
            raise unseen
        if run.journal:
            _check_end(run.journal)
        return result
    except BaseException:
        await scope.stop_jobs()
        raise
    finally:
        if run.journal:
            run.stop = run.stop or RunError("The run has ended, so it takes no further step.")
            for task in list(run.tasks):
                task.get_loop().call_soon_threadsafe(task.cancel)


def _check_end(journal: Journal) -> None:
    if journal.is_replay and journal.unmatched:
        raise diverged(f"it ended without {journal.label(next(iter(journal.unmatched)))}")
    if journal.log and (grant := journal.unused_grant()):
        raise diverged(f"it ended without the granted call of {grant.data['name']!r}")


async def _settle(scope: Scope) -> None:
    """Wait until every branch inside an exited scope has ended or paused."""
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


class _CallerListener:
    """Wraps a caller's listener, so artifacts come after the answer and nothing after the end."""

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


def reserve_scope(name: str, session: Session) -> Scope | None:
    """Inside a run, reserve a scope for work that will begin on another task or thread."""
    if (parent := active_scope.get()) is None:
        return None
    scope = parent.fork(lambda: (name, session.id))
    scope.branch.detached = True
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
            adopt_sticky_error(self._scope)
            raise
        except asyncio.CancelledError as cancel:
            if not (self.outcome.done() and cancel is self.outcome.exception()):
                raise
            # The caller was not cancelled itself, so it must not see a `CancelledError`.
            error = RunError("The run was cancelled.")
            vars(error).update(vars(cancel))
            raise error from None


def adopt_sticky_error(scope: Scope | None) -> None:
    """Once a caller has read the result of background work, pass any sticky error on to it."""
    reader = active_scope.get()
    if scope and reader and reader.branch.run is scope.branch.run and scope.branch.halted:
        reader.branch.here().halt_with(scope.branch.halted)
