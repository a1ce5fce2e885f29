"""The tools that need an engine, on the stand-in's made-up data."""

import pytest

from rath.examples.build_advisor import Deps, Engine, advisor
from rath.examples.build_advisor.edit import equip
from rath.examples.build_export import SAMPLE, Export
from rath.testing import call, scripted
from tests.support.advisor import ask, names, stand_in

BUILD = Export.read(SAMPLE)


@pytest.fixture(scope="module")
def deps(tmp_path_factory):
    with Engine(stand_in(tmp_path_factory.mktemp("engine"))) as engine:
        yield Deps(BUILD, engine=engine)


def make(base, *mods, slot="Ring 1", **more):
    return call("create_item", slot=slot, name="Thaw", base=base, mods=mods, **more)


def test_stats_are_computed_for_an_export_without_any_and_say_what_they_leave_out(deps):
    found, _ = ask(Deps(Export(BUILD.without_stats()), engine=deps.engine), call("get_build_stats"))
    assert (found["stats"]["ColdResist"], "note" in found) == (18, False)
    assert found["left_out_of_stats"]["results"] == [
        "Weapon 1: Keen Shortbow of the Marsh, MAGIC",
        "Body Armour: Kiln Coat, Leather Vest, RARE",
        "Jewel 60735: Two Moods, Emerald, UNIQUE",
        "Gem: Unheard Of",
        "Passive nodes that are unknown or not connected: 22",
    ]


def test_new_item_has_its_bases_implicit_and_the_saved_file_has_the_new_stats(deps):
    made, session = ask(deps, make("frost ring", "+(1-9)% to Cold Resistance", "Warm", "+1 to X"))
    assert made["matched_mods"] == ["+15% to Cold Resistance", "+5% to Cold Resistance", "+1 to X"]
    assert made["unmatched_mods"] == ["Warm"]
    assert made["warnings"] == ["+1 to X: No prefix or suffix of this base gives this mod."]
    assert (made["stats_before"]["ColdResist"], made["stats_after"]["ColdResist"]) == (18, 38)
    saved = Export(session.artifacts[-1].data).stats()
    assert (saved["stats"].keys(), "note" in saved) == ({"ColdResist", "Loads"}, False)
    assert saved["stats"]["ColdResist"] == 38


@pytest.mark.parametrize(
    ("wrong", "message"),
    [
        (make("Frost Rign"), "Near names: Frost Ring"),
        (make("Felt Cap"), "does not accept Felt Cap in Ring 1"),
        (make("Frost Ring", "Felt Cap"), "is a base, not a mod"),
        (call("analyze_gear_mods", slot="Ring 1"), "Ring 1 is empty"),
        (call("analyze_gear_mods", slot="Weapon 1"), "did not accept"),
        (call("search_bases", slot="Hat"), "one of: Charm, Helmet, Ring"),
        (call("search_gems", tags=["Icy"]), "Use: Attack, Cold, Spell"),
        (call("search_mods", tag="icy"), "no tag 'icy'"),
        (call("query_passive_stats", stat="%"), "Name a stat"),
    ],
)
def test_a_wrong_call_says_what_is_right_and_edits_nothing(deps, wrong, message):
    found, stats, session = ask(deps, wrong, call("get_build_stats"))
    assert message in found["error"]
    assert (session.artifacts, stats["stats"]["ColdResist"]) == ((), 18)


def analyzed(deps, mods, level=45, rarity="RARE"):
    build = equip(BUILD, "Helmet", "Hat", "Felt Cap", mods, rarity=rarity, item_level=level)
    return ask(Deps(build, engine=deps.engine), call("analyze_gear_mods", slot="helmet"))[0]


def test_tier_counts_only_what_rolls_on_the_base(deps):
    assert analyzed(deps, ["+18% to Cold Resistance"])["results"] == [
        {
            "mod": "+18% to Cold Resistance",
            "affix": "of Down",
            "type": "suffix",
            "tier": 2,
            "tiers": 3,
            "range": "+(11-21)% to Cold Resistance",
            "roll_percent": 70,
            "item_level_allows_better": True,
            "best_allowed": {"tier": 1, "range": "+(22-30)% to Cold Resistance"},
        }
    ]


@pytest.mark.parametrize(
    ("level", "allows"), [(39, False), (40, True), (None, "unknown: the item has no level")]
)
def test_better_tier_depends_on_the_items_level(deps, level, allows):
    [mod] = analyzed(deps, ["+18% to Cold Resistance"], level)["results"]
    assert mod["item_level_allows_better"] == allows


def test_hybrid_ambiguous_and_summed_mods_are_told_apart(deps):
    mods = ["7% increased Armour", "+62 to maximum Life", "+50% to Cold Resistance"]
    hybrid, summed = analyzed(deps, mods)["results"]
    assert (hybrid["affix"], hybrid["could_also_be"]) == ("Padded", ["Hale (prefix, tier 1)"])
    assert "sum of two" in summed["note"]
    assert "not analyzed" in analyzed(deps, mods, rarity="UNIQUE")["error"]


def test_passives_have_names_kinds_sums_and_distances(deps):
    tree, evasion, wider, ascendancy, _ = ask(
        deps,
        call("get_passive_tree"),
        call("query_passive_stats", stat="evasion"),
        call("query_passive_stats", stat="evasion", radius=4),
        call("get_unallocated_ascendancy"),
    )
    kinds = "keystones", "notables", "ascendancy", "masteries", "small_nodes"
    expected = "Stoic", "Swift", "Tracker", "Art of Snow", "Nimble"
    assert [names(tree[kind]) for kind in kinds] == [[name] for name in expected]
    assert tree["jewel_sockets"]["results"][0]["jewel"].startswith("Two Moods")
    assert evasion["totals"]["results"] == [
        {"stat": "25% increased Evasion", "nodes": 2},
        {"stat": "2% more Evasion per 5 Rage", "nodes": 2},
    ]
    assert (names(evasion["nearby"]), names(wider["nearby"])) == (["Near"], ["Near", "Far"])
    assert (names(ascendancy["taken"]), names(ascendancy["free"])) == (["Tracker"], ["Trapper"])


@pytest.mark.parametrize(
    ("search", "expected"),
    [
        (call("search_gems", query="cold"), ["Colder", "Sleet"]),
        (call("search_gems", query="cold", type="active"), ["Sleet"]),
        (call("search_gems", tags=["cold", "SPELLS"]), ["Sleet"]),
        (call("search_uniques", query="spirit", slot="Ring 2"), ["Icicle"]),
        (call("search_uniques", slot="Helmet"), []),
        (call("search_uniques", max_level=29), []),
        (call("search_uniques", min_level=31), []),
        (call("list_charms"), ["Warm Charm"]),
        (call("search_runes", query="cold res", slot="Helmet"), ["Snow Rune"]),
        (call("search_runes", query="adds", slot="Helmet"), []),
        (call("search_runes", slot="Ring 1"), []),
        (call("search_bases", query="cold", slot="rings"), ["Frost Ring"]),
    ],
)
def test_search_finds_what_fits(deps, search, expected):
    found, _ = ask(deps, search)
    assert (names(found), "more" in found) == (expected, False)


def test_mods_are_filtered_by_their_tag_by_a_bases_tag_and_by_base(deps):
    filters = {"tag": "cold"}, {"tag": "ring"}, {"query": "cold", "base": "Felt Cap"}
    *found, _ = ask(deps, *(call("search_mods", **each) for each in filters))
    assert [[len(mod["tiers"]) for mod in page["results"]] for page in found] == [[4], [4], [3]]


def test_a_long_result_is_cut_and_says_so(deps):
    found, _ = ask(deps, call("search_gems"))
    assert (len(found["results"]), found["total"], found["more"][:6]) == (20, 27, "7 more")


def test_instructions_and_tools_fit_what_the_run_has(deps):
    def first_request(deps):
        model = scripted("Hi.")
        advisor.run("Hi", provider=model, deps=deps)
        [request] = model.client.requests
        return request.messages[0].content, len(request.tools)

    (full, many), (bare, few) = first_request(deps), first_request(Deps(BUILD))
    assert (many, few) == (17, 8)
    steps = "get_item", "search_bases", "search_mods", "create_item", "unmatched_mods"
    assert sorted(steps, key=full.index) == list(steps)
    assert ("--pob" in bare, "--pob" in full, "search_bases" in bare) == (True, False, False)
    for fact in "two flasks", "three charms", "spirit", "runes", "no gem sockets", "never from mem":
        assert fact in full and fact in bare
