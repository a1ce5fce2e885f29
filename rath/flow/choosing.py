"""How a router chooses: with its classifier if that is confident, and otherwise with the model."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping, Sequence
from typing import TYPE_CHECKING

import attrs

from rath._base.jsonvalue import digest
from rath._base.threads import in_thread
from rath.engine.request import resolve_model
from rath.engine.scope import current_scope
from rath.engine.select import ask_for_index, confidence_in, fault_of, integers_in
from rath.flow.agent import agent_session
from rath.flow.workflow import Workflow
from rath.llm.usage import NO_USAGE, Usage
from rath.routing.classifier import Classifier, Guess, guess_after, recent_turns
from rath.routing.classifier.lessons import in_words, plain
from rath.routing.conversation import Exchange, Turn, exchange_of
from rath.routing.traffic import RoutedTurn, Source
from rath.session.notes import Route
from rath.session.session import Session

if TYPE_CHECKING:
    from rath.flow.router import Router

_WHOLE_MENU_BELOW = 0.2  # At a lower confidence, the shortlist often misses the right route.
_REMINDER = " Your last reply could not be read. Write exactly one of those numbers."
_FOLLOW_UP_HINT = " The last answer came from {}. Keep that only if the user is following up on it."
_HANDED_OFF = " The user's request was handed off unanswered, so the task is not done."
_ORDINAL = re.compile(r"(?:the )?(?:(first|former|1)|(second|latter|2))(?: one)?(?:,? please)?\W*")
_PICK_WORDS = 4  # A reply with more words than these beside a route's name is a request.


@attrs.frozen
class Choice:
    """A routing decision, its usage, and the example that a store keeps for learning."""

    route: Route
    usage: Usage = NO_USAGE
    turn: RoutedTurn | None = None


@attrs.frozen
class Chooser:
    """Makes one decision of a router.

    Attributes:
        classifier: The router's classifier, held here because another thread may replace it.
        named: Every workflow that can be chosen, by name: the members, the default, and any outside
            workflow that took over the last turn by a hand-off.
    """

    router: Router
    classifier: Classifier | None
    session: Session
    named: Mapping[str, Workflow]

    async def first(self) -> Choice:
        """The first choice of a turn."""
        now, *earlier = recent_turns(self.session, self.router.name, self.named)
        guess, last = None, exchange_of(earlier[0], self.named) if earlier else None
        if earlier and (picked := _picked(now.request, earlier[0])) in self.named:
            return Choice(Route("selected", picked, "user"))
        shown = last  # Tell the model only of a recorded route, never of a guessed one.
        if classifier := self.classifier:
            guess, last = await in_thread(lambda: self._guess(classifier, now.request, earlier))
        choice, source = await self._first(guess, shown, blank=not now.request.strip())
        # A follow-up is a misleading training example unless the turn before it is known.
        lacks_context = bool(earlier) and (
            earlier[0].unsure or (earlier[0].imported and last is None)
        )
        default = self.router.default
        turn = RoutedTurn(
            router=self.router.name,
            names=tuple(workflow.name for workflow in self.router.workflows),
            default=None if default is None else default.name,
            text=now.request,
            last=last,
            teaches=bool(now.request.strip()) and not lacks_context,
            opening=next((c.text for c in self.session.chunk_table if c.kind == "user"), ""),
            confidence=choice.route.confidence if guess is None else guess.confidence,
            source=source,
            weight=1 / self.router.audit if source == "audit" else 1.0,
        )
        return attrs.evolve(choice, turn=turn)

    async def _first(
        self, guess: Guess | None, last: Exchange | None, *, blank: bool
    ) -> tuple[Choice, Source | None]:
        """Return the choice, and its source if it can be used as a training label."""
        router = self.router
        if guess is None:
            return await self.ask(self._whole_menu(last), last), "model"
        if guess.confidence >= router.min_confidence and not (blank and router.min_confidence):
            if not blank and self._is_audited():
                audit = await self.ask(self._menu(guess, last), last)
                if audit.route.outcome != "unreadable":
                    return audit, "audit"
                return Choice(_accepted_route(guess), audit.usage), None
            return Choice(_accepted_route(guess)), None
        if router.unsure is not None:
            return Choice(_unsure_route(guess)), None
        asked = await self.ask(self._whole_menu(last) if blank else self._menu(guess, last), last)
        return attrs.evolve(
            asked, route=attrs.evolve(asked.route, candidates=guess.shortlist)
        ), "model"

    async def after_handoff(
        self, declined: Collection[str], candidates: Sequence[str], reason: str
    ) -> Choice:
        """The choice after a hand-off, among the workflows that have not had the request."""
        router = self.router
        menu = [workflow for workflow in router.workflows if workflow.name not in declined]
        left = tuple(name for name in candidates if name not in declined)
        has_model = not self.classifier or (router.min_confidence > 0 and router.unsure is None)
        if has_model and menu:
            choice = await self.ask(menu, hint=_HANDED_OFF)
            if (
                choice.route.outcome == "none"
                and router.default
                and router.default.name in declined
            ):
                # The default has handed it off too, so one of the others must take it.
                choice = attrs.evolve(choice, route=_next_of([*left, *(w.name for w in menu)]))
        else:
            choice = Choice(_next_of([*left, *(workflow.name for workflow in menu)]))
        reply = choice.route.reply if choice.route.outcome == "unreadable" else reason
        route = attrs.evolve(choice.route, decided_by="handoff", reply=reply, candidates=left)
        return attrs.evolve(choice, route=route)

    async def ask(
        self, menu: Sequence[Workflow], last: Exchange | None = None, hint: str = ""
    ) -> Choice:
        """The model's choice from this menu."""
        session, usage = self.session, NO_USAGE
        rubric = await agent_session(self.router.instructions, session)
        lines = [workflow.description or workflow.name for workflow in menu]
        model, names = resolve_model(self.router.provider, session), [w.name for w in menu]
        if last is not None:
            hint = _FOLLOW_UP_HINT.format(names.index(last.route) if last.route in names else -1)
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
                    return Choice(Route("none", None, "model", reply, confidence), usage)
                return Choice(Route("selected", names[index], "model", reply, confidence), usage)
        return Choice(Route("unreadable", None, "model", reply), usage)

    def _guess(
        self, classifier: Classifier, text: str, earlier: Sequence[Turn]
    ) -> tuple[Guess, Exchange | None]:
        guess, last = guess_after(classifier, text, earlier, self.named)
        if not earlier:
            return guess, last
        if earlier[0].unsure:  # The reply may only clarify the unclear request.
            joined = f"{earlier[0].request} {text}"
            both, _ = guess_after(classifier, joined, earlier[1:], self.named)
            return max(guess, both, key=lambda each: each.confidence), last
        if last and guess.label in earlier[0].declined:
            # The classifier is repeating the mistake that the last turn's hand-off corrected.
            shortlist = dict.fromkeys(filter(None, (last.route, *guess.shortlist)))
            return Guess(last.route, guess.confidence, tuple(shortlist)), last
        return guess, last

    def _is_audited(self) -> bool:
        """Whether to audit this guess. It depends only on the session, so a resume agrees."""
        audit = self.router.audit
        return (
            audit > 0 and int(digest([self.router.name, self.session.id])[:8], 16) < audit * 16**8
        )

    def _menu(self, guess: Guess, last: Exchange | None) -> list[Workflow]:
        if guess.confidence < _WHOLE_MENU_BELOW:
            return self._whole_menu(last)
        learnt = set(self.classifier.labels if self.classifier else ())
        unlearnt = (w.name for w in self.router.workflows if w.name not in learnt)
        return [self.named[name] for name in dict.fromkeys([*guess.shortlist, *unlearnt])]

    def _whole_menu(self, last: Exchange | None) -> list[Workflow]:
        menu = [*self.router.workflows]
        previous = self.named.get(last.route or "") if last else None
        if previous and previous is not self.router.default and previous not in menu:
            menu.append(previous)
        return menu


def _next_of(names: Sequence[str]) -> Route:
    return Route("selected", names[0], "handoff") if names else Route("none", None, "handoff")


def _accepted_route(guess: Guess) -> Route:
    return attrs.evolve(
        _unsure_route(guess),
        outcome="none" if guess.label is None else "selected",
        workflow=guess.label,
    )


def _unsure_route(guess: Guess) -> Route:
    return Route("unsure", None, "classifier", None, guess.confidence, guess.shortlist)


def _picked(text: str, question: Turn) -> str | None:
    """The candidate that a reply to "Do you mean A or B?" picks, by name or by position."""
    if not question.unsure:
        return None
    candidates, reply = question.routes[0].candidates, in_words(text)
    if ordinal := _ORDINAL.fullmatch(reply):
        offered = _mentioned(candidates, in_words(question.answer))
        return offered[bool(ordinal[2])] if len(offered) == 2 else None
    named = _mentioned(candidates, reply)
    if len(named) != 1 or re.search(r"\b(no|not|neither|nor)\b|n['\u2019]t\b", plain(text)):
        return None
    extra = len(reply.split()) - len(in_words(named[0]).split())
    return named[0] if extra <= _PICK_WORDS else None


def _mentioned(names: Sequence[str], text: str) -> list[str]:
    """The names that occur in the text, in its order. One inside a longer name does not count."""
    spelt = {in_words(name) or name: name for name in names}
    longest_first = "|".join(map(re.escape, sorted(spelt, key=len, reverse=True)))
    found = re.findall(rf"(?<!\w)(?:{longest_first})(?!\w)", text) if spelt else []
    return [spelt[words] for words in dict.fromkeys(found)]
