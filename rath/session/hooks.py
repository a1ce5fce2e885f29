"""Calling a function of the user's that may be blocking or async."""

import inspect
from collections.abc import Callable
from typing import Any

from rath._base.threads import in_thread
from rath.tools.signature import is_async


async def called(fn: Callable[..., Any], *args: object) -> Any:
    """What `fn(*args)` gives. A blocking one runs in a thread, and an awaitable is awaited."""
    result = fn(*args) if is_async(fn) else await in_thread(lambda: fn(*args))
    return await result if inspect.isawaitable(result) else result
