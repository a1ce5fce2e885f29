"""Chats that a release stored go on as conversations. Mend the code, never the files."""

import json
import shutil

import pytest
from typer.testing import CliRunner

import rath
from rath.cli import app
from rath.serve import create_app
from tests.support.released import FOLDER
from tests.support.released_chats import BROWSER, make_desk
from tests.support.served_runs import Runs
from tests.support.serving import serving
from tests.support.stores import sql
from tests.ui.test_chat_page import ask, open_page, press, shown, steady_path  # noqa: F401

pytestmark = pytest.mark.usefixtures("no_component_scan")

LINKS = json.loads((FOLDER / "0.1.0" / "chats.json").read_text())


@pytest.fixture
def path(tmp_path):
    return shutil.copy(FOLDER / "0.1.0" / "chats.db", tmp_path)


@pytest.fixture
def store(open_copy):
    with open_copy(FOLDER / "0.1.0" / "chats.db") as store:
        yield store


def test_a_terminal_chat_goes_on_and_its_session_stays(path):
    command = ["chat", "tests.support.released_chats:desk", "--store", path]
    assert CliRunner().invoke(app, command, input="three").stdout == "Heard one+two+three.\n"
    with rath.open_store(path) as store:
        assert store.load("chat/desk").text == "Heard one+two."
        titles = {each.name: each.title for each in store.list_conversations()}
    assert titles == {"desk": "one", "cut": "one"}


def test_a_terminal_chat_that_ended_within_a_turn_is_closed(store):
    *kept, closing = store.conversation("cut").chunk_table
    assert kept == list(store.load("chat/cut").chunk_table) and "was stopped" in closing.text


def test_a_users_link_opens_with_its_branches_and_searches_and_goes_on(store):
    page = open_page(make_desk(), {"chat": LINKS["branched"]}, store=store, owner="ann")
    assert "Heard ann-one+ann-three." in shown(page) and "Branch 2 of 2" in shown(page)
    assert "leave.md · score" in press(page, "Previous")
    assert "Heard ann-one+search+more." in ask(page, "more")
    assert [each.title for each in store.list_conversations(owner="ann")] == ["ann-one", "pay"]
    other = open_page(make_desk(), {"chat": LINKS["branched"]}, store=store, owner="bob")
    assert "not yours" in shown(other)


def test_a_waiting_turn_is_approved(store):
    place = {"chat": LINKS["waiting"]}
    page = open_page(make_desk(), place, store=store, owner="ann", can_approve=True)
    assert "Paid 5." in press(page, "Approve")


def test_a_browser_keeps_its_own_and_its_failed_request_is_not_sent_again(store):
    place = {"chat": LINKS["stopped"]}
    assert "not yours" in shown(open_page(make_desk(), place, store=store))
    page = open_page(make_desk(), place, store=store, browser=BROWSER)
    assert "The model is down." in shown(page) and "Heard one+hi." in ask(page, "hi")


def test_an_owner_who_has_not_come_back_is_deleted_too(path, tmp_path):
    def stored():
        return b"".join(file.read_bytes() for file in tmp_path.glob("chats.db*"))

    with rath.open_store(path) as store:
        assert b"ann-one" in stored() and b"carry over" in stored()
        store.delete_owner("ann")
        assert b"ann-one" not in stored() and b"carry over" not in stored()


def test_served_runs_are_joined_by_what_they_continued(store):
    with serving(create_app(make_desk(), store=store)) as url, Runs(url) as runs:
        listed = {run["id"]: run["conversation"] for run in runs.get("/runs").json()["data"]}
        assert listed == {"a": "run:a", "b": "run:a", "c": "run:c"}
        assert runs.start("b", "b", continues="a").status_code == 200
        runs.start("d", "d", continues="b")
        assert runs.when("d", "done")["text"] == "Heard a+b+d."


def test_a_turn_whose_run_was_never_stored_shows_as_stopped(path):
    sql(f"sqlite:///{path}", f"DELETE FROM rath_runs WHERE id = 'chat-{LINKS['stopped'][25:]}'")
    with rath.open_store(path) as store:
        page = open_page(make_desk(), {"chat": LINKS["stopped"]}, store=store, browser=BROWSER)
        assert "down" in shown(page) and "Stopped." in shown(page)


def test_a_damaged_chat_does_not_keep_the_store_shut(path):
    sql(
        f"sqlite:///{path}", "UPDATE rath_contents SET body = '{' WHERE body LIKE '%note and fail%'"
    )
    with rath.open_store(path) as store:
        assert [each.name for each in store.list_conversations()] == ["desk"]
