"""Branches, and the list of conversations."""

import re

from playwright.sync_api import expect

from tests.support.browser import IN_A_BROWSER, button, say, sent, settled
from tests.support.chat_server import stall

pytestmark = IN_A_BROWSER


def test_branches_begin_at_any_question_and_hidden_turns_come_back(app, model, visit):
    model.replies += ["One.", "Two.", "Other.", "First again."]
    page = visit(app.link)
    say(page, "Tell me A")
    settled(page, "One.")
    say(page, "Tell me B")
    settled(page, "One.", "Two.")
    button(page, "Branch from here").click()
    settled(page, "One.")
    say(page, "Tell me C")
    settled(page, "One.", "Other.")
    assert sent(model.requests[2]) == ["Tell me A", "One.", "Tell me C"]
    button(page, "Previous").click()
    settled(page, "One.", "Two.")

    button(page, "Branch from here").click()
    settled(page, "One.")
    page.reload()
    button(page, "Show later turns").click()
    settled(page, "One.", "Two.")
    expect(page.get_by_text("Branch 1 of 2")).to_be_visible()

    button(page, "Edit").first.click()
    expect(page.get_by_placeholder("Message")).to_have_value("Tell me A")
    say(page, "Tell me D")
    settled(page, "First again.")
    assert sent(model.requests[3]) == ["Tell me D"]
    button(page, "Previous").click()
    settled(page, "One.", "Other.")


def test_a_conversation_is_deleted_with_its_live_turn_and_another_stays(app, model, visit):
    model.replies += ["Kept.", stall("Going")]
    page = visit(app.link)
    say(page, "Tell me to keep")
    settled(page, "Kept.")
    button(page, "New chat").click()
    settled(page)
    model.hung_up.clear()
    say(page, "Tell me to shred")
    expect(page.locator(".rath-answer")).to_have_text("Going")
    link = page.url
    button(page, "Delete").click()
    button(page, "Delete for good").click()
    settled(page)
    assert model.hung_up.wait(30)
    page.get_by_role("combobox").click()
    expect(page.get_by_role("option")).to_have_text([re.compile("Tell me to keep")])
    page.get_by_role("option").click()
    settled(page, "Kept.")
    page.goto(link)
    expect(page.locator(".rath-error")).to_contain_text("not in the store")
