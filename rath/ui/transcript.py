"""What a turn's reply shows, and how the events of a live attempt extend it."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any, Literal

import attrs

from rath import events
from rath._base.jsonvalue import loads
from rath.errors import DataError
from rath.llm import Artifact
from rath.llm.parts import Citation
from rath.session import Route

Outcome = Literal["running", "done", "failed", "denied", "unknown"]


@attrs.frozen
class Call:
    """A tool call.

    Attributes:
        text: The result, the error, the reason for a denial, or the progress of a running call.
        arguments: The model's arguments, parsed or as raw text.
        edited: The arguments that ran, if a person changed them.
    """

    path: tuple[str, ...]
    name: str
    outcome: Outcome = "running"
    text: str = ""
    arguments: Mapping[str, Any] | str | None = None
    edited: Mapping[str, Any] | str | None = None


@attrs.frozen
class Answered:
    """A question to the user, with the answer that was given."""

    question: str
    answer: Any


@attrs.frozen
class AgentText:
    """What one workflow wrote in one reply.

    Attributes:
        step: The id of the request, if the text came from its deltas.
        unfinished: The turn was stopped or failed before this text joined the conversation.
    """

    author: str
    text: str
    step: str = ""
    unfinished: bool = False


Key = tuple[str, ...]
# A string is what a model wrote before it called tools. An `AgentText` is an inner agent's answer.
Item = Route | Call | Answered | AgentText | events.FileSearchStarted | events.FileSearchDone | str


@attrs.define
class Transcript:
    """One turn's reply. Text is kept by scope, so that parallel branches do not mix.

    Attributes:
        status: A note on what a live turn is doing, such as retrying.
    """

    steps: dict[Key, Item] = attrs.Factory(dict)
    reasoning: dict[Key, AgentText] = attrs.Factory(dict)
    answers: dict[Key, AgentText] = attrs.Factory(dict)
    artifacts: tuple[Artifact, ...] = ()
    citations: tuple[Citation, ...] = ()
    status: str = ""
    _open: dict[Key, tuple[str, ...]] = attrs.Factory(dict)

    def copy(self) -> Transcript:
        texts = dict(self.steps), dict(self.reasoning), dict(self.answers)
        return Transcript(*texts, status=self.status)

    def add(self, item: Item) -> None:
        self.steps[(str(len(self.steps)),)] = item

    def add_unfinished(self, answers: Iterable[AgentText], reasoning: Iterable[AgentText]) -> None:
        """Add what had streamed when the turn ended, unless it is here already."""
        items = *self.steps.values(), *self.answers.values(), *self.reasoning.values()
        known = {
            item.text if isinstance(item, AgentText) else item for item in items if _is_text(item)
        }
        for into, texts in ((self.answers, answers), (self.reasoning, reasoning)):
            for said in texts:
                if said.text.strip() and said.text not in known:
                    into["unfinished", said.step] = attrs.evolve(said, unfinished=True)

    def apply(self, event: events.Event) -> None:
        """Update the transcript with one event of a live attempt."""
        scope, status = (event.scope_id,), ""
        match event:
            case events.TextDelta() | events.ReasoningDelta() if not self._in_tool(event):
                into = self.answers if isinstance(event, events.TextDelta) else self.reasoning
                before = into[scope].text if scope in into else ""
                author = event.path[-1] if event.path else ""
                into[scope] = AgentText(author, before + event.text, event.step_id)
            case events.Retrying():
                self.answers.pop(scope, None)
                self.reasoning.pop(scope, None)
                status = f"Attempt {event.attempt} failed, so it tries again: {event.error}"
            case events.RouteChosen(made):
                name = None if made.workflow is None else made.workflow.name
                self.add(Route(made.outcome, name, made.decided_by, made.reply, made.confidence))
            case events.ToolCallStarted(call_id, name):
                if said := self.answers.pop(scope, None):
                    self.add(said.text)
                if thought := self.reasoning.pop(scope, None):  # A later retry must not erase it.
                    self.reasoning[*scope, call_id] = thought
                self._open[*scope, call_id] = event.path
                self.steps[*scope, call_id] = Call(event.path, name)
            case events.ToolProgress(call_id, text):
                call = self.steps.get((*scope, call_id))
                if not isinstance(call, Call):  # It comes from a `forward` or from middleware.
                    status = text
                elif call.outcome == "running":
                    self.steps[*scope, call_id] = attrs.evolve(call, text=text)
            case events.FileSearchStarted(call_id) | events.FileSearchDone(call_id):
                self.steps[*scope, call_id] = event
            case events.ToolCallFinished(call_id):
                self._open.pop((*scope, call_id), None)
                if not isinstance(self.steps.get((*scope, call_id)), events.FileSearchDone):
                    self.steps[*scope, call_id] = _finished(event)
        self.status = status

    def _in_tool(self, event: events.Event) -> bool:
        """Whether the event is from a workflow inside a tool, whose text is the call's result."""
        return any(
            event.path[: len(path)] == path and (event.path != path or event.scope_id == key[0])
            for key, path in self._open.items()
        )


def _is_text(item: Item) -> bool:
    return isinstance(item, AgentText | str)


def _finished(event: events.ToolCallFinished) -> Call:
    outcome: Outcome = "failed" if event.is_error else "done"
    text = event.result
    if event.denied:  # The reason is shown once the turn is read from the store.
        outcome, text = "denied", ""
    elif event.is_error:
        with suppress(DataError, KeyError, TypeError):
            text = str(loads(text)["error"])
    return Call(event.path, event.name, outcome, text, event.arguments, event.edited)
