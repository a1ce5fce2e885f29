"""Working out a run's answer, and which streamed text is certain to be part of it."""

from collections import deque
from collections.abc import Iterator

from rath._base.jsonvalue import well_formed
from rath.engine.scope import current_scope
from rath.errors import ConfigError
from rath.events import (
    ApprovalRequested,
    Event,
    PartialOutput,
    ReasoningDelta,
    Retrying,
    RouteChosen,
    TextDelta,
    ToolCallFinished,
    ToolCallStarted,
    ToolProgress,
)
from rath.flow import Agent, Parallel, Router, Workflow
from rath.llm.parts import Reasoning
from rath.session.session import Session

Paths = set[tuple[str, ...]]
BETWEEN = "\n\n"
_PIECE = 2**14
_ACTIVITY = (ToolCallStarted, ToolCallFinished, ApprovalRequested, PartialOutput)


def live_paths(workflow: Workflow) -> Paths:
    """The paths of the agents whose text is certain to begin the answer, so it can be streamed.

    A user's `forward` may drop or rewrite what its agents say, so only its `speaker` is trusted.

    Raises:
        ConfigError: A `speaker` is not a workflow, or its name is not unique.
    """
    inner = _members(workflow)
    if inner is None:
        inner = _speakers(workflow)
    elif not inner:
        return {(workflow.name,)}
    elif isinstance(workflow, Parallel):
        inner = inner[:1] if _made_of(workflow, (Agent, Router, Parallel)) else []
    elif isinstance(workflow, Router) and workflow.max_hops > 1:
        inner = inner if _made_of(workflow, (Agent, Router)) else []
    return {(workflow.name, *path) for member in inner for path in live_paths(member)}


def _speakers(workflow: Workflow) -> list[Workflow]:
    if (speaker := workflow.speaker) is None:
        return []
    whose = f"The speaker of {workflow.name!r}"
    if not isinstance(speaker, Workflow) or speaker is workflow:
        raise ConfigError(f"{whose} must be a workflow that its forward runs, not {speaker!r:.80}.")
    # Events and the journal identify a workflow only by name, so a draft by another workflow with
    # that name would be sent too.
    held = (vars(type(workflow)) | vars(workflow)).values()
    others = [other.name for other in held if isinstance(other, Workflow) and other is not speaker]
    if speaker.name in (Agent.name, Router.name, Parallel.name, *others):
        raise ConfigError(
            f"{whose} is named {speaker.name!r}, as others may be. Give it a name= of its own."
        )
    return [speaker]


def _members(workflow: Workflow) -> list[Workflow] | None:
    """The members of a built-in workflow, or `None` if it has a user's `forward`."""
    forward = type(workflow).forward
    if isinstance(workflow, Router) and forward is Router.forward:
        return [*workflow.workflows, *filter(None, [workflow.default, workflow.unsure])]
    if isinstance(workflow, Parallel) and forward is Parallel.forward:
        return [*workflow.workflows]
    return [] if forward is Agent.forward else None


def _made_of(workflow: Workflow, kinds: tuple[type, ...]) -> bool:
    inner = _members(workflow)
    own = inner is not None and isinstance(workflow, kinds)
    return own and all(_made_of(member, kinds) for member in inner or ())


def answer_of(session: Session) -> tuple[str, str]:
    """The text and the reasoning of every assistant message since the latest user turn."""
    texts, thoughts = [], []
    for chunk in reversed(session.chunk_table):
        if chunk.kind == "user":
            break
        if chunk.kind == "assistant":
            texts.append(chunk.text)
            thoughts.append("".join(part.text for part in chunk.parts_of(Reasoning)))
    text, thought = (BETWEEN.join(filter(str.strip, said[::-1])) for said in (texts, thoughts))
    return text, thought


class Channel:
    """Joins the deltas of several replies in the way that `answer_of` joins whole replies."""

    def __init__(self) -> None:
        self.pieces: list[str] = []
        self._taken = self._reply_at = 0
        self._blank = ""

    @property
    def in_reply(self) -> bool:
        return len(self.pieces) > self._reply_at

    def add(self, text: str) -> None:
        if self.in_reply:
            self.pieces.append(text)
        elif text.strip():
            self.pieces.append((BETWEEN if self.pieces else "") + self._blank + text)
        else:
            self._blank += text

    def end_reply(self) -> None:
        self._reply_at, self._blank = len(self.pieces), ""

    def void_reply(self) -> None:
        del self.pieces[self._reply_at :]

    def take(self, end: int) -> Iterator[str]:
        """Take the text added since the last call, up to piece `end`, joined into larger pieces."""
        new = self.pieces[self._taken : end]
        self._taken += len(new)
        text = "".join(new)
        return (text[at : at + _PIECE] for at in range(0, len(text), _PIECE))

    def complete(self, whole: str, *, resumed: bool = False) -> bool:
        """Add the rest of `whole`. Return `False` if it does not begin with the text so far.

        If the run was `resumed`, its answer may begin with text from before its pause.
        """
        said, whole = well_formed("".join(self.pieces)), well_formed(whole)
        at = max(0, (BETWEEN + whole).find(BETWEEN + said)) if resumed and said else 0
        if fits := whole.startswith(said, at):
            self.pieces.append(whole[at + len(said) :])
        return fits


class LiveAnswer:
    """Collects the streamable part of a run's answer, from one agent at a time, and its activity.

    Attributes:
        withdrawn: Whether a reply was retried after its text had begun. Nothing is added after
            that.
    """

    def __init__(self, paths: Paths, *, final: bool) -> None:
        """With `final`, text that has been added cannot be taken back."""
        self.text, self.reasoning = Channel(), Channel()
        self.withdrawn = False
        self._paths, self._final = paths, final
        self._streaming_scope, self._streaming_stopped = "", False
        # Each event, with the number of reasoning and text pieces that came before it.
        self._activity: deque[tuple[Event, int, int]] = deque()

    def handle(self, event: Event) -> None:
        """Handle an event. Call this where it is emitted, since it reads the current scope."""
        if self._is_shown(event):
            self._activity.append((event, len(self.reasoning.pieces), len(self.text.pieces)))
        if type(event) is RouteChosen and event.decision.decided_by == "handoff":
            self._follow(event)
        elif self.withdrawn or not (
            event.scope_id == self._streaming_scope or self._starts_streaming(event)
        ):
            return
        elif type(event) is TextDelta:
            self.text.add(event.text)
        elif type(event) is ReasoningDelta:
            self.reasoning.add(event.text)
        elif type(event) is ToolCallFinished:
            self._end_reply()
        elif type(event) is Retrying:
            self.withdrawn = self._final and self.text.in_reply
            if not self._final:
                self.text.void_reply()
            self._end_reply()

    def new_events(self) -> Iterator[Event]:
        """Yield the events that the client may see and has not seen yet, in order."""
        ends = len(self.reasoning.pieces), len(self.text.pieces)
        while self._activity:
            event, *before = self._activity.popleft()
            following = self._activity[0][0] if self._activity else None
            if not (type(event) is PartialOutput and type(following) is PartialOutput):
                yield from self._deltas(*before)
                yield event
        yield from self._deltas(*ends)

    def _deltas(self, reasoning_end: int, text_end: int) -> Iterator[Event]:
        yield from map(ReasoningDelta, self.reasoning.take(reasoning_end))
        yield from map(TextDelta, self.text.take(text_end))

    def _is_shown(self, event: Event) -> bool:
        if type(event) is RouteChosen:
            return any(path[: len(event.path)] == event.path for path in self._paths)
        return type(event) is ToolProgress or (
            type(event) in _ACTIVITY and event.path in self._paths
        )

    def _follow(self, event: RouteChosen) -> None:
        """After a streaming agent's hand-off, follow the workflow that takes over."""
        depth, taker = len(event.path), event.decision.workflow
        if current_scope().in_tool or all(path[:depth] != event.path for path in self._paths):
            return
        self._streaming_scope = ""
        self._end_reply()
        if taker is not None:
            self._paths = self._paths | {(*event.path, *path) for path in live_paths(taker)}
            # If the new workflow's text cannot be streamed, no later text can be, or there would be
            # a gap.
            self._streaming_stopped |= not _made_of(taker, (Agent, Router))

    def _starts_streaming(self, event: Event) -> bool:
        if (
            event.path not in self._paths
            or self._streaming_stopped
            or (scope := current_scope()).in_tool
        ):
            return False
        # If two agents write at once, the second's deltas are missed, so only the first can stream.
        others = list(scope.branch.run.open)
        self._streaming_stopped = any(
            getattr(other, "id", None) == self._streaming_scope for other in others
        )
        if not self._streaming_stopped:
            self._streaming_scope = event.scope_id
            self._end_reply()
        return not self._streaming_stopped

    def _end_reply(self) -> None:
        self.text.end_reply()
        self.reasoning.end_reply()
