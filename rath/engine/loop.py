"""The loop: ask the model, run its calls, and repeat until a reply has none."""

import dataclasses
from collections.abc import Sequence
from functools import partial
from typing import Any

import attrs

from rath._base.jsonvalue import dumps, freeze
from rath._base.schema import json_schema
from rath.engine.calls import CheckHandoff
from rath.engine.middleware import Layer, Middleware, with_layers
from rath.engine.request import Model, Response, ask, build_request, require_whole
from rath.engine.round import Round
from rath.engine.scope import attach_partial_result, current_scope
from rath.engine.step import ActiveStep
from rath.errors import ConfigError, LimitError, OutputError
from rath.events import ArtifactProduced, Retrying
from rath.llm.history import made_call_id, paired
from rath.llm.messages import RathLLMChatRequest, RathLLMMessage
from rath.llm.provider import Provider
from rath.session.chunk import Chunk, as_message, chunk_table_to_messages, reply_chunk
from rath.session.session import Session, continued, parse_answer
from rath.tools.collect import Collected, collect_tools, enabled_tools, expand_tools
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
    """An agent's structured output type.

    The instructions also state its schema, since not every server can enforce one.
    """

    def __init__(self, kind: Any) -> None:
        self.kind = kind
        self.schema = freeze(json_schema(kind))
        self.instructions = RathLLMMessage(
            "system",
            "Your final answer must be one JSON value that fits this schema, with no other text: "
            + dumps(self.schema),
        )


class _History:
    """The loop's state, which is a session, and that session's messages.

    The messages are extended along with the session, since rebuilding them in each round would make
    long histories slow.
    """

    def __init__(self, start: Session) -> None:
        self.start, self.session = start, continued(start)
        self.messages = [*chunk_table_to_messages(start.chunk_table)]

    def add(self, *chunks: Chunk) -> None:
        self.session = continued(self.start, *chunks, after=self.session)
        if chunks[0].kind == "note":  # A summary takes the place of earlier messages.
            self.messages = [*chunk_table_to_messages(self.session.chunk_table)]
        elif chunks[0].kind == "tool":  # A result is sent under the name that the model called.
            self.messages += paired([self.messages.pop(), *filter(None, map(as_message, chunks))])
        else:
            self.messages += filter(None, map(as_message, chunks))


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
    outermost: Middleware | None = None,
    check_handoff: CheckHandoff | None = None,
) -> tuple[Session, Handoff | None]:
    """Run the tool loop in the current scope. An error that ends it holds the session so far.

    The loop also ends after a round in which a tool returned a hand-off, and then returns that too.

    Args:
        middleware: The agent's own, which is inside the run's.
        outermost: Middleware that is outside the run's.
    """
    scope, history, provider = current_scope(), _History(session), model.provider
    layers = with_layers(scope.middleware, middleware, scope.branch) if middleware else None
    if outermost:
        layers = (Layer(outermost, scope.branch), *(layers or scope.middleware))
    if tools and (layers or scope.middleware):
        tools = _with_middleware_tools(tools, layers or scope.middleware)
    listed = [tool for tool in tools if isinstance(tool, Tool)]
    all_tools = listed if len(listed) == len(tools) else await expand_tools(tools)
    _check_tool_choice(provider, all_tools)
    offered = {tool.name: tool for tool in all_tools}
    is_conditional = any(tool.enabled is not None for tool in all_tools)
    prompt = chunk_table_to_messages((await instructions).chunk_table)
    prompt += (output.instructions,) if output else ()
    used_ids = {call.id for message in history.messages for call in message.tool_calls}
    artifacts, rounds = session.artifacts, list[Round]()
    partials = None
    if output and scope.listeners and not scope.in_tool:
        from rath.engine.partial_output import PartialOutputs

        scope.listeners += (partials := PartialOutputs(scope),)
    try:
        while True:
            if is_conditional:
                context = Context(scope.deps, artifacts=artifacts, path=scope.path)
                offered = await enabled_tools(all_tools, context)
            notes = dict.fromkeys(t._instructions for t in offered.values() if t._instructions)
            specs = (tool._spec for tool in offered.values())
            request, closing = build_request((*prompt, *notes), specs, provider, "auto"), []
            if offered and len(rounds) == max_tool_rounds:
                # The tools stay in the request, so that its prefix can still be read from a cache.
                request = attrs.evolve(request, tool_choice="none")
                closing = [ANSWER_NOW] if rounds else []
            place = (session.id, scope.path, len(rounds))
            ids = partial(_with_unique_ids, used=used_ids, place=place, keep=not scope.forked)
            asking = partial(ask, model.client, scope=scope, middleware=layers, prepare=ids)
            response = await _usable_reply(asking, request, history, closing, output)
            # An entry of release 0.1.0 has the server's ids, so a recorded reply needs this too.
            history.add(reply := reply_chunk(ids(response), scope.author))
            if not (calls := reply.tool_calls):
                if partials:
                    partials.finish(scope.path)
                return history.session, None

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
                history.add(*rounds[-1].results())
            if handoff := rounds[-1].handoff:
                return history.session, handoff
            used_ids |= {call.id for call in calls}
            artifacts = rounds[-1].artifacts
            # Force a tool only in the first round, or the model could never answer.
            if provider.tool_choice not in (None, "auto", "none"):
                provider = dataclasses.replace(provider, tool_choice=None)
    except BaseException as error:
        attach_partial_result(error, session=history.session)
        raise
    finally:  # Even after an error, since a caller may continue with the error's session.
        for each in rounds if scope.listeners and not scope.in_tool else ():
            for source, artifact in each.produced():
                source.emit(ArtifactProduced(artifact))


async def _usable_reply(
    asking: partial[ActiveStep[Response]],
    request: RathLLMChatRequest,
    history: _History,
    closing: list[RathLLMMessage],
    output: Output | None,
) -> Response:
    """Ask for a reply. An invalid answer goes back to the model, and only its usage is kept.

    Each request sends the request's own messages, then the history, and then `closing`.
    """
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

    schema, wasted = output.schema if output else None, None
    while True:
        messages, known = (*request.messages, *history.messages, *closing), len(mistakes)
        whole = attrs.evolve(request, messages=messages, output_schema=schema)
        response = await asking(whole, session=history.session, validate=validate)
        if response.notes:
            history.add(Chunk("note", response.notes, current_scope().author))
        if wasted:
            response = attrs.evolve(response, usage=wasted + response.usage)
        if len(mistakes) == known:
            return response
        mend = f"{mistakes[-1]}\nAnswer again, with only the corrected JSON."
        closing += response.primary_choice.message, RathLLMMessage("user", mend)
        wasted = response.usage


def _with_middleware_tools(
    tools: Sequence[Collected], layers: Sequence[Layer]
) -> Sequence[Collected]:
    """Add the middleware's tools. Among middleware of one class, only the innermost adds any."""
    added = {type(layer.middleware): layer.middleware.tools for layer in layers}
    if not any(added.values()):
        return tools
    return collect_tools([*tools, *(tool for some in added.values() for tool in some)])


def _with_unique_ids(response: Response, *, used: set[str], place: object, keep: bool) -> Response:
    """Make the call ids unique, and keep the server's where they are new.

    Parallel branches cannot see each other's ids, so they pass `keep=False` and replace them all.
    """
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
