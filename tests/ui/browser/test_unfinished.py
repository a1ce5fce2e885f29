"""Turns that were stopped, were cut or failed, in the chat and in the view of runs."""

import re

from playwright.sync_api import expect

from tests.support.browser import (
    IN_A_BROWSER,
    attach,
    button,
    call,
    choose,
    click_slowly,
    opened,
    say,
    sent,
    settled,
)
from tests.support.chat_server import DONE, chunk, events, stall, usage

pytestmark = IN_A_BROWSER


def test_a_stopped_request_is_not_sent_with_the_next_message(app, model, visit):
    model.replies += [stall("Paying"), "Hello."]
    page = visit(app.link)
    say(page, "pay 500")
    expect(page.locator(".rath-answer")).to_have_text("Paying")
    button(page, "Stop").click()
    expect(page.get_by_text("Stopped.")).to_be_visible()
    page.reload()
    expect(page.locator(".rath-unfinished")).to_contain_text("Stopped")
    say(page, "hi")
    settled(page, "Paying", "Hello.")
    assert sent(model.requests[1]) == ["hi"]
    expect(page.get_by_test_id("stChatMessage").first).to_contain_text("pay 500")


def test_a_stopped_tool_keeps_its_row_and_the_runs_view_shows_it_hanging(app, model, visit):
    model.replies += [["I will export it.", call("export")]]
    page = visit(app.link)
    say(page, "Tell me the export")
    expect(page.get_by_text("export is running… 1 of 2 sheets")).to_be_visible()
    button(page, "Open run").click()
    hanging = page.locator(".rath-row summary", has_text="export")
    for _ in range(100):  # The store learns of a running step within a second.
        button(page, "Refresh").click()
        if hanging.count():
            break
        page.wait_for_timeout(300)
    expect(hanging).to_contain_text("running")

    page.get_by_text("Chat", exact=True).click()
    button(page, "Stop").click()
    expect(page.get_by_text("Stopped.")).to_be_visible()
    app.let_tools_go_on()
    page.reload()
    settled(page, "I will export it.")
    expect(opened(page, "Outcome unknown")).to_contain_text("export may have taken effect")
    assert app.read("effects.txt") == "export\n"


def test_a_click_right_after_the_switch_to_the_chat_does_not_undo_it(app, model, visit):
    model.replies += ["One."]
    page = visit(app.link)
    say(page, "Tell me")
    for milliseconds in (1, 2, 5, 10):
        settled(page, "One.")
        button(page, "Open run").click()
        refresh = button(page, "Refresh").element_handle()
        settled(page)
        page.get_by_role("radio", name="Chat").evaluate(
            "(chat, [refresh, ms]) => { chat.click(); setTimeout(() => refresh.click(), ms) }",
            [refresh, milliseconds],
        )
    settled(page, "One.")


def test_a_switch_back_before_the_other_view_is_drawn_holds(app, model, visit):
    model.replies += ["One."]
    page = visit(app.link)
    say(page, "Tell me")
    settled(page, "One.")
    for milliseconds in (5, 20, 50, 100):
        page.get_by_role("radio", name="Runs").evaluate(
            """(runs, ms) => new Promise((done) => {
                runs.click();
                setTimeout(() => done(document.querySelector("[role=radio]").click()), ms);
            })""",
            milliseconds,
        )
        page.wait_for_timeout(500)
        settled(page, "One.")
    button(page, "Open run").click()
    expect(button(page, "Refresh")).to_be_visible()
    page.reload()
    expect(button(page, "Refresh")).to_be_visible()
    assert "run=" in page.url


def test_the_runs_view_shows_the_run_that_is_chosen(app, model, visit):
    model.replies += ["One.", "Two."]
    page = visit(app.link)
    say(page, "Tell me the earlier thing")
    settled(page, "One.")
    say(page, "Tell me the later thing")
    settled(page, "One.", "Two.")
    page.get_by_role("radio", name="Runs").click()
    expect(page.locator(".rath-plain")).to_have_text(["Tell me the later thing"])
    choose(page, "Run", "Tell me the earlier thing")
    expect(page.locator(".rath-plain")).to_have_text(["Tell me the earlier thing"])
    expect(page).to_have_url(re.compile("run="))


def test_a_message_with_a_file_that_a_redraw_also_carries_is_kept(app, model, visit):
    model.replies += [call("export"), "Exported.", "Read."]
    page = visit(app.link)
    say(page, "Tell me the export")
    expect(page.get_by_text("export is running… 1 of 2 sheets")).to_be_visible()
    attach(page, {"notes.txt": b"Made up."})
    page.get_by_placeholder("Message").fill("Tell me of this")
    click_slowly(page.get_by_test_id("stChatInputSubmitButton"))
    expect(page.get_by_text("Attached to your next message: notes.txt")).to_be_visible()
    app.let_tools_go_on()
    settled(page, "Exported.")
    page.get_by_placeholder("Message").press("Enter")
    settled(page, "Exported.", "Read.")
    words, notes = sent(model.requests[-1])[-1]
    assert words["text"] == "Tell me of this" and "Made up." in notes["text"]


def test_a_click_that_a_redraw_of_the_live_turn_also_carries_counts_once(app, model, visit):
    model.replies += [["I will export it.", call("export")]]
    page = visit(app.link)
    say(page, "Tell me the export")
    expect(page.get_by_text("export is running… 1 of 2 sheets")).to_be_visible()
    click_slowly(button(page, "Open run"))
    expect(button(page, "Refresh")).to_be_visible()
    page.get_by_role("radio", name="Chat").click()
    button(page, "Stop").click()
    expect(page.get_by_text("Stopped.")).to_be_visible()


def test_an_answer_that_reaches_the_token_limit_stays_until_a_retry(app, model, visit):
    model.replies += [events(chunk("length", content="Most of an"), usage(), DONE), "All of it."]
    page = visit(app.link)
    say(page, "Tell me everything")
    expect(page.locator(".rath-error")).to_contain_text("token limit")
    page.reload()
    settled(page, "Most of an")
    expect(page.locator(".rath-unfinished")).to_contain_text("Cut")

    button(page, "Open run").click()
    failed = page.locator(".rath-row", has=page.locator(".rath-failed"))
    expect(failed).to_contain_text(re.compile("request.*token limit", re.DOTALL))
    page.get_by_role("combobox").click()
    listed = re.compile(r"failed · \d+\.\d s · Tell me everything")
    expect(page.get_by_role("option").first).to_have_text(listed)
    page.keyboard.press("Escape")

    page.get_by_text("Chat", exact=True).click()
    button(page, "Retry").click()
    settled(page, "All of it.")
    expect(page.locator(".rath-unfinished")).to_have_count(0)
