"""`rath chat`: a conversation with a workflow, in a terminal or through a pipe."""

import logging
import sys
from contextlib import ExitStack, redirect_stdout
from typing import Annotated

import typer

from rath.cli.exits import Debug, exit_on_error
from rath.cli.target import (
    DESK,
    Context,
    DefaultModel,
    MiddlewareList,
    TargetOrDesk,
    load_hook,
    load_workflows,
    shared_middleware,
)


def chat(
    target: TargetOrDesk = DESK,
    model: DefaultModel = None,
    store: Annotated[
        str | None,
        typer.Option(
            metavar="URL",
            help="Keep the conversation in this SQLite file or postgresql:// database, "
            "and continue the one that is there.",
        ),
    ] = None,
    name: Annotated[
        str | None,
        typer.Option(help="The conversation's name in --store. By default, the workflow's."),
    ] = None,
    context: Context = None,
    middleware: MiddlewareList = None,
    debug: Debug = False,
) -> None:
    """Talk to a workflow. Ctrl-C stops a turn, and Ctrl-D ends the chat.

    Piped, it reads a turn from each line, prints only the answers, and denies every approval.
    A question to the user then fails its turn.
    """
    if name is not None and store is None:
        raise typer.BadParameter("--name names a stored conversation, so it needs --store.")
    with exit_on_error(debug), ExitStack() as stack:
        from rath.cli.chat.turns import Conversation
        from rath.runs import open_store

        if not debug:  # Tool errors are printed as one line, so hide their tracebacks.
            logging.getLogger("rath.tools").addHandler(logging.NullHandler())
        attended = sys.stdin.isatty()
        answers = None if attended and sys.stdout.isatty() else sys.stdout
        if answers:  # Keep the user's own prints out of the answers on stdout.
            stack.enter_context(redirect_stdout(sys.stderr))
        [workflow], provider = load_workflows([target], model)
        make_deps = load_hook(target, "make_deps")
        layers = shared_middleware([target], middleware)
        talk = Conversation(workflow, provider, make_deps, layers, context, answers, debug)
        if store is not None:
            talk.keep_in(stack.enter_context(open_store(store)), name or workflow.name)
        if attended:
            talk.attend()
        elif not talk.read_pipe():
            raise typer.Exit(1)
