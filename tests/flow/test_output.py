import attrs
import pytest

import rath
from rath import events
from rath.testing import call, scripted
from tests.support.replies import reply


@attrs.frozen
class Sum:
    total: int


def add(a: int, b: int) -> int:
    return a + b


agent = rath.Agent("Add.", tools=[add], output=Sum)


def test_an_invalid_answer_goes_back_and_only_its_usage_is_kept():
    model = scripted(call("add", a=1, b=2), reply('{"total": "three"}'), reply('{"total": 3}'))
    seen = list(agent.stream("1 + 2?", provider=model))
    session, (first, _, last) = seen[-1].session, model.client.requests
    assert (session.parse(Sum), len(session.answers)) == (Sum(3), 1)
    assert session.usage == seen[-1].usage and session.answers[0].usage == rath.Usage(6, 4)
    assert [type(e.error) for e in seen if isinstance(e, events.Retrying)] == [rath.OutputError]
    assert first.tools and "total" in first.output_schema["properties"]
    assert '"total"' in first.messages[1].content
    assert "three" in last.messages[-2].content and "total" in last.messages[-1].content


def test_the_third_invalid_answer_raises():
    with pytest.raises(rath.OutputError, match="not a valid Sum") as caught:
        agent.run("1 + 2?", provider=scripted("3", "", "Three!"))
    assert (caught.value.answer, caught.value.session.text) == ("Three!", "")
    assert len(caught.value.trace) == 3


def test_an_answer_need_not_be_an_object():
    session = rath.Agent(output=list[int]).run("hi", provider=scripted("```json\n[1]\n```"))
    assert session.parse(list[int]) == [1]
    assert rath.Agent(output=str).run("hi", provider=scripted("Plain.")).text == "Plain."


def test_a_type_with_no_json_form_is_refused_at_once():
    with pytest.raises(rath.ConfigError, match="no JSON form"):
        rath.Agent(output=memoryview)


def test_a_result_has_its_output_however_the_agent_was_run():
    agent = rath.Agent(name="lister", output=list[int], provider=scripted(*["[1, 2]"] * 5))
    router = rath.Router([agent], provider=scripted("0"))
    with rath.open_store(":memory:") as store:
        runner = rath.Runner(agent, store=store)
        sessions = [agent.run("Hi"), agent.start("Hi"), list(agent.stream("Hi"))[-1].session]
        sessions += router.run("Hi"), runner.run("Hi", id="r").session, runner.resume("r").session
    assert [session.output for session in sessions] == [[1, 2]] * 6
    assert rath.Agent().run("Hi", provider=scripted("[1]")).output == "[1]"
    with pytest.raises(rath.ConfigError, match=r"Use session\.parse"):
        _ = rath.Session.from_json(sessions[0].to_json()).output


def test_a_session_without_an_answer_says_so_when_it_is_parsed():
    with pytest.raises(rath.OutputError, match="has no answer to its latest user message"):
        rath.Session().user("Hi").parse(list[int])
