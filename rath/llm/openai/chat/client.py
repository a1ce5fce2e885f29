"""The client for Chat Completions. Each message and each tool is encoded once."""

import re
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from typing import Any

import attrs

from rath._base.jsonvalue import digest
from rath.errors import ProviderError
from rath.llm.client import Item, Plan, resending
from rath.llm.history import strict_turns
from rath.llm.messages import RathLLMChatRequest, RathLLMMessage, ToolSpec
from rath.llm.openai import wire
from rath.llm.openai.body import read_body
from rath.llm.openai.constraints import constrain
from rath.llm.openai.dialects import Dialect, dialect_of, give_back
from rath.llm.openai.sdk import endpoint_of, post
from rath.llm.parts import File, Image, Text, UnreadableAttachment

_OURS = {"messages", "tools", "stream"}
_SETTINGS = (
    *("temperature", "top_p", "stop", "seed", "frequency_penalty", "presence_penalty"),
    *("reasoning_effort", "store"),
)
_PATH = "/chat/completions"
_OTHER_NAME = {"max_tokens": "max_completion_tokens", "max_completion_tokens": "max_tokens"}
_UNSUPPORTED = re.compile("unsupported|not supported|unrecognized|unknown|not permitted", re.I)
_BAD_SIGNATURE = re.compile("signature|redacted_thinking|thinking.{0,40}modified", re.I)
# What each model turned out to want: a name for `max_tokens`, and which schemas it refuses.
_learned: dict[object, str] = {}


def stream(request: RathLLMChatRequest) -> AsyncGenerator[Item, None]:
    """Make one attempt, as `ChatClient.stream` describes."""
    endpoint = endpoint_of(request.provider)
    failures = endpoint.failures(request.provider, _PATH)

    async def send(request: RathLLMChatRequest, limit_name: str) -> AsyncGenerator[Item, None]:
        body = request_body(request, endpoint.model, limit_name)
        async with (
            post(endpoint, _PATH, body, failures) as pieces,
            aclosing(read_body(pieces, failures)) as items,
        ):
            async for item in items:
                yield item

    name = "max_completion_tokens" if endpoint.official else "max_tokens"
    return adapting(send, request, (failures.where, endpoint.model), name, api="chat")


def adapting(
    send: Callable[[RathLLMChatRequest, str], AsyncGenerator[Item, None]],
    request: RathLLMChatRequest,
    model: object,
    limit_name: str,
    *,
    api: str | None,
) -> AsyncGenerator[Item, None]:
    """Stream `send(request, limit_name)`, with the repairs that suit Chat Completions.

    `max_tokens` gets its other name, signatures that the server does not accept are left out, and
    so is an output schema. `model` is the key under which a repair that helped is remembered.
    """
    limit_name = _learned.get(model, limit_name)
    schema = response_format(request) and (model, digest(request.output_schema))
    if schema and schema in _learned:
        request = attrs.evolve(request, output_schema=None)
    lessons: dict[object, str] = {}

    def learn(_: Item) -> None:
        if len(_learned) > 1000:
            _learned.clear()
        _learned.update(lessons)

    def repair(error: ProviderError) -> bool:
        nonlocal limit_name
        text, sent = str(error), plan.request
        if error.status not in (400, 422):
            return False
        if model not in lessons and limit_name in text and _UNSUPPORTED.search(text):
            limit_name = lessons[model] = _OTHER_NAME[limit_name]
        elif _BAD_SIGNATURE.search(text) and any(m.opaque for m in sent.messages):
            bare = [attrs.evolve(m, opaque=()) if m.opaque else m for m in sent.messages]
            plan.request = attrs.evolve(sent, messages=bare)
        elif response_format(sent):
            plan.request, lessons[schema] = attrs.evolve(sent, output_schema=None), "refused"
        else:
            return False
        plan.observers.append(learn)
        return True

    plan = Plan(request, [repair])
    if request.choices:
        constrain(plan, api)
    return resending(plan, lambda request: send(request, limit_name))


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
