"""Every way to run a random tree of workflows must give the same session and usage.

`make test-trees` tries more of them.
"""

import asyncio
import itertools
import logging
import os
import random
import signal
import threading
from collections import Counter

import pytest

import rath
from rath.events import ArtifactProduced, Done, ToolCallFinished, ToolCallStarted
from rath.llm import ToolOutput
from rath.testing import replay
from tests.support.chat_server import ChatServer
from tests.support.processes import around_writes, in_child
from tests.support.responses_server import ResponsesServer, Think
from tests.support.trees import KINDS, TOOLS, Tree, reply_to, verdict

# The four are small, and between them hold every feature.
SEEDS = range(int(os.environ["TREES"])) if "TREES" in os.environ else (8, 16, 33, 38)
seeded = pytest.mark.parametrize("seed", SEEDS)


@pytest.fixture(autouse=True)
def quiet(caplog):
    caplog.set_level(logging.CRITICAL, "rath.tools")


def options(tree):
    return {"provider": tree.provider, "deps": "deps", "approve": verdict}


def outcome(session):
    return list(session.chunk_table), session.usage, session.artifacts


def plain(seed):
    """The outcome of a blocking run, and what really ran."""
    tree = Tree(seed)
    return outcome(tree.root.run("Begin.", **options(tree))), Counter(tree.effects)


def durable(tree, store, **more):
    """Run it to the end, and give each approval in an attempt of its own."""
    runner = rath.Runner(tree.root, store=store, provider=tree.provider, lease_seconds=0.3)
    run = runner.run("Begin.", id="a", deps="deps", **more)
    while run.status == "waiting":
        run = runner.resume("a", {run.pending[-1].id: verdict(run.pending[-1])}, deps="deps")
    return run


def assert_every_call_has_a_result(session):
    calls = Counter(call.id for chunk in session.chunk_table for call in chunk.tool_calls)
    results = [part for chunk in session.chunk_table for part in chunk.parts_of(ToolOutput)]
    assert calls == Counter(result.call_id for result in results)


def test_the_trees_hold_every_feature():
    features = set().union(*(Tree(seed).features for seed in SEEDS))
    assert features == {*KINDS, *TOOLS, "typed", "fallback"}


def counted(events, kind, field):
    return Counter(getattr(event, field) for event in events if isinstance(event, kind))


async def read(stream):
    return [event async for event in stream]


@seeded
def test_run_arun_start_and_stream_agree(seed):
    expected, effects = plain(seed)
    tree = Tree(seed)
    root, given = tree.root, options(tree)
    assert outcome(asyncio.run(root.arun("Begin.", **given))) == expected
    assert outcome(root.start("Begin.", **given)) == expected
    blocking = list(root.stream("Begin.", **given))
    for events in blocking, asyncio.run(read(root.stream("Begin.", **given))):
        [done] = [event for event in events if isinstance(event, Done)]
        assert done is events[-1]
        assert outcome(done.session) == expected
        assert_every_call_has_a_result(done.session)
        begun = counted(events, ToolCallStarted, "call_id")
        assert begun == counted(events, ToolCallFinished, "call_id")
        assert counted(events, ArtifactProduced, "artifact") == Counter(done.session.artifacts)
        assert done.usage == done.session.usage
    assert Counter(tree.effects) == {line: 4 * count for line, count in effects.items()}


@seeded
def test_a_run_that_waits_for_each_approval_agrees_and_replays(seed):
    expected, effects = plain(seed)
    tree = Tree(seed)
    with rath.open_store(":memory:") as store:
        run = durable(tree, store)
    assert outcome(run.session) == expected
    assert run.trace.usage == run.session.usage
    assert Counter(tree.effects) == effects
    tree.effects.clear()
    with replay(run):
        assert outcome(tree.root.run("Begin.")) == expected
    assert tree.effects == []


@seeded
def test_a_killed_and_resumed_run_agrees(seed, tmp_path):
    expected, effects = plain(seed)
    fatal = random.Random(seed).randrange(effects.total() + 1)

    def doomed(store):
        count = itertools.count()
        kill = lambda: os.kill(os.getpid(), signal.SIGKILL)  # noqa: E731
        around_writes(lambda now: now == "after" and next(count) == fatal and kill())
        durable(Tree(seed), store)

    with rath.open_store(tmp_path / "rath.db") as store:
        assert in_child(doomed, store) == -signal.SIGKILL
        recorded = [s for s in store.get_run("a").trace if s.kind == "request" and not s.error]
        run = durable(tree := Tree(seed), store)
    assert outcome(run.session) == expected
    assert run.trace.usage == run.session.usage
    assert len(recorded) + requests(Counter(tree.effects)) == requests(effects)


def requests(effects):
    return sum(count for line, count in effects.items() if line.startswith("request"))


async def cancelled_in_request(tree, number, work):
    """The error of work that is cancelled while its request of that number is open."""
    loop, count, errors, outlived = asyncio.get_running_loop(), itertools.count(), [], []

    async def on_request():
        if next(count) == number:
            loop.call_soon_threadsafe(task.cancel)
            await asyncio.sleep(20)
            outlived.append(number)

    async def caught():
        try:
            await work
        except asyncio.CancelledError as error:
            errors.append(error)

    tree.on_request, tree.blocks_loop = on_request, False  # A blocked loop delivers no cancel.
    await (task := asyncio.create_task(caught()))
    tree.on_request = None
    assert not outlived, "The cancel did not stop the request."
    return errors[0]


@seeded
def test_a_cancel_stops_everything_and_a_durable_run_resumes(seed):
    expected, effects = plain(seed)
    number, tree = random.Random(seed).randrange(requests(effects)), Tree(seed)
    threads = set(threading.enumerate())
    error = asyncio.run(
        cancelled_in_request(tree, number, tree.root.arun("Begin.", **options(tree)))
    )
    assert_every_call_has_a_result(error.session)
    for thread in set(threading.enumerate()) - threads:
        thread.join(10)
        assert not thread.is_alive()
    with rath.open_store(":memory:") as store:
        work = rath.Runner(tree.root, store=store).arun("Begin.", id="a", **options(tree))
        asyncio.run(cancelled_in_request(tree, number, work))
        run = durable(tree, store)
    assert outcome(run.session) == expected
    assert run.trace.usage == run.session.usage


@seeded
def test_a_run_in_which_a_request_failed_resumes_and_replays(seed):
    _, effects = plain(seed)
    fatal, count = random.Random(seed).randrange(requests(effects)), itertools.count()

    async def on_request():
        if next(count) == fatal:
            raise rath.ProviderError("Refused.", status=400)

    tree = Tree(seed)
    tree.on_request = on_request
    with rath.open_store(":memory:") as store:
        try:  # The tree may catch the failure, or hand it to a model.
            run = durable(tree, store)
        except rath.ProviderError as error:
            assert_every_call_has_a_result(error.session)
            assert error.session.chunk_table[0].text == "Begin."
            run = durable(tree, store)
    with replay(run):
        assert outcome(tree.root.run("Begin.")) == outcome(run.session)


@seeded
def test_a_budget_holds_exactly_also_across_attempts(seed):
    tree = Tree(seed)
    [*_, done] = tree.root.stream("Begin.", **options(tree))
    needed = sum(step.kind == "request" for step in done.trace)
    with rath.open_store(":memory:") as store:
        enough = rath.Budget(requests=needed)
        assert durable(Tree(seed), store, budget=enough).session == done.session
    short = rath.Budget(requests=needed - 1)
    with pytest.raises(rath.LimitError) as spent:
        tree.root.run("Begin.", budget=short, **options(tree))
    assert_every_call_has_a_result(spent.value.session)
    assert spent.value.session.chunk_table[0].text == "Begin."  # It is no delegate's session.
    with rath.open_store(":memory:") as store, pytest.raises(rath.LimitError):
        durable(Tree(seed), store, budget=short)


def said_in(items):
    """A history in either of OpenAI's formats, as `reply_to` takes it."""
    said = []
    for item in items:
        content = item.get("content") or item.get("output")
        if content and item.get("role") != "system":
            text = content if isinstance(content, str) else "".join(p["text"] for p in content)
            said.append((item.get("role", "tool"), text))
        calls = [call["function"] for call in item.get("tool_calls", ())]
        calls += [item] if item.get("type") == "function_call" else []
        said += [("call", call["name"]) for call in calls]
    return said


def texts(session):
    return [(c.kind, c.author, c.text, c.tool_calls) for c in session.chunk_table], session.usage


@seeded
def test_chained_responses_show_the_model_what_whole_requests_do(seed):
    def reply(body):
        history = server.stored.get(body.get("previous_response_id"), []) + body["input"]
        answer = reply_to(body.get("instructions", ""), said_in(history))
        return [Think("Hm."), *([answer] if isinstance(answer, str) else answer)]

    with ResponsesServer(reply) as server, rath.open_store(":memory:") as store:
        whole = Tree(seed, server.provider(store=False))
        expected = texts(whole.root.run("Begin.", **options(whole)))
        chained = Tree(seed, server.provider())
        assert texts(chained.root.run("Begin.", **options(chained))) == expected
        assert texts(durable(chained, store).session) == expected
    assert server.refused == []
    follows_up = any(len(history) > 1 for history in server.seen)
    assert any("previous_response_id" in body for body in server.requests) == follows_up


@seeded
def test_a_strict_chat_server_takes_every_request(seed):
    def reply(body):
        return reply_to(body["messages"][0]["content"], said_in(body["messages"]))

    with ChatServer(reply) as server:
        tree = Tree(seed, rath.Provider("openai/m", base_url=server.url))
        [*_, done] = tree.root.stream("Begin.", **options(tree))
    assert [step.error for step in done.trace if "refuses" in (step.error or "")] == []
    assert done.usage.total_tokens == 15 * len(server.requests)
