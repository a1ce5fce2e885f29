"""Drawing a turn's transcript, and the page's messages."""

import json
import re
from contextlib import suppress
from pathlib import Path

import streamlit as st

from rath._base.jsonvalue import loads
from rath._base.terminal import one_line
from rath.errors import DataError
from rath.events import FileSearchDone, FileSearchStarted
from rath.llm.parts import Citation
from rath.session import Route
from rath.ui.markup import code, exact, markdown, tag, text
from rath.ui.transcript import AgentText, Answered, Call, Item, Transcript

_MAX_SOURCES = 100


def draw_style() -> None:
    st.html(Path(__file__).with_name("style.css"))


def draw_error(message: str) -> None:
    st.html(f'<div class="rath-error" role="alert">{text(message)}</div>')


def draw_note(message: str) -> None:
    st.html(tag("div", "muted", text(message)))


def draw_refusal(message: str) -> None:
    why = text(message or "This request is not allowed.")
    st.html(f'<div class="rath-refusal" role="alert">{tag("span", "warn", "Refused")}{why}</div>')


def draw_reply(shown: Transcript, *, live: bool, mark: str = "") -> None:
    """Draw the steps, the answers and their sources.

    `mark` is the label for an unfinished answer.
    """
    # Each step is its own element, so that one which the reader opened stays open.
    if shown.reasoning or shown.steps:
        with st.container(gap="xsmall"):
            if thoughts := [said.text.strip() for said in shown.reasoning.values()]:
                body = tag("div", "plain", text("\n\n".join(thoughts)))
                st.html(step_row("Reasoning", "", body, opened=live and not shown.answers))
            for item in shown.steps.values():
                st.html(_item(item))
    for said in shown.answers.values():
        author = tag("div", "muted", text(said.author)) if len(shown.answers) > 1 else ""
        end = ""
        if said.unfinished:
            why = "This answer is not part of the conversation, and may be incomplete."
            end = tag("div", "unfinished", tag("span", "warn", mark), tag("span", "muted", why))
        st.html(author + markdown(said.text) + end)
    if sources := [_source(citation) for citation in shown.citations[:_MAX_SOURCES]]:
        if (more := len(shown.citations) - _MAX_SOURCES) > 0:
            sources.append(f"<li>and {more:,} more</li>")
        st.html(tag("div", "sources", "Sources", f"<ol>{''.join(sources)}</ol>"))


def step_row(
    label: str, title: str, body: str = "", *, opened: bool = False, tone: str = "label"
) -> str:
    """A labelled row that expands to show `body`. `tone` is the label's CSS class."""
    head = tag("span", tone, label) + text(one_line(title, 200))
    if not body:
        return tag("div", "step", head)
    state = " open" if opened else ""
    return f'<details class="rath-step"{state}><summary>{head}</summary>{body}</details>'


def _source(source: Citation) -> str:
    name = text(one_line(source.title or source.filename or source.url or "No title", 200))
    if source.url and re.match(r"https?://", source.url, re.IGNORECASE):
        url = text(source.url)  # The title shows where the link leads, whatever its words say.
        name = f'<a href="{url}" title="{url}" target="_blank" rel="noopener noreferrer">{name}</a>'
    elif source.filename and source.title not in (None, source.filename):
        name += f" ({text(one_line(source.filename, 200))})"
    return f"<li>{name}</li>"


def _item(item: Item) -> str:
    match item:
        case Route(outcome="unreadable"):
            return step_row("Route", f"unreadable: the model replied {item.reply!r}", tone="failed")
        case Route(outcome="unsure"):
            return step_row("Route", "unsure, so the user is asked")
        case Route():
            sure = "not known" if item.confidence is None else f"{item.confidence:.2f}"
            name = item.workflow or "none applies"
            return step_row(
                "Route", f"{name} · chosen by the {item.decided_by} · confidence {sure}"
            )
        case FileSearchStarted():
            return step_row("Search", "searching…")
        case FileSearchDone(_, queries, results):
            passages = [
                tag("div", "muted", text(f"{hit.filename} · score {hit.score:.3g}"))
                + code(hit.text)
                for hit in results
            ]
            count = f"{len(results)} passage{'' if len(results) == 1 else 's'}"
            asked = ", ".join(f"“{query}”" for query in queries)
            body = tag("div", "muted", "Queries") + code("\n".join(queries)) + "".join(passages)
            return step_row("Search", f"{asked} · {count}", body)
        case Call():
            return _call(item)
        case Answered(question, answer):
            said = answer if isinstance(answer, str) else json.dumps(answer, ensure_ascii=False)
            body = tag("div", "plain", text(question)) + code(said)
            return step_row("Question", f"{one_line(question, 120)} → {said[:400]}", body)
        case AgentText(author, said):
            return step_row("Inner answer", f"{author} → {said[:400]}", markdown(said))
        case _:
            return markdown(item)


def _call(call: Call) -> str:
    name, short = call.name, call.text[:400]
    if call.outcome == "running":
        return step_row("Tool", f"{name} is running… {short}")
    label, tone, title, heading = {
        "done": ("Tool", "label", f"{name} → {short}", "Result"),
        "failed": ("Tool error", "failed", f"{name} → {short}", "Error"),
        "denied": ("Denied", "warn", f"{name}: {short}" if short else name, "Reason"),
        "unknown": ("Outcome unknown", "warn", f"{name} may have taken effect", "What happened"),
    }[call.outcome]
    body = tag("div", "muted", text(f"Arguments, from {' › '.join(call.path)}"))  # noqa: RUF001
    body += _arguments(call.arguments)
    if call.edited is not None:
        label += ", edited"
        body += tag("div", "muted", "Arguments that ran") + _arguments(call.edited)
    if call.text:
        body += tag("div", "muted", heading) + code(call.text)
    return step_row(label, title, body, tone=tone)


def _arguments(arguments: object) -> str:
    if isinstance(arguments, str):  # As the model wrote them, which may not be JSON.
        with suppress(DataError):
            arguments = loads(arguments)
    return exact(arguments)
