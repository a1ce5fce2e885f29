import asyncio
import contextvars
import datetime
import threading
import time
import uuid
from concurrent.futures import ThreadPoolExecutor

import pytest

import rath
from rath import Agent, Budget, Runner, events
from rath.llm import ToolCall
from rath.testing import call, scripted
from tests.support.replies import Hang, reply
from tests.support.stores import create_run, sql

DOWN = rath.ProviderError("down", status=503)
agent = Agent(name="inner")


@pytest.fixture
def store(tmp_path):
    with rath.open_store(tmp_path / "rath.db") as store:
        yield store


@pytest.fixture
def pay():
    @rath.tool(approval=True)
    def pay(amount: int, ctx: rath.Context[None]) -> str:
        pay.calls.append((amount, ctx.idempotency_key))
        return "Paid."

    pay.calls = []
    return pay


def workflow(forward):
    return type("Flow", (rath.Workflow,), {"forward": staticmethod(forward)})()


def grants(run):
    return dict.fromkeys((approval.id for approval in run.pending), True)


def test_a_done_run_is_returned_and_other_input_is_refused(store):
    runner = Runner(agent, store=store, provider=scripted("ok"))
    first = runner.run("hi", id="a", context={"n": 1})
    assert (first.status, first.session.text) == ("done", "ok")
    assert runner.run("hi", id="a").session == runner.resume("a").session == first.session
    assert [type(event) for event in runner.stream("hi", id="a")] == [events.Done]
    for mistake in (
        lambda: runner.run("other", id="a"),
        lambda: runner.run("hi", id="a", context={"n": 2}),
        lambda: Runner(Agent(), store=store).resume("a"),
    ):
        with pytest.raises(rath.ConfigError, match="The run 'a'"):
            mistake()
    with pytest.raises(rath.NotFoundError):
        runner.resume("b")


@pytest.mark.parametrize(
    "failing", [["0", DOWN], ["0", reply("cu", "length")], [DOWN], ["?", "?"]], ids=str
)
def test_resuming_a_failed_run_tries_the_failed_step_again(store, failing):
    runner = Runner(rath.Router([agent]), store=store)
    with pytest.raises(rath.RunError):
        runner.run("hi", id="a", provider=scripted(*failing))
    assert store.get_run("a").status == "failed"
    rest = ["ok"] if failing[0] == "0" else ["0", "ok"]
    run = runner.resume("a", provider=scripted(*rest))
    assert (run.session.text, [step.kind for step in run.trace]) == (
        "ok",
        ["request", "route", "request"],
    )


def test_a_caught_failure_is_raised_again_and_steps_run_once(store):
    class Declined(Exception):
        def __init__(self, *, code):
            super().__init__("no")
            self.code = code

    seen, ran = [], []

    def charge():
        ran.append("charge")
        raise Declined(code=51)

    def now() -> datetime.datetime:
        return datetime.datetime.now()

    async def token():
        return uuid.uuid4().hex

    async def forward(session):
        try:
            await agent.arun(session)
        except rath.ProviderError as error:
            seen.append((str(error), error.status, error.session == session))
        try:
            rath.step(charge)
        except Declined as error:
            seen.append((error.code, rath.step(now), await rath.step(token)))
        return await agent.arun(session)

    runner = Runner(
        workflow(forward), store=store, provider=scripted(DOWN, rath.ProviderError("again"), "ok")
    )
    with pytest.raises(rath.ProviderError, match="again"):
        runner.run("hi", id="a")
    assert runner.resume("a").session.text == "ok"
    assert (seen[:2], ran, seen[0]) == (seen[2:], ["charge"], ("down", 503, True))


@pytest.mark.parametrize("fn", [uuid.uuid4, lambda: (1, 2), object])
def test_a_step_whose_result_would_change_is_refused_in_any_run(fn):
    with pytest.raises(rath.ConfigError, match="annotate"):
        rath.step(fn)


@pytest.mark.parametrize("way", ["gather", "threads", "start", "parallel"])
def test_branches_keep_their_own_results_in_any_order(store, way, pay):
    order = ["a", "b"]
    agents = {name: Agent(name=name, provider=scripted(f"{name}1", f"{name}2")) for name in order}

    def branch(name, session):
        time.sleep(0.03 * order.index(name))
        return agents[name].run(agents[name].run(session))

    async def abranch(name, session):
        await asyncio.sleep(0.03 * order.index(name))
        return await agents[name].arun(await agents[name].arun(session))

    async def forward(session):
        flows = [workflow(lambda s, name=name: branch(name, s)) for name in "ab"]
        flows[0].name = "other"
        if way == "gather":
            ends = await asyncio.gather(*(abranch(name, session) for name in "ab"))
        elif way == "threads":
            with ThreadPoolExecutor(2) as pool:
                jobs = [
                    pool.submit(contextvars.copy_context().run, branch, n, session) for n in "ab"
                ]
                ends = await asyncio.gather(*map(asyncio.wrap_future, jobs))
        elif way == "start":
            ends = [await pending for pending in [flow.start(session) for flow in flows]]
        else:
            ends = [await rath.Parallel(flows).arun(session)]
        return await Agent(tools=[pay]).arun(rath.Session.merge(*ends))

    runner = Runner(workflow(forward), store=store, provider=scripted(call("pay", amount=1), "ok"))
    run = runner.run("hi")
    order.reverse()
    answers = runner.resume(run.id, grants(run)).session.answers
    assert [answer.text for answer in answers] == ["a1", "a2", "b1", "b2", "ok"]


@pytest.mark.parametrize("way", ["gather", "parallel", "start"])
def test_siblings_go_on_while_one_waits(store, way, pay):
    async def late(request):
        await asyncio.sleep(0.05)
        return "slow"

    first = Agent(name="first", tools=[pay], provider=scripted(call("pay", amount=1), "one"))
    slow = Agent(name="slow", provider=scripted(late))
    second = Agent(name="second", tools=[pay], provider=scripted(call("pay", amount=2), "two"))

    async def both(session):
        return await second.arun(await slow.arun(session))

    async def forward(session):
        if way == "parallel":
            return await rath.Parallel([first, workflow(both)]).arun(session)
        if way == "start":
            return rath.Session.merge(
                *[await s for s in [first.start(session), workflow(both).start(session)]]
            )
        return rath.Session.merge(*await asyncio.gather(first.arun(session), both(session)))

    runner = Runner(workflow(forward), store=store)
    run = runner.run("hi")
    one, two = sorted(run.pending, key=lambda approval: approval.arguments["amount"])
    assert runner.resume(run.id, {two.id: True}).pending == (one,) and len(pay.calls) == 1
    assert len(runner.resume(run.id, {one.id: True}).session.answers) == 3


def on_its_own_loop(way, inner):
    """A workflow that runs `inner` on another event loop than the run's."""

    async def started(session):
        return await inner.start(session)

    async def blocks_the_loop(session):
        return inner.run(session)

    async def in_a_thread(session):
        return await asyncio.to_thread(inner.run, session)

    ways = {
        "start": started,
        "stream": lambda session: list(inner.stream(session))[-1].session,
        "run": blocks_the_loop,
        "thread": in_a_thread,
        "asyncio.run": lambda session: asyncio.run(inner.arun(session)),
    }
    return workflow(ways[way])


@pytest.mark.parametrize("way", ["start", "stream", "run", "thread", "asyncio.run"])
def test_a_wait_cuts_off_no_sibling_on_another_loop(store, way, pay):
    looks, looking = [], threading.Event()

    async def look() -> str:
        looks.append("begun")
        looking.set()
        await asyncio.sleep(0.1)
        looks.append("ended")
        return "Seen."

    async def pay_meanwhile(request):
        await asyncio.to_thread(looking.wait, 20)
        return call("pay", amount=1)

    first = Agent(name="first", tools=[pay], provider=scripted(pay_meanwhile, "one"))
    model = scripted(call("look"), call("pay", amount=2), "two")
    second = Agent(name="second", tools=[look, pay], provider=model)

    async def both(session):
        return rath.Session.merge(*await asyncio.gather(first.arun(session), second.arun(session)))

    runner = Runner(on_its_own_loop(way, workflow(both)), store=store)
    run = runner.run("hi")
    assert sorted(approval.arguments["amount"] for approval in run.pending) == [1, 2]
    assert len(runner.resume(run.id, grants(run)).session.answers) == 2
    assert looks == ["begun", "ended"]


@pytest.mark.parametrize("way", ["TaskGroup", "asyncio.run"])
def test_a_tool_that_asyncio_cuts_off_in_a_wait_runs_again_with_the_same_key(store, way, pay):
    keys, looking = [], asyncio.Event()

    async def look(ctx: rath.Context[None]) -> str:
        keys.append(ctx.idempotency_key)
        looking.set()
        await asyncio.sleep(20 if len(keys) == 1 else 0)
        return "Seen."

    async def pay_meanwhile(request):
        await looking.wait()
        return call("pay", amount=1)

    first = Agent(name="first", tools=[pay], provider=scripted(pay_meanwhile, "one"))
    second = Agent(name="second", tools=[look], provider=scripted(call("look"), "two"))

    async def gathered(session):
        return rath.Session.merge(*await asyncio.gather(first.arun(session), second.arun(session)))

    async def grouped(session):
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(each.arun(session)) for each in (first, second)]
        return rath.Session.merge(*(task.result() for task in tasks))

    forward = grouped if way == "TaskGroup" else lambda session: asyncio.run(gathered(session))
    runner = Runner(workflow(forward), store=store)
    run = runner.run("hi")
    assert (run.status, len(run.pending)) == ("waiting", 1)
    assert len(runner.resume(run.id, grants(run)).session.answers) == 2
    assert len(keys) == 2 and len(set(keys)) == 1


def test_two_approvals_inside_as_tool_one_granted_and_one_denied(store, pay):
    outer = Agent(tools=[Agent(name="clerk", tools=[pay]).as_tool()])
    calls = [call("pay", amount=1), call("pay", amount=2)]
    model = scripted(call("clerk", input="Pay both."), calls, "Half.", "Done.")
    runner = Runner(outer, store=store, provider=model)
    *seen, waiting = runner.stream("hi", id="a")
    asked = {
        e.approval.arguments["amount"]: e.approval
        for e in seen
        if isinstance(e, events.ApprovalRequested)
    }
    assert set(waiting.run.pending) == set(asked.values()) and len(asked) == 2
    assert runner.resume("a").status == "waiting" and not pay.calls
    *seen, done = runner.stream_resume("a", {asked[1].id: True, asked[2].id: "Too much."})
    assert [amount for amount, _ in pay.calls] == [1]
    assert "Too much." in model.client.requests[2].messages[-1].content
    assert "".join(e.text for e in seen if isinstance(e, events.TextDelta)) == "Half.Done."
    assert done.usage == done.session.usage


def test_three_rounds_with_one_call_id_need_three_approvals(store, pay):
    same = ToolCall("call_0", "pay", '{"amount": 1}')
    runner = Runner(Agent(tools=[pay]), store=store, provider=scripted(same, same, same, "ok"))
    run, ids = runner.run("hi"), set()
    while run.status == "waiting":
        ids |= grants(run).keys()
        run = runner.resume(run.id, grants(run))
    assert len(ids) == len(set(pay.calls)) == len(pay.calls) == 3


def test_a_tool_that_was_cut_off_needs_approval_again_and_keeps_its_key(store):
    hang, keys = Hang(), []

    @rath.tool(approval=True)
    async def pay(ctx: rath.Context[None]) -> None:
        keys.append(ctx.idempotency_key)
        if len(keys) == 1:
            await hang()

    async def cut_off():
        task = asyncio.create_task(runner.aresume("a", grants(first)))
        await hang.until_asked()
        task.cancel()
        await asyncio.wait([task])

    runner = Runner(Agent(tools=[pay]), store=store, provider=scripted(call("pay"), "ok"))
    first = runner.run("hi", id="a")
    asyncio.run(cut_off())
    assert store.get_run("a").status == "running"
    again = runner.resume("a", grants(first))
    assert again.status == "waiting" and grants(again) != grants(first)
    assert runner.resume("a", grants(again)).status == "done" and keys == [keys[0]] * 2


def test_a_double_click_repeats_nothing(store, pay):
    runner = Runner(Agent(tools=[pay]), store=store, provider=scripted(call("pay", amount=1), "ok"))
    run = runner.run("hi")
    with ThreadPoolExecutor(4) as pool:
        ends = list(pool.map(lambda _: runner.resume(run.id, grants(run)), range(4)))
    assert [end.session.text for end in ends] == ["ok"] * 4 and len(pay.calls) == 1


def test_cancel_stops_a_live_attempt_for_good(store):
    hang = Hang()
    runner = Runner(agent, store=store, provider=scripted(hang), lease_seconds=0.3)
    with ThreadPoolExecutor(1) as pool:
        live = pool.submit(runner.run, "hi", id="a")
        assert hang.asked.wait(20)
        assert runner.cancel("a").status == live.result().status == "cancelled"
    assert hang.cancelled.is_set() and runner.resume("a").status == "cancelled"
    with pytest.raises(rath.RunError, match="cancelled"):
        list(runner.stream_resume("a"))


@pytest.mark.parametrize(
    ("changed", "message"),
    [
        (lambda s: Agent(name="renamed").run(s), "'flow/renamed' stands where.*'flow/inner'"),
        (lambda s: agent.run(s.user("more")), r"(?s)another input.*-hi.*\+more"),
        (lambda s: rath.step(str), "step 'str' stands where"),
    ],
)
def test_other_steps_diverge_even_if_caught_but_an_edited_prompt_does_not(
    store, pay, changed, message
):
    def runner(first):
        def forward(session):
            try:
                first(session)
            except rath.DivergedError:
                return session
            return Agent(tools=[pay]).run(session)

        return Runner(workflow(forward), store=store, provider=model)

    model = scripted("a", call("pay", amount=1), "ok")
    run = runner(agent.run).run("hi")
    with pytest.raises(rath.DivergedError, match=message):
        runner(changed).resume(run.id, grants(run))
    assert runner(Agent("New prompt.", name="inner").run).resume(run.id).session.text == "ok"


def test_a_recorded_route_survives_a_reordered_menu(store, pay):
    clerk, model = Agent(name="clerk", tools=[pay]), scripted("0", call("pay", amount=1), "ok")
    run = Runner(rath.Router([clerk, agent]), store=store, provider=model).run("hi")
    run = Runner(rath.Router([agent, clerk]), store=store, provider=model).resume(
        run.id, grants(run)
    )
    assert run.session.answers[0].author == "clerk"


def test_the_context_and_the_budget_are_stored(store, pay):
    made = []
    model = scripted(call("pay", amount=1), call("nothing"), "ok")
    runner = Runner(Agent(tools=[pay]), store=store, provider=model, make_deps=made.append)
    run = runner.run("hi", context={"user": 7}, budget=Budget(requests=2))
    with pytest.raises(rath.LimitError):
        runner.resume(run.id, grants(run))
    assert runner.resume(run.id, budget=Budget(requests=3)).session.text == "ok"
    assert made == [{"user": 7}] * 3


def test_a_resume_that_forgets_deps_is_refused_before_its_verdict_is_stored(store, pay):
    runner = Runner(Agent(tools=[pay]), store=store, provider=scripted(call("pay", amount=1), "ok"))
    run = runner.run("hi", id="a", deps="shop")
    for forgetful in (lambda: runner.resume("a", grants(run)), lambda: runner.run("hi", id="a")):
        with pytest.raises(rath.ConfigError, match="began with deps"):
            forgetful()
    assert (store.get_run("a"), pay.calls) == (run, [])
    assert runner.resume("a", grants(run), deps="shop").status == "done"
    assert runner.resume("a").status == "done"


def test_the_returned_run_is_the_stored_one_but_its_history_is_not_read_back(store, tmp_path):
    def unreadable(request):
        sql(f"sqlite:///{tmp_path}/rath.db", "DELETE FROM rath_contents WHERE body LIKE '%early%'")
        return "ok"

    asked = rath.Session().user("early").user("late")
    for flow in (agent, workflow(lambda session: agent.run("unrelated"))):
        run = Runner(flow, store=store).run(asked, provider=scripted("ok"))
        stored = store.get_run(run.id)
        assert (run, run.input.to_json(), run.session.to_json()) == (
            (stored, stored.input.to_json(), stored.session.to_json())
        )
    assert Runner(agent, store=store).run(asked, provider=scripted(unreadable)).input == asked


def test_a_waiting_caller_does_not_take_up_a_later_run_with_the_same_id(store, monkeypatch):
    def replace(*args, **options):
        monkeypatch.undo()
        store.delete_run("a")
        create_run(store, "a", agent.name, rath.Session().user("other"), None, None, None)
        return store._runs.claim(*args, **options)

    create_run(store, "a", agent.name, rath.Session().user("hi"), None, None, None)
    monkeypatch.setattr(store._runs, "claim", replace)
    with pytest.raises(rath.NotFoundError, match="another has its id"):
        Runner(agent, store=store, provider=scripted("ok")).run("hi", id="a")


@pytest.mark.parametrize("seconds", [0, float("inf"), float("nan"), "10"])
def test_a_lease_that_would_never_hold_or_never_lapse_is_refused(store, seconds):
    with pytest.raises(rath.ConfigError, match="lease_seconds"):
        Runner(agent, store=store, lease_seconds=seconds)


@pytest.mark.parametrize("context", [Budget(), {"key": b"x"}, float("nan")])
def test_a_context_that_is_not_plain_json_is_refused_and_not_stored(store, context):
    with pytest.raises(rath.ConfigError, match="Pass objects as deps="):
        Runner(agent, store=store).run("hi", context=context)
    assert not store.list_runs()


def test_an_attempt_that_ends_sooner_keeps_the_longer_session(store):
    class Twice(rath.Workflow):
        broken = False

        def forward(self, session):
            session = agent.run(session)
            if self.broken:
                error = rath.RunError("Broken.")
                error.session = session
                raise error
            return agent.run(agent.run(session))

    model = scripted("One.", "Two.", rath.ProviderError("Down."), "Three.")
    runner = Runner(twice := Twice(), store=store, provider=model)
    for twice.broken in False, True:
        with pytest.raises(rath.RathError, match="Broken" if twice.broken else "Down"):
            runner.run("hi", id="a")
        assert [chunk.text for chunk in store.get_run("a").session.chunk_table] == [
            "hi",
            "One.",
            "Two.",
        ]
    twice.broken = False
    assert runner.resume("a").session.chunk_table[-1].text == "Three."


def test_a_conversation_takes_an_outside_history_but_not_its_own_again(store):
    runner = Runner(agent, store=store, provider=scripted("Two.", "Three."))
    outside = agent.run("1", provider=scripted("One."))
    first = runner.run(outside.user("2"), conversation="c")
    latest = runner.run("3", conversation="c")
    for earlier in (first, latest):
        with pytest.raises(rath.ConfigError, match="pass only the new message"):
            runner.run(earlier.session.user("4"), conversation="c")
    assert store.conversation("c") == latest.session and len(store.list_turns("c")) == 2


numbers = Agent(name="numbers", output=list[int])


@pytest.mark.parametrize(
    ("desk", "routes"),
    [
        (numbers, []),
        (rath.Router([agent, numbers]), ["1"]),
        (rath.Router([agent], default=numbers), ["-1"]),
        (rath.Router([rath.Router([agent, numbers], name="deep")]), ["0", "1"]),
    ],
)
def test_a_routed_answer_has_its_type_also_when_the_run_was_done_already(store, desk, routes):
    runner = Runner(desk, store=store, provider=scripted(*routes, "[1, 2]"))
    assert [runner.run("Count.", id="a").session.output for _ in range(2)] == [[1, 2]] * 2


def test_a_forward_passes_on_the_type_of_its_answer_in_the_attempt_that_finishes(store):
    class Count(rath.Workflow):
        def forward(self, session):
            return numbers.run(session)

    runner = Runner(Count(), store=store, provider=scripted("[1, 2]"))
    assert runner.run("Count.", id="a").session.output == [1, 2]
    with pytest.raises(rath.ConfigError, match=r"session\.parse"):
        _ = runner.resume("a").session.output
