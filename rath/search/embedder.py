"""From an `encoder=` setting to vectors that can be stored."""

from __future__ import annotations

import logging
import os
from collections.abc import Callable, Sequence
from importlib.util import find_spec
from typing import TYPE_CHECKING

from rath._base.extras import needs_extra
from rath.encoders.onnx import OnnxEncoder, load_encoder, unit_vectors
from rath.errors import ConfigError
from rath.llm.encoder import Encoder

if TYPE_CHECKING:
    from numpy.typing import ArrayLike

    from rath.search.passages import PassageIndex

logger = logging.getLogger("rath.tools.search")

_ENCODER_MODULES = ("huggingface_hub", "numpy", "onnxruntime", "tokenizers")
_PROBE = "How many days of paid leave does a new parent get, and who approves them?"


class Embedder:
    """An encoder whose vectors have length 1, and are the bytes of 32-bit floats.

    Attributes:
        probe: Its vector for one fixed sentence. This identifies the encoder, since the model
            behind a name can change.
    """

    def __init__(self, encoder: Encoder) -> None:
        self._embed: Callable[[Sequence[str]], ArrayLike] = encoder.embed
        if isinstance(encoder, OnnxEncoder):
            self._embed = encoder.embed_singly  # Batches would affect the rounding.
        [self.probe] = self.embed([_PROBE])

    def embed(self, texts: Sequence[str]) -> list[bytes]:
        """A vector for each text."""
        return [row.tobytes() for row in unit_vectors(self._embed, texts)]

    def made(self, probe: bytes) -> bool:
        """Whether this is the encoder that made a stored probe, perhaps on another machine."""
        import numpy as np

        return len(probe) == len(self.probe) and np.allclose(
            np.frombuffer(probe, np.float32), np.frombuffer(self.probe, np.float32), atol=2e-3
        )

    def key_in(self, store: PassageIndex) -> int:
        """The number under which an index file keeps this encoder's vectors."""

        def find() -> int | None:
            rows = store.rows("SELECT id, probe FROM encoders")
            return next((key for key, probe in rows if self.made(probe)), None)

        if (key := find()) is None:
            with store.writing():
                add = "INSERT INTO encoders (probe) VALUES (?)"
                key = find() or store.db.execute(add, (self.probe,)).lastrowid
        return key or 0


def check_encoder(encoder: object) -> None:
    """Raise `ConfigError` unless this can be an `encoder=`. Nothing is loaded."""
    if not isinstance(encoder, str | Encoder | None) or encoder == "":
        raise ConfigError(
            "encoder must be a Hugging Face id, a folder's name, an object with embed(texts), "
            f"or None, not {encoder!r}."
        )


def load_embedder(encoder: str | Encoder | None, feature: str) -> Embedder | None:
    """Load an `encoder=` setting. `None` means keyword search only. Errors name the `feature`."""
    if encoder == "auto":
        encoder = os.environ.get("RATH_SEARCH_ENCODER", "").strip() or "auto"
        if encoder.lower() == "none":
            return None
    if encoder == "auto":
        if not all(map(find_spec, _ENCODER_MODULES)):
            return None
        try:
            encoder = load_encoder()
        except ConfigError as error:
            logger.warning("%s uses keywords alone. %s", feature, error)
            return None
    if encoder is None:
        return None
    with needs_extra("search", f"{feature} with an encoder"):
        for module in _ENCODER_MODULES if isinstance(encoder, str) else ("numpy",):
            if not find_spec(module):  # Or else the error would name the `routing` extra.
                raise ImportError(f"No module named {module!r}")
    return Embedder(load_encoder(encoder) if isinstance(encoder, str) else encoder)
