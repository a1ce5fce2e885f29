"""How large a history is, and where to cut it.

The estimate uses neither a tokenizer nor reported usage, so equal sessions are always cut at the
same point.
"""

from collections.abc import Sequence
from itertools import accumulate

from rath._base.jsonvalue import dumps
from rath.llm.messages import RathLLMMessage, ToolSpec
from rath.llm.parts import File, Image, ToolOutput, text_in
from rath.session.chunk import Chunk, as_message

BYTES_A_TOKEN = 3
_MESSAGE_TOKENS, _ATTACHMENT_TOKENS = 4, 1500


def tokens(message: RathLLMMessage | None) -> int:
    """Estimate a message's tokens. The result is cached on the message for later rounds."""
    if message is None:
        return 0
    if "tokens" not in message._encoded:
        texts = [message.content or "", message.reasoning or ""]
        texts += [call.name + call.arguments for call in message.tool_calls]
        files = [text_in(part) for part in message.parts if isinstance(part, Image | File)]
        size = sum(len(text.encode(errors="replace")) for text in (*texts, *filter(None, files)))
        unread = sum(not text for text in files) * _ATTACHMENT_TOKENS
        message._encoded["tokens"] = _MESSAGE_TOKENS + size // BYTES_A_TOKEN + unread
    return int(message._encoded["tokens"])


def tool_tokens(spec: ToolSpec) -> int:
    """An estimate of what a tool adds to each request."""
    if "tokens" not in spec._encoded:
        text = dumps([spec.name, spec.description, spec.schema]).encode(errors="replace")
        spec._encoded["tokens"] = _MESSAGE_TOKENS + len(text) // BYTES_A_TOKEN
    return int(spec._encoded["tokens"])


def latest_turn(chunks: Sequence[Chunk]) -> int:
    """The index of the user's latest message."""
    return next((at for at in reversed(range(len(chunks))) if chunks[at].kind == "user"), 0)


def first_to_keep(chunks: Sequence[Chunk], max_tokens: int, *, in_loop: bool) -> int:
    """The index of the first chunk that the summary does not replace.

    In an agent's loop less is kept, so that summaries are needed less often. If the last tool round
    alone is too large, it is summarised too, because the next request must fit.
    """
    turn, sizes = latest_turn(chunks), [tokens(as_message(chunk)) for chunk in chunks]
    fixed = sum(size for size, c in zip(sizes, chunks, strict=True) if c.kind == "system")
    movable = (size * (c.kind != "system") for size, c in zip(sizes, chunks, strict=True))
    before = [0, *accumulate(movable)]
    room, places = max_tokens - fixed, _cut_points(chunks)
    # A quarter of the room is for the summary. Keeping at most half leaves room for more turns.
    inside = [at for at in places if at > turn and before[at] > before[turn + 1]]
    if in_loop and chunks[-1].kind == "tool" and before[-1] - before[places[-1]] > room * 3 / 4:
        return len(chunks)
    if inside and before[-1] - before[turn] > room * 3 / 4:
        places, room = inside, room - sizes[turn]
    else:
        places = [0, *(at for at in places if chunks[at].kind == "user")]
    kept = room / (4 if in_loop else 2)
    return next((at for at in places if before[-1] - before[at] <= kept), places[-1])


def _cut_points(chunks: Sequence[Chunk]) -> list[int]:
    """The indexes at which a cut does not separate reasoning, tool calls and their results."""
    places: list[int] = []
    caller, called, thinking = 0, set[str](), False
    for at, chunk in enumerate(chunks):
        if chunk.kind == "user" or (chunk.kind == "assistant" and not thinking):
            places.append(at)
        if chunk.kind != "note":
            thinking = chunk.kind == "assistant" and not chunk.text and not chunk.tool_calls
        if chunk.tool_calls:
            caller, called = at, {call.id for call in chunk.tool_calls}
        elif any(result.call_id in called for result in chunk.parts_of(ToolOutput)):
            while places and places[-1] > caller:  # A message came between a call and its result.
                places.pop()
    return places
