"""The background threads that run turns.

They belong to the process and not to a Streamlit script run, which any click would end.
"""

from __future__ import annotations

import asyncio
import threading
from contextlib import suppress
from typing import TYPE_CHECKING

from rath import events
from rath.errors import GuardError, IncompleteError, NotFoundError, RathError, describe
from rath.flow.stream import EventStream
from rath.ui.transcript import Transcript

if TYPE_CHECKING:
    from rath.ui.conversations import Conversations

_lock = threading.Lock()
_live: dict[str, Attempt] = {}
_unrecorded: dict[str, str] = {}


def live(run_id: str) -> Attempt | None:
    """The attempt at this turn, if this process is working on it."""
    return _live.get(run_id)


def unrecorded_error(run_id: str) -> str | None:
    """The last attempt's error, if it could not be written to the store."""
    return _unrecorded.get(run_id)


def start_attempt(
    chats: Conversations, run_id: str, stream: EventStream, shown: Transcript
) -> Attempt:
    """Read the stream on a thread. If the turn already has a thread, queue the stream there."""
    with _lock:
        if attempt := _live.get(run_id):
            attempt._next = stream
            return attempt
        _unrecorded.pop(run_id, None)
        attempt = _live[run_id] = Attempt(chats, run_id, stream, shown)
    threading.Thread(target=attempt._work, name="rath-ui", daemon=True).start()
    return attempt


class Attempt:
    """The work on one turn, until it ends or waits for a person.

    Attributes:
        ended: Set once the store has the outcome.
        error: The exception, if the attempt failed.
        pauses: How many approvals and questions it has announced.
    """

    def __init__(
        self, chats: Conversations, run_id: str, stream: EventStream, shown: Transcript
    ) -> None:
        self._chats, self._id, self._shown = chats, run_id, shown
        self._next: EventStream | None = stream
        self.ended = threading.Event()
        self.error: Exception | None = None
        self.pauses = 0

    def shown(self) -> Transcript:
        """What the turn has shown so far."""
        with _lock:
            return self._shown.copy()

    def _work(self) -> None:
        try:
            while stream := self._take_next():
                self._read(stream)
        finally:
            with _lock:
                if _live.get(self._id) is self:
                    del _live[self._id]
            self.ended.set()

    def _take_next(self) -> EventStream | None:
        """Take the queued stream. A verdict that arrives as the last stream ends queues one."""
        with _lock:
            stream, self._next = self._next, None
            if stream is None or self.error:
                del _live[self._id]
                return None
            return stream

    def _read(self, stream: EventStream) -> None:
        try:
            with stream:
                for event in stream:
                    with _lock:
                        self._shown.apply(event)
                    self.pauses += isinstance(
                        event, events.ApprovalRequested | events.QuestionAsked
                    )
                    if isinstance(event, events.FileSearchDone):
                        self._chats.keep_search(self._id, event)
        except asyncio.CancelledError:
            pass  # The process is exiting. The run is left to be resumed.
        except Exception as error:
            self.error = error
            self._store_unfinished_text(error)

    def _store_unfinished_text(self, error: Exception) -> None:
        """Store the text that had streamed before the error, since the journal does not have it."""
        filtered = isinstance(error, IncompleteError) and error.reason == "content_filter"
        if filtered or isinstance(error, GuardError):
            with _lock:
                self._shown.answers.clear()
                self._shown.reasoning.clear()
        with suppress(RathError):
            try:
                run = self._chats.store.get_run(self._id)
            except NotFoundError:  # It was refused before it was stored, or has been deleted.
                return
            if run.status in ("failed", "cancelled"):
                self._chats.keep_unfinished(run, self.shown())
                return
        _unrecorded[self._id] = describe(error)
