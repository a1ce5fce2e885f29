"""What a conversation keeps of a turn that was stopped or failed."""

from rath.session.session import Session
from rath.session.table import chunks_added

_CLOSING = (
    "(This request {how} before it was finished. The calls above are all that was done for it. "
    "It is not to be taken up again unless the user asks.)"
)


def after_unfinished(history: Session, so_far: Session, *, failed: bool) -> Session:
    """The session that the next turn starts from.

    A turn that called no tool is dropped. That way its request is not joined to the next message,
    and a request that the provider rejects does not fail every later turn. A turn that called tools
    is kept, so that the model knows what it has done, and is closed with a message that says how it
    ended.

    Args:
        history: The conversation before the request.
        so_far: The conversation as the turn left it.
    """
    added = chunks_added(history.chunk_table, so_far.chunk_table)
    if not (results := [chunk for chunk in added if chunk.kind == "tool"]):
        return history
    closing = _CLOSING.format(how="failed" if failed else "was stopped")
    return so_far.assistant(closing, author=results[-1].author)
