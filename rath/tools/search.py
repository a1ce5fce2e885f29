"""Search over documents, as a tool."""

from __future__ import annotations

import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rath.errors import ConfigError, DataError
from rath.events import FileSearchDone, FileSearchStarted, SearchResult
from rath.llm.encoder import Encoder
from rath.tools.context import Context
from rath.tools.hosted import hosted_tool
from rath.tools.search_upload import Upload, upload_folder
from rath.tools.tool import Tool, tool

if TYPE_CHECKING:
    from rath.llm import Provider
    from rath.search.index import Index

_MAX_HOSTED_RESULTS = 50


class FileSearch:
    """A tool that searches a folder, or a provider's vector stores. Pass it in `tools=`.

    A folder's Markdown, text, HTML, CSV, PDF, Word, Excel and PowerPoint files are indexed on the
    first search. Later searches pick up any changes. Other files, and files that cannot be read,
    are logged and skipped.

    Args:
        folder: The folder to search, with its subfolders. The search runs in this process.
        vector_store_ids: The provider's vector stores to search, instead of a folder.
        name: The tool's name. Two searches on one agent need different names.
        description: Tells the model what the documents are.
        limit: The maximum number of passages that one search returns to the model.
        encoder: The embedding model: a Hugging Face id, a folder, an `Encoder`, or `None` for
            keyword search only. `"auto"` uses `RATH_SEARCH_ENCODER` if it is set, and otherwise the
            default model if the `search` extra is installed.
        index_dir: Where the index is kept. By default, in rath's cache folder.
        progress: Whether long indexing shows a bar, if stderr is a terminal.
        outside_links: Whether to follow symbolic links that lead out of the folder. The model can
            then read whatever they point to.

    Raises:
        ConfigError: An option is wrong, or the folder is missing or holds no document.
    """

    def __init__(
        self,
        folder: str | os.PathLike[str] | None = None,
        *,
        vector_store_ids: Sequence[str] | None = None,
        name: str = "file_search",
        description: str = "Search the documents, and get the passages that match best.",
        limit: int = 5,
        encoder: str | Encoder | None = "auto",
        index_dir: str | os.PathLike[str] | None = None,
        progress: bool = True,
        outside_links: bool = False,
    ) -> None:
        self._limit = checked_limit(limit)
        self._name, self._description = name, description
        self._hosted: Tool | None = None
        self._index: Index | None = None
        if (folder is None) == (vector_store_ids is None):
            raise ConfigError(
                "FileSearch needs either the path of a folder or vector_store_ids=[...], not both."
            )
        if vector_store_ids is not None:
            if encoder != "auto" or index_dir is not None:
                raise ConfigError("encoder= and index_dir= are for a folder, not vector_store_ids.")
            self._hosted = _hosted_search(vector_store_ids, name, description, limit)
            return
        from rath.search import documents, embedder, index  # Keeps sqlite3 out of `import rath`.

        embedder.check_encoder(encoder)
        root = checked_folder(folder, "FileSearch")
        problems: dict[str, str] = {}
        if not any(documents.walk(root, problems, outside_links=outside_links)):
            raise documents.no_text(root, documents.in_words(problems))
        home = None if index_dir is None else checked_folder(index_dir, "index_dir=")
        self._index = index.Index(root, encoder, home, progress, outside_links=outside_links)

    @staticmethod
    def upload(
        folder: str | os.PathLike[str],
        *,
        provider: Provider | str | None = None,
        name: str | None = None,
        vector_store_id: str | None = None,
        max_wait: float = 600,
    ) -> Upload:
        """Upload a folder to a provider's vector store, and report the files that failed.

        Args:
            folder: Uploaded with its subfolders. Hidden files and folders are left out, and so are
                links that lead out of it.
            provider: OpenAI or Azure. By default `RATH_MODEL` if that is on Azure, and else OpenAI.
            name: The name of the new store. By default, the folder's.
            vector_store_id: A store to add to, in place of a new one.
            max_wait: How many seconds to wait for indexing after the last upload.

        Raises:
            ConfigError: The folder has nothing to upload, or the provider has no vector stores.
            ProviderError: The store cannot be made or found.
        """
        root = checked_folder(folder, "FileSearch.upload")
        return upload_folder(root, provider, name, vector_store_id, max_wait)

    def index(self) -> tuple[str, ...]:
        """Bring the index up to date now, so that the first search need not wait for it.

        Returns:
            One message for each skipped file, with its name and the reason.

        Raises:
            ConfigError: The search is hosted, the folder holds no text, or the encoder or the
                index's folder cannot be used.
        """
        return self._local().update()

    def search(self, query: str, limit: int = 5) -> list[SearchResult]:
        """Return the best passages, best first, each with its headings. No chat model is called.

        Raises:
            ConfigError: For the same reasons as `index`.
        """
        query, limit = checked_query(query), checked_limit(limit)
        return list(self._local().search(query, limit).values())

    def as_tool(self) -> Tool:
        """The tool. Each search sends `FileSearchStarted` and `FileSearchDone`."""
        if self._hosted is not None:
            return self._hosted

        def file_search(query: str, ctx: Context[Any]) -> str:
            """Search the documents.

            Args:
                query: The words to look for.
            """
            ctx._emit(FileSearchStarted(ctx.call_id))
            results = self._local().search(query, self._limit)
            ctx._emit(FileSearchDone(ctx.call_id, (query,), tuple(results.values())))
            # A file's passages go together and in reading order: a rule, and then its exceptions.
            files = {result.filename: "" for result in results.values()}
            for _, result in sorted(results.items()):
                files[result.filename] += f"\n{result.text}\n"
            found = "\n".join(f"[{name}]{text}" for name, text in files.items()).rstrip()
            return found or "No passage matches. Try other words, or say that you found nothing."

        return tool(file_search, name=self._name, description=self._description)

    def _local(self) -> Index:
        if self._index is None:
            raise ConfigError(
                "A hosted FileSearch is run by the provider, during a model's turn. Pass it in "
                "tools=, or use FileSearch(folder) to index and search without a model."
            )
        return self._index


def _hosted_search(
    vector_store_ids: Iterable[str], name: str, description: str, limit: int
) -> Tool:
    """A search that the server runs within its reply."""
    many = isinstance(vector_store_ids, Iterable) and not isinstance(vector_store_ids, str)
    ids = list(vector_store_ids) if many else []
    if not ids or not all(isinstance(id, str) and id.strip() for id in ids):
        raise ConfigError(
            f"vector_store_ids is a list such as ['vs_123'], not {vector_store_ids!r:.200}."
        )
    if limit > _MAX_HOSTED_RESULTS:
        raise ConfigError(
            f"A hosted search's limit is from 1 to {_MAX_HOSTED_RESULTS}, not {limit}."
        )
    hosted = {"type": "file_search", "vector_store_ids": ids, "max_num_results": limit}
    return hosted_tool(name, description, hosted)


def checked_folder(folder: object, taker: str) -> Path:
    """What a program passed as a folder, as an absolute path, or a `ConfigError`."""
    if not isinstance(folder, str | os.PathLike) or folder == "" or "\0" in str(folder):
        raise ConfigError(f"{taker} needs the path of a folder, not {folder!r}.")
    return Path(os.path.expanduser(folder)).absolute()


def checked_query(query: str) -> str:
    """What a program passed as a search's query, or a `DataError`."""
    if not isinstance(query, str):
        raise DataError(f"A search query is a string, not {type(query).__name__}.")
    return query


def checked_limit(limit: int) -> int:
    """What a program passed as a search's limit, or a `ConfigError`."""
    if not isinstance(limit, int) or limit is True or limit < 1:
        raise ConfigError(f"A search's limit must be a whole number from 1, not {limit!r}.")
    return limit
