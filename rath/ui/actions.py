"""What the chat's buttons and its message box do."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence

import attrs
import streamlit as st

from rath.errors import ConfigError, ConflictError, DataError, GuardError, RathError, describe
from rath.llm import Artifact
from rath.session import Session
from rath.session.approval import Answer, Verdict
from rath.ui.attempts import Attempt
from rath.ui.branches import TurnRef, link_to
from rath.ui.conversations import Conversations
from rath.ui.files import Attachment, as_file, attachment, check_attachments
from rath.ui.tab import Tab

_BUSY = "The last turn has not ended. Wait for it, answer it or stop it, and then send this again."
_STORING_SECONDS = 1.0


@attrs.frozen
class Permissions:
    """What the host page lets its user do, besides sending messages.

    Attributes:
        open_run: Shows the run with this id, if the page has a view for that.
    """

    can_approve: bool = False
    can_correct: bool = False
    can_attach: bool = True
    open_run: Callable[[str], None] | None = None


@attrs.frozen
class PendingMessage:
    """A message that is not in the store yet. An input guard may still replace or block it."""

    turn: TurnRef
    attempt: Attempt
    text: str
    attachments: tuple[Attachment, ...]


class Actions:
    """The handlers for clicks and messages.

    A new instance is made in each script run, so it always acts for the user who is signed in.
    """

    def __init__(
        self, chats: Conversations, tab: Tab, parameter: str, permissions: Permissions
    ) -> None:
        self.chats, self.tab, self.permissions, self._parameter = chats, tab, permissions, parameter

    def run_queued(self) -> None:
        """Act on what was clicked since the last script run."""
        while self.tab.clicks:
            self.tab.problem = self.tab.card_problem = self.tab.refusal = None
            try:
                self.tab.clicks.popleft().action(self)
            except RathError as error:  # Such as a turn that another tab has deleted.
                self.tab.problem = str(error)
        if sending := self.tab.sending:
            self._check_pending(sending)

    @property
    def link(self) -> str:
        return st.query_params.get(self._parameter, "")

    def go(self, link: str) -> None:
        if link:
            st.query_params[self._parameter] = link
        else:
            st.query_params.pop(self._parameter, None)

    def show_earlier(self) -> None:
        self.tab.pages += 1

    def send(self, text: str, uploads: Sequence[tuple[str, bytes]]) -> None:
        """Send a message. One that cannot be sent goes back into the box."""
        unsent, self.tab.unsent = self.tab.unsent, ()
        try:
            attachments = (*unsent, *(attachment(*upload) for upload in uploads))
            check_attachments(attachments)
        except DataError as error:
            self._restore_draft(text, unsent, f"{error} Nothing was sent.")
            return
        parts: list[str | Attachment] = [text, *attachments] if text.strip() else [*attachments]
        if not parts:
            return
        if self.tab.sending:
            self._restore_draft(text, attachments, _BUSY)
            return
        try:
            turn, attempt = self.chats.ask(Session().user(*parts), self.chats.place(self.link))
        except RathError as error:
            self._restore_draft(text, attachments, str(error))
            return
        self.tab.sending = PendingMessage(turn, attempt, text, attachments)
        deadline = time.monotonic() + _STORING_SECONDS
        while not (attempt.ended.wait(0.02) or self.chats.is_stored(turn)):
            if time.monotonic() > deadline:
                self.tab.reveal("notices")
                break

    def _check_pending(self, sending: PendingMessage) -> None:
        ended, error = sending.attempt.ended.is_set(), sending.attempt.error
        if self.chats.is_stored(sending.turn):
            self.go(link_to(sending.turn))
            self.tab.reveal("turn", sending.turn.id)
        elif not ended:
            return
        elif isinstance(error, GuardError):
            self.tab.refusal = str(error)
            self.tab.reveal("notices")
        elif error:
            why = _BUSY if isinstance(error, ConflictError) else describe(error)
            self._restore_draft(sending.text, sending.attachments, why)
        self.tab.sending = None

    def _restore_draft(self, text: str, attachments: Sequence[Attachment], why: str | None) -> None:
        """Put a message back into the box, and show `why` it was not sent."""
        self.tab.unsent, self.tab.problem = tuple(attachments), why
        self.tab.reveal("notices")
        st.session_state[self.tab.key("input")] = text

    def drop_unsent(self) -> None:
        self.tab.unsent = ()

    def edit(self, turn: TurnRef, end: TurnRef) -> None:
        """Hide a turn and those after it, and put its message in the box."""
        message = self.chats.store.get_run(turn.id).input.chunk_table[-1]
        self.go(link_to(end, turn))
        self._restore_draft(
            message.text, [p for p in message.parts if isinstance(p, Attachment)], None
        )

    def delete(self, chat: str) -> None:
        self.chats.delete(chat)
        self.tab.done.clear()
        self.tab.unsent = ()
        self.go("")

    def resume(self, turn: TurnRef) -> None:
        self.chats.resume(turn)

    def stop(self, turn: TurnRef) -> None:
        self.chats.store.cancel_run(turn.id)

    def decide(self, turn: TurnRef, id: str, verdict: Verdict) -> None:
        if not (self.permissions.can_approve or isinstance(verdict, Answer)):
            raise ConfigError("Someone else must approve or deny this call.")
        try:
            self.chats.decide(turn, id, verdict)
        except DataError as error:
            self.refuse(id, str(error))
        except GuardError as error:
            self.refuse(id, f"Refused: {error}")

    def refuse(self, id: str, why: str) -> None:
        self.tab.card_problem = id, why

    def download(self, artifact: Artifact) -> None:
        name, data = as_file(artifact)
        # It is sent as base64, in one message of at most this many megabytes.
        if (needed := len(data) * 4 // 3_000_000 + 2) > st.get_option("server.maxMessageSize"):
            self.tab.reveal("notices")
            raise ConfigError(
                f"{name} is too large to download. It needs Streamlit's server.maxMessageSize to "
                f"be at least {needed}."
            )
        self.tab.download = name, data

    def correct(self, turn: TurnRef, number: int, label: str | None) -> None:
        if not self.permissions.can_correct:
            raise ConfigError("This page does not let you correct routes.")
        self.chats.store.correct_route(turn.id, label, number=number)
        self.tab.done.pop(turn.id, None)

    def open_run(self, turn: TurnRef) -> None:
        if self.permissions.open_run:
            self.permissions.open_run(turn.id)
