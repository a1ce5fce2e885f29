"""The cost of a response: by the provider's own price, or by the list in genai-prices."""

from datetime import UTC, datetime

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
    if price is not None:
        cost = (usage.input_tokens - cached - written) * price.input
        cost += cached * (price.input if price.cached is None else price.cached)
        cost += written * (price.input if price.cache_write is None else price.cache_write)
        return (cost + usage.output_tokens * price.output) / 1e6

    import genai_prices

    counts = genai_prices.Usage(
        input_tokens=usage.input_tokens,
        output_tokens=usage.output_tokens,
        cache_read_tokens=cached,
        cache_write_tokens=written,
        output_reasoning_tokens=min(usage.reasoning_tokens or 0, usage.output_tokens),
    )
    vendor, asked = model.split("/", 1) if "/" in model else ("openai", model)
    # As a seller, "litellm" means the maker that the model's name gives away.
    sellers = [{"provider_api_url": url}] if url else []
    sellers += [{"provider_id": vendor}] if model else []
    sellers += [{"provider_id": "litellm"}] if url or vendor == "openai" else []
    at = datetime.fromtimestamp(when, UTC)
    for name in filter(None, (served, asked)):
        for seller in sellers:
            try:
                found = genai_prices.calc_price(counts, name, genai_request_timestamp=at, **seller)  # type: ignore[call-overload]
            except LookupError:
                continue
            return float(found.total_price)
    return None
