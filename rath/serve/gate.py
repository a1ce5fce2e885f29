"""The ASGI middleware in front of every route."""

from collections.abc import Callable

from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from rath.serve.access import require_host, require_origin
from rath.serve.errors import ApiError, public_error


class Gate:
    """Checks the host and origin, and turns every error into a response in OpenAI's format."""

    def __init__(
        self,
        app: ASGIApp,
        on_request: Callable[[], None] | None,
        hosts: list[str],
        origins: list[str],
    ) -> None:
        self.app, self.on_request, self.hosts, self.origins = app, on_request, hosts, origins

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self.app(scope, receive, send)
        begun = False

        async def watched(message: Message) -> None:
            nonlocal begun
            begun = True
            await send(message)

        try:
            request = Request(scope)
            # Health probes use an IP address as the host.
            if scope["path"] != scope.get("root_path", "") + "/health":
                require_host(request, self.hosts)
            require_origin(request, self.origins)
            if self.on_request:
                self.on_request()
            await self.app(scope, receive, watched)
        except ClientDisconnect:
            pass
        except Exception as error:
            if begun:
                raise
            await public_error(error).response()(scope, receive, send)
        return None


async def http_error(request: Request, error: Exception) -> Response:
    assert isinstance(error, HTTPException)
    message = f"{error.detail}: {request.method} {request.scope['path']:.200}."
    if error.status_code == 404:
        message += " A client's base URL ends in /v1, and /runs needs a server with a store."
    code = {404: "unknown_url", 405: "method_not_allowed"}.get(error.status_code)
    return ApiError(error.status_code, message, code=code, headers=error.headers).response()
