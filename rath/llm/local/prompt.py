"""A request as the text that a local model continues.

rath renders the chat template itself. The engine would silently drop the tools if the template has
no place for them, and would return a malformed call as an answer.
"""

from __future__ import annotations

import json
import re
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NoReturn

import attrs

from rath._base.jsonvalue import well_formed
from rath.errors import ConfigError
from rath.llm.history import paired, strict_turns, valid_arguments, with_text_results
from rath.llm.local.calls import CLOSE, OPEN
from rath.llm.messages import RathLLMChatRequest, RathLLMMessage, ToolSpec
from rath.llm.parts import File, Image, Text, ToolCall, UnreadableAttachment, text_in

_TOOLS = """You can call these tools:
<tools>{tools}</tools>

When a tool can help with the user's latest request, reply with only the call, in this format:
<tool_call>[{{"name": "tool_name", "arguments": {{"argument": "value"}}}}]</tool_call>
Otherwise answer in plain words."""
_ANSWER = "Use this result to answer my question in plain words."
_RETRY = "Correct the call, or tell me what went wrong."


def offered(request: RathLLMChatRequest) -> tuple[tuple[ToolSpec, ...], bool]:
    """The tools that the model may call, and whether it must."""
    tools, choice = tuple(request.tools or ()), request.tool_choice
    if isinstance(choice, Mapping):
        function = choice.get("function", choice)
        choice = str(function.get("name") if isinstance(function, Mapping) else function)
    elif choice in (None, "auto", "none"):
        return (() if choice == "none" else tools), False
    elif choice == "required":
        return tools, bool(tools)
    if named := tuple(tool for tool in tools if tool.name == choice):
        return named, True
    names = ", ".join(tool.name for tool in tools) or "none"
    raise ConfigError(f"tool_choice names {choice!r}, which is not a tool. The tools are: {names}.")


def text_turns(messages: Sequence[RathLLMMessage], has_tools: bool) -> list[RathLLMMessage]:
    """The history in strict turns, with each text attachment written into its message."""
    return [
        attrs.evolve(m, content="\n\n".join(map(_text, m.parts)), parts=()) if m.parts else m
        for m in strict_turns(with_text_results(paired(messages)), has_tools)
    ]


def _text(part: Text | Image | File) -> str:
    if isinstance(part, Text):
        return part.text
    if (text := text_in(part)) is not None:
        return f"File {part.filename or '(unnamed)'}:\n{text}"
    raise UnreadableAttachment(
        f"A local model cannot read the {type(part).__name__.lower()} "
        f"{part.filename or part.media_type or 'at a URL'}. It takes text, and attached text "
        "files. Pass the content as text, or use another provider."
    )


def _json(value: object, ensure_ascii: bool = False, **options: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _refuse(message: str) -> NoReturn:
    raise ValueError(message)


class Template:
    """A model's chat template.

    Attributes:
        has_tools: Whether it lists tools, and writes calls in the markup that rath reads.
    """

    def __init__(
        self, source: str, tokens: Mapping[str, str] | None = None, control: Sequence[str] = ()
    ) -> None:
        from jinja2.sandbox import ImmutableSandboxedEnvironment

        jinja = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        jinja.filters["tojson"] = _json
        jinja.globals.update(tokens or {}, raise_exception=_refuse, strftime_now=time.strftime)
        # These tags only mark the spans to train on.
        self._jinja = jinja.from_string(re.sub(r"{%-?\s*(end)?generation\s*-?%}", "", source))
        self._control = re.compile("|".join(map(re.escape, control)) or "(?!)")
        user = RathLLMMessage("user", "?")
        called = RathLLMMessage("assistant", None, (ToolCall("1", "probe_call"),))
        result = RathLLMMessage("tool", "!", tool_call_id="1")
        probe = self._probe([user, called, result], "probe_tool")
        self.has_tools = "probe_tool" in probe and f'{OPEN}{{"name":"probe_call"' in probe
        self._has_system = "probe" in self._probe([RathLLMMessage("system", "probe"), user])

    @classmethod
    def read(cls, folder: Path) -> Template:
        """The template of the model in `folder`."""
        from jinja2 import TemplateError

        try:
            config = json.loads((folder / "tokenizer_config.json").read_bytes())
            source = config.get("chat_template")
            if (file := folder / "chat_template.jinja").exists():
                source = file.read_text("utf-8-sig")
            if isinstance(source, list):
                source = {entry["name"]: entry["template"] for entry in source}["default"]
            if source:
                tokens = {
                    key: token["content"] if isinstance(token, dict) else token
                    for key, token in config.items()
                    if key.endswith("_token") and isinstance(token, str | dict)
                }
                added = json.loads((folder / "tokenizer.json").read_bytes()).get("added_tokens", ())
                return cls(source, tokens, [t["content"] for t in added if t.get("special")])
        except (OSError, ValueError, LookupError, TypeError, AttributeError, TemplateError) as e:
            raise ConfigError(f"Cannot read the tokenizer files in {folder}: {e!r}") from e
        raise ConfigError(f"The model in {folder} has no chat template. Choose an instruct model.")

    def prompt(
        self, turns: Sequence[RathLLMMessage], tools: Sequence[ToolSpec], **settings: object
    ) -> str:
        """The text up to where the assistant starts to speak."""
        if tools and not self.has_tools:
            turns, tools = _prompted(turns, tools), ()
        if turns[0].role == "system" and not self._has_system:
            turns = strict_turns([RathLLMMessage("user", turns[0].content), *turns[1:]], True)
        try:
            return self._render(turns, tools, **settings)
        except Exception as error:  # A template is a program, and can fail in any way.
            raise ConfigError(f"The model's chat template refused the request: {error}") from error

    def call_start(self, tools: Sequence[ToolSpec]) -> str:
        """Return the first characters of a tool call. Prefilling them forces the model to call."""
        start = OPEN + ("\n" if self.has_tools else "[") + '{"name": '
        return start + (f'{_json(tools[0].name)}, "arguments":' if len(tools) == 1 else '"')

    def _probe(self, turns: list[RathLLMMessage], *tools: str) -> str:
        with suppress(Exception):
            return "".join(self._render(turns, [ToolSpec(t, "", {}) for t in tools]).split())
        return ""

    def _render(
        self, turns: Sequence[RathLLMMessage], tools: Sequence[ToolSpec], **settings: object
    ) -> str:
        return self._jinja.render(
            messages=self._escaped([_message(turn) for turn in turns]),
            tools=self._escaped([{"type": "function", "function": _tool(t)} for t in tools])
            or None,
            add_generation_prompt=True,
            **settings,
        )

    def _escaped(self, value: Any) -> Any:
        """Break up control tokens with a zero-width space, so that text cannot end a turn."""
        if isinstance(value, str):
            value = well_formed(value)
            return self._control.sub(lambda token: f"{token[0][0]}\u200b{token[0][1:]}", value)
        if isinstance(value, Mapping):
            return {self._escaped(key): self._escaped(item) for key, item in value.items()}
        return [self._escaped(item) for item in value] if isinstance(value, list | tuple) else value


def _tool(tool: ToolSpec) -> dict[str, Any]:
    return {"name": tool.name, "description": tool.description, "parameters": tool.schema}


def _listed(tool: ToolSpec) -> dict[str, Any]:
    """A flat tool in the shape of a call. Shown a schema, a small model copies its keywords."""
    hints = {}
    for name, schema in tool.schema.get("properties", {}).items():
        kind = schema.get("type") if isinstance(schema, Mapping) else None
        if kind not in ("string", "integer", "number", "boolean"):
            return _tool(tool)
        about = schema.get("format") or schema.get("description") or kind
        hints[name] = " | ".join(map(str, schema.get("enum", ()))) or f"<{about}>"
    return {"name": tool.name, "description": tool.description, "arguments": hints}


def _call(call: ToolCall) -> dict[str, Any]:
    return {"name": call.name, "arguments": json.loads(valid_arguments(call.arguments))}


def _message(turn: RathLLMMessage) -> dict[str, Any]:
    message: dict[str, Any] = {"role": turn.role, "content": turn.content or ""}
    if turn.tool_calls:
        message["tool_calls"] = [
            {"id": call.id, "type": "function", "function": _call(call)} for call in turn.tool_calls
        ]
    if turn.role == "tool":
        message |= {"tool_call_id": turn.tool_call_id, "name": turn.name}
    return message


def _prompted(turns: Sequence[RathLLMMessage], tools: Sequence[ToolSpec]) -> list[RathLLMMessage]:
    """Write tools, calls and results as ordinary turns, for a template without tool support."""
    told = []
    for turn, after in zip(turns, [*turns[1:], None], strict=True):
        if turn.tool_calls:
            calls = _json([_call(call) for call in turn.tool_calls])
            turn = RathLLMMessage("assistant", f"{turn.content or ''}{OPEN}{calls}{CLOSE}")
        elif turn.role == "tool":
            verb, ask = ("failed", _RETRY) if turn.is_error else ("returned", _ANSWER)
            text = f"The tool {turn.name} {verb}:\n{turn.content}"
            last = after is None or after.role == "assistant"
            turn = RathLLMMessage("user", f"{text}\n\n{ask}" if last else text)
        told.append(turn)
    listing = _TOOLS.format(tools=_json([_listed(tool) for tool in tools]))
    return strict_turns([*told, RathLLMMessage("system", listing)], True)
