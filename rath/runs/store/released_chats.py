"""The part of the migration to version 2 that turns the chats of release 0.1.0 into conversations.

That release kept them in three ways:

    chat/NAME                         `rath chat --store`: one saved session
    ui/SPACE/list/VISITOR/CHAT        the browser chat: the first question, as a saved session
    ui/SPACE/turn/CHAT/TURN/PARENT    the input of a turn, whose run is chat-TURN
    ui/SPACE/found/TURN               that turn's file searches, as JSON in a saved session
    OWNER/ID                          /runs: a run whose input may begin with an earlier result

What is damaged stays as it is, and is reported when it is read.
"""

from __future__ import annotations

import json
import os
import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import sqlalchemy as sa

from rath.errors import DataError
from rath.runs.store.chains import Chains, release
from rath.runs.store.conversation_rows import add_conversation, set_latest_turn
from rath.runs.store.schema import chat_extras, links, runs, sessions
from rath.session.chunk import Chunk
from rath.session.session import Session

_ID, _DIGEST = "[0-9a-f]{24}", "[0-9a-f]{32}"
_LISTED = re.compile(rf"ui/({_DIGEST})/list/({_DIGEST})/({_ID})")
_TURN = re.compile(rf"ui/({_DIGEST})/turn/({_ID})/({_ID})/({_ID}|)")
_DAMAGE = (DataError, LookupError, TypeError, ValueError)
_PLACE = runs.c.seq, runs.c.owner, runs.c.conversation, runs.c.created


def migrate_chats(connection: sa.Connection) -> None:
    names: list[str] = list(connection.scalars(sa.select(sessions.c.name).order_by(sessions.c.seq)))
    _served_runs(connection)
    _browser_chats(connection, names)
    for name in names:
        if re.fullmatch("(?s)chat/.+", name):
            with suppress(*_DAMAGE):
                _terminal_chat(connection, _saved(connection, name))


def _terminal_chat(connection: sa.Connection, saved: Any) -> None:
    """The session stays too, since it may be one that a program saved under such a name."""
    chunks, name = _chunks(connection, saved.head), saved.name.removeprefix("chat/")
    asked = [at for at, chunk in enumerate(chunks) if chunk.kind == "user"]
    if asked:
        id = f"chat-{os.urandom(12).hex()}"
        # It kept a turn that was stopped, if that had called a tool.
        _add_run(connection, id, name, saved, "cancelled" if chunks[-1].kind == "tool" else "done")
        _add_turn(connection, id, chunks, asked[-1], conversation=name)


def _browser_chats(connection: sa.Connection, names: list[str]) -> None:
    owners: dict[tuple[str, str], str] = {}
    lists: dict[tuple[str, str], list[str]] = {}
    for listed in filter(None, map(_LISTED.fullmatch, names)):
        # If several browsers have written to a conversation, the first to stop doing so keeps it.
        owners.setdefault((listed[1], listed[3]), f"browser/{listed[2]}")
        lists.setdefault((listed[1], listed[3]), []).append(listed[0])
    moved, known = [], set(names)
    for turn in filter(None, map(_TURN.fullmatch, names)):
        space, chat, id, parent = turn.groups()
        if (space, chat) not in owners:
            continue
        with suppress(*_DAMAGE):
            saved, found, run_id = (
                _saved(connection, turn[0]),
                f"ui/{space}/found/{id}",
                f"chat-{id}",
            )
            chunks, kept = _chunks(connection, saved.head), []
            if found in known:
                kept = json.loads(_chunks(connection, _saved(connection, found).head)[0].text)
            if connection.scalar(sa.select(runs.c.seq).filter_by(id=run_id)) is None:
                _add_run(connection, run_id, "", saved, "cancelled")  # It had not begun.
            place = {"conversation": f"ui/{space}/{chat}", "owner": owners[space, chat]}
            after = f"chat-{parent}" if parent else None
            run = _add_turn(connection, run_id, chunks, len(chunks) - 1, parent=after, **place)
            for search in kept:
                connection.execute(chat_extras.insert(), {"run": run, "data": search})
            moved += [turn[0], found, *lists.pop((space, chat), ())]
    heads: list[str | None] = []
    for name in moved:  # They would outlive the deletion of their conversation or owner.
        heads += connection.scalars(sa.select(sessions.c.head).filter_by(name=name))
        connection.execute(sessions.delete().filter_by(name=name))
    release(connection, heads)


def _served_runs(connection: sa.Connection) -> None:
    """`continues` was not stored, but the input of such a run begins with the earlier result."""
    columns = (
        runs.c.id,
        runs.c.owner,
        runs.c.input_head,
        runs.c.head,
        (runs.c.status == "done").label("done"),
    )
    query = sa.select(*columns).where(runs.c.owner.is_not(None)).order_by(runs.c.seq)
    link_before = sa.select(links.c.parent).where(links.c.id == sa.bindparam("link"))
    results: dict[tuple[str, str | None], tuple[str, str]] = {}
    for run in connection.execute(query).all():
        with suppress(*_DAMAGE):
            chunks = _chunks(connection, run.input_head)
            link, history, earlier = run.input_head, len(chunks), None
            while history and not earlier:
                link, history = connection.scalar(link_before, {"link": link}), history - 1
                earlier = results.get((run.owner, link)) if history else None
            parent, name = earlier or (None, f"run:{run.id.rpartition('/')[2]}")
            _add_turn(connection, run.id, chunks, history, conversation=name, parent=parent)
            if run.done:
                results[run.owner, run.head] = run.id, name


def _saved(connection: sa.Connection, name: str) -> Any:
    return connection.execute(sessions.select().filter_by(name=name)).one()


def _chunks(connection: sa.Connection, head: str | None) -> Sequence[Chunk]:
    return Chains(connection, [head]).chunks(head)


def _add_run(connection: sa.Connection, id: str, workflow: str, saved: Any, status: str) -> None:
    """A run with no steps that has ended, and whose input and result are a saved session."""
    row = {
        "id": id,
        "nonce": os.urandom(16).hex(),
        "workflow": workflow,
        "status": status,
        "input_id": saved.id,
        "unfinished": {},
        **dict.fromkeys(("input_head", "head"), saved.head),
        **dict.fromkeys(("input_lineage", "lineage"), saved.lineage),
        **dict.fromkeys(("created", "updated"), saved.saved),
        **dict.fromkeys(("failure", "context", "budget")),
        **dict.fromkeys(("ready", "had_deps"), False),
        **dict.fromkeys(("fence", "seconds"), 0),
    }
    connection.execute(runs.insert(), row)


def _add_turn(
    connection: sa.Connection, id: str, input: Sequence[Chunk], history: int, **place: str | None
) -> int:
    """Make a run the latest turn of its conversation, and return its number."""
    message = {"history": history, "message_id": Session(input[history:]).id}
    connection.execute(runs.update().filter_by(id=id).values(**message, **place))
    run = connection.execute(sa.select(*_PLACE).filter_by(id=id)).one()
    title = next((chunk.text for chunk in input if chunk.kind == "user"), "")
    if not add_conversation(connection, run, title):
        set_latest_turn(connection, run)
    return int(run.seq)
