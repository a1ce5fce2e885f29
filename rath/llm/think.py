"""Tells a leading `<think>` block from the answer while the text streams."""

import re

from rath.events import ReasoningDelta, TextDelta

Delta = TextDelta | ReasoningDelta
_OPEN, _CLOSE = "<think>", "</think>"
_LONE_CLOSE = re.compile(r"^</think>|</think>$", re.MULTILINE)


def split_unopened(text: str) -> tuple[str, str] | None:
    """The thought and the answer, if the chat template opened a block that `text` closes.

    The tag counts only at the start or the end of a line, and outside a code fence, so that an
    answer can speak of it.
    """
    if _CLOSE not in text or not (found := _LONE_CLOSE.search(text)):
        return None
    thought = text[: found.start()]
    if _OPEN in thought or thought.count("```") % 2:
        return None
    return thought, text[found.end() :].lstrip()


class ThinkSplitter:
    """Turns pieces of text into deltas. Their sum does not depend on where the text was split.

    With `opened`, the text starts inside a block.
    """

    def __init__(self, opened: bool = False) -> None:
        self._state = "thinking" if opened else "start"
        self._held = ""  # What may be the first half of a tag.
        self._blank: list[str] = []  # Leading white space, until it is known what it leads.

    @property
    def thinking(self) -> bool:
        """Whether the text so far ends inside a block."""
        return self._state == "thinking"

    def feed(self, text: str) -> list[Delta]:
        """The deltas that are certain once `text` has arrived."""
        if self._state == "answer":
            return [TextDelta(text)] if text else []
        text, self._held = self._held + text, ""
        if self._state == "start":
            start = text.lstrip()
            self._blank.append(text[: len(text) - len(start)])
            if start.startswith(_OPEN):
                self._state, self._blank = "thinking", []
                return self.feed(start.removeprefix(_OPEN))
            self._held = start
            return [] if _OPEN.startswith(start) else self.finish()
        if self._state == "thinking":
            thought, closed, rest = text.partition(_CLOSE)
            if closed:
                self._state = "after"
            elif (at := text.rfind("<")) >= 0 and _CLOSE.startswith(text[at:]):
                thought, self._held = text[:at], text[at:]
            deltas: list[Delta] = [ReasoningDelta(thought)] if thought else []
            return deltas + self.feed(rest) if closed else deltas
        if not (text := text.lstrip()):
            return []
        self._state = "answer"
        return [TextDelta(text)]

    def finish(self) -> list[Delta]:
        """What was held back. A block that never closed is all reasoning."""
        kind = ReasoningDelta if self._state == "thinking" else TextDelta
        text = "".join(self._blank) + self._held
        self._state, self._held, self._blank = "answer", "", []
        return [kind(text)] if text else []
