"""The response object, of a turn that has just ended or of a stored run."""

import time
from typing import Any, Literal, Self

from pydantic import Field

from rath.errors import IncompleteError
from rath.llm.usage import Usage
from rath.runs.records import Run, RunRow
from rath.serve.answer import answer_of
from rath.serve.bodies import Shape
from rath.serve.errors import status_of, stored_error
from rath.serve.owned import public_id
from rath.serve.turn import Outcome

ItemStatus = Literal["in_progress", "completed", "incomplete"]
# The openai package knows only a few codes for a failed response.
_CODES = {400: "invalid_prompt", 429: "rate_limit_exceeded"}


class OutputText(Shape):
    type: Literal["output_text"] = "output_text"
    text: str
    annotations: list[Any] = Field(default=[])
    logprobs: list[Any] = Field(default=[])


class SummaryText(Shape):
    type: Literal["summary_text"] = "summary_text"
    text: str


class OutputMessage(Shape):
    type: Literal["message"] = "message"
    id: str
    role: Literal["assistant"] = "assistant"
    status: ItemStatus
    content: list[OutputText]


class OutputReasoning(Shape):
    type: Literal["reasoning"] = "reasoning"
    id: str
    summary: list[SummaryText]


class ResponseUsage(Shape):
    input_tokens: int
    output_tokens: int
    total_tokens: int
    input_tokens_details: dict[str, int]
    output_tokens_details: dict[str, int]


class Response(Shape):
    """The answer. The specification requires the settings, which have OpenAI's defaults."""

    id: str
    object: Literal["response"] = "response"
    model: str
    status: Literal[ItemStatus, "failed", "cancelled"] = "in_progress"
    created_at: int
    completed_at: int | None = None
    output: list[OutputReasoning | OutputMessage] = Field(default=[])
    usage: ResponseUsage | None = None
    error: dict[str, str] | None = None
    incomplete_details: dict[str, str] | None = None
    store: bool
    previous_response_id: str | None
    conversation: dict[str, str] | None = None
    instructions: str | None = None
    max_output_tokens: int | None = None

    tools: list[Any] = Field(default=[])
    tool_choice: str = "auto"
    parallel_tool_calls: bool = True
    max_tool_calls: None = None
    text: dict[str, Any] = Field(default={"format": {"type": "text"}})
    reasoning: None = None
    truncation: str = "disabled"
    temperature: float = 1.0
    top_p: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    top_logprobs: int = 0
    background: bool = False
    service_tier: str = "default"
    metadata: dict[str, str] = Field(default={})
    user: None = None
    safety_identifier: None = None
    prompt_cache_key: None = None

    def item_id(self, kind: Literal["msg", "rs"], number: int = 0) -> str:
        return f"{kind}_{self.id.removeprefix('resp_')}_{number}"

    def ended(self, outcome: Outcome) -> Self:
        """With the whole of an answer as its output."""
        status: ItemStatus = "incomplete" if outcome.cut else "completed"
        content = [OutputText(text=outcome.text)]
        output: list[Shape] = [
            OutputMessage(id=self.item_id("msg"), status=status, content=content)
        ]
        if outcome.reasoning:
            summary = [SummaryText(text=outcome.reasoning)]
            output.insert(0, OutputReasoning(id=self.item_id("rs"), summary=summary))
        changes = {"status": status, "output": output, "usage": _usage(outcome.usage)}
        if outcome.cut:
            return self.model_copy(
                update=changes | {"incomplete_details": {"reason": "max_output_tokens"}}
            )
        return self.model_copy(update=changes | {"completed_at": int(time.time())})

    def failed(self, status: int, message: str) -> Self:
        error = {"code": _CODES.get(status, "server_error"), "message": message}
        return self.model_copy(update={"status": "failed", "error": error})


def stored_response(row: RunRow, run: Run) -> Response:
    name = run.conversation
    response = Response(
        id=public_id(run.id),
        model=run.workflow,
        status="cancelled" if row.status == "cancelled" else "in_progress",
        created_at=int(run.created),
        store=True,
        previous_response_id=run.parent and public_id(run.parent),
        conversation={"id": name} if name and not name.startswith("run:") else None,
    )
    if row.status == "done":
        if not run.session.answers:
            return response.failed(502, "The workflow ended without an answer.")
        response = response.ended(Outcome(*answer_of(run.session), run.trace.usage))
        return response.model_copy(update={"completed_at": int(run.updated)})
    if row.status != "failed":
        return response
    match error := stored_error(row):
        case IncompleteError(reason="length"):  # Its partial text may be an inner agent's draft.
            return response.ended(Outcome(usage=run.trace.usage, cut=error))
    status, _, message = status_of(error)
    return response.failed(status, message)


def _usage(usage: Usage) -> ResponseUsage | None:
    if usage.input_tokens is None or usage.output_tokens is None:
        return None
    return ResponseUsage(
        input_tokens=usage.input_tokens,
        output_tokens=usage.output_tokens,
        total_tokens=usage.input_tokens + usage.output_tokens,
        input_tokens_details={
            "cached_tokens": usage.cached_tokens or 0,
            "cache_write_tokens": usage.cache_write_tokens or 0,
        },
        output_tokens_details={"reasoning_tokens": usage.reasoning_tokens or 0},
    )
