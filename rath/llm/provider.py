"""Which model to ask, where, and with what settings."""

from __future__ import annotations

import dataclasses
import math
import os
import re
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Mapping, Sequence, Set
from contextlib import AbstractAsyncContextManager
from typing import TYPE_CHECKING, Any, Literal

from rath._base.jsonvalue import FrozenDict, freeze
from rath.errors import ConfigError
from rath.llm.usage import Price

if TYPE_CHECKING:
    from rath.llm.limits import Spent

ToolChoice = str | Mapping[str, Any]
OPENAIS_OWN = re.compile(r"https://([\w-]+\.)*api\.openai\.com(:443)?(/|$)", re.IGNORECASE)
AZURES_OWN = re.compile(r"https://[\w.-]+\.azure\.(com|us|cn)(:443)?/openai(/|$)", re.IGNORECASE)
_AMBIENT = {
    "OPENAI_ORG_ID": "OpenAI-Organization",
    "OPENAI_ORGANIZATION": "OpenAI-Organization",  # litellm passes it to the package.
    "OPENAI_PROJECT_ID": "OpenAI-Project",
}


class Limiter(ABC):
    """The interface of `rath.RateLimit`, which is defined in `rath.runs` as it can use a store."""

    tokens: int | None

    @abstractmethod
    def _counting(
        self, spent: Spent, ready: Callable[[], Awaitable[None]]
    ) -> AbstractAsyncContextManager[None]:
        """Wait for `ready()` and for room, and count the request that the block sends."""


class _DefaultInt(int):
    """A default, as opposed to the same number when a user has asked for it."""


class _DefaultFloat(float):
    """As `_DefaultInt`."""


_TIMEOUT, _MAX_RETRIES = _DefaultFloat(300), _DefaultInt(2)


@dataclasses.dataclass(frozen=True, repr=False)
class Provider:
    """A model and its settings. A setting left at `None` is not sent.

    A `Provider` with no `model` and no `client` only overrides settings. The model then comes from
    the next provider that applies, or from `RATH_MODEL`.

    Attributes:
        model: `NAME`, `openai/NAME`, `azure/DEPLOYMENT`, `local/HUB_ID`, `local/FOLDER`, or
            litellm's `VENDOR/NAME`.
        base_url: The server, if it is not the vendor's own.
        api_key: By default, the vendor's usual environment variable.
        api: The wire format for `openai/` and `azure/` models.
        temperature: Has the same meaning as in OpenAI's API, as do `top_p`, `stop`, `seed` and the
            penalties. rath sets no default for any of them.
        max_tokens: The maximum number of tokens in one reply, reasoning included.
        tool_choice: `"auto"`, `"none"`, `"required"`, or a tool's name. The last two apply only to
            an agent's first request.
        parallel_tool_calls: Whether one reply may make several calls.
        reasoning_effort: How long the model should think, in the vendor's own terms, such as
            `"low"`.
        store: Whether the server may keep responses. With `False`, every request sends the whole
            history.
        cache: Whether to use prompt caching, where the vendor leaves a choice.
        timeout: How many seconds the server may stay silent, before or during a reply.
        max_retries: How many times a request is repeated after a transient failure. 2 by default.
        fallback: The provider to use when this one fails and its retries are used up.
        rate_limit: A `rath.RateLimit`. Requests over the limit wait.
        price: What the model costs, in place of its list price.
        client: A `ChatClient` to use in place of the one that `model` picks, or your own `OpenAI`
            or `AzureOpenAI` instance, blocking or async.
        headers: Extra HTTP headers for each request.
        extra: Extra fields for the body of each request.
    """

    model: str | None = None
    _: dataclasses.KW_ONLY
    base_url: str | None = None
    api_key: str | None = None
    api: Literal["chat", "responses"] | None = None
    temperature: float | None = None
    top_p: float | None = None
    max_tokens: int | None = None
    stop: str | Sequence[str] | None = None
    seed: int | None = None
    frequency_penalty: float | None = None
    presence_penalty: float | None = None
    tool_choice: ToolChoice | None = None
    parallel_tool_calls: bool | None = None
    reasoning_effort: str | None = None
    store: bool | None = None
    cache: bool = True
    timeout: float | None = _TIMEOUT
    max_retries: int = _MAX_RETRIES
    fallback: Provider | str | None = None
    rate_limit: Limiter | None = None
    price: Price | None = None
    client: Any = None
    headers: Mapping[str, str] = FrozenDict()
    extra: Mapping[str, Any] = FrozenDict()

    def __post_init__(self) -> None:
        for name, (kinds, wanted) in _KINDS.items():
            value = getattr(self, name)
            if value is None:
                continue
            if not isinstance(value, kinds) or (type(value) is bool and kinds is not bool):
                raise ConfigError(
                    f"Provider's {name} must be {wanted}, not {type(value).__name__}."
                )
            if isinstance(value, float) and name != "timeout" and not math.isfinite(value):
                raise ConfigError(f"Provider's {name} must be {wanted}, not {value}.")
        if self.model is not None and not re.fullmatch(r"[^/\s].*[^/\s]|[^/\s]", self.model):
            raise ConfigError(f"{self.model!r} is not a model. Write it like 'openai/gpt-5.2'.")
        if self.base_url is not None and not re.match(r"(?i)https?://[^/\s]", self.base_url):
            raise ConfigError("Provider's base_url must start with http:// or https:// and a host.")
        if self.api not in (None, "chat", "responses"):
            raise ConfigError(f"Provider's api must be 'chat' or 'responses', not {self.api!r}.")
        if not isinstance(self.max_retries, int) or self.max_retries < 0:
            raise ConfigError(f"max_retries must be 0 or more, not {self.max_retries!r}.")
        for name in ("timeout", "max_tokens"):
            if (value := getattr(self, name)) is not None and not value > 0:
                raise ConfigError(f"Provider's {name} must be above 0, not {value!r}.")
        for name in ("stop", "tool_choice"):
            object.__setattr__(self, name, freeze(getattr(self, name)))
        for name in ("headers", "extra"):
            object.__setattr__(self, name, freeze(getattr(self, name) or {}))

    def __repr__(self) -> str:
        shown = _settings(self)
        for name in shown.keys() & {"api_key", "headers", "extra"}:  # Any of them can hold a key.
            shown[name] = "***"
        if self.base_url:
            shown["base_url"] = public_url(self.base_url)
        if self.client is not None:
            shown["client"] = type(self.client).__name__
        return f"Provider({', '.join(f'{name}={value!r}' for name, value in shown.items())})"


_NUMBER = ((int, float), "a number")
_KINDS: dict[str, tuple[Any, str]] = {
    **dict.fromkeys(("model", "base_url", "api_key", "reasoning_effort"), (str, "a string")),
    **dict.fromkeys(("temperature", "top_p", "frequency_penalty", "presence_penalty"), _NUMBER),
    **dict.fromkeys(("max_tokens", "seed"), (int, "a whole number")),
    **dict.fromkeys(("headers", "extra"), (Mapping, "a dict")),
    **dict.fromkeys(("parallel_tool_calls", "store", "cache"), (bool, "True or False")),
    "stop": ((str, Sequence, Set), "a string or a list of strings"),
    "timeout": _NUMBER,
    "rate_limit": (Limiter, "a rath.RateLimit(requests=, tokens=)"),
    "price": (Price, "a rath.Price(input=, output=)"),
    "tool_choice": ((str, Mapping), "a string"),
    "fallback": ((str, Provider), "a Provider or a model's name"),
}
_DEFAULTS = {field.name: field.default for field in dataclasses.fields(Provider)}


def _settings(provider: Provider) -> dict[str, Any]:
    """Those that were given. `max_retries=2` is one, although it equals the default."""
    return {
        name: value
        for name, value in vars(provider).items()
        if value != _DEFAULTS[name] or type(value) is not type(_DEFAULTS[name])
    }


def url_of(provider: Provider) -> str:
    """The base URL that the openai package is given, or `""` for OpenAI's own."""
    url = getattr(provider.client, "base_url", None) or provider.base_url
    return str(url or os.environ.get("OPENAI_BASE_URL", "").strip())


def ambient_headers() -> set[str]:
    """The headers that the openai package would fill from the environment."""
    lines = os.environ.get("OPENAI_CUSTOM_HEADERS", "").splitlines()
    names = {line.partition(":")[0].strip() for line in lines if ":" in line}
    return names | {name for variable, name in _AMBIENT.items() if variable in os.environ}


def public_url(url: str) -> str:
    """A URL without the credentials and the query, which may hold a key."""
    return re.sub(r"(?<=://)[^/]*@", "", url).partition("?")[0]


def as_provider(provider: Provider | str | None) -> Provider | None:
    """A model string as a `Provider`."""
    if provider is None or isinstance(provider, Provider):
        return provider
    if isinstance(provider, str):
        return Provider(provider)
    raise ConfigError(
        f"A provider is a rath.Provider or a model's name, not {type(provider).__name__}. "
        "Pass a client as rath.Provider(client=...)."
    )


def can_answer(provider: Provider) -> bool:
    """Whether the provider names a model or a client, rather than only overriding settings."""
    return provider.model is not None or provider.client is not None


def layered(*line: Provider | None) -> Provider | None:
    """Return the first provider that can answer, with the settings of earlier ones applied."""
    top = None
    for provider in line:
        if top is None:
            top = provider
        elif can_answer(top):
            break
        elif provider is not None:
            merged: dict[str, Any] = {
                n: {**getattr(provider, n), **getattr(top, n)} for n in ("headers", "extra")
            }
            top = dataclasses.replace(provider, **_settings(top) | merged)
    return top


def choose_provider(*line: Provider | None, path: tuple[str, ...] = ()) -> Provider:
    """Like `layered`, but fall back on `RATH_MODEL`, and raise `ConfigError` if that is unset."""
    provider = layered(*line)
    if provider is None or not can_answer(provider):
        if not (model := os.environ.get("RATH_MODEL", "").strip()):
            whose = f" for {'/'.join(path)!r}" if path else ""
            routed = " A router's own provider= only chooses the route." if path[1:] else ""
            raise ConfigError(
                f"No provider is set{whose}. Pass provider='openai/gpt-5.2' (agent_provider= in "
                "the session layer), bind one with session.to(...), or set RATH_MODEL (--model on "
                f"the command line).{routed}"
            )
        return choose_provider(provider, Provider(model))
    return provider
