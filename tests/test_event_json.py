"""What a front end gets from `Event.to_json()`."""

import json

import pytest

import rath
from rath import events
from rath.session.approval import Question
from rath.testing import call, scripted


def read(stream):
    into = []
    for event in stream:
        line = event.to_json()
        assert line.isascii() and "\n" not in line
        into.append(json.loads(line))
    return {each["type"]: each for each in into}


def test_a_routed_run_with_a_tool_and_an_artifact():
    def draw(size: int) -> rath.ToolResult:
        """Draw."""
        return rath.ToolResult("Drawn.", [rath.Artifact("picture", b"\xff\x00")])

    desk = rath.Router([rath.Agent("Private words.", name="painter", tools=[draw])], name="desk")
    seen = read(desk.stream("Go.", provider=scripted("0", call("draw", size=2), "Voilà\n")))
    assert seen["route_chosen"]["decision"]["workflow"] == "painter"
    finished = seen["tool_call_finished"]
    assert (finished["path"], finished["arguments"]) == (["desk", "painter"], {"size": 2})
    picture = {"label": "picture", "data": "/wA=", "encoding": "base64"}
    assert seen["artifact_produced"]["artifact"] == picture
    assert seen["done"]["text"] == "Voilà\n" and seen["done"]["usage"]["output_tokens"] > 0
    assert "Private words" not in str(seen)


def test_a_waiting_run_has_what_is_pending_and_not_its_context():
    @rath.tool(approval=True)
    def pay(amount: int) -> None:
        """Pay."""

    with rath.open_store(":memory:") as store:
        runner = rath.Runner(rath.Agent(tools=[pay]), store=store)
        provider = scripted(call("pay", amount=3))
        seen = read(runner.stream("Pay.", id="r", context="private", provider=provider))
    asked = seen["approval_requested"]["approval"]
    assert (asked["type"], asked["name"], asked["arguments"]) == ("approval", "pay", {"amount": 3})
    assert seen["waiting"]["run"] == {"id": "r", "conversation": None, "pending": [asked]}


class OffTopic(rath.GuardError):
    pass


@pytest.mark.parametrize(
    ("error", "kind", "message"),
    [
        (rath.ProviderError("db.internal is down"), "ProviderError", "The request failed."),
        (KeyError("db.internal"), "Exception", "The request failed."),
        (OffTopic("Ask about orders."), "GuardError", "Ask about orders."),
    ],
)
def test_only_a_guards_own_words_are_told(error, kind, message):
    for event in (events.Failed(error), events.Retrying(1, error)):
        assert json.loads(event.to_json())["error"] == {"type": kind, "message": message}


def test_the_other_events():
    seen = read(
        [
            events.QuestionAsked(Question("q", "Which?", {"type": "integer"}, ("desk",))),
            events.FileSearchDone("c", ("leave",), (events.SearchResult("Ten.", 0.5, "a.md"),)),
            events.PartialOutput({"n": [1]}),
            events.ToolProgress("c", "\ud83d"),
        ]
    )
    assert seen["question_asked"]["question"]["schema"] == {"type": "integer"}
    assert seen["file_search_done"]["results"][0]["filename"] == "a.md"
    assert (seen["partial_output"]["value"], seen["tool_progress"]["text"]) == (
        {"n": [1]},
        "\ud83d",
    )
