"""Hosted tools: which providers support them, and each vendor's format for them."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from rath.errors import ConfigError
from rath.llm.messages import ToolSpec

MAX_VECTOR_STORES = 2
_HOSTS = {
    "openai": "OpenAI or Azure with api='responses'",
    "anthropic": "an anthropic/ model",
    "gemini": "a gemini/ model",
}


def kind_of(tool: ToolSpec) -> str:
    """The `type` in a hosted tool's definition. Gemini's have none."""
    return str((tool.hosted or {}).get("type", ""))


def host_of(model: str) -> str | None:
    """Return the hosted-tool format of a litellm model: `"anthropic"`, `"gemini"` or `None`."""
    vendor, _, name = model.lower().partition("/")
    if vendor == "anthropic" or (vendor in ("vertex_ai", "azure_ai") and "claude" in name):
        return "anthropic"
    return "gemini" if vendor == "gemini" or (vendor == "vertex_ai" and "gemini" in name) else None


def definition(tool: ToolSpec, host: str | None) -> Mapping[str, Any] | None:
    """A hosted tool as this host writes it, or `None` if the host lacks it.

    A web search in OpenAI's form is translated. Any other tool belongs to one vendor.
    """
    given, kind = tool.hosted or {}, kind_of(tool)
    if kind == "web_search" and given.keys() <= {"type", "filters"}:
        filters = given.get("filters", {})
        if host == "anthropic":
            return {"type": "web_search_20250305", "name": "web_search", **filters}
        if host == "gemini" and not filters:
            return {"googleSearch": {}}
    # Anthropic's tool types end in a date.
    owner = "anthropic" if re.search(r"_\d{8}$|_toolset$", kind) else "openai" if kind else "gemini"
    return given if owner == host else None


def check(tools: Sequence[ToolSpec], model: str, *, responses: bool) -> None:
    """Raise `ConfigError` unless `model` can run all of these hosted tools."""
    for tool in tools:
        if definition(tool, "openai" if responses else host_of(model)) is None:
            able = ", or ".join(words for host, words in _HOSTS.items() if definition(tool, host))
            local = " On any provider, use rath.FileSearch(folder)."
            raise ConfigError(
                f"The tool {tool.name!r} is hosted, and {model!r} cannot run it: that takes "
                f"{able}, in each fallback too.{local if kind_of(tool) == 'file_search' else ''}"
            )
    searches = [tool for tool in tools if kind_of(tool) == "file_search"]
    if len(searches) > 1:
        raise ConfigError(
            f"{searches[0].name!r} and {searches[1].name!r} are both hosted, and the model "
            "cannot tell them apart. Give all the vector_store_ids to one FileSearch."
        )
    for search in searches:
        if (count := len((search.hosted or {}).get("vector_store_ids", ()))) > MAX_VECTOR_STORES:
            raise ConfigError(
                f"{search.name!r} has {count} vector stores, and a hosted search takes at most "
                f"{MAX_VECTOR_STORES}. Put the files in one store: FileSearch.upload takes "
                "vector_store_id=."
            )
