"""A response as a stream of events."""

import itertools
from typing import Any

from pydantic import BaseModel

from rath._base.jsonvalue import well_formed
from rath.events import Event, ReasoningDelta, TextDelta
from rath.serve.errors import ApiError
from rath.serve.replies import DONE, sse
from rath.serve.responses.response import (
    ItemStatus,
    OutputMessage,
    OutputReasoning,
    OutputText,
    Response,
    SummaryText,
)
from rath.serve.turn import Outcome


class ResponseEncoder:
    """Writes one response. Its text is a single message, since some clients read only the last."""

    shows: tuple[type[Event], ...] = (TextDelta, ReasoningDelta)
    begins_at_once = False

    def __init__(self, response: Response) -> None:
        self._response, self._numbers = response, itertools.count()
        self._output: list[OutputMessage | OutputReasoning] = []
        # For the message and the reasoning that are open: where they are, and their pieces.
        self._message: dict[str, Any] = {}
        self._thought: dict[str, Any] = {}
        self._text: list[str] = []
        self._reasoning: list[str] = []

    def opening(self) -> bytes:
        states = ("response.created", "response.in_progress")
        return b"".join(self._event(state, response=self._response) for state in states)

    def event(self, event: Event) -> bytes:
        assert isinstance(event, TextDelta | ReasoningDelta)
        if isinstance(event, ReasoningDelta):
            before = self._open_reasoning()
            self._reasoning.append(event.text)
            name, where = "response.reasoning_summary_text.delta", self._thought
        else:
            before = self._close_reasoning() + self._open_message()
            self._text.append(event.text)
            name, where = "response.output_text.delta", self._message | {"logprobs": []}
        return before + self._event(name, **where, delta=event.text)

    def closing(self, outcome: Outcome) -> bytes:
        end = self._close_reasoning() + self._open_message()
        end += self._close_message("incomplete" if outcome.cut else "completed")
        response = self._response.ended(outcome).model_copy(update={"output": self._output})
        return end + self._event(f"response.{response.status}", response=response) + DONE

    def failure(self, error: ApiError) -> bytes:
        # The specification nests the error, and the openai package's type has it flat.
        flat = {"code": error.code, "message": str(error), "param": error.param}
        end = self._event("error", **flat, **error.body())
        response = self._response.failed(error.status, str(error))
        return end + self._event("response.failed", response=response) + DONE

    def _open_message(self) -> bytes:
        if self._message:
            return b""
        item = OutputMessage(id=self._response.item_id("msg"), status="in_progress", content=[])
        self._message = {"item_id": item.id, "output_index": len(self._output), "content_index": 0}
        part = OutputText(text="")
        return self._add(item) + self._event(
            "response.content_part.added", **self._message, part=part
        )

    def _close_message(self, status: ItemStatus) -> bytes:
        where, part = self._message, OutputText(text=well_formed("".join(self._text)))
        return (
            self._event("response.output_text.done", **where, text=part.text, logprobs=[])
            + self._event("response.content_part.done", **where, part=part)
            + self._finish(where["output_index"], status=status, content=[part])
        )

    def _open_reasoning(self) -> bytes:
        if self._thought:
            return b""
        item = OutputReasoning(id=self._response.item_id("rs", len(self._output)), summary=[])
        self._thought = {"item_id": item.id, "output_index": len(self._output), "summary_index": 0}
        name, part = "response.reasoning_summary_part.added", SummaryText(text="")
        return self._add(item) + self._event(name, **self._thought, part=part)

    def _close_reasoning(self) -> bytes:
        if not (where := self._thought):
            return b""
        part = SummaryText(text=well_formed("".join(self._reasoning)))
        self._thought, self._reasoning = {}, []
        return (
            self._event("response.reasoning_summary_text.done", **where, text=part.text)
            + self._event("response.reasoning_summary_part.done", **where, part=part)
            + self._finish(where["output_index"], summary=[part])
        )

    def _add(self, item: OutputMessage | OutputReasoning) -> bytes:
        self._output.append(item)
        return self._event(
            "response.output_item.added", output_index=len(self._output) - 1, item=item
        )

    def _finish(self, index: int, **changes: object) -> bytes:
        item = self._output[index] = self._output[index].model_copy(update=changes)
        return self._event("response.output_item.done", output_index=index, item=item)

    def _event(self, name: str, **fields: Any) -> bytes:
        data = {k: v.model_dump() if isinstance(v, BaseModel) else v for k, v in fields.items()}
        return sse({"type": name, "sequence_number": next(self._numbers)} | data, name)
