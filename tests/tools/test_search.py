from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given
from hypothesis import strategies as st

import rath
from rath.errors import ConfigError
from rath.events import FileSearchDone, FileSearchStarted
from rath.testing import call, scripted
from tests.support.documents import search_over

LEAVE = """# Leave

## Vacation

Unused days are carried forward. Café staff get 25.

```sh
# not a heading
```

Parents
-------

New parents get 16 weeks.
"""


@pytest.fixture(scope="module")
def search(tmp_path_factory):
    files = {
        "hr/leave.MD": LEAVE,
        "tools.txt": "Set maxRetryCount and log_level on GitHub.",
        "jp.txt": "有給休暇は二十日です",
        "title.md": "# Parking is free",
        ".git/secret.md": "hidden",
        "image.png": "hidden",
    }
    return search_over(tmp_path_factory.mktemp("docs"), files)


def test_passage_is_a_section_under_its_headings(search):
    [hit] = search.search("What does a parent get?")
    assert (hit.filename, hit.text) == ("hr/leave.MD", "Leave > Parents\nNew parents get 16 weeks.")
    assert search.search("heading")[0].text.startswith("Leave > Vacation\n")


@pytest.mark.parametrize(
    ("query", "filename"),
    [
        ("carry_vacation_year_forward", "hr/leave.MD"),
        ("carryingForward", "hr/leave.MD"),
        ("CAFE", "hr/leave.MD"),
        ("retries", "tools.txt"),
        ("level", "tools.txt"),
        ("github", "tools.txt"),
        ("休暇", "jp.txt"),
        ("parking", "title.md"),
        ('body: NOT "parking* NEAR(', "title.md"),
    ],
)
def test_query_finds_its_file(search, query, filename):
    assert filename in [hit.filename for hit in search.search(query)]


@pytest.mark.parametrize("query", ["hidden", "", "?!", "zebra"])
def test_query_without_a_match_finds_nothing(search, query):
    assert search.search(query) == []


@given(query=st.text(st.characters()))
def test_any_query_gives_ranked_results(search, query):
    scores = [hit.score for hit in search.search(f"weeks parking github {query}", limit=2)]
    assert len(scores) == 2
    assert scores[0] >= scores[1] > 0


def test_threads_share_a_search(search):
    with ThreadPoolExecutor(8) as pool:
        found = list(pool.map(search.search, ["parking", "weeks"] * 50))
    assert found == [search.search("parking"), search.search("weeks")] * 50


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    "encoding", ["utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"]
)
def test_encoding_and_line_ends_change_nothing(tmp_path, encoding, newline):
    if (encoding, newline) == ("cp1252", "\r"):  # Only old Macs end lines so, and é is in doubt.
        encoding = "utf-8"
    saved = search_over(tmp_path / "a", {"a.md": LEAVE.replace("\n", newline).encode(encoding)})
    [hit] = search_over(tmp_path / "b", {"a.md": LEAVE}).search("café")
    assert saved.search("café") == [hit]


@pytest.mark.parametrize(
    ("accented", "plain"),
    [
        ("άδεια", "ΑΔΕΙΑ"),
        ("учёба", "учеба"),
        ("שָׁלוֹם", "שלום"),
        ("إِجَازَة", "اجازة"),
        ("Łódź", "lodz"),
        ("nghỉ", "nghi"),
        ("Søren", "soren"),
    ],
)
def test_accents_are_ignored_in_every_script(tmp_path, accented, plain):
    search = search_over(tmp_path, {"a.txt": accented, "b.txt": plain, "c.txt": "other"})
    for query in (accented, plain):
        assert sorted(hit.filename for hit in search.search(query)) == ["a.txt", "b.txt"]


def test_long_section_is_cut_and_loses_nothing(tmp_path):
    text = " ".join(f"Rule {n} applies." for n in range(500))
    hits = search_over(tmp_path, {"a.txt": text}).search("rule", limit=10**30)
    assert max(len(hit.text) for hit in hits) <= 700
    assert " ".join(sorted((hit.text for hit in hits), key=text.index)) == text


def test_unreadable_file_is_named_and_the_rest_works(tmp_path, caplog):
    (tmp_path / "gone.md").symlink_to(tmp_path / "nowhere")
    (tmp_path / "loop").symlink_to(tmp_path)
    search = search_over(tmp_path, {"a.md": "parking", "binary.txt": bytes(range(256)) * 4})
    assert [hit.filename for hit in search.search("parking")] == ["a.md"]
    assert [reason.split()[0] for reason in search.index()] == ["binary.txt", "gone.md"]
    assert "binary.txt" in caplog.text


def test_a_link_out_of_the_folder_is_followed_only_when_that_is_allowed(tmp_path):
    (private := tmp_path / "private").mkdir()
    (private / "secret.md").write_text("parking code")
    (docs := tmp_path / "docs").mkdir()
    (docs / "file.md").symlink_to(private / "secret.md")
    (docs / "folder").symlink_to(private)
    (docs / "near.md").symlink_to("a.md")
    search = search_over(docs, {"a.md": "parking"})
    allowed = rath.FileSearch(docs, outside_links=True)
    found = {hit.filename for hit in allowed.search("code")}
    assert (found, search.search("code")) == ({"file.md", "folder/secret.md"}, [])
    assert {hit.filename for hit in search.search("parking")} == {"a.md", "near.md"}
    assert [reason.split(" is a link")[0] for reason in search.index()] == ["file.md", "folder"]


def test_bad_folder_or_limit_is_a_config_error(tmp_path):
    (tmp_path / "blank.md").write_text("\n")
    (tmp_path / "empty").mkdir()
    for folder, message in [
        (tmp_path / "missing", "missing: it does not exist"),
        (tmp_path / "blank.md", "is not a folder"),
        (tmp_path / "empty", "no text to search"),
        (None, "path of a folder"),
    ]:
        with pytest.raises(ConfigError, match=message):
            rath.FileSearch(folder)
    with pytest.raises(ConfigError, match="limit"):
        rath.FileSearch(tmp_path, limit=0)
    with pytest.raises(ConfigError, match="encoder must be"):
        rath.FileSearch(tmp_path, encoder=False)
    with pytest.raises(ConfigError, match="no text to search"):
        rath.FileSearch(tmp_path).search("anything")


def test_search_is_either_local_or_hosted(tmp_path):
    with pytest.raises(ConfigError, match="not both"):
        rath.FileSearch(tmp_path, vector_store_ids=["vs_1"])
    with pytest.raises(ConfigError, match="for a folder"):
        rath.FileSearch(vector_store_ids=["vs_1"], encoder=None)
    with pytest.raises(ConfigError, match="run by the provider"):
        rath.FileSearch(vector_store_ids=["vs_1"]).search("leave")


def test_agent_gets_the_passages_and_the_run_reports_the_search(tmp_path):
    search = search_over(tmp_path, {"a.md": LEAVE}, name="rules", limit=1)
    model = scripted(call("rules", query="parental leave"), "16 weeks.")
    events = list(rath.Agent(name="hr", tools=[search]).stream("How long?", provider=model))
    started, done = (e for e in events if isinstance(e, FileSearchStarted | FileSearchDone))
    assert (started.call_id, done.path) == (done.call_id, ("hr",))
    assert done.queries == ("parental leave",)
    assert done.results == tuple(search.search("parental leave", limit=1))
    assert model.client.requests[1].messages[-1].content == f"[a.md]\n{done.results[0].text}"


def test_one_long_file_does_not_crowd_out_an_equal_match(tmp_path):
    section = "# Rule\n\nParking is free.\n\n"
    hits = search_over(tmp_path, {"x.md": section * 5, "y.md": section}).search("parking", limit=2)
    assert {hit.filename for hit in hits} == {"x.md", "y.md"}


def test_model_reads_a_files_passages_together_and_in_order(tmp_path):
    files = {
        "x.md": "# A\nDogs may come in.\n# B\nDogs dogs dogs.",
        "y.md": "# C\nDogs, dogs bark.",
    }
    model = scripted(call("file_search", query="dogs"), "Yes.")
    rath.Agent(tools=[search_over(tmp_path, files)]).run("Dogs?", provider=model)
    assert model.client.requests[1].messages[-1].content == (
        "[x.md]\nA\nDogs may come in.\n\nB\nDogs dogs dogs.\n\n[y.md]\nC\nDogs, dogs bark."
    )
