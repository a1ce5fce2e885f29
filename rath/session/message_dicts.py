"""Reading OpenAI's message dicts as chunks, and writing them."""

from collections.abc import Iterable, Mapping
from typing import Any

from rath._base.jsonvalue import dumps, freeze
from rath.errors import DataError
from rath.llm.messages import RathLLMMessage
from rath.llm.openai.wire import part_dict
from rath.llm.parts import File, Image, Reasoning, Text, ToolCall, ToolOutput
from rath.session.chunk import Chunk


def read_messages(messages: Iterable[Any]) -> list[Chunk]:
    """The chunks for a list of messages, or a `DataError` that names the bad one."""
    if isinstance(messages, str | bytes | Mapping) or not isinstance(messages, Iterable):
        raise DataError(f"from_messages takes a list of dicts, not a {type(messages).__name__}.")
    chunks = []
    for at, message in enumerate(messages):
        try:
            chunks.append(_chunk(message))
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            cause = error.args[0] if error.args else type(error).__name__
            cause = f"{error} is missing" if isinstance(error, KeyError) else cause
            raise DataError(f"Message {at} cannot be read: {cause!s:.200}") from None
    return chunks


def _chunk(message: Any) -> Chunk:
    if hasattr(message, "model_dump"):  # The openai package's own message objects.
        message = message.model_dump()
    elif isinstance(message, tuple | list) and len(message) == 2:
        message = {"role": message[0], "content": message[1]}
    if not isinstance(message, Mapping):
        raise TypeError(f"it is a {type(message).__name__}, not a dict or a (role, text) pair")
    role = message["role"]
    role = (role if isinstance(role, str) else str(role)).lower()  # `str` gives an enum's name.
    if role == "assistant":
        if message.get("function_call"):
            raise ValueError("function_call is not supported; use tool_calls")
        thought = message.get("reasoning_content")
        said = _content(message.get("content") or message.get("refusal") or [])
        calls = [_call(call) for call in message.get("tool_calls") or ()]
        return Chunk("assistant", [*([Reasoning(thought)] if thought else []), *said, *calls])
    parts = _content(message["content"])
    if role == "tool":
        text = Chunk("system", parts).text  # Like a system message, it holds only text.
        return Chunk("tool", [ToolOutput(message["tool_call_id"], text)])
    if role not in ("user", "system", "developer"):
        raise ValueError(f"its role is {role!r}, not system, developer, user, assistant or tool")
    return Chunk("user" if role == "user" else "system", parts)


def _call(call: Mapping[str, Any]) -> ToolCall:
    arguments = call["function"].get("arguments") or "{}"
    text = arguments if isinstance(arguments, str) else dumps(freeze(arguments))
    return ToolCall(call["id"], call["function"]["name"], text)


def _content(content: object) -> list[Text | Image | File]:
    if isinstance(content, str):
        return [Text(content)]
    if not isinstance(content, list | tuple):
        raise TypeError("its content must be a string or a list of parts")
    return [_part(part) for part in content]


def _part(part: Mapping[str, Any]) -> Text | Image | File:
    match part["type"]:
        case "text" | "refusal" as kind:
            return Text(part[kind])
        case "image_url":
            image = part["image_url"]
            return Image(_url(image if isinstance(image, str) else image["url"]))
        case "file":
            return File(_url(part["file"]["file_data"]), filename=part["file"].get("filename"))
    raise ValueError(f"a part of type {part['type']!r} is not supported")


def _url(url: str) -> str:
    """Messages often come from outside, so a string in one must never be opened as a path."""
    if not (url.startswith("data:") or url[:8].lower().startswith(("http://", "https://"))):
        raise ValueError("an attachment must be a data: or http(s): URL")
    return url


def write_message(message: RathLLMMessage) -> dict[str, Any]:
    """Convert a message to a dict unchanged, without the repairs that a request gets."""
    if message.held_by_server:
        raise DataError("Only the server holds this session's history, so it has no messages.")
    content = [part_dict(part) for part in message.parts] or message.content
    data: dict[str, Any] = {"role": message.role, "content": content}
    if message.role == "tool":
        data["tool_call_id"] = message.tool_call_id
    elif message.tool_calls:
        data["tool_calls"] = [
            {"id": c.id, "type": "function", "function": {"name": c.name, "arguments": c.arguments}}
            for c in message.tool_calls
        ]
    elif content is None:
        data["content"] = ""
    return data
