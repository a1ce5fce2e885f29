"""The protocol of a model that maps texts to vectors."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Protocol, runtime_checkable

if TYPE_CHECKING:
    from numpy.typing import ArrayLike


@runtime_checkable
class Encoder(Protocol):
    """Anything that maps texts to vectors, where similar texts point the same way."""

    def embed(self, texts: Sequence[str]) -> ArrayLike:
        """Return one vector for each text. This may be called from several threads at once."""
