"""A model's answer as HTML, when it has far more links than any real one."""

import pytest

from rath.ui.markup import MAX_BRACKETS, MAX_CHARS, markdown

LINKS = "**b** [a](https://a.example) [c] ![d](https://d.example)\n\n[c]: https://c.example\n\n"


def test_links_work_up_to_the_limit_on_brackets():
    shown = markdown(LINKS + "[] " * (MAX_BRACKETS - LINKS.count("[")))
    assert shown.count("<a href=") == 2


@pytest.mark.parametrize("piece", ["[", "![", "[a\n"])
def test_an_answer_full_of_brackets_shows_its_links_as_text(piece):
    shown = markdown(LINKS + piece * MAX_BRACKETS)
    assert "<strong>b</strong> [a](https://a.example) [c] ![d](https://d.example)" in shown
    assert "[c]: https://c.example" in shown


def test_a_long_address_that_is_referred_to_often_does_not_swell_the_page():
    shown = markdown(f"[a]: https://a.example/{'a' * 20_000}\n\n" + "[a] " * 1000)
    assert shown.count(">a</a>") == 1000
    assert '<a href="https://a.example/' in shown
    assert len(shown) < 3 * MAX_CHARS
