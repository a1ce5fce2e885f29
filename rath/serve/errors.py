"""Errors in OpenAI's format, and how much a client is told about a failure."""

import logging
import os
from collections.abc import Mapping
from typing import Any

from pydantic import BaseModel
from starlette.responses import JSONResponse

from rath._base.jsonvalue import dumps
from rath._base.terminal import one_line
from rath.errors import (
    ContextOverflowError,
    DivergedError,
    GuardError,
    IncompleteError,
    LimitError,
    OutputError,
    Paused,
    ProviderError,
    RathError,
    RoutingError,
    StopRun,
    StoreError,
)
from rath.journal.errors import error_from_json
from rath.llm.parts import UnreadableAttachment
from rath.runs.records import RunRow
from rath.session.approval import Approval

log = logging.getLogger("rath.serve")

_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
# OpenAI's clients repeat a request after a 429 or 5xx, which would run its tools again.
FINAL = {"x-should-retry": "false"}


class Json(JSONResponse):
    """JSON in ASCII, since a model's or a user's text may hold half of a surrogate pair."""

    def render(self, content: Any) -> bytes:
        return dumps(content.model_dump() if isinstance(content, BaseModel) else content).encode()


class ApiError(RathError):
    """Raise it in a route to answer with this status. The client reads the message."""

    def __init__(
        self,
        status: int,
        message: str,
        *,
        code: str | None = None,
        param: str | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> None:
        super().__init__(message)
        self.status, self.code, self.param, self.headers = status, code, param, headers

    def body(self) -> dict[str, Any]:
        usual = "server_error" if self.status >= 500 else "invalid_request_error"
        kind = _TYPES.get(self.status, usual)
        return {
            "error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}
        }

    def response(self) -> Json:
        return Json(self.body(), self.status, self.headers)


def invalid(name: str, problem: str) -> ApiError:
    """A 400 for the field, parameter or header of this name."""
    return ApiError(400, f"{name!r} {problem}.", code="invalid_value", param=name)


def public_error(error: BaseException) -> ApiError:
    """Convert a failure to an error that a client may see. Its own text goes only to the log."""
    if isinstance(error, ApiError):
        return error
    status, code, message = status_of(error)
    # A refusal is not a fault, and its message is meant for the user.
    if isinstance(error, GuardError):
        refusal = ApiError(status, message, code=code, headers=FINAL)
        refusal.__cause__ = error
        return refusal
    reference = os.urandom(6).hex()
    if isinstance(error, RathError):
        log.warning("Error %s: %s: %s", reference, type(error).__name__, one_line(str(error)))
    else:
        log.error("Error %s", reference, exc_info=error)
    message += f" The server's log has more under {reference}."
    return ApiError(status, message, code=code, headers=FINAL)


def stored_error(run: RunRow) -> Exception:
    """Rebuild a failed run's error. Release 0.1.0 may have stored only the name of its class."""
    name = (run.error or "").partition(":")[0]
    classes = [f"{module}:{name}" for module in ("rath.errors", "rath.llm.parts")]
    return error_from_json(run.failure or {"classes": classes, "args": [], "fields": {}})


def status_of(error: BaseException) -> tuple[int, str, str]:
    """The status, the code and the message for a failure."""
    match error:
        case GuardError():
            return 400, "blocked_by_guard", str(error) or "A guard blocked this request."
        case Paused():
            calls = dict.fromkeys(repr(p.name) for p in error.pending if isinstance(p, Approval))
            advice = "and this request cannot wait. Use /runs or /ag-ui, on a server with a store."
            if calls:
                message = f"A call of {', '.join(calls)} needs approval, {advice}"
                return 400, "approval_required", message
            return 400, "answer_required", f"The workflow has a question for the user, {advice}"
        case UnreadableAttachment():
            return 400, "unsupported_content", "The model cannot read an image or file like this."
        case ContextOverflowError():
            return 400, "context_length_exceeded", "The conversation is too long for the model."
        case (
            IncompleteError(reason="content_filter" | "refusal")
            | ProviderError(code="content_filter" | "content_policy_violation")
        ):
            return 400, "content_filter", "The model or its content filter refused to answer."
        case IncompleteError():
            reason = getattr(error, "reason", "cut")
            return 502, "incomplete_answer", f"The model's reply is not whole ({reason})."
        case ProviderError(status=429, transient=True):
            return 429, "rate_limit_exceeded", "The model's provider is limiting its rate."
        case ProviderError():
            return 502, "provider_error", "The model's provider failed."
        case OutputError():
            return 502, "invalid_output", "The model's answer is not of the workflow's type."
        case RoutingError():
            return 422, "no_route", "No workflow could be chosen for this message."
        case LimitError():
            return 422, "run_limit_reached", "The run reached one of its limits."
        case StopRun():
            return 422, "run_stopped", "The workflow stopped the run."
        case DivergedError():
            return 409, "workflow_changed", "The workflow's code has changed since the run began."
        case StoreError():
            return 503, "store_unavailable", "The store cannot be read or written."
    return 500, "internal_error", "The server failed to answer."
