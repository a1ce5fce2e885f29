"""The cache of quantised weights. Each model has one folder, written atomically under a lock."""

import asyncio
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
import threading
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from fnmatch import fnmatchcase
from pathlib import Path

import attrs

from rath._base.cache import cache_dir
from rath._base.jsonvalue import digest
from rath.errors import ConfigError

POLL_SECONDS = 0.05
# Change it when the quantisation changes, or when a new engine cannot read the old files.
_FORMAT = "q4k-1"
_MANIFEST = "rath-manifest.json"
_NEEDED = (
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "chat_template.jinja",
    "model*.safetensors",
    "model.safetensors.index.json",
)


def is_needed(filename: str) -> bool:
    """Whether the engine reads this file of a model."""
    return "/" not in filename and any(fnmatchcase(filename, pattern) for pattern in _NEEDED)


def lacking(filenames: list[str]) -> list[str]:
    """The files that a model must have, and that are not among these."""
    names = ("config.json", "tokenizer.json", "tokenizer_config.json", "model*.safetensors")
    return [name for name in names if not any(fnmatchcase(f, name) for f in filenames)]


@attrs.frozen
class Source:
    """A hub id, or a folder's absolute path. `stamp` changes when a folder's files do."""

    name: str
    stamp: str


def find_source(name: str) -> Source:
    """What follows `local/`, as a folder if there is one and otherwise as a hub id."""
    folder = Path(os.path.expanduser(name))
    if not os.path.isdir(folder):
        if not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", name, re.ASCII):
            raise ConfigError(
                f"{name!r} is neither a folder nor a Hugging Face model id. "
                "Write local/OWNER/NAME, local/./FOLDER or local//ABSOLUTE/FOLDER."
            )
        return Source(name, _FORMAT)
    try:
        files = {file.name: file.stat() for file in folder.iterdir() if is_needed(file.name)}
    except OSError as error:
        raise ConfigError(f"Cannot read the model folder {folder}: {error}") from error
    if missing := lacking(list(files)):
        raise ConfigError(
            f"The folder {folder} has no {', '.join(missing)}. "
            "Point local/ at a model in Hugging Face's safetensors layout."
        )
    state = sorted((file, stat.st_size, stat.st_mtime_ns) for file, stat in files.items())
    return Source(str(folder.resolve()), digest([_FORMAT, state]))


def say(text: str) -> None:
    """Tell the user at the terminal what they are waiting for."""
    print(f"rath: {text}", file=sys.stderr, flush=True)


def gist(error: object) -> str:
    """The engine's words for a failure, without the Rust backtrace that may follow them."""
    return re.split(r"\n\s+0: |\n[Ss]tack backtrace", str(error))[0].strip()[-500:]


def check(cancel: threading.Event) -> None:
    """Stop a worker thread, by raising, if its caller has cancelled."""
    if cancel.is_set():
        raise asyncio.CancelledError


Build = Callable[[Source, Path, threading.Event], None]


def build_in_child(source: Source, target: Path, cancel: threading.Event) -> None:
    """Download and quantise into `target`, in a process that ends when its stdin closes."""
    with subprocess.Popen(
        [sys.executable, "-P", "-m", "rath.llm.local.build", source.name, str(target)],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        env=os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))},
        start_new_session=True,  # It must outlive a signal to our group, to clean up.
    ) as child:
        assert child.stdin and child.stdout
        while child.poll() is None and not cancel.wait(POLL_SECONDS):
            pass
        child.stdin.close()
        problem = child.stdout.read().decode(errors="replace").strip()
    check(cancel)
    if child.returncode:
        raise ConfigError(problem or f"Preparing {source.name} failed (exit {child.returncode}).")


@contextmanager
def weights(
    source: Source, cancel: threading.Event, build: Build = build_in_child
) -> Iterator[Path]:
    """Yield the folder of verified weights, building it if needed. It is locked in the block."""
    from filelock import FileLock, Timeout

    home = cache_dir() / "models" / f"{Path(source.name).name[:60]}-{digest(source.name)[:12]}"
    ready = home / "weights"
    try:
        home.mkdir(parents=True, exist_ok=True)
        lock, waits = FileLock(home / "lock"), 0
        while not lock.is_locked:
            check(cancel)
            with suppress(Timeout):
                lock.acquire(timeout=POLL_SECONDS, poll_interval=POLL_SECONDS)
            if (waits := waits + 1) == 100:
                say(f"waiting for another process that is loading {source.name}")
        try:
            for litter in home.glob("partial-*"):
                shutil.rmtree(litter, ignore_errors=True)
            if not _is_sound(ready, source, cancel):
                if ready.exists():
                    say(f"the cache of {source.name} is out of date or damaged; rebuilding it")
                    shutil.rmtree(ready)
                partial = Path(tempfile.mkdtemp(prefix="partial-", dir=home))
                try:
                    build(source, partial, cancel)
                    manifest = {"stamp": source.stamp, "files": _checksums(partial, cancel)}
                    (partial / _MANIFEST).write_text(json.dumps(manifest))
                    partial.rename(ready)
                finally:
                    shutil.rmtree(partial, ignore_errors=True)
            yield ready
        finally:
            lock.release()
    except OSError as error:
        raise ConfigError(
            f"Cannot use the model cache {home}: {error}. "
            "Set RATH_CACHE_DIR to a writable folder with free space."
        ) from error


def _is_sound(folder: Path, source: Source, cancel: threading.Event) -> bool:
    try:
        manifest = json.loads((folder / _MANIFEST).read_bytes())
        return bool(
            manifest["stamp"] == source.stamp and manifest["files"] == _checksums(folder, cancel)
        )
    except (OSError, ValueError, LookupError, TypeError):
        return False


def _checksums(folder: Path, cancel: threading.Event) -> dict[str, int]:
    # Damaged weights load without complaint and then talk nonsense, so every byte is checked.
    sums = {}
    for path in folder.iterdir():
        if path.name != _MANIFEST and not path.name.startswith("."):
            crc = 0
            with path.open("rb") as file:
                while block := file.read(2**22):
                    check(cancel)
                    crc = zlib.crc32(block, crc)
            sums[path.name] = crc
    return sums
