"""Running a screen off the record.

A screen may pass the text that it is about to remove to a workflow, such as a judge. So anything
that it runs has no journal, no listeners, none of the user's middleware and no content in its
spans. Only the usage of its requests is kept.
"""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import attrs

from rath._base.jsonvalue import FrozenDict
from rath._base.threads import call_user_function
from rath.engine.middleware import Layer, off_the_record
from rath.engine.scope import Branch, RunState, Scope, active_scope
from rath.engine.step import ActiveStep, Saved, Work
from rath.errors import ConfigError, Paused
from rath.journal.entry import Entry, StepInput
from rath.session.chunk import Chunk
from rath.session.session import Session
from rath.session.trace import Step, StepStatus, Trace
from rath.tools.context import Context


class PrivateScope:
    """An isolated scope in which screens run, off the record."""

    def __init__(self, outer: Scope, session: Session | None = None) -> None:
        self._scope = attrs.evolve(
            outer,
            branch=Branch(RunState()),
            parent=None,
            step=None,
            middleware=(),
            screens=(),
            listeners=(),
            in_tool=True,
        )
        self.context: Context[Any] = self._scope.context(session or Session())

    def entered(self) -> AbstractContextManager[None]:
        """Run a screen's own code in the block."""
        return switched_to(self._scope, private=True)

    async def call(self, layer: Layer, hook: str, *arguments: object) -> Any:
        """Call a blocking or async screen, and return its result."""
        try:
            with self.entered():
                return await call_user_function(getattr(layer.middleware, hook), *arguments)
        except BaseException as error:
            failure = self.own_error(error)
        raise failure

    def own_error(self, error: BaseException) -> BaseException:
        """Strip a screen's error of the session and trace of any workflow that it ran."""
        for job in self._scope.jobs:
            job.cancel()
        if isinstance(error, Paused):
            return ConfigError(
                "A guard, or another screen, cannot wait for a person: the text that it is "
                "checking may not be stored. Ask in a tool, or pass approve= or answer=."
            )
        if (halted := self._scope.branch.halted) and type(halted) is type(error):
            error = halted  # A guard raises a copy, and a budget knows its own error by identity.
        for name in ("session", "trace"):
            if isinstance(vars(error).get(name), Session | Trace):
                del vars(error)[name]
        return error

    def take_requests(self) -> list[Step]:
        """The model requests that have been made here since the last call, with no text."""
        requests = [step for step in self._scope.steps if step.kind == "request"]
        self._scope.steps.clear()
        detail = FrozenDict(screen=True)
        return [
            attrs.evolve(step, detail=detail, error=step.error and "The request failed.")
            for step in requests
        ]


@contextmanager
def switched_to(scope: Scope | None, *, private: bool) -> Iterator[None]:
    # An abandoned generator may be closed in another context, where a token could not be reset.
    before = active_scope.get(), off_the_record.get()
    active_scope.set(scope)
    off_the_record.set(private)
    try:
        yield
    finally:
        active_scope.set(before[0])
        off_the_record.set(before[1])


def halt(layer: Layer, step: ActiveStep[Any], error: BaseException) -> None:
    """End the run that the middleware was passed to, because its screen raised an error.

    If a budget refused one of the screen's requests, only the run with that budget ends.
    """
    if isinstance(error, Exception):
        if not any(error in branch.contained for branch in step.branch.lineage()):
            layer.owner.contained.append(error)
        step.branch.halt_with(error)


def checked(value: Any, kind: Any, layer: Layer, hook: str, wanted: str) -> Any:
    if not isinstance(value, kind):
        name = f"{type(layer.middleware).__name__}.{hook}"
        raise ConfigError(f"{name} must give {wanted}, not a {type(value).__name__}.")
    return value


async def charge(step: ActiveStep[Any], requests: Iterable[Step]) -> None:
    """Record requests that screens have made inside a step. Each attempt pays for its own."""
    for request in requests:
        await Charge(step.scope, f"{step.key}/m{os.urandom(6).hex()}.1/1", request)


class _Usage(Work[None]):
    async def run(self, step: ActiveStep[None]) -> None:
        pass

    def encode(self, result: None) -> Saved:
        return {"refusal": None, "quiet": True}, Chunk("assistant", ())

    def decode(self, entry: Entry, step: ActiveStep[None]) -> None:
        pass


class Charge(ActiveStep[None]):
    """Records a request that has been made already, under a key like those of middleware."""

    def __init__(self, scope: Scope, key: str, request: Step) -> None:
        branch, self._request = Branch(scope.branch.run, scope.branch, key), request
        super().__init__("request", "screen", StepInput(key), _Usage(), scope, branch, key)

    async def begin(self) -> None:
        """Do not wait at the gate. This step has no effect, and is recorded even after a stop."""

    def _traced(self, status: StepStatus, error: str | None) -> Step:
        return attrs.evolve(self._request, id=self.id)
