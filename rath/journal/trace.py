"""Entries as the steps of a trace, and back."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import attrs

from rath._base.jsonvalue import FrozenDict
from rath.journal import keys
from rath.journal.entry import Entry
from rath.llm.parts import Artifact
from rath.llm.usage import Usage
from rath.session.chunk import Chunk
from rath.session.trace import Step, Trace


def step_to_json(step: Step) -> dict[str, Any]:
    """Serialise a step, without what can be derived from its entry's key and chunks."""
    detail = {name: fact for name, fact in step.detail.items() if name != "result"}
    usage = None if step.usage is None else attrs.asdict(step.usage, recurse=False)
    data = attrs.asdict(step, recurse=False) | {"detail": detail, "usage": usage}
    del data["id"]
    return data


def steps_of(entry: Entry) -> Iterator[Step]:
    """Yield the entry's trace step, and then one step for each artifact."""
    data = entry.data["step"]
    usage = None if data["usage"] is None else Usage(**data["usage"])
    fields = {**data, "path": tuple(data["path"]), "usage": usage}
    if has_result := data["kind"] == "tool" and "value" in entry.data:
        fields["detail"] = FrozenDict(data["detail"], result=entry.chunks[0].text)
    yield (step := Step(**fields, id=keys.step_id(entry.key)))
    if has_result and not entry.data["value"]["in_tool"]:
        yield from artifact_steps(step, entry.chunks[0])


def wasted_before(entry: Entry) -> list[Usage]:
    """What a request's earlier tries paid for replies that failed the run."""
    return [Usage(**usage) for usage in entry.data.get("wasted", ())]


def wasted_so_far(unfinished: Entry) -> list[Usage]:
    """As `wasted_before`, with the latest try. A reply that reported no usage is left out."""
    [step] = steps_of(unfinished)
    usage = step.usage if (step.kind, step.status) == ("request", "failed") else None
    return wasted_before(unfinished) + ([usage] if usage and usage.total_tokens else [])


def paid_for(
    recorded: Sequence[Entry], unfinished: Iterable[Entry]
) -> tuple[list[Step], list[Usage]]:
    """The steps that earlier attempts paid for, and the usage of replies that they wasted."""
    known = {entry.key for entry in recorded}
    # A step that failed keeps the entries of its real calls, and its own entry counts those too.
    counted = (
        entry
        for entry in recorded
        if not (keys.is_real_call(entry.key) and entry.key.rpartition("/")[0] in known)
    )
    wasted = [usage for entry in recorded for usage in wasted_before(entry)]
    wasted += [u for entry in still_unfinished(unfinished, recorded) for u in wasted_so_far(entry)]
    return [step for entry in counted for step in steps_of(entry)], wasted


def artifact_steps(call: Step, result: Chunk) -> list[Step]:
    ended, detail = call.started + call.seconds, FrozenDict(call_id=call.detail["call_id"])
    return [
        Step("artifact", made.label, call.path, call.scope_id, ended, 0.0, None, None, detail)
        for made in result.parts_of(Artifact)
    ]


def trace_of(entries: Iterable[Entry]) -> Trace:
    """Build the trace. A real call under middleware is part of its step, so it is not listed."""
    shown = (entry for entry in entries if not keys.is_real_call(entry.key))
    return Trace(tuple(step for entry in shown for step in steps_of(entry)))


def still_unfinished(unfinished: Iterable[Entry], entries: Iterable[Entry]) -> list[Entry]:
    """The unfinished steps that have not been recorded since, alone or inside another step."""
    recorded = {entry.key for entry in entries}
    return [e for e in unfinished if recorded.isdisjoint([e.key, *keys.ancestors(e.key)])]


def unfinished_step(entry: Entry, seen: float, *, live: bool) -> Step:
    """The trace step for an unfinished entry.

    `seen` is the run's last heartbeat, and `live` says whether a process is still running it.
    """
    [step] = steps_of(entry)
    if step.status != "running":
        return step
    step = attrs.evolve(step, seconds=max(seen - step.started, step.seconds))
    if live:
        return step
    return attrs.evolve(step, status="interrupted", error="Its process stopped while it ran.")
