"""Redaction of whole and of streamed text. All addresses and numbers are made up."""

import re
import socket

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import rath

FINDS = {
    "Write to ann@example.com.": "Write to [EMAIL].",
    "<o'neil+shop@mail.example.co.uk>, 'jörg@bücher.example'": "<[EMAIL]>, '[EMAIL]'",
    "请联系ann@example.com谢谢": "请联系[EMAIL]谢谢",
    "a@b.com+c@d.com": "[EMAIL]",
    "4111111111111111@example.com": "[EMAIL]",
    "4111111111111111": "[CARD]",
    "card4111-1111-1111-1111, thanks": "card[CARD], thanks",
    "4111 1111 1111 1111 12/29 123": "[CARD] 12/29 123",
    "Order 7 4111 1111\n1111 1111.": "Order 7 [CARD].",
    "4111111111111111 5555555555554444": "[CARD] [CARD]",
    "Amex 3782 822463 10005": "Amex [CARD]",
    "4 1 1 1 1 1 1 1 1 1 1 1 1 1 1 1": "[CARD]",
    "4111\u00a01111\u20131111\u200b1111": "[CARD]",
    "\uff14" + "\uff11" * 15: "[CARD]",
    "Pay GB82 WEST 1234 5698 7654 32 now": "Pay [IBAN] now",
    "de89370400440532013000, NL91 ABNA 0417 1643 00": "[IBAN], [IBAN]",
    "AB12 DE89 3704 0044 0532 0130 00": "AB12 [IBAN]",
    "Call (415) 555-0132 or 1-415-555-0133.": "Call [PHONE] or [PHONE].",
    "(4155550132) 415.555.0132 555-123-4567": "([PHONE]) [PHONE] [PHONE]",
    "+44 (0)20 7946 0958, +33 1 99 00 12 34 (+14155550132)": "[PHONE], [PHONE] ([PHONE])",
    r"'4111\n1111\xa01111\u00a01111'": "'[CARD]'",
    r"a\nann@example.com\t415-555-0132\nNL91ABNA0417164300": r"a\n[EMAIL]\t[PHONE]\n[IBAN]",
    "0044 20 7946 0958": "[PHONE]",
}
HARMLESS = [
    "4111 1111 1111 1112",
    "On 2024-01-15 10:30, order 1234567 cost 1,299.00 (+5.5%).",
    "0.4111111111111111 and 3.4155550132",
    "1700000000 1700000000004 192.168.100.200",
    "@ann, rath@1.2.3, a@b and 5 @ 2.50",
    "GB82 WEST 1234 5698 7654 33",
    "9f4155550132ab",
]


@pytest.mark.parametrize(("text", "expected"), [*FINDS.items(), *((t, t) for t in HARMLESS)])
def test_it_replaces_personal_data_and_nothing_else(text, expected, monkeypatch):
    monkeypatch.delattr(socket, "socket")
    assert rath.redact()(text) == expected


def test_it_finds_only_the_kinds_and_regions_that_it_is_given():
    text = "ann@example.com, 020 7946 0958, 030 1234 5678, 415-555-0132"
    assert rath.redact("phone", regions=["gb", "DE"])(text).startswith(
        "ann@example.com, [PHONE], [PHONE], "
    )
    assert rath.redact("email")(text) == text.replace("ann@example.com", "[EMAIL]")


def test_own_patterns_have_labels_and_no_find_hides_another():
    check = rath.redact("phone", re.compile("secret", re.I), key=r"sk-[\w-]+", nothing="x*")
    assert check("Secret sk-4155550132-abc!") == "[REDACTED] [KEY]!"
    assert rath.redact(ticket=r"T-\d+")("T-1 ann@example.com") == "[TICKET] ann@example.com"


@pytest.mark.parametrize(
    ("kinds", "options", "message"),
    [
        (["cards"], {}, "knows email, phone, card, iban"),
        ([["card"]], {}, "knows email"),
        ([], {"ticket": "("}, "ticket= is no regular expression"),
        ([], {"ticket": b"x"}, "ticket= is no regular expression"),
        (["phone"], {"regions": ["UK"]}, "country codes"),
        ([], {"max_length": 0}, "1 or more"),
    ],
)
def test_a_wrong_setting_is_named(kinds, options, message):
    with pytest.raises(rath.ConfigError, match=message):
        rath.redact(*kinds, **options)


PIECES = [
    *FINDS,
    *HARMLESS,
    *" \n-.()+@/1an\\",
    r"\xa0",
    "4111",
    "DE",
    "89",
    "T-",
    "T-12",
    " " * 9,
    "end",
]
CHECKS = [
    rath.redact(regions=["US", "GB", "FR"]),
    *map(rath.redact, ["email", "phone", "card", "iban"]),
    rath.redact("card", ticket=r"\bT-\d{1,4}\b", line=r"(?m)^a\n1$|(?<=end )\d", max_length=6),
    rath.redact("email", block=r"(?s)T-.*end"),
]


@settings(max_examples=300, derandomize=True, deadline=None, database=None)
@given(
    st.lists(st.sampled_from(PIECES), max_size=8).map("".join),
    st.lists(st.integers(1, 9), min_size=1, max_size=5),
    st.sampled_from(CHECKS),
)
def test_streamed_redaction_equals_that_of_the_whole_text(text, sizes, check):
    text += ";" * 8  # No find goes on past these, so all but a few of them must be shown.
    feed, shown, at = check.stream(), "", 0
    while at < len(text):
        size = sizes[at % len(sizes)]
        shown, at = shown + feed(text[at : at + size]), at + size
    assert check(text).startswith(shown)
    if check is not CHECKS[-1]:
        assert shown.rstrip(";") == check(text).rstrip(";")


def test_prose_is_shown_a_word_behind():
    feed = rath.redact().stream()
    pieces = ["Your card", " 4111 11", "11 1111 1111", " is", " fine", ", thanks"]
    assert list(map(feed, pieces)) == ["Your ", "card ", "", "[CARD] ", "is ", "fine, "]
