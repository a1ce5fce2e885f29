"""A table's cells stay under their headings, in every format."""

import pytest

from rath.search.documents import read_passages
from tests.support.documents import SAVED, drawn_pdf
from tests.support.example_files import table, workbook

ROWS = [["", "Basic", "Plus"], ["Dental", "", "yes"], ["Vision", "no", "yes"]]
PLANS = "| | Basic | Plus |\n| Dental | | yes |\n| Vision | no | yes |"
LONG = [ROWS[0], *([f"Item {n}", "" if n % 3 else f"basic{n}", f"plus{n}"] for n in range(90))]


def page(rows):
    return "<table>" + "".join("<tr><td>" + "<td>".join(row) for row in rows) + "</table>"


def markdown(rows):
    lines = [f"| {' | '.join(row)} |" for row in rows]
    return "\n".join([lines[0], "|-" * len(rows[0]) + "|", *lines[1:]])


WRITERS = {
    "a.html": page,
    "a.md": markdown,
    "html.md": page,
    "a.csv": lambda rows: table(rows, None),
    "semicolons.CSV": lambda rows: table(rows, None, delimiter=";").encode("utf-16"),
    "stated.csv": lambda rows: "sep=!\n" + table(rows, None, delimiter="!"),
    "a.tsv": lambda rows: table(rows, None, delimiter="\t"),
    "a.xlsx": lambda rows: workbook(A=rows),
}


@pytest.fixture
def read(tmp_path):
    def read(name, content):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return [passage.body for passage in read_passages(tmp_path / name, name)]

    return read


def rows_under_header(bodies):
    """The cells of each row. Every passage must fit, and show the header above its rows."""
    rows = []
    for body in bodies:
        assert len(body) <= 700
        if lines := [line for line in body.split("\n") if line.startswith("|")]:
            assert lines[0] == "| | Basic | Plus |"
            rows += ([cell.strip() for cell in line.split("|")[1:-1]] for line in lines[1:])
    return rows


@pytest.mark.parametrize("name", WRITERS)
def test_empty_cells_keep_their_place(read, name):
    assert read(name, WRITERS[name](ROWS)) == [PLANS]


@pytest.mark.parametrize("name", WRITERS)
def test_each_piece_of_a_long_table_has_the_header(read, name):
    bodies = read(name, WRITERS[name](LONG))
    assert len(bodies) > 2
    assert rows_under_header(bodies) == LONG[1:]


def test_pdf_table_keeps_its_header_across_pages(read):
    bodies = read("a.pdf", (SAVED / "long.pdf").read_bytes())
    assert rows_under_header(bodies) == LONG[1:]
    assert bodies[0].startswith("A made-up list.") and bodies[-1].endswith("That is all.")


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("plans.docx", f"{PLANS}\n| Gym | both | both |"),
        ("plans.pdf", f"{PLANS}\n| Gym | both | both |"),
        ("plans.pptx", PLANS),
        ("plans.xlsx", "Price list\n\n" + PLANS.replace("no", "15%")),
    ],
)
def test_merged_cell_counts_in_each_row_and_column(read, name, expected):
    assert expected in "\n".join(read(name, (SAVED / name).read_bytes()))


@pytest.fixture(scope="module")
def unruled():
    """The bodies of the passages under each heading."""
    sections = {}
    for passage in read_passages(SAVED / "unruled.pdf", "unruled.pdf"):
        sections.setdefault(passage.headings[-1], []).append(passage.body)
    return sections


SALES = """| Area | Q1 sales | Q2 sales | Note |
| North East | 1,200 | | new office |
| South | | 35 | |
| West | 7 | 1,000,000 | closed in May |"""
COVER = """| Plan | What it covers | Fee | Cap |
| Basic | Check-ups twice a year, and fillings when a dentist asks for them | | 500 |
| Plus | | 20 | 900 |
| Max | Everything that the other plans cover, and also braces for children | 45 | |"""
UNRULED = {
    "Left": f"policy.\n\n{PLANS}\n| Gym pass | yes | |\n\nShort note.",
    "Centred": f"{PLANS}\n| Gym pass | yes | |",
    **dict.fromkeys(("Right", "Wide", "Underlined"), SALES),
    **dict.fromkeys(("Wrapped", "Middle"), COVER),
}


@pytest.mark.parametrize("section", UNRULED)
def test_pdf_table_without_lines_keeps_its_empty_cells(unruled, section):
    [body] = unruled[section]
    assert body.endswith(UNRULED[section])


def test_column_that_is_empty_on_a_later_page_keeps_its_place(unruled):
    rows = [[f"Item {n}", f"basic{n}" if n < 9 else "", f"plus{n}"] for n in range(60)]
    assert rows_under_header(unruled["Long"]) == rows


def test_columns_of_prose_are_no_table(unruled):
    text = " ".join(" ".join(unruled["Columns"]).split())
    assert text.count("one of the plans below, and may change it once a year in the month") == 3
    assert "|" not in text


def test_words_of_a_cell_stay_apart_where_no_space_is_drawn(read):
    grid = "50 700 200 20 re 250 700 200 20 re 50 680 200 20 re 250 680 200 20 re S"
    cells = [(55, 705, "(Plan)"), (255, 705, "(Fee)"), (55, 685, "(Gym) -270 (pass)")]
    text = "".join(f" BT /F 10 Tf {x} {y} Td [{words}] TJ ET" for x, y, words in cells)
    assert read("a.pdf", drawn_pdf(grid + text)) == ["| Plan | Fee |\n| Gym pass | |"]


def test_pdf_that_only_pypdf_can_mend_keeps_its_text(read):
    damaged = (SAVED / "plans.pdf").read_bytes().replace(b"/MediaBox", b"/MediaBux")
    assert "Vision no" in read("a.pdf", damaged)[0]


def test_merged_headings_of_a_page_name_each_column(read):
    content = """<table><caption>Sales</caption>
        <tr><th rowspan=2>Area<th colspan=2>2024<tr><th>Q1<th>Q2
        <tr><td rowspan=2>East<td colspan=2>a|b<tr><td>1<td>2</table>"""
    assert read("a.html", content) == [
        "Sales\n\n| Area | 2024 | 2024 |\n| Area | Q1 | Q2 |\n"
        "| East | a\\|b | a\\|b |\n| East | 1 | 2 |"
    ]


def test_title_and_empty_rows_are_not_taken_for_the_header(read):
    rows = [["Our plans"], [], *LONG[:40], [], ["", "", ""], *LONG[40:]]
    for bodies in (read("a.csv", table(rows, None)), read("a.xlsx", workbook(A=rows))):
        assert bodies[0].startswith("Our plans")
        assert rows_under_header(bodies) == LONG[1:]


@pytest.mark.parametrize("groups", [["", "Plans", "Plans"], ["", "Plans", ""]])
def test_header_of_two_rows_is_carried_whole(read, groups):
    bodies = read("a.csv", table([groups, *LONG], None))
    assert all(body.startswith("| | Plans |") for body in bodies)
    assert rows_under_header(body.partition("\n")[2] for body in bodies) == LONG[1:]


def test_second_table_of_a_sheet_has_its_own_header(read):
    rows = [["Area", "Staff", "Desks"], ["East", "4", "5"], [], ["Plans"], *LONG]
    first, rest = "\n\n\n".join(read("a.csv", table(rows, None))).split("Plans")
    assert first.strip() == "| Area | Staff | Desks |\n| East | 4 | 5 |"
    assert rows_under_header(rest.split("\n\n\n")) == LONG[1:]


def test_rows_of_other_lengths_lose_nothing(read):
    assert read("a.csv", "a,b\nc,d\ne\nf,g,h\n") == ["| a | b |\n| c | d |\n| e |\n| f | g | h |"]


def test_decimal_commas_do_not_split_cells(read):
    assert read("a.csv", "tea;1,5\nmilk;2,5\n") == ["| tea | 1,5 |\n| milk | 2,5 |"]


def test_row_too_wide_for_a_passage_names_each_value(read):
    names, story = [f"Column {n}" for n in range(80)], "word " * 400
    rows = [["Name", *names, "Story"], ["Ann", *(f"v{n}" for n in range(80)), story]]
    bodies = [body for body in read("a.csv", table(rows, None)) if not body.startswith("|")]
    assert all(body.startswith("Name: Ann\n") for body in bodies if ": " in body)
    lines = "\n".join(bodies).split("\n")
    assert {f"Column {n}: v{n}" for n in range(80)} <= set(lines)
    assert sum(line.count("word") for line in lines if line.startswith("Story: ")) == 400


def test_page_that_is_laid_out_as_a_table_keeps_its_sections(tmp_path):
    section = f"<h1>Leave</h1><p>{'Days carry over. ' * 20}</p>{page(ROWS)}"
    (tmp_path / "a.html").write_text(page([["Home", section], ["", "Contact"]]))
    _, leave = read_passages(tmp_path / "a.html", "a.html")
    assert leave.headings == ("Leave",)
    assert PLANS in leave.body
