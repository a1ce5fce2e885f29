"""The store's runs, and the trace of one as a timeline."""

import time

import streamlit as st

from rath._base.jsonvalue import digest
from rath._base.terminal import one_line
from rath.errors import RathError
from rath.runs import Run, RunInfo, Store
from rath.runs.store import rows_of
from rath.runs.store.chats import questions_of
from rath.session import Trace
from rath.ui.markup import code, figures, tag, text
from rath.ui.reply import draw_error, draw_note, draw_style

_RUNS = 200
_STEPS = 500
_COLOURS = {"route": "#a371f7", "request": "#3d8bfd", "tool": "#21a366", "question": "#e6a100"}


def draw_runs(store: Store) -> None:
    draw_style()
    st.subheader("Runs", anchor=False)
    try:
        runs = store.list_runs(limit=_RUNS)
        questions = questions_of(rows_of(store).database, [run.id for run in runs])
        labels = {run.id: _label(run, questions.get(run.id, "")) for run in runs}
        if not (id := st.query_params.get("run") or next(iter(labels), None)):
            draw_note("This store has no runs yet. Each turn of a chat is one.")
            return
        labels.setdefault(id, one_line(id))
        with st.container(horizontal=True, vertical_alignment="bottom"):
            # The browser sends a label back, so it gets a new widget whenever one has changed.
            key = f"rath-run-{digest([id, labels])}"
            chosen = st.selectbox(
                "Run",
                list(labels),
                index=list(labels).index(id),
                format_func=labels.__getitem__,
                key=key,
                on_change=lambda: st.query_params.update(run=st.session_state[key]),
            )
            st.button("Refresh", icon=":material/refresh:")
        _draw_run(store.get_run(chosen))  # After a quick second click, the URL may be behind.
    except RathError as error:
        draw_error(str(error))


def _label(run: RunInfo, question: str) -> str:
    began = time.strftime("%d %b %H:%M:%S", time.localtime(run.created))
    asked = one_line(question, 60) or "no text"
    return one_line(
        f"{began} · {run.status} · {run.seconds:.1f} s · {asked} · {run.workflow} · {run.id}"
    )


def _draw_run(run: Run) -> None:
    if asked := [chunk for chunk in run.input.chunk_table if chunk.kind == "user"]:
        st.html(tag("div", "plain", text(one_line(asked[-1].text, 300))))
    draw_note(f"{run.status} · {figures(run.trace.usage, run.seconds)} · {run.workflow} · {run.id}")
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
        denied = "denied" in step.detail
        failed = step.status in ("failed", "interrupted") and not denied
        colour = "#ff4b4b" if failed else _COLOURS.get(step.kind, "#888")
        left, width = min(offset / whole, 0.99), step.seconds / whole
        bar = f'<div style="margin-left:{left:.2%};width:{width:.2%};background:{colour}"></div>'
        facts = f" · {'/'.join(step.path)} · at {step.started - begun:.2f} s · {step.seconds:.2f} s"
        facts += " · denied" if denied else "" if step.status == "done" else f" · {step.status}"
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
