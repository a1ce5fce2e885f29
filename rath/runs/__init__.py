"""Durable runs: the store, and the runner that writes a journal to it."""

from rath.runs.rate_limit import RateLimit
from rath.runs.records import (
    ConversationInfo,
    Page,
    RouteRecord,
    Run,
    RunInfo,
    SavedSession,
    Status,
)
from rath.runs.runner import Runner
from rath.runs.store import Store, open_store

__all__ = [
    "ConversationInfo",
    "Page",
    "RateLimit",
    "RouteRecord",
    "Run",
    "RunInfo",
    "Runner",
    "SavedSession",
    "Status",
    "Store",
    "open_store",
]
