"""`rath serve`: workflows over HTTP."""

import logging
import os
from typing import Annotated, Any

import typer

from rath._base.terminal import one_line
from rath.cli.exits import Debug, exit_on_error
from rath.cli.target import (
    DefaultModel,
    MakeDeps,
    MiddlewareList,
    Targets,
    load_workflows,
    shared_hook,
    shared_middleware,
)
from rath.errors import ConfigError


def _option(metavar: str, help: str, envvar: str | None = None) -> Any:
    return typer.Option(metavar=metavar, help=help, envvar=envvar)


def serve(
    targets: Targets,
    host: Annotated[
        str, _option("ADDRESS", "Any but loopback needs RATH_API_KEY or an identify function.")
    ] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="With 0, any free one.")] = 8000,
    model: DefaultModel = None,
    store: Annotated[
        str | None,
        _option(
            "URL",
            "A SQLite file or a postgresql:// URL. It adds conversations and /runs.",
            "RATH_STORE",
        ),
    ] = None,
    temporal: Annotated[
        str | None,
        _option("ADDRESS", "Leave /runs to the workers of this Temporal server.", "RATH_TEMPORAL"),
    ] = None,
    identify: Annotated[
        str | None, _option("TARGET", "Turns a request into a Caller. By default, the module's.")
    ] = None,
    can_approve: Annotated[
        bool,
        typer.Option("--can-approve", help="With no identify function, let every caller approve."),
    ] = False,
    make_deps: MakeDeps = None,
    middleware: MiddlewareList = None,
    allow_origin: Annotated[
        list[str] | None, _option("ORIGIN", "Another site whose pages may call the server.")
    ] = None,
    allow_host: Annotated[
        list[str] | None, _option("NAME", "A name that the server answers to.")
    ] = None,
    max_runs: Annotated[int, typer.Option(min=1, help="How many may run at once.")] = 1000,
    max_body_mib: Annotated[int, typer.Option(min=1, help="The largest request.")] = 32,
    drain_seconds: Annotated[
        float, typer.Option(min=0, help="How long runs get to finish after SIGTERM.")
    ] = 25.0,
    debug: Debug = False,
) -> None:
    """Serve workflows over HTTP, to OpenAI, AG-UI and MCP clients."""
    with exit_on_error(debug):
        from rath.serve import create_app
        from rath.serve.access import is_loopback
        from rath.serve.process import run

        workflows, provider = load_workflows(targets, model)
        check = shared_hook(targets, "identify", identify)
        if not (is_loopback(host) or check or os.environ.get("RATH_API_KEY", "").strip()):
            raise ConfigError(
                f"Anyone who reaches {host!r} could run these workflows. Set RATH_API_KEY, or "
                "write an identify function."
            )
        app = create_app(
            *workflows,
            provider=provider,
            store=store,
            temporal=temporal,
            identify=check,
            can_approve=can_approve,
            make_deps=shared_hook(targets, "make_deps", make_deps),
            middleware=shared_middleware(targets, middleware),
            max_body_bytes=max_body_mib * 2**20,
            max_runs=max_runs,
            allowed_origins=allow_origin or (),
            allowed_hosts=allow_host or (),
            drain_seconds=drain_seconds,
        )
        names = ", ".join(workflow.name for workflow in workflows)
        default = (
            f"default model: {provider.model}" if provider else "no default model: see --model"
        )

        def announce(url: str) -> None:
            print(one_line(f"Serving {names} at {url}/v1 ({default})"), flush=True)

        logging.basicConfig(format="%(asctime)s %(levelname)s %(name)s: %(message)s")
        run(app, host, port, announce)
