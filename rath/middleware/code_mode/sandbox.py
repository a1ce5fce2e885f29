"""Running one program in pydantic-monty, an interpreter in a process of its own.

It uses Monty's blocking API on a thread, because the async one can abort Python at exit.
"""

from __future__ import annotations

import asyncio
import atexit
import datetime
import math
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import Future, wait
from contextlib import suppress
from typing import Any

import attrs

from rath._base.extras import needs_extra
from rath._base.jsonvalue import digest, loads
from rath._base.threads import in_thread
from rath.errors import ConfigError, ToolError
from rath.middleware.code_mode.functions import BadCall
from rath.middleware.code_mode.slots import SLOTS, Slot

with needs_extra("code", "CodeMode"):
    import pydantic_monty as monty

    from rath.middleware.code_mode.values import bounded_json

Call = Callable[[str, Sequence[Any], Mapping[str, Any]], Any]

MAX_ARGUMENT_CHARS = 1_000_000
MAX_PRINTED_CHARS = 10_000_000
_MAX_ERROR_CHARS = 500
_TOO_MUCH_OUTPUT = "The code was stopped, because it printed without end."
_FRAMES_SHOWN = 3
_STOP_SECONDS = 2
_OTHER_SUSPENSIONS = 1000  # Imports, unknown names and refused system calls.
_monty_pid: list[int] = []  # The process in which Monty's threads were started.


@attrs.frozen
class Limits:
    seconds: float
    memory_mb: int
    max_calls: int
    max_output_chars: int

    def __attrs_post_init__(self) -> None:
        for name, value in attrs.asdict(self, recurse=False).items():
            kinds, wanted = (int | float, "number") if name == "seconds" else (int, "whole number")
            if isinstance(value, bool) or not isinstance(value, kinds) or not 0 < value < 2**31:
                raise ConfigError(f"CodeMode: {name} must be a positive {wanted}, not {value!r}.")


@attrs.frozen
class Outcome:
    """How a program ended. A text that was cut to its limit ends with a note that says so."""

    printed: str
    value: str = ""
    error: str | None = None


class _Stopped(Exception):
    """The program exceeded a limit that Monty does not enforce itself."""


class _Preempted(Exception):
    """The program's process was stopped to make room, while it waited for a tool."""


class Sandbox:
    """Runs one program, with a frozen clock and with `random` seeded from `seed`."""

    def __init__(self, limits: Limits, clock: datetime.datetime, *, seed: str) -> None:
        self._limits = limits
        self._policy: monty.OSPolicy = {
            "datetime": clock,
            "sleep": "zero",
            "random_start": {"seed": seed},
        }
        self._printed: list[str] = []
        self._printed_chars = self._calls = self._made = 0
        self._answers: list[tuple[str, monty.ExternalResult]] = []  # By a digest of each call.
        self._lock = threading.Lock()
        self._worker: int | None = None
        self._killed = self._abandoned = False
        self._ended: Future[None] = Future()

    async def run(self, code: str, names: Iterable[str], call: Call) -> Outcome:
        """Run the code, with a function for each name. Cancelling stops it at once.

        A `ToolError` or a `BadCall` from `call` is raised in the code. Any other exception, such as
        a pause, ends the program without the code seeing it, and is raised here.
        """
        if _monty_pid not in ([], [os.getpid()]):
            raise ConfigError(
                "CodeMode has run in the process that this one forked from, and its sandbox does "
                "not survive a fork. Fork before the first run, or use multiprocessing's spawn."
            )
        _monty_pid[:] = [os.getpid()]

        def execute() -> Outcome:
            _running.add(self)
            try:
                while True:
                    with (
                        suppress(_Preempted),
                        SLOTS.take(self._stop_worker, lambda: self._killed) as slot,
                    ):
                        return self._execute(code, names, call, slot)
            finally:
                _running.discard(self)
                self._ended.set_result(None)
                # Hang like any daemon thread at exit, so that nothing more is recorded.
                if self._abandoned:
                    threading.Event().wait()

        try:
            return await in_thread(execute)
        except asyncio.CancelledError:
            self._kill()
            await asyncio.wait([asyncio.wrap_future(self._ended)], timeout=_STOP_SECONDS)
            raise

    def abandon(self) -> Future[None]:
        """Stop the program at interpreter exit. The future completes once it has left Monty."""
        self._abandoned = True
        self._kill()
        return self._ended

    def _kill(self) -> None:
        self._killed = True
        self._stop_worker()
        SLOTS.wake()

    def _stop_worker(self) -> None:
        with self._lock, suppress(ProcessLookupError):
            worker, self._worker = self._worker, None
            if worker is not None:
                os.kill(worker, getattr(signal, "SIGKILL", signal.SIGTERM))

    def _execute(self, code: str, names: Iterable[str], call: Call, slot: Slot) -> Outcome:
        """Run the code from the start. Calls made before a restart get the same results again."""
        self._printed = []
        self._printed_chars = self._calls = self._made = 0
        limits = self._limits
        resources: monty.ResourceLimits = {
            "max_feed_duration_secs": limits.seconds,
            "max_memory": limits.memory_mb * 2**20,
            "max_suspensions": limits.max_calls + _OTHER_SUSPENSIONS,
        }
        try:
            # Measured in CPU time, a program that passed once passes again on a busier machine.
            pool = monty.Monty(
                min_processes=0,
                max_processes=1,
                max_checkouts_per_worker=1,
                execution_clock="cpu" if sys.platform == "linux" else "wall",
                request_timeout=math.ceil(limits.seconds) * 10 + 30,
            )
        except FileNotFoundError as error:
            raise ConfigError(f"CodeMode cannot start its sandbox: {error}") from None
        with pool, pool.checkout(limits=resources, os_policy=self._policy) as session:
            try:
                with self._lock:
                    if self._killed:
                        raise asyncio.CancelledError
                    self._worker = session.worker_pid
                # Passed as inputs, the functions shadow any built-ins with the same names.
                inputs = {name: _placeholder(name) for name in names}
                paused = session.feed_start(code, inputs=inputs, print_callback=self._print)
                while not isinstance(paused, monty.MontyComplete):
                    paused = self._answer(paused, inputs, call, slot)
                value = self._shown(paused.output)
                return Outcome(self._output(), value)
            except (monty.MontyError, _Stopped) as error:
                return Outcome(
                    self._output(), error=_TOO_MUCH_OUTPUT if self._flooded else _explained(error)
                )
            finally:
                with self._lock:
                    self._worker = None

    def _answer(
        self, paused: Any, names: Mapping[str, object], call: Call, slot: Slot
    ) -> monty.SyncSnapshot:
        """Answer the call or lookup at which the code is suspended, and run it to the next one."""
        if isinstance(paused, monty.NameLookupSnapshot):
            return paused.resume()
        if not isinstance(paused, monty.FunctionSnapshot):
            raise _Stopped("The code waits for something that will never happen.")
        if paused.is_os_function:
            return paused.resume_not_handled()
        if (name := paused.function_name) not in names:
            return paused.resume({"exception": NameError(f"name {name!r} is not defined")})
        if self._killed:
            raise _Stopped
        self._calls += 1
        if self._calls > self._limits.max_calls:
            raise _Stopped(
                f"The code was stopped at its limit of {self._limits.max_calls:,} calls."
            )
        try:
            arguments = _arguments(name, paused.args, paused.kwargs)
        except BadCall as error:
            return paused.resume({"exception": TypeError(str(error))})
        asked = digest([name, arguments])
        if self._made == len(self._answers):
            with SLOTS.waiting(slot):
                self._answers.append((asked, _result(call, name, *arguments)))
            if slot.lost:
                raise _Preempted
        earlier, result = self._answers[self._made]
        if earlier != asked:
            raise _Stopped("The code had to start again, and then made other calls than before.")
        self._made += 1
        return paused.resume(result)

    def _print(self, stream: str, text: str) -> None:
        if (room := self._limits.max_output_chars - self._printed_chars) > 0:
            self._printed.append(text[:room])
        self._printed_chars += len(text)
        if self._flooded:  # An exception from here would take effect only at the code's next call.
            self._kill()

    @property
    def _flooded(self) -> bool:
        return self._printed_chars > max(MAX_PRINTED_CHARS, self._limits.max_output_chars)

    def _output(self) -> str:
        text = "".join(self._printed)
        if self._printed_chars > len(text):
            text += f"\n[Cut: it printed {self._printed_chars:,} characters. Print less.]"
        return text

    def _shown(self, value: object) -> str:
        limit = self._limits.max_output_chars
        try:
            text = value or "" if isinstance(value, str | None) else bounded_json(value, limit)
        except ValueError as error:
            raise _Stopped(f"The code ran to its end, but its value is not JSON: {error}") from None
        if len(text) > limit:
            return f"{text[:limit]}\n[Cut: the value is over {limit:,} characters. Return less.]"
        return text


_running: set[Sandbox] = set()


@atexit.register
def _stop_all() -> None:
    """Monty panics if Python shuts down while a thread is inside it."""
    if _monty_pid == [os.getpid()]:
        wait([sandbox.abandon() for sandbox in list(_running)], timeout=_STOP_SECONDS)


def _placeholder(name: str) -> Callable[[], None]:
    """A stand-in that gives Monty a function's name. Each call suspends the code."""

    def function() -> None: ...

    function.__name__ = name
    return function


def _result(
    call: Call, name: str, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> monty.ExternalResult:
    try:
        return {"return_value": call(name, args, kwargs)}
    except BadCall as error:
        return {"exception": TypeError(str(error))}
    except ToolError as error:
        kind = PermissionError if error.denied else RuntimeError
        return {"exception": kind(f"{name}: {error}")}


def _arguments(name: str, args: object, kwargs: object) -> Any:
    try:
        if len(text := bounded_json([args, kwargs], MAX_ARGUMENT_CHARS)) > MAX_ARGUMENT_CHARS:
            raise ValueError(f"they are over {MAX_ARGUMENT_CHARS:,} characters")
        return loads(text)
    except ValueError as error:
        raise BadCall(f"The arguments of {name}() cannot be sent as JSON: {error}") from None


def _explained(error: Exception) -> str:
    """An error of the code, with the lines that led to it."""
    if isinstance(error, monty.MontySyntaxError):
        return error.display()[-2 * _MAX_ERROR_CHARS :]
    if isinstance(error, monty.MontyCrashedError):
        why = "ran out of time" if error.timed_out else "crashed, perhaps for lack of memory"
        return f"The sandbox {why}."
    if not isinstance(error, monty.MontyRuntimeError):
        return f"{error!s:.{_MAX_ERROR_CHARS}}"
    frames = error.traceback()[-_FRAMES_SHOWN:]
    lines = [f"line {frame.line}: {(frame.source_line or '').strip():.150}" for frame in frames]
    return "\n".join([f"{error.display('type-msg'):.{_MAX_ERROR_CHARS}}", *lines])
