"""`ctx.ask`: a question to the user, as a step whose result is the answer."""

from __future__ import annotations

import itertools
from typing import Any

import attrs

from rath._base.jsonvalue import digest, dumps, freeze, loads
from rath._base.schema import json_schema, parse_json
from rath.engine.pause import answered
from rath.engine.scope import Scope
from rath.engine.step import ActiveStep, Saved, Work, step
from rath.errors import ConfigError, DataError
from rath.journal.entry import Entry, Pause, StepInput
from rath.journal.journal import diverged


def ask(scope: Scope, text: str, kind: Any) -> ActiveStep[Any]:
    """Reserve the question's position in the order of steps. Await the result for the answer."""
    if not isinstance(text, str) or not text.strip():
        raise ConfigError(f"ctx.ask takes the question's text first, not {text!r:.100}.")
    return step("question", text, lambda: StepInput(digest(text)), _Question(text, kind), scope)


class _Question(Work[Any]):
    def __init__(self, text: str, kind: Any) -> None:
        self._asked = {"question": text, "schema": freeze(json_schema(kind))}
        self._kind = kind
        self._answer: Any = None

    async def run(self, step: ActiveStep[Any]) -> Any:
        step.reach_pauses()
        # An answer applies only to the exact question, so a reworded one is asked again.
        ids = (digest([step.outer.id, step.id, self._asked, n])[:16] for n in itertools.count())
        spent = {pause.id for pause in step.pauses.values() if pause.state == "withdrawn"}
        id = next(id for id in ids if id not in spent)
        pause = step.pauses.get(id) or Pause(id, step.key, self._asked | {"path": step.outer.path})
        others = [other for other in step.pauses.values() if other.is_open and other is not pause]
        pause, value = await answered(step, pause, self._accept, others)
        if id in step.pauses:
            await step.save_pauses(attrs.evolve(pause, state="used"))
        step.detail["answer"] = self._answer = freeze(loads(pause.answer or "null"))
        return value

    def _accept(self, pause: Pause) -> Any:
        try:
            return parse_json(self._kind, pause.answer or "null")
        except DataError as error:
            raise DataError(f"The answer does not fit the question: {error}") from None

    def encode(self, result: Any) -> Saved:
        return self._answer, None

    def decode(self, entry: Entry, step: ActiveStep[Any]) -> Any:
        try:
            return parse_json(self._kind, dumps(entry.data["value"]))
        except DataError:
            step.branch.stop_run(diverged(f"the answer to {step.label} no longer fits its type"))
