"""A newcomer can follow one request from `Agent.run` to the socket."""

import gc
import sys
from pathlib import Path

import pytest

import rath
from tests.support.chat_server import ChatServer
from tests.support.responses_server import ResponsesServer

SOURCE = Path(rath.__file__).parent


def add(a: int, b: int) -> int:
    return a + b


@pytest.mark.parametrize(("server", "api"), [(ChatServer, "chat"), (ResponsesServer, "responses")])
def test_a_request_with_no_tool_call_executes_code_in_at_most_25_files(server, api):
    files = set()
    with server("Hello.", "Hello.") as running:
        provider = rath.Provider("openai/m", base_url=running.url, api=api)
        agent = rath.Agent("Be brief.", tools=[add], provider=provider)
        agent.run("Hi")  # Importing a module executes it too.
        gc.disable()  # Or the finalizers of other tests' garbage could count as the request's.
        sys.setprofile(lambda frame, event, value: files.add(frame.f_code.co_filename))
        try:
            agent.run("Hi")
        finally:
            sys.setprofile(None)
            gc.enable()
    ours = sorted(file for file in files if Path(file).is_relative_to(SOURCE))
    assert 10 < len(ours) <= 25, ours
