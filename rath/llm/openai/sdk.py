"""Posts bytes through the openai package, on connections that each event loop keeps."""

import asyncio
import base64
import functools
import os
import re
import ssl
import sys
import urllib.request
from collections.abc import AsyncIterator, Mapping
from contextlib import AsyncExitStack, aclosing, asynccontextmanager
from typing import Any
from urllib.parse import parse_qsl, quote, unquote, urlsplit

import aiohttp
import attrs
import httpx2
import openai

from rath._base.http_logs import logged_url
from rath._base.loops import loop_local
from rath.errors import ConfigError
from rath.llm.failures import Failures
from rath.llm.openai.own_client import BlockingExchange, for_this_loop
from rath.llm.provider import Provider, ambient_headers, public_url

_AZURE_VERSION = "2024-10-21"
_PROXY_NAMES = [f"{kind}_proxy" for kind in ("http", "https", "all", "no")]
_PROXY_NAMES += [name.upper() for name in _PROXY_NAMES]
_CONNECT_SECONDS = _KEEPALIVE_SECONDS = 30
_PIECE_BYTES = 2**14


@functools.cache
def _tls() -> ssl.SSLContext:
    # On Linux, the default of httpx2 reads the system's certificates again for every connection.
    if sys.platform != "linux" or not ssl.get_default_verify_paths().cafile:
        return httpx2.create_ssl_context()
    return ssl.create_default_context()


def proxy_for(url: str) -> str | None:
    """The proxy that the environment names for a URL.

    Raises:
        ConfigError: It is a SOCKS proxy, which aiohttp cannot use.
    """
    proxies, parts = urllib.request.getproxies(), urlsplit(url)
    kind = parts.scheme if parts.scheme in proxies else "all"
    if not (proxy := proxies.get(kind)) or urllib.request.proxy_bypass(parts.netloc.split("@")[-1]):
        return None
    if proxy.lower().startswith("socks"):
        raise ConfigError(
            f"{kind.upper()}_PROXY names a SOCKS proxy, which rath cannot use to reach "
            f"{parts.hostname}. Set {parts.scheme.upper()}_PROXY to an http:// proxy, or add the "
            "host to NO_PROXY."
        )
    return proxy if "://" in proxy else f"http://{proxy}"


@attrs.frozen
class Endpoint:
    """Where a provider's requests go, and with which key.

    Attributes:
        official: Whether it is OpenAI's or Azure's own service.
        deployment: Whether it is one of Azure's URLs that take an `api-version`.
        foreign: Whether the server is not OpenAI's, and so must not receive OpenAI's environment
            variables.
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
        """Return the builder of errors for a request to `path`."""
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
    foreign = azure or (bool(provider.base_url) and not own)
    if foreign and not azure:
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


class _OpenAI(openai.AsyncOpenAI):
    """An instance whose settings never change, so that its headers are worked out once."""

    @functools.cached_property
    def default_headers(self) -> dict[str, str | openai.Omit]:
        headers = super().default_headers.items()
        # These describe this machine. No server needs them, and each costs time in every request.
        return {name: value for name, value in headers if not name.startswith("X-Stainless-")}


class _Http(openai.DefaultAioHttpClient):
    """Parses a URL and merges a set of headers once, where httpx2 would for every request."""

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self._blank = functools.lru_cache(64)(self._without_body)

    def _without_body(self, url: str, headers: tuple[tuple[str, str], ...]) -> httpx2.Request:
        return super().build_request("POST", url, headers=headers)

    def build_request(self, method: str, url: Any, **parts: Any) -> httpx2.Request:
        body, headers, timeout = (parts.get(name) for name in ("content", "headers", "timeout"))
        plain = (
            sum(map(bool, parts.values())) == 3 and method.upper() == "POST" and not self.cookies
        )
        if not (plain and type(body) is bytes and type(headers) is list and timeout):
            return super().build_request(method, url, **parts)
        blank = self._blank(url, tuple(headers))
        made = httpx2.Request("POST", blank.url, stream=httpx2.ByteStream(body))
        made.headers = httpx2.Headers(blank.headers, encoding=blank.headers.encoding)
        made.headers["Content-Length"] = str(len(body))
        made.extensions["timeout"] = httpx2.Timeout(timeout).as_dict()
        made.read()
        return made


class _DirectTransport(httpx2.AsyncBaseTransport):
    """Sends requests that need no proxy. Redirects, cookies and decoding are left to httpx2.

    The openai package's own aiohttp transport imports a second HTTP stack and reads the system's
    certificates again, which costs a process 3 MiB and its first request about 80 ms.
    """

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


class _Pool:
    """One loop's connections, and its latest SDK instances, which all share them."""

    def __init__(self, secure: bool, socks: bool, proxy: str | None) -> None:
        # Reading the certificates takes 30 ms, which a server without TLS need not wait for.
        verify = _tls() if secure else True
        if urllib.request.getproxies().keys().isdisjoint(("http", "https", "all")):
            self.http = _Http(transport=_DirectTransport(verify, _KEEPALIVE_SECONDS))
        else:
            # To aiohttp, 0 is no limit. `None` would mean 100.
            limits = httpx2.Limits(max_connections=0, keepalive_expiry=_KEEPALIVE_SECONDS)
            # httpx2 fails at a SOCKS proxy in the environment, even one that no request would use.
            self.http = _Http(verify=verify, limits=limits, trust_env=not socks, proxy=proxy)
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
            key = options["api_key"]
            signed: dict[str, Any] = {"Authorization": f"Bearer {key}"}
            if endpoint.deployment:
                signed = {"Authorization": openai.omit, "api-key": key}
            options["default_headers"] = omitted | signed
        if not endpoint.deployment:
            return _OpenAI(**options)
        version = query.get("api-version") or _env("OPENAI_API_VERSION") or _AZURE_VERSION
        return openai.AsyncAzureOpenAI(api_version=version, **options)


def _headers(endpoint: Endpoint, provider: Provider) -> dict[str, Any]:
    for name, value in (("api_key", endpoint.key), *provider.headers.items()):
        sendable = isinstance(value, str) and value.isascii() and value.isprintable()
        if not sendable or not re.fullmatch(r"[\w!#$%&'*+.^`|~-]+", name, re.ASCII):
            raise ConfigError(f"{name!r} cannot be sent as a header. Give it one line of ASCII.")
    headers: dict[str, Any] = {"x-stainless-retry-count": openai.omit}  # rath does the retries.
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
    """The response, once its headers have come. `stack` closes what else was opened for it."""
    method = "post" if request.keys() & {"content", "body"} else "get"
    if isinstance(own, openai.OpenAI):
        exchange = BlockingExchange(lambda: getattr(own, method)(**request))
        stack.push_async_callback(exchange.aclose)
        await exchange.next()
        return exchange
    proxies = tuple(map(os.environ.get, _PROXY_NAMES))
    socks = any(proxies) and any(str(value).lower().startswith("socks") for value in proxies)
    proxy = proxy_for(endpoint.url) if socks and own is None else None
    make = functools.partial(_Pool, endpoint.url.startswith("https"), socks, proxy)
    pool = await loop_local((_Pool, proxies, make.args), make, lambda pool: pool.http.aclose())
    sdk = (
        pool.sdk(endpoint)
        if own is None
        else for_this_loop(own, None if socks else pool.http, stack)
    )
    if isinstance(sdk, _OpenAI):  # Joining a path to its base URL would parse that twice more.
        request["path"] = public_url(endpoint.url).rstrip("/") + request["path"]
    return await getattr(sdk, method)(**request)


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
    options["params"] = {}  # Or the package makes a deep copy of its default.
    request = {"path": endpoint.prefix + path, "cast_to": httpx2.Response, "options": options}
    request |= {"stream": True, **({"content": body} if isinstance(body, bytes) else body or {})}
    async with AsyncExitStack() as stack:
        token = logged_url.set(public_url)  # As `urls_logged_as`, with less work for each request.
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
        finally:
            logged_url.reset(token)
        if failure:
            raise failure
        async with aclosing(response), aclosing(response.aiter_bytes()) as pieces:
            yield pieces
