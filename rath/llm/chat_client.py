"""The client for Chat Completions, through the openai package."""

from collections.abc import AsyncGenerator
from contextlib import aclosing

from rath.llm.adapt import adapting
from rath.llm.chat_body import read_body
from rath.llm.chat_wire import request_body
from rath.llm.messages import RathLLMChatRequest
from rath.llm.openai_sdk import endpoint_of, post
from rath.llm.retry import Item

_PATH = "/chat/completions"


def stream(request: RathLLMChatRequest) -> AsyncGenerator[Item, None]:
    """Make one attempt, as `ChatClient.stream` describes."""
    endpoint = endpoint_of(request.provider)
    failures = endpoint.failures(request.provider, _PATH)

    async def send(request: RathLLMChatRequest, limit_name: str) -> AsyncGenerator[Item, None]:
        body = request_body(request, endpoint.model, limit_name)
        async with (
            post(endpoint, _PATH, body, failures) as pieces,
            aclosing(read_body(pieces, failures)) as items,
        ):
            async for item in items:
                yield item

    name = "max_completion_tokens" if endpoint.official else "max_tokens"
    return adapting(send, request, (failures.where, endpoint.model), name)
