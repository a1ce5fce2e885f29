"""One model request, as a step."""

from __future__ import annotations

import itertools
import json
from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache, partial
from typing import TYPE_CHECKING, Any

import attrs

from rath.engine.middleware import Layer, through, wrapping
from rath.engine.real_calls import RealCalls, recall_screening, recorded_calls
from rath.engine.scope import Scope, current_scope, override_provider
from rath.engine.step import ActiveStep, Saved, Work, step
from rath.errors import ConfigError, IncompleteError, ProviderError, RunError, describe
from rath.events import Event, ReasoningDelta, Retrying, TextDelta
from rath.journal import keys
from rath.journal.entry import Entry, StepInput
from rath.llm.client import client_for, closing, priced
from rath.llm.messages import (
    ChatClient,
    RathLLMChatRequest,
    RathLLMChatResponse,
    RathLLMChoice,
    RathLLMMessage,
    ToolSpec,
)
from rath.llm.parts import Text
from rath.llm.provider import Provider, ToolChoice, as_provider, choose_provider, layered
from rath.llm.usage import NO_USAGE, UNKNOWN_USAGE, total_usage
from rath.session.chunk import Chunk, as_message, part_from_json, part_to_json, reply_chunk
from rath.session.session import Session

if TYPE_CHECKING:
    from rath.engine.screens.request import RequestScreens

Response = RathLLMChatResponse
Validator = Callable[[Response, ActiveStep[Response]], object]
_CLIENT_SETTINGS = ("model", "base_url", "api", "client", "fallback", "max_retries")


@attrs.frozen
class Model:
    """The settings for some requests, and the client that serves them."""

    provider: Provider
    client: ChatClient


def resolve_model(own: Provider | str | None, session: Session) -> Model:
    """Resolve the model for this session, given the workflow's own provider."""
    scope = current_scope()
    provider = choose_provider(
        *(line := scope.providers(as_provider(own), session)), path=scope.path
    )
    if scope.branch.run.journal:
        named = layered(*line[1:])  # Ignore the override, since a replay is itself an override.
        scope.model = named.model if named and named.client is None else None
    return Model(provider, client_for(provider))


def build_request(
    messages: Iterable[RathLLMMessage],
    tools: Iterable[ToolSpec],
    provider: Provider,
    default_tool_choice: ToolChoice | None,
) -> RathLLMChatRequest:
    choice = provider.tool_choice or default_tool_choice
    return RathLLMChatRequest(tuple(messages), tuple(tools) or None, choice, provider)


def input_of(session: Session, prompt: Chunk | None = None, model: str | None = None) -> StepInput:
    """A step's input, when that is a session."""
    return StepInput(session.id, next(reversed(session.chunk_table), None), prompt, model)


def ask(
    client: ChatClient,
    request: RathLLMChatRequest,
    scope: Scope,
    *,
    session: Session | None = None,
    key: Session | None = None,
    middleware: Sequence[Layer] | None = None,
    emit_deltas: bool = True,
    prepare: Callable[[Response], Response] | None = None,
    validate: Validator | None = None,
    menu: str = "",
) -> ActiveStep[Response]:
    """Make one request, as a step of the run.

    Args:
        session: The conversation so far, if that is more than the workflow's input.
        key: The session that identifies the request in a journal. By default, the workflow's input.
        middleware: Used instead of the run's middleware.
        emit_deltas: With `False`, text is not streamed to listeners.
        prepare: Changes the response before it is recorded.
        validate: Raises if the response is unusable.
        menu: A router's menu, which a replay compares as part of the prompt.
    """
    layers = scope.middleware if middleware is None else middleware
    work = _Request(client, request, session or scope.input, layers, emit_deltas, prepare, validate)
    if layers and (wrapping(layers, "screen_input") or wrapping(layers, "screen_reply")):
        from rath.engine.screens.request import RequestScreens  # Most runs have none.

        work.screens = RequestScreens(layers, scope, request, work.session)

    def input() -> StepInput:
        given = input_of(key or scope.input, _prompt(request, menu), scope.model)
        return attrs.evolve(given, last=None) if work.screens and work.screens.inputs else given

    return step("request", "/".join(scope.path), input, work, scope)


@attrs.define
class _Reply(Work[Response]):
    """A response, as a journal keeps it."""

    author: str = attrs.field(init=False, default="")

    def encode(self, result: Response) -> Saved:
        value: dict[str, Any] = {"refusal": result.primary_choice.message.refusal}
        value |= {"notes": list(map(part_to_json, result.notes))} if result.notes else {}
        return value, reply_chunk(result, self.author)

    def decode(self, entry: Entry, step: ActiveStep[Response]) -> Response:
        chunk = entry.chunks[0]
        message = as_message(chunk)
        assert message is not None
        message = attrs.evolve(message, name=None, refusal=entry.data["value"]["refusal"])
        choice = RathLLMChoice(message, chunk.finish_reason or "stop")
        notes = tuple(map(part_from_json, entry.data["value"].get("notes", ())))
        usage = chunk.usage or UNKNOWN_USAGE
        return Response(choice, usage, id=chunk.response_id, model=chunk.model, notes=notes)


@attrs.define
class _RealRequest(_Reply):
    send: Callable[[ActiveStep[Response]], Any]

    async def run(self, step: ActiveStep[Response]) -> Response:
        self.author = step.outer.author
        response: Response = await self.send(step)
        step.usage = response.usage
        return response


@attrs.define
class _Request(_Reply):
    """The work of one request: middleware, and then the client.

    Attributes:
        replies: The responses that the client actually returned.
        streamed: The text sent to listeners since the last `Retrying` event, which discards earlier
            text.
        is_streaming: Whether a real call is streaming to the listeners now.
        streamed_reply: The whole text of the reply that was streamed.
        screens: The screens between the client and everything else.
    """

    client: ChatClient
    request: RathLLMChatRequest
    session: Session
    layers: Sequence[Layer]
    emit_deltas: bool
    prepare: Callable[[Response], Response] | None
    validator: Validator | None
    replies: list[Response] = attrs.field(init=False, factory=list)
    streamed: list[str] = attrs.field(init=False, factory=list)
    is_streaming: bool = attrs.field(init=False, default=False)
    streamed_reply: str | None = attrs.field(init=False, default=None)
    screens: RequestScreens | None = attrs.field(init=False, default=None)

    def encode(self, result: Response) -> Saved:
        """Mark a request without deltas as quiet, so a stream from the journal omits its text."""
        value, reply = _Reply.encode(self, result)
        return (value if self.emit_deltas else value | {"quiet": True}), reply

    async def run(self, step: ActiveStep[Response]) -> Response:
        self.author, step.title = step.outer.author, self.request.provider.model or ""
        layers = wrapping(self.layers, "model") if self.layers and not step.is_rehearsal else []
        try:
            if layers or (step.journal and not step.is_rehearsal and recorded_calls(step)):
                response = await self._with_middleware(step, layers)
            else:
                response = await self._send(step, self.request, self.emit_deltas, step)
        finally:
            if step.journal:
                recall_screening(step)
            if self.screens:
                await self.screens.charge(step, [reply.usage for reply in self.replies])
        step.usage = total_usage(reply.usage for reply in self.replies)
        # The session must record all that was spent.
        if step.scope.steps or response.usage is not step.usage:
            response = attrs.evolve(response, usage=total_usage([step.usage, step.inner_usage]))
        step.title, step.error = response.model or step.title, None
        step.detail |= {"finish_reason": response.primary_choice.finish_reason}
        step.detail |= {"response_id": response.id}
        await step.begin()
        if self.emit_deltas:
            self._complete_the_stream(step, response)
        return self.prepare(response) if self.prepare else response

    async def _with_middleware(self, step: ActiveStep[Response], layers: list[Layer]) -> Response:
        await step.begin()
        calls = step.calls = RealCalls(
            step, 1 if layers else keys.real_call_number(recorded_calls(step)[-1].key)
        )
        step.detail["requests"] = 0

        async def last(request: RathLLMChatRequest, *, stream: bool) -> Response:
            send = partial(self._send, step, request, self.emit_deltas and stream)
            call = calls.add(step, lambda: StepInput(step.input.hash), _RealRequest(send))
            try:
                response = await call
            except Exception as error:
                step.error = describe(error)
                raise
            finally:
                step.detail["requests"] += call.entry is not None
            if call.entry:
                self.replies.append(response)
            step.usage = total_usage(reply.usage for reply in self.replies)
            return response

        async def screen(response: Response) -> Response:
            said = response.primary_choice.message
            if any(said == known.primary_choice.message for known in (*self.replies, *screened)):
                return response
            if said.receipt:  # It may quote the text that was replaced.
                said = attrs.evolve(said, receipt=None)
                choice = attrs.evolve(response.primary_choice, message=said)
                response = attrs.evolve(response, primary_choice=choice)
            if self.screens:
                screened.append(response := await self.screens.screen_replacement(step, response))
            return response

        context, screened = step.scope.context(self.session), list[Response]()
        response: Response = await through(
            layers, "model", step, context, _checked, last, self.request, screen=screen
        )
        return response

    async def _send(
        self,
        step: ActiveStep[Response],
        request: RathLLMChatRequest,
        emit_deltas: bool,
        call: ActiveStep[Response],
    ) -> Response:
        """One real request, through rath's own middleware."""
        client, own = self.client, self.request.provider
        if request.provider is not own:
            provider = choose_provider(override_provider.get(), as_provider(request.provider), own)
            request = attrs.evolve(request, provider=provider)
            if any(getattr(provider, name) != getattr(own, name) for name in _CLIENT_SETTINGS):
                client = client_for(provider)
        if self.screens:
            step.detail.setdefault("requests", 0)  # A budget or a screen may yet refuse it.
            await call.begin()
            request = await self.screens.request(call, request)
            client = self.screens.client(call, client)

        async def last(request: RathLLMChatRequest, *, stream: bool = True) -> Response:
            await call.begin()
            if "requests" in step.detail:
                step.detail["requests"] += 1
            # Of several concurrent calls, only the first streams.
            if streams := emit_deltas and not self.is_streaming:
                self._discard_streamed_text(step, step.error)
                self.is_streaming = True
            try:
                response = await self._stream(step, client, request, streams)
            finally:
                self.is_streaming = self.is_streaming and not streams
            if streams:  # A screen's deltas need not add up to the reply that it gives.
                text = response.primary_choice.message.content
                self.streamed_reply = "".join(self.streamed) if self.screens else text
            # A user's executor may have delegated to rath's own, which has already counted the
            # usage.
            return attrs.evolve(response, usage=NO_USAGE) if call.scope.steps else response

        if layers := step.scope.innermost:
            context = step.scope.context(self.session)
            response: Response = await through(
                layers, "model", call, context, _checked, last, request
            )
        else:
            response = await last(request)
        self.replies.append(response)
        return response

    async def _stream(
        self,
        step: ActiveStep[Response],
        client: ChatClient,
        request: RathLLMChatRequest,
        emit_deltas: bool,
    ) -> Response:
        response, scope = None, step.scope
        emit_deltas = emit_deltas and bool(scope.listeners)
        async with closing(client.stream(request)) as items:
            async for item in items:
                if type(item) is TextDelta:
                    if emit_deltas:
                        self.streamed.append(item.text)
                        scope.emit(item)
                elif not isinstance(item, Event):
                    response = item
                elif emit_deltas or type(item) is not ReasoningDelta:
                    if type(item) is Retrying:
                        step.retries, step.error = step.retries + 1, describe(item.error)
                        self.streamed = [] if emit_deltas else self.streamed
                        if not emit_deltas and isinstance(cut := item.error, IncompleteError):
                            item = Retrying(item.attempt, IncompleteError(cut.reason))
                    scope.emit(item)
        if response is None:
            raise IncompleteError("cut")
        return priced(as_response(response), request.provider)

    def _discard_streamed_text(self, step: ActiveStep[Response], why: str | None) -> None:
        if self.streamed:
            self.streamed.clear()
            error = RunError(why or "Middleware replaced the reply.")
            step.scope.emit(Retrying(max(step.retries, 1), error))

    def _complete_the_stream(self, step: ActiveStep[Response], response: Response) -> None:
        """Send any text that listeners lack, as with a cache or a client that does not stream."""
        if (text := response.primary_choice.message.content) != self.streamed_reply:
            self._discard_streamed_text(step, None)
        if text and not self.streamed:
            step.scope.emit(TextDelta(text))

    def validate(self, result: Response, step: ActiveStep[Response]) -> None:
        if self.validator:
            self.validator(result, step)

    def report(self, result: Response, step: ActiveStep[Response]) -> None:
        if step.entry and self.emit_deltas:
            self._complete_the_stream(step, result)


def as_response(reply: Any) -> Response:
    """Check what a user's client or executor gave."""
    if isinstance(reply, Response):
        return reply
    try:
        said, finish = reply.primary_choice.message, reply.primary_choice.finish_reason
        message = RathLLMMessage("assistant", said.content, said.tool_calls)
    except AttributeError:
        raise ConfigError(
            f"A client or executor gave a {type(reply).__name__}, not a RathLLMChatResponse."
        ) from None
    return Response(RathLLMChoice(message, finish), UNKNOWN_USAGE)


def _checked(returned: object, middleware: str) -> Response:
    if not isinstance(returned, Response):
        raise ConfigError(
            f"{middleware} must return a RathLLMChatResponse, not a {type(returned).__name__}. "
            "For an answer of your own, return RathLLMChatResponse.from_text(text)."
        )
    return returned


def require_whole(choice: RathLLMChoice) -> None:
    """Raise unless the model finished its reply normally."""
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


def _prompt(request: RathLLMChatRequest, menu: str) -> Chunk:
    """The instructions, the tools and a router's menu, as lines that can be compared."""
    leading = itertools.takewhile(lambda message: message.role == "system", request.messages)
    texts = [message.content or "" for message in leading]
    for tool in request.tools or ():
        if "prompt" not in tool._encoded:
            schema = json.dumps(tool.schema, indent=1, sort_keys=True, ensure_ascii=False)
            tool._encoded["prompt"] = f"tool {tool.name}: {tool.description}\n{schema}"
        texts.append(tool._encoded["prompt"])
    return _prompt_chunk(*texts, menu)


@lru_cache(32)  # An agent's prompt is the same in each round, and is hashed when it is made.
def _prompt_chunk(*texts: str) -> Chunk:
    return Chunk("system", [Text(text) for text in texts if text])
