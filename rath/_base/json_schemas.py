"""Rewriting a JSON schema, and validating a value against one."""

from collections.abc import Callable, Mapping
from typing import Any

from rath.errors import DataError

# The keywords that hold schemas by name, and those that hold one schema or a list of them.
_NAMED = {"properties", "patternProperties", "$defs", "definitions", "dependentSchemas", "schemas"}
_NESTED = {"items", "prefixItems", "contains", "additionalProperties", "propertyNames", "not"}
_NESTED |= {"anyOf", "oneOf", "allOf", "if", "then", "else", "contentSchema", "components"}
_NESTED |= {"additionalItems", "unevaluatedItems", "unevaluatedProperties"}


def rewritten(schema: Any, change: Callable[[dict[str, Any]], object]) -> Any:
    """Return a copy of `schema` in which `change` has edited every subschema, innermost first."""
    if isinstance(schema, list):
        return [rewritten(inner, change) for inner in schema]
    if not isinstance(schema, Mapping):
        return schema
    result = dict(schema)
    for key, value in schema.items():
        if key in _NAMED and isinstance(value, Mapping):
            result[key] = {name: rewritten(inner, change) for name, inner in value.items()}
        elif key in _NESTED:
            result[key] = rewritten(value, change)
    change(result)
    return result


def validator_for(schema: Mapping[str, Any], **options: Any) -> Any:
    """Return a jsonschema validator that never downloads what a `$ref` names."""
    import jsonschema
    import referencing

    draft = jsonschema.validators.validator_for(schema, jsonschema.Draft202012Validator)
    return draft(schema, registry=referencing.Registry(), **options)


def violations(validator: Any, value: Any) -> list[Any]:
    """Return jsonschema's errors for `value`, or raise `DataError` if it cannot be checked."""
    try:
        return list(validator.iter_errors(value))
    except (RecursionError, OverflowError):
        raise DataError("It is nested too deeply, or a number in it is too large.") from None
