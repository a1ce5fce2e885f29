"""Reads the bodies and the parameters of /runs. Each reader raises a 400 that names the field."""

import re
import uuid
from collections.abc import Mapping
from typing import Any, get_args

import attrs

from rath.errors import ConfigError
from rath.runs.records import Status, check_verdicts
from rath.serve.chat.request import read_session
from rath.serve.errors import ApiError, invalid
from rath.session.session import Session

ID = "[A-Za-z0-9_:@-][A-Za-z0-9_.:@-]{0,99}"
CONVERSATION = f"(?:run:)?{ID}"
NUMBER = "[0-9]{1,18}"
MAX_PAGE = 200
STATUSES = get_args(Status)


@attrs.frozen
class NewRun:
    """What a client asked to start."""

    workflow: str
    id: str
    conversation: str | None
    continues: str | None
    input: Session


def read_new_run(body: dict[str, Any]) -> NewRun:
    _only(body, "workflow", "input", "id", "conversation", "continues")
    workflow, given = body.get("workflow"), body.get("input")
    if not isinstance(workflow, str):
        raise invalid("workflow", "must be the name of a workflow in /v1/models")
    if isinstance(given, list):
        session = read_session(given, "input")
    elif isinstance(given, str) and given.strip():
        session = Session.from_user_message(given)
    else:
        raise invalid("input", "must be some text, or a list of messages")
    id, conversation = _id(body, "id") or uuid.uuid4().hex, _id(body, "conversation", CONVERSATION)
    return NewRun(workflow, id, conversation, _id(body, "continues"), session)


def read_verdicts(body: dict[str, Any]) -> dict[str, bool | str]:
    _only(body, "verdicts")
    given = body.get("verdicts")
    if not given or not isinstance(given, dict):
        raise invalid("verdicts", "must map approvals' ids to true, false, or a reason for denying")
    try:
        check_verdicts(given)
    except ConfigError as error:
        raise ApiError(400, str(error), code="invalid_value", param="verdicts") from None
    return given


def read_listing(query: Mapping[str, str]) -> tuple[int, str | None, str | None]:
    """The `limit`, `after` and `status` of a query."""
    _only(query, "limit", "after", "status")
    limit, after, status = query.get("limit", "50"), query.get("after"), query.get("status")
    if not (re.fullmatch(NUMBER, limit) and 1 <= int(limit) <= MAX_PAGE):
        raise invalid("limit", f"must be a whole number from 1 to {MAX_PAGE}")
    if after is not None and not re.fullmatch(NUMBER, after):
        raise invalid("after", "must be the `next` of an earlier page")
    if status is not None and status not in STATUSES:
        raise invalid("status", f"must be one of: {', '.join(STATUSES)}")
    return int(limit), after, status


def read_last_event(headers: Mapping[str, str]) -> int:
    last = headers.get("last-event-id") or "0"
    if not re.fullmatch(NUMBER, last):
        raise invalid("Last-Event-ID", "must be the id of an earlier event")
    return int(last)


def _only(given: Mapping[str, Any], *known: str) -> None:
    for name in given:
        if name not in known:
            message = f"{name!r:.80} is not supported. Use: {', '.join(known)}."
            raise ApiError(400, message, code="unsupported_parameter", param=name[:80])


def _id(body: Mapping[str, Any], name: str, pattern: str = ID) -> str | None:
    id = body.get(name)
    if id is None or (isinstance(id, str) and re.fullmatch(pattern, id)):
        return id
    raise invalid(name, "must be up to 100 letters, digits and _.:@- with no dot first")
