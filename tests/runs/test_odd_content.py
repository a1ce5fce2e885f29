"""What a journal must keep exactly, and what it must never keep."""

import datetime
import decimal
import json
import threading
from contextlib import suppress

import pytest
import sqlalchemy as sa

import rath
from rath import Agent, Provider, Runner
from rath.llm import ToolCall
from rath.runs.store import schema
from rath.testing import call, replay, scripted
from tests.support.chat_server import ChatServer, chunk, error, events
from tests.support.responses_server import ResponsesServer, Think

TEXT = "a\0b \ud800 \udfff\u2028é😀"
VALUES = [datetime.date(2020, 1, 2), decimal.Decimal("1.10"), b"ok", b"\xff", float("nan")]
ODD = {
    "values": (VALUES, '["2020-01-02","1.10","ok","/w==","NaN"]'),
    "text": (TEXT, TEXT),
    "keys": ({"\0": "\ud800"}, '{"\\u0000":"\ud800"}'),
    "artifact": (rath.ToolResult("", rath.Artifact(TEXT, {TEXT: VALUES})), ""),
    "error": (ValueError(TEXT), "ValueError: a\\u0000b \ud800"),
    "huge": ("é" * 250_000, "first 100,000 of 250,000"),
    "hang": (None, "0.01"),
}


@rath.tool(approval=True)
def confirm(note: str = "") -> str:
    return "Confirmed."


@pytest.mark.parametrize("case", ODD)
def test_an_odd_result_is_the_same_after_a_resume_and_in_a_replay(store, tmp_path, case, caplog):
    caplog.set_level("CRITICAL", "rath.tools")  # pytest-xdist cannot send a log with a surrogate.
    (value, shown), ran, over = ODD[case], [], threading.Event()

    @rath.tool(timeout=0.01 if case == "hang" else None)
    def odd():
        ran.append(case)
        if case == "hang":
            over.wait(60)
        if isinstance(value, Exception):
            raise value
        return value

    agent = Agent(TEXT, tools=[odd, confirm])
    replies = call("odd"), call("confirm", note="\0é"), TEXT
    try:
        runner = Runner(agent, store=store, provider=(model := scripted(*replies)))
        [approval] = runner.run(TEXT, id="a", context={TEXT: TEXT}).pending
        run = runner.resume("a", {approval.id: TEXT})
        assert ran == [case] and approval.arguments == {"note": "\0é"}
        plain = agent.run(TEXT, provider=(other := scripted(*replies)), approve=lambda _: TEXT)
    finally:
        over.set()
    assert (run.status, run.session.id, run.context) == ("done", plain.id, {TEXT: TEXT})
    assert shown in run.session.chunk_table[2].text
    sent = [[m.content for m in p.client.requests[-1].messages] for p in (model, other)]
    assert sent[0] == sent[1]
    (file := tmp_path / "run.json").write_text(store.export_run("a"))
    for record in (run, file):
        with replay(record):
            again = agent.run(TEXT)
        assert (again.text, again.id, again.artifacts) == (TEXT, plain.id, plain.artifacts)
    assert len(ran) == 2


def test_an_odd_step_and_an_odd_failure_are_stored(store):
    seen = []

    def fail():
        raise KeyError(TEXT)

    class Flow(rath.Workflow):
        def forward(self, session):
            value = rath.step(lambda text: {text: [2**70, -0.5, None]}, TEXT)
            try:
                rath.step(fail)
            except KeyError as caught:
                seen.append((value, caught.args))
            return Agent().run(session)

    runner = Runner(Flow(), store=store, provider=scripted(rath.ProviderError(TEXT), "ok"))
    with pytest.raises(rath.ProviderError):
        runner.run("Hi", id="a")
    assert TEXT in store.get_run("a").error
    assert runner.resume("a").session.text == "ok"
    assert seen == [({TEXT: [2**70, -0.5, None]}, (TEXT,))] * 2


def everything_in(store, folder):
    with store._database.transaction("read") as connection:
        tables = schema.runs.metadata.sorted_tables
        rows = repr(
            [tuple(row) for table in tables for row in connection.execute(sa.select(table))]
        )
    return rows + "".join(file.read_text("latin-1") for file in folder.iterdir())


KEY, HEADER, DEPS = "sk-key-SECRET-0123456789", "header-SECRET-0123456789", "deps-SECRET"
ECHO = f"Refused {KEY} with {HEADER}."


@pytest.mark.parametrize(
    "refusal",
    [
        error(401, ECHO),
        error(400, "Refused.", code=KEY, param=HEADER, headers={"x-request-id": KEY}),
        events(chunk(content="Hel"), {"error": {"message": ECHO, "code": KEY}}),
    ],
    ids=["message", "fields", "stream"],
)
def test_no_key_is_in_the_database(store, tmp_path, refusal):
    agent = Agent(tools=[Agent(name="inner").as_tool(), confirm])

    class Flow(rath.Workflow):
        def forward(self, session):
            with suppress(rath.ProviderError):
                agent.run(session)
            return agent.run(session)

    inner = ToolCall("a", "inner", json.dumps({"input": "Hi"}))
    # The refusal is caught, then becomes a tool's result, and then ends the run.
    with ChatServer(refusal, inner, refusal, refusal, ToolCall("b", "confirm"), "Done.") as server:
        secrets = {"api_key": KEY, "headers": {"X-Api-Key": HEADER}}
        provider = Provider("openai/m", base_url=server.url, max_retries=0, **secrets)
        runner = Runner(Flow(), store=store, provider=provider)
        with pytest.raises(rath.ProviderError):
            runner.run(rath.Session().user("Hi").to(provider), id="a", deps={"token": DEPS})
        assert "Refused" in store.get_run("a").error
        seen = everything_in(store, tmp_path)
        run = runner.resume("a", approve=lambda _: True, deps={"token": DEPS})
    store.save(run.session, "named")
    assert run.session.text == "Done."
    assert server.headers[0].items() >= {("authorization", f"Bearer {KEY}"), ("x-api-key", HEADER)}
    seen += everything_in(store, tmp_path) + store.export_run("a")
    assert "Refused" in seen and "SECRET" not in seen


@pytest.mark.parametrize("expired", [False, True])
def test_responses_chaining_goes_on_after_a_resume(store, expired):
    agent = Agent(tools=[confirm])
    with ResponsesServer([Think("Hm"), ToolCall("a", "confirm")], "Done.", "More.") as server:
        run = Runner(agent, store=store, provider=server.provider()).run("Hi")
        [first] = server.stored
        if expired:
            server.expire()
        run = Runner(agent, store=store).resume(
            run.id, {run.pending[0].id: True}, provider=server.provider()
        )
        second = list(server.stored)[-1]
        assert agent.run(run.session.user("And?")).text == "More."
    sent = [(r.get("previous_response_id"), len(r["input"])) for r in server.requests]
    assert sent == [(None, 1), (first, 1), *[(None, 3)] * expired, (second, 1)]
    assert len(server.refused) == expired
