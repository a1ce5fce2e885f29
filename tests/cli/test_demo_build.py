import base64
import errno
import json
import logging
import re
import zlib
from unittest.mock import Mock

import pytest
from typer.testing import CliRunner

from rath.cli import app
from rath.examples.build_export import NO_STATS, SAMPLE, STALE, Export
from rath.llm import ToolCall
from tests.support.advisor import stand_in
from tests.support.chat_server import ChatServer, error
from tests.support.trade_server import TradeServer

CODE = base64.urlsafe_b64encode(zlib.compress(SAMPLE.read_bytes())).decode()


@pytest.fixture
def demo(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("OPENAI_API_KEY", "test")
    monkeypatch.setenv("RATH_MODEL", "openai/m")

    def run(*arguments, replies=()):
        with ChatServer(*replies) as server:
            monkeypatch.setenv("OPENAI_BASE_URL", server.url)
            return CliRunner().invoke(app, ["demo", *map(str, arguments)])

    return run


def make(slot):
    return ToolCall(
        "a", "create_item", json.dumps({"slot": slot, "name": "N", "base": "B", "mods": []})
    )


def test_questions_are_one_conversation_and_out_has_every_edit(demo, tmp_path):
    replies = [make("Belt"), "One.", make("Boots"), "Two."]
    result = demo("--build", SAMPLE, "--out", "new.xml", "A belt.", "And boots.", replies=replies)
    assert result.exit_code == 0, result.output
    turn = ["question", "tool", "answer", "artifact", "usage", "trace", "saved"]
    assert re.findall(r"^\w+", result.stdout, re.M) == ["model", "build", "note", *turn * 2, "note"]
    assert re.search(r"^tool .* \(\d+ bytes\)$", result.stdout, re.M)
    assert result.stdout.endswith(STALE + "\n")
    assert {"Belt", "Boots"} <= Export.read("new.xml").equipped()["items"].keys()
    assert [path.name for path in tmp_path.iterdir()] == ["new.xml"]


@pytest.mark.parametrize("by_flag", [True, False])
def test_with_an_engine_the_saved_stats_are_fresh(demo, tmp_path, monkeypatch, by_flag):
    folder = stand_in(tmp_path)
    monkeypatch.setenv("RATH_POB", "missing" if by_flag else str(folder))
    ring = {"slot": "Ring 1", "name": "N", "base": "Frost Ring", "mods": []}
    replies = [ToolCall("a", "create_item", json.dumps(ring)), "Done."]
    flag = ["--pob", folder] if by_flag else []
    result = demo("--build", SAMPLE, *flag, "--out", "new.xml", "A ring.", replies=replies)
    assert result.exit_code == 0, result.output
    assert "The stats leave out: Weapon 1" in result.stdout
    assert STALE not in result.stdout and "would add" not in result.stdout
    assert Export.read("new.xml").stats()["stats"]["ColdResist"] == 33


def test_a_build_that_the_engine_does_not_load_fails_before_any_question(demo, tmp_path):
    (tmp_path / "b.xml").write_text("<PathOfBuilding2><Build/></PathOfBuilding2>")
    result = demo("--build", "b.xml", "--pob", stand_in(tmp_path))
    assert (result.exit_code, result.stdout, "targetVersion" in result.stderr) == (1, "", True)


def test_league_turns_on_trade(demo, monkeypatch):
    replies = [ToolCall("a", "check_currency_price", '{"currency": "divine"}'), "400."]
    with TradeServer() as site:
        monkeypatch.setenv("RATH_TRADE_URL", site.url)
        result = demo("--build", SAMPLE, "--league", "Test", "A divine?", replies=replies)
    assert (result.exit_code, site.sent("exchange")[0]["rest"]) == (0, "Test")
    assert "--pob FOLDER or RATH_POB, would add" in result.stdout


def test_share_code_works_in_a_file_and_in_place_of_one(demo, tmp_path):
    (tmp_path / "code.txt").write_text(CODE, encoding="utf-16")
    for build in "code.txt", CODE:
        result = demo("--build", build, replies=["One.", "Two."])
        assert (result.exit_code, "Ranger, level 40" in result.stdout) == (0, True)


def test_missing_stats_no_edit_and_an_unsaved_edit_are_said(demo, tmp_path):
    (tmp_path / "b.xml").write_text("<PathOfBuilding2><Build/></PathOfBuilding2>")
    result = demo("--build", "b.xml", "--out", "new.xml", "Hi", replies=["Hello."])
    assert NO_STATS in result.stdout
    assert "no edit, so new.xml was not written" in result.stdout
    assert not (tmp_path / "new.xml").exists()
    result = demo("--build", "b.xml", "Hi", replies=[make("Belt"), "Done."])
    assert "Nothing was saved" in result.stdout


def test_failed_answer_leaves_out_as_it_was(demo, tmp_path):
    (tmp_path / "new.xml").write_text("old")
    result = demo("--build", SAMPLE, "--out", "new.xml", "Hi", replies=[make("Belt"), error(400)])
    assert (result.exit_code, (tmp_path / "new.xml").read_text()) == (1, "old")


def test_failed_write_is_one_line_and_leaves_the_old_file(demo, tmp_path, monkeypatch):
    (tmp_path / "new.xml").write_text("old")
    monkeypatch.setattr("os.fsync", Mock(side_effect=OSError(errno.ENOSPC, "The disk is full")))
    result = demo("--build", SAMPLE, "--out", "new.xml", "Hi", replies=[make("Belt"), "Done."])
    [line] = result.stderr.splitlines()
    assert (result.exit_code, line.startswith("error: Cannot save new.xml")) == (1, True)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


@pytest.mark.parametrize("flags", [[], ["--debug"]])
def test_tool_error_has_a_traceback_only_with_debug(demo, monkeypatch, flags):
    # As in a new process: pytest's handlers, and those of earlier demos, would take the record.
    monkeypatch.setattr(logging.getLogger("rath.tools"), "handlers", [])
    monkeypatch.setattr(logging.getLogger("rath.tools"), "propagate", False)
    result = demo("--build", SAMPLE, *flags, "Hi", replies=[make("Hat"), "Done."])
    assert "There is no slot" in result.stdout
    assert (result.exit_code, "Traceback" in result.stderr) == (0, bool(flags))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--out", "new.xml"], "needs --build"),
        (["--pob", "."], "needs --build"),
        (["--build", SAMPLE, "--pob", "."], "no src/HeadlessWrapper.lua"),
        (["--build", SAMPLE, "--league", " "], "league is blank"),
        (["--build", SAMPLE, "--handbook", "."], "only one"),
        (["--build", "missing.xml"], "missing.xml: The file cannot be read"),
        (["--build", "my.old/missing.xml"], "cannot be read"),
        (["--build", "."], "cannot be read"),
        (["--build", "https://builds.invalid/abc"], "never fetched"),
        (["--build", SAMPLE, "--out", "."], "not a file"),
        (["--build", SAMPLE, "--out", "missing/new.xml"], "not a folder"),
    ],
)
def test_bad_options_fail_before_any_question(demo, arguments, message):
    result = demo(*arguments)
    assert (result.exit_code, result.stdout) == (1, "")
    assert message in result.stderr
