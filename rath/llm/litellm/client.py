"""The client for every other `VENDOR/NAME`: litellm translates the request and the chunks."""

import asyncio
import importlib
import itertools
import json
import os
import re
import warnings
from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress
from typing import Any

import attrs

from rath._base.jsonvalue import dumps
from rath._base.loops import loop_local
from rath._base.threads import in_thread
from rath.errors import ConfigError, RathError
from rath.llm.client import Item
from rath.llm.failures import Failures
from rath.llm.litellm.reply import (
    causes_of,
    is_a,
    is_broken,
    read_stream,
    require_parts,
    require_tested_version,
)
from rath.llm.messages import RathLLMChatRequest
from rath.llm.openai.chat.client import adapting, request_body, response_format
from rath.llm.openai.dialects import dialect_of
from rath.llm.parts import UnreadableAttachment
from rath.llm.provider import Provider, ambient_headers

# Without these, importing litellm downloads two lists, and loads any .env file that it finds.
os.environ.setdefault("LITELLM_LOCAL_MODEL_COST_MAP", "True")
os.environ.setdefault("LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS", "True")
os.environ.setdefault("LITELLM_MODE", "PRODUCTION")
# Past 500 requests to a host, or 1,000 in all, the rest would wait unseen. Here 0 would mean 100.
os.environ.setdefault("AIOHTTP_CONNECTOR_LIMIT", "1000000")
os.environ.setdefault("AIOHTTP_CONNECTOR_LIMIT_PER_HOST", "1000000")
litellm: Any = importlib.import_module("litellm")
litellm.suppress_debug_info = True  # Or it prints to stdout with every error.
# Its chunk types are built on first use, which is slow and draws a warning from pydantic.
warnings.filterwarnings("ignore", "Items? .* on TypedDict class .*`ReadOnly`")
litellm.ModelResponseStream(choices=[{"delta": {"content": ""}}]).model_dump()

_SELF_HOSTED = ("hosted_vllm", "lm_studio")  # With no URL, litellm would ask OpenAI instead.
_NO_TIMEOUT = 10**7  # To litellm, `None` means its own default.


def stream(request: RathLLMChatRequest) -> AsyncGenerator[Item, None]:
    """Make one attempt, as `ChatClient.stream` describes."""
    require_tested_version()
    provider = request.provider
    if (form := response_format(request)) and not _takes_schema(provider.model or "", form):
        request = attrs.evolve(request, output_schema=None)
    return adapting(_send, request, (provider.base_url, provider.model), "max_tokens", api=None)


async def _send(request: RathLLMChatRequest, limit_name: str) -> AsyncGenerator[Item, None]:
    provider, model = request.provider, request.provider.model or ""
    failures = _failures(provider)
    # Parsed from the bytes, because litellm changes the messages that it is given.
    options = _options(provider, request_body(request, model, limit_name), timeout=None)
    _fit(options, model)
    await loop_local(__name__, _loop_suffix, _close_clients)
    reply: Any = None
    try:
        async with asyncio.timeout(provider.timeout):
            reply = await litellm.acompletion(**options)
            require_parts(reply)
            if reply.completion_stream is None:
                await reply.fetch_stream()
        async with aclosing(read_stream(reply, failures)) as items:
            async for item in items:
                yield item
        return
    except RathError:
        raise
    except Exception as error:
        failure = _failure(error, failures)
    finally:
        if hasattr(reply, "aclose"):
            await reply.aclose()
    raise failure


async def embeddings(provider: Provider, texts: list[str]) -> Any:
    """One attempt at the vectors of `texts`: the reply as JSON, in OpenAI's form.

    Raises:
        ProviderError: The server failed.
    """
    body = dumps({"model": provider.model, "input": texts, **provider.extra})
    options = _options(provider, body, provider.timeout)
    try:
        # Its async twin leaves tasks on the loop.
        reply = await in_thread(lambda: litellm.embedding(**options))
        return reply.model_dump(warnings=False)
    except Exception as error:
        failure = _failure(error, _failures(provider))
    raise failure


def _failures(provider: Provider) -> Failures:
    where = provider.base_url or (provider.model or "").partition("/")[0]
    return Failures(provider, where, "Check api_key=, or the vendor's key in the environment.")


def _options(provider: Provider, body: str | bytes, timeout: float | None) -> dict[str, Any]:
    """The arguments of a call of litellm, for a body in OpenAI's form."""
    options = {"api_key": _key(provider), "api_base": provider.base_url, **json.loads(body)}
    options |= {"timeout": timeout or _NO_TIMEOUT, "max_retries": 0, "num_retries": 0}
    headers = dict(provider.headers or options.get("extra_headers") or {})
    if headers := _cancelled(provider, options["api_key"], headers) | headers:
        options["extra_headers"] = headers
    return options


def _is_like_openai(vendor: str) -> bool:
    """Whether litellm may serve it with the code for OpenAI, which reads OpenAI's variables."""
    return vendor == "custom_openai" or vendor in litellm.openai_compatible_providers


def _cancelled(provider: Provider, key: str | None, given: dict[str, str]) -> dict[str, str]:
    """Headers to replace those that are meant for OpenAI. litellm has no way to leave one out."""
    model = provider.model or ""
    # Azure's models are served by other code, and an `api-key` header of theirs must stay.
    if not _is_like_openai(model.partition("/")[0]) or model.startswith("azure_ai/"):
        return {}
    names = set(map(str.lower, ambient_headers())) - set(map(str.lower, given))
    headers = dict.fromkeys(names - {"authorization"}, "")
    if "authorization" in names:
        key = key or litellm.get_llm_provider(model)[2] or litellm.api_key
        headers["Authorization"] = f"Bearer {key}"
    return headers


def _translated(model: str, **settings: Any) -> dict[str, Any]:
    """What litellm would send the vendor for these settings: nothing, if it refuses them."""
    vendor, _, name = model.partition("/")
    try:
        return dict(litellm.get_optional_params(name, custom_llm_provider=vendor, **settings))
    except Exception:  # The request itself will say what is wrong, if anything is.
        return {}


def _takes_schema(model: str, form: dict[str, Any]) -> bool:
    """Whether the vendor takes an output schema as such. For others, litellm makes up a tool."""
    if dialect_of(model).name == "deepseek":  # It has only a JSON mode, which litellm overlooks.
        return False
    sent = _translated(model, response_format=json.loads(json.dumps(form)))
    return "tools" not in sent and any(re.search("format|schema|output", name) for name in sent)


def _fit(options: dict[str, Any], model: str) -> None:
    """Change what litellm would pass on to be refused, or would drop without a word."""
    dialect, messages = dialect_of(model).name, options["messages"]
    if dialect in ("anthropic", "gemini", "mistral", "deepseek") and not options.get("store"):
        options.pop("store", None)  # They keep no responses, and know no such field.
    if dialect == "deepseek":
        _drop_unseen(messages, model)
    if dialect == "mistral" and any(
        p["type"] == "document_url" for m in messages for p in _parts(m)
    ):
        # litellm would drop the documents, so the messages go past it.
        sent = [{k: v for k, v in m.items() if k != "reasoning_content"} for m in messages]
        options["extra_body"] = {**options.get("extra_body", {}), "messages": sent}
        options["messages"] = [{"role": "user", "content": "(replaced)"}]
    if dialect != "anthropic":
        return
    asked = {name: options[name] for name in ("thinking", "reasoning_effort") if name in options}
    if asked and _translated(model, **asked).get("thinking", {}).get("type") == "enabled":
        # Thinking on a budget allows no forced call, nor a turn that began without thinking.
        first = None
        for before, message in itertools.pairwise(messages):
            if message["role"] == "user" and before["role"] != "tool":
                first = None
            elif message["role"] == "assistant":
                first = first or message
        forced = options.get("tool_choice") not in (None, "auto", "none")
        if forced or (first and "thinking_blocks" not in first):
            for name in asked:
                del options[name]


def _parts(message: Any) -> list[Any]:
    return message["content"] if isinstance(message["content"], list) else []


def _drop_unseen(messages: list[Any], model: str) -> None:
    """Refuse a new attachment that DeepSeek cannot read, and put a note in place of an old one."""
    readable = ("text", "image_url") if litellm.supports_vision(model) else ("text",)
    for message in messages:
        for at, part in enumerate(_parts(message)):
            if part["type"] not in readable:
                kind = "a file" if part["type"] == "file" else "an image"
                if message is messages[-1]:
                    raise UnreadableAttachment(
                        f"{model!r} cannot read {kind}. Pass its text, or use another model."
                    )
                message["content"][at] = {"type": "text", "text": f"\n[{kind}, not shown here]\n"}


def _key(provider: Provider) -> str | None:
    """The key to pass, or `None` if litellm should find the vendor's own."""
    model, key = provider.model or "", (provider.api_key or "").strip()
    vendor = model.partition("/")[0]
    try:
        _, _, found, url = litellm.get_llm_provider(model, api_key=key or None)
    except litellm.BadRequestError:
        raise ConfigError(
            f"{vendor!r} in {model!r} is no vendor that litellm knows. Check its spelling. For an "
            f"OpenAI-compatible server, write 'openai/{model}' and pass base_url=."
        ) from None
    if vendor in _SELF_HOSTED and not (url or provider.base_url or litellm.api_base):
        raise ConfigError(f"{model!r} needs a server. Pass base_url='http://HOST:PORT/v1'.")
    if key or found or litellm.api_key:
        return key or None
    if not (provider.base_url or provider.headers or provider.extra):
        missing = litellm.validate_environment(model)["missing_keys"]
        if missing and all(name.endswith("_API_KEY") for name in missing):
            raise ConfigError(f"{model!r} needs a key. Set {missing[0]}, or pass api_key=.")
    # For these, litellm would fall back on OPENAI_API_KEY, and send it to another company.
    borrows = _is_like_openai(vendor) or (provider.base_url and vendor.endswith("openai"))
    return os.environ.get(f"{vendor.upper()}_API_KEY", "none") if borrows else None


def _failure(error: Exception, failures: Failures) -> RathError:
    """What really happened, which litellm's own exception often hides behind a made-up 500."""
    if isinstance(error, TimeoutError):
        return failures.silent()
    if isinstance(error, litellm.UnsupportedParamsError):
        return ConfigError(
            f"{failures.reported(error.message)} Remove the setting from the provider, or pass "
            "extra={'drop_params': True}."
        )
    causes: list[Any] = list(causes_of(error))
    for cause in reversed(causes):
        made_up = type(cause).__module__ == "litellm.exceptions"
        if not made_up and is_a(cause, "HTTPStatusError", "APIStatusError"):
            response = cause.response
            with suppress(RuntimeError):  # The body was not read.
                body = response.text or getattr(cause, "message", "")
                return failures.reported(body, response.status_code, response.headers)
    if is_broken(error):
        return failures.unreachable(causes[-1])
    body = getattr(error, "body", None) or str(error)
    return failures.reported(body, getattr(error, "status_code", None))


def _loop_suffix() -> str:
    """How the keys of the running loop end in litellm's cache of clients, if that is known."""
    with suppress(AttributeError, TypeError):
        return str(litellm.in_memory_llm_clients_cache.update_cache_key_with_event_loop(""))
    return ""


async def _close_clients(suffix: str) -> None:
    """Close the HTTP clients that litellm keeps for a loop, and would leave open after it.

    If a version keeps them elsewhere, they stay open until it evicts them.
    """
    with suppress(AttributeError):
        cache = litellm.in_memory_llm_clients_cache
        for key, client in list(cache.cache_dict.items()):
            if suffix and str(key).endswith(suffix):
                cache.cache_dict.pop(key, None)
                cache.ttl_dict.pop(key, None)
                if hasattr(client, "close") and asyncio.iscoroutine(closing := client.close()):
                    await closing
