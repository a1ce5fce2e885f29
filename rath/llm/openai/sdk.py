"""Posts bytes through the openai package, on connections that each event loop keeps."""

import asyncio
import base64
import functools
import os
import re
import ssl
import sys
from collections.abc import AsyncIterator, Mapping
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from typing import Any, NamedTuple
from urllib.parse import parse_qsl, quote, unquote, urlsplit

import aiohttp
import attrs
import httpx2
import openai

from rath._base.jsonvalue import dumps, loads
from rath._base.loops import loop_local
from rath.errors import ConfigError, DataError
from rath.llm.failures import Failures
from rath.llm.openai.own_client import BlockingExchange, for_this_loop
from rath.llm.provider import Provider, ambient_headers, public_url

_AZURE_VERSION = "2024-10-21"
_PROXY_NAMES = [f"{kind}_proxy" for kind in ("http", "https", "all", "no")]
_PROXY_NAMES += [name.upper() for name in _PROXY_NAMES]
_CONNECT_SECONDS = 30


def _tls() -> ssl.SSLContext:
    # On Linux, the default of httpx2 reads the system's certificates again for every connection.
    if sys.platform != "linux" or not ssl.get_default_verify_paths().cafile:
        return httpx2.create_ssl_context()
    # aiohttp has read them already, which takes 30 ms. The name is private, and programs patch it.
    loaded = getattr(aiohttp.connector, "_SSL_CONTEXT_VERIFIED", None)
    if isinstance(loaded, ssl.SSLContext) and loaded.check_hostname:
        return loaded
    return ssl.create_default_context()


_TLS = _tls()


@attrs.frozen
class Endpoint:
    """Where a provider's requests go, and with which key.

    Attributes:
        official: Whether it is OpenAI's or Azure's own service.
        deployment: Whether it is one of Azure's URLs that take an `api-version`.
        foreign: Whether it is another's server, which gets nothing from OpenAI's variables.
        prefix: What goes in front of a path on the user's own instance.
    """

    url: str = attrs.field(repr=public_url)
    model: str
    key: str = attrs.field(repr=False)
    key_advice: str
    official: bool
    deployment: bool = False
    foreign: bool = False
    prefix: str = ""

    def failures(self, provider: Provider, path: str) -> Failures:
        """What makes the errors of a request to `path`."""
        return Failures(provider, public_url(self.url).rstrip("/") + path, self.key_advice)


def _env(*names: str) -> str:
    return next(filter(None, (os.environ.get(name, "").strip() for name in names)), "")


def _own_endpoint(provider: Provider, chat: bool) -> Endpoint:
    client, model = provider.client, re.sub("^(openai|azure)/", "", provider.model or "")
    if provider.base_url or provider.api_key:
        raise ConfigError("With client=, set base_url and api_key on that client, not on Provider.")
    if client.is_closed():
        raise ConfigError("The provider's client is closed. Pass one that is still open.")
    url, prefix = client.base_url, ""
    azure = isinstance(client, openai.AzureOpenAI | openai.AsyncAzureOpenAI)
    if azure and chat and not re.search("/deployments|/openai/v1/?$", url.path):
        prefix = f"/deployments/{quote(model, safe='')}"
    official = azure or f".{url.host}".endswith(".api.openai.com")
    advice = "Check the credentials of the client that you passed."
    return Endpoint(str(url).rstrip("/") + prefix, model, "", advice, official, prefix=prefix)


def endpoint_of(provider: Provider, *, chat: bool = True) -> Endpoint:
    """The endpoint that the provider and the environment name, or a `ConfigError`.

    On Azure, only Chat Completions lives under a deployment's URL.
    """
    if provider.client is not None:
        return _own_endpoint(provider, chat)
    model, key = provider.model or "", (provider.api_key or "").strip()
    if azure := model.startswith("azure/"):
        model, variable = model.removeprefix("azure/"), "AZURE_OPENAI_API_KEY"
        if not (url := provider.base_url or _env("AZURE_OPENAI_ENDPOINT")):
            raise ConfigError(
                f"{provider.model!r} needs an endpoint. Set AZURE_OPENAI_ENDPOINT, or pass "
                "base_url='https://RESOURCE.openai.azure.com'."
            )
    else:
        model, variable = model.removeprefix("openai/"), "OPENAI_API_KEY"
        url = provider.base_url or _env("OPENAI_BASE_URL") or "https://api.openai.com/v1"
    try:
        parts = urlsplit(url)
        valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        valid = False
    if not valid or not url.isprintable():
        raise ConfigError(f"{public_url(url)!r} is not a base URL. Write it like http://HOST/v1.")
    own = parts.scheme == "https" and f".{parts.hostname}".endswith(".api.openai.com")
    advice = f"Check api_key=, or {variable}."
    if foreign := bool(provider.base_url) and not (azure or own):
        advice = "Pass this server's key as api_key=. OPENAI_API_KEY is not sent to a base_url."
    else:
        key = key or _env(variable)
    if not key and not provider.headers and (own or (azure and not provider.base_url)):
        raise ConfigError(f"{provider.model!r} needs a key. Set {variable}, or pass api_key=.")
    if deployment := azure and not parts.path.rstrip("/").endswith("/openai/v1"):
        # The SDK would take the deployment from the JSON body, which it never sees here.
        root = re.sub(r"/openai(/.*)?$", "", parts.path.rstrip("/"))
        deployment = chat or "api-version=" in parts.query
        tail = f"/deployments/{quote(model, safe='')}" if chat else "" if deployment else "/v1"
        url = parts._replace(path=f"{root}/openai{tail}").geturl()
    return Endpoint(url, model, key, advice, own or azure, deployment, foreign)


class _Pool:
    """One loop's connections, and its latest SDK instances, which all share them."""

    def __init__(self) -> None:
        # To aiohttp, 0 is no limit. `None` would mean 100.
        limits = httpx2.Limits(max_connections=0, keepalive_expiry=30)
        self.http = openai.DefaultAioHttpClient(verify=_TLS, limits=limits)
        self.sdk = functools.lru_cache(32)(self._make)

    def _make(self, endpoint: Endpoint) -> openai.AsyncOpenAI:
        query = dict(parse_qsl(urlsplit(endpoint.url).query))
        options: dict[str, Any] = {
            "base_url": public_url(endpoint.url),
            "api_key": endpoint.key or "none",  # With no key, the SDK would read the environment.
            "default_query": query,
            "http_client": self.http,
            "max_retries": 0,
            "timeout": httpx2.Timeout(None, connect=_CONNECT_SECONDS),
        }
        if endpoint.foreign:
            omitted = {n: openai.omit for n in ambient_headers() if n.lower() != "authorization"}
            options["default_headers"] = omitted | {"Authorization": f"Bearer {options['api_key']}"}
        if not endpoint.deployment:
            return PreparedOpenAI(**options)
        version = query.get("api-version") or _env("OPENAI_API_VERSION") or _AZURE_VERSION
        return PreparedAzureOpenAI(api_version=version, **options)


def _headers(endpoint: Endpoint, provider: Provider) -> dict[str, Any]:
    for name, value in (("api_key", endpoint.key), *provider.headers.items()):
        sendable = isinstance(value, str) and value.isascii() and value.isprintable()
        if not sendable or not re.fullmatch(r"[\w!#$%&'*+.^`|~-]+", name, re.ASCII):
            raise ConfigError(f"{name!r} cannot be sent as a header. Give it one line of ASCII.")
    headers: dict[str, Any] = {}
    if provider.client is not None:
        pass  # It signs its requests itself.
    elif (url := urlsplit(endpoint.url)).username:
        login = unquote(f"{url.username}:{url.password or ''}").encode()
        headers["Authorization"] = f"Basic {base64.b64encode(login).decode()}"
    elif not endpoint.key and not endpoint.deployment:
        headers["Authorization"] = openai.omit
    return headers | {name.title(): value for name, value in provider.headers.items()}


async def _send(
    endpoint: Endpoint, own: Any, request: dict[str, Any], stack: AsyncExitStack
) -> Any:
    """The response, once its headers have come. `stack` closes it."""
    method = "post" if request.keys() & {"content", "body"} else "get"
    if isinstance(own, openai.OpenAI):
        exchange = BlockingExchange(lambda: getattr(own, method)(**request))
        stack.push_async_callback(exchange.aclose)
        await exchange.next()
        return exchange
    proxies = tuple(map(os.environ.get, _PROXY_NAMES))
    pool = await loop_local((_Pool, proxies), _Pool, lambda pool: pool.http.aclose())
    sdk = pool.sdk(endpoint) if own is None else for_this_loop(own, pool.http, stack)
    response = await getattr(sdk, method)(**request)
    stack.push_async_callback(response.aclose)
    return response


@asynccontextmanager
async def post(
    endpoint: Endpoint,
    path: str,
    body: bytes | Mapping[str, Any] | None,
    failures: Failures,
    headers: Mapping[str, str] | None = None,
) -> AsyncIterator[AsyncIterator[bytes]]:
    """Send `body`, and give the pieces of the response. Leaving early drops the connection.

    A mapping is the SDK's `body` and `files`, for it to encode. With `None`, it is a GET.

    Raises:
        ProviderError: There was no response in time, or its status is an error.
    """
    provider, failure = failures.provider, None
    options = {"headers": {**_headers(endpoint, provider), **(headers or {})}, "max_retries": 0}
    request = {"path": endpoint.prefix + path, "cast_to": httpx2.Response, "options": options}
    request |= {"stream": True, **({"content": body} if isinstance(body, bytes) else body or {})}
    async with AsyncExitStack() as stack:
        try:
            async with asyncio.timeout(provider.timeout):
                response = await _send(endpoint, provider.client, request, stack)
        except TimeoutError:
            failure = failures.silent()
        except openai.APIStatusError as error:
            refusal = error.response
            failure = failures.reported(refusal.text, error.status_code, refusal.headers)
        except (openai.APIConnectionError, httpx2.HTTPError, aiohttp.ClientError) as error:
            failure = failures.unreachable(error.__cause__ or error)
        if failure:
            raise failure
        pieces = response.aiter_bytes()
        stack.push_async_callback(pieces.aclose)
        yield pieces


async def fetch(
    provider: Provider,
    endpoint: Endpoint,
    path: str,
    body: bytes | Mapping[str, Any] | None,
    headers: Mapping[str, str],
) -> Any:
    """`post`, for a response that is one JSON object."""
    failures, failure = endpoint.failures(provider, path), None
    async with post(endpoint, path, body, failures, headers) as pieces:
        try:
            async with asyncio.timeout(provider.timeout):
                reply = b"".join([piece async for piece in pieces])
        except Exception as error:
            failure = failures.unreachable(error)
    if failure:
        raise failure
    with suppress(DataError):
        if isinstance(value := loads(reply.decode(errors="replace")), dict):
            if value.get("error"):
                raise failures.reported(value)
            return value
    raise failures.unreadable(reply)


async def embeddings(provider: Provider, texts: list[str]) -> Any:
    """One attempt at the vectors of `texts`: the reply as JSON, or a `ProviderError`."""
    endpoint, headers = endpoint_of(provider), {"Content-Type": "application/json"}
    body = dumps({"model": endpoint.model, "input": texts, **provider.extra}).encode()
    return await fetch(provider, endpoint, "/embeddings", body, headers)


_MAX_KINDS = 64


# For every request the package parses the URL three times and merges its headers four times, which
# is half of its CPU time. The classes below do that once for each path and set of headers, which is
# sound only for instances whose key never changes. `_build_request` is private to the package, so
# the first request of each kind is built both ways, and a difference turns the shortcut off.
class _Blank(NamedTuple):
    """The package's options and its request for one kind, without a body."""

    options: Any
    request: httpx2.Request

    def filled(self, body: bytes) -> httpx2.Request:
        headers = httpx2.Headers(self.request.headers, encoding="ascii")
        headers["Content-Length"] = str(len(body))
        url, stream = self.request.url, httpx2.ByteStream(body)
        made = httpx2.Request("POST", url, stream=stream, extensions=self.request.extensions)
        made.headers = headers
        made.read()
        return made


class _Prepared:
    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self._blanks: dict[object, _Blank | None] = {}

    async def post(self: Any, path: str, *, options: Any, **request: Any) -> Any:
        blank = self._blanks.get((path, *options["headers"].items()))
        if blank is None or "content" not in request:
            return await super().post(path, options=options, **request)  # type: ignore[misc]
        final = blank.options.model_copy(update={"content": request["content"]})
        return await self.request(request["cast_to"], final, stream=request["stream"])

    def _build_request(self, options: Any, *args: Any, **more: Any) -> Any:
        build: Any = super()._build_request  # type: ignore[misc]
        if not isinstance(body := getattr(options, "content", None), bytes):
            return build(options, *args, **more)
        kind = (options.url, *options.headers.items())
        if kind not in self._blanks:
            if len(self._blanks) >= _MAX_KINDS:
                self._blanks.clear()
            self._blanks[kind] = _blank(lambda given: build(given, *args, **more), options)
        blank = self._blanks[kind]
        return blank.filled(body) if blank else build(options, *args, **more)


def _blank(build: Any, options: Any) -> _Blank | None:
    """The blank for these options, if filling it gives just what the package would send."""
    with suppress(AttributeError, TypeError, httpx2.RequestNotRead):
        bare = options.model_copy(update={"content": b"", "idempotency_key": None})
        blank, theirs = _Blank(bare, build(bare)), build(options)
        ours = blank.filled(options.content)
        parts = ("method", "url", "headers", "content")
        if all(getattr(ours, part) == getattr(theirs, part) for part in parts):
            for name in [name for name in ours.headers if name.startswith("x-stainless-")]:
                del blank.request.headers[name]  # They describe this machine. No server needs them.
            return blank
    return None


class PreparedOpenAI(_Prepared, openai.AsyncOpenAI):  # type: ignore[misc]
    """For OpenAI, and servers like it."""


class PreparedAzureOpenAI(_Prepared, openai.AsyncAzureOpenAI):  # type: ignore[misc]
    """For an Azure deployment."""
