import asyncio
import json
import socket
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

import rath
from rath.serve import Caller, create_app
from rath.testing import call, override, scripted
from tests.support.served_runs import Runs, refund, refund_desk, served
from tests.support.serving import serving, until
from tests.support.shop import Shout


def desk(*replies):
    return rath.Agent(name="desk", provider=scripted(*replies))


def test_starting_is_idempotent_by_id_and_other_input_is_a_conflict():
    with served(desk("Hello there."), rath.Agent(name="other")) as runs:
        with ThreadPoolExecutor(6) as pool:
            statuses = set(pool.map(lambda _: runs.start("a").status_code, range(6)))
        assert 201 in statuses and statuses <= {200, 201}
        run = runs.when("a", "done")
        assert (run["id"], run["text"], run["usage"]["output_tokens"]) == ("a", "Hello there.", 2)
        again = runs.start("a", [{"role": "user", "content": "Go."}])
        assert (again.status_code, again.json()) == (200, run)
        assert runs.start("a", "Else.").status_code == 409
        assert runs.start("a", workflow="other").status_code == 409
        assert runs.post("/runs/a/cancel").json()["status"] == "done"


def test_a_run_continues_the_session_of_one_that_is_done():
    echo = desk("One.", lambda request: " ".join(m.content for m in request.messages))
    with served(echo) as runs:
        first = runs.start(None, "First.").json()["id"]
        runs.when(first, "done")
        runs.start("b", "Second.", continues=first)
        assert runs.when("b", "done")["text"] == "First. One. Second."


def test_the_runs_of_a_conversation_are_its_turns_in_the_store():
    def echo(request):
        return "+".join(m.content for m in request.messages if m.role == "user")

    agent = rath.Agent(
        name="desk",
        tools=[refund],
        provider=scripted(echo, call("refund", amount=500), echo, echo, echo),
    )
    with rath.open_store(":memory:") as store, served(agent, store=store) as runs:
        assert runs.start("a", "one", conversation="c").json()["conversation"] == "c"
        runs.when("a", "done")
        runs.start("b", "pay 500", conversation="c")
        runs.when("b", "waiting")
        busy = runs.start("x", "hi", conversation="c")
        assert (busy.status_code, busy.json()["error"]["code"]) == (409, "conversation_busy")
        assert runs.start("b", "pay 500", conversation="c").status_code == 200
        assert runs.start("b", "pay 500", conversation="d").status_code == 409
        runs.post("/runs/b/cancel")
        with Runs(runs.base_url, "bob") as bob:
            bob.start("a", "his", conversation="c")
            assert bob.when("a", "done")["text"] == "his"
        assert runs.start("y", "two", continues="a", conversation="d").status_code == 400
        runs.start("y", "two", continues="a")
        assert runs.when("y", "done")["text"] == "one+two"
        runs.start("z", "three", conversation="c")
        assert runs.when("z", "done")["text"] == "one+two+three"
        assert store.conversation("c", owner="ann").text == "one+two+three"
        assert [t.parent for t in store.list_turns("c", owner="ann")] == [
            None,
            "ann/a",
            "ann/a",
            "ann/y",
        ]


def test_a_list_comes_in_pages_and_by_status():
    with served(desk(*["Yes."] * 4, ValueError())) as runs:
        for id, status in zip("abcde", ["done"] * 4 + ["failed"], strict=True):
            runs.start(id)
            runs.when(id, status)
        first = runs.get("/runs?limit=3").json()
        rest = runs.get("/runs", params={"limit": 3, "after": first["next"]}).json()
        assert [run["id"] for run in first["data"] + rest["data"]] == list("edcba")
        assert rest["next"] is None
        assert [run["id"] for run in runs.get("/runs?status=failed").json()["data"]] == ["e"]


@pytest.mark.parametrize(("verdict", "said"), [(True, "Paid 250 to ann."), ("Too much.",) * 2])
def test_a_verdict_takes_a_waiting_run_on_with_its_stored_context(verdict, said):
    with served(refund_desk(), make_deps=lambda context: context["user"]) as runs:
        runs.start("a")
        [asked] = runs.when("a", "waiting")["pending"]
        assert (asked["name"], asked["arguments"]) == ("refund", {"amount": 250})
        assert runs.start("b", continues="a").status_code == 409
        assert runs.decide("a", {"unknown": True}).status_code == 409
        assert runs.decide("a", {asked["id"]: verdict}).json()["status"] != "waiting"
        assert said in runs.when("a", "done")["text"]
        assert runs.decide("a", {asked["id"]: verdict}).status_code == 200
        assert runs.decide("a", {asked["id"]: verdict is not True}).status_code == 409


def test_an_owner_decides_no_approval_unless_identify_allows_it():
    assert not Caller("ann").can_approve
    with served(refund_desk()) as staff, Runs(staff.base_url) as ann:
        ann.headers["x-customer"] = "yes"
        ann.start("a")
        waiting = ann.when("a", "waiting")
        verdicts = {waiting["pending"][0]["id"]: True}
        refused = ann.decide("a", verdicts)
        assert (refused.status_code, refused.json()["error"]["code"]) == (
            403,
            "approval_not_allowed",
        )
        assert ann.post("/runs/a/resume").json() == waiting
        staff.decide("a", verdicts)
        assert "Paid" in ann.when("a", "done")["text"]


def test_with_no_identify_nobody_approves_by_default():
    app = create_app(refund_desk(), store=":memory:")
    with serving(app) as url, Runs(url) as runs:
        runs.start("a")
        [asked] = runs.when("a", "waiting")["pending"]
        refused = runs.decide("a", {asked["id"]: True})
        assert refused.status_code == 403 and "--can-approve" in refused.text
        assert runs.get("/runs/a").json()["pending"] == [asked]
    with pytest.raises(rath.ConfigError, match="identify"):
        create_app(refund_desk(), identify=lambda request: None, can_approve=True)


def test_no_more_bodies_are_read_at_once_than_there_are_slots():
    app = create_app(
        rath.Agent(name="desk"), provider=scripted("Hi."), store=":memory:", max_runs=2
    )
    service = app.state._service
    with serving(app) as url, Runs(url) as runs:
        address = ("127.0.0.1", runs.base_url.port)
        with socket.create_connection(address) as one, socket.create_connection(address) as two:
            for slow in (one, two):
                slow.sendall(
                    b"POST /runs HTTP/1.1\r\nhost: localhost\r\ncontent-length: 9\r\n\r\n{"
                )
            until(lambda: service.bodies == 2)
            assert runs.start("a").status_code == 429
        until(lambda: service.bodies == 0)
        assert runs.start("a").status_code == 201


def test_with_can_approve_the_caller_approves_and_an_override_reaches_the_run():
    desk = rath.Agent(name="desk", tools=[refund])
    app = create_app(desk, provider=scripted(), store=":memory:", can_approve=True)

    async def drive():
        http = httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://localhost")
        async with app.router.lifespan_context(app), http:
            await http.post("/runs", json={"workflow": "desk", "input": "Go.", "id": "a"})
            while (run := (await http.get("/runs/a")).json())["status"] == "running":
                await asyncio.sleep(0.01)
            await http.post("/runs/a/approvals", json={"verdicts": {run["pending"][0]["id"]: True}})
            return (await http.get("/runs/a/events")).text

    with override(scripted(call("refund", amount=1), "Overridden.")):
        assert "Overridden." in asyncio.run(drive())


def test_a_cancelled_run_cannot_be_approved_or_resumed():
    with served(refund_desk()) as runs:
        runs.start("a")
        [asked] = runs.when("a", "waiting")["pending"]
        assert runs.post("/runs/a/cancel").json()["status"] == "cancelled"
        assert runs.decide("a", {asked["id"]: True}).status_code == 409
        assert runs.post("/runs/a/resume").status_code == 409
        assert runs.events("a")[-1]["event"] == "cancelled"


def test_a_failure_shows_no_internal_text_and_only_resume_tries_it_again(caplog):
    with served(desk(rath.ProviderError("private-error"), "Fine.")) as runs:
        runs.start("a")
        run = runs.when("a", "failed")
        assert (run["error"]["code"], run["text"]) == ("provider_error", None)
        assert runs.start("a").json() == run
        assert [event["event"] for event in runs.events("a")] == ["failed"]
        assert "private" not in json.dumps([run, runs.get("/runs").json(), runs.events("a")])
        assert runs.post("/runs/a/resume").json()["status"] != "failed"
        assert runs.events("a")[-1]["data"]["text"] == "Fine."
    assert "private-error" in caplog.text


def test_the_servers_budget_holds_for_durable_runs():
    with served(desk("One two three."), budget=rath.Budget(seconds=1e-9)) as runs:
        runs.start("a")
        assert runs.when("a", "failed")["error"]["code"] == "run_limit_reached"


@pytest.mark.parametrize("names", [("ann", "bob"), ("x" * 300 + "a", "x" * 300 + "b")])
def test_to_another_owner_a_run_does_not_exist(names):
    def answers(client):
        responses = [
            client.get("/runs/a"),
            client.get("/runs/a/events"),
            client.post("/runs/a/cancel"),
            client.post("/runs/a/resume"),
            client.decide("a", {"any": True}),
            client.start("b", continues="a"),
            client.get("/runs"),
        ]
        return [(response.status_code, response.text) for response in responses]

    with (
        served(refund_desk()) as runs,
        Runs(runs.base_url, names[0]) as ann,
        Runs(runs.base_url, names[1]) as bob,
    ):
        before = answers(bob)
        assert [status for status, _ in before] == [404] * 6 + [200]
        ann.start("a")
        hers = ann.when("a", "waiting")
        assert answers(bob) == before
        assert bob.start("a", "His own.").status_code == 201
        assert bob.decide("a", {hers["pending"][0]["id"]: True}).status_code == 409
        bob.post("/runs/a/cancel")
        assert ann.get("/runs/a").json() == hers
        assert runs.get("/runs", headers={"x-user": ""}).status_code == 401


@pytest.mark.parametrize("owner", [None, "ann"])
def test_a_programs_own_run_is_not_shown(owner):
    with rath.open_store(":memory:") as store, served(desk(), store=store) as runs:
        rath.Runner(desk("Mine."), store=store).run("Go.", id="ann/a", owner=owner)
        assert runs.get("/runs/a").status_code == 404
        assert runs.get("/runs").json()["data"] == []
        assert runs.start("a").status_code == 409


def test_bad_input_is_refused_by_name():
    bad = {
        "workflow": [None, 7, ["desk"]],
        "id": ["", "a/b", "..", "x" * 101, 7, "a\n", "\ud800"],
        "continues": [7, ""],
        "conversation": [7, "", "ui/a"],
        "input": [None, " ", [], [7], {}, [{}], [{"role": "user", "content": 7}], [{"role": []}]],
        "context": [{}],
    }
    with served(refund_desk()) as runs:
        for param, value in [(name, each) for name in bad for each in bad[name]]:
            body = json.dumps({"workflow": "desk", "input": "Go.", param: value})
            response = runs.post("/runs", content=body)
            assert (response.status_code, response.json()["error"]["param"]) == (400, param), value
        assert runs.start("a", workflow="unknown").status_code == 404
        for query in "limit=0", "limit=201", "limit=²", "after=x", "status=x", "owner=bob":
            assert runs.get(f"/runs?{query}").json()["error"]["param"] == query.split("=")[0]
        assert runs.get("/runs").json()["data"] == []
        odd = json.dumps({"workflow": "desk", "id": "a", "input": "\0\ud800"})
        assert runs.post("/runs", content=odd).status_code == 201
        runs.when("a", "waiting")
        for verdicts in None, {}, [], {"a": 1}, {"a": None}, {"a": "true"}:
            assert runs.decide("a", verdicts).status_code == 400
        problem = runs.decide("a", {"a": {"approved": True}}).json()["error"]["message"]
        assert "A verdict is true, false" in problem and '{"arguments"' in problem
        assert runs.get("/runs/a/events", headers={"last-event-id": "x"}).status_code == 400
        assert runs.get("/runs/" + "x" * 999).status_code == 404


def test_middleware_wraps_completions_and_durable_runs():
    with served(desk("One.", "Two."), middleware=[Shout()]) as runs:
        body = {"model": "desk", "messages": [{"role": "user", "content": "Hi"}]}
        reply = runs.post("/v1/chat/completions", json=body).json()
        assert reply["choices"][0]["message"]["content"] == "ONE."
        runs.start("a")
        assert runs.when("a", "done")["text"] == "TWO."


def test_deleting_an_owner_with_a_long_name_finds_its_runs():
    owner = "x" * 150
    with rath.open_store(":memory:") as store, served(desk("Hi."), store=store) as runs:
        runs.headers["x-user"] = owner
        runs.start("a")
        runs.when("a", "done")
        assert store.list_runs()[0].owner.startswith(owner[:100])
        store.delete_owner(owner)
        assert not store.list_runs()


def test_an_owner_answers_a_question_and_only_staff_edit_a_call():
    def pick(ctx: rath.Context) -> str:
        """Ask for the order."""
        return f"Order {ctx.ask('Which order?', int)}."

    def results(request):
        return " ".join(message.content for message in request.messages if message.role == "tool")

    model = scripted([call("pick"), call("refund", amount=250)], results)
    agent = rath.Agent(name="desk", tools=[pick, refund], provider=model)
    with served(agent) as staff, Runs(staff.base_url) as ann:
        ann.headers["x-customer"] = "yes"
        ann.start("a")
        waiting = ann.when("a", "waiting")
        pending = {each["type"]: each for each in waiting["pending"]}
        question, approval = pending["question"]["id"], pending["approval"]["id"]
        assert pending["question"]["text"] == "Which order?"
        edit = {"arguments": {"amount": 120}}
        for client, verdicts, status in [
            (ann, {question: {"answer": 7}, approval: edit}, 403),
            (ann, {approval: {"answer": True}}, 409),
            (ann, {question: {"answer": "seven"}}, 400),
            (staff, {question: "7"}, 409),
            (staff, {approval: {"arguments": {"amount": "all"}}}, 400),
            (staff, {approval: {"argument": {"amount": 1}}}, 400),
        ]:
            assert client.decide("a", verdicts).status_code == status, verdicts
        assert ann.get("/runs/a").json() == waiting
        assert ann.decide("a", {question: {"answer": 7}}).is_success
        assert staff.decide("a", {approval: edit}).is_success
        assert ann.when("a", "done")["text"].startswith("Order 7. Paid 120")
