"""Against the clone that `RATH_POB` names. The values are those of its version 0.3.0."""

import pytest

from rath.errors import DataError
from rath.examples.build_advisor import Deps, Engine, TradeSite, advisor
from rath.examples.build_export import SAMPLE, Export
from rath.testing import call, scripted
from tests.support.advisor import REAL_POB, ask, names, needs_pob, results
from tests.support.trade_server import TradeServer

pytestmark = needs_pob
BUILD = Export.read(SAMPLE)


@pytest.fixture(scope="module")
def engine():
    with Engine(REAL_POB) as engine:
        yield engine


def fresh_stats(export):
    with Engine(REAL_POB) as other:
        return other.compute(export).export.stats()["stats"]


def make(slot, base, *mods):
    return call("create_item", slot=slot, name="Thaw", base=base, mods=mods)


def test_the_sample_loads_whole_and_has_the_stats_that_it_states(engine):
    computed = engine.compute(BUILD)
    assert computed.left_out == []
    assert BUILD.stats()["stats"].items() <= computed.export.stats()["stats"].items()


def test_a_conversation_with_every_tool_fixes_cold_resistance(engine, tmp_path):
    calls = [
        *map(call, ("get_skill_list", "get_config", "get_equipped_items", "get_passive_tree")),
        *map(call, ("get_unallocated_ascendancy", "list_charms")),
        call("get_jewel", node_id=60735),
        call("get_item", slot="Ring 1"),
        call("analyze_gear_mods", slot="Helmet"),
        call("query_passive_stats", stat="evasion"),
        call("search_gems", query="cold", type="support"),
        call("search_uniques", query="dream", slot="Ring 1"),
        call("search_runes", query="cold resistance", slot="Helmet"),
        call("search_bases", query="cold resistance", slot="Ring 1"),
        call("search_mods", query="cold resistance", base="Sapphire Ring"),
        call("search_trade", category="ring", stats=[{"stat": "cold resistance", "min": 60}]),
        call("check_currency_price", currency="divine"),
        make("Ring 1", "Sapphire Ring", "Lots of cold protection"),
        make(
            "Ring 1",
            "Sapphire Ring",
            "+45% to Cold Resistance",
            "+16% to all Elemental Resistances",
        ),
        call("get_build_stats"),
    ]
    model = scripted(*calls, "Fixed.")
    with TradeServer() as server:
        deps = Deps(BUILD, TradeSite("Test", url=server.url), engine)
        session = advisor.run("Fix my cold resistance.", provider=model, deps=deps)
    answers = results(session)
    got = {each.name: answer for each, answer in zip(calls, answers, strict=True)}
    assert len(got) == len(model.client.requests[0].tools) == 19
    assert [answer for answer in answers if "error" in answer] == []

    assert names(got["get_passive_tree"]["keystones"]) == ["Oasis"]
    assert "Gathering Winds" in names(got["get_unallocated_ascendancy"]["taken"])
    assert "Thawing Charm" in names(got["list_charms"])
    cold = got["analyze_gear_mods"]["results"][1]
    assert (cold["tier"], cold["roll_percent"], cold["best_allowed"]["tier"]) == (6, 50, 5)
    totals = [total["stat"] for total in got["query_passive_stats"]["totals"]["results"]]
    assert totals == ["20% increased Evasion Rating", "+16 to Evasion Rating"]
    assert "Cold Mastery" in names(got["search_gems"])
    assert names(got["search_uniques"]) == ["Dream Fragments"]
    assert "Glacial Rune" in names(got["search_runes"])
    assert names(got["search_bases"]) == ["Sapphire Ring"]
    assert got["search_mods"]["results"][0]["tiers"][0]["lines"] == ["+(41-45)% to Cold Resistance"]

    first, second, reported = answers[-3:]
    assert (first["unmatched_mods"], second["unmatched_mods"]) == (["Lots of cold protection"], [])
    assert (first["stats_before"]["ColdResist"], second["stats_after"]["ColdResist"]) == (-22, 64)
    (tmp_path / "new.xml").write_text(session.artifacts[-1].data, encoding="utf-8")
    saved = Export.read(tmp_path / "new.xml")
    assert fresh_stats(saved) == reported["stats"] == saved.stats()["stats"]
    assert second["stats_after"].items() <= reported["stats"].items()


@pytest.mark.parametrize(
    "edits",
    [
        [make("Weapon 2", "Broadhead Quiver"), make("Weapon 1", "Wooden Club")],
        [make("Weapon 1", "Withered Wand"), make("Weapon 2", "Splintered Tower Shield")],
        [make("Amulet", "Jade Amulet", "Allocates Honed Instincts"), make("Belt", "Linen Belt")],
    ],
    ids=["off hand ruled out", "granted skills", "granted passive"],
)
def test_edits_in_place_agree_with_a_fresh_load(engine, edits):
    *made, reported, session = ask(Deps(BUILD, engine=engine), *edits, call("get_build_stats"))
    assert ["error" in each for each in made] == [False, False]
    assert "left_out_of_stats" not in reported
    assert fresh_stats(Export(session.artifacts[-1].data)) == reported["stats"]


def test_a_bow_brings_back_the_quiver_that_a_load_had_dropped(engine):
    _, session = ask(Deps(BUILD, engine=engine), make("Weapon 2", "Broadhead Quiver"))
    build = Export(session.artifacts[-1].data.replace("Keen Shortbow", "Keen Wooden Club"))
    assert engine.compute(build).left_out == ["Weapon 2: Thaw, Broadhead Quiver, RARE"]
    _, session = ask(Deps(build, engine=engine), make("Weapon 1", "Shortbow"))
    saved = Export(session.artifacts[-1].data)
    assert fresh_stats(saved) == saved.stats()["stats"]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (' targetVersion="0_1"', "", "targetVersion"),
        (' classId="0"', "", "classId"),
        ('treeVersion="0_1"', 'treeVersion="99"', "Unknown Passive Tree Version"),
    ],
)
def test_a_build_that_does_not_load_is_an_error(engine, old, new, message):
    engine.compute(BUILD, reload=True)
    with pytest.raises(DataError, match=message):
        engine.compute(Export(BUILD.xml.replace(old, new)))


def test_what_the_engine_drops_is_named(engine):
    xml = BUILD.xml.replace("Leather Vest", "Paper Vest").replace("Martial Tempo", "Zzz")
    left_out = engine.compute(Export(xml)).left_out
    assert left_out == ["Body Armour: Kiln Coat, Paper Vest, RARE", "Gem: Zzz"]
