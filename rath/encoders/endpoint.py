"""Sentences as vectors, from a provider's embeddings endpoint."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import attrs

from rath._base.threads import block
from rath.encoders.onnx import clipped, is_clipped
from rath.errors import ConfigError, ProviderError
from rath.llm.client import import_slow, on_openai_sdk, retried
from rath.llm.limits import limited_call
from rath.llm.provider import Provider

_BATCH = 96  # The most that Cohere takes. The others take more.


@attrs.frozen
class EndpointEncoder:
    """An `Encoder` that sends each text's first 4,096 characters to a provider."""

    provider: Provider

    def __attrs_post_init__(self) -> None:
        provider = self.provider
        foreign = provider.client is not None and not on_openai_sdk(provider)
        if provider.model is None or provider.model.startswith("local/") or foreign:
            raise ConfigError(
                "An encoder's Provider needs a served model, like 'openai/text-embedding-3-small', "
                "and no client but OpenAI's. For a local model, pass its id or folder as a string."
            )
        if provider.fallback is not None:
            raise ConfigError(
                "An encoder's Provider cannot have a fallback: two models' vectors do not compare."
            )

    def cuts(self, text: str) -> bool:
        """Whether the text is too long to be sent whole."""
        return is_clipped(text)

    def embed(self, texts: Sequence[str]) -> list[list[float]]:
        """A vector for each text, or a `ProviderError`."""
        module = "openai.json_requests" if on_openai_sdk(self.provider) else "litellm.client"
        ask = import_slow(f"rath.llm.{module}").embeddings  # Now, and not on the event loop.
        cut = [clipped(text) for text in texts]

        async def in_batches() -> list[list[float]]:
            rows: list[list[float]] = []
            while batch := cut[len(rows) : len(rows) + _BATCH]:
                once = partial(
                    limited_call, self.provider, batch, partial(ask, self.provider, batch)
                )
                reply = await retried(once, self.provider.max_retries)
                rows += _rows(reply, len(batch), self.provider)
            return rows

        return block(in_batches)


def _rows(reply: Any, count: int, provider: Provider) -> list[list[float]]:
    try:
        # Some servers leave the index out, or give 0 for all. The sort then keeps their order.
        items = sorted(reply["data"], key=lambda item: item.get("index") or 0)
        rows = [[float(n) for n in item["embedding"]] for item in items]
    except (AttributeError, LookupError, TypeError, ValueError, OverflowError):
        rows = []
    if len(rows) != count or not all(rows):
        raise ProviderError(
            f"{provider.model!r} answered 200, but not with a vector for each of {count} texts. "
            "Check that it is an embedding model, and the base_url.",
            status=200,
        )
    return rows
