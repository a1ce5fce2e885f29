"""Finding e-mail addresses, IBANs and the user's own patterns.

Each of rath's patterns is bounded, or reads a run of characters once, so its time is linear.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import NamedTuple, Protocol

from rath._base.extras import needs_extra
from rath.errors import ConfigError

# What people and programs put between groups of digits: spaces, hyphens and invisible marks.
GAPS = r"\s\-\u00ad\u200b-\u200f\u2010-\u2015\u202a-\u202e\u2060\u2212\ufeff\uff0d"

_ESCAPE = re.compile(r"\\(?:[nrt]|xa0|u00a0|u202f)?")
LONGEST_ESCAPE = 6

# Only scripts that put spaces between words, or an address would take its sentence with it.
_ALNUM = r"A-Za-z0-9\u00c0-\u052f\u1e00-\u1eff"
_IN_ADDRESS = rf"[{_ALNUM}_.%+'@-]"
_ADDRESS_RUN = re.compile(rf"{_IN_ADDRESS}*+")
_RUN_WITH_AT = re.compile(rf"(?<!{_IN_ADDRESS})[{_ALNUM}_.%+'-]*+@{_IN_ADDRESS}*+")
_DOMAIN = re.compile(rf"(?<=[^@])@(?:[{_ALNUM}_-]++\.)+(?![\d-])[{_ALNUM}-]*[{_ALNUM}]")

_COUNTRY = r"(?<![A-Za-z0-9])(?:[A-Za-z]{2}|[A-Z]{2} )"
_IBAN = re.compile(rf"(?=({_COUNTRY}[0-9]{{2}}(?:[{GAPS}.]{{0,2}}[A-Za-z0-9]){{11,31}}))")
_IBAN_BEGUN = re.compile(
    rf"(?:(?<![A-Za-z0-9])[A-Za-z]|{_COUNTRY}[0-9]?"
    rf"|{_COUNTRY}[0-9]{{2}}(?:[{GAPS}.]{{0,2}}[A-Za-z0-9]){{0,30}}+[{GAPS}.]{{0,2}})\Z"
)
_IBAN_GROUP = re.compile("[A-Za-z0-9]+")
_LONGEST_WRITTEN_IBAN = 100


def unescaped(text: str) -> str:
    """Replace whitespace escapes, as in JSON or a `repr`, with as many spaces.

    Otherwise the `n` of `\\n` would hide a match that follows it. Offsets do not change.
    """
    return _ESCAPE.sub(lambda escape: " " * len(escape[0]), text)


class Span(NamedTuple):
    """A match. With no `label`, it is text that is kept but must not be split when streaming."""

    start: int
    end: int
    label: str = ""


class Finder(Protocol):
    def spans(self, text: str, start: int) -> Iterator[Span]:
        """Yield the spans that begin at `start` or later. Earlier text is only context."""

    def undecided(self, text: str) -> int:
        """The first offset at which more text could still create or change a span."""


class Emails:
    def spans(self, text: str, start: int) -> Iterator[Span]:
        for run in _RUN_WITH_AT.finditer(text, start) if "@" in text else ():
            yield Span(*run.span())
            begin = run.end() - len(run[0].lstrip(".'-"))
            if ends := [domain.end() for domain in _DOMAIN.finditer(text, begin + 1, run.end())]:
                yield Span(begin, ends[-1], "EMAIL")

    def undecided(self, text: str) -> int:
        return trailing(_ADDRESS_RUN, text)


class Ibans:
    def __init__(self) -> None:
        with needs_extra("redact", "Redacting IBANs"):
            from stdnum import iban
        self._is_valid = iban.is_valid

    def spans(self, text: str, start: int) -> Iterator[Span]:
        for candidate in _IBAN.finditer(text, start):
            compact = ""
            for group in _IBAN_GROUP.finditer(text, *candidate.span(1)):
                compact += group[0]
                if 15 <= len(compact) <= 34 and self._is_valid(compact, check_country=False):
                    yield Span(candidate.start(), group.end(), "IBAN")
                    break

    def undecided(self, text: str) -> int:
        begun = _IBAN_BEGUN.search(text, max(len(text) - _LONGEST_WRITTEN_IBAN, 0))
        return begun.start() if begun else len(text)


class OwnPattern:
    def __init__(self, name: str, pattern: str | re.Pattern[str], max_length: int | None) -> None:
        try:
            self._pattern = re.compile(pattern)
            self._pattern.match("")  # A pattern of bytes fails here.
        except (re.error, TypeError) as error:
            raise ConfigError(f"{name}= is no regular expression for text: {error}.") from None
        self._label, self._max_length = name.upper(), max_length

    def spans(self, text: str, start: int) -> Iterator[Span]:
        found = self._pattern.finditer(text, start)
        return (Span(*match.span(), self._label) for match in found if match[0])

    def undecided(self, text: str) -> int:
        # The character after a match is read too, as by `\b`, and `$` reads past a line's end.
        return 0 if self._max_length is None else len(text) - self._max_length - 1


def trailing(run: re.Pattern[str], text: str) -> int:
    """Where the run of characters that ends the text begins."""
    found = run.match(text[::-1])
    return len(text) - (found.end() if found else 0)
