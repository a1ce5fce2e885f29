"""Generating JSON schemas from Python types, and parsing JSON into those types.

pydantic does the work, but it supports neither attrs classes nor, on Python 3.11,
`typing.TypedDict`. So each attrs class, dataclass and `TypedDict` (a "record") is replaced by a
stand-in `TypedDict` with the same fields. The validated dict is then passed to the real
constructor.
"""

from __future__ import annotations

import copy
import dataclasses
import enum
import functools
import inspect
import operator
import re
import sys
import types
import typing
from collections import ChainMap
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from typing import Annotated, Any, Literal, NamedTuple, TypeVar, get_args, get_origin, overload

import attrs

from rath._base.json_schemas import rewritten
from rath._base.jsonvalue import freeze, loads
from rath.errors import ConfigError, DataError

T = TypeVar("T")

REQUIRED: Any = inspect.Parameter.empty
_UNSTATED = object()  # The default of a member that may be left out, but has no value to show.
_MAX_PROBLEMS = 5
_MAX_PROBLEM_CHARS = 300
_WRAPPER = re.compile(r"function-after\[(\w+)\(\), [^\]]*\]")  # pydantic's name for a stand-in

if sys.version_info >= (3, 14):  # Reading annotations evaluates them, so allow undefined names.
    from annotationlib import Format

    _annotations = functools.partial(inspect.get_annotations, format=Format.FORWARDREF)
    signature_of = functools.partial(inspect.signature, annotation_format=Format.FORWARDREF)
else:
    _annotations, signature_of = inspect.get_annotations, inspect.signature


class Member(NamedTuple):
    """A field of a record, or a parameter of a function."""

    name: str
    type: Any
    default: Any = REQUIRED
    description: str | None = None


def json_schema(kind: Any) -> dict[str, Any]:
    """The JSON schema of a type, as a new dict.

    Raises:
        ConfigError: The type has no JSON form.
    """
    return copy.deepcopy(_shape(kind).schema)


@overload
def parse_json(kind: type[T], text: str) -> T: ...
@overload
def parse_json(kind: Any, text: str) -> Any: ...
def parse_json(kind: Any, text: str) -> Any:
    """Read JSON text as a value of a type.

    Raises:
        DataError: The text does not match the type. The message names the fields at fault, so that
            a model can correct them.
        ConfigError: The type has no JSON form.
    """
    return _shape(kind).parse(text)


class Shape:
    """The schema and the parser of a type, or of an object with the given `members`."""

    def __init__(self, kind: Any = None, *, members: Iterable[Member] | None = None) -> None:
        from pydantic.json_schema import GenerateJsonSchema

        class Quiet(GenerateJsonSchema):
            ignored_warning_kinds = {"skipped-choice", "non-serializable-default"}  # noqa: RUF012

        if isinstance(kind, Mapping):  # pydantic would take it for one of its own core schemas.
            raise ConfigError(
                "A type is needed here, not a JSON schema or any other dict. Write it as a "
                "dataclass, a TypedDict or a pydantic model."
            )
        try:
            if members is None:
                adapter = _adapter(_stand_in(kind, {}))
            else:
                adapter = _adapter(_add_fields(_empty_stand_in("Arguments"), members, {}))
            schema = adapter.json_schema(schema_generator=Quiet)
            schema = rewritten(schema, lambda part: part.pop("title", None))
            if "$ref" in schema:  # A recursive type. Providers want to see the object at the root.
                schema = {**schema["$defs"][schema.pop("$ref").rpartition("/")[2]], **schema}
        except ConfigError:
            raise
        except Exception as error:  # pydantic has no one class for what it cannot build.
            raise ConfigError(
                f"The type {inspect.formatannotation(kind):.200} has no JSON form "
                f"({_reason(error):.200}). Use JSON types, enums, attrs classes, dataclasses, "
                "TypedDicts or pydantic models."
            ) from error
        self.schema: dict[str, Any] = schema
        self._validate = adapter.validator.validate_json

    def parse(self, text: str) -> Any:
        """Parse and validate JSON text, or raise `DataError`."""
        if "NaN" in text or "Infinity" in text:
            loads(text)  # pydantic would read these as numbers.
        try:
            return self._validate(text)
        except ValueError as error:
            from pydantic import ValidationError

            if not isinstance(error, ValidationError):
                raise
            found = error.errors(include_url=False, include_input=False, include_context=False)
            raise invalid((problem["loc"], problem["msg"]) for problem in found) from None


def _adapter(kind: Any) -> Any:
    from pydantic import PydanticUserError, TypeAdapter

    try:
        return TypeAdapter(kind, config={"allow_inf_nan": False})
    except PydanticUserError as error:
        if error.code != "type-adapter-config-unused":
            raise
    return TypeAdapter(kind)  # A class has a config of its own.


def _reason(error: Exception) -> str:
    """The one sentence of pydantic's message that names the cause."""
    lines = str(error).strip().splitlines() or [type(error).__name__]
    nested = lines[0].endswith(":")  # Such as a bad pattern, whose fault comes last.
    return lines[-1 if nested else 0].strip().partition(". ")[0].rstrip(".")


_cached_shape = functools.lru_cache(maxsize=512)(Shape)


def _shape(kind: Any) -> Shape:
    try:
        hash(kind)
    except TypeError:
        return Shape(kind)
    return _cached_shape(kind)


def invalid(problems: Iterable[tuple[Iterable[str | int], str]]) -> DataError:
    """Build a short error from problems, each a path into a JSON value and a message."""
    lines: list[str] = []
    for path, message in problems:
        if len(lines) == _MAX_PROBLEMS:
            lines.append("and more")
            break
        where = "".join(f"[{key}]" if isinstance(key, int) else f".{key}" for key in path)
        where = _WRAPPER.sub(r"\1", where)
        line = f"{where.removeprefix('.')}: {message}" if where else message
        if len(line) > _MAX_PROBLEM_CHARS:  # The middle is the model's own long value.
            line = f"{line[: _MAX_PROBLEM_CHARS // 2]}...{line[-_MAX_PROBLEM_CHARS // 2 :]}"
        lines.append(line.rstrip("."))
    return DataError("; ".join(lines) + ".")


def resolve(annotation: Any, owner: Any, extra: Mapping[str, Any] | None = None) -> Any:
    """Evaluate an annotation in the scope where `owner`, a function or a class, was defined.

    Raises:
        NameError: It uses a name that does not exist at run time.
    """
    module = sys.modules.get(getattr(owner, "__module__", ""))
    outer = getattr(owner, "__globals__", None) or getattr(module, "__dict__", {})
    names = dict(extra or {})
    qualname = getattr(owner, "__qualname__", "")
    if "." in qualname:  # The locals of the functions and class bodies that enclose it.
        frame: types.FrameType | None = sys._getframe()
        while frame:
            if frame.f_globals is outer and qualname.startswith(frame.f_code.co_qualname + "."):
                names = {**frame.f_locals, **names}
            frame = frame.f_back
    for index, cell in enumerate(getattr(owner, "__closure__", None) or ()):
        with suppress(ValueError):  # The variable has no value yet.
            names[owner.__code__.co_freevars[index]] = cell.cell_contents
    names |= {variable.__name__: variable for variable in getattr(owner, "__type_params__", ())}
    if isinstance(owner, type):
        names |= {name: inner for name, inner in vars(owner).items() if isinstance(inner, type)}
        names[owner.__name__] = owner
    holder = types.SimpleNamespace(__annotations__={"it": annotation})
    return typing.get_type_hints(holder, outer, names, include_extras=True)["it"]


def _stand_in(kind: Any, seen: dict[Any, Any]) -> Any:
    """`kind` with every record type inside it replaced."""
    from pydantic import AfterValidator

    origin, args = get_origin(kind), get_args(kind)
    if origin is Annotated:
        return Annotated[_stand_in(args[0], seen), *args[1:]]
    if _is_record(cls := origin or kind):
        if kind not in seen:
            blank = _empty_stand_in(cls.__name__, cls)
            # Register the stand-in before filling it, because the type may be recursive.
            seen[kind] = Annotated[blank, AfterValidator(_constructor(cls))]
            _add_fields(blank, _members(cls, args), seen)
        return seen[kind]
    if isinstance(kind, typing.NewType):
        return _stand_in(kind.__supertype__, seen)
    if type(kind).__name__ == "TypeAliasType":
        if kind not in seen:
            seen[kind] = kind
            seen[kind] = _stand_in(resolve(kind.__value__, kind), seen)
        return seen[kind]
    if origin is Literal or isinstance(kind, type):
        return kind
    inner = tuple(_stand_in(arg, seen) for arg in args)
    if all(map(operator.is_, inner, args)):
        return kind
    return (typing.Union if origin is types.UnionType else origin)[inner]


def _is_record(cls: Any) -> bool:
    if not isinstance(cls, type):
        return False
    if hasattr(cls, "__pydantic_validator__") or hasattr(cls, "__get_pydantic_core_schema__"):
        return False
    return attrs.has(cls) or dataclasses.is_dataclass(cls) or hasattr(cls, "__required_keys__")


def _constructor(cls: type) -> Callable[[dict[str, Any]], Any]:
    def construct(values: dict[str, Any]) -> Any:
        try:
            return cls(**values)
        except (TypeError, ValueError) as error:  # attrs' validators raise both, with several args.
            raise ValueError(error.args[0] if error.args else type(error).__name__) from error

    construct.__name__ = cls.__name__  # It names the branch of a union in error paths.
    return construct


def _bindings(cls: Any, args: Iterable[Any]) -> dict[Any, dict[Any, Any]]:
    """What the type variables stand for, in a generic class and in each of its bases."""
    found = {cls: dict(zip(getattr(cls, "__parameters__", ()), args, strict=False))}
    for base in vars(cls).get("__orig_bases__", cls.__bases__):
        if isinstance(origin := get_origin(base) or base, type):
            found |= _bindings(origin, [_substitute(arg, found[cls]) for arg in get_args(base)])
    return found


def _substitute(kind: Any, variables: dict[Any, Any]) -> Any:
    if isinstance(kind, TypeVar):
        return variables.get(kind, kind)
    if variables and get_origin(kind) and (free := getattr(kind, "__parameters__", ())):
        return kind[tuple(variables.get(variable, variable) for variable in free)]
    return kind


def _members(cls: Any, args: tuple[Any, ...]) -> Iterator[Member]:
    bindings = _bindings(cls, args)

    def typed(name: str, fallback: Any = None) -> Any:
        owner = next((base for base in cls.__mro__ if name in _annotations(base)), cls)
        try:
            kind = resolve(_annotations(owner).get(name, fallback or Any), owner)
        except NameError as error:
            raise ConfigError(
                f"The type of {cls.__name__}.{name} cannot be resolved ({error}). "
                "Define or import it at the top of the module, outside `if TYPE_CHECKING`."
            ) from None
        # A TypedDict copies the fields of its bases, so it needs their variables too.
        return _substitute(kind, dict(ChainMap(bindings[owner], *bindings.values())))

    if attrs.has(cls):
        for field in attrs.fields(cls):
            default = REQUIRED if field.default is attrs.NOTHING else field.default
            if field.init:
                made = isinstance(default, attrs.Factory)  # type: ignore[arg-type]
                kind = typed(field.name, field.type)
                yield Member(field.alias, kind, _UNSTATED if made else default)
    elif hasattr(cls, "__dataclass_fields__"):
        taken = signature_of(cls.__init__).parameters  # With InitVars, without ClassVars.
        for name, field in cls.__dataclass_fields__.items():
            if name in taken:
                default = taken[name].default
                made = field.default_factory is not dataclasses.MISSING
                kind = typed(name)
                kind = kind.type if isinstance(kind, dataclasses.InitVar) else kind
                yield Member(name, kind, _UNSTATED if made else default)
    else:
        for name in _annotations(cls):
            kind, required = typed(name), name in cls.__required_keys__
            # `__required_keys__` misses these markers when annotations are postponed.
            while (marker := getattr(get_origin(kind), "_name", "")).endswith(("Required", "Only")):
                required = required if marker == "ReadOnly" else marker == "Required"
                kind = get_args(kind)[0]
            yield Member(name, kind, REQUIRED if required else _UNSTATED)


def _empty_stand_in(name: str, cls: type | None = None) -> Any:
    import typing_extensions

    make: Callable[..., Any] = typing_extensions.TypedDict  # type: ignore[assignment]
    blank = make(name, {}, total=False)
    # A misspelt optional field must be an error, not a silent default.
    own = getattr(cls, "__pydantic_config__", {})
    blank.__pydantic_config__ = {"extra": "forbid", "allow_inf_nan": False, **own}
    doc = cls.__doc__ if cls else None
    # Skip the docstring that `dataclass` generates.
    blank.__doc__ = None if not doc or doc.startswith(f"{name}(") else doc
    return blank


def _add_fields(blank: Any, members: Iterable[Member], seen: dict[Any, Any]) -> Any:
    from pydantic import Field
    from pydantic.fields import FieldInfo

    fields = {}
    for name, kind, default, description in members:
        kind, *notes = get_args(kind) if get_origin(kind) is Annotated else (kind,)
        kind, required = _stand_in(kind, seen), default is REQUIRED
        options: dict[str, Any] = {}
        if description := next((note for note in notes if isinstance(note, str)), description):
            options["description"] = description
        if isinstance(default, FieldInfo):
            notes, required = [*notes, default], default.is_required()
        elif not required:
            if default is None and kind is not Any:  # `x: str = None` is still common.
                kind = typing.Optional[kind]  # noqa: UP045
            with suppress(DataError):
                if _is_plain(default):
                    options["json_schema_extra"] = {"default": copy.deepcopy(freeze(default))}
                    if isinstance(default, list | dict | set):  # pydantic copies it for each call.
                        options["default"] = default
        kind = Annotated[kind, Field(**options), *notes]
        fields[name] = typing.Required[kind] if required else kind
    blank.__annotations__ = fields
    return blank


def _is_plain(value: object) -> bool:
    """Whether a default is worth showing. Other objects are sentinels, or may hold secrets."""
    if isinstance(value, float):
        return abs(value) < float("inf")
    modules = ("datetime", "decimal", "uuid")
    plain = (str, int, list, tuple, dict, set, frozenset, enum.Enum, types.NoneType)
    return isinstance(value, plain) or type(value).__module__ in modules
