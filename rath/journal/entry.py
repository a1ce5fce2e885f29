"""What a journal holds: an entry for each finished step, and a record of each pause."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, Literal

import attrs

from rath.session.chunk import Chunk

PauseState = Literal["pending", "granted", "denied", "answered", "used", "withdrawn"]
OPEN_STATES = ("pending", "granted", "answered")


@attrs.frozen
class StepInput:
    """What a step is asked to do.

    Attributes:
        hash: Of its session or its arguments.
        last: The end of that input, to show how it differs.
        prompt: Its instructions and tools, which only a replay compares.
        model: The model that the program names for it, which only a replay compares.
    """

    hash: str
    last: Chunk | None = None
    prompt: Chunk | None = None
    model: str | None = None


@attrs.frozen
class Entry:
    """The stored form of a step. A reply or a tool's result is its first chunk.

    `data` has the `step` for the trace, the `name` and `input` that a later attempt must match,
    and a `value` or an `error`. `prompt` and `last` are digests of chunks in this or an earlier
    entry, which show what was asked. The entry of an unfinished step has neither an outcome nor
    chunks. An `attachment` is for the store's other tables, and is not part of the journal.
    """

    key: str
    data: Mapping[str, Any]
    chunks: tuple[Chunk, ...] = ()
    attachment: object = attrs.field(default=None, eq=False, repr=False)

    @property
    def kind(self) -> str:
        return str(self.data["step"]["kind"])

    @property
    def label(self) -> str:
        return f"the {self.kind} {self.data['name']!r}"

    @property
    def started(self) -> float:
        return float(self.data["step"]["started"])

    @property
    def ended(self) -> float:
        return self.started + float(self.data["step"]["seconds"])


@attrs.frozen
class Pause:
    """Something that a step asked of a person, and what has become of it.

    Attributes:
        key: The step's.
        data: What was asked, as JSON.
        state: A grant or an answer is `"used"` once its step has acted on it. A pause is
            `"withdrawn"` when its step asks something else instead.
        answer: The reason for a denial, or as JSON an answer or the arguments that a grant changes.
            In a pause that is pending again, it is what the step has refused.
    """

    id: str
    key: str
    data: Mapping[str, Any]
    state: PauseState = "pending"
    answer: str | None = None

    @property
    def is_open(self) -> bool:
        """Whether the run still has to act on it."""
        return self.state in OPEN_STATES

    @property
    def is_question(self) -> bool:
        """Whether it is a question. Otherwise it is an approval."""
        return "question" in self.data

    @property
    def label(self) -> str:
        if self.is_question:
            return f"the {self.state} question {self.data['question']!r:.200}"
        return f"the {self.state} call of {self.data['name']!r}"
