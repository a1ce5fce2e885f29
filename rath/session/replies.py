"""Getting a reply that the loop can use: a whole one, and of the right type if one is wanted."""

from typing import Any

import attrs

from rath._base.jsonvalue import dumps, freeze
from rath._base.schema import json_schema
from rath.errors import IncompleteError, OutputError, ProviderError, RunError
from rath.events import Retrying
from rath.llm.messages import RathLLMChatRequest, RathLLMChatResponse, RathLLMChoice, RathLLMMessage
from rath.llm.usage import NO_USAGE
from rath.session.executor import SessionLoopExecutor, ask
from rath.session.scope import Scope
from rath.session.session import parse_answer
from rath.session.steps import blame_last_step, last_step_is_shown

OUTPUT_RETRIES = 2


class Output:
    """The type of an agent's answer. The instructions state it, since not every server can."""

    def __init__(self, kind: Any) -> None:
        self.kind = kind
        self.schema = freeze(json_schema(kind))
        self.instructions = RathLLMMessage(
            "system",
            "Your final answer must be one JSON value that fits this schema, with no other text: "
            + dumps(self.schema),
        )


async def usable_reply(
    executor: SessionLoopExecutor, request: RathLLMChatRequest, scope: Scope, output: Output | None
) -> RathLLMChatResponse:
    """Ask for a reply. An invalid answer goes back to the model, and only its usage is kept."""
    if output is not None:
        request = attrs.evolve(request, output_schema=output.schema)
    wasted, attempt = NO_USAGE, 0
    while True:
        response = await ask(executor, request, scope)
        message = response.primary_choice.message
        try:
            require_whole(response.primary_choice)
            if output is not None and not message.tool_calls:
                parse_answer(output.kind, message.content or "")
        except RunError as error:
            if not isinstance(error, OutputError) or (attempt := attempt + 1) > OUTPUT_RETRIES:
                blame_last_step(scope, error)
                raise
            if last_step_is_shown(scope):
                scope.emit(Retrying(attempt, error))
            wasted += response.usage
            mend = RathLLMMessage("user", f"{error}\nAnswer again, with only the corrected JSON.")
            request = attrs.evolve(request, messages=(*request.messages, message, mend))
        else:
            return attrs.evolve(response, usage=wasted + response.usage) if attempt else response


def require_whole(choice: RathLLMChoice) -> None:
    """Raise unless the model ended its reply of its own accord."""
    text, reason = choice.message.content or "", choice.finish_reason
    if choice.message.refusal:
        raise IncompleteError("refusal", choice.message.refusal)
    if reason == "length":
        raise IncompleteError("length", text)
    if reason == "content_filter":
        raise IncompleteError("content_filter", text)
    if reason not in ("stop", "tool_calls"):
        raise ProviderError(f"The reply ended for an unknown reason, {reason!r}.", code=reason)
    if reason == "tool_calls" and not choice.message.tool_calls and not text:
        raise ProviderError("The server announced tool calls, and sent none.", code=reason)
