"""`Offload`: keeping large tool results out of the context, while the model can still read them."""

import re
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from rath._base.jsonvalue import digest
from rath.engine.middleware import Middleware, ToolRequest
from rath.errors import ConfigError, DataError
from rath.llm.parts import Artifact
from rath.tools.context import Context
from rath.tools.result import MAX_RESULT_CHARS, Handoff, ToolFailure, ToolResult, whole_text
from rath.tools.tool import tool

F = TypeVar("F", bound=Callable[..., Any])

_READER = "read_result"
_HANDLE = re.compile(r"result-[0-9a-f]{12}")
# A page must not end inside a number or an address, since a guard would not recognise the halves.
_UP_TO_A_BREAK = re.compile(r'.*(?:\n|[.,;]\s|",|[^\W\dA-Z]\s)', re.DOTALL)
_NOTE_CHARS = 300  # The room for the note that follows each piece of a result.
_AROUND_CHARS = 150
_SMALLEST = 500
_HANDLES_LISTED, _START_CHARS = 20, 80


def never_offloaded(function: F) -> F:
    """Exempt a tool from `Offload`, because it limits its own result and a part is useless."""
    function.never_offloaded = True  # type: ignore[attr-defined]
    return function


class Offload(Middleware):
    """Stores a large tool result as an artifact, and gives the model its start and a handle.

    Agents get the tool `read_result`, with which the model can page through such a result or search
    it. The artifact's label is the handle. A skill's instructions and the schemas that a tool
    search finds are not shortened.

    Args:
        max_chars: The longest result, or page of one, that the model gets at once.
    """

    def __init__(self, max_chars: int = 8_000) -> None:
        if type(max_chars) is not int or not _SMALLEST <= max_chars <= MAX_RESULT_CHARS:
            raise ConfigError(
                f"Offload's max_chars is from {_SMALLEST} to {MAX_RESULT_CHARS:,}, "
                f"not {max_chars!r}."
            )
        self.max_chars = max_chars
        self._page = max_chars - _NOTE_CHARS
        self.tools = (tool(self._read, name=_READER),)

    async def tool(self, call: ToolRequest, ctx: Context[Any], call_next: Any) -> Any:
        """Offload a long result, unless it goes to code instead of to the model."""
        returned = await call_next(call)
        result = returned if isinstance(returned, ToolResult) else ToolResult(returned)
        is_exempt = call.tool and hasattr(call.tool.fn, "never_offloaded")
        if is_exempt or ctx.caller or isinstance(result.value, Handoff):
            return returned
        try:
            text, attachments = whole_text(result.value)
        except DataError:  # The loop reports that to the model.
            return returned
        if len(text) <= self.max_chars:
            return returned
        kept = Artifact(f"result-{digest(text)[:12]}", text)
        start = _page(kept.label, text, 0, self._page // 4)
        value = [start, *attachments] if attachments else start
        return ToolResult(value, (*result.artifacts, kept), citations=result.citations)

    @never_offloaded
    def _read(self, ctx: Context[Any], handle: str = "", offset: int = 0, search: str = "") -> str:
        """Read or search a tool's result that was too long to be shown whole.

        Args:
            handle: The result's handle, such as result-0123456789ab. Without it, the results
                are listed, or those that hold the text to find.
            offset: The character at which to begin.
            search: Text to find, in any letter case. Each match is shown with its offset.
        """
        results, handle = _offloaded_results(ctx.artifacts), handle.strip()
        if not handle:  # After a summary, the model may no longer have the handles.
            return _listed(results, search, self._page)
        if (text := results.get(handle)) is None:
            listed = _listed(results, "", self._page // 2)
            raise ToolFailure(f"No result has the handle {handle!r:.60}.\n{listed}")
        if not 0 <= offset < len(text):
            raise ToolFailure(f"The offset must be from 0 to {len(text) - 1}.")
        if search:
            return _matches(text, search, offset, self._page)
        return _page(handle, text, offset, self._page)


def _offloaded_results(artifacts: tuple[Artifact, ...]) -> dict[str, str]:
    """The offloaded results. Other artifacts are for the program, and not for the model."""
    offloaded = (each for each in artifacts if _HANDLE.fullmatch(each.label))
    return {each.label: each.data for each in offloaded if isinstance(each.data, str)}


def _listed(results: Mapping[str, str], search: str, size: int) -> str:
    """List the latest results that contain `search`, each with its first characters."""
    pattern = re.compile(re.escape(search), re.IGNORECASE)
    found = [handle for handle in reversed(list(results)) if pattern.search(results[handle])]
    if not found:
        return "[No result holds that text.]" if search else "[There are no results to read.]"
    lines = [f"{each}: {' '.join(results[each][:_START_CHARS].split())}" for each in found]
    shown = lines[: max(min(size // max(map(len, lines)), _HANDLES_LISTED), 1)]
    note = f"The latest {len(shown)} of {len(found)} results. Pass search to find older ones."
    return "\n".join([*shown, f"[{note}]"] if len(shown) < len(found) else shown)


def _page(handle: str, text: str, offset: int, size: int) -> str:
    end = min(offset + size, len(text))
    if end < len(text) and (last := _UP_TO_A_BREAK.match(text, offset + size // 2, end)):
        end = last.end()
    note = f"Characters {offset} to {end} of {len(text)}."
    if end < len(text):
        note += (
            f' For more, call {_READER} with handle="{handle}", and offset={end} or search="..."'
        )
    return f"{text[offset:end]}\n[{note}]"


def _matches(text: str, search: str, offset: int, size: int) -> str:
    """As many matches as fit in `size`, each with the text around it."""
    pattern, around = re.compile(re.escape(search), re.IGNORECASE), min(_AROUND_CHARS, size // 8)
    lines: list[str] = []
    room = size
    while found := pattern.search(text, offset):
        start = max(found.start() - around, 0)
        end = min(found.end(), found.start() + size // 2) + around
        line = f"At offset {start}: {text[start:end]}"
        if (room := room - len(line) - 1) < 0:
            return "\n".join([*lines, f"[There are more. Search again with offset={offset}.]"])
        lines.append(line)
        offset = max(end - len(search) + 1, found.end())  # The matches before it have been shown.
    return "\n".join([*lines, "[There are no more matches.]" if lines else "[It was not found.]"])
