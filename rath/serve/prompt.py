"""What a client asks of a workflow, whichever protocol it speaks."""

import dataclasses
from typing import Any

import attrs

from rath.engine.middleware import Middleware
from rath.engine.scope import current_scope
from rath.flow.workflow import RunOptions
from rath.llm.messages import RathLLMChatRequest
from rath.llm.provider import Provider, layered
from rath.runs.instructions import instructed
from rath.session.session import Session
from rath.tools.context import Context


@attrs.frozen
class Prompt:
    """One request for an answer.

    Attributes:
        session: The conversation, or what this turn adds to a stored one.
        instructions: The client's, for this turn. They replace those of earlier turns.
        max_tokens: Caps each reply that the server's own model makes towards the answer.
    """

    workflow: str
    session: Session
    instructions: str = ""
    max_tokens: int | None = None

    def applied(self, provider: Provider | None, history: Session) -> tuple[Session, RunOptions]:
        """The input and the options of the run, given the server's provider."""
        session = instructed(history, self.session, self.instructions)
        middleware: list[Middleware] = []
        own = provider.max_tokens if provider else None
        if self.max_tokens is not None and (own is None or self.max_tokens < own):
            provider = layered(Provider(max_tokens=self.max_tokens), provider)
            middleware.append(_CapOnlyTheAnswer(self.max_tokens, own))
        return session, RunOptions(provider=provider, middleware=middleware)


@attrs.frozen
class _CapOnlyTheAnswer(Middleware):
    """Removes a client's token limit from routing, summaries, judges and workflows in tools.

    The client only asked for a short answer, and a truncated reply there would fail the run.
    """

    cap: int
    own: int | None

    async def model(self, request: RathLLMChatRequest, ctx: Context[Any], call_next: Any) -> Any:
        step = current_scope().step
        routes_or_summarises = request.tool_choice == "none" and not request.tools
        in_tool = step is not None and step.outer.in_tool
        if request.provider.max_tokens == self.cap and (routes_or_summarises or in_tool):
            provider = dataclasses.replace(request.provider, max_tokens=self.own)
            request = attrs.evolve(request, provider=provider)
        return await call_next(request)
