"""What a client is shown of a durable run's state."""

from __future__ import annotations

from contextlib import suppress
from typing import TYPE_CHECKING, Any, Literal

import attrs
from pydantic import Field

from rath.errors import GuardError, NotFoundError
from rath.events import json_object
from rath.runs.records import RunInfo, Status
from rath.serve.answer import answer_of
from rath.serve.bodies import Shape
from rath.serve.errors import status_of, stored_error
from rath.serve.owned import public_id

if TYPE_CHECKING:
    from rath.runs.store.run_rows import RunRows


class RunFailure(Shape):
    code: str
    message: str


class RunSummary(Shape):
    id: str
    object: Literal["run"] = "run"
    workflow: str
    conversation: str | None
    status: Status
    error: RunFailure | None
    created: float
    updated: float


class RunPage(Shape):
    """The caller's runs, newest first."""

    object: Literal["list"] = "list"
    data: list[RunSummary]
    next: str | None


class PendingApproval(Shape):
    type: Literal["approval"]
    id: str
    name: str
    arguments: dict[str, Any]
    json_schema: dict[str, Any] | None = Field(alias="schema")
    call_id: str
    path: list[str]
    warning: str | None


class PendingQuestion(Shape):
    type: Literal["question"]
    id: str
    text: str
    json_schema: dict[str, Any] = Field(alias="schema")
    path: list[str]
    warning: str | None


class RunUsage(Shape):
    input_tokens: int | None
    output_tokens: int | None


class RunState(RunSummary):
    """The run."""

    text: str | None
    pending: list[PendingApproval | PendingQuestion]
    usage: RunUsage


def summary(rows: RunRows, run: RunInfo) -> RunSummary:
    """Summarise a run. This blocks."""
    failure = None
    if run.status == "failed":
        error = Exception()
        with suppress(NotFoundError):  # It has been deleted since it was listed.
            error = stored_error(rows.info(run.id))
        _, code, message = status_of(error)
        if not isinstance(error, GuardError):
            message = "The run failed. The server's store has the reason."
        failure = RunFailure(code=code, message=message)
    return RunSummary(
        id=public_id(run.id),
        workflow=run.workflow,
        conversation=run.conversation,
        status=run.status,
        error=failure,
        created=run.created,
        updated=run.updated,
    )


def state_of(rows: RunRows, id: str) -> RunState:
    """The run as it is now. This blocks."""
    run = rows.get(id)
    # With a new verdict it is about to continue, so its client has nothing to do.
    if run.status == "waiting" and ((now := rows.info(id)).ready or now.updated > run.updated):
        run = attrs.evolve(run, status="running")
    usage = run.trace.usage
    content = {
        "text": answer_of(run.session)[0] if run.status == "done" else None,
        "pending": [json_object(pause) for pause in run.pending],
        "usage": RunUsage(input_tokens=usage.input_tokens, output_tokens=usage.output_tokens),
    }
    return RunState.model_validate(dict(summary(rows, run)) | content)
