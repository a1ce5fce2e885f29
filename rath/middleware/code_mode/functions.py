"""Tools as Python functions for the model's code, and the stubs that declare them."""

from __future__ import annotations

import inspect
import keyword
import re
import textwrap
import typing
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any

from rath._base.schema import json_schema
from rath.errors import ConfigError
from rath.tools.result import ToolResult
from rath.tools.tool import Tool

_TYPES = {"string": "str", "integer": "int", "number": "float", "boolean": "bool", "null": "None"}
_MAX_TYPE_DEPTH = 6


def functions_of(tools: Iterable[Tool]) -> dict[str, Function]:
    """Map Python names to functions. Raises `ConfigError` if two tools get the same name."""
    functions: dict[str, Function] = {}
    for function in map(Function, tools):
        if (other := functions.setdefault(function.name, function)) is not function:
            raise ConfigError(
                f"The tools {other.tool.name!r} and {function.tool.name!r} would both be "
                f"{function.name}() in CodeMode. Rename one: rath.tool(fn, name=...)."
            )
    return functions


class Function:
    """A tool with valid Python identifiers for names, and its required parameters first."""

    def __init__(self, tool: Tool) -> None:
        self.tool, self.name = tool, _identifier(tool.name)
        self._required = tool.schema.get("required", ())
        names = sorted(tool.schema.get("properties", ()), key=lambda n: n not in self._required)
        self._parameters: dict[str, str] = {}
        for name in names:
            identifier = _identifier(name)
            while identifier != name and (identifier in names or identifier in self._parameters):
                identifier += "_"
            self._parameters[identifier] = name

    def bind(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
        """Map a Python call's arguments to the tool's parameters. The tool validates the values.

        Raises:
            BadCall: Python would refuse the call.
        """
        if len(args) > len(self._parameters):
            known = ", ".join(self._parameters) or "none"
            raise BadCall(f"{self.name}() was given too many arguments. It takes: {known}.")
        arguments = dict(zip(self._parameters.values(), args, strict=False))
        for identifier, value in kwargs.items():
            if (name := self._parameters.get(identifier, identifier)) in arguments:
                raise BadCall(f"{self.name}() got two values for the argument {identifier!r}.")
            arguments[name] = value
        return arguments

    def stub(self) -> str:
        """The function's stub for the model, with a return type if the tool has one."""
        schema, parameters, notes = self.tool.schema, [], []
        for identifier, name in self._parameters.items():
            facts = member if isinstance(member := schema["properties"][name], Mapping) else {}
            default = f" = {facts['default']!r}" if "default" in facts else " = ..."
            parameters.append(f"{identifier}: {_type(facts, schema)}")
            parameters[-1] += "" if name in self._required else default
            notes += [f"{identifier}: {facts['description']}"] if facts.get("description") else []
        result = _result_schema(self.tool)
        arrow = f" -> {_type(result, result)}" if result else ""
        text = "\n".join(filter(None, (self.tool.description, *notes)))
        body = textwrap.indent(f'"""{text}"""' if text else "...", "    ")
        return f"def {self.name}({', '.join(parameters)}){arrow}:\n{body}"


class BadCall(TypeError):
    """The code called a function in a way that cannot reach the tool."""


def _identifier(name: str) -> str:
    identifier = re.sub(r"\W|^(?=\d)|^$", "_", name, flags=re.ASCII)
    return f"{identifier}_" if keyword.iskeyword(identifier) else identifier


def _result_schema(tool: Tool) -> Mapping[str, Any] | None:
    with suppress(Exception):  # An annotation is any expression, and need not have a JSON form.
        kind = typing.get_type_hints(inspect.unwrap(tool.fn))["return"]
        return None if ToolResult in (kind, *typing.get_args(kind)) else json_schema(kind)
    return None


def _type(schema: Any, root: Mapping[str, Any], depth: int = 0) -> str:
    """A schema in the notation of Python's types. A record is written as a dict of its fields."""

    def inner(part: Any) -> str:
        return _type(part, root, depth + 1)

    if not isinstance(schema, Mapping) or depth > _MAX_TYPE_DEPTH:
        return "Any"
    if "$ref" in schema:
        definitions = root.get("$defs") or root.get("definitions") or {}
        name = schema["$ref"].rpartition("/")[2]
        # Drop this definition, so that a recursive type is expanded only once.
        rest = {key: value for key, value in definitions.items() if key != name}
        return _type(definitions.get(name), {"$defs": rest}, depth)
    if choices := schema.get("enum") or ([schema["const"]] if "const" in schema else ()):
        return f"Literal[{', '.join(map(repr, choices))}]"
    if isinstance(kind := schema.get("type"), list):
        return " | ".join(_type({**schema, "type": each}, root, depth) for each in kind)
    if options := schema.get("anyOf") or schema.get("oneOf"):
        return " | ".join(dict.fromkeys(_type(each, root, depth) for each in options))
    if fields := schema.get("properties"):
        return "{" + ", ".join(f"{name!r}: {inner(part)}" for name, part in fields.items()) + "}"
    if kind == "object":
        return f"dict[str, {inner(schema.get('additionalProperties'))}]"
    if kind == "array":
        places = schema.get("prefixItems")
        return (
            f"[{', '.join(map(inner, places))}]"
            if places
            else f"list[{inner(schema.get('items'))}]"
        )
    if kind == "string" and "format" in schema:
        return f"Annotated[str, {schema['format']!r}]"
    return _TYPES.get(kind or "", "Any")
