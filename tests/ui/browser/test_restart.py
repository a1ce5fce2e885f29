"""A tab that stays open while its server goes away."""

import re
import signal
import subprocess

import pytest
from playwright.sync_api import expect

from rath.llm import ToolCall
from tests.support.browser import IN_A_BROWSER, attach, button, call, downloaded, say, sent, settled
from tests.support.chat_server import error, stall

pytestmark = IN_A_BROWSER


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


def test_the_first_action_in_an_open_tab_works_after_a_restart(app, model, visit):
    first = visit(app.link)

    def tab(message, *replies):
        model.replies += replies
        page = first.context.new_page()
        page.goto(app.link)
        say(page, message)
        return page

    model.replies += [call("leave_balance", kind="sick"), "Some."]
    say(first, "How many days?")
    settled(first, "Some.")
    attach(first, {"notes.txt": b"Made up."})
    first.get_by_placeholder("Message").fill("Tell me more")
    waiting = tab("Book a day", [call("book", day="May 4"), ToolCall("b", "book", '{"day": "5"}')])
    expect(waiting.locator(".rath-approval")).to_have_count(2)
    waiting.get_by_placeholder("Reason").last.fill("Too late.")
    failed = tab("Tell me", error(400, "The model is away."))
    expect(failed.locator(".rath-error")).to_contain_text("The model is away.")
    cut = tab("Tell me", stall("Half an ans"))
    expect(cut.locator(".rath-answer")).to_have_text("Half an ans")

    app.restart()
    model.replies += ["Heard.", "It is booked.", "Back again.", "A whole answer."]
    expect(first.locator(".rath-error")).to_contain_text("lost the attached files")
    assert downloaded(first) == ("balance.csv", b"kind,days\nsick,17\n")
    first.get_by_placeholder("Message").press("Enter")
    settled(first, "Some.", "Heard.")
    button(waiting, "Approve").first.click()
    expect(waiting.locator(".rath-approval")).to_have_count(1)
    expect(button(waiting, "Deny")).to_have_count(1)  # Old buttons stay until the redraw ends.
    button(waiting, "Deny").click()
    settled(waiting, "It is booked.")
    assert "Too late." in sent(model.requests[-1])[-1]
    button(failed, "Retry").click()
    settled(failed, "Back again.")
    button(cut, "Resume").click()
    settled(cut, "A whole answer.")
    assert app.read("effects.txt") == "balance sick sample-1\nbook May 4\n"
    assert len(model.requests) == 9


@pytest.mark.parametrize("action", ["message", "New chat"])
def test_an_action_counts_if_it_is_the_first_that_a_new_session_hears(app, model, visit, action):
    """The redraw for the new session is slow, or Streamlit has not asked for one."""
    model.replies += ["One.", "Two."]
    page, connections, is_deaf = visit("about:blank"), [], False

    def relay(route):
        connections.append(route)
        server = route.connect_to_server()
        route.on_message(lambda sent: None if is_deaf else server.send(sent))

    # Without the id of its session, the tab gets a new one, as it does after two minutes offline.
    page.add_init_script(
        """window.WebSocket = new Proxy(WebSocket, {
            construct: (Real, [url, protocols]) => new Real(url, protocols.slice(0, 2))})"""
    )
    page.route_web_socket(re.compile("_stcore/stream"), relay)
    page.goto(app.link)
    say(page, "Tell me A")
    settled(page, "One.")
    is_deaf = True
    connections[0].close()
    while len(connections) < 2:
        page.wait_for_timeout(50)
    expect(page.get_by_test_id("stApp")).to_have_attribute(
        "data-test-connection-state", "CONNECTED"
    )
    is_deaf = False
    if action == "message":
        say(page, "Tell me B")
        settled(page, "One.", "Two.")
    else:
        button(page, "New chat").click()
        settled(page)
