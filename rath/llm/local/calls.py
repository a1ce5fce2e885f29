"""Separating a local model's tool calls from its answer while the text streams."""

import json
import re
from collections.abc import Collection

from rath._base.jsonvalue import freeze, loads
from rath.errors import DataError
from rath.llm.parts import ToolCall

OPEN, CLOSE = "<tool_call>", "</tool_call>"
# Small models sometimes leave the tags out. This is how such a reply starts, less white space.
_BARE = tuple(
    fence + start for fence in ("", "```", "```json") for start in ('{"name"', '[{"name"')
)
_NAME = re.compile(r"""["']?name["']?\s*:\s*["']([^"']+)""")
_ARGUMENTS = re.compile(r"""["']arguments["']\s*:\s*""")
_UNNAMED = "unnamed_tool"


class CallSplitter:
    """Passes the answer on, and buffers everything from the first tool call onwards."""

    def __init__(self, tool_names: Collection[str]) -> None:
        self._names = tool_names
        self._state = "start"
        self._held = ""

    def feed(self, text: str) -> str:
        """Add `text`, and return the part that is certainly answer and not a tool call."""
        if not self._names:
            return text
        self._held += text
        if self._state == "start":
            start = "".join(self._held.split())
            if start.startswith(_BARE):
                self._state = "bare"
            elif not any(bare.startswith(start) for bare in _BARE):
                self._state = "answer"
        if self._state != "answer":
            return ""
        at = self._held.find(OPEN)
        if at >= 0:
            self._state = "calls"
        elif (at := self._held.rfind("<")) < 0 or not OPEN.startswith(self._held[at:]):
            at = len(self._held)
        answer = self._held[:at].rstrip()
        self._held = self._held[len(answer) :]
        return answer

    def finish(self) -> tuple[str, list[ToolCall]]:
        """The rest of the answer, and the calls."""
        held = self._held
        if self._state == "bare" and (name := _NAME.search(held)) and name[1] in self._names:
            held = OPEN + held.strip().strip("`").removeprefix("json")
        answer, opened, rest = held.partition(OPEN)
        calls: list[ToolCall] = []
        while opened:
            rest = rest.lstrip()
            try:  # A string within the JSON may hold a tag.
                end = json.JSONDecoder().raw_decode(rest)[1]
            except (ValueError, RecursionError):
                end = 0
            tag = re.search(f"{OPEN}|{CLOSE}|\\Z", rest[end:])
            end += tag.start() if tag else 0
            calls += _calls(rest[:end].strip())
            _, opened, rest = rest[end:].partition(OPEN)
        return (answer.rstrip() if calls else answer), calls


def _calls(block: str) -> list[ToolCall]:
    try:
        value = freeze(loads(block))
        return [_call(item) for item in (value if isinstance(value, list) else [value])] or [
            ToolCall("", _UNNAMED, block)
        ]
    except DataError:
        pass
    name, key = _NAME.search(block), _ARGUMENTS.search(block)
    arguments = block[key.end() :] if key else block
    try:
        loads(arguments.strip() or "{}")
        # Keep the whole block, so that a malformed call is not run as a valid one.
        arguments = block
    except DataError:
        pass
    return [ToolCall("", name[1] if name else _UNNAMED, arguments)]


def _call(item: object) -> ToolCall:
    if not (isinstance(item, dict) and isinstance(item.get("name"), str) and item["name"]):
        return ToolCall("", _UNNAMED, json.dumps(item, ensure_ascii=False))
    # Arguments under some other key must not pass for a call with none.
    arguments = item.get("arguments", item if len(item) > 1 else {})
    return ToolCall("", item["name"], json.dumps(arguments, ensure_ascii=False))
