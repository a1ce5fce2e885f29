import json
import signal
import subprocess
import sys

import pytest
from typer.testing import CliRunner

from rath.cli import app
from rath.encoders import onnx as encoder
from tests.support.chat_server import ChatServer, error, stall
from tests.support.example_files import HEAD, workbook
from tests.support.hashing_encoder import HashingEncoder

APP = """
import rath
print("loading")
routes = [rath.Workflow(name="billing"), rath.Workflow(name="tech")]
desk = rath.Router(routes, provider="openai/own")
bare = rath.Router(routes)
"""
TESTS = "text,label\nrefund invoice,billing\nprinter crash,tech\nrefund now,billing\nhello,\n"
RIGHT, HALF, DOWN = ["0", "1", "0", "-1"], ["0", "1", "1", "1"], error(400, "It is down.")


@pytest.fixture
def server(project, monkeypatch):
    (project / "app.py").write_text(APP)
    (project / "test.csv").write_text(TESTS)
    with ChatServer() as server:
        monkeypatch.setenv("OPENAI_API_KEY", "test")
        monkeypatch.setenv("OPENAI_BASE_URL", server.url)
        yield server


def run(line):
    return CliRunner().invoke(app, ["eval", "--concurrency", "1", *line.split()])


@pytest.mark.parametrize("arguments", ["test.csv app:desk", "app.py:desk test.csv"])
def test_table_json_and_page_are_written(server, project, arguments):
    server.replies += HALF
    result = run(f"{arguments} --json out.json --html out.html")
    assert result.exit_code == 0, result.output
    assert "50.0%  2 of 4; 95% interval 15.0% to 85.0%" in result.stdout
    assert json.loads((project / "out.json").read_text())["accuracy"] == 0.5
    assert '<q dir="auto">refund now</q>' in (project / "out.html").read_text(encoding="utf-8")


def test_page_on_stdout_suits_any_encoding(server, project):
    server.replies += ["1"]
    (project / "test.csv").write_text("text,label\ncafé,billing\n", encoding="utf-8")
    page = run("test.csv app:desk --html -").stdout
    assert page.isascii() and ">caf&#233;<" in page


def test_json_on_stdout_stands_alone_and_model_replaces_the_routers_own(server):
    server.replies += RIGHT
    assert json.loads(run("test.csv app:desk --json - --model openai/new").stdout)["accuracy"] == 1
    assert {request["model"] for request in server.requests} == {"new"}


@pytest.mark.parametrize(
    ("replies", "option", "status", "message"),
    [
        (HALF, "--min-accuracy 0.5", 0, ""),
        (HALF, "--min-accuracy 51%", 3, "below the minimum of 51.00%"),
        ([DOWN, *RIGHT[1:]], "", 0, "1 of 4 requests failed"),
        ([DOWN, *RIGHT[1:]], "--min-accuracy 0.9", 1, "could close the gap"),
        ([DOWN, *HALF[1:]], "--min-accuracy 0.9", 3, "below the minimum"),
        ([DOWN] * 4, "", 1, "Every request failed"),
    ],
)
def test_status_tells_low_accuracy_from_an_outage(
    server, project, replies, option, status, message
):
    server.replies += replies
    result = run(f"test.csv app:desk --json out.json {option}")
    assert (result.exit_code, message in result.output) == (status, True), result.output
    assert (project / "out.json").exists()


@pytest.mark.parametrize(
    ("line", "status", "message"),
    [
        ("test.csv", 2, "give one test file"),
        ("app:desk --examples test.csv", 2, "give one test file"),
        ("test.csv app:desk --min-accuracy 90", 2, "0.9 or 90%"),
        ("test.csv app:desk --min-accuracy nan", 2, "0.9 or 90%"),
        ("absent.csv app:desk", 1, "absent.csv"),
        ("test.csv app:routes", 1, "Name a Router or a Classifier"),
        ("test.csv app:desk --html absent/out.html", 1, "folder that exists"),
        ("test.csv app:desk --json test.csv", 1, "named twice"),
        ("typo.csv app:desk", 1, "typo.csv, row 3"),
        ("test.csv app:bare", 1, "and has none. Pass --model"),
        ("test.csv app:desk --sheet A", 1, "Drop --sheet."),
        ("test.csv app:desk --separator ab", 1, "--separator must be one character"),
        ("test.csv app:desk --examples-sheet A", 2, "need --examples"),
    ],
)
def test_mistakes_are_refused_before_any_request(server, project, line, status, message):
    (project / "typo.csv").write_text(TESTS.replace("tech", "teck"))
    result = run(line)
    assert (result.exit_code, message in result.stderr) == (status, True), result.output
    assert not server.requests


def test_each_file_has_the_flags_that_its_errors_ask_for(server, project):
    server.replies += ["0", "0"]
    sheets = {"Dev": [HEAD, ["my bill", "billing"]], "Train": [HEAD, ["My bill", "billing"]]}
    (project / "both.xlsx").write_bytes(workbook(**sheets))
    (project / "odd.txt").write_text("7\tmy bill\tbilling\n")
    (project / "named.txt").write_text("Kysymys!Luokka\nmy bill!billing\n")
    line = "both.xlsx app:desk --examples both.xlsx"
    assert "Pass --examples-sheet." in run(line).stderr
    assert "Pass --sheet." in run(f"{line} --examples-sheet Train").stderr
    assert "1 of 1 test requests" in run(f"{line} --examples-sheet Train --sheet Dev").stdout
    assert "pass --text-column and --label-column:" in run("odd.txt app:desk").stderr
    tests = r"odd.txt app:desk --text-column 2 --label-column 3 --separator \t"
    columns = "--examples-text-column Kysymys --examples-label-column Luokka"
    result = run(f"{tests} --examples named.txt --examples-separator ! {columns}")
    assert "1 of 1 test requests" in result.stdout


def test_examples_beside_a_router_are_checked_for_overlap(server, project):
    server.replies += RIGHT
    (project / "train.csv").write_text("text,label\nPrinter crash,tech\nmy bill,billing\n")
    assert "1 of 4 test requests are also" in run("test.csv app:desk --examples train.csv").stdout


@pytest.mark.parametrize("model", ["", "--model openai/any"])
def test_examples_alone_fit_a_classifier_that_asks_a_model_only_if_given(
    server, project, monkeypatch, model
):
    monkeypatch.setitem(encoder._loaded, "hashing", HashingEncoder())
    server.replies += [lambda body: "-1"]
    topics = {"refund invoice": "billing", "printer crash": "tech"}
    rows = [f"{text} {word},{label}" for text, label in topics.items() for word in ("", *"abcd")]
    (project / "train.csv").write_text("\n".join(["text,label", *rows]))
    result = run(f"test.csv --examples train.csv --encoder hashing --json - {model}")
    data = json.loads(result.stdout)
    assert [row["chosen"] for row in data["results"][:2]] == ["billing", "tech"]
    assert (data["overlap"], data["none_recall"]) == (2, 1 if model else 0)
    assert len(server.requests) == data["model_share"] * 4


@pytest.mark.parametrize("name", ["main.py", "app.py", "link.py", "routes.txt", "old.json"])
def test_no_input_is_overwritten(server, project, name):
    server.replies += RIGHT
    run("test.csv app:desk --json old.json")
    (project / "routes.txt").write_text("billing")
    (project / "main.py").write_text("from app import desk\nopen('routes.txt').close()")
    (project / "link.py").hardlink_to(project / "main.py")
    before = (project / name).read_bytes()
    result = run(f"test.csv main:desk --baseline old.json --html {name}")
    assert (result.exit_code, "a file of its own" in result.stderr) == (1, True), result.output
    assert ((project / name).read_bytes(), len(server.requests)) == (before, 4)


def test_baseline_is_a_report_or_a_target(server, project):
    server.replies += [*HALF, *RIGHT, *HALF, *RIGHT]
    run("test.csv app:desk --json old.json")
    assert "2 fixed, 0 broken" in run("test.csv app:desk --baseline old.json").stdout
    output = run("test.csv app:desk --baseline app:desk --json old.json").stdout
    assert 'billing -> tech  "refund now"' in output and "0 fixed, 2 broken" in output
    assert "as the baseline" in run("test.csv app:desk --baseline test.csv").stderr


TALK = [
    {"request": "my bill", "route": "Billing", "answer": "Which one?"},
    {"request": "March", "route": "billing", "answer": "Sent."},
]


@pytest.mark.parametrize(
    "content",
    [
        json.dumps(TALK),
        json.dumps([TALK], indent=2),
        "\ufeff\r\n" + json.dumps({"id": 1, "Turns": TALK}) + "\r\n\r\n",
        json.dumps(TALK).replace("request", "Text").replace("route", "label"),
    ],
)
def test_conversations_are_played_with_the_routers_own_choices(server, project, content):
    server.replies += ["1", "0"]
    (project / "talk.jsonl").write_text(content, encoding="utf-8")
    rows = json.loads(run("talk.jsonl app:desk --json -").stdout)["results"]
    assert [(r["turn"], r["opening"], r["correct"]) for r in rows] == [
        (1, None, False),
        (2, "my bill", True),
    ]
    messages = [message["content"] for message in server.requests[1]["messages"]]
    assert messages[1:3] == ["my bill", "Which one?"]
    assert "The last answer came from 1." in messages[-1]


def test_a_json_array_of_requests_with_answers_is_no_conversation(server, project):
    server.replies += ["0", "0"]
    (project / "test.json").write_text(json.dumps(TALK).replace("request", "text"))
    rows = json.loads(run("test.json app:desk --json -").stdout)["results"]
    assert [row["turn"] for row in rows] == [1, 1]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("[{", "line 2"),
        ("7", "line 2 is not a conversation"),
        ('[{"request": "a", "rout": "tech"}]', "line 2, turn 1 needs one"),
        ('[{"request": "a", "route": "teck"}]', "line 2, turn 1: the label 'teck'"),
        ('[{"request": 1, "route": "tech"}]', "line 2: A conversation's turn"),
    ],
)
def test_a_bad_conversation_is_named_by_its_line(server, project, line, message):
    (project / "talk.jsonl").write_text(f"{json.dumps(TALK)}\n{line}")
    result = run("talk.jsonl app:desk")
    assert (result.exit_code, message in result.stderr) == (1, True), result.output


@pytest.mark.slow
def test_ctrl_c_stops_the_run(server):
    server.replies += [stall()]
    main = "from rath.cli import main; main()"
    command = [sys.executable, "-c", main, "eval", "test.csv", "app:desk", "--concurrency", "1"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        assert server.stalled.wait(60)
        process.send_signal(signal.SIGINT)
        assert process.communicate(timeout=30) == (b"", b"loading\n")
    assert (process.returncode, len(server.requests)) == (130, 1)
