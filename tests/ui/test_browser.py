"""`rath ui` in Chromium, with a real client against a scripted model server."""

import http.client
import json
import signal
import socket
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from playwright.sync_api import expect

from rath.llm import ToolCall
from tests.support.browser import RATH, App, chromium
from tests.support.chat_server import DONE, ChatServer, chunk, drop, error, events, stall, usage

pytestmark = [pytest.mark.service, pytest.mark.timeout(240)]


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture(scope="module")
def server():
    with ChatServer() as server:
        yield server


@pytest.fixture(scope="module")
def app(server, tmp_path_factory):
    command = [*RATH, "ui", "tests.support.ui_desk:desk", "--model", "openai/m", "--store", "a.db"]
    with App(
        tmp_path_factory.mktemp("ui"), lambda port: [*command, "--port", port], server.url
    ) as app:
        yield app


@pytest.fixture
def model(server, app):
    server.replies.clear()
    server.requests.clear()
    (app.folder / "effects.txt").write_text("")
    yield server
    assert app.read("outside.txt") == ""
    assert "Traceback" not in app.read("log.txt")


@pytest.fixture
def visit(browser):
    """Opens a URL in a browser with its own cookies. No page may ask another host for anything."""
    contexts, asked = [], []

    def visit(url):
        contexts.append(context := browser.new_context())
        context.set_default_timeout(45_000)
        context.on("request", lambda request: asked.append(request.url))
        page = context.new_page()
        page.goto(url)
        return page

    yield visit
    for context in contexts:
        context.close()
    assert [url for url in asked if not url.startswith(("http://127.0.0.1:", "blob:"))] == []


def call(name, **arguments):
    return ToolCall(f"call-{name}", name, json.dumps(arguments))


def say(page, message):
    box = page.get_by_placeholder("Message")
    box.fill(message)
    box.press("Enter")


def button(page, name):
    return page.get_by_role("button", name=name)


def settled(page, *answers):
    """Wait until these are the answers on the page, and the script has drawn all of it."""
    expect(page.locator(".rath-answer")).to_have_text(list(answers))
    expect(button(page, "Stop")).to_have_count(0)
    expect(page.get_by_test_id("stApp")).to_have_attribute("data-test-script-state", "notRunning")


def opened(page, label):
    step = page.locator("details", has=page.get_by_text(label, exact=True))
    step.locator("summary").click()
    return step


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
    with page.expect_download() as download:
        button(page, "Download").click()
    assert download.value.suggested_filename == "balance.csv"
    assert download.value.path().read_text() == "kind,days\nvacation,17\n"

    page.get_by_text("Runs", exact=True).click()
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


def test_an_approval_a_failure_and_a_cut_turn_survive_a_restart(app, model, visit):
    model.replies += [call("book", day="May 4"), call("leave_balance", kind="sick")]
    model.replies += [error(400, "The model is away."), stall("Half an ans")]
    waiting = visit(app.link)
    say(waiting, "Book a day")
    expect(waiting.locator(".rath-approval")).to_contain_text('"day": "May 4"')
    expect(waiting.get_by_placeholder("Message")).to_be_disabled()
    failed = waiting.context.new_page()
    failed.goto(app.url)
    say(failed, "How many days?")
    expect(failed.locator(".rath-error")).to_contain_text("The model is away.")
    cut = waiting.context.new_page()
    cut.goto(app.url)
    say(cut, "Tell me")
    expect(cut.locator(".rath-answer")).to_have_text("Half an ans")

    app.restart()
    model.replies += ["It is booked.", "Back again.", "A whole answer."]
    for page, label, answer in (
        (waiting, "Approve", "It is booked."),
        (failed, "Retry", "Back again."),
        (cut, "Resume", "A whole answer."),
    ):
        page.reload()
        button(page, label).click()
        settled(page, answer)
        expect(page.locator(".rath-error, .rath-approval")).to_have_count(0)
    assert app.read("effects.txt") == "balance sick sample-1\nbook May 4\n"
    assert len(model.requests) == 7

    cut.get_by_role("combobox").click()
    cut.get_by_role("option", name="Book a day").click()
    settled(cut, "It is booked.")


def test_a_denial_reaches_the_model_with_its_reason(app, model, visit):
    model.replies += [call("book", day="May\u200b 5"), "Not booked."]
    page = visit(app.link)
    say(page, "Book a day")
    expect(page.locator(".rath-approval")).to_contain_text(r"May\u200b 5")
    page.get_by_placeholder("Reason").fill("Wrong day.")
    button(page, "Deny").click()
    settled(page, "Not booked.")
    assert "Wrong day." in model.requests[1]["messages"][-1]["content"]
    assert app.read("effects.txt") == ""


def test_the_page_follows_a_dark_system_and_fits_a_phone(app, model, visit):
    model.replies += ["x" * 300]
    page = visit(app.link)
    say(page, "Tell me")
    settled(page, "x" * 300)
    page.emulate_media(color_scheme="dark")
    page.set_viewport_size({"width": 390, "height": 800})
    expect(page.get_by_test_id("stApp")).to_have_css("color-scheme", "dark")
    page.wait_for_function("document.querySelector('.rath-answer')?.scrollWidth < 390")


def test_a_branch_leaves_out_later_turns_and_both_are_kept(app, model, visit):
    model.replies += ["One.", "Two.", "Other."]
    page = visit(app.link)
    say(page, "Tell me A")
    settled(page, "One.")
    say(page, "Tell me B")
    settled(page, "One.", "Two.")
    button(page, "Branch from here").click()
    settled(page, "One.")
    say(page, "Tell me C")
    settled(page, "One.", "Other.")
    sent = [m["content"] for m in model.requests[2]["messages"] if m["role"] != "system"]
    assert sent == ["Tell me A", "One.", "Tell me C"]
    button(page, "Previous").click()
    settled(page, "One.", "Two.")
    page.reload()
    expect(page.get_by_text("Branch 1 of 2")).to_be_visible()
    button(page, "Next").click()
    settled(page, "One.", "Other.")
    button(page, "New chat").click()
    settled(page)
    assert len(model.requests) == 3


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
    settled(first, "Next.")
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


def test_a_stopped_request_is_not_sent_with_the_next_message(app, model, visit):
    model.replies += [stall("Paying"), "Hello."]
    page = visit(app.link)
    say(page, "pay 500")
    expect(page.locator(".rath-answer")).to_have_text("Paying")
    button(page, "Stop").click()
    expect(page.get_by_text("Stopped.")).to_be_visible()
    say(page, "hi")
    settled(page, "Hello.")
    assert [m["content"] for m in model.requests[1]["messages"] if m["role"] != "system"] == ["hi"]
    expect(page.get_by_test_id("stChatMessage").first).to_contain_text("pay 500")


def test_parallel_and_nested_text_stay_out_of_each_other(app, model, visit):
    def side(body):
        return stall("Yes" if "Be for." in body["messages"][0]["content"] else "No")

    model.replies += [side, side, ["Asking.", call("expert", input="Well?")], stall("Inner")]
    page = visit(app.link)
    say(page, "debate it")
    for answer in ("Yes", "No"):
        expect(page.locator(".rath-answer").get_by_text(answer, exact=True)).to_be_visible()
    button(page, "Stop").click()
    settled(page)
    button(page, "New chat").click()
    expect(page.get_by_text("Ask about time off.")).to_be_visible()
    model.stalled.clear()
    say(page, "Tell me")
    assert model.stalled.wait(45)
    page.reload()
    expect(page.get_by_text("expert is running")).to_be_visible()
    expect(page.locator(".rath-answer")).to_have_text(["Asking."])
    button(page, "Stop").click()
    expect(page.get_by_text("Stopped.")).to_be_visible()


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
    model.replies += [[*calls, call("book", day=short)], error(400, short)]
    model.replies += [events(chunk(reasoning_content=long), chunk("stop", content=long), DONE)]
    page = visit(app.link)

    def only_text():
        assert page.locator("img, iframe, .katex, .stMarkdownColoredText").count() == 0

    say(page, f"{short} tell me how many vacation days")
    expect(page.locator(".rath-approval")).to_contain_text(short)
    only_text()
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
    page.get_by_role("combobox").click()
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


def test_a_busy_port_is_one_line_and_ctrl_c_ends_the_server_within_a_turn(app, model, visit):
    busy = subprocess.run(app.command, cwd=app.folder, env=app.env, capture_output=True, text=True)
    assert (busy.returncode, busy.stderr.count("\n")) == (1, 1)
    assert "--port" in busy.stderr
    model.replies += [stall("Half")]
    page = visit(app.link)
    say(page, "Tell me")
    expect(page.locator(".rath-answer")).to_have_text("Half")
    app.process.send_signal(signal.SIGINT)
    assert app.process.wait(30) == 0
    app.restart()
