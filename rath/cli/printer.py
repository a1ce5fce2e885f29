"""A run's events, shown in a terminal as they happen."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING

from rich.console import Console
from rich.text import Text

from rath import events
from rath._base.terminal import one_line, printable

if TYPE_CHECKING:
    from rath.flow.router import Decision
    from rath.llm.usage import Usage

_MARGIN = 9
_WIDTH = 200


class EventPrinter:
    """Prints labelled lines. No text that it is given can act as markup or as an escape code.

    With `detailed`, it also shows the size of each tool's result, and the trace.
    """

    def __init__(self, console: Console | None = None, *, detailed: bool = False) -> None:
        self._detailed = detailed
        self._console = console or Console()
        self._answering = False
        self._said: dict[str, list[str]] = {}  # By scope. The last one is being shown.
        self._held: dict[str, None] = {}
        self._shown: set[str] = set()
        self._calls: dict[tuple[str, str], tuple[str, ...]] = {}  # The paths of those that run.
        self._searches: set[tuple[str, str]] = set()

    def line(self, label: str, text: str, style: str = "cyan") -> None:
        """Print one line of text under a label."""
        self._end_answers()
        self._write(Text.assemble((label.ljust(_MARGIN), style), one_line(text), "\n"))

    def show(self, stream: Iterable[events.Event]) -> events.Done | None:
        """Print a run and a blank line, and give its `Done`. If it fails, its error is raised."""
        event = None
        self._shown.clear()
        self._calls.clear()
        try:
            for event in stream:
                self._event(event)
        finally:
            self._end_answers()
        if not isinstance(event, events.Failed):  # The caller prints the error.
            self._write(Text("\n"))
        return event if isinstance(event, events.Done) else None

    def _event(self, event: events.Event) -> None:
        if isinstance(event, events.ToolCallFinished):
            self._calls.pop((event.scope_id, event.call_id), None)
        match event:
            case events.TextDelta() if not self._in_tool(event):
                self._delta(event)
            case events.ToolCallStarted():
                self._calls[event.scope_id, event.call_id] = event.path
            case events.ToolProgress():
                self.line("progress", one_line(event.text, _WIDTH), "dim")
            case events.RouteChosen():
                self.line("route", _route(event.decision))
            case events.FileSearchDone():
                self._searches.add((event.scope_id, event.call_id))
                files = ", ".join(dict.fromkeys(result.filename for result in event.results))
                queries = one_line(", ".join(map(repr, event.queries)), _WIDTH)
                self.line("search", f"{queries} -> {files or 'nothing found'}")
            case events.ToolCallFinished() if (event.scope_id, event.call_id) in self._searches:
                self._searches.remove((event.scope_id, event.call_id))  # Shown as a search.
            case events.ToolCallFinished():
                ran = event.edited or event.arguments
                arguments = ", ".join(f"{key}={value!r}" for key, value in ran.items())
                call = one_line(f"{event.name}({arguments})", _WIDTH)
                if event.denied:
                    self.line("denied", call, "yellow")
                    return
                style = "red" if event.is_error else "cyan"
                size = f" ({event.size_bytes:,} bytes)" if self._detailed else ""
                self.line("tool", f"{call} -> {one_line(event.result, _WIDTH)}{size}", style)
            case events.ArtifactProduced():
                self.line("artifact", event.artifact.label)
            case events.Retrying():
                void = " Ignore the answer above." if self._answering else ""
                self.line("retry", f"Attempt {event.attempt} failed: {event.error}{void}", "yellow")
            case events.Done():
                self._end_answers()
                if event.session.text.strip() not in self._shown:  # Code wrote it, or changed it.
                    self._answer(event.session.text)
                self.line("usage", _usage(event.usage))
                if self._detailed:
                    steps = (s.name if s.kind == "tool" else s.kind for s in event.trace)
                    self.line("trace", " > ".join(steps))

    def _in_tool(self, event: events.Event) -> bool:
        """Whether the event is from a workflow inside a tool, whose answer is a tool result."""
        return any(event.path[:-1][: len(path)] == path for path in self._calls.values())

    def _delta(self, event: events.TextDelta) -> None:
        """Stream one answer at a time. Reprint an interrupted parallel answer at the end."""
        if event.scope_id not in self._said:
            self._end_answer()
        self._said.setdefault(event.scope_id, []).append(event.text)
        if event.scope_id == next(reversed(self._said)):
            self._answer(event.text)
        else:
            self._held[event.scope_id] = None

    def _end_answers(self) -> None:
        self._end_answer()
        for scope_id in self._held:
            self._answer("".join(self._said[scope_id]))
            self._end_answer()
        self._shown.update("".join(pieces).strip() for pieces in self._said.values())
        self._said, self._held = {}, {}

    def _answer(self, text: str) -> None:
        if not self._answering:
            if not (text := text.lstrip()):
                return
            self._write(Text.assemble(("answer".ljust(_MARGIN), "green")))
            self._answering = True
        # The margin stops a model's text from imitating one of rath's own labelled lines.
        self._write(Text(printable(text).replace("\n", "\n" + " " * _MARGIN)))

    def _end_answer(self) -> None:
        if self._answering:
            self._answering = False
            self._write(Text("\n"))

    def _write(self, text: Text) -> None:
        self._console.print(text, end="", soft_wrap=True)


def _route(decision: Decision) -> str:
    if decision.outcome == "unreadable":
        return f"unreadable (the model replied {one_line(decision.reply or '', _WIDTH)!r})"
    if decision.outcome == "unsure":
        return f"unsure between {one_line(', '.join(decision.candidates), _WIDTH)}"
    name = "default" if decision.workflow is None else decision.workflow.name
    sure = "" if decision.confidence is None else f", confidence {decision.confidence:.2f}"
    return f"{name} (chosen by the {decision.decided_by}{sure})"


def _usage(usage: Usage) -> str:
    if usage.total_tokens is None:
        return "not reported"
    cost = f", ${usage.cost:.4f}" if usage.cost else ""
    return f"{usage.input_tokens:,} tokens in, {usage.output_tokens:,} out{cost}"
