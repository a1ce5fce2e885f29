"""Finding card and phone numbers, also where other numbers stand right beside them."""

from __future__ import annotations

import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate

from rath._base.extras import needs_extra
from rath.errors import ConfigError
from rath.middleware.redact.finders import GAPS, Span, trailing

_BETWEEN = rf"{GAPS}./()"
_RUN = re.compile(rf"(?:\(?\+ ?)?\(?\d(?:[{_BETWEEN}]{{0,6}}\d)*+")
_BEGINNING = re.compile(r"[\d+(]")
_TAIL = re.compile(rf"[\d+{_BETWEEN}]*+")
_GROUP = re.compile(r"\d+")
_CARD_LAYOUTS = {(4, 4, 4, 4), (4, 6, 5), (4, 6, 4), (4, 4, 4, 3), (4, 4, 4, 4, 3)}
_MOST_CARD_GROUPS, _MOST_PHONE_GROUPS = 5, 7
_SHORTEST_PHONE, _LONGEST_PHONE = 7, 17

Groups = Sequence[re.Match[str]]


class _Numbers(ABC):
    """Reads each run of digits and separators as groups of digits."""

    def spans(self, text: str, start: int) -> Iterator[Span]:
        for run in _RUN.finditer(text, start):
            yield Span(*run.span())
            if len(run[0]) >= _SHORTEST_PHONE:
                groups = list(_GROUP.finditer(text, *run.span()))
                yield from self._matches(text, run.start(), groups)

    def undecided(self, text: str) -> int:
        begun = _BEGINNING.search(text, trailing(_TAIL, text))
        return begun.start() if begun else len(text)

    @abstractmethod
    def _matches(self, text: str, start: int, groups: Groups) -> Iterator[Span]:
        """Yield the matches in the run of digits that begins at `start`."""


class Cards(_Numbers):
    def __init__(self) -> None:
        with needs_extra("redact", "Redacting card numbers"):
            from stdnum import luhn
        self._has_check_digit = luhn.is_valid

    def _matches(self, text: str, start: int, groups: Groups) -> Iterator[Span]:
        # Among other numbers, accept only the usual card layouts, since one random number in ten
        # passes the Luhn check.
        for at in range(len(groups)):
            if _is_fraction(text, groups, at):
                continue
            window = groups[at : at + _MOST_CARD_GROUPS]
            layout = tuple(len(group[0]) for group in window)
            for count in range(1, len(window) + 1):
                if (count == 1 or layout[:count] in _CARD_LAYOUTS) and self._fits(window[:count]):
                    yield Span(window[0].start(), window[count - 1].end(), "CARD")
        is_decimal = len(groups) == 2 and text[groups[0].end()] == "."
        if not is_decimal and "+" not in text[start : groups[0].start()] and self._fits(groups):
            yield Span(groups[0].start(), groups[-1].end(), "CARD")

    def _fits(self, groups: Groups) -> bool:
        if not 13 <= sum(len(group[0]) for group in groups) <= 19:
            return False
        digits = _digits(groups)
        # Timestamps begin with 1, and cards outside the banks' range have 16 digits.
        issued = digits[0] in "23456" or (digits[0] in "789" and len(digits) == 16)
        return issued and bool(self._has_check_digit(digits))


class Phones(_Numbers):
    def __init__(self, regions: Iterable[str]) -> None:
        with needs_extra("redact", "Redacting phone numbers"):
            import phonenumbers
        self._library = phonenumbers
        names = regions if isinstance(regions, Iterable) and not isinstance(regions, str) else None
        self._plans = []
        for region in [regions] if names is None else names:
            plan = phonenumbers.PhoneMetadata.metadata_for_region(str(region).upper())
            if plan is None or plan.general_desc is None:
                raise ConfigError(f"regions= takes country codes such as 'GB', not {region!r:.40}.")
            self._plans.append((plan.id, plan.national_prefix, plan.general_desc.possible_length))

    def _matches(self, text: str, start: int, groups: Groups) -> Iterator[Span]:
        has_plus = "+" in text[start : groups[0].start()]
        for at, first in enumerate(groups):
            plus = has_plus and at == 0
            if not plus and (_is_fraction(text, groups, at) or _in_word(text, first.start())):
                continue
            if count := self._length(groups[at : at + _MOST_PHONE_GROUPS], plus=plus):
                begin, end = start if plus else first.start(), groups[at + count - 1].end()
                if not plus and text[begin - 1 : begin] == "(" and ")" in text[begin:end]:
                    begin -= 1
                begin += text[begin] == "(" and ")" not in text[begin:end]
                yield Span(begin, end, "PHONE")

    def _length(self, groups: Groups, *, plus: bool) -> int:
        """How many of these groups make a phone number, if any do."""
        sizes = list(accumulate(len(group[0]) for group in groups))
        for count in range(len(groups), 0, -1):
            if _SHORTEST_PHONE <= sizes[count - 1] <= _LONGEST_PHONE:
                window = groups[:count]
                digits = _digits(window)
                if plus or (digits.startswith("00") and digits[2] != "0"):
                    if self._is_international(digits if plus else digits[2:], certain=plus):
                        return count
                elif self._is_national(digits, window):
                    return count
        return 0

    def _is_international(self, digits: str, *, certain: bool) -> bool:
        """After a plus sign, the right length is enough: a mistyped number is personal too."""
        library = self._library
        try:
            number = library.parse(f"+{digits}")
        except library.NumberParseException:
            return False
        whole = (
            library.is_possible_number_with_reason(number) == library.ValidationResult.IS_POSSIBLE
        )
        return whole and (certain or library.is_valid_number(number))

    def _is_national(self, digits: str, groups: Groups) -> bool:
        library = self._library
        for region, prefix, lengths in self._plans:
            if len(digits.removeprefix(prefix or "")) not in lengths:
                continue
            try:
                number = library.parse(digits, region)
            except library.NumberParseException:
                continue
            written = library.format_number(number, library.PhoneNumberFormat.NATIONAL)
            usual, used = _breaks(_GROUP.findall(written)), _breaks([g[0] for g in groups])
            if library.is_valid_number(number):
                # People group digits freely after a leading 0. Without one, a date would pass.
                if written.lstrip("(")[0] == "0":
                    found = digits[0] == "0"
                else:
                    found = used <= usual | {len(digits.removeprefix(prefix or "")), len(digits)}
            else:
                found = len(usual) > 2 and used == usual
            if found:
                return True
        return False


def _digits(groups: Groups) -> str:
    digits = "".join([group[0] for group in groups])
    return digits if digits.isascii() else "".join(str(int(digit)) for digit in digits)


def _breaks(groups: Sequence[str]) -> set[int]:
    """Where the groups begin, counted from the last digit."""
    return set(accumulate(map(len, reversed(groups))))


def _is_fraction(text: str, groups: Groups, at: int) -> bool:
    """Whether a group is the long run of decimals of a number such as a float."""
    if at == 0 or len(groups[at][0]) < _SHORTEST_PHONE:
        return False
    whole = groups[at - 1]
    return len(whole[0]) < 10 and text[whole.end() : groups[at].start()] == "."


def _in_word(text: str, at: int) -> bool:
    """Whether the digits directly follow a letter, as in an id or a hash."""
    return at > 0 and text[at - 1].isascii() and text[at - 1].isalpha()
