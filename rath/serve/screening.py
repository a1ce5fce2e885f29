"""Passing a client's instructions through the input guards.

A run screens only its user's turns, since its system messages are the program's own. Here they
come from the caller, who could otherwise get past a guard by changing a message's role.
"""

import attrs

from rath.engine.middleware import with_layers, wrapping
from rath.engine.scope import Scope
from rath.engine.screens.input import screened_session
from rath.llm.parts import Text
from rath.serve.access import Caller
from rath.serve.prompt import Prompt
from rath.serve.service import Service
from rath.session.chunk import Chunk
from rath.session.session import Session


async def with_screened_instructions(service: Service, caller: Caller, prompt: Prompt) -> Prompt:
    """Raises a `GuardError` if a guard blocks its instructions or one of its system messages."""
    given = *service.middleware, *service.workflows[prompt.workflow]._own_middleware
    chunks = prompt.session.chunk_table
    if not given or not (prompt.instructions or any(chunk.kind == "system" for chunk in chunks)):
        return prompt
    scope = Scope(path=(prompt.workflow,), provider=service.provider)
    scope.screens = tuple(wrapping(with_layers((), given, scope.branch), "screen_input"))
    if not scope.screens:
        return prompt
    scope.deps = await service.deps(caller)

    async def screened(text: str) -> str:
        if not text.strip():
            return text
        said = Session.from_user_message(text)
        return (await screened_session(scope.screens, scope, said)).user_text

    session = Session(
        [
            Chunk("system", [Text(await screened(c.text))]) if c.kind == "system" else c
            for c in chunks
        ]
    )
    return attrs.evolve(prompt, session=session, instructions=await screened(prompt.instructions))
