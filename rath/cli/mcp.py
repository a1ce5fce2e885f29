"""`rath mcp`: workflows as the tools of an MCP server on stdio."""

import logging
import signal
import sys
from contextlib import nullcontext, redirect_stdout
from typing import Annotated

import typer

from rath.cli.exits import Debug, exit_on_error
from rath.cli.target import (
    Context,
    DefaultModel,
    MakeDeps,
    MiddlewareList,
    Targets,
    load_workflows,
    shared_hook,
    shared_middleware,
)


def mcp(
    targets: Targets,
    model: DefaultModel = None,
    store: Annotated[
        str | None,
        typer.Option(
            metavar="URL",
            envvar="RATH_STORE",
            help="A SQLite file or a postgresql:// URL. With it, the tools keep conversations.",
        ),
    ] = None,
    owner: Annotated[
        str, typer.Option(metavar="NAME", help="Whose conversations they are.")
    ] = "default",
    context: Context = None,
    make_deps: MakeDeps = None,
    middleware: MiddlewareList = None,
    debug: Debug = False,
) -> None:
    """Serve each workflow as a tool, to the MCP client that starts this command."""
    import asyncio

    with exit_on_error(debug):
        from rath.flow.workflow import distinct_workflows
        from rath.runs.store import open_store
        from rath.serve import Caller
        from rath.serve.mcp.stdio import serve_stdio
        from rath.serve.service import Service

        with redirect_stdout(sys.stderr):  # Keep a module's prints out of the protocol stream.
            workflows, provider = load_workflows(targets, model)
            hook = shared_hook(targets, "make_deps", make_deps)
            layers = shared_middleware(targets, middleware)
        logging.basicConfig(format="%(asctime)s %(levelname)s %(name)s: %(message)s")
        # The SDK reads its input in a thread that no Ctrl-C reaches, and would wait for that.
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        with open_store(store) if store else nullcontext() as opened:
            service = Service(
                workflows={each.name: each for each in distinct_workflows("rath mcp", workflows)},
                provider=provider,
                store=opened,
                make_deps=hook,
                middleware=layers,
                executor="program",  # No worker here would resume a crashed run.
            )
            asyncio.run(serve_stdio(service, Caller(owner, context)))
