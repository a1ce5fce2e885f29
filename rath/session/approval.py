"""A tool call that waits for a person's yes or no, and that answer."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Mapping
from typing import Any

import attrs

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
    """

    id: str
    name: str
    arguments: Mapping[str, Any]
    call_id: str
    path: tuple[str, ...]
    warning: str | None = attrs.field(default=None, kw_only=True)


@attrs.frozen(getstate_setstate=False)
class Question(Extensible):
    """Something that the run needs to know from the user before it can go on.

    Attributes:
        schema: The JSON Schema that the answer must fit.
        path: The workflows that the question came through.
    """

    id: str
    text: str
    schema: Mapping[str, Any]
    path: tuple[str, ...]


Verdict = bool | str
"""`True` grants. `False` denies, and so does a string, which the model gets as the reason."""

Approver = Callable[[Approval], Verdict | Awaitable[Verdict]]
_MEANT_AS_YES = {"y", "yes", "true", "ok", "approve", "approved", "grant", "granted", "allow"}


def check_meaning(verdict: Verdict) -> None:
    """Refuse a reason for denying that was surely meant to grant."""
    if isinstance(verdict, str) and verdict.strip(" .!").lower() in _MEANT_AS_YES:
        raise ConfigError(
            f"A string is a reason for denying, so {verdict!r:.60} would deny. Give True to grant."
        )
