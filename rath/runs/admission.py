"""Running the input guards on a run's input, and on the text in its verdicts.

Every entry point does this before it writes to the store.
"""

from __future__ import annotations

import copy
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

import attrs

from rath._base.jsonvalue import digest
from rath._base.threads import call_user_function, in_thread
from rath.engine.middleware import Middleware, hooks_of, with_layers, wrapping
from rath.engine.scope import Scope
from rath.engine.screens.input import screened_session, screened_verdicts
from rath.errors import ConfigError, NotFoundError
from rath.flow.workflow import RunOptions
from rath.llm.provider import as_provider
from rath.middleware.spans import add_spans
from rath.runs.attempt import AttemptRunner
from rath.runs.records import FINAL, NewRun, RunRow, check_verdicts, texts_in
from rath.session.approval import Verdict
from rath.session.session import Session


async def admitted(runner: AttemptRunner, new: NewRun, options: RunOptions | None = None) -> NewRun:
    """Apply the input guards to a new run. If it is already stored, they do not run again.

    Raises:
        GuardError: A guard has blocked its input.
    """
    new = attrs.evolve(new, screens=_screens_of(runner, options or {}))
    if (scope := _scope(runner, options or {})) is None:
        return new
    with suppress(NotFoundError):
        info = await in_thread(lambda: runner.rows.info(new.id))
        if new.owner in (None, info.owner) and same_input(info, new.message):
            stored = await in_thread(lambda: runner.rows.get(new.id, info.nonce))
            message = Session(stored.input.chunk_table[info.history :], new.message.provider)
            return attrs.evolve(new, message=message, message_id=info.message_id)
    scope.bound = new.message.provider
    await _add_deps(scope, runner, new.context)
    message = await screened_session(scope.screens, scope, new.message)
    mark = None if message.id == new.message.id else _fingerprint(new.id, new.message)
    return attrs.evolve(new, message=message, message_id=mark)


def same_input(info: RunRow, message: Session) -> bool:
    """Whether the run was started with this message, before any guard changed it."""
    return info.message_id in (message.id, _fingerprint(info.id, message))


def _fingerprint(run: str, message: Session) -> str:
    """A 16-bit hash. A full hash would let someone recover a card number by brute force."""
    return f"screened:{digest([run, message.id])[:4]}"


async def admitted_verdicts(
    runner: AttemptRunner,
    info: RunRow,
    verdicts: Mapping[str, Verdict],
    options: RunOptions | None = None,
) -> Mapping[str, Verdict]:
    """Apply the input guards to the answers and the reasons for denying in these verdicts.

    Raises:
        GuardError: A guard has blocked an answer, or a reason for denying.
    """
    check_verdicts(verdicts)
    if not (texts := texts_in(verdicts)) or (scope := _scope(runner, options or {})) is None:
        return verdicts
    await _add_deps(scope, runner, info.context)
    passed = await screened_verdicts(scope, list(texts.values()))
    return {**verdicts, **dict(zip(texts, passed, strict=True))}


def check_guards(
    runner: AttemptRunner, info: RunRow, options: RunOptions, needed: Iterable[str]
) -> None:
    """Refuse to go on without these screens, unless the call has chosen its `middleware=`."""
    if info.status in FINAL or "middleware" in options:
        return
    if set(needed) - set(_screens_of(runner, options)):
        raise ConfigError(
            f"The run {info.id!r} began with a guard, which is never stored, and its text would "
            "now go unchecked. Pass the same middleware= again, to this call or to the Runner. "
            "To go on without the guard, pass middleware=[] to this call."
        )


def _middleware(runner: AttemptRunner, options: RunOptions) -> tuple[Middleware, ...]:
    return *runner.middleware, *(options.get("middleware") or ()), *runner.workflow._own_middleware


def _screens_of(runner: AttemptRunner, options: RunOptions) -> list[str]:
    hooks = {hook for each in _middleware(runner, options) for hook in hooks_of(each)}
    return sorted(hook for hook in hooks if hook.startswith("screen_"))


def _scope(runner: AttemptRunner, options: RunOptions) -> Scope | None:
    """The scope in which the input guards run, or `None` if there are no such guards."""
    if not (given := _middleware(runner, options)):
        return None
    provider = as_provider(options.get("provider")) or runner.provider
    scope = Scope(path=(runner.workflow.name,), provider=provider, deps=options.get("deps"))
    scope.screens = tuple(wrapping(with_layers((), given, scope.branch), "screen_input"))
    add_spans(scope)
    return scope if scope.screens else None


async def _add_deps(scope: Scope, runner: AttemptRunner, context: Any) -> None:
    if scope.deps is None and runner.make_deps is not None:
        scope.deps = await call_user_function(runner.make_deps, copy.deepcopy(context))
