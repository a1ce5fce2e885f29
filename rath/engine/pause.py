"""Pauses: a step asks a person something, and its branch halts until the answer is there.

This knows nothing of what is asked. An approval is one kind of pause.
"""

from collections.abc import Awaitable, Callable, Sequence
from typing import Any

from rath.engine.scope import current_scope
from rath.engine.step import ActiveStep
from rath.errors import Paused
from rath.events import Event
from rath.journal.entry import Pause


async def answered(
    step: ActiveStep[Any],
    pause: Pause,
    event: Event,
    error: Paused,
    respond: Callable[[], Awaitable[Pause]] | None,
    also_save: Sequence[Pause] = (),
) -> Pause:
    """The pause with its answer: a stored one, or else that of `respond`.

    With neither, the pause is stored and `error` is raised. That halts the branch, and the run ends
    as waiting once its other branches have finished or wait too. The caller stores what it makes
    of an answer.

    Args:
        event: Tells listeners what is asked.
        also_save: Other pauses of the step, whose state changes as this one is asked.
    """
    await step.begin()
    if pause.state != "pending":
        return pause
    scope = current_scope()
    new = [pause] if respond is None and pause.id not in step.pauses else []
    if changed := [*also_save, *new]:
        await step.save_pauses(*changed)
    scope.emit(event)
    if respond is not None:
        return await respond()
    scope.branch.run.pauses.append(error)
    scope.branch.halt_with(error)
    raise error
