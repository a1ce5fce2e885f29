"""Reads the body of a chat completion: what is honoured, what is ignored and what is refused."""

from typing import Any

import attrs

from rath._base.jsonvalue import dumps
from rath.errors import DataError
from rath.llm.parts import File
from rath.serve.errors import ApiError, invalid
from rath.session.session import Session

MAX_MESSAGES = 10_000
MAX_PARTS = 20_000  # A body has room for a million, which would take seconds.

_HONOURED: dict[str, tuple[type, str]] = {
    "model": (str, "a workflow's name"),
    "messages": (list, "a list"),
    "stream": (bool, "true or false"),
    "stream_options": (dict, "an object"),
    "max_tokens": (int, "a whole number"),
    "max_completion_tokens": (int, "a whole number"),
}
# A workflow sets its own sampling. No client depends on these for the form of the answer.
IGNORED = (
    *("temperature", "top_p", "top_k", "min_p", "seed", "reasoning_effort", "verbosity"),
    *("frequency_penalty", "presence_penalty", "repetition_penalty", "parallel_tool_calls"),
    *("user", "safety_identifier", "metadata", "store", "service_tier", "prediction"),
    *("prompt_cache_key", "prompt_cache_options", "prompt_cache_retention"),
)
# The values that ask for nothing, which some clients always send.
_NEUTRAL: dict[str, tuple[Any, ...]] = {
    "tools": ([],),
    "functions": ([],),
    "tool_choice": ("none", "auto"),
    "function_call": ("none", "auto"),
    "n": (1,),
    "stop": ([], ""),
    "logprobs": (False,),
    "top_logprobs": (0,),
    "logit_bias": ({},),
    "modalities": (["text"],),
    "response_format": ({"type": "text"},),
}


@attrs.frozen
class ChatRequest:
    """What a client asked for."""

    model: str
    session: Session
    stream: bool
    include_usage: bool
    max_tokens: int | None


def read_request(body: dict[str, Any]) -> ChatRequest:
    """Raises a 400 that names the field. A null counts as a field that is left out."""
    fields = {name: value for name, value in body.items() if value is not None}
    for name, value in fields.items():
        _check(name, value)
    for name in ("model", "messages"):
        if name not in fields:
            raise invalid(name, f"is missing. It must be {_HONOURED[name][1]}")
    limits = [fields[name] for name in ("max_tokens", "max_completion_tokens") if name in fields]
    return ChatRequest(
        fields["model"],
        read_session(fields["messages"], "messages"),
        fields.get("stream", False),
        bool(fields.get("stream_options", {}).get("include_usage")),
        min(limits, default=None),
    )


def _check(name: str, value: object) -> None:
    if name in _HONOURED:
        kind, wanted = _HONOURED[name]
        if type(value) is not kind:
            raise invalid(name, f"must be {wanted}")
        if type(value) is int and not 0 < value < 2**31:
            raise invalid(name, f"must be from 1 to {2**31 - 1}")
    elif name not in IGNORED and value not in _NEUTRAL.get(name, ()):
        instead = f", or send {dumps(_NEUTRAL[name][0])}" if name in _NEUTRAL else ""
        message = (
            f"{name!r:.80} is not supported: a workflow has its own tools, and gives one answer "
            f"as text. Leave it out{instead}."
        )
        raise ApiError(400, message, code="unsupported_parameter", param=name[:80])


def read_session(messages: list[Any], name: str) -> Session:
    """OpenAI's messages from the field `name`, as a session that a workflow can answer."""
    if not 0 < len(messages) <= MAX_MESSAGES:
        raise invalid(name, f"must hold from 1 to {MAX_MESSAGES} messages")
    if not all(isinstance(message, dict) for message in messages):
        raise invalid(name, "must hold objects, each with a role and its content")
    if sum(map(_count_parts, messages)) > MAX_PARTS:
        raise invalid(name, f"must hold at most {MAX_PARTS} content parts and tool calls in all")
    try:
        session = Session.from_messages(messages)
    except DataError as error:
        raise ApiError(400, str(error), code="invalid_value", param=name) from None
    turns = [chunk for chunk in session.chunk_table if chunk.kind != "system"]
    if not turns or turns[-1].kind != "user":
        raise invalid(name, "must end with a user's message")
    if any(file.url for chunk in turns for file in chunk.parts_of(File)):
        raise invalid(name, "must hold each file's content as a data: URL")
    return session


def _count_parts(message: dict[str, Any]) -> int:
    return sum(len(parts) for parts in message.values() if isinstance(parts, list))
