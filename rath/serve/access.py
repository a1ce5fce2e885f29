"""Who may use the server: the key, the caller, and the checks that keep web pages out."""

import hashlib
import hmac
import ipaddress
from collections.abc import Collection
from typing import Any
from urllib.parse import urlsplit

import attrs
from starlette.requests import Request

from rath.errors import ConfigError
from rath.runs.records import checked_context
from rath.serve.errors import ApiError


@attrs.frozen
class Caller:
    """Who sent a request. The server's `identify` function returns one.

    Attributes:
        owner: The owner of the caller's conversations and runs. No other owner can see them.
        context: JSON for `make_deps`. A durable run stores it, so keep secrets out.
        can_approve: Whether this caller may approve, edit and deny the tool calls of the owner's
            runs.
    """

    owner: str
    context: Any = attrs.field(default=None, converter=checked_context)
    can_approve: bool = attrs.field(default=False, kw_only=True)

    def __attrs_post_init__(self) -> None:
        if not isinstance(self.owner, str) or not self.owner:
            raise ConfigError(f"A caller's owner must be some text, not {self.owner!r}.")
        if not isinstance(self.can_approve, bool):
            raise ConfigError(f"can_approve must be True or False, not {self.can_approve!r}.")


def require_key(request: Request, key: str) -> None:
    scheme, _, given = request.headers.get("authorization", "").partition(" ")
    # Compare digests, which have one length, so that timing does not reveal the key's length.
    ours, theirs = (hashlib.sha256(text.encode()).digest() for text in (key, given.strip()))
    if not hmac.compare_digest(ours, theirs) or scheme.lower() != "bearer":
        message = "The API key is missing or wrong. Send it as 'Authorization: Bearer KEY'."
        raise ApiError(401, message, code="invalid_api_key", headers={"www-authenticate": "Bearer"})


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def require_host(request: Request, allowed: Collection[str]) -> None:
    """Check the `Host` header, against DNS rebinding."""
    try:
        host = urlsplit("//" + request.headers.get("host", "")).hostname or ""
    except ValueError:
        host = ""
    if not (is_loopback(host) or host in allowed or "*" in allowed):
        message = (
            f"This server does not answer as {host!r:.80}. Use localhost, or add that name "
            "with --allow-host or allowed_hosts=."
        )
        raise ApiError(403, message, code="host_not_allowed")
    # Any program can send `Host: localhost`, so also check the address that it connected to.
    address, port = request.scope.get("server") or ("", None)
    if not allowed and port is not None and not is_loopback(address.removeprefix("::ffff:")):
        message = "With no API key and no identify function, this server answers only on loopback."
        raise ApiError(403, message, code="host_not_allowed")


def require_origin(request: Request, allowed: Collection[str]) -> None:
    """Check the `Origin` header, against cross-site request forgery."""
    origin = request.headers.get("origin", "").lower()
    own = origin.partition("://")[2] == request.headers.get("host", "").lower()
    if origin and not (own or origin in allowed or "*" in allowed):
        message = (
            f"Pages of {origin!r:.80} may not use this server. Add that origin with "
            "--allow-origin or allowed_origins=."
        )
        raise ApiError(403, message, code="origin_not_allowed")
