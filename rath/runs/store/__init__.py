"""Where sessions and runs are kept."""

from __future__ import annotations

import os
from collections.abc import Collection, Mapping
from typing import TYPE_CHECKING, Self

from rath.routing.traffic import TrafficExample
from rath.runs.exported import write_journal
from rath.runs.records import Page, RouteRecord, Run, RunInfo, SavedSession, Status
from rath.session.approval import Verdict
from rath.session.session import Session

if TYPE_CHECKING:
    from rath.runs.store.run_rows import RunRows


def open_store(url_or_path: str | os.PathLike[str] = "sqlite:///rath.db") -> Store:
    """Open a store, and create or migrate its tables if need be.

    Args:
        url_or_path: A SQLite file's path, `sqlite:///PATH`, `:memory:` or `postgresql://...`.

    Raises:
        StoreError: It cannot be reached, is damaged, is from a newer rath, or holds other tables.
    """
    return Store(url_or_path)


class Store:
    """Sessions and runs in SQLite or PostgreSQL. Get one from `open_store`.

    Its methods block, and any thread or forked process may call them. They raise `StoreError` if
    the database fails, and `NotFoundError` for an unknown name or id.
    """

    def __init__(self, url_or_path: str | os.PathLike[str], *, _create: bool = True) -> None:
        # SQLAlchemy is slow to import.
        from rath.runs.store.database import Database
        from rath.runs.store.route_rows import RouteRows
        from rath.runs.store.run_rows import RunRows
        from rath.runs.store.session_rows import SessionRows

        self._database = Database(url_or_path, create=_create)
        self._sessions = SessionRows(self._database)
        self._runs = RunRows(self._database)
        self._routes = RouteRows(self._database)

    def save(self, session: Session, name: str | None = None) -> str:
        """Keep a session, in place of any that has this name, and return its id."""
        return self._sessions.save(session, name)

    def load(self, name_or_id: str) -> Session:
        """A saved session, bound to no provider."""
        return self._sessions.load(name_or_id)

    def list_sessions(
        self, *, limit: int = 50, after: str | None = None, prefix: str = ""
    ) -> Page[SavedSession]:
        """The saved sessions whose names start with `prefix`, the last saved first."""
        return self._sessions.page(limit, after, prefix)

    def delete_session(self, name_or_id: str) -> None:
        """Remove a saved session, and the content that nothing else uses."""
        self._sessions.delete(name_or_id)

    def get_run(self, id: str) -> Run:
        """A run with its sessions, trace and pending approvals."""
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
        """Remove a run, and the content that nothing else uses. A live one is a `StoreError`."""
        self._runs.delete(id)

    def export_run(self, id: str) -> str:
        """A run's journal as JSON, for `rath.testing.replay`."""
        return write_journal([entry for _, entry in self._runs.entries(id)])

    def cancel_run(self, id: str) -> None:
        """Cancel a run for good, unless it is done. A live attempt stops at its next write."""
        self._runs.cancel(id)

    def decide(self, id: str, verdicts: Mapping[str, Verdict]) -> None:
        """Record all of these verdicts or none. The run goes on when it is resumed.

        Args:
            verdicts: For each approval's id, `True`, `False`, or the reason for denying it.

        Raises:
            ConfigError: An id is unknown, a verdict contradicts an earlier one, or a reason is
                only a word for yes.
        """
        self._runs.decide(id, verdicts)

    def traffic(
        self, router: str, *, labels: Collection[str] | None = None, limit: int = 20_000
    ) -> list[TrafficExample]:
        """A router's labelled requests, oldest first, for `Classifier.fit(traffic=)`.

        The labels are the model's decisions, audits, hand-offs and corrections. The classifier's
        own guesses are never among them.

        Args:
            router: The router's name.
            labels: Its routes today. Requests with any other label but `None` are left out.
            limit: It gives the corrections and then the latest others, up to this many.
        """
        return self._routes.traffic(router, labels, limit)

    def list_routes(
        self, router: str | None = None, *, limit: int = 50, after: str | None = None
    ) -> Page[RouteRecord]:
        """The turns that this router has routed, or that any has, newest first."""
        return self._routes.page(router, limit, after)

    def correct_route(
        self,
        run_id: str,
        label: str | None,
        *,
        router: str | None = None,
        number: int | None = None,
    ) -> RouteRecord:
        """Give a run's routing decision its right label, or `None` if no route fits.

        The run itself does not change. If several of its decisions could have this label, pass
        the `router`'s name, or the decision's `number` from `list_routes`.

        Raises:
            ConfigError: The label is none of the router's workflows, or fits several decisions.
        """
        return self._routes.correct(run_id, label, router, number)

    def close(self) -> None:
        """Close its connections. That also happens when it is collected."""
        self._database.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<Store {self._database.label}>"


def rows_of(store: Store) -> RunRows:
    """What the rest of rath works on runs with. Unlike the methods of `Store`, it may change."""
    return store._runs
