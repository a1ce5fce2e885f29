"""Hand-offs: tracking which workflows have had a request, and finding the next one."""

from __future__ import annotations

import inspect
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from functools import cache
from typing import Any

import attrs

from rath.engine.approval import Refused
from rath.engine.calls import RecordedHandoff
from rath.engine.scope import current_scope
from rath.errors import ConfigError
from rath.flow.workflow import Workflow, workflows_made_before
from rath.journal.journal import diverged
from rath.tools.result import Handoff
from rath.tools.tool import Tool, tool


def _hand_off(reason: str) -> Handoff:
    """Pass the user's request on, if it is not your subject. Another agent then answers it.

    Args:
        reason: What the user needs, in one sentence.
    """
    return Handoff(None, reason)


@cache  # Making a tool imports pydantic, which is slow.
def _hand_off_tool() -> Tool:
    return tool(_hand_off, name="hand_off")


@attrs.define
class Relay:
    """The state of one request's hand-offs. No workflow receives the request twice.

    Attributes:
        members: The router's workflows by name, if a router is running them.
        open: Whether the router's agents get the tool `hand_off`.
        visited: The names of the workflows that have had the request, ending with the current one.
        pending: The current workflow's hand-off, with its target resolved.
    """

    members: Mapping[str, Workflow] = attrs.field(factory=dict)
    open: bool = False
    visited: list[str] = attrs.field(factory=list)
    pending: Handoff | None = None

    @property
    def tools(self) -> tuple[Tool, ...]:
        """The tool `hand_off`, as long as there is a workflow left to take over."""
        return (_hand_off_tool(),) if self.open and self.members.keys() - self.visited else ()

    def check(self, handoff: Handoff, tools: Iterable[Any], began: int) -> None:
        """Raise if a tool's hand-off cannot be followed. A `Refused` error is sent to the model.

        `began` is the value of `workflow_count()` when the agent with these tools started.
        """
        target, name = handoff.workflow, handoff.name
        if name is None:
            if not self.tools:
                raise ConfigError("A Handoff needs a workflow, or a router with handoffs=True.")
            return
        by_name = isinstance(target, str) and not isinstance(handoff, RecordedHandoff)
        if by_name and name not in self.members:  # The model may have chosen this name.
            if not self.members:
                raise ConfigError(f"Handoff({name!r}) needs a router. Pass the workflow itself.")
            raise Refused(f"There is no workflow {name!r}. There are: {', '.join(self.members)}.")
        if not isinstance(target, str | Workflow):
            raise ConfigError(f"Handoff takes a workflow, not a {type(target).__name__}.")
        if name in self.visited:
            raise Refused(f"{name!r} has already had this request. Answer the user yourself.")
        durable = current_scope().branch.run.journal is not None
        checked = isinstance(target, Workflow) and (durable or name in self.members)
        if checked and find_workflow(name, self.members, tools, began) is not target:
            raise ConfigError(
                f"A hand-off is recorded by name, and {name!r} does not lead to this workflow. "
                "Give it a name= of its own, and make it outside the tool."
            )

    def accept(self, handoff: Handoff, tools: Iterable[Any], began: int) -> None:
        """Make this the pending hand-off. One from a journal has only a name, so look that up."""
        if isinstance(name := handoff.workflow, str):
            if (found := find_workflow(name, self.members, tools, began)) is None:
                gone = f"it handed off to {name!r}, which is missing or has a namesake"
                current_scope().branch.stop_run(diverged(gone))
            handoff = attrs.evolve(handoff, workflow=found)
        self.pending = handoff

    def take(self) -> Handoff | None:
        """Remove and return the pending hand-off."""
        handoff, self.pending = self.pending, None
        return handoff


def find_workflow(
    name: str, members: Mapping[str, Workflow], tools: Iterable[Any], began: int | None = None
) -> Workflow | None:
    """Find a workflow by name, or return `None` if the name is unknown or ambiguous.

    It looks among the members, then the workflows that the tools refer to, then all live workflows.
    """
    if name in members:
        return members[name]
    for candidates in (_referred_to(tools), workflows_made_before(began)):
        found = {id(each): each for each in candidates if each.name == name}
        if found:
            return found.popitem()[1] if len(found) == 1 else None
    return None


def _referred_to(tools: Iterable[Any]) -> Iterator[Workflow]:
    """The workflows in the variables that these tools' functions use."""
    for each in tools:
        with suppress(AttributeError, TypeError, ValueError):  # Not every tool is a plain function.
            used = inspect.getclosurevars(inspect.unwrap(each.fn))
            owner = getattr(getattr(each.fn, "__self__", None), "__dict__", {})
            values = *used.nonlocals.values(), *used.globals.values(), *owner.values()
            yield from (value for value in values if isinstance(value, Workflow))
