"""What a guard replaced or blocked is neither on the page nor in the store."""

import re

from playwright.sync_api import expect

from tests.support.browser import IN_A_BROWSER, button, call, say, sent, settled

pytestmark = IN_A_BROWSER


def test_replaced_and_blocked_text_is_not_kept_and_a_block_is_a_refusal(host, model, visit):
    model.replies += [call("file_search", query="park"), "It is s3cret."]
    model.replies += [call("ask_user", question="Which one?"), "That is forbidden."]
    page, frames = visit("about:blank"), []
    page.on("websocket", lambda socket: socket.on("framereceived", lambda f: frames.append(f)))
    page.goto(f"{host.url}?test=guards&guarded=yes")

    say(page, "Tell me slowly what is forbidden")
    expect(page.get_by_text("Your message is being checked")).to_be_visible()
    host.let_tools_go_on()
    expect(page.locator(".rath-refusal")).to_have_text("RefusedWe do not talk about that.")
    expect(page.get_by_test_id("stChatMessage")).to_have_count(0)

    say(page, "Tell me my s3cret")
    settled(page, "It is [hidden].")
    expect(page.locator(".rath-plain")).to_have_text("Tell me my [hidden]")
    expect(page.locator(".rath-refusal")).to_have_count(0)

    say(page, "Tell me more")
    page.get_by_label("Your answer").fill("The forbidden one")
    button(page, "Answer").click()
    expect(page.locator(".rath-error")).to_have_text("Refused: We do not talk about that.")
    page.get_by_label("Your answer").fill("The s3cret one")
    button(page, "Answer").click()
    expect(page.locator(".rath-refusal")).to_be_visible()
    page.reload()
    expect(page.locator(".rath-refusal")).to_have_text("RefusedWe do not talk about that.")
    settled(page, "It is [hidden].")
    expect(button(page, "Retry")).to_have_count(0)

    assert "[hidden] <img" in sent(model.requests[1])[-1]
    stored = b"".join(file.read_bytes() for file in host.folder.glob("a.db*"))
    for seen in (stored, b"".join(frames), str(model.requests).encode()):
        assert b"The [hidden] one" in seen and not re.search(b"s3cret|forbidden|Zebras", seen)
