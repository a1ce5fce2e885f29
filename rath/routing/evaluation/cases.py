"""What is evaluated: single requests and whole conversations."""

from __future__ import annotations

import os
import reprlib
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import attrs

from rath._base.jsonvalue import loads
from rath._base.text import decode_text
from rath.errors import DataError
from rath.routing.conversation import checked_request
from rath.routing.examples import Example, check_labels, numbered
from rath.session.session import Session

_MAX_BYTES = 20 * 2**20
_SHAPE = '[{"request": "...", "route": "...", "answer": "..."}, ...]'
_KEYS = (("request", "text"), ("route", "label"), ("answer",))


def _turns(turns: Iterable[tuple[str, str | None, str]]) -> tuple[tuple[str, str | None, str], ...]:
    rows = tuple(turns) if isinstance(turns, Iterable) else ()
    for row in rows or [None]:
        kinds = (str, str | None, str)
        if not (
            isinstance(row, tuple | list) and len(row) == 3 and all(map(isinstance, row, kinds))
        ):
            raise DataError(
                f"A conversation's turn is (request, route, answer), not {reprlib.repr(row)}."
            )
    return tuple((request, route, answer) for request, route, answer in rows)


@attrs.frozen
class Conversation:
    """A test case of several turns. Each turn sees the router's own earlier choices.

    Attributes:
        turns: For each turn: the user's request, its route or `None`, and the answer.
        where: Where it came from, such as `"dev.jsonl, line 7"`.
    """

    turns: tuple[tuple[str, str | None, str], ...] = attrs.field(converter=_turns)
    where: str = attrs.field(default="", eq=False, kw_only=True)


@attrs.frozen
class Case:
    """Turns that are routed in order. `start` is the first one's request, with any history."""

    start: str | Session
    turns: tuple[Example, ...]
    answers: tuple[str, ...] = ()


def as_cases(given: object, names: list[str]) -> list[Case]:
    """The argument of `evaluate` as cases, with each label spelt as the name that it matches."""
    pairs: list[Any] = []
    shapes: list[tuple[Session | None, tuple[str, ...]]] = []
    for number, item in numbered(given):
        where = f"Example {number}"
        if isinstance(item, Conversation):
            for turn, (text, route, _) in enumerate(item.turns, 1):
                pairs.append(Example(text, route, where=f"{item.where or where}, turn {turn}"))
            shapes.append((None, tuple(answer for _, _, answer in item.turns)))
        elif isinstance(item, tuple | list) and len(item) == 2 and isinstance(item[0], Session):
            checked_request(item[0], where)
            pairs.append(Example(item[0].user_text, item[1], where=where))
            shapes.append((item[0], ("",)))
        else:
            pairs.append(item)
            shapes.append((None, ("",)))
    checked, cases = iter(check_labels(pairs, names)), []
    for session, answers in shapes:
        turns = tuple(next(checked) for _ in answers)
        cases.append(Case(turns[0].text if session is None else session, turns, answers))
    return cases


def read_conversations(path: str | os.PathLike[str]) -> list[Conversation]:
    """Read conversations from JSON Lines with one on each line, or from one JSON array of them.

    A conversation is an array of objects with `request`, `route` and `answer`, or an object that
    has such an array as `turns`. `text` and `label` also name the first two keys.

    Raises:
        DataError: The file is unreadable, malformed or over 20 MiB.
    """
    records = _records(Path(path))
    if not records:
        raise DataError(f"{os.path.basename(path)} has no conversations. Write each as {_SHAPE}")
    return [_conversation(record, where) for where, record in records]


def holds_conversations(path: Path) -> bool:
    """Whether a test file has conversations, and not single requests."""
    try:
        records = _records(path, first_only=True)
    except DataError:
        return False
    if not records or not isinstance(turns := _turn_list(records[0][1]), list) or not turns:
        return False
    if not isinstance(turns[0], dict):
        return False
    if len(records) > 1 or turns is not records[0][1] or records[0][0] != path.name:
        return True
    # One array of objects is also how single requests are saved, so the file's name must decide.
    return path.suffix.lower() == ".jsonl" and "answer" in _lower_case(turns[0])


def _records(path: Path, *, first_only: bool = False) -> list[tuple[str, Any]]:
    """Each conversation's place and JSON. With `first_only`, later lines are not parsed."""
    try:
        if not path.is_file() or path.stat().st_size > _MAX_BYTES:
            raise DataError(f"{path} is not a file of at most {_MAX_BYTES >> 20} MiB.")
        text = decode_text(path.read_bytes(), path.name)
    except (OSError, ValueError) as error:
        if isinstance(error, DataError):
            raise
        raise DataError(f"Cannot read {path}: {getattr(error, 'strerror', error)}.") from error
    try:
        whole = loads(text)
    except DataError:
        lines = [(n, line) for n, line in enumerate(text.split("\n"), 1) if line.strip()]
        places = [(f"{path.name}, line {n}", line) for n, line in lines]
        return [
            (where, None if first_only and at else _parsed(line, where))
            for at, (where, line) in enumerate(places)
        ]
    if isinstance(whole, list) and whole and isinstance(_turn_list(whole[0]), list):
        return [(f"{path.name}, conversation {n}", item) for n, item in enumerate(whole, 1)]
    return [(path.name, whole)]


def _parsed(line: str, where: str) -> Any:
    try:
        return loads(line)
    except DataError as error:
        raise DataError(f"{where}: {error}") from None


def _lower_case(record: dict[str, Any]) -> dict[str, Any]:
    return {key.strip().casefold(): value for key, value in record.items()}


def _turn_list(record: Any) -> Any:
    return _lower_case(record).get("turns") if isinstance(record, dict) else record


def _conversation(record: Any, where: str) -> Conversation:
    turns = _turn_list(record)
    if not (isinstance(turns, list) and turns and all(isinstance(turn, dict) for turn in turns)):
        raise DataError(f"{where} is not a conversation such as {_SHAPE}")
    rows = []
    for number, turn in enumerate(map(_lower_case, turns), 1):
        request, route, answer = ([turn[k] for k in keys if k in turn] for keys in _KEYS)
        # Only the last turn may omit its answer. Earlier answers are the context for follow-ups.
        answer = answer or ([""] if number == len(turns) else [])
        if not len(request) == len(route) == len(answer) == 1:
            raise DataError(
                f'{where}, turn {number} needs one "request", one "route" (null if none fits) '
                f'and one "answer", and has the keys {[*turn]!r:.200}.'
            )
        rows.append((request[0], route[0], answer[0] or ""))
    try:
        return Conversation(tuple(rows), where=where)
    except DataError as error:
        raise DataError(f"{where}: {error}") from None
