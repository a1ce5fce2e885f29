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
    """A step's input, which must match the recorded one on a resume.

    Attributes:
        hash: A hash of the step's session or arguments.
        last: The last chunk of that input, used to show a difference.
        prompt: The instructions and tools. Only a replay in a test compares them.
        model: The configured model. Only a replay in a test compares it.
    """

    hash: str
    last: Chunk | None = None
    prompt: Chunk | None = None
    model: str | None = None


@attrs.frozen
class Entry:
    """The stored form of a step. A reply or a tool's result is its first chunk.

    `data` holds the `step` for the trace, the `name` and `input` that a later attempt must match,
    and either a `value` or an `error`. Its `prompt` and `last` are digests of chunks in this or an
    earlier entry, which are used to show what was asked. An unfinished step's entry has no outcome
    and no chunks.

    `attachment` carries data for the store's other tables, and is not part of the journal.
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
    """An approval or a question that a step raised, and its current state.

    Attributes:
        key: The key of that step.
        data: What was asked, as JSON.
        state: A grant or an answer is `"used"` once its step has acted on it. A pause is
            `"withdrawn"` when its step asks something else instead.
        answer: The reason for a denial, or the JSON of an answer or of a grant's changed arguments.
            If the pause is pending again, this is the value that the step rejected.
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
