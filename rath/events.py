"""The events that a run streams to its listeners."""

from __future__ import annotations

import base64
import json
import re
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import attrs

if TYPE_CHECKING:
    from rath.flow.router import Decision
    from rath.llm.parts import Artifact
    from rath.llm.usage import Usage
    from rath.runs.records import Run
    from rath.session.approval import Approval, Question
    from rath.session.session import Session
    from rath.session.trace import Trace

__all__ = [
    "ApprovalRequested",
    "ArtifactProduced",
    "Done",
    "Event",
    "Failed",
    "FileSearchDone",
    "FileSearchStarted",
    "PartialOutput",
    "QuestionAsked",
    "ReasoningDelta",
    "Retrying",
    "RouteChosen",
    "SearchResult",
    "TextDelta",
    "ToolCallFinished",
    "ToolCallStarted",
    "ToolProgress",
    "Waiting",
]


@attrs.frozen(kw_only=True)
class Event:
    """Something that happened in a run.

    Attributes:
        path: The names of the enclosing workflows, outermost first.
        scope_id: Distinguishes two invocations of the same workflow.
        step_id: The `id` of the trace step that emitted the event. It is empty for a run's last
            event.
    """

    path: tuple[str, ...] = ()
    scope_id: str = ""
    step_id: str = attrs.field(default="", eq=False)

    def to_json(self) -> str:
        """Return the event as one line of JSON, with a `type` such as `"text_delta"`.

        The result is safe to send to a front end. It leaves out the session, the trace and the
        run's context. Error messages are left out too, except those of a `GuardError`.
        """
        return json.dumps(json_object(self), separators=(",", ":"))

    def _json_fields(self) -> dict[str, Any]:
        """Return the fields that need converting before they can be written as JSON."""
        return {}


@attrs.frozen
class TextDelta(Event):
    """The next piece of the model's answer."""

    text: str


@attrs.frozen
class ReasoningDelta(Event):
    """The next piece of the model's reasoning."""

    text: str


@attrs.frozen
class PartialOutput(Event):
    """The structured output received so far, as JSON. It has not been validated yet."""

    value: Any


@attrs.frozen
class ToolCallStarted(Event):
    """A tool call is about to run."""

    call_id: str
    name: str


@attrs.frozen
class ToolProgress(Event):
    """A running tool reported how far it has got, with `ctx.progress(text)`."""

    call_id: str
    text: str


@attrs.frozen
class ToolCallFinished(Event):
    """A tool call ended.

    Attributes:
        arguments: The arguments that the model passed. Empty if they were not a JSON object.
        result: The text that goes to the model.
        size_bytes: The size of the whole result in UTF-8, before any truncation.
        denied: A person denied the call, so it did not run. `is_error` is true too.
        edited: The arguments that it ran with, if a person changed them.
    """

    call_id: str
    name: str
    arguments: Mapping[str, Any]
    result: str
    size_bytes: int
    is_error: bool
    denied: bool = attrs.field(default=False, kw_only=True)
    edited: Mapping[str, Any] | None = attrs.field(default=None, kw_only=True)


@attrs.frozen
class SearchResult:
    """A passage that a file search found. A higher `score` is a better match."""

    text: str
    score: float
    filename: str


@attrs.frozen
class FileSearchStarted(Event):
    """A file search began."""

    call_id: str


@attrs.frozen
class FileSearchDone(Event):
    """A file search ended, with what it looked for and what it found."""

    call_id: str
    queries: tuple[str, ...]
    results: tuple[SearchResult, ...]

    def _json_fields(self) -> dict[str, Any]:
        return {"results": [attrs.asdict(result) for result in self.results]}


@attrs.frozen
class RouteChosen(Event):
    """A router made a decision."""

    decision: Decision

    def _json_fields(self) -> dict[str, Any]:
        chosen = self.decision.workflow
        facts = _pick(self.decision, "outcome", "confidence", "decided_by", "candidates")
        return {"decision": {"workflow": chosen and chosen.name} | facts}


@attrs.frozen
class Retrying(Event):
    """Attempt number `attempt` of a request failed. Discard the text that it streamed."""

    attempt: int
    error: Exception

    def _json_fields(self) -> dict[str, Any]:
        return {"error": _error_object(self.error)}


@attrs.frozen
class ApprovalRequested(Event):
    """A tool call needs a person's approval before it runs."""

    approval: Approval

    def _json_fields(self) -> dict[str, Any]:
        return {"approval": json_object(self.approval)}


@attrs.frozen
class QuestionAsked(Event):
    """A tool, middleware or a `forward` needs an answer from the user."""

    question: Question

    def _json_fields(self) -> dict[str, Any]:
        return {"question": json_object(self.question)}


@attrs.frozen
class ArtifactProduced(Event):
    """A tool produced an artifact. It is sent after the final answer."""

    artifact: Artifact

    def _json_fields(self) -> dict[str, Any]:
        data, encoding = self.artifact.data, None
        if isinstance(data, bytes):
            data, encoding = base64.b64encode(data).decode(), "base64"
        return {"artifact": {"label": self.artifact.label, "data": data, "encoding": encoding}}


@attrs.frozen
class Done(Event):
    """The last event of a run that succeeded.

    Attributes:
        usage: The usage of this run alone, without the session's earlier turns.
        response_id: The server's id for the latest reply.
    """

    session: Session
    usage: Usage
    trace: Trace
    response_id: str | None

    def _json_fields(self) -> dict[str, Any]:
        return {
            "text": self.session.text if self.session.answers else None,
            "citations": [attrs.asdict(citation) for citation in self.session.citations],
            "usage": _pick(self.usage, "input_tokens", "output_tokens"),
        }


@attrs.frozen
class Waiting(Event):
    """The last event of a durable run that has paused. `run.pending` says what it waits for."""

    run: Run

    def _json_fields(self) -> dict[str, Any]:
        pending = [json_object(each) for each in self.run.pending]
        return {"run": _pick(self.run, "id", "conversation") | {"pending": pending}}


@attrs.frozen
class Failed(Event):
    """The last event of a run that failed. Iterating past it raises `error`."""

    error: Exception

    def _json_fields(self) -> dict[str, Any]:
        return {"error": _error_object(self.error)}


def json_object(value: Event | Approval | Question) -> dict[str, Any]:
    """Convert an event, an approval or a question to a JSON object for a front end."""
    kind = re.sub(r"(?<=.)(?=[A-Z])", "_", type(value).__name__).lower()
    names = [field.name for field in attrs.fields(type(value))]
    shown = _pick(value, *(name for name in names if name not in ("session", "trace")))
    return {"type": kind} | shown | (value._json_fields() if isinstance(value, Event) else {})


def _pick(value: object, *names: str) -> dict[str, Any]:
    return {name: getattr(value, name) for name in names}


def _error_object(error: Exception) -> dict[str, str]:
    """Hide the message, which may reveal a host or a record. A guardrail's message is public."""
    kinds = [kind.__name__ for kind in type(error).__mro__ if kind.__module__ == "rath.errors"]
    if "GuardError" in kinds:
        return {"type": "GuardError", "message": str(error)}
    return {"type": kinds[0] if kinds else "Exception", "message": "The request failed."}
