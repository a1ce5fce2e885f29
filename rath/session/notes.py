"""Notes: routing decisions, summaries and other entries of a session that are not messages."""

from collections.abc import Iterable
from typing import Any, Literal, get_args

import attrs
from attrs.validators import ge, in_, instance_of, optional

from rath.errors import DataError

Outcome = Literal["selected", "none", "unreadable", "unsure"]
Decider = Literal["classifier", "model", "handoff", "user"]


def _probability(route: object, field: object, value: float | None) -> None:
    if value is not None and not (isinstance(value, int | float) and 0 <= round(value, 6) <= 1):
        raise DataError(f"A route's confidence is from 0 to 1, not {value!r:.40}.")


def _names(names: Iterable[str]) -> tuple[str, ...]:
    if isinstance(names, list | tuple) and all(isinstance(name, str) for name in names):
        return tuple(names)
    raise DataError(f"A route's candidates are a list of names, not {names!r:.40}.")


@attrs.frozen
class Route:
    """A router's decision, which names the chosen workflow. It is never sent to a model.

    Its attributes are those of a `Decision`.
    """

    outcome: Outcome = attrs.field(validator=in_(get_args(Outcome)))
    workflow: str | None = attrs.field(validator=optional(instance_of(str)))
    decided_by: Decider = attrs.field(validator=in_(get_args(Decider)))
    reply: str | None = attrs.field(default=None, validator=optional(instance_of(str)))
    confidence: float | None = attrs.field(default=None, eq=False, validator=_probability)
    candidates: tuple[str, ...] = attrs.field(default=(), eq=False, converter=_names)

    def __getstate__(self) -> dict[str, Any]:
        return attrs.asdict(self, recurse=False)

    def __setstate__(self, state: dict[str, Any]) -> None:
        Route.__init__(self, **state)  # A pickle of release 0.1.0 has no candidates.


@attrs.frozen
class Summary:
    """Text that requests send in place of the session's first `covers` chunks.

    `prefix_id` is the id of those chunks. If a merge has inserted other chunks among them, the id
    no longer matches and the summary is ignored.
    """

    text: str = attrs.field(validator=instance_of(str))
    covers: int = attrs.field(validator=[instance_of(int), ge(0)])
    prefix_id: str = attrs.field(validator=instance_of(str))


@attrs.frozen
class ServerHistory:
    """A placeholder for a history that only the server has, up to the response with this id."""

    response_id: str = attrs.field(validator=instance_of(str))
