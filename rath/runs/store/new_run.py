"""Adding a run, which may be the next turn of a conversation."""

from __future__ import annotations

import os
import time
from functools import partial
from typing import Any

import attrs
import sqlalchemy as sa

from rath.errors import ConfigError, ConflictError, NotFoundError
from rath.runs.records import NewRun
from rath.runs.store.chains import Chain
from rath.runs.store.conversation_rows import (
    add_conversation,
    latest_turn,
    set_latest_turn,
    turns_of,
)
from rath.runs.store.database import Database, clock
from rath.runs.store.rows import change_run, find_run, reread_run
from rath.runs.store.schema import checked_name, runs
from rath.runs.store.statements import insert_new
from rath.runs.store.stored_run import StoredRun, is_leased, is_open
from rath.runs.store.writer import NotYet
from rath.session.session import Session
from rath.session.session_json import Lineage

_STOPPING_SECONDS = 3.0  # How long a cancelled attempt is given to store the last that it did.
_LONG_HISTORY = 200  # More chunks than this are not read while other writers wait.
_LOCK = runs.select().where(runs.c.seq == sa.bindparam("run")).with_for_update()


class Insertion:
    """The write that inserts one run. With `lease_seconds`, it also claims the run.

    Attributes:
        input: The session that the run starts from.
    """

    def __init__(
        self,
        database: Database,
        new: NewRun,
        lease_seconds: float | None = None,
        has_deps: bool = False,
    ) -> None:
        if new.conversation is None and new.after is not None:
            raise ConfigError("after= names a turn of a conversation, so pass conversation= too.")
        self._database, self._new, self._lease_seconds = database, new, lease_seconds
        self._deadline, self._prepared = time.monotonic() + _STOPPING_SECONDS, False
        self.input = new.message
        self._row = {
            "id": checked_name(new.id, "A run's id"),
            "nonce": os.urandom(16).hex(),
            "workflow": new.workflow,
            "status": "running",
            "context": new.context,
            "budget": new.budget and attrs.asdict(new.budget),
            "owner": None if new.owner is None else checked_name(new.owner, "A run's owner"),
            "executor": new.executor,
            "conversation": new.conversation,
            "message_id": new.message_id or new.message.id,
            "provider": new.provider,
            "screens": list(new.screens),
            "ready": False,
            "had_deps": has_deps,
            "failure": None,
            "unfinished": {},
            "fence": 0 if lease_seconds is None else 1,
            "seconds": 0.0,
        }

    def write(self, connection: sa.Connection) -> tuple[Any, bool]:
        """Return the row of the run with this id, and whether this call inserted it."""
        new, latest, parent = self._new, None, None
        self.input = message = new.message
        if new.conversation is not None:
            latest = latest_turn(connection, new.conversation, new.owner, lock=True)
            if (latest is not None or new.after) and (known := find_run(connection, new.id)):
                return known, False
            if parent := self._followed(connection, new.conversation, latest):
                history = self._history(connection, parent)
                _check_not_repeated(history, message)
                table = history.chunk_table.appended(*message.chunk_table)
                self.input = Session(table, message.provider, Lineage("user", [history.id]))
        input, now = self.input, clock(connection)
        chain, lineage = Chain(input.chunk_table), attrs.asdict(input.lineage)
        row = self._row | {
            "parent": parent and parent.id,
            "history": len(input.chunk_table) - len(message.chunk_table),
            "input_id": input.id,
            "input_head": chain.head,
            "head": chain.head,
            "input_lineage": lineage,
            "lineage": lineage,
            "leased_until": None if self._lease_seconds is None else now + self._lease_seconds,
            "created": now,
            "updated": now,
        }
        added, found = insert_new(connection, runs, row), find_run(connection, new.id)
        if added:
            chain.write(connection, after=parent and parent.head)
            if latest is not None:
                set_latest_turn(connection, found)
            elif new.conversation and not add_conversation(connection, found, message.user_text):
                raise NotYet  # Another process has just begun it.
            self._database.recent.keep(found, input.chunk_table)
        return found, added

    def _followed(self, connection: sa.Connection, name: str, latest: int | None) -> Any:
        """Lock and return the row of the turn before the new one, and make sure it has ended."""
        after = self._new.after
        if after == "" or (after is None and latest is None):
            return None
        row: Any
        if after is None:
            row = connection.execute(_LOCK, {"run": latest}).one()
        else:
            named = runs.c.id == checked_name(after, "after"), turns_of(name, self._new.owner)
            if not (
                row := connection.execute(runs.select().where(*named).with_for_update()).first()
            ):
                raise NotFoundError(f"The conversation {name!r} has no turn {after!r}.")
        if is_open(connection, row):
            how = "decide what it waits for" if row.status == "waiting" else "wait for it to end"
            raise ConflictError(
                f"The turn {row.id!r} of the conversation {name!r} is {row.status}. "
                f"Cancel it or {how}, and then send this one again."
            )
        stopping = row.status == "cancelled" and is_leased(connection, row)
        if stopping and time.monotonic() < self._deadline:
            raise NotYet
        if row.status == "running":  # Its process was stopped, or died.
            change_run(connection, row.seq, status="cancelled")
            return reread_run(connection, row.seq)
        return row

    def _history(self, connection: sa.Connection, parent: Any) -> Session:
        unread = parent.history - len(self._database.recent.of(parent) or ())
        if unread > _LONG_HISTORY and not self._prepared:
            self._prepared = True
            raise NotYet(partial(self._read_ahead, parent.seq))
        return StoredRun(
            self._database, connection, parent, only_session_after=True
        ).session_after()

    def _read_ahead(self, parent: int) -> None:
        with self._database.transaction("read") as connection:
            row = reread_run(connection, parent)
            stored = StoredRun(self._database, connection, row, only_session_after=True)
        stored.session_after()


def _check_not_repeated(history: Session, message: Session) -> None:
    """Refuse a session from an earlier turn, whose messages the conversation would hold twice."""
    given = message.chunk_table
    end = next((at for at, chunk in enumerate(given, 1) if chunk.model or chunk.usage), 0)
    if end and history.chunk_table[:end] == given[:end]:
        raise ConfigError(
            "This session repeats the conversation's history, which the runner adds by itself. "
            "With conversation=, pass only the new message."
        )
