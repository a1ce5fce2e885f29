import base64
import re
import textwrap
import zlib

import pytest

from rath.errors import DataError
from rath.examples.build_advisor.edit import equip
from rath.examples.build_export import NO_STATS, SAMPLE, STALE, Export
from rath.examples.build_export.file import MAX_BYTES, MAX_CODE_CHARS, MAX_ELEMENTS

XML = SAMPLE.read_text(encoding="utf-8")
BUILD = Export(XML)


def code(xml):
    return base64.urlsafe_b64encode(zlib.compress(xml.encode())).decode()


def bare(body=""):
    return f"<PathOfBuilding2><Build/>{body}</PathOfBuilding2>"


def facts(export):
    parts = export.stats(), export.skills(), export.config(), export.equipped(), export.tree()
    return *parts, export.item("Helmet"), export.jewel(60735)


CODE = code(XML)


def test_only_the_active_sets_are_read():
    assert BUILD.stats()["stats"]["TotalDPS"] == 3.084240796875
    assert [(s["main"], s["enabled"], s["gems"][-1]) for s in BUILD.skills()] == [
        (False, False, "Herald of Ice, level 9, quality 0"),
        (True, True, "Martial Tempo, level 1, quality 0, disabled"),
    ]
    assert BUILD.config() == {
        "enemyLevel": 45,
        "useFrenzyCharges": True,
        "customMods": "+10 to Dexterity\n+5 to Spirit",
    }
    assert BUILD.tree()["nodes"][:3] == [13828, 1140, 15507]
    assert BUILD.equipped()["items"] == {
        "Weapon 1": "Keen Shortbow of the Marsh, MAGIC",
        "Helmet": "Heron's Café Visor, Felt Cap, RARE",
        "Body Armour": "Kiln Coat, Leather Vest, RARE",
    }
    first = Export(re.sub(r'(active\w+)="2"', r'\1="1"', XML))
    assert (first.config(), first.tree()["nodes"]) == ({"enemyLevel": 20}, [13828])
    assert first.equipped()["items"] == {"Helmet": "Felt Cap, NORMAL"}
    assert first.skills()[0]["gems"] == ["Ice Shot, level 3, quality 0"]


def test_item_has_its_implicits_apart_and_only_the_selected_variant():
    helmet = BUILD.item(" HELMET")
    assert helmet["properties"] == ["Item Level: 45"]
    assert helmet["implicits"] == ["{enchant}+12% to Fire Resistance"]
    assert helmet["mods"] == ["+64 to maximum Life", "+18% to Cold Resistance"]
    assert BUILD.jewel(60735)["mods"] == ["4% increased Attack Speed"]
    assert BUILD.item("ring_1") == {"slot": "Ring 1", "note": "It is empty."}
    with pytest.raises(DataError, match="are: 60735"):
        BUILD.jewel(59740)


@pytest.mark.parametrize(
    ("line", "after", "expected"),
    [
        ("{range:0.25}+(20-40)% to Cold Resistance", "", "+25% to Cold Resistance"),
        ("{range:1}{crafted}Adds (1-2) to (3-9)", "", "{crafted}Adds 2 to 9"),
        ("{range:0}-(15-10)% to X", "", "-15% to X"),
        ("{range:0.25}+(-20-20) to X", "", "-10 to X"),
        ("{range:0.5}(0.25-0.5)% of X", "", "0.38% of X"),
        ("+(1-4) to X", "", "+3 to X"),
        ("+(0-10) to X", '<ModRange id="1" range="0.9"/>', "+9 to X"),
        ("{range:nan}+(0-10) to X", "", "{range:nan}+(0-10) to X"),
    ],
)
def test_mod_has_the_value_that_it_rolled(line, after, expected):
    item = f'<Item id="1">Name\nBase\nImplicits: 0\n{line}\n{after}</Item>'
    export = Export(bare(f'<Items>{item}<Slot name="Belt" itemId="1"/></Items>'))
    assert export.item("Belt")["mods"] == [expected]


def test_custom_mod_blocks_placeholders_and_corrupted_gems_are_read():
    config = """<Config><Placeholder name="a" number="82"/><Placeholder name="b" number="1"/>
        <Input name="b" number="2"/><CustomModifierBlock enabled="true">One
        Two</CustomModifierBlock><CustomModifierBlock enabled="false">Off</CustomModifierBlock>
        <CustomModifierBlock>Three</CustomModifierBlock></Config>"""
    gems = """<Skills><Skill><Gem nameSpec="A" level="20" corrupted="true" corruptLevel="1"/>
        <Gem nameSpec="B" corrupted="true" corruptLevel="0"/>
        <Gem nameSpec="C" corrupted="nil" corruptLevel="nil"/></Skill></Skills>"""
    export = Export(bare(config + gems))
    assert export.config() == {"b": 2, "customMods": "One\nTwo\nThree", "defaults": {"a": 82}}
    gems = export.skills()[0]["gems"]
    assert gems == ["A, level 20, corrupted for +1 to level", "B, corrupted", "C"]


def test_gaps_are_said_and_not_filled():
    assert Export(bare()).stats()["note"] == NO_STATS
    assert "note" not in BUILD.stats()
    assert "lacks item 9" in Export(XML.replace('itemId="1"', 'itemId="9"')).item("Helmet")["name"]
    assert Export(XML.replace(",60735", "")).jewel(60735)["allocated"] is False
    assert Export(XML.replace("691.40816741784", "inf")).stats()["stats"]["TotalEHP"] == "inf"


def test_config_text_is_read_as_xml_but_keeps_its_lines():
    value = f"a ]]> &amp;#9;\n&#{'0' * 5000}65; &#x80;"
    export = Export(bare(f'<Config><Input name="mods" string="{value}"/></Config>'))
    assert export.config() == {"mods": "a ]]> &#9;\nA \x80"}


def test_item_in_many_sockets_is_read_once_and_its_title_is_cut():
    sockets = "".join(f'<Socket nodeId="{node}" itemId="1"/>' for node in range(2000))
    item = "n" * 1000 + "\nBase" + "\nA mod" * 200_000
    tree = f"<Tree><Spec><Sockets>{sockets}</Sockets></Spec></Tree>"
    jewels = Export(bare(f'<Items><Item id="1">{item}</Item></Items>{tree}')).tree()["jewels"]
    assert [jewel["jewel"] for jewel in jewels] == ["n" * 100 + ", Base"] * 2000


SAVED = {
    "bom": XML.encode("utf-8-sig"),
    "utf-16": XML.encode("utf-16"),
    "utf-16 declared": XML.replace("UTF-8", "UTF-16").encode("utf-16"),
    "utf-16 with no mark": XML.encode("utf-16-be"),
    "ansi": XML.encode("cp1252"),
    "mac": XML.replace("UTF-8", "macintosh").encode("mac-roman"),
    "no file's encoding": XML.replace("UTF-8", "unicode_escape").encode("cp1252") + b"<!--\\q-->",
    "crlf": XML.replace("\n", "\r\n"),
    "blank lines first": "\n\n " + XML,
    "fenced": f"```xml\n{XML}```",
    "code": CODE,
    "code in utf-16": f"{CODE}\r\n".encode("utf-16"),
    "wrapped": "\r\n".join(textwrap.wrap(CODE, 76)),
    "quoted": f'"{CODE}"',
    "standard base64": CODE.replace("-", "+").replace("_", "/"),
    **{f"no padding {n}": code(XML + " \t" * n).rstrip("=") for n in range(4)},
}


@pytest.mark.parametrize("form", SAVED)
def test_export_as_people_save_it_reads_and_edits_like_the_clean_one(form):
    export = Export(SAVED[form])
    assert facts(export) == facts(BUILD)
    edited = equip(export, "Belt", "É", "B", [])
    assert facts(edited) == facts(equip(BUILD, "Belt", "É", "B", []))
    assert "UTF-16" not in edited.xml


REFUSED = {
    "is empty": " \n",
    "never fetched": "https://builds.invalid/abc",
    "is a link": "builds.invalid/abc",
    "Path of Exile 1": code("<PathOfBuilding><Build/></PathOfBuilding>"),
    "<html>": "<html/>",
    "no <Build>": "<PathOfBuilding2/>",
    "broken .*line": XML[:-40],
    "cut short": CODE[:400],
    "whole share code": CODE[8:],
    "cannot hold ':'": f"My build: {CODE}",
    "More text": base64.b64encode(zlib.compress(XML.encode()) * 2),
    "DOCTYPE": '<!DOCTYPE a [<!ENTITY b "c">]>' + bare("&b;"),
    "define entities": ('<!DOCTYPE a [<!ENTITY b "c">]>' + bare("&b;")).encode("utf-16"),
    "nested": bare("<a>" * 40 + "</a>" * 40),
    "elements": bare("<a/>" * MAX_ELEMENTS),
    "inflates": code(bare(" " * MAX_BYTES)),
    "code is over": "e" * (MAX_CODE_CHARS + 1),
    "export is over": bare(" " * MAX_BYTES),
}


@pytest.mark.parametrize("message", REFUSED)
def test_what_is_no_export_is_refused_with_the_reason(message):
    with pytest.raises(DataError, match=message):
        Export(REFUSED[message])


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_edit_changes_one_value_and_adds_one_item(newline):
    xml = XML.replace("\n", newline)
    edited = equip(Export(xml), "helmet", "A & <b>", "Cap", ["</Item>]]>"], ["Grants Skill: X"])
    item = edited.item("Helmet")
    assert (item["name"], item["mods"]) == ("A & <b>", ["</Item>]]>"])
    assert item["implicits"] == ["Grants Skill: X"]
    assert Export(edited.xml).stats()["note"] == STALE
    rest = re.sub(r"\s*<!-- The stats.*?</Item>", "", edited.xml, count=1, flags=re.DOTALL)
    assert rest == xml.replace('"Helmet" itemId="1"', '"Helmet" itemId="6"')
    assert edited.xml.count("\n") == edited.xml.count(newline)


@pytest.mark.parametrize(
    "items",
    [
        "",
        "<Items />",
        '<Items><ItemSet id="1" title="a/>b"/></Items>',
        "<Items><Slot note=' itemId=\"7\"' name='Belt' itemId = '0'></Slot></Items>",
        '<Items><Slot name="Belt"/><Slot name="Boots" itemId="1"/></Items>',
        '<Items><Item id="9007199254740992">Old</Item><Item id="1e308">Old</Item></Items>',
    ],
)
def test_edit_fits_a_sparse_export(items):
    edited = equip(Export(bare(items)), "Belt", "Name", "Sash", [], rarity="MAGIC")
    named = {slot for slot, name in edited.equipped()["items"].items() if name == "Sash, MAGIC"}
    assert named == {"Belt"}


@pytest.mark.parametrize(
    "text",
    ["a\nb", "a\u2028b", "\0", "\ud800", " ", "Implicits: 9", "{rune}a", "^1a", "----", "a" * 301],
    ids=range(10),
)
def test_text_cannot_forge_a_line_or_a_tag(text):
    for name, base, mods in (text, "B", []), ("A", text, []), ("A", "B", [text]):
        with pytest.raises(DataError, match="one plain line"):
            equip(BUILD, "Belt", name, base, mods)
