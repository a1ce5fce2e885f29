"""Keeping a run within its budget."""

from __future__ import annotations

import asyncio
import threading
from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager
from typing import Any

from rath.engine.middleware import Middleware, ToolRequest
from rath.engine.scope import current_scope
from rath.errors import ConfigError, LimitError
from rath.llm.client import has_price
from rath.llm.messages import RathLLMChatRequest, RathLLMChatResponse
from rath.llm.provider import Provider
from rath.llm.usage import NO_USAGE, Usage
from rath.session.budget import Budget
from rath.session.trace import Step
from rath.tools.context import Context


class Meter(Middleware):
    """Counts the spending against one budget, and raises `LimitError` once it is used up.

    The spending of earlier attempts is counted up front. Otherwise one parallel branch could spend
    it again before the other branches had replayed their recorded steps.
    """

    def __init__(self, budget: Budget, earlier: Iterable[Step], seconds: float) -> None:
        if not isinstance(budget, Budget):
            raise ConfigError(f"budget= takes a rath.Budget(...), not {type(budget).__name__}.")
        self._budget, self._seconds = budget, seconds
        self._spent: dict[str, float | None] = {"tokens": 0, "cost": 0, "requests": 0}
        self._tool_calls = 0
        self._lock = threading.Lock()
        for step in earlier:
            if step.kind == "request":
                self._add("requests", step.detail.get("requests", 1))
                self._charge(step.usage)
            elif step.kind == "tool":
                self._tool_calls += 1

    async def model(
        self, request: RathLLMChatRequest, ctx: Context[Any], call_next: Any
    ) -> RathLLMChatResponse:
        self._admit(request.provider)
        response: RathLLMChatResponse = await call_next(request)
        self._charge(response.usage)
        return response

    async def tool(self, call: ToolRequest, ctx: Context[Any], call_next: Any) -> Any:
        limit, step = self._budget.tool_calls, current_scope().step
        # A replay reruns recorded calls, which are already counted.
        if limit is not None and not (step and step.entry):
            with self._lock:
                if self._tool_calls >= limit:
                    raise _spent("tool_calls", limit, self._tool_calls)
                self._tool_calls += 1
        return await call_next(call)

    def _admit(self, provider: Provider) -> None:
        with self._lock:
            for name, spent in self._spent.items():
                limit = getattr(self._budget, name)
                if limit is not None and (spent is None or spent >= limit):
                    raise _spent(name, limit, spent)
            self._add("requests", 1)
        if self._budget.cost is not None and not has_price(provider):
            raise ConfigError(
                f"The price of {provider.model!r} is not known, so a cost budget cannot hold. "
                "State the price on the provider, or use Budget(tokens=...)."
            )

    def _charge(self, usage: Usage | None) -> None:
        if usage is not None:
            with self._lock:
                self._add("tokens", usage.total_tokens)
                self._add(
                    "cost", 0 if self._budget.cost is None or usage == NO_USAGE else usage.cost
                )

    def _add(self, name: str, amount: float | None) -> None:
        spent = self._spent[name]
        self._spent[name] = None if spent is None or amount is None else spent + amount

    @asynccontextmanager
    async def clock(self) -> AsyncIterator[None]:
        """Cancel the block when the time limit is reached, and raise `LimitError`."""
        limit = self._budget.seconds
        if limit is not None and self._seconds >= limit:
            raise _spent("seconds", limit, self._seconds)
        try:
            async with asyncio.timeout(None if limit is None else limit - self._seconds) as timer:
                yield
        except TimeoutError as error:
            if limit is None or not timer.expired():
                raise
            with self._lock:
                # Also refuse any work that outlives the cancellation.
                self._spent["seconds"] = limit
            late = _spent("seconds", limit, limit)
            vars(late).update(vars(error.__cause__ or error))  # The session so far.
            raise late from None


def _spent(name: str, limit: float, spent: float | None) -> LimitError:
    if spent is None:
        return LimitError(f"A reply came without its usage, so the budget for {name} cannot hold.")
    return LimitError(f"The budget is spent: {name} reached {spent:g} of {limit:g}.")
