"""Separating a leading `<think>` block from the answer while the text streams."""

import re

from rath.events import ReasoningDelta, TextDelta

Delta = TextDelta | ReasoningDelta
_OPEN, _CLOSE = "<think>", "</think>"
_LONE_CLOSE = re.compile(r"^</think>|</think>$", re.MULTILINE)


def split_unopened(text: str) -> tuple[str, str] | None:
    """Split text that has only a closing tag, because the chat template wrote the opening one.

    Return the reasoning and the answer, or `None`. The tag counts only at the start or end of a
    line and outside a code fence, so that an answer can mention it.
    """
    if _CLOSE not in text or not (found := _LONE_CLOSE.search(text)):
        return None
    thought = text[: found.start()]
    if _OPEN in thought or thought.count("```") % 2:
        return None
    return thought, text[found.end() :].lstrip()


class ThinkSplitter:
    """Turns pieces of text into deltas. The result does not depend on where the pieces split.

    With `opened`, the text starts inside a block.
    """

    def __init__(self, opened: bool = False) -> None:
        self._state = "thinking" if opened else "start"
        self._held = ""  # What may be the first half of a tag.
        self._blank: list[str] = []  # Leading white space, held until the next text arrives.

    @property
    def thinking(self) -> bool:
        """Whether the text so far ends inside a block."""
        return self._state == "thinking"

    def feed(self, text: str) -> list[Delta]:
        """Add `text`, and return the deltas that later text cannot change."""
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
        """Return the buffered text. A block that never closed counts as reasoning."""
        kind = ReasoningDelta if self._state == "thinking" else TextDelta
        text = "".join(self._blank) + self._held
        self._state, self._held, self._blank = "answer", "", []
        return [kind(text)] if text else []
