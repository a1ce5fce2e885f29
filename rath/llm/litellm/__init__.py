"""The backend for every vendor that litellm serves. Importing it takes seconds."""

import importlib
import os
import warnings
from typing import Any

# Without these, importing litellm downloads two lists, and loads any .env file that it finds.
os.environ.setdefault("LITELLM_LOCAL_MODEL_COST_MAP", "True")
os.environ.setdefault("LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS", "True")
os.environ.setdefault("LITELLM_MODE", "PRODUCTION")
# Past 500 requests to a host, or 1,000 in all, the rest would wait unseen. Here 0 would mean 100.
os.environ.setdefault("AIOHTTP_CONNECTOR_LIMIT", "1000000")
os.environ.setdefault("AIOHTTP_CONNECTOR_LIMIT_PER_HOST", "1000000")
litellm: Any = importlib.import_module("litellm")
litellm.suppress_debug_info = True  # Or it prints to stdout with every error.
# Its types are built on first use, which draws a warning from pydantic.
warnings.filterwarnings("ignore", "Items? .* on TypedDict class .*`ReadOnly`")


def translated(model: str, **settings: Any) -> dict[str, Any]:
    """What litellm would send the vendor for these settings: nothing, if it refuses them."""
    vendor, _, name = model.partition("/")
    try:
        return dict(litellm.get_optional_params(name, custom_llm_provider=vendor, **settings))
    except Exception:  # The request itself will say what is wrong, if anything is.
        return {}
