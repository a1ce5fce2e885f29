"""The record of what a run did."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal, overload

import attrs

from rath._base.jsonvalue import FrozenDict, dumps
from rath._base.pickles import Extensible
from rath._base.view import View, Viewable
from rath.llm.usage import Usage, total_usage

StepKind = Literal["route", "request", "tool", "step", "question", "artifact"]
StepStatus = Literal["done", "failed", "interrupted", "running", "waiting"]


@attrs.frozen(getstate_setstate=False)
class Step(Extensible):
    """One step of a run, such as a model request, a tool call or a routing decision.

    Attributes:
        name: The chosen workflow, the model, the tool, the function, the question's text, or the
            artifact's label.
        started: The start time, in seconds since the epoch.
        usage: For a routing decision or a tool call, the usage of the requests inside it.
        error: What went wrong, or why there is no result yet. It is `None` only if the step is
            done.
        detail: More facts as JSON, such as a call's arguments and result.
        id: The `step_id` of its events. In a durable run it is the same in every attempt.
        status: `"done"`, `"failed"`, `"interrupted"`, `"running"` or `"waiting"`.
        retries: How many times its request or its tool was retried.
    """

    kind: StepKind
    name: str
    path: tuple[str, ...]
    scope_id: str
    started: float
    seconds: float
    usage: Usage | None = None
    error: str | None = None
    detail: Mapping[str, Any] = FrozenDict()
    id: str = attrs.field(default="", kw_only=True)
    status: StepStatus = attrs.field(
        default=attrs.Factory(lambda self: "failed" if self.error else "done", takes_self=True),
        kw_only=True,
    )
    retries: int = attrs.field(default=0, kw_only=True)


@attrs.frozen
class Trace(Sequence[Step], Viewable):
    """A run's routing decisions, model requests, tool calls and artifacts, in order of completion.

    The trace of an unfinished `Run` ends with the steps that failed, wait or are under way.
    """

    steps: tuple[Step, ...] = ()

    @property
    def usage(self) -> Usage:
        """The total usage of its model requests."""
        return total_usage(step.usage for step in self.steps if step.kind == "request")

    def to_json(self) -> str:
        """A JSON array with an object for each step."""
        return dumps([attrs.asdict(step) for step in self.steps])

    def _view(self) -> View:
        from rath.session.display import trace_view

        return trace_view(self)

    def __len__(self) -> int:
        return len(self.steps)

    def __iter__(self) -> Iterator[Step]:
        return iter(self.steps)

    @overload
    def __getitem__(self, index: int) -> Step: ...
    @overload
    def __getitem__(self, index: slice) -> Sequence[Step]: ...
    def __getitem__(self, index: int | slice) -> Step | Sequence[Step]:
        return self.steps[index]
