"""The `rath` command. Each command has a module, which imports what is slow only when it runs."""

import io
import sys
from typing import Annotated

import typer

import rath
from rath.cli import routes, runs
from rath.cli.chat import chat
from rath.cli.demo import demo
from rath.cli.eval import evaluate_command
from rath.cli.mcp import mcp
from rath.cli.serve import serve
from rath.cli.ui import ui
from rath.cli.worker import worker

__all__ = ["main"]

# Typer's own tracebacks can show local variables, and those can hold a key. Plain help is quicker.
app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.command()(demo)
app.command()(chat)
app.command("eval")(evaluate_command)
app.command()(serve)
app.command()(mcp)
app.command()(worker)
app.command()(ui)
app.add_typer(runs.app, name="runs")
app.add_typer(routes.app, name="routes")


def _show_version(asked: bool) -> None:
    if asked:
        print(f"rath {rath.__version__}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version.")
    ] = False,
) -> None:
    """Run agents made of several workflows."""


def main() -> None:
    """Run the command in `sys.argv`, and exit."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # The terminal's encoding may lack characters.
    app(prog_name="rath")
