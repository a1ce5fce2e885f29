"""What the requests of stored runs have cost."""

from __future__ import annotations

import math
from collections.abc import Iterator

import sqlalchemy as sa

from rath._base.jsonvalue import loads
from rath.errors import ConfigError
from rath.journal.entry import Entry
from rath.journal.trace import trace_of, wasted_before
from rath.llm.usage import Usage, total_usage
from rath.runs.store.database import Database
from rath.runs.store.rows import read_unfinished
from rath.runs.store.schema import checked_name, entries, runs


def usage_of(database: Database, owner: str | None, since: float | None) -> Usage:
    where = [] if owner is None else [runs.c.owner == checked_name(owner, "An owner")]
    if since is not None:
        if not isinstance(since, int | float) or not math.isfinite(since):
            raise ConfigError(
                f"since is in seconds since the epoch, as from time.time(), not {since!r:.60}."
            )
        # A run's row lags behind its steps while an attempt holds it.
        where.append((runs.c.updated >= since) | runs.c.leased_until.is_not(None))

    def steps(connection: sa.Connection) -> Iterator[Entry]:
        recorded = sa.select(entries.c.key, entries.c.data).join(runs, runs.c.seq == entries.c.run)
        for row in connection.execute(recorded.where(*where).execution_options(yield_per=1000)):
            yield Entry(row.key, loads(row.data))
        # A reply that failed its run has no entry, but was paid for.
        unended = sa.select(runs.c.unfinished).where(*where, runs.c.status != "done")
        for run in connection.execute(unended):
            yield from read_unfinished(run)

    with database.transaction("read") as connection:
        requests = (
            entry
            for entry in steps(connection)
            if entry.kind == "request" and (since is None or entry.started >= since)
        )
        return total_usage(usage for entry in requests for usage in _paid_for(entry))


def _paid_for(entry: Entry) -> list[Usage | None]:
    return [*wasted_before(entry), *(step.usage for step in trace_of([entry]))]
