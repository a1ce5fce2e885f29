"""What OpenAI's two wire formats, Chat Completions and Responses, have in common."""

import dataclasses
import json
import re
from collections.abc import Iterable, Set
from typing import Any

from rath._base.json_schemas import rewritten
from rath._base.jsonvalue import dumps, well_formed
from rath.errors import ConfigError, ProviderError
from rath.llm.client import Plan
from rath.llm.history import valid_arguments
from rath.llm.messages import RathLLMChatRequest, ToolSpec, legal_name
from rath.llm.parts import Citation, File, Image, Text, ToolCall, opened
from rath.llm.provider import Provider
from rath.llm.usage import Usage

_JSON = json.JSONEncoder(ensure_ascii=False, separators=(",", ":"))
_MAX_COUNT = 2**31 - 1  # Of tokens in one reply. More is junk, and would overflow its cost.


def encode(value: object) -> bytes:
    """Compact JSON in valid UTF-8."""
    return well_formed(_JSON.encode(value)).encode()


def spliced(fields: dict[str, Any], name: bytes, turns: list[bytes], tools: list[bytes]) -> bytes:
    """A body of the `fields` that are not `None`, the encoded `turns` as `name`, and the tools."""
    head = encode({key: value for key, value in fields.items() if value is not None})
    # The JSON around the list is attached to the first and last turn, so that a long history is
    # copied only once.
    turns[0] = b'%b,"%b":[%b' % (head[:-1], name, turns[0])
    turns[-1] += b'],"tools":[%b]}' % b",".join(tools) if tools else b"]}"
    return b",".join(turns)


def check_extra(provider: Provider, ours: Set[str]) -> None:
    """Raise `ConfigError` if the provider's `extra` has a field that only rath may set."""
    if taken := provider.extra.keys() & ours:
        raise ConfigError(f"Provider's extra cannot set {min(taken)!r}: rath sets it. Remove it.")


def obey_cache_setting(plan: Plan) -> None:
    """With `cache=False`, stop OpenAI's newer models from writing to their cache unasked.

    Older models refuse the field. They cache at no charge, and cannot be told not to.
    """
    provider, name = plan.request.provider, "prompt_cache_options"
    if provider.cache or name in provider.extra or plan.knows(name):
        return

    def drop(error: ProviderError) -> bool:
        if refused := name in str(error) and plan.tries(name):
            plan.change(provider=provider)
        return refused

    extra = {**provider.extra, name: {"mode": "explicit"}}
    plan.change(provider=dataclasses.replace(provider, extra=extra))
    plan.repairs.append(drop)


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
    return {"name": legal_name(call.name), "arguments": arguments}


def declaration(tool: ToolSpec) -> dict[str, Any]:
    """A function's name, description and parameters."""
    return {"name": tool.name, "description": tool.description, "parameters": complete(tool.schema)}


def complete(schema: Any) -> Any:
    """The same schema, with `properties` on each object and `items` on each array.

    JSON Schema needs neither, and OpenAI and Azure refuse a schema without them.
    """
    return rewritten(schema, _complete)


def _complete(schema: dict[str, Any]) -> None:
    kinds = schema["type"] if isinstance(schema.get("type"), list) else [schema.get("type")]
    if "object" in kinds:
        schema.setdefault("properties", {})
    if "array" in kinds and not isinstance(items := schema.get("items"), dict):
        if isinstance(items, list):  # A tuple, as drafts before 2020 wrote it.
            schema["prefixItems"] = items
        # A server that ignores prefixItems still learns what the members are.
        members = list({dumps(one): one for one in schema.get("prefixItems", ())}.values())
        schema["items"] = {"anyOf": members} if members[1:] else members[0] if members else {}


def sendable(parts: Iterable[Text | Image | File]) -> list[Text | Image | File]:
    """A message's parts without blank text, and with each file as the kind that it holds.

    Servers take only PDFs as files, and every one of them takes text.
    """
    return [part for part in map(opened, parts) if not isinstance(part, Text) or part.text.strip()]


def part_dict(part: Text | Image | File) -> dict[str, Any]:
    """Convert a part to Chat Completions' format."""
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
    inputs, outputs = (usage.get(f"{name}_details") or {} for name in (given, made))
    prompt, completion = _count(usage.get(given)), _count(usage.get(made))
    cached = _count(inputs.get("cached_tokens"), usage.get("prompt_cache_hit_tokens"))
    written = _count(inputs.get("cache_write_tokens"), usage.get("cache_creation_input_tokens"))
    reasoning = _count(outputs.get("reasoning_tokens"), usage.get("reasoning_tokens"))
    if prompt is not None and completion is not None:
        # Some servers leave reasoning tokens out of the completion count. Their total reveals that.
        rest = (_count(usage.get("total_tokens")) or 0) - prompt - completion
        if reasoning and (rest == reasoning or reasoning > completion):
            completion += reasoning
        elif rest > 0 and not reasoning and rest != (cached or 0) + (written or 0):
            completion, reasoning = completion + rest, rest
    return Usage(prompt, completion, cached, reasoning, cache_write_tokens=written or 0)


def _count(*candidates: object) -> int | None:
    for count in candidates:
        if type(count) is int and 0 <= count <= _MAX_COUNT:
            return count
    return None


def read_citations(annotations: Any) -> list[Citation]:
    """The sources among a reply's annotations. Chat Completions nests what Responses does not."""
    found = []
    for annotation in annotations or ():
        source = annotation.get("url_citation") or annotation
        url, name = source.get("url"), source.get("filename") or source.get("file_id")
        if url or name:
            title = source.get("title") or name
            found.append(Citation(url=url or None, filename=name or None, title=title or None))
    return found


def read_logprobs(entries: Any) -> list[tuple[str, float]]:
    """Read tokens and their log probabilities. Malformed ones are ignored and do not fail."""
    try:
        return [("" + entry["token"], float(entry["logprob"])) for entry in entries or ()]
    except (KeyError, TypeError, ValueError, OverflowError):
        return []
