"""The bodies and the parameters of /runs."""

from typing import Annotated, Any

from pydantic import ConfigDict, Field, field_validator

from rath.runs.records import Status
from rath.serve.bodies import Body, Part, WorkflowName
from rath.serve.messages import Messages
from rath.serve.owned import ConversationName, RunId
from rath.session.approval import Answer, Grant, Verdict, reject_yes_as_reason

MAX_PAGE = 200
Cursor = Annotated[str, Field(pattern="^[0-9]{1,18}$")]


class RunRequest(Body):
    """What to run."""

    workflow: WorkflowName
    input: Annotated[str, Field(json_schema_extra={"minLength": 1})] | Messages
    id: RunId | None = None
    conversation: ConversationName | None = None
    continues: RunId | None = None


class GivenAnswer(Part):
    """The answer to a question."""

    model_config = ConfigDict(extra="forbid")
    answer: Any


class EditedGrant(Part):
    """Grants a call, with these arguments changed."""

    model_config = ConfigDict(extra="forbid")
    arguments: dict[str, Any]


def _as_verdict(given: bool | str | GivenAnswer | EditedGrant) -> Verdict:
    if isinstance(given, GivenAnswer):
        return Answer(given.answer)
    if isinstance(given, EditedGrant):
        return Grant(**given.arguments)
    return given


class VerdictsRequest(Body):
    """A verdict for each id: true, false, a reason for denying, an edited grant, or an answer."""

    verdicts: dict[str, bool | str | GivenAnswer | EditedGrant] = Field(min_length=1)

    @field_validator("verdicts", mode="before")
    @classmethod
    def _of_a_known_form(cls, given: Any) -> Any:
        """Name every form, where the union's own error would name only one of them."""
        for verdict in given.values() if isinstance(given, dict) else ():
            if isinstance(verdict, dict) and verdict.keys().isdisjoint(["answer", "arguments"]):
                raise ValueError(
                    'A verdict is true, false, a reason for denying, {"arguments": {...}} to '
                    'grant a changed call, or {"answer": VALUE} for a question'
                )
        return given

    @field_validator("verdicts")
    @classmethod
    def _meant(cls, given: dict[str, Any]) -> dict[str, Any]:
        for verdict in given.values():
            reject_yes_as_reason(verdict)
        return given

    def read(self) -> dict[str, Verdict]:
        return {id: _as_verdict(verdict) for id, verdict in self.verdicts.items()}


class Listing(Body):
    """The query of a list of runs."""

    limit: int = Field(50, ge=1, le=MAX_PAGE, strict=False)
    after: Cursor | None = None
    status: Status | None = None


class Following(Part):
    """The headers of an event stream."""

    last_event: Cursor = Field("0", alias="Last-Event-ID")
