"""A reply with very many calls: how many run at once, and how many in all."""

import asyncio
import pickle

import pytest

import rath
from rath.testing import call, scripted


class Counter:
    def __init__(self):
        self.now = self.most = 0
        self.finished = []

    def tool(self, name="work", **options):
        async def work(n: int) -> int:
            self.now += 1
            self.most = max(self.most, self.now)
            await asyncio.sleep(0.02)
            self.now -= 1
            self.finished.append(n)
            return n

        return rath.tool(work, name=name, **options)


def calls(count, name="work"):
    return [call(name, n=n) for n in range(count)]


@pytest.mark.parametrize(("options", "most"), [({}, 32), ({"max_parallel_calls": 3}, 3)])
def test_only_so_many_run_at_once_and_results_keep_their_order(options, most):
    counter = Counter()
    agent = rath.Agent(tools=[counter.tool()], **options)
    session = agent.run("Go", provider=scripted(calls(70), "Done."))
    assert counter.most == most
    assert [c.text for c in session.chunk_table if c.kind == "tool"] == list(map(str, range(70)))


def test_granted_calls_are_limited_too_and_do_not_keep_a_resume_from_its_records():
    counter = Counter()
    tools = [counter.tool("pay", approval=True), counter.tool()]
    model = scripted([*calls(6, "pay"), *calls(4)], "Done.")
    with rath.open_store(":memory:") as store:
        runner = rath.Runner(
            rath.Agent(tools=tools, max_parallel_calls=2), store=store, provider=model
        )
        run = runner.run("Go", id="r")
        assert (len(run.pending), len(counter.finished)) == (6, 4)
        assert runner.resume("r", {asked.id: True for asked in run.pending}).status == "done"
    assert counter.most <= 2 and len(counter.finished) == 10


def answer_all(runner, run):
    return runner.resume(run.id, {asked.id: rath.Answer("Yes.") for asked in run.pending})


@pytest.mark.parametrize("limit", [1, 3])
@pytest.mark.parametrize("delegated", [False, True])
def test_resumed_calls_with_steps_inside_wait_their_turn(limit, delegated):
    counter = Counter()

    async def work(input: str) -> None:
        rath.step(str.upper, input)
        await rath.current_context().aask("Go on?")
        await rath.step(counter.tool().fn, int(input))

    class Worker(rath.Workflow):
        async def forward(self, session):
            await work(session.chunk_table[-1].text)
            return session.assistant("Done.")

    tool = Worker().as_tool(name="work", description="Work.") if delegated else work
    model = scripted([call("work", input=str(n)) for n in range(7)], "Done.")
    with rath.open_store(":memory:") as store:
        agent = rath.Agent(tools=[tool], max_parallel_calls=limit, provider=model)
        runner = rath.Runner(agent, store=store)
        assert answer_all(runner, runner.run("Go")).status == "done"
    assert counter.most <= limit
    assert (counter.finished if limit == 1 else sorted(counter.finished)) == [*range(7)]


def test_a_step_that_has_moved_out_of_a_queued_call_is_not_repeated():
    charged, charging = [], 1

    def charge() -> None:
        charged.append(charging)

    def work(n: int, ctx: rath.Context) -> None:
        if n == charging == 1:
            rath.step(charge)
        ctx.ask("Go on?")
        if n == charging == 0:
            rath.step(charge)

    with rath.open_store(":memory:") as store:
        agent = rath.Agent(tools=[work], max_parallel_calls=1, provider=scripted(calls(2), "Done."))
        runner = rath.Runner(agent, store=store)
        run, charging = runner.run("Go"), 0
        with pytest.raises(rath.DivergedError):
            answer_all(runner, run)
    assert charged == [1]


def test_no_queued_call_begins_after_one_has_ended_the_run():
    begun = []

    async def work(n: int) -> None:
        begun.append(n)
        await asyncio.sleep(0)
        raise rath.StopRun("No.")

    with pytest.raises(rath.StopRun):
        rath.Agent(tools=[work], max_parallel_calls=1).run("Go", provider=scripted(calls(5)))
    assert begun == [0]


@pytest.mark.parametrize("limit", [0, 1.5, True, None])
def test_a_bad_limit_is_named(limit):
    with pytest.raises(rath.ConfigError, match="max_parallel_calls"):
        rath.Agent(max_parallel_calls=limit)


@pytest.mark.parametrize("limit", [0, 2, 3, 40])
def test_a_budget_lets_exactly_its_calls_finish(limit):
    counter, model = Counter(), scripted(calls(2), calls(60))
    with pytest.raises(rath.LimitError, match="tool_calls") as caught:
        rath.Agent(tools=[counter.tool()]).run(
            "Go", provider=model, budget=rath.Budget(tool_calls=limit)
        )
    results = [c.text for c in caught.value.session.chunk_table if c.kind == "tool"]
    assert len(counter.finished) == sum(map(str.isdigit, results)) == limit


def test_a_run_that_uses_all_of_its_calls_still_answers():
    agent, budget = rath.Agent(tools=[Counter().tool()]), rath.Budget(tool_calls=2)
    assert agent.run("Go", provider=scripted(calls(2), "Done."), budget=budget).text == "Done."


def test_a_budget_counts_each_call_once_across_attempts():
    counter = Counter()
    agent = rath.Agent(tools=[counter.tool("pay", approval=True), counter.tool()])
    with rath.open_store(":memory:") as store:
        runner = rath.Runner(
            agent, store=store, provider=scripted(calls(2), calls(1, "pay"), calls(5))
        )
        [asked] = runner.run("Go", id="r", budget=rath.Budget(tool_calls=4)).pending
        for _ in range(2):
            with pytest.raises(rath.LimitError):
                runner.resume("r", {asked.id: True})
            assert len(counter.finished) == 4


def test_a_budget_does_not_move_the_steps_inside_a_tool():
    counter = Counter()
    inner = rath.Agent(
        name="inner", description="Pays.", tools=[counter.tool("pay", approval=True)]
    )
    model = scripted(call("inner", input="Pay."), calls(1, "pay"), "Paid.", "Done.")
    with rath.open_store(":memory:") as store:
        runner = rath.Runner(rath.Agent(tools=[inner.as_tool()]), store=store, provider=model)
        [asked] = runner.run("Go", id="r").pending
        run = runner.resume("r", {asked.id: True}, budget=rath.Budget(tool_calls=2))
    assert (run.session.text, counter.finished) == ("Done.", [0])


def test_a_budget_that_release_0_1_0_pickled_has_no_limit_on_calls():
    assert pickle.loads(RELEASED) == rath.Budget(requests=3)


RELEASED = (
    b"ccopy_reg\n_reconstructor\np0\n(crath.session.budget\nBudget\np1\nc__builtin"
    b"__\nobject\np2\nNtp3\nRp4\n(dp5\nVtokens\np6\nNsVcost\np7\nNsVrequests\np8\nI3\nsVs"
    b"econds\np9\nNsb."
)
