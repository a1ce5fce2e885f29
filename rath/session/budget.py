"""Limits on what a run may spend."""

from __future__ import annotations

import attrs

from rath._base.pickles import Extensible
from rath.errors import ConfigError


@attrs.frozen(kw_only=True, getstate_setstate=False)
class Budget(Extensible):
    """Limits on a run and its nested workflows. Exceeding one ends the run with `LimitError`.

    Tokens and cost are known only after a reply, so they are checked before the next request.

    Attributes:
        tokens: Input and output tokens together.
        cost: In US dollars. It needs a model whose price is known.
        requests: Model requests. A retry does not count as another request.
        seconds: Running time. Time spent waiting for a stored approval does not count.
        tool_calls: Tool calls, including those that fail or are denied.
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
