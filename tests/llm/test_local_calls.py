import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rath.llm.local.calls import CallSplitter

CALL = '{"name": "f", "arguments": {"x": 1}}'
F = ("f", '{"x": 1}')
TAGGED = '{"x": "</tool_call><tool_call>"}'
CASES = [
    ("a < b, <tool> and [1]\n", "a < b, <tool> and [1]\n", []),
    ('{"name": "Example"}', '{"name": "Example"}', []),
    ("```python\nx = 1\n```", "```python\nx = 1\n```", []),
    (f"<tool_call>[{CALL}]</tool_call>", "", [F]),
    (f"\n<tool_call>[{CALL}, {CALL}]", "", [F, F]),
    (f"<tool_call>\n{CALL}\n</tool_call>\n<tool_call>{CALL}</tool_call>", "", [F, F]),
    (f"One moment.\n<tool_call>{CALL}</tool_call> It is 7.", "One moment.", [F]),
    (f" [{CALL}]", "", [F]),
    (f"```json\n{CALL}\n```", "", [F]),
    ('<tool_call>{"name": "f"}</tool_call>', "", [("f", "{}")]),
    (f'<tool_call>{{"name": "f", "arguments": {TAGGED}}}</tool_call>', "", [("f", TAGGED)]),
    # Malformed calls stay malformed, and are never an answer.
    ('<tool_call>[{"name": "f", "arguments": {x: 1}}]</tool_call>', "", [("f", "{x: 1}}]")]),
    (f"<tool_call>{CALL[:-1]}</tool_call>", "", [("f", CALL[:-1])]),
    ('<tool_call>{"name": "f", "args": 1}', "", [("f", '{"name": "f", "args": 1}')]),
    ("<tool_call>f(1)</tool_call>", "", [("unnamed_tool", "f(1)")]),
    ("<tool_call>[]</tool_call>", "", [("unnamed_tool", "[]")]),
]


def split(pieces, names=("f",)):
    splitter = CallSplitter(names)
    shown = "".join(map(splitter.feed, pieces))
    rest, calls = splitter.finish()
    assert all(call.id == "" for call in calls)
    return shown + rest, [(call.name, call.arguments) for call in calls]


@pytest.mark.parametrize(("reply", "answer", "calls"), CASES)
def test_a_reply_split_anywhere_gives_the_same_answer_and_calls(reply, answer, calls):
    assert split(reply) == (answer, calls)
    for at in range(len(reply)):
        assert split([reply[:at], reply[at:]]) == (answer, calls)


@given(st.dictionaries(st.text(), st.text() | st.integers()))
def test_any_arguments_arrive_unchanged(arguments):
    reply = f"<tool_call>{json.dumps([{'name': 'f', 'arguments': arguments}])}</tool_call>"
    answer, [(_, text)] = split(reply)
    assert (answer, json.loads(text)) == ("", arguments)


def test_plain_text_is_not_held_back():
    assert CallSplitter(["f"]).feed("Hello") == "Hello"


def test_with_no_tools_everything_is_answer():
    assert split([CALL], names=()) == (CALL, [])
