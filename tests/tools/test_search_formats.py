import io
import os
import sys

import pytest
from pypdf import PdfWriter
from pypdf.annotations import FreeText
from pypdf.generic import (
    DictionaryObject,
    NameObject,
    NumberObject,
    RectangleObject,
    TextStringObject,
)

from tests.support.documents import DOCUMENTS, LINES, SAVED, pdf, search_over, word
from tests.support.example_files import with_sheet, workbook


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
    assert hit.text == "| Győr | 3 |\n| Pécs | 4 |"


@pytest.mark.parametrize(
    ("name", "make", "reason"),
    [
        ("cut.pdf", lambda: pdf(LINES)[:200], "cannot be read"),
        ("locked.pdf", lambda: pdf(LINES, "secret"), "has a password"),
        ("scan.pdf", lambda: pdf([]), "holds no text"),
        ("bomb.pdf", lambda: pdf([(0, " " * 2**20)], pages=51), "unpacks to over 50 MiB"),
        ("bomb.docx", lambda: word([(0, " " * 51 * 2**20)]), "unpacks to over 50 MiB"),
        ("cut.docx", lambda: word(LINES)[:100], "is damaged"),
        ("locked.docx", lambda: b"\xd0\xcf\x11\xe0", "has a password"),
        ("old.doc", lambda: b"\xd0\xcf\x11\xe0", "is in a format that is not read"),
        ("old.xls", lambda: b"", "is in a format that is not read. Save it as .xlsx"),
        ("logo.png", lambda: b"", "is in a format that is not read"),
        ("LICENSE", lambda: "MIT", "is in a format that is not read"),
        ("blank.md", lambda: "\n", "holds no text"),
        ("cut.xlsx", lambda: with_sheet("<worksheet"), "cannot be read"),
        (
            "far.xlsx",
            lambda: workbook(lambda b: b["A"].cell(10**6, 2, 1), A=[]),
            "has over 1,000,000",
        ),
        ("tags.xlsx", lambda: with_sheet("<a/>" * 2_000_001), "has a part with over 2,000,000"),
        ("long.csv", lambda: "a,b\n" * 500_001, "has over 1,000,000 cells"),
        (
            "span.html",
            lambda: "<table><td colspan=9999 rowspan=999>" + "<tr>" * 999,
            "has over 1,000",
        ),
        ("deep.html", lambda: "<table><td>" * 101, "nests over 100 tables"),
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


@pytest.mark.parametrize(("name", "module"), [("a.pdf", "pypdf"), ("a.docx", "anydoc")])
def test_missing_reader_names_the_file_and_the_extra(tmp_path, monkeypatch, name, module):
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, module, None)
        [skipped] = search_over(tmp_path, {name: DOCUMENTS[name], "b.md": "parking"}).index()
    assert skipped.startswith(f"{name} needs rath's 'search' extra")
    assert search_over(tmp_path, {}).search("weeks")[0].filename == name


def test_many_files_left_out_are_all_listed_but_not_all_logged(tmp_path, caplog):
    search = search_over(tmp_path, {"a.md": "parking"} | {f"{n}.png": "" for n in range(30)})
    assert len(search.index()) == 30
    assert len(caplog.records) == 21
    assert "10 more files" in caplog.text


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("plans.docx", "Confidential"),
        ("plans.docx", "Revision 7"),
        ("plans.docx", "Staff are covered [After one year] at no cost [Except interns]."),
        ("plans.docx", "Ask the broker"),
        ("plans.docx", "New this spring"),
        ("plans.pptx", "Plans\n- Two plans"),
        ("plans.pptx", "Ask the broker"),
        ("plans.pptx", "Pause for questions"),
        ("plans.pptx", "| East | 1 |"),
        ("plans.xlsx", "| Date | 2024-03-01 | 2 |"),
    ],
)
def test_text_that_a_reader_sees_is_found_once(tmp_path, name, text):
    hits = search_over(tmp_path, {name: (SAVED / name).read_bytes()}).search(text)
    assert sum(hit.text.count(text) for hit in hits) == 1


def test_pdf_has_what_was_typed_into_it(tmp_path):
    def widget(bottom, **entries):
        entries |= {"Subtype": "/Widget"}
        kinds = {
            str: lambda v: (NameObject if v[0] == "/" else TextStringObject)(v),
            int: NumberObject,
        }
        note = {NameObject(f"/{k}"): kinds[type(v)](v) for k, v in entries.items()}
        rectangle = RectangleObject([150, bottom, 300, bottom + 20])
        return DictionaryObject(note | {NameObject("/Rect"): rectangle})

    writer = PdfWriter(clone_from=io.BytesIO(pdf([(0, "Supplier:"), (0, "Sign below.")])))
    for note in [
        widget(745, FT="/Tx", T="Text1", V="Larkspur Tools"),
        widget(500, FT="/Ch", T="c", TU="Colour", V="Red"),
        widget(480, FT="/Btn", T="Urgent", V="/Yes", AS="/Yes"),
        widget(460, FT="/Btn", T="Gift", V="/Off", AS="/Off"),
        widget(440, FT="/Tx", T="Empty"),
        widget(420, FT="/Tx", T="PIN", V="1234", Ff=1 << 13),
        widget(400, FT="/Tx", T="Hidden", V="internal", F=2),
        FreeText(text="Paid in May", rect=(50, 50, 200, 70)),
    ]:
        writer.add_annotation(0, note)
    writer.write(form := io.BytesIO())
    [hit] = search_over(tmp_path, {"a.pdf": form.getvalue()}).search("larkspur")
    assert hit.text.split("\n") == [
        *("Supplier: [Text1: Larkspur Tools]", "Sign below."),
        *("Colour: Red", "Urgent: Yes", "Paid in May"),
    ]
