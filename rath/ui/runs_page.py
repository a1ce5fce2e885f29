"""The store's runs, and the trace of one as a timeline."""

import time

import streamlit as st

from rath._base.terminal import one_line
from rath.errors import RathError
from rath.runs import Run, Store
from rath.session import Trace
from rath.ui.markup import code, figures, tag, text
from rath.ui.reply import draw_error, draw_note, draw_style

_RUNS = 200
_STEPS = 500
_COLOURS = {"route": "#a371f7", "request": "#3d8bfd", "tool": "#21a366"}


def draw_runs(store: Store) -> None:
    draw_style()
    st.subheader("Runs", anchor=False)
    try:
        labels = {
            run.id: one_line(
                f"{time.strftime('%d %b %H:%M:%S', time.localtime(run.created))} · {run.status}"
                f" · {run.workflow} · {run.id}"
            )
            for run in store.list_runs(limit=_RUNS)
        }
        if not (id := st.query_params.get("run") or next(iter(labels), None)):
            draw_note("This store has no runs yet. Each turn of a chat is one.")
            return
        labels.setdefault(id, one_line(id))
        st.session_state["rath-run"] = id
        st.selectbox(
            "Run",
            list(labels),
            format_func=labels.__getitem__,
            key="rath-run",
            on_change=lambda: st.query_params.update(run=st.session_state["rath-run"]),
        )
        _draw_run(store.get_run(id))
    except RathError as error:
        draw_error(str(error))


def _draw_run(run: Run) -> None:
    if asked := [chunk for chunk in run.input.chunk_table if chunk.kind == "user"]:
        st.html(tag("div", "plain", text(one_line(asked[-1].text, 300))))
    draw_note(f"{run.status} · {figures(run.trace.usage, run.seconds)}")
    if run.error:
        draw_error(run.error)
    if not run.trace:
        draw_note("It has recorded no step.")
        return
    pages = range(0, len(run.trace), _STEPS)
    first = st.selectbox("From step", pages, format_func=lambda at: str(at + 1)) if pages[1:] else 0
    st.html(tag("div", "timeline", *timeline(run.trace)[first : first + _STEPS]))


def timeline(trace: Trace) -> list[str]:
    """A row for each step. An idle time, such as a wait for approval, is drawn as 1 s at most."""
    steps = sorted(trace, key=lambda step: step.started)
    begun = reached = steps[0].started
    skipped, offsets = 0.0, []
    for step in steps:
        skipped += max(step.started - reached - 1, 0)
        reached = max(reached, step.started + step.seconds)
        offsets.append(step.started - begun - skipped)
    whole = (reached - begun - skipped) or 1
    rows = []
    for step, offset in zip(steps, offsets, strict=True):
        failed = step.status in ("failed", "interrupted")
        colour = "#ff4b4b" if failed else _COLOURS.get(step.kind, "#888")
        left, width = min(offset / whole, 0.99), step.seconds / whole
        bar = f'<div style="margin-left:{left:.2%};width:{width:.2%};background:{colour}"></div>'
        facts = f" · {'/'.join(step.path)} · at {step.started - begun:.2f} s · {step.seconds:.2f} s"
        facts += "" if step.status == "done" else f" · {step.status}"
        head = tag("span", "failed" if failed else "label", text(step.kind))
        head += text(one_line(step.name, 80)) + tag("span", "muted", text(facts))
        spent = step.usage and figures(step.usage, step.seconds)
        detail = {
            "error": step.error,
            "retries": step.retries or None,
            "usage": spent,
            **step.detail,
        }
        body = "\n".join(f"{name}: {value}" for name, value in detail.items() if value is not None)
        summary = f"<summary>{head}{tag('div', 'track', bar)}</summary>"
        rows.append(tag("details", "row", summary, code(body)))
    return rows
