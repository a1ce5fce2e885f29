import json

import attrs
import pytest

import rath
from rath.events import PartialOutput, TextDelta
from rath.testing import call, scripted


@attrs.define
class Trip:
    city: str
    sights: list[str]


WHOLE = {"city": "New York", "sights": ["a bridge", "a park"]}


def values(agent, *replies):
    events = agent.stream("Plan.", provider=scripted(*replies))
    return [event.value for event in events if isinstance(event, PartialOutput)]


@pytest.mark.parametrize("form", ["{}", "```json\n{}\n```"])
def test_the_value_grows_as_the_text_streams(form):
    seen = values(rath.Agent(output=Trip), form.format(json.dumps(WHOLE)))
    assert seen[:3] == [{}, {"city": "New"}, {"city": "New York"}] and seen[-1] == WHOLE


def test_it_starts_again_after_an_invalid_answer():
    seen = values(rath.Agent(output=Trip), '{"city": 1}', json.dumps(WHOLE))
    assert seen[:4] == [{}, {"city": 1}, {}, {"city": "New"}] and seen[-1] == WHOLE


def test_a_long_answer_sends_fewer_and_ends_with_the_whole_value():
    long = {"city": "X", "sights": [f"sight {n}" for n in range(5000)]}
    seen = values(rath.Agent(output=Trip), json.dumps(long))
    assert len(seen) < 600 and seen[-1] == long


def test_each_follows_the_delta_that_it_came_from():
    events = list(rath.Agent(output=Trip).stream("Plan.", provider=scripted(json.dumps(WHOLE))))
    delta, partial = events[:2]
    assert isinstance(delta, TextDelta) and isinstance(partial, PartialOutput)
    assert (partial.path, partial.scope_id, partial.step_id) == (
        delta.path,
        delta.scope_id,
        delta.step_id,
    )


def test_plain_answers_and_those_inside_a_tool_send_none():
    outer = rath.Agent(tools=[rath.Agent(name="planner", output=Trip)])
    assert values(outer, call("planner", input="Plan."), json.dumps(WHOLE), "{}") == []
