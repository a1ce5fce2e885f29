import asyncio
import json
import struct
import sys
from pathlib import Path

import pytest

import rath
from rath.llm import ToolCall
from rath.testing import call, replay, scripted
from tests.support.chat_server import ChatServer
from tests.support.hashing_encoder import HashingEncoder
from tests.support.processes import in_child
from tests.support.responses_server import ResponsesServer
from tests.support.vendor_servers import AnthropicServer, GeminiServer


def refund(order: int, amount: float = 5) -> str:
    """Give a customer their money back.

    Args:
        order: The number on the invoice.
    """
    return f"Refunded {amount:g} for {order}."


def getWeatherForecast(city: str) -> str:
    """Tomorrow's rain and sun."""
    return "Rain."


def filler(count):
    about = "Report {} about the stock in a warehouse."
    return [rath.tool(refund, name=f"t{n}", description=about.format(n)) for n in range(count)]


def via(name, **arguments):
    return call("call_tool", name=name, arguments=arguments)


def found(search, query, **options):
    """What the model reads after a search."""
    model = scripted(call("search_tools", query=query), "Done.")
    rath.Agent(tools=[search]).run("Hi", provider=model, **options)
    text = model.client.requests[-1].messages[-1].content
    return json.loads(text) if text.startswith("{") else text


def names(tools):
    return [each["name"] if isinstance(each, dict) else each.name for each in tools]


class Counting(HashingEncoder):
    """It also knows one pair of synonyms."""

    def __init__(self):
        self.texts = []

    def embed(self, texts):
        self.texts += texts
        return super().embed([text.replace("umbrella", "rain") for text in texts])


@pytest.fixture(autouse=True)
def own_cache(private_cache, tmp_path, monkeypatch):
    monkeypatch.setenv("RATH_CACHE_DIR", str(tmp_path / "cache"))


@pytest.mark.parametrize("encoder", [None, HashingEncoder()])
@pytest.mark.parametrize(
    ("query", "expected"),
    [
        ("I want my money back", ["refund"]),
        ("weather in Oslo", ["getWeatherForecast"]),
        ("forecasts", ["getWeatherForecast"]),
        ("invoices", ["refund"]),
        ('refund" OR (* NEAR \0\ud800', ["refund"]),
        ("xylophone", []),
        ("", []),
    ],
    ids=ascii,
)
def test_a_search_reads_names_descriptions_and_parameters(encoder, query, expected):
    search = rath.ToolSearch([getWeatherForecast, refund], encoder=encoder)
    assert names(search.search(query)) == names(asyncio.run(search.asearch(query))) == expected


def test_an_exact_name_comes_first_and_the_limit_holds():
    tools = [rath.tool(refund, name=f"get_stock{end}", description="Get stock.") for end in "123"]
    search = rath.ToolSearch([*tools, rath.tool(refund, name="get")], limit=2)
    assert names(search.search("get", limit=3)) == ["get", "get_stock1", "get_stock2"]
    assert len(found(search, "stock")["tools"]) == 2


@pytest.mark.parametrize("vendor", [ChatServer, ResponsesServer, AnthropicServer, GeminiServer])
def test_the_model_searches_and_calls_while_the_requests_tools_stay_small_and_the_same(vendor):
    searching = ToolCall("a", "search_tools", '{"query": "money back"}')
    calling = ToolCall("b", "call_tool", '{"name": "refund", "arguments": {"order": 7}}')
    agent = rath.Agent(tools=[rath.ToolSearch([*filler(30), refund])])
    with vendor(searching, calling, "Done.") as server:
        if vendor in (ChatServer, ResponsesServer):
            api = "chat" if vendor is ChatServer else "responses"
            provider = rath.Provider("openai/m", base_url=server.url, api=api)
        else:
            provider = server.provider()
        assert agent.run("Refund order 7.", provider=provider).text == "Done."
    bodies = server.requests
    [sent] = {json.dumps(body["tools"]) for body in bodies}
    assert len(sent) < 2000 and "refund" not in sent
    assert "The number on the invoice" in json.dumps(bodies[1])
    assert "Refunded 5 for 7." in json.dumps(bodies[2])
    if vendor is GeminiServer:  # It pairs a result with its call by name.
        assert bodies[2]["contents"][-1]["parts"][0]["function_response"]["name"] == "call_tool"


def test_a_disabled_tool_is_not_found_and_takes_no_place():
    def is_admin(ctx):
        return ctx.deps == "admin"

    secret = [rath.tool(refund, name=f"refund_{n}", enabled=is_admin) for n in range(8)]
    search = rath.ToolSearch([*secret, rath.tool(refund, name="pay")])
    assert names(found(search, "refund money", deps="guest")["tools"]) == ["pay"]
    assert names(found(search, "refund money", deps="admin")["tools"]) == names(secret[:5])
    assert found(search, "refund_3", deps="guest").startswith("No tool matches")


def test_a_result_has_the_schema_and_the_instructions_and_is_never_cut():
    careful = rath.tool(refund, instructions="Ask first.")
    assert found(rath.ToolSearch([careful]), "refund") == {
        "tools": [
            {"name": "refund", "description": careful.description, "arguments": careful.schema}
        ],
        "instructions": ["Ask first."],
    }
    large = [rath.tool(refund, name=name, description="word " * 8000) for name in "abc"]
    assert names(found(rath.ToolSearch(large), "word")["tools"]) == ["a", "b"]


def test_an_mcp_servers_tools_are_found_and_called_also_after_it_was_closed():
    command = [sys.executable, str(Path(__file__).parents[1] / "support" / "mcp_raw_server.py")]
    with rath.MCP(command, prefix="m_", env={"INSTRUCTIONS": "Be kind."}) as server:
        search = rath.ToolSearch([server, refund])
        before = search.search("m_say")[0]
        assert found(search, "say")["instructions"][0].endswith("m_say says:\nBe kind.")
        server.close()
        assert search.search("m_say")[0] in set(server.tools()) - {before}
        model = scripted(via("m_say", raw='{"content": [{"type": "text", "text": "5"}]}'), "Done.")
        rath.Agent(tools=[search]).run("Hi", provider=model)
    assert model.client.requests[-1].messages[-1].content == "5"


def test_a_resume_in_another_process_needs_no_search(tmp_path):
    def runner(model, encoder):
        search = rath.ToolSearch([rath.tool(refund, approval=True), *filler(3)], encoder=encoder)
        agent = rath.Agent(name="desk", tools=[search], provider=model)
        return rath.Runner(agent, store=rath.open_store(tmp_path / "rath.db"))

    def begin():
        model = scripted(call("search_tools", query="money back"), via("refund", order=7))
        return runner(model, None).run("Refund order 7.", id="r").status

    assert in_child(begin) == "waiting"
    second = runner(model := scripted("Done."), encoder := Counting())
    with second.store as store:
        [approval] = store.get_run("r").pending
        assert (approval.name, approval.arguments) == ("refund", {"order": 7, "amount": 5})
        run = second.resume("r", {approval.id: True})
    with replay(run):
        assert second.workflow.run("Refund order 7.").text == "Done."
    assert model.client.requests[-1].messages[-1].content == "Refunded 5 for 7."
    assert [step.name for step in run.trace if step.kind == "tool"] == ["search_tools", "refund"]
    assert encoder.texts == []


def test_vectors_are_made_once_and_a_damaged_cache_costs_only_time(tmp_path, caplog):
    def embedded(*more):
        search = rath.ToolSearch([getWeatherForecast, *more], encoder=(encoder := Counting()))
        assert names(search.search("umbrella")) == ["getWeatherForecast"]
        return len(encoder.texts) - 2  # Not the probe and the query.

    assert [embedded(), embedded(), embedded(refund), embedded(refund)] == [2, 0, 2, 0]
    [file] = (tmp_path / "cache/search").iterdir()
    content = file.read_bytes()
    assert b"Tomorrow" not in content
    file.write_bytes(content.replace(struct.pack("f", 8**-0.5), struct.pack("f", 0)))
    assert [embedded(), embedded()] == [1, 0]
    file.write_bytes(b"not a database" * 100)
    assert [embedded(), embedded(), embedded()] == [2, 2, 0]
    assert "Cannot use the cache" in caplog.text


def test_without_the_extra_keywords_work_and_a_named_encoder_fails(monkeypatch):
    monkeypatch.delenv("RATH_SEARCH_ENCODER")
    for module in ("onnxruntime", "numpy", "rath.search.vectors"):
        monkeypatch.setitem(sys.modules, module, None)
    assert names(rath.ToolSearch([refund]).search("money")) == ["refund"]
    with pytest.raises(rath.ConfigError, match=r"Tool search with an encoder.*search"):
        rath.ToolSearch([refund], encoder="some/model").index()


@pytest.mark.parametrize(
    ("tools", "options", "message"),
    [
        ([], {}, "needs tools to search"),
        (refund, {}, "takes a list of tools"),
        ([refund, refund], {}, "Two tools are named 'refund'"),
        ([rath.WebSearch()], {}, "cannot be called through call_tool"),
        ([refund], {"limit": 0}, "limit must be"),
        ([refund], {"encoder": 3}, "encoder must be"),
        ([refund], {"prefix": "a b"}, "prefix= takes"),
        ([refund], {"description": None}, "description must be"),
    ],
)
def test_a_bad_setting_is_named(tools, options, message):
    with pytest.raises(rath.ConfigError, match=message):
        rath.ToolSearch(tools, **options)


def test_two_searches_on_one_agent_need_a_prefix():
    money, model = rath.ToolSearch([refund]), scripted("Hello.")
    with pytest.raises(rath.ConfigError, match=r"Two tools are named 'search_tools'.*prefix="):
        rath.Agent(tools=[money, rath.ToolSearch([getWeatherForecast])]).run("Hi", provider=model)
    sky = rath.ToolSearch([getWeatherForecast], prefix="sky_", description="About the weather.")
    rath.Agent(tools=[money, sky]).run("Hi", provider=model)
    offered = model.client.requests[0].tools
    assert names(offered) == ["search_tools", "call_tool", "sky_search_tools", "sky_call_tool"]
    assert offered[2].description.endswith("sky_call_tool. About the weather.")


@pytest.mark.real
def test_the_default_encoder_finds_a_tool_that_shares_no_word():
    search = rath.ToolSearch([refund, getWeatherForecast, *filler(5)])
    assert names(search.search("Will I need an umbrella?", limit=1)) == ["getWeatherForecast"]


def test_a_name_that_means_nothing_does_not_drown_the_description():
    rain = rath.tool(refund, name="_".join(f"x{n}" for n in range(16)), description="rain")
    other = rath.tool(refund, name="sun", description="rain wind snow hail")
    assert names(rath.ToolSearch([other, rain], encoder=Counting()).search("umbrella"))[0] == (
        rain.name
    )
