import os
import shutil
import sqlite3
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

import rath
from rath.encoders.onnx import SEARCH_ENCODER
from rath.errors import ConfigError
from rath.search.documents import walk
from tests.support.documents import search_over

FILES = {"a.md": "Our dog policy.", "b.md": "Park your car outside.", "c.md": "Form X17."}
MANY = {f"{n}.md": f"Rule word{n} on a dog." for n in range(300)}
CHILD = """
import os, sys, rath
class Encoder:
    seen = 0
    def embed(self, texts):
        self.seen += len(texts)
        if self.seen > int(sys.argv[2]):
            os.kill(os.getpid(), 9)
        return [[1, 0, 0] if "dog" in text else [0, 0, 0.1] for text in texts]
print(len(rath.FileSearch(sys.argv[1], encoder=Encoder()).search("dog", limit=1000)))
"""


class Topics:
    """An encoder that knows two topics, and lists the passages that it is given."""

    def __init__(self, *topics):
        self.topics = topics or (("dog", "puppy"), ("car", "vehicle"))
        self.passages = []

    def embed(self, texts):
        self.passages += [text for text in texts if "\n" in text]
        rows = [[sum(map(text.count, words)) for words in self.topics] for text in texts]
        return [[*row, 0.1 * (not any(row))] for row in rows]


def names(search, query):
    return [hit.filename for hit in search.search(query, limit=1000)]


def start(folder, dies_after=10**6):
    command = [sys.executable, "-c", CHILD, folder, str(dies_after)]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)


def test_meaning_and_keywords_both_find_passages(tmp_path):
    search = search_over(tmp_path, FILES, encoder=Topics())
    assert names(search, "puppy") == ["a.md"]
    assert names(search, "vehicle X17") == ["b.md", "c.md"]
    assert names(search, " ?") == []
    assert names(rath.FileSearch(tmp_path, encoder=None), "puppy") == []


@pytest.mark.parametrize("encoder", [None, Topics()])
def test_search_follows_added_changed_and_deleted_files(tmp_path, encoder):
    search = search_over(tmp_path, FILES, encoder=encoder)
    assert names(search, "dog") == ["a.md"]
    before = (tmp_path / "a.md").stat()
    (tmp_path / "a.md").write_text("Our car policy.")
    os.utime(tmp_path / "a.md", ns=(before.st_atime_ns, before.st_mtime_ns))
    (tmp_path / "b.md").rename(tmp_path / "d.md")
    assert (names(search, "dog"), sorted(names(search, "car"))) == ([], ["a.md", "d.md"])
    (tmp_path / "d.md").write_bytes(bytes(range(256)))
    assert (names(search, "car"), len(search.index())) == (["a.md"], 1)
    (tmp_path / "d.md").write_text("A dog.")
    assert (names(search, "dog"), search.index()) == (["d.md"], ())
    shutil.rmtree(tmp_path)
    with pytest.raises(ConfigError, match="does not exist"):
        search.search("dog")


def test_building_does_no_work_and_only_changes_are_embedded_again(tmp_path):
    search = search_over(tmp_path / "docs", FILES, encoder=Topics(), index_dir=tmp_path / "index")
    assert not (tmp_path / "index").exists()
    search.index()
    files, encoder = FILES | {"c.md": "A puppy."}, Topics()
    search_over(tmp_path / "docs", files, encoder=encoder, index_dir=tmp_path / "index").index()
    assert encoder.passages == ["c\nA puppy."]


def test_vectors_of_another_encoder_are_never_used(tmp_path):
    first = search_over(tmp_path, FILES, encoder=Topics())
    assert names(first, "puppy") == ["a.md"]
    other = rath.FileSearch(tmp_path, encoder=Topics(("car", "puppy", "leave"), ("dog",)))
    assert (names(other, "puppy"), names(first, "puppy")) == (["b.md"], ["a.md"])


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: b"",
        lambda data: b"not a database" * 99,
        lambda data: data[: len(data) // 2],
        lambda data: data[:8192] + b"\xff" * (len(data) - 8192),
    ],
)
def test_damaged_index_is_made_again(tmp_path, damage):
    options = {"encoder": Topics(), "index_dir": tmp_path / "index"}
    living = search_over(tmp_path / "docs", FILES, **options)
    living.index()
    [file] = (tmp_path / "index").iterdir()
    for search in (living, rath.FileSearch(tmp_path / "docs", **options)):
        file.write_bytes(damage(file.read_bytes()))
        assert names(search, "puppy") == ["a.md"]


def test_index_of_the_first_release_is_not_trusted(tmp_path):
    options = {"encoder": None, "index_dir": tmp_path / "index"}
    search_over(tmp_path / "docs", {"a.md": "άδεια"}, **options).index()
    [file] = (tmp_path / "index").iterdir()
    stamp = str(dict(walk(tmp_path / "docs", {}))["a.md"])
    with closing(sqlite3.connect(file)) as db, db:  # As 0.1.0 left it: up to date, with accents.
        db.execute("UPDATE files SET stamp = ?", (stamp,))
        db.execute("UPDATE words SET body = 'άδεια'")
    file.rename(file.with_name(f"{file.name.partition('-')[0]}-1.sqlite"))
    assert names(rath.FileSearch(tmp_path / "docs", **options), "αδεια") == ["a.md"]


def test_unusable_cache_gives_a_temporary_index_but_a_chosen_folder_fails(tmp_path, monkeypatch):
    monkeypatch.setenv("RATH_CACHE_DIR", str(tmp_path / "a.md"))
    assert names(search_over(tmp_path, FILES), "dog") == ["a.md"]
    with pytest.raises(ConfigError, match="Cannot keep a search index"):
        rath.FileSearch(tmp_path, index_dir=tmp_path / "a.md").index()


def test_indexing_goes_on_from_where_it_was_killed(tmp_path):
    search = search_over(tmp_path, MANY, encoder=(encoder := Topics()))
    with start(tmp_path, dies_after=200) as child:
        assert child.wait() == -9
    assert sorted(names(search, "puppy")) == sorted(MANY)
    assert 0 < len(encoder.passages) < len(MANY)


@pytest.mark.slow
def test_processes_and_threads_fill_one_index(tmp_path):
    search = search_over(tmp_path, MANY, encoder=Topics())
    with start(tmp_path) as one, start(tmp_path) as two:
        assert [one.stdout.read(), two.stdout.read()] == ["300\n", "300\n"]
    search_over(tmp_path, {f"new/{name}": text for name, text in MANY.items()})
    searches = [search, rath.FileSearch(tmp_path, encoder=Topics())] * 2
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda each: len(names(each, "puppy")), searches)) == [600] * 4


@pytest.mark.parametrize(("terminal", "progress"), [("1", True), ("0", True), ("1", False)])
def test_long_indexing_shows_a_bar_on_a_terminal(tmp_path, monkeypatch, capsys, terminal, progress):
    monkeypatch.setenv("TTY_COMPATIBLE", terminal)
    monkeypatch.setattr(sys.stderr, "isatty", lambda: terminal == "1")  # For Rich before 14.
    search_over(tmp_path, MANY, encoder=Topics(), progress=progress).index()
    out, err = capsys.readouterr()
    shown = all(text in err for text in ("Reading files", "Embedding passages", "300/300"))
    assert (out, shown, bool(err)) == ("", *[terminal == "1" and progress] * 2)


def test_without_the_extra_keywords_work_and_a_named_encoder_fails(tmp_path, monkeypatch):
    monkeypatch.delenv("RATH_SEARCH_ENCODER")
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    assert names(search_over(tmp_path, FILES), "dog") == ["a.md"]
    with pytest.raises(ConfigError, match="'search' extra"):
        rath.FileSearch(tmp_path, encoder="some/encoder").index()


def test_encoder_that_gives_no_rows_is_refused(tmp_path):
    encoder = Topics()
    encoder.embed = lambda texts: "nonsense"
    with pytest.raises(ConfigError, match="one row of finite numbers"):
        search_over(tmp_path, FILES, encoder=encoder).index()


@pytest.mark.real
def test_default_encoder_finds_other_words_for_the_same_thing(tmp_path):
    search = search_over(tmp_path / "docs", FILES, index_dir=tmp_path / "index")
    assert names(search, "May I bring a puppy?")[0] == "a.md"
    assert names(search, "Where do vehicles go?")[0] == "b.md"


@pytest.mark.real
def test_score_by_meaning_does_not_depend_on_the_other_files(tmp_path):
    def scores(folder, files):
        search = search_over(tmp_path / folder, files, encoder=SEARCH_ENCODER)
        return [hit.score for hit in search.search("puppy")[:2]]

    pets = {"a.md": "Our dog policy.", "b.md": "Cats may come in."}
    assert scores("few", pets) == scores("more", pets | {"c.md": "Form X17 is due in May."})
