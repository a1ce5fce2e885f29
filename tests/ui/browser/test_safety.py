"""Who can see what, and outside text as text."""

import http.client
import socket
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from playwright.sync_api import expect

from tests.support.browser import (
    IN_A_BROWSER,
    button,
    call,
    opened,
    say,
    settled,
)
from tests.support.chat_server import DONE, chunk, drop, error, events

pytestmark = IN_A_BROWSER


def test_a_live_turn_streams_to_its_own_browser_only(app, model, visit):
    first, second = visit(app.link), visit(app.link)
    thinking = events(chunk(reasoning_content="Hmm."), chunk(content="Private"), then="stall")
    model.replies += [drop("Void"), thinking, "Public.", "Next."]
    say(first, "Tell me a secret")
    expect(first.locator(".rath-answer")).to_have_text("Private")
    expect(opened(first, "Reasoning")).to_contain_text("Hmm.")
    first.reload()
    expect(first.locator(".rath-answer")).to_have_text("Private")

    say(second, "Tell me the news")
    settled(second, "Public.")
    second.get_by_role("combobox").click()
    expect(second.get_by_role("option")).to_have_count(1)
    assert "secret" not in second.content() and "Private" not in second.content()
    expect(first.locator(".rath-answer")).to_have_text("Private")

    model.hung_up.clear()
    button(first, "Stop").click()
    expect(first.get_by_text("Stopped.")).to_be_visible()
    assert model.hung_up.wait(30)
    say(first, "Tell me more")
    settled(first, "Private", "Next.")
    assert len(model.requests) == 4


def test_the_page_needs_the_token_and_a_conversation_its_own_browser(app, model, visit):
    model.replies += ["Private."]
    page = visit(app.link)
    say(page, "Tell me a secret")
    settled(page, "Private.")
    assert "token" not in page.url and app.link in app.read("log.txt")
    for url in (page.url, f"{app.url}?view=Runs", f"{app.url}?token=wrong"):
        stranger = visit(url)
        expect(stranger.locator(".rath-error")).to_contain_text("needs its token")
        assert "secret" not in stranger.content()
    other = visit(f"{page.url}&token=made-up-token")
    expect(other.locator(".rath-error")).to_contain_text("not yours")
    page.reload()
    settled(page, "Private.")


@pytest.fixture
def counter():
    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            hits.append(self.path)
            self.send_error(404)

        def log_message(self, *args):
            pass

    hits = []
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        thread = threading.Thread(target=server.serve_forever, args=(0.01,))
        thread.start()
        yield f"http://127.0.0.1:{server.server_port}", hits
        server.shutdown()
        thread.join()


def test_outside_text_stays_text_and_loads_nothing(app, model, visit, counter):
    url, hits = counter
    short = f"![a]({url}/a) <img src={url}/b> :red[c]"
    long = (
        f"{short} ![d][ref] [![e]({url}/e)]({url}/link) ![![f]({url}/f)]({url}/g) :material/home:"
        f" [js](javascript:alert(1)) $x$ <b>raw</b>\n\n[ref]: {url}/d\n\n"
        f"<style>body{{background:url({url}/h)}}</style>\n\n> - ![i]({url}/i)\n\n"
        f'| head |\n|---|\n| ![j]({url}/j) |\n\n```"><img src={url}/k>\ncode\n```\n\n**end**'
    )
    calls = [call("echo", text=short), call("file_search", query=f"zebras {short}")]
    asking = call("ask_user", question=short, options=[short, ":material/home: www.a.example"])
    model.replies += [[*calls, call("book", day=short), asking], error(400, short)]
    model.replies += [events(chunk(reasoning_content=long), chunk("stop", content=long), DONE)]
    page = visit(app.link)

    def only_text():
        assert page.locator("img, iframe, .katex, .stMarkdownColoredText").count() == 0

    say(page, f"{short} tell me how many vacation days")
    expect(page.locator(".rath-approval")).to_contain_text(short)
    only_text()
    suggested = page.locator("[class*=suggested] button")
    expect(suggested).to_have_text([short, ":material/home: www.a.example"])
    assert suggested.locator("a, [role=img]").count() == 0
    suggested.first.click()
    expect(page.locator(".rath-question")).to_have_count(0)
    button(page, "Approve").click()
    expect(page.locator(".rath-error")).to_contain_text(short)
    only_text()
    button(page, "Retry").click()
    expect(button(page, "Download")).to_be_visible()
    answer = page.locator(".rath-answer")
    expect(answer.locator("strong")).to_have_text("end")
    for literal in (":red[c]", ":material/home:", "<b>raw</b>", "[image: d]", "javascript:"):
        expect(answer).to_contain_text(literal)
    expect(answer.locator("td")).to_have_text("[image: j]")
    expect(answer.locator("a")).to_have_attribute("href", f"{url}/link")
    expect(page.locator("div.rath-step", has_text="Artifact")).to_contain_text(short)
    expect(opened(page, "Search")).to_contain_text("<img src=x> :red[odd] **name**.md")
    page.get_by_role("combobox", name="Conversations").click()
    expect(page.get_by_role("option")).to_contain_text(f"![a]({url}/a)")
    only_text()
    page.keyboard.press("Escape")
    page.get_by_text("Runs", exact=True).click()
    expect(page.locator(".rath-row summary", has_text="artifact")).to_contain_text(":red[c]")
    only_text()
    # This one shows that the counter would have seen an image.
    load = "url => new Promise(done => Object.assign(new Image(), {onerror: done, src: url}))"
    page.evaluate(load, f"{url}/control")
    assert hits == ["/control"]


def test_only_its_own_pages_on_loopback_connect(app, model):
    def handshake(**headers):
        connection = http.client.HTTPConnection("127.0.0.1", app.port)
        upgrade = {"Connection": "Upgrade", "Upgrade": "websocket", "Sec-WebSocket-Version": "13"}
        upgrade["Sec-WebSocket-Key"] = "A" * 22 + "=="
        connection.request("GET", "/_stcore/stream", headers=upgrade | headers)
        with connection.sock, connection.getresponse() as response:
            return response.status

    assert handshake(Origin=app.url.rstrip("/")) == 101
    assert handshake(Origin="http://other.invalid") == 403
    assert handshake(Origin="http://other.invalid", Host="other.invalid") == 403
    # The port of a server on every address could not be bound on a second one.
    if sys.platform == "linux":
        socket.create_server(("127.0.0.2", app.port)).close()
