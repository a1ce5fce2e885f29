import os
import pty
import select
import subprocess
import sys
import time

import pytest
from typer.testing import CliRunner

import rath
from rath.cli import app
from rath.llm import ToolCall
from tests.support.chat_server import ChatServer

# The session's controlling terminal is what turns the byte of Ctrl-C into a signal.
MAIN = """
import fcntl, termios
fcntl.ioctl(0, termios.TIOCSCTTY, 0)
from rath.cli import main
main()
"""
APP = """
import asyncio, dataclasses, select, sys, time
from typing import Literal
import rath
from rath.testing import call, scripted

def make_deps(context):
    return "the-deps" if context is None else context["name"]

@rath.tool(approval=True)
def pay(to: str) -> str:
    with open("paid", "a") as file:
        file.write(to[:3])
    return "paid"

@rath.tool
def note(ctx: rath.Context[str]) -> str:
    print("a stray print")
    return ctx.deps

@dataclasses.dataclass
class Parcel:
    size: Literal["small", "large"]
    insured: bool = False

@rath.tool
def post(ctx: rath.Context[str]) -> str:
    ctx.progress("Weighing\\x1b[2J")
    return repr([ctx.ask("How many?", int), ctx.ask("What kind?", Parcel)])

@rath.tool
def broken() -> str:
    raise KeyError("soft")

@rath.tool(on_error="raise")
def fatal() -> str:
    raise KeyError("hard")

@rath.tool(on_error="raise")
def leave() -> str:
    sys.exit(0)

async def reply(request):
    last = request.messages[-1]
    asked = [m.content for m in request.messages if m.role == "user"]
    if last.role == "tool":
        if asked[-1] == "note and hang":
            await asyncio.sleep(60)
        return "Tool said: " + last.content
    if last.content == "down":
        raise rath.ProviderError("The model is down.")
    if last.content == "rude":
        raise rath.GuardError("We cannot help with that.")
    if last.content == "late":
        print("thinking")
        select.select([sys.stdin], [], [], 30)  # Until a line has been typed ahead.
    return {
        "pay": call("pay", to="ann"),
        "late": call("pay", to="ann"),
        "pay two": [call("pay", to="ann" + "x" * 3000 + "END\\x1b\\u200b"), call("pay", to="bob")],
        "note and hang": call("note"),
        **{name: call(name) for name in ("note", "post", "broken", "fatal", "leave")},
    }.get(last.content, "Heard " + "+".join(asked) + ".")

tools = [pay, note, post, broken, fatal, leave]
agent = rath.Agent(name="clerk", provider=scripted(*[reply] * 30), tools=tools)

class Own(rath.Workflow):
    def forward(self, session):
        return agent.run(session, approve=lambda approval: "Never.")

own = Own()
"""


@pytest.fixture(params=[[], ["--store", "turns.db"]], ids=["in memory", "stored"])
def keeping(request):
    return request.param


@pytest.fixture
def pipe(project, keeping):
    (project / "shop.py").write_text(APP)

    def run(text, *arguments, target="shop.py:agent"):
        return CliRunner().invoke(app, ["chat", target, *keeping, *arguments], input=text)

    return run


class Terminal:
    def __init__(self, folder, options):
        self.fd, theirs = pty.openpty()
        self.unread = ""
        self.process = subprocess.Popen(
            [sys.executable, "-c", MAIN, "chat", "shop.py:agent", *options],
            **dict.fromkeys(("stdin", "stdout", "stderr"), theirs),
            cwd=folder,
            env=os.environ | {"TERM": "dumb"},
            start_new_session=True,
        )
        os.close(theirs)

    def type(self, keys, until):
        """What appears up to the text `until`."""
        os.write(self.fd, keys.encode())
        while until not in self.unread:
            assert select.select([self.fd], [], [], 30)[0], f"No {until!r} in {self.unread!r}"
            self.unread += os.read(self.fd, 65536).decode()
        shown, _, self.unread = self.unread.partition(until)
        assert "Traceback" not in shown
        time.sleep(0.05)  # Readline misses a signal between its prompt and its wait.
        return shown


@pytest.fixture
def terminal(project, keeping):
    (project / "shop.py").write_text(APP)
    terminal = Terminal(project, keeping)
    try:
        terminal.type("", "you>")
        yield terminal
    finally:
        terminal.process.kill()
        terminal.process.wait()
        os.close(terminal.fd)


def test_the_conversation_outlives_errors_and_ctrl_c(terminal):
    assert "answer   Heard one." in terminal.type("one\n", "you>")
    assert "error: The model is down." in terminal.type("down\n", "you>")
    assert "Ctrl-D ends" in terminal.type("half a line\x03", "you>")
    terminal.type("note and hang\n", "-> the-deps")
    assert "The conversation is kept." in terminal.type("\x03", "you>")
    assert "Heard one+note and hang+two." in terminal.type("two\n", "you>")
    terminal.type("\x04", "\n")
    assert terminal.process.wait(30) == 0


def test_approvals_come_one_at_a_time_with_their_whole_arguments(terminal, project):
    first = terminal.type("pay two\n", "Allow it?")
    assert "x" * 3000 + "END\\u001b\\u200b" in first and "bob" not in first
    assert '"to": "bob"' in terminal.type("Y\n", "Allow it?")
    assert "yes, but tomorrow" in terminal.type("yes, but tomorrow\n", "you>").split("Tool said")[1]
    assert (project / "paid").read_text() == "ann"


def test_only_a_yes_typed_after_the_question_grants(terminal, project):
    for keys in ("\n", "n\n", "\x04", "\x03"):
        terminal.type("pay\n", "Allow it?")
        terminal.type(keys, "you>")
    terminal.type("late\n", "thinking")
    terminal.type("y\n", "Allow it?")
    terminal.type("n\n", "you>")
    assert not (project / "paid").exists()


def test_a_call_can_be_edited_and_is_shown_again_before_it_runs(terminal, project):
    terminal.type("pay\n", "Allow it?")
    terminal.type("e\n", "to (text)")
    assert '"to": "007"' in terminal.type("007\n", "Allow it?")
    assert "tool     pay(to='007')" in terminal.type("y\n", "you>")
    terminal.type("pay\n", "Allow it?")
    assert "denied   pay(to='ann')" in terminal.type("n\n", "you>")
    assert (project / "paid").read_text() == "007"


def test_a_question_is_asked_until_the_answer_fits(terminal):
    shown = terminal.type("post\n", "Your answer (a whole number)")
    assert "progress Weighing\ufffd[2J" in shown and "question clerk asks: How many?" in shown
    assert "'two' is not of type 'integer'" in terminal.type("two\n", "Your answer")
    terminal.type("2\n", 'size (one of "small", "large")')
    terminal.type("Large\n", "insured (yes or no)")
    assert "said: [2, Parcel(size='large', insured=True)]" in terminal.type("y\n", "you>")
    terminal.type("post\n", "Your answer")
    assert "error: The question was not answered." in terminal.type("\x04", "you>")
    assert "answer   Heard" in terminal.type("one\n", "you>")


def test_piped_it_never_takes_the_next_turn_for_an_answer(pipe):
    result = pipe("post\n2\n")
    assert result.exit_code == 1 and result.stdout.startswith("Heard")
    assert result.stderr == "error: The question 'How many?' needs a terminal to be answered in.\n"


def test_a_blocked_request_is_refused_and_left_out_of_the_conversation(pipe):
    result = pipe("rude\none\n")
    assert (result.exit_code, result.stdout) == (1, "Heard one.\n")
    assert result.stderr == "refused: We cannot help with that.\n"


def test_piped_it_prints_only_the_answers(pipe):
    result = pipe("\ufeffone\r\n\n  \ntwo é\nnote")
    assert result.exit_code == 0
    assert result.stdout == "Heard one.\nHeard one+two é.\nTool said: the-deps\n"
    assert result.stderr == "a stray print\n"


def test_piped_it_goes_on_after_a_failed_turn_and_exits_1(pipe):
    result = pipe("one\ndown\ntwo\n")
    assert (result.exit_code, result.stdout) == (1, "Heard one.\nHeard one+two.\n")
    assert result.stderr == "error: The model is down.\n"


def test_piped_it_never_grants(pipe, project):
    result = pipe("pay\ny\n")
    assert result.exit_code == 1 and result.stdout.endswith("Heard pay+y.\n")
    assert result.stderr == "error: pay was denied: approvals need a terminal.\n"
    assert not (project / "paid").exists()


def test_a_workflow_that_decides_its_own_approvals_is_not_asked_about(pipe):
    result = pipe("pay\n", target="shop.py:own")
    assert result.exit_code == 0 and "Never." in result.stdout


@pytest.mark.parametrize(
    ("turn", "status", "start"),
    [("broken", 0, "warning: broken: "), ("fatal", 1, "error: KeyError: 'hard'")],
)
def test_a_tools_exception_is_one_line(pipe, turn, status, start):
    result = pipe(turn)
    [line] = result.stderr.splitlines()
    assert result.exit_code == status and line.startswith(start)


def test_make_deps_is_given_the_context_and_is_named_if_it_fails(pipe):
    assert pipe("note", "--context", '{"name": "Ann"}').stdout == "Tool said: Ann\n"
    assert "make_deps({}) failed: KeyError: 'name'" in pipe("note", "--context", "{}").stderr
    assert pipe("note", "--context", "{").exit_code == 2


def test_debug_shows_where_a_tool_failed(pipe):
    assert 'raise KeyError("hard")' in pipe("fatal", "--debug").stderr


def test_a_tool_that_exits_with_0_is_still_a_failure(pipe):
    result = pipe("leave\none")
    assert result.exit_code == 1 and "Heard" in result.stdout
    assert len(result.stderr.splitlines()) == 1


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "cp1252"])
def test_input_in_another_encoding_is_refused(pipe, encoding):
    result = pipe("café\n".encode(encoding))
    assert (result.exit_code, result.stdout) == (1, "")
    assert "Line 1 of the input is not UTF-8" in result.stderr


def test_a_stored_conversation_is_continued_by_name(pipe):
    pipe("one", "--store", "chat.db")
    assert pipe("two", "--store", "chat.db").stdout == "Heard one+two.\n"
    assert pipe("new", "--store", "chat.db", "--name", "other").stdout == "Heard new.\n"
    with rath.open_store("chat.db") as store:
        assert store.conversation("clerk").text == "Heard one+two."
    assert CliRunner().invoke(app, ["chat", "shop.py:agent", "--name", "other"]).exit_code == 2


@pytest.mark.slow
def test_two_chats_with_one_name_keep_each_others_turns(project, pipe):
    terminal = Terminal(project, ["--store", "chat.db"])
    try:
        terminal.type("", "you>")
        terminal.type("one\n", "you>")
        pipe("two", "--store", "chat.db")
        assert "Heard one+two+three." in terminal.type("three\n", "you>")
    finally:
        terminal.process.kill()
        terminal.process.wait()
        os.close(terminal.fd)


@pytest.mark.slow
def test_the_default_target_is_the_hr_desk_on_the_given_model():
    main = "import sys; sys.modules['onnxruntime'] = None; from rath.cli import main; main()"
    with ChatServer("0", ToolCall("a", "leave_balance", '{"type": "vacation"}'), "14.") as server:
        done = subprocess.run(
            [sys.executable, "-c", main, "chat", "--model", "openai/m"],
            input="Days left?\n",
            env=os.environ | {"OPENAI_BASE_URL": server.url, "OPENAI_API_KEY": "test"},
            capture_output=True,
            text=True,
        )
    assert (done.returncode, done.stdout, done.stderr) == (0, "14.\n", "")


@pytest.mark.parametrize(
    ("source", "options", "answer"),
    [
        ("middleware = [Shout()]", [], "QUIET.\n"),
        ("layers = [Shout()]", ["--middleware", "loud:layers"], "QUIET.\n"),
        ("middleware = ['of a web framework']", [], "Quiet.\n"),
        ("middleware = [Shout]", [], ""),
    ],
)
def test_middleware_comes_from_the_module_or_from_an_option(project, source, options, answer):
    (project / "loud.py").write_text(
        "import rath\nfrom tests.support.shop import Shout\n"
        f"agent = rath.Agent(provider=rath.testing.scripted('Quiet.'))\n{source}"
    )
    result = CliRunner().invoke(app, ["chat", "loud:agent", *options], input="Hi\n")
    assert (result.stdout, result.exit_code) == (answer, 0 if answer else 1)
