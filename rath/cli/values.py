"""What a person types in a terminal, as the JSON value that a schema asks for."""

import json
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

from rath._base.jsonvalue import loads
from rath._base.terminal import exact
from rath.engine.verdict import fitting_answer
from rath.errors import DataError

_BOOLEANS = {"y": True, "yes": True, "true": True, "n": False, "no": False, "false": False}
_TYPES = {
    "string": "text",
    "integer": "a whole number",
    "number": "a number",
    "boolean": "yes or no",
    "array": "a JSON array",
    "object": "a JSON object",
    "null": "nothing",
}


def typed_value(schema: Mapping[str, Any], text: str) -> Any:
    """Convert typed text to the first type that fits the schema, or else the one to report."""
    readings: list[Any] = [text] if text else [None, text]
    choices = (choice for branch in _branches(schema) for choice in branch.get("enum", ()))
    readings += [choice for choice in choices if str(choice).casefold() == text.casefold()]
    readings += [_BOOLEANS[text.lower()]] if text.lower() in _BOOLEANS else []
    closest = text
    with suppress(DataError):
        readings.append(closest := loads(text))
    for reading in readings:
        with suppress(DataError):
            return fitting_answer(schema, reading)
    return closest


def member_schema(schema: Mapping[str, Any], name: str) -> Mapping[str, Any] | None:
    """The schema of one member of an object, with the definitions that it may refer to."""
    if not isinstance(member := schema.get("properties", {}).get(name), Mapping):
        return None
    shared = {key: schema[key] for key in ("$schema", "$defs", "definitions") if key in schema}
    return {**shared, **member}


def expected(schema: Mapping[str, Any]) -> str:
    """In a few words, what to type."""
    kinds: list[str] = []
    for branch in _branches(schema):
        if choices := branch.get("enum") or ([branch["const"]] if "const" in branch else ()):
            kinds.append(f"one of {_listed(choices)}")
        elif branch.get("format") == "date":
            kinds.append("a date as YYYY-MM-DD")
        elif isinstance(kind := branch.get("type"), str):
            kinds.append(f"{branch['format']} text" if "format" in branch else _TYPES[kind])
    examples = f", such as {_listed(schema['examples'])}" if schema.get("examples") else ""
    return exact((" or ".join(kinds) or "text or JSON") + examples)


def _listed(values: Any) -> str:
    return ", ".join(json.dumps(value, ensure_ascii=False) for value in values)


def _branches(schema: Mapping[str, Any]) -> Iterator[Mapping[str, Any]]:
    """Each alternative of a schema, with a reference to a definition looked up."""
    for branch in schema.get("anyOf", [schema]):
        if isinstance(branch, Mapping):
            yield schema.get("$defs", {}).get(branch.get("$ref", "").rpartition("/")[2], branch)
