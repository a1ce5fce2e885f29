"""From a `Provider` to the client that serves it."""

import dataclasses
import functools
import gc
import importlib
import sys
import threading
from collections.abc import AsyncGenerator, AsyncIterator, Iterator
from contextlib import contextmanager
from typing import Any

import attrs

from rath._base.threads import in_thread
from rath.errors import ConfigError
from rath.llm.aids import OPENAIS_OWN, AidedClient
from rath.llm.messages import ChatClient, RathLLMChatRequest
from rath.llm.provider import Provider, as_provider, choose_provider, url_of
from rath.llm.retry import FallbackClient, Item, RetryClient, closing

# Two threads that import packages with shared, circular imports can each see half a module.
_importing = threading.Lock()


@contextmanager
def _without_collections() -> Iterator[None]:
    """An import makes many objects that live for ever. Scanning them is a tenth of its time."""
    ours = gc.isenabled() and not gc.get_freeze_count()  # Or else the program tunes it itself.
    if ours:
        gc.disable()
    try:
        yield
    finally:
        if ours:
            gc.freeze()
            gc.unfreeze()  # Together these move everything to the oldest generation.
            gc.enable()


@functools.cache
def import_slow(module: str) -> Any:
    """Import a module that imports openai or litellm. It takes seconds: keep it off any loop."""
    with _importing, _without_collections():
        return importlib.import_module(module)


@attrs.define
class _Lazy:
    """The client that is a module's `stream`. It is imported on first use, off the event loop."""

    module: str
    client: ChatClient | None = None

    async def stream(self, request: RathLLMChatRequest) -> AsyncGenerator[Item, None]:
        client = self.client = self.client or await in_thread(lambda: import_slow(self.module))
        async with closing(client.stream(request)) as items:
            async for item in items:
                yield item


_CHAT = _Lazy("rath.llm.chat_client")
_RESPONSES = _Lazy("rath.llm.responses_client")
_LITELLM = _Lazy("rath.llm.litellm_client")


@attrs.frozen
class _WithoutHostedTools:
    """Refuses a hosted tool before any request, also if only a fallback could not run it."""

    client: ChatClient
    model: str | None

    def stream(self, request: RathLLMChatRequest) -> AsyncIterator[Item]:
        for tool in request.tools or ():
            if tool.hosted:
                raise ConfigError(
                    f"The tool {tool.name!r} is hosted, and {self.model!r} cannot run it: that "
                    "takes OpenAI or Azure with api='responses', in each fallback too. On any "
                    "provider, use rath.FileSearch(folder)."
                )
        return self.client.stream(request)


def client_for(provider: Provider) -> ChatClient:
    """The provider's client, with its retries and its fallback. It opens no connection.

    Raises:
        ConfigError: The provider, or its fallback, names no client that rath can use.
    """
    client = bare = _bare(provider)
    if isinstance(bare, _Lazy):
        api = "chat" if bare is _CHAT else "responses" if bare is _RESPONSES else None
        client = AidedClient(bare, api)
    if provider.max_retries:
        client = RetryClient(client, provider.max_retries)
    if (fallback := as_provider(provider.fallback)) is not None:
        fallback = choose_provider(fallback, dataclasses.replace(provider, fallback=None))
        second = client_for(fallback)
        client = FallbackClient(client, second, fallback)
        if isinstance(second, _WithoutHostedTools):
            return _WithoutHostedTools(client, second.model)
    if bare is _RESPONSES or bare is provider.client:
        return client
    return _WithoutHostedTools(client, provider.model)


def on_openai_sdk(provider: Provider) -> bool:
    """Whether its requests go through the openai package."""
    if provider.client is not None:
        openai = sys.modules.get("openai")  # Whoever has an instance has imported it.
        kinds = tuple(getattr(openai, name, ()) for name in ("OpenAI", "AsyncOpenAI"))
        return isinstance(provider.client, kinds)
    vendor, slash, _ = (provider.model or "").partition("/")
    return not slash or vendor in ("openai", "azure")


def _default_api(provider: Provider) -> str:
    if provider.client is None and (provider.model or "").startswith("azure/"):
        return "chat"
    url = url_of(provider)
    return "responses" if not url or OPENAIS_OWN.match(url) else "chat"


def _bare(provider: Provider) -> ChatClient:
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
        return _RESPONSES if (provider.api or _default_api(provider)) == "responses" else _CHAT
    if provider.api == "responses":
        raise ConfigError(
            f"api='responses' is for openai/ and azure/ models, not {provider.model!r}. "
            "Use api='chat', or leave it out."
        )
    if provider.model.startswith("local/"):
        from rath.llm.local import LocalClient

        return LocalClient()
    return _LITELLM
