"""What holds on every protocol: access, limits, conversations, guards and errors."""

import asyncio
import json
import socket

import pytest

import rath
from rath.events import TextDelta
from rath.testing import call, scripted
from tests.support.leaks import CARD, assert_clean
from tests.support.served_protocols import (
    MCP_HEADERS,
    AgUi,
    Background,
    Chat,
    Mcp,
    Reply,
    Responses,
    recall,
    recalling,
)
from tests.support.served_runs import Runs, refund, served
from tests.support.serving import until

ATTENDED = [Chat, Responses, AgUi, Mcp]
every_protocol = pytest.mark.parametrize("protocol", [*ATTENDED, Background])


class BreaksOff:
    """A model that fails after its first words."""

    async def stream(self, request):
        yield TextDelta("Hel")
        await asyncio.sleep(0.01)
        raise rath.ProviderError("private-host is down", transient=False)


@every_protocol
def test_a_conversation_is_its_owners_alone(protocol):
    with served(recalling()) as http, Runs(http.base_url, "bob") as other:
        ann, bob = protocol(http), protocol(other)
        assert ann.say("secret") == Reply("secret", None)
        assert bob.say("his") == Reply("his", None)
        assert ann.say("more") == Reply("secret+more", None)
        assert bob.say("too") == Reply("his+too", None)
        other.headers["x-user"] = ""
        assert bob.say("nobody").error == "invalid_api_key"
        http.headers["origin"] = "https://other.example"
        assert ann.say("a page").error == "origin_not_allowed"


@every_protocol
def test_a_failure_in_mid_stream_reaches_the_client_without_its_words(protocol):
    with served(rath.Agent(name="desk", provider=rath.Provider(client=BreaksOff()))) as http:
        reply = protocol(http).say("Hi")
    assert reply == Reply("" if protocol in (Mcp, Background) else "Hel", "provider_error")
    assert "private" not in reply.body


class OffTopic(rath.GuardError):
    pass


class OutOfHours(rath.StopRun):
    pass


@every_protocol
def test_a_guards_refusal_has_its_words_and_another_stop_only_its_code(protocol):
    class Desk(rath.Workflow):
        def forward(self, session):
            raise (
                OffTopic("Ask about orders.")
                if "poem" in session.user_text
                else OutOfHours("private")
            )

    with served(Desk()) as http:
        blocked, stopped = protocol(http).say("A poem?"), protocol(http).say("Hi")
    assert blocked.error == "blocked_by_guard" and "Ask about orders." in blocked.body
    assert stopped.error == "run_stopped" and "private" not in stopped.body


def no_poems(text, ctx):
    if "poem" in text:
        raise rath.GuardError("Ask about orders.")


GUARDS = [rath.Guard(input=no_poems), rath.Guard(input=rath.redact("card"))]


def stored_bytes(folder):
    return b"".join(file.read_bytes() for file in folder.iterdir())


@every_protocol
def test_input_guards_apply_before_anything_is_stored(protocol, tmp_path):
    with served(recalling(), store=tmp_path / "rath.db", middleware=GUARDS) as http:
        assert protocol(http).say("A poem?").error == "blocked_by_guard"
        assert http.get("/runs").json()["data"] == []
        reply = protocol(http).say(f"Pay with {CARD}.")
        assert reply.text.startswith("Pay with") and CARD not in reply.body
        assert CARD.encode() not in stored_bytes(tmp_path) and b"poem" not in stored_bytes(tmp_path)


def test_input_guards_see_a_clients_instructions_and_answers(tmp_path):
    model = scripted(recall, recall, recall, call("ask_user", question="Which?"), recall)
    desk = rath.Agent(name="desk", tools=[rath.ask_user], provider=model, middleware=GUARDS)
    with served(desk, store=tmp_path / "rath.db") as http:
        client, context = AgUi(http), [{"description": "Saved card", "value": CARD}]
        first = client.say("one", context=context).text
        assert first.startswith("Saved card") and CARD not in first
        assert client.say("A poem?").error == "blocked_by_guard"
        assert client.say("two", context=context).text == f"{first}+two"
        told = [{"role": "system", "content": CARD}, {"role": "user", "content": CARD}]
        assert [http.start("a", told).status_code for _ in range(2)] == [201, 200]
        http.when("a", "done")
        told[0]["content"] = "Write a poem."
        blocked = http.post("/v1/chat/completions", json={"model": "desk", "messages": told})
        assert blocked.json()["error"]["code"] == "blocked_by_guard"
        client.say("three")
        assert client.resume("A poem.").error == "blocked_by_guard"
        assert client.resume(f"Card {CARD}").text.startswith("one+two+three+Card ")
        assert CARD.encode() not in stored_bytes(tmp_path) and b"poem" not in stored_bytes(tmp_path)


@pytest.mark.parametrize(("text", "passed"), [(CARD, "[CARD]"), ("A poem.", "Withheld")])
def test_input_guards_see_every_role_in_a_clients_history(text, passed, tmp_path):
    asked = {"id": "a", "function": {"name": "find", "arguments": json.dumps({"for": text})}}
    history = [
        {"role": "user", "content": "Hi."},
        {"role": "assistant", "content": text, "reasoning_content": text, "tool_calls": [asked]},
        {"role": "tool", "tool_call_id": "a", "content": text},
        {"role": "user", "content": "Go on."},
    ]
    desk = rath.Agent(name="desk", provider=(model := scripted("Yes.", "Yes.")))
    with served(desk, store=tmp_path / "rath.db", middleware=GUARDS) as http:
        reply = http.post("/v1/chat/completions", json={"model": "desk", "messages": history})
        assert reply.status_code == 200
        http.start("a", history)
        http.when("a", "done")
    assert [str(request.messages).count(passed) for request in model.client.requests] == [4, 4]
    assert_clean(model.client.requests, tmp_path, secret=text)


@pytest.mark.parametrize("protocol", [Chat, Responses, Mcp])
def test_a_protocol_that_cannot_wait_fails_and_leaves_nothing_to_approve(protocol):
    replies = call("refund", amount=1), call("ask_user", question="Which?"), "Hello."
    desk = rath.Agent(name="desk", tools=[refund, rath.ask_user], provider=scripted(*replies))
    with served(desk) as http:
        assert protocol(http).say("Pay.").error == "approval_required"
        assert protocol(http).say("Ask.").error == "answer_required"
        assert protocol(http).say("Hi.") == Reply("Hello.", None)
        assert http.get("/runs?status=waiting").json()["data"] == []


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/v1/responses", {"model": "desk", "input": "Hi"}),
        (
            "/ag-ui/desk",
            {
                "threadId": "c",
                "runId": "r",
                "messages": [{"id": "m", "role": "user", "content": "Hi"}],
            },
        ),
        (
            "/mcp",
            {
                "jsonrpc": "2.0",
                "id": 1,
                "method": "tools/call",
                "params": {"name": "desk", "arguments": {"input": "Hi", "conversation": "c"}},
            },
        ),
    ],
)
def test_a_stored_turn_holds_a_slot_and_is_cancelled_when_its_client_leaves(path, body):
    model = scripted(lambda _: asyncio.Event().wait(), recall)
    with served(rath.Agent(name="desk"), provider=model, max_runs=1, max_body_bytes=999) as http:
        assert http.post(path, content=b" " * 1000).status_code == 413
        data = json.dumps(body).encode()
        head = f"POST {path} HTTP/1.1\r\nhost: localhost\r\nx-user: ann\r\n"
        head += "content-type: application/json\r\n"
        head += f"accept: {MCP_HEADERS['accept']}\r\ncontent-length: {len(data)}\r\n\r\n"
        with socket.create_connection(("127.0.0.1", http.base_url.port)) as leaving:
            leaving.sendall(head.encode() + data)
            until(lambda: model.client.requests)
            assert http.post(path, json=body).json()["error"]["code"] == "too_many_runs"
        until(lambda: http.get("/runs?status=cancelled").json()["data"])
        until(lambda: http.post("/v1/responses", json={}).status_code == 400)
        assert Background(http).say("Next.") == Reply("Next.", None)
