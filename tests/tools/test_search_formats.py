import os
import sys

import pytest

from tests.support.documents import DOCUMENTS, LINES, pdf, search_over, word


@pytest.mark.parametrize("name", DOCUMENTS)
def test_every_format_is_split_by_its_headings(tmp_path, name):
    hits = search_over(tmp_path, {name: DOCUMENTS[name]}).search("leave zebra menu")
    assert sorted(hit.text for hit in hits) == [
        "Leave > Parents\n16 weeks.",
        "Leave > Vacation\nDays carry over.",
    ]


def test_table_keeps_its_rows_and_a_page_its_declared_encoding(tmp_path):
    page = '<meta charset="windows-1250"><table><tr><td><p>Győr<td>3</tr><tr><td>Pécs<td>4</table>'
    [hit] = search_over(tmp_path, {"a.htm": page.encode("cp1250")}).search("gyor")
    assert hit.text == "Győr | 3\nPécs | 4"


@pytest.mark.parametrize(
    ("name", "make", "reason"),
    [
        ("cut.pdf", lambda: pdf(LINES)[:200], "cannot be read"),
        ("locked.pdf", lambda: pdf(LINES, "secret"), "has a password"),
        ("scan.pdf", lambda: pdf([]), "holds no text"),
        ("bomb.pdf", lambda: pdf([(0, " " * 2**20)], pages=51), "unpacks to over 50 MiB"),
        ("bomb.docx", lambda: word([(0, " " * 51 * 2**20)]), "unpacks to over 50 MiB"),
        ("cut.docx", lambda: word(LINES)[:100], "cannot be read"),
        ("locked.docx", lambda: b"\xd0\xcf\x11\xe0", "has a password"),
        ("old.doc", lambda: b"\xd0\xcf\x11\xe0", "is in a format that is not read"),
    ],
)
def test_bad_document_is_named_once_and_the_rest_works(tmp_path, caplog, name, make, reason):
    search = search_over(tmp_path, {name: make(), "a.md": "parking", "~$a.docx": "lock"})
    assert [hit.filename for hit in search.search("parking")] == ["a.md"]
    [skipped] = search.index()
    assert skipped.startswith(f"{name} {reason}")
    assert caplog.text.count(f"{name} {reason}") == 1


def test_huge_file_and_pipe_are_not_opened(tmp_path):
    search = search_over(tmp_path, {"a.md": "parking", "huge.txt": ""})
    os.truncate(tmp_path / "huge.txt", 51 * 2**20)
    os.mkfifo(tmp_path / "pipe.md")
    assert search.index() == (
        "huge.txt is over 50 MiB. Split it.",
        "pipe.md is not a regular file.",
    )


@pytest.mark.parametrize(("name", "module"), [("a.pdf", "pypdf"), ("a.docx", "mammoth")])
def test_missing_reader_names_the_file_and_the_extra(tmp_path, monkeypatch, name, module):
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, module, None)
        [skipped] = search_over(tmp_path, {name: DOCUMENTS[name], "b.md": "parking"}).index()
    assert skipped.startswith(f"{name} needs rath's 'search' extra")
    assert search_over(tmp_path, {}).search("weeks")[0].filename == name
