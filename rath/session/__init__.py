"""Conversations as values, the tool loop, and the one-shot choice of a workflow."""

from rath.session.approval import Approval, Verdict
from rath.session.budget import Budget
from rath.session.chat_request_build import provider_into_chat_request
from rath.session.chunk import Chunk, ChunkTable, chunk_table_to_messages
from rath.session.executor import SessionLoopExecutor, resolve_executor
from rath.session.loop import arun_session_loop, run_session_loop
from rath.session.notes import Route, ServerHistory, Summary
from rath.session.scope import current_context
from rath.session.select import aselect_session, select_session
from rath.session.session import Session
from rath.session.session_json import Lineage
from rath.session.telemetry import instrument
from rath.session.trace import Step, Trace
from rath.session.user_step import step

__all__ = [
    "Approval",
    "Budget",
    "Chunk",
    "ChunkTable",
    "Lineage",
    "Route",
    "ServerHistory",
    "Session",
    "SessionLoopExecutor",
    "Step",
    "Summary",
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
