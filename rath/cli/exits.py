"""How every command ends when it does not succeed."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated

import typer

from rath._base.terminal import one_line
from rath.errors import GuardError, RathError

Debug = Annotated[bool, typer.Option("--debug", help="Show the traceback of an error.")]


@contextmanager
def exit_on_error(debug: bool) -> Iterator[None]:
    """Turn an error into one line on stderr and status 1, and Ctrl-C into status 130."""
    try:
        yield
    except KeyboardInterrupt:
        raise typer.Exit(130) from None
    except (typer.Exit, typer.Abort, typer.BadParameter, BrokenPipeError):
        raise  # Typer ends these in its own way.
    except Exception as error:
        if debug:
            raise
        print_error(error)
        raise typer.Exit(1) from None


def print_error(error: BaseException) -> None:
    """One line on stderr. An error that is not rath's own may mean nothing without its type."""
    text = str(error)
    if not isinstance(error, RathError):
        text = f"{type(error).__name__}{text and ': '}{text} (--debug shows where)"
    label = "refused" if isinstance(error, GuardError) else "error"
    print(f"{label}: {one_line(text) or 'No reason was given.'}", file=sys.stderr)
