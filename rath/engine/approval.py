"""Getting a person's approval for exactly the values that a tool will run with."""

from __future__ import annotations

import dataclasses
import itertools
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import attrs

from rath._base.jsonvalue import MAX_DEPTH, digest, dumps, freeze, loads
from rath.engine.pause import answered
from rath.engine.step import ActiveStep
from rath.errors import DataError, RunError
from rath.journal.entry import Pause
from rath.journal.journal import diverged
from rath.llm.parts import ToolCall
from rath.tools.tool import Tool

_BEGUN = "An earlier try of this call was begun, and may have taken effect."
# The placeholders that are shown for an object or a secret.
_NOT_THE_VALUE = re.compile(r"<\w+>|\*{10}")


class Refused(RunError):
    """The call did not run, for a reason that the model can act on."""


class Denied(Refused):
    """A person denied the call, for this `reason`."""

    def __init__(self, message: str, reason: str) -> None:
        super().__init__(message)
        self.reason = reason


def check_approvals(step: ActiveStep[Any], tools: Mapping[str, Tool]) -> None:
    """Raise `DivergedError` unless the calls awaiting a verdict could still run as shown."""
    for pause in step.pauses.values():
        if pause.is_open or pause.state == "used":
            name = pause.data["name"]
            if (tool := tools.get(name)) is None:
                how = f"the call of {name!r} is {pause.state}, and that tool is gone or disabled"
                step.branch.stop_run(diverged(how))
            if pause.is_open:
                _as_shown(step, tool, pause)
    step.reach_pauses()


async def approved(
    step: ActiveStep[Any],
    number: int,
    tool: Tool,
    call: ToolCall,
    values: Mapping[str, Any],
    *,
    needed: bool,
) -> tuple[Mapping[str, Any], Pause | None]:
    """Get approval if needed. Return the values to run with, and the grant that was used.

    `number` says which of the step's real calls this is.

    Raises:
        Denied: The call was denied.
        ApprovalRequired: Nobody has decided yet.
    """
    earlier = [pause for pause in step.pauses.values() if pause.data.get("number", 1) == number]
    if not needed and not earlier:
        return values, None
    used = [pause for pause in step.pauses.values() if pause.state == "used"]
    same = call.name, call.arguments
    begun = any(p in earlier or (p.data["name"], p.data["text"]) == same for p in used)
    # A grant is used up when the tool starts. If the tool is then interrupted, it needs a new one.
    ids = (
        digest([step.outer.id, call.id, call.name, call.arguments, n])[:16]
        for n in itertools.count()
    )
    spent = {pause.id for pause in step.pauses.values() if pause.state in ("used", "withdrawn")}
    id = next(id for id in ids if id not in spent)
    # A denial stands even if middleware has changed the arguments since.
    pause = step.pauses.get(id) or next((p for p in earlier if p.state == "denied"), None)
    text = call.arguments
    if pause is None:
        # The interrupted try ran with a person's changes, so ask about the changed call.
        tries = [p for p in used if (p.data["name"], p.data["text"]) == same]
        if changes := _changes(tries[-1]) if tries else {}:
            values = tool._parse(text := _with(text, changes))
        data: dict[str, Any] = {"name": call.name, "arguments": _shown(tool, text, values)}
        data |= {"call_id": call.id, "path": step.outer.path, "text": call.arguments}
        data |= {"number": number, "warning": _BEGUN if begun else None, "complete": True}
        pause = Pause(id, step.key, data | {"schema": freeze(tool.schema), "changes": changes})
    elif pause.is_open:
        text, values = _as_shown(step, tool, pause)

    def edited(verdict: Pause) -> Mapping[str, Any]:
        if verdict.state != "granted" or verdict.answer is None:
            return values
        try:
            return tool._parse(_with(text, loads(verdict.answer)))
        except DataError as error:
            raise DataError(f"The changed arguments do not fit the tool: {error}") from None

    replaced = [p for p in earlier if p.is_open and p is not pause]
    pause, granted = await answered(step, pause, edited, replaced)
    if pause.state == "granted":
        await step.save_pauses(attrs.evolve(pause, state="used"))
        return granted, pause
    if step.pauses.get(pause.id, pause).state != pause.state:
        await step.save_pauses(pause)
    await step.abandon_inside()
    outcome = (
        f"was denied, and was not tried again. {_BEGUN}"
        if begun
        else "was denied, and did not run."
    )
    reason = pause.answer or ""
    raise Denied(f"The call {outcome} {reason}".strip(), reason)


def last_edit(step: ActiveStep[Any]) -> tuple[Mapping[str, Any], Mapping[str, Any]] | None:
    """If a person edited the last approved call, the arguments shown and the changes made."""
    used = [pause for pause in step.pauses.values() if pause.state == "used"]
    if used and (changes := _changes(used[-1])):
        return used[-1].data["arguments"], changes
    return None


def _changes(grant: Pause) -> Mapping[str, Any]:
    """The changes in this grant, on top of those from an interrupted earlier try."""
    return {**grant.data.get("changes", {}), **loads(grant.answer or "{}")}


def _with(text: str, changes: Mapping[str, Any]) -> str:
    return dumps({**loads(text.strip() or "{}"), **changes}) if changes else text


def _shown(tool: Tool, text: str, values: Mapping[str, Any]) -> Mapping[str, Any]:
    """The arguments as the model wrote them, with each default that it left out, at any depth."""
    every = {name: _as_json(value) for name, value in {**tool._defaults, **values}.items()}
    shown: Mapping[str, Any] = freeze(_filled(loads(text.strip() or "{}"), every))
    return shown


def _as_json(value: Any, depth: int = 0) -> Any:
    """A value as the JSON that would construct it, without a record's computed fields."""
    if depth < MAX_DEPTH - 1:
        if isinstance(value, list | tuple):
            return [_as_json(item, depth + 1) for item in value]
        with suppress(DataError):
            if (members := value if isinstance(value, Mapping) else _inputs(value)) is None:
                return freeze(value)
            return freeze({name: _as_json(item, depth + 1) for name, item in members.items()})
    return f"<{type(value).__name__}>"


def _inputs(record: Any) -> Mapping[str, Any] | None:
    kind = type(record)
    if attrs.has(kind):
        return {f.alias: getattr(record, f.name) for f in attrs.fields(kind) if f.init}
    if dataclasses.is_dataclass(kind):
        return {f.name: getattr(record, f.name) for f in dataclasses.fields(kind) if f.init}
    if (fields := getattr(kind, "model_fields", None)) is None or "root" in fields:
        return None
    aliases = {name: field.validation_alias for name, field in fields.items()}
    return {a if isinstance(a, str) else n: getattr(record, n) for n, a in aliases.items()}


def _filled(written: Any, whole: Any) -> Any:
    if isinstance(written, dict) and isinstance(whole, dict):
        given = {name: _filled(value, whole.get(name)) for name, value in written.items()}
        return given | {name: value for name, value in whole.items() if name not in written}
    if isinstance(written, list) and isinstance(whole, list) and len(written) == len(whole):
        return list(map(_filled, written, whole))
    return written


def _as_shown(step: ActiveStep[Any], tool: Tool, pause: Pause) -> tuple[str, Mapping[str, Any]]:
    """The arguments as they were shown, as JSON and as values, even if a default has changed."""
    text, shown = _with(pause.data["text"], pause.data.get("changes", {})), pause.data["arguments"]
    with suppress(DataError):
        values = tool._parse(text)
        # Release 0.1.0 showed no defaults, so its approvals bind only what the model wrote.
        if not pause.data.get("complete") or (now := _shown(tool, text, values)) == shown:
            return text, values
        text = dumps(_pinned(loads(text.strip() or "{}"), shown, now))
        if _shown(tool, text, values := tool._parse(text)) == shown:
            return text, values
    how = f"the call of {tool.name!r} is {pause.state} with arguments that no longer fit the tool"
    return step.branch.stop_run(diverged(how))


def _pinned(written: Any, shown: Any, now: Any) -> Any:
    """`written`, plus each value from `shown` that would be different `now`."""
    if isinstance(written, dict) and isinstance(shown, dict) and isinstance(now, dict):
        changed = (name for name in shown if name not in now or shown[name] != now[name])
        return written | {n: _pinned(written.get(n), shown[n], now.get(n)) for n in changed}
    if isinstance(written, list) and isinstance(shown, list) and isinstance(now, list):
        return list(map(_pinned, written, shown, now))
    if _NOT_THE_VALUE.search(dumps(shown)):
        raise DataError("The value was not shown, so it cannot be passed.")
    return shown
