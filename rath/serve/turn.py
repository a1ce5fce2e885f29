"""One run from its client's point of view: what can be streamed, and how it ended."""

from __future__ import annotations

import asyncio
import contextvars
import threading
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Self

import attrs

from rath.errors import IncompleteError
from rath.events import Done, Event, Failed, Waiting
from rath.flow.stream import Start
from rath.llm.usage import UNKNOWN_USAGE, Usage
from rath.runs.records import Run
from rath.serve.answer import LiveAnswer, Paths, answer_of
from rath.serve.errors import FINAL, ApiError
from rath.serve.service import Service
from rath.session.session import Session

PING_SECONDS = 10.0  # Proxies close a connection that stays silent.
_STOPPING_SECONDS = 1.0


@attrs.frozen
class Outcome:
    """How a run ended, if it did not fail.

    Attributes:
        text: The whole answer, as `reasoning` is the whole reasoning.
        session: The result of a run that is done.
        cut: The error, if the answer stopped at the token limit.
        waiting: The run, if it waits for a person.
    """

    text: str = ""
    reasoning: str = ""
    usage: Usage = UNKNOWN_USAGE
    session: Session | None = None
    cut: IncompleteError | None = None
    waiting: Run | None = None


class Turn:
    """A run that lasts as long as an `async with` block. A slow client never holds it up.

    Args:
        start: Runs it, with a listener that gets `Done` or `Waiting` last.
        paths: The agents whose text can be streamed.
        streamed: Whether the client receives text as it is written, so that it cannot be taken
            back.
        service: The server whose shutdown interrupts it.
        shown: The start of the answer, which the client got before the run paused.
    """

    def __init__(
        self,
        start: Start,
        paths: Paths,
        *,
        streamed: bool,
        service: Service | None = None,
        shown: str = "",
        context: contextvars.Context | None = None,
    ) -> None:
        self.answer = LiveAnswer(paths, final=streamed)
        self._start, self._streamed, self._shown, self._context = start, streamed, shown, context
        self._cut_offs = service.cut_offs if service else set()
        self._last: Done | Waiting | None = None
        self._interruption: Exception | None = None

    async def __aenter__(self) -> Self:
        self._loop, self._thread = asyncio.get_running_loop(), threading.get_ident()
        self._began = time.time()
        self._changed: asyncio.Future[None] = self._loop.create_future()
        self._run = asyncio.create_task(self._start(self._on_event), context=self._context)
        del self._start  # It holds the request's body.
        self._run.add_done_callback(self._wake)
        self._cut_offs.add(self._cut_off)
        return self

    async def __aexit__(self, *details: object) -> None:
        self._cut_offs.discard(self._cut_off)
        if not self._run.cancelling():  # A second cancellation would interrupt its clean-up.
            self._run.cancel()
        self._run.add_done_callback(lambda run: run.cancelled() or run.exception())
        # Unlike `gather`, `wait` does not pass a further cancellation on to the task.
        if not self._run.done():
            await asyncio.wait([self._run])

    def interrupt(self, error: Exception) -> None:
        """Make `follow` cancel the run and raise this error, unless the run has already ended."""
        self._interruption = self._interruption or error
        self._wake()

    async def follow(self, report: Callable[[bool], Awaitable[None]] | None = None) -> Outcome:
        """Wait for the run to end. `report(ping)` is awaited whenever `answer` has new events."""
        ping_at = self._loop.time() + PING_SECONDS
        while True:
            with suppress(TimeoutError):
                async with asyncio.timeout_at(ping_at if report else None):
                    await self._changed
            self._changed = self._loop.create_future()
            if self.answer.withdrawn:
                await self._stop(_withdrawn("The model's reply failed after some of it was sent."))
            if self._run.done():
                return self._outcome()
            if self._interruption:
                await self._stop(self._interruption)
            if report:
                if ping := self._loop.time() >= ping_at:
                    ping_at = self._loop.time() + PING_SECONDS
                await report(ping)

    def _wake(self, _: object = None) -> None:
        if not self._changed.done():
            self._changed.set_result(None)

    async def _stop(self, error: Exception) -> None:
        """Cancel the run before raising, since the client may send its next turn at once."""
        self._run.cancel()
        await asyncio.wait([self._run], timeout=_STOPPING_SECONDS)
        raise error

    def _cut_off(self) -> None:
        message = "The server stopped before the run ended."
        self.interrupt(ApiError(503, message, code="draining", headers=FINAL))

    def _on_event(self, event: Event) -> None:
        if isinstance(event, Done | Waiting):
            self._last = event
        elif not isinstance(event, Failed):
            self.answer.handle(event)
            if threading.get_ident() == self._thread:
                self._wake()
            else:
                with suppress(RuntimeError):  # The loop has closed.
                    self._loop.call_soon_threadsafe(self._wake)

    def _outcome(self) -> Outcome:
        if self._run.cancelled():
            raise RuntimeError("The workflow raised CancelledError.")
        error, answer, last = self._run.exception(), self.answer, self._last
        if isinstance(error, IncompleteError) and error.reason == "length":
            text, reasoning = "".join(answer.text.pieces), "".join(answer.reasoning.pieces)
            usage = error.trace.usage if error.trace else UNKNOWN_USAGE
            return Outcome(text, reasoning, usage, cut=error)
        if error:
            raise error
        if isinstance(last, Waiting):
            return Outcome(usage=last.run.trace.usage, waiting=last.run)
        if last is None or not last.session.answers:
            message = "The workflow ended without an answer."
            raise ApiError(502, message, code="no_answer", headers=FINAL)
        text, reasoning = answer_of(last.session)
        if self._streamed:
            resumed = any(step.started < self._began for step in last.trace)
            rest = text.removeprefix(self._shown) if resumed else text
            if not answer.text.complete(rest, resumed=resumed):
                raise _withdrawn("The workflow did not return the text that was sent.")
            if not resumed:
                answer.reasoning.complete(reasoning)
        return Outcome(text, reasoning, last.usage, last.session)


def _withdrawn(why: str) -> ApiError:
    return ApiError(502, f"{why} Discard that text.", code="answer_withdrawn", headers=FINAL)
