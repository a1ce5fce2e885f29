"""Runs an ASGI app on real uvicorn, on a free loopback port."""

import asyncio
import socket
import threading
import time
from contextlib import contextmanager

import uvicorn


class _Hurried:
    """`asyncio` as uvicorn's server sees it. Its own naps would add 0.2 s to every test."""

    def __getattr__(self, name):
        return getattr(asyncio, name)

    def sleep(self, seconds):
        return asyncio.sleep(seconds / 10)


uvicorn.server.asyncio = _Hurried()


def until(condition, seconds=20):
    """Wait for `condition()` to be true."""
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "It never happened."
        time.sleep(0.005)


@contextmanager
def serving(app, **settings):
    """Yields the app's URL, such as `http://127.0.0.1:4321`."""
    usual = {"log_config": None, "ws": "none", "timeout_graceful_shutdown": 5}
    server = uvicorn.Server(uvicorn.Config(app, **usual | settings))
    with socket.create_server(("127.0.0.1", 0), backlog=2048) as listener:
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        try:
            until(lambda: server.started or not thread.is_alive())
            assert server.started, "The server did not start."
            yield url
        finally:
            server.should_exit = True
            thread.join(20)
