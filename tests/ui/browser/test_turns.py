"""What a turn shows."""

import base64
import io
import json
import re

from PIL import Image
from playwright.sync_api import expect

import rath
from rath.llm import ToolCall
from tests.support.browser import (
    IN_A_BROWSER,
    attach,
    button,
    call,
    choose,
    downloaded,
    opened,
    say,
    sent,
    settled,
)
from tests.support.chat_server import DONE, chunk, events, stall, usage

pytestmark = IN_A_BROWSER


def test_a_routed_turn_shows_its_steps_and_a_reload_repeats_none(app, model, visit):
    model.replies += [
        [call("leave_balance", kind="vacation"), call("file_search", query="carry over")],
        events(
            chunk(reasoning_content="Both are known."),
            chunk("stop", content="You have **17** days."),
            usage(),
            DONE,
        ),
    ]
    page = visit(app.link)
    say(page, "How many vacation days do I have?")
    for again in (False, True):
        if again:
            page.reload()
        settled(page, "You have 17 days.")
        expect(page.locator(".rath-answer strong")).to_have_text("17")
        expect(page.get_by_text("leave · chosen by the classifier · confidence")).to_be_visible()
        expect(opened(page, "Reasoning")).to_contain_text("Both are known.")
        tool = opened(page, "Tool").locator("pre")
        expect(tool).to_have_text(['{ "kind": "vacation" }', "17 vacation days left"])
        search = opened(page, "Search")
        expect(search.get_by_text("leave.md · score")).to_be_visible()
        expect(search.locator("pre")).to_contain_text(["carry over", "Up to 5 unused"])
        expect(page.get_by_text("20 tokens in, 10 out · cost unknown")).to_be_visible()
        expect(page.locator(".rath-sources li").first).to_have_text("leave.md")
    assert downloaded(page) == ("balance.csv", b"kind,days\nvacation,17\n")

    button(page, "Open run").click()
    kinds = page.locator(".rath-row .rath-label")
    expect(kinds).to_have_count(6)
    assert sorted(kinds.all_inner_texts()) == [
        "artifact",
        "request",
        "request",
        "route",
        "tool",
        "tool",
    ]
    starts = [bar.bounding_box()["x"] for bar in page.locator(".rath-track > div").all()]
    assert starts == sorted(starts) and starts[0] < starts[-1]
    assert (len(model.requests), app.read("effects.txt")) == (2, "balance vacation sample-1\n")


def test_the_page_follows_a_dark_system_and_fits_a_phone(app, model, visit):
    model.replies += ["x" * 300]
    page = visit(app.link)
    say(page, "Tell me")
    settled(page, "x" * 300)
    page.emulate_media(color_scheme="dark")
    page.set_viewport_size({"width": 390, "height": 800})
    expect(page.get_by_test_id("stApp")).to_have_css("color-scheme", "dark")
    page.wait_for_function("document.querySelector('.rath-answer')?.scrollWidth < 390")


def test_parallel_and_nested_text_stay_out_of_each_other(app, model, visit):
    def side(body):
        return stall("Yes" if "Be for." in body["messages"][0]["content"] else "No")

    model.replies += [side, side, ["Asking.", call("expert", input="Well?")], stall("Inner")]
    page = visit(app.link)
    say(page, "debate it")
    for answer in ("Yes", "No"):
        expect(page.locator(".rath-answer").get_by_text(answer, exact=True)).to_be_visible()
    button(page, "Stop").click()
    expect(page.locator(".rath-unfinished")).to_have_count(2)
    button(page, "New chat").click()
    expect(page.get_by_text("Ask about time off.")).to_be_visible()
    model.stalled.clear()
    say(page, "Tell me")
    assert model.stalled.wait(45)
    expect(page).to_have_url(re.compile("chat="))
    page.reload()
    expect(page.get_by_text("expert is running")).to_be_visible()
    expect(page.locator(".rath-answer")).to_have_text(["Asking."])
    button(page, "Stop").click()
    expect(page.get_by_text("Stopped.")).to_be_visible()


def test_a_turn_has_its_inner_answers_and_their_artifacts_under_their_own_names(app, model, visit):
    names = "backup.7z", "छुट्टी की सूची.pdf", "Q1 (final).tar.gz"
    calls = [ToolCall(str(at), "echo", json.dumps({"text": n})) for at, n in enumerate(names)]
    model.replies += [calls, "Three files.", "A draft.", "A review."]
    page = visit(app.link)
    say(page, "write a report")
    expect(page.locator(".rath-answer:visible")).to_have_text(["A draft.", "A review."])
    expect(page.locator("summary", has_text="Inner answer")).to_contain_text("clerk → Three files.")
    for at, name in enumerate(names):
        assert downloaded(page, at) == (name, b"\0")


def test_images_and_files_go_with_a_message_and_stay_in_the_turn(app, model, visit):
    model.replies += ["A red square.", "Again."]
    Image.new("RGB", (900, 900), "red").save(picture := io.BytesIO(), "PNG")
    page = visit(app.link)
    attach(page, {"square.png": picture.getvalue(), "notes.txt": "Größe: 9".encode()})
    say(page, "Tell me what this is")
    settled(page, "A red square.")
    words, image, notes = sent(model.requests[0])[0]
    assert words["text"] == "Tell me what this is" and "Größe: 9" in notes["text"]
    assert image["image_url"]["url"].endswith(base64.b64encode(picture.getvalue()).decode())
    page.reload()
    expect(page.get_by_alt_text("square.png")).to_have_js_property("naturalWidth", 320)
    expect(page.locator(".rath-files")).to_contain_text("notes.txt")

    button(page, "Edit").click()
    expect(page.get_by_text("next message: square.png, notes.txt")).to_be_visible()
    say(page, "Tell me again")
    settled(page, "Again.")
    assert sent(model.requests[1])[0][1:] == [image, notes]


def test_a_wrong_route_is_recorded_as_a_correction(app, model, visit):
    model.replies += ["No."]
    page = visit(app.link)
    say(page, "Tell me both sides of vacation days")
    settled(page, "No.")
    button(page, "Wrong route").click()
    choose(page, "The right route", "debate")
    button(page, "Save correction").click()
    expect(page.get_by_text("hr_desk was corrected to debate")).to_be_visible()
    with rath.open_store(app.folder / "a.db") as store:
        [taught] = store.traffic("hr_desk")
    assert (*taught, taught.source) == (
        "Tell me both sides of vacation days",
        "debate",
        "correction",
    )


def test_the_message_box_keeps_its_focus_and_its_text_and_a_new_turn_is_seen(app, model, visit):
    long = "\n\n".join(["A line."] * 60)
    model.replies += [long, call("export"), "Exported."]
    page = visit(app.link)
    say(page, "Tell me much")
    settled(page, " ".join(["A line."] * 60))
    box = page.get_by_placeholder("Message")
    expect(box).to_be_focused()
    page.mouse.move(700, 300)
    first = page.locator(".rath-plain").first
    for tries in range(1, 50):  # Streamlit pulls the page back down for a while after new content.
        page.mouse.wheel(0, -10_000)
        page.wait_for_timeout(400)
        if tries >= 3 and first.bounding_box()["y"] >= 0:
            break
    expect(first).to_be_in_viewport()
    page.keyboard.type("Tell me more\n")
    expect(page.get_by_text("export is running… 1 of 2 sheets")).to_be_in_viewport()

    page.keyboard.type("Too early\n")
    expect(page.locator(".rath-error")).to_contain_text("The last turn has not ended")
    app.let_tools_go_on()
    expect(page.locator(".rath-answer").last).to_have_text("Exported.")
    expect(button(page, "Stop")).to_have_count(0)
    expect(box).to_be_focused()
    expect(box).to_have_value("Too early")
    assert len(model.requests) == 3
