"""Hosted tools, which the model's provider runs on its own servers."""

from collections.abc import Iterable, Mapping
from typing import Any

import attrs

from rath._base.jsonvalue import freeze
from rath.errors import ConfigError, DataError
from rath.llm.messages import legal_name
from rath.tools.tool import Tool


class HostedTool:
    """A tool that the provider runs, defined in that provider's format. Pass it in `tools=`.

    OpenAI and Azure (on the Responses API), Anthropic and Gemini have such tools. With a provider
    that lacks this one, a run raises `ConfigError` before any request.

    Args:
        definition: The entry for the request's `tools`, such as `{"type": "code_interpreter",
            "container": {"type": "auto"}}`.
        name: The name to use in `tool_choice` and in errors. By default it comes from the
            definition.

    Raises:
        ConfigError: The definition is not a JSON object, or describes a function.
    """

    def __init__(self, definition: Mapping[str, Any], *, name: str | None = None) -> None:
        if not isinstance(definition, Mapping) or not definition:
            raise ConfigError("HostedTool takes a dict, such as {'type': 'code_interpreter'}.")
        try:
            self.definition: Mapping[str, Any] = freeze(definition)
        except DataError as error:
            raise ConfigError(f"HostedTool's definition is not JSON. {error}") from None
        if definition.get("type") in ("function", "custom") or "input_schema" in definition:
            raise ConfigError("A provider does not run functions. Use @rath.tool or rath.Tool.")
        labels = (definition.get(key) for key in ("name", "server_label", "type"))
        label = next(filter(None, labels), next(iter(definition)))
        self.name = name or legal_name(str(label))

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.name}>"  # The definition may hold a token.

    def as_tool(self) -> Tool:
        """The tool that an agent offers."""
        return hosted_tool(self.name, "", self.definition)


def hosted_tool(name: str, description: str, definition: Mapping[str, Any]) -> Tool:
    """Make a `Tool` that is sent to the provider as `definition`, and never runs locally."""

    async def not_a_function(**arguments: object) -> str:
        raise DataError(f"{name} is run by the server, and cannot be called as a function.")

    made = Tool(name, description, {"type": "object"}, not_a_function)
    made._spec = attrs.evolve(made._spec, hosted=definition)
    return made


class WebSearch(HostedTool):
    """The provider's own web search, on OpenAI, Azure, Anthropic and Gemini. Pass it in `tools=`.

    The answer's sources are in `session.citations`.

    Args:
        allowed_domains: Limits the search to these domains, such as `["python.org"]`. Gemini does
            not support it.

    Raises:
        ConfigError: `allowed_domains` is not a list of domains.
    """

    def __init__(self, *, allowed_domains: Iterable[str] | None = None) -> None:
        definition: dict[str, Any] = {"type": "web_search"}
        if allowed_domains is not None:
            many = isinstance(allowed_domains, Iterable) and not isinstance(allowed_domains, str)
            domains = list(allowed_domains) if many else []
            if not domains or not all(isinstance(d, str) and d and "://" not in d for d in domains):
                raise ConfigError(
                    "allowed_domains is a list such as ['python.org'], with no scheme."
                )
            definition["filters"] = {"allowed_domains": domains}
        super().__init__(definition)
