"""Atomic replacement of a file."""

import errno
import os
import shutil
from contextlib import suppress
from pathlib import Path


def replace_file(path: Path, data: bytes) -> None:
    """Write a file so that a reader or a crash never sees part of it. Raises `OSError`.

    A link is followed, and an older file's permissions are kept.
    """
    target = Path(os.path.realpath(path))
    if target.exists() and not target.is_file():  # A rename would remove a pipe or a device.
        raise OSError(errno.EINVAL, "It is not a regular file")
    draft = target.with_name(f".rath-{os.urandom(8).hex()}.tmp")
    try:
        with draft.open("xb") as file:
            with suppress(FileNotFoundError):
                shutil.copymode(target, draft)
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(target)
    finally:
        with suppress(OSError):
            draft.unlink()
