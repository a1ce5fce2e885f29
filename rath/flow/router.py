"""`Router`: choosing a workflow for a request, and following hand-offs."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Iterable, Mapping
from functools import partial
from typing import Unpack

import attrs

from rath._base.threads import block
from rath._base.view import Row, View, Viewable
from rath.engine.request import input_of
from rath.engine.scope import attach_partial_result, current_scope, partial_session
from rath.engine.step import ActiveStep, Saved, Work, step
from rath.errors import ConfigError, RoutingError
from rath.events import RouteChosen
from rath.flow.agent import Instructions, checked_instructions
from rath.flow.choosing import Choice, Chooser
from rath.flow.handoff import Relay, find_workflow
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
from rath.routing.classifier import Classifier, with_names
from rath.routing.conversation import talking_guest
from rath.routing.traffic import HandedOff
from rath.session.chunk import Chunk
from rath.session.notes import Decider, Outcome, Route
from rath.session.session import Session, as_session, continued, with_output
from rath.tools.result import Handoff
from rath.tools.static_types import Deps


@attrs.frozen
class Decision(Viewable):
    """A router's choice.

    Attributes:
        outcome: `"selected"`, `"none"` if no workflow applies, `"unreadable"` if the model twice
            failed to name exactly one, or `"unsure"` if the router's `unsure` workflow should run.
        workflow: The selected workflow, if there is one.
        confidence: The probability that the choice is right, if known. For a model's choice, this
            is the probability of the tokens of the index that it wrote.
        decided_by: `"classifier"`, `"model"`, `"handoff"`, or `"user"` if the user picked a route
            in reply to the `unsure` workflow.
        reply: What the model last wrote, if it was asked. For a hand-off, it is the reason.
        candidates: The names of the classifier's likeliest workflows, the best first.
    """

    outcome: Outcome
    workflow: Workflow | None
    confidence: float | None
    decided_by: Decider
    reply: str | None = None
    usage: Usage = NO_USAGE
    candidates: tuple[str, ...] = attrs.field(default=(), kw_only=True)

    def _view(self) -> View:
        facts = {
            "description": self.workflow and self.workflow.description,
            "chosen by": f"the {self.decided_by}",
            "confidence": "unknown" if self.confidence is None else f"{self.confidence:.2f}",
            "candidates": ", ".join(self.candidates),
            "reply": self.reply,
            "tokens": self.usage.total_tokens,
        }
        title = f"Decision: {self.workflow.name if self.workflow else self.outcome}"
        return title, [Row(label, str(fact)) for label, fact in facts.items() if fact]


def _checked_share(option: str, share: float) -> float:
    if not isinstance(share, int | float) or not 0 <= share <= 1:
        raise ConfigError(f"{option} must be from 0 to 1, not {share!r}.")
    return share


def decision_of(route: Route, workflow: Workflow | None, usage: Usage) -> Decision:
    """A recorded route as a decision, given the workflow that it names."""
    facts = route.confidence, route.decided_by, route.reply, usage
    return Decision(route.outcome, workflow, *facts, candidates=route.candidates)


class Router(Workflow[Deps]):
    """Chooses a workflow for the conversation, and runs it.

    A follow-up stays with the workflow that answered last, and a change of subject is routed anew.

    Args:
        provider: The provider for choosing. The chosen workflow does not inherit it.
        instructions: The model's instructions for choosing, which replace the default ones.
        default: The workflow to run if no other applies. Without one, `RoutingError` is raised.
        max_hops: The most workflows to run in one turn. After each, the router chooses again, and
            it stops early if none applies.
        classifier: Makes a turn's first choice. Its labels are the workflows' names.
        min_confidence: Below this, the model chooses from the classifier's shortlist, or from all
            workflows if the confidence is very low.
        audit: The share of the classifier's confident guesses that the model decides anyway, so
            that the stored traffic has training labels for those requests too.
        handoffs: Gives each member agent the tool `hand_off`, after which the router chooses again.
        unsure: The workflow to run instead of asking the model when the classifier is not
            confident. It can read `session.decision.candidates`.
    """

    description = ""

    def __init__(
        self,
        workflows: Iterable[Workflow[Deps]],
        *,
        name: str | None = None,
        description: str | None = None,
        provider: Provider | str | None = None,
        instructions: Instructions = "",
        default: Workflow[Deps] | None = None,
        max_hops: int = 1,
        classifier: Classifier | None = None,
        min_confidence: float = 0.8,
        audit: float = 0.0,
        handoffs: bool = False,
        unsure: Workflow[Deps] | None = None,
    ) -> None:
        super().__init__(name=name, description=description)
        self.workflows = distinct_workflows("a Router", workflows)
        beside = [] if default is None or default in self.workflows else [default]
        self._named = {
            w.name: w for w in distinct_workflows("a Router", [*self.workflows, *beside])
        }
        if not isinstance(max_hops, int) or max_hops < 1:
            raise ConfigError(f"max_hops must be 1 or more, not {max_hops!r}.")
        if not isinstance(handoffs, bool):
            raise ConfigError(f"handoffs is True or False, not {handoffs!r:.80}.")
        if unsure is not None:
            distinct_workflows("unsure=", [unsure])
            if classifier is None:
                raise ConfigError("unsure= runs when the classifier is unsure, so it needs one.")
        self.provider = as_provider(provider)
        self.instructions = checked_instructions(instructions)
        self.default, self.max_hops = default, max_hops
        self.classifier, self.min_confidence = classifier, min_confidence
        self.audit, self.handoffs, self.unsure = audit, handoffs, unsure

    @property
    def classifier(self) -> Classifier | None:
        """Makes each turn's first choice. You can assign a new one while the router is in use."""
        return self._classifier

    @classifier.setter
    def classifier(self, classifier: Classifier | None) -> None:
        if classifier is not None and not hasattr(classifier, "predict"):
            raise ConfigError(
                f"classifier= takes a Classifier, not a {type(classifier).__name__}. "
                "Use Classifier.fit(examples) or Classifier.load(path), from rath.routing."
            )
        if classifier and set(classifier.labels) - self._named.keys():
            classifier = with_names(classifier, self._named)
        self._classifier = classifier

    @property
    def min_confidence(self) -> float:
        """The confidence from which the classifier's guess is taken. It can be assigned."""
        return self._min_confidence

    @min_confidence.setter
    def min_confidence(self, share: float) -> None:
        self._min_confidence = _checked_share("min_confidence", share)

    @property
    def audit(self) -> float:
        """The share of confident guesses that go to the model anyway. It can be assigned."""
        return self._audit

    @audit.setter
    def audit(self, share: float) -> None:
        self._audit = _checked_share("audit", share)

    def select(self, input: Session | str, **options: Unpack[RunOptions]) -> Decision:
        """Choose a workflow without running it."""
        return block(lambda: self.aselect(input, **options))

    async def aselect(self, input: Session | str, **options: Unpack[RunOptions]) -> Decision:
        """The async form of `select`."""
        decisions = []

        async def decide(session: Session) -> Session:
            chooser = self._chooser(session)
            decisions.append(await _RouteStep(session, chooser.named, chooser.first).as_step())
            return session

        await run_with_options(self.name, as_session(input), decide, checked_options(options))
        return decisions[0]

    async def forward(self, session: Session) -> Session:
        """Choose a workflow and run it, up to `max_hops` times."""
        start = session
        try:
            for hop in range(self.max_hops):
                chooser = self._chooser(session)
                choose = partial(chooser.ask, self.workflows) if hop else chooser.first
                needed = hop == 0 and self.default is None
                route_step = _RouteStep(session, chooser.named, choose, binding=True, needed=needed)
                decision, session = await route_step.run_and_note()
                if decision.outcome == "unsure":
                    session = await self._unsure().arun(session)
                elif workflow := decision.workflow or (None if hop else self.default):
                    # Only a turn's first decision is about the user's request, so only that one is
                    # a training example for a hand-off to correct.
                    label = None if hop else HandedOff(route_step.key)
                    session = await self._run_member(workflow, session, decision, label)
                if decision.workflow is None:
                    break
        except BaseException as error:
            attach_partial_result(error, session=partial_session(error) or session)
            raise
        return _as_run_from(start, session)

    def _unsure(self) -> Workflow:
        if self.unsure is None:
            gone = f"{self.name!r} was unsure, and no longer has a workflow for that"
            current_scope().branch.stop_run(diverged(gone))
        return self.unsure

    def _chooser(self, session: Session) -> Chooser:
        named = self._named
        # A non-member that took over the last turn by a hand-off can keep the conversation.
        if (name := talking_guest(session, self.name, named)) is not None:
            tools = [tool for member in named.values() for tool in getattr(member, "tools", ())]
            named = named | ({name: guest} if (guest := find_workflow(name, {}, tools)) else {})
        return Chooser(self, self.classifier, session, named)

    async def _run_member(
        self, workflow: Workflow, session: Session, decision: Decision, label: HandedOff | None
    ) -> Session:
        """Run the chosen workflow, and then each one that takes over from it."""
        relay = Relay(self._named, self.handoffs)

        async def choose_again(session: Session, reason: str) -> Choice:
            return await self._chooser(session).after_handoff(
                relay.visited, decision.candidates, reason
            )

        return await _run_with_handoffs(relay, workflow, session, self.default, choose_again, label)


async def follow_handoffs(relay: Relay, start: Session, session: Session) -> Session:
    """Follow the pending hand-off of an agent that no router is running."""
    result = await _run_with_handoffs(relay, None, session)
    return _as_run_from(start, result)


def _as_run_from(start: Session, result: Session) -> Session:
    return with_output(attrs.evolve(result, lineage=continued(start).lineage), result._output_type)


async def _run_with_handoffs(
    relay: Relay,
    workflow: Workflow | None,
    session: Session,
    default: Workflow | None = None,
    choose_again: Callable[[Session, str], Awaitable[Choice]] | None = None,
    label: HandedOff | None = None,
) -> Session:
    """Run `workflow`, if there is one, and then the workflow of each hand-off."""
    scope = current_scope()
    choose: Callable[[], Awaitable[Choice]]
    while True:
        if workflow is not None:
            relay.visited.append(workflow.name)
            scope.relay = relay
            try:
                session = await workflow.arun(session)
            finally:
                scope.relay = None
        if (handoff := relay.take()) is None:
            return session
        if handoff.workflow is None and choose_again:
            named, choose = relay.members, partial(choose_again, session, handoff.reason)
        else:
            named, choose = (
                {handoff.workflow.name: handoff.workflow},
                partial(_named_choice, handoff),
            )
        fallback = default if default and default.name not in relay.visited else None
        route_step = _RouteStep(
            session, named, choose, binding=True, needed=not fallback, label=label
        )
        decision, session = await route_step.run_and_note()
        workflow = decision.workflow or fallback


async def _named_choice(handoff: Handoff) -> Choice:
    return Choice(Route("selected", handoff.name, "handoff", handoff.reason or None))


@attrs.define
class _RouteStep(Work[Decision]):
    """The work of one routing step.

    Attributes:
        session: The conversation to route. After the step, it ends with a note of the decision.
        binding: Whether the decision will be acted on. If so, an unreadable reply is an error.
        needed: Whether choosing no workflow is an error, because nothing else would run.
        label: For a hand-off, the earlier decision that it corrects.
    """

    session: Session
    named: Mapping[str, Workflow]
    choose: Callable[[], Awaitable[Choice]]
    binding: bool = False
    needed: bool = False
    label: HandedOff | None = None
    key: str = attrs.field(init=False, default="")
    attachment: object = attrs.field(init=False, default=None)
    transparent = True

    def as_step(self) -> ActiveStep[Decision]:
        taken = step("route", "/".join(current_scope().path), lambda: input_of(self.session), self)
        self.key = taken.key
        return taken

    async def run_and_note(self) -> tuple[Decision, Session]:
        """Run the step, and return the decision and the session that ends with its note."""
        try:
            return await self.as_step(), self.session
        except BaseException as error:
            attach_partial_result(error, session=self.session)
            raise

    async def run(self, step: ActiveStep[Decision]) -> Decision:
        step.title = ""
        with route_span(step.outer.author) as span:
            choice = await self.choose()
            span.decided(route := choice.route)
        step.title, step.usage = route.workflow or "", choice.usage
        step.detail = attrs.asdict(route, recurse=False, filter=lambda _, value: value != ())
        self.attachment = self.label or choice.turn
        return self._decision(route, choice.usage)

    def encode(self, result: Decision) -> Saved:
        return None, None

    def decode(self, entry: Entry, step: ActiveStep[Decision]) -> Decision:
        """Rebuild a recorded decision. It names its workflow, so the menu can have changed."""
        [traced] = steps_of(entry)
        route = Route(**traced.detail)
        if route.workflow is not None and route.workflow not in self.named:
            gone = f"{step.outer.author!r} chose {route.workflow!r}, which it no longer has"
            step.branch.stop_run(diverged(gone))
        return self._decision(route, traced.usage or NO_USAGE)

    def _decision(self, route: Route, usage: Usage) -> Decision:
        return decision_of(route, self.named.get(route.workflow or ""), usage)

    def validate(self, result: Decision, step: ActiveStep[Decision]) -> None:
        router, name = step.outer.author, result.workflow.name if result.workflow else None
        facts = result.decided_by, result.reply, result.confidence, result.candidates
        note = Chunk("note", [Route(result.outcome, name, *facts)], router, usage=result.usage)
        self.session = continued(self.session, note)
        if self.binding and result.outcome == "unreadable":
            raise RoutingError(
                f"{router!r} asked twice for one index, and the model last replied "
                f"{result.reply!r:.200}. Use a stronger model, or a classifier."
            )
        if self.needed and result.outcome == "none":
            raise RoutingError(
                f"No workflow of {router!r} applies. Give the router a default= for such input."
            )

    def report(self, result: Decision, step: ActiveStep[Decision]) -> None:
        step.scope.emit(RouteChosen(result))
