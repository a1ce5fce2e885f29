"""The latest sessions of recent conversations, so that a turn does not read its history again."""

from __future__ import annotations

import threading
from collections import OrderedDict
from typing import Any

from rath._base import forks
from rath.session.table import ChunkTable

_MAX_BYTES = 128 << 20


class RecentSessions:
    """A cache of sessions. It cannot be stale, because the database names them by hash."""

    def __init__(self) -> None:
        self.reset()
        forks.reset_in_child.add(self)

    def reset(self) -> None:
        self._lock, self._bytes = threading.Lock(), 0
        self._tables: OrderedDict[tuple[str | None, str], tuple[ChunkTable, int]] = OrderedDict()

    def of(self, run: Any) -> ChunkTable | None:
        """The cached table of the conversation that this run's row belongs to."""
        found = self._tables.get((run.owner, run.conversation))
        return found[0] if found else None

    def keep(self, run: Any, table: ChunkTable) -> None:
        if run.conversation is None or (stored := table._last.stored) is None:
            return
        key = run.owner, run.conversation
        with self._lock:
            old, size = self._tables.pop(key, (table, 0))
            if old._last.prefix(len(table)).stored == stored:  # It is an earlier turn's.
                table, stored = old, old._last.stored
            self._tables[key] = table, stored.size
            self._bytes += stored.size - size
            while self._bytes > _MAX_BYTES and len(self._tables) > 1:
                self._bytes -= self._tables.popitem(last=False)[1][1]
