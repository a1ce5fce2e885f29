"""Listing and reading the files of one folder, and nothing outside it."""

from __future__ import annotations

import os
import stat
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from pathlib import Path

from rath.errors import DataError

MAX_FILE_BYTES = 10 << 20
_CLUTTER = ("__MACOSX", "__pycache__", "node_modules")


def is_skipped(name: str) -> bool:
    """Hidden files, such as `.env` and `.git`, and what tools leave behind."""
    return name.startswith(".") or name in _CLUTTER


class Folder:
    """A folder whose path contains no symlinks. Errors reveal only the path that was asked for."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def files(self) -> Iterator[str]:
        """Yield the paths that `read` accepts, a folder's own files before its subfolders'."""
        for top, folders, names in os.walk(self.path):
            folders[:] = sorted(name for name in folders if not is_skipped(name))
            for name in sorted(name for name in names if not is_skipped(name)):
                relative = Path(top, name).relative_to(self.path).as_posix()
                with suppress(DataError):
                    if os.path.isfile(self.path / self._resolved(relative)):
                        yield relative

    def read(self, name: str) -> bytes:
        """The content of the file at this relative path.

        Raises:
            DataError: It is outside the folder, hidden, missing, too large, or no regular file.
        """
        inside = self._resolved(name)
        try:
            with ExitStack() as stack:
                descriptor = self._open(inside, stack)
                if not stat.S_ISREG(os.fstat(descriptor).st_mode):
                    raise DataError(f"{name!r:.200} is not a regular file.")
                with open(descriptor, "rb", closefd=False) as file:
                    data = file.read(MAX_FILE_BYTES + 1)
        except OSError as error:
            raise DataError(f"{name!r:.200} cannot be read ({error.strerror}).") from None
        if len(data) > MAX_FILE_BYTES:
            raise DataError(f"{name!r:.200} is over the limit of {MAX_FILE_BYTES >> 20} MiB.")
        return data

    def _resolved(self, name: str) -> Path:
        """Where a path leads, relative to the folder."""
        inside = None
        # Checked before the disk is touched, since on Windows a path can name another machine.
        if (target := Path(os.path.normpath(self.path / name))).is_relative_to(self.path):
            with suppress(ValueError, OSError):  # A link leads outside, or it cannot be a path.
                inside = Path(os.path.realpath(target)).relative_to(self.path)
        if inside is None:
            raise DataError(f"{name!r:.200} does not lead to a file inside the skill's folder.")
        if any(part.startswith(".") for part in inside.parts):
            raise DataError(f"{name!r:.200} is hidden, and hidden files are never read.")
        return inside

    def _open(self, inside: Path, stack: ExitStack) -> int:
        """Open without following symlinks, in case one was added after the path was checked."""
        if os.open not in os.supports_dir_fd:  # Windows
            descriptor = os.open(self.path / inside, os.O_RDONLY | getattr(os, "O_BINARY", 0))
            stack.callback(os.close, descriptor)
            return descriptor
        flags = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK  # A pipe would wait for a writer.
        descriptor = os.open(self.path, flags)
        stack.callback(os.close, descriptor)
        for part in inside.parts:
            descriptor = os.open(part, flags, dir_fd=descriptor)
            stack.callback(os.close, descriptor)
        return descriptor
