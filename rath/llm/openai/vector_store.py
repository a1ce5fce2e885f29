"""The requests that fill a vector store, on OpenAI and Azure."""

from typing import Any
from urllib.parse import quote

from rath._base.jsonvalue import dumps
from rath.llm.client import retried
from rath.llm.openai.json_requests import fetch
from rath.llm.openai.sdk import endpoint_of
from rath.llm.provider import Provider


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
        headers = {"Content-Type": kind, "OpenAI-Beta": "assistants=v2"}
        provider, endpoint = self._provider, self._endpoint
        reply = await retried(
            lambda: fetch(provider, endpoint, path, body, headers), provider.max_retries
        )
        if "id" not in reply:
            raise endpoint.failures(provider, path).unreadable(reply)
        return reply
