"""A durable run as a stream of events, from its journal and from this process's preview."""

from __future__ import annotations

import asyncio
import time
from collections.abc import AsyncIterator, Callable, Iterator, Mapping
from typing import TYPE_CHECKING

import attrs

from rath._base.threads import in_thread
from rath.errors import NotFoundError
from rath.events import Event, ToolProgress, json_object
from rath.journal import keys
from rath.journal.entry import Entry
from rath.runs.records import RunRow
from rath.serve.answer import Paths
from rath.serve.errors import ApiError, public_error
from rath.serve.replies import sse
from rath.serve.runs.preview import Draft, Preview
from rath.serve.runs.state import RunState, state_of
from rath.serve.runs.watch import Alarm

if TYPE_CHECKING:
    from rath.runs.store.run_rows import RunRows

KEEP_ALIVE_SECONDS = 25.0  # Proxies commonly close a connection after 30 to 60 quiet seconds.
_TICK_SECONDS = 0.05


def _step_event(seq: int, entry: Entry, live_paths: Paths) -> bytes:
    """Arguments, results and errors stay on the server, since they may hold anything."""
    step = entry.data["step"]
    data = {"step": keys.step_id(entry.key), "path": step["path"]}
    if step["kind"] == "request":
        text = entry.chunks[0].text if tuple(step["path"]) in live_paths else None
        return b"id: %d\n" % seq + sse(data | {"text": text}, "reply")
    if step["kind"] == "tool":
        data |= {"is_error": step["error"] is not None, "denied": "denied" in step["detail"]}
    return b"id: %d\n" % seq + sse(data | {"name": step["name"]}, step["kind"])


class Follower:
    """One client's position in a run's events. It has no queue, so a slow client is cheap."""

    def __init__(
        self,
        rows: RunRows,
        info: RunRow,
        after: int,
        previews: Mapping[str, Preview],
        live_paths: Paths,
    ) -> None:
        self._rows, self._info, self._after, self._previews = rows, info, after, previews
        self._live_paths = live_paths  # A `forward` may drop or redact what the other agents say.
        self._seq = 0
        self._recorded: set[str] = set()
        self._sent: dict[Draft, int] = {}
        self._reported: dict[str, Event] = {}
        self._state_sent_at: float | None = None

    async def events(self, alarm: Alarm, draining: Callable[[], bool]) -> AsyncIterator[bytes]:
        """Server-sent events, until the run ends or an `error` event says why it cannot go on."""
        yield b": following\n\n"
        last_sent = time.monotonic()
        try:
            while True:
                stopping, state = draining(), None
                out: list[bytes] = []
                preview = self._previews.get(self._info.id) or Preview()
                live = dict(preview.drafts).items()
                drafts = {key: draft for key, draft in live if draft.first.path in self._live_paths}
                # Send the steps that came before a new reply before its text.
                if stopping or alarm.stale or any(map(self._is_new, drafts.items())):
                    alarm.stale = False
                    entries, state = await in_thread(self._read)
                    out += self._steps(entries, drafts)
                out += [text for item in drafts.items() for text in self._delta(*item)]
                out += self._progress(preview)
                if state and state.status != "running":
                    out.append(sse(state.model_dump(), state.status))
                if out or time.monotonic() - last_sent >= KEEP_ALIVE_SECONDS:
                    yield b"".join(out) or b": keep-alive\n\n"
                    last_sent = time.monotonic()
                if state and state.status not in ("running", "waiting"):
                    return
                if stopping:
                    message = "The server is stopping. The run is stored: connect again."
                    raise ApiError(503, message, code="draining")
                if out:  # Wait a moment, so that further deltas are sent together.
                    await asyncio.sleep(_TICK_SECONDS)
                await alarm.wait(last_sent + KEEP_ALIVE_SECONDS - time.monotonic())
        except NotFoundError:
            yield sse(ApiError(404, "The run is gone.", code="run_not_found").body(), "error")
        except Exception as error:
            yield sse(public_error(error).body(), "error")

    def _read(self) -> tuple[list[tuple[int, Entry]], RunState | None]:
        """Read the state before the entries, so the end is never sent before the last step."""
        rows, state = self._rows, None
        info = rows.info(self._info.id, self._info.nonce)
        if info.status != "running" and info.updated != self._state_sent_at:
            state = state_of(rows, info.id)
            self._state_sent_at = None if state.status == "running" else state.updated
        self._info = info
        return rows.entries(info.id, self._seq), state

    def _is_new(self, item: tuple[str, Draft]) -> bool:
        return self._is_open(item[0]) and item[1] not in self._sent

    def _is_open(self, key: str) -> bool:
        return key not in self._recorded and not keys.is_nested(key)

    def _steps(self, entries: list[tuple[int, Entry]], drafts: dict[str, Draft]) -> Iterator[bytes]:
        for self._seq, entry in entries:
            # A resume deletes the failure that ended a run, so a failure is not sent as a step.
            if "error" in entry.data or (entry.kind != "tool" and entry.data["step"]["error"]):
                continue
            if self._seq > self._after and not keys.is_nested(entry.key):
                if (draft := drafts.get(entry.key)) and draft in self._sent:
                    yield from self._delta(entry.key, draft)
                yield _step_event(self._seq, entry, self._live_paths)
            self._recorded.add(entry.key)

    def _delta(self, key: str, draft: Draft) -> Iterator[bytes]:
        if self._is_open(key) and (pieces := draft.pieces[(at := self._sent.get(draft, 0)) :]):
            self._sent[draft] = at + len(pieces)
            data = json_object(attrs.evolve(draft.first, text="".join(pieces)))
            yield sse(data | {"step": keys.step_id(key), "first": at == 0}, "delta")

    def _progress(self, preview: Preview) -> Iterator[bytes]:
        for key, event in dict(preview.latest).items():
            shown = isinstance(event, ToolProgress) or event.path in self._live_paths
            if shown and key not in self._recorded and self._reported.get(key) is not event:
                self._reported[key], data = event, json_object(event)
                yield sse(data, data["type"])
