import pytest

import rath
from rath import Agent, events
from rath.testing import call, replay, scripted

ran = []


def stock(item: str) -> rath.ToolResult:
    """How many are left."""
    ran.append(item)
    return rath.ToolResult(3, rath.Artifact("count", {"n": 3}))


def stock_with_size(item: str, size: int = 1) -> int:
    """How many are left."""


def desk(prompt="You count.", tool=stock, description="Stock"):
    clerk = Agent(prompt, name="clerk", tools=[rath.tool(tool, name="stock")])
    return rath.Router([Agent(name="shop", description=description, tools=[clerk])])


@pytest.fixture(params=["run", "file"])
def recorded(request, tmp_path):
    model = scripted("0", call("clerk", input="tea"), call("stock", item="tea"), "3", "Three.")
    with rath.open_store(tmp_path / "rath.db") as store:
        run = rath.Runner(desk(), store=store, provider=model).run("Any tea?")
        (tmp_path / "run.json").write_text(store.export_run(run.id))
    ran.clear()
    with replay(run if request.param == "run" else tmp_path / "run.json"):
        yield run


def test_a_replay_gives_the_same_run_with_no_model_and_no_tool(recorded):
    *seen, done = desk().stream("Any tea?")
    assert done.session == desk().run("Any tea?") == recorded.session and not ran
    assert (done.usage, done.session.usage) == (recorded.trace.usage, recorded.session.usage)
    assert [step.kind for step in done.trace] == [step.kind for step in recorded.trace]
    assert [e.text for e in seen if isinstance(e, events.TextDelta)] == ["3", "Three."]
    assert [e.name for e in seen if isinstance(e, events.ToolCallFinished)] == ["stock", "clerk"]


class Lazy(rath.Workflow):
    def forward(self, session):
        return session


@pytest.mark.parametrize(
    ("changed", "question", "difference"),
    [
        (desk(prompt="You guess."), "Any tea?", "-You count.\n\\+You guess."),
        (desk(tool=stock_with_size), "Any tea?", '\\+ +"size"'),
        (desk(description="Tea"), "Any tea?", "-0: Stock\n\\+0: Tea"),
        (desk(), "Any milk?", "-Any tea\\?\n\\+Any milk"),
        (Lazy(), "Any tea?", "ended without the request"),
    ],
)
def test_a_change_shows_its_difference(recorded, changed, question, difference):
    with pytest.raises(rath.DivergedError, match=difference):
        changed.run(question)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (None, "Cannot read"),
        ("{}", "not an exported run"),
        ('{"format":"rath.run","version":1,"steps":[{}]}', "damaged"),
    ],
)
def test_a_bad_file_is_named(tmp_path, text, message):
    if text:
        (tmp_path / "run.json").write_text(text)
    with pytest.raises(rath.DataError, match=message), replay(tmp_path / "run.json"):
        pass


def test_a_changed_model_is_noticed():
    def agent(model):
        return rath.Agent(name="clerk", provider=model)

    with rath.open_store(":memory:") as store, rath.testing.override(scripted("Hello.")):
        run = rath.Runner(agent("openai/large"), store=store).run("Hi")
    with replay(run):
        assert agent("openai/large").run("Hi").text == agent(None).run("Hi").text == "Hello."
        with pytest.raises(rath.DivergedError, match="'openai/small', and was for 'openai/large'"):
            agent("openai/small").run("Hi")


@pytest.mark.parametrize("from_file", [False, True])
def test_a_later_turn_replays_from_the_input_that_replay_yields(tmp_path, from_file):
    clerk, file = Agent(name="clerk"), tmp_path / "run.json"
    with rath.open_store(":memory:") as store:
        runner = rath.Runner(clerk, store=store, provider=scripted("Three.", "None."))
        _, run = (runner.run(text, conversation="c") for text in ("Any tea?", "And milk?"))
        file.write_text(store.export_run(run.id))
    with replay(file if from_file else run) as input:
        assert clerk.run(input) == run.session
        with pytest.raises(rath.DivergedError, match="later turn of a conversation"):
            clerk.run("And milk?")
