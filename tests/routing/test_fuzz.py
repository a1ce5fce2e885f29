"""Any file ends in a sound result or a `DataError`."""

import hashlib
import json
import random
import struct
from contextlib import suppress

import pytest

from rath.errors import ConfigError, DataError
from rath.routing import Classifier, read_examples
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
from tests.support.hashing_encoder import HashingEncoder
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


ENCODER = HashingEncoder()
JUNK = [None, True, -1, 0, 1.5, 10**30, "", "a\0", [], [[]], [-1, -1], ["a", ""], {}, [2**62] * 40]
NUMBERS = [0, -1, 0.5, 2, 1e-40, 1e5, -1e5, 3e38, -3e38, float("nan"), float("inf")]


def classifier_file(rng, data):
    """A file whose checksum is right, though its header or its numbers are not."""
    line, _, body = data[:-32].partition(b"\n")
    header = json.loads(line)
    match rng.randrange(5):
        case 0:
            header[rng.choice([*header])] = rng.choice(JUNK)
        case 1:
            shape = rng.choice([header["shapes"], header["labels"], *header["shapes"]])
            shape[rng.randrange(len(shape))] = rng.choice(JUNK)
        case _:  # The small arrays are at the end.
            at = len(body) - 4 * rng.randint(1, rng.choice([20, len(body) // 4]))
            body = body[:at] + struct.pack("<f", rng.choice(NUMBERS)) + body[at + 4 :]
    line = json.dumps(header).encode()
    data = (mutated(rng, line, TEXT_WORDS) if rng.random() < 0.1 else line) + b"\n" + body
    return data + hashlib.sha256(data).digest()


def load_or_refuse(path):
    with suppress(DataError, ConfigError):
        classifier = Classifier.load(path, encoder=ENCODER)
        guess = classifier.predict("reset my order")
        assert guess.label in (*classifier.labels, None) and all(classifier.labels)
        assert 0 <= guess.confidence <= 1 and 0 <= classifier.threshold(0.1) <= 1


def test_forged_classifier_file_gives_sound_guesses_or_is_refused(tmp_path):
    rng, path = random.Random(0), tmp_path / "routes.rath"
    Classifier.fit(PAIRS, encoder=ENCODER).save(path)
    data = path.read_bytes()
    for _ in range(150):
        path.write_bytes(classifier_file(rng, data))
        load_or_refuse(path)
