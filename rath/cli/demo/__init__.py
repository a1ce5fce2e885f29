"""`rath demo`: the HR help desk, or the build advisor, on a real model."""

import logging
import tempfile
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from rath.cli.exits import Debug, exit_on_error
from rath.cli.target import Model, choose_model
from rath.errors import ConfigError

if TYPE_CHECKING:
    from rath.llm import Provider

QUESTIONS = (
    "How many vacation days do I have left?",
    "How many days a week can I work from home?",
    "Hi! What can you help me with?",
)


def demo(
    question: Annotated[
        list[str] | None,
        typer.Argument(help="A question, or several, each in quotes. By default, samples."),
    ] = None,
    model: Model = None,
    handbook: Annotated[
        Path | None, typer.Option(help="A folder of documents to answer from.")
    ] = None,
    build: Annotated[
        str | None,
        typer.Option(
            metavar="FILE",
            help="Ask a build advisor about this Path of Building 2 export: XML or a share code.",
        ),
    ] = None,
    out: Annotated[
        Path | None, typer.Option(metavar="FILE", help="With --build, save the last edit here.")
    ] = None,
    pob: Annotated[
        Path | None,
        typer.Option(
            metavar="FOLDER",
            help="With --build, a clone of Path of Building 2, for stats and game data. "
            "By default, RATH_POB.",
        ),
    ] = None,
    league: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="With --build, look up prices in this trade league."),
    ] = None,
    debug: Debug = False,
) -> None:
    """Ask an HR help desk, which routes each question to an agent, or a build advisor."""
    with exit_on_error(debug):
        if build is None and out is not None:
            raise ConfigError("--out saves an edited build, so it needs --build FILE.")
        if build is None and (pob is not None or league is not None):
            raise ConfigError("--pob and --league are for the advisor, which needs --build FILE.")
        if build is not None and handbook is not None:
            raise ConfigError("--handbook is for the HR desk and --build is not. Give only one.")
        if not debug:  # Tool errors are printed as one line, so hide their tracebacks.
            logging.getLogger("rath.tools").addHandler(logging.NullHandler())
        questions = _questions(question or [])
        provider = choose_model(model)
        if build is None:
            _ask_desk(questions or QUESTIONS, provider, handbook)
        else:
            from rath.cli.demo.build import ask_advisor

            ask_advisor(questions, provider, build, out, pob, league)


def _ask_desk(questions: Sequence[str], provider: "Provider", handbook: Path | None) -> None:
    from rath.cli.printer import EventPrinter
    from rath.examples.hr_desk import HANDBOOK, desk_for
    from rath.examples.hr_records import sample_employee

    desk = desk_for(provider.model, handbook or HANDBOOK)
    printer = EventPrinter()
    with tempfile.TemporaryDirectory(prefix="rath-demo-") as folder:
        employee = sample_employee(Path(folder, "hr.db"))
        printer.line("model", provider.model or "")
        printer.line("employee", f"{employee.id} (made-up records)")
        print()
        for text in questions:
            printer.line("question", text, "bold")
            with closing(desk.stream(text, provider=provider, deps=employee)) as stream:
                printer.show(stream)


def _questions(arguments: list[str]) -> list[str]:
    """Quoted sentences are a question each. Bare words are one question that the shell split."""
    if not arguments:
        return []
    if not all(argument.strip() for argument in arguments):
        raise ConfigError("A question is blank. Write one, or give none to see samples.")
    sentences = sum(len(argument.split()) > 1 for argument in arguments)
    return arguments if sentences > len(arguments) / 2 else [" ".join(arguments)]
