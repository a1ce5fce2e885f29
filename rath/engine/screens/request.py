"""The screens of one model request."""

from __future__ import annotations

from collections.abc import AsyncGenerator, AsyncIterator, Sequence
from typing import Any

import attrs

from rath.engine.middleware import Layer, off_the_record, wrapping
from rath.engine.request import as_response
from rath.engine.scope import Scope, active_scope
from rath.engine.screens.input import screened_parts
from rath.engine.screens.private import PrivateScope, charge, checked, halt, switched_to
from rath.engine.step import ActiveStep
from rath.errors import ConfigError, IncompleteError
from rath.events import Event
from rath.llm.client import Item, closing, priced
from rath.llm.messages import ChatClient, RathLLMChatRequest, RathLLMChatResponse, RathLLMMessage
from rath.llm.parts import Text
from rath.llm.usage import Usage, total_usage
from rath.session.session import Session


class RequestScreens:
    """Applies the screens between the client and the rest of one step.

    Attributes:
        inputs: The input screens that did not see the session when their workflow began, such as
            those of an agent inside a run. They apply to what each request sends.
    """

    def __init__(
        self, layers: Sequence[Layer], scope: Scope, request: RathLLMChatRequest, session: Session
    ) -> None:
        inputs = wrapping(layers, "screen_input")
        self.inputs = [layer for layer in inputs if not _has_seen_the_input(layer, scope)]
        self._replies = wrapping(layers, "screen_reply")
        self._request, self._session = request, session
        self._private_scopes: list[PrivateScope] = []
        self._blocked: list[Usage] = []

    def _private(self, step: ActiveStep[Any]) -> PrivateScope:
        self._private_scopes.append(PrivateScope(step.scope, self._session))
        return self._private_scopes[-1]

    async def request(
        self, step: ActiveStep[Any], request: RathLLMChatRequest
    ) -> RathLLMChatRequest:
        """The request with the user's messages screened."""
        if not self.inputs:
            return request
        private, messages, own = self._private(step), list(request.messages), self._own_messages()
        for layer in self.inputs:
            try:
                for at, message in enumerate(messages):
                    if message.role == "user" and message not in own:
                        messages[at] = await _screened_message(layer, private, message)
            except BaseException as error:
                halt(layer, step, error)
                raise
        return attrs.evolve(request, messages=messages)

    def _own_messages(self) -> list[RathLLMMessage]:
        """The user-role messages that rath added, such as a menu, which a judge might reject."""
        said = {chunk.text for chunk in self._session.chunk_table if chunk.kind == "user"}
        later = [message for message in self._request.messages if message.role == "user"][1:]
        return [message for message in later if message.content not in said]

    def client(self, step: ActiveStep[Any], client: ChatClient) -> ChatClient:
        """The client behind the reply screens."""
        return _Screened(self, step, client) if self._replies else client

    async def screen_replacement(
        self, step: ActiveStep[Any], response: RathLLMChatResponse
    ) -> RathLLMChatResponse:
        """Screen a reply that middleware has made or changed."""

        async def alone() -> AsyncIterator[Item]:
            yield response

        items = [item async for item in self._through(step, self._request, alone())]
        return [item for item in items if isinstance(item, RathLLMChatResponse)][-1]

    async def stream(
        self, step: ActiveStep[Any], client: ChatClient, request: RathLLMChatRequest
    ) -> AsyncGenerator[Item, None]:
        """Screen the client's stream. The reported usage stays the client's."""
        paid: Usage | None = None
        scope, private = active_scope.get(), off_the_record.get()

        async def source() -> AsyncIterator[Item]:
            nonlocal paid
            async with closing(client.stream(request)) as items:
                while True:
                    with switched_to(scope, private=private):
                        item = await anext(items, None)
                    if item is None:
                        break
                    if not isinstance(item, Event):
                        item = priced(as_response(item), request.provider)
                        paid = item.usage
                    yield item
            if paid is None:
                raise IncompleteError("cut")

        try:
            async with closing(self._through(step, request, source())) as items:
                async for item in items:
                    if isinstance(item, RathLLMChatResponse) and paid is not None:
                        item = attrs.evolve(item, usage=paid)
                    yield item
        except BaseException:
            self._blocked += [] if paid is None else [paid]
            raise

    def _through(
        self, step: ActiveStep[Any], request: RathLLMChatRequest, items: AsyncIterator[Item]
    ) -> AsyncIterator[Item]:
        for layer in reversed(self._replies):
            items = _one_screen(layer, self._private(step), step, request, items)
        return items

    async def charge(self, step: ActiveStep[Any], passed: Sequence[Usage]) -> None:
        """Count the screens' own requests, and a reply that was paid for and then blocked."""
        if self._blocked:
            step.usage = total_usage([*passed, *self._blocked])
        await charge(
            step, [made for place in self._private_scopes for made in place.take_requests()]
        )


@attrs.frozen
class _Screened:
    screens: RequestScreens
    step: ActiveStep[Any]
    client: ChatClient

    def stream(self, request: RathLLMChatRequest) -> AsyncIterator[Item]:
        return self.screens.stream(self.step, self.client, request)


def _has_seen_the_input(layer: Layer, scope: Scope) -> bool:
    """Whether this screen checked the input. A summary wraps the same middleware in a new layer."""
    owners, outer = [layer.owner], scope.parent
    while outer and outer.id == scope.id:
        owners.append(outer.branch)
        outer = outer.parent
    return any(s.middleware is layer.middleware and s.owner in owners for s in scope.screens)


async def _screened_message(
    layer: Layer, private: PrivateScope, message: RathLLMMessage
) -> RathLLMMessage:
    given = message.parts or (Text(message.content or ""),)
    if (parts := await screened_parts([layer], private, given, remember=True)) == given:
        return message
    texts = [part.text for part in parts if isinstance(part, Text)]
    attached = parts if len(texts) < len(parts) else ()
    return attrs.evolve(message, content="\n\n".join(texts), parts=attached)


async def _one_screen(
    layer: Layer,
    private: PrivateScope,
    step: ActiveStep[Any],
    request: RathLLMChatRequest,
    source: AsyncIterator[Item],
) -> AsyncIterator[Item]:
    """Apply one screen. If its source has failed, an error is the source's and not the screen's."""
    source_failed = answered = False

    async def watched() -> AsyncIterator[Item]:
        nonlocal source_failed
        try:
            async for item in source:
                yield item
        except Exception:
            source_failed = True
            raise

    async with closing(source), closing(watched()) as given:
        try:
            made = layer.middleware.screen_reply(request, private.context, given)
            checked(made, AsyncIterator, layer, "screen_reply", "an async generator")
            async with closing(made) as items:
                while True:
                    with private.entered():
                        item = await anext(items, None)
                    if item is None:
                        break
                    checked(item, Item, layer, "screen_reply", "events and a response")
                    answered = answered or isinstance(item, RathLLMChatResponse)
                    yield item
            if answered:
                return
            raise ConfigError(f"{type(layer.middleware).__name__}.screen_reply gave no response.")
        except BaseException as error:
            failure = private.own_error(error)
    if not source_failed:
        halt(layer, step, failure)
    raise failure
