"""A report as one page. Outside text reaches it only through `_text`."""

import html
import math
from collections import Counter
from collections.abc import Iterable, Sequence
from importlib.resources import files
from string import Template

from rich.cells import cell_len

from rath._base.terminal import one_line
from rath.routing.evaluation.text import (
    ROUTE_HEADINGS,
    THRESHOLD_HEADINGS,
    as_setting,
    choice_of,
    comparison_summary,
    errors,
    figures,
    percent,
    route_name,
    short_names,
    threshold_rows,
    warnings,
    worst_first,
)
from rath.routing.report import Change, Report

_PAIRS = 10
_ERRORS = 10
_CHANGES = 15
_NAMED_ROUTES = 20  # A plot of more has no room for their names.
_NAME_CELLS = 26
_LETTER = 7.3  # The width of a letter in the plots' monospaced font.


def as_html(report: Report) -> str:
    template = files(__package__).joinpath("report.html").read_text(encoding="utf-8")
    return Template(template).substitute(
        name=_text(report.name, 200),
        size=f"{report.total:,} requests, {len(report.labels):,} routes",
        warnings="".join(f'<p class="warning">{_text(line)}</p>' for line in warnings(report)),
        figures="".join(
            f"<div><dt>{title}</dt><dd><b>{value}</b>{remark}</dd></div>"
            for title, value, remark in figures(report)
        ),
        curve=_curve(report),
        confusion=_confusion(report),
        pairs=_pairs(report),
        baseline=_baseline(report),
        failures=_failures(report),
        routes=_routes(report),
    )


def _text(text: str, width: int | None = 500) -> str:
    return html.escape(one_line(text, width))


def _name(label: str | None) -> str:
    return f"<bdi>{_text(route_name(label), None).replace('_', '_<wbr>')}</bdi>"


def _table(heads: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    head = "".join(f"<th>{cell}</th>" for cell in heads)
    body = "\n".join(f"<tr>{''.join(f'<td>{cell}</td>' for cell in row)}</tr>" for row in rows)
    return f"<table><thead><tr>{head}</tr></thead><tbody>{body}</tbody></table>"


def _routes(report: Report) -> str:
    def bar(share: float | None) -> str:
        return f'{percent(share)}<span class="bar" style="--share:{share or 0:.1%}"></span>'

    ranked = worst_first(report)
    rows = ((_name(r.name), f"{r.requests:,}", bar(r.precision), bar(r.recall)) for r in ranked)
    return _table(ROUTE_HEADINGS, rows)


def _pairs(report: Report) -> str:
    items = [
        f"<li><b>{pair.count:,}</b><div>{_name(pair.expected)} <i>went to</i> {_name(pair.chosen)}"
        + "".join(f'<q dir="auto">{_text(text, 240)}</q>' for text in pair.samples)
        + "</div></li>"
        for pair in report.confusions[:_PAIRS]
    ]
    return (
        f'<ol class="counts two">{"".join(items)}</ol>' if items else "<p>No pair was confused.</p>"
    )


def _failures(report: Report) -> str:
    items = "".join(
        f"<li><b>{count:,}</b><div>{_text(message)}</div></li>"
        for message, count in errors(report)[:_ERRORS]
    )
    return items and f'<section><h2>Failures</h2><ol class="counts">{items}</ol></section>'


def _baseline(report: Report) -> str:
    def listed(title: str, changes: Sequence[Change]) -> str:
        items = "".join(
            f"<li><div>{_name(choice_of(c.before))} <i>is now</i> {_name(choice_of(c.after))}"
            f'<q dir="auto">{_text(c.after.text, 240)}</q></div></li>'
            for c in changes[:_CHANGES]
        )
        more = f"<p>The JSON report lists all {len(changes):,}.</p>" if changes[_CHANGES:] else ""
        return f'<div><h3>{title}: {len(changes):,}</h3><ol class="counts">{items}</ol>{more}</div>'

    if (baseline := report.baseline) is None:
        return ""
    return (
        f"<section><h2>What changed</h2><p>{_text(comparison_summary(baseline))}</p>"
        f'<div class="two">{listed("Broken", baseline.broken)}{listed("Fixed", baseline.fixed)}'
        "</div></section>"
    )


def _curve(report: Report) -> str:
    # With no classifier, nothing is settled, but the model's own confidence still draws a curve.
    curve, axis = (
        (report.settled, "share settled") if report.settled else (report.curve, "coverage")
    )
    if curve[0].confidence is None:
        return "<p>No decision came with a confidence, so there is no curve.</p>"
    # The first few requests swing the accuracy widely, and would flatten the rest.
    points = [point for point in curve if point.coverage >= min(0.02, curve[-1].coverage)]
    points = [*points[: -1 : len(points) // 400 + 1], points[-1]]
    floor = min(math.floor(min(point.accuracy for point in points) * 5) / 5, 0.8)
    left, top, width, height = 58, 12, 340, 220

    def at(coverage: float, accuracy: float) -> tuple[float, float]:
        y = top + height * (1 - accuracy) / (1 - floor)
        return round(left + width * coverage, 1), round(y, 1)

    marks = []
    for step in range(5):
        level = floor + (1 - floor) * step / 4
        x, y = at(step / 4, level)
        marks.append(
            f'<path class="grid" d="M{left} {y}h{width}M{x} {top}v{height}"/>'
            f'<text x="{left - 6}" y="{y + 4}" text-anchor="end">{level:.0%}</text>'
            f'<text x="{x}" y="{top + height + 18}" text-anchor="middle">{step / 4:.0%}</text>'
        )
    line = " ".join("{},{}".format(*at(point.coverage, point.accuracy)) for point in points)
    marks.append(f'<polyline class="line" points="{line}"/>')
    marked = list(dict.fromkeys(report.thresholds.values()))
    for number, point in enumerate(reversed(marked)):
        x, y = at(point.coverage, max(point.accuracy, floor))
        # The points for high accuracies lie close together, so each label has a line of its own.
        below = top + height - 8 - 14 * number
        side, shift = ("end", -4) if point.coverage > 0.8 else ("start", 4)
        marks.append(
            f'<path class="mark" d="M{x} {y}V{below}"/>'
            f'<circle class="right" cx="{x}" cy="{y}" r="3.5"/>'
            f'<text x="{x + shift}" y="{below}" text-anchor="{side}">'
            f"{as_setting(point.confidence)}</text>"
        )
    if marked:
        table = _table(THRESHOLD_HEADINGS, threshold_rows(report))
    elif report.settled:
        table = "<p>No confidence gives an accuracy of 80%.</p>"
    else:
        table = "<p>The model decided every request, so this is its own confidence.</p>"
    return (
        '<div class="beside"><svg class="curve" viewBox="0 0 416 276" role="img" '
        f'aria-label="Accuracy against the {axis}">{"".join(marks)}'
        f'<text x="228" y="270" text-anchor="middle">{axis}</text>'
        '<text transform="translate(12 122) rotate(-90)" text-anchor="middle">accuracy</text></svg>'
        f"{table}</div>"
    )


def _confusion(report: Report) -> str:
    names = [route.name for route in report.routes]
    if len(names) <= _NAMED_ROUTES:
        return _matrix(report, names)
    whole = f"<p>All {len(report.labels):,} routes:</p>{_matrix(report, names)}"
    worst: dict[str | None, None] = {}
    for pair in report.confusions:
        if len(worst.keys() | {pair.expected, pair.chosen}) <= _NAMED_ROUTES:
            worst |= {pair.expected: None, pair.chosen: None}
    if not worst:
        return whole
    some = sorted(worst, key=lambda name: name is None)
    detail = f"<p>The routes of the most confused pairs:</p>{_matrix(report, some)}"
    return f'<div class="beside"><div>{detail}</div><div>{whole}</div></div>'


def _matrix(report: Report, names: list[str | None]) -> str:
    """A row for each expected route and a column for each chosen one. Only full cells are drawn."""
    named = len(names) <= _NAMED_ROUTES
    cell = min(56, max(22, 380 // len(names))) if named else 380 / len(names)
    shown = [*short_names(names, _NAME_CELLS).values()] if named else []
    margin = round(_LETTER * max(map(cell_len, shown), default=0))
    left, top, side = margin + 28, round(margin * 0.87) + 32, round(cell * len(names))
    marks = [f'<rect class="ground" width="{side}" height="{side}"/>']
    for index, name in enumerate(shown):
        middle, edge = (index + 0.5) * cell, index * cell
        marks.append(
            f'<path class="grid" d="M0 {edge}h{side}M{edge} 0v{side}"/>'
            f'<text x="-6" y="{middle + 4}" text-anchor="end">{_text(name)}</text>'
            f'<text transform="translate({middle + 3} -6) rotate(-60)">{_text(name)}</text>'
        )
    place = {name: index * cell for index, name in enumerate(names)}
    requests = {route.name: route.requests for route in report.routes}
    counts = Counter((r.expected, r.chosen) for r in report.results if r.decided)
    for (expected, chosen), count in counts.items():
        if expected not in place or chosen not in place:
            continue
        x, y, share = place[chosen], place[expected], count / requests[expected]
        # A count must stay readable on its cell, and a tiny cell must stay visible.
        opacity = 0.12 + 0.5 * math.sqrt(share) if named else 0.5 + 0.5 * math.sqrt(share)
        title = f"{route_name(expected)} went to {route_name(chosen)}: {count:,}"
        marks.append(
            f'<rect class="{"right" if expected == chosen else "wrong"}" x="{x:.1f}" y="{y:.1f}" '
            f'width="{max(cell, 2):.1f}" height="{max(cell, 2):.1f}" opacity="{opacity:.2f}">'
            f"<title>{_text(title)}</title></rect>"
        )
        if named:
            size = min(12, 1.5 * cell / len(str(count)))
            marks.append(
                f'<text class="count" x="{x + cell / 2}" y="{y + cell / 2}" '
                f'font-size="{size:.0f}">{count}</text>'
            )
    width, height = left + side + margin // 2 + 2, top + side + 2
    return (
        f'<div class="scroll"><svg viewBox="{-left} {-top} {width} {height}" role="img" '
        f'aria-label="Confusion plot" style="max-width:{width}px;min-width:{width * 0.7:.0f}px">'
        f'{"".join(marks)}<text x="{side / 2}" y="{12 - top}" class="axis">chosen</text>'
        f'<text transform="translate({12 - left} {side / 2}) rotate(-90)" class="axis">expected'
        "</text></svg></div>"
    )
