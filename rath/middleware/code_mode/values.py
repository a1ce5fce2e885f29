"""Values that come out of the sandbox, as JSON of a bounded size."""

import itertools
import json
from collections.abc import Iterable, Iterator
from typing import Any

import pydantic_monty as monty

from rath._base.jsonvalue import MAX_DEPTH, freeze
from rath.errors import DataError


def bounded_json(value: object, limit: int) -> str:
    """Serialise a value as JSON. If that exceeds `limit`, only its start is accurate.

    A small value can expand to a huge text, such as a list that contains another list twice at each
    of many levels. So the value is read only as far as the limit requires.

    Raises:
        ValueError: It has no JSON form.
    """
    return _text(_Reader(limit).read(value, 0))


def _text(plain: object) -> str:
    return json.dumps(plain, ensure_ascii=False, separators=(",", ":"))


class _Reader:
    def __init__(self, room: int) -> None:
        self._room = room

    def read(self, value: Any, depth: int) -> Any:
        if depth >= MAX_DEPTH:
            raise DataError(f"It is nested more than {MAX_DEPTH} levels deep.")
        self._room -= 1
        if isinstance(value, str):
            value = value[: max(self._room + 1, 0)]
            self._room -= len(value)
            return value
        if isinstance(value, int):
            self._room -= value.bit_length() // 8
        if value is None or isinstance(value, int | float):
            return value
        if isinstance(value, monty.MontyClassProxy):
            value = value.attributes
        if isinstance(value, dict):
            members = self._while_room(value.items())
            return {self._key(key, depth): self.read(item, depth + 1) for key, item in members}
        if isinstance(value, list | tuple | set | frozenset):
            items = [self.read(item, depth + 1) for item in self._while_room(value)]
            # Python's order of a set differs between processes, and a resume must make equal calls.
            return sorted(items, key=_order) if isinstance(value, set | frozenset) else items
        self._room += 1
        try:
            plain = freeze(value)
        except DataError:  # Such as a path or a class.
            plain = str(value)
        return self.read(plain, depth + 1)

    def _key(self, key: object, depth: int) -> str:
        return plain if isinstance(plain := self.read(key, depth + 1), str) else _text(plain)

    def _while_room(self, items: Iterable[Any]) -> Iterator[Any]:
        return itertools.takewhile(lambda _: self._room >= 0, items)


def _order(item: object) -> tuple[float, str]:
    return item if isinstance(item, int | float) else 0, _text(item)
