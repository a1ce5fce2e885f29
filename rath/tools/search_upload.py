"""Uploading a folder to a provider's vector store."""

from __future__ import annotations

import asyncio
import dataclasses
import os
import time
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING

import attrs

from rath._base.jsonvalue import FrozenDict
from rath._base.threads import block, in_thread, together
from rath.errors import ConfigError, ProviderError
from rath.llm.provider import Provider, as_provider

if TYPE_CHECKING:
    from rath.llm.openai.vector_store import VectorStores

MAX_FILES = 10_000
MAX_FILE_BYTES = 512 * 2**20
_AT_ONCE = 4
_INDEXED = "c cpp cs css doc docx go html java js json md pdf php pptx py rb sh tex ts txt"
_SENT_AS = {f".{kind}": f".{kind}" for kind in _INDEXED.split()} | {
    ".markdown": ".markdown.md",
    ".mdx": ".mdx.md",
    ".htm": ".html",
    ".text": ".text.txt",
    ".rst": ".rst.txt",
}


@attrs.frozen
class Upload:
    """The result of `FileSearch.upload`. Files are named by their path within the folder.

    Attributes:
        vector_store_id: The store, for `FileSearch(vector_store_ids=[...])`.
        indexed: The files that can now be searched.
        failed: The reason that each remaining file was not indexed.
    """

    vector_store_id: str
    indexed: tuple[str, ...]
    failed: Mapping[str, str]


def upload_folder(
    root: Path,
    provider: Provider | str | None,
    name: str | None,
    vector_store_id: str | None,
    max_wait: float,
) -> Upload:
    """The work of `FileSearch.upload`."""
    from rath.llm.client import on_openai_sdk
    from rath.llm.openai.vector_store import VectorStores  # It imports openai.

    ambient = os.environ.get("RATH_MODEL", "").strip()
    provider = as_provider(provider) or Provider()
    if provider.model is None:
        model = ambient if ambient.startswith("azure/") else "FileSearch.upload"
        provider = dataclasses.replace(provider, model=model)
    if not on_openai_sdk(provider):
        raise ConfigError(
            f"{provider!r} has no vector stores. Upload to an openai/ or azure/ model, or search "
            "on this machine with rath.FileSearch(folder)."
        )
    if not isinstance(max_wait, int | float) or not max_wait >= 0:
        raise ConfigError(f"max_wait is a number of seconds, not {max_wait!r}.")
    if not os.path.isdir(root):
        raise ConfigError(f"Cannot upload {root}: it is not a folder.")
    files, failed = _listed(root)
    if not 0 < len(files) <= MAX_FILES:
        raise ConfigError(
            f"{root} has {len(files)} documents, and an upload takes 1 to {MAX_FILES}. "
            f"Their names end in one of: {' '.join(_SENT_AS)}"
        )
    stores = VectorStores(provider)
    store = str(block(lambda: stores.open(vector_store_id, name or root.resolve().name))["id"])
    failed |= block(lambda: _fill(stores, store, files, max_wait))
    indexed = tuple(filename for filename in files if filename not in failed)
    return Upload(store, indexed, FrozenDict(sorted(failed.items())))


def _listed(root: Path) -> tuple[dict[str, Path], dict[str, str]]:
    """The files to upload, and why the others are not."""
    from rath.search.documents import walk

    def label(name: str) -> str:
        return os.fsencode(name).decode(errors="backslashreplace")

    files, failed = {}, {}
    problems: dict[str, str] = {}
    for name, (size, _, _) in sorted(walk(root, problems, ("",), follow_links=False)):
        if not os.path.isfile(path := root / name):
            failed[label(name)] = "It is not a regular file, and links to folders are skipped."
        elif path.suffix.lower() not in _SENT_AS:
            failed[label(name)] = "File search does not index this type of file."
        elif not 0 < size <= MAX_FILE_BYTES:
            failed[label(name)] = f"It is empty, or over {MAX_FILE_BYTES >> 20} MiB."
        else:
            files[label(name)] = path
    return files, failed | {label(name): f"It {problem}" for name, problem in problems.items()}


async def _fill(
    stores: VectorStores, store: str, files: Mapping[str, Path], max_wait: float
) -> dict[str, str]:
    """Upload and index the files, and give the reasons of those that failed."""
    failed: dict[str, str] = {}
    waiting: dict[str, str] = {}  # The server's id for each file that it is still indexing.

    async def advance(filenames: Iterable[str]) -> None:
        for filename in filenames:
            try:
                if file_id := waiting.pop(filename, None):
                    state = await stores.file(store, file_id)
                else:
                    suffix = files[filename].suffix
                    sent_as = filename.removesuffix(suffix) + _SENT_AS[suffix.lower()]
                    state = await stores.add(
                        store, sent_as, await in_thread(files[filename].read_bytes)
                    )
            except (OSError, ProviderError) as error:
                failed[filename] = str(error)
                continue
            if state.get("status") == "in_progress":
                waiting[filename] = state["id"]
            elif state.get("status") != "completed":
                failed[filename] = stores.explain(state.get("last_error") or state.get("status"))

    async def sweep(filenames: Iterable[str]) -> None:
        shared = iter(list(filenames))
        await together(advance(shared) for _ in range(_AT_ONCE))

    await sweep(files)
    deadline, pause = time.monotonic() + max_wait, 0.05
    while waiting and (left := deadline - time.monotonic()) > 0:
        await asyncio.sleep(min(pause, left))
        pause = min(pause * 2, 5)
        await sweep(waiting)
    return failed | dict.fromkeys(waiting, f"It was still being indexed after {max_wait:g} s.")
