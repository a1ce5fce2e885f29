"""Keeping the keys in URLs out of other libraries' logs.

HTTP clients log each request's whole URL at `INFO` level, and a key may be in its login, its query
or its path. Only the records of rath's own requests are changed.
"""

import logging
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_URL = re.compile(r"(?i)https?://[^\s\"]+")
logged_url = ContextVar[Callable[[str], str] | None]("rath_logged_url", default=None)


@contextmanager
def urls_logged_as(shorten: Callable[[str], str]) -> Iterator[None]:
    """In the block, and in the tasks that it starts, each logged URL passes through `shorten`."""
    token = logged_url.set(shorten)
    try:
        yield
    finally:
        logged_url.reset(token)


def _without_keys(record: logging.LogRecord) -> bool:
    if shorten := logged_url.get():
        message = record.getMessage()
        if record.exc_info:  # An HTTP error quotes its URL.
            message += f"\n{logging.Formatter().formatException(record.exc_info)}"
        if (safe := _URL.sub(lambda url: shorten(url[0]), message)) != message:
            record.msg, record.args, record.exc_info = safe, (), None
    return True


for _name in ("httpx", "httpx2", "mcp.client.streamable_http"):
    logging.getLogger(_name).addFilter(_without_keys)
