"""Rebuilding the events of a run in another process from the steps that it records."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

import attrs

from rath import events
from rath.engine.calls import finished_event
from rath.engine.scope import Listener
from rath.flow.router import decision_of
from rath.flow.workflow import Workflow
from rath.journal import keys
from rath.journal.entry import Entry
from rath.journal.trace import steps_of
from rath.llm.parts import Artifact, Reasoning, ToolCall
from rath.llm.usage import NO_USAGE
from rath.runs.records import RunRow
from rath.session.approval import Question
from rath.session.notes import Route

if TYPE_CHECKING:
    from rath.runs.store.run_rows import RunRows


class StepReader:
    """Reports newly recorded steps to a listener. The constructor reads the store."""

    def __init__(self, rows: RunRows, info: RunRow, workflow: Workflow, on_event: Listener) -> None:
        self._rows, self._id, self._on_event = rows, info.id, on_event
        self._workflows = _inner_workflows(workflow)
        self._after = max((seq for seq, _ in rows.entries(info.id)), default=0)
        self._asked = {asked.id for asked in rows.get(info.id).pending}
        self._artifacts: list[events.Event] = []

    def read(self, info: RunRow) -> list[events.Event]:
        """Read the events since the last call, given the run's current row. This blocks."""
        waiting = self._rows.get(self._id).pending if info.status == "waiting" else ()
        found: list[events.Event] = []
        for seq, entry in self._rows.entries(self._id, self._after):
            self._after = seq
            if "value" in entry.data:
                found += self._events(entry)
        for asked in waiting:
            if asked.id not in self._asked:
                self._asked.add(asked.id)
                found.append(
                    events.QuestionAsked(asked, path=asked.path)
                    if isinstance(asked, Question)
                    else events.ApprovalRequested(asked, path=asked.path)
                )
        return found + self._artifacts if info.status == "done" else found

    def tell(self, found: list[events.Event]) -> None:
        for event in found:
            self._on_event(event)

    def _events(self, entry: Entry) -> Iterator[events.Event]:
        step, detail = next(steps_of(entry)), entry.data["step"]["detail"]
        where: dict[str, Any] = {"path": step.path, "scope_id": step.scope_id, "step_id": step.id}
        if step.kind == "request" and step.error is None and not entry.data["value"].get("quiet"):
            for reasoning in entry.chunks[0].parts_of(Reasoning):
                yield events.ReasoningDelta(reasoning.text, **where)
            if text := entry.chunks[0].text:
                yield events.TextDelta(text, **where)
        elif step.kind == "tool":
            call = ToolCall(detail["call_id"], step.name, detail.get("arguments", ""))
            yield events.ToolCallStarted(call.id, call.name, **where)
            finished = finished_event(call, entry.chunks[0], detail["size_bytes"], detail)
            yield attrs.evolve(finished, **where)
            if not keys.is_nested(entry.key):
                made = entry.chunks[0].parts_of(Artifact)
                self._artifacts += [events.ArtifactProduced(each, **where) for each in made]
        elif step.kind == "route":
            route = Route(**detail)
            chosen = None
            if route.workflow is not None:  # A `forward` may build it only when it runs.
                chosen = self._workflows.get(route.workflow) or Workflow(name=route.workflow)
            decision = decision_of(route, chosen, step.usage or NO_USAGE)
            yield events.RouteChosen(decision, **where)


def _inner_workflows(workflow: Workflow) -> dict[str, Workflow]:
    """The workflows that this one holds in its attributes, at any depth, by name."""
    found, seen = [workflow], {id(workflow)}
    for each in found:
        for value in vars(each).values():
            held = value.values() if isinstance(value, Mapping) else value
            for inner in held if isinstance(value, Mapping | list | tuple) else [value]:
                if isinstance(inner, Workflow) and id(inner) not in seen:
                    seen.add(id(inner))
                    found.append(inner)
    return {each.name: each for each in reversed(found)}
