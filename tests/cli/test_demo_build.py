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
from tests.support.chat_server import ChatServer, error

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
    assert re.findall(r"^\w+", result.stdout, re.M) == ["model", "build", *turn * 2, "note"]
    assert re.search(r"^tool .* \(\d+ bytes\)$", result.stdout, re.M)
    assert result.stdout.endswith(STALE + "\n")
    assert {"Belt", "Boots"} <= Export.read("new.xml").equipped()["items"].keys()
    assert [path.name for path in tmp_path.iterdir()] == ["new.xml"]


def test_share_code_works_in_a_file_and_in_place_of_one(demo, tmp_path):
    (tmp_path / "code.txt").write_text(CODE, encoding="utf-16")
    for build in "code.txt", CODE:
        result = demo("--build", build, replies=["One.", "Two."])
        assert (result.exit_code, "Ranger, level 72" in result.stdout) == (0, True)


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
