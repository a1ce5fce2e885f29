"""Checking attachments, and all that a tool gives: its result, its error and its events."""

from __future__ import annotations

import traceback
from collections.abc import Collection
from contextlib import suppress
from typing import Any

import attrs

from rath._base.jsonvalue import freeze
from rath._base.text import decode_text
from rath.engine.scope import current_scope
from rath.errors import DataError
from rath.events import Event, FileSearchDone, SearchResult, ToolProgress
from rath.llm.masking import masked
from rath.llm.parts import Artifact, Citation, File, Image, Text, text_in
from rath.middleware.guard.checker import Checker, rebuilt_error, texts_in
from rath.tools.result import Handoff, ToolResult, as_json


async def checked_part(checker: Checker, part: Text | Image | File) -> Text | Image | File:
    """Check a text part, or an attachment's name and, for a text file, its content."""
    if isinstance(part, Text):
        return Text(await checker.text(part.text))
    data, name = part.data, await checker.secondary(part.filename or "") or None
    text, encoding = text_in(part), "utf-8"
    if text is None and data and (part.media_type or "").startswith("text/"):
        # Latin-1 decodes any bytes, so the ASCII in them can be checked.
        text, encoding = data.decode("latin-1"), "latin-1"
    if text is not None and (new := await checker.text(text)) != text:
        data = new.encode(encoding, errors="replace")
    if (data, name) == (part.data, part.filename):
        return part
    return type(part)(part.url or data or b"", media_type=part.media_type, filename=name)


async def checked_item(checker: Checker, item: ToolResult | Exception | Event) -> Any:
    if isinstance(item, Exception):
        return await _checked_error(checker, item)
    if isinstance(item, Event):
        return await checked_event(checker, item)
    value = await _checked_value(checker, item.value)
    artifacts = [await _checked_artifact(checker, artifact) for artifact in item.artifacts]
    return ToolResult(value, artifacts, citations=await passing_sources(checker, item.citations))


async def checked_event(checker: Checker, event: Event) -> Event | None:
    if isinstance(event, ToolProgress):
        text = await checker.secondary(event.text)
        return attrs.evolve(event, text=text) if text else None
    if not isinstance(event, FileSearchDone) or checker.check is None:
        return event
    texts = [*event.queries, *(text for hit in event.results for text in (hit.text, hit.filename))]
    if await checker.secondary(whole := "\n".join(texts)) == whole:
        return event
    new = {text: await checker.secondary(text) for text in dict.fromkeys(texts)}
    results = (SearchResult(new[hit.text], hit.score, new[hit.filename]) for hit in event.results)
    return attrs.evolve(event, queries=tuple(new[q] for q in event.queries), results=tuple(results))


async def passing_sources(checker: Checker, sources: Collection[Citation]) -> list[Citation]:
    """Drop the sources that the check would change, since a changed link would be broken."""
    return await checker.passing(sources, lambda s: " ".join(filter(None, attrs.astuple(s))))


async def _checked_value(checker: Checker, value: Any) -> Any:
    """Check a tool's value. One that passes stays the same object, for other middleware."""
    if isinstance(value, Handoff):
        return attrs.evolve(value, reason=await checker.text(value.reason))
    if isinstance(value, Image | File):
        return await checked_part(checker, value)
    try:
        plain, attached = as_json(value)
    # It is rejected later, unless middleware converts it, and the converted value is checked.
    except DataError:
        return value
    new = await checker.value(plain)
    files = tuple([await checked_part(checker, each) for each in attached])
    if new == plain and files == attached:
        return value
    return [new, *files] if files else new


async def _checked_artifact(checker: Checker, artifact: Artifact) -> Artifact:
    label, data = await checker.secondary(artifact.label), artifact.data
    if not isinstance(data, bytes):
        return Artifact(label, await checker.value(data))
    if not data.startswith(b"%PDF-"):
        try:
            text = decode_text(data, "The artifact")
        except DataError:
            text = ""
        if (new := await checker.text(text)) != text:
            data = new.encode(errors="replace")
    return Artifact(label, data)


async def _checked_error(checker: Checker, error: Exception) -> Exception:
    """Check all that is kept of an error: its message, its traceback and its attributes."""
    providers, facts = current_scope().known_providers(), {}
    for name, value in {**vars(error), "args": list(map(str, error.args))}.items():
        with suppress(DataError):
            if isinstance(value, str | int | float | list | dict | None) and name != "__notes__":
                facts[name] = freeze(value)
    # The check may send the text to a model, so mask API keys first.
    message = masked(str(error), providers)
    trace = masked("".join(traceback.format_exception(error)).rstrip(), providers)
    new_message, new_trace = await checker.text(message), await checker.secondary(trace)
    kept = dict(
        await checker.passing(facts.items(), lambda f: masked("\n".join(texts_in(f[1])), providers))
    )
    if (new_message, new_trace, kept) == (message, trace, facts):
        return error
    kept.pop("args", None)
    return rebuilt_error(
        type(error), new_message, kept, f"A guard changed this error:\n{new_trace}"
    )
