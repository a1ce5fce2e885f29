"""Building the arguments for litellm, with the vendor's key and some corrections."""

import json
import os
import re
from typing import Any

from rath.errors import ConfigError
from rath.llm.litellm import litellm, translated
from rath.llm.openai.dialects import dialect_of
from rath.llm.parts import UnreadableAttachment
from rath.llm.provider import Provider, ambient_headers

_SELF_HOSTED = ("hosted_vllm", "lm_studio")  # With no URL, litellm would ask OpenAI instead.
_NO_TIMEOUT = 10**7  # To litellm, `None` means its own default.


def options_for(provider: Provider, body: str | bytes, timeout: float | None) -> dict[str, Any]:
    """The arguments of a call of litellm, for a body in OpenAI's form."""
    options = {"api_key": _key(provider), "api_base": provider.base_url, **json.loads(body)}
    options |= {"timeout": timeout or _NO_TIMEOUT, "max_retries": 0, "num_retries": 0}
    headers = dict(provider.headers or options.get("extra_headers") or {})
    if headers := _overriding_headers(provider, options["api_key"], headers) | headers:
        options["extra_headers"] = headers
    return options


def _is_like_openai(vendor: str) -> bool:
    """Whether litellm may serve it with the code for OpenAI, which reads OpenAI's variables."""
    return vendor == "custom_openai" or vendor in litellm.openai_compatible_providers


def _overriding_headers(
    provider: Provider, key: str | None, given: dict[str, str]
) -> dict[str, str]:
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


def takes_schema(provider: Provider, form: dict[str, Any]) -> bool:
    """Whether the vendor takes an output schema as such. For others, litellm makes up a tool."""
    if dialect_of(provider).name == "deepseek":  # It has only a JSON mode, which litellm overlooks.
        return False
    sent = translated(provider.model or "", response_format=json.loads(json.dumps(form)))
    return "tools" not in sent and any(re.search("format|schema|output", name) for name in sent)


def fit(options: dict[str, Any], provider: Provider) -> None:
    """Correct the options that litellm would silently drop, or that the vendor would reject."""
    dialect, messages = dialect_of(provider).name, options["messages"]
    if dialect in ("anthropic", "gemini", "mistral", "deepseek") and not options.get("store"):
        options.pop("store", None)  # They keep no responses, and know no such field.
    if options["model"].startswith("ollama_chat/"):  # It has neither setting.
        options.pop("parallel_tool_calls", None)
        if options.get("tool_choice") == "auto":
            del options["tool_choice"]
    if dialect == "deepseek":
        _drop_unseen(messages, options["model"])
    if dialect == "mistral" and any(
        p["type"] == "document_url" for m in messages for p in _parts(m)
    ):
        # litellm would drop the documents, so the messages bypass its translation.
        sent = [{k: v for k, v in m.items() if k != "reasoning_content"} for m in messages]
        options["extra_body"] = {**options.get("extra_body", {}), "messages": sent}
        options["messages"] = [{"role": "user", "content": "(replaced)"}]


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
