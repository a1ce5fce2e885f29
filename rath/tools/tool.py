"""Tools: made from a JSON schema, or from a function's signature."""

from __future__ import annotations

import asyncio
import copy
import functools
import inspect
import re
import types
from collections.abc import Awaitable, Callable, Mapping
from typing import (
    TYPE_CHECKING,
    Any,
    Concatenate,
    Generic,
    Literal,
    Never,
    ParamSpec,
    Protocol,
    Self,
    TypedDict,
    Unpack,
    overload,
)

from typing_extensions import TypeVar

from rath._base.threads import call_user_function, in_thread, is_async
from rath.errors import ConfigError
from rath.llm.messages import RathLLMMessage, ToolSpec
from rath.tools.arguments import Arguments, SchemaArguments, TypedArguments
from rath.tools.context import Context, no_deps, without_deps
from rath.tools.signature import (
    check_callable,
    layers,
    name_of,
    predicate_arguments,
    read_docstring,
)
from rath.tools.static_types import UsesDeps

P = ParamSpec("P")
Q = ParamSpec("Q")
F = TypeVar("F", bound=Callable[..., Any])
WithContext = TypeVar("WithContext", bound=UsesDeps[Any])
Function = TypeVar("Function", bound=Callable[..., Any], covariant=True, default=Any)
# The function's type if it takes a `Context`. Type checkers infer an agent's deps from it.
Needs = TypeVar("Needs", covariant=True, default=Any)
S = TypeVar("S")
T = TypeVar("T")

_NAME = re.compile(r"[A-Za-z0-9_-]{1,64}")


def check_options(
    owner: str,
    timeout: object,
    enabled: object,
    on_error: object,
    parallel: object,
    approval: object,
) -> None:
    """Raise a `ConfigError` that starts with `owner`, unless a tool can have these options."""
    seconds = isinstance(timeout, int | float) and timeout is not True and timeout > 0
    decides = isinstance(approval, bool) or callable(approval)
    for option, value, valid, wanted in (
        ("timeout", timeout, timeout is None or seconds, "a positive number of seconds"),
        ("enabled", enabled, enabled is None or callable(enabled), "a function of the context"),
        ("on_error", on_error, on_error in ("report", "raise"), "'report' or 'raise'"),
        ("parallel", parallel, isinstance(parallel, bool), "True or False"),
        ("approval", approval, decides, "True, False or a function"),
    ):
        if not valid:
            raise ConfigError(f"{owner}: {option} must be {wanted}, not {value!r}.")


class Tool(Generic[Needs]):
    """A tool made from a JSON schema. For a typed function, use `@rath.tool`.

    Each argument is also available as an attribute of the same name.

    Args:
        name: The name that the model sees: up to 64 ASCII letters, digits, `_` and `-`.
        description: Tells the model when to use it.
        schema: The JSON schema of its arguments, an object. No `$ref` is ever fetched.
        fn: The function to call, sync or async. It receives the arguments by keyword, and the
            `Context` if it has a parameter of that type.
        timeout: The time limit for one call, in seconds.
        enabled: A function, sync or async, that takes the context and returns whether to offer the
            tool to the model.
        approval: `True` if every call needs a person's approval, or a predicate that decides for
            each call. The predicate can take any of the tool's arguments by name, `args` for all of
            them as a dict, and `ctx`.
        on_error: What to do if the tool raises. `"report"` sends the error to the model, and
            `"raise"` stops the run.
        parallel: With `False`, a call waits for the earlier calls of the same reply and then runs
            alone.
        instructions: Text that is appended to the agent's instructions while the tool is offered.
            If several tools have the same text, it is sent once.

    Raises:
        ConfigError: An option or the schema is not valid, or `fn` does not fit the schema.
    """

    _instructions: RathLLMMessage | None = None
    if TYPE_CHECKING:  # See `PlainCallable`.
        __sizeof__: None  # type: ignore[assignment]

    def __init__(
        self,
        name: str,
        description: str,
        schema: Mapping[str, Any],
        fn: Callable[..., Any],
        *,
        timeout: float | None = None,
        enabled: Callable[[Context[Any]], bool | Awaitable[bool]] | None = None,
        on_error: Literal["report", "raise"] = "report",
        parallel: bool = True,
        approval: bool | Callable[..., bool | Awaitable[bool]] = False,
        instructions: str = "",
    ) -> None:
        check_callable(fn)
        if not (isinstance(name, str) and _NAME.fullmatch(name)):
            raise ConfigError(
                f"{name!r} cannot be the name of a tool: models accept 1 to 64 ASCII letters, "
                "digits, '_' and '-'. Give it one, as in rath.tool(fn, name=...)."
            )
        for option, text in (("description", description), ("instructions", instructions)):
            if not isinstance(text, str):
                raise ConfigError(f"Tool '{name}': {option} must be a string, not {text!r}.")
        check_options(f"Tool '{name}'", timeout, enabled, on_error, parallel, approval)
        self.name = name
        self.description = description
        self.fn = fn
        self.timeout = timeout
        self.enabled = enabled
        self.on_error = on_error
        self.parallel = parallel
        self.approval = approval
        self.instructions = instructions
        self._blocking = not is_async(fn)
        self._learn_arguments(schema)

    def _learn_arguments(self, schema: Mapping[str, Any]) -> None:
        self._arguments: Arguments = SchemaArguments(self.name, self.fn, schema)
        self._check_approval()

    def _check_approval(self) -> None:
        if callable(self.approval):
            known = dict.fromkeys(self._arguments.schema.get("properties", ()))
            predicate_arguments(self.name, self.approval, known, Context(None))

    def __repr__(self) -> str:
        return f"<Tool {self.name}>"

    @property
    def schema(self) -> Mapping[str, Any]:
        """The JSON schema of its arguments."""
        return self._spec.schema

    @property
    def instructions(self) -> str:
        """The text that is appended to the agent's instructions while the tool is offered."""
        return (self._instructions and self._instructions.content) or ""

    @instructions.setter
    def instructions(self, text: str) -> None:
        self._instructions = RathLLMMessage("system", text) if text else None

    @functools.cached_property
    def _spec(self) -> ToolSpec:
        """What the model is told of it."""
        return ToolSpec(self.name, self.description, self._arguments.schema)

    def _check_deps(self, ctx: Context[Any]) -> None:
        """Raise `ConfigError` for missing deps before a person is asked to approve the call."""
        if self.approval and ctx.deps is None and self._arguments.parameters.needs_deps:
            raise no_deps(self.name)

    def _bind(self, values: Mapping[str, Any], ctx: Context[Any]) -> Callable[[], Any]:
        """Bind the values from `_parse` and the context, giving a call for `_invoke` to run."""
        parameters = self._arguments.parameters
        # A forgotten `deps=` must stop the run, and not reach the model as the tool's failure.
        if ctx.deps is None and parameters.needs_deps:
            ctx = without_deps(ctx, self.name)
        return parameters.apply(self.fn, dict(values), ctx)

    def _parse(self, arguments: str) -> dict[str, Any]:
        """The validated values in the JSON text that the model wrote.

        Raises:
            DataError: The arguments are not valid. The message is meant for the model.
            ConfigError: The schema cannot be used.
        """
        # Some servers send no text at all for a call without arguments.
        return self._arguments.parse(arguments.strip() or "{}")

    @property
    def _defaults(self) -> dict[str, Any]:
        """The values of the arguments that the model may leave out."""
        declared = self.schema.get("properties", {}).items()
        stated = {n: s["default"] for n, s in declared if isinstance(s, Mapping) and "default" in s}
        return stated | self._arguments.parameters.defaults

    async def _needs_approval(self, values: Mapping[str, Any], ctx: Context[Any]) -> bool:
        if not callable(self.approval):
            return self.approval
        values = {**dict.fromkeys(self.schema.get("properties", ())), **self._defaults, **values}
        wanted = predicate_arguments(self.name, self.approval, values, ctx)
        return bool(await call_user_function(functools.partial(self.approval, **wanted)))

    async def _invoke(self, bound: Callable[[], Any]) -> Any:
        """Run a call that `_bind` gave. The function's own exceptions pass through.

        Raises:
            TimeoutError: It took longer than `timeout`.
        """
        if self.timeout is None:
            return await self._run(bound)
        try:
            async with asyncio.timeout(self.timeout) as deadline:
                return await self._run(bound)
        except TimeoutError:
            if not deadline.expired():
                raise
        fate = "It may still be running, so the outcome is unknown"
        raise TimeoutError(
            f"Tool '{self.name}' timed out after {self.timeout:g} s. "
            f"{fate if self._blocking else 'It was cancelled'}."
        )

    async def _run(self, bound: Callable[[], Any]) -> Any:
        value = await (in_thread(bound) if self._blocking else bound())
        # A Session, recognised by `_pending`, is awaitable but must be returned as it is.
        if self._blocking and inspect.isawaitable(value) and not hasattr(value, "_pending"):
            value = await value
        return value


class ToolOptions(TypedDict, total=False):
    """The options of `rath.tool`. They have the same meaning as the arguments of `Tool`."""

    name: str
    description: str
    timeout: float | None
    enabled: Callable[[Context[Any]], bool | Awaitable[bool]] | None
    on_error: Literal["report", "raise"]
    parallel: bool
    approval: bool | Callable[..., bool | Awaitable[bool]]
    instructions: str


class FunctionTool(Tool[Needs], Generic[Function, Needs]):
    """The `Tool` that `@rath.tool` returns. You can still call it like the original function."""

    def __init__(self, fn: Callable[..., Any], /, **options: Unpack[ToolOptions]) -> None:
        if isinstance(fn, FunctionTool):
            options, fn = fn._options | options, fn.fn
        self._on_class = isinstance(fn, classmethod)
        static = isinstance(fn, staticmethod)
        if isinstance(fn, classmethod | staticmethod):
            fn = fn.__func__
        check_callable(fn)
        inner = layers(fn)
        # A partial or a wrapper of a tool keeps that tool's options, such as `enabled`.
        wrapped = next((layer for layer in inner if isinstance(layer, FunctionTool)), None)
        self._options: ToolOptions = wrapped._options | options if wrapped else options
        description, self._described = read_docstring(fn)
        functools.update_wrapper(self, fn, updated=())

        # A method's schema is built on first use, because its annotations may name its class.
        self._shared: dict[str, Any] = {}
        self._may_bind = not static and not any(
            isinstance(layer, types.MethodType | functools.partial) for layer in inner
        )
        code = getattr(inner[-1], "__code__", None)
        first = code.co_varnames[0] if code and code.co_argcount else None
        in_class = getattr(fn, "__qualname__", "").rpartition(".")[0][-1:] not in ("", ">")
        self._unbound = self._on_class or (self._may_bind and in_class and first in ("self", "cls"))
        defaults: ToolOptions = {"name": name_of(fn), "description": description}
        super().__init__(schema={}, fn=fn, **(defaults | self._options))

    def _learn_arguments(self, schema: Mapping[str, Any]) -> None:
        """Read the arguments from the function's signature. The schema is not used."""
        if not self._unbound:
            self._arguments = TypedArguments(self.name, self.fn, self._described)
            self._check_approval()

    def __call__(self: FunctionTool[Callable[P, T]], /, *args: P.args, **kwargs: P.kwargs) -> T:
        """Call the function itself, with no validation and no timeout."""
        result: T = self.fn(*args, **kwargs)
        return result

    def __set_name__(self, owner: type, name: str) -> None:
        # Catches a method whose first parameter has an unusual name.
        if self._may_bind and getattr(self, "__qualname__", "") == f"{owner.__qualname__}.{name}":
            self._unbound = True

    @overload
    def __get__(self, instance: None, owner: type | None = None) -> Self: ...
    @overload
    def __get__(
        self: FunctionTool[Callable[Concatenate[S, Q], T]], instance: S, owner: type | None = None
    ) -> FunctionTool[Callable[Q, T], Needs]: ...
    @overload
    def __get__(self, instance: object, owner: type | None = None) -> Self: ...
    def __get__(self, instance: object, owner: type | None = None) -> Any:
        if self._on_class:
            instance = owner or type(instance)
        if instance is None or not self._unbound:
            return self
        method = types.MethodType(self.fn, instance)
        if not self._shared:
            arguments = TypedArguments(self.name, method, self._described)
            spec = ToolSpec(self.name, self.description, arguments.schema)
            self._shared = {"_arguments": arguments, "_spec": spec}
        bound = copy.copy(self)
        bound._unbound = bound._may_bind = bound._on_class = False
        vars(bound).update(self._shared, fn=method, __wrapped__=method)
        return bound

    @functools.cached_property
    def _spec(self) -> ToolSpec:
        """The tool as the model sees it. For a method, it exists only once bound to an instance."""
        if self._unbound:
            raise ConfigError(
                f"Tool '{self.name}' is a method with no instance. "
                f"Pass it from one, as in tools=[instance.{name_of(self.fn)}]."
            )
        return ToolSpec(self.name, self.description, self._arguments.schema)


class _Decorator(Protocol):
    @overload
    def __call__(self, fn: WithContext, /) -> FunctionTool[WithContext, WithContext]: ...
    @overload
    def __call__(self, fn: F, /) -> FunctionTool[F, Never]: ...


@overload
def tool(
    fn: WithContext, /, **options: Unpack[ToolOptions]
) -> FunctionTool[WithContext, WithContext]: ...
@overload
def tool(fn: F, /, **options: Unpack[ToolOptions]) -> FunctionTool[F, Never]: ...
@overload
def tool(**options: Unpack[ToolOptions]) -> _Decorator: ...
def tool(fn: Any = ..., /, **options: Unpack[ToolOptions]) -> Any:
    """Turn a sync or async function into a tool: `@tool`, `@tool(timeout=5)` or `tool(fn)`.

    The schema comes from the annotations and the docstring. A parameter typed `rath.Context` is
    hidden from the model. The result can still be called as the function was.

    Args:
        fn: A function, a method, a `functools.partial` or a callable object.
        **options: `name` and `description`, which default to the function's, and `timeout`,
            `approval`, `enabled`, `on_error`, `parallel` and `instructions`, as for `Tool`.

    Raises:
        ConfigError: The function cannot be a tool, or an option is not valid.
    """
    if unknown := sorted(options.keys() - ToolOptions.__optional_keys__):
        known = ", ".join(ToolOptions.__annotations__)
        raise ConfigError(f"A tool has no option '{unknown[0]}'. The options are: {known}.")
    if fn is ...:
        return lambda fn: FunctionTool(fn, **options)
    return FunctionTool(fn, **options)
