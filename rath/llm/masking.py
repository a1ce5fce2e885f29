"""Taking passwords and keys out of an error's text, before a model, a store or a log gets it."""

import os
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any
from urllib.parse import parse_qsl, unquote, urlsplit

from rath.llm.provider import Provider, url_of

_PLAIN_HEADER = re.compile("accept$|content-type|user-agent|x-stainless-", re.I)
# MAX_TOKENS, TOKENIZERS_PARALLELISM and SSH_KEY_PATH hold no secret.
_SECRET_NAME = re.compile("(key|token|secret|password)(?![a-z]|.*_(path|file|dir|url)$)", re.I)
_SECRET_TEXT = re.compile(
    r"\bsk-[\w*-]{6,}|\bAIza[\w-]{35}|(?<=Basic )[\w+/=]{12,}|(?<=Bearer )[\w+/=.~-]{20,}"
)
# In these two patterns, the first group is kept and the rest is masked. People leave @ and /
# unescaped in passwords, but after a port number those characters belong to the path.
_IN_URL = re.compile(r"(://[^\s/:@]{0,256}:)(?!\d+[/?#])[^\s\"<>]{1,1024}(?=@)")
_IN_QUERY = re.compile(
    r"([?&;](?:[\w-]{0,40}(?:key|token|secret|signature)|sig|pwd)=|password=)[^\s&;'\"]+", re.I
)
_SHORTEST = 6  # Shorter keys are placeholders, and parts of ordinary words.


def masked(text: str, providers: Iterable[Provider] = ()) -> str:
    """The text with `***` for passwords in URLs, and for the environment's and providers' keys."""
    known = {*_named_secrets(os.environ.items()), *(s for p in providers for s in _secrets(p))}
    for secret in sorted(map(str.strip, known), key=len, reverse=True):
        if len(secret) >= _SHORTEST:
            text = text.replace(secret, "***")
    return _IN_QUERY.sub(r"\1***", _IN_URL.sub(r"\1***", _SECRET_TEXT.sub("***", text)))


def masked_json(value: Any, providers: Iterable[Provider] = ()) -> Any:
    """A JSON value with each of its strings masked."""
    if isinstance(value, dict):
        return {name: masked_json(inner, providers) for name, inner in value.items()}
    if isinstance(value, list):
        return [masked_json(inner, providers) for inner in value]
    return masked(value, providers) if isinstance(value, str) else value


def _secrets(provider: Provider) -> Iterator[str]:
    """Yield every secret that a request to this provider, or to its fallback, may contain."""
    yield provider.api_key or ""
    with suppress(ValueError):  # An invalid URL was never used in a request.
        url = urlsplit(url_of(provider))
        yield unquote(url.password or "")
        yield from (value for _, value in parse_qsl(url.query))
    own = provider.client  # The user's OpenAI instance, if any.
    for name, value in (*provider.headers.items(), *getattr(own, "default_headers", {}).items()):
        if isinstance(value, str) and not _PLAIN_HEADER.match(name):
            yield value.rpartition(" ")[2]
    yield from _named_secrets([*getattr(own, "__dict__", {}).items(), *provider.extra.items()])
    if isinstance(provider.fallback, Provider):
        yield from _secrets(provider.fallback)


def _named_secrets(named: Iterable[tuple[str, object]]) -> Iterator[str]:
    return (value for name, value in named if isinstance(value, str) and _SECRET_NAME.search(name))
