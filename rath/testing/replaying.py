"""Answering a run from the record of an earlier one."""

import os
from collections.abc import AsyncIterator, Iterator
from contextlib import contextmanager
from pathlib import Path

from rath.engine.run import replayed
from rath.errors import ConfigError, DataError, DivergedError
from rath.journal.journal import Journal
from rath.llm.messages import RathLLMChatRequest, RathLLMChatResponse
from rath.llm.provider import Provider
from rath.runs.exported import read_journal
from rath.runs.records import Run
from rath.session.session import Session
from rath.testing.overriding import override


@contextmanager
def replay(run_or_file: Run | str | os.PathLike[str]) -> Iterator[Session]:
    """Inside the block, each run gets every reply, tool result and step from a stored run.

    It takes a `Run`, or a file from `rath runs export`. No model is asked and no tool runs.
    It yields the session that the run began with, which includes a conversation's earlier turns.

    Raises:
        DivergedError: From a run whose steps, input, instructions or tools are not the recorded.
    """
    if isinstance(run_or_file, Run):
        input, entries = run_or_file.input, list(run_or_file._entries)
    elif isinstance(run_or_file, str | os.PathLike):
        try:
            input, entries = read_journal(Path(run_or_file).read_bytes())
        except OSError as error:
            raise DataError(f"Cannot read {run_or_file!s:.200}: {error.strerror}.") from None
    else:
        raise ConfigError(f"replay takes a Run or a file's path, not {type(run_or_file).__name__}.")
    token = replayed.set(lambda: Journal(entries, is_replay=True))
    try:
        with override(Provider("replay", client=_NoModel(), max_retries=0)):
            yield input
    finally:
        replayed.reset(token)


class _NoModel:
    def stream(self, request: RathLLMChatRequest) -> AsyncIterator[RathLLMChatResponse]:
        raise DivergedError(
            "Under replay, only a workflow's own run or arun can ask the model. "
            "If you called a Runner, call its workflow instead, with deps= and middleware=."
        )
