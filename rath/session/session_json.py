"""The saved form of a session."""

from __future__ import annotations

from typing import Any

import attrs
from attrs.validators import deep_iterable, instance_of

from rath._base.jsonvalue import as_tuple, dumps, loads
from rath._base.text import decode_text
from rath.errors import DataError
from rath.llm.usage import Usage
from rath.session.chunk import Chunk, part_from_json, part_to_json
from rath.session.table import ChunkTable

FORMAT = "rath.session"
VERSION = 1
_LABELS = ("author", "model", "finish_reason", "response_id", "first_id")


@attrs.frozen
class Lineage:
    """The operation that made a session, and its parents' ids.

    The operations are `new`, `user`, `assistant`, `run` and `merge`.
    """

    operation: str = attrs.field(default="new", validator=instance_of(str))
    parents: tuple[str, ...] = attrs.field(
        default=(), converter=as_tuple, validator=deep_iterable(instance_of(str))
    )


def chunk_to_json(chunk: Chunk) -> dict[str, Any]:
    data: dict[str, Any] = {"kind": chunk.kind, "parts": [part_to_json(p) for p in chunk.parts]}
    data |= {name: value for name in _LABELS if (value := getattr(chunk, name)) is not None}
    if chunk.receipt is not None:
        data["receipt"] = chunk.receipt
    if chunk.usage is not None:
        data["usage"] = attrs.asdict(chunk.usage)
    return data


def chunk_from_json(data: dict[str, Any]) -> Chunk:
    fields = {**data, "parts": [part_from_json(part) for part in data["parts"]]}
    if not all(isinstance(data.get(name), str | None) for name in _LABELS):
        raise TypeError(f"{', '.join(_LABELS)} must be strings")
    if (usage := data.get("usage")) is not None:
        fields["usage"] = Usage(**usage)
        if not all(figure is None or _is_figure(figure) for figure in usage.values()):
            raise TypeError("usage must hold numbers below 2**63")
    return Chunk(**fields)


def _is_figure(value: object) -> bool:
    return isinstance(value, int | float) and abs(value) < 2**63


def write_session(table: ChunkTable, lineage: Lineage) -> str:
    head = {"format": FORMAT, "version": VERSION, "id": table.id, "lineage": attrs.asdict(lineage)}
    return dumps(head | {"chunks": [chunk_to_json(chunk) for chunk in table]})


def read_document(text: str | bytes, format: str, version: int, wanted: str) -> dict[str, Any]:
    """Parse a JSON object and check its format and version. `wanted` names it in errors."""
    data = loads(_decoded(text))
    if not isinstance(data, dict) or data.get("format") != format:
        raise DataError(f"This JSON is not {wanted}.")
    if data.get("version") != version:
        raise DataError(
            f"The JSON has format version {data.get('version')!r:.20}, and this rath reads "
            f"version {version}. Upgrade rath to open it."
        )
    return data


def read_session(text: str | bytes) -> tuple[ChunkTable, Lineage]:
    wanted = "a rath session. For OpenAI message dicts, use Session.from_messages"
    data = read_document(text, FORMAT, VERSION, wanted)
    where, chunks = "its header", []
    try:
        lineage, saved_id = Lineage(**data["lineage"]), data["id"]
        if isinstance(data["lineage"].get("parents"), str):
            raise TypeError("parents must be a list of ids")
        for at, chunk in enumerate(data["chunks"]):
            where = f"chunk {at}"
            chunks.append(chunk_from_json(chunk))
    except (KeyError, TypeError, ValueError) as error:
        cause = f"{error} is missing" if isinstance(error, KeyError) else error.args[0]
        raise DataError(f"The session is damaged at {where}: {cause!s:.200}") from None
    table = ChunkTable(chunks)
    if table.id != saved_id:
        raise DataError("The session's content does not match its id: it was edited or damaged.")
    return table, lineage


def _decoded(text: str | bytes) -> str:
    if isinstance(text, bytes | bytearray):
        text = decode_text(bytes(text), "The file")
    if not isinstance(text, str):
        raise DataError(f"from_json takes the JSON text, not a {type(text).__name__}.")
    return text.removeprefix("\ufeff")
