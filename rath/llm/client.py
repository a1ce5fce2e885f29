"""From a `Provider` to the client that serves it, with its retries, fallback and price."""

import asyncio
import dataclasses
import functools
import importlib
import os
import random
import re
import sys
import threading
import time
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable
from contextlib import AbstractAsyncContextManager, aclosing, nullcontext
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar, cast

import attrs

from rath._base.threads import in_thread
from rath.errors import ConfigError, ContextOverflowError, IncompleteError, ProviderError
from rath.events import Event, Retrying
from rath.llm import hosted
from rath.llm.history import with_text_results
from rath.llm.messages import ChatClient, RathLLMChatRequest, RathLLMChatResponse
from rath.llm.prices import FREE, cost_of
from rath.llm.provider import (
    AZURES_OWN,
    OPENAIS_OWN,
    Provider,
    as_provider,
    can_answer,
    choose_provider,
    public_url,
    url_of,
)
from rath.llm.usage import Price, Usage, counts_of, deferred, is_deferred

if TYPE_CHECKING:
    from rath.llm.limits import Pause

T = TypeVar("T")
Item = Event | RathLLMChatResponse
# The endpoints that have answered 429. While this is empty, requests skip rath.llm.limits.
pauses: dict[object, "Pause"] = {}
FIRST_WAIT, LONGEST_BACKOFF, LONGEST_WAIT = 0.25, 8.0, 60.0
_jitter = random.SystemRandom()  # The shared generator may have been seeded by the user.
UNSUPPORTED = re.compile("unsupported|not supported|unrecognized|unknown|not permitted", re.I)
_ATTACHMENT = re.compile(
    r"image|vision|multi.?modal|mmproj|pdf|document|\bfile|media.type|content.{0,30}string", re.I
)
CHAT_ONLY = ("stop", "seed", "frequency_penalty", "presence_penalty")
_known_repairs: set[tuple[object, object]] = set()  # Pairs of a model and a repair that it needed.


def closing(items: AsyncIterator[Item]) -> AbstractAsyncContextManager[AsyncIterator[Item]]:
    """Like `aclosing`, for a client's stream, which need not be a generator."""
    return aclosing(cast(Any, items)) if hasattr(items, "aclose") else nullcontext(items)


@attrs.frozen
class RetryClient:
    """Retries a request after a transient failure or a reply that was cut off."""

    client: ChatClient
    max_retries: int

    async def stream(self, request: RathLLMChatRequest) -> AsyncGenerator[Item, None]:
        """Stream the inner client's reply, and emit `Retrying` after each failed attempt."""
        for attempt in range(1, self.max_retries + 2):
            try:
                async with closing(self._attempt(request)) as items:
                    async for item in items:
                        yield item
                return
            except (ProviderError, IncompleteError) as error:
                jitter = 0.0
                if isinstance(error, ProviderError) and error.status == 429:
                    from rath.llm.limits import after_failure

                    jitter = after_failure(request.provider, error, attempt)
                if attempt > self.max_retries or (wait := _wait(error, attempt)) is None:
                    raise
                failure = error
            yield Retrying(attempt, failure)
            await asyncio.sleep(wait + jitter)

    def _attempt(self, request: RathLLMChatRequest) -> AsyncIterator[Item]:
        if not pauses and request.provider.rate_limit is None:
            return self.client.stream(request)
        from rath.llm.limits import limited

        return limited(self.client, request)


async def retried(ask: Callable[[], Awaitable[T]], max_retries: int) -> T:
    """Make a request that does not stream, with the same retry rules as `RetryClient`."""
    for attempt in range(1, max_retries + 1):
        try:
            return await ask()
        except ProviderError as error:
            if (wait := _wait(error, attempt)) is None:
                raise
        await asyncio.sleep(wait)
    return await ask()


def _wait(error: ProviderError | IncompleteError, attempt: int) -> float | None:
    """Return the seconds to wait before a retry, or `None` if there should be no retry."""
    if isinstance(error, IncompleteError):
        if error.reason != "cut":
            return None
    elif not error.transient:
        return None
    elif error.retry_after is not None:
        return error.retry_after if error.retry_after <= LONGEST_WAIT else None
    return backoff(attempt)


def backoff(attempt: int) -> float:
    """Return the seconds to wait after this attempt when the server gave no Retry-After."""
    longest = min(FIRST_WAIT * (1 << min(attempt - 1, 10)), LONGEST_BACKOFF)
    return longest * _jitter.uniform(0.75, 1)


@attrs.define
class Plan:
    """The next request to send, and the repairs to try if the server rejects it.

    Attributes:
        model: Identifies the server and the model. Repairs that worked are remembered under this
            key.
        repairs: Functions that take the error and return whether they changed the plan to avoid it.
            A repair must never make the same change twice.
        observers: Functions that are called with every item of the reply, to learn what the server
            accepts.
    """

    request: RathLLMChatRequest
    model: object
    repairs: list[Callable[[ProviderError], bool]] = attrs.Factory(list)
    observers: list[Callable[[Item], object]] = attrs.Factory(list)
    _tried: set[object] = attrs.Factory(set)

    def change(self, **fields: Any) -> None:
        """Replace fields of the request."""
        self.request = attrs.evolve(self.request, **fields)

    def knows(self, repair: object) -> bool:
        """Whether this model needs the named repair, as this request or an earlier one showed."""
        return repair in self._tried or (self.model, repair) in _known_repairs

    def tries(self, repair: object) -> bool:
        """Record an attempt at the named repair. Return `False` if it has been applied already.

        If the server then accepts the request, later requests apply the repair from the start.
        """
        if self.knows(repair):
            return False
        self._tried.add(repair)
        self.observers.append(lambda _: remember(_known_repairs, (self.model, repair)))
        return True


def remember(facts: set[T], fact: T) -> None:
    """Add to a set of facts learnt about servers. It starts afresh rather than grow without end."""
    if len(facts) > 1000:
        facts.clear()
    facts.add(fact)


def _drop_attachments(plan: Plan, error: ProviderError) -> bool:
    """Replace tools' images and files with notes if the model rejects them.

    Otherwise one attachment would break every later request in the conversation.
    """
    messages = plan.request.messages
    # llama.cpp's server refuses an image with a 500.
    lasting = error.status == 500 and UNSUPPORTED.search(str(error))
    if error.status not in (400, 404, 413, 415, 422) and not lasting:
        return False
    if not any(message.parts and message.role == "tool" for message in messages):
        return False
    if refused := error.status == 413 or bool(_ATTACHMENT.search(str(error))):
        plan.change(messages=with_text_results(messages))
    return refused


async def resending(
    plan: Plan, send: Callable[[RathLLMChatRequest], AsyncGenerator[Item, None]]
) -> AsyncGenerator[Item, None]:
    """Stream the reply. If the server refuses the request, repair it and send it again.

    That does not count as a retry, and never happens once the reply has begun.
    """
    started = False
    plan.repairs.insert(0, partial(_drop_attachments, plan))
    try:
        while True:
            try:
                async with aclosing(send(plan.request)) as items:
                    async for item in items:
                        started = True
                        for observe in plan.observers:
                            observe(item)
                        yield item
                return
            except ProviderError as error:
                final = started or isinstance(error, ContextOverflowError)
                if final or not any(repair(error) for repair in plan.repairs):
                    raise
            if plan.request.provider.rate_limit:
                from rath.llm.limits import count_resend

                await count_resend(plan.request.provider)
    finally:  # They refer to the plan, so only the cycle collector could free the request.
        plan.repairs.clear()
        plan.observers.clear()


@attrs.frozen
class FallbackClient:
    """Calls `second`, with the settings of `provider`, when `first` has run out of retries."""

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


# Two threads that import packages with shared, circular imports can each see half a module.
_importing = threading.Lock()


@functools.cache
def import_slow(module: str) -> Any:
    """Import a module that imports openai or litellm. It takes seconds: keep it off any loop."""
    with _importing:
        return importlib.import_module(module)


@attrs.define(eq=False)
class _Lazy:
    """A client that imports its backend module on first use, off the event loop."""

    module: str
    client: ChatClient | None = None

    async def stream(self, request: RathLLMChatRequest) -> AsyncGenerator[Item, None]:
        client = self.client = self.client or await in_thread(lambda: import_slow(self.module))
        async with closing(client.stream(request)) as items:
            async for item in items:
                yield item


_CHAT = _Lazy("rath.llm.openai.chat.client")
_RESPONSES = _Lazy("rath.llm.openai.responses.client")
_LITELLM = _Lazy("rath.llm.litellm.client")


class _Azure:
    """Uses the Responses API, or Chat Completions if the endpoint or deployment lacks it."""

    def stream(self, request: RathLLMChatRequest) -> AsyncIterator[Item]:
        provider = request.provider
        url = url_of(provider) + os.environ.get("AZURE_OPENAI_ENDPOINT", "")
        plan = Plan(request, (url, provider.model, *provider.extra))
        if any(tool.hosted for tool in request.tools or ()):
            return _RESPONSES.stream(request)

        def use_chat(error: ProviderError) -> bool:
            lacking = error.status in (404, 405, 501) and error.code != "DeploymentNotFound"
            refused = error.status == 400 and _NO_RESPONSES.search(str(error))
            return bool(lacking or refused) and plan.tries("chat")

        plan.repairs.append(use_chat)
        return resending(
            plan, lambda sent: (_CHAT if plan.knows("chat") else _RESPONSES).stream(sent)
        )


_AZURE = _Azure()
_NO_RESPONSES = re.compile(
    "api.version|operation.{0,30}(unsupported|not.?supported)|OperationNotSupported"
    "|(not supported|not enabled).{0,30}responses|responses.{0,30}(not supported|not enabled)"
    "|model (is )?not supported|unknown.parameter|in the responses api",
    re.I,
)


@attrs.frozen
class _CheckingHostedTools:
    """Rejects a hosted tool before any request if the provider or a fallback cannot run it."""

    client: ChatClient
    providers: tuple[Provider, ...]

    def stream(self, request: RathLLMChatRequest) -> AsyncIterator[Item]:
        if tools := [tool for tool in request.tools or () if tool.hosted]:
            for provider in self.providers:
                if (backend := _backend(provider)) is not provider.client:
                    hosted.check(
                        tools, provider.model or "", responses=backend in (_RESPONSES, _AZURE)
                    )
        return self.client.stream(request)


def client_for(provider: Provider) -> _CheckingHostedTools:
    """The provider's client, with its retries and its fallback. It opens no connection.

    Raises:
        ConfigError: The provider, or its fallback, names no client that rath can use.
    """
    client: ChatClient = RetryClient(_backend(provider), provider.max_retries)
    providers = [provider]
    if (fallback := as_provider(provider.fallback)) is not None:
        fallback = choose_provider(fallback, dataclasses.replace(provider, fallback=None))
        second = client_for(fallback)
        client = FallbackClient(client, second.client, fallback)
        providers += second.providers
    return _CheckingHostedTools(client, tuple(providers))


def on_openai_sdk(provider: Provider) -> bool:
    """Whether its requests go through the openai package."""
    if provider.client is not None:
        openai = sys.modules.get("openai")  # If it is not imported, there is no instance.
        kinds = tuple(getattr(openai, name, ()) for name in ("OpenAI", "AsyncOpenAI"))
        return isinstance(provider.client, kinds)
    vendor, slash, _ = (provider.model or "").partition("/")
    return not slash or vendor in ("openai", "azure")


def _on_sdk(provider: Provider) -> ChatClient:
    if provider.api:
        return _RESPONSES if provider.api == "responses" else _CHAT
    url = url_of(provider)
    azure = (provider.model or "").startswith("azure/") or bool(AZURES_OWN.match(url))
    if not azure and provider.client is not None:
        openai = sys.modules["openai"]
        azure = isinstance(provider.client, openai.AzureOpenAI | openai.AsyncAzureOpenAI)
    if azure:
        return _CHAT if any(getattr(provider, name) is not None for name in CHAT_ONLY) else _AZURE
    return _RESPONSES if not url or OPENAIS_OWN.match(url) else _CHAT


def _backend(provider: Provider) -> ChatClient:
    sdk = on_openai_sdk(provider)
    if provider.client is not None and not sdk:
        client: ChatClient = provider.client
        if isinstance(provider.client, type) or not callable(getattr(client, "stream", None)):
            raise ConfigError(
                "Provider's client must be a ChatClient (an instance with a stream(request) "
                f"method), or an OpenAI or AzureOpenAI instance. This {type(client).__name__} is "
                "neither."
            )
        return client
    if provider.model is None:
        raise ConfigError("The provider has no model. Write it like Provider('openai/gpt-5.2').")
    if sdk:
        return _on_sdk(provider)
    if provider.api == "responses":
        raise ConfigError(
            f"api='responses' is for openai/ and azure/ models, not {provider.model!r}. "
            "Use api='chat', or leave it out."
        )
    if provider.model.startswith("local/"):
        from rath.llm.local import LocalClient

        return LocalClient()
    return _LITELLM


def priced(response: RathLLMChatResponse, provider: Provider) -> RathLLMChatResponse:
    """Add the cost to a response, unless it already has one, as a fallback's response does."""
    usage = response.usage
    if is_deferred(usage) or usage.cost is not None:
        return response
    owed = partial(cost_of, usage, response.model, *_pricing(provider), time.time())
    return attrs.evolve(response, usage=deferred(counts_of(usage), owed))


def has_price(provider: Provider) -> bool:
    """Whether the price of its model is known before any request, and that of each fallback."""
    if cost_of(Usage(1, 1), None, *_pricing(provider), time.time()) is None:
        return False
    fallback = as_provider(provider.fallback)
    while fallback is not None and not can_answer(fallback):  # The same model, other settings.
        fallback = as_provider(fallback.fallback)
    return fallback is None or has_price(fallback)


def _pricing(provider: Provider) -> tuple[Price | None, str, str]:
    """Return what the price depends on, but no API key: a `Usage` keeps these values alive."""
    model = provider.model or ""
    free = FREE if model.startswith("local/") and provider.client is None else None
    on_openai = "/" not in model or model.startswith("openai/")
    url = url_of(provider) if on_openai else provider.base_url
    return provider.price or free, model, public_url(url) if url else ""
