"""`rath.ui.chat` in a user's own page."""

import re

from playwright.sync_api import expect

from tests.support.browser import IN_A_BROWSER, button, call, choose, downloaded, say, sent, settled
from tests.support.chat_server import stall

pytestmark = IN_A_BROWSER


def test_a_change_of_user_during_an_answer_leaves_nothing_of_the_last_one(host, model, visit):
    model.replies += [stall("For Ann"), "For Bob."]
    page = visit(f"{host.url}?test=change")
    say(page, "Tell me a secret")
    expect(page.locator(".rath-answer")).to_have_text("For Ann")
    page.get_by_placeholder("Message").fill("Ann's draft")
    page.get_by_text("bob", exact=True).click()
    settled(page)
    expect(page.get_by_placeholder("Message")).to_have_value("")
    assert not re.search('secret|For Ann|draft|rath-error"', page.locator("body").inner_html())
    say(page, "Tell me the news")
    settled(page, "For Bob.")
    assert sent(model.requests[1]) == ["Tell me the news"]

    page.get_by_text("ann", exact=True).click()
    settled(page)
    choose(page, "Conversations", "Tell me a secret")
    button(page, "Stop").click()
    settled(page, "For Ann")
    expect(button(page, "Wrong route")).to_have_count(0)


def test_in_a_dialog_the_chat_stays_open_and_an_artifact_has_no_address(host, model, visit):
    model.replies += [call("export"), call("leave_balance", kind="sick"), "One.", "Two."]
    page, fetched = visit(f"{host.url}?test=dialog&dialog=yes"), []
    button(page, "Open the help desk").click()
    say(page, "Tell me A")
    expect(page.get_by_text("export is running")).to_be_visible()
    host.let_tools_go_on()
    settled(page, "One.")
    page.keyboard.type("Tell me B\n")
    settled(page, "One.", "Two.")
    expect(page.get_by_role("dialog").locator(".rath-answer")).to_have_count(2)

    page.on("download", lambda download: fetched.append(download.url))
    assert downloaded(page) == ("balance.csv", b"kind,days\nsick,17\n")
    assert [url.partition(":")[0] for url in fetched] == ["blob"]


def test_an_owner_answers_a_question_and_cannot_approve(host, model, visit):
    model.replies += [[call("book", day="May 4"), call("ask_user", question="Half a day?")]]
    page = visit(f"{host.url}?test=owner")
    say(page, "Book a day")
    expect(page.locator(".rath-approval")).to_contain_text("someone else's approval")
    page.get_by_label("Your answer").fill("A whole one.")
    page.keyboard.press("Enter")
    expect(page.locator("summary", has_text="Question")).to_contain_text("→ A whole one.")
    expect(page.locator(".rath-approval")).to_be_visible()
    expect(page.get_by_text(re.compile("^(Approve|Deny|Edit arguments)$"))).to_have_count(0)
    assert host.read("effects.txt") == ""
