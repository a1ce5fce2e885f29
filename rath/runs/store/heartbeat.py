"""Keeping a process's leases alive, on one thread and with one write for all of them."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING

import sqlalchemy as sa

from rath._base import forks
from rath.errors import StoreError
from rath.runs.store.database import Database
from rath.runs.store.schema import Now, runs

if TYPE_CHECKING:
    from rath.runs.store.lease import Lease

_LONGEST_BEAT = 1.0  # Also how soon an attempt learns of a cancel.
_BATCH = 10_000  # Both databases limit the parameters of a statement.
_HELD = sa.and_(
    runs.c.seq.in_(sa.bindparam("numbers", expanding=True)),
    runs.c.fence == sa.bindparam("held"),
    runs.c.leased_until.is_not(None),
    runs.c.status != "cancelled",
)
_until = Now() + sa.bindparam("lease", type_=sa.Double)
# Add the time since the last renewal to the run's duration.
_RENEW = (
    runs.update()
    .where(_HELD)
    .values(leased_until=_until, seconds=runs.c.seconds + (_until - runs.c.leased_until))
    .values(updated=Now())
)
_STILL_HELD = sa.select(runs.c.seq).where(_HELD)
_SHOW = runs.update().where(runs.c.seq == sa.bindparam("run"))


def renew(connection: sa.Connection, leases: Sequence[Lease]) -> set[Lease]:
    """Extend these leases, and return the ones that have been lost."""
    alike: dict[tuple[int, float], list[Lease]] = {}
    for lease in leases:
        alike.setdefault((lease.fence, lease.seconds), []).append(lease)
    lost = set()
    for (fence, seconds), group in alike.items():
        for batch in (group[at : at + _BATCH] for at in range(0, len(group), _BATCH)):
            which = {"numbers": [lease.run for lease in batch], "held": fence}
            if connection.execute(_RENEW, which | {"lease": seconds}).rowcount < len(batch):
                held = set(connection.scalars(_STILL_HELD, which))
                lost |= {lease for lease in batch if lease.run not in held}
    return lost


class Heartbeat:
    """Renews leases on its own thread, so that a blocked event loop cannot lose them."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self.reset()
        forks.reset_in_child.add(self)

    def reset(self) -> None:
        self._changed, self._beating, self._due = threading.Condition(), False, 0.0
        self._leases: dict[Lease, Callable[[], object]] = {}

    @contextmanager
    def keeping(self, lease: Lease, on_lost: Callable[[], object]) -> Iterator[None]:
        """Renew a lease during the block. `on_lost` is called on the heartbeat's thread."""
        with self._changed:
            due = time.monotonic() + min(lease.seconds / 3, _LONGEST_BEAT)
            if not self._leases or due < self._due:
                self._due = due
                self._changed.notify()
            if not self._beating:
                threading.Thread(target=self._beat, name="rath-leases", daemon=True).start()
                self._beating = True
            self._leases[lease] = on_lost
        try:
            yield
        finally:
            with self._changed:
                self._leases.pop(lease, None)
                if not self._leases:
                    self._changed.notify()

    def _beat(self) -> None:
        while leases := self._next_beat():
            with suppress(StoreError):  # The fence keeps this safe, and a step's write reports it.
                for lease in self._renew(leases):
                    with self._changed:
                        on_lost = self._leases.pop(lease, None)
                    if on_lost:
                        on_lost()

    def _next_beat(self) -> list[Lease]:
        with self._changed:
            while self._leases and (left := self._due - time.monotonic()) > 0:
                self._changed.wait(left)
            pause = min((lease.seconds / 3 for lease in self._leases), default=0.0)
            self._due = time.monotonic() + min(pause, _LONGEST_BEAT)
            self._beating = bool(self._leases)
            return list(self._leases)

    def _renew(self, leases: list[Lease]) -> set[Lease]:
        asked = time.monotonic()
        with self._database.transaction("write") as connection:
            lost = renew(connection, leases)
            held = [lease for lease in leases if lease not in lost]
            # Also store the running steps for readers to see, as far as time allows.
            shown, deadline = [], time.monotonic() + _LONGEST_BEAT / 10
            for lease in sorted(held, key=lambda lease: lease.shown_at):
                if time.monotonic() < deadline and (steps := lease.steps_to_show()) is not None:
                    connection.execute(_SHOW, {"run": lease.run, "unfinished": steps})
                    shown.append((lease, steps))
        for lease, steps in shown:
            lease.shown, lease.shown_at = steps, asked
        for lease in held:
            lease.renewed = asked
        return lost
