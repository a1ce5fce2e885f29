"""`provider_into_chat_request`: building a request from messages, tools and a provider."""

from collections.abc import Callable, Iterable
from typing import Any

from rath.engine.request import build_request
from rath.errors import ConfigError
from rath.llm.messages import RathLLMChatRequest, RathLLMMessage, ToolSpec
from rath.llm.provider import Provider, ToolChoice, as_provider
from rath.tools.collect import Toolset, collect_tools
from rath.tools.tool import Tool


def provider_into_chat_request(
    messages: Iterable[RathLLMMessage],
    tools: Iterable[ToolSpec | Tool | Callable[..., Any]] | None,
    prefs: Provider | str | None,
    *,
    default_tool_choice: ToolChoice | None,
) -> RathLLMChatRequest:
    """Build a request with the settings of `prefs`. Its `tools` is `None` if there are none.

    `default_tool_choice` applies unless `prefs` has a `tool_choice`.
    """
    specs = [t if isinstance(t, ToolSpec) else _spec(t) for t in tools or ()]
    return build_request(messages, specs, as_provider(prefs) or Provider(), default_tool_choice)


def _spec(item: object) -> ToolSpec:
    if isinstance(tool := collect_tools([item])[0], Toolset):
        raise ConfigError(f"A request takes the tools of {tool!r}. Pass what its tools() gives.")
    return tool._spec
