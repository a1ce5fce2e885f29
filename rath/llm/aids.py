"""For a request with `choices`: a constraint and log probabilities, where the server has them."""

import dataclasses
import json
import re
from collections.abc import AsyncGenerator, AsyncIterator
from typing import Any

import attrs

from rath.errors import ContextOverflowError, ProviderError
from rath.llm.messages import ChatClient, RathLLMChatRequest, RathLLMChatResponse
from rath.llm.provider import Provider, url_of
from rath.llm.retry import Item, closing

OPENAIS_OWN = re.compile(r"https://([\w-]+\.)*api\.openai\.com(:443)?(/|$)", re.IGNORECASE)
_NAMED = re.compile("grammar|logprobs|structured.outputs", re.IGNORECASE)
_llama_cpp: set[object] = set()
_refusing: set[object] = set()


def _remember(servers: set[object], provider: Provider) -> None:
    if len(servers) > 1000:
        servers.clear()
    servers.add((url_of(provider), provider.model))


def saw_llama_cpp(provider: Provider) -> None:
    """Note that a reply gave the server away, since nothing in a `Provider` does."""
    _remember(_llama_cpp, provider)


@attrs.frozen
class AidedClient:
    """Adds the aids that the server is known to take. It sits below retries: a refusal is none.

    Attributes:
        api: `"chat"` or `"responses"` on the openai package, and otherwise `None`.
    """

    client: ChatClient
    api: str | None

    def stream(self, request: RathLLMChatRequest) -> AsyncIterator[Item]:
        """The inner client's stream."""
        aids = self._aids(request) if request.choices else None
        return self._aided(request, aids) if aids else self.client.stream(request)

    def _aids(self, request: RathLLMChatRequest) -> dict[str, Any]:
        provider = request.provider
        url, model = url_of(provider), provider.model or ""
        if (url, provider.model) in _refusing:
            return {}
        # To llama.cpp, no `top_logprobs` means 20, and 0 turns them off.
        scores = {} if "logprobs" in provider.extra else {"logprobs": True, "top_logprobs": 1}
        if model.startswith("hosted_vllm/") and self.api is None:
            return {"structured_outputs": {"choice": request.choices}, **scores}
        if self.api == "chat" and (url, provider.model) in _llama_cpp:
            return {"grammar": f"root ::= {' | '.join(map(json.dumps, request.choices))}", **scores}
        official = model.startswith("azure/") or not url or OPENAIS_OWN.match(url)
        if not (self.api and official) or provider.reasoning_effort not in (None, "none"):
            return {}
        if self.api == "responses" and scores:
            return {"include": [*provider.extra.get("include", ()), "message.output_text.logprobs"]}
        return scores

    async def _aided(
        self, request: RathLLMChatRequest, aids: dict[str, Any]
    ) -> AsyncGenerator[Item, None]:
        provider, started = request.provider, False
        aided = dataclasses.replace(provider, extra={**provider.extra, **aids})
        try:
            async with closing(self.client.stream(attrs.evolve(request, provider=aided))) as items:
                async for item in items:
                    started = True
                    if isinstance(item, RathLLMChatResponse):
                        said = item.primary_choice.message
                        if said.reasoning and not said.content:  # It constrained the thinking.
                            _remember(_refusing, provider)
                    yield item
            return
        except ProviderError as error:
            refused = error.status in (400, 403, 422) or _NAMED.search(str(error))
            if started or not refused or isinstance(error, ContextOverflowError):
                raise
        async with closing(self.client.stream(request)) as items:
            async for item in items:
                _remember(_refusing, provider)  # Only now is it sure that the aids were the cause.
                yield item
