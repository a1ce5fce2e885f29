"""A report in words, and as tables for a terminal."""

from collections import Counter

from rich.cells import cell_len

from rath._base.terminal import one_line
from rath._base.view import Row, View
from rath.routing.report import Report, RouteScore

ROUTE_HEADINGS = ("Route", "Requests", "Precision", "Recall")

_PAIRS = 5
_ERRORS = 3
_WORST_ROUTES = 10


def percent(share: float | None) -> str:
    return "-" if share is None else f"{share:.1%}"


def route_name(label: str | None) -> str:
    return "(none)" if label is None else label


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
    rows = [
        (route_name(r.name), f"{r.requests:,}", percent(r.precision), percent(r.recall))
        for r in report.routes
    ]
    parts = [_table([ROUTE_HEADINGS, *rows], "<>>>")]
    if report.confusions:
        parts.append(["Most confused (expected -> chosen)"])
        for pair in report.confusions[:_PAIRS]:
            names = (one_line(route_name(label), 45) for label in (pair.expected, pair.chosen))
            parts[-1].append(f"{pair.count:5,}  {' -> '.join(names)}")
            parts[-1] += [f'         "{one_line(text, 68)}"' for text in pair.samples]
    if report.failed:
        commonest = errors(report)[:_ERRORS]
        parts.append(["Failures", *(f"{n:5,}  {one_line(text, 300)}" for text, n in commonest)])
    parts += [_table([*figures(report)], "<><"), [f"Warning: {w}" for w in warnings(report)]]
    return "\n\n".join("\n".join(lines) for lines in parts if lines)


def as_view(report: Report) -> View:
    """The summary, the routes with the lowest recall, and the commonest mistakes."""
    rows = [Row("Warning", warning, "red") for warning in warnings(report)]
    for title, value, remark in figures(report):
        rows.append(Row(title, f"{value} ({remark})" if remark else value, "blue"))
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


def _table(rows: list[tuple[str, ...]], sides: str) -> list[str]:
    columns = []
    for side, column in zip(sides, zip(*rows, strict=True), strict=True):
        cells = [one_line(cell, 60) for cell in column]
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
