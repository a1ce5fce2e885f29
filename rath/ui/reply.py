"""Drawing a turn's transcript."""

import json
import re
from contextlib import suppress
from pathlib import Path

import streamlit as st

from rath._base.jsonvalue import loads
from rath._base.terminal import one_line
from rath.errors import DataError
from rath.events import FileSearchDone, FileSearchStarted
from rath.llm import Artifact
from rath.session import Route
from rath.ui.markup import code, exact, markdown, tag, text
from rath.ui.transcript import Call, Item, Transcript


def draw_style() -> None:
    st.html(Path(__file__).with_name("style.css"))


def draw_error(message: str) -> None:
    st.html(f'<div class="rath-error" role="alert">{text(message)}</div>')


def draw_note(message: str) -> None:
    st.html(tag("div", "muted", text(message)))


def draw_reply(shown: Transcript, *, live: bool) -> None:
    # Each step is its own element, so that one which the reader opened stays open.
    if shown.reasoning or shown.steps:
        with st.container(gap="xsmall"):
            if thoughts := [said.text.strip() for said in shown.reasoning.values()]:
                body = tag("div", "plain", text("\n\n".join(thoughts)))
                st.html(_step("Reasoning", "", body, opened=live and not shown.answers))
            for item in shown.steps.values():
                st.html(_item(item))
    for said in shown.answers.values():
        author = tag("div", "muted", text(said.author)) if len(shown.answers) > 1 else ""
        st.html(author + markdown(said.text))


def draw_artifact(artifact: Artifact, key: str) -> None:
    data, suffix = artifact.data, ".bin"
    if isinstance(data, str):
        data, suffix = data.encode(errors="replace"), ".txt"
    elif not isinstance(data, bytes):
        data, suffix = json.dumps(data, indent=2).encode(), ".json"
    name = re.sub(r"[^\w.-]+", "_", artifact.label).strip("._")[-100:] or "artifact"
    name += "" if re.search(r"\.[A-Za-z]\w{0,7}$", name) else suffix
    with st.container(horizontal=True, vertical_alignment="center"):
        st.html(_step("Artifact", f"{artifact.label} ({len(data):,} bytes)"))
        st.download_button(
            "Download", data, name, "application/octet-stream", key=key, on_click="ignore"
        )


def _step(
    label: str, title: str, body: str = "", *, opened: bool = False, bad: bool = False
) -> str:
    head = tag("span", "failed" if bad else "label", label) + text(one_line(title, 200))
    if not body:
        return tag("div", "step", head)
    state = " open" if opened else ""
    return f'<details class="rath-step"{state}><summary>{head}</summary>{body}</details>'


def _item(item: Item) -> str:
    match item:
        case Route(outcome="unreadable"):
            return _step("Route", f"unreadable: the model replied {item.reply!r}", bad=True)
        case Route(outcome="unsure"):
            return _step("Route", "unsure, so the user is asked")
        case Route():
            sure = "not known" if item.confidence is None else f"{item.confidence:.2f}"
            name = item.workflow or "none applies"
            return _step("Route", f"{name} · chosen by the {item.decided_by} · confidence {sure}")
        case FileSearchStarted():
            return _step("Search", "searching…")
        case FileSearchDone(_, queries, results):
            passages = [
                tag("div", "muted", text(f"{hit.filename} · score {hit.score:.3g}"))
                + code(hit.text)
                for hit in results
            ]
            count = f"{len(results)} passage{'' if len(results) == 1 else 's'}"
            asked = ", ".join(f"“{query}”" for query in queries)
            body = tag("div", "muted", "Queries") + code("\n".join(queries)) + "".join(passages)
            return _step("Search", f"{asked} · {count}", body)
        case Call(result=str(result)):
            arguments = item.arguments
            if isinstance(arguments, str):  # As the model wrote them, which may not be JSON.
                with suppress(DataError):
                    arguments = loads(arguments)
            body = tag("div", "muted", text(f"Arguments, from {' › '.join(item.path)}"))  # noqa: RUF001
            body += exact(arguments) + tag("div", "muted", "Result") + code(result)
            label = "Tool error" if item.failed else "Tool"
            return _step(label, f"{item.name} → {result[:400]}", body, bad=item.failed)
        case Call():
            return _step("Tool", f"{item.name} is running…")
        case _:
            return markdown(item)
