"""Requests whose response is one JSON object: embeddings, files and vector stores."""

import asyncio
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from rath._base.jsonvalue import dumps, loads
from rath.errors import DataError
from rath.llm.openai.sdk import Endpoint, endpoint_of, post
from rath.llm.provider import Provider


async def fetch(
    provider: Provider,
    endpoint: Endpoint,
    path: str,
    body: bytes | Mapping[str, Any] | None,
    headers: Mapping[str, str],
) -> Any:
    """`post`, for a response that is one JSON object."""
    failures, failure = endpoint.failures(provider, path), None
    async with post(endpoint, path, body, failures, headers) as pieces:
        try:
            async with asyncio.timeout(provider.timeout):
                reply = b"".join([piece async for piece in pieces])
        except Exception as error:
            failure = failures.unreachable(error)
    if failure:
        raise failure
    with suppress(DataError):
        if isinstance(value := loads(reply.decode(errors="replace")), dict):
            if value.get("error"):
                raise failures.reported(value)
            return value
    raise failures.unreadable(reply)


async def embeddings(provider: Provider, texts: list[str]) -> Any:
    """One attempt at the vectors of `texts`: the reply as JSON, or a `ProviderError`."""
    endpoint, headers = endpoint_of(provider), {"Content-Type": "application/json"}
    body = dumps({"model": endpoint.model, "input": texts, **provider.extra}).encode()
    return await fetch(provider, endpoint, "/embeddings", body, headers)
