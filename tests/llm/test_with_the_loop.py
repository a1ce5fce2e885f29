"""Faults on the wire that the clients and the loop must handle together."""

import json

import pytest

import rath
from rath.errors import IncompleteError, LimitError
from rath.events import Done, Retrying, TextDelta
from rath.llm import Provider, ToolCall
from tests.support.asking import LITELLM, OPENAI
from tests.support.chat_server import DONE, ChatServer, chunk, drop, events, fragment

pytestmark = pytest.mark.parametrize("model", [OPENAI, LITELLM])
CALL = fragment('{"x":1}', id="a", name="note", index=0)


def noting(model, server, rounds=10, **settings):
    """An agent, and the values that its tool was called with."""
    noted = []

    def note(x: int) -> str:
        """Note a number."""
        noted.append(x)
        return "noted"

    provider = Provider(model, base_url=server.url, **settings)
    return rath.Agent("Note.", tools=[note], provider=provider, max_tool_rounds=rounds), noted


@pytest.mark.parametrize("call_id", ["", "call_0"])
def test_missing_and_repeated_ids_become_unique_and_stay(model, call_id):
    call = ToolCall(call_id, "note", '{"x":1}')
    with ChatServer([call, call], call, "Done.") as server:
        agent, noted = noting(model, server)
        assert (agent.run("Go").text, noted) == ("Done.", [1, 1, 1])
    second, third = (request["messages"] for request in server.requests[1:])
    assert third[: len(second)] == second
    assert len({m["tool_call_id"] for m in third if m["role"] == "tool"}) == 3


def test_broken_arguments_never_run_and_the_model_is_told(model):
    with ChatServer(ToolCall("a", "note", '{"x":1'), "Sorry.") as server:
        agent, noted = noting(model, server)
        assert (agent.run("Go").text, noted) == ("Sorry.", [])
    assert "error" in json.loads(server.requests[1]["messages"][-1]["content"])


def test_calls_run_after_stop_and_are_forced_only_once(model):
    with ChatServer(events(CALL, chunk("stop"), DONE), "Done.") as server:
        agent, noted = noting(model, server, tool_choice="required")
        assert (agent.run("Go").text, noted) == ("Done.", [1])
    assert [r.get("tool_choice") == "required" for r in server.requests] == [True, False]


@pytest.mark.parametrize(
    ("reply", "reason", "requests"),
    [
        (events(chunk(content="Hel"), CALL), "cut", 3),
        (events(CALL, chunk("length"), DONE), "length", 1),
        (events(CALL, chunk("content_filter"), DONE), "content_filter", 1),
        (events(chunk(refusal="No."), chunk("stop"), DONE), "refusal", 1),
    ],
)
def test_an_incomplete_reply_raises_and_runs_no_tool(model, reply, reason, requests):
    with ChatServer(lambda body: reply) as server, pytest.raises(IncompleteError) as caught:
        agent, noted = noting(model, server)
        agent.run("Go")
    assert (caught.value.reason, noted, len(server.requests)) == (reason, [], requests)


def test_the_text_of_a_dropped_attempt_is_void(model):
    with ChatServer(drop("Hel"), "Hello") as server:
        seen = list(noting(model, server)[0].stream("Go"))
    assert [type(event) for event in seen] == [TextDelta, Retrying, TextDelta, TextDelta, Done]
    assert seen[-1].session.text == "Hello"


def test_a_session_that_stopped_at_a_call_is_accepted(model):
    call = ToolCall("a", "note", '{"x":1}')
    with ChatServer(call, call, "Done.") as server:
        agent, _ = noting(model, server, rounds=1)
        with pytest.raises(LimitError) as caught:
            agent.run("Go")
        assert agent.run(caught.value.session).text == "Done."


def test_the_turn_after_another_answer_is_sent_each_time_and_never_stored(model):
    with ChatServer("Draft.", "Edited.", "Welcome.") as server:
        provider = Provider(model, base_url=server.url)
        writer, editor = (rath.Agent(name=name, provider=provider) for name in ("writer", "editor"))
        session = editor.run(editor.run(writer.run("Go")).user("Thanks"))
    second, third = (request["messages"] for request in server.requests[1:])
    assert (second[-1]["role"], third[:3]) == ("user", second)
    assert second[-1]["content"] not in session.to_json()
