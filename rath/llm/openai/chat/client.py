"""The client for Chat Completions. Each message and each tool is encoded once."""

import re
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from typing import Any

import attrs

from rath._base.jsonvalue import digest
from rath.errors import ProviderError
from rath.llm.client import UNSUPPORTED, Item, Plan, resending
from rath.llm.history import result_parts, strict_turns
from rath.llm.messages import RathLLMChatRequest, RathLLMMessage, ToolSpec
from rath.llm.openai import wire
from rath.llm.openai.body import read_body
from rath.llm.openai.constraints import constrain
from rath.llm.openai.dialects import Dialect, dialect_of, give_back, owned, server_of
from rath.llm.openai.sdk import endpoint_of, post
from rath.llm.parts import File, Image, Opaque, Text, UnreadableAttachment, name_of

_OURS = {"messages", "tools", "stream"}
_SETTINGS = (
    *("temperature", "top_p", "stop", "seed", "frequency_penalty", "presence_penalty"),
    *("reasoning_effort", "store"),
)
_PATH = "/chat/completions"
_OTHER_NAME = {"max_tokens": "max_completion_tokens", "max_completion_tokens": "max_tokens"}
_BAD_SIGNATURE = re.compile("signature|redacted_thinking|thinking.{0,40}modified", re.I)
_ECHOED = re.compile(r"reasoning(?!.effort)|extra_content")
_UNWANTED = re.compile(f"{UNSUPPORTED.pattern}|not allowed|unexpected|remove", re.I)
_DEMANDED = re.compile(
    "reasoning_content.{0,60}(passed back|missing)|(missing|lacks).{0,20}(reasoning_c|thought_s)",
    re.I,
)
# Google's placeholder signature for a tool call that Gemini did not make.
_UNSIGNED = {"google": {"thought_signature": "skip_thought_signature_validator"}}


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
    plan = Plan(request, (failures.where, endpoint.model))
    if endpoint.official:
        wire.obey_cache_setting(plan)
    return adapting(send, plan, name, api="chat")


def adapting(
    send: Callable[[RathLLMChatRequest, str], AsyncGenerator[Item, None]],
    plan: Plan,
    limit_name: str,
    *,
    api: str | None,
) -> AsyncGenerator[Item, None]:
    """Stream `send(request, limit_name)`, with the repairs that suit Chat Completions.

    Depending on what the server rejects, this renames `max_tokens`, drops earlier reasoning or adds
    placeholders for it, or drops the output schema.
    """
    request = plan.request
    schema = response_format(request) and ("schema", digest(request.output_schema))
    if plan.knows("other limit"):
        limit_name = _OTHER_NAME[limit_name]
    if schema and plan.knows(schema):
        plan.change(output_schema=None)
    if plan.knows("no reasoning"):
        plan.change(messages=_without_opaque(request))
    elif plan.knows("all reasoning"):
        plan.change(messages=_with_placeholders(request))

    def refuses_opaque(text: str) -> bool:
        if _BAD_SIGNATURE.search(text):  # The fault is in this history, so do not remember it.
            return not _DEMANDED.search(text)
        return bool(_ECHOED.search(text) and _UNWANTED.search(text)) and plan.tries("no reasoning")

    def repair(error: ProviderError) -> bool:
        nonlocal limit_name
        text, sent = str(error), plan.request
        if error.status not in (400, 422):
            return False
        opaque = any(message.opaque for message in sent.messages)
        if limit_name in text and UNSUPPORTED.search(text) and plan.tries("other limit"):
            limit_name = _OTHER_NAME[limit_name]
        elif _DEMANDED.search(text) and plan.tries("all reasoning"):
            plan.change(messages=_with_placeholders(sent))
        elif opaque and refuses_opaque(text):
            plan.change(messages=_without_opaque(sent))
        elif response_format(sent) and plan.tries(schema):
            plan.change(output_schema=None)
        else:
            return False
        return True

    plan.repairs.append(repair)
    if request.choices:
        constrain(plan, api)
    return resending(plan, lambda request: send(request, limit_name))


def _without_opaque(request: RathLLMChatRequest) -> list[RathLLMMessage]:
    return [attrs.evolve(m, opaque=()) if m.opaque else m for m in request.messages]


def _with_placeholders(request: RathLLMChatRequest) -> list[RathLLMMessage]:
    """Add placeholder reasoning for a server that requires it on turns that it did not write."""
    server = server_of(request.provider)
    gemini = "gemini" in (request.provider.model or "")
    data = {"calls": [_UNSIGNED]} if gemini else {"reasoning_in": "reasoning_content"}
    return [
        attrs.evolve(m, reasoning=None, opaque=(Opaque(server, data),))
        if m.role == "assistant" and not owned(m, server)
        else m
        for m in request.messages
    ]


def turns_of(request: RathLLMChatRequest) -> list[RathLLMMessage]:
    """The request's messages, one for each that is sent."""
    dialect, has_tools = dialect_of(request.provider), bool(request.tools)
    return strict_turns(
        request.messages, has_tools, dialect.answers_results, rich_results=dialect.rich_results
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
    dialect, server = dialect_of(provider), server_of(provider)
    turns = turns_of(request)
    messages = [m._encoded.get(dialect.name) or _message(m, dialect, server) for m in turns]
    tools = [tool._encoded.get("chat") or _tool(tool) for tool in request.tools or ()]
    return wire.spliced(fields, b"messages", messages, tools)


def response_format(request: RathLLMChatRequest) -> dict[str, Any] | None:
    """The request's output schema in Chat Completions' form, if it should be sent.

    It is not sent with tools, because some servers would stop calling them. It is sent only for an
    object, the one type that every server accepts.
    """
    schema = request.output_schema
    if not schema or request.tools or schema.get("type") != "object":
        return None
    if "response_format" in request.provider.extra:
        return None
    form = {"name": "output", "schema": wire.complete(schema), "strict": False}
    return {"type": "json_schema", "json_schema": form}


def _tool(tool: ToolSpec) -> bytes:
    function = wire.declaration(tool)
    encoded = tool._encoded["chat"] = wire.encode({"type": "function", "function": function})
    return encoded


def _message(message: RathLLMMessage, dialect: Dialect, server: str) -> bytes:
    key = (dialect.name, server) if message.opaque else dialect.name
    encoded: bytes | None = message._encoded.get(key)
    if encoded:
        return encoded
    fields: dict[str, Any] = {"role": message.role, "content": message.content}
    if message.role == "tool":
        fields["tool_call_id"] = dialect.call_id(message.tool_call_id or "")
        if message.parts:
            fields["content"] = [_part(part, dialect.name) for part in result_parts(message)]
    elif message.tool_calls:
        fields["content"] = message.content if (message.content or "").strip() else None
        fields["tool_calls"] = [
            {"id": dialect.call_id(call.id), "type": "function", "function": wire.function_of(call)}
            for call in message.tool_calls
        ]
    elif message.parts:
        fields["content"] = [_part(part, dialect.name) for part in wire.sendable(message.parts)]
    if message.role == "assistant":
        give_back(dialect, server, message, fields)
    encoded = message._encoded[key] = wire.encode(fields)
    return encoded


def _part(part: Text | Image | File, vendor: str) -> dict[str, Any]:
    if not isinstance(part, File):
        return wire.part_dict(part)
    name = name_of(part)
    if vendor == "mistral":
        return {"type": "document_url", "document_url": part.as_url(), "document_name": name}
    if part.url is None:
        return {"type": "file", "file": {"filename": name, "file_data": part.as_url()}}
    if vendor == "anthropic":
        return {"type": "file", "file": {"file_id": part.url}}
    raise UnreadableAttachment(
        "This model's API takes no file by URL. Download it, and pass rath.File(path)."
    )
