"""The workflow that picks another."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Unpack

import attrs

from rath._base.threads import block, in_thread
from rath._base.view import Row, View, Viewable
from rath.engine.request import input_of, resolve_model
from rath.engine.scope import attach_partial_result, current_scope, partial_session
from rath.engine.select import ask_for_index, confidence_in, fault_of, integers_in
from rath.engine.step import ActiveStep, Saved, Work, step
from rath.errors import ConfigError, RoutingError
from rath.events import RouteChosen
from rath.flow.agent import Instructions, agent_session, checked_instructions
from rath.flow.workflow import (
    RunOptions,
    Workflow,
    checked_options,
    distinct_workflows,
    run_with_options,
)
from rath.journal.entry import Entry
from rath.journal.journal import diverged
from rath.journal.trace import steps_of
from rath.llm.provider import Provider, as_provider
from rath.llm.usage import NO_USAGE, Usage
from rath.middleware.spans import route_span
from rath.routing.classifier import Classifier, guess_after, recent_turns, with_names
from rath.routing.conversation import Exchange, exchange_of
from rath.session.chunk import Chunk
from rath.session.notes import Decider, Outcome, Route
from rath.session.session import Session, as_session, continued

_REMINDER = " Your last reply could not be read. Write exactly one of those numbers."
_TALKING = " The last answer came from {}. Keep that only if the user is following up on it."


@attrs.frozen
class Decision(Viewable):
    """A router's choice.

    Attributes:
        outcome: `"selected"`, `"none"`, or `"unreadable"` if two replies named no single index.
        workflow: The one that was selected.
        confidence: The probability that the choice is right, if it is known. From a model, it is
            the probability of the index's tokens.
        decided_by: `"classifier"` or `"model"`.
        reply: What the model last wrote, if it was asked.
    """

    outcome: Outcome
    workflow: Workflow | None
    confidence: float | None
    decided_by: Decider
    reply: str | None = None
    usage: Usage = NO_USAGE

    def _view(self) -> View:
        facts = {
            "description": self.workflow and self.workflow.description,
            "chosen by": f"the {self.decided_by}",
            "confidence": "unknown" if self.confidence is None else f"{self.confidence:.2f}",
            "reply": self.reply,
            "tokens": self.usage.total_tokens,
        }
        title = f"Decision: {self.workflow.name if self.workflow else self.outcome}"
        return title, [Row(label, str(fact)) for label, fact in facts.items() if fact]


class Router(Workflow):
    """Chooses a workflow for the conversation, and runs it.

    A follow-up stays with the workflow that was talking, and a change of subject leaves it.

    Args:
        provider: Serves only the choosing, not the chosen workflow.
        instructions: The rubric for the model, in place of the default one.
        default: Runs if no workflow applies. Without it, that raises `RoutingError`.
        max_hops: It chooses again until the answer is none, or this many workflows have run.
        classifier: Makes a turn's first choice. Its labels are the workflows' names.
        min_confidence: Below this, the model chooses from the classifier's shortlist.
    """

    description = ""

    def __init__(
        self,
        workflows: Iterable[Workflow],
        *,
        name: str | None = None,
        description: str | None = None,
        provider: Provider | str | None = None,
        instructions: Instructions = "",
        default: Workflow | None = None,
        max_hops: int = 1,
        classifier: Classifier | None = None,
        min_confidence: float = 0.8,
    ) -> None:
        super().__init__(name=name, description=description)
        self.workflows = distinct_workflows("a Router", workflows)
        beside = [] if default is None or default in self.workflows else [default]
        self._named = {
            w.name: w for w in distinct_workflows("a Router", [*self.workflows, *beside])
        }
        if not isinstance(max_hops, int) or max_hops < 1:
            raise ConfigError(f"max_hops must be 1 or more, not {max_hops!r}.")
        if not isinstance(min_confidence, int | float) or not 0 <= min_confidence <= 1:
            raise ConfigError(f"min_confidence must be from 0 to 1, not {min_confidence!r}.")
        if classifier is not None and not hasattr(classifier, "predict"):
            raise ConfigError(
                f"classifier= takes a Classifier, not a {type(classifier).__name__}. "
                "Use Classifier.fit(examples) or Classifier.load(path), from rath.routing."
            )
        if classifier and set(classifier.labels) - self._named.keys():
            classifier = with_names(classifier, self._named)
        labels = set(classifier.labels) if classifier else set()
        self._unlearned = [w for w in self.workflows if w.name not in labels]
        self.provider = as_provider(provider)
        self.instructions = checked_instructions(instructions)
        self.default, self.max_hops = default, max_hops
        self.classifier, self.min_confidence = classifier, min_confidence

    def select(self, input: Session | str, **options: Unpack[RunOptions]) -> Decision:
        """Choose a workflow, and do not run it."""
        return block(lambda: self.aselect(input, **options))

    async def aselect(self, input: Session | str, **options: Unpack[RunOptions]) -> Decision:
        """The async form of `select`."""
        decisions = []

        async def decide(session: Session) -> Session:
            decisions.append(
                await self._decide(_Deciding(self, session, first=True, binding=False))
            )
            return session

        await run_with_options(self.name, as_session(input), decide, checked_options(options))
        return decisions[0]

    async def forward(self, session: Session) -> Session:
        """Choose and run, up to `max_hops` times."""
        start = session
        try:
            for hop in range(self.max_hops):
                deciding = _Deciding(self, session, first=hop == 0, binding=True)
                try:
                    decision = await self._decide(deciding)
                finally:
                    session = deciding.noted()
                if decision.workflow is None:
                    if hop == 0 and self.default is not None:
                        session = await self.default.arun(session)
                    break
                session = await decision.workflow.arun(session)
        except BaseException as error:
            attach_partial_result(error, session=partial_session(error) or session)
            raise
        return attrs.evolve(session, lineage=continued(start).lineage)

    def _failure(self, decision: Decision) -> str:
        if decision.outcome == "none":
            return (
                f"No workflow of {self.name!r} applies. Give the router a default= for such input."
            )
        return (
            f"{self.name!r} asked twice for one index, and the model last replied "
            f"{decision.reply!r:.200}. Use a stronger model, or a classifier."
        )

    def _decide(self, deciding: _Deciding) -> ActiveStep[Decision]:
        path = "/".join(current_scope().path)
        return step("route", path, lambda: input_of(deciding.session), deciding)

    async def _guess(self, session: Session) -> Decision:
        """Take the classifier's guess if it is sure, or else ask the model."""
        now, *earlier = recent_turns(session, self.name, self._named)
        last = exchange_of(earlier[0], self._named) if earlier else None
        classifier, text = self.classifier, now.request
        if classifier is None or (not text.strip() and self.min_confidence > 0):
            return await self._ask(session, self.workflows, last)
        guess, _ = await in_thread(lambda: guess_after(classifier, text, earlier, self._named))
        if guess.confidence < self.min_confidence:
            names = dict.fromkeys([*guess.shortlist, *(w.name for w in self._unlearned)])
            return await self._ask(session, [self._named[name] for name in names], last)
        if guess.label is None:
            return Decision("none", None, guess.confidence, "classifier")
        return Decision("selected", self._named[guess.label], guess.confidence, "classifier")

    async def _ask(
        self, session: Session, menu: Sequence[Workflow], last: Exchange | None = None
    ) -> Decision:
        rubric = await agent_session(self.instructions, session)
        lines = [workflow.description or workflow.name for workflow in menu]
        hint, usage = "", NO_USAGE
        model, names = resolve_model(self.provider, session), [w.name for w in menu]
        if last is not None:
            hint = _TALKING.format(
                next((i for i, w in enumerate(menu) if w.name == last.route), -1)
            )
        for reminder in (hint, hint + _REMINDER):
            response = await ask_for_index(
                session, rubric, lines, model, current_scope(), names=names, reminder=reminder
            )
            usage += response.usage
            choice = response.primary_choice
            reply = choice.message.content or ""
            indexes = set() if fault_of(choice) else set(integers_in(reply))
            if len(indexes) == 1 and -1 <= (index := indexes.pop()) < len(menu):
                confidence = confidence_in(choice, index, len(menu))
                if index == -1:
                    return Decision("none", None, confidence, "model", reply, usage)
                return Decision("selected", menu[index], confidence, "model", reply, usage)
        return Decision("unreadable", None, None, "model", reply, usage)


@attrs.define
class _Deciding(Work[Decision]):
    """One decision, as a step.

    Attributes:
        first: It is the turn's first, which a classifier may make.
        binding: The router has to act on it, so one that leaves it no workflow is a failure.
    """

    router: Router
    session: Session
    first: bool
    binding: bool
    decision: Decision | None = None
    transparent = True

    def noted(self) -> Session:
        """The session with a note of the decision, if there is one."""
        if (made := self.decision) is None:
            return self.session
        note = Chunk("note", [_route(made)], self.router.name, usage=made.usage)
        return continued(self.session, note)

    async def run(self, step: ActiveStep[Decision]) -> Decision:
        router, session, step.title = self.router, self.session, ""
        with route_span(router.name) as span:
            asking = (
                router._guess(session) if self.first else router._ask(session, router.workflows)
            )
            decision = await asking
            span.decided(route := _route(decision))
        step.title, step.usage = route.workflow or "", decision.usage
        step.detail = attrs.asdict(route)
        return decision

    def encode(self, result: Decision) -> Saved:
        return None, None

    def decode(self, entry: Entry, step: ActiveStep[Decision]) -> Decision:
        """A journal has the workflow by name, so the menu may have changed since."""
        [traced] = steps_of(entry)
        route, named = Route(**traced.detail), self.router._named
        if route.workflow is not None and route.workflow not in named:
            gone = f"{self.router.name!r} chose {route.workflow!r}, which it no longer has"
            step.branch.stop_run(diverged(gone))
        workflow, usage = named.get(route.workflow or ""), traced.usage or NO_USAGE
        return Decision(
            route.outcome, workflow, route.confidence, route.decided_by, route.reply, usage
        )

    def validate(self, result: Decision, step: ActiveStep[Decision]) -> None:
        self.decision = result
        stuck = result.outcome == "unreadable" or (self.first and self.router.default is None)
        if self.binding and result.workflow is None and stuck:
            raise RoutingError(self.router._failure(result))

    def report(self, result: Decision, step: ActiveStep[Decision]) -> None:
        step.scope.emit(RouteChosen(result))


def _route(decision: Decision) -> Route:
    name = decision.workflow.name if decision.workflow else None
    return Route(decision.outcome, name, decision.decided_by, decision.reply, decision.confidence)
