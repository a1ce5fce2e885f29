"""The records that a store returns, and the internal ones that describe a run's row."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, Generic, Literal, TypeVar, overload

import attrs

from rath._base.jsonvalue import digest, dumps, freeze
from rath.errors import ConfigError, StoreError
from rath.journal.entry import Entry
from rath.llm.usage import Usage
from rath.routing.traffic import Source
from rath.session.approval import Answer, Approval, Question, Verdict, reject_yes_as_reason
from rath.session.budget import Budget
from rath.session.notes import Decider, Outcome
from rath.session.session import Out, Session
from rath.session.trace import Trace

T = TypeVar("T")
Status = Literal["running", "waiting", "done", "failed", "cancelled"]
"""A run's status. `"done"` and `"cancelled"` are final, and the others can be resumed."""

Executor = Literal["program", "server", "temporal"]
"""Who executes a run. A server and Temporal resume their runs automatically, even after a crash."""

FINAL = ("done", "cancelled")
LEASE_SECONDS = 10.0


class LeaseLost(StoreError):
    """The run was cancelled, deleted or taken over, so this attempt may write no more."""


class Outage(StoreError):
    """The database could not be reached, or aborted a transaction. A retry may succeed."""


def served_owner(owner: str) -> str:
    """An owner as the server stores it. A shortened one cannot equal an unshortened one."""
    return owner if len(owner) <= 100 else owner[:100] + digest(owner)


def checked_context(context: object) -> Any:
    """Require plain JSON. An object would come back as a dict, and its secrets would be stored."""
    try:
        frozen = freeze(context)
        dumps(context)
    except (TypeError, ValueError) as error:
        raise ConfigError(
            f"A context is stored, so it is plain JSON ({error}). Pass objects as deps=, or build "
            "them in make_deps."
        ) from None
    return frozen


def check_verdicts(verdicts: object) -> None:
    if not isinstance(verdicts, Mapping) or not all(
        isinstance(id, str) and isinstance(verdict, Verdict) for id, verdict in verdicts.items()
    ):
        raise ConfigError(
            "Verdicts are a dict from an approval's id to True, False, a string with the reason "
            "for denying or a rath.Grant, and from a question's id to a rath.Answer(value), not "
            f"{verdicts!r:.100}."
        )
    for verdict in verdicts.values():
        reject_yes_as_reason(verdict)


def texts_in(verdicts: Mapping[str, Verdict]) -> dict[str, Answer | str]:
    """The verdicts that an input guard must see: answers, and reasons for denying."""
    return {id: each for id, each in verdicts.items() if each and isinstance(each, Answer | str)}


@attrs.frozen
class Page(Sequence[T]):
    """One page of a listing, newest first.

    Attributes:
        items: The records on this page.
        next: What to pass as `after=` for the following page, or `None` on the last one.
    """

    items: tuple[T, ...]
    next: str | None = None

    def __len__(self) -> int:
        return len(self.items)

    @overload
    def __getitem__(self, index: int) -> T: ...
    @overload
    def __getitem__(self, index: slice) -> Sequence[T]: ...
    def __getitem__(self, index: int | slice) -> T | Sequence[T]:
        return self.items[index]


@attrs.frozen(kw_only=True)
class RouteRecord:
    """How a router routed one turn of a stored run. After a hand-off, it has the final route.

    Attributes:
        number: Identifies the decision, for `Store.correct_route`.
        run: The run's id.
        text: The user's turn, up to 10,000 characters.
        confidence: The classifier's confidence, or the model's if there is no classifier.
        source: Where its training label came from, or `None` if it has no label.
        label: The right route according to that source, or `None` if no route fits.
        created: Seconds since the epoch.
    """

    number: int
    run: str
    router: str
    text: str
    outcome: Outcome
    workflow: str | None
    decided_by: Decider
    confidence: float | None
    source: Source | None
    label: str | None
    created: float


@attrs.frozen(kw_only=True)
class SavedSession:
    """A saved session, without its content.

    Attributes:
        name: `None` if it was saved without one.
        chunks: How many chunks it has.
        saved: Seconds since the epoch.
    """

    id: str
    name: str | None
    chunks: int
    saved: float


@attrs.frozen(kw_only=True)
class ConversationInfo:
    """A conversation, without its content.

    Attributes:
        title: The beginning of its first message.
        created: Seconds since the epoch.
        updated: When its latest turn began.
    """

    name: str
    owner: str | None
    title: str
    created: float
    updated: float


@attrs.frozen(kw_only=True)
class RunInfo:
    """A stored run without its sessions, as it was when it was read.

    Attributes:
        workflow: The name of the workflow.
        status: `"running"`, `"waiting"`, `"done"`, `"failed"` or `"cancelled"`.
        error: Why it failed.
        context: The JSON that it was started with.
        budget: The budget that it was started with.
        owner: Its owner, if it has one.
        conversation: The name of the conversation that it is a turn of, if any.
        parent: The id of the turn that it follows in that conversation, if any.
        seconds: The time that its attempts took, without the waits between them.
        created: Seconds since the epoch, as is `updated`.
    """

    id: str
    workflow: str
    status: Status
    error: str | None
    context: Any = attrs.field(repr=False)
    budget: Budget | None = attrs.field(repr=False)
    owner: str | None = attrs.field(repr=False)
    conversation: str | None = attrs.field(repr=False, default=None)
    parent: str | None = attrs.field(repr=False, default=None)
    seconds: float = attrs.field(repr=False)
    created: float = attrs.field(repr=False)
    updated: float = attrs.field(repr=False)


@attrs.frozen(kw_only=True)
class Run(RunInfo, Generic[Out]):
    """A stored run, with the fields of `RunInfo` and also its sessions and trace.

    Attributes:
        input: The session that it started from.
        session: Its result. Until it is done, this is the conversation so far, including every
            recorded tool call with its result and artifacts.
        pending: The approvals and questions that wait for a person. A run that has ended
            has none.
        trace: The recorded steps of all its attempts. Until it is done, they are followed by the
            steps that failed, are waiting or are running.
    """

    input: Session = attrs.field(repr=False)
    session: Session[Out]
    pending: tuple[Approval | Question, ...]
    trace: Trace = attrs.field(repr=False)
    _entries: tuple[Entry, ...] = attrs.field(default=(), repr=False, eq=False)

    @property
    def usage(self) -> Usage:
        """What this run has spent in all its attempts, without the earlier turns of its session."""
        return self.trace.usage


@attrs.frozen
class NewRun:
    """A run that is to be stored. It is not public.

    Attributes:
        message: Its input. In a `conversation`, the history comes before it.
        after: The id of the turn that it follows: by default the latest, and with `""` none.
        message_id: The fingerprint of the original message, if a guard has changed it.
        screens: The names of the screen methods that its middleware has.
    """

    id: str
    workflow: str
    message: Session
    context: Any
    budget: Budget | None
    owner: str | None
    conversation: str | None = None
    after: str | None = None
    executor: Executor = "program"
    provider: Any = None
    message_id: str | None = None
    screens: Sequence[str] = ()


@attrs.frozen(kw_only=True)
class RunRow(RunInfo):
    """A run's row, with the internal fields that are needed to execute it. It is not public.

    Attributes:
        message_id: The id of the session that the caller passed. In a conversation, the run's
            input is the history followed by that session.
        history: How many of the input's chunks are the conversation's history.
        ready: A verdict has come in since the last attempt began.
        had_deps: An attempt was given `deps` or `make_deps`, so the next needs them too.
        provider: A description of the provider that it began with, if it was given one.
        screens: The names of the screen methods in the middleware that it began with.
        nonce: A random value that distinguishes it from a deleted run with the same id.
        failure: The class and the attributes of the error that it last failed with, as JSON.
    """

    message_id: str
    history: int
    executor: Executor
    ready: bool
    had_deps: bool
    provider: Any
    screens: Sequence[str]
    nonce: str
    failure: Any = attrs.field(repr=False)

    @property
    def due(self) -> bool:
        """Whether it is ready for an automatic attempt. A failed run needs an explicit resume."""
        return self.status == "running" or (self.status == "waiting" and self.ready)
