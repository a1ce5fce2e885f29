"""Approvals and questions as AG-UI's interrupts, and the replies to those as verdicts."""

from collections.abc import Container
from typing import Any

from ag_ui import core
from pydantic import ConfigDict, Field

from rath.errors import ConfigError
from rath.events import json_object
from rath.serve.bodies import Part, validated
from rath.serve.errors import ApiError, invalid
from rath.session.approval import Answer, Approval, Grant, Question, Verdict, reject_yes_as_reason


class ApprovalReply(Part):
    """The payload that resolves an approval."""

    model_config = ConfigDict(extra="forbid")  # A misspelt edit must not grant the call unedited.

    approved: bool
    edited_args: dict[str, Any] = Field({}, alias="editedArgs")
    reason: str = ""


def interrupt_of(pause: Approval | Question, run_id: str, calls: Container[str]) -> core.Interrupt:
    """A pause as an interrupt. `calls` has the ids of the tool calls that the client has seen."""
    metadata = {"run": run_id} | json_object(pause)
    if isinstance(pause, Question):
        reason, text, call_id, schema = "input_required", pause.text, None, dict(pause.schema)
    else:
        call_id = pause.call_id if pause.call_id in calls else None
        reason, text = "tool_call" if call_id else "confirmation", f"Allow {pause.name}?"
        schema = ApprovalReply.model_json_schema()
    return core.Interrupt(
        id=pause.id,
        reason=reason,
        message=" ".join(filter(None, [text, pause.warning])),
        tool_call_id=call_id,
        response_schema=schema,
        metadata=metadata,
    )


def verdict_of(entry: core.ResumeEntry, pause: Approval | Question) -> Verdict:
    """Convert a resolved entry to a verdict on the approval or question that it names."""
    if isinstance(pause, Question):
        return Answer(entry.payload)
    given = entry.payload if isinstance(entry.payload, dict) else {"approved": entry.payload}
    try:
        reply = validated(ApprovalReply, {k: v for k, v in given.items() if v is not None})
    except ApiError as error:
        raise invalid("resume", f"has a payload in which {str(error).rstrip('.')}") from None
    if not reply.approved:
        try:
            reject_yes_as_reason(reply.reason)
        except ConfigError:
            raise invalid("resume", "denies a call, with a reason that says yes") from None
        return reply.reason or False
    return Grant(**reply.edited_args) if reply.edited_args else True
