"""The workflow that keeps a long conversation within a model's context."""

from rath.errors import ConfigError
from rath.flow.compact.cutting import first_to_keep, tokens
from rath.flow.compact.summary import Summariser
from rath.flow.workflow import Workflow
from rath.llm.provider import Provider, as_provider
from rath.session.chunk import Chunk, chunk_table_to_messages
from rath.session.session import Session, continued


class Compact(Workflow):
    """Summarises old turns if the session is too long, and otherwise returns it unchanged.

    The summary is appended as a note, and requests send it instead of the turns that it covers. A
    truncated summary raises `IncompleteError`, and an empty one raises `OutputError`. If you pass
    this to an agent as `compact=`, it also runs between that agent's tool rounds.

    Args:
        max_tokens: The most history that a request should send, estimated at three bytes per token.
            The latest turn is kept, with as many earlier turns as fit in half of this. In an
            agent's loop, the instructions and tools count too, and a tenth is reserved for the
            reply.
        provider: The provider that writes the summary. It is used for nothing else.
    """

    description = ""

    def __init__(
        self,
        max_tokens: int = 32_000,
        *,
        provider: Provider | str | None = None,
        name: str | None = None,
        description: str | None = None,
    ) -> None:
        super().__init__(name=name, description=description)
        if type(max_tokens) is not int or max_tokens < 1:
            raise ConfigError(f"Compact's max_tokens must be 1 or more, not {max_tokens!r}.")
        self.max_tokens, self.provider = max_tokens, as_provider(provider)

    async def forward(self, session: Session) -> Session:
        """Append a summary, if one is needed and there is something new for it to cover."""
        table = session.chunk_table
        if sum(map(tokens, chunk_table_to_messages(table))) <= self.max_tokens:
            return session
        cut = first_to_keep(list(table), self.max_tokens, in_loop=False)
        made = await Summariser(self.name, self.max_tokens, self.provider).summarise(session, cut)
        if made is None:
            return session
        summary, usage = made
        return continued(session, Chunk("note", [summary], self.name, usage=usage))
