"""The client for the Responses API, through the openai package."""

from collections.abc import AsyncGenerator
from contextlib import aclosing

from rath.errors import ProviderError
from rath.llm.chat_body import read_body
from rath.llm.messages import RathLLMChatRequest
from rath.llm.openai_sdk import endpoint_of, post
from rath.llm.responses_chain import Chain
from rath.llm.responses_events import ResponseAssembler
from rath.llm.responses_wire import request_body
from rath.llm.retry import Item

_PATH = "/responses"


async def stream(request: RathLLMChatRequest) -> AsyncGenerator[Item, None]:
    """Make one attempt. If the server has lost what it held, send that again."""
    endpoint = endpoint_of(request.provider, chat=False)
    failures = endpoint.failures(request.provider, _PATH)
    chain, started = Chain(request, failures.where), False
    while True:  # Each way to recover works only once.
        body = request_body(request, endpoint.model, chain)
        assembler = ResponseAssembler(failures, chain, endpoint.model)
        try:
            async with (
                post(endpoint, _PATH, body, failures) as pieces,
                aclosing(read_body(pieces, failures, assembler)) as items,
            ):
                async for item in items:
                    started = True
                    yield item
            return
        except ProviderError as error:
            if started or not chain.recover(error):
                raise
