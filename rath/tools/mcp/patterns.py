"""JSON Schema's patterns are JavaScript's, and Python cannot read all of those."""

import re
from collections.abc import Mapping
from typing import Any

_NAMED = ("properties", "patternProperties", "$defs", "definitions", "dependentSchemas")
_VALUES = ("const", "default", "enum", "examples")


def without_foreign_patterns(schema: Any) -> Any:
    """The schema with such patterns told in words. The server still checks them itself."""
    if isinstance(schema, list):
        return [without_foreign_patterns(inner) for inner in schema]
    if not isinstance(schema, Mapping):
        return schema
    result: dict[str, Any] = {}
    for key, value in schema.items():
        if key in _NAMED and isinstance(value, Mapping):
            result[key] = {name: without_foreign_patterns(inner) for name, inner in value.items()}
        else:
            result[key] = value if key in _VALUES else without_foreign_patterns(value)
    notes = []
    if isinstance(pattern := result.get("pattern"), str) and not _is_readable(pattern):
        notes.append(f"It must match /{result.pop('pattern')}/.")
    keys = result.get("patternProperties")
    if isinstance(keys, dict) and not all(map(_is_readable, keys)):
        notes.append(f"Its keys may match /{'|'.join(result.pop('patternProperties'))}/.")
        result.pop("additionalProperties", None)  # It would now refuse those keys.
    if notes:
        result["description"] = " ".join([str(result.get("description", "")), *notes]).strip()
    return result


def _is_readable(pattern: str) -> bool:
    try:
        re.compile(pattern)
    except (re.error, OverflowError, RecursionError):
        return False
    return True
