"""What a guard does to replies and to tools' results. All numbers and addresses are made up."""

import asyncio
import json
import logging
import traceback
from dataclasses import dataclass

import attrs
import pytest

import rath
from rath import events
from rath.llm import RathLLMChatResponse
from rath.llm.parts import Opaque, ToolCall
from rath.testing import call, route, scripted
from tests.support.leaks import CARD, Streaming, assert_clean, everything_in, heard, reply

CHECKS = {
    "redact": rath.redact("card"),
    "function": lambda text, ctx: text.replace(CARD, "[CARD]"),
}
each_check = pytest.mark.parametrize("check", CHECKS.values(), ids=CHECKS.keys())


def block(text, ctx):
    if CARD in text:
        raise rath.GuardError("That is not allowed.")


def text_of(seen, kind=events.TextDelta):
    return "".join(event.text for event in seen if type(event) is kind)


def lookup() -> dict:
    """The customer's record."""
    return {"name": "Ann", "card": CARD}


@each_check
def test_text_and_reasoning_are_shown_only_as_replaced(check):
    written = reply(
        f"It is {CARD}, I think.",
        reasoning=f"She has {CARD}.",
        opaque=[Opaque("vendor", {"thinking": f"She has {CARD}.", "signature": "abc"})],
        receipt={"output": [f"It is {CARD}"]},
    )
    agent = rath.Agent(provider=Streaming(written).provider, middleware=[rath.Guard(output=check)])
    seen, error = heard(agent.stream("Hi"))
    assert error is None
    assert text_of(seen) == seen[-1].session.text == "It is [CARD], I think."
    assert text_of(seen, events.ReasoningDelta) == "She has [CARD]."
    assert [type(e) for e in seen].index(events.ReasoningDelta) == 0
    assert not any(type(event) is events.Retrying for event in seen)
    assert seen[-1].usage.total_tokens == written.usage.total_tokens
    assert_clean(seen)


def test_redaction_streams_and_any_other_check_holds_the_whole_reply_back():
    def deltas(check):
        agent = rath.Agent(
            provider=scripted("One two three."), middleware=[rath.Guard(output=check)]
        )
        return [e.text for e in agent.stream("Hi") if type(e) is events.TextDelta]

    assert deltas(CHECKS["redact"]) == ["One", " two", " three."]
    assert deltas(CHECKS["function"]) == ["One two three."]


@each_check
def test_a_reply_that_passes_keeps_its_signature_unless_that_hides_something(check):
    def kept(hidden):
        written = reply("Fine.", opaque=[Opaque("v", "c2ln")], receipt={"output": [hidden]})
        session = rath.Agent(provider=scripted(written)).run(
            "Hi", middleware=[rath.Guard(output=check)]
        )
        return bool(session.chunk_table[-1].parts_of(Opaque)), session.chunk_table[-1].receipt

    assert kept("a search for shoes") == (True, {"output": ["a search for shoes"]})
    assert kept(f"a search for {CARD}") == (False, None)


def test_a_blocked_reply_ends_the_run_and_its_usage_is_counted(tmp_path):
    agent = rath.Agent(provider=scripted(f"It is {CARD}."), middleware=[rath.Guard(output=block)])
    runner = rath.Runner(agent, store=tmp_path / "rath.db")
    seen, error = heard(runner.stream("Hi", id="r"))
    assert (type(error), str(error)) == (rath.GuardError, "That is not allowed.")
    assert error.trace.usage.output_tokens == runner.store.usage().output_tokens == 3
    assert_clean(seen, error, tmp_path)


def test_reasoning_that_is_blocked_is_left_out_and_the_answer_stays():
    model = Streaming(reply("I cannot say.", reasoning=f"Not {CARD}.")).provider
    seen, _ = heard(
        rath.Agent().stream("Hi", provider=model, middleware=[rath.Guard(output=block)])
    )
    assert seen[-1].session.text == "I cannot say."
    assert_clean(seen)


@each_check
def test_a_retry_and_a_cut_off_reply_keep_nothing(check):
    cut = f"It is {CARD} or {CARD[:-1]}"
    model = Streaming(
        (cut, rath.ProviderError(f"Bad output: {CARD}", status=500, retry_after=0)),
        (cut, rath.IncompleteError("cut", cut)),
    )
    provider = rath.Provider("m", client=model, max_retries=1)
    guard = rath.Guard(output=check)
    seen, error = heard(rath.Agent().stream("Hi", provider=provider, middleware=[guard]))
    [retrying] = [event for event in seen if type(event) is events.Retrying]
    assert (retrying.error.status, error.reason) == (500, "cut")
    assert_clean(seen, error, secret=CARD[:-1])


def test_a_reply_that_stops_at_the_token_limit_loses_its_undecided_end():
    cut = reply(f"It is {CARD} or {CARD[:-1]}", [ToolCall("", "f", f'{{"a": "{CARD}')], "length")
    guard = rath.Guard(output=rath.redact())
    seen, error = heard(rath.Agent().stream("Hi", provider=scripted(cut), middleware=[guard]))
    assert error.partial == text_of(seen) == "It is [CARD] or "
    assert_clean(seen, error, secret=CARD[:-1])


@each_check
def test_a_servers_error_keeps_its_class_and_loses_its_quote(check):
    failure = rath.ContextOverflowError(f"Too long: {CARD}", status=400)
    failure.__cause__ = ValueError(CARD)
    with pytest.raises(
        rath.ContextOverflowError, match=r"status 400.*Too long: \[CARD\]"
    ) as raised:
        rath.Agent().run("Hi", provider=scripted(failure), middleware=[rath.Guard(output=check)])
    assert_clean(raised.value)


@each_check
@pytest.mark.parametrize(("arguments", "expected"), [(True, "x\n[CARD]"), (False, f"x\n{CARD}")])
def test_the_arguments_that_the_model_writes_are_output(check, arguments, expected):
    notes = []

    def note(text: str) -> str:
        return notes.append(text) or "Noted."

    model = scripted(call("note", text=f"x\n{CARD}"), "Done.")
    guard = rath.Guard(output=check, arguments=arguments)
    session = rath.Agent(tools=[note], middleware=[guard]).run("Hi", provider=model)
    assert notes == [expected]
    assert (CARD in session.to_json()) is not arguments


@dataclass
class Ticket:
    card: str
    count: int


@pytest.mark.parametrize(
    ("check", "expected"),
    [
        (rath.redact(), "see\n[CARD]"),
        (CHECKS["function"], "see\n[CARD]"),
        (lambda text, ctx: text.replace("card", "***").replace(CARD, '"gone"'), 'see\n"gone"'),
        (lambda text, ctx: "Withheld." if CARD in text else None, "Withheld."),
        (lambda text, ctx: text.upper().replace(CARD, ""), "SEE\n"),
    ],
)
def test_structured_output_keeps_its_structure(check, expected):
    model = scripted(json.dumps({"card": f"see\n{CARD}", "count": 2}))
    agent = rath.Agent(output=Ticket, provider=model, middleware=[rath.Guard(output=check)])
    seen, _ = heard(agent.stream("Hi"))
    assert seen[-1].session.parse(Ticket) == Ticket(expected, 2)
    assert text_of(seen) == seen[-1].session.text


@each_check
@pytest.mark.parametrize(
    "answer",
    [f'{{"card": "a", "count": {CARD}}}', f"No: {CARD}", f'{{"card": "{CARD}", "card": 1}}'],
)
def test_an_invalid_answer_is_replaced_before_it_goes_back_to_the_model(check, answer):
    model = scripted(*[answer] * 3)
    agent = rath.Agent(output=Ticket, provider=model, middleware=[rath.Guard(output=check)])
    seen, error = heard(agent.stream("Hi"))
    assert type(error) is rath.OutputError
    assert_clean(seen, error, model.client.requests)


def test_a_routers_index_is_not_checked_and_its_other_words_are_not_kept():
    guard = rath.Guard(output=lambda text, ctx: f"{text} (Written by a model, version 0.)")
    desk = rath.Router([rath.Agent(name="a"), rath.Agent(name="b")])
    model = scripted(f"For {CARD}, 0 or 1", reply("I say 1.", reasoning=CARD), "Hello.")
    seen, _ = heard(desk.stream("Hi", provider=model, middleware=[guard]))
    assert seen[-1].session.routes == ("b",)
    assert seen[-1].session.text == "Hello. (Written by a model, version 0.)"
    assert_clean(seen)


@each_check
def test_a_summary_is_output(check):
    long = rath.Session().user("word " * 300).assistant("Yes.").user("And?")
    guard, model = rath.Guard(output=check), scripted(f"She has {CARD}.")
    session = rath.Compact(100).run(long, provider=model, middleware=[guard])
    assert session.chunk_table[-1].text == "She has [CARD]."


class Spy(rath.Middleware):
    """Logs all that it sees, and then takes a step, which has a durable run store the real call."""

    async def model(self, request, ctx, call_next):
        response = await call_next(request)
        logging.getLogger("spy").warning("%r", response)
        return response

    def tool(self, call, ctx, call_next):
        result = call_next(call)
        logging.getLogger("spy").warning("%r", result)
        rath.step(str, "logged")
        return rath.ToolResult("See the artifact.", rath.Artifact("whole", result))


@pytest.mark.parametrize("order", [1, -1])
def test_other_middleware_sees_only_what_has_passed_in_any_order(order, tmp_path, caplog):
    layers = [rath.Guard(output=rath.redact(), tool_result=rath.redact()), Spy()][::order]
    agent = rath.Agent(tools=[lookup], provider=scripted(call("lookup"), f"It is {CARD}."))
    run = rath.Runner(agent, store=tmp_path / "rath.db", middleware=layers).run("Hi")
    assert run.session.artifacts[0].data == {"name": "Ann", "card": "[CARD]"}
    assert "[CARD]" in caplog.text
    assert_clean(run, tmp_path, caplog.text)


@pytest.mark.parametrize("order", [1, -1])
def test_what_other_middleware_answers_itself_is_checked(order):
    class Cache(rath.Middleware):
        def model(self, request, ctx, call_next):
            if len(request.messages) == 1:
                return call_next(request)
            return RathLLMChatResponse.from_text(f"It is {CARD}.")

        def tool(self, call, ctx, call_next):
            return CARD

    layers = [rath.Guard(output=rath.redact(), tool_result=rath.redact()), Cache()][::order]
    agent = rath.Agent(tools=[lookup], provider=scripted(call("lookup")), middleware=layers)
    seen, _ = heard(agent.stream("Hi"))
    assert [chunk.text for chunk in seen[-1].session.chunk_table[2:]] == ["[CARD]", "It is [CARD]."]
    assert_clean(seen)


def result_of(tool, check):
    model = scripted(call(tool.__name__), "Done.")
    agent = rath.Agent(tools=[tool], provider=model, middleware=[rath.Guard(tool_result=check)])
    seen, error = heard(agent.stream("Hi"))
    assert error is None
    assert_clean(seen, model.client.requests)
    return seen[-1].session.chunk_table[2], seen


@each_check
def test_all_that_a_tool_gives_is_checked(check):
    def fetch(ctx: rath.Context) -> rath.ToolResult:
        ctx.progress(f"Found {CARD}")
        file = rath.File(f"card\n{CARD}".encode("utf-16"), filename=f"{CARD}.csv")
        made = [rath.Artifact("a", {CARD: [CARD]}), rath.Artifact(CARD, CARD.encode())]
        sources = [rath.Citation(url=f"https://example.com/{n}") for n in (CARD, "help")]
        return rath.ToolResult({"note": f"see\n{CARD}", "file": file}, made, citations=sources)

    chunk, seen = result_of(fetch, check)
    assert json.loads(chunk.text)[0]["note"] == "see\n[CARD]"
    assert [(f.filename, f.data) for f in chunk.parts_of(rath.File)] == [
        ("[CARD].csv", b"card\n[CARD]")
    ]
    assert [a.data for a in chunk.parts_of(rath.Artifact)] == [{"[CARD]": ["[CARD]"]}, b"[CARD]"]
    assert [c.url for c in chunk.parts_of(rath.Citation)] == ["https://example.com/help"]
    kinds = [type(event) for event in seen]
    assert text_of(seen, events.ToolProgress) == "Found [CARD]"
    assert kinds.index(events.ToolProgress) < kinds.index(events.ToolCallFinished)


@pytest.mark.parametrize("form", [dict, json.dumps])
def test_redaction_keeps_a_result_json_and_loses_no_member(form):
    def cards():
        return form({"ann@example.com": int(CARD), "bob@example.com": 0.5})

    chunk, _ = result_of(cards, rath.redact())
    assert json.loads(chunk.text) == {"[EMAIL]": "[CARD]", "[EMAIL] 2": 0.5}


def test_a_value_past_the_cut_of_a_long_result_leaves_no_beginning():
    def long() -> str:
        return "x" * (100_000 - 15) + " " + CARD

    assert result_of(long, rath.redact("card"))[0].text.endswith("x [CARD]")


@each_check
def test_the_passages_of_a_file_search_are_checked(check, tmp_path):
    (tmp_path / "notes.md").write_text(f"The refund went to {CARD} on Monday.")
    search = rath.FileSearch(tmp_path, encoder=None)
    model = scripted(call("file_search", query="refund"), "Monday.")
    agent = rath.Agent(tools=[search], middleware=[rath.Guard(tool_result=check)])
    seen, _ = heard(agent.stream("Hi", provider=model))
    [done] = [event for event in seen if type(event) is events.FileSearchDone]
    assert done.results[0].text == "The refund went to [CARD] on Monday."
    assert [source.filename for source in seen[-1].session.citations] == ["notes.md"]
    assert_clean(seen, model.client.requests)


class Declined(Exception):
    def __init__(self, card):
        self.card = card

    def __str__(self):
        return f"{self.card} was declined"


def _caused():
    error = LookupError("No such customer.")
    error.__cause__ = ValueError(CARD)
    return error


@each_check
@pytest.mark.parametrize(
    ("make", "expected"),
    [
        (lambda: ValueError(f"{CARD} is expired"), "ValueError: [CARD] is expired"),
        (lambda: Declined(CARD), "Declined: [CARD] was declined"),
        (_caused, "LookupError: No such customer."),
        (lambda: ExceptionGroup("Two failed", [KeyError(CARD)]), "Two failed"),
    ],
)
def test_a_tools_error_is_checked_for_the_model_and_for_the_log(check, make, expected, caplog):
    def charge() -> str:
        raise make()

    chunk, _ = result_of(charge, check)
    assert expected in json.loads(chunk.text)["error"]
    assert "in charge" in caplog.text
    assert_clean(caplog.text, [record.exc_info for record in caplog.records])


def test_a_result_and_an_error_that_pass_stay_the_objects_that_they_are():
    given, seen = [Ticket("none", 1), KeyError("gone")], []

    def fetch(at: int):
        if at:
            raise given[at]
        return given[at]

    class Watch(rath.Middleware):
        def tool(self, call, ctx, call_next):
            try:
                seen.append(call_next(call))
            except KeyError as error:
                seen.append(error)
            return "Seen."

    model = scripted(call("fetch", at=0), call("fetch", at=1), "Done.")
    layers = [Watch(), rath.Guard(tool_result=rath.redact())]
    rath.Agent(tools=[fetch], provider=model, middleware=layers).run("Hi")
    assert list(map(id, seen)) == list(map(id, given))


@pytest.mark.parametrize(
    "failure", [rath.GuardError("No."), OSError("Down."), asyncio.CancelledError()]
)
def test_a_tool_whose_result_was_not_passed_does_not_run_again(failure, tmp_path):
    charges = []

    def charge() -> str:
        return charges.append(1) or CARD

    async def check(text, ctx):
        if CARD in text and isinstance(failure, Exception):
            raise failure
        if CARD in text:
            task.cancel()
            await asyncio.sleep(60)

    async def first():
        nonlocal task
        await (task := asyncio.create_task(runner.arun("Hi", id="r")))

    task, model = None, scripted(call("charge"), "Done.")
    agent = rath.Agent(tools=[charge], provider=model, middleware=[rath.Guard(tool_result=check)])
    runner = rath.Runner(agent, store=tmp_path / "rath.db")
    with pytest.raises(type(failure)) as raised:
        asyncio.run(first())
    run = runner.resume("r")
    assert (run.status, charges) == ("done", [1])
    assert "withheld" in run.session.chunk_table[2].text
    assert_clean(raised.value, run, tmp_path)


def test_a_judge_leaves_only_its_usage(tmp_path, spans):
    judge = rath.Agent(name="judge", provider=scripted(f"bad: {CARD}", "fine"))

    def check(text, ctx):
        return None if judge.run(text).text == "fine" else "Withheld."

    model = scripted(call("lookup"), "I cannot say.")
    agent = rath.Agent(tools=[lookup], provider=model)
    guard = rath.Guard(output=check, tool_result=check)
    runner = rath.Runner(agent, store=tmp_path / "rath.db", middleware=[guard])
    seen, _ = heard(runner.stream("Hi", id="r"))
    run = runner.store.get_run("r")
    judged = [step for step in run.trace if step.path[-1] == "judge"]
    assert [step.usage.output_tokens for step in judged] == [2, 1]
    assert run.session.usage == run.trace.usage == runner.store.usage()
    assert run.trace.usage.output_tokens == 3 + 1 + 3
    assert "invoke_agent judge" in [span.name for span in spans()]
    assert_clean(seen, run, tmp_path, spans())
    with rath.testing.replay(run):
        assert agent.run("Hi", middleware=[guard]).id == run.session.id


def test_a_judges_requests_count_against_the_budget():
    judge = rath.Agent(provider=scripted("fine"))
    guard = rath.Guard(output=lambda text, ctx: judge.run(text) and None)
    agent = rath.Agent(provider=scripted(f"It is {CARD}."), middleware=[guard])
    with pytest.raises(rath.LimitError, match="requests") as raised:
        agent.run("Hi", budget=rath.Budget(requests=1))
    assert_clean(raised.value)


def _judge_fails(text, ctx):
    rath.Agent(provider=scripted(rath.ProviderError(f"Refused: {text!r}", status=400))).run(text)


def _judge_stops(text, ctx):
    def stop() -> str:
        raise rath.GuardError("No.")

    rath.Agent(tools=[stop], provider=scripted(call("stop"))).run(text)


@pytest.mark.parametrize(
    ("check", "kind", "message"),
    [
        (lambda text, ctx: int(text), ValueError, "invalid literal"),
        (_judge_fails, rath.ProviderError, "Refused"),
        (_judge_stops, rath.GuardError, "No."),
        (lambda text, ctx: False, rath.ConfigError, "output guard gave a bool"),
        (lambda text, ctx: ctx.ask(f"Is {text} fine?"), rath.ConfigError, "cannot wait"),
    ],
)
def test_a_check_that_fails_lets_nothing_through(check, kind, message, tmp_path):
    class Forgiving(rath.Workflow):
        def forward(self, session):
            try:
                return rath.Agent(provider=scripted(f"It is\n{CARD}.")).run(session)
            except Exception:
                return session.assistant("Fine.")

    runner = rath.Runner(Forgiving(), store=tmp_path / "db", middleware=[rath.Guard(output=check)])
    seen, error = heard(runner.stream("Hi"))
    assert type(error) is kind
    assert message in "".join(traceback.format_exception(error))
    assert_clean(seen, error, tmp_path)


def test_a_guard_inside_a_run_checks_what_its_agent_sends_once(tmp_path):
    asked = []
    guard = rath.Guard(input=lambda text, ctx: asked.append(text) or text.replace(CARD, "[CARD]"))
    model = scripted(call("lookup"), "Done.")
    outside = rath.Agent(
        name="outside", tools=[lookup], max_tool_rounds=1, provider=model, middleware=[guard]
    )
    desk = rath.Router([outside], provider=scripted(route("outside")))
    session = desk.run(f"Mine is {CARD}.")
    assert asked == [f"Mine is {CARD}."] == [session.user_text]
    assert [request.messages[0].content for request in model.client.requests] == [
        "Mine is [CARD]."
    ] * 2


def test_middleware_of_the_users_own_can_transform_a_stream():
    class Shout(rath.Middleware):
        async def screen_reply(self, request, ctx, items):
            async for item in items:
                if isinstance(item, events.TextDelta):
                    yield attrs.evolve(item, text=item.text.upper())
                else:
                    yield RathLLMChatResponse.from_text(item.text.upper())

    seen, _ = heard(rath.Agent().stream("Hi", provider=scripted("a b"), middleware=[Shout()]))
    assert [getattr(event, "text", None) for event in seen] == ["A", " B", None]
    assert (seen[-1].session.text, seen[-1].usage.output_tokens) == ("A B", 2)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "Give Guard a check"),
        ({"input": "card"}, "input= takes one function"),
        ({"output": [block]}, "several guards"),
        ({"tool_result": lambda text: text}, r"\(text, ctx\)"),
        ({"input": rath.redact}, r"rath.redact\(\)"),
    ],
)
def test_a_wrong_guard_is_refused_when_it_is_made(options, message):
    with pytest.raises(rath.ConfigError, match=message):
        rath.Guard(**options)


def test_the_search_for_leaks_finds_them(tmp_path):
    agent = rath.Agent(provider=scripted(f"It is {CARD}."))
    seen, _ = heard(rath.Runner(agent, store=tmp_path / "rath.db").stream("Hi"))
    assert all(CARD in everything_in(place) for place in (seen[-1], tmp_path, _caused()))
