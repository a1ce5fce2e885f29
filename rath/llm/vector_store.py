"""The requests that fill a vector store, on OpenAI and Azure."""

from typing import Any
from urllib.parse import quote

from rath._base.jsonvalue import dumps, loads
from rath.errors import DataError
from rath.llm.openai_sdk import endpoint_of, fetch
from rath.llm.provider import Provider
from rath.llm.retry import retried


class VectorStores:
    """A provider's vector stores. Each method gives the server's object, which has an `id`."""

    def __init__(self, provider: Provider) -> None:
        self._provider, self._endpoint = provider, endpoint_of(provider, chat=False)

    async def open(self, store: str | None, name: str) -> Any:
        """The store with this id, or with `None` a new one."""
        if store is None:
            return await self._call(["vector_stores"], dumps({"name": name}).encode())
        return await self._call(["vector_stores", store])

    async def add(self, store: str, filename: str, data: bytes) -> Any:
        """Upload a file, and start to index it."""
        form = {"body": {"purpose": "assistants"}, "files": [("file", (filename, data))]}
        file = await self._call(["files"], form, "multipart/form-data")
        body = dumps({"file_id": file["id"]}).encode()
        return await self._call(["vector_stores", store, "files"], body)

    async def file(self, store: str, file_id: str) -> Any:
        """A file in a store, with its `status` and `last_error`."""
        return await self._call(["vector_stores", store, "files", file_id])

    def explain(self, error: object) -> str:
        """A file's `last_error`, as text that is safe to show."""
        return str(self._endpoint.failures(self._provider, "").reported(error))

    async def _call(
        self, steps: list[str], body: Any = None, kind: str = "application/json"
    ) -> Any:
        path = "".join(f"/{quote(str(step), safe='')}" for step in steps)
        failures = self._endpoint.failures(self._provider, path)
        headers = {"Content-Type": kind, "OpenAI-Beta": "assistants=v2"}
        reply = await retried(
            lambda: fetch(self._endpoint, path, body, failures, headers), self._provider.max_retries
        )
        try:
            if isinstance(value := loads(reply.decode(errors="replace")), dict) and "id" in value:
                return value
        except DataError:
            pass
        raise failures.unreadable(reply)
