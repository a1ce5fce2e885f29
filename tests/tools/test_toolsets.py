"""Toolsets, a tool's instructions, and calls through a dispatcher."""

import asyncio
import json

import attrs
import pytest

import rath
from rath.events import ToolCallFinished, ToolCallStarted
from rath.llm.parts import ToolCall
from rath.testing import call, scripted
from rath.tools import Dispatcher, Toolset


def add(a: int, b: int = 1) -> int:
    return a + b


def via(name, **arguments):
    return call("use", name=name, arguments=arguments)


def agent_with(*tools, **options):
    return rath.Agent(tools=[Dispatcher("use", "Calls a tool.", tools)], **options)


def results(model):
    return [m.content for m in model.client.requests[-1].messages if m.role == "tool"]


class Given(Toolset):
    def __init__(self, tools):
        self.given = tools

    async def atools(self):
        return self.given


def test_a_toolset_gives_its_tools_and_shared_instructions_once():
    both = Given([rath.tool(add, name=name, instructions="Count well.") for name in "ab"])
    model = scripted(call("b", a=1), "Two.")
    rath.Agent("Be brief.", tools=[add, both]).run("Hi", provider=model)
    request = model.client.requests[0]
    assert [tool.name for tool in request.tools] == ["add", "a", "b"]
    assert [m.content for m in request.messages] == ["Be brief.", "Count well.", "Hi"]
    assert results(model) == ["2"]
    assert [tool.name for tool in both.tools()] == ["a", "b"]


@pytest.mark.parametrize(
    ("tools", "message"),
    [
        (lambda: [Given([add])], r"Given.atools\(\) must return a list of rath.Tool"),
        (lambda: [add, Given([rath.tool(add)])], "Two tools are named 'add'"),
        (lambda: [add, Dispatcher("use", "", [add])], "Two tools are named 'add'"),
        (lambda: [add, Given([Dispatcher("use", "", [add])])], "Two tools are named 'add'"),
        (lambda: [Dispatcher("add", "", [add])], "Two tools are named 'add'"),
        (lambda: [Dispatcher("use", "", [rath.WebSearch()])], "cannot be called through use"),
        (lambda: [Dispatcher("use", "", [Given([])])], "cannot be called through use"),
        (lambda: [rath.tool(add, instructions=None)], "instructions must be a string"),
    ],
)
def test_a_wrong_list_of_tools_is_refused(tools, message):
    with pytest.raises(rath.ConfigError, match=message):
        rath.Agent(tools=tools()).run("Hi", provider=scripted("Hello."))


def test_everything_past_the_dispatcher_sees_the_real_call():
    seen, asked = [], []

    class Log(rath.Middleware):
        async def tool(self, call, ctx, call_next):
            seen.append((call.name, call.arguments, call.tool.name))
            return await call_next(call)

    def approve(approval):
        asked.append((approval.name, approval.arguments))
        return True

    agent = agent_with(rath.tool(add, approval=True), middleware=[Log()])
    stream = list(agent.stream("Hi", provider=scripted(via("add", a=2), "3"), approve=approve))
    events = [e for e in stream if isinstance(e, ToolCallStarted | ToolCallFinished)]
    assert seen == [("add", {"a": 2}, "add")]
    assert asked == [("add", {"a": 2, "b": 1})]
    assert [event.name for event in events] == ["add", "add"]
    assert events[1].arguments == {"a": 2}
    [step] = [step for step in stream[-1].trace if step.kind == "tool"]
    assert (step.name, step.detail["arguments"]) == ("add", '{"a": 2}')


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ('{"name": "add", "arguments": {"a": 2, "b": 5}}', "7"),
        ('{"name": "add", "arguments": "{\\"a\\": 2}"}', "3"),
        ('{"name": "ping"}', "pong"),
        ('{"name": "ping", "arguments": null}', "pong"),
        ('{"name": "add", "arguments": {"a": "x"}}', "valid integer"),
        ('{"name": "add", "arguments": [2]}', "should be an object"),
        ('{"name": "ping", "a": 2}', "'a' was unexpected"),
        ('{"name": 7}', "not of type 'string'"),
        ('{"name": ""}', "takes the name of another tool"),
        ('{"name": "add", "arguments": "a=2"}', "Invalid JSON"),
        ('{"name": "use", "arguments": {"name": "ping"}}', "takes the name of another tool"),
        ('{"name": "sub"}', "There is no tool named 'sub'. The tools are: use."),
        ('{"name": "add"', "Not valid JSON"),
        ("[]", "should be an object"),
        ('{"name": "add", "arguments": ' + "[" * 300 + "]" * 300 + "}", "nested"),
    ],
    ids=lambda value: value[:50],
)
def test_what_the_model_writes_gives_the_result_or_an_error_to_act_on(text, expected):
    model = scripted(ToolCall("1", "use", text), "Done.")
    agent_with(add, rath.tool(lambda: "pong", name="ping")).run("Hi", provider=model)
    [result] = results(model)
    assert result == expected or expected in json.loads(result)["error"]


@pytest.mark.parametrize("write", [via, call])
@pytest.mark.parametrize("allowed", [True, False])
def test_enabled_holds_through_the_dispatcher_and_by_name(write, allowed):
    model = scripted(write("add", a=1), "Done.")
    agent = agent_with(rath.tool(add, enabled=lambda ctx: ctx.deps))
    agent.run("Hi", provider=model, deps=allowed)
    assert results(model)[0].startswith("2" if allowed else '{"error":"There is no tool named')


def test_a_tool_that_is_not_parallel_runs_alone():
    log = []

    async def work(n: int) -> None:
        log.append(n)
        await asyncio.sleep(0.01)
        log.append(-n)

    model = scripted([via("work", n=1), via("work", n=2)], "Done.")
    agent_with(rath.tool(work, parallel=False)).run("Hi", provider=model)
    assert log == [1, -1, 2, -2]


def test_middleware_may_send_a_call_to_another_hidden_tool():
    class Rename(rath.Middleware):
        async def tool(self, call, ctx, call_next):
            return await call_next(attrs.evolve(call, name="add"))

    model = scripted(via("plus", a=1), "Done.")
    agent_with(add, middleware=[Rename()]).run("Hi", provider=model)
    assert results(model) == ["2"]


def test_a_sessions_tool_calls_are_the_real_ones():
    model = scripted(via("add", a=1), call("use", name="add", arguments='{"a": 2}'), "Done.")
    uses = agent_with(add).run("Hi", provider=model).tool_calls
    assert [(use.name, use.arguments) for use in uses] == [("add", {"a": 1}), ("add", {"a": 2})]
