"""`rath eval`: how well a router or a classifier routes labelled requests."""

import math
import os
import re
import sys
from collections.abc import Callable
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, NamedTuple

import typer

from rath.cli.exits import Debug, exit_on_error
from rath.cli.outputs import check_outputs, watching_reads
from rath.cli.target import is_target, load_target
from rath.errors import ConfigError, DataError, RunError

if TYPE_CHECKING:
    from rath.routing import Conversation, Example, Report

_BELOW_MINIMUM = 3  # 1 is an error, and 2 is a wrong command line.

_KEYWORD = re.compile(r"\b(text_column|label_column|sheet|separator)=")
_Column = Annotated[
    str | None, typer.Option(metavar="COLUMN", help="In the test file: a name, or a number from 1.")
]
_Same = Annotated[str | None, typer.Option(metavar="VALUE", help="The same, for --examples.")]


class ExampleFile(NamedTuple):
    """An example file, and what its flags say of how to read it."""

    path: Path
    prefix: str
    text_column: str | None
    label_column: str | None
    sheet: str | None
    separator: str | None

    def read_cases(self, labels: list[str]) -> "list[Example] | list[Conversation]":
        from rath.routing.evaluation.cases import holds_conversations, read_conversations

        options = self.text_column, self.label_column, self.sheet, self.separator
        if not any(options) and holds_conversations(self.path):
            return read_conversations(self.path)
        return self.read(labels)

    def read(self, labels: list[str] | None = None) -> "list[Example]":
        from rath.routing import read_examples

        try:
            return read_examples(
                self.path,
                labels=labels,
                text_column=_column(self.text_column),
                label_column=_column(self.label_column),
                sheet=self.sheet,
                separator="\t" if self.separator == "\\t" else self.separator,
            )
        except (ConfigError, DataError) as error:  # Reword keyword arguments as flags.
            advice = _KEYWORD.sub(lambda word: self.prefix + word[1].replace("_", "-"), str(error))
            raise type(error)(advice) from error


def _column(choice: str | None) -> str | int | None:
    return int(choice) if choice and choice.isdecimal() else choice


def parse_share(text: str) -> float:
    try:
        share = float(f"{text[:-1]}e-2" if text.endswith("%") else text)
    except ValueError:
        share = math.nan
    if not 0 <= share <= 1:
        raise typer.BadParameter("write it like 0.9 or 90%.")
    return share


def evaluate_command(
    test_file: Annotated[
        str,
        typer.Argument(
            metavar="FILE",
            help="Requests with their routes (CSV, JSON, xlsx, Rasa, Dialogflow) or conversations.",
        ),
    ],
    router: Annotated[
        str | None,
        typer.Argument(
            metavar="TARGET",
            help="A router or a classifier, as module:name or file.py:name. It may come first.",
        ),
    ] = None,
    examples: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE",
            help="Training examples. With no router, a classifier learns from them and is scored. "
            "With one, they are only checked for overlap with the test file.",
        ),
    ] = None,
    encoder: Annotated[
        str | None, typer.Option(metavar="NAME", help="The encoder that learns from --examples.")
    ] = None,
    model: Annotated[
        str | None,
        typer.Option(
            metavar="NAME",
            help="Such as openai/gpt-5.2. It replaces the router's model. "
            "With --examples alone, it decides what the classifier is unsure of.",
        ),
    ] = None,
    json: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Write every figure and result here; - is stdout."),
    ] = None,
    html: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write a page with plots here.")
    ] = None,
    baseline: Annotated[
        str | None,
        typer.Option(
            metavar="FILE",
            help="An earlier --json report, or another target. Shows what was fixed and broken.",
        ),
    ] = None,
    min_accuracy: Annotated[
        float | None,
        typer.Option(
            metavar="SHARE", parser=parse_share, help="Exit with status 3 below this: 0.9 or 90%."
        ),
    ] = None,
    concurrency: Annotated[
        int | None,
        typer.Option(metavar="N", help="Requests at once: 8 for a router, 1 for a classifier."),
    ] = None,
    text_column: _Column = None,
    label_column: _Column = None,
    sheet: Annotated[
        str | None, typer.Option(metavar="NAME", help="The test file's sheet.")
    ] = None,
    separator: Annotated[
        str | None, typer.Option(metavar="CHAR", help=r"Between its cells. A tab is \t.")
    ] = None,
    examples_text_column: _Same = None,
    examples_label_column: _Same = None,
    examples_sheet: _Same = None,
    examples_separator: _Same = None,
    debug: Debug = False,
) -> None:
    """Measure how well a router sends labelled requests to their routes.

    \b
    rath eval test.csv app:desk
    rath eval test.csv --examples examples.csv --html report.html

    Exit status: 0 done, 1 an error, 2 a wrong command line, 3 below --min-accuracy.
    """
    arguments = [a for a in (test_file, router) if a]
    targets = [a for a in arguments if is_target(a) and not os.path.exists(a)]
    files = [a for a in arguments if a not in targets]
    if len(files) != 1 or not (targets or examples):
        raise typer.BadParameter(
            "give one test file, and a router as module:name or --examples FILE to learn from."
        )
    if targets and encoder:
        raise typer.BadParameter("--encoder is for a classifier that learns from --examples alone.")
    tests = ExampleFile(Path(files[0]), "--", text_column, label_column, sheet, separator)
    flags = examples_text_column, examples_label_column, examples_sheet, examples_separator
    if any(flags) and not examples:
        raise typer.BadParameter("the --examples-... options need --examples FILE.")
    training = ExampleFile(examples, "--examples-", *flags) if examples else None
    with exit_on_error(debug):
        outputs = [path for path in (json, html) if path]
        check_outputs(outputs, [tests.path, examples, baseline])
        # What the user's code prints is no part of the report.
        with redirect_stdout(sys.stderr), watching_reads() as inputs:
            run = _prepare(tests, next(iter(targets), None), training, encoder, model, concurrency)
            run_baseline = baseline and _baseline(baseline, tests, model, concurrency)
            check_outputs(outputs, [*inputs])  # Before a long and paid run.
            report = run()
            earlier = run_baseline() if run_baseline else None
        unrelated = None
        try:
            report = report.compared_with(earlier) if earlier else report
        except DataError as error:  # The run was paid for, so its report is still written.
            unrelated = error
        print(report, file=sys.stderr if Path("-") in (json, html) else sys.stdout)
        check_outputs(outputs, inputs)  # The target may have read more while it ran.
        for path, render in ((json, report.to_json), (html, report.to_html)):
            if path:
                _write(path, render())
        if unrelated:
            raise unrelated
        _conclude(report, min_accuracy)


def _baseline(
    baseline: str, test_file: ExampleFile, model: str | None, concurrency: int | None
) -> "Callable[[], Report]":
    from rath.routing import Report

    if is_target(baseline) and not os.path.exists(baseline):
        return _prepare(test_file, baseline, None, None, model, concurrency)
    try:
        report = Report.from_json(Path(baseline).read_bytes())
    except OSError as error:
        raise DataError(f"Cannot read the baseline {baseline}: {error.strerror}.") from error
    except DataError as error:
        raise DataError(f"Cannot use {baseline} as the baseline. {error}") from error
    return lambda: report


def _prepare(
    test_file: ExampleFile,
    target: str | None,
    examples: ExampleFile | None,
    encoder: str | None,
    model: str | None,
    concurrency: int | None,
) -> "Callable[[], Report]":
    """Load and check all that an evaluation needs, and give the function that runs it."""
    from rath.flow import Router, Workflow
    from rath.llm import Provider
    from rath.llm.provider import can_answer
    from rath.routing import Classifier, evaluate
    from rath.routing.classifier import ROUTING_ENCODER
    from rath.routing.evaluation import route_names

    provider = None if model is None else Provider(model)
    training = examples.read() if examples else []
    if target:
        chooser = load_target(target, Router, Classifier)
    else:
        chooser = Classifier.fit(training, encoder=encoder or ROUTING_ENCODER, progress=True)
        if provider:
            routes = [Workflow(name=label) for label in chooser.labels]
            chooser = Router(routes, classifier=chooser)
    if (
        provider
        and isinstance(chooser, Router)
        and chooser.provider
        and can_answer(chooser.provider)
    ):
        chooser.provider = None  # Otherwise the router's provider would override --model.
    tests = test_file.read_cases(route_names(chooser))
    run = partial(
        evaluate, chooser, tests, concurrency=concurrency, provider=provider, training=training
    )
    return partial(_with_advice, run, target)


def _with_advice(run: "Callable[[], Report]", target: str | None) -> "Report":
    try:
        return run()
    except ConfigError as error:
        if not str(error).startswith("No provider"):  # That message gives advice for Python code.
            raise
        raise ConfigError(
            f"{target} needs a model for a request, and has none. Pass --model or set RATH_MODEL. "
            "If it has a classifier, name that as the target to score it alone."
        ) from error


def _write(path: Path, text: str) -> None:
    if path == Path("-"):
        # The page says that it is UTF-8, which stdout may not be. The JSON is ASCII already.
        print(text.encode("ascii", errors="xmlcharrefreplace").decode())
        return
    try:
        path.write_text(f"{text}\n", encoding="utf-8")
    except OSError as error:
        raise ConfigError(f"Cannot write {path}: {error.strerror}.") from error


def _conclude(report: "Report", minimum: float | None) -> None:
    if report.failed == report.total:
        raise RunError(f"Every request failed. The first: {report.results[0].error}")
    if minimum is None or report.accuracy >= minimum:
        return
    verdict = (
        f"Accuracy is {report.accuracy:.2%} ({report.correct:,} of {report.total:,}), "
        f"below the minimum of {minimum:.2%}"
    )
    # Failed requests, as in an outage, may explain the whole shortfall.
    if (report.correct + report.failed) / report.total >= minimum:
        raise RunError(f"{verdict}, but the {report.failed:,} that failed could close the gap.")
    print(f"{verdict}.", file=sys.stderr)
    raise typer.Exit(_BELOW_MINIMUM)
