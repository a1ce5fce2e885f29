"""Strict JSON: reading it, writing it, and holding it as a value that cannot change."""

import base64
import hashlib
import json
import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NoReturn

import attrs

from rath.errors import DataError

MAX_DEPTH = 100
_MAX_INT_BITS = 14_000  # Python itself writes and reads no more than 4,300 digits.


def _refuse_change(self: object, *args: object, **kwargs: object) -> NoReturn:
    raise TypeError("This value is immutable. Copy it with dict(), list() or copy.deepcopy().")


class _Frozen:
    __slots__ = ()
    __setitem__ = __delitem__ = pop = clear = _refuse_change

    def __deepcopy__(self, memo: object) -> Any:
        """Return plain dicts and lists, because a deep copy is usually made to be changed."""
        return json.loads(dumps(self))


class FrozenDict(_Frozen, dict[str, Any]):
    """A JSON object that compares and serialises like a dict."""

    __slots__ = ()
    __ior__ = popitem = setdefault = update = _refuse_change

    def __hash__(self) -> int:  # type: ignore[override]
        return hash(frozenset(self.items()))

    def __reduce__(self) -> tuple[Any, ...]:
        return FrozenDict, (dict(self),)


class FrozenList(_Frozen, list[Any]):
    """A JSON array that compares and serialises like a list."""

    __slots__ = ()
    __iadd__ = __imul__ = append = extend = insert = remove = reverse = sort = _refuse_change

    def __hash__(self) -> int:  # type: ignore[override]
        return hash(tuple(self))

    def __reduce__(self) -> tuple[Any, ...]:
        return FrozenList, (list(self),)


def freeze(value: object, depth: int = 0, convert: Callable[[Any], object] | None = None) -> Any:
    """Convert `value` to strict, immutable JSON.

    Dates, decimals and the like become strings, as do NaN and the infinities. Bytes become their
    UTF-8 text, or else base64. attrs classes, dataclasses and pydantic models become objects. If
    given, `convert` is called first for each non-JSON object, and may return a replacement.

    Raises:
        DataError: The value has no JSON form, contains itself, or is nested too deeply.
    """
    if value is None or type(value) in (str, bool):
        return value
    if type(value) is int:
        if value.bit_length() > _MAX_INT_BITS:
            raise DataError("An integer has over 4,000 digits. Convert it to bytes or a string.")
        return value
    if isinstance(value, float):
        return float(value) if math.isfinite(value) else json.dumps(value)
    if depth >= MAX_DEPTH:
        raise DataError(f"The value holds itself, or is nested more than {MAX_DEPTH} levels deep.")
    if isinstance(value, Mapping):
        frozen = FrozenDict(
            (_key(k, convert), freeze(v, depth + 1, convert)) for k, v in value.items()
        )
        if len(frozen) != len(value):
            raise DataError("Two keys of a mapping are the same text in JSON, such as 1 and '1'.")
        return frozen
    if isinstance(value, list | tuple):
        return FrozenList(freeze(item, depth + 1, convert) for item in value)
    if isinstance(value, set | frozenset):
        return FrozenList(sorted((freeze(item, depth + 1, convert) for item in value), key=dumps))
    converted = convert(value) if convert else value
    return freeze(_simpler(value) if converted is value else converted, depth + 1, convert)


def as_tuple(items: Iterable[Any] | None) -> tuple[Any, ...]:
    """An attrs converter that turns any collection, or `None`, into a tuple."""
    return tuple(items or ())


def _key(key: object, convert: Callable[[Any], object] | None) -> str:
    frozen = freeze(key, convert=convert)
    return frozen if isinstance(frozen, str) else dumps(frozen)


def _simpler(value: Any) -> object:
    """Convert the outer layer of a non-JSON object. `freeze` converts what is inside."""
    if isinstance(value, bytes | bytearray | memoryview):
        try:
            return bytes(value).decode()
        except UnicodeDecodeError:
            return base64.b64encode(value).decode()
    if attrs.has(type(value)):
        return {field.alias: getattr(value, field.name) for field in attrs.fields(type(value))}
    if hasattr(value, "__dataclass_fields__") and not isinstance(value, type):
        import dataclasses

        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if hasattr(value, "model_dump") and not isinstance(value, type):
        return value.model_dump(by_alias=True)
    if hasattr(value, "tolist"):  # numpy's arrays and numbers
        return value.tolist()
    if hasattr(value, "keys") and hasattr(value, "__getitem__"):  # database rows
        return dict(value)

    from pydantic_core import PydanticSerializationError, to_jsonable_python

    try:
        return to_jsonable_python(value)
    except PydanticSerializationError:
        raise DataError(
            f"A value of type {type(value).__name__} has no JSON form. "
            "Convert it to a string, a dict or a dataclass."
        ) from None


def _refuse_constant(name: str) -> NoReturn:
    raise ValueError(f"{name} is not a JSON value")


def _finite(text: str) -> float:
    if math.isinf(number := float(text)):
        raise ValueError(f"the number {text:.40} is too large")
    return number


_DECODER = json.JSONDecoder(parse_constant=_refuse_constant, parse_float=_finite)
_ASCII = json.JSONEncoder(separators=(",", ":"), allow_nan=False)
_CANONICAL = json.JSONEncoder(separators=(",", ":"), allow_nan=False, sort_keys=True)


def loads(text: str) -> Any:
    """Parse strict JSON, or raise `DataError`."""
    try:
        return _DECODER.decode(text)
    except RecursionError:
        raise DataError("The JSON is nested too deeply.") from None
    except ValueError as error:
        raise DataError(f"Not valid JSON: {error}.") from None


def too_deep(value: Any) -> bool:
    """Whether a parsed JSON value is nested more than `MAX_DEPTH` levels deep."""
    level: list[Any] = [[value]]
    for _ in range(MAX_DEPTH + 1):
        groups = (each.values() if isinstance(each, dict) else each for each in level)
        if not (level := [v for group in groups for v in group if type(v) in (dict, list)]):
            return False
    return True


def dumps(value: object) -> str:
    """Write compact JSON in ASCII, so that any string survives any file or database."""
    return _ASCII.encode(value)


def well_formed(text: str) -> str:
    """Join surrogate pairs and replace lone surrogates with U+FFFD, so that it encodes as UTF-8.

    Surrogates come from JSON that was cut inside an emoji, and from undecodable file names.
    """
    if text.isascii():
        return text
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def digest(value: object) -> str:
    """128 bits of the SHA-256 of a JSON value, in hex. The order of keys does not matter."""
    return hashlib.sha256(_CANONICAL.encode(value).encode()).hexdigest()[:32]
