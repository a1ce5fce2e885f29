"""Immutable conversations, and the session layer's functions for the tool loop and routing."""

import importlib
from typing import TYPE_CHECKING

from rath.session.approval import Answer, Approval, Grant, Question, Verdict
from rath.session.budget import Budget
from rath.session.chunk import Chunk, ChunkTable, chunk_table_to_messages
from rath.session.notes import Route, ServerHistory, Summary
from rath.session.session import Session
from rath.session.session_json import Lineage
from rath.session.tool_calls import ToolUse
from rath.session.trace import Step, Trace

if TYPE_CHECKING:
    from rath.engine.function import step
    from rath.engine.scope import current_context
    from rath.middleware.spans import instrument
    from rath.session.chat_request_build import provider_into_chat_request
    from rath.session.loop import (
        SessionLoopExecutor,
        arun_session_loop,
        resolve_executor,
        run_session_loop,
    )
    from rath.session.select import aselect_session, select_session
else:
    # These need the engine, which imports the classes above. So they load on first use.
    _ON_THE_ENGINE = {
        "engine.function": "step",
        "engine.scope": "current_context",
        "middleware.spans": "instrument",
        "session.chat_request_build": "provider_into_chat_request",
        "session.loop": "SessionLoopExecutor arun_session_loop resolve_executor run_session_loop",
        "session.select": "aselect_session select_session",
    }

    def __getattr__(name):
        for module, names in _ON_THE_ENGINE.items():
            if name in names.split():
                return getattr(importlib.import_module(f"rath.{module}"), name)
            if module == f"session.{name}":
                return importlib.import_module(f"rath.{module}")
        raise AttributeError(f"module 'rath.session' has no attribute {name!r}")


__all__ = [
    "Answer",
    "Approval",
    "Budget",
    "Chunk",
    "ChunkTable",
    "Grant",
    "Lineage",
    "Question",
    "Route",
    "ServerHistory",
    "Session",
    "SessionLoopExecutor",
    "Step",
    "Summary",
    "ToolUse",
    "Trace",
    "Verdict",
    "arun_session_loop",
    "aselect_session",
    "chunk_table_to_messages",
    "current_context",
    "instrument",
    "provider_into_chat_request",
    "resolve_executor",
    "run_session_loop",
    "select_session",
    "step",
]
