"""The loop: ask the model, run its calls, and repeat until a reply has none."""

import dataclasses
from collections.abc import Sequence
from functools import partial
from typing import Any

import attrs

from rath._base.jsonvalue import dumps, freeze
from rath._base.schema import json_schema
from rath._base.threads import call_user_function
from rath.engine.calls import CheckHandoff
from rath.engine.middleware import Middleware, with_layers
from rath.engine.request import Model, Response, ask, build_request, require_whole
from rath.engine.round import Round
from rath.engine.scope import attach_partial_result, current_scope
from rath.engine.step import ActiveStep
from rath.errors import ConfigError, LimitError, OutputError
from rath.events import ArtifactProduced, Retrying
from rath.llm.history import made_call_id
from rath.llm.messages import RathLLMChatRequest, RathLLMMessage
from rath.llm.provider import Provider
from rath.session.chunk import as_message, chunk_table_to_messages, reply_chunk
from rath.session.session import Session, continued, parse_answer
from rath.tools.collect import Collected, expand_tools
from rath.tools.context import Context
from rath.tools.result import Handoff
from rath.tools.tool import Tool

OUTPUT_RETRIES = 2
MAX_PARALLEL_CALLS = 32
ANSWER_NOW = RathLLMMessage(
    "user",
    "You cannot call any more tools. Answer now with what you have, and say what is left undone.",
)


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


async def run_loop(
    session: Session,
    *,
    instructions: Session,
    model: Model,
    tools: Sequence[Collected],
    max_tool_rounds: int,
    max_parallel_calls: int = MAX_PARALLEL_CALLS,
    output: Output | None = None,
    middleware: Sequence[Middleware] = (),
    check_handoff: CheckHandoff | None = None,
) -> tuple[Session, Handoff | None]:
    """The loop, in the current scope. Any error that ends it holds the session so far.

    It also ends after a round in which a tool returned a hand-off, and gives that.

    Its state is `session`. The messages, the call ids and the artifacts are views of that, which
    are extended with it, since building them anew in each round would make long histories slow.
    """
    scope, start, provider = current_scope(), session, model.provider
    layers = with_layers(scope.middleware, middleware, scope.branch) if middleware else None
    listed = [tool for tool in tools if isinstance(tool, Tool)]
    all_tools = listed if len(listed) == len(tools) else await expand_tools(tools)
    _check_tool_choice(provider, all_tools)
    messages = [*chunk_table_to_messages((await instructions).chunk_table)]
    messages += [output.instructions] if output else []
    history_start = len(messages)
    messages += chunk_table_to_messages(session.chunk_table)
    used_ids = {call.id for message in messages for call in message.tool_calls}
    artifacts, rounds = session.artifacts, list[Round]()
    try:
        while True:
            context = Context(scope.deps, artifacts=artifacts, path=scope.path)
            offered = await _enabled(all_tools, context)
            request = build_request(messages, (t._spec for t in offered.values()), provider, "auto")
            if notes := dict.fromkeys(t._instructions for t in offered.values() if t._instructions):
                sent = (*messages[:history_start], *notes, *messages[history_start:])
                request = attrs.evolve(request, messages=sent)
            if offered and len(rounds) == max_tool_rounds:
                # The tools stay in the request, so that its prefix can still be read from a cache.
                sent = (*request.messages, ANSWER_NOW) if rounds else request.messages
                request = attrs.evolve(request, messages=sent, tool_choice="none")
            place = (start.id, scope.path, len(rounds))
            ids = partial(_with_unique_ids, used=used_ids, place=place, keep=not scope.forked)
            asking = partial(
                ask, model.client, scope=scope, session=session, middleware=layers, prepare=ids
            )
            # An entry of release 0.1.0 has the server's ids, so a recorded reply needs this too.
            reply = reply_chunk(ids(await _usable_reply(asking, request, output)), scope.author)
            session = continued(start, reply, after=session)
            if not (calls := reply.tool_calls):
                return session, None

            rounds.append(
                Round(scope, calls, offered, artifacts, layers or scope.middleware, check_handoff)
            )
            try:
                if len(rounds) > max_tool_rounds:
                    raise LimitError(
                        f"{scope.author!r} still calls tools after {max_tool_rounds} rounds. "
                        "Raise max_tool_rounds, or run this error's session again."
                    )
                scope.branch.run.providers[id(model.provider)] = model.provider
                await rounds[-1].run(max_parallel_calls)
            finally:
                results = rounds[-1].results()
                session = continued(start, *results, after=session)
            if handoff := rounds[-1].handoff:
                return session, handoff
            messages += filter(None, map(as_message, (reply, *results)))
            used_ids |= {call.id for call in calls}
            artifacts = rounds[-1].artifacts
            if provider.tool_choice not in (None, "auto", "none"):  # Or it could never answer.
                provider = dataclasses.replace(provider, tool_choice=None)
    except BaseException as error:
        attach_partial_result(error, session=continued(start, after=session))
        raise
    finally:  # Also after an error, since a caller may go on with its session.
        for each in rounds if scope.listeners and not scope.in_tool else ():
            for source, artifact in each.produced():
                source.emit(ArtifactProduced(artifact))


async def _usable_reply(
    asking: partial[ActiveStep[Response]], request: RathLLMChatRequest, output: Output | None
) -> Response:
    """Ask for a reply. An invalid answer goes back to the model, and only its usage is kept."""
    mistakes: list[OutputError] = []

    def validate(response: Response, step: ActiveStep[Response]) -> None:
        require_whole(response.primary_choice)
        if output is None or (message := response.primary_choice.message).tool_calls:
            return
        try:
            parse_answer(output.kind, message.content or "")
        except OutputError as error:
            if len(mistakes) == OUTPUT_RETRIES:
                raise
            mistakes.append(error)
            step.detail["invalid"] = str(error)
            if step.shown:
                step.scope.emit(Retrying(len(mistakes), error))

    if output is not None:
        request = attrs.evolve(request, output_schema=output.schema)
    response, asked = await asking(request, validate=validate), 1
    while len(mistakes) == asked:
        mend = RathLLMMessage(
            "user", f"{mistakes[-1]}\nAnswer again, with only the corrected JSON."
        )
        messages = (*request.messages, response.primary_choice.message, mend)
        request, wasted = attrs.evolve(request, messages=messages), response.usage
        response, asked = await asking(request, validate=validate), asked + 1
        response = attrs.evolve(response, usage=wasted + response.usage)
    return response


async def _enabled(tools: Sequence[Tool], context: Context[Any]) -> dict[str, Tool]:
    verdicts = {id(None): True}  # Tools may share a predicate, as those of an MCP server do.
    for tool in tools:
        if tool.enabled is not None and id(tool.enabled) not in verdicts:
            verdicts[id(tool.enabled)] = await call_user_function(tool.enabled, context)
    return {tool.name: tool for tool in tools if verdicts[id(tool.enabled)]}


def _with_unique_ids(response: Response, *, used: set[str], place: object, keep: bool) -> Response:
    """Keep the server's ids where they are new. Branches cannot see each other's, so keep none."""
    choice, unique, seen = response.primary_choice, [], set[str]()
    for at, call in enumerate(choice.message.tool_calls):
        if not (keep and call.id) or call.id in used or call.id in seen:
            call = attrs.evolve(call, id=made_call_id(place, at))
        seen.add(call.id)
        unique.append(call)
    if tuple(unique) == choice.message.tool_calls:
        return response
    choice = attrs.evolve(choice, message=attrs.evolve(choice.message, tool_calls=unique))
    return attrs.evolve(response, primary_choice=choice)


def _check_tool_choice(provider: Provider, tools: Sequence[Tool]) -> None:
    choice, names = provider.tool_choice, [tool.name for tool in tools]
    if names and isinstance(choice, str) and choice not in ("auto", "none", "required", *names):
        raise ConfigError(
            f"tool_choice is {choice!r}. Use auto, none, required, or one of: {', '.join(names)}."
        )


def checked_rounds(max_tool_rounds: int) -> int:
    if not isinstance(max_tool_rounds, int) or max_tool_rounds < 0:
        raise ConfigError(f"max_tool_rounds must be 0 or more, not {max_tool_rounds!r}.")
    return max_tool_rounds
