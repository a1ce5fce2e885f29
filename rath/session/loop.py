"""The loop: ask the model, run its calls, and repeat until a reply has none."""

import dataclasses
import inspect
from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

import attrs

from rath._base.threads import block
from rath.errors import ConfigError, LimitError
from rath.events import ArtifactProduced
from rath.llm.history import made_call_id
from rath.llm.parts import Artifact, ToolCall
from rath.llm.provider import Provider
from rath.session.calls import Round
from rath.session.chat_request_build import provider_into_chat_request
from rath.session.chunk import Chunk, as_message, chunk_table_to_messages, reply_chunk
from rath.session.executor import SessionLoopExecutor as SessionLoopExecutor
from rath.session.executor import reach
from rath.session.executor import resolve_executor as resolve_executor
from rath.session.replies import Output, usable_reply
from rath.session.running import run_scoped
from rath.session.scope import Listener, current_scope, hold
from rath.session.session import Session, as_agent_session, as_session, continued
from rath.session.telemetry import workflow_span
from rath.tools.collect import Collected, collect_tools, expand_tools
from rath.tools.context import Context
from rath.tools.tool import Tool


async def run_loop(
    session: Session,
    *,
    instructions: Session,
    provider: Provider | str | None,
    tools: Sequence[Collected],
    executor: SessionLoopExecutor | None,
    max_tool_rounds: int,
    output: Output | None = None,
) -> Session:
    """The loop, in the current scope. Any error that ends it holds the session so far."""
    scope = current_scope()
    prefs, executor = reach(provider, session, executor)
    tools = await expand_tools(tools)
    _check_tool_choice(prefs, tools)
    messages = [*chunk_table_to_messages((await instructions).chunk_table)]
    messages += [output.instructions] if output else []
    messages += chunk_table_to_messages(session.chunk_table)
    used_ids = {call.id for message in messages for call in message.tool_calls}
    artifacts = session.artifacts
    added: list[Chunk] = []
    try:
        for rounds in range(max_tool_rounds + 1):
            offered = await _enabled(tools, Context(scope.deps, artifacts=artifacts))
            specs = [tool._spec for tool in offered.values()]
            request = provider_into_chat_request(messages, specs, prefs, default_tool_choice="auto")
            response = await usable_reply(executor, request, scope, output)

            place = (session.id, scope.path, rounds)
            calls = response.primary_choice.message.tool_calls
            calls = _with_unique_ids(calls, used_ids, place, keep=not scope.forked)
            added.append(reply_chunk(response, calls, scope.author))
            if not calls:
                break

            this_round = Round(scope, calls, offered, artifacts)
            try:
                if rounds == max_tool_rounds:
                    raise LimitError(
                        f"{scope.author!r} still calls tools after {rounds} rounds. "
                        "Raise max_tool_rounds, or run this error's session again."
                    )
                await this_round.run()
            finally:
                added += this_round.results()
            artifacts = this_round.artifacts
            messages += filter(None, map(as_message, added[-len(calls) - 1 :]))
            if prefs.tool_choice not in (None, "auto", "none"):  # Or it could never answer.
                prefs = dataclasses.replace(prefs, tool_choice=None)
    except BaseException as error:
        hold(error, session=continued(session, *added))
        raise
    finally:  # Also after an error, since a caller may go on with its session.
        for chunk in added if scope.listeners and not scope.in_tool else ():
            for artifact in chunk.parts_of(Artifact):
                scope.emit(ArtifactProduced(artifact))
    return continued(session, *added)


async def _enabled(tools: Sequence[Tool], context: Context[Any]) -> dict[str, Tool]:
    offered = {}
    for tool in tools:
        verdict: Any = tool.enabled is None or tool.enabled(context)
        if await verdict if inspect.iscoroutine(verdict) else verdict:
            offered[tool.name] = tool
    return offered


def _with_unique_ids(
    calls: Sequence[ToolCall], used: set[str], place: object, *, keep: bool
) -> tuple[ToolCall, ...]:
    """Keep the server's ids where they are new. Branches cannot see each other's, so keep none."""
    unique = []
    for at, call in enumerate(calls):
        if not (keep and call.id) or call.id in used:
            call = attrs.evolve(call, id=made_call_id(place, at))
        used.add(call.id)
        unique.append(call)
    return tuple(unique)


def _check_tool_choice(prefs: Provider, tools: Sequence[Tool]) -> None:
    choice, names = prefs.tool_choice, [tool.name for tool in tools]
    if names and isinstance(choice, str) and choice not in ("auto", "none", "required", *names):
        raise ConfigError(
            f"tool_choice is {choice!r}. Use auto, none, required, or one of: {', '.join(names)}."
        )


def checked_rounds(max_tool_rounds: int) -> int:
    if not isinstance(max_tool_rounds, int) or max_tool_rounds < 0:
        raise ConfigError(f"max_tool_rounds must be 0 or more, not {max_tool_rounds!r}.")
    return max_tool_rounds


async def arun_session_loop(
    user_session: Session,
    agent_session: Session,
    *,
    agent_provider: Provider | str | None = None,
    tools: Iterable[Any] = (),
    executor: SessionLoopExecutor | None = None,
    max_tool_rounds: int = 10,
    on_event: Listener | None = None,
    deps: Any = None,
) -> Session:
    """The async form of `run_session_loop`."""
    if inspect.iscoroutinefunction(on_event):
        raise ConfigError("on_event is not awaited, so it must be a plain function.")
    body = partial(
        run_loop,
        instructions=as_agent_session(agent_session),
        provider=agent_provider,
        tools=collect_tools(tools),
        executor=executor,
        max_tool_rounds=checked_rounds(max_tool_rounds),
    )
    with workflow_span("agent", agent=True):
        return await run_scoped(None, as_session(user_session), body, deps=deps, on_event=on_event)


def run_session_loop(
    user_session: Session,
    agent_session: Session,
    *,
    agent_provider: Provider | str | None = None,
    tools: Iterable[Any] = (),
    executor: SessionLoopExecutor | None = None,
    max_tool_rounds: int = 10,
    on_event: Listener | None = None,
    deps: Any = None,
) -> Session:
    """`user_session` with the model's replies and the tools' results, up to an answer.

    `agent_session` goes in front of each request, and stays out of the result. `on_event` gets
    every event, up to `Done` or `Failed`.

    Raises:
        LimitError: The model still calls tools after `max_tool_rounds` rounds.
        IncompleteError: A reply was cut short, filtered or refused.
        ProviderError: The server failed, also after the retries.
    """
    return block(
        lambda: arun_session_loop(
            user_session,
            agent_session,
            agent_provider=agent_provider,
            tools=tools,
            executor=executor,
            max_tool_rounds=max_tool_rounds,
            on_event=on_event,
            deps=deps,
        )
    )
