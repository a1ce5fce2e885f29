from __future__ import annotations

import asyncio
import datetime
import decimal
import json
import subprocess
import sys
from typing import TYPE_CHECKING, Any

import attrs
import pytest

import rath
from rath.llm import ToolCall
from rath.testing import call, scripted
from tests.support.chat_server import ChatServer

if TYPE_CHECKING:
    from sqlite3 import Connection


def results(tools, *replies, **options):
    """What the model reads of its calls."""
    model = scripted(*replies, "Done.")
    assert rath.Agent(tools=tools).run("Go.", provider=model, **options).text == "Done."
    return [m.content for m in model.client.requests[-1].messages if m.role == "tool"]


def test_deps_type_may_exist_only_for_the_type_checker():
    def whose(ctx: rath.Context[Connection]):
        return ctx.deps

    assert results([whose], call("whose"), deps="mine") == ["mine"]


def typed_deps(ctx: rath.Context[Connection]):
    return f"{ctx.deps}"


def asks_first(ctx: rath.Context[Connection]): ...


@pytest.mark.parametrize("it", [typed_deps, rath.tool(asks_first, approval=True)])
def test_forgotten_deps_stop_the_run_when_read_or_before_an_approval(it):
    with pytest.raises(rath.ConfigError, match=f"'{it.__name__}' needs ctx.deps.*Pass deps="):
        results([it], call(it.__name__))


def test_no_deps_are_fine_if_the_type_allows_it_or_the_tool_does_not_read_them():
    def allows(a: rath.Context, b: rath.Context[Any], c: rath.Context[Connection | None]):
        return [a.deps, b.deps, c.deps]

    def ignores(ctx: rath.Context[Connection]):
        return [bool(ctx.call_id), ctx.artifacts]

    replies = call("allows"), call("ignores")
    assert results([allows, ignores], *replies) == ["[null,null,null]", "[true,[]]"]


def test_a_context_without_deps_can_be_given_some():
    def lends(ctx: rath.Context[Connection]):
        lent = attrs.evolve(ctx, deps="spare")
        return [lent.deps, lent.call_id == ctx.call_id != ""]

    assert results([lends], call("lends")) == ['["spare",true]']


def test_methods_keep_the_state_of_their_instance():
    class Counter:
        total = 0

        @rath.tool
        def bump(self, by: int):
            self.total += by
            return self.total

    one, two = Counter(), Counter()
    assert results([one.bump], call("bump", by=1), call("bump", by=2)) == ["1", "3"]
    assert results([two.bump], call("bump", by=5)) == ["5"]


def test_bad_arguments_go_back_to_the_model_and_the_function_does_not_run():
    ran = []

    def book(days: int):
        ran.append(days)

    bad, _ = results([book], call("book", days="many"), call("book", days=2))
    assert "days: Input should be a valid integer" in json.loads(bad)["error"]
    assert ran == [2]


def test_odd_result_reaches_the_model_as_strict_json():
    def odd():
        return [datetime.date(2020, 1, 2), decimal.Decimal("1.10"), b"ok", float("nan")]

    assert results([odd], call("odd")) == ['["2020-01-02","1.10","ok","NaN"]']


def test_a_returned_session_is_a_value_and_is_not_awaited():
    pending = rath.Agent().start("Hi", provider=scripted("Hello."))
    it = rath.tool(lambda: pending, name="start")
    assert asyncio.run(it._invoke(it._bind({}, rath.Context(None)))) is pending
    assert pending.text == "Hello."


def test_a_tool_that_hangs_blocks_neither_later_calls_nor_the_exit():
    code = """
import json, threading
import rath
from rath.testing import call, scripted

@rath.tool(timeout=0.01)
def hang():
    threading.Event().wait()

def fine():
    return "fine"

model = scripted(*[[call("hang")] * 10] * 5, call("fine"), "Done.")
rath.Agent(tools=[hang, fine]).run("Go.", provider=model)
print(json.dumps([m.content for m in model.client.requests[-1].messages if m.role == "tool"]))
"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, timeout=60, check=True)
    *hung, last = json.loads(done.stdout)
    assert len(hung) == 50
    assert all("timed out" in text and "outcome is unknown" in text for text in hung)
    assert last == "fine"


@pytest.mark.parametrize("value", ["a\0b", "a\ud800b", {"a\0": "\udfffb"}], ids=range(3))
def test_nul_and_lone_surrogates_are_sent_saved_and_loaded(value):
    agent = rath.Agent(tools=[rath.tool(lambda: value, name="odd")])
    with ChatServer(ToolCall("1", "odd"), "Done.") as server:
        provider = rath.Provider("openai/m", base_url=server.url, api_key="test")
        session = agent.run("Go.", provider=provider)
    assert session.text == "Done."
    assert len(server.requests) == 2
    sent = server.requests[1]["messages"][-1]["content"]
    assert sent.lstrip('{"').startswith("a") and sent.rstrip('"}').endswith("b")
    loaded = rath.Session.from_json(session.to_json().encode().decode())
    assert (loaded, loaded.id) == (session, session.id)
