"""Event loops for blocking callers, and resources that live as long as a loop.

A blocking call takes an idle loop and runs it on the caller's own thread. No two calls share a loop
at the same time, so one cannot stall or deadlock another. The next call that takes the loop reuses
its open connections.
"""

import asyncio
import atexit
import os
import signal
import sys
import threading
import weakref
from collections.abc import AsyncGenerator, Awaitable, Callable, Coroutine, Hashable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AsyncExitStack, contextmanager
from typing import Any, TypeVar

from rath.errors import ConfigError

T = TypeVar("T")
Work = Callable[[], Coroutine[Any, Any, T]]

MAX_IDLE_LOOPS = 32
STARTS_PER_PASS = 4
_idle: list[asyncio.AbstractEventLoop] = []
# Each loop's tasks, because `asyncio.all_tasks` goes through those of the whole process.
_tasks: dict[asyncio.AbstractEventLoop, weakref.WeakSet[asyncio.Task[Any]]] = {}


def running_loop() -> asyncio.AbstractEventLoop | None:
    """The loop that is running on this thread, if any."""
    return asyncio._get_running_loop()


def run_here(work: Work[T]) -> T:
    """Run `work()` on this thread, which must have no running loop. Ctrl-C cancels it."""
    if running_loop() and "gevent.monkey" in sys.modules:
        raise ConfigError(
            "Under gevent, all greenlets share one thread, and asyncio allows a thread one running "
            "event loop. So this run cannot start while another is in progress. Use threads or "
            "asyncio in place of gevent, such as gunicorn's --worker-class gthread."
        )
    try:
        loop = _idle.pop()
    except IndexError:
        loop = _new_loop()
    try:
        with _cancelled_by_ctrl_c(task := loop.create_task(_after_a_turn(work))):
            return loop.run_until_complete(task)
    finally:
        if left := [other for other in _tasks[loop] if not other.done()]:
            for other in left:
                other.cancel()
            loop.run_until_complete(asyncio.gather(*left, return_exceptions=True))
        _tasks[loop].clear()
        if len(_idle) < MAX_IDLE_LOOPS:
            _idle.append(loop)
        else:
            _close(loop)


@contextmanager
def _cancelled_by_ctrl_c(task: asyncio.Task[Any]) -> Iterator[None]:
    """Ctrl-C cancels the task, and is raised once that has ended. A second is raised at once."""
    pressed = False

    def handle(number: int, frame: object) -> None:
        nonlocal pressed
        if pressed:
            raise KeyboardInterrupt
        pressed = True
        # `asyncio.Runner` cancels right here, which can be in the middle of a transport's callback.
        task.get_loop().call_soon_threadsafe(task.cancel)

    on_main = threading.current_thread() is threading.main_thread()
    if ours := on_main and signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, handle)
    try:
        yield
    finally:
        if ours and signal.getsignal(signal.SIGINT) is handle:
            signal.signal(signal.SIGINT, signal.default_int_handler)
        if pressed:
            raise KeyboardInterrupt


async def _after_a_turn(work: Work[T]) -> T:
    # Two turns let the loop notice the connections that servers closed while it was idle.
    await asyncio.sleep(0)
    await asyncio.sleep(0)
    try:
        return await work()
    finally:
        await asyncio.sleep(0)  # A transport closes its socket one turn after it is told to.


class _ThreadPerCall(ThreadPoolExecutor):
    """A default executor that leaves no thread behind in an idle loop."""

    def submit(self, fn: Callable[..., T], /, *args: Any, **kwargs: Any) -> Future[T]:
        future: Future[T] = Future()

        def call() -> None:
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(fn(*args, **kwargs))
                except BaseException as error:
                    future.set_exception(error)

        threading.Thread(target=call, name="rath-executor", daemon=True).start()
        return future


def _new_loop() -> asyncio.AbstractEventLoop:
    loop = asyncio.new_event_loop()
    tasks = _tasks[loop] = weakref.WeakSet()

    def create_task(
        loop: asyncio.AbstractEventLoop, work: Any, **options: Any
    ) -> asyncio.Task[Any]:
        tasks.add(task := asyncio.Task(work, loop=loop, **options))
        return task

    loop.set_task_factory(create_task)
    loop.set_default_executor(_ThreadPerCall())
    return loop


def _close_idle() -> None:
    if _idle and running_loop():  # A thread can drive only one loop at a time.
        closer = threading.Thread(target=_close_idle)
        closer.start()
        closer.join()
    while _idle:
        _close(_idle.pop())


def _close(loop: asyncio.AbstractEventLoop) -> None:
    loop.run_until_complete(loop.shutdown_asyncgens())
    loop.close()
    del _tasks[loop]


atexit.register(_close_idle)
if hasattr(os, "register_at_fork"):  # A child must not share its parent's sockets or selectors.
    os.register_at_fork(before=_close_idle, after_in_child=_idle.clear)


class _Resources:
    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.values: dict[Hashable, Any] = {}
        self.closers = AsyncExitStack()
        self.lifetime = self._until_shutdown(loop)

    async def _until_shutdown(self, loop: asyncio.AbstractEventLoop) -> AsyncGenerator[None, None]:
        # A loop has no hook for its end, but `asyncio.run` closes its suspended generators.
        try:
            yield
        finally:
            _resources.pop(loop, None)
            await self.closers.aclose()


_resources: dict[asyncio.AbstractEventLoop, _Resources] = {}


async def loop_local(
    key: Hashable, make: Callable[[], T], close: Callable[[T], Awaitable[object]] | None = None
) -> T:
    """The running loop's value for `key`: made on first use, and closed when the loop ends."""
    loop = asyncio.get_running_loop()
    if (resources := _resources.get(loop)) is None:
        for other in list(_resources):
            if other.is_closed():
                _resources.pop(other, None)
        resources = _resources[loop] = _Resources(loop)
        await anext(resources.lifetime)
    if key not in resources.values:
        resources.values[key] = make()
        if close:
            resources.closers.push_async_callback(close, resources.values[key])
    value: T = resources.values[key]
    return value


async def wait_for_turn() -> None:
    """Let only a few callers go on in each pass of the event loop, in the order of their arrival.

    Every top-level run starts by awaiting this, which does not limit how many are in progress.
    Otherwise a burst of new runs would block the loop until each had built its first request and
    opened a connection.
    """
    turns = await loop_local(wait_for_turn, lambda: asyncio.Semaphore(STARTS_PER_PASS))
    await turns.acquire()
    asyncio.get_running_loop().call_soon(turns.release)
