import collections
import dataclasses
import itertools
import json
import os
import random
import re
import signal

import attrs
import pytest

import rath
from rath import Agent, Compact, ContextOverflowError, Provider, Runner, Session
from rath.events import TextDelta
from rath.llm import Reasoning, ToolCall
from rath.session import Summary
from rath.testing import call, replay, scripted
from tests.support.chat_server import ChatServer, error
from tests.support.processes import Child
from tests.support.responses_server import ResponsesServer, Think
from tests.support.vendor_servers import AnthropicServer


def page(n: int, size: int = 900) -> str:
    """Read a page."""
    return f"<page {n}> " + "x" * size


def is_summary(request):
    return "You summarise" in (request.messages[0].content or "")


def size_of(request):
    return sum(len(message.content or "") for message in request.messages)


def reader(*replies, limit=None):
    """Gives the replies in turn, summarises when asked, and refuses requests over `limit`."""
    left, count = iter(replies), itertools.count(1)

    def answer(request):
        if limit and size_of(request) > limit:
            return ContextOverflowError("Too long.", status=400)
        return f"Summary {next(count)}." if is_summary(request) else next(left)

    return scripted(*[answer] * 500)


def pages(count, **more):
    return [call("page", n=n, **more) for n in range(count)]


def summaries(session):
    return [part for chunk in session.chunk_table for part in chunk.parts_of(Summary)]


def agent(compact=None, **options):
    return Agent("Rules", tools=[page], max_tool_rounds=300, compact=compact, **options)


def test_it_acts_before_the_limit_in_rare_steps_that_keep_the_prefix():
    model = reader(*pages(40), "Done.")
    *events, done = agent(Compact(4000)).stream("Read them all.", provider=model)
    requests = [request for request in model.client.requests if not is_summary(request)]
    assert max(map(size_of, model.client.requests)) <= 4000 * 3
    changes = sum(
        after.messages[: len(before.messages)] != before.messages
        for before, after in itertools.pairwise(requests)
    )
    assert changes == len(summaries(done.session)) == 3
    system, recap, *rest = requests[-1].messages
    assert system.content == "Rules" and recap.content.endswith("word for word:\nRead them all.")
    assert rest[-1].content.startswith("<page 39>") and rest[0].tool_calls
    assert sum(chunk.kind == "tool" for chunk in done.session.chunk_table) == 40
    assert [event.text for event in events if isinstance(event, TextDelta)] == ["Done."]
    assert done.session.usage == done.usage


def test_the_next_turn_goes_on_from_the_summary():
    model, reading = reader(*pages(14), "Done.", "Again."), agent(Compact(4000))
    reading.run(reading.run("Read.", provider=model).user("And?"))
    assert sum(map(is_summary, model.client.requests)) == 1
    assert "Summary 1." in model.client.requests[-1].messages[1].content


def test_a_short_history_is_sent_as_without_it():
    models = reader(*pages(2), "Done."), reader(*pages(2), "Done.")
    results = [
        agent(compact).run("Read.", provider=model)
        for compact, model in zip((None, Compact()), models, strict=True)
    ]
    assert results[0] == results[1]
    assert len({tuple(r.messages for r in model.client.requests) for model in models}) == 1


def test_a_round_that_is_too_large_by_itself_is_summarised_whole():
    model = reader(pages(8, size=20_000), "Done.", limit=8000 * 3)
    session = agent(Compact(8000)).run("Read.", provider=model)
    *asked, last = model.client.requests[1:]
    assert session.text == "Done." and [m.role for m in last.messages] == ["system", "user"]
    assert all(size_of(request) <= 8000 * 3 for request in asked)
    assert all(any(f"<page {n}>" in r.messages[1].content for r in asked) for n in range(8))


def test_an_overflow_below_the_limit_is_mended():
    model = reader(*pages(30), "Done.", limit=9000)
    session = agent(Compact(100_000)).run("Read.", provider=model)
    assert session.text == "Done." and summaries(session)


def test_an_overflow_that_no_summary_can_mend_is_raised():
    model = reader("Never.", limit=1000)
    with pytest.raises(ContextOverflowError):
        agent(Compact(500)).run("word " * 2000, provider=model)
    assert len(model.client.requests) == 1


def test_a_huge_question_does_not_cost_a_summary_in_every_round():
    model = reader(*pages(12), "Done.")
    session = agent(Compact(4000)).run("word " * 5000, provider=model)
    assert len(summaries(session)) == 2


def test_it_may_have_its_own_provider_and_all_middleware_sees_its_requests():
    class Count(rath.Middleware):
        seen = 0

        async def model(self, request, ctx, call_next):
            self.seen += is_summary(request)
            return await call_next(request)

    cheap, own, runs = reader(), Count(), Count()
    reading = agent(Compact(4000, provider=cheap), middleware=[own])
    reading.run("Read.", provider=reader(*pages(14), "Done."), middleware=[runs])
    assert own.seen == runs.seen == len(cheap.client.requests) > 0


def test_an_invalid_answer_is_mended_without_a_second_summary():
    @attrs.define
    class Total:
        pages: int

    model = reader(call("page", n=1, size=11_000), "Many.", '{"pages": 1}')
    session = agent(Compact(3000), output=Total).run("Read.", provider=model)
    assert session.parse(Total) == Total(1) and len(summaries(session)) == 1
    assert [is_summary(request) for request in model.client.requests[-2:]] == [False, False]


def test_a_summary_that_fails_fails_the_run_with_its_session():
    failing = Compact(500, provider=scripted(rath.ProviderError("Down.")))
    with pytest.raises(rath.ProviderError, match="Down") as caught:
        agent(failing).run("Read.", provider=reader(*pages(3)))
    assert "<page 1>" in caught.value.session.chunk_table[-1].text


def test_a_run_that_overflowed_is_resumed_once_it_is_added_and_replays(tmp_path):
    read = []

    @rath.tool(name="page")
    def noted(n: int) -> str:
        read.append(n)
        return page(n)

    def build(compact):
        return Agent(tools=[noted], max_tool_rounds=50, compact=compact)

    model = reader(*pages(20), "Done.", limit=9000)
    with rath.open_store(tmp_path / "rath.db") as store:
        with pytest.raises(ContextOverflowError):
            Runner(build(None), store=store, provider=model).run("Read.", id="r")
        run = Runner(build(Compact(2500)), store=store, provider=model).resume("r")
        assert run.session.text == "Done." and read == list(range(20))
        assert summaries(run.session) and Session.from_json(run.session.to_json()) == run.session
        with replay(run):
            assert build(Compact(2500)).run("Read.") == run.session


def test_only_a_compact_is_taken():
    with pytest.raises(rath.ConfigError, match=r"compact= takes rath\.Compact"):
        Agent(compact=60_000)


@pytest.mark.slow
def test_200_rounds_of_large_results_survive_kills_and_no_request_is_refused(tmp_path):
    chance, effects = random.Random(7), tmp_path / "effects"
    widths = [chance.choice([1, 1, 1, 1, 1, 2, 3]) for _ in range(200)]
    widths[50] = 8  # This round alone is over the model's limit.
    kills, requests = set(chance.sample(range(1, 320), 4)), itertools.count()
    rounds, refused, summarised, children = iter(enumerate(widths)), [], [], []

    def fetch(n: int, part: int) -> str:
        """Fetch a page."""
        with effects.open("a") as file:
            file.write(f"{n}.{part}\n")
        return f"<page {n}.{part}> " + "word " * 4000

    def answer(body):
        if next(requests) in kills:
            os.kill(children[-1].process.pid, signal.SIGKILL)
            return error(500)
        if len(json.dumps(body)) / 3 > 32_000:
            refused.append(body)
            return error(400, "Too long.", code="context_length_exceeded")
        if "You summarise" in body["messages"][0]["content"]:
            summarised.append(body["messages"][1]["content"])
            return f"Summary {len(summarised)}."
        n, width = next(rounds, (0, 0))
        arguments = (json.dumps({"n": n, "part": part}) for part in range(width))
        return [ToolCall(f"c{n}_{at}", "fetch", a) for at, a in enumerate(arguments)] or "Done."

    def attempt(url):
        job = Agent(tools=[fetch], max_tool_rounds=300, compact=Compact(30_000))
        model = Provider("openai/m", base_url=url, api_key="none")
        runner = Runner(job, store=tmp_path / "rath.db", provider=model, lease_seconds=0.3)
        return runner.run("Read.", id="r").session.text

    with ChatServer(answer) as server:
        results = []
        while len(results) < 5:
            with Child(attempt, server.url) as child:
                children.append(child)
                results.append(child.result())
    assert results == [-signal.SIGKILL] * 4 + ["Done."] and not refused
    ran = collections.Counter(effects.read_text().split())
    assert len(ran) == sum(widths) and set(ran.values()) == {1}
    pieces = [text.partition("The transcript:")[2] for text in summarised]
    assert len(set(pieces)) == len(pieces) > 50


def test_no_request_is_refused_if_max_tokens_is_the_models_limit():
    numbers, refused = itertools.count(), []

    def answer(body):
        if len(json.dumps(body)) / 3 > 8000:
            refused.append(body)
            return error(400, "Too long.", code="context_length_exceeded")
        if "You summarise" in body["messages"][0]["content"]:
            return "Summary. " * 300
        n = next(numbers)
        return ToolCall(f"c{n}", "page", json.dumps({"n": n, "size": 3000})) if n < 20 else "Done."

    wordy = rath.tool(page, description="Read a page. " * 300)
    job = Agent("A rule. " * 500, tools=[wordy], max_tool_rounds=30, compact=Compact(8000))
    with ChatServer(answer) as server:
        session = job.run("Read.", provider=Provider("openai/m", base_url=server.url, api_key="k"))
    assert summaries(session) and not refused


def test_instructions_over_the_limit_do_not_cost_a_summary_in_every_round():
    job = Agent("A rule. " * 5000, tools=[page], max_tool_rounds=30, compact=Compact(6000))
    assert 1 <= len(summaries(job.run("Read.", provider=reader(*pages(20), "Done.")))) <= 4


def test_the_summary_is_asked_to_fit_in_the_providers_longest_reply():
    model = dataclasses.replace(reader(*pages(14), "Done."), max_tokens=150)
    agent(Compact(4000)).run("Read.", provider=model)
    asked = next(filter(is_summary, model.client.requests))
    assert "at most 50 words" in asked.messages[0].content


@pytest.mark.parametrize("max_tokens", [6000, 9000])
def test_a_resume_in_the_middle_of_a_summary_reads_each_result_once(tmp_path, max_tokens):
    def summarise(request):
        return " ".join(re.findall(r"<page \d+>", request.messages[1].content)) or "Nothing."

    def runner(max_tokens, summariser, *replies):
        job = agent(Compact(max_tokens, provider=summariser))
        return Runner(job, store=store, provider=scripted(*replies))

    with rath.open_store(tmp_path / "rath.db") as store:
        failing = scripted(summarise, rath.ProviderError("Down."))
        with pytest.raises(rath.ProviderError):
            runner(6000, failing, pages(40)).run("Read.", id="r")
        run = runner(max_tokens, again := scripted(*[summarise] * 9), "Done.").resume("r")
    [summary] = summaries(run.session)
    assert re.findall(r"\d+", summary.text) == [str(n) for n in range(40)]
    begins_anew = "summary so far" not in again.client.requests[0].messages[1].content
    assert begins_anew == (max_tokens != 6000)


@pytest.mark.parametrize(
    ("kind", "thought", "settings"),
    [(ResponsesServer, Think, {"api_key": "k"}), (AnthropicServer, Reasoning, {})],
)
def test_strict_servers_take_a_history_with_reasoning_after_a_summary(kind, thought, settings):
    numbers = itertools.count()

    def answer(body):
        if "You summarise" in json.dumps(body):
            return "Summary."
        n = next(numbers)
        asked = ToolCall(f"c{n}", "page", json.dumps({"n": n}))
        return [thought(f"Thought {n}."), asked if n < 12 else "Done."]

    with kind(answer) as server:
        model = server.provider(reasoning_effort="low", **settings)
        session = agent(Compact(2000)).run("Read.", provider=model)
    assert session.text == "Done." and len(summaries(session)) > 1
    assert not (server.refused if kind is ResponsesServer else server.refusals)
