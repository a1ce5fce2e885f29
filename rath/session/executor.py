"""The seam through which the loop and the router reach a model."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any, Protocol

import attrs

from rath._base.jsonvalue import digest
from rath._base.threads import block, call_user_function
from rath.errors import ConfigError, IncompleteError
from rath.events import Event, ReasoningDelta, Retrying, TextDelta
from rath.llm.client import client_for, closing, priced
from rath.llm.messages import RathLLMChatRequest, RathLLMChatResponse, RathLLMChoice, RathLLMMessage
from rath.llm.provider import Provider, as_provider, can_answer, choose_provider, layered
from rath.llm.usage import UNKNOWN_USAGE
from rath.session.request_record import prompt_of, recorded_response, saved_response
from rath.session.scope import Listener, Scope, current_scope
from rath.session.session import Session
from rath.session.steps import Asked, Doing, about
from rath.session.telemetry import request_span

_DESTINATION = ("model", "base_url", "api_key", "api", "client", "headers", "fallback", "price")


class SessionLoopExecutor(Protocol):
    """Anything that can answer a request."""

    def complete(self, request: RathLLMChatRequest) -> RathLLMChatResponse:
        """Block until the reply is whole, and return it, whatever its finish reason."""
        ...


class _ClientExecutor:
    """A provider's client as an executor. It decides where a request goes, and the request how."""

    def __init__(self, provider: Provider, on_event: Listener | None) -> None:
        self.provider, self.on_event = provider, on_event
        self.client = client_for(provider)

    def complete(self, request: RathLLMChatRequest) -> RathLLMChatResponse:
        scope = current_scope()
        said = [(m.role, m.content or "") for m in request.messages if m.role != "system"]
        on = Session.from_user_message(digest(said)) if scope.branch.run.journal else None
        return block(lambda: ask(self, request, scope, heard=False, on=on))

    async def stream(
        self, request: RathLLMChatRequest, emit: Callable[[Event], None]
    ) -> RathLLMChatResponse:
        if (prefs := request.provider) is not self.provider:
            where = {name: getattr(self.provider, name) for name in _DESTINATION}
            moved = dataclasses.replace(prefs, **where) if can_answer(prefs) else prefs
            request = attrs.evolve(request, provider=layered(moved, self.provider) or prefs)
        response, spoke = None, False
        async with closing(self.client.stream(request)) as items:
            async for item in items:
                if isinstance(item, Event):
                    spoke = type(item) is TextDelta or (spoke and type(item) is not Retrying)
                    emit(item)
                else:
                    response = item
        if response is None:
            raise IncompleteError("cut")
        return priced(_whole(response, None if spoke else emit), request.provider)


def resolve_executor(
    *,
    agent_provider: Provider | str | None,
    executor: SessionLoopExecutor | None,
    on_event: Listener | None,
) -> SessionLoopExecutor:
    """`executor` if there is one, or else a view of the provider's client.

    That view sends its deltas and retries to `on_event`. It takes the model and the server from
    its provider, and the sampling settings from each request.

    Raises:
        ConfigError: There is no provider, or `executor` has no `complete` method.
    """
    if executor is None:
        line = current_scope().providers(as_provider(agent_provider), Session())
        return _ClientExecutor(choose_provider(*line), on_event)
    if not callable(getattr(executor, "complete", None)):
        raise ConfigError(
            f"An executor needs complete(request); {type(executor).__name__} lacks it."
        )
    return executor


def reach(
    own: Provider | str | None, session: Session, executor: SessionLoopExecutor | None
) -> tuple[Provider, SessionLoopExecutor]:
    """The settings and the executor for a session. A given executor needs no provider."""
    line = current_scope().providers(as_provider(own), session)
    if executor is None:
        provider = choose_provider(*line)
        return provider, _ClientExecutor(provider, None)
    last = executor.provider if isinstance(executor, _ClientExecutor) else Provider()
    checked = resolve_executor(agent_provider=None, executor=executor, on_event=None)
    return layered(*line, last) or last, checked


async def ask(
    executor: SessionLoopExecutor,
    request: RathLLMChatRequest,
    scope: Scope,
    *,
    heard: bool = True,
    on: Session | None = None,
    menu: str = "",
) -> RathLLMChatResponse:
    """Make one request, as a step of the run. Unless `heard`, the run gets no deltas.

    A journal knows the request by the session that it is `on`, by default the workflow's input.
    """
    own = executor.on_event if isinstance(executor, _ClientExecutor) else None

    def filtered(event: Event) -> None:
        passed = heard or not isinstance(event, TextDelta | ReasoningDelta)
        if passed:
            scope.emit(event)
        if own and not (passed and own in scope.listeners):
            own(scope.marked(event))

    def asked() -> Asked:
        return about(on or scope.input)._replace(prompt=prompt_of(request, menu))

    emit = scope.emit if heard and own is None else filtered
    doing = Doing(scope, "request", "/".join(scope.path), asked)
    if scope.meters and not doing.entry:  # A replay too must meet the limit that its record met.
        with doing.scope:
            for meter in reversed(scope.meters):  # What an inner refuses, no outer one counts.
                meter.admit(request.provider, doing.scope.branch)
    if entry := doing.recorded():
        return _whole(recorded_response(entry), emit if doing.shown else None)
    model = request.provider.model or ""
    with doing.scope:
        try:
            with request_span(request) as span:
                if isinstance(executor, _ClientExecutor):
                    response = await executor.stream(request, emit)
                else:
                    reply = await call_user_function(executor.complete, request)
                    response = priced(_whole(reply, emit), request.provider)
                span.answered(response)
        except BaseException as error:
            await doing.fail(model, error)
            raise
    if not (nested := doing.inner_usage):  # A user's executor may have asked through rath's own.
        for meter in scope.meters:
            meter.charge(response.usage)
    detail = {"finish_reason": response.primary_choice.finish_reason, "response_id": response.id}
    step = doing.trace(response.model or model, None if nested else response.usage, None, **detail)
    await doing.save(step, lambda: saved_response(response, scope.author))
    return response


def _whole(reply: Any, emit: Callable[[Event], None] | None) -> RathLLMChatResponse:
    """Check what a user's client or executor gave, and send text that was not streamed."""
    if not isinstance(reply, RathLLMChatResponse):
        try:
            said, finish = reply.primary_choice.message, reply.primary_choice.finish_reason
            message = RathLLMMessage("assistant", said.content, said.tool_calls)
        except AttributeError:
            raise ConfigError(
                f"A client or executor gave a {type(reply).__name__}, not a RathLLMChatResponse."
            ) from None
        reply = RathLLMChatResponse(RathLLMChoice(message, finish), UNKNOWN_USAGE)
    response: RathLLMChatResponse = reply
    if emit and (text := response.primary_choice.message.content):
        emit(TextDelta(text))
    return response
