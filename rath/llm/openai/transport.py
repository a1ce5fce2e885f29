"""Sends the openai package's requests through aiohttp, where no proxy is involved.

The package's own aiohttp transport imports a second HTTP stack and reads the system's certificates
again, which costs a process 3 MiB and its first request about 80 ms.
"""

import ssl
from collections.abc import AsyncIterator

import aiohttp
import httpx2

_PIECE_BYTES = 2**14


class DirectTransport(httpx2.AsyncBaseTransport):
    """The connections of the running loop. Redirects, cookies and decoding are left to httpx2."""

    def __init__(self, tls: ssl.SSLContext | bool, keepalive_seconds: float) -> None:
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=keepalive_seconds, ssl=tls),
            cookie_jar=aiohttp.DummyCookieJar(),
            auto_decompress=False,
        )

    async def handle_async_request(self, request: httpx2.Request) -> httpx2.Response:
        limits = request.extensions.get("timeout", {})
        timeout = aiohttp.ClientTimeout(
            sock_connect=limits.get("connect"), sock_read=limits.get("read")
        )
        try:
            body: bytes | httpx2.AsyncByteStream | httpx2.SyncByteStream = request.content
        except httpx2.RequestNotRead:  # An upload, which aiohttp frames by itself.
            body = request.stream
            request.headers.pop("transfer-encoding", None)
        try:
            response = await self._session.request(
                request.method,
                str(request.url),
                headers=request.headers.multi_items(),
                data=body or None,
                allow_redirects=False,
                timeout=timeout,
            )
        except aiohttp.ClientError as error:
            raise _translated(error) from error
        return httpx2.Response(
            response.status, headers=response.raw_headers, stream=_Body(response), request=request
        )

    async def aclose(self) -> None:
        await self._session.close()


class _Body(httpx2.AsyncByteStream):
    def __init__(self, response: aiohttp.ClientResponse) -> None:
        self._response = response

    async def __aiter__(self) -> AsyncIterator[bytes]:
        try:
            while piece := await self._response.content.read(_PIECE_BYTES):
                yield piece
        except aiohttp.ClientError as error:
            raise _translated(error) from error

    async def aclose(self) -> None:
        self._response.release()  # This drops the connection unless the body has ended.
        await self._response.wait_for_close()


def _translated(error: aiohttp.ClientError) -> httpx2.TransportError:
    kind = httpx2.TimeoutException if isinstance(error, TimeoutError) else httpx2.NetworkError
    return kind(str(error) or type(error).__name__)
