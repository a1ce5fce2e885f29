"""Whether a turn looks like a follow-up, judged from its form before any traffic is known."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Sequence

import numpy as np

from rath.routing.classifier.confidence import sigmoid
from rath.routing.classifier.kernel import Floats
from rath.routing.classifier.lessons import Lesson
from rath.routing.classifier.ridge import Readings, Ridge
from rath.routing.conversation import CONTEXT, Exchange

# Examples of follow-ups and of standalone requests. Both lists are model-written. They teach only
# the form of a turn, so they suit any set of routes.
_FOLLOW_UPS = (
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
_STANDALONE = (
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
# Logistic regression on the dev conversations: `python benchmarks/conversations.py --fit`.
_WEIGHTS = (0.33, 0.66, 0.28, 1.71, -0.74, 0.47, -0.79, 0.35, -0.32)


class Cues:
    """The evidence that turns are follow-ups. Making one embeds about 100 short texts."""

    def __init__(self, embed: Callable[[Sequence[str]], Floats]) -> None:
        leaning, standing = _FOLLOW_UPS.split("|"), _STANDALONE.split("|")
        lessons = [Lesson(text, None) for text in (*leaning, *standing)]
        vectors = embed([*leaning, *standing])
        classes = [0] * len(leaning) + [1] * len(standing)
        self._form, _, _ = Ridge.fit(lessons, vectors, classes, vectors[:0], routes=2)
        self._unrelated = vectors[len(leaning) :]

    def stays(self, signs: Floats) -> Floats:
        """For each row of `signs`, the probability that the turn is a follow-up."""
        return sigmoid(signs @ np.array(_WEIGHTS))

    def signs(
        self,
        turns: Sequence[tuple[str, Exchange]],
        now: Floats,
        before: Floats,
        alone: Readings,
        routes: int,
    ) -> Floats:
        """Return a row of features for each turn, scaled to be independent of the encoder.

        Args:
            turns: Each turn's text, and the exchange before it.
            now: The vectors of the texts.
            before: The vectors of the exchanges.
            alone: What the classifier makes of the texts alone.
            routes: The number of routes, which is also the class of "none".
        """
        by_chance = np.einsum("nd,ud->nu", before, self._unrelated)
        likeness = (now * before).sum(axis=1) - by_chance.mean(axis=1)
        none = alone.chosen == routes
        columns = (
            np.ones(len(turns)),
            _logit(self._form.read(now).chances[:, 0]),
            [bool(_REFERS.search(text[:CONTEXT])) for text, _ in turns],
            [_answers_a_question(text, last) for text, last in turns],
            [math.log(min(len(text), 100) / 25) for text, _ in turns],
            (likeness / (by_chance.std(axis=1) + 1e-6)).clip(-2, 4),
            np.where(none, 0, _logit(alone.chance)),
            none,
            [last.route is None for _, last in turns],
        )
        return np.array(columns, float).T


def _answers_a_question(text: str, last: Exchange) -> bool:
    asked = (
        last.route is not None and _ASKS.search(last.answer) and not _INVITES.search(last.answer)
    )
    return bool(asked and not _ASKS.search(text))


def _logit(chance: Floats) -> Floats:
    chance = chance.clip(0.01, 0.99)
    return np.asarray(np.log(chance / (1 - chance)))
