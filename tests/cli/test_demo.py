import re
import signal
import subprocess
import sys

import pytest
from typer.testing import CliRunner

from rath.cli import app
from rath.errors import ConfigError
from rath.examples.hr_desk import desk_for
from rath.llm import ToolCall
from tests.support.chat_server import ChatServer, error, stall

MAIN = "from rath.cli import main; main()"


@pytest.fixture
def demo(monkeypatch):
    """Runs the command against a loopback model, as if the `routing` extra were missing."""
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    monkeypatch.setenv("OPENAI_API_KEY", "test")
    monkeypatch.setenv("RATH_MODEL", "openai/from-env")

    def run(*arguments, replies=()):
        with ChatServer(*replies) as server:
            monkeypatch.setenv("OPENAI_BASE_URL", server.url)
            return CliRunner().invoke(app, ["demo", *map(str, arguments)])

    return run


def lines(label, output):
    return re.findall(rf"^{label} +(.*)", output, re.MULTILINE)


def test_sample_questions_show_route_tools_answer_and_usage(demo):
    balance = ToolCall("a", "leave_balance", '{"type": "vacation"}')
    search = ToolCall("b", "file_search", '{"query": "remote"}')
    result = demo(replies=["0", balance, "14.", "1", search, "Three.", "-1", "Hello."])
    assert result.exit_code == 0, result.output
    assert lines("model", result.stdout) == ["openai/from-env"]
    assert lines("route", result.stdout) == [
        f"{name} (chosen by the model)" for name in ("leave", "policy", "default")
    ]
    assert lines("tool", result.stdout) == [
        "leave_balance(type='vacation') -> 14 vacation days left"
    ]
    assert lines("search", result.stdout) == ["'remote' -> working.md"]
    assert lines("answer", result.stdout) == ["14.", "Three.", "Hello."]
    assert lines("usage", result.stdout)[0] == "30 tokens in, 15 out"


@pytest.mark.parametrize(
    ("arguments", "questions"),
    [
        (["how", "many", "days"], ["how many days"]),
        (["explain", "sick leave"], ["explain sick leave"]),
        (["Who are you?", "What is this?"], ["Who are you?", "What is this?"]),
    ],
)
def test_bare_words_are_one_question_and_quoted_sentences_several(demo, arguments, questions):
    result = demo(*arguments, replies=["-1", "Hello."] * len(questions))
    assert (result.exit_code, lines("question", result.stdout)) == (0, questions)


def test_options_swap_the_model_and_the_handbook(demo, tmp_path):
    (tmp_path / "pets.md").write_text("Dogs are welcome.")
    replies = ["1", ToolCall("a", "file_search", '{"query": "dog"}'), "Yes."]
    result = demo("Dogs?", "--handbook", tmp_path, "--model", "openai/given", replies=replies)
    assert lines("model", result.stdout) == ["openai/given"]
    assert lines("search", result.stdout) == ["'dog' -> pets.md"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--handbook", "no-such-folder"], "does not exist"),
        ([" "], "blank"),
        (["--model", "openai/"], "is not a model"),
        (["Hi"], "No such"),
    ],
)
def test_error_is_one_line_on_stderr(demo, arguments, message):
    result = demo(*arguments, replies=[error(404, "No such\nmodel\x1b[2J")])
    [line] = result.stderr.splitlines()
    assert (result.exit_code, line.isprintable()) == (1, True)
    assert line.startswith("error: ")
    assert message in line


def test_embedded_model_without_its_extras_names_one(demo, monkeypatch):
    monkeypatch.delenv("RATH_MODEL")
    assert "extra" in demo().stderr


def test_model_routes_if_any_part_of_the_routing_extra_is_missing(monkeypatch):
    monkeypatch.setitem(sys.modules, "onnx", None)
    assert desk_for("openai/any").classifier is None


def test_with_rath_model_set_no_chat_model_is_prepared(demo, monkeypatch, tmp_path):
    monkeypatch.setenv("RATH_CACHE_DIR", str(tmp_path))
    result = demo("Hi", replies=["-1", "Hello."])
    assert lines("model", result.output) == ["openai/from-env"] and "Hello." in result.output
    assert not (tmp_path / "models").exists()


def test_debug_lets_the_error_through(demo):
    assert isinstance(demo("--debug", " ").exception, ConfigError)


@pytest.mark.slow
def test_failed_tool_and_ctrl_c_leave_stderr_empty(demo, monkeypatch):
    code = f"import sys; sys.modules['onnxruntime'] = None; {MAIN}"
    backwards = '{"type": "sick", "start": "2030-01-02", "end": "2030-01-01"}'
    with ChatServer("0", ToolCall("a", "request_leave", backwards), stall("Hel\n")) as server:
        monkeypatch.setenv("OPENAI_BASE_URL", server.url)
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        with subprocess.Popen([sys.executable, "-c", code, "demo", "Hi"], **pipes) as process:
            assert any(line.startswith("answer") for line in process.stdout)
            process.send_signal(signal.SIGINT)
            assert (process.wait(20), process.stderr.read()) == (130, "")


def test_help_imports_nothing_slow():
    command = [sys.executable, "-X", "importtime", "-c", MAIN, "demo", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "handbook" in done.stdout
    assert not re.search(r"\| +(openai|litellm|numpy|onnxruntime)$", done.stderr, re.MULTILINE)


@pytest.mark.real
@pytest.mark.timeout(900)
def test_embedded_model_answers_from_the_database_and_the_handbook():
    done = subprocess.run([sys.executable, "-c", MAIN, "demo"], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    routes = [route.partition(",")[0] for route in lines("route", done.stdout)]
    assert routes == [f"{to} (chosen by the classifier" for to in ("leave", "policy", "default")]
    leave, policy, general = re.findall(r"^answer +(.*?)^usage", done.stdout, re.M | re.S)
    assert "14" in leave
    assert re.search(r"\b(3|three) days", policy)
    assert general.strip()
