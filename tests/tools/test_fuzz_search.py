"""A damaged document is read or named, and a damaged index is made again."""

import sqlite3
from contextlib import closing

import pytest

import rath
from rath.errors import DataError
from rath.search.documents import read_passages
from tests.support.documents import DOCUMENTS, search_over
from tests.support.hashing_encoder import HashingEncoder
from tests.tools.fuzzing import mutated, rounds

PIECES = [b"\0", b"\xff", b"<", b"<![", b"<!--", b"&#xD800;", b"&#" + b"9" * 5000 + b";", b"<h1>"]
PIECES += [
    b"#",
    b"\n",
    b"===\n",
    b"9" * 30,
    b"\t" * 1500,
    b"<<",
    b"1 0 R",
    b'<meta charset="idna">',
]
TABLES = {
    "table.csv": 'Title\n\n,"a,b",c\nd,,e\n' * 3,
    "table.md": "| | a | b |\n|-|-|-|\n| c | | d |\n" * 3,
    "table.html": "<table><tr><th colspan=2>a<th rowspan=2>b<tr><td><table><td>c</table>" * 3,
}


def bodies(folder, name, data):
    (folder / name).write_bytes(data)
    return [passage.body for passage in read_passages(folder / name, name)]


@pytest.mark.parametrize("name", ["tight.md", "a.rst", "a.HTML", "a.docx", "a.pdf", *TABLES])
def test_document_gives_passages_or_is_named(tmp_path, name):
    whole = (DOCUMENTS | TABLES)[name]
    whole = whole.encode() if isinstance(whole, str) else whole
    for rng in rounds(80):
        try:
            found = bodies(tmp_path, name, mutated(rng, whole, PIECES))
        except DataError as error:
            assert str(error).startswith(name)
        else:
            assert all(body.strip().encode() and len(body) <= 700 for body in found)


def test_long_white_space_makes_no_blank_passage(tmp_path):
    assert bodies(tmp_path, "a.txt", b"a" + b"\t" * 1500 + b"b") == ["a", "b"]


@pytest.mark.parametrize("start", [b"<a ", b"<!--", b"<a b='"])
def test_tags_that_never_end_are_not_text(tmp_path, start):
    assert bodies(tmp_path, "a.html", b"<p>R&D" + start * 20_000) == ["R&D"]


def test_text_at_the_very_end_of_a_page_is_read(tmp_path):
    assert bodies(tmp_path, "a.html", b"<p>1 < 2 at AT&T") == ["1 < 2 at AT&T"]


def test_accents_are_composed_a_passage_at_a_time(tmp_path):
    first, second, *_ = bodies(tmp_path, "a.txt", ("e" + "\u0301\u0323" * 20_000).encode())
    assert first.startswith("\u1eb9")
    assert set(second) == {"\u0301", "\u0323"}  # Sorting the whole run would put one kind first.


@pytest.fixture
def index(tmp_path):
    """An index's file, and a search that opens it afresh."""
    options = {"encoder": HashingEncoder(), "index_dir": tmp_path / "index"}
    search_over(tmp_path / "docs", {"a.md": "Our dog policy.", "b.md": "Cars."}, **options).index()
    [file] = (tmp_path / "index").iterdir()
    return file, lambda: rath.FileSearch(tmp_path / "docs", **options).search("dog")


def test_search_works_whichever_byte_of_the_index_changes(index):
    file, search = index
    whole = file.read_bytes()
    used = [at for at, byte in enumerate(whole) if byte]
    for rng in rounds(15):
        data = bytearray(whole)
        data[rng.choice(used)] = rng.randrange(256)
        file.write_bytes(data)
        assert search()


@pytest.mark.parametrize(
    "damage",
    [
        f"UPDATE vectors SET vector = x'{'ff' * 2048}'",
        "PRAGMA writable_schema = ON; UPDATE sqlite_master SET sql = 'CREATE ' || x'ff'",
    ],
    ids=lambda damage: damage[:40],
)
def test_index_with_impossible_values_is_made_again(index, damage):
    file, search = index
    before = search()
    with closing(sqlite3.connect(file)) as db:
        db.executescript(damage)
    assert search() == before
