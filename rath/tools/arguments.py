"""Checking the arguments that a model wrote, against a signature or against a JSON schema."""

import functools
import json
import operator
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

from rath._base.json_schemas import validator_for, violations
from rath._base.jsonvalue import MAX_DEPTH, dumps, freeze, loads, too_deep
from rath._base.schema import Member, Shape, invalid
from rath.errors import ConfigError, DataError
from rath.tools.signature import Parameters

_COMPOSITES = {"$ref", "allOf", "anyOf", "oneOf", "patternProperties", "if"}
_STRICT = json.JSONEncoder(ensure_ascii=False)


@contextmanager
def _blaming(tool: str, parameter: str) -> Iterator[None]:
    try:
        yield
    except ConfigError as error:
        raise ConfigError(
            f"Tool '{tool}', parameter '{parameter}': {error} "
            "If the model should not fill it, pass it through rath.Context or functools.partial."
        ) from error.__cause__


def _strict_loads(text: str) -> Any:
    """Parse JSON, and reject lone surrogates, which would crash the MCP SDK."""
    if too_deep(values := loads(text)):
        raise DataError(f"The JSON is nested more than {MAX_DEPTH} levels deep.")
    try:
        _STRICT.encode(values).encode()
    except UnicodeEncodeError:
        raise DataError("A string holds half a surrogate pair. Write whole characters.") from None
    return values


def _unwrapped(text: str, schema: Mapping[str, Any]) -> str | None:
    """Parse the objects and arrays that were sent as JSON strings. Return `None` if none was."""

    def branches(part: Any, depth: int = 0) -> list[Any]:
        if not isinstance(part, Mapping) or depth > 8:
            return []
        inner = [one for key in ("anyOf", "oneOf", "allOf") for one in part.get(key, ())]
        _, *path = str(part.get("$ref", "")).split("/")
        with suppress(LookupError, TypeError):
            inner += [functools.reduce(operator.getitem, path, schema)] if path else []
        return [part, *(found for one in inner for found in branches(one, depth + 1))]

    def read(value: Any, parts: list[Any], depth: int) -> Any:
        options = [option for part in parts for option in branches(part)]
        if isinstance(value, str) and value.lstrip()[:1] in ("{", "["):
            kinds = str([option.get("type") for option in options])
            wanted = "object" if value.lstrip()[0] == "{" else "array"
            if wanted in kinds and "string" not in kinds:
                with suppress(DataError):
                    value = loads(value)
        if not options or depth > MAX_DEPTH:
            return value
        if isinstance(value, dict):
            return {
                key: read(item, [_property(option, key) for option in options], depth + 1)
                for key, item in value.items()
            }
        if isinstance(value, list):
            return [
                read(item, [_item(option, at) for option in options], depth + 1)
                for at, item in enumerate(value)
            ]
        return value

    try:
        values = loads(text)
    except DataError:
        return None
    return None if (repaired := read(values, [schema], 0)) == values else dumps(repaired)


def _property(schema: Mapping[str, Any], key: str) -> Any:
    return schema.get("properties", {}).get(key) or schema.get("additionalProperties")


def _item(schema: Mapping[str, Any], at: int) -> Any:
    first = schema.get("prefixItems", ())
    return first[at] if at < len(first) else schema.get("items")


class _LenientParser:
    """Parses arguments, and accepts an object or array that a model wrote as a JSON string."""

    schema: dict[str, Any]

    def _parse(self, text: str) -> dict[str, Any]:
        raise NotImplementedError

    def parse(self, text: str) -> dict[str, Any]:
        """The arguments in `text`, or a `DataError`."""
        try:
            return self._parse(text)
        except DataError:
            if (repaired := _unwrapped(text, self.schema)) is None:
                raise
        return self._parse(repaired)


class TypedArguments(_LenientParser):
    """The arguments that a function's annotations ask for."""

    def __init__(self, tool: str, fn: Callable[..., Any], described: Mapping[str, str]) -> None:
        self.parameters = parameters = Parameters(fn)
        if parameters.variadic and not parameters.visible:
            stars = ", ".join(str(p.replace(annotation=p.empty)) for p in parameters.variadic)
            raise ConfigError(
                f"Tool '{tool}' takes only {stars}, so the model cannot know what to pass. Name "
                "the parameters, put functools.wraps in its decorator, or use rath.Tool."
            )
        members = []
        for name, parameter in parameters.visible.items():
            with _blaming(tool, name):
                if name == "ctx" and parameter.annotation is parameter.empty:
                    raise ConfigError("It has no type. Write `ctx: rath.Context`.")
                kind = parameters.type_of(parameter)
            members.append(Member(name, kind, parameter.default, described.get(name)))
        try:
            shape = Shape(members=members)
        except ConfigError:
            for member in members:  # Look for the parameter at fault only after a failure.
                with _blaming(tool, member.name):
                    Shape(member.type, members=[member])
            raise
        self.schema = shape.schema
        self._validate: Callable[[str], dict[str, Any]] = shape.parse

    def _parse(self, text: str) -> dict[str, Any]:
        return self._validate(text)


class SchemaArguments(_LenientParser):
    """The arguments that a JSON schema allows, and that the function can take."""

    def __init__(self, tool: str, fn: Callable[..., Any], schema: Mapping[str, Any]) -> None:
        import jsonschema

        if not isinstance(schema, Mapping) or schema.get("type", "object") != "object":
            raise ConfigError(
                f"Tool '{tool}': the schema must be a dict that describes an object, "
                'such as {"type": "object", "properties": {...}}.'
            )
        try:
            self.schema = {"type": "object", **loads(dumps(freeze(schema)))}
            self._validator = validator_for(self.schema)
            self._validator.check_schema(self.schema)
        except DataError as error:
            raise ConfigError(f"Tool '{tool}': the schema is not JSON. {error}") from None
        except jsonschema.SchemaError as error:
            problem = invalid([(error.absolute_path, error.message)])
            raise ConfigError(f"Tool '{tool}': correct the schema at {problem}") from None
        except Exception as error:
            raise _unusable(tool, error) from error
        self._tool = tool
        self.parameters = parameters = Parameters(fn)
        self._open = any(p.kind is p.VAR_KEYWORD for p in parameters.variadic)
        self._needed = [name for name, p in parameters.visible.items() if p.default is p.empty]

        declared = self.schema.get("properties", {})
        for name in declared:
            if not self._takes(name):
                raise ConfigError(
                    f"Tool '{tool}': the schema has '{name}', which the function does not take. "
                    "Arguments are passed by keyword, so add that parameter or **kwargs."
                )
        for name in self._needed:
            if name not in declared and not _COMPOSITES & self.schema.keys():
                raise ConfigError(
                    f"Tool '{tool}': the function needs '{name}', which the schema does not have. "
                    "Add it there, give it a default, or type it as rath.Context."
                )

    def _takes(self, name: str) -> bool:
        hidden = name in self.parameters.contexts or name in self.parameters.fixed
        return name in self.parameters.visible or (self._open and not hidden)

    def _parse(self, text: str) -> dict[str, Any]:
        from referencing.exceptions import Unresolvable

        values = _strict_loads(text)
        if not isinstance(values, dict):
            raise DataError("Input should be an object.")
        try:
            if errors := violations(self._validator, values):
                raise invalid((error.absolute_path, error.message) for error in errors)
        except DataError:
            raise
        except Unresolvable as error:
            raise ConfigError(
                f"Tool '{self._tool}': the schema refers to '{error.ref}', which is not in it. "
                "rath fetches no schemas, so put it under $defs."
            ) from None
        except Exception as error:
            raise _unusable(self._tool, error) from error
        problems = [
            ([key], "Extra inputs are not permitted") for key in values if not self._takes(key)
        ]
        problems += [([name], "Field required") for name in self._needed if name not in values]
        if problems:
            raise invalid(problems)
        return values


def _unusable(tool: str, error: Exception) -> ConfigError:
    # jsonschema's own check lets some faults through, and they then raise anything.
    return ConfigError(
        f"Tool '{tool}': the schema cannot be used ({type(error).__name__}: {error!s:.200}). "
        "Check each $schema, $id, $ref and pattern in it."
    )


Arguments = TypedArguments | SchemaArguments
