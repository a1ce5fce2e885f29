"""One user's conversations in the store, as the browser reads and changes them."""

from __future__ import annotations

import secrets
from typing import Any

import attrs

from rath import events
from rath.errors import GuardError, NotFoundError
from rath.flow.workflow import RunOptions
from rath.journal.errors import error_from_json
from rath.runs import ConversationInfo, Run, Runner
from rath.runs.records import checked_context
from rath.runs.store import chats, rows_of
from rath.runs.store.chats import Routing, routings_of
from rath.runs.store.schema import MAX_NAME
from rath.session import Session
from rath.session.approval import Verdict
from rath.ui.attempts import Attempt, start_attempt
from rath.ui.branches import RUN_PREFIX, Place, Tree, TurnRef, chat_of
from rath.ui.recorded import recorded
from rath.ui.transcript import AgentText, Transcript


class Conversations:
    """The conversations between one workflow and one user, or one anonymous browser.

    Attributes:
        space: A hash of the workflow's name, the chat's key and the signed-in user.
    """

    def __init__(
        self, runner: Runner, *, key: str, owner: str | None, visitor: str, deps: Any, context: Any
    ) -> None:
        self.runner, self.store, self._rows = runner, runner.store, rows_of(runner.store)
        self._deps, self._context = deps, checked_context(context)
        # The page's middleware holds, also for a turn that began under a guard that is now gone.
        self._later = RunOptions(deps=deps, middleware=())
        self.space = chats.name_digest(runner.workflow.name, key, owner)
        self._prefix = f"ui/{self.space}/"
        self._owner = chats.hashed_owner(visitor)
        if owner is not None and len(owner) <= MAX_NAME:
            self._owner = owner

    def claim_migrated(self) -> None:
        chats.claim(self._rows.database, self._owner, self._prefix)

    def recent(self, limit: int) -> dict[str, ConversationInfo]:
        """The most recently used conversations, by id."""
        found: list[ConversationInfo] = []
        after = None
        while True:
            page = self.store.list_conversations(owner=self._owner, limit=limit, after=after)
            found += [each for each in page if each.name.startswith(self._prefix)]
            if len(found) >= limit or (after := page.next) is None:
                return {each.name.removeprefix(self._prefix): each for each in found[:limit]}

    def place(self, link: str) -> Place | None:
        """Resolve a link. Return `None` if its conversation is missing or has another owner."""
        if (chat := chat_of(link)) is None:
            return None
        try:
            turns = self.store.list_turns(self._prefix + chat, owner=self._owner)
        except NotFoundError:
            return None
        return Tree([TurnRef(chat, turn.id, turn.parent or "") for turn in turns]).place(link)

    def delete(self, chat: str) -> None:
        self.store.delete_conversation(self._prefix + chat, owner=self._owner)

    def is_stored(self, turn: TurnRef) -> bool:
        try:
            self._rows.info(turn.id)
        except NotFoundError:
            return False
        return True

    def ask(self, message: Session, place: Place | None) -> tuple[TurnRef, Attempt]:
        """Start a turn. It is stored a moment later, unless a guard or the store refuses it."""
        id = secrets.token_hex(12)
        after = place.shown[-1].id if place and place.shown else ""
        turn = TurnRef(place.end.chat if place else id, RUN_PREFIX + id, after)
        stream = self.runner.stream(
            message,
            id=turn.id,
            conversation=self._prefix + turn.chat,
            owner=self._owner,
            after=after,
            context=self._context,
            deps=self._deps,
        )
        return turn, start_attempt(self, turn.id, stream, Transcript())

    def resume(self, turn: TurnRef) -> None:
        """Continue the turn. Recorded steps do not run again."""
        shown = recorded(self.store.get_run(turn.id), self._searches(turn.id))
        start_attempt(self, turn.id, self.runner.stream_resume(turn.id, **self._later), shown)

    def decide(self, turn: TurnRef, id: str, verdict: Verdict) -> None:
        self.runner.decide(turn.id, {id: verdict}, **self._later)
        self.resume(turn)

    def refusal(self, run: Run) -> str | None:
        """The guard's message, if a guard blocked this run."""
        failure = self._rows.info(run.id).failure if run.status == "failed" else None
        error = failure and error_from_json(failure)
        return str(error) if isinstance(error, GuardError) else None

    def routings(self, run: Run) -> list[Routing]:
        return routings_of(self._rows.database, run.id)

    # The journal has neither a search's scores nor the text of an unfinished reply. So they are
    # stored as extras of the run, and are deleted with it.

    def keep_search(self, run_id: str, search: events.FileSearchDone) -> None:
        chats.add_extra(self._rows.database, run_id, attrs.asdict(search))

    def keep_unfinished(self, run: Run, shown: Transcript) -> None:
        # If the run failed after a complete reply, its `forward` may have rejected that reply.
        whole = {step.id for step in run.trace if step.status == "done" and run.status == "failed"}
        kept = {
            name: [attrs.asdict(said) for said in texts.values() if said.step not in (*whole, "")]
            for name, texts in (("answers", shown.answers), ("reasoning", shown.reasoning))
        }
        chats.add_extra(self._rows.database, run.id, kept)

    def transcript(self, run: Run) -> Transcript:
        shown = recorded(run, self._searches(run.id))
        if run.status in ("failed", "cancelled"):
            notes = chats.extras_of(self._rows.database, run.id)
            for kept in [note for note in notes if "answers" in note][-1:]:
                answers, reasoning = (
                    [AgentText(**said) for said in kept[name]] for name in ("answers", "reasoning")
                )
                shown.add_unfinished(answers, reasoning)
        return shown

    def _searches(self, run_id: str) -> list[events.FileSearchDone]:
        notes = chats.extras_of(self._rows.database, run_id)
        return [_search(note) for note in notes if "results" in note]


def _search(kept: Any) -> events.FileSearchDone:
    results = tuple(events.SearchResult(**result) for result in kept["results"])
    queries = tuple(kept["queries"])
    return events.FileSearchDone(kept["call_id"], queries, results, scope_id=kept["scope_id"])
