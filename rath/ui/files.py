"""Uploaded attachments and downloadable artifacts."""

from __future__ import annotations

import base64
import io
import json
import re
from collections.abc import Sequence
from contextlib import suppress

from rath._base.terminal import one_line
from rath.errors import DataError
from rath.llm.parts import MAX_ATTACHMENT_BYTES, SHOWN_TYPES, Artifact, File, Image, name_of
from rath.ui.markup import tag, text

Attachment = Image | File
MAX_MIB = MAX_ATTACHMENT_BYTES // 2**20
MAX_FILES = 20
_MAX_PIXELS = 50_000_000  # A small file can hold a picture that takes gigabytes to decode.
_PREVIEW = 480, 320


def attachment(name: str, data: bytes) -> Attachment:
    """Convert an uploaded file to a message part."""
    file = File(data, filename=name)
    is_image = file.media_type in SHOWN_TYPES and file.media_type != "application/pdf"
    return Image(data, filename=name) if is_image else file


def check_attachments(parts: Sequence[Attachment]) -> None:
    """Raise `DataError` unless these can go with one message."""
    if len(parts) > MAX_FILES or sum(len(part.data or b"") for part in parts) > MAX_MIB * 2**20:
        raise DataError(f"A message takes up to {MAX_FILES} files, and {MAX_MIB} MiB in all.")
    if empty := [name_of(part) for part in parts if part.data == b""]:
        raise DataError(f"The file {empty[0]} is empty.")


def attachments_html(parts: Sequence[Attachment]) -> str:
    """Render a preview of each image and the name of each file, without giving any a URL."""
    shown = []
    for part in parts:
        name = text(one_line(name_of(part), 120))
        if isinstance(part, Image) and part.data and (preview := _preview(part.data)):
            shown.append(f'<img src="data:image/png;base64,{preview}" alt="{name}" title="{name}">')
        else:
            shown.append(tag("span", "step", tag("span", "label", "File"), name))
    return tag("div", "files", *shown) if shown else ""


def _preview(data: bytes) -> str | None:
    from PIL import Image as pillow
    from PIL import ImageOps

    unreadable = OSError, ValueError, SyntaxError, pillow.DecompressionBombError
    formats = "PNG", "JPEG", "GIF", "WEBP"
    with suppress(*unreadable), pillow.open(io.BytesIO(data), formats=formats) as image:
        if image.width * image.height <= _MAX_PIXELS:
            image.thumbnail(_PREVIEW)
            ImageOps.exif_transpose(image).convert("RGBA").save(small := io.BytesIO(), "PNG")
            return base64.b64encode(small.getvalue()).decode()
    return None


def as_file(artifact: Artifact) -> tuple[str, bytes]:
    """An artifact's file name and content. The browser replaces any forbidden characters."""
    data, suffix = artifact.data, ""
    if not isinstance(data, bytes):
        suffix = ".txt" if isinstance(data, str) else ".json"
        written = data if isinstance(data, str) else json.dumps(data, indent=2, ensure_ascii=False)
        data = written.encode(errors="backslashreplace")
    name = one_line(artifact.label) or "artifact"
    has_extension = re.search(r"\.\d{0,3}[A-Za-z][A-Za-z0-9+]{0,15}$", name)
    return name if has_extension else name + suffix, data
