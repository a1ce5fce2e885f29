"""`Parallel`: running several workflows at once."""

from collections.abc import Iterable

from rath._base.threads import together
from rath.engine.scope import attach_partial_result, current_scope, partial_session
from rath.errors import Paused
from rath.flow.workflow import Workflow, distinct_workflows
from rath.session.session import Session
from rath.tools.static_types import Deps


class Parallel(Workflow[Deps]):
    """Runs each workflow on the same session, and merges the results in the order given.

    If one fails, the others are cancelled, and the error's session has the work of them all. How
    far each got depends on timing, so in a durable run, catch that error inside a `rath.step`.
    """

    description = ""

    def __init__(
        self,
        workflows: Iterable[Workflow[Deps]],
        *,
        name: str | None = None,
        description: str | None = None,
    ) -> None:
        super().__init__(name=name, description=description)
        self.workflows = distinct_workflows("a Parallel", workflows)

    async def forward(self, session: Session) -> Session:
        """Run the branches, and merge them."""
        branches = [session] * len(self.workflows)

        scope = current_scope()
        forks = [scope.fork(lambda: (self.name, session.id)) for _ in branches]

        async def run(at: int) -> None:
            forks[at].forked = True
            try:
                async with forks[at]:
                    branches[at] = await self.workflows[at].arun(session)
            except BaseException as error:
                branches[at] = partial_session(error) or session
                if not isinstance(error, Paused):  # If one branch pauses, the others continue.
                    raise
                scope.branch.halt_with(error)

        try:
            await together(run(at) for at in range(len(branches)))
            if waiting := scope.branch.halt:
                raise waiting
        except BaseException as error:
            attach_partial_result(error, session=Session.merge(*branches))
            raise
        return Session.merge(*branches)
