"""Any file ends in a sound result or a `DataError`."""

import json
import random
from contextlib import suppress

import pytest

from rath.errors import DataError
from rath.routing import read_examples
from tests.support.example_files import (
    HEAD,
    PAIRS,
    as_excel_saves_it,
    lines,
    table,
    unzipped,
    workbook,
    zipped,
)
from tests.support.mutations import mutated

TEXTS = [
    *(table(head=head, delimiter=mark) for head in (HEAD, None) for mark in ",;\t"),
    "```csv\nsep=|\nTitle\n" + table([p[::-1] for p in PAIRS], ["Intent", "Query"], delimiter="|"),
    lines(),
    json.dumps(PAIRS),
    json.dumps({"examples": [{"text": text, "label": label} for text, label in PAIRS]}),
]
TEXT_WORDS = [
    *(mark.encode() for mark in ',;\t|"\n\r\\[]{}: #\xa0\ufeff\u200b\x1c\u2028'),
    *b'"" text label null [] {} [[ "a":1 \\ud800 \\u0000 1e999 NaN sep= ``` //'.split(),
    *(b"9" * 5000, b"[" * 2000, b'{"a":' * 2000, b"\n,", b"\n# "),
]
BOOK = workbook(lambda book: book["A"].merge_cells("B2:B3"), A=[HEAD, *PAIRS])
PARTS = {name: xml for name, xml in unzipped(BOOK).items() if "sheet" in name or "workbook" in name}
SHARED = as_excel_saves_it()
VALUES = [*b"-1 0 7 99999999999 1e9 A0 B9999999 ZZZ1 A1:B9999999 B3:A1 s b e str ../.. /".split()]
VALUES += [b"", b"_x0000_", b"_xD800_", b"hidden", b"9" * 5000]
ELEMENTS = b"<c/> <row/> <v/> <f/> <is/> <si/> <sheet/> <mergeCell/> <c><v>1</v></c>".split()
OPTIONS = [
    *[{}] * 5,
    *({"labels": ["billing", "tech_support"]}, {"separator": " "}, {"separator": "\\"}),
    *({"text_column": 1, "label_column": 2}, {"label_column": 3}, {"text_column": ""}),
]


def text_file(rng):
    data = rng.choice(TEXTS).encode(rng.choice(["utf-8"] * 8 + ["cp1252", "utf-16"]))
    return mutated(rng, data[: rng.choice([None, None, 30])], TEXT_WORDS)


def workbook_with_bad_xml(rng):
    parts = rng.choice([PARTS, SHARED])
    name = rng.choice([*parts])
    mark, words = rng.choice([(b'"', VALUES), (b">", [*VALUES, *ELEMENTS])])
    pieces = parts[name].split(mark)
    for _ in range(rng.randint(1, 3)):
        at, word = rng.randrange(len(pieces)), rng.choice(words)
        pieces[at] = word if mark == b'"' and at % 2 else word * (mark == b">") + pieces[at]
    return zipped(parts | {name: mark.join(pieces)})


def workbook_with_bad_zip(rng):
    data = zipped(PARTS)
    at = rng.choice([4, data.index(b"PK\x01\x02")])
    return data[:at] + mutated(rng, data[at:])


def read_or_refuse(path, options):
    with suppress(DataError):
        examples = read_examples(path, **options)
        assert examples
        for text, label in examples:
            assert text.strip() and label != "" and b"\0" not in f"{text}{label}".encode()


@pytest.mark.parametrize("make", [text_file, workbook_with_bad_xml, workbook_with_bad_zip])
def test_damaged_example_file_is_read_or_refused(tmp_path, make):
    rng, path = random.Random(0), tmp_path / "examples"
    for _ in range(150):
        path.write_bytes(make(rng))
        read_or_refuse(path, rng.choice(OPTIONS))
