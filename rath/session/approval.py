"""The two kinds of pause for a human in the loop, approvals and questions, and their verdicts."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Mapping
from typing import Any

import attrs

from rath._base.jsonvalue import FrozenDict
from rath._base.pickles import Extensible
from rath.errors import ConfigError


@attrs.frozen(getstate_setstate=False)
class Approval(Extensible):
    """A tool call that waits for a person's approval. Its `id` covers exactly these arguments.

    Attributes:
        name: The tool's name.
        arguments: Every value that the tool will get, defaults included.
        path: The names of the workflows around the call, the outermost first.
        warning: Anything the approver should know, such as that an earlier try may have taken
            effect.
        schema: The JSON Schema of the tool's arguments. An approval stored by 0.1.0 has `None`.
    """

    id: str
    name: str
    arguments: Mapping[str, Any]
    call_id: str
    path: tuple[str, ...]
    warning: str | None = attrs.field(default=None, kw_only=True)
    schema: Mapping[str, Any] | None = attrs.field(default=None, kw_only=True, repr=False)


@attrs.frozen(getstate_setstate=False)
class Question(Extensible):
    """A question that the user must answer before the run can continue.

    Attributes:
        schema: The JSON Schema that the answer must fit.
        path: The names of the workflows around the question, the outermost first.
        warning: Why the last answer was refused, if it matched the schema but failed the type's own
            validation.
    """

    id: str
    text: str
    schema: Mapping[str, Any]
    path: tuple[str, ...]
    warning: str | None = attrs.field(default=None, kw_only=True)


@attrs.frozen
class Answer:
    """The answer to a `Question`: a value of the type that it asks for, or that value as JSON."""

    value: Any


@attrs.frozen(init=False)
class Grant:
    """Approves a call with changed arguments, as in `Grant(amount=120)`.

    Attributes:
        arguments: The changes. Each replaces one whole argument, and the other arguments stay as
            they were.
    """

    arguments: Mapping[str, Any]

    def __init__(self, /, **arguments: Any) -> None:
        self.__attrs_init__(FrozenDict(arguments))


Verdict = bool | str | Grant | Answer
"""A person's decision. `True` or a `Grant` approves a call. `False` denies it, and so does a
string, which the model receives as the reason. A question takes an `Answer`.
"""

Approver = Callable[[Approval], bool | str | Grant | Awaitable[bool | str | Grant]]
Answerer = Callable[[Question], Any]
_MEANT_AS_YES = {"y", "yes", "true", "ok", "approve", "approved", "grant", "granted", "allow"}


def reject_yes_as_reason(verdict: Verdict) -> None:
    """Raise `ConfigError` for a string such as "yes", which would deny the call."""
    if isinstance(verdict, str) and verdict.strip(" .!").lower() in _MEANT_AS_YES:
        raise ConfigError(
            f"A string is a reason for denying, so {verdict!r:.60} would deny. Give True to grant."
        )
