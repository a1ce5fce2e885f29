"""Whatever a local model writes is an answer or calls, however it is cut into pieces."""

import json
import sys

from rath.llm.local.calls import CLOSE, OPEN, CallSplitter
from tests.tools.fuzzing import mutated, rounds, with_junk

CALL = {"name": "f", "arguments": {"x": 1}}
FORMS = [f"{OPEN}%s{CLOSE}", f"Hi {OPEN}[%s]", "```json\n%s\n```", "%s"]
PIECES = [OPEN, CLOSE, "```", json.dumps(CALL), *'< \n"{[']


def split(text, size):
    splitter = CallSplitter(["f"])
    shown = "".join(splitter.feed(text[at : at + size]) for at in range(0, len(text), size))
    rest, calls = splitter.finish()
    return shown + rest, calls


def test_markup_is_never_answer_and_the_cuts_change_nothing():
    for rng in rounds(1000):
        text = mutated(rng, rng.choice(FORMS) % with_junk(rng, CALL), PIECES)
        answer, calls = split(text, len(text) + 1)
        assert OPEN not in answer
        assert calls or answer == text
        assert split(text, rng.choice([1, 3, 7]) + len(text) // 100) == (answer, calls)


def test_call_is_a_call_at_every_depth_up_to_the_limit_of_recursion():
    for depth in range(sys.getrecursionlimit() - 150, sys.getrecursionlimit()):
        text = f'{OPEN}{{"name": "f", "arguments": {"[" * depth}{"]" * depth}}}'
        assert [call.name for call in split(text, len(text))[1]] == ["f"]
