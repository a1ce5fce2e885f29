import json

import pytest

import rath
from rath import events
from rath.examples.build_advisor import Deps, advisor
from rath.examples.build_export import NO_STATS, SAMPLE, STALE, Export
from rath.llm import ToolCall
from rath.testing import call, scripted
from tests.support.advisor import ask, results
from tests.support.chat_server import ChatServer

DEPS = Deps(Export.read(SAMPLE))


def make(slot, name):
    return call("create_item", slot=slot, name=name, base="Base", mods=["+1 to Spirit"])


def test_each_reading_tool_gives_its_part_of_the_export():
    plain = "build_stats", "skill_list", "config", "equipped_items", "passive_tree"
    calls = [call(f"get_{name}") for name in plain]
    calls += call("get_item", slot="Helmet"), call("get_jewel", node_id=60735)
    session = advisor.run("All.", provider=scripted(calls, "Done."), deps=DEPS)
    e = DEPS.export
    whole = [e.stats(), e.skills(), e.config(), e.equipped(), e.tree()]
    assert results(session) == [*whole, e.item("Helmet"), e.jewel(60735)]


def test_edits_build_on_each_other_within_a_round_and_across_turns():
    calls = [make("Ring 1", "One"), make("Ring 2", "Two"), call("get_item", slot="Ring 1")]
    first = advisor.run("Rings.", provider=scripted(calls, "Done."), deps=DEPS)
    assert results(first)[-1]["name"] == "One"
    restored = rath.Session.from_json(first.to_json())
    model = scripted(make("Belt", "Three"), call("get_build_stats"), "Done.")
    second = advisor.run(restored.user("A belt."), provider=model, deps=DEPS)
    last = Export(second.artifacts[-1].data)
    assert [last.item(s)["name"] for s in ("Ring 1", "Ring 2", "Belt")] == ["One", "Two", "Three"]
    assert all(STALE in result["note"] for result in results(second)[-2:])
    assert "Ring 1" in DEPS.export.equipped()["empty"]


def test_wrong_slot_goes_back_to_the_model_and_edits_nothing():
    session = advisor.run("A hat.", provider=scripted(make("Hat", "A"), "Sorry."), deps=DEPS)
    assert "Helmet" in results(session)[0]["error"]
    assert session.artifacts == ()


def test_trade_tools_are_offered_only_with_a_client():
    class Market:
        def search(self, query):
            return [query]

        async def price(self, currency):
            return {currency: 3}

    calls = [call("search_trade", query="ring"), call("check_currency_price", currency="orb")]
    without, market = scripted(calls, "No."), scripted(calls, "Yes.")
    assert all("error" in r for r in results(advisor.run("Buy.", provider=without, deps=DEPS)))
    session = advisor.run("Buy.", provider=market, deps=Deps(DEPS.export, Market()))
    assert results(session) == [["ring"], {"orb": 3}]
    assert [len(model.client.requests[0].tools) for model in (without, market)] == [8, 10]
    search = call("search_trade", base="Ring", max_price=2, stats=[{"stat": "life", "min": 9}])
    found, _ = ask(Deps(DEPS.export, Market()), search)
    assert found == ["Ring, life at least 9, for at most 2 Exalted Orb"]


def test_model_is_told_of_missing_stats_before_it_asks():
    model = scripted("None.")
    empty = Export("<PathOfBuilding2><Build/></PathOfBuilding2>")
    advisor.run("DPS?", provider=model, deps=Deps(empty))
    assert NO_STATS in model.client.requests[0].messages[0].content


def test_missing_deps_are_named():
    with pytest.raises(rath.ConfigError, match="deps=Deps"):
        advisor.run("Hi", provider=scripted())


def test_it_stops_after_twenty_rounds():
    with pytest.raises(rath.LimitError) as raised:
        advisor.run("Go.", provider=scripted(*[call("get_config")] * 30), deps=DEPS)
    assert sum(step.kind == "tool" for step in raised.value.trace) == 20


def test_events_come_in_order_after_earlier_turns_given_as_pairs():
    pairs = [("user", "Hi"), ("assistant", "Hello."), ("user", "A ring.")]
    read = ToolCall("a", "get_item", '{"slot": "Helmet"}')
    edit = ToolCall("b", "create_item", make("Ring 1", "One").arguments)
    with ChatServer(read, edit, "Equipped.") as server:
        provider = rath.Provider("openai/m", base_url=server.url, api_key="test")
        seen = list(advisor.stream(rath.Session.from_messages(pairs), provider=provider, deps=DEPS))
    assert [(m["role"], m["content"]) for m in server.requests[0]["messages"][1:]] == pairs
    assert "PathOfBuilding2" not in json.dumps(server.requests)
    assert [type(event) for event in seen] == [
        *[events.ToolCallStarted, events.ToolCallFinished] * 2,
        *[events.TextDelta] * 2,
        events.ArtifactProduced,
        events.Done,
    ]
    assert seen[1].size_bytes == len(seen[1].result.encode()) > len(seen[1].result)
    assert (seen[-1].usage.input_tokens, seen[-1].usage.output_tokens) == (30, 15)
    kinds = [step.kind for step in seen[-1].trace]
    assert kinds == ["request", "tool", "request", "tool", "artifact", "request"]
