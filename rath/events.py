"""What a run reports while it works."""

from __future__ import annotations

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
        path: The names of the workflows that it came through, outermost first.
        scope_id: Tells two invocations of one workflow apart.
        step_id: The `id` of the trace's step that it came from. It is empty for a run's last event.
    """

    path: tuple[str, ...] = ()
    scope_id: str = ""
    step_id: str = attrs.field(default="", eq=False)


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
    """The answer so far of an agent with `output=`, as JSON. It is not validated yet."""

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
        arguments: What the model passed. Empty if that was not a JSON object.
        result: The text that goes to the model.
        size_bytes: The size of the whole result in UTF-8, before any cut.
    """

    call_id: str
    name: str
    arguments: Mapping[str, Any]
    result: str
    size_bytes: int
    is_error: bool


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


@attrs.frozen
class RouteChosen(Event):
    """A router made a decision."""

    decision: Decision


@attrs.frozen
class Retrying(Event):
    """Attempt number `attempt` of a request failed. The text that it streamed is void."""

    attempt: int
    error: Exception


@attrs.frozen
class ApprovalRequested(Event):
    """A tool call needs a person's approval before it runs."""

    approval: Approval


@attrs.frozen
class QuestionAsked(Event):
    """A tool, middleware or a `forward` needs an answer from the user."""

    question: Question


@attrs.frozen
class ArtifactProduced(Event):
    """A tool produced an artifact. It is sent after the final answer."""

    artifact: Artifact


@attrs.frozen
class Done(Event):
    """The last event of a run that succeeded.

    Attributes:
        usage: Of this run alone, without the earlier turns of the session.
        response_id: The server's id for the latest reply.
    """

    session: Session
    usage: Usage
    trace: Trace
    response_id: str | None


@attrs.frozen
class Waiting(Event):
    """The last event of a `Runner`'s attempt that waits for what is in `run.pending`."""

    run: Run


@attrs.frozen
class Failed(Event):
    """The last event of a run that failed. Reading on raises `error`."""

    error: Exception
