"""The targets, and the figures as tables and as a plot."""

import textwrap
from typing import NamedTuple

from rig import figure, table

Row = dict[str, float]
PEERS = {
    "openai_agents": "OpenAI Agents SDK",
    "pydantic_ai": "pydantic-ai",
    "langgraph": "LangGraph",
    "agno": "Agno",
}
LIBRARIES = {"rath": "rath", **PEERS, "floor": "no framework"}


class Line(NamedTuple):
    """A figure, and the share of the best peer's that rath must reach and aims for."""

    title: str
    must: float
    aim: float


LINES = {
    "round_ms": Line("CPU for a tool round, ms", 0.7, 0.33),
    "middleware_ms": Line("CPU for a round with three middlewares, ms", 0.7, 0.33),
    "history_ms": Line("Extra CPU with 1,000 messages, ms", 0.1, 0.03),
    "token_us": Line("CPU for a streamed token, µs", 0.25, 0.1),
    "concurrent_s": Line("CPU for 200 concurrent runs, s", 0.55, 0.2),
    "cold_ms": Line("Start to first answer, ms", 1.0, 0.5),
    "rss_mib": Line("Peak memory at first answer, MiB", 1.0, 0.7),
}


def ratios(figures: dict[str, Row]) -> Row:
    """rath's figure over the best peer's on each line. Empty unless both were measured."""
    peers = [row for name, row in figures.items() if name in PEERS]
    if not peers or "rath" not in figures:
        return {}
    measured = {key: [peer[key] for peer in peers if key in peer] for key in LINES}
    best = {key: min(values) for key, values in measured.items() if values}
    # A difference of two noisy times can be negative, and must not pass for that.
    return {k: figures["rath"][k] / best[k] if best[k] > 0 else float("inf") for k in best}


def tables(figures: dict[str, Row]) -> str:
    head, shares, rows = ["", *(LIBRARIES[name] for name in figures)], ratios(figures), []
    for key, line in LINES.items():
        rows.append([line.title, *(figure(r[key]) if key in r else "" for r in figures.values())])
        if key in shares:
            verdicts = (f"{x}: {'pass' if shares[key] <= x else 'miss'}" for x in line[1:])
            rows[-1] += [f"**{shares[key]:.3f}**", *verdicts]
    return table(head + (["rath / best peer", "Must", "Aim"] if shares else []), rows)


def caption(machine: str, versions: dict[str, str], repeats: int) -> str:
    listed = ", ".join(f"{name} {version}" for name, version in versions.items())
    text = f"Best samples, with `--repeats {repeats}`. {machine}. {listed}".strip()
    return textwrap.fill(text.removesuffix(".") + ".", 100, break_on_hyphens=False)


def plot(figures: dict[str, Row]) -> str:
    """One bar chart for each line, as SVG. It has no background, so its colours suit any."""
    height = 44 + 20 * len(figures)
    whole = (len(LINES) + 1) // 2 * height
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 820 {whole}" width="820" '
        'font-family="sans-serif" font-size="13" fill="#767d87">',
        "<title>Each library's own cost. Shorter is better.</title>",
    ]
    for at, (key, line) in enumerate(LINES.items()):
        x, y = 10 + at % 2 * 410, 20 + at // 2 * height
        parts.append(f'<text x="{x}" y="{y}" font-weight="bold" font-size="14">{line.title}</text>')
        rows = {name: row for name, row in figures.items() if key in row}
        longest = max(row[key] for row in rows.values())
        for name, row in rows.items():
            y, width = y + 20, max(1, 200 * row[key] / longest)
            style = ' fill="#1f7ae0" font-weight="bold"' if name == "rath" else ""
            parts.append(
                f'<g{style}><text x="{x + 130}" y="{y}" text-anchor="end">{LIBRARIES[name]}</text>'
                f'<rect x="{x + 138}" y="{y - 11}" width="{width:.1f}" height="13"/>'
                f'<text x="{x + 144 + width:.1f}" y="{y}">{figure(row[key])}</text></g>'
            )
    return "\n".join([*parts, "</svg>\n"])
