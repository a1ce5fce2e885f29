"""Routers' decisions in the database, with the labels that a classifier can learn from."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import Any

import sqlalchemy as sa

from rath._base.jsonvalue import dumps
from rath.errors import ConfigError, NotFoundError
from rath.journal.entry import Entry
from rath.routing.conversation import MAX_REQUEST, answered
from rath.routing.examples import Names
from rath.routing.traffic import HandedOff, RoutedTurn, Source, TrafficExample
from rath.runs.records import Page, RouteRecord
from rath.runs.store.chains import batches, hashed
from rath.runs.store.database import Database, read_page
from rath.runs.store.schema import Now, checked_name, menus, routes, runs
from rath.runs.store.statements import insert_new
from rath.session.session import Session

MAX_TRAFFIC = 100_000


def record_route(connection: sa.Connection, run: int, entry: Entry) -> None:
    """Store the decision attached to a routing step's entry. A correction is not overwritten."""
    turn, detail = entry.attachment, entry.data["step"]["detail"]
    decided = detail["outcome"] in ("selected", "none")
    outcome = {name: detail[name] for name in ("outcome", "workflow", "decided_by")}
    if isinstance(turn, HandedOff):
        label = {"source": "handoff" if decided else None, "weight": 1.0}
        connection.execute(routes.update().where(_is(run, turn.key)).values(outcome | label))
        return
    assert isinstance(turn, RoutedTurn)
    menu = {"names": turn.names, "default": turn.default}
    insert_new(connection, menus, {"id": (menu_id := hashed(dumps(menu))), "menu": menu})
    row = outcome | {
        "router": turn.router,
        "menu": menu_id,
        "text": turn.text[:MAX_REQUEST],
        "last": turn.last and [turn.last.route, turn.last.request, turn.last.answer],
        "conversation": hashed(turn.opening),
        "teaches": turn.teaches,
        "confidence": turn.confidence,
        "source": turn.source if decided else None,
        "weight": turn.weight,
        "created": entry.started,
    }
    if not insert_new(connection, routes, {"run": run, "key_digest": hashed(entry.key), **row}):
        # A decision that failed its run has been made again.
        connection.execute(routes.update().where(_is(run, entry.key)).values(row))


def _is(run: int, key: str) -> sa.ColumnElement[bool]:
    return (routes.c.run == run) & (routes.c.key_digest == hashed(key))


class RouteRows:
    """One row for each turn that a router has routed in a stored run."""

    def __init__(self, database: Database) -> None:
        self.database = database

    def page(self, router: str | None, limit: int, after: str | None) -> Page[RouteRecord]:
        where = (
            [] if router is None else [routes.c.router == checked_name(router, "A router's name")]
        )
        rows = read_page(self.database, routes, limit, after, *where)
        ids: dict[int, str] = {}
        with self.database.transaction("read") as connection:
            for batch in batches(row.run for row in rows):
                query = sa.select(runs.c.seq, runs.c.id).where(runs.c.seq.in_(batch))
                ids |= {run.seq: run.id for run in connection.execute(query)}
        with self.database.guard():  # A run may have been deleted between the two reads.
            return Page(tuple(_record(r, ids[r.run]) for r in rows if r.run in ids), rows.next)

    def traffic(
        self, router: str, names: Collection[str] | None, limit: int
    ) -> list[TrafficExample]:
        if type(limit) is not int or not 1 <= limit <= MAX_TRAFFIC:
            raise ConfigError(
                f"limit is a whole number from 1 to {MAX_TRAFFIC}, not {limit!r:.60}."
            )
        if isinstance(names, str):
            raise ConfigError(f"labels takes a list of the routes' names, not {names!r:.60}.")
        own = routes.c.router == checked_name(router, "A router's name")
        query = routes.select().where(own, routes.c.teaches).order_by(routes.c.seq.desc())
        with self.database.transaction("read") as connection:
            # Take corrections first, so that old ones are never crowded out.
            rows = connection.execute(
                query.where(routes.c.corrected.is_not(None)).limit(limit)
            ).all()
            if room := limit - len(rows):
                others = query.where(
                    routes.c.source.is_not(None), routes.c.corrected.is_(None)
                ).limit(room)
                rows = [*rows, *connection.execute(others)]
            known = _menus(connection, [row.menu for row in rows])
        with self.database.guard():
            # Order a correction by when it was made, so that the latest one wins.
            ordered = sorted(rows, key=lambda row: (row.corrected or row.created, row.seq))
            examples = (_example(row, known[row.menu], names) for row in ordered)
            return [example for example in examples if example is not None]

    def correct(
        self, run_id: str, label: str | None, router: str | None, number: int | None
    ) -> RouteRecord:
        if not isinstance(label, str | None):
            raise ConfigError(f"A label is a route's name or None, not {label!r:.60}.")
        with self.database.transaction("write") as connection:
            found = sa.select(runs.c.seq).where(runs.c.id == checked_name(run_id, "A run's id"))
            if (run := connection.scalar(found.with_for_update())) is None:
                raise NotFoundError(f"There is no run {run_id!r} in {self.database.label}.")
            query = routes.select().where(routes.c.run == run).order_by(routes.c.seq)
            rows = [
                row
                for row in connection.execute(query)
                if router in (None, row.router) and number in (None, row.seq)
            ]
            if not rows:
                which = "such " * (router is not None or number is not None)
                raise NotFoundError(
                    f"The run {run_id!r} has no {which}routing decision to correct."
                )
            row, name = _matching(connection, rows, label)
            change = routes.update().where(routes.c.seq == row.seq)
            connection.execute(change.values(correction=name, corrected=Now()))
            return _record(connection.execute(query.where(routes.c.seq == row.seq)).one(), run_id)


def _menus(connection: sa.Connection, ids: Sequence[str]) -> dict[str, Any]:
    queries = (menus.select().where(menus.c.id.in_(batch)) for batch in batches(ids))
    return {row.id: row.menu for query in queries for row in connection.execute(query)}


def _matching(
    connection: sa.Connection, rows: Sequence[Any], label: str | None
) -> tuple[Any, str | None]:
    """Find the one decision that this label fits, and that router's spelling of the label."""
    matches: list[tuple[Any, str | None]] = []
    offered: dict[str, None] = {}
    for row in rows:
        # The right workflow may have been added since.
        latest = sa.select(routes.c.menu).where(routes.c.router == row.router)
        newest = connection.execute(latest.order_by(routes.c.seq.desc()).limit(1)).scalar_one()
        both = _menus(connection, [row.menu, newest]).values()
        names = dict.fromkeys(n for m in both for n in (*m["names"], m["default"]) if n)
        offered |= names
        if label is None or Names(names).means_none(label):
            matches.append((row, None))
        elif name := Names(names).match(label):
            matches.append((row, name))
    if not matches:
        complaint = Names(offered).complaint(label or "", "The correction")
        raise ConfigError(f"{complaint} The names are {[*offered]!r:.300}.")
    if len(matches) > 1:
        listed = ", ".join(f"{row.seq} (by {row.router!r})" for row, _ in matches[:10])
        raise ConfigError(f"The run has several decisions. Pass the number of one: {listed}.")
    return matches[0]


def _label(row: Any) -> str | None:
    label: str | None = row.workflow if row.corrected is None else row.correction
    return label


def _record(row: Any, run_id: str) -> RouteRecord:
    source: Source | None = row.source if row.corrected is None else "correction"
    return RouteRecord(
        number=row.seq,
        run=run_id,
        router=row.router,
        text=row.text,
        outcome=row.outcome,
        workflow=row.workflow,
        decided_by=row.decided_by,
        confidence=row.confidence,
        source=source,
        label=_label(row) if source else None,
        created=row.created,
    )


def _example(row: Any, menu: Any, wanted: Collection[str] | None) -> TrafficExample | None:
    """The row as a training example, or `None` if its label is not a route of this router."""

    def route(name: str | None) -> str | None:
        """A default that is not on the menu is another name for "none"."""
        return None if name == menu["default"] and name not in menu["names"] else name

    label, names = route(_label(row)), menu["names"]
    if wanted is not None and (label not in (None, *wanted) or not set(names) & set(wanted)):
        return None
    if row.corrected is None and label not in (None, *names):  # A hand-off left the router.
        return None
    request: str | Session = row.text
    if row.last:
        talking, before, answer = row.last
        earlier = answered(Session().user(before), row.router, route(talking), answer)
        request = earlier.user(row.text)
    source: Source = row.source if row.corrected is None else "correction"
    return TrafficExample(
        request, label, source=source, weight=row.weight, conversation=row.conversation
    )
