"""`rath.ui.chat` in a user's own page."""

import re
import time

import pytest

import rath
from rath.llm import Citation
from rath.testing import call, scripted
from rath.ui import chat_page
from tests.support.chat_server import DONE, ChatServer, chunk, events
from tests.support.documents import search_over
from tests.support.shop import Shout

pytestmark = pytest.mark.usefixtures("no_component_scan")


def own_page(workflow, options):
    import streamlit as st

    import rath.ui

    st.title("Mine")
    with st.container():
        rath.ui.chat(workflow, **options)


@pytest.fixture(autouse=True)
def steady_path(monkeypatch):
    """Or `AppTest` adds its folder for each script run, and a turn's import can miss an entry."""
    from streamlit.testing.v1.app_test import TMP_DIR

    monkeypatch.syspath_prepend(TMP_DIR.name)


def open_page(workflow, place=None, *, browser=None, **options):
    from streamlit.testing.v1 import AppTest

    page = AppTest.from_function(own_page, args=(workflow, options), default_timeout=60)
    page.query_params.update(place or {})
    if browser:
        page.session_state["rath_visitor"] = browser
    return page.run()


def shown(page):
    assert not page.exception
    return "".join(element.proto.body for element in page.get("html"))


def ask(page, question):
    page.chat_input[0].set_value(question).run()
    return finished(page)


def press(page, label):
    next(button for button in page.button if button.label == label).click().run()
    return finished(page)


def finished(page):
    deadline = time.monotonic() + 60
    while "Working…" in shown(page):
        assert time.monotonic() < deadline
        time.sleep(0.02)  # Drawing without a pause would starve the turn's thread.
        page.run()
    return shown(page)


@pytest.fixture
def store(tmp_path):
    with rath.open_store(tmp_path / "rath.db") as store:
        yield store


def test_only_the_owner_opens_a_conversation(store):
    agent = rath.Agent(provider=scripted("For Ann."))
    page = open_page(agent, store=store, owner="a")
    assert "For Ann." in ask(page, "Hello")
    assert "For Ann." in shown(open_page(agent, page.query_params, store=store, owner="a"))
    for owner in ("b", None):
        other = open_page(agent, page.query_params, store=store, owner=owner)
        assert "not yours" in shown(other) and "Hello" not in shown(other)
        assert other.selectbox[0].options == []


def test_without_an_owner_only_the_browser_that_began_a_conversation_opens_it(store):
    agent = rath.Agent(provider=scripted("For Ann."))
    page = open_page(agent, store=store, browser="a" * 24)
    ask(page, "Hello")
    assert "For Ann." in shown(open_page(agent, page.query_params, store=store, browser="a" * 24))
    other = open_page(agent, page.query_params, store=store)
    assert "not yours" in shown(other) and "Hello" not in shown(other)


@pytest.mark.parametrize(
    "options", [{"deps": "blue"}, {"make_deps": lambda c: c["team"], "context": {"team": "blue"}}]
)
def test_tools_get_their_deps(store, options):
    def team(ctx: rath.Context[str]) -> str:
        """The team."""
        return f"team {ctx.deps}"

    model = scripted(call("team"), "Done.")
    page = open_page(rath.Agent(tools=[team]), store=store, provider=model, **options)
    assert "team blue" in ask(page, "Which?")


def test_a_conversation_goes_on_after_a_failure(store):
    model = scripted(rath.ProviderError("Down."), "Up.")
    page = open_page(rath.Agent(), store=store, provider=model)
    assert "Down." in ask(page, "First")
    assert "Up." in ask(page, "Second")
    assert "First" not in str(model.client.requests[1].messages)
    assert "Retry" not in [button.label for button in page.button]


def test_a_tool_that_ends_the_run_is_shown_and_can_be_retried(store):
    outcomes = [OSError("No disk."), None]

    @rath.tool(on_error="raise")
    def save() -> str:
        """Save."""
        if error := outcomes.pop(0):
            raise error
        return "Kept."

    page = open_page(rath.Agent(tools=[save]), store=store, provider=scripted(call("save"), "Ok."))
    assert "OSError: No disk." in ask(page, "Save")
    press(page, "Retry")
    assert "Kept." in finished(page) and "No disk." not in shown(page)


def test_a_long_conversation_shows_its_end_first(store, monkeypatch):
    monkeypatch.setattr(chat_page, "_TURNS", 2)
    model = scripted(*[f"Answer {n}." for n in range(3)])
    page = open_page(rath.Agent(), store=store, provider=model)
    for _ in range(3):
        ask(page, "More")
    assert "Answer 0." not in shown(page) and "Answer 1." in shown(page)
    press(page, "Show earlier turns")
    assert "Answer 0." in shown(page)


def test_a_turn_shows_its_steps_as_text_also_after_a_reload(store, tmp_path):
    def sheet() -> rath.ToolResult:
        """A sheet."""
        return rath.ToolResult("<b>made</b>", [rath.Artifact("a sheet", {"days": 17})])

    search = search_over(tmp_path / "files", {"leave.md": "Five days carry over."})
    calls = [call("sheet"), call("file_search", query="carry over")]
    desk = rath.Router([rath.Agent(name="leave", tools=[sheet, search])])
    answer = "![a](https://a.example/a) [b](https://a.example/b) [c](javascript:c) <i>"
    page = open_page(desk, store=store, owner="a", provider=scripted("0", calls, answer))
    first = ask(page, "How many?")
    assert shown(open_page(desk, page.query_params, store=store, owner="a")).count(
        "rath-step"
    ) == first.count("rath-step")
    for words in ("leave · chosen by the model", "&lt;b&gt;made", "leave.md · score", "a sheet ("):
        assert words in first
    assert re.findall(r'<(?:img|i>|a href="(.*?)")', first) == ["https://a.example/b"]


@rath.tool(approval=True)
def pay(to: str) -> str:
    """Pay."""
    return "Paid."


def test_by_default_a_visitor_cannot_approve_but_can_stop_or_go_on_after_a_verdict(store):
    model = scripted(call("pay", to="a"), call("pay", to="b"), "Done.")
    page = open_page(rath.Agent(tools=[pay]), store=store, provider=model)
    assert "someone else" in ask(page, "Pay a")
    assert [button.label for button in page.button] == [
        "New chat",
        "Delete for good",
        "Edit",
        "Stop",
    ]
    assert "Stopped." in press(page, "Stop")
    ask(page, "Pay b")
    [run] = store.list_runs(status="waiting")
    store.decide(run.id, {store.get_run(run.id).pending[0].id: True})
    assert "Done." in press(page.run(), "Resume")


@pytest.mark.parametrize(("button", "said"), [("Approve", "Paid."), ("Deny", "Too much.")])
def test_an_approval_shows_all_of_its_arguments_and_takes_a_verdict(store, button, said):
    model = scripted(call("pay", to="a\u200bb"), "Done.")
    page = open_page(rath.Agent(tools=[pay]), store=store, provider=model, can_approve=True)
    assert "a\\u200bb" in ask(page, "Pay")
    page.text_input[0].set_value("Too much.")
    assert "Done." in press(page, button)
    assert said in model.client.requests[1].messages[-1].content


def test_branches_are_turns_of_one_conversation_of_the_owner(store):
    page = open_page(
        rath.Agent(), store=store, provider=scripted("One.", "Two.", "Other."), owner="ann"
    )
    ask(page, "A")
    ask(page, "B")
    assert "Two." not in press(page, "Branch from here")
    assert "Branch 2 of 2" in ask(page, "C")
    assert "Two." in press(page, "Previous") and "Other." not in shown(page)
    [listed] = store.list_conversations(owner="ann")
    first, *later = store.list_turns(listed.name, owner="ann")
    assert (listed.title, [turn.parent for turn in later]) == ("A", [first.id] * 2)
    store.delete_owner("ann")
    assert "not in the store" in shown(page.run())
    assert not store.list_runs() and not store.list_sessions()


def test_a_huge_answer_is_cut_and_says_so(store):
    model = scripted("\ud800" + "x" * 200_009)
    assert "[10 more characters]" in ask(open_page(rath.Agent(), store=store, provider=model), "Go")


@pytest.mark.parametrize(
    "options",
    [
        {"key": "a b"},
        {"key": "embed"},
        {"owner": ""},
        {"owner": 7},
        {"can_approve": "no"},
        {"can_correct": 1},
    ],
)
def test_a_bad_argument_is_named(options):
    with pytest.raises(rath.ConfigError, match=f"{next(iter(options))}="):
        chat_page.chat(rath.Agent(), store=":memory:", **options)


def test_middleware_wraps_each_turn(store):
    page = open_page(rath.Agent(provider=scripted("Quiet.")), store=store, middleware=[Shout()])
    assert "QUIET." in ask(page, "Hi")


def test_an_answer_that_the_workflow_withheld_is_not_shown(store):
    class Checked(rath.Workflow):
        def forward(self, session):
            rath.Agent().run(session)
            if session.user_text == "Fail":
                raise ValueError("Not fit to show.")
            return session.assistant("I cannot say.")

    page = open_page(Checked(), store=store, provider=scripted("Secret.", "Secret."))
    assert "I cannot say." in ask(page, "Tell") and "Not fit to show." in ask(page, "Fail")
    assert "Secret." not in shown(page)


def test_text_that_the_providers_filter_stopped_is_not_kept(store):
    with ChatServer(events(chunk("content_filter", content="Vile"), DONE)) as server:
        model = rath.Provider("openai/m", base_url=server.url)
        said = ask(open_page(rath.Agent(), store=store, provider=model), "Go")
    assert "content filter" in said and "Vile" not in said


def test_only_a_web_address_of_a_source_is_a_link(store):
    def look() -> rath.ToolResult:
        """Look it up."""
        urls = 'https://a.example/?q="x"', "javascript:alert(1)"
        return rath.ToolResult("Found.", citations=[Citation(url=u, title="<i>") for u in urls])

    page = open_page(rath.Agent(tools=[look]), store=store, provider=scripted(call("look"), "So."))
    said = ask(page, "Why?")
    assert re.findall(r'<(?:i>|a href="(.*?)")', said) == ["https://a.example/?q=&quot;x&quot;"]
    assert said.count("&lt;i&gt;") == 2


def test_a_click_counts_with_the_rights_that_the_user_has_when_it_arrives(store):
    model = scripted(call("pay", to="a"))
    page = open_page(rath.Agent(tools=[pay]), store=store, provider=model, can_approve=True)
    ask(page, "Pay")
    page.args[1]["can_approve"] = False
    assert "Someone else must approve" in press(page, "Approve")
    assert store.get_run(store.list_runs()[0].id).pending


def test_a_message_that_cannot_be_sent_goes_back_into_the_box(store):
    model = scripted(call("pay", to="a"))
    page = open_page(rath.Agent(tools=[pay]), store=store, provider=model, can_attach=False)
    ask(page, "Pay")
    assert "has not ended" in ask(page, "Hurry")
    assert page.chat_input[0].proto.value == "Hurry" and not page.chat_input[0].proto.accept_file
    assert len(store.list_runs()) == 1


def test_an_artifact_that_is_too_large_to_download_says_so(store, monkeypatch):
    def dump() -> rath.ToolResult:
        """Dump."""
        return rath.ToolResult("Made.", [rath.Artifact("a.bin", bytes(1_000_000))])

    page = open_page(rath.Agent(tools=[dump]), store=store, provider=scripted(call("dump"), "So."))
    ask(page, "Dump")
    monkeypatch.setattr("streamlit.get_option", {"server.maxMessageSize": 2}.get)
    assert "a.bin is too large" in press(page, "Download")


def test_a_guard_has_the_deps_for_a_message_and_for_an_answer(store):
    guard = rath.Guard(input=lambda text, ctx: text.replace(ctx.deps, "[name]"))
    model = scripted(call("ask_user", question="Who?"), "Done.")
    agent = rath.Agent(tools=[rath.ask_user], provider=model)
    page = open_page(agent, store=store, deps="Ann", middleware=[guard])
    assert "I am [name]" in ask(page, "I am Ann")
    page.text_input[0].set_value("Still Ann")
    assert "Who? → Still [name]" in press(page, "Answer")
    assert "Ann" not in shown(page) + str(page.selectbox[0].options)
