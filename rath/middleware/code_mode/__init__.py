"""Code mode: the model writes Python that calls its tools, and a sandbox runs it."""

from __future__ import annotations

import datetime
import json
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import attrs

from rath.engine.function import step
from rath.engine.scope import current_context
from rath.errors import ConfigError, ToolError
from rath.llm.parts import File, Image
from rath.middleware.code_mode.functions import Function, functions_of
from rath.tools.collect import Dispatcher, Toolset, collect_tools, enabled_tools, expand_tools
from rath.tools.context import Context
from rath.tools.tool import Tool

if TYPE_CHECKING:
    from rath.middleware.code_mode.sandbox import Limits, Outcome

MAX_CODE_CHARS = 100_000
_CALLS_SHOWN = 8

_SCHEMA = {
    "properties": {"code": {"type": "string", "description": "The Python program."}},
    "required": ["code"],
    "additionalProperties": False,
}
_DESCRIPTION = """\
Run a Python program in a sandbox. You get what it prints, and the value of its last expression. \
Loop, filter and add up in the code, and return only what you need. Each program starts afresh.

It has no files, network or environment, and no packages such as numpy. It can import json, re, \
math, datetime, decimal, statistics, collections, itertools, functools, dataclasses, csv and \
random. It cannot use yield or del. Limits: {seconds:g} s of computing, {max_calls:,} calls and \
{max_output_chars:,} characters of output."""
_FUNCTIONS = """

These functions are defined already. Call them without await, and not from map() or a sort key. \
They take and return JSON values, so a record is a dict and a date is a string. One that fails \
raises RuntimeError, and one that a person denies raises PermissionError.

"""


class CodeMode(Toolset):
    """Gives an agent the tool `run_python(code)`, in which each of `tools` is a plain function.

    Each call from the code is a recorded step, to which the tool's approval and the run's
    middleware and budget apply. So a call can pause the run, and a resume does not repeat it. This
    needs the `code` extra.

    Args:
        tools: Functions, tools, workflows and MCP servers, as for an agent.
        seconds: How long one program may compute. Time spent in its tool calls does not count.
        memory_mb: The memory that one program may hold, in MiB.
        max_calls: How many tool calls one program may make.
        max_output_chars: How much of a program's printed output, and of its value, the model
            receives.
        name: The tool's name.

    Raises:
        ConfigError: A limit is not a positive number, or a tool cannot be called from code.
    """

    def __init__(
        self,
        tools: Iterable[Any] = (),
        *,
        seconds: float = 10,
        memory_mb: int = 128,
        max_calls: int = 1000,
        max_output_chars: int = 20_000,
        name: str = "run_python",
    ) -> None:
        from rath.middleware.code_mode.sandbox import Limits  # It needs the extra.

        self._limits = Limits(seconds, memory_mb, max_calls, max_output_chars)
        self._tools, self._name = collect_tools(tools), name
        single = tuple(each for each in self._tools if isinstance(each, Tool))
        self._latest = (single, single), self._tool(single, single)

    def __repr__(self) -> str:
        return f"<CodeMode {self._name}>"

    async def atools(self) -> Sequence[Tool]:
        """Return the one tool, whose description declares the currently enabled functions."""
        tools = shown = await expand_tools(self._tools)
        context = None
        with suppress(ConfigError):  # Outside a run, all are shown.
            context = current_context()
        if context is not None:
            shown = tuple((await enabled_tools(tools, context)).values())
        made_for, made = self._latest
        if made_for != (tools, shown):  # Declaring the functions is slow.
            self._latest = (tools, shown), (made := self._tool(tools, shown))
        return [made]

    def _tool(self, tools: Sequence[Tool], shown: Sequence[Tool]) -> Tool:
        # `Dispatcher` validates the tools in the way that code needs: each must be a single tool
        # that rath runs itself.
        callable_tools = Dispatcher(self._name, "", tools).targets.values()
        functions, limits = functions_of(callable_tools), self._limits

        async def run_python(code: str, ctx: Context[Any]) -> Any:
            return await _Program(functions, limits, ctx).run(code)

        stubs = "\n\n".join(each.stub() for each in functions.values() if each.tool in shown)
        return Tool(
            self._name,
            _DESCRIPTION.format(**attrs.asdict(limits)) + (stubs and _FUNCTIONS + stubs),
            _SCHEMA,
            run_python,
            parallel=all(each.parallel for each in tools),
            instructions="\n\n".join(filter(None, {each.instructions: 0 for each in shown})),
        )


async def now() -> str:
    """The time of a program's frozen clock. It runs as a step, so a resume sees the same time."""
    return datetime.datetime.now(datetime.UTC).isoformat()


class _Program:
    """One call of `run_python`. A resume reruns it, with its tool results from the journal."""

    def __init__(
        self, functions: Mapping[str, Function], limits: Limits, ctx: Context[Any]
    ) -> None:
        self._functions, self._limits, self._ctx = functions, limits, ctx
        self._calls: list[tuple[str, str]] = []
        self._attachments: dict[str, Image | File] = {}

    async def run(self, code: str) -> Any:
        from rath.middleware.code_mode.sandbox import Sandbox

        if len(code) > MAX_CODE_CHARS:
            raise ToolError(f"The code is over {MAX_CODE_CHARS:,} characters, so it did not run.")
        clock = datetime.datetime.fromisoformat(await step(now))
        sandbox = Sandbox(self._limits, clock, seed=self._ctx.idempotency_key)
        outcome = await sandbox.run(code, self._functions, self._call)
        if outcome.error is not None:
            raise ToolError(self._report(outcome))
        text = "\n".join(filter(None, (outcome.printed.rstrip("\n"), outcome.value)))
        shown = [part for label, part in self._attachments.items() if label in text]
        return [text, *shown] if shown else text or "The code ran. It gave no value and no output."

    def _call(self, name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """Handle one call from the code. This runs on the sandbox's thread."""
        function = self._functions[name]
        arguments = function.bind(args, kwargs)
        text = f"{name}({json.dumps(arguments, ensure_ascii=False)[1:-1]:.150})"
        try:
            value = self._ctx.call(function.tool, **arguments)
        except ToolError as error:
            self._calls.append((name, f"{text}: {'denied' if error.denied else 'failed'}"))
            raise
        self._calls.append((name, f"{text}: done"))
        return self._with_labels(value)

    def _with_labels(self, value: Any) -> Any:
        """Replace each image or file with a label. The model sees those whose label is output."""
        if isinstance(value, Image | File):
            label = f"[File {len(self._attachments) + 1}: {value.filename or value.media_type}]"
            self._attachments[label] = value
            return label
        if isinstance(value, dict):
            return {key: self._with_labels(item) for key, item in value.items()}
        return list(map(self._with_labels, value)) if isinstance(value, list) else value

    def _report(self, outcome: Outcome) -> str:
        """Describe a failure with the calls already made, so the model does not repeat them."""
        lines = [outcome.error or ""]
        if self._calls:
            counts = Counter(name for name, _ in self._calls)
            made = ", ".join(f"{count:,} of {name}" for name, count in counts.items())
            lines.append(f"The calls that it had made are not undone: {made}. The last were:")
            lines += [text for _, text in self._calls[-_CALLS_SHOWN:]]
        if outcome.printed:
            lines.append(f"What it had printed ends with:\n{outcome.printed[-1000:]}")
        return "\n".join(lines)
