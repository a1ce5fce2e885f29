"""How a classifier uses its encoder."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from rath._base.progress import progress_bar
from rath.encoders.endpoint import EndpointEncoder
from rath.encoders.onnx import OnnxEncoder, load_encoder, unit_vectors
from rath.errors import ConfigError
from rath.llm.encoder import Encoder
from rath.llm.provider import Provider

if TYPE_CHECKING:
    from rath.routing.classifier.kernel import Floats

_STEP = 384  # Texts between two updates of the progress bar. An endpoint takes 96 at once.


def resolved(encoder: object) -> Encoder:
    """Resolve an `encoder=` argument to an encoder, or raise `ConfigError`."""
    if isinstance(encoder, Provider):
        return EndpointEncoder(encoder)
    if isinstance(encoder, str | os.PathLike) and (name := os.fspath(encoder)):
        if re.match("(openai|azure)/", name) and not Path(name).is_dir():
            raise ConfigError(f"For an embeddings endpoint, pass encoder=rath.Provider({name!r}).")
        return load_encoder(name)
    if isinstance(encoder, Encoder) and not isinstance(encoder, type):
        return encoder
    raise ConfigError(
        "encoder must be a Hugging Face id, a folder, a Provider, or an object with "
        f"embed(texts), not {'an empty name' if encoder == '' else type(encoder).__name__}."
    )


def name_of(encoder: Encoder) -> str:
    """What a classifier's file calls the encoder."""
    if isinstance(encoder, EndpointEncoder):
        return str(encoder.provider.model)
    return encoder.name if isinstance(encoder, OnnxEncoder) else type(encoder).__name__


def is_local(encoder: Encoder) -> bool:
    """Whether its name is enough to load it again."""
    return isinstance(encoder, OnnxEncoder)


def is_cut(encoder: Encoder, text: str) -> bool:
    """Whether the encoder truncates this text. A custom encoder is assumed not to."""
    return isinstance(encoder, OnnxEncoder | EndpointEncoder) and encoder.cuts(text)


def vectors_of(encoder: Encoder, texts: Sequence[str]) -> Floats:
    """The unit vectors that a classifier learns from and judges."""
    embed = encoder.features if isinstance(encoder, OnnxEncoder) else encoder.embed
    return unit_vectors(embed, texts)


class Embeddings:
    """The vectors of the texts that a fit needs. Each distinct text is embedded once."""

    def __init__(self, encoder: Encoder, *, progress: bool) -> None:
        self.encoder, self._progress = encoder, progress
        self._vectors: dict[str, Floats] = {}

    def add(self, texts: Sequence[str]) -> None:
        """Embed those that are new."""
        new = [text for text in dict.fromkeys(texts) if text not in self._vectors]
        if not new:
            return
        with progress_bar("Embedding", len(new), wanted=self._progress, transient=True) as advance:
            if isinstance(self.encoder, OnnxEncoder):  # It sorts all texts into batches itself.
                self._keep(new, unit_vectors(partial(self.encoder.features, done=advance), new))
                return
            for at in range(0, len(new), _STEP):
                some = new[at : at + _STEP]
                self._keep(some, vectors_of(self.encoder, some))
                advance(len(some))

    def _keep(self, texts: Sequence[str], rows: Floats) -> None:
        if rows.shape[1] != len(next(iter(self._vectors.values()), rows[0])):
            raise ConfigError("The encoder must return rows of one length for all texts.")
        self._vectors.update(zip(texts, rows, strict=True))

    def get(self, texts: Sequence[str]) -> Floats:
        """A row for each text."""
        import numpy as np

        self.add(texts)
        return np.array([self._vectors[text] for text in texts])
