"""Redaction: a guard's check that replaces personal data with labels."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Sequence

import attrs

from rath.errors import ConfigError
from rath.middleware.redact.finders import (
    LONGEST_ESCAPE,
    Emails,
    Finder,
    Ibans,
    OwnPattern,
    Span,
    unescaped,
)
from rath.middleware.redact.numbers import Cards, Phones

_KINDS = ("email", "phone", "card", "iban")
_SHORT_TAIL = 256  # Up to this many held characters are looked at again with each delta.


def redact(
    *kinds: str | re.Pattern[str],
    regions: Iterable[str] = ("US",),
    max_length: int | None = None,
    **patterns: str | re.Pattern[str],
) -> Redactor:
    """A check for `Guard` that replaces personal data with labels such as `[CARD]`.

    Args:
        kinds: Any of `"email"`, `"phone"`, `"card"` and `"iban"`, or compiled patterns, whose label
            is `[REDACTED]`. With no kinds and no patterns, all four are redacted.
        regions: The countries whose phone numbers are recognised even without a country code.
        max_length: The most characters that any of your patterns needs to read for one match. If
            you use your own patterns without it, a reply is held back until it is complete.
        patterns: Regular expressions by name. A match of `ticket=` becomes `[TICKET]`.

    Raises:
        ConfigError: A kind, region or pattern is not valid, or the `redact` extra is missing.
    """
    if max_length is not None and (type(max_length) is not int or max_length < 1):
        raise ConfigError(f"max_length must be 1 or more, not {max_length!r:.40}.")
    makers: dict[str, Callable[[], Finder]] = {
        "email": Emails,
        "phone": lambda: Phones(regions),
        "card": Cards,
        "iban": Ibans,
    }
    finders: list[Finder] = []
    for kind in kinds or (() if patterns else _KINDS):
        if isinstance(kind, re.Pattern):
            finders.append(OwnPattern("redacted", kind, max_length))
        elif isinstance(kind, str) and kind in makers:
            finders.append(makers[kind]())
        else:
            raise ConfigError(
                f"redact knows {', '.join(_KINDS)}, and not {kind!r:.60}. "
                'Give a pattern of your own a name: redact(ticket=r"T-\\d{6}").'
            )
    finders += [OwnPattern(name, pattern, max_length) for name, pattern in patterns.items()]
    return Redactor(tuple(finders), context=(max_length or 0) + 2 * LONGEST_ESCAPE)


@attrs.frozen(repr=False)
class Redactor:
    """The check that `rath.redact` returns. You can also call it on any text."""

    _finders: tuple[Finder, ...]
    _context: int

    def __call__(self, text: str, ctx: object = None) -> str:
        """Return the text with each match replaced by its label."""
        return _labelled(text, 0, len(text), _spans(self._finders, text, 0))

    def stream(self) -> Callable[[str], str]:
        """Return a function that takes a text piece by piece, and returns what is safe to show.

        Its output so far is always a prefix of the redacted text, however the text continues.
        """
        return _Stream(self._finders, self._context)


class _Stream:
    """Releases text up to the last position that no match can cross.

    Attributes:
        shown: The end of the released text, kept because finders look at what precedes a match.
        wanted: The size at which a long held-back tail is next scanned. This keeps the time linear.
    """

    def __init__(self, finders: Sequence[Finder], context: int) -> None:
        self.finders, self.context = finders, context
        self.shown, self.held = "", list[str]()
        self.size = self.wanted = 0

    def __call__(self, piece: str) -> str:
        self.held.append(piece)
        self.size += len(piece)
        if self.size < self.wanted:
            return ""
        text, start = self.shown + "".join(self.held), len(self.shown)
        # The text may end in the middle of an escape.
        known = unescaped(text[: text.find("\\", -LONGEST_ESCAPE) + 1 or None])
        end = max(start, min(finder.undecided(known) for finder in self.finders))
        spans = _spans(self.finders, text, start) if end > start else []
        for span in reversed(spans):
            if span.start < end < span.end:
                end = span.start
        self.shown, self.held = text[max(end - self.context, 0) : end], [text[end:]]
        self.size = len(text) - end
        self.wanted = self.size * 5 // 4 if self.size > _SHORT_TAIL else 0
        return _labelled(text, start, end, spans)


def _spans(finders: Iterable[Finder], text: str, start: int) -> list[Span]:
    """All spans by position, the longer first. Each finder reads the unredacted text."""
    plain, spans = unescaped(text), list[Span]()
    for finder in finders:
        spans += finder.spans(text if isinstance(finder, OwnPattern) else plain, start)
    return sorted(spans, key=lambda span: (span.start, -span.end))


def _labelled(text: str, start: int, end: int, spans: Iterable[Span]) -> str:
    """`text[start:end]` with one label for each group of overlapping matches."""
    pieces, at = list[str](), start
    for span in spans:
        if span.label and span.start < end:
            if span.start >= at:
                pieces += text[at : span.start], f"[{span.label}]"
            at = max(at, span.end)
    return "".join(pieces) + text[at:end]
