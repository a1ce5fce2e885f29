"""`rath serve` as a process, with real clients."""

import asyncio
import os
import re
import signal
import socket
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import httpx2
import openai
import pytest
from typer.testing import CliRunner

import rath
from rath.cli import app
from rath.cli.target import load_hook, load_workflow, shared_hook
from rath.events import TextDelta
from rath.llm import ToolCall
from tests.support.chat_server import ChatServer

# As if the `routing` extra were missing, so that nothing is downloaded.
MAIN = "import sys; sys.modules['onnxruntime'] = None; from rath.cli import main; main()"
SLOW = '''
import asyncio, rath
from rath.serve import Caller
from rath.testing import call, scripted

async def wait(ctx: rath.Context) -> str:
    """Wait."""
    await asyncio.sleep(ctx.deps)

def reply(request):
    if request.messages[-1].role == "tool":
        return "Done."
    said = rath.llm.RathLLMMessage("assistant", "Wait.", [call("wait")])
    return rath.llm.RathLLMChatResponse(rath.llm.RathLLMChoice(said, "tool_calls"), rath.Usage())

slow = rath.Agent(name="slow", tools=[wait], provider=scripted(*[reply] * 9))

def identify(request):
    return Caller("me", float(request.headers["x-seconds"]))

def make_deps(context):
    return context
'''


@contextmanager
def served(*arguments, **variables):
    command = [sys.executable, "-c", MAIN, "serve", *arguments, "--port", "0"]
    env = os.environ | variables
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=env) as process:
        try:
            yield process, re.search(r"http://\S+", process.stdout.readline())[0]
        finally:
            process.kill()


def with_openai(url):
    with openai.OpenAI(base_url=url, api_key="desk-key") as client:
        return talk(lambda **fields: client.chat.completions.create(model="hr_desk", **fields))


def with_litellm(url):
    from rath.llm.litellm import litellm  # Imported so that it stays off the network.

    fixed = {"model": "openai/hr_desk", "api_base": url, "api_key": "desk-key"}
    try:
        return talk(lambda **fields: litellm.completion(**fixed, **fields))
    finally:
        for client in litellm.in_memory_llm_clients_cache.cache_dict.values():
            if isinstance(client, openai.OpenAI):
                client.close()


def talk(create):
    messages = []
    for question in QUESTIONS:
        messages.append({"role": "user", "content": question})
        chunks = [c for c in create(messages=messages, stream=True) if c.choices]
        text = "".join(c.choices[0].delta.content or "" for c in chunks)
        messages.append({"role": "assistant", "content": text})
    return [message["content"] for message in messages[1::2]]


def with_rath(url):
    agent = rath.Agent(provider=rath.Provider("hr_desk", base_url=url, api_key="desk-key"))
    session, answers = rath.Session(), []
    for question in QUESTIONS:
        events = list(agent.stream(session.user(question)))
        session = events[-1].session
        answers.append("".join(event.text for event in events if isinstance(event, TextDelta)))
    assert session.usage.total_tokens == 8 * 15
    return answers


QUESTIONS = ("How many vacation days do I have?", "Can I work from home?", "Thanks!")
REPLIES = (
    *("0", ToolCall("a", "leave_balance", '{"type": "vacation"}')),
    lambda body: body["messages"][-1]["content"],
    *("1", ToolCall("b", "file_search", '{"query": "remote"}'), "Three days a week."),
    *("-1", lambda body: f"That was {len(body['messages'])} messages."),
)


@pytest.fixture
def current_loop():
    """Or litellm makes one and never closes it, which fails whatever test then collects it."""
    with asyncio.Runner():
        yield


@pytest.mark.usefixtures("current_loop")
@pytest.mark.slow
def test_three_real_clients_each_hold_a_streamed_conversation_with_the_hr_desk():
    with ChatServer(*REPLIES * 3) as model:
        variables = {
            "OPENAI_BASE_URL": model.url,
            "OPENAI_API_KEY": "k",
            "RATH_API_KEY": "desk-key",
        }
        with served("rath.examples.hr_app:desk", "--model", "m", **variables) as (_, url):
            for client in (with_openai, with_litellm, with_rath):
                answers = ["14 vacation days left", "Three days a week.", "That was 6 messages."]
                assert client(url) == answers, client.__name__


@pytest.mark.slow
def test_sigterm_lets_runs_finish_and_ends_the_overdue_with_an_error(project):
    Path("slow.py").write_text(SLOW)
    with (
        served("slow.py:slow", "--drain-seconds", "2") as (process, url),
        openai.OpenAI(base_url=url, api_key="none", max_retries=0) as client,
    ):

        def start(seconds):
            return client.chat.completions.create(
                model="slow",
                messages=[{"role": "user", "content": "Hi"}],
                stream=True,
                extra_headers={"x-seconds": seconds},
            )

        endless = start("600")
        call = {"name": "slow", "arguments": {"input": "Hi"}, "_meta": {"progressToken": 1}}
        message = {"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": call}
        with httpx2.stream(
            "POST",
            url.replace("/v1", "/mcp"),
            json=message,
            headers={"x-seconds": "600"},
            timeout=30,
        ) as over_mcp:
            lines = over_mcp.iter_lines()
            next(line for line in lines if "Calling wait" in line)
            brief = start("0.5")
            process.send_signal(signal.SIGTERM)
            assert any("stopped before the run ended" in line for line in lines)
        assert "".join(c.choices[0].delta.content or "" for c in brief) == "Wait.\n\nDone."
        with pytest.raises(openai.APIError, match="stopped before the run ended"):
            list(endless)
        assert process.wait(20) == 0


def test_it_refuses_an_open_address_without_a_key_and_a_port_in_use(project):
    Path("plain.py").write_text("import rath\nagent = rath.Agent()")
    with socket.create_server(("127.0.0.1", 0)) as taken:
        command = ["serve", "plain:agent", "--port", str(taken.getsockname()[1])]
        for more, words in ((["--host", "0.0.0.0"], "Set RATH_API_KEY"), ([], "Cannot listen")):
            result = CliRunner().invoke(app, command + more)
            assert result.exit_code == 1
            assert words in result.output


def test_hooks_come_from_the_targets_module_which_runs_once(project):
    source = "import rath\nagent = rath.Agent()\ndef make_deps(context): return agent\nidentify = 3"
    for name in ("email.py", "other.py"):
        Path(name).write_text(source)
    assert load_hook("email.py:agent", "make_deps")(None) is load_workflow("email.py:agent")
    assert load_hook("other:agent", "missing") is None
    with pytest.raises(rath.ConfigError, match="must be a function"):
        load_hook("other:agent", "identify")
    both = ["email.py:agent", "other:agent"]
    with pytest.raises(rath.ConfigError, match="--make-deps"):
        shared_hook(both, "make_deps")
    assert shared_hook(both, "make_deps", "other:make_deps")(None) is load_workflow("other:agent")
