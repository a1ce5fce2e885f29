"""Sentences as vectors, from a provider's embeddings endpoint."""

import asyncio
import importlib
from collections.abc import Sequence
from typing import Any

import attrs

from rath._base.jsonvalue import dumps, loads
from rath._base.threads import block
from rath.errors import ConfigError, DataError, ProviderError
from rath.llm.connect import _importing, on_openai_sdk
from rath.llm.encoder import MAX_CHARS
from rath.llm.failures import Failures
from rath.llm.provider import Provider, public_url
from rath.llm.retry import _wait

_BATCH = 96  # The most that Cohere takes. The others take more.


@attrs.frozen
class EndpointEncoder:
    """An `Encoder` that sends each text's first 4,096 characters to a provider."""

    provider: Provider

    def __attrs_post_init__(self) -> None:
        provider = self.provider
        foreign = provider.client is not None and not on_openai_sdk(provider)
        if provider.model is None or provider.model.startswith("local/") or foreign:
            raise ConfigError(
                "An encoder's Provider needs a served model, like 'openai/text-embedding-3-small', "
                "and no client but OpenAI's. For a local model, pass its id or folder as a string."
            )
        if provider.fallback is not None:
            raise ConfigError(
                "An encoder's Provider cannot have a fallback: two models' vectors do not compare."
            )

    def embed(self, texts: Sequence[str]) -> list[list[float]]:
        """A vector for each text, or a `ProviderError`."""
        module = "openai_sdk" if on_openai_sdk(self.provider) else "litellm_client"
        with _importing:  # It takes seconds, which must not be spent on an event loop.
            importlib.import_module(f"rath.llm.{module}")
        cut = [text[:MAX_CHARS].encode(errors="replace").decode() for text in texts]
        return block(lambda: self._all(cut))

    async def _all(self, texts: list[str]) -> list[list[float]]:
        ask = _ask_openai if on_openai_sdk(self.provider) else _ask_litellm
        rows: list[list[float]] = []
        attempt = 0
        while batch := texts[len(rows) : len(rows) + _BATCH]:
            try:
                rows += _rows(await ask(self.provider, batch), len(batch), self.provider)
                attempt = 0
            except ProviderError as error:
                attempt += 1
                if attempt > self.provider.max_retries or (wait := _wait(error, attempt)) is None:
                    raise
                await asyncio.sleep(wait)
        return rows


async def _ask_openai(provider: Provider, texts: list[str]) -> Any:
    from rath.llm.openai_sdk import endpoint_of, fetch

    endpoint = endpoint_of(provider)
    url = public_url(endpoint.url).rstrip("/") + "/embeddings"
    failures = Failures(provider, url, endpoint.key_advice)
    body = dumps({"model": endpoint.model, "input": texts, **provider.extra}).encode()
    headers = {"Content-Type": "application/json"}
    reply = await fetch(endpoint, "/embeddings", body, failures, headers)
    try:
        value = loads(reply.decode(errors="replace"))
    except DataError:
        return None
    if isinstance(value, dict) and value.get("error"):
        raise failures.reported(value)
    return value


async def _ask_litellm(provider: Provider, texts: list[str]) -> Any:
    from rath.llm.litellm_client import embeddings

    return await embeddings(provider, texts)


def _rows(reply: Any, count: int, provider: Provider) -> list[list[float]]:
    try:
        # Some servers leave the index out, or give 0 for all. The sort then keeps their order.
        items = sorted(reply["data"], key=lambda item: item.get("index") or 0)
        rows = [[float(n) for n in item["embedding"]] for item in items]
    except (AttributeError, LookupError, TypeError, ValueError):
        rows = []
    if len(rows) != count or not all(rows):
        raise ProviderError(
            f"{provider.model!r} answered 200, but not with a vector for each of {count} texts. "
            "Check that it is an embedding model, and the base_url.",
            status=200,
        )
    return rows
