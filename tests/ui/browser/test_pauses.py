"""Approvals and questions."""

import json
import re

from playwright.sync_api import expect

from rath.llm import ToolCall
from tests.support.browser import IN_A_BROWSER, button, call, choose, opened, say, sent, settled

pytestmark = IN_A_BROWSER


def test_a_reason_survives_a_click_on_another_card_and_a_denial_is_shown_as_one(app, model, visit):
    calls = [call("book", day="May 4"), ToolCall("b", "book", json.dumps({"day": "May\u200b 5"}))]
    model.replies += [calls, "One is booked."]
    page = visit(app.link)
    say(page, "Book a day")
    cards = page.locator("[class*=-card-chat-]")
    denied = cards.filter(has_text=r"May\u200b 5")
    expect(denied).to_contain_text("leave wants to call book")
    denied.get_by_placeholder("Reason").fill("Wrong day.")
    button(cards.filter(has_text="May 4"), "Approve").click()
    expect(page.get_by_text("book → Booked May 4.")).to_be_visible()
    expect(page.get_by_text("Working…")).to_have_count(0)
    expect(denied.get_by_placeholder("Reason")).to_have_value("Wrong day.")
    button(denied, "Deny").click()
    settled(page, "One is booked.")
    assert any("Wrong day." in (said or "") for said in sent(model.requests[1]))
    assert app.read("effects.txt") == "book May 4\n"
    expect(opened(page, "Denied")).to_contain_text("book: Wrong day.")
    assert not re.search(
        'Tool error|"error"', page.get_by_test_id("stChatMessage").last.inner_text()
    )


def test_an_approval_is_edited_and_a_wrong_value_is_refused(app, model, visit):
    model.replies += [call("refund", amount=500, note="a\r\nb"), "Refunded."]
    page = visit(app.link)
    say(page, "Tell me my refund")
    page.get_by_text("Edit arguments").click()
    expect(button(page, "Approve")).to_have_count(0)
    for typed, why in (("lots", "must be a whole number"), ("1.5", "amount")):
        page.get_by_label("amount").fill(typed)
        button(page, "Approve as edited").click()
        expect(page.locator(".rath-error")).to_contain_text(why)
    page.get_by_label("amount").fill("120")
    button(page, "Approve as edited").click()
    settled(page, "Refunded.")
    assert app.read("effects.txt") == "refund 120 'a\\r\\nb'\n"
    shown = opened(page, "Tool, edited").locator("pre")
    expect(shown).to_contain_text(['"amount": 500', '"amount": 120'])


def test_a_question_is_a_form_made_from_its_schema(app, model, visit):
    model.replies += [call("plan_trip"), "Planned."]
    page = visit(app.link)
    say(page, "Tell me my trip")
    expect(page.locator(".rath-question")).to_contain_text("leave asks:Which trip?")
    page.get_by_label("City").fill("Oslo")
    page.get_by_label("Nights").fill("0")
    button(page, "Answer").click()
    expect(page.locator(".rath-error")).to_contain_text("By is missing")
    choose(page, "By", "train")
    button(page, "Answer").click()
    expect(page.locator(".rath-error")).to_contain_text("nights")
    page.get_by_label("Nights").fill("3")
    button(page, "Answer").click()
    expect(page.locator(".rath-question")).to_contain_text("Book it?")
    button(page, "No").click()
    settled(page, "Planned.")
    assert app.read("effects.txt") == "city='Oslo' nights=3 by='train' note=None False\n"
