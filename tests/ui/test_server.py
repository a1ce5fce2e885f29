"""The app of `rath ui` without a browser, and what it assumes of Streamlit."""

import socket
from pathlib import Path

import pytest
from streamlit import net_util
from streamlit.testing.v1 import AppTest
from streamlit.web import cli
from streamlit.web.server import server_util

import rath
from rath.testing import call, scripted
from rath.ui import server

pytestmark = pytest.mark.usefixtures("no_component_scan")


@pytest.fixture
def start(monkeypatch):
    """Calls `serve`, and gives the options as Streamlit reads them, and the script."""
    for name in ("get_external_ip", "get_internal_ip"):  # So that they are put back.
        monkeypatch.setattr(net_util, name, getattr(net_util, name))
    monkeypatch.setenv("RATH_UI_TOKEN", "made up")
    seen = []

    def run(target, args, **options):
        seen.append((options, Path(target).read_text()))

    def start(store=":memory:"):
        monkeypatch.setattr(cli.main_run, "callback", run)
        server.serve(rath.Agent(), store, 8501)
        return seen[0]

    return start


def test_streamlit_knows_the_flags(start):
    options, _ = start()
    assert (options["server_address"], options["browser_gatherUsageStats"]) == ("127.0.0.1", False)
    assert options["server_allowedHosts"] == ("127.0.0.1", "localhost")


def test_a_foreign_origin_is_refused_with_no_lookup(start, monkeypatch, caplog):
    start()
    for name in ("socket", "getaddrinfo"):
        monkeypatch.setattr(socket, name, lambda *_: pytest.fail("It began a lookup."))
    assert not server_util.is_url_from_allowed_origins("http://other.invalid")
    assert not caplog.text


def test_a_streamlit_whose_lookups_have_moved_still_serves_and_is_named(start, monkeypatch, caplog):
    monkeypatch.delattr(net_util, "get_external_ip")
    start()
    assert "may look up" in caplog.text


def test_the_runs_view_draws_a_trace_and_names_an_unknown_run(start):
    def shown(**query):
        page = AppTest.from_string(script, default_timeout=60)
        page.query_params.update({"view": "Runs", "token": "made up"} | query)
        assert not page.run().exception
        return "".join(element.proto.body for element in page.get("html"))

    with rath.open_store(":memory:") as store:
        _, script = start(store)
        assert "no runs yet" in shown()
        rath.Runner(rath.Agent(), store=store).run("<b>", provider=scripted(call("absent"), "No."))
        drawn = shown()
        assert drawn.count('<details class="rath-row">') == 3 and "&lt;b&gt;" in drawn
        assert '<span class="rath-failed">tool' in drawn
        assert "There is no run" in shown(run="other")
        for wrong in ("", "made", "é"):
            assert "needs its token" in shown(token=wrong) and "<details" not in shown(token=wrong)


def test_it_prints_a_link_with_the_token_which_is_random_unless_it_is_set(
    start, monkeypatch, capsys
):
    start()
    assert capsys.readouterr().out == "Open http://127.0.0.1:8501/?token=made%20up\n"
    monkeypatch.setenv("RATH_UI_TOKEN", " ")
    start(), start()
    first, second = capsys.readouterr().out.splitlines()
    assert first != second and len(first.partition("token=")[2]) == 32
