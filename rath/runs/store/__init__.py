"""Where sessions and runs are kept."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Collection, Coroutine, Mapping
from typing import TYPE_CHECKING, Any, ParamSpec, Self, TypeVar

from rath._base.threads import in_thread
from rath.errors import ConfigError
from rath.llm.usage import Usage
from rath.routing.traffic import TrafficExample
from rath.runs.exported import write_journal
from rath.runs.records import (
    ConversationInfo,
    Page,
    RouteRecord,
    Run,
    RunInfo,
    SavedSession,
    Status,
    check_verdicts,
    texts_in,
)
from rath.session.approval import Verdict
from rath.session.session import Session

if TYPE_CHECKING:
    from rath.runs.store.run_rows import RunRows

P = ParamSpec("P")
T = TypeVar("T")


def _in_thread(method: Callable[P, T]) -> Callable[P, Coroutine[Any, Any, T]]:
    @functools.wraps(method)
    async def call(*args: P.args, **kwargs: P.kwargs) -> T:
        return await in_thread(lambda: method(*args, **kwargs))

    return call


def open_store(url_or_path: str | os.PathLike[str] = "sqlite:///rath.db") -> Store:
    """Open a store, and create or migrate its tables if needed.

    Args:
        url_or_path: A SQLite file's path, `sqlite:///PATH`, `:memory:` or `postgresql://...`.

    Raises:
        StoreError: It cannot be reached, is damaged, is from a newer rath, or holds other tables.
    """
    return Store(url_or_path)


class Store:
    """Sessions, conversations and runs in SQLite or PostgreSQL. Get one from `open_store`.

    Its methods block, and any thread or forked process may call them. They raise `StoreError` if
    the database fails, and `NotFoundError` for an unknown name or id. Each has an async form whose
    name begins with `a`, such as `aload`.
    """

    def __init__(self, url_or_path: str | os.PathLike[str], *, _create: bool = True) -> None:
        # SQLAlchemy is slow to import.
        from rath.runs.store.conversation_rows import ConversationRows
        from rath.runs.store.database import Database
        from rath.runs.store.route_rows import RouteRows
        from rath.runs.store.run_rows import RunRows
        from rath.runs.store.session_rows import SessionRows

        self._database = Database(url_or_path, create=_create)
        self._sessions = SessionRows(self._database)
        self._runs = RunRows(self._database)
        self._conversations = ConversationRows(self._database)
        self._routes = RouteRows(self._database)

    def save(self, session: Session, name: str | None = None, *, replace: bool = False) -> str:
        """Save a session, optionally under a name, and return its id.

        Raises:
            ConflictError: The session that already has this name is not a prefix of this one, so
                messages would be lost. Pass `replace=True` to drop them.
        """
        return self._sessions.save(session, name, replace)

    def load(self, name_or_id: str) -> Session:
        """Load a saved session. It is not bound to any provider."""
        return self._sessions.load(name_or_id)

    def list_sessions(
        self, *, limit: int = 50, after: str | None = None, prefix: str = ""
    ) -> Page[SavedSession]:
        """List the saved sessions whose names start with `prefix`, most recently saved first."""
        return self._sessions.page(limit, after, prefix)

    def delete_session(self, name_or_id: str) -> None:
        """Remove a saved session, and the content that nothing else uses."""
        self._sessions.delete(name_or_id)

    def conversation(self, name: str, *, owner: str | None = None) -> Session:
        """A conversation's latest session. During a turn, that is the session so far."""
        return self._conversations.session(name, owner)

    def list_conversations(
        self, *, owner: str | None = None, limit: int = 50, after: str | None = None
    ) -> Page[ConversationInfo]:
        """List an owner's conversations, or else those with no owner, most recently used first."""
        return self._conversations.page(owner, limit, after)

    def list_turns(self, name: str, *, owner: str | None = None) -> tuple[RunInfo, ...]:
        """List a conversation's runs, oldest first. Their `parent` fields form a tree."""
        return self._conversations.turns(name, owner)

    def delete_conversation(self, name: str, *, owner: str | None = None) -> None:
        """Remove a conversation with its runs. A live turn stops at its next write."""
        self._conversations.delete(name, owner)

    def delete_owner(self, owner: str) -> None:
        """Delete everything that is stored for an owner. A live run stops at its next write."""
        from rath.runs.store.deletion import delete_owner
        from rath.runs.store.schema import checked_name

        checked_name(owner, "An owner")
        with self._database.erasing(rebuild=True) as connection:
            delete_owner(connection, owner)

    def usage(self, *, owner: str | None = None, since: float | None = None) -> Usage:
        """The total usage of an owner's runs, or of all runs if no owner is given.

        Args:
            since: Counts only the requests that began at this time or later, in seconds since the
                epoch.
        """
        from rath.runs.store.usage import usage_of

        return usage_of(self._database, owner, since)

    def get_run(self, id: str) -> Run:
        """Load a run with its sessions, its trace and its pending approvals and questions."""
        return self._runs.get(id)

    def list_runs(
        self,
        *,
        limit: int = 50,
        after: str | None = None,
        status: Status | None = None,
        owner: str | None = None,
    ) -> Page[RunInfo]:
        """The runs, newest first, without their sessions."""
        return self._runs.page(limit, after, status, owner)

    def delete_run(self, id: str) -> None:
        """Delete a run, and the content that only it uses. A live run raises `StoreError`."""
        self._runs.delete(id)

    def export_run(self, id: str) -> str:
        """A run's input and journal as JSON, for `rath.testing.replay`."""
        return write_journal(self.get_run(id).input, [entry for _, entry in self._runs.entries(id)])

    def cancel_run(self, id: str) -> None:
        """Cancel a run permanently, unless it is done. A live attempt stops at its next write."""
        self._runs.cancel(id)

    def decide(self, id: str, verdicts: Mapping[str, Verdict]) -> None:
        """Record these verdicts, either all or none. The run continues when it is resumed.

        Args:
            verdicts: For each approval's id, `True`, `False`, the reason for denying it or a
                `Grant`. For each question's id, an `Answer`.

        Raises:
            ConfigError: An id is unknown, a verdict is for the other kind of pause or contradicts
                an earlier one, or a reason for denying is just a word such as "yes". It is also
                raised for an answer or a reason if the run has an input guard. Use `Runner.decide`
                for those, since it applies the guard.
            DataError: An answer or a changed argument does not fit its schema.
        """
        check_verdicts(verdicts)
        if texts_in(verdicts) and "screen_input" in self._runs.info(id).screens:
            raise ConfigError(
                f"The run {id!r} has an input guard, which must check an answer or a reason before "
                "it is stored. Use runner.decide, or give `rath runs` the workflow with --target."
            )
        self._runs.decide(id, verdicts)

    def traffic(
        self, router: str, *, labels: Collection[str] | None = None, limit: int = 20_000
    ) -> list[TrafficExample]:
        """A router's labelled requests, oldest first, for `Classifier.fit(traffic=)`.

        The labels are the model's decisions, audits, hand-offs and corrections. The classifier's
        own guesses are never among them.

        Args:
            router: The router's name.
            labels: The router's current routes. Requests with any other label, except `None`, are
                left out.
            limit: The most to return. Corrections are taken first, and then the latest other
                requests.
        """
        return self._routes.traffic(router, labels, limit)

    def list_routes(
        self, router: str | None = None, *, limit: int = 50, after: str | None = None
    ) -> Page[RouteRecord]:
        """List the routing decisions of one router, or of all routers, newest first."""
        return self._routes.page(router, limit, after)

    def correct_route(
        self,
        run_id: str,
        label: str | None,
        *,
        router: str | None = None,
        number: int | None = None,
    ) -> RouteRecord:
        """Record the right route for a run's routing decision, or `None` if no route fits.

        The run itself does not change. If several of its decisions could have this label, pass
        the `router`'s name, or the decision's `number` from `list_routes`.

        Raises:
            ConfigError: The label is none of the router's workflows, or fits several decisions.
        """
        return self._routes.correct(run_id, label, router, number)

    def close(self) -> None:
        """Close the store's connections. Garbage collection also does this."""
        self._database.close()

    asave = _in_thread(save)
    aload = _in_thread(load)
    alist_sessions = _in_thread(list_sessions)
    adelete_session = _in_thread(delete_session)
    aconversation = _in_thread(conversation)
    alist_conversations = _in_thread(list_conversations)
    alist_turns = _in_thread(list_turns)
    adelete_conversation = _in_thread(delete_conversation)
    adelete_owner = _in_thread(delete_owner)
    ausage = _in_thread(usage)
    aget_run = _in_thread(get_run)
    alist_runs = _in_thread(list_runs)
    adelete_run = _in_thread(delete_run)
    aexport_run = _in_thread(export_run)
    acancel_run = _in_thread(cancel_run)
    adecide = _in_thread(decide)
    atraffic = _in_thread(traffic)
    alist_routes = _in_thread(list_routes)
    acorrect_route = _in_thread(correct_route)
    aclose = _in_thread(close)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *error: object) -> None:
        await self.aclose()

    def __repr__(self) -> str:
        return f"<Store {self._database.label}>"


def rows_of(store: Store) -> RunRows:
    """The store's internal interface to runs. Unlike `Store`, it is not public."""
    return store._runs
