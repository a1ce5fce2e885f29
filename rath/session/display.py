"""Displaying sessions and traces. A long one shows only its beginning and its end."""

from collections.abc import Iterator

from rath._base.view import Row, View
from rath.errors import describe
from rath.llm.parts import Artifact, Citation, File, Image, Reasoning, Text, ToolCall, ToolOutput
from rath.llm.usage import NO_USAGE
from rath.session.chunk import Chunk
from rath.session.notes import Route, ServerHistory, Summary
from rath.session.session import Session
from rath.session.trace import Trace
from rath.session.trace.tree import tree

_FIRST, _LAST = 10, 30


def session_view(session: Session) -> View:
    if (job := session._pending) is not None:
        if not job.outcome.done():  # Reading it would wait for the run.
            return "Session, pending", [Row("running", "Call .synchronize() to wait for it.")]
        if (error := job.outcome.exception()) is not None:
            why = describe(error) if isinstance(error, Exception) else "The run was cancelled."
            return "Session, failed", [Row("error", why, "red")]
    chunks = list(session.chunk_table)
    if not chunks:
        return "Session, empty", []
    shown = [list(_rows(chunk)) for chunk in chunks[:_FIRST] + chunks[_FIRST:][-_LAST:]]
    if (hidden := len(chunks) - len(shown)) > 0:
        shown.insert(_FIRST, [Row("...", f"{hidden:,} more in .chunk_table")])
    title = f"Session {session.id[:8]}, {len(chunks):,} chunk{'s' * (len(chunks) > 1)}"
    if (usage := session.usage) != NO_USAGE and usage.total_tokens is not None:
        title += f", {usage.total_tokens:,} tokens" + (f", ${usage.cost:.4f}" if usage.cost else "")
    return title, [row for rows in shown for row in rows]


def _rows(chunk: Chunk) -> Iterator[Row]:
    for part in chunk.parts[:_LAST]:
        match part:
            case Text() if chunk.kind == "assistant":
                yield Row(chunk.author or "assistant", part.text, "green")
            case Text():
                yield Row(chunk.kind, part.text, "blue")
            case Image() | File():
                name = part.filename or part.url or part.media_type or ""
                yield Row(type(part).__name__.lower(), name, "blue")
            case Reasoning() | Summary():
                yield Row(type(part).__name__.lower(), part.text)
            case ToolCall():
                yield Row("call", f"{part.name} {part.arguments}", code=True)
            case ToolOutput() if part.is_error:
                yield Row("error", part.text, "red", code=True)
            case ToolOutput():
                yield Row("result", part.text, code=True)
            case Artifact():
                yield Row("artifact", part.label)
            case Citation():
                yield Row("source", part.url or part.filename or "")
            case Route():
                sure = "" if part.confidence is None else f", confidence {part.confidence:.2f}"
                choice = part.workflow or part.outcome
                yield Row("route", f"{choice} (chosen by the {part.decided_by}{sure})")
            case ServerHistory():
                yield Row("history", f"held by the server, up to {part.response_id}")
    if len(chunk.parts) > _LAST:
        yield Row("...", f"{len(chunk.parts) - _LAST:,} more parts")


def trace_view(trace: Trace) -> View:
    if not trace:
        return "Trace, empty", []
    lines = list(tree(trace))
    if (hidden := len(lines) - _FIRST - _LAST) > 0:
        lines[_FIRST:-_LAST] = [f"... {hidden:,} more lines; .to_json() has every step"]
    title = f"Trace, {len(trace):,} step{'s' * (len(trace) > 1)}"
    return title, [Row("", line, code=True) for line in lines]
