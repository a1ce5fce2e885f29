import asyncio
import json
import pickle

import pytest

import rath
from rath import Agent, Artifact, Parallel, Provider, Session, ToolResult, Usage, events
from rath.llm import ToolCall
from rath.testing import call, override, scripted
from tests.support.chat_server import ChatServer
from tests.support.replies import Hang, reply

writer, editor = Agent("Write.", name="writer"), Agent("Edit.", name="editor")


class Review(rath.Workflow):
    """Writes and edits.

    More words.
    """

    def forward(self, session):
        return editor.run(writer.start(session))


class AsyncReview(rath.Workflow):
    name = "review"

    async def forward(self, session):
        return await editor.arun(await writer.start(session))


async def read(stream):
    return [event async for event in stream]


WAYS = {
    "run": lambda w, *a, **k: w.run(*a, **k),
    "arun": lambda w, *a, **k: asyncio.run(w.arun(*a, **k)),
    "start": lambda w, *a, **k: w.start(*a, **k).synchronize(),
    "for": lambda w, *a, **k: list(w.stream(*a, **k))[-1].session,
    "async for": lambda w, *a, **k: asyncio.run(read(w.stream(*a, **k)))[-1].session,
}


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("workflow", [Review(), AsyncReview()])
def test_every_way_to_run_gives_the_same_session_or_error(workflow, way):
    model = scripted("draft", "final", "again", rath.ProviderError("down", status=500))
    session = WAYS[way](workflow, "hi", provider=model)
    assert [(a.author, a.text) for a in session.answers] == [
        ("writer", "draft"),
        ("editor", "final"),
    ]
    with pytest.raises(rath.ProviderError) as caught:
        WAYS[way](workflow, session.user("more"))
    assert (caught.value.session.text, caught.value.session.provider) == ("again", model)
    assert [step.error for step in caught.value.trace] == [None, "ProviderError: down"]
    copied = pickle.loads(pickle.dumps(caught.value))
    assert (str(copied), copied.status, copied.session) == ("down", 500, caught.value.session)


@pytest.fixture(params=["scripted", "openai", "hosted_vllm"])
def model_of(request):
    servers = []

    def make(*replies):
        if request.param == "scripted":
            return scripted(*replies)
        servers.append(ChatServer(*replies).__enter__())
        return Provider(f"{request.param}/m", base_url=servers[-1].url)

    yield make
    for server in servers:
        server.__exit__(None, None, None)


@pytest.mark.parametrize("way", ["run", "async for"])
def test_one_agent_gives_one_session_on_every_client(model_of, way):
    def balance(kind: str, ctx: rath.Context[dict]) -> int:
        return ctx.deps[kind]

    desk = rath.Router([editor, Agent(name="leave", tools=[balance])])
    calls = [ToolCall("a", "balance", '{"kind":"sick"}'), ToolCall("b", "balance", "{}")]

    def converse(model):
        first = WAYS[way](desk, "Days?", provider=model, deps={"sick": 5})
        return WAYS[way](desk, first.user("Shorter."))

    replies = ("1", calls, "5 days are left.", "0", "5.")
    session = converse(model_of(*replies))
    assert session == converse(scripted(*replies))
    assert (session.text, session.chunk_table[3].text) == ("5.", "5")


def test_a_workflow_is_named_and_described_by_its_class():
    assert (Review().name, Review().description) == ("review", "Writes and edits.")
    assert (Agent().name, Agent().description) == ("agent", "")


def test_providers_rank_as_documented():
    bound = Session.from_user_message("hi").to(scripted("session"))
    own = Agent(provider=scripted("own"))
    with override(scripted("override")):
        overridden = own.run(bound)
    assert (overridden.text, overridden.provider) == ("override", bound.provider)
    run = scripted("run")
    assert own.run(bound, provider=run).text == "own"
    assert (result := writer.run(bound, provider=run)).text == "run" and result.provider is run
    assert writer.run(bound).text == "session"
    with pytest.raises(rath.ConfigError, match="RATH_MODEL"):
        writer.run("hi")


def test_settings_alone_lie_over_the_next_provider():
    model = scripted("ok")
    bound = Session.from_user_message("hi").to(model)
    agent = Agent(provider=Provider(temperature=0, extra={"a": 1}))
    agent.run(bound, provider=Provider(temperature=1, seed=7, extra={"b": 2}))
    used = model.client.requests[0].provider
    assert (used.temperature, used.seed, used.extra) == (0, 7, {"a": 1, "b": 2})


def test_instructions_may_be_a_function_of_the_context():
    model = scripted("ok")
    session = Agent(lambda ctx: f"Serve {ctx.deps}.").run("hi", provider=model, deps="table 4")
    assert model.client.requests[0].messages[0].content == "Serve table 4."
    assert "Serve" not in session.to_json()


def test_events_carry_their_path_and_done_has_this_run_alone():
    model = scripted("earlier", "a", reply("b"))
    *deltas, done = Review().stream(writer.run("hi", provider=model).user("more"))
    assert [(e.text, e.path) for e in deltas] == [
        ("a", ("review", "writer")),
        ("b", ("review", "editor")),
    ]
    assert len({event.scope_id for event in (*deltas, done)}) == 3
    assert done.usage + done.session.chunk_table[1].usage == done.session.usage
    assert (done.path, done.response_id) == (("review",), "resp_1")
    assert [step["kind"] for step in json.loads(done.trace.to_json())] == ["request", "request"]


def test_failed_is_last_and_reading_on_raises():
    stream = writer.stream("hi", provider=scripted(rath.ProviderError("down")))
    failed = next(stream)
    with pytest.raises(rath.ProviderError) as caught:
        next(stream)
    assert failed.error is caught.value


def test_as_tool_runs_fresh_and_its_usage_and_artifacts_join_the_callers():
    def draw() -> ToolResult:
        return ToolResult("drawn", artifact=Artifact("plot", b"\0"))

    artist = Agent(name="the artist", tools=[draw])
    model = scripted(
        call("the_artist", input="a cat"), call("draw"), reply("A cat."), reply("Here.")
    )
    *seen, done = Agent(tools=[artist]).stream(Session.from_user_message("hi").to(model))
    assert [m.content for m in model.client.requests[1].messages] == ["a cat"]
    assert done.session.chunk_table[2].text == "A cat."
    assert done.session.usage == done.usage == Usage(1 + 2 + 3 + 3, 1 + 1 + 2 + 2)
    assert done.session.artifacts == (seen[-1].artifact,) == (Artifact("plot", b"\0"),)
    assert [type(event) for event in seen].count(events.ArtifactProduced) == 1
    assert [step.kind for step in done.trace].count("artifact") == 1


def test_a_failure_inside_as_tool_goes_back_to_the_model():
    model = scripted(call("writer", input="x"), reply("Par", "length"), "Sorry.")
    session = Agent(tools=[writer.as_tool()]).run("hi", provider=model)
    assert "IncompleteError" in session.chunk_table[2].text
    assert session.chunk_table[2].usage == Usage(3, 2)


def test_parallel_merges_in_the_order_given_with_distinct_call_ids():
    async def wait() -> None:
        await asyncio.sleep(0.02)

    def branch(name, tool):
        return Agent(name=name, tools=[wait], provider=scripted(ToolCall("call_0", tool), name))

    session = Parallel([branch("slow", "wait"), branch("fast", "none")]).run("hi")
    assert [answer.text for answer in session.answers] == ["slow", "fast"]
    assert len({c.id for chunk in session.chunk_table for c in chunk.tool_calls}) == 2


def test_a_failed_branch_cancels_the_others_and_keeps_their_work():
    hang = Hang()

    async def fail(request):
        await hang.until_asked()
        return rath.ProviderError("down")

    replies = {"done": "Finished.", "stuck": hang, "broken": fail}
    with pytest.raises(rath.ProviderError) as caught:
        Parallel([Agent(name=n, provider=scripted(r)) for n, r in replies.items()]).run("hi")
    assert caught.value.session.text == "Finished." and hang.cancelled.is_set()


def test_start_returns_at_once_and_every_read_of_a_failure_raises():
    hang = Hang()
    session = writer.start("hi", provider=scripted(hang))
    assert hang.asked.wait(20) and session._pending is not None and "pending" in repr(session)
    session.cancel()
    for reading in (lambda s: s.text, hash, lambda s: s.provider, pickle.dumps, editor.run):
        with pytest.raises(rath.RunError, match="cancelled"):
            reading(session)


def test_a_cancel_before_the_run_has_begun_reads_the_same():
    for _ in range(20):
        session = writer.start("hi", provider=scripted(Hang()))
        session.cancel()
        with pytest.raises(rath.RunError, match="cancelled"):
            session.synchronize()


def test_a_pending_session_becomes_its_result():
    session = writer.start("hi", provider=scripted("ok"))
    assert session.synchronize() is session and session._pending is None
    assert session == writer.run("hi", provider=scripted("ok"))


class Forgetful(rath.Workflow):
    def forward(self, session):
        return session.text


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: Forgetful().run("hi"), "must return a Session, not str.*session.assistant"),
        (lambda: type("W", (rath.Workflow,), {"forward": lambda s, t, ctx: t}), "current_context"),
        (rath.current_context, "only inside a run"),
        (lambda: rath.Router([writer], classifier="routes.npz"), "Classifier.load"),
        (lambda: Session().assistant(None), "strings"),
        (lambda: rath.Workflow().run("hi"), "needs a method forward"),
        (lambda: writer.run([{"role": "user"}]), "from_messages"),
        (lambda: writer.run("hi", model="gpt"), "no option 'model'.*provider"),
        (lambda: writer.run("hi", provider=3), "rath.Provider"),
        (lambda: Parallel([Agent(), Agent()]), "named 'agent'.*name="),
        (lambda: Parallel([Review]), r"Workflow objects, such as Review\(\)"),
        (lambda: Parallel([]), "at least one"),
        (lambda: Agent(None), "instructions"),
        (lambda: Agent(name=""), "name"),
        (lambda: Agent(max_tool_rounds=-1), "max_tool_rounds"),
    ],
)
def test_a_mistake_says_what_to_do(mistake, message):
    with pytest.raises(rath.ConfigError, match=message):
        mistake()


def test_a_forward_reads_deps_and_the_question_and_answers_without_a_model():
    class Echo(rath.Workflow):
        def forward(self, session):
            text = f"{rath.current_context().deps}: {session.user_text}"
            return session.assistant(text, author=self.name)

    desk = rath.Router([rath.Router([writer, Echo()], name="inner")])
    first = desk.run("One", deps="A", provider=scripted("0", "1", "0", "0", "Done."))
    assert (first.text, first.answers[0].author) == ("A: One", "echo")
    assert (first.routes, desk.run(first.user("Two")).routes) == (
        ("inner", "echo"),
        ("inner", "writer"),
    )
    assert (Session().user_text, first.user("Two").routes) == ("", ())


def test_endless_nesting_is_refused():
    class Endless(rath.Workflow):
        async def forward(self, session):
            return await self.arun(session)

    with pytest.raises(rath.LimitError, match="nested"):
        Endless().run("hi")


def test_workflows_nest_as_tools_up_to_the_limit():
    agent = Agent(provider=scripted("The bottom."))
    for _ in range(99):
        model = scripted(call("agent", input="Down."), lambda asked: asked.messages[-1].content)
        agent = Agent(tools=[agent], provider=model)
    assert agent.run("Down.").text == "The bottom."


def test_an_error_from_forgotten_deps_says_so_once():
    greeter = rath.Agent(lambda ctx: f"Greet {ctx.deps.name}.", provider=scripted())

    class Reader(rath.Workflow):
        def forward(self, session):
            return session.assistant(rath.current_context().deps["name"])

    class Outer(rath.Workflow):
        def forward(self, session):
            rath.current_context()
            return greeter.run(session)

    router = rath.Router([greeter], instructions=lambda ctx: ctx.deps.rules, provider=scripted())
    for workflow in greeter, Reader(), Outer(), router:
        with pytest.raises((AttributeError, TypeError)) as error:
            workflow.run("Hi")
        [note] = error.value.__notes__
        assert "Pass deps=" in note


def test_another_error_about_none_does_not_blame_deps():
    class Unrelated(rath.Workflow):
        def forward(self, session):
            return None.text

    greeter = rath.Agent(lambda ctx: ctx.deps["user"].name)
    for workflow, deps in (Unrelated(), None), (greeter, {"user": None}):
        with pytest.raises(AttributeError, match="NoneType") as error:
            workflow.run("Hi", deps=deps)
        assert not hasattr(error.value, "__notes__")
