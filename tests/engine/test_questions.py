import asyncio
import dataclasses
import datetime
import threading
from concurrent.futures import ThreadPoolExecutor
from typing import Annotated, Literal

import pytest
from pydantic import AfterValidator

import rath
from rath import Agent, Answer, Runner
from rath.events import QuestionAsked, ToolProgress, Waiting
from rath.testing import call, replay
from tests.support.shop import following, workflow


@dataclasses.dataclass
class Address:
    town: str
    since: datetime.date


def calling(fn, **options):
    """An agent that calls the tool once, and answers with its result."""
    model = following(call("work"), lambda request: request.messages[-1].content)
    return Agent(name="desk", tools=[rath.tool(fn, name="work", **options)], provider=model)


def answered(runner, run, value):
    [question] = run.pending
    return runner.resume(run.id, {question.id: Answer(value)})


def blocking_tool():
    def work(ctx: rath.Context) -> str:
        return repr(ctx.ask("Which order?", int))

    return calling(work)


def async_tool():
    async def work(ctx: rath.Context) -> str:
        return repr(await ctx.aask("Which order?", int))

    return calling(work)


def plain_thread():
    def work(ctx: rath.Context) -> str:
        with ThreadPoolExecutor() as pool:
            return repr(pool.submit(ctx.ask, "Which order?", int).result())

    return calling(work)


def blocking_forward():
    return workflow(lambda s: s.assistant(repr(rath.current_context().ask("Which order?", int))))


def async_forward():
    async def forward(session):
        return session.assistant(repr(await rath.current_context().aask("Which order?", int)))

    return workflow(forward)


def inside_a_step():
    def order() -> int:
        return rath.current_context().ask("Which order?", int)

    return workflow(lambda session: session.assistant(repr(rath.step(order))))


def inside_a_delegate():
    model = following(call("desk", input="Go."), lambda request: request.messages[-1].content)
    return Agent(tools=[blocking_tool()], provider=model)


def model_middleware():
    class Ask(rath.Middleware):
        async def model(self, request, ctx, call_next):
            response = await call_next(request)
            return response.from_text(repr(await ctx.aask("Which order?", int)))

    return Agent(middleware=[Ask()], provider=rath.testing.scripted("Asked only once."))


def tool_middleware():
    class Ask(rath.Middleware):
        def tool(self, call, ctx, call_next):
            assert call_next(call) == 1
            return repr(ctx.ask("Which order?", int))

    runs = []
    agent = calling(lambda: runs.append(1) or len(runs))
    return workflow(lambda session: agent.run(session, middleware=[Ask()]))


PLACES = [
    *(blocking_tool, async_tool, plain_thread, blocking_forward, async_forward),
    *(inside_a_step, inside_a_delegate, model_middleware, tool_middleware),
]


@pytest.mark.parametrize("place", PLACES)
def test_a_stored_run_waits_for_the_answer_and_replays_with_it(store, place):
    runner = Runner(flow := place(), store=store)
    *events, last = runner.stream("Hi.", id="r")
    [question] = last.run.pending
    assert isinstance(last, Waiting) and question.schema == {"type": "integer"}
    assert [e.question for e in events if isinstance(e, QuestionAsked)] == [question]
    assert runner.resume("r").pending == (question,)
    store.decide("r", {question.id: Answer(7)})
    runner.check("r")
    run = runner.resume("r")
    assert (run.status, run.session.text) == ("done", "7")
    [step] = [step for step in run.trace if step.kind == "question"]
    assert (step.name, step.detail["answer"]) == ("Which order?", 7)
    with replay(run):
        assert flow.run("Hi.") == run.session


@pytest.mark.parametrize("place", PLACES)
def test_with_no_runner_the_answer_option_answers_or_the_error_names_it(place):
    assert place().run("Hi.", answer=lambda question: 7).text == "7"
    with pytest.raises(rath.AnswerRequired, match=r"Pass answer= .* rath\.Runner") as caught:
        place().run("Hi.")
    assert [question.text for question in caught.value.questions] == ["Which order?"]


def asking(kind):
    return workflow(lambda s: s.assistant(repr(rath.current_context().ask("Well?", kind))))


@pytest.mark.parametrize(
    ("kind", "wrong", "right", "value"),
    [
        (int, ["7", True, 7.5, None, float("nan"), object()], 7, 7),
        (str, [7, "x" * 100_001], "é\0", "é\0"),
        (bool, ["yes", 1], False, False),
        (int | None, ["none"], None, None),
        (Literal["a", "b"], ["c"], "b", "b"),
        (datetime.date, ["soon"], datetime.date(2030, 1, 2), datetime.date(2030, 1, 2)),
        (
            Address,
            [{"town": "Leeds"}, {"town": "Leeds", "since": "2030-01-02", "zip": 1}],
            {"town": "Leeds", "since": "2030-01-02"},
            Address("Leeds", datetime.date(2030, 1, 2)),
        ),
    ],
)
def test_a_wrong_answer_is_refused_and_the_run_goes_on_waiting(store, kind, wrong, right, value):
    runner = Runner(asking(kind), store=store)
    run = runner.run("Hi.", id="r")
    for each in wrong:
        with pytest.raises(rath.DataError, match="The answer does not fit"):
            answered(runner, run, each)
        assert store.get_run("r") == run
    assert answered(runner, run, right).session.text == repr(value)


def even(number):
    if number % 2:
        raise ValueError("it must be even")
    return number


def test_a_check_that_the_schema_lacks_puts_the_question_back(store):
    runner = Runner(asking(Annotated[int, AfterValidator(even)]), store=store)
    run = runner.run("Hi.", id="r")
    with pytest.raises(rath.DataError, match="it must be even"):
        answered(runner, run, 7)
    again = store.get_run("r")
    assert again.status == "waiting" and "it must be even" in again.pending[0].warning
    assert answered(runner, run, 8).session.text == "8"


def test_the_answer_option_is_asked_again_with_the_reason_and_not_for_ever():
    assert asking(int).run("Hi.", answer=lambda q: 7 if q.warning else "seven").text == "7"
    with pytest.raises(rath.ConfigError, match=r"answer= was refused .* not of type 'integer'"):
        blocking_tool().run("Hi.", answer=lambda question: "seven")


def test_a_verdict_of_the_wrong_kind_is_refused_and_an_answer_is_final(store):
    runner = Runner(asking(str), store=store)
    [question] = runner.run("Hi.", id="r").pending
    for verdict in (True, False, "Leeds", rath.Grant()):
        with pytest.raises(rath.ConfigError, match=r"takes rath\.Answer"):
            store.decide("r", {question.id: verdict})
    for _ in range(2):
        assert runner.resume("r", {question.id: Answer("yes")}).session.text == "'yes'"
    with pytest.raises(rath.ConfigError, match="already answered"):
        store.decide("r", {question.id: Answer("no")})


def test_several_questions_and_steps_in_one_tool_repeat_no_effect(store):
    effects = []

    async def work(ctx: rath.Context) -> list:
        first = await ctx.aask("Next?")
        rath.step(effects.append, first)
        return [first, await ctx.aask("Next?"), *await asyncio.gather(*map(ctx.aask, "AB"))]

    runner = Runner(calling(work), store=store)
    run = answered(runner, answered(runner, runner.run("Hi."), "one"), "two")
    for question in run.pending[::-1]:
        run = runner.resume(run.id, {question.id: Answer(question.text.lower())})
    assert (run.session.text, effects) == ('["one","two","a","b"]', ["one"])


def test_catching_the_pause_changes_nothing(store):
    def work(ctx: rath.Context) -> str:
        try:
            return ctx.ask("Which town?")
        except Exception:
            return "a guess"

    runner = Runner(calling(work), store=store)
    assert answered(runner, runner.run("Hi."), "Leeds").session.text == "Leeds"


def test_an_answer_holds_only_for_the_words_that_were_asked(store):
    def work(ctx: rath.Context) -> str:
        return repr(ctx.ask(f"Pay {price}?", bool)) if price else "Nothing is due."

    price, runner = 10, Runner(calling(work), store=store)
    run = runner.run("Hi.")
    price = 99
    run = answered(runner, run, True)
    assert [question.text for question in run.pending] == ["Pay 99?"]
    price = 0
    assert answered(runner, run, True).session.text == "Nothing is due."


def test_a_deploy_that_drops_a_question_of_forward_diverges(store):
    Runner(asking(str), store=store).run("Hi.", id="r")
    for forward in (lambda session: session, lambda session: rath.step(int) or session):
        with pytest.raises(rath.DivergedError, match=r"pending question 'Well\?'"):
            Runner(workflow(forward), store=store).check("r")


class Passing(rath.Middleware):
    async def tool(self, call, ctx, call_next):
        return await call_next(call)


@pytest.mark.parametrize("layers", [[], [Passing()]], ids=["bare", "under middleware"])
def test_an_approved_tool_that_asks_is_not_approved_twice(store, layers):
    def work(ctx: rath.Context, amount: int = 250) -> str:
        return f"{amount} to {ctx.ask('Which card?')} on {ctx.ask('Which day?')}"

    runner = Runner(calling(work, approval=True), store=store, middleware=layers)
    run = runner.run("Hi.")
    run = runner.resume(run.id, {run.pending[0].id: rath.Grant(amount=120)})
    runner.check(run.id)
    run = answered(runner, answered(runner, run, "Visa"), "Monday")
    assert run.session.text.startswith("120 to Visa on Monday\n[A person changed")


def test_the_model_asks_with_ask_user_and_may_get_an_answer_it_did_not_offer(store):
    asks = call("ask_user", question="Which order?", options=["7", "8"])
    model = following(asks, lambda request: request.messages[-1].content)
    runner = Runner(Agent(name="desk", tools=[rath.ask_user], provider=model), store=store)
    run = runner.run("Refund me.")
    [question] = run.pending
    assert (question.text, question.path) == ("Which order?", ("desk",))
    assert question.schema == {"type": "string", "examples": ["7", "8"]}
    assert answered(runner, run, "Neither.").session.text == "Neither."


@pytest.mark.parametrize(
    ("ask", "message"),
    [
        (lambda ctx: ctx.ask(int), "question's text first"),
        (lambda ctx: ctx.ask("Well?", {"type": "string"}), "A type is needed"),
        (lambda ctx: rath.Context(None).ask("Well?"), "works in a run"),
    ],
)
def test_a_mistake_in_asking_stops_the_run(ask, message):
    def work(ctx: rath.Context) -> str:
        return ask(ctx)

    with pytest.raises(rath.ConfigError, match=message):
        calling(work).run("Hi.", answer=lambda question: "")


def test_progress_reaches_the_stream_while_the_tool_still_runs():
    def blocking(ctx: rath.Context) -> bool:
        ctx.progress("Half way.")
        return heard.wait(10)

    async def awaiting(ctx: rath.Context) -> bool:
        ctx.progress("Half way.")
        return await asyncio.to_thread(heard.wait, 10)

    for work in (blocking, awaiting):
        heard = threading.Event()
        for event in calling(work).stream("Hi."):
            if isinstance(event, ToolProgress):
                progress = event
                heard.set()
        [made] = event.session.chunk_table[1].tool_calls
        assert (progress.call_id, progress.text, progress.path) == (made.id, "Half way.", ("desk",))
        assert event.session.text == "true"
