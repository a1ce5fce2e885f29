"""Limits on what a run may spend."""

from __future__ import annotations

import attrs

from rath._base.pickles import Extensible
from rath.errors import ConfigError


@attrs.frozen(kw_only=True, getstate_setstate=False)
class Budget(Extensible):
    """What a run may spend, with all its nested workflows. Past it, `LimitError` ends the run.

    Tokens and cost are known only after a reply, so they are checked before the next request.

    Attributes:
        tokens: Input and output together.
        cost: In US dollars. It needs a model whose price is known.
        requests: Model requests. A retry is part of its request.
        seconds: Of running. Waiting for a stored approval does not count.
        tool_calls: Calls of tools, also those that fail or are denied.
    """

    tokens: int | None = None
    cost: float | None = None
    requests: int | None = None
    seconds: float | None = None
    tool_calls: int | None = None

    def __attrs_post_init__(self) -> None:
        for name, limit in attrs.asdict(self).items():
            number = isinstance(limit, int | float) and not isinstance(limit, bool)
            if limit is not None and not (number and 0 <= limit < float("inf")):
                raise ConfigError(f"A budget's {name} must be 0 or more, not {limit!r}.")
