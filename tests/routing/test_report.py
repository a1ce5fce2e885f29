import json
import re
from html.parser import HTMLParser

import attrs
import pytest

from rath import DataError, Usage
from rath.routing import Report, Result

NASTY = '</title></svg><script>alert(1)</script>"><img src=x> $name \x1b[2J\x9b\u202e\ud800\nEND'


def result(expected, chosen, confidence=None, **fields):
    plain = Result("text", expected, chosen, confidence, True, 0.01, Usage(10, 1))
    return attrs.evolve(plain, **fields)


def report(*results, labels=("a", "b", "c"), name="desk"):
    return Report(name, tuple(labels), results, 1)


class Page(HTMLParser):
    def __init__(self, source):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(source.encode().decode())

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data


@pytest.mark.parametrize(
    ("right", "total", "interval"),
    [(81, 263, (0.2553, 0.3662)), (0, 20, (0, 0.1611)), (10, 10, (0.7225, 1))],
)
def test_interval_is_wilsons(right, total, interval):
    scored = report(*[result("a", "a")] * right, *[result("a", "b")] * (total - right))
    assert scored.interval == pytest.approx(interval, abs=1e-4)


def test_precision_and_recall_are_unknown_without_cases_and_failures_are_no_choice():
    pairs = [("a", "a"), ("a", "b"), ("b", "b"), (None, "b"), (None, None)]
    scored = report(*(result(*pair) for pair in pairs), result("a", None, error="down"))
    assert [attrs.astuple(route) for route in scored.routes] == [
        ("a", 3, 1, 1 / 3),
        ("b", 1, 1 / 3, 1),
        ("c", 0, None, None),
        (None, 2, 1, 0.5),
    ]
    assert report(result("a", None)).none_recall is None


def test_confusions_come_most_frequent_first_with_three_samples():
    scored = report(result("b", None), *(result("a", "b", text=text) for text in "wxyz"))
    assert [attrs.astuple(pair) for pair in scored.confusions] == [
        ("a", "b", 4, ("w", "x", "y")),
        ("b", None, 1, ("text",)),
    ]


def test_curve_keeps_ties_together_and_unknown_confidence_last():
    rows = [("b", None), ("a", 0.5), ("b", 0.5), ("a", 0.9)]
    curve = report(*(result("a", *row) for row in rows)).curve
    assert [attrs.astuple(p) for p in curve] == [(0.9, 0.25, 1), (0.5, 0.75, 2 / 3), (None, 1, 0.5)]


def test_latency_percentiles_are_nearest_ranks():
    scored = report(*(result("a", "a", seconds=seconds) for seconds in range(200, 0, -1)))
    assert scored.latency == {"p50": 100, "p90": 180, "p99": 198, "max": 200}


def test_cost_and_tokens_add_up_and_unknown_stays_unknown():
    priced = result("a", "a", usage=Usage(10, 1, cost=0.25))
    free = result("a", "a", usage=Usage(), asked_model=False)
    assert re.search(r"Cost +\$0\.5000", str(report(priced, priced, free)))
    unknown = report(priced, result("a", "a", usage=Usage(None, None, None, None)))
    assert re.search(r"Tokens +unknown.*\nCost +unknown", str(unknown))
    assert set(json.loads(unknown.to_json())["usage"].values()) == {None}


def test_json_holds_the_figures_and_the_exact_text():
    scored = report(result("a", "b", 0.5, text=NASTY), result(None, None))
    data = json.loads(scored.to_json())
    assert scored.to_json().isascii()
    assert (data["accuracy"], data["none_recall"], data["model_share"]) == (0.5, 1, 1)
    assert data["confusions"] == [{"expected": "a", "chosen": "b", "count": 1, "samples": [NASTY]}]
    assert data["results"][0]["text"] == NASTY


@pytest.mark.parametrize("routes", [2, 150])
def test_outside_text_stays_text(routes):
    labels = [NASTY, *map(str, range(routes))]
    wrong, failed = result(NASTY, "0", 0.7, text=NASTY), result("0", None, error=NASTY)
    scored = report(wrong, failed, labels=labels, name=NASTY)
    scored = scored.compared_with(report(attrs.evolve(wrong, chosen=NASTY)))
    assert str(scored).replace("\n", "").isprintable()
    page = Page(scored.to_html())
    assert not {"script", "img", "link", "a"} & {tag for tag, _ in page.tags}
    assert not {"src", "href"} & {name for _, attributes in page.tags for name in attributes}
    assert '<script>alert(1)</script>"><img src=x> $name' in page.text


def test_page_draws_the_curve_and_only_the_cells_with_requests():
    labels = [f"route{number}" for number in range(150)]
    right = [result(label, label, 0.9) for label in labels]
    page = Page(report(*right, result("route3", "route7", 0.2), labels=labels).to_html())
    cells = [attributes["class"] for tag, attributes in page.tags if tag == "rect"]
    assert (cells.count("right"), cells.count("wrong")) == (150 + 2, 1 + 1)
    (line,) = (attributes for tag, attributes in page.tags if tag == "polyline")
    assert len(line["points"].split()) == 2
    assert "route3 went to route7: 1" in page.text


def test_page_says_when_there_is_no_curve():
    assert "there is no curve" in report(result("a", "a")).to_html()


def test_table_lines_up_wide_characters():
    lines = str(report(result("请假", "请假"), labels=["请假", "abcd"])).splitlines()
    assert lines[:3] == [
        "Route  Requests  Precision  Recall",
        "请假          1     100.0%  100.0%",
        "abcd          0          -       -",
    ]


def settled(right, confidence):
    return result("a", "a" if right else "b", confidence, asked_model=False)


def test_thresholds_are_marked_up_to_99_percent_and_leave_out_the_models_choices():
    rows = [*[settled(True, 0.9996)] * 100, settled(False, 0.9), *[settled(False, 0.6)] * 9]
    scored = report(*rows, *[result("a", "b", 1.0)] * 90)
    assert {a: (p.confidence, p.coverage) for a, p in scored.thresholds.items()} == {
        **dict.fromkeys((0.8, 0.9), (0.6, 0.55)),
        **dict.fromkeys((0.95, 0.97, 0.99), (0.9, 0.505)),
    }
    assert re.search(r"99% +0\.9 +50\.5% +99\.0%", str(scored))
    page = Page(report(*rows[:100], *rows[-9:]).to_html())
    assert "share settled" in page.text
    assert page.text.count("0.9996") == 1 + 3  # Its mark, and its rows for 95, 97 and 99%.


@pytest.mark.parametrize("form", ["{long}_{n}", "{n}_{long}", "{long}_{n}_{long}"])
def test_long_names_stay_distinct(form):
    labels = [form.format(long="customer_support" * 5, n=n) for n in ("refund", "return")]
    scored = report(result(*labels), labels=labels)
    assert len({line.split()[0] for line in str(scored).splitlines()[1:3]}) == 2
    assert len(set(re.findall(r'text-anchor="end">([^<]+)<', scored.to_html()))) == 2


def test_baseline_shows_what_was_fixed_and_broken_by_todays_labels():
    def rows(choices, expected):
        return [result(e, c, text=t) for t, c, e in zip("wxyzq", choices, expected, strict=False)]

    earlier = Report.from_json(report(*reversed(rows("abab", "aaaa"))).to_json())
    scored = report(*rows("baaba", "aaaba")).compared_with(earlier)
    change = scored.baseline
    assert [[c.after.text for c in some] for some in (change.fixed, change.broken)] == [
        ["x"],
        ["w"],
    ]
    assert (change.requests, change.accuracy_before, change.accuracy_after) == (4, 0.75, 0.75)
    for text in (str(scored), Page(scored.to_html()).text):
        assert "1 fixed, 1 broken" in text
        assert "1 of 5 requests are not in the baseline" in text
    assert json.loads(scored.to_json())["baseline"]["broken"][0]["before"]["chosen"] == "a"
    with pytest.raises(DataError, match="none of these requests"):
        report(result("a", "a")).compared_with(earlier)


@pytest.mark.parametrize(
    "change", [{"format": "x"}, {"version": 2}, {"results": []}, {"results": [{"text": 1}]}]
)
def test_what_is_no_report_is_a_data_error(change):
    with pytest.raises(DataError, match="report"):
        Report.from_json(json.dumps(json.loads(report(result("a", "a")).to_json()) | change))
