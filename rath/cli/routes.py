"""`rath routes`: look at a router's decisions, correct them, and learn from them."""

import math
import os
import sys
from collections import Counter
from contextlib import redirect_stdout
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from rath._base.terminal import exact, one_line
from rath.cli.eval import ExampleFile, parse_share
from rath.cli.exits import Debug, exit_on_error
from rath.cli.outputs import check_outputs
from rath.cli.runs import RunId, Where, opened_store
from rath.cli.target import load_target
from rath.errors import ConfigError, DataError

if TYPE_CHECKING:
    from collections.abc import Sequence

    from rath.flow import Router
    from rath.routing import Example
    from rath.routing.learning import Learnt, Score
    from rath.runs.records import RouteRecord

app = typer.Typer(
    no_args_is_help=True, help="List and correct routing decisions, and learn from them."
)

_RouterName = Annotated[str | None, typer.Option(metavar="NAME", help="Only this router's.")]
_ForExamples = Annotated[str | None, typer.Option(metavar="VALUE", help="How to read --examples.")]


@app.command("list")
def list_routes(
    router: _RouterName = None,
    limit: Annotated[int, typer.Option(min=1, help="How many to show.")] = 20,
    recent: Annotated[
        int, typer.Option(min=1, max=10_000, help="How many of the latest to choose from.")
    ] = 1000,
    store: Where = None,
    debug: Debug = False,
) -> None:
    """Show recent decisions, the least sure first. Corrected ones come last."""
    from rath.routing.evaluation.text import table

    with opened_store(store, debug) as opened:
        records = opened.list_routes(router, limit=recent)
    shown = sorted(records, key=_doubt)[:limit]
    rows = [("RUN", "NUMBER", "ROUTER", "CONFIDENCE", "ROUTE", "BY", "REQUEST")]
    rows += [
        (
            exact(r.run),
            str(r.number),
            r.router,
            "-" if r.confidence is None else f"{r.confidence:.2f}",
            _route(r),
            r.source or r.decided_by,
            one_line(r.text, 70),
        )
        for r in shown
    ]
    print("\n".join(table(rows, "<><><<<")) if shown else "No routing decisions.")


def _doubt(record: "RouteRecord") -> tuple[bool, float]:
    confidence = math.inf if record.confidence is None else record.confidence
    return record.source == "correction", confidence


def _route(record: "RouteRecord") -> str:
    if record.source == "correction":
        return record.label or "(none)"
    return record.workflow or f"({record.outcome})"


@app.command()
def correct(
    run_id: RunId,
    label: Annotated[
        str, typer.Argument(metavar="ROUTE", help="The right workflow's name, or none.")
    ],
    router: _RouterName = None,
    number: Annotated[
        int | None, typer.Option(help="Which decision, if the run has several.")
    ] = None,
    store: Where = None,
    debug: Debug = False,
) -> None:
    """Label one decision. The next `rath routes learn` takes it over any other label."""
    with opened_store(store, debug) as opened:
        record = opened.correct_route(run_id, label, router=router, number=number)
    print(f'"{one_line(record.text, 70)}" belongs to {one_line(_route(record))}.')


@app.command()
def learn(
    target: Annotated[str, typer.Argument(help="A router, as module:name or file.py:name.")],
    out: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE",
            help="The new classifier. It may replace an older one. By default ROUTER.rath, if new.",
        ),
    ] = None,
    examples: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="By default, those that the target's module fits on."),
    ] = None,
    accuracy: Annotated[
        float | None,
        typer.Option(
            metavar="SHARE",
            parser=parse_share,
            help="Try the new classifier at its threshold for this: 0.97 or 97%. "
            "By default, at the router's min_confidence.",
        ),
    ] = None,
    encoder: Annotated[
        str | None, typer.Option(metavar="NAME", help="By default, the present classifier's.")
    ] = None,
    text_column: _ForExamples = None,
    label_column: _ForExamples = None,
    sheet: _ForExamples = None,
    separator: _ForExamples = None,
    store: Where = None,
    debug: Debug = False,
) -> None:
    """Fit a classifier on the examples and the router's traffic, and show what it gains."""
    from rath.flow import Router
    from rath.routing import learning
    from rath.routing.classifier import ROUTING_ENCODER
    from rath.routing.classifier.embedding import resolved
    from rath.routing.evaluation import route_names
    from rath.routing.evaluation.text import as_setting

    flags = text_column, label_column, sheet, separator
    if any(flags) and not examples:
        raise typer.BadParameter("the options for columns, sheets and separators need --examples.")
    if accuracy == 0:
        raise typer.BadParameter("--accuracy must be above 0.")
    with exit_on_error(debug):
        with redirect_stdout(sys.stderr):  # What the user's code prints is no part of the result.
            router: Router = load_target(target, Router)
        names, present = route_names(router), router.classifier
        given = (
            ExampleFile(examples, "--", *flags).read(names) if examples else _own_examples(router)
        )
        with opened_store(store, debug) as opened:
            traffic = opened.traffic(router.name, labels=names)
        if not traffic:
            raise DataError(
                f"The store has no labelled traffic of {router.name!r}. Labels come from the "
                "model's decisions in stored runs, from hand-offs, and from `rath routes correct`."
            )
        path = _destination(out, router.name)
        learnt = learning.learn(
            given,
            traffic,
            encoder=present.encoder
            if present and not encoder
            else resolved(encoder or ROUTING_ENCODER),
            present=present,
            min_confidence=router.min_confidence,
            accuracy=accuracy,
        )
        learnt.classifier.save(path)
    sources = Counter(item.source for item in traffic)
    counts = ", ".join(f"{source} {count:,}" for source, count in sources.most_common())
    print(f"Learnt from {len(given):,} examples and {len(traffic):,} requests ({counts}).\n")
    print(*_comparison(learnt), sep="\n")
    if present and learnt.held_out and "audit" not in sources:
        print(
            "With no audits, these are mostly requests that the old classifier was unsure of, so "
            "both rows look worse than all traffic would. Give the router audit=0.05."
        )
    print(f"\nWrote {exact(str(path))}. Use it with Classifier.load({exact(repr(str(path)))}).")
    if accuracy:
        print(
            f"Its threshold({accuracy:g}) is {as_setting(learnt.classifier.threshold(accuracy))}."
        )


def _own_examples(router: "Router") -> "Sequence[Example]":
    from rath.routing.classifier import examples_of
    from rath.routing.evaluation import route_names
    from rath.routing.examples import check_labels

    if router.classifier is None:
        return ()
    if (examples := examples_of(router.classifier)) is None:
        raise ConfigError(
            "The router's classifier was loaded from a file, which holds no example's text. "
            "Pass --examples FILE."
        )
    return check_labels(examples, route_names(router))


def _destination(out: Path | None, router: str) -> Path:
    """Where to write. Only a classifier may be replaced, and only if it was named."""
    from rath.routing.classifier.saved import is_classifier

    path = out or Path("".join(c if c.isalnum() or c in "-_" else "_" for c in router) + ".rath")
    if os.path.lexists(path) and out is None:
        raise ConfigError(f"{path} exists. To replace it, pass --out {path}.")
    if os.path.isfile(path) and not is_classifier(path):
        raise ConfigError(f"{path} exists, and is no classifier. Pass --out with another file.")
    check_outputs([path], ())
    return path


def _comparison(learnt: "Learnt") -> list[str]:
    from rath.routing.evaluation.text import as_setting, percent, table

    def row(title: str, score: "Score | None") -> tuple[str, ...]:
        if score is None:  # With no classifier, the model decides every request.
            return title, "-", percent(1), "-", "-"
        shares = score.accuracy, score.model_share, score.settled_accuracy
        return title, *map(percent, shares), as_setting(score.min_confidence)

    if learnt.after is None:
        return ["That is too little traffic to hold any out, so the gain was not measured."]
    head = "", "Accuracy", "Model calls", "Right when settled", "min_confidence"
    rows = [head, row("Before", learnt.before), row("After", learnt.after)]
    lines = [f"On the latest {learnt.held_out:,}, held out of a trial fit:", *table(rows, "<>>>>")]
    if learnt.before and learnt.after.accuracy < learnt.before.accuracy:
        lines.append("The old classifier scored better. It may have learnt from these requests.")
    return lines
