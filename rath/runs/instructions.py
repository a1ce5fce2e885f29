"""The instructions of a server's client, which hold for one turn.

A conversation only grows, so each change is a new system message in it, and the model is sent the
latest alone. That follows from the session, so it also holds when another process resumes the run.
"""

from collections import Counter
from typing import Any

import attrs

from rath.engine.middleware import Middleware
from rath.llm.messages import RathLLMChatRequest
from rath.llm.parts import Text
from rath.session.chunk import Chunk
from rath.session.session import Session
from rath.tools.context import Context

_AUTHOR = "instructions"
_NONE = "The client's earlier instructions no longer apply."


def _given(session: Session) -> list[str]:
    chunks = session.chunk_table
    return [chunk.text for chunk in chunks if (chunk.kind, chunk.author) == ("system", _AUTHOR)]


def instructed(history: Session, message: Session, instructions: str) -> Session:
    """A turn's message, after its instructions unless those are in force already."""
    if (text := instructions or _NONE) == [_NONE, *_given(history)][-1]:
        return message
    return Session([Chunk("system", [Text(text)], _AUTHOR), *message.chunk_table])


def only_the_latest(input: Session) -> list[Middleware]:
    """The middleware, if any is needed, for a run with this input."""
    given = _given(input)
    outdated = given if given[-1:] == [_NONE] else given[:-1]
    return [_WithoutInstructions(outdated)] if outdated else []


@attrs.frozen(eq=False)
class _WithoutInstructions(Middleware):
    outdated: list[str]

    async def model(self, request: RathLLMChatRequest, ctx: Context[Any], call_next: Any) -> Any:
        left, kept = Counter[str | None](self.outdated), []
        for message in request.messages:
            if message.role == "system" and left[message.content]:
                left[message.content] -= 1
            else:
                kept.append(message)
        return await call_next(attrs.evolve(request, messages=tuple(kept)))
