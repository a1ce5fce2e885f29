"""The output of a run's unfinished steps, which only this process has."""

import attrs

from rath.engine.scope import current_scope
from rath.events import Event, PartialOutput, Retrying, TextDelta, ToolProgress
from rath.journal import keys


@attrs.frozen(eq=False)
class Draft:
    """The text that one try of a model request has streamed so far."""

    first: TextDelta
    pieces: list[str] = attrs.field(factory=list)


@attrs.frozen
class Preview:
    """The output of a run's unfinished steps, by step key.

    Attributes:
        latest: Each step's latest progress or partial value.
    """

    drafts: dict[str, Draft] = attrs.field(factory=dict)
    latest: dict[str, ToolProgress | PartialOutput] = attrs.field(factory=dict)

    def handle(self, event: Event) -> None:
        """Handle an event. Listeners are called inside the step that emits it, on any thread."""
        step = current_scope().step
        while step and keys.is_real_call(step.key):
            step = step.outer.step
        key = step.key if step else ""
        if isinstance(event, ToolProgress | PartialOutput):
            self.latest[key] = event
        elif isinstance(event, Retrying):
            self.drafts.pop(key, None)
        elif isinstance(event, TextDelta) and key:
            draft = self.drafts.get(key) or self.drafts.setdefault(key, Draft(event))
            draft.pieces.append(event.text)
