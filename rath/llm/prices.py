"""The cost of a response: by the provider's own price, or by the list in genai-prices."""

from datetime import UTC, datetime
from decimal import Decimal
from functools import lru_cache
from typing import Any

from rath.llm.usage import Price, Usage

FREE = Price(0, 0)


def cost_of(
    usage: Usage, served: str | None, price: Price | None, model: str, url: str, when: float
) -> float | None:
    """In US dollars, or `None` if it is not known. `served` is the model that the server named."""
    if usage.input_tokens is None or usage.output_tokens is None:
        return 0.0 if price == FREE else None
    cached = min(usage.cached_tokens or 0, usage.input_tokens)
    written = min(usage.cache_write_tokens or 0, usage.input_tokens - cached)
    listed = None if price else _listed(served, model, url, int(when // 60))
    if isinstance(listed, Price):
        price = listed
    if price is not None:
        cost = (usage.input_tokens - cached - written) * price.input
        cost += cached * (price.input if price.cached is None else price.cached)
        cost += written * (price.input if price.cache_write is None else price.cache_write)
        return (cost + usage.output_tokens * price.output) / 1e6
    if listed is None:
        return None

    import genai_prices

    counts = genai_prices.Usage(
        input_tokens=usage.input_tokens,
        output_tokens=usage.output_tokens,
        cache_read_tokens=cached,
        cache_write_tokens=written,
        output_reasoning_tokens=min(usage.reasoning_tokens or 0, usage.output_tokens),
    )
    return float(listed.calc_price(counts)["total_price"])


@lru_cache(256)
def _listed(served: str | None, model: str, url: str, minute: int) -> Any:
    """The list's prices for a model in this minute, or `None`.

    Flat per-token rates are returned as a `Price`, so that `cost_of` can do the arithmetic itself.
    genai-prices would add a quarter to rath's own time for each request of a durable run.
    """
    import genai_prices

    vendor, asked = model.split("/", 1) if "/" in model else ("openai", model)
    # With the provider "litellm", genai-prices infers the vendor from the model's name.
    sellers = [{"provider_api_url": url}] if url else []
    sellers += [{"provider_id": vendor}] if model else []
    sellers += [{"provider_id": "litellm"}] if url or vendor == "openai" else []
    at = datetime.fromtimestamp(minute * 60, UTC)
    for name in filter(None, (served, asked)):
        for seller in sellers:
            try:
                found = genai_prices.calc_price(
                    genai_prices.Usage(), name, genai_request_timestamp=at, **seller
                )  # type: ignore[call-overload]
            except LookupError:
                continue
            return _flat(found.model_price) or found.model_price
    return None


def _flat(listed: Any) -> Price | None:
    """Convert listed prices to a `Price`. Return `None` if they have tiers or other fees."""
    rates = [listed.input_mtok, listed.output_mtok, listed.cache_read_mtok, listed.cache_write_mtok]
    plain = all(isinstance(rate, Decimal | None) for rate in rates) and None not in rates[:2]
    if not plain or listed.requests_kcount or listed.output_reasoning_mtok is not None:
        return None
    input, output, cached, written = (None if rate is None else float(rate) for rate in rates)
    return Price(input or 0, output or 0, cached=cached, cache_write=written)
