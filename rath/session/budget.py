"""Limits on what a run may spend."""

from __future__ import annotations

import asyncio
import threading
from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager

import attrs

from rath.errors import ConfigError, LimitError
from rath.llm.client import has_price
from rath.llm.provider import Provider
from rath.llm.usage import Usage
from rath.session.branch import Branch
from rath.session.trace import Step


@attrs.frozen(kw_only=True)
class Budget:
    """What a run may spend, with all its nested workflows. Past it, `LimitError` ends the run.

    Tokens and cost are known only after a reply, so they are checked before the next request.

    Attributes:
        tokens: Input and output together.
        cost: In US dollars. It needs a model whose price is known.
        requests: Model requests. A retry is part of its request.
        seconds: Of running. Waiting for a stored approval does not count.
    """

    tokens: int | None = None
    cost: float | None = None
    requests: int | None = None
    seconds: float | None = None

    def __attrs_post_init__(self) -> None:
        for name, limit in attrs.asdict(self).items():
            number = isinstance(limit, int | float) and not isinstance(limit, bool)
            if limit is not None and not (number and 0 <= limit < float("inf")):
                raise ConfigError(f"A budget's {name} must be 0 or more, not {limit!r}.")


class Meter:
    """What has been spent of one budget. `errors` has those that it has raised.

    What earlier attempts spent counts from the start. Or a branch could spend it again, before
    its siblings have read their part of the journal.
    """

    def __init__(self, budget: Budget, seconds: float, earlier: Iterable[Step]) -> None:
        if not isinstance(budget, Budget):
            raise ConfigError(f"budget= takes a rath.Budget(...), not {type(budget).__name__}.")
        self.budget = budget
        self.errors: list[Exception] = []
        self._seconds = seconds
        self._spent: dict[str, float | None] = {"tokens": 0, "cost": 0, "requests": 0}
        self._lock = threading.Lock()
        for step in earlier:
            if step.kind == "request":
                self._add("requests", 1)
                self.charge(step.usage)

    def admit(self, provider: Provider, branch: Branch) -> None:
        """Count a request that is about to be made, or halt its branch and raise."""
        with self._lock:
            for name, spent in self._spent.items():
                limit = getattr(self.budget, name)
                if limit is not None and (spent is None or spent >= limit):
                    # Each branch gets its own, since an error holds that branch's session.
                    self.errors.append(error := _spent(name, limit, spent))
                    branch.halt_with(error)
                    raise error
            self._add("requests", 1)
        if self.budget.cost is not None and not has_price(provider):
            raise ConfigError(
                f"The price of {provider.model!r} is not known, so a cost budget cannot hold. "
                "State the price on the provider, or use Budget(tokens=...)."
            )

    def charge(self, usage: Usage | None) -> None:
        """Add what a request cost."""
        if usage is not None:
            with self._lock:
                self._add("tokens", usage.total_tokens)
                self._add("cost", 0 if self.budget.cost is None else usage.cost)

    def _add(self, name: str, amount: float | None) -> None:
        spent = self._spent[name]
        self._spent[name] = None if spent is None or amount is None else spent + amount

    @asynccontextmanager
    async def clock(self) -> AsyncIterator[None]:
        """Cancel the block when the seconds have run out, and raise `LimitError` instead."""
        limit = self.budget.seconds
        if limit is not None and self._seconds >= limit:
            raise _spent("seconds", limit, self._seconds)
        try:
            async with asyncio.timeout(None if limit is None else limit - self._seconds) as timer:
                yield
        except TimeoutError as error:
            if limit is None or not timer.expired():
                raise
            with self._lock:
                self._spent["seconds"] = limit  # So work that outlives the cancel is refused too.
            late = _spent("seconds", limit, limit)
            vars(late).update(vars(error.__cause__ or error))  # The session so far.
            raise late from None


def _spent(name: str, limit: float, spent: float | None) -> LimitError:
    if spent is None:
        return LimitError(f"A reply came without its usage, so the budget for {name} cannot hold.")
    return LimitError(f"The budget is spent: {name} reached {spent:g} of {limit:g}.")
