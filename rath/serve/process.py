"""Running an app as its own process, on uvicorn."""

import os
import signal
import socket
from collections.abc import Callable

from starlette.applications import Starlette

from rath._base.extras import needs_extra
from rath.errors import ConfigError
from rath.serve.service import Service

with needs_extra("serve", "rath serve"):
    import uvicorn
    from sse_starlette.sse import AppStatus


def run(app: Starlette, host: str, port: int, announce: Callable[[str], None]) -> None:
    """Serve an app of `create_app` until SIGTERM or Ctrl-C. `announce` is given its URL."""
    service: Service = app.state._service

    class Server(uvicorn.Server):
        async def startup(self, sockets: list[socket.socket] | None = None) -> None:
            await super().startup(sockets)
            name = f"[{host}]" if ":" in host else host
            announce(f"http://{name}:{listener.getsockname()[1]}")

        async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
            # uvicorn tells an app only once its connections have closed, which is too late.
            service.drain()
            await super().shutdown(sockets)

    _allow_more_files()
    # Or the MCP SDK's streams would end at SIGTERM, with no result and no error.
    AppStatus.disable_automatic_graceful_drain()  # type: ignore[no-untyped-call]
    patience = int(service.drain_seconds) + 3
    config = uvicorn.Config(
        app, log_config=None, ws="none", lifespan="on", timeout_graceful_shutdown=patience
    )
    with _listener(host, port) as listener:
        # uvicorn raises the signal again after the drain, which would skip the exit handlers.
        signal.signal(signal.SIGTERM, lambda *_: None)
        Server(config).run([listener])


def _listener(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family)
    except (OSError, TypeError) as error:
        raise ConfigError(
            f"Cannot listen on {host!r}, port {port}: {error}. Choose another --host or --port."
        ) from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def _allow_more_files() -> None:
    """A run holds two sockets, and a shell's usual limit is 256 or 1,024."""
    if os.name == "posix":
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        wanted = 10_240 if hard == resource.RLIM_INFINITY else min(hard, 65_536)
        if 0 <= soft < wanted:
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
