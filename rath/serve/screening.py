"""Passing a client's instructions, and the history that it sends, through the input guards.

A run screens only its user's turns, since its other messages are the program's own. Here they
come from the caller, who could otherwise get past a guard by changing a message's role.
"""

from typing import Any

import attrs

from rath.engine.middleware import with_layers, wrapping
from rath.engine.scope import Scope
from rath.engine.screens.input import screened_parts
from rath.engine.screens.private import PrivateScope, checked
from rath.errors import GuardError
from rath.llm.parts import Reasoning, Text, ToolCall, ToolOutput
from rath.serve.access import Caller
from rath.serve.prompt import Prompt
from rath.serve.service import Service
from rath.session.chunk import Chunk
from rath.session.session import Session

_WITHHELD = "[Withheld by a guard.]"
_TEXT_FIELDS = {Text: "text", Reasoning: "text", ToolOutput: "text", ToolCall: "arguments"}


async def with_screened_history(service: Service, caller: Caller, prompt: Prompt) -> Prompt:
    """Raises a `GuardError` if a guard blocks its instructions or one of its system messages."""
    given = *service.middleware, *service.workflows[prompt.workflow]._own_middleware
    chunks = prompt.session.chunk_table
    if not given or not (prompt.instructions or any(chunk.kind != "user" for chunk in chunks)):
        return prompt
    scope = Scope(path=(prompt.workflow,), provider=service.provider)
    if not (layers := wrapping(with_layers((), given, scope.branch), "screen_input")):
        return prompt
    scope.deps = await service.deps(caller)
    private = PrivateScope(scope)

    async def screened_text(text: str) -> str:
        if not text.strip():
            return text
        [part] = await screened_parts(layers, private, [Text(text)])
        passed: Text = checked(part, Text, layers[-1], "screen_input", "a Text for a history")
        return passed.text

    async def screened_part(part: Any) -> Any:
        field = _TEXT_FIELDS.get(type(part))
        try:
            if field:
                return attrs.evolve(part, **{field: await screened_text(getattr(part, field))})
            return (await screened_parts(layers, private, [part]))[0]  # It is an attachment.
        except GuardError:
            # The client sends an earlier answer with every turn, so refusing would end the chat.
            return attrs.evolve(part, **{field: _WITHHELD}) if field else Text(_WITHHELD)

    async def screened_chunk(chunk: Chunk) -> Chunk:
        if chunk.kind == "user":  # The run screens these.
            return chunk
        if chunk.kind == "system":  # The model reads its parts as one text.
            return Chunk("system", [Text(await screened_text(chunk.text))])
        parts = [await screened_part(part) for part in chunk.parts]
        return attrs.evolve(chunk, parts=parts)

    session = Session([await screened_chunk(chunk) for chunk in chunks])
    instructions = await screened_text(prompt.instructions)
    return attrs.evolve(prompt, session=session, instructions=instructions)
