"""Workflows, which take a session and return one: agents, routers and their combinations."""

from typing import TYPE_CHECKING

from rath.engine.middleware import Middleware, ToolRequest
from rath.flow.agent import Agent
from rath.flow.compact import Compact
from rath.flow.parallel import Parallel
from rath.flow.stream import EventStream
from rath.flow.workflow import RunOptions, Workflow

if TYPE_CHECKING:
    from rath.flow.router import Decision, Router
else:

    def __getattr__(name):
        if name not in ("Decision", "Router"):
            raise AttributeError(f"module 'rath.flow' has no attribute {name!r}")
        from rath.flow import router  # Imported late, since an agent does not need `rath.routing`.

        return getattr(router, name)


__all__ = [
    "Agent",
    "Compact",
    "Decision",
    "EventStream",
    "Middleware",
    "Parallel",
    "Router",
    "RunOptions",
    "ToolRequest",
    "Workflow",
]
