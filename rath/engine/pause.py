"""Pauses: a step asks a person something, and its branch halts until the answer is there.

An approval is one kind of pause, and a question is the other.
"""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import attrs

from rath._base.jsonvalue import dumps, loads
from rath._base.threads import call_user_function
from rath.engine.scope import current_scope
from rath.engine.step import ActiveStep
from rath.errors import AnswerRequired, ApprovalRequired, ConfigError, DataError, Paused, StopRun
from rath.events import ApprovalRequested, Event, QuestionAsked
from rath.journal.entry import Pause
from rath.session.approval import Answer, Approval, Grant, Question, Verdict, reject_yes_as_reason

T = TypeVar("T")

_MAX_TRIES = 3  # For `approve=` or `answer=` to give something that fits.


def asked_in(pause: Pause) -> Approval | Question:
    """What a pause asks, as users see it."""
    data, path = pause.data, tuple(pause.data["path"])
    warning = " ".join(filter(None, (data.get("warning"), data.get("refusal")))) or None
    if pause.is_question:
        return Question(pause.id, data["question"], data["schema"], path, warning=warning)
    call = data["name"], data["arguments"], data["call_id"], path
    return Approval(pause.id, *call, warning=warning, schema=data.get("schema"))


async def answered(
    step: ActiveStep[Any],
    pause: Pause,
    accept: Callable[[Pause], T],
    withdrawn: Sequence[Pause] = (),
) -> tuple[Pause, T]:
    """Get the pause's verdict from the store, or else from `approve=` or `answer=`.

    If there is none, the pause is stored and `Paused` is raised. That halts the branch, and the run
    ends as waiting once its other branches have finished or paused too. The caller is responsible
    for storing the pause's next state.

    Args:
        accept: Converts the verdict to the value that the step continues with. If it raises
            `DataError`, the person is shown that message and asked again.
        withdrawn: Other pauses of the step, which this one replaces.
    """
    await step.begin()
    if pause.state != "pending":
        try:
            return (given := await _past_inner_screens(step, pause)), accept(given)
        except DataError as error:  # The store has checked only what the schema says.
            await step.save_pauses(pause := _refused(pause, error))
    scope, option = current_scope(), "answer=" if pause.is_question else "approve="
    respond = step.outer.answer if pause.is_question else step.outer.approve
    new = [pause] if respond is None and pause.id not in step.pauses else []
    if changed := [*(attrs.evolve(p, state="withdrawn") for p in withdrawn), *new]:
        await step.save_pauses(*changed)
    for _ in range(_MAX_TRIES):
        asked = asked_in(pause)
        event, waiting = _notices(asked)
        scope.emit(event)
        if respond is None:
            scope.branch.run.pauses.append(waiting)
            scope.branch.halt_with(waiting)
            raise waiting
        from rath.engine.verdict import decided

        verdict = await _verdict_of(respond, option, asked)
        try:
            if verdict and isinstance(verdict, Answer | str):
                from rath.engine.screens.input import screened_verdicts

                [verdict] = await screened_verdicts(step.outer, [verdict])
            return (given := decided(pause, verdict)), accept(given)
        except DataError as error:
            pause = _refused(pause, error)
    raise ConfigError(f"{option} was refused {_MAX_TRIES} times. {pause.data['refusal']}")


async def _past_inner_screens(step: ActiveStep[Any], pause: Pause) -> Pause:
    """A stored verdict has passed the run's input screens, but not those of an inner workflow.

    If one of these blocks its text, the run ends, and a resume asks again.
    """
    inner = tuple(layer for layer in step.outer.screens if layer.owner.parent)
    if not inner or not (pause.is_question or (pause.state == "denied" and pause.answer)):
        return pause
    from rath.engine.screens.input import screened_answer

    try:
        scope = attrs.evolve(step.outer, screens=inner)
        text = pause.answer or "null"
        answer = await screened_answer(scope, loads(text) if pause.is_question else text)
    except StopRun as error:
        await step.save_pauses(_refused(pause, error))
        raise
    return attrs.evolve(pause, answer=dumps(answer) if pause.is_question else answer)


def _notices(asked: Approval | Question) -> tuple[Event, Paused]:
    """The event that announces a pause, and the error that halts the branch."""
    if isinstance(asked, Question):
        return QuestionAsked(asked), AnswerRequired([asked])
    return ApprovalRequested(asked), ApprovalRequired([asked])


def _refused(pause: Pause, error: Exception) -> Pause:
    return attrs.evolve(pause, state="pending", data={**pause.data, "refusal": str(error)})


async def _verdict_of(
    respond: Callable[[Any], object], option: str, asked: Approval | Question
) -> Verdict:
    try:
        given: object = await call_user_function(respond, asked)
    except StopRun:
        raise
    except Exception as error:  # Or the model would take it for the tool's own failure.
        raise ConfigError(f"{option} raised {type(error).__name__}: {error}") from error
    if isinstance(asked, Question):
        return given if isinstance(given, Answer) else Answer(given)
    if not isinstance(given, bool | str | Grant):
        raise ConfigError(
            f"approve= must give True, False, a reason to deny or a rath.Grant, not {given!r}."
        )
    reject_yes_as_reason(given)
    return given
