"""Turning what was passed as `tools=` into tools."""

import inspect
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from rath._base.threads import together
from rath.errors import ConfigError
from rath.tools.mcp import MCP
from rath.tools.tool import FunctionTool, Tool, tool

Collected = Tool | MCP


def collect_tools(items: Iterable[Any] | None) -> tuple[Collected, ...]:
    """Tools from a collection of tools, callables and objects that have `as_tool()`.

    An MCP server stays as it is, unconnected, until `expand_tools`.

    Raises:
        ConfigError: It is not a collection, an item cannot be a tool, or two have one name.
    """
    if items is None:
        return ()
    if not isinstance(items, Iterable) or isinstance(items, str | bytes | Mapping):
        raise ConfigError(
            f"tools= takes a list of tools, not a {type(items).__name__}. Write tools=[...]."
        )
    tools: dict[str, Collected] = {}
    for item in map(_as_tool, items):
        name = f"{item!r} {len(tools)}" if isinstance(item, MCP) else item._spec.name
        if name in tools:
            raise ConfigError(
                f"Two tools are named '{name}'. Remove one, or rename it: "
                "rath.tool(fn, name=...) or as_tool(name=...)."
            )
        tools[name] = item
    if isinstance(items, set | frozenset):  # A prompt must not change from process to process.
        return tuple(tools[name] for name in sorted(tools))
    return tuple(tools.values())


async def expand_tools(items: Sequence[Collected]) -> tuple[Tool, ...]:
    """What `collect_tools` gave, with each MCP server's tools in its place.

    Raises:
        ConfigError: A server cannot be reached, or two tools have one name.
    """
    if not (servers := [item for item in items if isinstance(item, MCP)]):
        return tuple(item for item in items if isinstance(item, Tool))
    listed = iter(await together(server.atools() for server in servers))
    found: dict[str, tuple[Tool, Collected]] = {}
    for item in items:
        for one in next(listed) if isinstance(item, MCP) else [item]:
            if one.name in found:
                raise ConfigError(
                    f"Two tools are named '{one.name}', from {found[one.name][1]!r} and {item!r}. "
                    "Give rath.MCP a prefix=, or leave one out with include=."
                )
            found[one.name] = one, item
    return tuple(one for one, _ in found.values())


def _as_tool(item: Any) -> Collected:
    if isinstance(item, Collected):
        return item
    if inspect.ismethod(item) and isinstance(item.__func__, FunctionTool):
        return item.__func__.__get__(item.__self__)  # `@classmethod` over `@tool`
    if hasattr(item, "as_tool") and not isinstance(item, type):
        if not isinstance(made := item.as_tool(), Tool):
            raise ConfigError(f"{type(item).__name__}.as_tool() must return a rath.Tool.")
        return made
    return tool(item)
