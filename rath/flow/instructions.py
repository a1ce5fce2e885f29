"""An agent's or a router's instructions: text, or a function of the context."""

import inspect
from collections.abc import Awaitable, Callable
from typing import Any

from rath.errors import ConfigError
from rath.session.scope import current_scope
from rath.session.session import Session
from rath.tools.context import Context

Instructions = str | Callable[[Context[Any]], str | Awaitable[str]]


def checked_instructions(instructions: Instructions) -> Instructions:
    if not isinstance(instructions, str) and not callable(instructions):
        raise ConfigError(
            "instructions must be a string or a function of the context, "
            f"not {type(instructions).__name__}."
        )
    return instructions


async def agent_session(instructions: Instructions, session: Session) -> Session:
    """The instructions for one run, as the session that goes in front of `session`."""
    if isinstance(instructions, str):
        return Session.from_agent_prompt(instructions)
    text = instructions(current_scope().context(session))
    return Session.from_agent_prompt(await text if inspect.isawaitable(text) else text)
