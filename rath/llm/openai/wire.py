"""What OpenAI's two wire formats, Chat Completions and Responses, have in common."""

import json
import re
from collections.abc import Set
from typing import Any

from rath.errors import ConfigError
from rath.llm.history import valid_arguments
from rath.llm.messages import RathLLMChatRequest
from rath.llm.parts import File, Image, Text, ToolCall, text_in
from rath.llm.provider import Provider
from rath.llm.usage import Usage

_JSON = json.JSONEncoder(ensure_ascii=False, separators=(",", ":"))
_MAX_COUNT = 2**31 - 1  # Of tokens in one reply. More is junk, and would overflow its cost.


def well_formed(text: str) -> str:
    """The text with surrogate pairs joined, and lone surrogates as U+FFFD."""
    if text.isascii():
        return text
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def encode(value: object) -> bytes:
    """Compact JSON in valid UTF-8."""
    return well_formed(_JSON.encode(value)).encode()


def spliced(fields: dict[str, Any], name: bytes, turns: list[bytes], tools: list[bytes]) -> bytes:
    """A body of the `fields` that are not `None`, the encoded `turns` as `name`, and the tools."""
    head = encode({key: value for key, value in fields.items() if value is not None})
    # The ends ride on the first and last turn, so that a long history is copied only once.
    turns[0] = b'%b,"%b":[%b' % (head[:-1], name, turns[0])
    turns[-1] += b'],"tools":[%b]}' % b",".join(tools) if tools else b"]}"
    return b",".join(turns)


def check_extra(provider: Provider, ours: Set[str]) -> None:
    """Raise `ConfigError` if the provider's `extra` has a field that only rath may set."""
    if taken := provider.extra.keys() & ours:
        raise ConfigError(f"Provider's extra cannot set {min(taken)!r}: rath sets it. Remove it.")


def tool_choice(request: RathLLMChatRequest) -> object:
    """The request's `tool_choice` in Chat Completions' form."""
    choice = request.tool_choice
    if not isinstance(choice, str) or choice in ("auto", "none", "required"):
        return choice
    if choice not in (names := [tool.name for tool in request.tools or ()]):
        raise ConfigError(
            f"tool_choice is {choice!r}. Use 'auto', 'none', 'required', or one of {names}."
        )
    return {"type": "function", "function": {"name": choice}}


def function_of(call: ToolCall) -> dict[str, str]:
    """The name and arguments of an earlier call, in a form that no server refuses."""
    arguments = valid_arguments(call.arguments)
    # Servers parse this JSON too, and so would meet a lone surrogate that is written as an escape.
    if re.search(r"\\u[dD]", arguments):
        arguments = _JSON.encode(json.loads(arguments))
    return {"name": call.name or "unnamed", "arguments": arguments}


def sendable(parts: tuple[Text | Image | File, ...]) -> list[Text | Image | File]:
    """A message's parts without blank text, and with each file as the kind that it holds.

    Servers take only PDFs as files, and every one of them takes text.
    """
    opened = [_opened(part) if isinstance(part, File) else part for part in parts]
    return [part for part in opened if not isinstance(part, Text) or part.text.strip()]


def _opened(file: File) -> Text | Image | File:
    if (file.media_type or "").startswith("image/"):
        return Image(file.url or file.data or b"", media_type=file.media_type)
    if (text := text_in(file)) is not None:
        return Text(f"[The file {name_of(file)}:]\n{text}")
    return file


def name_of(file: File) -> str:
    """A name for a file, since servers demand one."""
    return file.filename or ("file.pdf" if file.media_type == "application/pdf" else "file")


def part_dict(part: Text | Image | File) -> dict[str, Any]:
    """A part as Chat Completions writes it."""
    if isinstance(part, Text):
        return {"type": "text", "text": part.text}
    if isinstance(part, Image):
        return {"type": "image_url", "image_url": {"url": part.as_url()}}
    return {"type": "file", "file": {"filename": part.filename, "file_data": part.as_url()}}


def read_arguments(text: str) -> str:
    """A call's arguments as the server sent them, or `{}` if it sent none."""
    return "{}" if text.strip() in ("", "null") else well_formed(text)


def read_usage(usage: Any, given: str, made: str) -> Usage:
    """A reply's usage. `given` and `made` are the format's names for input and output tokens."""
    counts = (
        usage.get(given),
        usage.get(made),
        (usage.get(f"{given}_details") or {}).get("cached_tokens"),
        (usage.get(f"{made}_details") or {}).get("reasoning_tokens"),
    )
    return Usage(*(n if type(n) is int and 0 <= n <= _MAX_COUNT else None for n in counts))


def read_logprobs(entries: Any) -> list[tuple[str, float]]:
    """Tokens and their log probabilities. Malformed ones cost only the confidence."""
    try:
        return [("" + entry["token"], float(entry["logprob"])) for entry in entries or ()]
    except (KeyError, TypeError, ValueError, OverflowError):
        return []
