"""A run's input guard applies before anything is stored. All numbers are made up."""

import itertools
import json
import logging

import pytest
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st
from stdnum import luhn

import rath
from rath.llm.parts import ToolCall
from rath.testing import call, route, scripted
from tests.support.leaks import CARD, Streaming, assert_clean, everything_in, heard, reply

REDACT = rath.Guard(input=rath.redact())


def block(text, ctx):
    if CARD in text:
        raise rath.GuardError("Do not send card numbers.")


@st.composite
def cards(draw):
    """A number with a right check digit, and the way in which it is written."""
    prefix, layout = draw(
        st.sampled_from([("4", (4, 4, 4, 4)), ("55", (4, 4, 4, 4)), ("37", (4, 6, 5))])
    )
    size = sum(layout) - len(prefix) - 1
    digits = prefix + draw(st.text("0123456789", min_size=size, max_size=size))
    digits += luhn.calc_check_digit(digits)
    places = itertools.pairwise([0, *itertools.accumulate(layout)])
    gap = draw(st.sampled_from(["", " ", "-", "\n", "\u00a0"]))
    return digits, gap.join(digits[start:end] for start, end in places)


PROSE = st.sampled_from(["", " ", "\n", "card: ", "no.", " 12/29 ", '"', "(", "é", "x", ", 7 "])


@settings(
    max_examples=8,
    derandomize=True,
    deadline=None,
    database=None,
    phases=[Phase.generate],  # Shrinking would take minutes.
    suppress_health_check=[HealthCheck.function_scoped_fixture],
)
@given(cards(), PROSE, PROSE, st.lists(st.integers(1, 12), min_size=1, max_size=6))
def test_no_card_number_is_found_anywhere(
    tmp_path_factory, spans, caplog, card, before, after, sizes
):
    digits, written = card
    text, folder = f"{before}{written}{after}", tmp_path_factory.mktemp("store")
    caplog.set_level(logging.DEBUG)
    caplog.clear()
    earlier_spans = len(spans())

    def lookup(note: str, ctx: rath.Context) -> rath.ToolResult:
        ctx.progress(text)
        value = {"text": text, "number": int(digits), "answer": ctx.ask("Which card?")}
        return rath.ToolResult(value, rath.Artifact("record", [text]))

    def charge() -> str:
        raise ValueError(text) from KeyError(digits)

    calls = [ToolCall("", "lookup", json.dumps({"note": text})), ToolCall("", "charge")]
    client = Streaming(
        reply("0", reasoning=text),
        (text, rath.ProviderError(text, status=500, retry_after=0)),
        reply(text, calls, "tool_calls", reasoning=text),
        reply(f"So {text}", reasoning=text),
        reply("0"),
        (f"Again {text}", rath.IncompleteError("length", text)),
        sizes=sizes,
    )
    check = rath.redact()
    runner = rath.Runner(
        rath.Router([rath.Agent(name="billing", tools=[lookup, charge])]),
        store=folder / "rath.db",
        provider=rath.Provider("m", client=client, max_retries=1),
        middleware=[rath.Guard(input=check, output=check, tool_result=check)],
    )
    message = rath.Session().user(text, rath.File(text.encode(), filename="card.txt"))
    first, _ = heard(runner.stream(message, id="r", conversation="c", owner="ann"))
    [question] = first[-1].run.pending
    second, _ = heard(runner.stream_resume("r", {question.id: rath.Answer(text)}))
    third, error = heard(runner.stream(text, conversation="c", owner="ann"))

    assert second[-1].session.text == check(f"So {text}") != f"So {text}"
    assert isinstance(error, rath.IncompleteError)
    assert "[CARD]" in runner.store.list_conversations(owner="ann")[0].title
    assert "[CARD]" in runner.store.traffic("router")[0].request
    escaped = json.dumps(written)[1:-1]
    forms = digits, written, escaped, json.dumps(escaped)[1:-1], written.encode().decode("latin-1")
    traced = spans()[earlier_spans:]
    for place in (first, second, third, error, client.requests, traced, caplog.text, folder):
        found = everything_in(place)
        assert "[CARD]" in found
        assert [form for form in forms if form in found] == []
    runner.store.close()


def test_a_run_without_a_store_begins_from_the_replaced_text():
    model, history = scripted("Fine."), [("user", CARD), ("assistant", "Oh."), ("user", CARD)]
    seen, _ = heard(
        rath.Agent().stream(
            rath.Session.from_messages(history), provider=model, middleware=[REDACT]
        )
    )
    assert [chunk.text for chunk in seen[-1].session.chunk_table] == [
        "[CARD]",
        "Oh.",
        "[CARD]",
        "Fine.",
    ]
    assert_clean(seen, model.client.requests)


def test_the_guard_of_an_agent_that_is_the_whole_run_is_the_runs(tmp_path):
    agent = rath.Agent(provider=scripted("Fine.", "Fine."), middleware=[REDACT])
    assert agent.run(CARD).user_text == "[CARD]"
    assert rath.Runner(agent, store=tmp_path / "rath.db").run(CARD).input.user_text == "[CARD]"
    assert_clean(tmp_path)


@pytest.mark.parametrize("on_the_agent", [True, False])
def test_a_guard_inside_a_tool_keeps_the_text_out_of_the_journal(on_the_agent, tmp_path):
    given = {"middleware": [REDACT]}
    reader = rath.Agent(name="reader", **(given if on_the_agent else {}))

    def read_mail() -> str:
        return reader.run(f"Charge {CARD}", **({} if on_the_agent else given)).text

    model = scripted(call("read_mail"), "A request to charge.", "Done.")
    agent = rath.Agent(tools=[read_mail])
    run = rath.Runner(agent, store=tmp_path / "rath.db", provider=model).run("Hi")
    assert model.client.requests[1].messages[-1].content == "Charge [CARD]"
    assert_clean(run, tmp_path)


def test_a_blocked_input_stores_nothing_and_the_error_has_what_came_before(tmp_path):
    agent = rath.Agent(provider=scripted(), middleware=[rath.Guard(input=block)])
    runner = rath.Runner(agent, store=tmp_path / "rath.db")
    before = rath.Session().user("Hi").assistant("Hello.")
    for stream in (
        agent.stream(before.user(CARD)),
        runner.stream(before.user(CARD), conversation="c"),
    ):
        seen, error = heard(stream)
        assert (type(error), error.session) == (rath.GuardError, before)
        assert_clean(seen, error, tmp_path)
    assert not runner.store.list_runs() and not runner.store.list_conversations()


def test_a_judge_reads_each_turn_once_and_always_the_latest():
    asked = []
    guard = rath.Guard(input=lambda text, ctx: asked.append(text))
    agent = rath.Agent(provider=scripted(*"abcd"), middleware=[guard])
    last = agent.run(agent.run("one").user("two")).user("three")
    agent.run(last)
    agent.run(last)
    assert asked == ["one", "two", "three", "three"]


def test_turns_that_passed_one_guard_are_checked_by_another():
    agent = rath.Agent(provider=scripted("a", "b"))
    session = agent.run(CARD, middleware=[rath.Guard(input=lambda text, ctx: None)])
    assert_clean(agent.run(session.user("And?"), middleware=[REDACT]))


def test_a_summary_of_replaced_text_is_dropped():
    long = rath.Session().user(f"{CARD} " + "word " * 300).assistant("Yes.").user("And?")
    compacted = rath.Compact(100).run(long, provider=scripted(f"She has {CARD}."))
    assert_clean(rath.Agent(provider=scripted("Fine.")).run(compacted, middleware=[REDACT]))


@rath.tool(approval=True)
def refund() -> str:
    """Refund the order."""
    return "Refunded."


def test_a_known_id_does_not_ask_the_guard_again(tmp_path):
    numbers = itertools.count()
    guard = rath.Guard(input=lambda text, ctx: f"Request {next(numbers)}")
    agent = rath.Agent(tools=[refund], provider=scripted(call("refund"), "Done."))
    runner = rath.Runner(agent, store=tmp_path / "rath.db", middleware=[guard])
    [approval] = runner.run(CARD, id="r").pending
    runner.store.decide("r", {approval.id: True})
    run = runner.run(CARD, id="r")
    assert (run.status, run.session.user_text, next(numbers)) == ("done", "Request 0", 1)
    with pytest.raises(rath.ConfigError, match="another input"):
        runner.run("Something else", id="r")
    assert_clean(tmp_path, secret=rath.Session().user(CARD).id)


def test_an_input_judge_gets_the_runs_deps_and_its_usage_counts_once(tmp_path, spans):
    judge = rath.Agent(name="judge")

    async def check(text, ctx):
        assert ctx.deps == "ann"
        return (await judge.arun(text)).text

    agent = rath.Agent(tools=[refund], middleware=[rath.Guard(input=check)])
    model = scripted("Refund my card, please.", call("refund"), "Done.")
    runner = rath.Runner(agent, store=tmp_path / "db", provider=model, make_deps=lambda name: name)
    [approval] = runner.run(CARD, id="r", context="ann").pending
    runner.check("r")
    run = runner.resume("r", {approval.id: True})
    assert run.session.usage == run.trace.usage == runner.store.usage()
    assert run.trace.usage.output_tokens == 4 + 1 + 1
    assert_clean(run, tmp_path, spans())
    with rath.testing.replay(run):
        assert rath.Agent(tools=[refund]).run(run.input).id == run.session.id

    seen, _ = heard(agent.stream(CARD, deps="ann", provider=scripted("My card.", "Done.")))
    assert seen[-1].usage == seen[-1].session.usage
    assert seen[-1].usage.output_tokens == 2 + 1


def asker(kind):
    def ask(ctx: rath.Context) -> str:
        return repr(ctx.ask("Which card?", kind))

    return rath.Agent(tools=[ask], provider=scripted(call("ask"), "Done."))


def test_an_answer_from_a_callback_is_input():
    seen, _ = heard(
        asker(dict[str, str]).stream("Hi", answer=lambda q: {"card": CARD}, middleware=[REDACT])
    )
    assert seen[-1].session.chunk_table[2].text == "{'card': '[CARD]'}"
    assert_clean(seen)


@pytest.mark.parametrize(
    ("guard", "error"), [(rath.Guard(input=block), rath.GuardError), (REDACT, rath.DataError)]
)
def test_an_answer_that_is_blocked_or_no_longer_fits_leaves_the_run_waiting(guard, error, tmp_path):
    runner = rath.Runner(asker(int), store=tmp_path / "rath.db", middleware=[guard])
    [question] = runner.run("Hi", id="r").pending
    for decide in (runner.decide, runner.resume):
        with pytest.raises(error) as raised:
            decide("r", {question.id: rath.Answer(int(CARD))})
        assert_clean(raised.value, tmp_path)
    assert runner.resume("r", {question.id: rath.Answer(7)}).session.chunk_table[2].text == "7"


def test_a_routing_request_has_the_replaced_text_and_the_guard_never_reads_the_menu():
    asked, model = [], scripted(route("a"), "Fine.")
    guard = rath.Guard(input=lambda text, ctx: asked.append(text) or "Hello")
    rath.Router([rath.Agent(name="a")]).run(CARD, provider=model, middleware=[guard])
    assert asked == [CARD]
    assert_clean(model.client.requests)


def test_compaction_inside_a_guarded_agent_sends_only_replaced_text():
    long = rath.Session().user(f"{CARD} " + "word " * 300).assistant("Yes.").user(f"And {CARD}?")
    model = scripted("A summary.", "Fine.")
    agent = rath.Agent(provider=model, compact=rath.Compact(100), middleware=[REDACT])
    assert rath.Parallel([agent]).run(long).text == "Fine."
    assert_clean(model.client.requests)


@pytest.mark.parametrize("order", [1, -1])
def test_offloading_keeps_only_what_has_passed(order, tmp_path):
    def export() -> str:
        return f"{CARD} paid\n" * 200

    layers = [rath.Offload(max_chars=500), rath.Guard(tool_result=rath.redact())][::order]
    agent = rath.Agent(tools=[export], provider=scripted(call("export"), "Done."))
    run = rath.Runner(agent, store=tmp_path / "rath.db", middleware=layers).run("Hi")
    assert "[CARD] paid\n" * 200 in json.dumps(run.session.artifacts[0].data).replace("\\n", "\n")
    assert_clean(run, tmp_path, secret=CARD[:8])


def test_the_runs_input_guard_does_not_judge_the_transcript_of_a_summary():
    asked, long = [], rath.Session().user("word " * 300).assistant("Yes.").user("And?")
    guard = rath.Guard(input=lambda text, ctx: asked.append(text))
    model = scripted("A summary.", "Fine.")
    rath.Agent(provider=model, compact=rath.Compact(100), middleware=[guard]).run(long)
    assert (asked, len(model.client.requests)) == (["word " * 300, "And?"], 2)


def test_the_keys_of_an_answer_are_checked_and_its_size_is_limited(tmp_path):
    runner = rath.Runner(asker(dict[str, int]), store=tmp_path / "rath.db", middleware=[REDACT])
    [question] = runner.run("Hi", id="r").pending
    for value, message in (({CARD: 1, "[CARD]": 2}, "two keys"), ([0] * 1001, "1,000 values")):
        with pytest.raises(rath.DataError, match=message):
            runner.decide("r", {question.id: rath.Answer(value)})
    run = runner.resume("r", {question.id: rath.Answer({CARD: 1})})
    assert run.session.chunk_table[2].text == "{'[CARD]': 1}"


@pytest.mark.parametrize("data", [f"é;{CARD}".encode("utf-16"), b"\x81\xe9;" + CARD.encode()])
def test_a_text_file_is_checked_in_any_encoding(data):
    message = rath.Session().user("Read it.", rath.File(data, filename="cards.csv"))
    session = rath.Agent(provider=scripted("Fine.")).run(message, middleware=[REDACT])
    assert session.chunk_table[0].parts[1].data.endswith(b";[CARD]")


def test_code_gets_only_what_has_passed(tmp_path):
    def cards() -> dict:
        return {"card": CARD}

    model = scripted(call("run_python", code="'/'.join(cards()['card'])"), "Done.")
    agent = rath.Agent(tools=[rath.CodeMode([cards])], provider=model)
    guard = rath.Guard(tool_result=rath.redact())
    run = rath.Runner(agent, store=tmp_path / "rath.db", middleware=[guard]).run("Hi")
    assert "[/C/A/R/D/]" in run.session.chunk_table[2].text
    assert_clean(run, tmp_path)


def test_the_guard_of_an_answer_gets_the_deps_that_decide_is_given(tmp_path):
    guard = rath.Guard(input=lambda text, ctx: f"{ctx.deps}: {text}")
    runner = rath.Runner(asker(str), store=tmp_path / "rath.db", middleware=[guard])
    [question] = runner.run("Hi", id="r", deps="ann").pending
    runner.decide("r", {question.id: rath.Answer("Mine.")}, deps="ann")
    assert runner.resume("r", deps="ann").session.chunk_table[2].text == "'ann: Mine.'"


def refunder():
    return rath.Agent(tools=[refund], provider=scripted(call("refund"), "Done."))


@pytest.mark.parametrize(
    ("make", "verdict"), [(lambda: asker(str), rath.Answer(CARD)), (refunder, f"Not to {CARD}.")]
)
def test_the_text_of_a_verdict_is_stored_only_through_the_guard(make, verdict, tmp_path):
    guarded = rath.Runner(make(), store=tmp_path / "db", middleware=[REDACT])
    verdicts = {guarded.run("Hi", id="r").pending[0].id: verdict}
    bare = rath.Runner(guarded.workflow, store=guarded.store)
    for decide in guarded.store.decide, bare.decide, bare.resume:
        with pytest.raises(rath.ConfigError, match="guard"):
            decide("r", verdicts)
    assert "[CARD]" in guarded.resume("r", verdicts).session.tool_calls[0].result
    assert_clean(tmp_path)


def test_a_reason_from_a_callback_is_input():
    seen, _ = heard(refunder().stream("Hi", approve=lambda _: CARD, middleware=[REDACT]))
    assert "[CARD]" in seen[-1].session.tool_calls[0].result
    assert_clean(seen)


def test_a_stored_reason_passes_the_guard_of_an_inner_run():
    class Outer(rath.Workflow):
        def forward(self, session):
            return agent.run(session, middleware=[REDACT])

    agent, runner = refunder(), rath.Runner(Outer(), store=":memory:")
    run = runner.resume("r", {runner.run("Hi", id="r").pending[0].id: CARD})
    assert "[CARD]" in run.session.tool_calls[0].result


@pytest.mark.parametrize(("again", "text"), [(True, "[CARD]"), (False, CARD)])
def test_a_resume_drops_a_guard_only_when_it_is_told_to(again, text):
    guard = rath.Guard(output=rath.redact())
    agent = rath.Agent(tools=[refund], provider=scripted(call("refund"), CARD))
    runner = rath.Runner(agent, store=":memory:")
    [approval] = runner.run("Hi", id="r", middleware=[guard]).pending
    runner.store.decide("r", {approval.id: True})
    for forgetful in lambda: runner.resume("r"), lambda: runner.run("Hi", id="r"):
        with pytest.raises(rath.ConfigError, match="Pass the same middleware= again"):
            forgetful()
    assert runner.resume("r", middleware=[guard] if again else []).session.text == text
    assert runner.resume("r").status == "done"


def test_an_input_judge_counts_against_the_budget_from_the_first_attempt():
    async def check(text, ctx):
        await rath.Agent(name="judge").arun(text)

    model, guard = scripted("Fine.", "Done."), rath.Guard(input=check)
    runner = rath.Runner(rath.Agent(), store=":memory:", provider=model, middleware=[guard])
    with pytest.raises(rath.LimitError, match="requests reached 1 of 1"):
        runner.run("Hi", id="r", budget=rath.Budget(requests=1))
    assert runner.resume("r", budget=rath.Budget(requests=2)).session.text == "Done."
