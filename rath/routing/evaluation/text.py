"""A report in words, and as tables for a terminal."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence

from rich.cells import cell_len

from rath._base.terminal import one_line
from rath._base.view import Row, View
from rath.routing.report import Change, Comparison, Report, Result, RouteScore

ROUTE_HEADINGS = ("Route", "Requests", "Precision", "Recall")
THRESHOLD_HEADINGS = ("For accuracy", "min_confidence", "Settled", "Right")

_CHANGES = 10
_NAME_WIDTH = 60
_PAIRS = 5
_ERRORS = 3
_WORST_ROUTES = 10


def percent(share: float | None) -> str:
    return "-" if share is None else f"{share:.1%}"


def route_name(label: str | None) -> str:
    return "(none)" if label is None else label


def short_names(labels: Iterable[str | None], width: int) -> dict[str | None, str]:
    """Each label in `width` cells, without its middle if need be, or longer to stay distinct."""
    whole = {label: one_line(route_name(label)) for label in labels}
    short = {label: _without_middle(name, width) for label, name in whole.items()}
    while True:
        counts = Counter(short.values())
        alike = [
            label for label, name in short.items() if counts[name] > 1 and name != whole[label]
        ]
        if not alike:
            return short
        width += max(4, width // 4)
        short |= {label: _without_middle(whole[label], width) for label in alike}


def _without_middle(name: str, width: int) -> str:
    if cell_len(name) <= width:
        return name
    keep = max(1, (width - 1) * len(name) // cell_len(name) // 2)
    return f"{name[:keep]}…{name[-keep:]}"


def as_setting(confidence: float | None) -> str:
    """A confidence as a `min_confidence` that it still reaches, with digits enough near 1."""
    confidence = confidence or 0.0
    digits = 3 if confidence < 0.99 else 6
    return f"{math.floor(round(confidence * 10**digits, 6)) / 10**digits:g}"


def threshold_rows(report: Report) -> list[tuple[str, ...]]:
    """The rows under `THRESHOLD_HEADINGS`."""
    return [
        (f"{target:.0%}", as_setting(p.confidence), percent(p.coverage), percent(p.accuracy))
        for target, p in report.thresholds.items()
    ]


def choice_of(result: Result) -> str:
    """What became of a request, as a name."""
    return (
        route_name(result.chosen) if result.decided else "(failed)" if result.error else "(unsure)"
    )


def comparison_summary(baseline: Comparison) -> str:
    return (
        f"Against the baseline, on {baseline.requests:,} requests: {len(baseline.fixed):,} fixed, "
        f"{len(baseline.broken):,} broken. Accuracy {baseline.accuracy_before:.1%} -> "
        f"{baseline.accuracy_after:.1%}, needed the model {baseline.model_share_before:.1%} -> "
        f"{baseline.model_share_after:.1%}."
    )


def figures(report: Report) -> list[tuple[str, str, str]]:
    """The headline figures, each as a title, a value and a remark."""
    low, high = report.interval
    nones = sum(result.expected is None for result in report.results)
    asked = sum(result.asked_model for result in report.results)
    usage, times = report.usage, {name: _time(value) for name, value in report.latency.items()}
    return [
        (
            "Accuracy",
            percent(report.accuracy),
            f"{report.correct:,} of {report.total:,}; 95% interval {low:.1%} to {high:.1%}",
        ),
        (
            'Recall of "none"',
            percent(report.none_recall),
            f"of {nones:,} with no route" if nones else "every request has a route",
        ),
        ("Needed the model", percent(report.model_share), f"{asked:,} of {report.total:,}"),
        (
            "Median latency",
            times["p50"],
            f"p90 {times['p90']}, p99 {times['p99']}; {report.concurrency} at a time",
        ),
        (
            "Tokens",
            _count(usage.total_tokens),
            f"{_count(usage.input_tokens)} in, {_count(usage.output_tokens)} out",
        ),
        ("Cost", *_cost(usage.cost, report.total)),
    ]


def warnings(report: Report) -> list[str]:
    """What a reader must know before trusting the figures."""
    found = []
    if report.failed:
        found.append(f"{report.failed:,} of {report.total:,} requests failed, and count as wrong.")
    if unsure := sum(result.unsure for result in report.results):
        found.append(f"The router was unsure of {unsure:,} requests, which count as wrong.")
    if report.baseline and (new := report.total - report.baseline.requests):
        found.append(f"{new:,} of {report.total:,} requests are not in the baseline.")
    if report.overlap:
        found.append(
            f"{report.overlap:,} of {report.total:,} test requests are also training examples, "
            "which flatters the scores. Take them out of one of the two."
        )
    return found


def errors(report: Report) -> list[tuple[str, int]]:
    """Each error message and its count, the most frequent first."""
    return Counter(result.error for result in report.results if result.error).most_common()


def worst_first(report: Report) -> list[RouteScore]:
    """The routes by their recall. Those with no request come last."""
    return sorted(report.routes, key=lambda route: 2 if route.recall is None else route.recall)


def as_text(report: Report) -> str:
    """The summary comes last, where a long list of routes does not scroll it away."""
    short = short_names((*report.labels, None), _NAME_WIDTH)
    rows = [
        (short[r.name], f"{r.requests:,}", percent(r.precision), percent(r.recall))
        for r in report.routes
    ]
    parts = [table([ROUTE_HEADINGS, *rows], "<>>>")]
    if report.confusions:
        parts.append(["Most confused (expected -> chosen)"])
        for pair in report.confusions[:_PAIRS]:
            names = (short[label] for label in (pair.expected, pair.chosen))
            parts[-1].append(f"{pair.count:5,}  {' -> '.join(names)}")
            parts[-1] += [f'         "{one_line(text, 68)}"' for text in pair.samples]
    if report.failed:
        commonest = errors(report)[:_ERRORS]
        parts.append(["Failures", *(f"{n:5,}  {one_line(text, 300)}" for text, n in commonest)])
    if report.baseline:
        parts += [
            _changes("Fixed", report.baseline.fixed),
            _changes("Broken", report.baseline.broken),
        ]
    if thresholds := threshold_rows(report):
        parts.append(table([THRESHOLD_HEADINGS, *thresholds], ">>>>"))
    parts.append(table([*figures(report)], "<><"))
    if report.baseline:
        parts.append([comparison_summary(report.baseline)])
    parts.append([f"Warning: {warning}" for warning in warnings(report)])
    return "\n\n".join("\n".join(lines) for lines in parts if lines)


def as_view(report: Report) -> View:
    """The summary, the routes with the lowest recall, and the commonest mistakes."""
    rows = [Row("Warning", warning, "red") for warning in warnings(report)]
    for title, value, remark in figures(report):
        rows.append(Row(title, f"{value} ({remark})" if remark else value, "blue"))
    if report.baseline:
        rows.append(Row("Baseline", comparison_summary(report.baseline), "blue"))
    ranked = worst_first(report)
    for route in ranked[:_WORST_ROUTES]:
        recall = f"recall {percent(route.recall)} of {route.requests:,}"
        rows.append(Row(route_name(route.name), f"{recall}, precision {percent(route.precision)}"))
    if len(ranked) > _WORST_ROUTES:
        rows.append(Row("...", f"{len(ranked) - _WORST_ROUTES:,} more in .routes"))
    for pair in report.confusions[:_PAIRS]:
        names = f"{route_name(pair.expected)} -> {route_name(pair.chosen)}"
        sample = one_line(pair.samples[0], 100)
        rows.append(Row(f"{pair.count:,} confused", f'{names}: "{sample}"', "red"))
    rows += [Row(f"{count:,} failed", text, "red") for text, count in errors(report)[:_ERRORS]]
    return f"Routing report: {report.name}", rows


def _changes(title: str, changes: tuple[Change, ...]) -> list[str]:
    lines = [
        f"  {one_line(choice_of(c.before))} -> {one_line(choice_of(c.after))}  "
        f'"{one_line(c.after.text, 68)}"'
        for c in changes[:_CHANGES]
    ]
    if len(changes) > _CHANGES:
        lines.append(f"  and {len(changes) - _CHANGES:,} more, which the JSON report lists")
    return [f"{title} (before -> now)", *lines] if lines else []


def table(rows: Sequence[tuple[str, ...]], sides: str) -> list[str]:
    """The rows as lines. `sides` has a `<` or a `>` for each column."""
    columns = []
    for side, column in zip(sides, zip(*rows, strict=True), strict=True):
        cells = [one_line(cell) for cell in column]
        width = max(map(cell_len, cells))  # Chinese, for one, takes two columns a character.
        columns.append([f"{c:{side}{width - cell_len(c) + len(c)}}" for c in cells])
    return ["  ".join(cells).rstrip() for cells in zip(*columns, strict=True)]


def _cost(dollars: float | None, requests: int) -> tuple[str, str]:
    if not dollars:
        return "unknown" if dollars is None else "$0", ""
    return f"${dollars:,.4f}", f"${1000 * dollars / requests:,.4f} per 1,000 requests"


def _count(tokens: int | None) -> str:
    return "unknown" if tokens is None else f"{tokens:,}"


def _time(seconds: float) -> str:
    return f"{seconds:,.2f} s" if seconds >= 1 else f"{1000 * seconds:.1f} ms"
