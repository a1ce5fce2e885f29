"""The client for the Responses API. Each message and each tool is encoded once."""

from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from typing import Any

from rath.errors import ConfigError, ProviderError
from rath.llm import hosted
from rath.llm.client import CHAT_ONLY, Item, Plan, resending
from rath.llm.history import result_parts
from rath.llm.messages import RathLLMChatRequest, RathLLMMessage, ToolSpec
from rath.llm.openai import wire
from rath.llm.openai.body import read_body
from rath.llm.openai.constraints import constrain
from rath.llm.openai.dialects import wire_id
from rath.llm.openai.responses.continuation import Continuation, receipt_of
from rath.llm.openai.responses.reply import ResponseAssembler, text_of
from rath.llm.openai.sdk import endpoint_of, post
from rath.llm.parts import File, Image, Text, ToolCall, name_of

_ID_LENGTH = 64
_OURS = {"input", "instructions", "tools", "stream", "previous_response_id", "conversation"}
_MIN_OUTPUT_TOKENS = 16
_PATH = "/responses"


def stream(request: RathLLMChatRequest) -> AsyncGenerator[Item, None]:
    """Make one attempt. If the server has lost the stored history, send it again in full."""
    endpoint = endpoint_of(request.provider, chat=False)
    failures = endpoint.failures(request.provider, _PATH)
    continuation = Continuation(request, failures.where)

    async def send(request: RathLLMChatRequest) -> AsyncGenerator[Item, None]:
        continuation.follow(request.messages)
        summary = not plan.knows("no summary")
        body = request_body(request, endpoint.model, continuation, summary)
        assembler = ResponseAssembler(failures, continuation, endpoint.model)
        async with (
            post(endpoint, _PATH, body, failures) as pieces,
            aclosing(read_body(pieces, failures, assembler)) as items,
        ):
            async for item in items:
                yield item

    def drop_summary(error: ProviderError) -> bool:
        # OpenAI shows summaries only to organizations that it has verified.
        refused = error.status in (400, 403) and "summar" in str(error)
        return refused and bool(request.provider.reasoning_effort) and plan.tries("no summary")

    # The key is part of it, because what a server refuses can depend on the organization.
    model = (failures.where, endpoint.model, hash(endpoint.key))
    plan = Plan(request, model, [continuation.recover, drop_summary])
    if endpoint.official:
        wire.obey_cache_setting(plan)
    if request.choices:
        constrain(plan, "responses")
    return resending(plan, send)


def request_body(
    request: RathLLMChatRequest, model: str, continuation: Continuation, summary: bool
) -> bytes:
    """The body of a streaming request, with the turns that the server does not hold."""
    fields = _settings(request, continuation.encrypted, summary)
    fields |= {"model": model, "stream": True, "instructions": continuation.instructions}
    fields["previous_response_id"] = continuation.previous_id
    turns = continuation.turns[continuation.start :]
    # Results must use the call ids that the server issued, even if the session renamed them.
    items = [
        wire.encode(_result(m, id)) for m, id in zip(turns, continuation.open_calls, strict=False)
    ]
    key = ("responses", continuation.server, model, continuation.verbatim)
    for message in turns[len(items) :]:
        if (encoded := message._encoded.get(key)) is None:
            encoded = message._encoded[key] = wire.encode(_items(message, model, continuation))[
                1:-1
            ]
        items.append(encoded)
    tools = [tool._encoded.get("responses") or _tool(tool) for tool in request.tools or ()]
    return wire.spliced(fields, b"input", items, tools)


def _settings(request: RathLLMChatRequest, encrypted: bool, summary: bool) -> dict[str, Any]:
    provider, schema = request.provider, request.output_schema
    wire.check_extra(provider, _OURS)
    for name in CHAT_ONLY:
        if getattr(provider, name) is not None:
            raise ConfigError(f"The Responses API has no {name!r}. Remove it, or use api='chat'.")
    fields = {name: getattr(provider, name) for name in ("temperature", "top_p", "store")}
    fields["max_output_tokens"] = provider.max_tokens and max(
        provider.max_tokens, _MIN_OUTPUT_TOKENS
    )
    if provider.reasoning_effort:
        fields["reasoning"] = {"effort": provider.reasoning_effort}
        fields["reasoning"] |= {"summary": "auto"} if summary else {}
    if schema and schema.get("type") == "object":
        form = {
            "type": "json_schema",
            "name": "answer",
            "schema": wire.complete(schema),
            "strict": False,
        }
        fields["text"] = {"format": form}
    include = ["reasoning.encrypted_content"] if encrypted else []
    if request.tools:
        served = [tool for tool in request.tools if tool.hosted]
        if any(hosted.kind_of(tool) == "file_search" for tool in served):
            include.append("file_search_call.results")
        fields["tool_choice"] = _choice(request, served)
        fields["parallel_tool_calls"] = provider.parallel_tool_calls
    for name, value in provider.extra.items():  # Such as text.verbosity, beside our text.format.
        both = isinstance(value, dict) and isinstance(fields.get(name), dict)
        fields[name] = {**fields[name], **value} if both else value
    fields["include"] = list(dict.fromkeys([*include, *(fields.get("include") or ())])) or None
    return fields


def _choice(request: RathLLMChatRequest, served: Sequence[ToolSpec]) -> object:
    choice = wire.tool_choice(request)
    if not isinstance(choice, dict) or not isinstance(choice.get("function"), dict):
        return choice
    name = choice["function"].get("name")
    kinds = [{"type": hosted.kind_of(tool)} for tool in served if tool.name == name]
    return kinds[0] if kinds else {"type": "function", "name": name}


def _tool(tool: ToolSpec) -> bytes:
    function = wire.declaration(tool)
    # With `strict` left out, the server makes every optional argument required.
    fields = tool.hosted or {"type": "function", **function, "strict": False}
    encoded = tool._encoded["responses"] = wire.encode(fields)
    return encoded


def _items(message: RathLLMMessage, model: str, continuation: Continuation) -> list[Any]:
    if message.role == "tool":
        return [_result(message, wire_id(message.tool_call_id or "", _ID_LENGTH))]
    if message.role == "user":
        parts = [_input(p) for p in wire.sendable(message.parts)]
        return [{"type": "message", "role": "user", "content": parts or message.content}]
    calls = [_call(call) for call in message.tool_calls]
    receipt = receipt_of(message, continuation.server)
    if not (output := receipt.get("output")):
        text = message.content or ""
        return [_said(text), *calls] if text.strip() else calls
    # The server wants an item that has an id together with the reasoning that led to it.
    whole = all(item.get("encrypted_content") for item in output if item["type"] == "reasoning")
    verbatim = continuation.verbatim and whole and receipt.get("model") == model
    items, ours = [], iter(calls)
    for item in output:
        if item["type"] == "function_call":
            items.append({**item, **next(ours)} if verbatim else next(ours))
        elif verbatim:
            items.append(item)
        elif item["type"] == "message" and (text := text_of(item)).strip():
            items.append(_said(text) | ({"phase": item["phase"]} if item.get("phase") else {}))
    return items


def _said(text: str) -> dict[str, Any]:
    return {"type": "message", "role": "assistant", "content": text}


def _call(call: ToolCall) -> dict[str, Any]:
    call_id = wire_id(call.id, _ID_LENGTH)
    return {"type": "function_call", "call_id": call_id, **wire.function_of(call)}


def _result(message: RathLLMMessage, call_id: str) -> dict[str, Any]:
    parts = [_input(part) for part in result_parts(message, files_by_url=True)]
    return {"type": "function_call_output", "call_id": call_id, "output": parts or message.content}


def _input(part: Text | Image | File) -> dict[str, Any]:
    if isinstance(part, Text):
        return {"type": "input_text", "text": part.text}
    if isinstance(part, Image):
        return {"type": "input_image", "image_url": part.as_url(), "detail": "auto"}
    if part.url:
        return {"type": "input_file", "file_url": part.url}
    return {"type": "input_file", "filename": name_of(part), "file_data": part.as_url()}
