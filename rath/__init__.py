"""Agents made of several workflows: immutable sessions, one tool loop, and a router."""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rath import events, routing, testing
    from rath.errors import (
        AnswerRequired,
        ApprovalRequired,
        ConfigError,
        ConflictError,
        ContextOverflowError,
        DataError,
        DivergedError,
        GuardError,
        IncompleteError,
        LimitError,
        NotFoundError,
        OutputError,
        ProviderError,
        RathError,
        RoutingError,
        RunError,
        StopRun,
        StoreError,
        ToolError,
    )
    from rath.flow import (
        Agent,
        Compact,
        Decision,
        Middleware,
        Parallel,
        Router,
        ToolRequest,
        Workflow,
    )
    from rath.llm import Artifact, ChatClient, Citation, File, Image, Price, Provider, Usage
    from rath.middleware.code_mode import CodeMode
    from rath.middleware.guard import Guard
    from rath.middleware.offload import Offload
    from rath.middleware.redact import redact
    from rath.middleware.skills import Skills
    from rath.middleware.tool_search import ToolSearch
    from rath.runs import RateLimit, Run, Runner, Store, open_store
    from rath.runs.memory import Memory
    from rath.session import (
        Answer,
        Approval,
        Budget,
        Chunk,
        ChunkTable,
        Grant,
        Question,
        Session,
        Trace,
        arun_session_loop,
        aselect_session,
        current_context,
        instrument,
        run_session_loop,
        select_session,
        step,
    )
    from rath.tools import (
        MCP,
        Context,
        FileSearch,
        Handoff,
        HostedTool,
        Tool,
        ToolResult,
        WebSearch,
        tool,
    )
    from rath.tools.ask_user import ask_user

    __version__: str
else:
    # Names load on first use, so that `rath --help` and a bare import cost next to nothing.
    _PACKAGES = (
        "errors",
        "events",
        "llm",
        "tools",
        "session",
        "flow",
        "runs",
        "routing",
        "testing",
    )

    # Most runs use none of these, so each loads alone.
    _MODULES = {
        "CodeMode": "middleware.code_mode",
        "Guard": "middleware.guard",
        "Memory": "runs.memory",
        "Offload": "middleware.offload",
        "Skills": "middleware.skills",
        "ToolSearch": "middleware.tool_search",
        "ask_user": "tools.ask_user",
        "redact": "middleware.redact",
    }

    def __getattr__(name):
        if name in _MODULES:
            return getattr(importlib.import_module(f"rath.{_MODULES[name]}"), name)
        if name in _PACKAGES:
            return importlib.import_module(f"rath.{name}")
        if name == "__version__":
            return importlib.import_module("importlib.metadata").version("rath-agents")
        hint = f". Write: import rath.{name}" if name in ("serve", "ui") else ""
        for package in () if name.startswith("_") or hint else _PACKAGES:
            if name in (module := __getattr__(package)).__all__:
                if name in __all__:
                    return globals().setdefault(name, getattr(module, name))
                hint = f". Write: from rath.{package} import {name}"
        raise AttributeError(f"module 'rath' has no attribute {name!r}{hint}")

    def __dir__():
        return __all__


__all__ = [
    "MCP",
    "Agent",
    "Answer",
    "AnswerRequired",
    "Approval",
    "ApprovalRequired",
    "Artifact",
    "Budget",
    "ChatClient",
    "Chunk",
    "ChunkTable",
    "Citation",
    "CodeMode",
    "Compact",
    "ConfigError",
    "ConflictError",
    "Context",
    "ContextOverflowError",
    "DataError",
    "Decision",
    "DivergedError",
    "File",
    "FileSearch",
    "Grant",
    "Guard",
    "GuardError",
    "Handoff",
    "HostedTool",
    "Image",
    "IncompleteError",
    "LimitError",
    "Memory",
    "Middleware",
    "NotFoundError",
    "Offload",
    "OutputError",
    "Parallel",
    "Price",
    "Provider",
    "ProviderError",
    "Question",
    "RateLimit",
    "RathError",
    "Router",
    "RoutingError",
    "Run",
    "RunError",
    "Runner",
    "Session",
    "Skills",
    "StopRun",
    "Store",
    "StoreError",
    "Tool",
    "ToolError",
    "ToolRequest",
    "ToolResult",
    "ToolSearch",
    "Trace",
    "Usage",
    "WebSearch",
    "Workflow",
    "arun_session_loop",
    "aselect_session",
    "ask_user",
    "current_context",
    "events",
    "instrument",
    "open_store",
    "redact",
    "routing",
    "run_session_loop",
    "select_session",
    "step",
    "testing",
    "tool",
]
