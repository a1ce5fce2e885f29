"""Clients that try again: with the same model, or with another."""

import asyncio
import random
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from typing import TypeVar

import attrs

from rath.errors import IncompleteError, ProviderError
from rath.events import Event, Retrying
from rath.llm.messages import ChatClient, RathLLMChatRequest, RathLLMChatResponse
from rath.llm.prices import priced
from rath.llm.provider import Provider

T = TypeVar("T")
Item = Event | RathLLMChatResponse
FIRST_WAIT, LONGEST_BACKOFF, LONGEST_WAIT = 0.25, 8.0, 60.0
_jitter = random.SystemRandom()  # The shared generator may have been seeded by the user.


@asynccontextmanager
async def closing(items: AsyncIterator[Item]) -> AsyncIterator[AsyncIterator[Item]]:
    """Like `aclosing`, for a client's stream, which need not be a generator."""
    try:
        yield items
    finally:
        if close := getattr(items, "aclose", None):
            await close()


@attrs.frozen
class RetryClient:
    """Repeats a request that failed for a passing reason, or whose reply was cut."""

    client: ChatClient
    max_retries: int

    async def stream(self, request: RathLLMChatRequest) -> AsyncGenerator[Item, None]:
        """The inner client's stream, with a `Retrying` after each attempt that is void."""
        for attempt in range(1, self.max_retries + 2):
            try:
                async with closing(self.client.stream(request)) as items:
                    async for item in items:
                        yield item
                return
            except (ProviderError, IncompleteError) as error:
                if attempt > self.max_retries or (wait := _wait(error, attempt)) is None:
                    raise
                failure = error
            yield Retrying(attempt, failure)
            await asyncio.sleep(wait)


async def retried(ask: Callable[[], Awaitable[T]], max_retries: int) -> T:
    """The result of a request that is no stream, repeated as `RetryClient` would repeat it."""
    for attempt in range(1, max_retries + 1):
        try:
            return await ask()
        except ProviderError as error:
            if (wait := _wait(error, attempt)) is None:
                raise
        await asyncio.sleep(wait)
    return await ask()


def _wait(error: ProviderError | IncompleteError, attempt: int) -> float | None:
    """The seconds until the next try, or `None` if there should be none."""
    if isinstance(error, IncompleteError):
        if error.reason != "cut":
            return None
    elif not error.transient:
        return None
    elif error.retry_after is not None:
        return error.retry_after if error.retry_after <= LONGEST_WAIT else None
    backoff = min(FIRST_WAIT * (1 << min(attempt - 1, 10)), LONGEST_BACKOFF)
    return backoff * _jitter.uniform(0.75, 1)


@attrs.frozen
class FallbackClient:
    """Asks `second`, with the settings of `provider`, once `first` has failed for good."""

    first: ChatClient
    second: ChatClient
    provider: Provider

    async def stream(self, request: RathLLMChatRequest) -> AsyncGenerator[Item, None]:
        """The stream of either client. Attempts are counted across both."""
        failed = 0
        try:
            async with closing(self.first.stream(request)) as items:
                async for item in items:
                    failed += isinstance(item, Retrying)
                    yield item
            return
        except (ProviderError, IncompleteError) as error:
            if isinstance(error, IncompleteError) and error.reason != "cut":
                raise
            failure = error
        failed += 1
        yield Retrying(failed, failure)
        request = attrs.evolve(request, provider=self.provider)
        try:
            async with closing(self.second.stream(request)) as items:
                async for item in items:
                    if isinstance(item, Retrying):
                        item = attrs.evolve(item, attempt=failed + item.attempt)
                    elif isinstance(item, RathLLMChatResponse):
                        item = priced(item, self.provider)
                    yield item
        except Exception as error:
            error.add_note(f"This was the fallback. The provider before it failed with: {failure}")
            raise
