"""Running a workflow so that it survives a crash, and can wait for a person."""

from __future__ import annotations

import asyncio
import os
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any, Generic, Unpack

import attrs

from rath._base.threads import block, in_thread
from rath.engine.middleware import Middleware, checked_middleware, hooks_of
from rath.engine.run import done
from rath.engine.scope import Listener
from rath.errors import ConfigError, DataError, RunError
from rath.events import Failed, Waiting
from rath.flow.agent import Agent
from rath.flow.router import Router
from rath.flow.stream import EventStream
from rath.flow.workflow import RunOptions, Workflow, checked_options
from rath.llm.provider import Provider, as_provider
from rath.runs.admission import admitted, admitted_verdicts, check_guards, same_input
from rath.runs.attempt import AttemptRunner
from rath.runs.records import FINAL, LEASE_SECONDS, NewRun, Run, RunRow, checked_context, texts_in
from rath.runs.store import Store, open_store, rows_of
from rath.session.approval import Verdict
from rath.session.budget import Budget
from rath.session.session import Out, Session, as_session, with_output

if TYPE_CHECKING:
    from rath.runs.store.lease import Lease
    from rath.runs.temporal.client import Fleet

_MAX_LEASE_SECONDS = 86_400
_POLL_SECONDS = 0.05
_ON_WORKERS = {
    "deps": "Pass context=, and define make_deps(context) in the workflow's module",
    "make_deps": "Define make_deps(context) in the workflow's module, where `rath worker` finds it",
    "provider": "Give the workflow its provider, or start `rath worker` with --model",
    "middleware": (
        "Define a list named middleware in the workflow's module, for `rath worker`. "
        "Only a Guard(input=...) with no other check is applied here, before the run is stored"
    ),
    "approve": "Let the run wait, and pass the verdicts to resume()",
    "answer": "Let the run wait, and pass each rath.Answer to resume()",
}


@attrs.frozen
class _Place:
    """The arguments that say where a run goes in the store."""

    id: str | None
    conversation: str | None
    owner: str | None
    after: str | None


class Runner(Generic[Out]):
    """Runs a workflow durably, so that it survives a crash and can wait for a person.

    Each step is recorded in the store. The workflow's code needs no change.

    Args:
        store: A `Store`, or its URL or path.
        provider: The provider for runs that are not given one.
        make_deps: Builds `deps` from a run's stored `context`, for each attempt that is given none.
        middleware: Applies to every run, outside any middleware that is passed to a call.
        lease_seconds: How long after a process has died another may take over its run.
        temporal: A Temporal server's `HOST:PORT`. Runs then execute in `rath worker` processes,
            which have their own provider, `make_deps` and middleware. The runner itself then
            accepts only input guards, and a `make_deps` for them. A stream reports each step after
            it is recorded, with a reply's text in one piece.

    Attributes:
        workflow: What it runs.
        store: The open store.
    """

    def __init__(
        self,
        workflow: Workflow[Any, Out],
        *,
        store: Store | str | os.PathLike[str],
        provider: Provider | str | None = None,
        make_deps: Callable[[Any], Any] | None = None,
        middleware: Iterable[Middleware] = (),
        lease_seconds: float = LEASE_SECONDS,
        temporal: str | None = None,
    ) -> None:
        if not isinstance(workflow, Workflow):
            raise ConfigError(f"Runner takes a Workflow, such as Agent(...), not {workflow!r}.")
        if make_deps is not None and not callable(make_deps):
            raise ConfigError("make_deps= takes a function of a run's context.")
        if not (isinstance(lease_seconds, int | float) and 0 < lease_seconds <= _MAX_LEASE_SECONDS):
            raise ConfigError(
                f"lease_seconds is above 0 and up to {_MAX_LEASE_SECONDS}, not {lease_seconds!r}."
            )
        self.workflow, self._lease_seconds = workflow, lease_seconds
        provider, middleware = as_provider(provider), checked_middleware(middleware)
        self.store = store if isinstance(store, Store) else open_store(store)
        self._rows = rows_of(self.store)
        self._attempt_runner = AttemptRunner(workflow, self._rows, provider, make_deps, middleware)
        self._fleet: Fleet | None = None
        if temporal is not None:
            from rath.runs.temporal import client  # An extra, and slow to import.

            self._fleet = client.Fleet(temporal, self._rows, lease_seconds)
            own = {"provider": provider, "middleware": middleware}
            self._check_temporal_options(own | {"make_deps": None if middleware else make_deps})

    def run(
        self,
        input: Session | str,
        *,
        id: str | None = None,
        conversation: str | None = None,
        owner: str | None = None,
        after: str | None = None,
        context: Any = None,
        **options: Unpack[RunOptions],
    ) -> Run[Out]:
        """Run until the workflow is done, waits for a person, or is cancelled. Failures raise.

        If `id` already exists, this continues that run, or returns it if it is done. `context` is
        JSON that is stored for `make_deps`. The budget is stored too.

        Args:
            conversation: Makes the run the next turn of the conversation with this name, which is
                created if it is new. `input` is then only the new message.
            owner: The owner of the run and its conversation. Conversation names are separate for
                each owner.
            after: The id of the turn to branch from, or `""` to branch from the beginning.

        Raises:
            ConflictError: The turn that this one would follow is still running or waiting.
            ConfigError: The id belongs to a run with another workflow, input or context, or one
                that began with `deps`, a `provider` or a guard and is now given none.
            DivergedError: The workflow's code no longer takes the recorded steps.
            GuardError: A guard blocked some text. If that was the input, nothing is stored.
        """
        place = _Place(id, conversation, owner, after)
        start = partial(self._start, as_session(input), place, context, checked_options(options))
        return block(lambda: start(None))

    async def arun(
        self,
        input: Session | str,
        *,
        id: str | None = None,
        conversation: str | None = None,
        owner: str | None = None,
        after: str | None = None,
        context: Any = None,
        **options: Unpack[RunOptions],
    ) -> Run[Out]:
        """The async form of `run`. If you cancel it, the run can still be resumed."""
        place = _Place(id, conversation, owner, after)
        return await self._start(as_session(input), place, context, checked_options(options), None)

    def stream(
        self,
        input: Session | str,
        *,
        id: str | None = None,
        conversation: str | None = None,
        owner: str | None = None,
        after: str | None = None,
        context: Any = None,
        **options: Unpack[RunOptions],
    ) -> EventStream:
        """Like `run`, but as a stream of events that ends with `Done`, `Waiting` or `Failed`."""
        place = _Place(id, conversation, owner, after)
        start = partial(self._start, as_session(input), place, context, checked_options(options))
        return EventStream(partial(self._run_with_events, start), workflow=self.workflow)

    def resume(
        self, id: str, verdicts: Mapping[str, Verdict] | None = None, **options: Unpack[RunOptions]
    ) -> Run[Out]:
        """Continue a run that is waiting, failed or was interrupted. No recorded step reruns.

        `verdicts` maps the ids in `run.pending` to a person's decisions. An approval takes `True`,
        `False`, a reason for denying or a `Grant`. A question takes an `Answer`.

        Raises:
            DataError: An answer or a changed argument has the wrong type. The run keeps waiting.
        """
        return block(lambda: self.aresume(id, verdicts, **options))

    async def aresume(
        self, id: str, verdicts: Mapping[str, Verdict] | None = None, **options: Unpack[RunOptions]
    ) -> Run[Out]:
        """The async form of `resume`."""
        return await self._resume(id, verdicts, checked_options(options), None)

    def stream_resume(
        self, id: str, verdicts: Mapping[str, Verdict] | None = None, **options: Unpack[RunOptions]
    ) -> EventStream:
        """Like `resume`, but as a stream of events. Steps that are already recorded send none."""
        start = partial(self._resume, id, verdicts, checked_options(options))
        return EventStream(partial(self._run_with_events, start), workflow=self.workflow)

    def decide(
        self, id: str, verdicts: Mapping[str, Verdict], **options: Unpack[RunOptions]
    ) -> None:
        """Record verdicts as `Store.decide` does, after input guards check answers and reasons.

        The options, such as `deps`, are for those guards. The run itself does not continue.
        """
        block(lambda: self.adecide(id, verdicts, **options))

    async def adecide(
        self, id: str, verdicts: Mapping[str, Verdict], **options: Unpack[RunOptions]
    ) -> None:
        """The async form of `decide`."""
        await self._decide(await self._own_run(id), verdicts, checked_options(options))

    async def _decide(
        self, info: RunRow, verdicts: Mapping[str, Verdict], options: RunOptions
    ) -> None:
        passed = await admitted_verdicts(self._attempt_runner, info, verdicts, options)
        if texts_in(passed):
            check_guards(self._attempt_runner, info, options, {"screen_input"} & {*info.screens})
        await in_thread(lambda: self._rows.decide(info.id, passed))

    def check(self, id: str, **options: Unpack[RunOptions]) -> None:
        """Check that this code could resume a run. Call it before a deploy.

        `forward` runs against the journal, in this process. No model is asked, no tool, step or
        middleware runs, and nothing is stored. A run that is done or cancelled always passes.

        Raises:
            DivergedError: The code no longer takes the recorded steps, so a resume would fail.
        """
        block(lambda: self.acheck(id, **options))

    async def acheck(self, id: str, **options: Unpack[RunOptions]) -> None:
        """The async form of `check`."""
        checked = checked_options(options)
        if (info := await self._own_run(id)).status not in FINAL:
            await self._attempt_runner.check(info, checked)

    async def _own_run(self, id: str) -> RunRow:
        info = await in_thread(lambda: self._rows.info(id))
        if info.workflow != self.workflow.name:
            raise ConfigError(f"The run {id!r} belongs to {info.workflow!r}, not to this workflow.")
        return info

    def cancel(self, id: str) -> Run:
        """Cancel a run permanently, unless it is done. If running, it stops in about a second."""
        self.store.cancel_run(id)
        if fleet := self._fleet:
            block(lambda: fleet.wake(id))
        return self.store.get_run(id)

    async def acancel(self, id: str) -> Run:
        """The async form of `cancel`."""
        return await in_thread(lambda: self.cancel(id))

    def _check_temporal_options(self, options: Mapping[str, Any]) -> None:
        for name, instead in _ON_WORKERS.items() if self._fleet else ():
            given = options.get(name)
            if name == "middleware":
                given = [each for each in given or () if hooks_of(each) != ["screen_input"]] or None
            if given is not None:
                raise ConfigError(f"{name}= cannot be sent to Temporal's workers. {instead}.")

    def _check_options(self, info: RunRow, options: RunOptions, input: Session | None) -> None:
        """Raise if the run cannot continue with these options, before any verdict is stored."""
        if not self._fleet:
            self._attempt_runner.check_deps(info, options)
            self._attempt_runner.check_provider(info, options, input)
            check_guards(self._attempt_runner, info, options, info.screens)
        elif options.get("budget") not in (None, info.budget or Budget()):
            raise ConfigError(f"Temporal's workers use the budget that {info.id!r} began with.")

    async def _start(
        self,
        session: Session,
        place: _Place,
        context: Any,
        options: RunOptions,
        on_event: Listener | None,
    ) -> Run:
        self._check_temporal_options(options)
        if not isinstance(budget := options.get("budget"), Budget | None):
            raise ConfigError(f"budget= takes a rath.Budget(...), not {type(budget).__name__}.")
        name, context = self.workflow.name, checked_context(context)
        id = uuid.uuid4().hex if place.id is None else place.id
        session, attempt_runner = await session, self._attempt_runner
        new = NewRun(
            id, name, session, context, budget, place.owner, place.conversation, place.after
        )
        new = await admitted(attempt_runner, asked := new, options)
        if self._fleet:
            begun = self._rows.begin(attrs.evolve(new, executor="temporal"))
            info, lease = await asyncio.wrap_future(begun)
        else:
            new = attrs.evolve(new, provider=attempt_runner.provider_mark(options, session))
            info, lease = await attempt_runner.begin(new, self._lease_seconds, options)
        if lease:
            return await self._drive(info, new.message, options, on_event, lease)
        for what, same in (
            ("workflow", info.workflow == name),
            ("owner", place.owner in (None, info.owner)),
            ("conversation", info.conversation == place.conversation),
            ("owner", place.conversation is None or info.owner == place.owner),
            ("input", same_input(info, session)),
            ("context", context is None or info.context == context),
        ):
            if not same:
                raise ConfigError(f"The run {id!r} exists, with another {what}. Use a new id.")
        self._check_options(info, options, session)
        if new.message.id != session.id:  # Another caller may have stored it, screened differently.
            new = await admitted(attempt_runner, asked, options)
        return await self._drive(info, new.message, options, on_event)

    async def _resume(
        self,
        id: str,
        verdicts: Mapping[str, Verdict] | None,
        options: RunOptions,
        on_event: Listener | None,
    ) -> Run:
        self._check_temporal_options(options)
        info = await self._own_run(id)
        self._check_options(info, options, None)
        if verdicts is not None:
            await self._decide(info, verdicts, options)
        run = await self._drive(info, None, options, on_event)
        for again in run.pending:
            # The value matched the schema, but failed the type's own validation.
            if verdicts and again.id in verdicts:
                raise DataError(again.warning)
        return run

    async def _drive(
        self,
        info: RunRow,
        session: Session | None,
        options: RunOptions,
        on_event: Listener | None,
        lease: Lease | None = None,
    ) -> Run:
        """Make attempts until the run ends or waits. If another process holds it, wait for that."""
        attempt_runner, runs, id, nonce = self._attempt_runner, self._rows, info.id, info.nonce
        input, run = None if info.history else session, None
        if self._fleet:
            await self._fleet.outcome(info, self.workflow, on_event)
        while not self._fleet and info.status not in FINAL:
            if lease := lease or await attempt_runner.claim(info, self._lease_seconds, options):
                info = await attempt_runner.attempt(lease, options, input=input, on_event=on_event)
                run, lease = lease.done_run(), None
                if not info.due:  # It is still due if a verdict arrived during the attempt.
                    break
            else:
                await asyncio.sleep(_POLL_SECONDS)
                info = await in_thread(lambda: runs.info(id, nonce))
        run = run or await in_thread(lambda: runs.get(id, nonce))
        provider = (
            options.get("provider") or attempt_runner.provider or (session or run.input).provider
        )
        kind = run.session._output_type or _declared_output(self.workflow, run.session)
        return attrs.evolve(run, session=with_output(run.session.to(provider), kind))

    async def _run_with_events(self, start: Callable[[Listener], Any], on_event: Listener) -> None:
        path = (self.workflow.name,)
        try:
            run: Run = await start(on_event)
            if run.status not in ("done", "waiting"):
                error = RunError(f"The run {run.id!r} is {run.status}.")
                error.session, error.trace = run.session, run.trace
                raise error
        except Exception as error:
            on_event(Failed(error, path=path))
            raise
        last = done(run.session, run.trace) if run.status == "done" else Waiting(run)
        on_event(attrs.evolve(last, path=path))


def _declared_output(workflow: Workflow, stored: Session) -> Any:
    """The type of a stored run's answer, or `None` if only running the workflow could tell."""
    if isinstance(workflow, Agent):
        return workflow.output or str
    author = stored.answers[-1].author if stored.answers else None
    kinds = [agent.output or str for agent in _routed_agents(workflow) if agent.name == author]
    return kinds[0] if kinds and kinds.count(kinds[0]) == len(kinds) else None


def _routed_agents(workflow: Workflow | None) -> Iterator[Agent]:
    if isinstance(workflow, Agent):
        yield workflow
    elif isinstance(workflow, Router):
        for member in (*workflow.workflows, workflow.default, workflow.unsure):
            yield from _routed_agents(member)
