"""What a client is shown of a durable run: its state, and its events."""

from __future__ import annotations

import asyncio
import time
from collections.abc import AsyncIterator, Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

import attrs

from rath._base.jsonvalue import dumps
from rath._base.threads import in_thread
from rath.errors import NotFoundError
from rath.journal import keys
from rath.journal.entry import Entry
from rath.runs.records import RunInfo, RunRow
from rath.serve.answer import Paths, answer_of
from rath.serve.errors import ApiError, public_error
from rath.serve.runs.watch import Alarm
from rath.serve.runs.work import Draft

if TYPE_CHECKING:
    from rath.runs.store.run_rows import RunRows

KEEP_ALIVE_SECONDS = 15.0
_TICK_SECONDS = 0.05
_APPROVAL = ("id", "name", "arguments", "call_id", "path", "warning")
# The store has a failure only as text, which begins with its class.
_FAILURES = {
    "ContextOverflowError": "context_length_exceeded",
    "DivergedError": "workflow_changed",
    "IncompleteError": "incomplete_answer",
    "LimitError": "run_limit_reached",
    "OutputError": "invalid_output",
    "ProviderError": "provider_error",
    "RoutingError": "no_route",
    "StoreError": "store_unavailable",
    "UnreadableAttachment": "unsupported_content",
}


def summary(run: RunInfo) -> dict[str, Any]:
    error = None
    if run.status == "failed":
        code = _FAILURES.get((run.error or "").partition(":")[0], "internal_error")
        error = {"code": code, "message": "The run failed. The server's store has the reason."}
    return {
        "id": run.id.rpartition("/")[2],
        "object": "run",
        "workflow": run.workflow,
        "conversation": run.conversation,
        "status": run.status,
        "error": error,
        "created": run.created,
        "updated": run.updated,
    }


def whole(rows: RunRows, id: str) -> dict[str, Any]:
    """The run as it is now. This blocks."""
    run = rows.get(id)
    # With a new verdict it is about to go on, and its client has nothing to do.
    if run.status == "waiting" and ((now := rows.info(id)).ready or now.updated > run.updated):
        run = attrs.evolve(run, status="running")
    usage = run.trace.usage
    return summary(run) | {
        "text": answer_of(run.session)[0] if run.status == "done" else None,
        "pending": [{name: getattr(asked, name) for name in _APPROVAL} for asked in run.pending],
        "usage": {"input_tokens": usage.input_tokens, "output_tokens": usage.output_tokens},
    }


def _event(name: str, data: object, id: int | None = None) -> str:
    return ("" if id is None else f"id: {id}\n") + f"event: {name}\ndata: {dumps(data)}\n\n"


def _step_event(seq: int, entry: Entry, heard: Paths) -> str:
    """Arguments, results and errors stay on the server, since they may hold anything."""
    step = entry.data["step"]
    data = {"step": keys.step_id(entry.key), "path": step["path"]}
    if step["kind"] == "request":
        text = entry.chunks[0].text if tuple(step["path"]) in heard else None
        return _event("reply", data | {"text": text}, seq)
    if step["kind"] == "tool":
        data["is_error"] = step["error"] is not None
    return _event(step["kind"], data | {"name": step["name"]}, seq)


class Follower:
    """One client's place in a run. It holds no queue, so a slow client costs nothing more."""

    def __init__(
        self,
        rows: RunRows,
        info: RunRow,
        after: int,
        drafts: Mapping[str, dict[str, Draft]],
        heard: Paths,
    ) -> None:
        self._rows, self._info, self._after, self._drafts = rows, info, after, drafts
        self._heard = heard  # A `forward` may drop or redact what the other agents say.
        self._seq = 0
        self._recorded: set[str] = set()
        self._sent: dict[Draft, int] = {}
        self._told: float | None = None

    async def events(self, alarm: Alarm, draining: Callable[[], bool]) -> AsyncIterator[str]:
        """Server-sent events, until the run ends or an `error` event says why it cannot go on."""
        yield ": following\n\n"
        spoke = time.monotonic()
        try:
            while True:
                stopping, state = draining(), None
                out: list[str] = []
                live = dict(self._drafts.get(self._info.id, {}))
                drafts = {key: draft for key, draft in live.items() if draft.path in self._heard}
                # The steps before a new reply go out before its text does.
                if stopping or alarm.stale or any(map(self._is_new, drafts.items())):
                    alarm.stale = False
                    entries, state = await in_thread(self._read)
                    out += self._steps(entries, drafts)
                out += [text for item in drafts.items() for text in self._delta(*item)]
                if state and state["status"] != "running":
                    out.append(_event(state["status"], state))
                if out or time.monotonic() - spoke >= KEEP_ALIVE_SECONDS:
                    yield "".join(out) or ": keep-alive\n\n"
                    spoke = time.monotonic()
                if state and state["status"] not in ("running", "waiting"):
                    return
                if stopping:
                    message = "The server is stopping. The run is stored: connect again."
                    raise ApiError(503, message, code="draining")
                if out:  # What comes meanwhile goes out in one piece.
                    await asyncio.sleep(_TICK_SECONDS)
                await alarm.wait(spoke + KEEP_ALIVE_SECONDS - time.monotonic())
        except NotFoundError:
            yield _event("error", ApiError(404, "The run is gone.", code="run_not_found").body())
        except Exception as error:
            yield _event("error", public_error(error).body())

    def _read(self) -> tuple[list[tuple[int, Entry]], dict[str, Any] | None]:
        """The state is read first, so that an end is never told before the last step."""
        rows, state = self._rows, None
        info = rows.info(self._info.id, self._info.nonce)
        if info.status != "running" and info.updated != self._told:
            state = whole(rows, info.id)
            self._told = None if state["status"] == "running" else state["updated"]
        self._info = info
        return rows.entries(info.id, self._seq), state

    def _is_new(self, item: tuple[str, Draft]) -> bool:
        return self._is_open(item[0]) and item[1] not in self._sent

    def _is_open(self, key: str) -> bool:
        return key not in self._recorded and not keys.is_nested(key)

    def _steps(self, entries: list[tuple[int, Entry]], drafts: dict[str, Draft]) -> Iterator[str]:
        for self._seq, entry in entries:
            # A resume deletes the failure that ended a run, so a failure is no lasting event.
            if "error" in entry.data or (entry.kind != "tool" and entry.data["step"]["error"]):
                continue
            if self._seq > self._after and not keys.is_nested(entry.key):
                if (draft := drafts.get(entry.key)) and draft in self._sent:
                    yield from self._delta(entry.key, draft)
                yield _step_event(self._seq, entry, self._heard)
            self._recorded.add(entry.key)

    def _delta(self, key: str, draft: Draft) -> Iterator[str]:
        if self._is_open(key) and (pieces := draft.pieces[(at := self._sent.get(draft, 0)) :]):
            self._sent[draft] = at + len(pieces)
            data = {"step": keys.step_id(key), "path": draft.path, "first": at == 0}
            yield _event("delta", data | {"text": "".join(pieces)})
