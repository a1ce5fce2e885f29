"""A folder of documents, read as short passages."""

from __future__ import annotations

import os
import re
import stat
import unicodedata
from collections import deque
from collections.abc import Iterable, Iterator
from operator import attrgetter
from pathlib import Path

import attrs

from rath._base.jsonvalue import well_formed
from rath.errors import ConfigError, DataError, RathError
from rath.search.formats import READERS, not_read
from rath.search.pieces import MAX_BYTES, Block, pieces

_TITLE_CHARS = 200

Stamp = tuple[int, int, int]
"""A file's size, and when its content and its status last changed, in nanoseconds."""


@attrs.frozen
class Passage:
    """A piece of a file, with the headings that it stands under, outermost first."""

    headings: tuple[str, ...]
    body: str


def walk(
    folder: Path,
    problems: dict[str, str],
    suffixes: tuple[str, ...] = tuple(READERS),
    *,
    follow_links: bool = True,
    outside_links: bool = False,
) -> Iterator[tuple[str, Stamp]]:
    """Yield each document's relative path and its stamp, for detecting changes.

    Hidden files are skipped. A file with an unsupported extension, or one that cannot be examined,
    is added to `problems` under its path. Without `follow_links`, a link to a folder counts as a
    file. Without `outside_links`, a link that leads out of the folder is a problem too.

    Raises:
        ConfigError: The folder itself cannot be listed.
    """
    waiting = deque([""])
    seen = set()  # A link may lead back to its own parent.
    while waiting:
        prefix = waiting.popleft()
        path = os.path.join(folder, prefix)
        try:
            status = os.stat(path)
            if (identity := (status.st_dev, status.st_ino or os.path.realpath(path))) in seen:
                continue
            seen.add(identity)
            with os.scandir(path) as listing:
                entries = sorted(listing, key=attrgetter("name"))
        except OSError as error:
            if not prefix:
                raise _no_folder(folder, error) from error
            problems[prefix] = f"cannot be listed ({error.strerror})."
            continue
        for entry in entries:
            if (name := entry.name).startswith((".", "~$")):  # Word's lock files start with ~$.
                continue
            try:
                if entry.is_symlink() and not outside_links and _leads_out(entry.path, folder):
                    problems[prefix + name] = (
                        "is a link that leads out of the folder. Copy what it points to, or to "
                        "search it in place, pass outside_links=True."
                    )
                elif entry.is_dir(follow_symlinks=follow_links):
                    # Visit links last, so that a folder is indexed under its real name.
                    enqueue = waiting.append if entry.is_symlink() else waiting.appendleft
                    enqueue(f"{prefix}{name}/")
                elif name.lower().endswith(suffixes):
                    status = entry.stat()
                    yield prefix + name, (status.st_size, status.st_mtime_ns, status.st_ctime_ns)
                else:
                    problems[prefix + name] = not_read(name)
            except OSError as error:
                problems[prefix + name] = f"cannot be read ({error.strerror})."


def _leads_out(link: str, folder: Path) -> bool:
    return not Path(os.path.realpath(link)).is_relative_to(os.path.realpath(folder))


def _no_folder(folder: Path, error: OSError) -> ConfigError:
    problem = {FileNotFoundError: "does not exist", NotADirectoryError: "is not a folder"}.get(
        type(error), f"cannot be listed ({error.strerror})"
    )
    return ConfigError(f"Cannot search {folder}: it {problem}. Name a folder that you can read.")


def in_words(problems: dict[str, str]) -> list[str]:
    """A sentence for each of the problems that `walk` found."""
    return [f"{readable(name)} {problem}" for name, problem in problems.items()]


def no_text(folder: Path, problems: list[str]) -> ConfigError:
    """The error for a folder in which nothing could ever be found."""
    advice = f"There is no text to search in {folder}. Add text, HTML, PDF, CSV or Office files."
    return ConfigError(" ".join([advice, *problems[:3]]))


def readable(name: str) -> str:
    """A file's name, without the bytes in it that are not text."""
    return os.fsencode(name).decode(errors="replace")


def read_passages(path: Path, name: str) -> list[Passage]:
    """The passages of one file, which errors call `name`.

    Raises:
        RathError: It cannot be read, or its reader is not installed.
    """
    try:
        status = path.stat()
        if not stat.S_ISREG(status.st_mode):
            raise DataError(f"{name} is not a regular file.")
        if status.st_size > MAX_BYTES:
            raise DataError(f"{name} is over {MAX_BYTES >> 20} MiB. Split it.")
        blocks = list(READERS[path.suffix.lower()](path.read_bytes(), name))
    except RathError:
        raise
    except Exception as error:  # On a damaged file, the readers' libraries raise anything.
        reason = f"{type(error).__name__}: {error}"[:200]
        raise DataError(f"{name} cannot be read ({reason}).") from error
    passages = [
        Passage(trail, _composed(piece))
        for trail, body in _sections(blocks)
        for piece in pieces(body)
    ]
    if not passages:
        raise DataError(f"{name} holds no text. If it is a scan, run OCR on it.")
    return passages


def _composed(text: str) -> str:
    """Normalise a short text to NFC. A long run of accents would take quadratic time."""
    return unicodedata.normalize("NFC", well_formed(text))


def _sections(blocks: Iterable[Block]) -> Iterator[tuple[tuple[str, ...], str]]:
    trail: dict[int, str] = {}
    lines: list[str] = []
    for level, text in (*blocks, (-1, "")):
        title = " ".join(text.split()) if level else ""
        if len(title) > _TITLE_CHARS or (level >= 0 and not title):
            lines.append(text)
            continue
        title, body = _composed(title), re.sub(r"\n{3,}", "\n\n", "\n".join(lines))
        if body.strip():
            yield tuple(trail.values()), body
        elif trail and level <= max(trail) and title != trail[max(trail)]:
            *parents, last = trail.values()  # No later passage will carry this heading.
            yield tuple(parents), last
        trail = {above: kept for above, kept in trail.items() if above < level} | {level: title}
        lines = []
