"""A chat completion, whole or in chunks."""

import os
import time
from typing import Literal

from pydantic import Field

from rath.events import Event, ReasoningDelta, TextDelta
from rath.llm.usage import Usage
from rath.serve.bodies import Shape
from rath.serve.errors import ApiError
from rath.serve.replies import DONE, sse
from rath.serve.turn import Outcome


class CompletionUsage(Shape):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int
    prompt_tokens_details: dict[str, int | None]
    completion_tokens_details: dict[str, int | None]


class CompletionMessage(Shape):
    role: Literal["assistant"] = "assistant"
    content: str
    refusal: None = None
    reasoning_content: str = Field("", exclude_if=lambda text: not text)


class Choice(Shape):
    index: int = 0
    message: CompletionMessage
    logprobs: None = None
    finish_reason: Literal["stop", "length"]


class Completion(Shape):
    """The answer."""

    id: str
    object: Literal["chat.completion"] = "chat.completion"
    created: int
    model: str
    choices: list[Choice]
    usage: CompletionUsage | None


class CompletionEncoder:
    """Writes the answer to one request."""

    shows: tuple[type[Event], ...] = (TextDelta, ReasoningDelta)
    begins_at_once = False

    def __init__(self, model: str, *, include_usage: bool) -> None:
        self._id, self._created = f"chatcmpl-{os.urandom(12).hex()}", int(time.time())
        self._model, self._include_usage = model, include_usage

    def whole(self, outcome: Outcome) -> Completion:
        message = CompletionMessage(content=outcome.text, reasoning_content=outcome.reasoning)
        return Completion(
            id=self._id,
            created=self._created,
            model=self._model,
            choices=[Choice(message=message, finish_reason="length" if outcome.cut else "stop")],
            usage=_usage(outcome.usage),
        )

    def opening(self) -> bytes:
        return self._delta({"role": "assistant", "content": ""})

    def event(self, event: Event) -> bytes:
        assert isinstance(event, TextDelta | ReasoningDelta)
        return self._delta(
            {"content" if type(event) is TextDelta else "reasoning_content": event.text}
        )

    def closing(self, outcome: Outcome) -> bytes:
        end, usage = self._delta({}, "length" if outcome.cut else "stop"), _usage(outcome.usage)
        if self._include_usage:
            end += self._chunk(choices=[], usage=usage and usage.model_dump())
        return end + DONE

    def failure(self, error: ApiError) -> bytes:
        return sse(error.body())

    def _delta(self, delta: dict[str, str], finish: str | None = None) -> bytes:
        return self._chunk(choices=[{"index": 0, "delta": delta, "finish_reason": finish}])

    def _chunk(self, **fields: object) -> bytes:
        head = {"id": self._id, "object": "chat.completion.chunk", "created": self._created}
        return sse(head | {"model": self._model} | fields)


def _usage(usage: Usage) -> CompletionUsage | None:
    if usage.input_tokens is None or usage.output_tokens is None:
        return None
    return CompletionUsage(
        prompt_tokens=usage.input_tokens,
        completion_tokens=usage.output_tokens,
        total_tokens=usage.input_tokens + usage.output_tokens,
        prompt_tokens_details={"cached_tokens": usage.cached_tokens},
        completion_tokens_details={"reasoning_tokens": usage.reasoning_tokens},
    )
