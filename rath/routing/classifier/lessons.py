"""The training data: the examples and the traffic, validated and deduplicated."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Collection, Hashable, Iterable, Mapping
from itertools import islice
from statistics import fmean

import attrs

from rath._base.jsonvalue import digest
from rath.errors import DataError
from rath.routing.conversation import MAX_REQUEST, Exchange, exchange_of, turns_of
from rath.routing.examples import Example, Names, as_examples
from rath.routing.traffic import Source, TrafficExample, as_traffic

_MAX_EXAMPLES, _MAX_ROUTES = 100_000, 1000
_RANKS: Mapping[Source, int] = {"correction": 2, "handoff": 1}


@attrs.frozen
class Lesson:
    """One labelled request to train on, from the examples or from the traffic.

    Attributes:
        source: `None` for an example.
        weight: How many real requests it stands for.
        last: The exchange before it, if it is a later turn.
        conversation: The same for all turns of one conversation.
    """

    text: str
    label: str | None
    source: Source | None = None
    weight: float = 1.0
    last: Exchange | None = None
    conversation: str = ""

    @property
    def stays(self) -> bool:
        """Whether it is a follow-up, whose text alone may say nothing of its route."""
        return self.last is not None and self.last.route == self.label


@attrs.frozen
class Lessons:
    """The whole training set.

    Attributes:
        labels: The routes, in the order that they are first named.
        places: For each label, where it is first named.
        examples: The examples as they were given, but for repeats.
        requests: The lessons for routing a text on its own: examples, first turns and changes of
            subject.
        turns: The lessons for deciding when to stay with a route: all later turns, in the order
            given.
        corrections: The label of each corrected request, by its `fingerprint`.
    """

    labels: tuple[str, ...]
    places: Mapping[str | None, str]
    examples: tuple[Example, ...]
    requests: tuple[Lesson, ...]
    turns: tuple[Lesson, ...]
    corrections: Mapping[str, str | None]

    @property
    def hints(self) -> list[tuple[str, str | None]]:
        """Each route's name in words, such as "card arrival", unless a request says just that."""
        texts = {plain(lesson.text) for lesson in self.requests}
        taught = {lesson.label for lesson in self.requests}
        names = [(in_words(label) or label, label) for label in self.labels]
        return [
            (words, label) for words, label in names if words not in texts or label not in taught
        ]


def plain(text: str) -> str:
    """The text without its case and spacing."""
    return " ".join(text.casefold().split())


def in_words(label: str) -> str:
    """A route's name as a user would write it: `cardArrival` is "card arrival"."""
    return plain(re.sub(r"[_-]|(?<=[a-z])(?=[A-Z])", " ", label))


def fingerprint(text: str, last: Exchange | None) -> str:
    """A digest of a request, but for its case, its spacing and its final punctuation."""
    return digest([_key(text[:MAX_REQUEST]), last and [last.request, last.answer]])[:16]


def gather(examples: object, traffic: object) -> Lessons:
    """Check the arguments of `Classifier.fit`, or raise `DataError`."""
    given = _distinct_examples(examples)
    items = list(islice(as_traffic(traffic), _MAX_EXAMPLES + 1))
    if len(items) > _MAX_EXAMPLES:
        raise DataError(f"There are over {_MAX_EXAMPLES:,} items of traffic. Pass the latest ones.")
    places = {example.label: example.where for example in reversed(given)}
    known = Names(label for label in places if label)
    spelt = {item.label: known.match(item.label) or item.label for item in items if item.label}
    for number, item in enumerate(items, 1):
        places.setdefault(spelt.get(item.label or ""), f"Traffic item {number}")
    labels = dict.fromkeys([*(e.label for e in given if e.label), *spelt.values()])
    if len(labels) > _MAX_ROUTES:
        raise DataError(
            f"The examples name over {_MAX_ROUTES:,} routes. Check that each pair is (text, label)."
        )
    if len(places) < 2:
        raise DataError(
            "There is nothing to tell apart. Give examples of two routes or more, "
            "or of one route and of requests that fit none (label None)."
        )
    seen = _settled(
        _lesson(item, spelt.get(item.label or ""), labels, number)
        for number, item in enumerate(items, 1)
    )
    turns = tuple(lesson for lesson in seen if lesson.last)
    requests = _requests(given, seen)
    if not requests:
        raise DataError("The traffic holds only follow-ups. Give examples or first turns as well.")
    corrections = {fingerprint(n.text, n.last): n.label for n in seen if n.source == "correction"}
    return Lessons(tuple(labels), places, tuple(given), requests, turns, corrections)


def _distinct_examples(examples: object) -> list[Example]:
    # In leave-one-out validation a duplicate would predict its own copy, and inflate the
    # confidence.
    pairs: dict[tuple[str, str | None], Example] = {}
    for example in as_examples(examples):
        pairs.setdefault((plain(example.text), example.label), example)
        if len(pairs) > _MAX_EXAMPLES:
            raise DataError(f"There are over {_MAX_EXAMPLES:,} examples. Fit a sample of them.")
    return list(pairs.values())


def _lesson(item: TrafficExample, label: str | None, names: Collection[str], number: int) -> Lesson:
    if isinstance(item.request, str):
        return Lesson(item.text, label, item.source, item.weight)
    earlier = islice(turns_of(item.request, None, names), 1, None)
    if (before := next((turn for turn in earlier if turn.taken_up), None)) is None:
        return Lesson(item.text, label, item.source, item.weight)
    if before.imported:
        raise DataError(
            f"Traffic item {number} does not say who gave its last answer. Add each answer with "
            "session.assistant(text, author=route), and name the default for one that had no route."
        )
    last = exchange_of(before, names) or Exchange(None, before.request, before.answer)
    opening = next(chunk.text for chunk in item.request.chunk_table if chunk.kind == "user")
    return Lesson(item.text, label, item.source, item.weight, last, item.conversation or opening)


def _key(text: str) -> str:
    return plain(text).rstrip(".?! ") or text


def _settled(lessons: Iterable[Lesson]) -> list[Lesson]:
    """One lesson for each distinct request, with the label of its best source.

    The latest correction wins, and among other labels the commonest. A repeat adds no weight,
    because the threshold must hold for requests that are new.
    """
    alike: dict[Hashable, list[Lesson]] = {}
    for lesson in lessons:
        alike.setdefault((_key(lesson.text), lesson.last), []).append(lesson)
    settled = []
    for group in alike.values():
        top = max(map(_rank, group))
        best = [lesson for lesson in reversed(group) if _rank(lesson) == top]
        votes = Counter(lesson.label for lesson in best)
        winner = best[0] if top == _RANKS["correction"] else max(best, key=lambda n: votes[n.label])
        settled.append(attrs.evolve(winner, weight=fmean(lesson.weight for lesson in group)))
    return settled


def _rank(lesson: Lesson) -> int:
    return _RANKS.get(lesson.source or "sample", 0)


def _requests(examples: list[Example], traffic: list[Lesson]) -> tuple[Lesson, ...]:
    """Return the examples and the standalone traffic, except what a correction contradicts."""
    standing = [lesson for lesson in traffic if not lesson.stays]
    corrected = {_key(n.text): n.label for n in standing if n.source == "correction"}
    distinct = {(_key(lesson.text), lesson.label): lesson for lesson in sorted(standing, key=_rank)}
    unseen = [
        Lesson(text, label) for text, label in examples if (_key(text), label) not in distinct
    ]
    rows = (*unseen, *distinct.values())
    return tuple(row for row in rows if corrected.get(_key(row.text), row.label) == row.label)
