import asyncio
import dataclasses
import datetime
import json
import os
import signal
import subprocess
import sys
import threading
from collections import Counter
from pathlib import Path
from typing import Literal

import pytest

import rath
from rath import Agent, Answer, CodeMode, Grant, Runner
from rath.llm import ToolOutput
from rath.middleware.code_mode.slots import SLOTS
from rath.testing import call, replay, scripted
from tests.support.processes import in_child
from tests.support.shop import following
from tests.support.temporal import until
from tests.support.temporal_app import steps

ROOT = Path(__file__).parents[2]
PNG = b"\x89PNG made up"


def coder(code, tools=(), **limits):
    model = following(call("run_python", code=code), lambda request: request.messages[-1].content)
    return Agent(tools=[CodeMode(tools, **limits)], provider=model)


def output(code, tools=(), **limits):
    [result] = coder(code, tools, **limits).run("Go.").chunk_table[2].parts_of(ToolOutput)
    return result


def error_of(code, tools=(), **limits):
    result = output(code, tools, **limits)
    assert result.is_error, result.text
    return json.loads(result.text)["error"]


def workers():
    """The sandboxes that this process has started, and that are alive."""
    listed = subprocess.check_output(["ps", "-A", "-o", "ppid=,stat=,comm="], text=True)
    rows = (line.split(maxsplit=2) for line in listed.splitlines())
    own = (row for row in rows if row[0] == str(os.getpid()) and "monty" in row[2])
    return [row for row in own if not row[1].startswith("Z")]


@pytest.fixture
def paid():
    return []


@pytest.fixture
def pay(paid):
    def pay(amount: int, ctx: rath.Context) -> str:
        paid.append((amount, ctx.idempotency_key))
        return f"paid {amount}"

    return pay


@pytest.mark.slow
def test_fifty_orders_and_three_approvals_end_rightly_across_three_restarts(tmp_path):
    command = [sys.executable, "-m", "tests.support.refund_job", str(tmp_path)]
    ends = [subprocess.run(command, cwd=ROOT, capture_output=True, text=True) for _ in range(4)]
    assert [(end.returncode, end.stderr) for end in ends] == [(-signal.SIGKILL, "")] * 4
    assert [end.stdout.strip() for end in ends] == ["waiting 7", "waiting 23", "waiting 41", "done"]
    once = ["list", *(f"get-{n}" for n in range(1, 51)), "refund-7", "refund-23", "refund-41"]
    assert Counter(step for step, _, _ in steps(tmp_path)) == Counter([*once, "request", "request"])
    with rath.open_store(tmp_path / "rath.db") as store:
        answer = store.get_run("job").session.text
    assert json.loads(answer) == ["refunded 7", "refunded 23", "refunded 41"]


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("while True: pass", "TimeoutError"),
        ("while True:\n try:\n  while True: pass\n except BaseException: pass", "TimeoutError"),
        ("def f(): f()\nf()", "RecursionError"),
        ("'a' * 10**11", "MemoryError"),
        ("10**10**10", "MemoryError"),
        ("x = []\nwhile True: x.append('a' * 10**6 + str(len(x)))", "MemoryError"),
        ("while True: print('a' * 10**6)", "printed without end"),
        ("open(PATH).read()", "PermissionError"),
        ("open(PATH, 'w').write('changed')", "PermissionError"),
        ("from pathlib import Path\nPath(PATH).read_text()", "PermissionError"),
        ("import os\nos.environ['MADE_UP_SECRET']", "not supported"),
        ("import os\nos.getenv('MADE_UP_SECRET')", "not supported"),
        ("import socket", "No module named 'socket'"),
        ("import subprocess", "No module named 'subprocess'"),
        ("import numpy", "No module named 'numpy'"),
        ("#" * 100_001, "over 100,000 characters"),
        ("x = []\nfor _ in range(5000): x = [x]\nx", "its value is not JSON"),
        ("10**5000", "its value is not JSON"),
    ],
    ids=lambda value: value[:30],
)
def test_what_the_sandbox_forbids_is_an_error_for_the_model(code, message, tmp_path, monkeypatch):
    (path := tmp_path / "private").write_text("classified")
    monkeypatch.setenv("MADE_UP_SECRET", "classified")
    seconds = 0.1 if message == "TimeoutError" else 10
    error = error_of(code.replace("PATH", repr(str(path))), seconds=seconds, memory_mb=32)
    assert message in error and "classified" not in error
    assert path.read_text() == "classified" and until(lambda: not workers(), 10)


@pytest.mark.parametrize(
    ("code", "text"),
    [
        ("6 * 7", "42"),
        ("{(1, 2): {10, 9}}", '{"[1,2]":[9,10]}'),
        ("print('a')\nprint('é')\n{'n': 1}", 'a\né\n{"n":1}'),
        ("x = 1", "The code ran. It gave no value and no output."),
        ("import time\ntime.sleep(3600)\n'awake'", "awake"),
        ("import datetime, decimal\n{datetime.date(2030, 1, 2)}, decimal.Decimal('1.10')", None),
        ("'x' * 50", "x" * 30 + "\n[Cut: the value is over 30 characters. Return less.]"),
        ("print('x' * 49)", "x" * 30 + "\n[Cut: it printed 50 characters. Print less.]"),
        ("x = 1\nfor _ in range(60): x = [x, x]\nx", "[" * 30 + "\n[Cut: the value is over 30"),
    ],
)
def test_the_model_gets_what_was_printed_and_the_last_value(code, text):
    result = output(code, max_output_chars=30)
    assert not result.is_error and result.text.startswith(text or '[["2030-01-02"],"1.10"]')


def test_an_error_names_its_line_and_the_calls_that_were_made(pay):
    error = error_of("pay(5)\nprint('half way')\n1 / 0", [pay])
    assert error.startswith("ZeroDivisionError: division by zero\nline 3: 1 / 0\n")
    assert '1 of pay. The last were:\npay("amount": 5): done' in error and "half way" in error
    assert "line 2" in error_of("pay(5)\nx = (", [pay])


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("pay('lots')", "RuntimeError: pay: amount: Input should be a valid integer"),
        ("pay(1, 2)", "TypeError: pay() was given too many arguments. It takes: amount."),
        ("pay(1, amount=2)", "TypeError: pay() got two values"),
        ("pay(float('nan'))", "TypeError: The arguments of pay() cannot be sent as JSON"),
        ("x = 'a' * 99\nfor _ in range(60): x = [x, x]\npay(x)", "over 1,000,000 characters"),
        ("hidden(1)", "There is no tool named 'hidden'"),
        ("refund(1)", "NameError: name 'refund' is not defined"),
    ],
)
def test_a_bad_call_does_not_reach_the_tool(pay, paid, code, message):
    hidden = rath.tool(pay, name="hidden", enabled=lambda ctx: False)
    assert message in error_of(code, [pay, hidden]) and paid == []


def test_the_code_cannot_catch_its_limit_of_calls(pay, paid):
    code = "while True:\n try: pay(1)\n except BaseException: pass"
    assert "limit of 3 calls" in error_of(code, [pay], max_calls=3)
    assert len({key for _, key in paid}) == len(paid) == 3


CATCHING = "try:\n first()\nexcept BaseException:\n pass\nfinally:\n pay(1)"


@pytest.mark.parametrize(
    ("raises", "options", "budget", "error"),
    [
        (rath.StopRun("No."), {}, None, rath.StopRun),
        (KeyError("bug"), {"on_error": "raise"}, None, KeyError),
        (None, {"approval": True}, None, rath.ApprovalRequired),
        (None, {}, rath.Budget(tool_calls=1), rath.LimitError),
    ],
)
def test_the_code_cannot_catch_what_stops_the_run(pay, paid, raises, options, budget, error):
    def first() -> None:
        raise raises

    with pytest.raises(error):
        coder(CATCHING, [rath.tool(first, **options), pay]).run("Go.", budget=budget)
    assert paid == [] and until(lambda: not workers(), 10)


def test_a_question_a_denial_and_an_edit_inside_the_code(pay, paid):
    code = """
amount = int(ask_user("How much?"))
try:
    pay(amount * 10)
except PermissionError as error:
    print(error)
pay(amount)
"""
    agent = coder(code, [rath.ask_user, rath.tool(pay, approval=True)])
    runner = Runner(agent, store=":memory:")
    run = runner.run("Go.", id="r")
    for verdict in (Answer("5"), "Too much.", Grant(amount=4)):
        runner.check("r")
        run = runner.resume("r", {run.pending[0].id: verdict})
    denial, value, note = run.session.text.split("\n")
    assert (denial, value) == ("pay: The call was denied, and did not run. Too much.", "paid 4")
    assert 'pay {"amount":5}' in note and note.endswith('{"amount":4}]')
    assert [amount for amount, _ in paid] == [4]
    with replay(run):
        assert agent.run("Go.") == run.session


def test_a_cancel_stops_code_that_is_computing():
    async def cancelled():
        began, loop = asyncio.Event(), asyncio.get_running_loop()

        def begin() -> None:
            loop.call_soon_threadsafe(loop.call_later, 0.1, began.set)

        task = asyncio.create_task(coder("begin()\nwhile 1: 0", [begin], seconds=600).arun("Go."))
        await began.wait()
        assert workers()
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task

    asyncio.run(cancelled())
    assert until(lambda: not workers(), 10)


LEAVING = """
import threading, rath
from rath.testing import call, scripted

began = threading.Event()
tools = [rath.CodeMode([rath.tool(lambda: began.set(), name="begin")], seconds=600)]
model = scripted(*[call("run_python", code="begin()\\nwhile True: pass")] * 2)
agent = rath.Agent(tools=tools, provider=model)
threading.Thread(target=agent.run, args=("Go.",), daemon=True).start()
began.wait()
began.clear()
agent.start("Go.")
began.wait()
"""


def test_python_exits_cleanly_while_code_is_running():
    ended = subprocess.run([sys.executable, "-c", LEAVING], cwd=ROOT, capture_output=True)
    assert (ended.returncode, ended.stderr) == (0, b"")


@pytest.mark.slow
def test_the_code_calls_an_mcp_server_and_spans_name_the_real_tool(spans):
    command = [sys.executable, str(ROOT / "tests/support/mcp_server.py")]
    with rath.MCP(command, include=["add"]) as server:
        assert output("add(add(1, 2), b=4) * 6", [server]).text == "42"
    [outer] = [span for span in spans() if span.name == "execute_tool run_python"]
    parents = [span.parent.span_id for span in spans() if span.name == "execute_tool add"]
    assert parents == [outer.context.span_id] * 2


def test_a_guard_screens_what_the_code_gets_and_offload_leaves_it_whole():
    def customer() -> dict:
        return {"mail": "ann@example.com", "notes": "x" * 50_000}

    layers = [rath.Guard(tool_result=rath.redact("email")), rath.Offload(max_chars=1000)]
    code = "found = customer()\nfound['mail'].count('@'), len(found['notes'])"
    assert coder(code, [customer]).run("Go.", middleware=layers).text == "[0,50000]"


def test_a_forked_process_is_told_why_the_sandbox_cannot_run():
    def attempt():
        with pytest.raises(rath.ConfigError, match="does not survive a fork"):
            output("1")

    assert output("1").text == "1" and in_child(attempt) is None


def test_a_large_result_reaches_the_code_whole_and_attachments_reach_the_model():
    def dump() -> str:
        return "x" * 300_000

    def chart() -> rath.ToolResult:
        return rath.ToolResult(rath.Image(PNG), rath.Artifact("chart", "made up"))

    session = coder("chart()\nlen(dump()), chart()", [dump, chart]).run("Go.")
    result = session.chunk_table[2]
    assert "300000" in result.text and result.parts_of(rath.Image) == (rath.Image(PNG),)
    assert [artifact.label for artifact in session.artifacts] == ["chart", "chart"]
    assert len(coder("chart()\n1 / 0", [chart]).run("Go.").artifacts) == 1


@dataclasses.dataclass
class Order:
    placed: datetime.date
    parts: list["Order"]


def test_the_model_is_shown_a_declaration_of_each_enabled_function():
    def find(text: str, state: Literal["open", "sent"] | None = None) -> list[Order]:
        """Look orders up.

        Args:
            text: Words to look for.
        """

    def reply(request):
        return request.tools[0].description.partition("PermissionError.\n\n")[2]

    tools = [find, rath.tool(find, name="secret", enabled=lambda ctx: ctx.deps == "admin")]
    assert Agent(tools=[CodeMode(tools)]).run("Go.", provider=following(reply)).text == (
        "def find(text: str, state: Literal['open', 'sent'] | None = None) -> "
        "list[{'placed': Annotated[str, 'date'], 'parts': list[Any]}]:\n"
        '    """Look orders up.\n    text: Words to look for."""'
    )


def test_names_that_python_refuses_or_has_already_reach_their_tools():
    schema = {"properties": {"max-age": {}, "from": {}}, "required": ["from"]}
    tools = [rath.Tool(name, "", schema, lambda **given: given) for name in ("get-mail", "sum")]
    text = output("[get_mail('ann', max_age=2), sum(from_='bob')]", tools).text
    assert json.loads(text) == [{"from": "ann", "max-age": 2}, {"from": "bob"}]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"seconds": 0}, "seconds must be a positive number"),
        ({"memory_mb": 1.5}, "memory_mb must be a positive whole number"),
        ({"max_calls": True}, "max_calls must be"),
        ({"tools": [rath.WebSearch()]}, "web_search> cannot be called through run_python"),
        ({"tools": [rath.tool(lambda: 1, name=n) for n in ("a-b", "a_b")]}, r"both be a_b\(\)"),
    ],
)
def test_a_bad_setting_is_named(settings, message):
    with pytest.raises(rath.ConfigError, match=message):
        CodeMode(**settings)


@pytest.fixture
def two_slots(monkeypatch):
    monkeypatch.setattr(SLOTS, "count", 2)


def test_programs_that_wait_for_each_other_share_few_sandboxes_and_repeat_no_call(two_slots):
    made, alive, together = [], [], threading.Barrier(5)

    def note(n: float) -> float:
        made.append(n)
        return n

    def meet() -> None:
        together.wait(60)
        alive.append(len(workers()))

    code = (
        "import random\nprint('Once.')\nn = note(random.random())\n"
        "try:\n    note('x')\nexcept RuntimeError:\n    meet()\nnote(n) == n"
    )
    model = scripted([call("run_python", code=code)] * 5, "Done.")
    session = Agent(tools=[CodeMode([note, meet])]).run("Go.", provider=model)
    assert [used.result for used in session.tool_calls] == ["Once.\ntrue"] * 5
    assert sorted(Counter(made).values()) == [2] * 5
    assert len(alive) == 5 and max(alive) <= 2 and not workers()


def test_code_may_be_nested_deeper_than_there_are_sandboxes(two_slots):
    agent = coder("'Deep.'")
    for _ in range(3):
        agent = coder("inner('Go.')", [agent.as_tool(name="inner", description="Run code.")])
    assert agent.run("Go.").text == "Deep."


def test_a_program_that_waits_for_a_sandbox_can_be_cancelled(two_slots):
    with SLOTS.take(print, bool), SLOTS.take(print, bool):
        with pytest.raises(rath.LimitError):
            coder("1").run("Go.", budget=rath.Budget(seconds=0.3))
        assert not workers()
    assert output("1").text == "1"


def test_the_functions_are_declared_once_for_all_runs(pay):
    mode = CodeMode([pay])
    assert mode.tools()[0] is mode.tools()[0]
