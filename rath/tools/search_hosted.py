"""File search that the provider runs, and the upload that fills its vector store."""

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
from rath.errors import ConfigError, DataError, ProviderError
from rath.llm.provider import Provider, as_provider
from rath.tools.tool import Tool

if TYPE_CHECKING:
    from rath.llm.vector_store import VectorStores

MAX_RESULTS = 50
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


def hosted_tool(
    vector_store_ids: Iterable[str], *, name: str, description: str, limit: int
) -> Tool:
    """A search that the server runs within its reply. Raises `ConfigError` for a bad argument."""
    many = isinstance(vector_store_ids, Iterable) and not isinstance(vector_store_ids, str)
    ids = list(vector_store_ids) if many else []
    if not ids or not all(isinstance(id, str) and id.strip() for id in ids):
        raise ConfigError(
            f"vector_store_ids is a list such as ['vs_123'], not {vector_store_ids!r:.200}."
        )
    if type(limit) is not int or not 1 <= limit <= MAX_RESULTS:
        raise ConfigError(f"A hosted search's limit is from 1 to {MAX_RESULTS}, not {limit!r}.")

    async def not_a_function(**arguments: object) -> str:
        raise DataError(f"{name} is run by the server, and cannot be called as a function.")

    tool = Tool(name, description, {"type": "object"}, not_a_function)
    hosted = {"type": "file_search", "vector_store_ids": ids, "max_num_results": limit}
    tool._spec = attrs.evolve(tool._spec, hosted=hosted)
    return tool


@attrs.frozen
class Upload:
    """What became of a folder. Files are named by their path in it.

    Attributes:
        vector_store_id: The store, for `FileSearch(vector_store_ids=[...])`.
        indexed: The files that can now be searched.
        failed: For each other file, why not.
    """

    vector_store_id: str
    indexed: tuple[str, ...]
    failed: Mapping[str, str]


def upload_folder(
    folder: str | os.PathLike[str],
    *,
    provider: Provider | str | None = None,
    name: str | None = None,
    vector_store_id: str | None = None,
    max_wait: float = 600,
) -> Upload:
    """Upload a folder's documents to a vector store, and wait until they are indexed.

    Args:
        folder: Read with its subfolders. Hidden files and folders are left out.
        provider: OpenAI or Azure. By default `RATH_MODEL` if that is on Azure, and else OpenAI.
        name: The name of the new store. By default, the folder's.
        vector_store_id: An existing store to add to.
        max_wait: The seconds to wait for indexing, after the last upload.

    Raises:
        ConfigError: The folder has nothing to upload, or the provider has no vector stores.
        ProviderError: The store cannot be made or found.
    """
    from rath.llm.connect import on_openai_sdk
    from rath.llm.vector_store import VectorStores  # It imports openai.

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
    if not isinstance(folder, str | os.PathLike) or not os.path.isdir(os.path.expanduser(folder)):
        raise ConfigError(f"Cannot upload {folder!r}: it is not a folder.")
    root = Path(os.path.expanduser(folder))
    files, failed = _listed(root)
    if not 0 < len(files) <= MAX_FILES:
        raise ConfigError(
            f"{root.absolute()} has {len(files)} documents, and an upload takes 1 to {MAX_FILES}. "
            f"Their names end in one of: {' '.join(_SENT_AS)}"
        )
    stores = VectorStores(provider)
    store = str(block(lambda: stores.open(vector_store_id, name or root.resolve().name))["id"])
    failed |= block(lambda: _fill(stores, store, files, max_wait))
    indexed = tuple(filename for filename in files if filename not in failed)
    return Upload(store, indexed, FrozenDict(sorted(failed.items())))


def _listed(root: Path) -> tuple[dict[str, Path], dict[str, str]]:
    """The files to upload, and why the others are not."""
    files, failed = {}, {}

    def label(path: str | Path) -> str:
        return os.fsencode(Path(path).relative_to(root).as_posix()).decode(
            errors="backslashreplace"
        )

    def unlisted(error: OSError) -> None:
        failed[label(error.filename)] = f"It cannot be listed: {error.strerror}."

    for parent, folders, names in os.walk(root, onerror=unlisted):
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        links = [name for name in folders if Path(parent, name).is_symlink()]
        for path in (Path(parent, n) for n in sorted(names + links) if not n.startswith(".")):
            if not path.is_file():
                failed[label(path)] = "It is not a regular file, and links to folders are skipped."
            elif path.suffix.lower() not in _SENT_AS:
                failed[label(path)] = "File search does not index this type of file."
            elif not 0 < path.stat().st_size <= MAX_FILE_BYTES:
                failed[label(path)] = f"It is empty, or over {MAX_FILE_BYTES >> 20} MiB."
            else:
                files[label(path)] = path
    return files, failed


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
