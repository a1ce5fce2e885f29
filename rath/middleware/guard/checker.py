"""Calling a user's check on text and on JSON."""

from __future__ import annotations

import inspect
import json
import re
import traceback
from collections.abc import Awaitable, Callable, Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from typing import Any, TypeVar

import attrs

from rath._base.jsonvalue import freeze, loads
from rath._base.threads import call_user_function, in_thread
from rath.errors import ConfigError, DataError, GuardError, Paused, RathError, RunError, StopRun
from rath.middleware.redact import Redactor, redact
from rath.tools.context import Context

T = TypeVar("T")
Check = Callable[[str, Context[Any]], str | Awaitable[str | None] | None]

_INLINE_CHARS = 2000  # Redacting more than this could hold up the event loop.
_ESCAPED = re.compile(r'["\\\x00-\x1f]')
_WORD = re.compile(r"\w{3,}")
_MAX_MESSAGE_CHARS = 1000


@attrs.frozen
class Checker:
    """One of a guard's checks, in one step of a run. With no `check`, it passes everything."""

    name: str
    check: Check | None
    ctx: Context[Any]

    @staticmethod
    def validate(name: str, check: object) -> None:
        """Raise `ConfigError` unless this can be called as a check."""
        fits = check is not redact
        try:
            with suppress(ValueError):  # A built-in function may have no signature.
                inspect.signature(check).bind("", None)  # type: ignore[arg-type]
        except TypeError:
            fits = False
        if not fits:
            raise ConfigError(
                f"Guard's {name}= takes one function of (text, ctx), such as rath.redact(), not "
                f"{check!r:.80}. For several checks, use several guards."
            )

    async def text(self, text: str) -> str:
        """Return the text, or the check's replacement for it."""
        if (check := self.check) is None or not text.strip():
            return text
        if isinstance(check, Redactor):
            return (await self._each([text]))[text]
        try:
            verdict = await call_user_function(check, text, self.ctx)
        except Exception as error:
            failure = self._scrubbed(text, error)
        else:
            if verdict is None or isinstance(verdict, str):
                return text if verdict is None else verdict
            failure = ConfigError(
                f"The {self.name} guard gave a {type(verdict).__name__}. A check returns None to "
                "pass, returns a string to replace, or raises rath.GuardError to block."
            )
        raise failure

    async def secondary(self, text: str) -> str:
        """Check secondary text, such as reasoning. If it is blocked, return `""` and continue."""
        with suppress(GuardError):
            return await self.text(text)
        return ""

    async def passing(self, items: Collection[T], text_of: Callable[[T], str]) -> list[T]:
        """Return the items whose text passes unchanged. If all do, that takes one check."""

        async def pass_together(some: Iterable[T]) -> bool:
            return await self.secondary(text := "\n".join(map(text_of, some))) == text

        if await pass_together(items):
            return list(items)
        return [item for item in items if len(items) > 1 and await pass_together([item])]

    async def value(self, value: Any, names: Collection[str] | None = None) -> Any:
        """Check a JSON value by passing its JSON text to the check.

        If the check returns text that is not JSON, that text becomes the value. But if a schema's
        property `names` are given, the structure must survive, so each string is then checked
        separately.
        """
        if self.check is None:
            return value
        if isinstance(value, str):  # Many tools give their JSON as a string.
            is_json = names is None and value.lstrip().startswith(("{", "["))
            return await (self.json(value, None) if is_json else self.text(value))
        texts = list(dict.fromkeys(text for text in texts_in(value) if text not in (names or ())))
        if isinstance(self.check, Redactor):
            return _replaced(value, await self._each(texts))
        # In JSON text, the `n` of `\n` hides the beginning of the word that follows it.
        escaped = {text: text for text in texts if _ESCAPED.search(text)}
        if await self.text(joined := "\n".join(escaped)) != joined:
            value = _replaced(value, escaped := await self._each(escaped))
        if (new := await self.text(old := as_text(value))) == old:
            return value
        with suppress(DataError):
            parsed = freeze(loads(new))
            if {*texts_in(value)}.intersection(names or ()) <= {*texts_in(parsed)}:
                return parsed
        if names is None:
            return new
        rest = await self._each(text for text in texts if text not in escaped)
        found = any(text != checked for text, checked in (escaped | rest).items())
        return _replaced(value, rest) if found else new

    async def json(self, text: str, schema: Mapping[str, Any] | None) -> str:
        """Check JSON text. With a schema, the structure is preserved."""
        try:
            value = freeze(loads(text))
        except DataError:
            return await self.text(text)
        new = await self.value(value, None if schema is None else set(_property_names(schema)))
        # Parsing drops the first of two duplicate keys, so that one was not checked. Return the
        # original text only if it has none.
        if new == value and text.count('"') == as_text(value).count('"'):
            return text
        return new if isinstance(new, str) and not isinstance(value, str) else as_text(new)

    async def _each(self, texts: Iterable[str]) -> dict[str, str]:
        if not isinstance(check := self.check, Redactor):
            return {text: await self.text(text) for text in texts}
        listed = list(texts)

        def redacted() -> dict[str, str]:
            return {text: check(text) for text in listed}

        return redacted() if sum(map(len, listed)) <= _INLINE_CHARS else await in_thread(redacted)

    def _scrubbed(self, text: str, error: Exception) -> Exception:
        """Rebuild an error that the check raised, so that it does not quote the checked text."""
        kind, where = type(error), traceback.extract_tb(error.__traceback__)[-1]
        error.__cause__ = error.__context__ = None
        if isinstance(error, StopRun | Paused):
            return error
        words = set(_WORD.findall(text))

        def unless_quoted(found: re.Match[str]) -> str:
            # A quote may be cut short, or follow a line break that is written as an escape.
            word = found[0]
            return "***" if word in words or (len(word) > 4 and word[1:] in text) else word

        def safe(value: object) -> object:
            said = _WORD.sub(unless_quoted, str(value)[:_MAX_MESSAGE_CHARS])
            return value if said == str(value) else said

        plain = str | int | float | None
        facts = {name: safe(fact) for name, fact in vars(error).items() if isinstance(fact, plain)}
        note = f"The {self.name} guard raised this, at {where.filename}:{where.lineno}."
        return rebuilt_error(kind, str(safe(str(error))), facts, note)


def rebuilt_error(
    kind: type[Exception], message: str, facts: Mapping[str, Any], note: str
) -> Exception:
    """Build an error with this message, of the class `kind` if that works without `__init__`."""
    error: Exception = RunError(f"{kind.__name__}: {message}")
    with suppress(Exception):  # The class is the user's.
        made = kind.__new__(kind)
        made.args = (message,)
        vars(made).update(facts)
        if isinstance(made, RathError) or str(made) in (message, repr(message)):
            error = made
    error.__notes__ = [note] if note else []
    return error


def as_text(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, separators=(",", ":"))


def texts_in(value: Any) -> Iterator[str]:
    """The names, strings and numbers in a JSON value."""
    if isinstance(value, dict):
        yield from value
    if isinstance(value, dict | list):
        for inner in value.values() if isinstance(value, dict) else value:
            yield from texts_in(inner)
    elif not isinstance(value, bool | None):
        yield str(value)


def _replaced(value: Any, new: Mapping[str, str]) -> Any:
    if isinstance(value, list):
        return [_replaced(inner, new) for inner in value]
    if isinstance(value, dict):
        members: dict[str, Any] = {}
        for number, (name, inner) in enumerate(value.items(), 1):
            # Several keys may get the same label, and none may be lost.
            label = new.get(name, name)
            taken = label != name and (label in members or label in value)
            members[f"{label} {number}" if taken else label] = _replaced(inner, new)
        return members
    if isinstance(value, bool | None):
        return value
    return value if (text := new.get(str(value), str(value))) == str(value) else text


def _property_names(schema: Any) -> Iterator[str]:
    if isinstance(schema, dict) and isinstance(properties := schema.get("properties"), dict):
        yield from properties
    if isinstance(schema, dict | list):
        for inner in schema.values() if isinstance(schema, dict) else schema:
            yield from _property_names(inner)
