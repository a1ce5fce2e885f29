"""Guardrails: checks on what the user sends, what the model writes and what tools return."""

from __future__ import annotations

from collections.abc import AsyncIterator
from typing import Any

from rath.engine.middleware import Middleware, ToolRequest
from rath.errors import ConfigError
from rath.llm.messages import RathLLMChatRequest
from rath.llm.parts import File, Image, Text
from rath.middleware.guard.checker import Check, Checker
from rath.middleware.guard.reply import ReplyGuard
from rath.middleware.guard.results import checked_item, checked_part
from rath.tools.context import Context


class Guard(Middleware):
    """A guardrail, which checks text before it is sent, shown or stored.

    A check is a function `check(text, ctx)`, blocking or async. It returns `None` to pass the text,
    returns a string to replace it, or raises `GuardError` to end the run. It may run an agent as a
    judge.

    Args:
        input: Checks the user's messages, attached text files, answers, and reasons for denying.
        output: Checks the model's text, its reasoning, and the arguments of its tool calls.
        tool_result: Checks a tool's value, error, artifacts, progress and search results.
        arguments: Whether `output` also checks the arguments of tool calls.
    """

    def __init__(
        self,
        *,
        input: Check | None = None,
        output: Check | None = None,
        tool_result: Check | None = None,
        arguments: bool = True,
    ) -> None:
        checks = {"input": input, "output": output, "tool_result": tool_result}
        self._checks = {name: check for name, check in checks.items() if check is not None}
        self._arguments = arguments
        if not self._checks:
            raise ConfigError("Give Guard a check as input=, output= or tool_result=.")
        for name, check in self._checks.items():
            Checker.validate(name, check)
        # Define only the screens that are needed, so that the other steps of a run cost nothing
        # extra.
        if input is not None:
            vars(self)["screen_input"] = self._screen_input
        if output is not None or tool_result is not None:  # A server may run a search itself.
            vars(self)["screen_reply"] = self._screen_reply
        if tool_result is not None:
            vars(self)["screen_tool"] = self._screen_tool

    def _checker(self, name: str, ctx: Context[Any]) -> Checker:
        return Checker(name, self._checks.get(name), ctx)

    async def _screen_input(self, part: Text | Image | File, ctx: Context[Any]) -> Any:
        return await checked_part(self._checker("input", ctx), part)

    def _screen_reply(
        self, request: RathLLMChatRequest, ctx: Context[Any], items: AsyncIterator[Any]
    ) -> AsyncIterator[Any]:
        output, results = self._checker("output", ctx), self._checker("tool_result", ctx)
        return ReplyGuard(request, output, results, self._arguments).stream(items)

    async def _screen_tool(self, call: ToolRequest, ctx: Context[Any], item: Any) -> Any:
        return await checked_item(self._checker("tool_result", ctx), item)

    def __repr__(self) -> str:
        return f"<Guard of {', '.join(self._checks)}>"
