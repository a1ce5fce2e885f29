"""Streaming the partial value of a structured output while its text arrives."""

import re
from typing import Any

from pydantic_core import from_json

from rath._base.jsonvalue import freeze
from rath.engine.scope import Scope
from rath.events import Event, PartialOutput, Retrying, TextDelta

_FENCE = re.compile(r"\A\s*(```\w*\s)?")
# Each event holds the whole value. Beyond this length they become rarer, so that their total size
# stays linear.
_EVERY_DELTA_CHARS = 2000
_NOTHING = object()


class PartialOutputs:
    """A listener that follows one agent's text, and sends `PartialOutput` to the other listeners.

    It reads only what listeners get, so it shows nothing that a guard has held back.
    """

    def __init__(self, scope: Scope) -> None:
        self._scope_id, self._listeners = scope.id, scope.listeners
        self._begin("")

    def _begin(self, step_id: str) -> None:
        self._step_id, self._pieces = step_id, list[str]()
        self._length = self._parsed = 0
        self._value: Any = _NOTHING

    def __call__(self, event: Event) -> None:
        if event.scope_id != self._scope_id:
            return
        if type(event) is Retrying:
            self._begin("")
        elif type(event) is TextDelta:
            if event.step_id != self._step_id:
                self._begin(event.step_id)
            self._pieces.append(event.text)
            self._length += len(event.text)
            if self._length <= _EVERY_DELTA_CHARS or self._length > self._parsed * 1.02:
                self._send(event.path)

    def finish(self, path: tuple[str, ...]) -> None:
        """The answer is whole, so send what has not been sent."""
        if self._length > self._parsed:
            self._send(path)

    def _send(self, path: tuple[str, ...]) -> None:
        self._parsed = self._length
        text = _FENCE.sub("", "".join(self._pieces))
        try:
            value = freeze(from_json(text, allow_partial="trailing-strings", allow_inf_nan=False))
        except (ValueError, TypeError):  # It is no JSON, or not yet.
            return
        if value != self._value:
            self._value = value
            event = PartialOutput(value, path=path, scope_id=self._scope_id, step_id=self._step_id)
            for listener in self._listeners:
                listener(event)
