"""What the model and the log are told when a tool call fails or is interrupted."""

from __future__ import annotations

import asyncio
import logging
import traceback
from functools import partial

from rath.engine.step import ActiveStep
from rath.errors import (
    ToolError,
    describe,
)
from rath.llm.masking import masked
from rath.session.chunk import Chunk
from rath.tools.result import (
    ToolFailure,
)
from rath.tools.tool import Tool

log = logging.getLogger("rath.tools")

_MAX_ERROR_CHARS = 4000
_RAN = "The tool ran, but its result is not available. After that:"
_CUT_OFF = "The call was interrupted before it finished."
_UNKNOWN = "The call was interrupted. The tool may still be running, so its outcome is unknown."


def for_the_model(step: ActiveStep[Chunk], error: str) -> str:
    """Mask keys in the message, and add a warning if the tool has already had its effect."""
    error = masked(error, step.scope.known_providers())
    ran = step.calls is not None and step.calls.any_returned and not error.startswith(_RAN)
    if len(text := f"{_RAN} {error}" if ran else error) <= _MAX_ERROR_CHARS:
        return text
    # With its note it fits the limit, so a recorded error is not cut again.
    note = f" [Cut: the error has {len(text):,} characters.]"
    return text[: _MAX_ERROR_CHARS - len(note)] + note


def logged(step: ActiveStep[Chunk], name: str, error: BaseException) -> str:
    """Log the failure of the tool with this name, and give its message."""
    hide = partial(masked, providers=step.scope.known_providers())
    # The failure is deliberate, so a traceback would not help.
    if isinstance(error, ToolFailure | ToolError):
        log.warning("The tool %s failed: %r", name, hide(str(error)))
        return str(error)
    if (safe := hide(whole := "".join(traceback.format_exception(error)))) == whole:
        log.error("The tool %s failed.", name, exc_info=error)
    else:
        log.error("The tool %s failed.\n%s", name, safe.rstrip())
    return describe(error)


def mask_arguments(step: ActiveStep[Chunk], error: BaseException) -> None:
    """Mask keys in the error itself, so that a `forward` sees the same text after a resume."""
    hide = partial(masked, providers=step.scope.known_providers())
    if (args := tuple(hide(a) if type(a) is str else a for a in error.args)) != error.args:
        error.args = args


def interruption(step: ActiveStep[Chunk], tool: Tool | None, *, running: bool) -> str:
    """The message for a call that was interrupted, while its tool was `running` or earlier."""
    if step.calls and step.calls.any_returned:
        return "The run was interrupted."
    earlier = step.earlier.data["step"] if step.earlier and not running else {}
    if earlier.get("status") == "interrupted":  # A resume must come to the same session.
        return str(earlier["error"])
    return _UNKNOWN if running and tool and tool._blocking else _CUT_OFF


def is_interruption(error: BaseException) -> bool:
    if isinstance(error, asyncio.CancelledError):  # A tool may await what somebody else cancelled.
        task = asyncio.current_task()
        return task is None or task.cancelling() > 0
    return not isinstance(error, Exception)
