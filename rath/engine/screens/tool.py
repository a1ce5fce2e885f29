"""The screens of one tool call."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from typing import Any

import attrs

from rath._base.threads import cancel_and_wait
from rath.engine.middleware import Layer, ToolRequest
from rath.engine.real_calls import RealCall
from rath.engine.scope import find_error
from rath.engine.screens.private import PrivateScope, charge, checked, halt
from rath.engine.step import ActiveStep
from rath.errors import Paused, StopRun
from rath.events import Event, ToolProgress
from rath.tools.context import Context
from rath.tools.result import ToolResult


class ToolScreens:
    """Passes a call's result, error and events through `screen_tool`, innermost layer first."""

    def __init__(
        self, layers: Sequence[Layer], step: ActiveStep[Any], call: ToolRequest, ctx: Context[Any]
    ) -> None:
        self._layers, self._step, self._call, self._given = layers, step, call, ctx
        self._private = PrivateScope(step.scope)
        own = self._private.context
        self._context = attrs.evolve(ctx, _emit=own._emit, _ask=own._ask)
        self._passed: list[tuple[Any, str]] = []

    async def run(
        self, real: ActiveStep[Any], tool: Callable[[Context[Any]], Awaitable[Any]]
    ) -> Any:
        """Run the tool, and give its screened value or raise its screened error."""
        loop, events = asyncio.get_running_loop(), asyncio.Queue[Event | None]()

        def emit(event: Event | None) -> None:
            if self._step.scope.listeners or not isinstance(event, ToolProgress):
                with suppress(RuntimeError):  # A tool that has timed out may outlive the loop.
                    loop.call_soon_threadsafe(events.put_nowait, event)

        async def pass_events_on() -> None:
            while (event := await events.get()) is not None:
                if (event := await self._screened(event, Event | None, "an event")) is not None:
                    self._given._emit(event)

        passing = asyncio.create_task(pass_events_on())
        value, failure, finished = None, None, False
        try:
            try:
                value, finished = await tool(attrs.evolve(self._given, _emit=emit)), True
            except Exception as error:
                failure = error
                finished = not (real.branch.halted or find_error(failure, Paused, StopRun))
            emit(None)
            await passing
            if failure is None:
                return await self._value(value)
            if finished:
                failure = await self._screened(failure, Exception, "an exception")
        except BaseException:
            if finished and isinstance(real, RealCall):  # A resume must not repeat its effect.
                real.withhold_unchecked()
            raise
        finally:
            await cancel_and_wait([passing])
            await charge(self._step, self._private.take_requests())
        raise failure

    def has_passed(self, value: Any) -> Any:
        """Note that a value has been screened as it is now, and return it."""
        self._passed.append((value, repr(value)))
        return value

    async def from_middleware(self, value: Any) -> Any:
        """Screen what middleware has returned, if it is new or was changed in place."""
        if any(value is known and repr(value) == shown for known, shown in self._passed):
            return value
        return self.has_passed(await self._value(value))

    async def _value(self, value: Any) -> Any:
        """A value that the tool or middleware has returned, after the screens."""
        given = value if isinstance(value, ToolResult) else ToolResult(value)
        try:
            result = await self._screened(given, ToolResult, "a ToolResult")
        finally:
            await charge(self._step, self._private.take_requests())
        return result if given is value or result.artifacts or result.citations else result.value

    async def _screened(self, item: Any, kind: Any, wanted: str) -> Any:
        for layer in reversed(self._layers):
            try:
                given = await self._private.call(
                    layer, "screen_tool", self._call, self._context, item
                )
                if (item := checked(given, kind, layer, "screen_tool", wanted)) is None:
                    break
            except BaseException as error:
                halt(layer, self._step, error)
                raise
        return item
