"""The exceptions. Every error that rath raises on purpose is a `RathError`."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, Literal

if TYPE_CHECKING:
    from rath.session.approval import Approval, Question
    from rath.session.session import Session
    from rath.session.trace import Trace

__all__ = [
    "AnswerRequired",
    "ApprovalRequired",
    "ConfigError",
    "ConflictError",
    "ContextOverflowError",
    "DataError",
    "DivergedError",
    "GuardError",
    "IncompleteError",
    "LimitError",
    "NotFoundError",
    "OutputError",
    "ProviderError",
    "RathError",
    "RoutingError",
    "RunError",
    "StopRun",
    "StoreError",
    "ToolError",
]


class RathError(Exception):
    """The base class of all of rath's errors."""

    def __reduce__(self) -> tuple[Any, ...]:
        # The default calls `__init__` with `args`, which fails where a subclass needs keywords.
        return type(self).__new__, (type(self), *self.args), self.__dict__


class ConfigError(RathError, ValueError):
    """A setting is wrong or missing. It stops the whole run, even if a tool raises it."""


class DataError(RathError, ValueError):
    """A file or a JSON value cannot be read."""


class StoreError(RathError):
    """The database cannot be opened, read or written. It stops the whole run."""


class NotFoundError(StoreError, LookupError):
    """The store has no session, run or conversation of that name or id."""


class ConflictError(StoreError):
    """Another writer changed the session or conversation first, so nothing was stored."""


class RunError(RathError, RuntimeError):
    """A run failed. `session` and `trace` hold the work so far, or `None` outside a run."""

    session: Session | None = None
    trace: Trace | None = None


class ProviderError(RunError):
    """The model's server could not be reached, or answered with an error.

    Attributes:
        status: The HTTP status, if there was a response.
        code: The server's name for the error, such as `"insufficient_quota"`.
        request_id: The server's id for the request. Quote it when you contact the provider.
        transient: Whether a retry may succeed. The default depends on `status`.
        retry_after: How many seconds the server asked to wait before a retry.
    """

    def __init__(
        self,
        message: str,
        *,
        status: int | None = None,
        code: str | None = None,
        request_id: str | None = None,
        transient: bool | None = None,
        retry_after: float | None = None,
    ) -> None:
        super().__init__(message)
        if transient is None:
            busy = status is not None and (status in (408, 409, 429) or status >= 500)
            transient = busy and code != "insufficient_quota"
        self.status = status
        self.code = code
        self.request_id = request_id
        self.transient = transient
        self.retry_after = retry_after


class ContextOverflowError(ProviderError):
    """The request is longer than the model's context window."""


IncompleteReason = Literal["length", "content_filter", "refusal", "cut"]

_INCOMPLETE: dict[IncompleteReason, str] = {
    "length": "The reply stopped at the token limit. Raise max_tokens, or ask for less.",
    "content_filter": "The provider's content filter stopped the reply.",
    "refusal": "The model refused to answer.",
    "cut": "The reply was cut off before its end. Check the server and the network, and try again.",
}


class IncompleteError(RunError):
    """The model's reply is incomplete, so none of its tool calls ran.

    Attributes:
        reason: `"length"`, `"content_filter"`, `"refusal"` or `"cut"`.
        partial: The text that did arrive, or the words of the refusal.
    """

    def __init__(self, reason: IncompleteReason, partial: str = "") -> None:
        super().__init__(f"{_INCOMPLETE[reason]} (reason: {reason})")
        self.reason = reason
        self.partial = partial


class LimitError(RunError):
    """The run reached a limit, such as a budget. To continue, run its `session` again."""


class RoutingError(RunError):
    """The router could not choose a workflow."""


class OutputError(RunError):
    """The model's answer does not match the requested output type.

    `answer` holds the text that failed validation.
    """

    def __init__(self, message: str, answer: str = "") -> None:
        super().__init__(message)
        self.answer = answer


class ToolError(RunError):
    """A tool call failed.

    `ctx.call` raises this error. If a tool raises it, the model sees only the message.

    Attributes:
        denied: Whether a person denied the call.
    """

    def __init__(self, message: str, *, denied: bool = False) -> None:
        super().__init__(message)
        self.denied = denied


class StopRun(RunError):
    """Raise this from a tool, middleware or `forward` to end the whole run.

    The model never sees the error, and catching it inside the run does not keep the run alive. It
    also ends the outer run of a workflow that is called through `as_tool`. You can subclass it.
    """


class GuardError(StopRun):
    """A guardrail blocked some text.

    The message is shown to the user, so it must not quote the blocked text.
    """


class Paused(RunError):
    """A branch of the run is waiting for a person. Parallel branches keep running.

    `pending` holds the approvals and questions that it is waiting for.
    """

    pending: tuple[Any, ...] = ()


class ApprovalRequired(Paused):
    """Tool calls need approval, and the run has no `approve=` callback and no `Runner`."""

    def __init__(self, approvals: Iterable[Approval] = ()) -> None:
        self.pending = tuple(approvals)
        names = ", ".join(dict.fromkeys(repr(approval.name) for approval in self.approvals))
        super().__init__(
            f"A call of {names or 'a tool'} needs approval. Pass approve= to the run, or use a "
            "rath.Runner, whose runs can wait."
        )

    @property
    def approvals(self) -> tuple[Approval, ...]:
        """The calls that are waiting for approval. `pending` also includes any questions."""
        return tuple(each for each in self.pending if hasattr(each, "call_id"))


class AnswerRequired(Paused):
    """The run has questions for the user, and has no `answer=` callback and no `Runner`."""

    def __init__(self, questions: Iterable[Question] = ()) -> None:
        self.pending = tuple(questions)
        super().__init__(
            "A question needs the user's answer. Pass answer= to the run, or use a rath.Runner, "
            "whose runs can wait."
        )

    @property
    def questions(self) -> tuple[Question, ...]:
        """The questions that are waiting for an answer. `pending` also includes any approvals."""
        return tuple(each for each in self.pending if hasattr(each, "text"))


class DivergedError(RunError):
    """A resumed or replayed run took different steps from the recorded ones."""


def describe(error: BaseException) -> str:
    """Format an error's class and message for a trace or for the model."""
    return f"{type(error).__name__}: {error}" if str(error) else type(error).__name__
