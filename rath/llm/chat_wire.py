"""A request as the bytes of Chat Completions. Each message and each tool is encoded once."""

from typing import Any

from rath.llm import wire
from rath.llm.dialects import Dialect, dialect_of, give_back
from rath.llm.messages import RathLLMChatRequest, RathLLMMessage, ToolSpec
from rath.llm.parts import File, Image, Text, UnreadableAttachment
from rath.llm.turns import strict_turns

_OURS = {"messages", "tools", "stream"}
_SETTINGS = (
    *("temperature", "top_p", "stop", "seed", "frequency_penalty", "presence_penalty"),
    *("reasoning_effort", "store"),
)


def request_body(request: RathLLMChatRequest, model: str, limit_name: str) -> bytes:
    """The body of a streaming request. `limit_name` is the server's name for `max_tokens`."""
    provider = request.provider
    fields = {name: getattr(provider, name) for name in _SETTINGS}
    fields |= {"model": model, "stream_options": {"include_usage": True}}
    fields[limit_name] = provider.max_tokens
    fields["response_format"] = response_format(request)
    if request.tools:
        fields["tool_choice"] = wire.tool_choice(request)
        fields["parallel_tool_calls"] = provider.parallel_tool_calls
    wire.check_extra(provider, _OURS)
    fields |= {**provider.extra, "stream": True}
    dialect = dialect_of(provider.model)
    turns = strict_turns(request.messages, bool(request.tools), dialect.answers_results)
    messages = [m._encoded.get(dialect.name) or _message(m, dialect) for m in turns]
    tools = [tool._encoded.get("chat") or _tool(tool) for tool in request.tools or ()]
    return wire.spliced(fields, b"messages", messages, tools)


def response_format(request: RathLLMChatRequest) -> dict[str, Any] | None:
    """The request's output schema in Chat Completions' form, if it should be sent.

    With tools it is not: some servers would stop calling them. Only objects are taken everywhere.
    """
    schema = request.output_schema
    if not schema or request.tools or schema.get("type") != "object":
        return None
    if "response_format" in request.provider.extra:
        return None
    form = {"name": "output", "schema": schema, "strict": False}
    return {"type": "json_schema", "json_schema": form}


def _tool(tool: ToolSpec) -> bytes:
    function = {"name": tool.name, "description": tool.description, "parameters": tool.schema}
    encoded = tool._encoded["chat"] = wire.encode({"type": "function", "function": function})
    return encoded


def _message(message: RathLLMMessage, dialect: Dialect) -> bytes:
    fields: dict[str, Any] = {"role": message.role, "content": message.content}
    if message.role == "tool":
        fields["tool_call_id"] = dialect.call_id(message.tool_call_id or "")
    elif message.tool_calls:
        fields["content"] = message.content if (message.content or "").strip() else None
        fields["tool_calls"] = [
            {"id": dialect.call_id(call.id), "type": "function", "function": wire.function_of(call)}
            for call in message.tool_calls
        ]
    elif message.parts:
        fields["content"] = [_part(part, dialect.name) for part in wire.sendable(message.parts)]
    if message.role == "assistant":
        give_back(dialect, message, fields)
    encoded = message._encoded[dialect.name] = wire.encode(fields)
    return encoded


def _part(part: Text | Image | File, vendor: str) -> dict[str, Any]:
    if not isinstance(part, File):
        return wire.part_dict(part)
    name = wire.name_of(part)
    if vendor == "mistral":
        return {"type": "document_url", "document_url": part.as_url(), "document_name": name}
    if part.url is None:
        return {"type": "file", "file": {"filename": name, "file_data": part.as_url()}}
    if vendor == "anthropic":
        return {"type": "file", "file": {"file_id": part.url}}
    raise UnreadableAttachment(
        "This model's API takes no file by URL. Download it, and pass rath.File(path)."
    )
