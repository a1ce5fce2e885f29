import asyncio
import gc
import os
import signal
import subprocess
import sys
import textwrap
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest

import rath
from rath import Agent, Provider
from rath.llm import ToolCall
from rath.testing import call, override, scripted
from tests.support.chat_server import ChatServer, stall
from tests.support.replies import Hang

agent = Agent(name="inner")


class Blocking(rath.Workflow):
    def forward(self, session):
        return agent.run(session)


class Starting(rath.Workflow):
    def forward(self, session):
        return agent.start(session)


class Streaming(rath.Workflow):
    def forward(self, session):
        return list(agent.stream(session))[-1].session


NESTINGS = [agent, Blocking(), Starting(), Streaming(), rath.Parallel([Blocking()])]


def rath_threads():
    return {thread for thread in threading.enumerate() if thread.name.startswith("rath")}


@pytest.fixture
def stalled():
    """A server whose reply stalls. The test must hang up on it, and leave no thread behind."""
    before = rath_threads()
    with ChatServer(stall()) as server:
        server.provider = Provider("m", base_url=server.url)
        yield server
        assert server.hung_up.wait(20)
    for thread in rath_threads() - before:
        thread.join(20)
    assert rath_threads() <= before
    gc.collect()


def python(code, server):
    prelude = "import asyncio, os, sys, threading, rath\n"
    prelude += f"agent = rath.Agent(provider=rath.Provider('m', base_url={server.url!r}))\n"
    flags = ["-W", "error", "-W", "ignore:This process:DeprecationWarning"]
    command = [sys.executable, "-u", *flags, "-c", prelude + textwrap.dedent(code)]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    return subprocess.Popen(command, text=True, **pipes)


@pytest.mark.slow
def test_two_hundred_threads_and_tasks_share_one_router():
    def whoami(ctx: rath.Context[int]) -> int:
        return ctx.deps

    def serve(body):
        last = body["messages"][-1]
        if last["role"] == "tool":
            return f"{body['messages'][0]['content']}={last['content']}"
        return (
            ToolCall("c", "whoami") if "tools" in body else str(int(last["content"].split()[0]) % 2)
        )

    async def tasks():
        return await asyncio.gather(
            *(desk.arun(str(n), provider=model, deps=n) for n in range(200, 400))
        )

    def thread(n):
        together.wait(60)
        return desk.run(str(n), provider=model, deps=n)

    desk = rath.Router([Agent(name=name, tools=[whoami]) for name in ("even", "odd")])
    together = threading.Barrier(200)
    with ChatServer(serve) as server, ThreadPoolExecutor(200) as pool:
        model = Provider("m", base_url=server.url)
        threaded = pool.map(thread, range(200))
        awaited = asyncio.run(tasks())
        found = [(s.text, s.answers[0].author, len(s.chunk_table)) for s in (*threaded, *awaited)]
    assert found == [(f"{n}={n}", ("even", "odd")[n % 2], 5) for n in range(400)]


@pytest.mark.slow
def test_blocking_and_async_runs_mix_and_survive_a_fork():
    code = """
        said = [agent.run("hi").text for _ in range(3)]
        said += [asyncio.run(agent.arun("hi")).text for _ in range(2)]
        print(*said, agent.run("hi").text)
        if child := os.fork():
            os.waitpid(child, 0)
        print(agent.run("hi").text)
    """
    with ChatServer(*"abcdefgh") as server, python(code, server) as process:
        assert process.communicate() == ("a b c d e f\ng\nh\n", "")
    assert len(server.requests) == 8


@pytest.mark.parametrize("place", ["blocking tool", "async tool", "forward"])
def test_blocking_runs_nest_fifty_wide_under_a_running_loop(place):
    met = threading.Barrier(50)

    def blocking(input: str) -> str:
        met.wait(60)
        return agent.run(input).text

    async def asynchronous(input: str) -> str:
        return Blocking().run(input).text

    async def main():
        with override(scripted([call("t", input="x")] * 50, *["deep"] * 50, "ok")):
            return Agent(tools=[tool], max_parallel_calls=50).run("hi")

    chosen = {"blocking tool": blocking, "async tool": asynchronous}.get(place)
    tool = rath.tool(chosen, name="t") if chosen else Blocking().as_tool(name="t")
    assert [chunk.text for chunk in asyncio.run(main()).chunk_table[2:]] == ["deep"] * 50 + ["ok"]


@pytest.mark.parametrize(("runs", "calls"), [(300, 1), (1, 300)])
def test_no_pool_caps_blocking_tools(runs, calls):
    everyone = threading.Barrier(runs * calls, timeout=60)

    def meet() -> int:
        return everyone.wait()

    async def main():
        models = [scripted([call("meet")] * calls, "ok") for _ in range(runs)]
        return await asyncio.gather(*(meeting.arun("hi", provider=model) for model in models))

    meeting = Agent(tools=[meet], max_parallel_calls=calls)
    places = [chunk.text for session in asyncio.run(main()) for chunk in session.chunk_table[2:-1]]
    assert sorted(places) == sorted(map(str, range(300)))


def test_async_tools_under_a_blocking_forward_stay_on_the_callers_loop():
    async def same_loop(ctx: rath.Context[object]) -> bool:
        return asyncio.get_running_loop() is ctx.deps

    class Outer(rath.Workflow):
        def forward(self, session):
            return Agent(tools=[same_loop]).run(session)

    async def main():
        model = scripted(call("same_loop"), "ok")
        return await Outer().arun("hi", provider=model, deps=asyncio.get_running_loop())

    assert asyncio.run(main()).chunk_table[2].text == "true"


@pytest.mark.parametrize("workflow", NESTINGS, ids=repr)
def test_a_cancel_stops_the_request(workflow, stalled):
    async def main():
        task = asyncio.create_task(workflow.arun("hi", provider=stalled.provider))
        assert await asyncio.to_thread(stalled.stalled.wait, 20)
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task
        assert len(asyncio.all_tasks()) == 1
        assert await asyncio.to_thread(stalled.hung_up.wait, 20)

    asyncio.run(main())


@pytest.mark.parametrize("workflow", NESTINGS, ids=repr)
def test_closing_a_stream_stops_the_request(workflow, stalled):
    with workflow.stream("hi", provider=stalled.provider) as stream:
        assert next(stream).text == "Hel"
    assert list(stream) == []


@pytest.mark.parametrize("way", ["break", "async break", "aclose"])
def test_leaving_a_stream_stops_the_request(way, stalled):
    async def main():
        if way == "aclose":
            async with agent.stream("hi", provider=stalled.provider) as stream:
                await anext(stream)
            assert len(asyncio.all_tasks()) == 1
        else:
            async for _ in agent.stream("hi", provider=stalled.provider):
                break
        assert await asyncio.to_thread(stalled.hung_up.wait, 20)

    if way == "break":
        for _ in agent.stream("hi", provider=stalled.provider):
            break
    else:
        asyncio.run(main())


def test_a_failed_workflow_stops_what_it_started():
    hang = Hang()

    class Careless(rath.Workflow):
        def forward(self, session):
            agent.start(session)
            hang.asked.wait(20)
            raise KeyError("boom")

    with pytest.raises(KeyError):
        Careless().run("hi", provider=scripted(hang))
    assert hang.cancelled.is_set()


@pytest.mark.parametrize(
    "waiting",
    [
        "agent.run('hi')",
        "Outer().run('hi')",
        "list(agent.stream('hi'))",
        "agent.start('hi').text",
        "asyncio.run(main(agent.run))",
        "asyncio.run(main(lambda text: list(agent.stream(text))))",
    ],
)
@pytest.mark.slow
def test_ctrl_c_stops_the_request_and_the_next_run_works(waiting):
    code = f"""
        class Outer(rath.Workflow):
            def forward(self, session):
                return agent.run(session)

        async def main(blocking):
            blocking("hi")

        try:
            {waiting}
        except KeyboardInterrupt:
            print(threading.active_count(), input(), agent.run("hi").text)
    """
    with ChatServer(stall(), "Again.") as server, python(code, server) as process:
        assert server.stalled.wait(60)
        os.kill(process.pid, signal.SIGINT)
        hung_up = server.hung_up.wait(20)
        assert (process.communicate("then\n"), hung_up) == (("1 then Again.\n", ""), True)


@pytest.mark.slow
def test_the_process_exits_quietly_with_a_stream_left_open():
    code = "stream = agent.stream('hi'); print(next(stream).text)"
    with ChatServer(stall()) as server, python(code, server) as process:
        assert process.communicate() == ("Hel\n", "")


@pytest.mark.parametrize("workflow", NESTINGS)
def test_a_finished_task_is_freed_without_the_cycle_collector(workflow):
    async def main():
        task = asyncio.create_task(workflow.arun("Hi", provider=scripted("Hello.")))
        assert (await task).text == "Hello."
        seen = weakref.ref(task)
        del task
        await asyncio.sleep(0)  # The callback that woke us holds the task until we yield.
        return seen()

    gc.disable()
    try:
        assert asyncio.run(main()) is None
    finally:
        gc.enable()
