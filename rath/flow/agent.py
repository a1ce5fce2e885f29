"""`Agent`: a model with instructions and tools."""

from collections.abc import Awaitable, Callable, Iterable
from typing import TYPE_CHECKING, Any, Protocol

from rath._base.threads import call_user_function
from rath.engine.loop import MAX_PARALLEL_CALLS, Output, checked_rounds, run_loop
from rath.engine.middleware import Middleware, checked_middleware
from rath.engine.request import resolve_model
from rath.engine.scope import current_scope
from rath.errors import ConfigError
from rath.flow.compact import Compact
from rath.flow.workflow import Workflow, workflow_count
from rath.llm.provider import Provider, as_provider
from rath.session.session import Out, Session, with_output
from rath.tools.collect import ToolLike, collect_tools
from rath.tools.context import Context
from rath.tools.result import Handoff
from rath.tools.static_types import Deps

if TYPE_CHECKING:
    from typing_extensions import TypeForm

    from rath.flow.handoff import Relay

Instructions = str | Callable[[Context[Any]], str | Awaitable[str]]

# With a plain `()` or `None` as the default, a type checker would infer the wrong type arguments.
_NO_TOOLS: Any = ()
_NO_TYPE: Any = None


class _TypedInstructions(Protocol[Deps]):
    """Lets a type checker infer the deps. Unlike `Callable`, it leaves a lambda's deps `Any`."""

    def __call__(self, ctx: Context[Deps], /) -> str | Awaitable[str]: ...


def checked_instructions(instructions: Instructions) -> Instructions:
    if not isinstance(instructions, str) and not callable(instructions):
        raise ConfigError(
            "instructions must be a string or a function of the context, "
            f"not {type(instructions).__name__}."
        )
    return instructions


async def agent_session(instructions: Instructions, session: Session) -> Session:
    """Resolve the instructions for one run, as the session that is sent before `session`."""
    if isinstance(instructions, str):
        return Session.from_agent_prompt(instructions)
    text = await call_user_function(instructions, current_scope().context(session))
    return Session.from_agent_prompt(text)


def _compaction(compact: object, middleware: tuple[Middleware, ...]) -> Middleware:
    from rath.flow.compact.in_loop import Compaction

    if not isinstance(compact, Compact):
        raise ConfigError(f"compact= takes rath.Compact(max_tokens=...), not {compact!r:.100}.")
    return Compaction(compact, middleware)


class Agent(Workflow[Deps, Out]):
    """Asks a model, and runs the tools that it calls, until the model answers.

    Args:
        instructions: The system prompt, or a function of the `Context` that returns it. It is not
            added to the session.
        provider: The agent's own provider, which takes priority over the run's and the session's.
        tools: Tools, functions, file searches, MCP servers and workflows.
        output: The type of a structured output, which `session.output` then returns. An invalid
            answer is sent back to the model twice, and then raises `OutputError`.
        max_tool_rounds: After this many rounds of tool calls, the model is told to answer without
            tools. If it still calls one, `LimitError` is raised.
        max_parallel_calls: How many of one reply's tool calls may run at once.
        middleware: Wraps this agent's own requests and tool calls, inside the run's middleware.
        compact: Summarises the history before a request that would be too long, and after one that
            the model rejected as too long. If it has no provider, it uses the agent's.
    """

    description = ""
    _is_agent = True

    def __init__(
        self,
        instructions: Instructions | _TypedInstructions[Deps] = "",
        *,
        name: str | None = None,
        description: str | None = None,
        provider: Provider | str | None = None,
        tools: Iterable[ToolLike[Deps]] = _NO_TOOLS,
        output: "TypeForm[Out]" = _NO_TYPE,
        max_tool_rounds: int = 10,
        max_parallel_calls: int = MAX_PARALLEL_CALLS,
        middleware: Iterable[Middleware] = (),
        compact: Compact | None = None,
    ) -> None:
        super().__init__(name=name, description=description)
        self.instructions = checked_instructions(instructions)
        self.provider = as_provider(provider)
        self.tools = collect_tools(tools)
        self.output: Any = output
        self._output = None if output is None or output is str else Output(output)
        self.max_tool_rounds = checked_rounds(max_tool_rounds)
        if type(max_parallel_calls) is not int or max_parallel_calls < 1:
            raise ConfigError(f"max_parallel_calls must be 1 or more, not {max_parallel_calls!r}.")
        self.max_parallel_calls = max_parallel_calls
        self.middleware = checked_middleware(middleware)
        self.compact = compact
        self._compaction = None if compact is None else _compaction(compact, self.middleware)

    async def forward(self, session: Session) -> Session:
        """Run the tool loop, and then any workflow that a tool hands off to."""
        scope, began = current_scope(), workflow_count()
        outer = scope.parent.relay if scope.parent else None
        added = outer.tools if outer else ()

        def check(handoff: Handoff) -> None:
            (outer or self._relay()).check(handoff, self.tools, began)

        result, handoff = await run_loop(
            session,
            instructions=await agent_session(self.instructions, session),
            model=resolve_model(self.provider, session),
            tools=collect_tools([*self.tools, *added]) if added else self.tools,
            max_tool_rounds=self.max_tool_rounds,
            max_parallel_calls=self.max_parallel_calls,
            output=self._output,
            middleware=self.middleware,
            outermost=self._compaction,
            check_handoff=check,
        )
        if handoff is None:
            return with_output(result, self.output or str)
        (relay := outer or self._relay()).accept(handoff, self.tools, began)
        if outer:  # The router or agent that ran this agent follows the hand-off.
            return result
        from rath.flow.router import follow_handoffs

        result = await follow_handoffs(relay, session, result)
        return with_output(result, self.output) if self.output else result

    def _relay(self) -> "Relay":
        from rath.flow.handoff import Relay  # Most runs never need it.

        return Relay(visited=[self.name])
