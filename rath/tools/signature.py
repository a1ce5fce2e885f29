"""Reading a callable: its name, its docstring and its parameters."""

import functools
import inspect
import re
import types
import typing
from collections.abc import Callable
from inspect import Parameter
from typing import Annotated, Any, TypeVar, get_args, get_origin

from rath._base.schema import resolve, signature_of
from rath.errors import ConfigError
from rath.tools.context import Context

# The part of a docstring that lists parameters, in the Google, NumPy and Sphinx styles.
_PARAMETER_SECTION = re.compile(
    r"^(?:Args|Arguments|Parameters|Params): *(?:\n+[ \t]+.*)+\n*"
    r"|^Parameters *\n-{3,}(?:\n(?!.+\n-{3,}).*)*\n*"
    r"|^:(?:param|type) .*(?:\n[ \t]+.*)*\n?",
    re.MULTILINE,
)


def layers(fn: Any) -> list[Any]:
    """`fn` and all that it wraps, down to the function that has the annotations."""
    found = [fn]
    while len(found) < 100:  # A mock has every attribute.
        if isinstance(fn, functools.partial):
            fn = fn.func
        elif inspect.ismethod(fn):
            fn = fn.__func__
        elif hasattr(fn, "__wrapped__"):
            fn = fn.__wrapped__
        elif not inspect.isroutine(fn) and inspect.isfunction(type(fn).__call__):
            fn = type(fn).__call__
        else:
            break
        found.append(fn)
    return found


def check_callable(fn: Any) -> None:
    """Raise `ConfigError` unless calling `fn` can give a result."""
    if isinstance(fn, type):
        raise ConfigError(
            f"The class {fn.__name__} cannot be a tool. "
            "Pass an instance of it, one of its methods, or a function."
        )
    if not callable(fn):
        hint = " To name a tool, write @tool(name=...)." if isinstance(fn, str) else ""
        if hasattr(fn, "screen_tool"):  # `Middleware` is defined in a layer above this one.
            hint = " This is middleware, so it belongs in middleware=[...]."
        raise ConfigError(
            f"An object of type {type(fn).__name__} cannot be a tool. Pass a function.{hint}"
        )
    for call in (fn, type(fn).__call__):
        if inspect.isgeneratorfunction(call) or inspect.isasyncgenfunction(call):
            raise ConfigError(
                f"{name_of(fn)} is a generator, and a tool has one result. Return a list instead."
            )


def name_of(fn: Any) -> str:
    """The name of a function, or of the class of a callable object."""
    while isinstance(fn, functools.partial) and not hasattr(fn, "__name__"):
        fn = fn.func
    return str(getattr(fn, "__name__", type(fn).__name__))


def read_docstring(fn: Any) -> tuple[str, dict[str, str]]:
    """The description of a callable, and those of its parameters."""
    while isinstance(fn, functools.partial) and "__doc__" not in vars(fn):
        fn = fn.func
    doc = inspect.getdoc(fn) or ""
    if not inspect.isroutine(fn) and inspect.isfunction(call := type(fn).__call__):
        doc = doc if hasattr(fn, "__wrapped__") else inspect.cleandoc(call.__doc__ or doc)
    if not (sections := _PARAMETER_SECTION.findall(doc)):
        return doc, {}

    import docstring_parser

    # Parse only these sections, because the parser drops unknown ones such as "Warning:".
    parsed = docstring_parser.parse("Summary.\n\n" + "".join(sections))
    described = {
        name.strip(): " ".join(parameter.description.split())
        for parameter in parsed.params
        if parameter.description
        for name in parameter.arg_name.split(",")
    }
    return (_PARAMETER_SECTION.sub("", doc).strip() if described else doc), described


class _UndefinedName(type):
    """A placeholder for a name imported under `TYPE_CHECKING`. It works in any annotation."""

    def __getattr__(cls, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return Context if name == "Context" and cls.__name__ == "rath" else cls

    def __getitem__(cls, item: object) -> Any:
        return cls


def _alternatives(kind: Any) -> list[Any]:
    """The types that an annotation allows, seen through unions, aliases and `Annotated`."""
    origin = get_origin(kind)
    if origin is Annotated:
        return _alternatives(get_args(kind)[0])
    if origin in (typing.Union, types.UnionType):
        return [one for member in get_args(kind) for one in _alternatives(member)]
    if type(origin or kind).__name__ == "TypeAliasType":
        return _alternatives((origin or kind).__value__)
    return [kind]


def _may_be_none(deps: Any = Any) -> bool:
    vague = (Any, object, None, types.NoneType)
    return any(kind in vague or isinstance(kind, TypeVar) for kind in _alternatives(deps))


class Parameters:
    """A callable's parameters, grouped by whether the model or rath supplies them.

    Attributes:
        visible: The parameters that the model supplies, by name.
        contexts: The names of those that take the `Context`.
        needs_deps: Whether the type of one of those says that its `deps` is never `None`.
        fixed: The keywords that a `functools.partial` has bound.
        variadic: Its `*args` and `**kwargs`.
    """

    def __init__(self, fn: Callable[..., Any]) -> None:
        inner = layers(fn)
        self._owner = inner[-1]
        self.fixed = {key for f in inner if isinstance(f, functools.partial) for key in f.keywords}
        if isinstance(fn, functools.partial):  # `__wrapped__` would hide what is bound.
            fn = functools.partial(fn.func, *fn.args, **fn.keywords)
        try:
            every = signature_of(fn).parameters.values()
        except (TypeError, ValueError) as error:
            raise ConfigError(
                f"The parameters of {name_of(fn)} cannot be read ({error}). "
                "Wrap it in a function with named parameters."
            ) from None
        self.variadic = [p for p in every if p.kind in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
        free = [p for p in every if p not in self.variadic and p.name not in self.fixed]
        contexts = {p.name: kind for p in free if (kind := self._context_type(p))}
        self.contexts = tuple(contexts)
        self.needs_deps = not all(_may_be_none(*get_args(kind)) for kind in contexts.values())
        self.visible = {p.name: p for p in free if p.name not in self.contexts}
        self._positional = [p for p in free if p.kind is p.POSITIONAL_ONLY]

    def _context_type(self, parameter: Parameter) -> Any:
        absent: dict[str, Any] = {}
        while True:
            try:
                kinds = _alternatives(resolve(parameter.annotation, self._owner, absent))
                return next((k for k in kinds if (get_origin(k) or k) is Context), None)
            except NameError as error:
                if not (name := error.name) or name in absent:
                    return None
                absent[name] = Context if name == "Context" else _UndefinedName(name, (), {})
            except Exception:  # An annotation is any expression. `type_of` reports it.
                return None

    def type_of(self, parameter: Parameter) -> Any:
        """The type of a visible parameter, or a `ConfigError` if it cannot be resolved."""
        if parameter.annotation is parameter.empty:
            return Any
        try:
            return resolve(parameter.annotation, self._owner)
        except Exception as error:
            raise ConfigError(
                f"Its type {parameter.annotation!r} cannot be resolved ({error}). "
                "Define or import it at the top of the module, outside `if TYPE_CHECKING`."
            ) from None

    @property
    def defaults(self) -> dict[str, Any]:
        """The values of the visible parameters that the model may leave out."""
        return {name: p.default for name, p in self.visible.items() if p.default is not p.empty}

    def apply(
        self, fn: Callable[..., Any], values: dict[str, Any], ctx: Context[Any]
    ) -> Callable[[], Any]:
        """The call of `fn` with the model's values and the context, ready to run."""
        for name in self.contexts:
            values[name] = ctx
        if not self._positional:
            return functools.partial(fn, **values)
        positional = [values.pop(p.name, p.default) for p in self._positional]
        return functools.partial(fn, *positional, **values)


def predicate_arguments(
    tool: str, predicate: Callable[..., object], values: dict[str, Any], ctx: Context[Any]
) -> dict[str, Any]:
    """What a tool's approval predicate asks for, by the names of its parameters."""
    offered = {"ctx": ctx, "args": values} | values
    chosen: dict[str, Any] = {}
    for name, parameter in signature_of(predicate).parameters.items():
        if parameter.kind is parameter.VAR_KEYWORD:
            chosen |= values
        elif parameter.kind is parameter.VAR_POSITIONAL:
            continue
        elif name in offered:
            chosen[name] = offered[name]
        elif parameter.default is parameter.empty:
            raise ConfigError(
                f"Tool '{tool}': approval= asks for '{name}'. "
                f"Its parameters can be: {', '.join([*values, 'args', 'ctx'])}."
            )
    return chosen
