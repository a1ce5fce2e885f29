"""`run_session_loop` and executors: the engine's loop, for code that composes its own agent."""

from __future__ import annotations

import dataclasses
import inspect
from collections.abc import AsyncIterator, Iterable
from contextlib import AbstractAsyncContextManager, nullcontext
from typing import Any, Protocol

import attrs

from rath._base.jsonvalue import digest
from rath._base.threads import block, call_user_function
from rath.engine.loop import checked_rounds, run_loop
from rath.engine.request import Model, as_response, ask, resolve_model
from rath.engine.run import run_scoped
from rath.engine.scope import Listener, Scope, current_scope
from rath.errors import ConfigError
from rath.events import Event, ReasoningDelta, Retrying, TextDelta
from rath.llm.client import Item, closing, priced
from rath.llm.messages import RathLLMChatRequest, RathLLMChatResponse
from rath.llm.provider import Provider, as_provider, can_answer, layered
from rath.middleware.spans import add_spans, workflow_span
from rath.session.session import Session, as_agent_session, as_session
from rath.tools.collect import collect_tools

_DESTINATION = ("model", "base_url", "api_key", "api", "client", "headers", "fallback", "price")


class SessionLoopExecutor(Protocol):
    """Anything that can answer a request."""

    def complete(self, request: RathLLMChatRequest) -> RathLLMChatResponse:
        """Block until the reply is complete, and return it whatever its finish reason."""
        ...


@attrs.frozen
class _ModelExecutor:
    """A provider's client as an executor.

    The provider chooses the model and the server, and each request brings its other settings.
    """

    model: Model
    on_event: Listener | None

    def complete(self, request: RathLLMChatRequest) -> RathLLMChatResponse:
        scope, client = traced_scope(), _ExecutorClient(self, emit_deltas=False)
        said = [(m.role, m.content or "") for m in request.messages if m.role != "system"]
        key = Session.from_user_message(digest(said)) if scope.branch.run.journal else None

        async def asked() -> RathLLMChatResponse:
            return await ask(client, request, scope, key=key, emit_deltas=False)

        return block(asked)

    def with_destination(self, request: RathLLMChatRequest) -> RathLLMChatRequest:
        """Point the request at this executor's model and server."""
        own, given = self.model.provider, request.provider
        if given is own:
            return request
        where = {name: getattr(own, name) for name in _DESTINATION}
        moved = dataclasses.replace(given, **where) if can_answer(given) else given
        return attrs.evolve(request, provider=layered(moved, own) or given)


@attrs.frozen
class _ExecutorClient:
    """Adapts an executor to the `ChatClient` interface that the engine uses.

    Attributes:
        emit_deltas: Whether the engine sends deltas to the run's listeners. If so, they are not
            sent again from here.
    """

    executor: SessionLoopExecutor
    emit_deltas: bool

    async def stream(self, request: RathLLMChatRequest) -> AsyncIterator[Item]:
        if not isinstance(executor := self.executor, _ModelExecutor):
            yield await call_user_function(executor.complete, request)
            return
        request, streamed_text = executor.with_destination(request), False
        async with closing(executor.model.client.stream(request)) as items:
            async for item in items:
                if isinstance(item, Event):
                    streamed_text = type(item) is TextDelta or (
                        streamed_text and type(item) is not Retrying
                    )
                    self._emit(executor.on_event, item)
                elif (
                    item := priced(as_response(item), request.provider)
                ).text and not streamed_text:
                    self._emit(executor.on_event, TextDelta(item.text))
                yield item

    def _emit(self, listener: Listener | None, event: Event) -> None:
        scope = current_scope()
        passed_on = self.emit_deltas or not isinstance(event, TextDelta | ReasoningDelta)
        if listener and not (passed_on and listener in scope.listeners):
            listener(scope.marked(event))


def resolve_executor(
    *,
    agent_provider: Provider | str | None,
    executor: SessionLoopExecutor | None,
    on_event: Listener | None,
) -> SessionLoopExecutor:
    """Return `executor`, or if that is `None`, an executor that uses the provider's client.

    The latter sends its deltas and retries to `on_event`. It takes the model and the server from
    its provider, and the sampling settings from each request.

    Raises:
        ConfigError: There is no provider, or `executor` has no `complete` method.
    """
    if executor is None:
        return _ModelExecutor(resolve_model(agent_provider, Session()), on_event)
    if not callable(getattr(executor, "complete", None)):
        raise ConfigError(
            f"An executor needs complete(request); {type(executor).__name__} lacks it."
        )
    return executor


def model_of(
    own: Provider | str | None,
    session: Session,
    executor: SessionLoopExecutor | None,
    *,
    emit_deltas: bool,
) -> Model:
    """Resolve the settings and the client for a session. An executor needs no provider."""
    if executor is None:
        return resolve_model(own, session)
    resolve_executor(agent_provider=None, executor=executor, on_event=None)
    last = executor.model.provider if isinstance(executor, _ModelExecutor) else Provider()
    provider = layered(*current_scope().providers(as_provider(own), session), last) or last
    return Model(provider, _ExecutorClient(executor, emit_deltas))


def traced_scope() -> Scope:
    """The current scope with tracing enabled, for a request that may be outside any run."""
    add_spans(scope := current_scope())
    return scope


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
    instructions, collected = as_agent_session(agent_session), collect_tools(tools)
    checked_rounds(max_tool_rounds)

    async def body(session: Session) -> Session:
        result, _ = await run_loop(
            session,
            instructions=instructions,
            model=model_of(agent_provider, session, executor, emit_deltas=True),
            tools=collected,
            max_tool_rounds=max_tool_rounds,
        )
        return result

    with workflow_span("agent", agent=True):
        return await run_scoped(
            None, as_session(user_session), body, deps=deps, on_event=on_event, set_up=_set_up
        )


def _set_up(scope: Scope) -> AbstractAsyncContextManager[object]:
    add_spans(scope)
    return nullcontext()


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
    """Run the tool loop until the model answers, and return the extended `user_session`.

    `agent_session` is sent at the start of each request, and is not part of the result. `on_event`
    receives every event, up to `Done` or `Failed`.

    Raises:
        LimitError: The model still calls tools after `max_tool_rounds` rounds.
        IncompleteError: A reply was cut short, filtered or refused.
        ProviderError: The request failed, even after any retries.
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
