"""Every way to run a random tree of workflows must give the same session and usage.

`make test-trees` runs these, and `TREES` says how many.
"""

import asyncio
import functools
import itertools
import logging
import multiprocessing
import os
import random
import signal
import threading
from collections import Counter
from contextlib import closing, suppress

import pytest

import rath
from rath.events import ArtifactProduced, Done, ToolCallFinished, ToolCallStarted
from rath.llm import ToolOutput
from rath.session.notes import Summary
from rath.testing import replay
from tests.support.chat_server import ChatServer
from tests.support.processes import around_writes
from tests.support.responses_server import ResponsesServer, Think
from tests.support.tree_middleware import SECRET, hide
from tests.support.trees import BEGIN, FEATURES, Tree, reply_to, verdict

# Between them, these five hold every feature.
CHOSEN = (145, 341, 451, 724, 1242)
SEEDS = sorted({*CHOSEN, *range(int(os.environ.get("TREES", "0")))})
CHANGE_THE_HISTORY = {"guard", "guarded", "rewrite", "compact", "compact="}
seeded = pytest.mark.parametrize("seed", SEEDS)
over_http = pytest.mark.parametrize("seed", SEEDS[::3])  # These take the longest.


@pytest.fixture(autouse=True)
def quiet(caplog):
    caplog.set_level(logging.CRITICAL, "rath.tools")


def options(tree):
    people = {"approve": verdict, "answer": verdict}
    return {"provider": tree.provider, "deps": "deps", "middleware": tree.middleware, **people}


def outcome(session):
    return list(session.chunk_table), session.usage, session.artifacts


@functools.cache
def plain(seed):
    """The outcome of a blocking run, and what really ran."""
    tree = Tree(seed)
    return outcome(tree.root.run(BEGIN, **options(tree))), Counter(tree.effects)


def durable(tree, store, **more):
    """Run it to the end, and leave half of what waits for a later attempt."""
    given = {"provider": tree.provider, "middleware": tree.middleware}
    runner = rath.Runner(tree.root, store=store, lease_seconds=0.3, **given)
    run = runner.run(BEGIN, id="a", deps="deps", **more)
    while run.status == "waiting":
        assert_every_call_has_a_result(run.session)
        some = run.pending[len(run.pending) // 2 :]
        run = runner.resume("a", {pause.id: verdict(pause) for pause in some}, deps="deps")
    return run


def is_guarded(tree):
    return "guarded" in tree.features


def holds_secret(folder):
    """Whether any version of any page of the store has it."""
    return any(SECRET.encode() in file.read_bytes() for file in folder.glob("rath.db*"))


def assert_usage_adds_up(tree, usage, session):
    """No session holds what a step had spent before a budget refused its next request."""
    if "spent" in tree.features and tree.features & {"critic", "judge", "compact="}:
        assert usage.total_tokens >= session.usage.total_tokens
    else:
        assert usage == session.usage


def assert_agrees_after_a_stop(tree, run, expected):
    assert_usage_adds_up(tree, run.trace.usage, run.session)
    chunks, usage, artifacts = outcome(run.session)
    if any("its result was withheld" in (step.error or "") for step in run.trace):
        assert tree.features & {"guard", "guarded"}, "Only a check that was cut off withholds one."
    elif "judge" in tree.features:  # One that had been paid may be asked again.
        assert (chunks, artifacts) == expected[::2]
        assert usage.total_tokens >= expected[1].total_tokens
    else:
        assert (chunks, usage, artifacts) == expected


def assert_every_call_has_a_result(session):
    calls = Counter(call.id for chunk in session.chunk_table for call in chunk.tool_calls)
    results = [part for chunk in session.chunk_table for part in chunk.parts_of(ToolOutput)]
    assert calls == Counter(result.call_id for result in results)


def test_the_trees_hold_every_feature():
    features = set().union(*(Tree(seed).features for seed in CHOSEN))
    assert features == FEATURES


def occurrences(seed):
    """A tree may have a feature that its run never uses. This says which ones it did use."""
    tree = Tree(seed)
    [*_, done] = tree.root.stream(BEGIN, **options(tree))
    tools = [step for step in done.trace if step.kind == "tool"]
    programs = {step.detail["call_id"] for step in tools if step.name == "run_python"}
    summarisers = {chunk.author for chunk in done.session.chunk_table if chunk.parts_of(Summary)}
    return {
        "middleware changed a call": any("ran" in step.detail for step in tools),
        "middleware took a step": any(step.name == "note" for step in done.trace),
        "middleware asked again": any(step.detail.get("requests", 0) > 1 for step in done.trace),
        "a guard replaced text": "[hidden]" in repr(outcome(done.session)),
        "a guard asked a judge": any("screen" in step.detail for step in done.trace),
        "a question was asked": any(step.kind == "question" for step in done.trace),
        "a tool handed off": any("handoff" in step.detail for step in tools),
        "a workflow compacted": any(name.startswith("compact") for name in summarisers),
        "an agent compacted": any(name.startswith("agent") for name in summarisers),
        "a program called a tool": any(step.detail.get("caller") in programs for step in tools),
    }


def test_the_runs_use_those_features():
    used = [occurrences(seed) for seed in CHOSEN]
    assert [name for name in used[0] if not any(each[name] for each in used)] == []


def counted(events, kind, field):
    return Counter(getattr(event, field) for event in events if isinstance(event, kind))


async def read(stream):
    return [event async for event in stream]


@seeded
def test_run_arun_start_and_stream_agree(seed):
    expected, effects = plain(seed)
    tree = Tree(seed)
    root, given = tree.root, options(tree)
    assert outcome(asyncio.run(root.arun(BEGIN, **given))) == expected
    assert outcome(root.start(BEGIN, **given)) == expected
    blocking = list(root.stream(BEGIN, **given))
    for events in blocking, asyncio.run(read(root.stream(BEGIN, **given))):
        [done] = [event for event in events if isinstance(event, Done)]
        assert done is events[-1]
        assert outcome(done.session) == expected
        assert_every_call_has_a_result(done.session)
        begun = counted(events, ToolCallStarted, "call_id")
        assert begun == counted(events, ToolCallFinished, "call_id")
        assert counted(events, ArtifactProduced, "artifact") == Counter(done.session.artifacts)
        assert_usage_adds_up(tree, done.usage, done.session)
        if is_guarded(tree):
            assert SECRET not in repr([events, outcome(done.session), [*done.trace]])
    assert Counter(tree.effects) == {line: 4 * count for line, count in effects.items()}


@seeded
def test_a_run_that_waits_for_each_verdict_agrees_and_replays(seed, tmp_path):
    expected, effects = plain(seed)
    tree = Tree(seed)
    with rath.open_store(tmp_path / "rath.db") as store:
        run = durable(tree, store)
        assert holds_secret(tmp_path) != is_guarded(tree)
    assert outcome(run.session) == expected
    assert_usage_adds_up(tree, run.trace.usage, run.session)
    assert Counter(tree.effects) == effects
    tree.effects.clear()
    with replay(run):
        assert outcome(tree.root.run(BEGIN, middleware=tree.middleware)) == expected
    assert tree.effects == []


def doomed(seed, path, fatal):
    count = itertools.count()
    kill = lambda: os.kill(os.getpid(), signal.SIGKILL)  # noqa: E731
    logging.disable()
    with rath.open_store(path) as store:
        around_writes(lambda now: now == "after" and next(count) == fatal and kill())
        durable(Tree(seed), store)


def exit_code(fn, *args):
    """Of a process that is not forked from this one, since the sandbox does not survive that."""
    server = multiprocessing.get_context("forkserver")
    server.set_forkserver_preload([__name__, "tests.support.warm"])
    with closing(server.Process(target=fn, args=args)) as process:
        process.start()
        process.join()
        return process.exitcode


@seeded
def test_a_killed_and_resumed_run_agrees(seed, tmp_path):
    expected, effects = plain(seed)
    fatal = random.Random(seed).randrange(effects.total() + 1)
    assert exit_code(doomed, seed, tmp_path / "rath.db", fatal) == -signal.SIGKILL
    with rath.open_store(tmp_path / "rath.db") as store:
        assert_every_call_has_a_result(store.get_run("a").session)
        trace = store.get_run("a").trace
        recorded = [step for step in trace if not step.error and "screen" not in step.detail]
        run = durable(tree := Tree(seed), store)
        assert holds_secret(tmp_path) != is_guarded(tree)
    assert_agrees_after_a_stop(tree, run, expected)
    assert (after := Counter(tree.effects)) <= effects
    assert requests_in(recorded) + requests(after) <= requests(effects)
    calls = Counter(f"tool {step.name} " for step in recorded if step.kind == "tool")
    for start, before in calls.items():
        assert not lines(after, start) or before + lines(after, start) <= lines(effects, start)


def lines(effects, start):
    return sum(count for line, count in effects.items() if line.startswith(start))


def requests(effects):
    return lines(effects, "request")


def requests_in(steps):
    """Middleware may make several in one step."""
    return sum(step.detail.get("requests", 1) for step in steps if step.kind == "request")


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
    error = asyncio.run(cancelled_in_request(tree, number, tree.root.arun(BEGIN, **options(tree))))
    assert_every_call_has_a_result(error.session)
    for thread in set(threading.enumerate()) - threads:
        thread.join(10)
        assert not thread.is_alive()
    with rath.open_store(":memory:") as store:
        work = rath.Runner(tree.root, store=store).arun(BEGIN, id="a", **options(tree))
        asyncio.run(cancelled_in_request(tree, number, work))
        run = durable(tree, store)
    assert_agrees_after_a_stop(tree, run, expected)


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
            assert error.session.chunk_table[0].text.startswith("Begin")
            run = durable(tree, store)
    with replay(run):
        assert outcome(tree.root.run(BEGIN, middleware=tree.middleware)) == outcome(run.session)


@seeded
def test_a_run_that_a_guard_stopped_resumes_and_repeats_no_call(seed, tmp_path):
    _, effects = plain(seed)
    fatal, count = random.Random(seed).randrange(effects.total()), itertools.count()

    def check(text, ctx):
        if next(count) == fatal:
            raise rath.GuardError("Blocked.")
        return hide(text, ctx)

    tree = Tree(seed)
    tree.middleware.append(rath.Guard(input=hide, output=check, tool_result=check))
    with rath.open_store(tmp_path / "rath.db") as store:
        with suppress(rath.GuardError):
            durable(tree, store)
        cut_off = [step for step in store.get_run("a").trace if step.status == "interrupted"]
        run = durable(tree, store)
        assert not holds_secret(tmp_path)
    assert_every_call_has_a_result(run.session)
    assert len(tree.keys) - len(set(tree.keys)) <= sum(step.kind == "tool" for step in cut_off)


@seeded
def test_a_budget_holds_exactly_also_across_attempts(seed):
    tree = Tree(seed)
    [*_, done] = tree.root.stream(BEGIN, **options(tree))
    needed = requests_in(done.trace)
    calls = sum(1 + step.retries for step in done.trace if step.kind == "tool")
    with rath.open_store(":memory:") as store:
        enough = rath.Budget(requests=needed, tool_calls=calls or 1)
        assert durable(Tree(seed), store, budget=enough).session == done.session
    short = rath.Budget(requests=needed - 1)
    with pytest.raises(rath.LimitError) as spent:
        tree.root.run(BEGIN, budget=short, **options(tree))
    assert_every_call_has_a_result(spent.value.session)
    assert spent.value.session.chunk_table[0].text.startswith("Begin"), "It is a delegate's."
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
        said += [("call", call["name"] + call["arguments"]) for call in calls]
    return said


def texts(session):
    return [(c.kind, c.author, c.text, c.tool_calls) for c in session.chunk_table], session.usage


@over_http
def test_chained_responses_show_the_model_what_whole_requests_do(seed):
    def reply(body):
        history = server.stored.get(body.get("previous_response_id"), []) + body["input"]
        answer = reply_to(body.get("instructions", ""), said_in(history))
        return [Think("Hm."), *([answer] if isinstance(answer, str) else answer)]

    with ResponsesServer(reply) as server, rath.open_store(":memory:") as store:
        whole = Tree(seed, server.provider(store=False))
        expected = texts(whole.root.run(BEGIN, **options(whole)))
        chained = Tree(seed, server.provider())
        assert texts(chained.root.run(BEGIN, **options(chained))) == expected
        assert texts(durable(chained, store).session) == expected
    assert server.refused == []
    if not chained.features & CHANGE_THE_HISTORY:
        follows_up = any(len(history) > 1 for history in server.seen)
        assert any("previous_response_id" in body for body in server.requests) == follows_up


@over_http
def test_a_strict_chat_server_takes_every_request(seed):
    def reply(body):
        return reply_to(body["messages"][0]["content"], said_in(body["messages"]))

    with ChatServer(reply) as server:
        tree = Tree(seed, rath.Provider("openai/m", base_url=server.url))
        [*_, done] = tree.root.stream(BEGIN, **options(tree))
    assert [step.error for step in done.trace if "refuses" in (step.error or "")] == []
    assert done.usage.total_tokens == 15 * len(server.requests)
