"""Whether a turn carries on with the route that was talking, judged with no language model."""

from __future__ import annotations

import functools
import math
import re
from collections.abc import Sequence
from typing import Any

import attrs

from rath.routing.classifier import SHORTLIST, Classifier, Guess, vectors_of

# Both lists are model-written. They teach the form of a turn, and so belong to no set of routes.
_LEANING = (
    "yes|no|ok|sure thing|no thanks|go ahead|yes please|nope|sounds good|that's right|cancel that"
    "|do it again|the first one|the other one|all of them|neither|I don't know|maybe later"
    "|and last month?|what about the others?|how about Tuesday?|and for children?|in London?"
    "|why?|how so?|how much is that?|when exactly?|where is it?|which one?|how long will it take?"
    "|is that all?|what does that mean?|can you change it?|does it cost extra?|what if I don't?"
    "|give me an example|say that again|more details please|shorter|something else|one more"
    "|that's wrong|it still fails|I already tried that|I meant the old one|make it four instead"
    "|April 9th|on Monday|at 4:30|two weeks|last night|25|about 100 dollars|number 55102|AB-1234"
    "|me@example.net|Chicago|5 High Street|my mother|just me|the large|green|because it's urgent"
)
_STANDING = (
    "What is the population of Brazil?|Tell me a story|How do I install a printer driver?"
    "|Who wrote Hamlet?|Write a letter to my landlord|I want to cancel my subscription"
    "|Show my latest invoice|My internet connection is down|Book a table for dinner"
    "|What are your opening hours?|Turn off the kitchen lights|I need to see a doctor"
    "|Where is the nearest pharmacy?|Can you recommend a podcast?|Explain how vaccines work"
    "|Do you offer student discounts?|How many users does my plan allow?|Is the museum open today?"
    "|Now I have a question about my insurance|Also, my laptop won't start|Order a taxi"
    "|Another thing: how do I renew my passport?|Thanks. Can I upgrade my phone contract?"
    "|What's the latest news?|Help me learn Spanish|Why is the sky blue?|When is the election?"
    "|Does the hotel have parking?|Send a message to the team|I'd like to make a complaint"
    "|password reset|billing question|store locations|Create a sales report|Set an alarm"
    "|Can I get a copy of my contract?|Convert miles to kilometres|What's the best way to sleep?"
)
_REFERS = re.compile(
    r"^\W*(and|but|or|so|even|only|(what|how) about)\b"
    r"|\b(it|that|those|them|they|he|she|ones?|too|instead|same|then)\b",
    re.IGNORECASE,
)
_ASKS = re.compile(r"[?\uff1f\u061f]")
_INVITES = re.compile(r"(anything|something) else|(can|may) I (help|do|assist)", re.IGNORECASE)
_CONTEXT = 300  # Characters from the end of the last answer, where its question is.
# Logistic regression on the dev conversations: `python benchmarks/conversations.py --fit`.
_WEIGHTS = (0.33, 0.66, 0.28, 1.71, -0.74, 0.47, -0.79, 0.35, -0.32)


@attrs.frozen
class Exchange:
    """The turn before. `route` is `None` if the default answered it."""

    route: str | None
    request: str
    answer: str


class FollowUps:
    """Weighs a classifier's guess at a turn against the route that was talking."""

    def __init__(self, classifier: Classifier) -> None:
        self._classifier = classifier

    def predict(self, text: str, last: Exchange | None, certainty: float = 1.0) -> Guess:
        """The route for `text`. If a route was talking, the shortlist holds it.

        `certainty` is the probability that `last` names the route that really was.
        """
        guess = self._classifier.predict(text)
        if last is None:
            return guess
        stays = 0.5  # An attachment alone gives nothing to judge by.
        if text.strip():
            signs = zip(_WEIGHTS, self.signs(text, last, guess), strict=True)
            stays = 1 / (1 + math.exp(-sum(weight * sign for weight, sign in signs)))
        label, confidence = guess.label, (1 - stays) * guess.confidence
        if label == last.route:
            confidence += stays * certainty
        elif stays > confidence:
            label, confidence = last.route, stays * certainty
        routes = dict.fromkeys((label, last.route, *guess.shortlist))
        return Guess(label, confidence, tuple(r for r in routes if r is not None)[:SHORTLIST])

    def signs(self, text: str, last: Exchange, guess: Guess) -> Sequence[float]:
        """The evidence that `text` is a follow-up, each in units that no encoder changes."""
        form, unrelated = self._references
        shape, ending = form.predict(text), last.answer[-_CONTEXT:]
        earlier = f"{last.request[:_CONTEXT]} {ending}".strip() or text
        now, before = vectors_of(form.encoder, [text, earlier])
        by_chance = unrelated @ before
        likeness = (now @ before - by_chance.mean()) / (by_chance.std() + 1e-6)
        asked = last.route is not None and _ASKS.search(ending) and not _INVITES.search(ending)
        return (
            1.0,
            _logit(shape.confidence) * (1 if shape.label == "leans" else -1),
            float(bool(_REFERS.search(text[:_CONTEXT]))),
            float(bool(asked and not _ASKS.search(text))),
            math.log(min(len(text), 100) / 25),
            max(-2.0, min(float(likeness), 4.0)),
            _logit(guess.confidence) if guess.label is not None else 0.0,
            float(guess.label is None),
            float(last.route is None),
        )

    @functools.cached_property
    def _references(self) -> tuple[Classifier, Any]:
        leaning, standing = _LEANING.split("|"), _STANDING.split("|")
        pairs = [(text, "leans") for text in leaning] + [(text, "stands") for text in standing]
        encoder = self._classifier.encoder
        return Classifier.fit(pairs, encoder=encoder), vectors_of(encoder, standing)


def _logit(chance: float) -> float:
    chance = max(0.01, min(chance, 0.99))
    return math.log(chance / (1 - chance))
