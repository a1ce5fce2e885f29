import asyncio
import json
import os
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from rath.errors import ConfigError, ContextOverflowError
from rath.llm import Provider, RathLLMChatRequest, ToolSpec
from rath.llm import RathLLMMessage as Message
from rath.llm.local import DEFAULT_MODEL, LocalClient

pytestmark = [pytest.mark.real, pytest.mark.timeout(1200)]  # A first run downloads 3.7 GB.

SMALL = "local/HuggingFaceTB/SmolLM2-135M-Instruct"
STOCK = ToolSpec(
    "get_stock",
    "Look up how many of a product are in stock.",
    {"type": "object", "properties": {"product": {"type": "string"}}, "required": ["product"]},
)
FRANCE = "What is the capital of France?"
# The grammar keeps the reply from ending.
ENDLESS = {"grammar": "(la ){5000}", "grammar_type": "regex"}
PROGRAM = f"""
import asyncio
from rath.llm import Provider, RathLLMChatRequest, RathLLMMessage
from rath.llm.local import LocalClient
async def main():
    provider = Provider({SMALL!r}, extra={ENDLESS!r})
    request = RathLLMChatRequest([RathLLMMessage("user", "Sing.")], provider=provider)
    async for event in LocalClient().stream(request):
        print("delta", flush=True)
asyncio.run(main())
"""


def stream(messages, model=SMALL, tools=None, **settings):
    messages = [Message("user", messages)] if isinstance(messages, str) else messages
    provider = Provider(model, **settings)
    return LocalClient().stream(RathLLMChatRequest(messages, tools, provider.tool_choice, provider))


def ask(*args, **kwargs):
    async def drain():
        return [item async for item in stream(*args, **kwargs)]

    *deltas, response = asyncio.run(drain())
    return [delta.text for delta in deltas], response.primary_choice, response.usage


def eventually(condition):
    deadline = time.monotonic() + 20
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def test_an_answer_streams_with_its_usage():
    pieces, choice, usage = ask(FRANCE)
    assert "Paris" in choice.message.content == "".join(pieces)
    assert choice.finish_reason == "stop"
    assert 1 < len(pieces) <= usage.output_tokens
    assert 10 < usage.input_tokens < 60


def test_max_tokens_and_stop_end_a_reply():
    _, choice, usage = ask(FRANCE, max_tokens=3)
    assert (choice.finish_reason, usage.output_tokens) == ("length", 3)
    _, choice, _ = ask(FRANCE, stop=[" is Paris", "\n"])
    assert (choice.finish_reason, choice.message.content) == ("stop", "The capital of France")


def test_replies_are_greedy_on_any_thread_unless_a_temperature_is_set():
    def reply(temperature):
        return ask("Tell a story.", max_tokens=3, temperature=temperature)[1].message.content

    with ThreadPoolExecutor(4) as pool:
        assert len(set(pool.map(reply, [None] * 3))) == 1
        assert len(set(pool.map(reply, [2.0] * 3))) > 1


def test_a_named_tool_is_called():
    pieces, choice, _ = ask("Hello.", tools=(STOCK,), tool_choice="get_stock", max_tokens=12)
    assert (pieces, choice.message.tool_calls[0].name) == ([], "get_stock")


def test_a_prompt_that_is_too_long_overflows():
    with pytest.raises(ContextOverflowError, match="8192 tokens"):
        ask("word " * 9000)


def test_an_unknown_model_is_named(monkeypatch, tmp_path):
    monkeypatch.setenv("RATH_CACHE_DIR", str(tmp_path))
    with pytest.raises(ConfigError, match=r"no-such-model.*no such model"):
        ask("Hello.", "local/HuggingFaceTB/no-such-model")


def test_the_default_model_calls_a_tool_and_reports_the_result_in_each_turn():
    history = [Message("system", "You help in a shop.")]
    for product, count in [("kettle", "417"), ("toaster", "23")]:
        history.append(Message("user", f"How many {product}s are in stock?"))
        pieces, choice, _ = ask(history, DEFAULT_MODEL, (STOCK,))
        [call] = choice.message.tool_calls
        assert (pieces, choice.finish_reason, call.name) == ([], "tool_calls", "get_stock")
        assert product in json.loads(call.arguments)["product"]
        history += choice.message, Message("tool", count, tool_call_id=call.id)
        history.append(ask(history, DEFAULT_MODEL, (STOCK,))[1].message)
        assert count in history[-1].content


def test_a_cancel_stops_the_engine():
    async def cancel():
        events = stream("Sing.", max_tokens=8000, extra=ENDLESS)
        await anext(events)
        with pytest.raises(TimeoutError):
            async with asyncio.timeout(0.2):
                async for _ in events:
                    pass

    def idle():
        before = time.process_time()
        time.sleep(0.3)
        return time.process_time() - before < 0.03

    asyncio.run(cancel())
    eventually(lambda: all(thread.name != "rath-local" for thread in threading.enumerate()))
    eventually(idle)
    assert "Paris" in ask(FRANCE)[1].message.content


def test_a_killed_first_load_leaves_nothing_and_later_loads_work_offline(tmp_path):
    def start(**env):
        env = os.environ | {"RATH_CACHE_DIR": str(tmp_path)} | env
        pipe = subprocess.PIPE
        return subprocess.Popen(
            [sys.executable, "-c", PROGRAM], env=env, stdout=pipe, stderr=pipe, text=True
        )

    for how in (signal.SIGKILL, signal.SIGINT):
        with start() as first:
            assert "GB of memory" in next(line for line in first.stderr if "quantising" in line)
            time.sleep(0.5)
            assert list(tmp_path.glob("models/*/partial-*"))
            first.send_signal(how)
            first.communicate(timeout=20)  # Ends when the child processes have let go of stderr.
        assert {path.name for path in tmp_path.glob("models/*/*")} <= {"lock"}

    for env in ({}, {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(tmp_path / "empty")}):
        with start(**env) as later:
            assert later.stdout.readline() == "delta\n"
            later.send_signal(signal.SIGINT)
            said = later.communicate(timeout=20)[1]
        assert later.returncode == -signal.SIGINT
        assert ("quantising" in said) == (not env)


def test_ctrl_c_in_mid_reply_does_not_abort_the_process():
    for pause in 0, 0.01, 0.02, 0.03, 0.04:
        pipe = subprocess.PIPE
        with subprocess.Popen([sys.executable, "-c", PROGRAM], stdout=pipe, stderr=pipe) as process:
            assert process.stdout.readline() == b"delta\n"
            time.sleep(pause)
            process.send_signal(signal.SIGINT)
            said = process.communicate(timeout=20)[1]
        assert (process.returncode, said.split()[-1]) == (-signal.SIGINT, b"KeyboardInterrupt")
