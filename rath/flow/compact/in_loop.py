"""`Agent(compact=)`: middleware that summarises the history inside an agent's tool loop.

The summary's requests are nested steps of the request that needed it, and the summary is recorded
with that request's reply. So `compact=` can be added to a run that has already begun.
"""

from collections.abc import Sequence
from typing import Any

import attrs

from rath.engine.middleware import Middleware, with_layers
from rath.engine.scope import current_scope
from rath.errors import ContextOverflowError
from rath.flow.compact import Compact
from rath.flow.compact.cutting import first_to_keep, latest_turn, tokens, tool_tokens
from rath.flow.compact.summary import MAX_WORDS, Summariser
from rath.llm.messages import RathLLMChatRequest, RathLLMChatResponse
from rath.llm.provider import Provider, layered
from rath.session.chunk import Chunk, as_message, chunk_table_to_messages
from rath.session.notes import Summary
from rath.session.session import Session
from rath.tools.context import Context

_SMALLEST_HISTORY = 100  # In tokens. Below this, the history is not why a request overflows.
_FULL = 0.9  # The rest of `max_tokens` is for the reply, and for errors of the estimate.
_TOKENS_A_WORD = 3  # Generous, since a truncated summary ends the run.


@attrs.frozen(eq=False)
class Compaction(Middleware):
    """Summarises the history when a request is too long.

    It must be the outermost middleware, because it looks for the session's messages in the request.

    Attributes:
        inner: The agent's middleware, which sees the summary's requests too.
    """

    compact: Compact
    inner: Sequence[Middleware]

    async def model(
        self, request: RathLLMChatRequest, ctx: Context[Any], call_next: Any
    ) -> RathLLMChatResponse:
        assert ctx.session is not None
        session, notes = ctx.session, tuple[Summary, ...]()
        limit = _history_limit(request, self.compact.max_tokens)
        overflow: ContextOverflowError | None = None
        while True:
            size = sum(tokens(each) for each in request.messages if each.role != "system")
            if overflow:  # The estimate was too low for this model, or the limit too high.
                limit = min(limit, size) // 2
                if limit < _SMALLEST_HISTORY:
                    raise overflow
            if size > limit and size > _smallest_useful_size(session, limit):
                if summary := await self._summary(session, limit, request.provider):
                    shorter = Session(session.chunk_table.appended(Chunk("note", [summary])))
                    request = _with_history(request, session, shorter)
                    session, notes = shorter, (*notes, summary)
                elif overflow:
                    continue
            elif overflow:
                continue
            try:
                response: RathLLMChatResponse = await call_next(request)
            except ContextOverflowError as error:
                overflow = error
            else:
                return attrs.evolve(response, notes=(*notes[-1:], *response.notes))

    async def _summary(self, session: Session, limit: int, agents: Provider) -> Summary | None:
        scope, compact = current_scope(), self.compact
        layers = with_layers(scope.middleware, self.inner, scope.branch)
        # The piece of transcript, its instructions and the summary so far must fit in the limit.
        size, provider = max(limit * 3 // 4, 1), layered(compact.provider, agents)
        words = MAX_WORDS
        if provider and provider.max_tokens:
            words = min(words, max(provider.max_tokens // _TOKENS_A_WORD, 1))
        chunks = list(session.chunk_table)
        system = sum(tokens(as_message(chunk)) for chunk in chunks if chunk.kind == "system")
        cut = first_to_keep(chunks, limit + system, in_loop=True)
        # Other settings split the transcript differently. They are part of the key, so that a
        # resume does not reuse the wrong recorded pieces.
        key = Session().user(f"Summarise {cut} chunks of {session.id} in {size} tokens.")
        summariser = Summariser(compact.name, size, provider, layers, key, words)
        made = await summariser.summarise(session, cut)
        return made[0] if made else None


def _history_limit(request: RathLLMChatRequest, max_tokens: int) -> int:
    """The tokens left for history, after the instructions and the tools.

    It is at least a third of `max_tokens`, so that long instructions do not force a summary in
    every round.
    """
    fixed = sum(tokens(each) for each in request.messages if each.role == "system")
    fixed += sum(map(tool_tokens, request.tools or ()))
    return max(int(max_tokens * _FULL) - fixed, max_tokens // 3, 1)


def _smallest_useful_size(session: Session, limit: int) -> int:
    """The size below which a summary would not help.

    The user's latest message is never shortened, so a huge one must not trigger a summary in every
    round.
    """
    table = session.chunk_table
    return tokens(as_message(table[latest_turn(table)])) + limit // 2 if table else limit


def _with_history(request: RathLLMChatRequest, old: Session, new: Session) -> RathLLMChatRequest:
    """Replace the messages of `old` in the request with those of `new`."""
    sent, history = request.messages, chunk_table_to_messages(old.chunk_table)
    at = next(at for at in range(len(sent)) if sent[at : at + len(history)] == history)
    messages = (*sent[:at], *chunk_table_to_messages(new.chunk_table), *sent[at + len(history) :])
    return attrs.evolve(request, messages=messages)
