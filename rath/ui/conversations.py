"""The browser's view of the store's conversations, and the threads that work on their turns."""

from __future__ import annotations

import asyncio
import secrets
import threading
from contextlib import suppress
from typing import Any

import attrs

from rath import events
from rath.errors import NotFoundError, RathError
from rath.flow.stream import EventStream
from rath.runs import ConversationInfo, Run, Runner
from rath.runs.records import checked_context
from rath.runs.store import chats, rows_of
from rath.runs.store.schema import MAX_NAME
from rath.session import Session
from rath.ui.transcript import Transcript, stored

RUN_PREFIX = "chat-"


@attrs.frozen
class TurnRef:
    """A turn's place: its conversation, and the ids of its run and its parent, or `""` for none."""

    chat: str
    id: str
    parent: str

    @property
    def link(self) -> str:
        """What names it in the URL."""
        return f"{self.chat}.{self.id.removeprefix(RUN_PREFIX)}"


class Tree:
    """The turns of one conversation."""

    def __init__(self, turns: list[TurnRef]) -> None:
        self.turns = {turn.id: turn for turn in turns}
        self.children: dict[str, list[TurnRef]] = {}
        for turn in turns:
            self.children.setdefault(turn.parent, []).append(turn)

    def path(self, turn: TurnRef) -> list[TurnRef]:
        path = [turn]
        while parent := self.turns.get(path[-1].parent):
            path.append(parent)
        return path[::-1]

    def end(self, turn: TurnRef) -> TurnRef:
        """The last turn of the newest branch that goes through this one."""
        while later := self.children.get(turn.id):
            turn = later[-1]
        return turn


# Attempts belong to the process and not to a script run, which any click or reload ends.
_lock = threading.Lock()
_live: dict[str, Transcript] = {}
_unrecorded: dict[str, str] = {}


def live(turn: TurnRef) -> Transcript | None:
    """What the turn has shown so far, if this process is working on it."""
    with _lock:
        return _live[turn.id].copy() if turn.id in _live else None


def unrecorded_error(turn: TurnRef) -> str | None:
    """Why the last attempt failed, if the store could not take that down."""
    return _unrecorded.get(turn.id)


class Conversations:
    """The conversations that one user, or else one browser, has with one workflow."""

    def __init__(
        self, runner: Runner, *, key: str, owner: str | None, visitor: str, deps: Any, context: Any
    ) -> None:
        self.runner, self.store, self._rows = runner, runner.store, rows_of(runner.store)
        self._deps, self._context = deps, checked_context(context)
        self._prefix = f"ui/{chats.name_digest(runner.workflow.name, key, owner)}/"
        self._owner = chats.hashed_owner(visitor)
        if owner is not None and len(owner) <= MAX_NAME:
            self._owner = owner

    def claim_migrated(self) -> None:
        chats.claim(self._rows.database, self._owner, self._prefix)

    def recent(self, limit: int) -> dict[str, ConversationInfo]:
        """The last ones used, by their ids."""
        found: list[ConversationInfo] = []
        after = None
        while True:
            page = self.store.list_conversations(owner=self._owner, limit=limit, after=after)
            found += [each for each in page if each.name.startswith(self._prefix)]
            if len(found) >= limit or (after := page.next) is None:
                return {each.name.removeprefix(self._prefix): each for each in found[:limit]}

    def tree(self, chat: str) -> Tree:
        """It is empty if the conversation is not there, or is another's."""
        try:
            turns = self.store.list_turns(self._prefix + chat, owner=self._owner)
        except NotFoundError:
            return Tree([])
        return Tree([TurnRef(chat, turn.id, turn.parent or "") for turn in turns])

    def run(self, turn: TurnRef) -> Run:
        return self.store.get_run(turn.id)

    def transcript(self, run: Run) -> Transcript:
        return stored(run, map(_search, chats.searches_of(self._rows.database, run.id)))

    def ask(self, question: str, after: TurnRef | None) -> TurnRef:
        """Add a turn, and start on it. If `after` has a next turn already, this is a branch."""
        id = secrets.token_hex(12)
        turn = TurnRef(after.chat if after else id, RUN_PREFIX + id, after.id if after else "")
        message, workflow = Session.from_user_message(question), self.runner.workflow.name
        # The run is stored before the thread begins, so that the page can draw it at once.
        self._rows.create(
            *(turn.id, workflow, message, self._context, None, self._owner),
            conversation=self._prefix + turn.chat,
            after=turn.parent,
        )
        self.resume(turn)
        return turn

    def decide(self, turn: TurnRef, approval_id: str, verdict: bool | str) -> None:
        self.store.decide(turn.id, {approval_id: verdict})
        self.resume(turn)

    def stop(self, turn: TurnRef) -> None:
        self.store.cancel_run(turn.id)

    def resume(self, turn: TurnRef) -> None:
        """Work on the turn in a thread, unless one does. No recorded step runs again."""
        shown = self.transcript(self.run(turn))
        stream = self.runner.stream_resume(turn.id, deps=self._deps)
        with _lock:
            if _live.setdefault(turn.id, shown) is shown:
                _unrecorded.pop(turn.id, None)
                work = (turn, stream, shown)
                threading.Thread(target=self._work, args=work, name="rath-ui", daemon=True).start()

    def _work(self, turn: TurnRef, stream: EventStream, shown: Transcript) -> None:
        try:
            with stream:
                for event in stream:
                    with _lock:
                        shown.hear(event)
                    if isinstance(event, events.FileSearchDone):
                        chats.add_search(self._rows.database, turn.id, attrs.asdict(event))
        except asyncio.CancelledError:
            pass  # The process is exiting. The run is left to be resumed.
        except Exception as error:
            run = None
            with suppress(RathError):
                run = self.run(turn)
            if run is None or run.status not in ("failed", "cancelled"):
                _unrecorded[turn.id] = f"{type(error).__name__}: {error}"
        finally:
            with _lock:
                del _live[turn.id]


def _search(kept: Any) -> events.FileSearchDone:
    results = tuple(events.SearchResult(**result) for result in kept["results"])
    queries = tuple(kept["queries"])
    return events.FileSearchDone(kept["call_id"], queries, results, scope_id=kept["scope_id"])
