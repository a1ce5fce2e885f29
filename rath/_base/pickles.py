"""Loading old pickles of a class that has since gained fields."""

from collections.abc import Mapping
from typing import Any

import attrs


class Extensible:
    """A base for a frozen attrs class. A field that a pickle lacks gets its default."""

    __slots__ = ()

    def __getstate__(self: Any) -> Mapping[str, Any]:
        return attrs.asdict(self, recurse=False)

    def __setstate__(self: Any, state: Mapping[str, Any]) -> None:
        self.__init__(**state)
