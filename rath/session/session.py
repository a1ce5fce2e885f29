"""A conversation as a value."""

from __future__ import annotations

import re
from collections.abc import Generator, Iterable
from itertools import takewhile
from typing import TYPE_CHECKING, Any, Generic, cast, overload

import attrs
from typing_extensions import TypeVar

from rath._base.schema import parse_json
from rath._base.threads import Job
from rath._base.view import View, Viewable
from rath.errors import ConfigError, DataError, OutputError
from rath.llm.history import attachments_moved
from rath.llm.parts import Artifact, Citation, File, Image, Text
from rath.llm.provider import Provider, as_provider
from rath.llm.usage import Usage, total_usage
from rath.session.chunk import Chunk, chunk_table_to_messages
from rath.session.message_dicts import read_messages, write_message
from rath.session.notes import Route, ServerHistory
from rath.session.session_json import Lineage, read_session, write_session
from rath.session.table import ChunkTable
from rath.session.tool_calls import ToolUse, tool_uses

T = TypeVar("T")
Out = TypeVar("Out", covariant=True, default=Any)
_VALUE = ("chunk_table", "provider", "lineage", "_output_type")


def _as_table(chunks: Iterable[Chunk]) -> ChunkTable:
    return chunks if isinstance(chunks, ChunkTable) else ChunkTable(chunks)


@attrs.frozen(eq=False, repr=False)
class Session(Viewable, Generic[Out]):
    """An immutable conversation. To fork it, use it twice.

    Sessions compare and hash by content. `Workflow.start` returns a *pending* session. Reading or
    awaiting that waits for its run, and raises the run's error each time if it failed.

    Attributes:
        chunk_table: Its messages and notes, in order.
        provider: The provider that runs use for it by default. This is never saved or pickled.
        lineage: The operation that made it, and its parents' ids.
    """

    chunk_table: ChunkTable = attrs.field(default=ChunkTable(), converter=_as_table)
    provider: Provider | None = attrs.field(default=None, converter=as_provider)
    lineage: Lineage = attrs.field(default=Lineage())
    _output_type: Any = attrs.field(default=None, init=False)
    _pending: Job[Session] | None = attrs.field(default=None, init=False)

    @classmethod
    def from_user_message(cls, text: str) -> Session:
        """Create a session with one user message."""
        return cls(cls().user(text).chunk_table)

    @classmethod
    def from_agent_prompt(cls, text: str) -> Session:
        """Create a session with an agent's instructions. Blank text gives an empty session."""
        if not isinstance(text, str):
            raise ConfigError(f"Instructions must be a string, not {type(text).__name__}.")
        return cls([Chunk("system", [Text(text)])] if text.strip() else [])

    @classmethod
    def from_messages(cls, messages: Iterable[Any]) -> Session:
        """Create a session from OpenAI message dicts or `(role, text)` pairs.

        Raises:
            DataError: A message cannot be read.
        """
        return cls(read_messages(messages))

    @classmethod
    def from_response_id(cls, id: str) -> Session:
        """Create a session that continues a history stored on the provider's server.

        A run raises an error if its provider cannot continue from that response.
        """
        if not isinstance(id, str) or not id:
            raise ConfigError(f"A response id is a string such as 'resp_123', not {id!r}.")
        return cls([Chunk("note", [ServerHistory(id)])])

    @classmethod
    def from_json(cls, text: str | bytes) -> Session:
        """Load a session that `to_json` wrote.

        Raises:
            DataError: The text is not a saved session, is damaged, or has a newer format.
        """
        table, lineage = read_session(text)
        return cls(table, None, lineage)

    def to_json(self) -> str:
        """Serialise everything except the provider, as versioned JSON in ASCII."""
        return write_session(self.chunk_table, self.lineage)

    def to_messages(self) -> list[dict[str, Any]]:
        """The conversation as OpenAI message dicts, without notes, reasoning or artifacts."""
        messages = attachments_moved(chunk_table_to_messages(self.chunk_table))
        return [write_message(message) for message in messages]

    def user(self, *parts: str | Image | File) -> Session:
        """Return a new session with a user message appended."""
        if not parts or not all(isinstance(part, str | Image | File) for part in parts):
            given = ", ".join(type(part).__name__ for part in parts) or "nothing"
            raise ConfigError(f"A user turn is made of str, rath.Image and rath.File, not {given}.")
        chunk = Chunk("user", [Text(part) if isinstance(part, str) else part for part in parts])
        return Session(self.chunk_table.appended(chunk), self.provider, Lineage("user", [self.id]))

    def assistant(self, text: str, *, author: str | None = None) -> Session:
        """Return a new session with an answer of your own appended.

        In a `forward`, pass the workflow's name as `author`.
        """
        if not isinstance(text, str) or not isinstance(author, str | None):
            raise ConfigError("An answer and its author are strings.")
        table = self.chunk_table.appended(Chunk("assistant", [Text(text)], author))
        return Session(table, self.provider, Lineage("assistant", [self.id]))

    def to(self, provider: Provider | str | None) -> Session[Out]:
        """Return a copy that is bound to this provider. `None` removes the binding."""
        return with_output(Session(self.chunk_table, provider, self.lineage), self._output_type)

    def merge(self, *others: Session) -> Session:
        """Join sessions: their shared history once, and then each one's own chunks in order."""
        table = self.chunk_table
        for other in others:
            if not isinstance(other, Session):
                raise ConfigError(f"merge takes sessions, not a {type(other).__name__}.")
            table = table.merge(other.chunk_table)
        return Session(table, self.provider, Lineage("merge", [s.id for s in (self, *others)]))

    @property
    def id(self) -> str:
        """A hash of its content, authors included."""
        return self.chunk_table.id

    @property
    def answers(self) -> tuple[Chunk, ...]:
        """The assistant messages since the latest user message, except those with tool calls."""
        return tuple(c for c in self._since_user() if c.kind == "assistant" and not c.tool_calls)

    @property
    def routes(self) -> tuple[str, ...]:
        """The names of the workflows that routers chose since the latest user turn, in order."""
        routes = (route for chunk in self._since_user() for route in chunk.parts_of(Route))
        return tuple(route.workflow for route in routes if route.workflow)

    @property
    def decision(self) -> Route | None:
        """The last routing decision since the latest user message, or `None`."""
        routes = [route for chunk in self._since_user() for route in chunk.parts_of(Route)]
        return routes[-1] if routes else None

    def _since_user(self) -> list[Chunk]:
        return list(takewhile(lambda c: c.kind != "user", reversed(self.chunk_table)))[::-1]

    @property
    def user_text(self) -> str:
        """The text of the latest user turn, or `""`."""
        return next((c.text for c in reversed(self.chunk_table) if c.kind == "user"), "")

    @property
    def text(self) -> str:
        """The last answer to the latest user turn, or `""`."""
        answers = self.answers
        return answers[-1].text if answers else ""

    @overload
    def parse(self, kind: type[T]) -> T: ...
    @overload
    def parse(self, kind: object) -> Any: ...
    def parse(self, kind: Any) -> Any:
        """Parse `text` as JSON, and validate it as `kind`. The JSON may be in a code fence.

        Raises:
            OutputError: There is no answer, or it is not a valid `kind`.
        """
        try:
            if not self.answers:
                raise OutputError(
                    "The session has no answer to its latest user message. "
                    "If it comes from a durable run, check that the run's status is 'done'.",
                    "",
                )
            return parse_answer(kind, self.text)
        except OutputError as error:
            error.session = self
            raise

    @property
    def output(self) -> Out:
        """The structured output: the answer parsed as the agent's `output=` type, or else text.

        Raises:
            OutputError: There is no valid answer.
            ConfigError: The type is unknown, because this session was not returned by an agent, or
                has since been stored, changed or merged.
        """
        if (kind := self._output_type) is None:
            raise ConfigError(
                "Only the session that an agent's run gives knows its output type. One that was "
                "stored, changed or merged does not. Use session.parse(YourType)."
            )
        value: Any = self.text if kind is str else self.parse(kind)
        return cast(Out, value)

    @property
    def usage(self) -> Usage:
        """The tokens and cost of the whole conversation, including routing."""
        return total_usage(chunk.usage for chunk in self.chunk_table)

    @property
    def artifacts(self) -> tuple[Artifact, ...]:
        """The artifacts that tools returned with their results, in order."""
        results = [chunk for chunk in self.chunk_table if chunk.kind == "tool"]
        return tuple(artifact for chunk in results for artifact in chunk.parts_of(Artifact))

    @property
    def tool_calls(self) -> tuple[ToolUse, ...]:
        """Each tool call in it, with its `name`, `arguments` and `result`, in order."""
        return tool_uses(self.chunk_table)

    @property
    def citations(self) -> tuple[Citation, ...]:
        """The sources of the last answer, each once, in order.

        These are the sources that a hosted tool cited, and the files in which a local search found
        passages.
        """
        found: list[tuple[Citation, ...]] = []
        for chunk in reversed(self._since_user()):
            answer = chunk.kind == "assistant" and not chunk.tool_calls
            if answer and found:  # An earlier answer, which has sources of its own.
                break
            if answer or found:
                found.append(chunk.parts_of(Citation))
        return tuple(dict.fromkeys(source for sources in reversed(found) for source in sources))

    def synchronize(self) -> Session[Out]:
        """Wait for a pending session, and return it. Interrupting the wait cancels its run."""
        if (job := self._pending) is not None:
            result = job.result()
            for name in _VALUE:
                object.__setattr__(self, name, getattr(result, name))
            object.__setattr__(self, "_pending", None)
        return self

    def cancel(self) -> None:
        """Cancel a pending session's run. Unless it had finished, reads then raise `RunError`."""
        if (job := self._pending) is not None:
            job.cancel()

    def __await__(self) -> Generator[Any, None, Session[Out]]:
        if (job := self._pending) is not None:
            yield from job.wait().__await__()
        return self.synchronize()

    if not TYPE_CHECKING:  # A type checker that saw `__getattr__` would accept any attribute.

        def __getattr__(self, name):
            # A pending session leaves these slots unset, so every read of them ends up here.
            return object.__getattribute__(self.synchronize() if name in _VALUE else self, name)

    def __eq__(self, other: object) -> bool:
        return self.id == other.id if isinstance(other, Session) else NotImplemented

    def __hash__(self) -> int:
        return hash(self.id)

    def __reduce__(self) -> tuple[Any, ...]:
        return Session, (self.chunk_table, None, self.lineage)

    def __copy__(self) -> Session:
        return self

    def __deepcopy__(self, memo: object) -> Session:
        return self

    def _view(self) -> View:
        from rath.session.display import session_view

        return session_view(self)

    def __repr__(self) -> str:
        if self._pending is not None:
            return "<Session pending>"
        return f"<Session {self.id[:8]}, {len(self.chunk_table)} chunks, text={self.text[:60]!r}>"


def pending_session(job: Job[Session]) -> Session:
    session = object.__new__(Session)
    object.__setattr__(session, "_pending", job)
    return session


def with_output(new: Session, kind: Any) -> Session:
    """Set the output type of a new session, in place. The type is never saved."""
    object.__setattr__(new, "_output_type", kind)
    return new


def continued(session: Session, *chunks: Chunk, after: Session | None = None) -> Session:
    """Append a run's chunks to its input, `session`, or to its result so far, `after`."""
    table = (after or session).chunk_table.appended(*chunks)
    return Session(table, session.provider, Lineage("run", [session.id]))


def as_session(value: Session | str) -> Session:
    if isinstance(value, Session):
        return value
    if isinstance(value, str):
        return Session.from_user_message(value)
    raise ConfigError(
        f"The input must be a string or a Session, not {type(value).__name__}. "
        "For a list of message dicts, use Session.from_messages."
    )


def as_agent_session(value: Session | str) -> Session:
    return value if isinstance(value, Session) else Session.from_agent_prompt(value)


def parse_answer(kind: Any, text: str) -> Any:
    body = text.strip()
    if body.endswith("```") and (fence := re.match(r"```\w*\s", body)):
        body = body[fence.end() : -3]
    # Prose may stand around one fenced block. With several, it is not clear which is the answer.
    elif len(pieces := re.split(r"(?m)```(?:json|JSON)?[ \t]*\r?$", body)) == 3:
        body = pieces[1]
    try:
        return parse_json(kind, body)
    except DataError as error:
        name = getattr(kind, "__name__", kind)
        raise OutputError(f"The answer is not a valid {name}: {error}", text) from None
