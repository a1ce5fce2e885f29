"""A model that follows a script."""

import inspect
import json
import re
import threading
from collections import deque
from collections.abc import AsyncIterator, Callable, Sequence
from itertools import takewhile
from typing import Any

import attrs

from rath._base.jsonvalue import freeze
from rath.engine.scope import Scope, current_scope
from rath.errors import ConfigError
from rath.events import Event, TextDelta
from rath.llm.messages import RathLLMChatRequest, RathLLMChatResponse, RathLLMChoice, RathLLMMessage
from rath.llm.parts import ToolCall
from rath.llm.provider import Provider
from rath.llm.usage import Usage
from rath.session.notes import Route

_TEST_MISTAKE = re.compile(
    r'{"error":"(AssertionError\b|There is no tool named|.*\w: Extra inputs are not permitted)'
)


@attrs.frozen
class _Route:
    name: str | None


Reply = (
    str
    | _Route
    | ToolCall
    | Sequence[ToolCall]
    | RathLLMChatResponse
    | BaseException
    | type[BaseException]
    | Callable[[RathLLMChatRequest], Any]
)


def call(name: str, /, **arguments: object) -> ToolCall:
    """Make a reply for `scripted` that calls the named tool."""
    if not isinstance(name, str):
        raise ConfigError(f"call takes the tool's name as a string, not a {type(name).__name__}.")
    return ToolCall("", name, json.dumps(freeze(arguments), ensure_ascii=False))


def route(name: str | None, /) -> Reply:
    """Make a reply for `scripted` in which a router picks the named workflow, or none for `None`.

    If the router's classifier picks that workflow without calling the model, this reply is skipped.
    """
    if not isinstance(name, str | None):
        raise ConfigError(f"route takes the workflow's name, not a {type(name).__name__}.")
    return _Route(name)


def scripted(*replies: Reply) -> Provider:
    """Make a provider that returns these replies in order. Its `client` is a `Script`.

    Each reply is a string, a `route(...)`, a `call(...)`, a list of calls, a whole
    `RathLLMChatResponse`, or an exception to raise. It can also be a function that takes the
    request and returns any of those except a route.

    Usage counts each word as one token. Requests are never retried. A request that arrives after
    the last reply raises `ConfigError`.
    """
    return Provider("scripted", client=Script(replies), max_retries=0)


class Script:
    """The client of a `scripted` provider.

    Attributes:
        requests: The requests received so far, in order.
    """

    def __init__(self, replies: Sequence[Reply]) -> None:
        self.requests: list[RathLLMChatRequest] = []
        self._replies, self._left = replies, deque(replies)
        self._lock = threading.Lock()

    def assert_done(self) -> None:
        """Fail the test unless the run went as it was scripted.

        Raises:
            AssertionError: Some replies were not used, a call named a tool that does not exist, or
                an `assert` failed inside a tool. Without this check the last two would go
                unnoticed, because a run reports them only to the model.
        """
        __tracebackhide__ = True  # pytest then points at the test's own line.
        for request in self.requests:
            for result in takewhile(lambda m: m.role != "assistant", reversed(request.messages)):
                if result.is_error and _TEST_MISTAKE.match(result.content or ""):
                    raise AssertionError(f"The call of {result.name!r} gave {result.content}")
        if self._left:
            raise AssertionError(
                f"{len(self._left)} of the script's {len(self._replies)} replies were not used. "
                f"The first is {self._left[0]!r:.200}."
            )

    async def stream(
        self, request: RathLLMChatRequest
    ) -> AsyncIterator[Event | RathLLMChatResponse]:
        """Stream the next reply, word by word."""
        with self._lock:
            self.requests.append(request)
            reply: Any = self._next(request)
        if callable(reply):
            reply = reply() if isinstance(reply, type) else reply(request)
            reply = await reply if inspect.isawaitable(reply) else reply
        if isinstance(reply, BaseException):
            raise reply
        response = reply if isinstance(reply, RathLLMChatResponse) else _response(reply, request)
        for piece in re.findall(r"\s*\S+|\s+", response.primary_choice.message.content or ""):
            yield TextDelta(piece)
        yield response

    def _next(self, request: RathLLMChatRequest) -> Reply:
        while self._left:
            if not isinstance(reply := self._left.popleft(), _Route):
                return reply
            if (index := _index_of(reply.name, request.menu)) is not None:
                return str(index)
        ran_out = f"The script ran out: it has no reply for request {len(self.requests)}"
        if request.menu:
            raise ConfigError(
                f"{ran_out}, in which a router chooses among {', '.join(request.menu)}. "
                f"Script its choice before the answer, as in route({request.menu[0]!r})."
            )
        last = (request.messages[-1].content or "") if request.messages else ""
        raise ConfigError(f"{ran_out}, which ends with {last[-200:]!r}. Add one to scripted(...).")


def _index_of(name: str | None, menu: Sequence[str]) -> int | None:
    """Return the workflow's index in the menu, or `None` if it was chosen without the model."""
    scope = current_scope()
    if menu and (name is None or name in menu):
        return -1 if name is None else menu.index(name)
    if name in scope.path or (name is None and _runs_by_default(scope)):
        return None
    if menu:
        asker = f"a router that offers {', '.join(menu)}"
    else:
        asker = f"{'/'.join(scope.path)}, which is not choosing. A classifier may have chosen it"
    raise ConfigError(f"The script has route({name!r}) next, but this request is from {asker}.")


def _runs_by_default(scope: Scope | None) -> bool:
    """Whether this scope is inside a default workflow, which a router ran as no route fitted."""
    while scope:
        last = next(reversed(scope.input.chunk_table), None)
        if last and any(route.workflow is None for route in last.parts_of(Route)):
            return True
        scope = scope.parent
    return False


def _response(reply: object, request: RathLLMChatRequest) -> RathLLMChatResponse:
    calls = [reply] if isinstance(reply, ToolCall) else reply
    if isinstance(reply, str):
        choice = RathLLMChoice(RathLLMMessage("assistant", reply), "stop")
    elif isinstance(calls, list | tuple) and calls and all(isinstance(c, ToolCall) for c in calls):
        choice = RathLLMChoice(RathLLMMessage("assistant", None, calls), "tool_calls")
    else:
        raise ConfigError(
            f"A scripted reply is a string, call(...) or a list of calls, not {reply!r}. "
            "Give a typed answer as its JSON text."
        )
    usage = Usage(sum(map(_words, request.messages)), _words(choice.message))
    return RathLLMChatResponse(choice, usage, model=request.provider.model)


def _words(message: RathLLMMessage) -> int:
    return len((message.content or "").split()) + len(message.tool_calls)
