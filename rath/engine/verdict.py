"""Validating a person's verdict against the stored pause, without the workflow's code."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

import attrs

from rath._base.json_schemas import validator_for, violations
from rath._base.jsonvalue import digest, dumps, freeze
from rath._base.schema import invalid
from rath.errors import ConfigError, DataError
from rath.journal.entry import Pause
from rath.session.approval import Answer, Grant, Verdict

MAX_VERDICT_CHARS = 100_000


def decided(pause: Pause, verdict: Verdict) -> Pause:
    """The pause as this verdict leaves it.

    Raises:
        ConfigError: The verdict is for the other kind of pause.
        DataError: An answer or a changed argument does not fit its schema.
    """
    if pause.is_question:
        if not isinstance(verdict, Answer):
            raise ConfigError(
                f"{pause.id!r} is a question, so it takes rath.Answer(value), not a yes or a no."
            )
        value = fitting_answer(pause.data["schema"], verdict.value)
        return attrs.evolve(pause, state="answered", answer=dumps(value))
    if isinstance(verdict, Answer):
        raise ConfigError(
            f"{pause.id!r} is an approval, so it takes True, False, a reason for denying or "
            "rath.Grant(...), not an Answer."
        )
    if isinstance(verdict, Grant):
        changes = fitting_changes(pause.data["arguments"], pause.data.get("schema"), verdict)
        return attrs.evolve(pause, state="granted", answer=dumps(changes) if changes else None)
    if verdict is True:
        return attrs.evolve(pause, state="granted", answer=None)
    return attrs.evolve(pause, state="denied", answer=verdict or None)


def fitting_answer(schema: Mapping[str, Any], value: object) -> Any:
    """An answer as JSON, or a `DataError`."""
    try:
        answer = _bounded(value)
        if problems := _problems(schema, answer):
            raise invalid(problems)
    except DataError as error:
        raise DataError(f"The answer does not fit the question: {error}") from None
    return answer


def fitting_changes(
    shown: Mapping[str, Any], schema: Mapping[str, Any] | None, grant: Grant
) -> dict[str, Any]:
    """The arguments that a grant really changes, as JSON, or a `DataError`."""
    try:
        given = _bounded(grant.arguments)
        changes = {
            name: given[name]
            for name in sorted(given)
            if name not in shown or not _same(given[name], shown[name])
        }
        if changes and schema is not None:
            _check_changes(shown, schema, changes)
    except DataError as error:
        raise DataError(f"The changed arguments do not fit the tool: {error}") from None
    return changes


def _check_changes(
    shown: Mapping[str, Any], schema: Mapping[str, Any], changes: Mapping[str, Any]
) -> None:
    # If a schema allowed unknown names, a misspelt change would silently leave the call unchanged.
    known = {*schema.get("properties", ()), *shown}
    is_open = schema.get("additionalProperties") or schema.get("patternProperties")
    if (unknown := changes.keys() - known) and "properties" in schema and not is_open:
        names = ", ".join(sorted(known)) or "none"
        raise DataError(f"It has no argument {min(unknown)!r:.100}. Its arguments are: {names}.")
    # The tool has accepted the other arguments, also where it is more lenient than its schema.
    before = _problems(schema, shown)
    found = _problems(schema, {**shown, **changes})
    if problems := [p for p in found if (p[0][0] in changes if p[0] else p not in before)]:
        raise invalid(problems)


def _same(one: Any, other: Any) -> bool:
    """In Python `True == 1`, and in JSON it is not."""
    numbers = {type(one), type(other)} == {int, float}
    return bool(one == other) if numbers else digest(one) == digest(other)


def _bounded(value: object) -> Any:
    if len(dumps(frozen := freeze(value))) > MAX_VERDICT_CHARS:
        raise DataError(f"As JSON it is over {MAX_VERDICT_CHARS:,} characters.")
    return frozen


def _problems(schema: Mapping[str, Any], value: Any) -> list[tuple[list[str | int], str]]:
    import jsonschema
    from referencing.exceptions import Unresolvable

    # Its checks of the other formats refuse values that pydantic takes, such as a local time.
    validator = validator_for(schema, format_checker=jsonschema.FormatChecker(["date"]))
    try:
        errors = (jsonschema.exceptions.best_match([e]) for e in violations(validator, value))
        return [(list(error.absolute_path), error.message) for error in errors]
    except (Unresolvable, re.error):  # Such as a pattern in Rust's syntax. The resume checks it.
        return []
