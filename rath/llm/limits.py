"""Enforcing the user's rate limits, and the shared wait after a 429."""

from __future__ import annotations

import asyncio
import random
import time
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, nullcontext
from functools import partial
from typing import TypeVar

import attrs

from rath.errors import ProviderError
from rath.llm.client import LONGEST_WAIT, Item, backoff, closing, pauses
from rath.llm.messages import ChatClient, RathLLMChatRequest, RathLLMChatResponse
from rath.llm.parts import Text
from rath.llm.provider import Provider, url_of

T = TypeVar("T")
_BYTES_A_TOKEN, _ATTACHMENT_TOKENS = 3, 1500
_LONGEST_JITTER = 5.0
_NOT_SENT = "not_sent"
_jitter = random.SystemRandom()  # The shared generator may have been seeded by the user.


@attrs.define
class Spent:
    """What one request counts against a rate limit.

    Attributes:
        tokens: An estimate, until the server has reported its own count.
        arrived: The `time.monotonic()` by which the server had certainly received the request.
    """

    tokens: int
    arrived: float | None = None


@attrs.frozen
class Pause:
    """The wait after a 429. Both times are `time.monotonic()` values.

    Attributes:
        until: When requests may be sent again.
        asked_until: The end of the server's own wait, which may be later.
        client: A reference that stops another object from reusing the client's `id`.
    """

    until: float
    asked_until: float
    client: object


@asynccontextmanager
async def admitted(provider: Provider, tokens: int) -> AsyncIterator[Spent]:
    """Wait until the provider may be asked, and count the one request that the block sends."""
    await _wait_out_pause(provider)
    spent, limit = Spent(tokens), provider.rate_limit
    # A 429 may also come while it waits for room.
    async with (
        limit._counting(spent, partial(_wait_out_pause, provider)) if limit else nullcontext()
    ):
        yield spent


async def limited(client: ChatClient, request: RathLLMChatRequest) -> AsyncGenerator[Item, None]:
    """The client's stream, once the request has been admitted."""
    limit = request.provider.rate_limit
    async with (
        admitted(request.provider, _estimate(request) if limit and limit.tokens else 0) as spent,
        closing(client.stream(request)) as items,
    ):
        async for item in items:
            spent.arrived = spent.arrived or time.monotonic()
            if isinstance(item, RathLLMChatResponse) and item.usage.total_tokens is not None:
                spent.tokens = item.usage.total_tokens
            yield item


async def count_resend(provider: Provider) -> None:
    """Count a resend against the limit, after the server rejected the request's first form."""
    async with admitted(provider, 0):
        pass


async def limited_call(provider: Provider, texts: list[str], ask: Callable[[], Awaitable[T]]) -> T:
    """Like `limited`, for a request that does not stream, such as one for embeddings."""
    async with admitted(provider, _tokens_in(texts)):
        try:
            return await ask()
        except ProviderError as error:
            after_failure(provider, error, 1)
            raise


def after_failure(provider: Provider, error: ProviderError, attempt: int) -> float:
    """After a 429, make every caller of this endpoint wait. Return this caller's jitter."""
    if error.status != 429 or not error.transient or error.code == _NOT_SENT:
        return 0.0
    now, key = time.monotonic(), _endpoint(provider)
    seconds = backoff(attempt) if error.retry_after is None else error.retry_after
    # Past the longest wait the server is asked again, since a quota can be raised meanwhile.
    new = Pause(now + min(seconds, LONGEST_WAIT), now + seconds, provider.client)
    if new.until >= pauses.get(key, new).until:
        pauses[key] = new
    return _spread(seconds)


def _spread(seconds: float) -> float:
    """What to add to a shared wait, so that its callers do not all send at the same moment."""
    return _jitter.uniform(0, min(seconds / 4, _LONGEST_JITTER))


async def _wait_out_pause(provider: Provider) -> None:
    began = now = time.monotonic()
    for key, pause in list(pauses.items()):
        if pause.until <= now:
            pauses.pop(key, None)
    while (found := pauses.get(_endpoint(provider))) and found.until > now:
        prefers_fallback = provider.fallback is not None and provider.max_retries == 0
        if (
            prefers_fallback
            or found.asked_until > found.until
            or found.until > began + 5 * LONGEST_WAIT
        ):
            left = found.asked_until - now
            raise ProviderError(
                f"{provider.model or 'The model'} was not asked, since it has answered another "
                f"request with 429. It asks to wait {left:.0f} s.",
                status=429,
                code=_NOT_SENT,
                retry_after=left,
            )
        await asyncio.sleep(found.until - now + _spread(found.until - now))
        now = time.monotonic()


def _endpoint(provider: Provider) -> object:
    """Identify the model and API key, which providers limit separately. The key is hashed."""
    credentials = hash((provider.api_key, str(provider.headers)))
    return url_of(provider), provider.model, id(provider.client), credentials


def _estimate(request: RathLLMChatRequest) -> int:
    """Estimate a request's tokens. Like the providers, count the reply at its maximum length."""
    texts = [f"{tool.name}{tool.description}{tool.schema}" for tool in request.tools or ()]
    attachments = 0
    for message in request.messages:
        texts += [message.content or "", *(call.arguments for call in message.tool_calls)]
        attachments += sum(not isinstance(part, Text) for part in message.parts)
    reply = request.provider.max_tokens or 0
    return _tokens_in(texts) + attachments * _ATTACHMENT_TOKENS + reply


def _tokens_in(texts: list[str]) -> int:
    return sum(len(text.encode(errors="replace")) for text in texts) // _BYTES_A_TOKEN + 1
