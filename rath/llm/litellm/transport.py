"""Takes a request from litellm just before it would be sent.

litellm's stream makes up a finish reason and a usage for a reply that was cut. So where rath knows
the wire format, litellm only builds and signs the request, and rath sends it and reads the reply.
This needs nothing but the `client=` argument of `acompletion`, and the event hooks of httpx.
"""

import contextvars
import functools
import re
from collections.abc import AsyncIterator, Iterator
from contextlib import contextmanager
from typing import Any

import attrs
import httpx
import httpx2
import openai
from litellm.llms.custom_httpx.http_handler import AsyncHTTPHandler

from rath._base.loops import loop_local
from rath.llm.openai.sdk import proxy_for
from rath.llm.provider import ambient_headers

_FORMATS = {
    "chat": "/chat/completions$",
    "anthropic": "/v1/messages$|/anthropic/models/[^/]+:streamRawPredict$",
    "gemini": ":streamGenerateContent$",
    "bedrock": r"/converse-stream$|anthropic\.[^/]+/invoke-with-response-stream$",
    "ollama": "/api/chat$",
}
_TAIL_BYTES = 2**17


class Built(BaseException):
    """Carries a request out of litellm, which would treat an `Exception` as a failure."""

    def __init__(self, form: str | None, request: httpx.Request) -> None:
        self.form, self.request = form, request


@attrs.define
class Exchange:
    """One call of litellm.

    Attributes:
        tap: The reply that litellm reads by itself, if it is in a format that rath does not know.
    """

    tap: "Tap | None" = None

    @contextmanager
    def active(self) -> Iterator[None]:
        """Within this block, the handler's requests belong to this exchange."""
        token = _current.set(self)
        try:
            yield
        finally:
            _current.reset(token)


_current = contextvars.ContextVar[Exchange | None]("rath_litellm", default=None)


def _form_of(path: str) -> str | None:
    return next((name for name, end in _FORMATS.items() if re.search(end, path)), None)


async def _before_sending(request: httpx.Request) -> None:
    proxy_for(str(request.url))  # litellm would go past a SOCKS proxy, or fail without naming it.
    if _current.get():
        if form := _form_of(request.url.path):
            raise Built(form, request)
        request.headers["Accept-Encoding"] = "identity"  # So that the tap can read the reply.


async def _before_reading(response: httpx.Response) -> None:
    if (exchange := _current.get()) and isinstance(response.stream, httpx.AsyncByteStream):
        response.stream = exchange.tap = Tap(response.stream)


class Tap(httpx.AsyncByteStream):
    """Passes a body on, and keeps its end."""

    def __init__(self, body: httpx.AsyncByteStream) -> None:
        self._body, self.tail = body, bytearray()

    async def __aiter__(self) -> AsyncIterator[bytes]:
        async for piece in self._body:
            self.tail += piece
            del self.tail[:-_TAIL_BYTES]
            yield piece

    async def aclose(self) -> None:
        await self._body.aclose()


async def handler() -> AsyncHTTPHandler:
    """The running loop's `client=` for litellm, whose connections all of its requests share."""
    hooks: Any = {"request": [_before_sending], "response": [_before_reading]}
    make = functools.partial(AsyncHTTPHandler, event_hooks=hooks)
    return await loop_local(__name__, make, AsyncHTTPHandler.close)


def _take(request: httpx2.Request) -> httpx2.Response:
    url, headers = str(request.url), request.headers.multi_items()
    taken = httpx.Request(request.method, url, headers=headers, content=request.content)
    raise Built(_form_of(request.url.path), taken)


_OFFLINE = httpx2.AsyncClient(transport=httpx2.MockTransport(_take), trust_env=False)


def offline_sdk(url: str | None, key: str | None) -> openai.AsyncOpenAI:
    """The `client=` for a vendor that litellm reaches through the openai package.

    It raises `Built` in place of sending, and uses none of OpenAI's variables.
    """
    omitted: Any = {
        name: openai.omit for name in ambient_headers() if name.lower() != "authorization"
    }
    headers = omitted | {"Authorization": f"Bearer {key or 'none'}"}
    return openai.AsyncOpenAI(
        base_url=url, api_key=key or "none", default_headers=headers, http_client=_OFFLINE
    )


def with_body(request: httpx.Request, body: bytes) -> httpx.Request:
    """The same request with another body, and with no timeout but rath's own."""
    headers = request.headers.copy()
    headers["Content-Length"] = str(len(body))
    extensions = {"timeout": httpx.Timeout(None).as_dict()}
    return httpx.Request("POST", request.url, headers=headers, content=body, extensions=extensions)
