"""Asking the person at the terminal for a verdict or an answer. Ctrl-D raises `EOFError`."""

import json
import sys
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from rath._base.terminal import exact, printable
from rath.cli.printer import EventPrinter
from rath.cli.values import expected, member_schema, typed_value
from rath.engine.verdict import fitting_answer
from rath.errors import DataError
from rath.session.approval import Answer, Approval, Grant, Question, Verdict

_MARGIN = " " * 9
_LEFT_OUT = object()


def ask_for_verdict(approval: Approval, printer: EventPrinter) -> Verdict:
    asker = " > ".join(approval.path)
    printer.line("approve", f"{asker} wants to call {approval.name}", "bold yellow")
    _show(approval.arguments)
    if approval.warning:
        printer.line("warning", approval.warning, "bold yellow")
    _discard_typed_ahead()
    schema, changes = approval.schema or {}, dict[str, Any]()
    while (reply := _line("Allow it? y, n, e to edit, or a reason to deny")).lower() == "e":
        print(f"{_MARGIN}Enter keeps a value.")
        changes |= _members(schema, printer, required=())
        _show({**approval.arguments, **changes})
    if reply.lower() in ("y", "yes"):
        return Grant(**changes)
    return False if reply.lower() in ("", "n", "no") else reply


def ask_for_answer(question: Question, printer: EventPrinter) -> Answer:
    printer.line("question", f"{' > '.join(question.path)} asks: {question.text}", "bold yellow")
    if question.warning:
        printer.line("warning", question.warning, "bold yellow")
    _discard_typed_ahead()
    if "properties" in (schema := question.schema):
        return Answer(_members(schema, printer, required=schema.get("required", ())))
    return Answer(_value("Your answer", schema, printer, required=True))


def _members(schema: Mapping[str, Any], printer: EventPrinter, required: Any) -> dict[str, Any]:
    values = {
        name: _value(exact(name), member_schema(schema, name) or {}, printer, name in required)
        for name in schema.get("properties", ())
    }
    return {name: value for name, value in values.items() if value is not _LEFT_OUT}


def _value(label: str, schema: Mapping[str, Any], printer: EventPrinter, required: bool) -> Any:
    """Ask until what is typed fits."""
    while (text := _line(f"{label} ({expected(schema)})")) or required:
        try:
            if (value := fitting_answer(schema, typed_value(schema, text))) != "":
                return value
        except DataError as error:
            printer.line("invalid", str(error).partition(": ")[2], "yellow")
    return _LEFT_OUT


def _line(prompt: str) -> str:
    return printable(input(f"{_MARGIN}{prompt}: ").strip())


def _show(arguments: Mapping[str, Any]) -> None:
    for line in json.dumps(arguments, indent=2, ensure_ascii=False).split("\n"):
        print(f"{_MARGIN}{exact(line)}")


def _discard_typed_ahead() -> None:
    """What was typed before the question appeared does not answer it."""
    if sys.platform != "win32":
        import termios

        with suppress(termios.error):
            termios.tcflush(sys.stdin, termios.TCIFLUSH)
