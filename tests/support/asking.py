"""Asks a provider's client directly, without the loop."""

import pytest

from rath._base.threads import block
from rath.errors import ProviderError
from rath.llm import Provider, RathLLMChatRequest, RathLLMMessage
from rath.llm.client import client_for
from tests.support.chat_server import ChatServer

HI = (RathLLMMessage("user", "Hi"),)
OPENAI, LITELLM = "openai/m", "hosted_vllm/m"
# litellm has two more ways to a server: a vendor's own chunk parser, and the openai package.
TRANSLATED = ["openrouter/m", "custom_openai/m"]


async def astream(provider, messages=HI, **request):
    request = RathLLMChatRequest(messages, provider=provider, **request)
    return [item async for item in client_for(provider).stream(request)]


def stream(provider, messages=HI, **request):
    """The events, and last the response."""
    return block(lambda: astream(provider, messages, **request))


def answer(model, *replies, **settings):
    """The response that the client makes of a server's replies."""
    with ChatServer(*replies) as server:
        return stream(Provider(model, base_url=server.url, **{"max_retries": 0} | settings))[-1]


def assert_a_timeout_hangs_up(server, ask):
    """`ask(timeout)` makes a request to a server whose every reply stalls."""
    for timeout in (0.15, 1.5, 15):  # On a busy machine, a short one ends before the request comes.
        with pytest.raises(ProviderError, match="timed out"):
            ask(timeout)
        if server.stalled.is_set():
            break
    assert server.hung_up.wait(20)
