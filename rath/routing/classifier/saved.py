"""A classifier's file: a line of JSON, then 32-bit floats, then the SHA-256 of both.

The floats are the probe, the fields of `Ridge` in order, the trials, and then the fields of
`FollowUpModel` if there are any. Every later release must read them.
"""

import hashlib
import math
from contextlib import suppress
from pathlib import Path
from typing import Any

import attrs
import numpy as np

from rath._base.files import replace_file
from rath._base.jsonvalue import dumps, loads
from rath.errors import DataError
from rath.routing.classifier.followup import FollowUpModel
from rath.routing.classifier.kernel import Floats
from rath.routing.classifier.model import Model
from rath.routing.classifier.ridge import Ridge, widened

_FORMAT, _VERSION = "rath.classifier", 2
_MAX_BYTES, _MAX_HEADER = 256 << 20, 4 << 20
_DIGEST = 32


@attrs.frozen(eq=False)
class Saved:
    """What a file holds.

    Attributes:
        encoder: The encoder's name, for people to read unless it is `local`.
        local: Whether `encoder` is a Hugging Face id or a folder.
        probe: The vector of one fixed sentence, used to check that the same encoder is loaded.
    """

    encoder: str
    local: bool
    probe: Floats
    model: Model

    def matches(self, probe: Floats) -> bool:
        """Whether a probe comes from the same encoder, allowing for 8-bit rounding."""
        return probe.shape == self.probe.shape and bool(np.linalg.norm(probe - self.probe) < 0.3)


def write(path: Path, saved: Saved) -> None:
    """Replace the file in one step, or raise `DataError`."""
    model = saved.model
    arrays = [saved.probe, *attrs.astuple(model.ridge, recurse=False), model.trials]
    arrays += attrs.astuple(model.follow_ups, recurse=False) if model.follow_ups else ()
    header = {"format": _FORMAT, "version": _VERSION, "encoder": saved.encoder}
    header |= {"local": saved.local, "labels": model.labels, "untested": model.untested}
    header |= {"corrections": model.corrections, "shapes": [array.shape for array in arrays]}
    line = dumps(header).encode() + b"\n"
    data = b"".join([line, *(array.astype("<f4").tobytes() for array in arrays)])
    if len(line) > _MAX_HEADER or len(data) + _DIGEST > _MAX_BYTES:
        raise DataError("The classifier is too large to save. Use shorter vectors or labels.")
    try:
        replace_file(path, data + hashlib.sha256(data).digest())
    except OSError as error:
        raise DataError(f"Cannot save the classifier as {path}: {error.strerror}.") from error


def read(path: Path) -> Saved:
    """The file's contents, or a `DataError`."""
    try:
        if path.stat().st_size > _MAX_BYTES:
            raise DataError(f"{path} is over {_MAX_BYTES >> 20} MiB, so it is no classifier.")
        with path.open("rb") as file:
            line = file.readline(_MAX_HEADER)
            header = _header(path, line)
            rest = file.read(_MAX_BYTES)
    except OSError as error:
        raise DataError(f"Cannot read the classifier {path}: {error.strerror}.") from error
    body = rest[:-_DIGEST]
    if hashlib.sha256(line + body).digest() != rest[-_DIGEST:]:
        raise DataError(f"The classifier {path} is damaged. Restore it, or fit and save it again.")
    return _contents(header, body)


def is_classifier(path: Path) -> bool:
    """Whether the file begins as one that `write` wrote."""
    with suppress(OSError, DataError), path.open("rb") as file:
        return bool(_header(path, file.readline(_MAX_HEADER)))
    return False


def _header(path: Path, line: bytes) -> dict[str, Any]:
    header = None
    with suppress(DataError):
        header = loads(line.decode(errors="replace"))
    if not isinstance(header, dict) or header.get("format") != _FORMAT:
        raise DataError(f"{path} is damaged, or is not a file that Classifier.save wrote.")
    if (version := header.get("version")) not in (1, _VERSION):
        raise DataError(
            f"{path} has format version {version!r:.20}, and this rath reads up to {_VERSION}. "
            "Use a newer rath, or fit and save it again."
        )
    return header


def _contents(header: dict[str, Any], body: bytes) -> Saved:
    numbers, shapes = np.frombuffer(body, "<f4"), header["shapes"]
    ends = np.cumsum([math.prod(shape) for shape in shapes])[:-1]
    probe, *parts = (a.reshape(s) for a, s in zip(np.split(numbers, ends), shapes, strict=True))
    ridge, trials, labels = Ridge(*parts[:5]), parts[5], header["labels"]
    if header["version"] == 1:
        ridge = _from_version_1(ridge)
    follow_ups = FollowUpModel(*parts[6:]) if parts[6:] else None
    untested, corrections = header.get("untested", False), header.get("corrections", {})
    model = Model(tuple(labels), ridge, follow_ups, trials, untested, corrections)
    return Saved(header["encoder"], header["local"], probe, model)


def _from_version_1(ridge: Ridge) -> Ridge:
    """Convert a model from format version 1, so that it predicts exactly as it did then."""
    sharpness, *scales = ridge.scales
    return attrs.evolve(
        ridge,
        weights=widened(ridge.weights, ridge.weights.shape[1] + 1),
        scales=np.array([sharpness, -10, *scales, 0], np.float32),
    )
