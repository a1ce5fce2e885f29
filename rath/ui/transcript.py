"""What a turn shows: read from its stored run, and extended by the events of a live attempt."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

import attrs

from rath import events
from rath.llm import Artifact, Reasoning
from rath.runs import Run
from rath.session import Route


@attrs.frozen
class Call:
    """A tool call. While it runs, it has no result."""

    path: tuple[str, ...]
    name: str
    arguments: Mapping[str, Any] | str | None = None
    result: str | None = None
    failed: bool = False


@attrs.frozen
class Said:
    """What one workflow wrote in one reply."""

    author: str
    text: str


Key = tuple[str, ...]
# A string is what a model wrote before it called tools.
Item = Route | Call | events.FileSearchStarted | events.FileSearchDone | str


@attrs.define
class Transcript:
    """One turn's reply. Text is kept by scope, so that parallel branches do not mix."""

    steps: dict[Key, Item] = attrs.Factory(dict)
    reasoning: dict[Key, Said] = attrs.Factory(dict)
    answers: dict[Key, Said] = attrs.Factory(dict)
    artifacts: tuple[Artifact, ...] = ()
    retrying: str | None = None
    _open: dict[Key, tuple[str, ...]] = attrs.Factory(dict)

    def copy(self) -> Transcript:
        return Transcript(
            dict(self.steps), dict(self.reasoning), dict(self.answers), (), self.retrying
        )

    def hear(self, event: events.Event) -> None:
        scope = (event.scope_id,)
        match event:
            case events.TextDelta() | events.ReasoningDelta() if not self._in_tool(event):
                into = self.answers if isinstance(event, events.TextDelta) else self.reasoning
                before = into[scope].text if scope in into else ""
                into[scope] = Said(event.path[-1] if event.path else "", before + event.text)
            case events.Retrying():
                self.answers.pop(scope, None)
                self.reasoning.pop(scope, None)
                self.retrying = f"Attempt {event.attempt} failed, so it tries again: {event.error}"
                return
            case events.RouteChosen(made):
                name = None if made.workflow is None else made.workflow.name
                self._add(Route(made.outcome, name, made.decided_by, made.reply, made.confidence))
            case events.ToolCallStarted(call_id, name):
                if said := self.answers.pop(scope, None):
                    self._add(said.text)
                if thought := self.reasoning.pop(scope, None):  # Out of a later retry's reach.
                    self.reasoning[*scope, call_id] = thought
                self._open[*scope, call_id] = event.path
                self.steps[*scope, call_id] = Call(event.path, name)
            case events.FileSearchStarted(call_id) | events.FileSearchDone(call_id):
                self.steps[*scope, call_id] = event
            case events.ToolCallFinished(call_id, name, arguments, result, _, failed):
                self._open.pop((*scope, call_id), None)
                if not isinstance(self.steps.get((*scope, call_id)), events.FileSearchDone):
                    self.steps[*scope, call_id] = Call(event.path, name, arguments, result, failed)
        self.retrying = None

    def _add(self, item: Item) -> None:
        self.steps[(str(len(self.steps)),)] = item

    def _in_tool(self, event: events.Event) -> bool:
        """A workflow that a tool runs speaks to the model. Its answer is the call's result."""
        return any(
            event.path[: len(path)] == path and (event.path != path or event.scope_id == key[0])
            for key, path in self._open.items()
        )


def stored(run: Run, searches: Iterable[events.FileSearchDone]) -> Transcript:
    """The transcript of what a run has recorded."""
    shown = Transcript()
    new = run.session.chunk_table[len(run.input.chunk_table) :]
    if run.session.chunk_table[: len(run.input.chunk_table)] != run.input.chunk_table[:]:
        new = run.session.chunk_table[:]  # The workflow returned a session of its own making.
    asides = {c.tool_calls[0].id: c.text for c in new if c.tool_calls and c.text.strip()}
    found = {(search.scope_id, search.call_id): search for search in searches}
    for step in sorted(run.trace, key=lambda step: step.started):
        if step.kind == "route" and step.detail:
            shown._add(Route(**step.detail))
        elif step.kind == "tool" and step.status not in ("waiting", "running"):
            key, detail = (step.scope_id, step.detail["call_id"]), step.detail
            if aside := asides.pop(key[1], None):
                shown._add(aside)
            result, failed = detail.get("result", step.error), step.error is not None
            call = Call(step.path, step.name, detail["arguments"], result, failed)
            shown.steps[key] = found.pop(key, call)
    rest: list[Item] = [*found.values(), *asides.values()]  # Hosted searches, and calls that wait.
    for item in rest:
        shown._add(item)
    for at, chunk in enumerate(new):
        if thought := "".join(part.text for part in chunk.parts_of(Reasoning)):
            shown.reasoning[(str(at),)] = Said(chunk.author or "", thought)
    for at, chunk in enumerate(run.session.answers):
        shown.answers[(str(at),)] = Said(chunk.author or "", chunk.text)
    shown.artifacts = tuple(made for chunk in new for made in chunk.parts_of(Artifact))
    return shown
