"""Any export ends in a `DataError`, or in a build that every tool can read and edit."""

import base64
import json
import random
import re
import zlib

import pytest

from rath.errors import DataError
from rath.examples.build_advisor.edit import equip
from rath.examples.build_export import SAMPLE, Export
from tests.support.mutations import mutated

XML = SAMPLE.read_bytes()
VALUES = b"0 1 2 -1 1.5 1e308 9007199254740993 inf nan true Belt ,, &#10; &amp;#xD800;".split()
VALUES += [b"", b"9" * 5000, b"&amp;#" + b"9" * 5000 + b";", b"&#" + b"0" * 5000 + b"65;"]
MARKUP = [
    *b"<Items/> <Item/> <Slot/> <ItemSet/> <Spec/> <Build/> <Input/> <Gem/> <!--a--> <?a?>".split(),
    *(b"Rarity:", b"Implicits: 9999\n", b"{variant:,}", b"Selected Variant:\n", b"<![CDATA[<]]>"),
    *(b'<Slot name="belt"/>', b'<Item id="1"/>', b"<Input string=''/>", b"<a>" * 40),
    *(b"{range:}+(1-2)", b"<ModRange/>", b"<Placeholder/>", b"<CustomModifierBlock/>"),
]
ENCODINGS = b"utf-7 utf-16 unicode_escape idna punycode hex undefined cp037 shift_jis".split()


def with_odd_values(rng):
    pieces = re.split(rb'(?<==")([^"]*)', XML)
    for _ in range(rng.randint(1, 8)):
        pieces[rng.randrange(5, len(pieces), 2)] = rng.choice(VALUES)
    return b"".join(pieces)


def with_odd_lines(rng):
    lines = XML.splitlines(keepends=True)
    for _ in range(rng.randint(1, 4)):
        at = rng.randrange(2, len(lines))
        lines[at : at + rng.randrange(2)] = [rng.choice([b"", *MARKUP])]
    return b"".join(lines)


def with_odd_bytes(rng):
    code = base64.urlsafe_b64encode(zlib.compress(XML))
    declared = XML.replace(b"UTF-8", rng.choice(ENCODINGS)).replace("é".encode(), b"\xe9\\q")
    data = rng.choice([XML, code, declared, XML.decode().encode("utf-16")])
    return mutated(rng, data, [*MARKUP, b"%", b"=", b"```", b"\\ud800"])


def read_and_edit_or_refuse(data):
    try:
        export = Export(data)
    except DataError:
        return
    facts = [export.stats(), export.skills(), export.config(), export.equipped(), export.tree()]
    facts += [export.item("Helmet"), *(export.jewel(j["node_id"]) for j in export.tree()["jewels"])]
    json.dumps(facts, allow_nan=False, ensure_ascii=False).encode()
    for slot, other in ("Belt", "Helmet"), ("Helmet", "Weapon 1"):
        edited = equip(export, slot, "Name", "Base", ["A mod"])
        assert edited.item(slot)["mods"] == ["A mod"]
        assert edited.item(other) == export.item(other)


@pytest.mark.parametrize("make", [with_odd_values, with_odd_lines, with_odd_bytes])
def test_damaged_export_is_read_and_edited_or_refused(make):
    rng = random.Random(0)
    for _ in range(100):
        read_and_edit_or_refuse(make(rng))
