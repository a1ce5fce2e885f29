"""The workflow that picks another."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence
from typing import Unpack

import attrs

from rath._base.threads import block, in_thread
from rath._base.view import Row, View, Viewable
from rath.errors import ConfigError, RoutingError
from rath.events import RouteChosen
from rath.flow.agent import Instructions, agent_session, checked_instructions
from rath.flow.turns import Turn, exchange_of, turns_of
from rath.flow.workflow import RunOptions, Workflow, checked_options, distinct_workflows
from rath.llm.provider import Provider, as_provider
from rath.llm.usage import NO_USAGE, Usage
from rath.routing.classifier import Classifier, Guess, with_names
from rath.routing.classifier.followup import Exchange, FollowUps
from rath.session.chunk import Chunk
from rath.session.entry import Entry, steps_of
from rath.session.journal import diverge
from rath.session.notes import Decider, Outcome, Route
from rath.session.running import run_scoped
from rath.session.scope import Scope, current_scope, held_session, hold
from rath.session.select import ask_for_index, confidence_in, fault_of, integers_in
from rath.session.session import Session, as_session, continued
from rath.session.steps import Doing, about, blame_last_step
from rath.session.telemetry import route_span

_REMINDER = " Your last reply could not be read. Write exactly one of those numbers."
_TALKING = " The last answer came from {}. Keep that only if the user is following up on it."
_REPLAYED = 4  # How many imported turns are classified to learn who was talking.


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
        self._follow_ups = FollowUps(classifier) if classifier else None

    def select(self, input: Session | str, **options: Unpack[RunOptions]) -> Decision:
        """Choose a workflow, and do not run it."""
        return block(lambda: self.aselect(input, **options))

    async def aselect(self, input: Session | str, **options: Unpack[RunOptions]) -> Decision:
        """The async form of `select`."""
        decisions = []

        async def decide(session: Session) -> Session:
            decisions.append(await self._decide(session, first=True))
            return session

        await run_scoped(self.name, as_session(input), decide, **checked_options(options))
        return decisions[0]

    async def forward(self, session: Session) -> Session:
        """Choose and run, up to `max_hops` times."""
        start = session
        try:
            for hop in range(self.max_hops):
                decision = await self._decide(session, first=hop == 0)
                note = Chunk("note", [_route(decision)], self.name, usage=decision.usage)
                session = continued(session, note)
                if decision.workflow is None:
                    if decision.outcome == "unreadable" or (hop == 0 and self.default is None):
                        failure = RoutingError(self._failure(decision))
                        blame_last_step(current_scope(), failure)
                        raise failure
                    if hop == 0 and self.default is not None:
                        current_scope().by_default = True
                        session = await self.default.arun(session)
                    break
                session = await decision.workflow.arun(session)
        except BaseException as error:
            hold(error, session=held_session(error) or session)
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

    async def _decide(self, session: Session, *, first: bool) -> Decision:
        scope = current_scope()
        doing = Doing(scope, "route", "/".join(scope.path), lambda: about(session))
        if entry := doing.recorded(look_inside=True):
            decision = self._recorded(entry, scope)
        else:
            with route_span(self.name) as span:
                async with doing.scope:
                    asking = self._guess(session) if first else self._ask(session, self.workflows)
                    decision = await asking
                if doing.entry:  # A replay looked inside, and a recorded reply has no logprobs.
                    confidence = self._recorded(doing.entry, scope).confidence
                    decision = attrs.evolve(decision, confidence=confidence)
                span.decided(route := _route(decision))
            step = doing.trace(route.workflow or "", decision.usage, None, **attrs.asdict(route))
            await doing.save(step, lambda: (None, None))
        if doing.shown:
            scope.emit(RouteChosen(decision))
        return decision

    def _recorded(self, entry: Entry, scope: Scope) -> Decision:
        """A journal has the workflow by name, so the menu may have changed since."""
        [step] = steps_of(entry)
        route = Route(**step.detail)
        if route.workflow is not None and route.workflow not in self._named:
            diverge(scope.branch, f"{self.name!r} chose {route.workflow!r}, which it no longer has")
        workflow, usage = self._named.get(route.workflow or ""), step.usage or NO_USAGE
        return Decision(
            route.outcome, workflow, route.confidence, route.decided_by, route.reply, usage
        )

    async def _guess(self, session: Session) -> Decision:
        """Take the classifier's guess if it is sure, or else ask the model."""
        turns = turns_of(session, self.name, self._named)
        text = next((turn.request for turn in turns), "")
        # A turn that nobody took up, such as the first of two messages in a row, changes nothing.
        taken = (t for t in turns if t.answer or any(route.workflow for route in t.routes))
        earlier = list(itertools.islice(taken, _REPLAYED))
        last = exchange_of(earlier[0], self._named) if earlier else None
        follow_ups = self._follow_ups
        if follow_ups is None or (not text.strip() and self.min_confidence > 0):
            return await self._ask(session, self.workflows, last)
        guess = await in_thread(lambda: self._predict(follow_ups, text, earlier))
        if guess.confidence < self.min_confidence:
            names = dict.fromkeys([*guess.shortlist, *(w.name for w in self._unlearned)])
            return await self._ask(session, [self._named[name] for name in names], last)
        if guess.label is None:
            return Decision("none", None, guess.confidence, "classifier")
        return Decision("selected", self._named[guess.label], guess.confidence, "classifier")

    def _predict(self, follow_ups: FollowUps, text: str, earlier: Sequence[Turn]) -> Guess:
        """The guess at `text`. Who answered an imported turn is not known, and is guessed too."""
        if not earlier or earlier[0].routes or earlier[0].author is not None:
            last = exchange_of(earlier[0], self._named) if earlier else None
            return follow_ups.predict(text, last)
        turn = earlier[0]
        before = self._predict(follow_ups, turn.request, earlier[1:])
        last = Exchange(before.label, turn.request, turn.answer)
        return follow_ups.predict(text, last, certainty=before.confidence)

    async def _ask(
        self, session: Session, menu: Sequence[Workflow], last: Exchange | None = None
    ) -> Decision:
        rubric = await agent_session(self.instructions, session)
        lines = [workflow.description or workflow.name for workflow in menu]
        hint, usage = "", NO_USAGE
        current_scope().menu = tuple(workflow.name for workflow in menu)
        if last is not None:
            hint = _TALKING.format(
                next((i for i, w in enumerate(menu) if w.name == last.route), -1)
            )
        for reminder in (hint, hint + _REMINDER):
            response = await ask_for_index(
                session, rubric, lines, self.provider, reminder=reminder, aided=True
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


def _route(decision: Decision) -> Route:
    name = decision.workflow.name if decision.workflow else None
    return Route(decision.outcome, name, decision.decided_by, decision.reply, decision.confidence)
