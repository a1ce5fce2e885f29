"""What an evaluation found."""

from __future__ import annotations

import json
import math
from collections import Counter, defaultdict
from collections.abc import Iterable
from functools import cached_property
from itertools import groupby

import attrs

from rath._base.view import View, Viewable
from rath.llm.usage import Usage, total_usage

_Z = 1.959964  # For a 95% interval.
_SAMPLES = 3
_TARGETS = (0.8, 0.9, 0.95, 0.97, 0.99)
FORMAT, VERSION = "rath.report", 1


@attrs.frozen
class Result:
    """How one request was routed. A label of `None` means that no route fits.

    Attributes:
        asked_model: A model was called, with or without success.
        error: Why routing failed. `chosen` is then `None`, and the result counts as wrong.
        in_training: The same text is among the training examples.
        unsure: The router would have run its `unsure` workflow, so the result is not correct.
        opening: For a later turn, the first request of its conversation.
        turn: Its place in the conversation, from 1.
    """

    text: str
    expected: str | None
    chosen: str | None
    confidence: float | None
    asked_model: bool
    seconds: float
    usage: Usage
    error: str | None = attrs.field(default=None, kw_only=True)
    in_training: bool = attrs.field(default=False, kw_only=True)
    unsure: bool = attrs.field(default=False, kw_only=True)
    opening: str | None = attrs.field(default=None, kw_only=True)
    turn: int = attrs.field(default=1, kw_only=True)

    @property
    def decided(self) -> bool:
        """Whether there is a choice, which may be "none"."""
        return self.error is None and not self.unsure

    @property
    def correct(self) -> bool:
        """Whether the choice is the expected one."""
        return self.decided and self.chosen == self.expected


@attrs.frozen
class RouteScore:
    """The scores of one route. A `name` of `None` stands for requests that fit no route.

    Attributes:
        requests: How many requests belong to it.
        precision: The share of those sent to it that belong there, if any were sent.
        recall: The share of its requests that reached it, if it has any.
    """

    name: str | None
    requests: int
    precision: float | None
    recall: float | None


@attrs.frozen
class Confusion:
    """Requests that belong to one route and went to another: their count and the first three."""

    expected: str | None
    chosen: str | None
    count: int
    samples: tuple[str, ...]


@attrs.frozen
class CoveragePoint:
    """The share of requests with at least this confidence, and the accuracy among them.

    The last point covers every request. If some have no confidence, its `confidence` is `None`.
    """

    confidence: float | None
    coverage: float
    accuracy: float


@attrs.frozen
class Change:
    """One request's result in the baseline, and now."""

    before: Result
    after: Result


@attrs.frozen
class Comparison:
    """How a report differs from a baseline, on the requests that both have.

    Attributes:
        requests: The number of requests that are in both reports.
        fixed: Those that were wrong and are now right.
        broken: Those that were right and are now wrong.
    """

    requests: int
    accuracy_before: float
    accuracy_after: float
    model_share_before: float
    model_share_after: float
    fixed: tuple[Change, ...]
    broken: tuple[Change, ...]


@attrs.frozen(repr=False)
class Report(Viewable):
    """The result of `evaluate`. `str(report)` is a table for a terminal. Shares are from 0 to 1.

    Attributes:
        name: The router's name, or `"classifier"`.
        labels: The routes that could be chosen.
        results: One for each request, in the order given.
        concurrency: How many requests ran at once. High concurrency can increase the measured
            latency.
        baseline: What changed since an earlier report, if it came from `compared_with`.
    """

    name: str
    labels: tuple[str, ...]
    results: tuple[Result, ...]
    concurrency: int
    baseline: Comparison | None = None

    @classmethod
    def from_json(cls, text: str | bytes) -> Report:
        """The report that `to_json` wrote, without its `baseline`. Raises `DataError`."""
        from rath.routing.evaluation.baseline import read_report

        return read_report(text)

    def compared_with(self, baseline: Report) -> Report:
        """This report, with what was fixed and broken since an earlier one.

        Raises:
            DataError: The two have no request in common.
        """
        from rath.routing.evaluation.baseline import compare

        return attrs.evolve(self, baseline=compare(self, baseline))

    @property
    def total(self) -> int:
        """The number of requests."""
        return len(self.results)

    @cached_property
    def correct(self) -> int:
        """The number that were routed as expected."""
        return sum(result.correct for result in self.results)

    @cached_property
    def failed(self) -> int:
        """The number of requests for which routing failed. They count as wrong."""
        return sum(result.error is not None for result in self.results)

    @cached_property
    def overlap(self) -> int:
        """The number of requests that are also training examples, which inflates the scores."""
        return sum(result.in_training for result in self.results)

    @property
    def accuracy(self) -> float:
        """The share that were routed as expected."""
        return self.correct / self.total

    @property
    def interval(self) -> tuple[float, float]:
        """The 95% Wilson interval of the accuracy."""
        share, prior = self.accuracy, _Z**2 / self.total
        middle = (share + prior / 2) / (1 + prior)
        reach = math.sqrt(prior * share * (1 - share) + prior**2 / 4) / (1 + prior)
        return max(0.0, min(middle - reach, share)), min(1.0, max(middle + reach, share))

    @property
    def none_recall(self) -> float | None:
        """The share of out-of-scope requests that got no route, or `None` if there are none."""
        return next((route.recall for route in self.routes if route.name is None), None)

    @property
    def model_share(self) -> float:
        """The share that needed a model call."""
        return sum(result.asked_model for result in self.results) / self.total

    @property
    def latency(self) -> dict[str, float]:
        """The seconds for a decision: `p50`, `p90`, `p99` and `max`, failures included."""
        times = sorted(result.seconds for result in self.results)
        ranks = {"p50": 50, "p90": 90, "p99": 99, "max": 100}
        return {name: times[math.ceil(rank * self.total / 100) - 1] for name, rank in ranks.items()}

    @cached_property
    def usage(self) -> Usage:
        """The tokens and cost of all model calls. What is not known is `None`."""
        if not self.model_share:
            return Usage(cost=0.0)
        return total_usage(result.usage for result in self.results)

    @cached_property
    def routes(self) -> tuple[RouteScore, ...]:
        """Each route's figures, and last those of "none" if it was expected or chosen."""
        expected = Counter(result.expected for result in self.results)
        chosen = Counter(result.chosen for result in self.results if result.decided)
        hits = Counter(result.chosen for result in self.results if result.correct)
        return tuple(
            RouteScore(
                name,
                expected[name],
                hits[name] / chosen[name] if chosen[name] else None,
                hits[name] / expected[name] if expected[name] else None,
            )
            for name in (*self.labels, None)
            if name is not None or expected[None] or chosen[None]
        )

    @cached_property
    def confusions(self) -> tuple[Confusion, ...]:
        """Every confused pair, the most frequent first."""
        texts = defaultdict(list)
        for result in self.results:
            if result.decided and not result.correct:
                texts[result.expected, result.chosen].append(result.text)
        pairs = sorted(texts.items(), key=lambda item: -len(item[1]))
        return tuple(Confusion(*pair, len(some), tuple(some[:_SAMPLES])) for pair, some in pairs)

    @cached_property
    def curve(self) -> tuple[CoveragePoint, ...]:
        """Accuracy against coverage, with a point for each confidence from the highest down."""
        return self._curve(self.results)

    @cached_property
    def settled(self) -> tuple[CoveragePoint, ...]:
        """Like `curve`, for the requests that were decided with no model call.

        A point's coverage is the share of requests that would need no model call if
        `min_confidence` were set to that point's confidence.
        """
        return self._curve(
            r for r in self.results if r.decided and not r.asked_model and r.confidence is not None
        )

    @property
    def thresholds(self) -> dict[float, CoveragePoint]:
        """For 80, 90, 95, 97 and 99% accuracy, the widest point of `settled` that reaches it."""
        return {a: point for a in _TARGETS for point in self.settled if point.accuracy >= a}

    def _curve(self, results: Iterable[Result]) -> tuple[CoveragePoint, ...]:
        ranked = sorted(results, key=lambda r: math.inf if r.confidence is None else -r.confidence)
        points, taken, right = [], 0, 0
        for confidence, tied in groupby(ranked, key=lambda result: result.confidence):
            for result in tied:
                taken, right = taken + 1, right + result.correct
            points.append(CoveragePoint(confidence, taken / self.total, right / taken))
        return tuple(points)

    def to_json(self) -> str:
        """Return every score and result as JSON, under the same names as the attributes here.

        It starts with a `format` and a `version`. Later releases may add keys, but change none.
        """
        names = (
            *("name", "labels", "total", "correct", "failed", "overlap", "accuracy", "interval"),
            *("none_recall", "model_share", "latency", "concurrency", "usage"),
            *("routes", "confusions", "curve", "settled", "thresholds", "baseline", "results"),
        )
        figures = {"format": FORMAT, "version": VERSION} | {n: getattr(self, n) for n in names}
        return json.dumps(figures, indent=1, default=_json_object)

    def to_html(self) -> str:
        """Return a self-contained HTML page, with no scripts or links. Save it as UTF-8."""
        from rath.routing.evaluation.html import as_html

        return as_html(self)

    def _view(self) -> View:
        from rath.routing.evaluation.text import as_view

        return as_view(self)

    def __str__(self) -> str:
        from rath.routing.evaluation.text import as_text

        return as_text(self)

    def __repr__(self) -> str:
        return f"<Report {self.name!r}: {self.correct} of {self.total} right, {self.failed} failed>"


def _json_object(row: attrs.AttrsInstance) -> dict[str, object]:
    fields = attrs.asdict(row, recurse=False)
    if isinstance(row, Result):
        fields["correct"] = row.correct
    elif isinstance(row, Usage):
        fields["total_tokens"] = row.total_tokens
    return fields
