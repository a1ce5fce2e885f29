import io

from rich.console import Console

import rath
from rath import events
from rath.cli.printer import EventPrinter
from rath.testing import call, scripted


def shown(*stream):
    output = io.StringIO()
    EventPrinter(Console(file=output, force_terminal=False)).show(stream)
    return output.getvalue()


def test_outside_text_is_neither_markup_nor_an_escape_code():
    text = "[/bold][link=x]:smile:\x1b]0;title\x07\x9b2J\u202e\ud800"
    output = shown(
        events.ToolCallFinished("a", text, {text: text}, text, 1, True),
        events.FileSearchDone("b", (text,), (events.SearchResult(text, 1.0, text),)),
        events.Retrying(1, ValueError(text)),
        events.TextDelta(text),
    )
    assert output.count("[/bold][link=x]:smile:") == 8
    assert output.replace("\n", "").isprintable()


def test_answer_cannot_forge_a_line():
    output = shown(events.TextDelta("Hi\r"), events.TextDelta("\ntool     pay() -> done"))
    assert output == "answer   Hi\n         tool     pay() -> done\n\n"


def test_retry_voids_the_answer_so_far():
    output = shown(
        events.TextDelta("Hel"), events.Retrying(1, ValueError("Cut.")), events.TextDelta("Hello")
    )
    assert output.splitlines()[:3] == [
        "answer   Hel",
        "retry    Attempt 1 failed: Cut. Ignore the answer above.",
        "answer   Hello",
    ]


def answers(*stream):
    console = Console(file=io.StringIO())
    EventPrinter(console).show(stream)
    return [line[9:] for line in console.file.getvalue().splitlines() if line.startswith("answer")]


def test_parallel_answers_are_not_mixed():
    pieces = [("a", "One"), ("b", "Uno"), ("a", " two"), ("b", " dos"), ("a", ".")]
    deltas = [events.TextDelta(text, scope_id=scope) for scope, text in pieces]
    assert answers(*deltas) == ["One", "Uno dos", "One two."]


def test_the_words_of_a_workflow_inside_a_tool_are_no_answer():
    expert = rath.Agent(name="expert", provider=scripted("Inner.")).as_tool()
    desk = rath.Agent(tools=[expert], provider=scripted(call("expert", input="Well?"), "Outer."))
    assert answers(*desk.stream("Hi")) == ["Outer."]


def test_an_answer_is_shown_once_whether_or_not_it_was_streamed():
    session = rath.Session.from_messages([("user", "Hi"), ("assistant", "Final.")])
    done = events.Done(session, rath.Usage(), rath.Trace(), None)
    assert answers(done) == answers(events.TextDelta("Final."), done) == ["Final."]
    assert answers(events.TextDelta("Draft."), done) == ["Draft.", "Final."]
