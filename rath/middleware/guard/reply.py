"""Checking a model's reply, and holding its deltas back until they have passed."""

from __future__ import annotations

import re
from collections.abc import AsyncIterator, Callable
from typing import Any

import attrs

from rath.engine.select import integers_in
from rath.errors import IncompleteError, ProviderError
from rath.events import Event, ReasoningDelta, Retrying, TextDelta
from rath.llm.messages import RathLLMChatRequest, RathLLMChatResponse, RathLLMChoice, RathLLMMessage
from rath.llm.parts import ToolCall
from rath.middleware.guard.checker import Checker, rebuilt_error, texts_in
from rath.middleware.guard.results import checked_event, passing_sources

_WHOLE = ("stop", "tool_calls")
_NO_INDEX = "(A guard withheld this reply, which named no single index.)"
_READABLE = re.compile(r"[\s@]|^[\d+.-]+$")  # Signatures, ids and encrypted content have neither.


class _HeldText:
    """One attempt's text or reasoning, and the part of it that has been released so far."""

    def __init__(self, feed: Callable[[str], str] | None) -> None:
        self._feed = feed
        self.written: list[str] = []
        self.shown: list[str] = []

    def add(self, piece: str) -> str:
        self.written.append(piece)
        self.shown.append(self._feed(piece) if self._feed else "")
        return self.shown[-1]

    def rest(self, whole: str) -> str:
        """The part of the checked text that has not been released yet."""
        shown = "".join(self.shown)
        return whole[len(shown) :] if whole.startswith(shown) else ""


class ReplyGuard:
    """Applies a guard's checks to the streamed reply of one request."""

    def __init__(
        self, request: RathLLMChatRequest, output: Checker, results: Checker, arguments: bool
    ) -> None:
        self._request, self._arguments = request, arguments
        self._output, self._results = output, results
        self._new_feed = getattr(output.check, "stream", None)
        self._begin()

    def _begin(self) -> None:
        # Structured output is checked as a whole, so none of it can be released early.
        self._text = self._delayed(streams=self._request.output_schema is None)
        self._reasoning = self._delayed(streams=True)

    def _delayed(self, *, streams: bool) -> _HeldText:
        streams = streams and not self._request.menu
        return _HeldText(self._new_feed() if self._new_feed and streams else None)

    async def stream(self, items: AsyncIterator[Any]) -> AsyncIterator[Any]:
        while True:
            try:
                item = await anext(items)
            except StopAsyncIteration:
                return
            except (IncompleteError, ProviderError) as error:
                failure = error
                break
            for passed in await self._passed(item):
                if passed and not (
                    isinstance(passed, TextDelta | ReasoningDelta) and not passed.text
                ):
                    yield passed
        raise await self._failure(failure, final=True)

    async def _passed(self, item: Any) -> list[Any]:
        """Check one item from the client, and return the items to pass on."""
        if isinstance(item, Event) and not isinstance(item, TextDelta | ReasoningDelta | Retrying):
            return [await checked_event(self._results, item)]
        if self._output.check is None:
            return [item if isinstance(item, Event) else await self._response(item)]
        if isinstance(item, ReasoningDelta):
            return [ReasoningDelta(self._reasoning.add(item.text))]
        if isinstance(item, TextDelta):
            return [await self._end_of_reasoning(), TextDelta(self._text.add(item.text))]
        if isinstance(item, Retrying):
            retrying = Retrying(item.attempt, await self._failure(item.error, final=False))
            self._begin()
            return [retrying]
        response = await self._response(item)
        choice, thought = response.primary_choice, None
        if self._reasoning.written and not self._new_feed:
            thought = ReasoningDelta(choice.message.reasoning or "")
        elif choice.finish_reason in _WHOLE:
            thought = await self._end_of_reasoning()
        return [thought, TextDelta(self._text.rest(response.text)), response]

    async def _end_of_reasoning(self) -> ReasoningDelta | None:
        """Release the rest of the streamed reasoning, which must come before the text."""
        if not (self._new_feed and self._reasoning.written) or self._request.menu:
            return None
        rest = self._reasoning.rest(await self._output.secondary("".join(self._reasoning.written)))
        self._reasoning = self._delayed(streams=True)
        return ReasoningDelta(rest)

    async def _failure(self, error: Exception, *, final: bool) -> Exception:
        """Check a client's error, which may contain or quote the text so far."""
        if self._output.check is None:
            return error
        if isinstance(error, IncompleteError):
            return IncompleteError(error.reason, "".join(self._text.shown))
        said = "\n".join([str(error), *getattr(error, "__notes__", ())])
        # Do not ask a judge about each retry, since its own server may be the one that is failing.
        new = await self._output.secondary(said) if final or self._new_feed else ""
        if new != said:
            status = f" with status {code}" if (code := getattr(error, "status", None)) else ""
            new = f"The request failed{status}. An output guard checked the message. {new}".strip()
        names = "status", "code", "request_id", "transient", "retry_after"
        return rebuilt_error(
            type(error), new, {name: getattr(error, name, None) for name in names}, ""
        )

    async def _response(self, response: RathLLMChatResponse) -> RathLLMChatResponse:
        choice = response.primary_choice
        said = choice.message
        if self._request.menu and self._output.check:  # Its log probabilities are never stored.
            message = await self._routing_reply(said)
            return attrs.evolve(response, primary_choice=attrs.evolve(choice, message=message))
        message = await self._message(said, whole=choice.finish_reason in _WHOLE)
        if message == said and await self._hides_nothing(said):
            return response
        # Drop the vendor's opaque data, which holds the original reply, in plain text or encrypted.
        message = attrs.evolve(message, opaque=(), receipt=None, parts=())
        return attrs.evolve(response, primary_choice=RathLLMChoice(message, choice.finish_reason))

    async def _routing_reply(self, said: RathLLMMessage) -> RathLLMMessage:
        """Reduce a routing reply to its index, which a check must not change."""
        found = set(integers_in(said.content or ""))
        valid = len(found) == 1 and -1 <= min(found) < len(self._request.menu)
        text = str(min(found)) if valid else _NO_INDEX if said.content or said.reasoning else None
        calls = [ToolCall(call.id, "withheld") for call in said.tool_calls]
        return RathLLMMessage("assistant", text, calls)

    async def _message(self, said: RathLLMMessage, *, whole: bool) -> RathLLMMessage:
        output, schema = self._output, self._request.output_schema
        sources = await passing_sources(
            output, await passing_sources(self._results, said.citations)
        )
        if output.check is None:
            return attrs.evolve(said, citations=sources)
        text, reasoning = said.content or "", said.reasoning or ""
        # A truncated reply may end in a partial value, which no check would recognise.
        if not whole and self._new_feed:
            text, reasoning = self._new_feed()(text), self._new_feed()(reasoning)
        else:
            text = await (output.text(text) if schema is None else output.json(text, schema))
            reasoning = await output.secondary(reasoning)
        refusal = said.refusal and (await output.secondary(said.refusal) or "(withheld)")
        return attrs.evolve(
            said,
            content=text if said.content else said.content,
            reasoning=(reasoning or None) if said.reasoning else said.reasoning,
            refusal=refusal,
            citations=sources,
            # The tool calls of a truncated reply never run.
            tool_calls=[await self._call(call) for call in said.tool_calls if whole],
        )

    async def _call(self, call: ToolCall) -> ToolCall:
        schemas = {tool.name: tool.schema for tool in self._request.tools or ()}
        if call.name not in schemas:  # A tool name that the model invented is output too.
            call = attrs.evolve(call, name=await self._output.secondary(call.name) or "withheld")
        if not self._arguments or call.arguments.strip() == "{}":
            return call
        arguments = await self._output.json(call.arguments, schemas.get(call.name, {}))
        return attrs.evolve(call, arguments=arguments)

    async def _hides_nothing(self, said: RathLLMMessage) -> bool:
        """Check what the vendor's data holds beyond the reply, such as a search's results."""
        known = [said.content or "", said.reasoning or "", *(c.arguments for c in said.tool_calls)]
        held = texts_in([dict(said.receipt or {}), *(each.data for each in said.opaque)])
        readable = (text for text in held if len(text) > 4 and _READABLE.search(text))
        more = "\n".join(text for text in readable if not any(text in each for each in known))
        return await self._output.secondary(more) == more == await self._results.secondary(more)
