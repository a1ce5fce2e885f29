"""The transcript of a turn, read from its stored run."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from rath import events
from rath.journal import keys
from rath.llm import Artifact, Reasoning
from rath.llm.parts import Citation
from rath.runs import Run
from rath.session import Route
from rath.session.table import chunks_added
from rath.session.trace import Step
from rath.ui.transcript import AgentText, Answered, Call, Item, Outcome, Transcript

_OUTCOMES: dict[str, Outcome] = {
    "done": "done",
    "failed": "failed",
    "interrupted": "unknown",
    "running": "running",
}


def recorded(run: Run, searches: Iterable[events.FileSearchDone]) -> Transcript:
    """Build a run's transcript from its journal and its stored search results."""
    shown, new = Transcript(), chunks_added(run.input.chunk_table, run.session.chunk_table)
    answers = [c for c in new if c.kind == "assistant" and not c.tool_calls]
    answers = answers or list(run.session.answers)  # Its answer may equal an earlier turn's.
    asides = {c.tool_calls[0].id: c.text for c in new if c.tool_calls and c.text.strip()}
    found = {(search.scope_id, search.call_id): search for search in searches}
    inner = dict(_inner_answers(run, {chunk.text for chunk in answers}))
    for step in sorted(run.trace, key=lambda step: step.started):
        if step.kind == "route" and step.detail:
            shown.add(Route(**step.detail))
        elif step.kind == "question" and "answer" in step.detail:
            shown.add(Answered(step.name, step.detail["answer"]))
        elif step.kind == "request" and step.id in inner:
            shown.add(inner[step.id])
        elif step.kind == "tool" and step.status != "waiting":
            key = step.scope_id, step.detail.get("call_id", step.id)
            if aside := asides.pop(key[1], None):
                shown.add(aside)
            shown.steps[key] = found.pop(key, _call(step))
    rest: list[Item] = [*found.values(), *asides.values()]  # Hosted searches, and calls that wait.
    for item in rest:
        shown.add(item)
    for at, chunk in enumerate(new):
        if thought := "".join(part.text for part in chunk.parts_of(Reasoning)):
            shown.reasoning[(str(at),)] = AgentText(chunk.author or "", thought)
    for at, chunk in enumerate(answers):
        shown.answers[(str(at),)] = AgentText(chunk.author or "", chunk.text)
    # A tool may have run in a session that the workflow did not return.
    results = [e.chunks[0] for e in run._entries if e.kind == "tool" and "value" in e.data]
    made = (artifact for chunk in (*results, *new) for artifact in chunk.parts_of(Artifact))
    shown.artifacts = tuple(dict.fromkeys(made))
    if answers:
        cited = (source for chunk in new for source in chunk.parts_of(Citation))
        shown.citations = tuple(dict.fromkeys(cited))
    return shown


def _inner_answers(run: Run, shown: set[str]) -> Iterator[tuple[str, AgentText]]:
    """Yield the agents' answers to the workflow's own prompts, each with its step id.

    An answer to the user's message that the workflow did not return is left out, since that is
    how a `forward` withholds one.
    """
    prompts = {c._digest for entry in run._entries for c in entry.chunks if c.kind == "user"}
    prompts -= {run.input.chunk_table[-1]._digest}
    enclosing = {step.id for step in run.trace if step.kind != "step"}
    asked_aside: dict[str, bool] = {}
    for entry in run._entries:
        if entry.kind != "request" or "value" not in entry.data or "/m" in entry.key:
            continue
        scope, reply = entry.data["step"]["scope_id"], entry.chunks[0]
        aside = asked_aside.setdefault(scope, entry.data.get("last") in prompts)
        inside = any(keys.step_id(key) in enclosing for key in keys.ancestors(entry.key))
        streamed = not (inside or entry.data["value"].get("quiet"))
        if aside and streamed and not reply.tool_calls and reply.text not in shown:
            yield keys.step_id(entry.key), AgentText(reply.author or "", reply.text)


def _call(step: Step) -> Call:
    detail, outcome = step.detail, _OUTCOMES[step.status]
    text = detail.get("result", "") if outcome in ("done", "running") else step.error or ""
    if "denied" in detail:
        outcome, text = "denied", detail["denied"]
    return Call(step.path, step.name, outcome, text, detail.get("arguments"), detail.get("edited"))
