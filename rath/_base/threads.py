"""Calling blocking code from async code and back. Cancellation propagates in both directions.

Every thread is a daemon with one job: there is no pool to fill up, and a function that never
returns cannot keep the process alive.
"""

import asyncio
import atexit
import contextvars
import functools
import inspect
import threading
import weakref
from collections.abc import Callable, Collection, Container, Coroutine, Iterable
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from typing import Any, Generic, TypeVar

from rath._base.loops import Work, run_here, running_loop

T = TypeVar("T")

_UNWIND_SECONDS = 0.5
_POLL_SECONDS = 0.05


async def cancel_and_wait(tasks: Collection[asyncio.Future[Any]]) -> None:
    """Cancel tasks and wait until they have ended, whatever they end with."""
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)


async def together(
    works: Iterable[Coroutine[Any, Any, T]], *, on_failure: Callable[[], Container[int]] = set
) -> list[T]:
    """Run coroutines concurrently. The first failure cancels the rest, and is raised as it is.

    Args:
        on_failure: Returns the positions of the coroutines to await instead of cancelling them.
    """
    tasks = [asyncio.create_task(work) for work in works]
    try:
        return await asyncio.gather(*tasks)
    except BaseException as error:
        spared = on_failure() if isinstance(error, Exception) else ()
        for at, task in enumerate(tasks):
            # A cancelled `gather` has passed the cancel on, and a second would cut their clean-up.
            if not (task.cancelling() or at in spared):
                task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        raise


async def uninterrupted(work: Coroutine[Any, Any, T]) -> T:
    """Await short work that must not be left half done. A cancel takes effect once it has ended."""
    task = asyncio.create_task(work)
    try:
        return await asyncio.shield(task)
    except asyncio.CancelledError:
        await asyncio.gather(task, return_exceptions=True)
        raise


# The token, and its task or thread. A task owns its context, so a strong reference would be a
# cycle that keeps the task's result until the next full collection.
_strand = contextvars.ContextVar[tuple[object, weakref.ref[object]]]("rath_strand")


def _current_task_or_thread() -> object:
    return (running_loop() and asyncio.current_task()) or threading.current_thread()


def strand() -> object:
    """Return a token that identifies the caller's logical thread of execution.

    The token stays the same across `block` and `in_thread`, because one side only waits for the
    other. Any other task or thread gets a new token.
    """
    token, executing = _strand.get((None, lambda: None))
    if executing() is not (now := _current_task_or_thread()):
        _strand.set((token := object(), weakref.ref(now)))
    return token


def _with_strand(token: object, fn: Callable[[], T]) -> T:
    _strand.set((token, weakref.ref(_current_task_or_thread())))
    return fn()


class _ParentLoop:
    """The event loop that started a worker thread. The thread's `block` calls run on it."""

    def __init__(self) -> None:
        self.loop = asyncio.get_running_loop()
        self.lock = threading.Lock()
        self.tasks: set[asyncio.Task[Any]] = set()
        self.open = True
        self.cancelled = False

    def submit(self, work: Work[T]) -> Future[T] | None:
        """Schedule `work` on the loop. Return `None` if the loop no longer waits for the thread."""
        outcome: Future[T] = Future()

        def finish(task: asyncio.Task[T]) -> None:
            self.tasks.discard(task)
            _settle(outcome, task.result)

        def start() -> None:
            if self.cancelled:
                outcome.set_exception(asyncio.CancelledError())
            else:
                self.tasks.add(task := self.loop.create_task(work()))
                task.add_done_callback(finish)

        with self.lock:
            if self.cancelled:
                raise asyncio.CancelledError
            if not self.open:
                return None
            self.loop.call_soon_threadsafe(start)
        return outcome


_parent_loop: contextvars.ContextVar[_ParentLoop | None] = contextvars.ContextVar(
    "rath_parent_loop", default=None
)


def _settle(outcome: Future[T], fn: Callable[[], T]) -> None:
    try:
        outcome.set_result(fn())
    except BaseException as error:
        outcome.set_exception(error)


def _done_event(outcome: Future[Any]) -> asyncio.Event:
    """Return an asyncio event that is set when `outcome` is done."""
    loop, event = asyncio.get_running_loop(), asyncio.Event()

    def wake(_: object) -> None:
        with suppress(RuntimeError):  # The loop has closed.
            loop.call_soon_threadsafe(event.set)

    outcome.add_done_callback(wake)
    return event


async def settled(outcome: Future[T]) -> T:
    """Await short work on another thread. A cancel takes effect only after the work has ended."""
    done = _done_event(outcome)
    try:
        await done.wait()
    except asyncio.CancelledError:
        await done.wait()
        raise
    return outcome.result()


def _thread(
    outcome: Future[T], fn: Callable[[], T], parent: _ParentLoop | None
) -> threading.Thread:
    context = contextvars.copy_context()
    context.run(_parent_loop.set, parent)
    return threading.Thread(
        target=context.run, args=(_settle, outcome, fn), name="rath-worker", daemon=True
    )


async def in_thread(fn: Callable[[], T]) -> T:
    """Run a blocking function in a thread, with this task's context variables.

    A cancel cannot stop the function. It does stop the runs that the function waits for, and any
    that it tries to begin later.
    """
    parent = _ParentLoop()
    outcome: Future[T] = Future()
    done = _done_event(outcome)
    thread = _thread(outcome, partial(_with_strand, strand(), fn), parent)
    thread.start()
    try:
        await done.wait()
    except asyncio.CancelledError:
        parent.cancelled = True
        raise
    finally:
        with parent.lock:
            parent.open = False
        await asyncio.sleep(0)  # Lets a call that was just submitted start, or be refused.
        if parent.tasks:
            await cancel_and_wait(list(parent.tasks))
            with suppress(TimeoutError):
                await asyncio.wait_for(done.wait(), _UNWIND_SECONDS)
        if outcome.done():
            thread.join(_UNWIND_SECONDS)
    return outcome.result()


def block(work: Work[T]) -> T:
    """Run `work()` to its end from blocking code, on any thread, also under a running loop."""
    token = strand()

    async def in_same_strand() -> T:
        return await _with_strand(token, work)

    if running_loop():
        return Job(in_same_strand, start=False).result()
    parent = _parent_loop.get()
    outcome = parent.submit(in_same_strand) if parent else None
    return outcome.result() if outcome else run_here(in_same_strand)


def cancel_check() -> Callable[[], None]:
    """Return a function for a blocking wait to poll. It raises once the caller is cancelled.

    Polling is the only way for code that blocks its own loop to notice a cancel or Ctrl-C.
    """
    task = asyncio.current_task() if running_loop() else None
    cancels = task.cancelling() if task else 0
    parent = _parent_loop.get()

    def check() -> None:
        if (task and task.cancelling() > cancels) or (parent and parent.cancelled):
            raise asyncio.CancelledError

    return check


class Job(Generic[T]):
    """Async work on a thread of its own. Interrupting a wait for it cancels it.

    To be sure that Ctrl-C cannot leave the job running, pass `start=False` and call `start` inside
    your `try` block, as `result` does.
    """

    def __init__(self, work: Work[T], *, start: bool = True) -> None:
        self._lock = threading.Lock()
        self._task: asyncio.Task[Any] | None = None
        self._cancelled = False
        self.outcome: Future[T] = Future()
        self._thread = _thread(self.outcome, lambda: run_here(lambda: self._run(work)), None)
        self.outcome.add_done_callback(lambda _: _jobs.discard(self))
        if start:
            self.start()

    def start(self) -> None:
        if self._thread.ident is None:
            if (parent := _parent_loop.get()) and parent.cancelled:
                self.cancel()
            _jobs.add(self)
            self._thread.start()

    async def _run(self, work: Work[T]) -> T:
        with self._lock:
            if self._cancelled:
                raise asyncio.CancelledError
            self._task = asyncio.current_task()
        try:
            return await work()
        finally:
            with self._lock:
                self._task = None

    def cancel(self) -> None:
        """Ask the work to stop, and return at once."""
        with self._lock:
            if self._task and not self._cancelled:
                self._task.get_loop().call_soon_threadsafe(self._task.cancel)
            self._cancelled = True

    def stop(self, timeout: float | None = None) -> None:
        """Cancel the work, and wait until it has ended."""
        self.cancel()
        if self._thread.is_alive() and self._thread is not threading.current_thread():
            self._thread.join(timeout)

    def result(self) -> T:
        """Wait for the work, and give its result or raise its error."""
        check = cancel_check()
        try:
            self.start()
            while not self.outcome.done():
                check()
                if not self._thread.is_alive() and not self.outcome.done():
                    raise RuntimeError("This run belongs to the process that this one forked from.")
                with suppress(TimeoutError):
                    self.outcome.exception(_POLL_SECONDS)
        except BaseException:
            self.stop()
            raise
        self._thread.join()
        return self.outcome.result()

    async def wait(self) -> None:
        """Wait until the work has ended, without blocking the loop."""
        done = _done_event(self.outcome)
        try:
            await done.wait()
        except asyncio.CancelledError:
            self.cancel()
            await done.wait()
            raise
        finally:
            if self.outcome.done():
                self._thread.join()


_jobs: set[Job[Any]] = set()


@atexit.register
def _stop_jobs() -> None:
    jobs = list(_jobs)
    for job in jobs:
        job.cancel()
    for job in jobs:
        job.stop(_UNWIND_SECONDS)


def is_async(fn: Any) -> bool:
    """Whether calling `fn` only makes a coroutine, so that it needs no thread."""
    while isinstance(fn, functools.partial):
        fn = fn.func
    return inspect.iscoroutinefunction(fn) or inspect.iscoroutinefunction(type(fn).__call__)


async def call_user_function(fn: Callable[..., Any], *args: object) -> Any:
    """Call a user's function, in a thread if it is blocking, and await its result if needed."""
    result = fn(*args) if is_async(fn) else await in_thread(lambda: fn(*args))
    return await result if inspect.isawaitable(result) else result
