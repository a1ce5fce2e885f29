"""What this process knows of a run's steps that are under way, and the store does not."""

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
    """Both by the key of the step.

    Attributes:
        latest: Its last progress or partial value, which replaces any before it.
    """

    drafts: dict[str, Draft] = attrs.field(factory=dict)
    latest: dict[str, ToolProgress | PartialOutput] = attrs.field(factory=dict)

    def hear(self, event: Event) -> None:
        """A listener is called inside the step that speaks, on any thread."""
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
