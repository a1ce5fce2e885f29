"""`rath ui`: a chat with any workflow, in the browser."""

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


def ui(
    target: TargetOrDesk = DESK,
    port: Annotated[int, typer.Option(min=1, max=65535, help="On 127.0.0.1.")] = 8501,
    model: DefaultModel = None,
    store: Annotated[
        str,
        typer.Option(
            metavar="URL", envvar="RATH_STORE", help="A SQLite file or a postgresql:// URL."
        ),
    ] = "rath.db",
    context: Context = None,
    middleware: MiddlewareList = None,
    debug: Debug = False,
) -> None:
    """Chat with a workflow in the browser, and look at its runs."""
    with exit_on_error(debug):
        from rath.runs import open_store
        from rath.ui.server import check_port, serve

        check_port(port)
        [workflow], provider = load_workflows([target], model)
        make_deps = load_hook(target, "make_deps")
        layers = shared_middleware([target], middleware)
        with open_store(store) as opened:
            serve(
                workflow,
                opened,
                port,
                provider=provider,
                make_deps=make_deps,
                middleware=layers,
                context=context,
            )
