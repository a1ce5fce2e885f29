"""What a run can ask of a person, an approval or a question, and what the person gives back."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Mapping
from typing import Any

import attrs

from rath._base.jsonvalue import FrozenDict
from rath._base.pickles import Extensible
from rath.errors import ConfigError


@attrs.frozen(getstate_setstate=False)
class Approval(Extensible):
    """A tool call that may run only if it is granted. Its `id` stands for exactly these arguments.

    Attributes:
        name: The tool.
        arguments: Every value that the tool will get, defaults included.
        path: The workflows that the call came through.
        warning: What the person must know, such as that an earlier try may have taken effect.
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
    """Something that the run needs to know from the user before it can go on.

    Attributes:
        schema: The JSON Schema that the answer must fit.
        path: The workflows that the question came through.
        warning: Why the last answer was refused, if it fitted the schema and not the type.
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
    """A yes to an `Approval`, with changed arguments: `Grant(amount=120)`.

    Attributes:
        arguments: The changes. Each replaces a whole argument, and the others stay as shown.
    """

    arguments: Mapping[str, Any]

    def __init__(self, /, **arguments: Any) -> None:
        self.__attrs_init__(FrozenDict(arguments))


Verdict = bool | str | Grant | Answer
"""`True` or a `Grant` grants an approval. `False` denies it, and so does a string, which the model
gets as the reason. A question takes an `Answer`."""

Approver = Callable[[Approval], bool | str | Grant | Awaitable[bool | str | Grant]]
Answerer = Callable[[Question], Any]
_MEANT_AS_YES = {"y", "yes", "true", "ok", "approve", "approved", "grant", "granted", "allow"}


def check_meaning(verdict: Verdict) -> None:
    """Refuse a reason for denying that was surely meant to grant."""
    if isinstance(verdict, str) and verdict.strip(" .!").lower() in _MEANT_AS_YES:
        raise ConfigError(
            f"A string is a reason for denying, so {verdict!r:.60} would deny. Give True to grant."
        )
