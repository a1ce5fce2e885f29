"""JSON Schema's patterns are JavaScript's, and Python cannot read all of those."""

import re
from typing import Any

from rath._base.json_schemas import rewritten


def without_foreign_patterns(schema: Any) -> Any:
    """Move each such pattern into the description. The server still enforces it."""
    return rewritten(schema, _describe_patterns)


def _describe_patterns(schema: dict[str, Any]) -> None:
    notes = []
    if isinstance(pattern := schema.get("pattern"), str) and not _is_readable(pattern):
        notes.append(f"It must match /{schema.pop('pattern')}/.")
    keys = schema.get("patternProperties")
    if isinstance(keys, dict) and not all(map(_is_readable, keys)):
        notes.append(f"Its keys may match /{'|'.join(schema.pop('patternProperties'))}/.")
        schema.pop("additionalProperties", None)  # It would now refuse those keys.
    if notes:
        schema["description"] = " ".join([str(schema.get("description", "")), *notes]).strip()


def _is_readable(pattern: str) -> bool:
    try:
        re.compile(pattern)
    except (re.error, OverflowError):
        return False
    return True
