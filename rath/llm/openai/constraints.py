"""For a request with `choices`: a grammar and log probabilities, where the server has them."""

import dataclasses
import json
import re
from typing import Any

import attrs

from rath.errors import ProviderError
from rath.llm.client import Item, Plan, remember
from rath.llm.messages import RathLLMChatRequest, RathLLMChatResponse
from rath.llm.provider import OPENAIS_OWN, Provider, url_of

_NAMED = re.compile("grammar|logprobs|structured.outputs", re.IGNORECASE)
_llama_cpp: set[object] = set()
_refusing: set[object] = set()


def saw_llama_cpp(provider: Provider) -> None:
    """Record that a reply came from llama.cpp, which the `Provider` alone does not reveal."""
    remember(_llama_cpp, (url_of(provider), provider.model))


def constrain(plan: Plan, api: str | None) -> None:
    """Add the constraints that the server is known to take, and drop them if it refuses them.

    `api` is `"chat"` or `"responses"` on the openai package, and otherwise `None`.
    """
    provider, dropped = plan.request.provider, False
    if not (constraints := _constraints(plan.request, api)):
        return

    def drop(error: ProviderError) -> bool:
        nonlocal dropped
        if dropped or not (error.status in (400, 403, 422) or _NAMED.search(str(error))):
            return False
        plan.request, dropped = attrs.evolve(plan.request, provider=provider), True
        return True

    def learn(item: Item) -> None:
        said = item.primary_choice.message if isinstance(item, RathLLMChatResponse) else None
        # If the request succeeds without the constraints, they caused the rejection. If the reply
        # is all reasoning, they were applied to the thinking. Either way, stop sending them.
        if dropped or (said and said.reasoning and not said.content):
            remember(_refusing, (url_of(provider), provider.model))

    constrained = dataclasses.replace(provider, extra={**provider.extra, **constraints})
    plan.request = attrs.evolve(plan.request, provider=constrained)
    plan.repairs.append(drop)
    plan.observers.append(learn)


def _constraints(request: RathLLMChatRequest, api: str | None) -> dict[str, Any]:
    provider = request.provider
    url, model = url_of(provider), provider.model or ""
    if (url, provider.model) in _refusing:
        return {}
    # To llama.cpp, no `top_logprobs` means 20, and 0 turns them off.
    scores = {} if "logprobs" in provider.extra else {"logprobs": True, "top_logprobs": 1}
    if model.startswith("hosted_vllm/") and api is None:
        return {"structured_outputs": {"choice": request.choices}, **scores}
    if api == "chat" and (url, provider.model) in _llama_cpp:
        return {"grammar": f"root ::= {' | '.join(map(json.dumps, request.choices))}", **scores}
    official = model.startswith("azure/") or not url or OPENAIS_OWN.match(url)
    if not (api and official) or provider.reasoning_effort not in (None, "none"):
        return {}
    if api == "responses" and scores:
        return {"include": [*provider.extra.get("include", ()), "message.output_text.logprobs"]}
    return scores
