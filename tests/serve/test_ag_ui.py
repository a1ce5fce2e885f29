"""AG-UI: its events, its threads and its interrupts. test_clients.py has the real client."""

import json
import threading

import pytest
from ag_ui.core import Event, RunAgentInput
from pydantic import TypeAdapter
from starlette.applications import Starlette
from starlette.routing import Route

import rath
from rath.llm import ToolCall
from rath.serve import ag_ui
from rath.testing import call, scripted
from tests.support.chat_server import DONE, ChatServer, chunk, events
from tests.support.served_protocols import AgUi, Reply, recall, recalling
from tests.support.served_runs import Runs, refund, refund_desk, served
from tests.support.serving import serving, until


def kinds(client):
    """The types of the last run's events, each valid as the package's own, without repeats."""
    TypeAdapter(list[Event]).validate_python(client.events)
    types = [event["type"] for event in client.events]
    return [kind for kind, before in zip(types, [None, *types], strict=False) if kind != before]


def of_type(client, kind, field):
    return [event[field] for event in client.events if event["type"] == kind]


def look_up(order: int, ctx: rath.Context) -> str:
    """Find an order."""
    ctx.progress("Searching")
    if order < 0:
        raise KeyError("private-table")
    return "Shipped."


def test_reasoning_text_and_tool_calls_come_in_order():
    thought = events(chunk(reasoning_content="Hm."), chunk(content="Sent."), chunk("stop"), DONE)
    replies = ["Let me see.", ToolCall("c", "look_up", '{"order": 7}')], thought
    with ChatServer(*replies) as model:
        provider = rath.Provider("openai/m", base_url=model.url)
        with served(
            rath.Agent(name="desk", tools=[look_up]), provider=provider, store=None
        ) as http:
            assert (client := AgUi(http)).say("Where?") == Reply("Let me see.|Sent.", None)
    assert kinds(client) == [
        *("RUN_STARTED", "TEXT_MESSAGE_START", "TEXT_MESSAGE_CONTENT", "TEXT_MESSAGE_END"),
        *("TOOL_CALL_START", "CUSTOM", "TOOL_CALL_ARGS", "TOOL_CALL_END", "TOOL_CALL_RESULT"),
        *("REASONING_START", "REASONING_MESSAGE_START", "REASONING_MESSAGE_CONTENT"),
        *("REASONING_MESSAGE_END", "REASONING_END", "TEXT_MESSAGE_START", "TEXT_MESSAGE_CONTENT"),
        *("TEXT_MESSAGE_END", "RUN_FINISHED"),
    ]
    assert of_type(client, "TOOL_CALL_ARGS", "delta") == ['{"order":7}']
    assert of_type(client, "TOOL_CALL_RESULT", "content") == ["Shipped."]
    assert of_type(client, "CUSTOM", "value")[0]["text"] == "Searching"


class Edited(rath.Workflow):
    name = "desk"

    def __init__(self):
        drafts = scripted(call("look_up", order=1), "private-draft")
        self.writer = rath.Agent(name="writer", tools=[look_up], provider=drafts)
        edits = scripted(call("look_up", order=-1), "The edit.")
        self.speaker = rath.Agent(name="editor", tools=[look_up], provider=edits)

    def forward(self, session):
        return self.speaker.run(self.writer.run(session).user("Edit it."))


def own_app(make_stream):
    async def chat(request):
        input = RunAgentInput.model_validate(await request.json())
        return ag_ui(make_stream(input), input)

    return serving(Starlette(routes=[Route("/ag-ui/desk", chat, methods=["POST"])]))


def test_drafts_and_exceptions_stay_on_the_server_also_in_a_users_own_app():
    with (
        served(Edited(), store=None) as http,
        own_app(lambda _: Edited().stream("Go.")) as url,
        Runs(url) as own,
    ):
        for client in (AgUi(http), AgUi(own)):
            reply = client.say("Go.")
            assert reply == Reply("The edit.", None)
            assert "private" not in reply.body and "Shipped" not in reply.body
            assert of_type(client, "TOOL_CALL_ARGS", "delta") == ['{"order":-1}']
    with pytest.raises(rath.ConfigError, match=r"workflow\.stream"):
        ag_ui(iter(()))


def test_a_users_own_app_resumes_a_runners_interrupt_and_tells_a_failure():
    def make_stream(input):
        if input.resume:
            return runner.stream_resume("r", {input.resume[0].interrupt_id: True})
        return runner.stream(input.messages[-1].content, id="r")

    with rath.open_store(":memory:") as store, own_app(make_stream) as url, Runs(url) as http:
        runner, client = rath.Runner(refund_desk(), store=store), AgUi(http)
        client.say("Refund me.")
        assert client.interrupts[0]["metadata"]["run"] == "r"
        assert client.resume(True) == Reply("Paid 250 to None.", None)
        assert client.say("The same id again.").error == "internal_error"
        assert kinds(client) == ["RUN_STARTED", "RUN_ERROR"]


def test_the_clients_messages_say_which_stored_turn_is_followed():
    with served(recalling()) as http:
        client = AgUi(http)
        client.messages = [{"id": "old", "role": "user", "content": "brought"}]
        client.say("one")
        client.messages[1]["content"] = "forged"  # The stored history is the one that counts.
        context = [{"description": "Page", "value": "cart"}]
        assert client.say("two", context=context).text == "brought+one+Page:\ncart+two"
        del client.messages[-1]
        assert client.run().text == "brought+one+two"
        del client.messages[-2:]
        assert client.say("edited").text == "brought+one+edited"
        client.messages = []
        assert client.say("anew").text == "anew"


def test_attachments_reach_the_model_and_a_bad_message_is_an_error_event():
    source = {"type": "data", "mimeType": "image/png", "value": "AAAA"}
    desk = rath.Agent(name="desk", provider=scripted(lambda r: r.messages[0].parts[0].media_type))
    with served(desk, store=None) as http:
        assert AgUi(http).say([{"type": "image", "source": source}]).text == "image/png"
        local = [{"type": "document", "source": {"type": "url", "value": "notes.txt"}}]
        assert (client := AgUi(http)).say(local).error == "invalid_value"
        assert kinds(client) == ["RUN_STARTED", "RUN_ERROR"]
        assert AgUi(http, "/ag-ui/other").say("Hi").error == "workflow_not_found"


@pytest.mark.parametrize(
    ("payload", "status", "said"),
    [
        ({"approved": True}, "resolved", "Paid 250"),
        ({"approved": True, "editedArgs": {"amount": 120}}, "resolved", "Paid 120"),
        ({"approved": False, "reason": "Too much."}, "resolved", "Too much."),
        (None, "cancelled", "denied"),
    ],
)
def test_an_approval_is_an_interrupt_and_earlier_words_are_not_sent_again(payload, status, said):
    replies = (
        ["One moment.", ToolCall("c", "refund", '{"amount": 250}')],
        lambda body: body["messages"][-1]["content"],
    )
    with ChatServer(*replies) as model:
        provider = rath.Provider("openai/m", base_url=model.url)
        with served(rath.Agent(name="desk", tools=[refund]), provider=provider) as http:
            client = AgUi(http)
            assert client.say("Refund me.") == Reply("One moment.", None)
            [interrupt] = client.interrupts
            assert (interrupt["reason"], interrupt["toolCallId"]) == ("tool_call", "c")
            assert of_type(client, "TOOL_CALL_ARGS", "delta") == ['{"amount":250}']
            reply = client.resume(payload, status=status)
    assert said in reply.text and "One moment" not in reply.text and not client.interrupts
    assert said in of_type(client, "TOOL_CALL_RESULT", "content")[0] and kinds(client)


def test_a_reply_that_is_refused_leaves_the_run_waiting():
    with served(refund_desk()) as http, Runs(http.base_url, "bob") as bob:
        (client := AgUi(http)).say("Refund me.")
        for bad in (
            "yes",
            {"approved": "true"},
            {"approved": True, "editArgs": {"amount": 1}},
            {"approved": True, "editedArgs": {"amount": "all"}},
            {"approved": False, "reason": "yes"},
        ):
            assert client.resume(bad).error == "invalid_value", bad
        unknown = [{"interruptId": "other", "status": "resolved", "payload": True}]
        assert client.run(resume=unknown).error == "not_pending"
        assert client.say("Hello?").error == "conversation_busy"
        client.messages.pop()
        client.http = bob
        assert client.resume(True).error == "run_not_found"
        client.http = http
        assert "Paid 250" in client.resume(True).text


def test_a_customer_cannot_approve_and_gets_the_answer_once_staff_have():
    with served(refund_desk()) as staff, Runs(staff.base_url) as ann:
        ann.headers["x-customer"] = "yes"
        (client := AgUi(ann)).say("Refund me.")
        [interrupt] = client.interrupts
        assert client.resume({"approved": True}).error == "approval_not_allowed"
        assert (
            client.resume(None) == Reply("", None) and client.interrupts[0]["id"] == interrupt["id"]
        )
        staff.decide(run := interrupt["metadata"]["run"], {interrupt["id"]: True})
        staff.when(run, "done")
        assert client.resume(None) == Reply("Paid 250 to None.", None)
        assert of_type(client, "TOOL_CALL_RESULT", "toolCallId") == [interrupt["toolCallId"]]


def test_an_owner_answers_a_question_or_gives_it_up():
    def pick(ctx: rath.Context) -> str:
        """Ask for the order."""
        return f"Order {ctx.ask('Which order?', int)}."

    model = scripted(call("pick"), lambda r: r.messages[-1].content, call("pick"), recall)
    with served(rath.Agent(name="desk", tools=[pick], provider=model)) as http:
        http.headers["x-customer"] = "yes"
        (client := AgUi(http)).say("Help.")
        [asked] = client.interrupts
        assert (asked["reason"], asked["message"]) == ("input_required", "Which order?")
        assert asked["responseSchema"]["type"] == "integer"
        assert client.resume("seven").error == "invalid_value"
        assert client.resume(7) == Reply("Order 7.", None)
        client.say("Again.")
        client.resume(None, status="cancelled")
        assert client.events[-1]["outcome"] == {"type": "cancelled"}
        assert client.say("Never mind.").text.endswith("Never mind.")


def test_a_cut_answer_and_a_pause_with_no_store_are_errors():
    cut = events(chunk(content="So"), chunk("length"), DONE)
    with ChatServer(cut, ToolCall("c", "refund", json.dumps({"amount": 1}))) as model:
        provider = rath.Provider("openai/m", base_url=model.url)
        with served(rath.Agent(name="desk", tools=[refund]), provider=provider, store=None) as http:
            assert AgUi(http).say("Hi") == Reply("So", "incomplete_answer")
            assert AgUi(http).say("Pay").error == "approval_required"


def test_a_client_that_only_follows_a_run_does_not_cancel_it_by_leaving():
    paying, go = threading.Event(), threading.Event()

    @rath.tool(approval=True)
    def pay() -> bool:
        """Pay."""
        paying.set()
        return go.wait(20)

    model = scripted(call("pay"), "Paid.")
    with served(rath.Agent(name="desk", tools=[pay], provider=model)) as http:
        (client := AgUi(http)).say("Pay.")
        [interrupt] = client.interrupts
        http.decide(run := interrupt["metadata"]["run"], {interrupt["id"]: True})
        assert paying.wait(20)
        resume = [{"interruptId": interrupt["id"], "status": "resolved"}]
        body = {"threadId": "c", "runId": "r", "messages": client.messages, "resume": resume}
        with http.stream("POST", client.path, json=body):
            until(lambda: http.service.attended)
        until(lambda: not http.service.attended)
        go.set()
        assert http.when(run, "done")["text"] == "Paid."
