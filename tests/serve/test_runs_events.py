import asyncio
import threading
from contextlib import ExitStack

import pytest

import rath
from rath.events import TextDelta
from rath.runs.store import polling
from rath.serve.runs import events as runs_events
from rath.serve.runs import routes, watch
from rath.testing import call, scripted
from tests.support.served_runs import refund_desk, served, up_to
from tests.support.serving import until


@pytest.fixture(autouse=True)
def quick_reads(monkeypatch):
    monkeypatch.setattr(watch, "POLL_SECONDS", 0.05)


def test_a_stream_says_when_it_waits_and_resumes_from_any_id(monkeypatch):
    monkeypatch.setattr(runs_events, "KEEP_ALIVE_SECONDS", 0.05)
    with served(refund_desk()) as runs:
        runs.start("a")
        with runs.follow("a") as events:
            seen = up_to(events, "waiting")
            assert next(events)[""] == "keep-alive"
            runs.decide("a", {seen[-1]["data"]["pending"][0]["id"]: True})
            seen += events
        seen = [event for event in seen if event["event"] not in ("delta", "comment")]
        assert [event["event"] for event in seen] == ["reply", "waiting", "tool", "reply", "done"]
        del seen[1]
        assert runs.events("a") == seen
        for at, event in enumerate(seen[:-1], 1):
            assert runs.events("a", event["id"]) == seen[at:]


def test_text_arrives_live_and_whole_for_a_client_that_comes_late():
    go, script = threading.Event(), scripted("unused", "One two.")

    class Slow:
        async def stream(self, request):
            reply = [item async for item in script.client.stream(request)][-1]
            if len(script.client.requests) == 1:
                yield TextDelta("Void")
                raise rath.ProviderError("Busy.", status=503, retry_after=0)
            yield TextDelta("One ")
            while not go.is_set():
                await asyncio.sleep(0.005)
            yield TextDelta("two.")
            yield reply

    with served(rath.Agent(name="desk", provider=rath.Provider("m", client=Slow()))) as runs:
        runs.start("a")
        until(lambda: len(script.client.requests) == 2)
        with runs.follow("a") as events:
            [delta] = up_to(events, "delta")
            assert "id" not in delta
            assert (delta["data"]["text"], delta["data"]["first"]) == ("One ", True)
            go.set()
            reply = up_to(events, "reply")[-1]["data"]
        assert (reply["step"], reply["text"]) == (delta["data"]["step"], "One two.")


def test_what_happens_inside_a_tool_stays_on_the_server():
    go = threading.Event()

    def broken() -> str:
        """Fail."""
        go.wait(20)
        raise ValueError("private-error")

    inner = rath.Agent(name="inner", description="Helps.", provider=scripted("private-text"))
    model = scripted([call("inner", input="Hi."), call("broken")], "Sorry.")
    with served(rath.Agent(name="desk", tools=[inner.as_tool(), broken], provider=model)) as runs:
        runs.start("a")
        with runs.follow("a") as events:
            seen = up_to(events, "tool")
            go.set()
            seen += events
    assert "private" not in str(seen)
    tools = [(e["data"]["name"], e["data"]["is_error"]) for e in seen if e["event"] == "tool"]
    assert tools == [("inner", False), ("broken", True)]


def test_a_stream_of_a_deleted_run_ends_with_an_error():
    with rath.open_store(":memory:") as store, served(refund_desk(), store=store) as runs:
        runs.start("a")
        with runs.follow("a") as events:
            up_to(events, "waiting")
            store.delete_run("ann/a")
            assert [event["data"]["error"]["code"] for event in events] == ["run_not_found"]


def test_streams_are_limited_and_one_that_is_left_frees_its_place(monkeypatch):
    monkeypatch.setattr(routes, "MAX_FOLLOWERS", 1)
    with served(refund_desk()) as runs:
        runs.start("a")
        with runs.follow("a") as events:
            up_to(events, "waiting")
            assert runs.get("/runs/a/events").status_code == 429
        until(lambda: runs.head("/runs/a/events").status_code == 200)


def test_idle_streams_read_nothing_and_still_learn_of_a_change_from_elsewhere(monkeypatch):
    reads, polls = [], []
    read, poll = runs_events.Follower._read, polling.progress_of
    monkeypatch.setattr(runs_events.Follower, "_read", lambda self: reads.append(1) or read(self))
    monkeypatch.setattr(polling, "progress_of", lambda *given: polls.append(1) or poll(*given))
    with rath.open_store(":memory:") as store, served(refund_desk(), store=store) as runs:
        runs.start("a")
        runs.when("a", "waiting")
        with ExitStack() as stack:
            streams = [stack.enter_context(runs.follow("a")) for _ in range(10)]
            for events in streams:
                up_to(events, "waiting")
            until(lambda: len(polls) >= 5)
            reads.clear(), polls.clear()
            until(lambda: len(polls) >= 5)
            assert reads == []
            store.cancel_run("ann/a")
            assert all(up_to(events, "cancelled") for events in streams)


def test_a_reply_that_forward_drops_is_not_sent():
    go = threading.Event()

    class Article(rath.Workflow):
        writer, speaker = rath.Agent(name="writer"), rath.Agent(name="editor")

        def forward(self, session):
            draft = self.writer.run(session)
            go.wait(20)
            return self.speaker.run(draft.user("Shorten that."))

    article = Article()
    with served(article, provider=scripted("private-draft", "Short.")) as runs:
        runs.start("a", workflow=article.name)
        with runs.follow("a") as events:
            seen = up_to(events, "reply")
            go.set()
            seen += events
    assert "private" not in str(seen)
    told = [event["data"]["text"] for event in seen if event["event"] != "delta"]
    assert told == [None, "Short.", "Short."]


def test_the_answer_of_parallel_branches_is_all_of_them():
    both = rath.Parallel([rath.Agent(name=name, provider=scripted(name)) for name in "ab"])
    with served(both) as runs:
        runs.start("a", workflow=both.name)
        assert runs.when("a", "done")["text"] == "a\n\nb"


def test_progress_and_a_partial_value_are_sent_while_their_steps_run():
    go, more = threading.Event(), threading.Event()

    def count(ctx: rath.Context) -> bool:
        """Count."""
        ctx.progress("Half way")
        return go.wait(20)

    class Model:
        async def stream(self, request):
            first = request.messages[-1].role == "user"
            async for item in scripted(call("count") if first else "[1, 2]").client.stream(request):
                if not (first or isinstance(item, rath.events.Event)):
                    await asyncio.to_thread(more.wait, 20)
                yield item

    desk = rath.Agent(name="desk", tools=[count], output=list[int])
    with served(desk, provider=rath.Provider(client=Model())) as runs:
        runs.start("a")
        with runs.follow("a") as events:
            assert up_to(events, "tool_progress")[-1]["data"]["text"] == "Half way"
            go.set()
            assert up_to(events, "partial_output")[-1]["data"]["value"][0] == 1
            more.set()
            assert up_to(events, "done")
