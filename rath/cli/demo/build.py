"""`rath demo --build`: one conversation with the build advisor."""

import os
import re
from contextlib import closing, nullcontext
from pathlib import Path

from rath._base.files import replace_file
from rath.cli.printer import EventPrinter
from rath.errors import ConfigError
from rath.examples.build_advisor import Deps, Engine, TradeSite, advisor
from rath.examples.build_advisor.agent import ENGINE_ADDS
from rath.examples.build_export import STALE, Export
from rath.llm import Provider
from rath.llm.local import DEFAULT_MODEL
from rath.session import Session

QUESTIONS = ("What are my build's stats?", "Which items do I have equipped?")


def ask_advisor(
    questions: list[str],
    provider: Provider,
    build: str,
    out: Path | None,
    pob: Path | None,
    league: str | None,
) -> None:
    """Ask each question in turn, and save the build after each answer that edited it."""
    pasted = re.fullmatch(r"\s*e[NJ][\w\s+/=-]{60,}", build) and not os.path.exists(build)
    export = Export(build) if pasted else Export.read(build)
    if out is not None:
        _check_target(out)  # Before any tokens are spent.
    trade = None if league is None else TradeSite(league)
    folder = pob or os.environ.get("RATH_POB", "").strip()
    with Engine(folder) if folder else nullcontext() as engine:
        _converse(questions, provider, Deps(export, trade, engine), out)


def _converse(questions: list[str], provider: Provider, deps: Deps, out: Path | None) -> None:
    computed = deps.engine.compute(deps.export) if deps.engine else None
    stats = (computed.export if computed else deps.export).stats()
    printer = EventPrinter(detailed=True)
    printer.line("model", provider.model or "")
    if provider.model == DEFAULT_MODEL:
        printer.line("note", "This model often fails with so many tools. Try --model.", "yellow")
    printer.line("build", f"{stats['class'] or 'no class'}, level {stats['level'] or 'unknown'}")
    if deps.engine:
        printer.line("engine", f"Path of Building, version {deps.engine.catalog.version}")
    else:
        printer.line("note", ENGINE_ADDS, "yellow")
    # A model may not pass these on.
    if "note" in stats:
        printer.line("note", stats["note"], "yellow")
    if computed and computed.left_out:
        printer.line("note", f"The stats leave out: {'; '.join(computed.left_out)}", "yellow")
    print()
    session = Session()
    for text in questions or QUESTIONS:
        printer.line("question", text, "bold")
        run = advisor.stream(session.user(text), provider=provider, deps=deps)
        with closing(run):
            done = printer.show(run)
        assert done, "A run that did not end in Done has raised."
        edited, session = len(done.session.artifacts) > len(session.artifacts), done.session
        if edited and out is not None:
            _save(out, session.artifacts[-1].data)
            printer.line("saved", str(out), "green")
    if session.artifacts and not deps.engine:
        printer.line("note", STALE, "yellow")
    if session.artifacts and out is None:
        printer.line("note", "Nothing was saved: give --out FILE to keep an edit.", "yellow")
    if not session.artifacts and out is not None:
        printer.line("note", f"There was no edit, so {out} was not written.", "yellow")


def _check_target(out: Path) -> None:
    folder = os.path.dirname(os.path.realpath(out))
    if os.path.exists(out) and not (os.path.isfile(out) and os.access(out, os.W_OK)):
        raise ConfigError(f"--out {out} is not a file that can be written. Name another.")
    if not (os.path.isdir(folder) and os.access(folder, os.W_OK)):
        raise ConfigError(f"--out {out}: {folder} is not a folder that can be written to.")


def _save(out: Path, xml: str) -> None:
    try:
        replace_file(out, xml.encode())
    except OSError as error:
        raise ConfigError(f"Cannot save {out} ({error.strerror}). It is unchanged.") from None
