"""Scoring a router or a classifier on labelled requests."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any, Protocol, SupportsFloat, runtime_checkable

import attrs

from rath._base.progress import progress_bar
from rath._base.threads import block, in_thread, together
from rath.errors import ConfigError, DataError
from rath.llm.provider import Provider, as_provider
from rath.llm.usage import NO_USAGE, total_usage
from rath.routing.classifier import Classifier, Guess
from rath.routing.conversation import answered
from rath.routing.evaluation.cases import Case, Conversation, as_cases
from rath.routing.examples import as_examples
from rath.routing.report import Report, Result
from rath.session.session import Session, as_session

_MAX_CONCURRENCY = 1000


@runtime_checkable
class Predictor(Protocol):
    """The interface of a classifier for `evaluate`. Implement it to score your own baseline."""

    @property
    def labels(self) -> Sequence[str]:
        """The names of its routes."""

    def predict(self, text: str) -> Guess:
        """The likeliest route for a request."""


@runtime_checkable
class Selector(Protocol):
    """What `evaluate` needs of a `Router`."""

    @property
    def name(self) -> str:
        """What a report calls it."""

    @property
    def workflows(self) -> Sequence[Any]:
        """What it chooses from, each with a `name`."""

    @property
    def default(self) -> Any:
        """The workflow for requests that fit none, or `None`."""

    async def aselect(self, input: Session | str, *, provider: Provider | None, deps: Any) -> Any:
        """The `Decision` for a request."""


def evaluate(
    chooser: Selector | Predictor,
    examples: Iterable[tuple[str | Session, str | None] | Conversation],
    *,
    concurrency: int | None = None,
    provider: Provider | str | None = None,
    deps: Any = None,
    progress: bool | Callable[[int, int], object] = True,
    training: Iterable[tuple[str, str | None]] = (),
) -> Report:
    """The blocking form of `aevaluate`. It works under a running loop, and Ctrl-C stops it."""
    return block(
        lambda: aevaluate(
            chooser,
            examples,
            concurrency=concurrency,
            provider=provider,
            deps=deps,
            progress=progress,
            training=training,
        )
    )


async def aevaluate(
    chooser: Selector | Predictor,
    examples: Iterable[tuple[str | Session, str | None] | Conversation],
    *,
    concurrency: int | None = None,
    provider: Provider | str | None = None,
    deps: Any = None,
    progress: bool | Callable[[int, int], object] = True,
    training: Iterable[tuple[str, str | None]] = (),
) -> Report:
    """Route each example and score the choices. The chosen workflows are not run.

    If routing fails for a request, it counts as wrong and the evaluation continues.

    Args:
        chooser: A `Router`, a `Classifier`, or another `Predictor`.
        examples: Pairs of a request and its route, or `None` if no route fits. A request may be
            a `Session` that ends with the user's turn. Each turn of a `Conversation` is scored,
            with the chooser's own earlier choices in the history.
        concurrency: How many requests run at once. By default 8 for a router, 1 for a classifier.
        provider: The provider to use if the router has none of its own.
        deps: The `deps` to pass to the router's instructions.
        progress: Whether to show a bar if stderr is a terminal, or a function of `(done, total)`.
        training: The chooser's training examples. The report warns if any of them are also being
            scored.

    Raises:
        DataError: There is no example, or one is malformed or names no route. Nothing was sent.
        ConfigError: A setting is wrong, so that no request could succeed.
    """
    provider = as_provider(provider)
    if isinstance(chooser, Selector):
        name, labels, usual = chooser.name, tuple(w.name for w in chooser.workflows), 8
        score = partial(_ask_router, chooser, labels, provider, deps)
    elif not isinstance(chooser, Predictor) or isinstance(chooser, type):
        raise ConfigError(f"evaluate takes a Router or a Classifier, not {chooser!r:.80}.")
    elif provider is not None:
        raise ConfigError("A classifier calls no model. Name none, or evaluate a Router.")
    else:  # A local encoder already uses every core, and more threads only slow it.
        name, labels, usual = "classifier", tuple(chooser.labels), 1
        score = partial(_ask_classifier, chooser, labels)
    concurrency = usual if concurrency is None else concurrency
    if not isinstance(concurrency, int) or not 1 <= concurrency <= _MAX_CONCURRENCY:
        raise ConfigError(
            f"concurrency must be from 1 to {_MAX_CONCURRENCY:,}, not {concurrency!r}."
        )
    cases = as_cases(examples, route_names(chooser))
    if not cases:
        raise DataError("There are no examples to evaluate.")
    learnt = {_key(text) for text, _ in as_examples(training)}
    waiting, total, done = enumerate(cases), sum(len(case.turns) for case in cases), 0
    results: list[list[Result]] = [[] for _ in cases]

    async def play(case: Case, scored: list[Result], advance: Callable[[int], None]) -> None:
        nonlocal done
        request = case.start
        for (text, label), answer in zip(case.turns, case.answers, strict=True):
            if scored:
                request = as_session(request).user(text)
            result = await score(request, text, label)
            scored.append(_placed(result, request, in_training=_key(text) in learnt))
            if len(scored) < len(case.turns):
                request = answered(as_session(request), name, result.chosen, answer)
            advance(1)
            done += 1
            if callable(progress):
                progress(done, total)

    async def work(advance: Callable[[int], None]) -> None:
        for index, case in waiting:
            await play(case, results[index], advance)

    concurrency = min(concurrency, len(cases))
    wanted = not callable(progress) and progress
    with progress_bar("Routing", total, wanted=wanted, transient=True) as advance:
        await together(work(advance) for _ in range(concurrency))
    ordered = tuple(result for scored in results for result in scored)
    return Report(name, labels, ordered, concurrency)


def route_names(chooser: Selector | Predictor) -> list[str]:
    """What an example's label may be."""
    if isinstance(chooser, Selector):
        return list(dict.fromkeys(w.name for w in (*chooser.workflows, chooser.default) if w))
    return list(chooser.labels)


def _key(text: str) -> str:
    return " ".join(text.casefold().split()).strip(".?! ")


def _placed(result: Result, request: str | Session, *, in_training: bool) -> Result:
    """The result with its place in the conversation."""
    said = [] if isinstance(request, str) else [c for c in request.chunk_table if c.kind == "user"]
    if len(said) < 2:
        return attrs.evolve(result, in_training=in_training)
    return attrs.evolve(result, in_training=in_training, opening=said[0].text, turn=len(said))


async def _ask_classifier(
    classifier: Predictor,
    labels: Sequence[str],
    request: str | Session,
    text: str,
    expected: str | None,
) -> Result:
    started = time.perf_counter()
    try:
        if isinstance(classifier, Classifier):
            guess = await in_thread(lambda: classifier.predict(request))
        else:  # A predictor of the user's own reads text alone.
            guess = await in_thread(lambda: classifier.predict(text))
    except Exception as error:
        return _failed(text, expected, started, error)
    seconds = time.perf_counter() - started
    if not (
        isinstance(guess, Guess)
        and (guess.label is None or (isinstance(guess.label, str) and guess.label in labels))
        and isinstance(guess.confidence, SupportsFloat)
        and 0 <= guess.confidence <= 1
    ):
        raise ConfigError(
            "predict must return a Guess of one of its labels or None, with a confidence "
            f"from 0 to 1, not {guess!r:.200}."
        )
    confidence = float(guess.confidence)  # A numpy float cannot be written as JSON.
    return Result(text, expected, guess.label, confidence, False, seconds, NO_USAGE)


async def _ask_router(
    router: Selector,
    labels: Sequence[str],
    provider: Provider | None,
    deps: Any,
    request: str | Session,
    text: str,
    expected: str | None,
) -> Result:
    default = router.default.name if router.default else None

    def route(name: str | None) -> str | None:
        """A default that is not on the menu is another name for "none"."""
        return name if name != default or name in labels else None

    started, expected = time.perf_counter(), route(expected)
    try:
        decision = await router.aselect(request, provider=provider, deps=deps)
    except Exception as error:
        return _failed(text, expected, started, error)
    seconds, asked = time.perf_counter() - started, decision.decided_by == "model"
    if decision.outcome == "unreadable":
        fault = f"The model named no single workflow. It replied {decision.reply!r:.200}."
        return Result(text, expected, None, None, asked, seconds, decision.usage, error=fault)
    if decision.outcome == "unsure":
        sure = decision.confidence
        return Result(text, expected, None, sure, asked, seconds, decision.usage, unsure=True)
    chosen = route(decision.workflow.name if decision.workflow else None)
    if {expected, chosen} == {None, default}:  # Either way, the same workflow runs.
        chosen = expected
    return Result(text, expected, chosen, decision.confidence, asked, seconds, decision.usage)


def _failed(text: str, expected: str | None, started: float, error: Exception) -> Result:
    if isinstance(error, ConfigError):
        raise error
    requests = [step for step in getattr(error, "trace", None) or () if step.kind == "request"]
    seconds, usage = time.perf_counter() - started, total_usage(step.usage for step in requests)
    fault = f"{type(error).__name__}: {error}"
    return Result(text, expected, None, None, bool(requests), seconds, usage, error=fault)
