import asyncio
import gc
import json
import os
import shlex
import signal
import subprocess
import sys
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import httpx2
import pytest

import rath
from rath.events import ToolCallFinished
from rath.testing import call, scripted

# Not imported: building an SDK server sets up the logging of the whole process.
COMMAND = [sys.executable, str(Path(__file__).parents[1] / "support" / "mcp_server.py")]
RAW = [sys.executable, "-IS", str(Path(COMMAND[1]).with_name("mcp_raw_server.py"))]
KEY = "made-up-key-123"
HEADERS = {"Authorization": f"Bearer {KEY}"}


@contextmanager
def http_server(port=0, *flags):
    with subprocess.Popen([*COMMAND, "http", str(port), *flags], stdout=subprocess.PIPE) as process:
        try:
            yield int(process.stdout.readline())
        finally:
            process.kill()


def over_http(port, **options):
    return rath.MCP(f"http://127.0.0.1:{port}/mcp", **{"headers": HEADERS} | options)


@pytest.fixture(scope="module")
def port():
    with http_server() as port:
        yield port


@pytest.fixture(scope="module", params=["stdio", "http"])
def server(request, port):
    with rath.MCP(COMMAND, env={"KEY": KEY}) if request.param == "stdio" else over_http(port) as it:
        yield it


def results(server, *calls):
    events = rath.Agent(tools=[server]).stream("Go", provider=scripted(*calls, "Done."))
    return [event for event in events if isinstance(event, ToolCallFinished)]


def result(server, name, **arguments):
    return results(server, call(name, **arguments))[0]


def pid_of(server):
    return int(result(server, "pid").result)


def facts_of(raw_server):
    return json.loads(result(raw_server, "say").result)


def exists(pid):
    try:
        os.kill(pid, 0)
    except ProcessLookupError:
        return False
    return True


def wait_until(condition):
    deadline = time.monotonic() + 20
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def test_tool_keeps_its_description_and_schema_and_answers(server):
    add = next(tool for tool in server.tools() if tool.name == "add")
    assert (add.description, list(add.schema["required"])) == ("Add two numbers.", ["a", "b"])
    wrong, right = results(server, call("add", a="one", b=2), call("add", a=1, b=2))
    assert (wrong.is_error, right.is_error, right.result) == (True, False, "3")


def test_one_connection_serves_threads_and_loops(server):
    async def ask(n):
        model = scripted(call("add", a=n, b=1), "Done.")
        events = rath.Agent(tools=[server]).stream("Go", provider=model)
        return [event.result async for event in events if isinstance(event, ToolCallFinished)]

    first = pid_of(server)
    with ThreadPoolExecutor(8) as pool:
        assert set(pool.map(pid_of, [server] * 16)) == {first}
        sums = list(pool.map(lambda n: asyncio.run(ask(n)), range(16)))
    assert sums == [[str(n + 1)] for n in range(16)]


def test_odd_names_on_three_pages_are_legal_and_stable_and_reach_their_own_tools(server):
    names = {"a_b_12734df7": "a.b", "a_b": "a_b", "x" * 55 + "_9d79e0a3": "x" * 80}
    assert [it.result for it in results(server, *map(call, names))] == [
        f"I am {name}" for name in names.values()
    ]


def test_error_result_is_an_error_without_the_key(server, caplog):
    finished = result(server, "refuse")
    assert finished.is_error
    assert finished.result == '{"error":"Error executing tool refuse: The key *** has no access."}'
    assert [(it.levelname, it.exc_info) for it in caplog.records] == [("WARNING", None)]
    assert KEY not in caplog.text + repr(server)


def text(value):
    return {"type": "text", "text": value}


@pytest.mark.parametrize(
    ("content", "structured", "expected"),
    [
        ([], None, ""),
        ([text("one"), text("two")], None, "one\ntwo"),
        ([], {"n": 1}, '{"n":1}'),
        ([], {"result": []}, '{"result":[]}'),
        ([text('{"n": 1, "m": 2}')], {"n": 1, "m": 2}, '{"n": 1, "m": 2}'),
        ([text("Found one.")], {"result": ["é"]}, 'Found one.\n{"result":["é"]}'),
        ([{"type": "resource", "resource": {"uri": "a://b", "text": "Hi"}}], None, "Hi"),
        ([{"type": "resource_link", "name": "b", "uri": "a://b"}], None, "[Link: b, a://b]"),
    ],
)
def test_model_reads_each_fact_of_a_result_once(server, content, structured, expected):
    finished = result(server, "give", result={"content": content, "structuredContent": structured})
    assert (finished.result, finished.is_error) == (expected, False)


def test_binary_content_becomes_artifacts(server):
    content = [
        {"type": "audio", "data": "AAE=", "mimeType": "audio/mpeg"},
        {"type": "resource", "resource": {"uri": "a://b.bin", "blob": "AgM="}},
    ]
    model = scripted(call("picture"), call("give", result={"content": content}), "Done.")
    session = rath.Agent(tools=[server]).run("Go", provider=model)
    assert [(it.label, it.data) for it in session.artifacts] == [
        ("picture-1.png", b"\x89PNG" + bytes(2**21)),
        ("give-1.mp3", b"\0\1"),
        ("a://b.bin", b"\2\3"),
    ]
    picture, others = (m for m in model.client.requests[-1].messages if m.role == "tool")
    assert picture.parts[1:] == (rath.Image(session.artifacts[0].data, filename="picture-1.png"),)
    assert "give-1.mp3 (audio/mpeg, 2 bytes)" in others.content and not others.parts
    broken = {"content": [{"type": "image", "data": "!", "mimeType": "image/png"}]}
    assert result(server, "give", result=broken).is_error


def test_cancel_reaches_the_server_and_keeps_the_connection(server, tmp_path):
    async def main():
        model = scripted(call("hang", folder=str(tmp_path)))
        task = asyncio.ensure_future(rath.Agent(tools=[server]).arun("Go", provider=model))
        await asyncio.to_thread(wait_until, (tmp_path / "started").exists)
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task

    before = pid_of(server)
    asyncio.run(main())
    wait_until((tmp_path / "cancelled").exists)
    assert pid_of(server) == before


def test_slow_call_times_out(port, tmp_path):
    with over_http(port, timeout=0.2) as server:
        assert "timed out after 0.2 s" in result(server, "hang", folder=str(tmp_path)).result


def test_close_fails_a_call_in_flight(server, tmp_path):
    with ThreadPoolExecutor() as pool:
        pending = pool.submit(result, server, "hang", folder=str(tmp_path))
        wait_until((tmp_path / "started").exists)
        server.close()
        assert "outcome is unknown" in pending.result().result


@pytest.mark.slow
def test_dead_process_is_an_error_with_no_repeat_and_the_next_call_reconnects(tmp_path):
    log = tmp_path / "log"
    with rath.MCP(COMMAND) as server:
        first, died, second = results(server, call("pid"), call("die", log=str(log)), call("pid"))
        assert (died.is_error, second.is_error, log.read_text()) == (True, False, "called\n")
        assert "outcome is unknown" in died.result
        assert first.result != second.result
    assert not exists(int(second.result))


def test_process_that_dies_while_idle_costs_no_call():
    with rath.MCP(RAW) as server:
        os.kill(first := facts_of(server)["pid"], signal.SIGKILL)
        wait_until(lambda: not server._server.connections[-1].usable)
        assert facts_of(server)["pid"] != first


@pytest.mark.parametrize("flags", [[], ["legacy"]])
@pytest.mark.slow
def test_dead_http_server_is_an_error_until_it_is_back(tmp_path, flags):
    log = tmp_path / "log"
    with http_server(0, *flags) as port, over_http(port) as server:
        died, down = results(server, call("die", log=str(log)), call("pid"))
        assert (died.is_error, down.is_error) == (True, True)
        with http_server(port, *flags):
            assert result(server, "add", a=1, b=2).result == "3"
    assert log.read_text() == "called\n"


def test_two_servers_opened_in_one_task_close_quietly_in_another(port, caplog, capfd):
    servers = [rath.MCP(RAW), over_http(port)]

    async def open_both():
        for server in servers:
            await server.__aenter__()

    async def close_both():
        for server in servers:
            await server.aclose()

    async def main():
        await asyncio.create_task(open_both())
        facts = await asyncio.to_thread(facts_of, servers[0])
        await asyncio.create_task(close_both())
        return facts["pid"]

    assert not exists(asyncio.run(main()))
    assert (caplog.text, capfd.readouterr().err) == ("", "")


def test_command_gets_its_env_and_cwd_and_no_shell_and_ends_when_collected(tmp_path, monkeypatch):
    monkeypatch.setenv("AMBIENT", "private")
    server = rath.MCP(f"{shlex.join(RAW)} '$HOME x' ; *", env={"GIVEN": "yes"}, cwd=tmp_path)
    seen = facts_of(server)
    assert (seen["cwd"], seen["argv"]) == (str(tmp_path.resolve()), ["$HOME x", ";", "*"])
    assert {"GIVEN", "AMBIENT"} & set(seen["env"]) == {"GIVEN"}
    del server
    gc.collect()
    wait_until(lambda: not exists(seen["pid"]))


@pytest.mark.slow
def test_building_imports_no_sdk_and_exit_ends_a_stubborn_server():
    script = f"""
import asyncio, sys, rath
server = rath.MCP({RAW}, env={{"STUBBORN": "yes"}})
rath.Agent(tools=[server])
assert not {{"mcp", "pydantic"}} & sys.modules.keys()
import mcp.client.stdio
mcp.client.stdio.PROCESS_TERMINATION_TIMEOUT = 0.1
print(asyncio.run(server.tools()[0].fn()).value)
"""
    done = subprocess.run([sys.executable, "-Werror", "-c", script], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    assert not exists(json.loads(done.stdout)["pid"])


def test_clash_is_reported_and_prefix_and_include_mend_it(port):
    def add(a: int, b: int) -> int:
        return 0

    with over_http(port) as one, over_http(port, prefix="far_", include=["add"]) as two:
        for tools in ([add, one], [one, one]):
            with pytest.raises(rath.ConfigError, match=r"named '.*<MCP http.*prefix="):
                rath.Agent(tools=tools).run("Go", provider=scripted())
        assert [tool.name for tool in two.tools()] == ["far_add"]
        rath.Agent(tools=[add, two]).run("Go", provider=scripted("Done."))
        assert result(two, "far_add", a=1, b=2).result == "3"
    with (
        pytest.raises(rath.ConfigError, match=r"no tool 'sum'.*add"),
        over_http(port, include=["sum"]),
    ):
        pass


def test_tool_options_hold_for_each_tool(port):
    with over_http(port, on_error="raise") as server, pytest.raises(rath.RunError, match="access"):
        result(server, "refuse")


def test_approval_predicate_can_name_a_tools_arguments(port):
    with over_http(port, include=["add"], approval=lambda a: a > 100) as server:
        assert result(server, "add", a=1, b=2).result == "3"
        with pytest.raises(rath.ApprovalRequired):
            result(server, "add", a=101, b=2)


@pytest.mark.parametrize(
    ("code", "start_timeout", "message"),
    [
        ("import os, sys; sys.exit('Bad key ' + os.environ['KEY'])", 60, r"ends:\nBad key \*\*\*"),
        ("import sys; sys.stdin.read()", 0.2, "start_timeout=0.2"),
        (None, 60, "No such file.*no-such-program"),
    ],
)
def test_server_that_cannot_start_says_why(code, start_timeout, message):
    command = [sys.executable, "-c", code] if code else "no-such-program"
    server = rath.MCP(command, env={"KEY": KEY}, start_timeout=start_timeout)
    with pytest.raises(rath.ConfigError, match=message) as caught:
        rath.Agent(tools=[server]).run("Go", provider=scripted())
    assert KEY not in "".join(traceback.format_exception(caught.value))


def test_close_ends_a_server_that_is_still_starting(tmp_path):
    code = "import os, sys; os.mkdir(str(os.getpid())); sys.stdin.read()"
    server = rath.MCP([sys.executable, "-c", code], cwd=tmp_path)
    with ThreadPoolExecutor() as pool:
        pending = pool.submit(server.tools)
        wait_until(lambda: os.listdir(tmp_path))
        server.close()
        assert "it was closed" in str(pending.exception())
    assert not exists(int(os.listdir(tmp_path)[0]))


def test_refused_key_gives_the_status_and_not_the_key(port):
    wrong = "wrong-key-456"
    server = rath.MCP(f"http://127.0.0.1:{port}/mcp?key={wrong}", headers={"X-Key": wrong})
    with pytest.raises(rath.ConfigError, match="HTTP 401") as caught:
        server.tools()
    assert wrong not in "".join(traceback.format_exception(caught.value)) + repr(server)


def test_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "mcp", None)
    with pytest.raises(rath.ConfigError, match="'mcp' extra"):
        rath.MCP(COMMAND)


@pytest.mark.parametrize(
    ("where", "options", "message"),
    [
        ("", {}, "starts with a program"),
        (f"KEY={KEY} server", {}, "env="),
        ("ws://127.0.0.1", {}, "http://"),
        ("server 'open", {}, "quotation"),
        (None, {}, "list of strings"),
        ("server", {"headers": HEADERS}, "for a URL"),
        ("server", {"env": {"KEY": None}}, "KEY.*string"),
        ("server", {"prefix": "a.b"}, "prefix="),
        ("server", {"include": "add"}, "list of names"),
        ("server", {"timeout": 0}, "positive"),
        ("server", {"start_timeout": None}, "positive"),
        ("http://127.0.0.1", {"env": {"KEY": KEY}}, "for a command"),
        ("http://127.0.0.1", {"headers": {"Key": f"{KEY}\nMore: x"}}, "one line"),
    ],
)
def test_bad_argument_is_refused_at_once(where, options, message):
    with pytest.raises(rath.ConfigError, match=message) as caught:
        rath.MCP(where, **options)
    assert KEY not in str(caught.value)


def listing(tmp_path, **schemas):
    tools = [{"name": name, "inputSchema": {"type": "object", **s}} for name, s in schemas.items()]
    (tmp_path / "tools.json").write_text(json.dumps({"tools": tools}))
    return {"LISTING": str(tmp_path / "tools.json")}


def test_a_pattern_that_python_cannot_read_is_left_to_the_server(tmp_path):
    names = {"to": {"type": "string", "pattern": r"^\p{L}+$"}, "id": {"pattern": "^a"}}
    keys = {"patternProperties": {"(?<x>a)": {}}, "additionalProperties": False}
    with rath.MCP(RAW, env=listing(tmp_path, rename={"properties": names}, tag=keys)) as server:
        assert not result(server, "rename", to="Zoë").is_error
        assert result(server, "rename", id="b").is_error
        assert not result(server, "tag", a=1).is_error
        told = server.tools()[0].schema["properties"]["to"]
    assert told == {"type": "string", "description": r"It must match /^\p{L}+$/."}


def test_a_tool_whose_schema_is_broken_is_left_out_unless_it_is_asked_for(tmp_path, caplog):
    env = listing(tmp_path, broken={"properties": {"a": {"type": "text"}}}, say={})
    with rath.MCP(RAW, env=env) as server:
        assert [tool.name for tool in server.tools()] == ["say"]
    assert "broken is left out" in caplog.text
    with (
        pytest.raises(rath.ConfigError, match="Leave 'broken' out"),
        rath.MCP(RAW, env=env, include=["broken"]),
    ):
        pass


@pytest.mark.parametrize(
    ("options", "told"),
    [({}, True), ({"instructions": False}, False), ({"enabled": lambda ctx: False}, False)],
)
def test_a_servers_instructions_follow_the_agents(options, told):
    model = scripted("Done.")
    with rath.MCP(RAW, env={"INSTRUCTIONS": "Say it twice."}, **options) as server:
        session = rath.Agent("Be kind.", tools=[server]).run("Go", provider=model)
    own = ["The server of the tools say says:\nSay it twice."] if told else []
    assert [m.content for m in model.client.requests[0].messages] == ["Be kind.", *own, "Go"]
    assert "twice" not in session.to_json()


@pytest.mark.parametrize(
    ("content", "value"), [({"result": [1, 2]}, [1, 2]), ({"a": 1}, {"a": 1}), (None, "text")]
)
def test_code_gets_structured_content_as_a_value(content, value):
    raw = json.dumps({"content": [{"type": "text", "text": "text"}], "structuredContent": content})
    with rath.MCP(RAW) as server:
        result = asyncio.run(server.tools()[0].fn(rath.Context(None, caller="run_python"), raw=raw))
    assert result.value == value


@pytest.mark.slow
def test_a_key_in_the_url_is_not_logged(port, caplog):
    caplog.set_level("DEBUG")
    origin = f"http://127.0.0.1:{port}"
    with rath.MCP(f"{origin}/mcp?key=in-the-url", headers=HEADERS) as server:
        assert result(server, "add", a=1, b=2).result == "3"
    with pytest.raises(rath.ConfigError):
        rath.MCP(f"{origin}/in-the-url/mcp", headers=HEADERS).tools()
    assert f"HTTP Request: POST {origin} " in caplog.text
    assert "in-the-url" not in caplog.text

    httpx2.get(f"{origin}/own-request")
    assert "own-request" in caplog.text
