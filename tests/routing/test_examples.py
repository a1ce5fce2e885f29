import copy
import csv
import json
import pickle
import zipfile

import pytest
from hypothesis import given
from hypothesis import strategies as st

import rath
from rath.errors import ConfigError, DataError
from rath.routing import Classifier, read_examples
from rath.routing.examples import check_labels
from tests.support.example_files import (
    HEAD,
    PAIRS,
    SPACE,
    as_excel_saves_it,
    lines,
    table,
    with_sheet,
    workbook,
    zipped,
)


@pytest.fixture
def read(tmp_path):
    def read(content, **options):
        path = tmp_path / "dev.csv"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return read_examples(path, **options)

    return read


SAME = {
    **{f"separator {s!r}": table(delimiter=s) for s in ",;\t|~"},
    **{f"no header {s!r}": table(head=None, delimiter=s) for s in ",;\t|"},
    **{code: table().encode(code) for code in ("utf-8-sig", "utf-16", "utf-16-le", "cp1252")},
    "old Mac line ends": table(lineterminator="\r"),
    "sep line": "sep=!\r\n" + table(delimiter="!"),
    "all quoted": table(quoting=csv.QUOTE_ALL),
    "backslashes": table(quoting=csv.QUOTE_ALL, doublequote=False, escapechar="\\"),
    "spaces round quotes": table(quoting=csv.QUOTE_ALL).replace('","', '" , "'),
    "header case": table(head=[" TEXT ", "Label"]),
    "synonyms": table(head=["Utterance", "Intent"]),
    "phrases": table(head=["Customer message", "Workflow name"]),
    "reversed": table([p[::-1] for p in PAIRS], HEAD[::-1]),
    "reversed, no header": table([p[::-1] for p in PAIRS], None),
    "extra columns": table([(n, *p, "x") for n, p in enumerate(PAIRS)], ["", *HEAD, "category"]),
    "titles": "Requests; May\nExported by,me\n\nInput,Output\n" + table(),
    "empty rows": table([(), PAIRS[0], ("", ""), (" ",), *PAIRS[1:], ("", "", "")]),
    "trailing separators": table([(*p, "") for p in PAIRS]),
    "joined files": table(PAIRS[:2]) + "\ufeff" + table(PAIRS[2:]),
    "sorted header": table([*PAIRS[:2], HEAD, *PAIRS[2:]], None),
    "no-break spaces": table().replace(" ", "\xa0"),
    "padding": table().replace("password", "password\0"),
    "unquoted TSV": "".join(f"{text}\t{label or ''}\n" for text, label in [HEAD, *PAIRS]),
    "fence": f"```csv\n{table()}```\n",
    "none": table([*PAIRS[:3], (PAIRS[3][0], "None")]),
    "json lines": lines().replace(', "label": null', ""),
    "json array": json.dumps([{"Intent": b, "Query": a, "x": [1, 2]} for a, b in PAIRS], indent=1),
    "json wrapper": json.dumps({"examples": [{"text": a, "label": b} for a, b in PAIRS]}),
    "json, one after another": "".join(
        json.dumps(json.loads(n), indent=1) for n in lines().split("\n")[:-1]
    ),
    "json pairs": json.dumps(PAIRS),
    "xlsx": workbook(Notes=[["Read me"]], Data=[["Title"], [], HEAD, *PAIRS], Empty=[]),
    "xlsx, shared strings": zipped(as_excel_saves_it()),
    "xlsx, no header": workbook(Data=PAIRS),
}


@pytest.mark.parametrize("form", SAME)
def test_file_as_people_save_it_gives_the_clean_result(read, form):
    assert read(SAME[form]) == PAIRS


START = "text,label\nmy bill,billing\nmy refund,billing\nnope,no\nno way,no\n"
REFUSED = [
    (START + "hello, you,billing\n", "row 6: a ',' seems to split"),
    (START + "hello,you,\n", "row 6: a ',' seems to split"),
    (START + "hello, you\n", "row 6: a ',' seems to split"),
    (START + "well, no,\n", "row 6: a ',' seems to split"),
    ("label,text\nbilling,hello,you\n", "row 2: a ',' seems to split"),
    ("label,text,note\nbilling,hello, you\n", "row 2: a ',' seems to split"),
    (START.replace("label", "label,note") + "pay 1,000,billing\n", "row 6: .* split a number"),
    (START + "pay 1,000\n", "row 6: .* split a number"),
    (START + "pay 1,000 euros\nsend 2,000\n", "row 6: .* split a number"),
    (START + '"tell a joke,\nmy 24",no\n', "row 6: the quote .* take in the next rows"),
    (START + "a" * 200_000 + ",no\n", "row 6 has a cell of over 131,072 characters"),
    (table([*PAIRS, ("a", "b", "c")], None), "row 5: a ',' seems to split"),
    (START + "hello\nyou,billing\n", "row 6: 'hello' has no label cell"),
    (START + '"hello,billing\nyou,no\n', "row 6: the quote .* is not closed"),
    (START + '"hello,billing\n"a, b",no\n', "row 6: the quote .* is not closed"),
    (START + '"hello,tech\na 5",no\n', "row 6: the quote .* take in the next rows"),
    ('label,text\nno,"hello\nno,a 5"\n', "row 2: the quote .* take in the next rows"),
    (START + '"a\nb",no\n,billing\n', r"row 7 \(line 8\) has the label 'billing' but no text"),
    ("query,message,label\na,b,c\n", "row 1: the text may be 'query' .* text_column="),
    ("text,label,label\na,b,c\n", "row 1: the label may be .* label_column="),
    (table(head=["Kysymys", "Luokka"]), "row 1: cannot tell .* text_column="),
    (table(head=["text", "notes"]), "row 1: cannot tell .* label_column="),
    ("My requests\n" + table(head=None), "row 1: .* may be a title"),
    ("a,b;c\nd,e;c\n", "separator="),
    ("", "no examples"),
    ("text,label\n", "no examples"),
    (lines() + '{"text": "cut', "line 5 is not valid JSON"),
    (lines() + '{"text": "a", "lable": "b"}', "line 5: the label is missing"),
    (lines() + '{"text": "a", "label": "b", "Label": "c"}', "line 5: the label is given twice"),
    (lines([("a", ["b", "c"])]), "line 1: the label is a list"),
    (lines() + "7", "line 5 is not an object"),
    (json.dumps(PAIRS)[:-1], "line 1 is not valid JSON"),
    (lines().replace("null}", "null,}"), "line 4 is not valid JSON"),
    ("// made up\n" + lines(), "line 1 is not valid JSON"),
    ('{"billing": ["a", "b"], "tech": ["c", "d"]}', "one JSON object with the keys"),
    ("[" * 100_000, "nested too deeply"),
    (workbook(A=[HEAD, *PAIRS], B=[HEAD, *PAIRS]), r"\['A', 'B'\]. Pass sheet="),
    (workbook(A=[HEAD, ["a", "=C1"]]), "sheet 'A', row 2: the label is a formula"),
    (workbook(A=[HEAD, ["a", "#REF!"]]), "row 2: the label is the error #REF!"),
    (workbook(A=[HEAD])[:-40], "damaged"),
    (with_sheet("<worksheet"), "damaged or not a workbook"),
    (with_sheet("<worksheet/>", zipfile.ZIP_BZIP2), "no other kind of compression"),
    (b"\xd0\xcf\x11\xe0", "old .xls"),
]


@pytest.mark.parametrize(("content", "message"), REFUSED, ids=[m for _, m in REFUSED])
def test_doubtful_file_is_refused_with_its_place(read, content, message):
    with pytest.raises(DataError, match=f"dev.csv.*{message}"):
        read(content)


def test_oversized_files_are_refused(read):
    far = '<row><c r="XFD1"><v>1</v></c></row>' * 200
    for content, message in [
        (b"a" * (20 * 2**20 + 1), "over 20 MiB"),
        (with_sheet(b" " * 51 * 2**20), "unpacks to over 50 MiB"),
        (with_sheet(b"<a>%b</a>" % (b"<a/>" * 4_400_000)), "2,000,000 cells"),
        (
            with_sheet(f"<worksheet {SPACE}><sheetData>{far}</sheetData></worksheet>"),
            "2,000,000 cells",
        ),
        ("a,b\n" * 1_000_001, "2,000,000 cells"),
        ("".join(f'{{"k{n}": 1}}\n' for n in range(1500)), "2,000,000 cells"),
    ]:
        with pytest.raises(DataError, match=message):
            read(content)


def test_workbook_is_not_read_past_its_stated_size(read):
    data = bytearray(with_sheet("<worksheet/>" + " " * 1000))
    at = data.rindex(b"xl/worksheets/sheet1.xml") - 22  # Its size, in the zip's directory.
    data[at : at + 4] = len("<worksheet/>").to_bytes(4, "little")
    with pytest.raises(DataError, match="damaged"):
        read(data)


def test_accents_are_composed_but_a_pile_of_them_is_left_alone(read):
    pile = "\u0315\u0300" * 200
    assert read(table([(f"cafe\u0301 x{pile}", f"x{pile}")])) == [(f"café x{pile}", f"x{pile}")]


def test_options_settle_what_is_ambiguous(read):
    unknown = table(head=["Kysymys", "Luokka"])
    assert read(unknown, text_column="kysymys", label_column="Luokka") == PAIRS
    assert read(table([(1, *p) for p in PAIRS], None), text_column=2, label_column=3) == PAIRS
    assert read(table(), text_column=1, label_column=2) == PAIRS
    assert read("text,label,label\na,b,c\n", label_column=3) == [("a", "c")]
    assert read("a,b;c\nd,e;c\n", separator=";") == [("a,b", "c"), ("d,e", "c")]
    assert read(workbook(A=[HEAD, ["a", "b"]], Dev=[HEAD, *PAIRS]), sheet="dev") == PAIRS


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"labels": "billing"}, ConfigError),
        ({"sheet": 1}, ConfigError),
        ({"text_column": 0}, ConfigError),
        ({"separator": ",,"}, ConfigError),
        ({"text_column": 1, "label_column": 1}, ConfigError),
        ({"text_column": 1, "label_column": 9}, DataError),
        ({"label_column": "missing"}, DataError),
        ({"sheet": "A"}, DataError),
    ],
)
def test_wrong_option_is_refused(read, options, error):
    with pytest.raises(error):
        read(table(), **options)


def test_missing_file_is_named(tmp_path):
    with pytest.raises(DataError, match=r"Cannot read .*gone\.csv"):
        read_examples(tmp_path / "gone.csv")


def test_merged_label_covers_its_rows_and_hidden_sheet_is_passed_over(read):
    def edit(book):
        book["A"].merge_cells("B2:B3")
        book["Old"].sheet_state = "hidden"

    content = workbook(edit, A=[HEAD, ["a", 7], ["b"], ["c"]], Old=[HEAD, *PAIRS])
    assert read(content) == [("a", "7"), ("b", "7"), ("c", None)]


def test_numeric_labels_are_names_and_zero_is_a_route(read):
    expected = [("a", "0"), ("b", "2"), ("c", "1.10")]
    assert read("text,label\na,0\nb,2.0\nc,1.10\n") == expected
    assert read(lines([("a", 0), ("b", 2.0), ("c", "1.10")])) == expected
    assert read(workbook(A=[HEAD, ["a", 0], ["b", True]])) == [("a", "0"), ("b", "true")]


def test_example_that_looks_like_a_header_is_kept(read):
    pairs = [("my request", "card_class"), ("a new card", "card_class"), ("say hi", "text")]
    assert read(table(pairs, None)) == pairs


def test_example_is_a_pair_that_knows_its_place(read):
    example = read("Title\n\n" + table())[1]
    for same in (example, copy.deepcopy(example), pickle.loads(pickle.dumps(example))):
        assert same == (same.text, same.label) == PAIRS[1]
        assert same.where == "dev.csv, row 5"


def test_labels_take_the_names_spelling_or_else_the_commonest(read):
    content = table([("a", "Tech Support"), ("b", "tech-support"), ("c", "tech-support")])
    assert {label for _, label in read(content)} == {"tech-support"}
    assert {label for _, label in read(content, labels=["tech_support"])} == {"tech_support"}


def test_none_is_a_route_only_if_one_has_that_name(read):
    content = table([("a", "None"), ("b", "")])
    assert read(content, labels=["billing"]) == [("a", None), ("b", None)]
    assert read(content, labels=["none"]) == [("a", "none"), ("b", None)]
    assert check_labels(read(content), ["none"]) == [("a", "none"), ("b", None)]


def test_unknown_label_names_its_row_and_the_nearest_name(read):
    with pytest.raises(DataError, match=r"dev.csv, row 3: .*'tech_support'.*nearest is 'tech'"):
        read(table(), labels=["billing", "tech"])
    with pytest.raises(DataError, match=r"Example 2: .*'biling'.*nearest is 'billing'"):
        check_labels([("a", "Tech"), ("b", "biling")], ["tech", "billing"])
    with pytest.raises(DataError, match="Example 1: "):
        check_labels([("a", "TECH")], ["tech", "Tech"])
    with pytest.raises(DataError, match=r"a workflow\. The names are \['tech', 'billing'\]"):
        check_labels([("a", "warranty")], ["tech", "billing"])


@given(
    st.lists(st.text('ab ,;|\t"\\é', min_size=1).map(str.strip).filter(bool), min_size=1),
    st.sampled_from(",;\t|"),
)
def test_what_the_csv_module_writes_is_read_back(tmp_path_factory, texts, separator):
    pairs = [(text, "billing") for text in texts]
    path = tmp_path_factory.getbasetemp() / "written.csv"
    path.write_bytes(table(pairs, delimiter=separator).encode())
    assert read_examples(path) == pairs


def test_request_may_have_several_lines(read):
    pairs = [("Hi,\nmy bill, again\n\nthanks", "billing")]
    assert read(table(pairs)) == pairs


def test_slips_are_told_from_files_that_only_look_like_them(read):
    assert read(START + "error 5,404\n", labels=["billing", "no", "404"])[-1] == ("error 5", "404")
    assert read("text,label\nroom 1,2\nthe hall,3\n") == [("room 1", "2"), ("the hall", "3")]
    letters = [("Hi,\nmy bill", "billing"), ("It broke.\nHelp!", "tech")]
    assert read(table(letters)) == letters


def test_quotes_inside_an_unquoted_cell_are_text(read):
    assert read('text\tlabel\n"No" he said\t"a"\nmy 5" disk\tb') == [
        ('"No" he said', "a"),
        ('my 5" disk', "b"),
    ]


def test_formula_counts_as_its_saved_result(read):
    cells = '<row><c t="str"><v>a</v></c><c t="str"><f>X</f><v>{}</v></c></row>'
    rows = cells.format("billing") + cells.format("")
    content = with_sheet(f"<worksheet {SPACE}><sheetData>{rows}</sheetData></worksheet>")
    assert read(content, text_column=1, label_column=2) == [("a", "billing"), ("a", None)]


class Letters:
    def embed(self, texts):
        return [[text.count(letter) + 0.1 for letter in "aeioust"] for text in texts]


class Desk(rath.Workflow):
    description = "A desk."

    def forward(self, session):
        return session


def test_router_names_the_row_of_a_label_that_matches_no_workflow(read):
    classifier = Classifier.fit(read(table()), encoder=Letters())
    with pytest.raises(ConfigError, match=r"dev.csv, row 3: .*'tech_support'.*nearest is 'tech'"):
        rath.Router([Desk(name="billing"), Desk(name="tech")], classifier=classifier)


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        (["tech", "post", "sales"], r"'post' is not .* either: \['sales'\]. .* has \['tech'\]"),
        (["tech", "Tech"], "Example 2: the label 'Tech' is not .* nearest is 'tech'"),
        (["tech", "none"], "'none' is not .*with None if no route fits"),
    ],
)
def test_router_lists_every_label_that_it_cannot_use(labels, message):
    classifier = Classifier.fit([(label, label) for label in labels], encoder=Letters())
    with pytest.raises(ConfigError, match=message):
        rath.Router([Desk(name="tech")], classifier=classifier)


def test_router_matches_labels_whatever_their_case_and_spacing(read):
    content = table([("aaa", "Billing"), ("aaaa", "Billing"), ("ooo", "Tech Support")])
    desks = [Desk(name="billing"), Desk(name="tech_support")]
    classifier = Classifier.fit(read(content), encoder=Letters())
    router = rath.Router(desks, classifier=classifier, min_confidence=0)
    assert router.select("aaa").workflow is desks[0]


def test_text_that_was_cut_inside_an_emoji_is_read(tmp_path):
    (path := tmp_path / "a.jsonl").write_text(lines([("Thanks \ud83d", "billing")]))
    assert read_examples(path) == [("Thanks \ufffd", "billing")]
