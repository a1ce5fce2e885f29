"""A form generated from a JSON Schema. It parses the input, which the store then validates."""

from __future__ import annotations

import datetime
import json
import re
from collections.abc import Iterator, Mapping
from typing import Any

import attrs
import streamlit as st

from rath._base.jsonvalue import loads
from rath._base.terminal import one_line
from rath.errors import DataError
from rath.ui.reply import draw_note

Schema = Mapping[str, Any]
_ABSENT: Any = object()
# Beyond these limits a value is typed as JSON, because a schema can be recursive.
_MAX_DEPTH = 3
_MAX_FIELDS = 50
# Keeps a value while its card is off the page.
_KEPT: dict[str, Any] = {"persist_state": "session"}


@attrs.frozen
class _Field:
    """One input widget of a form.

    Attributes:
        path: The names of the properties that lead to its value.
        blank: The value of an empty widget. `_ABSENT` leaves the property out.
    """

    key: str
    path: tuple[str, ...]
    label: str
    schema: Schema
    initial: Any
    required: bool
    blank: Any

    @property
    def choices(self) -> list[Any]:
        """The allowed values, or for an array the allowed items."""
        if self.schema.get("type") == "boolean":
            return [True, False]
        return list(self.schema.get("enum", ()))

    @property
    def kind(self) -> str:
        kind, value = self.schema.get("type"), self.initial
        unset = value is _ABSENT or value is None
        if self.choices and kind == "array":
            fits = unset or (isinstance(value, list) and all(v in self.choices for v in value))
            return "several" if fits else "json"
        if self.choices:
            return "choice" if unset or value in self.choices else "json"
        if kind == "string" and self.schema.get("format") == "date" and unset:
            return "date"
        if kind == "string":
            return "text" if unset or isinstance(value, str) else "json"
        return "number" if kind in ("integer", "number") else "json"

    @property
    def start(self) -> Any:
        """The widget's value before the user has changed it."""
        unset = self.initial is _ABSENT or self.initial is None
        match self.kind:
            case "choice" | "date":
                return None if unset else self.choices.index(self.initial)
            case "several":
                return [] if unset else [self.choices.index(value) for value in self.initial]
            case "text":
                return "" if unset else self.initial
        return "" if unset else json.dumps(self.initial, ensure_ascii=False, indent=2)

    def draw(self, label_visibility: str) -> None:
        # Streamlit renders a label as Markdown. Without punctuation, it cannot load an image or
        # contain a directive.
        label = re.sub(r"[!-/:-@\[-`{-~]", " ", one_line(self.label, 100)).strip() or "Value"
        label += "" if self.required else " (optional)"
        options = {"key": self.key, "label_visibility": label_visibility, **_KEPT}
        numbers, start = range(len(self.choices)), self.start
        match self.kind:
            case "choice":
                st.selectbox(label, numbers, start, self._choice, **options)
            case "several":
                st.multiselect(label, numbers, start, self._choice, **options)
            case "date":
                limits = datetime.date(1900, 1, 1), datetime.date(2200, 1, 1)
                st.date_input(label, None, *limits, format="YYYY-MM-DD", **options)
            case "json":
                st.text_area(label, start, placeholder="JSON", **options)
            case "text" if "\n" in start or len(start) > 80:
                st.text_area(label, start, **options)
            case kind:
                hint = self._expected() if kind == "number" else self.schema.get("format")
                hint = hint or (None if self.path else self.label)
                st.text_input(label, start, placeholder=hint and one_line(hint), **options)
        if description := self.schema.get("description"):
            draw_note(str(description))

    def _choice(self, at: int) -> str:
        if isinstance(value := self.choices[at], bool):
            return "Yes" if value else "No"
        return one_line(value if isinstance(value, str) else json.dumps(value))

    def _expected(self) -> str:
        names = {"integer": "a whole number", "number": "a number, such as 12.5"}
        return names.get(str(self.schema.get("type")), "JSON")

    def read(self) -> Any:
        held, kind = st.session_state.get(self.key, self.start), self.kind
        if held == self.start and self.initial is not _ABSENT:
            return self.initial  # A widget cannot hold every value exactly.
        if held is None or (isinstance(held, str) and not held.strip()):
            if kind == "text" and self.blank is _ABSENT and self.initial is not _ABSENT:
                return held
            if self.required:
                raise DataError(f"{self.label} is missing.")
            return self.blank
        match kind:
            case "choice":
                return self.choices[held]
            case "several":
                return [self.choices[at] for at in held]
            case "date":
                return held.isoformat()
            case "text":
                return held
        try:
            return loads(re.sub(r"^(-?)0+(?=\d)", r"\1", held.strip()))
        except DataError:
            raise DataError(f"{self.label} must be {self._expected()}.") from None


class Form:
    """The widgets for one value.

    Args:
        key: The prefix of the widgets' keys.
        label: The label to use if the value is not an object.
        initial: The value to start from. By default, the schema's defaults.
    """

    def __init__(self, key: str, schema: Schema, label: str, initial: Any = _ABSENT) -> None:
        self._key, self._root, self._label = key, schema, label
        self._objects: list[tuple[str, ...]] = []
        self._members = 0
        self._fields = list(self._walk(schema, (), (), initial, required=True))

    def draw(self) -> None:
        for field in self._fields:
            field.draw("visible" if field.path else "collapsed")

    def read(self) -> Any:
        """Return the entered value. Raises a `DataError` that names the invalid field."""
        found: dict[tuple[str, ...], Any] = {path: {} for path in self._objects}
        found |= {field.path: field.read() for field in self._fields}
        for path, value in found.items():
            if path and value is not _ABSENT:
                found[path[:-1]][path[-1]] = value
        return found[()]

    def _walk(
        self,
        schema: Any,
        path: tuple[str, ...],
        titles: tuple[str, ...],
        initial: Any,
        required: bool,
    ) -> Iterator[_Field]:
        schema, nullable = self._resolved(schema)
        initial = schema.get("default", _ABSENT) if initial is _ABSENT else initial
        given = initial if isinstance(initial, Mapping) else {}
        members: dict[str, Any] = {**dict.fromkeys(given), **schema.get("properties", {})}
        certain = isinstance(initial, Mapping) or (required and not nullable)
        small = len(path) < _MAX_DEPTH and self._members + len(members) <= _MAX_FIELDS
        if members and "properties" in schema and certain and small:
            self._objects.append(path)
            self._members += len(members)
            for name in {**schema["properties"], **members}:
                member, needed = members[name], name in schema.get("required", ())
                title = isinstance(member, Mapping) and member.get("title")
                where = (*path, name), (*titles, str(title or name.replace("_", " ").capitalize()))
                yield from self._walk(member, *where, given.get(name, _ABSENT), needed)
            return
        if schema.get("type") == "array":
            schema = {**schema, "enum": self._resolved(schema.get("items"))[0].get("enum", ())}
        elif "type" not in schema and isinstance(initial, str):
            schema = {**schema, "type": "string"}
        # Emptying a field that had a value must not bring that value back.
        needed = not nullable and (required or initial is not _ABSENT)
        label, blank = " · ".join(titles) or self._label, None if nullable else _ABSENT
        key = f"{self._key}-{json.dumps(path).encode().hex()}"
        yield _Field(key, path, label, schema, initial, needed, blank)

    def _resolved(self, schema: Any, depth: int = 0) -> tuple[Schema, bool]:
        """Resolve `$ref` and drop a `null` alternative. Also return whether null was allowed."""
        if not isinstance(schema, Mapping) or depth > _MAX_DEPTH:
            return {}, False
        rest = {name: value for name, value in schema.items() if name not in ("$ref", "anyOf")}
        inner, nullable = None, False
        if "$ref" in schema:
            inner = self._root.get("$defs", {}).get(schema["$ref"].removeprefix("#/$defs/"))
        elif "anyOf" in schema:
            options = [option for option in schema["anyOf"] if option != {"type": "null"}]
            nullable = len(options) < len(schema["anyOf"])
            inner = options[0] if len(options) == 1 else None
        elif "const" in schema:
            rest["enum"] = [schema["const"]]
        target, also = self._resolved(inner, depth + 1)
        return {**target, **rest}, nullable or also
