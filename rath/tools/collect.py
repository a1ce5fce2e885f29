"""What can be passed as `tools=`, and how it becomes tools."""

import inspect
import json
import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Protocol, TypeAlias

from rath._base.jsonvalue import loads, too_deep
from rath._base.threads import block, call_user_function, together
from rath.errors import ConfigError, DataError
from rath.llm.parts import ToolCall
from rath.tools.context import Context
from rath.tools.result import ToolFailure
from rath.tools.static_types import Deps, PlainCallable, SomeFunction, UsesDeps
from rath.tools.tool import FunctionTool, Needs, Tool, tool

_DISPATCH = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "description": "The tool's name."},
        # A string, because Gemini's schemas cannot say that an object may have any properties.
        "arguments": {
            "type": "string",
            "description": 'A JSON object that fits the tool\'s schema, such as {"id": 7}.',
        },
    },
    "required": ["name"],
    "additionalProperties": False,
}


class Toolset(ABC):
    """A group of tools that is passed as one item of `tools=`. Subclasses implement `atools`."""

    @abstractmethod
    async def atools(self) -> Sequence[Tool]:
        """Return the tools. It is called each time an agent starts, so cache any slow work."""

    def tools(self) -> Sequence[Tool]:
        """The blocking form of `atools`."""
        return block(self.atools)


class Dispatcher(Tool):
    """A tool through which the model calls other tools, whose schemas stay out of the request.

    The model passes it a `name` and `arguments`, and the run treats that as a call of the named
    tool. Approvals, tool options, middleware, events and the journal all see the real name and
    arguments. Only the model's own message in the session names the dispatcher.

    Args:
        name: The dispatcher's name, as the model sees it.
        description: Tells the model where to find the other tools' names and schemas.
        tools: The tools that can be called through it. The model may also call them directly by
            name.

    Attributes:
        targets: Those tools, by name.

    Raises:
        ConfigError: Two tools have the same name, or one is a hosted tool, a toolset or a
            dispatcher.
    """

    def __init__(self, name: str, description: str, tools: Iterable[Any]) -> None:
        async def unresolved(**arguments: object) -> None:
            raise ToolFailure(f"{name} takes the name of another tool, and that tool's arguments.")

        super().__init__(name, description, _DISPATCH, unresolved)
        targets = {}
        for each in collect_tools(tools):
            if not isinstance(each, Tool) or isinstance(each, Dispatcher) or each._spec.hosted:
                raise ConfigError(
                    f"{each!r} cannot be called through {name}, which reaches only single tools "
                    "that rath runs itself. Put it in the agent's own tools=."
                )
            targets[each.name] = each
        self.targets: Mapping[str, Tool] = targets

    def resolve(self, call: ToolCall) -> ToolCall:
        """Translate a call of the dispatcher into a call of its target.

        A malformed call is returned unchanged. The result depends only on the call's text, so a
        recorded step keeps its name when the tools change.
        """
        try:
            given = loads(call.arguments)
        except DataError:
            return call
        if not isinstance(given, dict) or given.keys() - {"name", "arguments"}:
            return call
        name, arguments = given.get("name"), given.get("arguments")
        if not (name and isinstance(name, str)) or too_deep(arguments):
            return call
        if not isinstance(arguments, str):  # Models also write the object itself.
            arguments = json.dumps({} if arguments is None else arguments, ensure_ascii=False)
        return ToolCall(call.id, name, arguments)


Collected = Tool | Toolset


class _HasTool(Protocol[Needs]):
    def as_tool(self) -> Tool[Needs]: ...


# One item of `tools=`.
ToolLike: TypeAlias = (
    Tool[UsesDeps[Deps]]
    | _HasTool[UsesDeps[Deps]]
    | Toolset
    | UsesDeps[Deps]
    | PlainCallable
    | SomeFunction
)


def collect_tools(items: Iterable[Any] | None) -> tuple[Collected, ...]:
    """Tools from a collection of tools, callables and objects that have `as_tool()`.

    A toolset stays as it is until `expand_tools`, so an MCP server is not yet connected.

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
    taken: set[str] = set()
    for item in map(_as_tool, items):
        names = _names(item) if isinstance(item, Tool) else [f"{item!r} {len(tools)}"]
        for name in names:
            if name in taken:
                raise ConfigError(
                    f"Two tools are named '{name}'. Remove one, or rename it: "
                    "rath.tool(fn, name=...) or as_tool(name=...)."
                )
            taken.add(name)
        tools[names[0]] = item
    if isinstance(items, set | frozenset):  # A prompt must not change from process to process.
        return tuple(tools[name] for name in sorted(tools))
    return tuple(tools.values())


async def expand_tools(items: Sequence[Collected]) -> tuple[Tool, ...]:
    """Replace each toolset in the result of `collect_tools` with its tools.

    Raises:
        ConfigError: An MCP server cannot be reached, or two tools have one name.
    """
    if not (toolsets := [item for item in items if isinstance(item, Toolset)]):
        return tuple(item for item in items if isinstance(item, Tool))
    listed = iter(await together(map(_tools_of, toolsets)))
    tools: list[Tool] = []
    sources: dict[str, Collected] = {}
    for item in items:
        for one in next(listed) if isinstance(item, Toolset) else [item]:
            for name in _names(one):
                if name in sources:
                    raise ConfigError(
                        f"Two tools are named '{name}', from {sources[name]!r} and {item!r}. "
                        "Give one of them a prefix=, or leave an MCP tool out with include=."
                    )
                sources[name] = item
            tools.append(one)
    return tuple(tools)


async def enabled_tools(tools: Iterable[Tool], context: Context[Any]) -> dict[str, Tool]:
    """Return the tools whose `enabled=` predicate allows them in this context, by name."""
    verdicts = {id(None): True}  # Tools may share a predicate, as those of an MCP server do.
    allowed = {}
    for each in tools:
        if each.enabled is not None and id(each.enabled) not in verdicts:
            verdicts[id(each.enabled)] = await call_user_function(each.enabled, context)
        if verdicts[id(each.enabled)]:
            allowed[each.name] = each
    return allowed


def checked_prefix(prefix: str, owner: str) -> str:
    """Validate the prefix for a toolset's tool names. The error message starts with `owner`."""
    if not (isinstance(prefix, str) and re.fullmatch(r"[\w-]{0,32}", prefix, re.A)):
        raise ConfigError(f"{owner}: prefix= takes up to 32 ASCII letters, digits, '_' and '-'.")
    return prefix


async def _tools_of(toolset: Toolset) -> Sequence[Tool]:
    tools = await toolset.atools()
    if not isinstance(tools, Sequence) or not all(isinstance(each, Tool) for each in tools):
        raise ConfigError(
            f"{type(toolset).__name__}.atools() must return a list of rath.Tool. "
            "Make one of a function with rath.tool(fn)."
        )
    return tools


def _names(one: Tool) -> list[str]:
    """Its own name, and then those of the tools that are called through it."""
    return [one._spec.name, *(one.targets if isinstance(one, Dispatcher) else ())]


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
