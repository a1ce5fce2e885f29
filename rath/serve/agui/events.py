"""A turn as AG-UI's events."""

import os
from collections.abc import Iterable, Iterator

from ag_ui import core

from rath._base.jsonvalue import dumps
from rath.errors import GuardError
from rath.events import (
    ApprovalRequested,
    Event,
    ReasoningDelta,
    TextDelta,
    ToolCallFinished,
    ToolCallStarted,
    json_object,
)
from rath.llm.parts import ToolOutput
from rath.serve.agui.interrupts import interrupt_of
from rath.serve.agui.request import since_user
from rath.serve.answer import BETWEEN
from rath.serve.errors import ApiError
from rath.serve.replies import sse
from rath.serve.turn import Outcome

_Events = Iterator[core.BaseEvent]


def new_id() -> str:
    return os.urandom(12).hex()


class AgUiEncoder:
    """Writes one AG-UI run. Each reply of the model is a message, which holds its tool calls.

    Attributes:
        shown: The text of this turn that the client received before a pause.
    """

    shows: tuple[type[Event], ...] = (Event,)
    begins_at_once = True

    def __init__(self, input: core.RunAgentInput | None, run_prefix: str = "") -> None:
        """`run_prefix` is removed from a waiting run's id when an interrupt names that run."""
        self._thread_id = input.thread_id if input else new_id()
        self._run_id, self._run_prefix = input.run_id if input else new_id(), run_prefix
        turn = since_user(input.messages) if input else ()
        said = [message for message in turn if isinstance(message, core.AssistantMessage)]
        self.shown = BETWEEN.join(message.content for message in said if message.content)
        self._unanswered = {call.id for message in said for call in message.tool_calls or ()}
        self._unanswered -= {m.tool_call_id for m in turn if isinstance(m, core.ToolMessage)}
        is_new = input and not input.resume and input.messages and not turn
        self._before = input.messages[:-1] if input and is_new else None
        self._open_calls: list[str] = []
        self._message_id, self._writing, self._reply_ended = new_id(), False, False
        self._reasoning_id: str | None = None

    def opening(self) -> bytes:
        started = core.RunStartedEvent(
            thread_id=self._thread_id, run_id=self._run_id, protocol_version=core.PROTOCOL_VERSION
        )
        return _encoded([started])

    def event(self, event: Event) -> bytes:
        return _encoded(self._translate(event))

    def closing(self, outcome: Outcome) -> bytes:
        if outcome.cut:
            raise outcome.cut
        how: core.RunFinishedOutcome = core.RunFinishedSuccessOutcome()
        if run := outcome.waiting:
            id = run.id.removeprefix(self._run_prefix)
            interrupts = [interrupt_of(pause, id, self._unanswered) for pause in run.pending]
            how = core.RunFinishedInterruptOutcome(interrupts=interrupts)
        events = [*self._end_all()]
        # Another process may have run a call that this client last saw waiting.
        for chunk in outcome.session.chunk_table if outcome.session and self._unanswered else ():
            for out in chunk.parts_of(ToolOutput):
                if out.call_id in self._unanswered:
                    denied = chunk.finish_reason == "denied"
                    events.append(self._result(out.call_id, out.text, out.is_error and not denied))
        return _encoded([*events, self._finished(how)])

    def failure(self, error: ApiError) -> bytes:
        if error.code == "run_cancelled":
            return _encoded([*self._end_all(), self._finished(core.RunFinishedCancelledOutcome())])
        events: list[core.BaseEvent] = [core.RunErrorEvent(message=str(error), code=error.code)]
        blocked = error.__cause__ if isinstance(error.__cause__, GuardError) else None
        had_effects = blocked and any(step.kind == "tool" for step in blocked.trace or ())
        if blocked and not had_effects and self._before is not None:
            # Or the client would send the blocked message again with each later one.
            events.insert(0, core.MessagesSnapshotEvent(messages=self._before))
        return _encoded(events)

    def _finished(self, how: core.RunFinishedOutcome) -> core.BaseEvent:
        return core.RunFinishedEvent(thread_id=self._thread_id, run_id=self._run_id, outcome=how)

    def _translate(self, event: Event) -> _Events:
        match event:
            case TextDelta(text):
                yield from self._text(text)
            case ReasoningDelta(text):
                yield from self._reasoning(text)
            case ToolCallStarted(call_id, name):
                yield from self._start_call(call_id, name)
            case ApprovalRequested(approval):
                yield from self._start_call(approval.call_id, approval.name)
                yield from self._end_call(approval.call_id, approval.arguments)
            case ToolCallFinished(call_id, name):
                yield from self._start_call(call_id, name)
                yield from self._end_call(call_id, event.edited or event.arguments)
                yield self._result(call_id, event.result, event.is_error and not event.denied)
                self._reply_ended = True
            case _:
                value = json_object(event)
                yield core.CustomEvent(name=value["type"], value=value)

    def _text(self, text: str) -> _Events:
        if not self._writing:
            if not (text := text.removeprefix(BETWEEN)):
                return
            yield from self._end_reasoning()
            self._message_id, self._writing, self._reply_ended = new_id(), True, False
            yield core.TextMessageStartEvent(message_id=self._message_id, role="assistant")
        yield from self._end_reasoning()
        yield core.TextMessageContentEvent(message_id=self._message_id, delta=text)

    def _reasoning(self, text: str) -> _Events:
        if self._reasoning_id is None:
            if not (text := text.removeprefix(BETWEEN)):
                return
            self._reasoning_id = new_id()
            yield core.ReasoningStartEvent(message_id=self._reasoning_id)
            yield core.ReasoningMessageStartEvent(message_id=self._reasoning_id)
        yield core.ReasoningMessageContentEvent(message_id=self._reasoning_id, delta=text)

    def _start_call(self, id: str, name: str) -> _Events:
        if id not in self._open_calls:
            yield from self._end_words()
            if self._reply_ended:
                self._message_id, self._reply_ended = new_id(), False
            self._open_calls.append(id)
            self._unanswered.add(id)
            yield core.ToolCallStartEvent(
                tool_call_id=id, tool_call_name=name, parent_message_id=self._message_id
            )

    def _end_call(self, id: str, arguments: object) -> _Events:
        self._open_calls.remove(id)
        yield core.ToolCallArgsEvent(tool_call_id=id, delta=dumps(arguments))
        yield core.ToolCallEndEvent(tool_call_id=id)

    def _result(self, id: str, text: str, failed: bool) -> core.BaseEvent:
        """A tool result event. A failure's text is withheld, since it comes from an exception."""
        self._unanswered.discard(id)
        content = dumps({"error": "The call failed or was interrupted."}) if failed else text
        return core.ToolCallResultEvent(message_id=new_id(), tool_call_id=id, content=content)

    def _end_reasoning(self) -> _Events:
        if id := self._reasoning_id:
            self._reasoning_id = None
            yield core.ReasoningMessageEndEvent(message_id=id)
            yield core.ReasoningEndEvent(message_id=id)

    def _end_words(self) -> _Events:
        yield from self._end_reasoning()
        if self._writing:
            self._writing = False
            yield core.TextMessageEndEvent(message_id=self._message_id)

    def _end_all(self) -> _Events:
        yield from self._end_words()
        for id in list(self._open_calls):  # Their arguments are known only when they have ended.
            yield from self._end_call(id, {})


def _encoded(events: Iterable[core.BaseEvent]) -> bytes:
    """The package's own encoder raises on half of a surrogate pair, which a delta can hold."""
    return b"".join(sse(event.model_dump(by_alias=True)) for event in events)
