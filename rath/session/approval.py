"""Getting a person's yes or no before a tool runs."""

from __future__ import annotations

import itertools
from collections.abc import Awaitable, Callable, Mapping
from typing import Any

import attrs

from rath._base.jsonvalue import digest, freeze, loads
from rath._base.threads import call_user_function
from rath.errors import ApprovalRequired, ConfigError
from rath.events import ApprovalRequested
from rath.llm.parts import ToolCall
from rath.session.scope import Scope


@attrs.frozen
class Approval:
    """A tool call that may run only if it is granted. Its `id` stands for exactly these arguments.

    Attributes:
        name: The tool.
        path: The workflows that the call came through.
    """

    id: str
    name: str
    arguments: Mapping[str, Any]
    call_id: str
    path: tuple[str, ...]


Verdict = bool | str
"""`True` grants. `False` denies, and so does a string, which the model gets as the reason."""

Approver = Callable[[Approval], Verdict | Awaitable[Verdict]]
_MEANT_AS_YES = {"y", "yes", "true", "ok", "approve", "approved", "grant", "granted", "allow"}


def check_meaning(verdict: Verdict) -> None:
    """Refuse a reason for denying that was surely meant to grant."""
    if isinstance(verdict, str) and verdict.strip(" .!").lower() in _MEANT_AS_YES:
        raise ConfigError(
            f"A string is a reason for denying, so {verdict!r:.60} would deny. Give True to grant."
        )


async def verdict_on(call: ToolCall, scope: Scope, *, needed: bool) -> Verdict:
    """Whether the call may run now. If nobody has decided, its branch halts to wait."""
    run = scope.branch.run
    known = run.journal.approvals if run.journal else {}
    if not needed and not known:
        return True
    # A grant is used up when the tool begins. If the tool was then cut off, it needs another.
    ids = (
        digest([scope.id, call.id, call.name, call.arguments, n])[:16] for n in itertools.count()
    )
    first = approval_id = next(ids)
    while known.get(approval_id, ("",))[0] == "used":
        approval_id = next(ids)
    if not needed and first not in known:
        return True
    arguments = freeze(loads(call.arguments.strip() or "{}"))
    approval = Approval(approval_id, call.name, arguments, call.id, scope.path)
    state, reason = known.get(approval_id, ("pending", None))
    if state == "denied":
        return reason or False
    if run.journal and state == "granted":
        await run.journal.write(scope.branch, lambda log: log.use(approval_id))
        return True
    if scope.approve is not None:
        scope.emit(ApprovalRequested(approval))
        return await _ask(scope.approve, approval)
    if run.journal and approval_id not in known:
        await run.journal.write(scope.branch, lambda log: log.ask(approval))
    run.approvals.append(approval)
    scope.emit(ApprovalRequested(approval))
    scope.branch.halt_with(waiting := ApprovalRequired([approval]))
    raise waiting


async def _ask(approve: Approver, approval: Approval) -> Verdict:
    try:
        verdict: object = await call_user_function(approve, approval)
    except Exception as error:  # Or the model would take it for the tool's own failure.
        raise ConfigError(f"approve= raised {type(error).__name__}: {error}") from error
    if not isinstance(verdict, bool | str):
        raise ConfigError(f"approve= must give True, False or a reason to deny, not {verdict!r}.")
    check_meaning(verdict)
    return verdict
