"""Middleware, the one extension point around model requests and tool calls."""

from __future__ import annotations

import inspect
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Mapping, Sequence
from contextvars import ContextVar
from functools import partial
from typing import TYPE_CHECKING, Any, Literal, get_args

import attrs

from rath._base.jsonvalue import FrozenDict
from rath._base.threads import block, in_thread, is_async
from rath.engine.scope import Branch, Listener, Scope
from rath.errors import ConfigError
from rath.events import Event, ReasoningDelta, TextDelta
from rath.llm.messages import RathLLMChatRequest
from rath.llm.parts import File, Image, Text
from rath.llm.usage import Usage
from rath.session.session import Session
from rath.tools.context import Context
from rath.tools.tool import Tool

if TYPE_CHECKING:
    from rath.engine.step import ActiveStep

Hook = Literal["model", "tool", "screen_input", "screen_reply", "screen_tool"]
CallNext = Callable[..., Awaitable[Any]]

# The key of the entry that records the usage of screening a stored input.
INPUT_COST = "/minput.1/1"
# True while a screen runs. The text of any work that it starts must not be kept anywhere.
off_the_record: ContextVar[bool] = ContextVar("rath_off_the_record", default=False)


@attrs.frozen
class ToolRequest:
    """A tool call on its way to the tool. To change it, use `attrs.evolve`.

    Attributes:
        name: The tool's name.
        arguments: The arguments that the model passed. Empty if they were not a JSON object.
        id: The call's id.
    """

    name: str
    arguments: Mapping[str, Any]
    id: str = ""
    _tools: Mapping[str, Tool] = attrs.field(
        default=FrozenDict(), alias="_tools", kw_only=True, repr=False, eq=False
    )

    @property
    def tool(self) -> Tool | None:
        """The agent's tool of this name, or `None` if the model made the name up."""
        return self._tools.get(self.name)


class Middleware:
    """Wraps each model request and each tool call. Override `model`, `tool` or both.

    A method may be async or blocking. If it is blocking, so is its `call_next`. It may change its
    argument, call `call_next` several times, or answer without calling it. A durable run records
    what the method returned. If the method itself raises an exception, that ends the run that the
    middleware was passed to.

    The three `screen_` methods are for guardrails on text that must not be kept. They see the text
    first, wherever the middleware is in its list. Only what they return reaches other middleware,
    events, spans, logs and the store. If they run a workflow, only its usage is recorded.

    Attributes:
        tools: Functions or tools to add to each agent under this middleware.
    """

    tools: Sequence[Any] = ()

    def model(self, request: RathLLMChatRequest, ctx: Context[Any], call_next: Any) -> Any:
        """Handle a model request, and return its `RathLLMChatResponse`.

        `call_next(request)` streams the model's text to the run's listeners as it arrives. With
        `call_next(request, stream=False)`, they receive only the reply that this method returns.
        """
        return call_next(request)

    def tool(self, call: ToolRequest, ctx: Context[Any], call_next: Any) -> Any:
        """Handle a tool call, and return its value or its `ToolResult`.

        `call_next(call)` checks the arguments, asks for approval if the tool needs it, and runs the
        tool. It raises the tool's own exception, which then goes to the model as usual.
        """
        return call_next(call)

    def screen_input(self, part: Text | Image | File, ctx: Context[Any]) -> Any:
        """Return the part to use instead of one that the user has sent.

        This is called for each part of the user's messages, and each text in an answer to a
        question.
        """
        return part

    def screen_reply(
        self, request: RathLLMChatRequest, ctx: Context[Any], items: AsyncIterator[Any]
    ) -> AsyncIterator[Any]:
        """Filter a reply. Write an async generator that yields events and then one response.

        `items` is the client's stream, including any retries, and reading it raises the client's
        errors. A reply that other middleware has made or changed also passes through, without
        deltas.
        """
        return items

    def screen_tool(self, call: ToolRequest, ctx: Context[Any], item: Any) -> Any:
        """Return what to use instead of a tool's `ToolResult`, exception or event.

        Return `None` to drop an event. A result that other middleware has made also passes through.
        """
        return item


@attrs.frozen
class Layer:
    """One middleware, and the branch of the run that it was passed to.

    Attributes:
        screened: A cache of `screen_input`'s result for each part, so that later requests do not
            screen it again.
    """

    middleware: Middleware
    owner: Branch
    screened: dict[object, Any] = attrs.field(factory=dict, init=False, eq=False, repr=False)


def checked_middleware(given: Iterable[Middleware] | None) -> tuple[Middleware, ...]:
    if given is None:
        return ()
    if not isinstance(given, Iterable) or isinstance(given, str | Mapping | set | frozenset):
        raise ConfigError(
            f"middleware= takes a list, not a {type(given).__name__}. Write middleware=[...]."
        )
    for each in (items := tuple(given)):
        if not isinstance(each, Middleware):
            hint = f" Write {each.__name__}()." if isinstance(each, type) else ""
            raise ConfigError(
                f"middleware= takes instances of rath.Middleware, not {each!r:.100}.{hint}"
            )
        for hook in (hooks := hooks_of(each)):
            if not callable(getattr(each, hook)):
                raise ConfigError(
                    f"The attribute {type(each).__name__}.{hook} hides the middleware method of "
                    "that name. Rename the attribute."
                )
        if not hooks:
            raise ConfigError(
                f"{type(each).__name__} would do nothing. Give it a method model(request, ctx, "
                "call_next) or tool(call, ctx, call_next)."
            )
    return items


def with_layers(
    layers: tuple[Layer, ...], more: Iterable[Middleware], owner: Branch
) -> tuple[Layer, ...]:
    """`layers`, and inside them those of `more` that are not among them yet."""
    new = (each for each in more if not any(each is layer.middleware for layer in layers))
    return (*layers, *(Layer(each, owner) for each in new))


def _wraps(middleware: Middleware, hook: Hook) -> bool:
    return getattr(getattr(middleware, hook), "__func__", None) is not getattr(Middleware, hook)


def input_cost(session: Session) -> Usage | None:
    """What screening a run's input has cost, which is noted on the user's turn."""
    last = next(reversed(session.chunk_table), None)
    return last.usage if last and last.kind == "user" else None


def hooks_of(middleware: Middleware) -> list[Hook]:
    """The hooks that this middleware overrides."""
    return [hook for hook in get_args(Hook) if _wraps(middleware, hook)]


def wrapping(layers: Iterable[Layer], hook: Hook) -> list[Layer]:
    """The layers that override this hook."""
    return [layer for layer in layers if _wraps(layer.middleware, hook)]


async def through(
    layers: Sequence[Layer],
    hook: Hook,
    step: ActiveStep[Any],
    context: Context[Any],
    check: Callable[[Any, str], Any],
    last: CallNext,
    argument: Any,
    *,
    stream: bool = True,
    screen: Callable[[Any], Awaitable[Any]] | None = None,
) -> Any:
    """Call the middleware chain, which ends in `last(argument, stream=)`.

    `check(value, name)` validates and returns what the middleware of that name returned, or raises
    `ConfigError`. That value then passes through `screen` before the next middleware receives it.
    """
    if not layers:
        return await last(argument, stream=stream)
    layer, passed_up = layers[0], list[BaseException]()
    method, name = getattr(layer.middleware, hook), f"{type(layer.middleware).__name__}.{hook}"
    inner = partial(through, layers[1:], hook, step, context, check, last, screen=screen)
    scope, outer_streams, got_none = _scope_for(layer, step), stream, False

    async def call_next(changed: Any, /, *, stream: bool = True) -> Any:
        nonlocal got_none
        scope.branch.check()
        if type(changed) is not type(argument):
            raise ConfigError(
                f"{name} must pass call_next a {type(argument).__name__}, not a "
                f"{type(changed).__name__}. To change one, use attrs.evolve."
            )
        try:
            value = await inner(changed, stream=stream and outer_streams)
        except BaseException as error:
            passed_up.append(error)
            raise
        got_none |= value is None
        return value

    def call_next_blocking(*args: Any, **options: Any) -> Any:
        return block(lambda: call_next(*args, **options))

    async with scope:
        try:
            given = call_next if is_async(method) else call_next_blocking
            called = partial(method, argument, context, given)
            result = await (called() if is_async(method) else in_thread(called))
            if inspect.iscoroutine(result):
                result.close()
                raise ConfigError(f"{name} returned a coroutine. Write `await call_next(...)`.")
            if result is None and hook == "tool" and not got_none:  # A `return` is missing.
                raise ConfigError(
                    f"{name} returned None, and not the tool's result. Return what call_next "
                    "gives, or rath.ToolResult(None) to answer with no value."
                )
            result = check(result, name)
        except Exception as error:
            if not any(error is other for other in passed_up) and not scope.branch.halted:
                layer.owner.contained.append(error)
                scope.branch.halt_with(error)
            raise
    return await screen(result) if screen else result


def _scope_for(layer: Layer, step: ActiveStep[Any]) -> Scope:
    """The scope for a middleware's own steps. It does not wrap those, or it would recurse."""
    outer = step.scope
    return outer.child(
        Branch(step.branch.run, step.branch, namespace=f"{step.key}/m"),
        middleware=tuple(other for other in outer.middleware if other is not layer),
        listeners=(partial(_all_but_text, outer.listeners),) if outer.listeners else (),
        in_tool=True,
    )


def _all_but_text(listeners: Sequence[Listener], event: Event) -> None:
    """Forward all events but text, since what a middleware's helper writes is not the answer."""
    if not isinstance(event, TextDelta | ReasoningDelta):
        for listener in listeners:
            listener(event)
