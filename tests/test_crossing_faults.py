"""The smallest runs that show what the random trees have found."""

import operator

import pytest

import rath
from rath.errors import ToolError
from rath.events import FileSearchDone, SearchResult
from rath.llm import Citation, RathLLMChatResponse
from rath.testing import call, scripted
from tests.support.tree_middleware import SECRET, hide


@pytest.fixture
def store():
    with rath.open_store(":memory:") as store:
        yield store


def workflow(forward):
    return type("flow", (rath.Workflow,), {"forward": staticmethod(forward)})()


def report() -> str:
    """A long text."""
    return "Words and words. " * 40


class Seen(rath.Middleware):
    def __init__(self):
        self.requests = []

    async def model(self, request, ctx, call_next):
        self.requests.append(request)
        return await call_next(request)


def searching(**options):
    return rath.Agent(tools=[rath.ToolSearch([report], encoder=None)], **options)


def test_the_result_of_a_found_tool_is_sent_under_the_name_that_the_model_called():
    model, seen = scripted(call("call_tool", name="report"), "Done."), Seen()
    searching().run("Go.", provider=model, middleware=[seen])
    assert seen.requests[1].messages[-1].name == "call_tool"


def test_a_history_with_the_result_of_a_found_tool_can_be_compacted():
    agent = searching(compact=rath.Compact(100, provider=scripted("It was long.")))
    session = agent.run("Go.", provider=scripted(call("call_tool", name="report"), "Done."))
    assert [chunk.kind for chunk in session.chunk_table][-3:] == ["tool", "note", "assistant"]


def block(text, ctx):
    if SECRET in text:
        raise rath.GuardError("No passwords.")


def asking_under(check):
    inner = workflow(lambda session: session.assistant(rath.current_context().ask("What?")))
    return workflow(lambda session: inner.run(session, middleware=[rath.Guard(input=check)]))


def answered(runner, run, answer):
    return runner.resume(run.id, {run.pending[0].id: rath.Answer(answer)})


def test_the_guard_of_an_inner_run_checks_a_stored_answer(store):
    runner = rath.Runner(asking_under(hide), store=store)
    assert answered(runner, runner.run("Go."), f"It is {SECRET}.").session.text == "It is [hidden]."


def test_a_stored_answer_that_an_inner_guard_blocks_is_asked_for_again(store):
    runner = rath.Runner(asking_under(block), store=store)
    with pytest.raises(rath.GuardError):
        answered(runner, runner.run("Go.", id="a"), SECRET)
    run = runner.resume("a")
    assert [question.warning for question in run.pending] == ["No passwords."]
    assert answered(runner, run, "Fine.").session.text == "Fine."


@pytest.mark.parametrize("middleware", [Seen(), rath.Guard(output=hide)])
def test_a_request_that_an_inner_budget_refused_does_not_count_after_a_resume(store, middleware):
    agent = rath.Agent(tools=[report], provider=scripted(call("report"), "Done."))

    def forward(session):
        with pytest.raises(rath.LimitError):
            agent.run(session, budget=rath.Budget(requests=1))
        rath.current_context().ask("Go on?")
        return rath.Agent(provider=scripted("Yes.")).run(session)

    [*_, done] = workflow(forward).stream("Go.", answer=str, middleware=[middleware])
    assert sum(step.detail.get("requests", 0) for step in done.trace) == 2
    agent = rath.Agent(tools=[report], provider=scripted(call("report"), "Done."))
    runner = rath.Runner(workflow(forward), store=store, middleware=[middleware])
    run = runner.run("Go.", budget=rath.Budget(requests=2))
    assert answered(runner, run, "Yes.").session.text == "Yes."


class AsksAfterwards(rath.Middleware):
    async def tool(self, call, ctx, call_next):
        try:
            return await call_next(call)
        finally:
            if not ctx.caller:
                await ctx.aask("Was that right?")


def with_and_without_a_resume(store, tool):
    """Two functions that run an agent whose middleware asks a question after the tool."""

    def agent():
        model = scripted(call(tool.__name__), "Done.")
        return rath.Agent(tools=[tool], provider=model, middleware=[AsksAfterwards()])

    runner = rath.Runner(agent(), store=store)
    yield lambda: agent().run("Go.", answer=str)
    yield lambda: answered(runner, runner.run("Go."), "Yes.").session


def test_the_files_that_a_search_found_are_cited_after_a_resume(store):
    def search(ctx: rath.Context) -> str:
        ctx._emit(FileSearchDone(ctx.call_id, ("tea",), (SearchResult("Tea.", 1.0, "tea.md"),)))
        return "Tea."

    for run in with_and_without_a_resume(store, search):
        assert [each.filename for each in run().chunk_table[2].parts_of(Citation)] == ["tea.md"]


def test_a_failed_call_keeps_the_artifacts_of_its_inner_calls_after_a_resume(store):
    def draw() -> rath.ToolResult:
        return rath.ToolResult("Drawn.", rath.Artifact("plan", "A square."))

    def build(ctx: rath.Context) -> str:
        ctx.call(draw)
        raise LookupError("No bricks.")

    for run in with_and_without_a_resume(store, build):
        assert [artifact.label for artifact in run().artifacts] == ["plan"]


def test_the_failure_of_an_inner_call_that_raises_ends_the_run_after_a_resume(store):
    @rath.tool(on_error="raise")
    def fetch() -> str:
        raise LookupError("No bricks.")

    def build(ctx: rath.Context) -> str:
        return ctx.call(fetch)

    for run in with_and_without_a_resume(store, build):
        with pytest.raises(LookupError, match="No bricks"):
            run()


@pytest.mark.parametrize("checked", ["output", "tool_result"])
def test_a_session_holds_what_a_judge_cost_before_a_resume(store, checked):
    class Asks(AsksAfterwards):
        async def model(self, request, ctx, call_next):
            response = await call_next(request)
            await ctx.aask("Was that right?")
            return response

    async def judge(text, ctx):
        await rath.Agent(provider=scripted("Fine.")).arun(text)

    agent = rath.Agent(tools=[report], provider=scripted(call("report"), "Done."))
    runner = rath.Runner(agent, store=store, middleware=[rath.Guard(**{checked: judge}), Asks()])
    run = runner.run("Go.")
    while run.pending:
        run = answered(runner, run, "Yes.")
    assert any("screen" in step.detail for step in run.trace)
    assert run.session.usage == run.trace.usage


def test_a_long_error_says_that_it_was_cut():
    def build() -> str:
        raise ToolError("x" * 9000)

    session = rath.Agent(tools=[build]).run("Go.", provider=scripted(call("build"), "Sorry."))
    assert session.chunk_table[2].text.endswith('x [Cut: the error has 9,000 characters.]"}')


@pytest.mark.parametrize("checked", ["output", "tool_result"])
def test_an_inner_budget_that_refuses_the_judge_of_an_outer_guard_ends_only_its_run(store, checked):
    async def judge(text, ctx):
        await rath.Agent(provider=scripted("Fine.")).arun(text)

    def forward(session):
        first = "Done." if checked == "output" else call("report")
        agent = rath.Agent(tools=[report], provider=scripted(first))
        with pytest.raises(rath.LimitError) as spent:
            agent.run(session, budget=rath.Budget(requests=1))
        assert "Words" not in repr(list(spent.value.session.chunk_table))
        return session.assistant(rath.current_context().ask("Go on?"))

    guard = rath.Guard(**{checked: judge})
    assert workflow(forward).run("Go.", middleware=[guard], answer=lambda _: "Yes.").text == "Yes."
    runner = rath.Runner(workflow(forward), store=store, middleware=[guard])
    assert answered(runner, runner.run("Go."), "Yes.").status == "done"


@pytest.mark.parametrize("guarded_first", [True, False])
def test_a_merge_has_the_history_once_after_a_guard_has_changed_it_in_one_branch(guarded_first):
    earlier = rath.Agent(provider=scripted("Hello.")).run(f"It is {SECRET}. {report()}")
    earlier = rath.Compact(150).run(earlier.user("And?"), provider=scripted(*[SECRET] * 5))
    guard = rath.Guard(input=hide)
    guarded = rath.Agent(provider=scripted("Left.")).run(earlier, middleware=[guard])
    assert SECRET in earlier.chunk_table[-1].text and SECRET not in guarded.to_json()
    assert guarded.usage == earlier.usage + guarded.chunk_table[-1].usage
    plain = rath.Agent(provider=scripted("Right.")).run(earlier)
    first, second = (guarded, plain) if guarded_first else (plain, guarded)
    merged = first.merge(second)
    assert list(merged.chunk_table) == [*first.chunk_table, second.chunk_table[-1]]
    assert merged.usage == guarded.usage + plain.chunk_table[-1].usage
    assert merged.merge(second, first) == merged


def test_a_resume_does_not_repeat_a_call_whose_error_a_guard_blocked(store):
    charged = []

    def charge() -> None:
        charged.append(1)
        raise LookupError(f"Charged, but there is no receipt for {SECRET}.")

    agent = rath.Agent(tools=[charge], provider=scripted(call("charge"), "Done."))
    runner = rath.Runner(agent, store=store, middleware=[rath.Guard(tool_result=block)])
    with pytest.raises(rath.GuardError):
        runner.run("Go.", id="a")
    assert "withheld" in runner.resume("a").session.chunk_table[2].text
    assert charged == [1]


@pytest.mark.parametrize("in_place", [False, True])
def test_what_inner_middleware_adds_is_checked_before_outer_middleware_has_it(in_place):
    class Adds(rath.Middleware):
        async def model(self, request, ctx, call_next):
            response = await call_next(request)
            return RathLLMChatResponse.from_text(SECRET) if response.text else response

        async def tool(self, call, ctx, call_next):
            value = await call_next(call)
            return operator.iadd(value, [SECRET]) if in_place else [*value, SECRET]

    class Reads(rath.Middleware):
        async def model(self, request, ctx, call_next):
            read.append((response := await call_next(request)).text)
            return response

        async def tool(self, call, ctx, call_next):
            read.append(value := await call_next(call))
            return value

    def check(text, ctx):
        checked.append(text)
        return hide(text, ctx)

    def words() -> list[str]:
        return ["Tea"]

    read, checked = [], []
    agent = rath.Agent(tools=[words], provider=scripted(call("words"), "Done."))
    agent.run("Go.", middleware=[Reads(), Adds(), rath.Guard(output=check, tool_result=check)])
    assert read == ["", ["Tea", "[hidden]"], "[hidden]"]
    assert not any("[hidden]" in text for text in checked), "A judge would be paid twice."


def test_a_request_whose_middleware_then_failed_counts_once_after_a_resume(store):
    class Rejects(rath.Middleware):
        async def model(self, request, ctx, call_next):
            await call_next(request)
            rath.step(report)
            raise LookupError("Not good enough.")

    def forward(session):
        with pytest.raises(LookupError):
            rath.Agent(provider=scripted("No."), middleware=[Rejects()]).run(session)
        rath.current_context().ask("Go on?")
        return rath.Agent(provider=scripted("Yes.")).run(session)

    runner = rath.Runner(workflow(forward), store=store)
    run = runner.run("Go.", budget=rath.Budget(requests=2))
    assert answered(runner, run, "Yes.").session.text == "Yes."
