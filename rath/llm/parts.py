"""The parts that messages are made of."""

from __future__ import annotations

import base64
import os
from contextlib import suppress
from pathlib import Path
from typing import Any

import attrs
from attrs.validators import instance_of, optional

from rath._base.frames import labelled
from rath._base.jsonvalue import freeze
from rath.errors import ConfigError, DataError

MAX_ATTACHMENT_BYTES = 64 * 2**20
# What every API that takes attachments accepts.
SHOWN_TYPES = ("image/png", "image/jpeg", "image/gif", "image/webp", "application/pdf")
_STR = instance_of(str)
_SIGNATURES = {
    b"\x89PNG": "image/png",
    b"\xff\xd8\xff": "image/jpeg",
    b"GIF8": "image/gif",
    b"%PDF-": "application/pdf",
}


@attrs.frozen
class Text:
    """Plain text."""

    text: str = attrs.field(validator=_STR)


@attrs.frozen
class Reasoning:
    """What the model thought before it answered."""

    text: str = attrs.field(validator=_STR)


@attrs.frozen(init=False)
class _Attachment:
    """What `Image` and `File` share. It has either `data` or a `url`."""

    data: bytes | None = attrs.field(repr=False)
    url: str | None
    media_type: str | None
    filename: str | None

    def __init__(
        self,
        source: bytes | str | os.PathLike[str],
        *,
        media_type: str | None = None,
        filename: str | None = None,
    ) -> None:
        if not isinstance(media_type, str | None) or not isinstance(filename, str | None):
            raise DataError("An attachment's media_type and filename must be strings.")
        data = url = None
        if isinstance(source, bytes | bytearray | memoryview):
            data = bytes(source)
        elif isinstance(source, str) and source.lower().startswith(("http://", "https://")):
            url = source
        elif isinstance(source, str) and source.startswith("data:"):
            stated, data = _read_data_url(source)
            media_type = media_type or stated
        elif isinstance(source, str | os.PathLike):
            data, filename = _read_file(Path(source)), filename or Path(source).name
        else:
            raise DataError(
                f"An attachment is bytes, a path or a URL, not {type(source).__name__}. "
                "For an open file, pass file.read()."
            )
        if data is not None:
            if len(data) > MAX_ATTACHMENT_BYTES:
                raise DataError(f"{filename or 'The attachment'} is over the limit of 64 MiB.")
            media_type = media_type or _media_type(data, filename)
            if isinstance(self, Image) and not media_type.startswith("image/"):
                raise DataError(
                    f"{filename or 'The data'} is not a PNG, JPEG, GIF or WebP image. "
                    "Pass media_type=, or use rath.File."
                )
        self.__attrs_init__(data, url, media_type, filename)

    def as_url(self) -> str:
        """Its address, or its content as a `data:` URL."""
        if self.url is not None:
            return self.url
        return f"data:{self.media_type};base64,{base64.b64encode(self.data or b'').decode()}"


@attrs.frozen(init=False)
class Image(_Attachment):
    """A picture for the model to see: bytes, a path, or an `http(s):` or `data:` URL.

    A path is read at once. An `http(s):` URL is passed on to the provider. An unreadable source,
    or one over 64 MiB, raises `DataError`.
    """


@attrs.frozen(init=False)
class File(_Attachment):
    """A document for the model to read: bytes, a path, or an `http(s):` or `data:` URL.

    Sources and the size limit are the same as for `Image`. By default, `media_type` is detected
    from the content or the file name.
    """


def name_of(part: Image | File) -> str:
    """A name for an attachment, since servers demand one."""
    if isinstance(part, Image):
        return part.filename or "image"
    return part.filename or ("file.pdf" if part.media_type == "application/pdf" else "file")


def opened(part: Text | Image | File) -> Text | Image | File:
    """Convert a `File` that holds an image or text to `Image` or `Text`. Leave others unchanged."""
    if not isinstance(part, File):
        return part
    if (part.media_type or "").startswith("image/"):
        return Image(part.url or part.data or b"", media_type=part.media_type)
    if (text := text_in(part)) is not None:
        return Text(f"[The file {name_of(part)}:]\n{text}")
    return part


class UnreadableAttachment(ConfigError):
    """The model cannot take an image or a file that the conversation holds."""


def text_in(part: object) -> str | None:
    """The text of an attached text file. `None` for a PDF, a binary file or any other part."""
    if isinstance(part, File) and part.data is not None and part.media_type != "application/pdf":
        from rath._base.text import decode_text

        with suppress(DataError):
            return decode_text(part.data, "The file")
    return None


def _read_file(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            return file.read(MAX_ATTACHMENT_BYTES + 1)
    except (OSError, ValueError) as error:  # A NUL in the name raises `ValueError`.
        reason = getattr(error, "strerror", error)
        raise DataError(f"Cannot read {path!s:.300}: {reason}.") from None


def _read_data_url(url: str) -> tuple[str, bytes]:
    head, marker, body = url.removeprefix("data:").partition(";base64,")
    if not marker:
        raise DataError("A data: URL must have the form data:TYPE;base64,CONTENT.")
    try:
        return head, base64.b64decode(body, validate=True)
    except ValueError:
        raise DataError("The content of the data: URL is not valid base64.") from None


def _media_type(data: bytes, filename: str | None) -> str:
    import mimetypes

    if data[:4] == b"RIFF" and data[8:12] == b"WEBP":
        return "image/webp"
    found = next((kind for start, kind in _SIGNATURES.items() if data.startswith(start)), None)
    return found or mimetypes.guess_type(filename or "")[0] or "application/octet-stream"


@attrs.frozen
class ToolCall:
    """The model's request to run a tool. `arguments` is its raw text, which may be invalid JSON."""

    id: str = attrs.field(validator=_STR)
    name: str = attrs.field(validator=_STR)
    arguments: str = attrs.field(default="{}", validator=_STR)


@attrs.frozen
class ToolOutput:
    """The result of a tool call, as the model reads it."""

    call_id: str = attrs.field(validator=_STR)
    text: str = attrs.field(validator=_STR)
    name: str | None = attrs.field(default=None, validator=optional(_STR), kw_only=True)
    is_error: bool = attrs.field(default=False, validator=instance_of(bool), kw_only=True)


def _artifact_data(data: object) -> Any:
    if isinstance(data, bytes | bytearray | memoryview):
        return bytes(data)
    return freeze(data, convert=labelled)


@attrs.frozen
class Artifact:
    """Data that a tool returns to your program. The model never sees it.

    `data` is text, bytes or a JSON value. Anything else is converted to JSON, so that it is the
    same after the session is saved and loaded.
    """

    label: str = attrs.field(validator=_STR)
    data: Any = attrs.field(converter=_artifact_data)


@attrs.frozen(kw_only=True)
class Citation:
    """A source of an answer: a web page with its `url`, or a document with its `filename`."""

    url: str | None = attrs.field(default=None, validator=optional(_STR))
    filename: str | None = attrs.field(default=None, validator=optional(_STR))
    title: str | None = attrs.field(default=None, validator=optional(_STR))


@attrs.frozen
class Opaque:
    """JSON that only the provider named by `owner` understands, such as a reasoning signature."""

    owner: str = attrs.field(validator=_STR)
    data: Any = attrs.field(converter=freeze)
