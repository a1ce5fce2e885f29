"""Keeps a command from writing over a file that it, or the user's code, has read."""

import os
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any

from rath.errors import ConfigError

_watchers: list[set[str]] = []


@contextmanager
def watching_reads() -> Iterator[set[str]]:
    """Give a set that collects the paths which Python opens for reading meanwhile."""
    _install_hook()
    _watchers.append(paths := set[str]())
    try:
        yield paths
    finally:
        _watchers.pop()


@cache  # An audit hook cannot be removed, so a process gets only one.
def _install_hook() -> None:
    def hook(event: str, arguments: tuple[Any, ...]) -> None:
        if not _watchers or event not in ("open", "sqlite3.connect"):
            return
        only_writes = event == "open" and arguments[2] & os.O_WRONLY
        if isinstance(arguments[0], str | bytes | os.PathLike) and not only_writes:
            _watchers[-1].add(os.path.abspath(os.fsdecode(arguments[0])))

    sys.addaudithook(hook)


def check_outputs(outputs: Iterable[Path], inputs: Iterable[Path | str | None]) -> None:
    """Refuse an output that cannot be written, or is an input or an imported module's source."""
    sources = [vars(m).get("__file__") for m in [*sys.modules.values()] if type(m) is type(sys)]
    taken = [path for path in (*inputs, *sources) if isinstance(path, str | Path)]
    named: set[str] = set()
    for path in outputs:
        if os.path.isdir(path) or not os.path.isdir(path.parent):
            raise ConfigError(f"Cannot write {path}. Name a file in a folder that exists.")
        real = os.path.realpath(path)
        if real in named or (os.path.isfile(path) and any(_same(path, other) for other in taken)):
            raise ConfigError(
                f"{path} is named twice, or is read by this command or its target. "
                "Give each output a file of its own."
            )
        named.add(real)
        taken.append(path)


def _same(path: Path, other: Path | str) -> bool:
    with suppress(OSError, ValueError):
        return os.path.samefile(path, other)
    return False
