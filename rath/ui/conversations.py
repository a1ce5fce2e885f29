"""Conversations in a store. Each is a tree of turns, and each turn is a durable run.

They are kept as named sessions, so any store holds them:

    ui/SPACE/list/VISITOR/CHAT        the first question
    ui/SPACE/turn/CHAT/TURN/PARENT    the turn's input
    ui/SPACE/found/TURN               its file searches as JSON, since a trace has no scores
"""

from __future__ import annotations

import asyncio
import hashlib
import json
import secrets
import threading
import time
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import attrs

from rath import events
from rath.errors import NotFoundError, RathError
from rath.flow.stream import EventStream
from rath.runs import Run, Runner
from rath.session import Session
from rath.ui.transcript import Transcript, stored


@attrs.frozen
class TurnRef:
    """A question's place. A conversation has the id of its first turn, whose parent is `""`."""

    chat: str
    id: str
    parent: str

    @property
    def run_id(self) -> str:
        return f"chat-{self.id}"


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


def _digest(*parts: str | None) -> str:
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:32]


class Conversations:
    """One owner's conversations with one workflow. Only the visitor's own are listed."""

    def __init__(
        self, runner: Runner, *, key: str, owner: str | None, visitor: str, deps: Any, context: Any
    ) -> None:
        self.runner, self.store, self._deps, self._context = runner, runner.store, deps, context
        self._space = f"ui/{_digest(runner.workflow.name, key, owner)}"
        self._list = f"{self._space}/list/{_digest(visitor)}/"

    def recent(self, limit: int) -> list[tuple[str, float]]:
        """The ids of the last ones used, and when that was."""
        page = self.store.list_sessions(limit=limit, prefix=self._list)
        return [((saved.name or "").removeprefix(self._list), saved.saved) for saved in page]

    def tree(self, chat: str) -> Tree:
        if not self.store.list_sessions(limit=1, prefix=self._list + chat):
            return Tree([])
        names = self._names(f"{self._space}/turn/{chat}/")
        return Tree([TurnRef(chat, *name.split("/")) for name in names][::-1])

    def question(self, turn: TurnRef) -> str:
        return self._input(turn).chunk_table[-1].text

    def run(self, turn: TurnRef) -> Run | None:
        """`None` if the process died before it had begun."""
        with suppress(NotFoundError):
            return self.store.get_run(turn.run_id)
        return None

    def transcript(self, turn: TurnRef, run: Run | None) -> Transcript:
        return Transcript() if run is None else stored(run, self._searches(turn))

    def ask(self, question: str, after: TurnRef | None) -> TurnRef:
        """Add a turn, and start on it. If `after` has a next turn already, this is a branch."""
        id = secrets.token_hex(12)
        if after is None:
            turn, session = TurnRef(id, id, ""), Session()
        else:
            turn, run = TurnRef(after.chat, id, after.id), self.run(after)
            session = self._input(after) if run is None else run.session
        self.store.save(session.user(question), self._name(turn))
        self.store.save(self._input(TurnRef(turn.chat, turn.chat, "")), self._list + turn.chat)
        self.resume(turn)
        return turn

    def decide(self, turn: TurnRef, approval_id: str, verdict: bool | str) -> None:
        self.store.decide(turn.run_id, {approval_id: verdict})
        self.resume(turn)

    def stop(self, turn: TurnRef) -> None:
        for _ in range(50):  # The thread of a new turn may not have stored its run yet.
            with suppress(NotFoundError):
                return self.store.cancel_run(turn.run_id)
            time.sleep(0.1)
        return None

    def resume(self, turn: TurnRef) -> None:
        """Work on the turn in a thread, unless one does. No recorded step runs again."""
        run = self.run(turn)
        shown = self.transcript(turn, run)
        if run is None:
            input, context = self._input(turn), self._context
            stream = self.runner.stream(input, id=turn.run_id, context=context, deps=self._deps)
        else:
            stream = self.runner.stream_resume(turn.run_id, deps=self._deps)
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
                        found = [attrs.asdict(each) for each in (*self._searches(turn), event)]
                        kept = Session.from_user_message(json.dumps(found))
                        self.store.save(kept, f"{self._space}/found/{turn.id}", replace=True)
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

    def _searches(self, turn: TurnRef) -> list[events.FileSearchDone]:
        try:
            kept = self.store.load(f"{self._space}/found/{turn.id}")
        except NotFoundError:
            return []
        return [
            events.FileSearchDone(
                search["call_id"],
                tuple(search["queries"]),
                tuple(events.SearchResult(**result) for result in search["results"]),
                scope_id=search["scope_id"],
            )
            for search in json.loads(kept.chunk_table[0].text)
        ]

    def _name(self, turn: TurnRef) -> str:
        return f"{self._space}/turn/{turn.chat}/{turn.id}/{turn.parent}"

    def _input(self, turn: TurnRef) -> Session:
        return self.store.load(self._name(turn))

    def _names(self, prefix: str) -> Iterator[str]:
        page = self.store.list_sessions(limit=1000, prefix=prefix)
        while True:
            yield from ((saved.name or "").removeprefix(prefix) for saved in page)
            if page.next is None:
                return
            page = self.store.list_sessions(limit=1000, after=page.next, prefix=prefix)
