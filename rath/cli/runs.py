"""`rath runs`: look at stored runs, and decide what they wait for."""

import json
import os
import shlex
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from rath._base.terminal import exact, one_line, printable
from rath.cli.exits import Debug, exit_on_error
from rath.cli.target import (
    MakeDeps,
    MiddlewareList,
    Targets,
    load_workflow,
    shared_hook,
    shared_middleware,
)
from rath.errors import ConfigError, DivergedError, GuardError, NotFoundError, RathError, describe

if TYPE_CHECKING:
    from rath.runs import Runner
    from rath.runs.records import RunInfo
    from rath.runs.store import Store
    from rath.session.approval import Approval, Question, Verdict

app = typer.Typer(
    no_args_is_help=True,
    help="List, show, check, decide, answer, cancel, delete and export stored runs.",
)

Where = Annotated[
    str | None,
    typer.Option(
        "--store",
        metavar="URL",
        help="A SQLite file or a postgresql:// URL. By default RATH_STORE, or else ./rath.db.",
    ),
]
Temporal = Annotated[
    str | None,
    typer.Option(
        metavar="ADDRESS", envvar="RATH_TEMPORAL", help="Have Temporal's workers go on at once."
    ),
]
Guarded = Annotated[
    str | None,
    typer.Option(
        "--target",
        metavar="TARGET",
        help="The run's workflow, if it has an input guard, which must check the text first.",
    ),
]
RunId = Annotated[str, typer.Argument(metavar="RUN", help="The run's id.")]
ApprovalIds = Annotated[
    list[str], typer.Argument(metavar="APPROVAL...", help="Ids from `rath runs show`.")
]


@contextmanager
def opened_store(where: str | None, debug: bool) -> Iterator["Store"]:
    from rath.runs.store import Store

    if where is None:
        where = os.environ.get("RATH_STORE") or "rath.db"
    with exit_on_error(debug), Store(where, _create=False) as store:
        yield store


def _when(seconds: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(seconds))


@app.command("list")
def list_runs(
    status: Annotated[
        str | None, typer.Option(help="Only running, waiting, done, failed or cancelled ones.")
    ] = None,
    owner: Annotated[str | None, typer.Option(help="Only this owner's.")] = None,
    limit: Annotated[int, typer.Option(help="How many to list.")] = 50,
    after: Annotated[str | None, typer.Option(help="Where the last page ended.")] = None,
    store: Where = None,
    debug: Debug = False,
) -> None:
    """List runs, newest first."""
    from rath.runs.store import rows_of

    with opened_store(store, debug) as opened:
        page = opened.list_runs(limit=limit, after=after, status=status, owner=owner)  # type: ignore[arg-type]
        due = {run.id for run in rows_of(opened).unfinished()}
    rows = [("RUN", "STATUS", "WORKFLOW", "CREATED", "TOOK")] + [
        (exact(r.id), r.status, one_line(r.workflow, 40), _when(r.created), f"{r.seconds:.2f} s")
        for r in page
    ]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    table = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
    print("\n".join(table) if page else "No runs.")
    if decided := ", ".join(run.id for run in page if run.status == "waiting" and run.id in due):
        print(f"With a new verdict, and not yet resumed: {exact(decided)}", file=sys.stderr)
    if page.next:
        print(f"There are more: add --after {page.next}", file=sys.stderr)


@app.command()
def show(run_id: RunId, store: Where = None, debug: Debug = False) -> None:
    """Draw a run as a tree with times and usage, and show what it waits for."""
    from rath.journal.errors import error_from_json
    from rath.runs.store import rows_of
    from rath.session.trace.tree import figures, tree

    with opened_store(store, debug) as opened:
        run = opened.get_run(run_id)
        stored = rows_of(opened).info(run_id).failure if run.status == "failed" else None
        failure = stored and error_from_json(stored)
    print(f"{exact(run.id)}: {run.status}  ({one_line(run.workflow)}, {_when(run.created)})")
    print(f"Total: {figures(run.seconds, run.trace.usage)}")
    if run.context is not None:
        print(f"Context: {exact(json.dumps(run.context, ensure_ascii=False))}")
    for asked in reversed(run.input.chunk_table):
        if asked.kind == "user":
            print(f"Input: {one_line(asked.text, 200)}")
            break
    print("", *tree(run.trace), sep="\n")
    if isinstance(failure, GuardError):
        print(f"\nRefused by a guard: {one_line(str(failure)) or 'No reason was given.'}")
    elif run.error is not None:
        print(f"\nError: {one_line(run.error)}")
    if run.status == "done":
        print("\nAnswer:", printable(run.session.text).replace("\n", "\n  "))
    if run.status == "waiting" and not run.pending:
        print("\nEverything is decided, and the run has not been resumed yet.")
    for pending in run.pending:
        _show_pending(run.id, pending)


def _show_pending(run_id: str, asked: "Approval | Question") -> None:
    from rath.cli.values import expected
    from rath.session.approval import Question

    asker, ids = exact(" > ".join(asked.path)), exact(shlex.join([run_id, asked.id]))
    if isinstance(asked, Question):
        print(f"\nQuestion {exact(asked.id)}: {asker} asks: {exact(asked.text)}")
        if asked.schema.get("type") in ("object", "array"):
            print(f"  Its schema: {exact(json.dumps(asked.schema, ensure_ascii=False))}")
        hint = f"To answer it with {expected(asked.schema)}: rath runs answer {ids} ANSWER"
    else:
        print(f"\nApproval {exact(asked.id)}: {asker} wants to call {exact(asked.name)}")
        for line in json.dumps(asked.arguments, indent=2, ensure_ascii=False).split("\n"):
            print(f"  {exact(line)}")
        hint = (
            f"To grant it: rath runs approve {ids}\n"
            f"To change it: rath runs approve {ids} --set NAME=VALUE\n"
            f"To deny it: rath runs deny {ids}"
        )
    if asked.warning:
        print(f"Warning: {exact(asked.warning)}")
    print(hint)


@app.command()
def check(
    targets: Targets, store: Where = None, make_deps: MakeDeps = None, debug: Debug = False
) -> None:
    """Tell which unfinished runs this code could not resume. It runs no model and no tool.

    The status is 1 if there is such a run, or one that could not be checked.
    """
    from rath.flow.workflow import distinct_workflows
    from rath.runs import Runner

    checked, refused, others = 0, 0, Counter[str]()
    with opened_store(store, debug) as opened:
        workflows = distinct_workflows("rath runs check", map(load_workflow, targets))
        hook = shared_hook(targets, "make_deps", make_deps)
        runners = {w.name: Runner(w, store=opened, make_deps=hook) for w in workflows}
        for run in _unfinished(opened):
            if run.workflow not in runners:
                others[run.workflow] += 1
                continue
            try:
                runners[run.workflow].check(run.id)
            except NotFoundError:  # It has been deleted meanwhile.
                continue
            except Exception as error:
                if debug and not isinstance(error, DivergedError):
                    raise
                verdict = "cannot resume" if isinstance(error, DivergedError) else "not checked"
                why = str(error) if isinstance(error, RathError) else describe(error)
                print(f"{exact(run.id)}: {verdict}. {one_line(why, 500)}")
                refused += 1
            checked += 1
    print(f"{checked - refused:,} of {checked:,} unfinished runs can resume.")
    for name, count in others.items():
        print(f"Not checked, since no target is named {exact(name)}: {count:,} unfinished.")
    if refused or others:
        raise typer.Exit(1)


def _unfinished(store: "Store") -> Iterator["RunInfo"]:
    seen: set[str] = set()  # A run's status may change between two listings.
    for status in ("running", "waiting", "failed"):
        page = store.list_runs(limit=1000, status=status)
        while True:
            yield from (run for run in page if run.id not in seen)
            seen |= {run.id for run in page}
            if page.next is None:
                break
            page = store.list_runs(limit=1000, status=status, after=page.next)


@app.command()
def approve(
    run_id: RunId,
    ids: ApprovalIds,
    changes: Annotated[
        list[str] | None,
        typer.Option("--set", metavar="NAME=VALUE", help="Change an argument. It can be repeated."),
    ] = None,
    store: Where = None,
    temporal: Temporal = None,
    debug: Debug = False,
) -> None:
    """Grant approvals. This records the verdict, and runs nothing."""
    pairs = [change.partition("=") for change in changes or ()]
    if not all(name and equals for name, equals, _ in pairs):
        raise typer.BadParameter("--set takes NAME=VALUE, such as --set amount=120.")
    if pairs and len(ids) > 1:
        raise typer.BadParameter("--set changes one call, so give one approval with it.")

    def grant(schema: Mapping[str, Any]) -> "Verdict":
        from rath.cli.values import member_schema, typed_value
        from rath.session.approval import Grant

        values = {n: typed_value(member_schema(schema, n) or {}, text) for n, _, text in pairs}
        return Grant(**values) if values else True

    _decide(run_id, ids, grant, "Approved", store, temporal, debug)


@app.command()
def deny(
    run_id: RunId,
    ids: ApprovalIds,
    reason: Annotated[str, typer.Option(help="Why. The model reads it.")] = "",
    target: Guarded = None,
    middleware: MiddlewareList = None,
    make_deps: MakeDeps = None,
    store: Where = None,
    temporal: Temporal = None,
    debug: Debug = False,
) -> None:
    """Deny approvals. This records the verdict, and runs nothing."""
    decider = partial(_guarded, target, middleware, make_deps)
    _decide(run_id, ids, lambda _: reason or False, "Denied", store, temporal, debug, decider)


# An answer may be a negative number.
@app.command(context_settings={"ignore_unknown_options": True})
def answer(
    run_id: RunId,
    id: Annotated[str, typer.Argument(metavar="QUESTION", help="An id from `rath runs show`.")],
    value: Annotated[
        str, typer.Argument(metavar="ANSWER", help="Text, a number, yes or no, or JSON.")
    ],
    target: Guarded = None,
    middleware: MiddlewareList = None,
    make_deps: MakeDeps = None,
    store: Where = None,
    temporal: Temporal = None,
    debug: Debug = False,
) -> None:
    """Answer a question. This records the answer, and runs nothing."""

    def typed(schema: Mapping[str, Any]) -> "Verdict":
        from rath.cli.values import typed_value
        from rath.session.approval import Answer

        return Answer(typed_value(schema, value))

    decider = partial(_guarded, target, middleware, make_deps)
    _decide(run_id, [id], typed, "Answered", store, temporal, debug, decider)


def _guarded(
    target: str | None, middleware: str | None, make_deps: str | None, store: "Store"
) -> "Store | Runner[Any]":
    """What records the verdicts: with a target, a runner that has its guards."""
    from rath.runs import Runner

    if target is None:
        if middleware or make_deps:
            raise ConfigError("--middleware and --make-deps need the run's workflow as --target.")
        return store
    return Runner(
        load_workflow(target),
        store=store,
        make_deps=shared_hook([target], "make_deps", make_deps),
        middleware=shared_middleware([target], middleware),
    )


def _decide(
    run_id: str,
    ids: list[str],
    verdict_for: Callable[[Mapping[str, Any]], "Verdict"],
    word: str,
    store: str | None,
    temporal: str | None,
    debug: bool,
    decider: Callable[["Store"], "Store | Runner[Any]"] = lambda store: store,
) -> None:
    """`verdict_for` is given a pause's schema, by which it reads what was typed."""
    from rath.runs.store import rows_of

    with opened_store(store, debug) as opened:
        schemas = {pause.id: pause.data.get("schema") for pause in rows_of(opened).pauses(run_id)}
        verdicts = {id: verdict_for(schemas.get(id) or {}) for id in ids}
        decider(opened).decide(run_id, verdicts)
        print(f"{word}: {exact(', '.join(verdicts))}")  # That holds even if Temporal is down.
        run = opened.get_run(run_id)
        served = rows_of(opened).info(run_id).executor == "server"
        handed = temporal is not None and run.status in ("running", "waiting")
        if handed:
            from rath._base.threads import block
            from rath.runs.temporal.client import Fleet

            block(lambda: Fleet(temporal, rows_of(opened)).dispatch(run_id))
    if run.pending:
        print(f"Still undecided: {exact(', '.join(asked.id for asked in run.pending))}")
    if run.status in ("done", "cancelled"):
        print(f"The run is already {run.status}.")
    elif handed:
        print("A worker goes on with the run.")
    elif served and run.status != "failed":
        print("The server that started the run goes on with it.")
    else:
        print(
            f"The run goes on when a program that has its workflow calls runner.resume({run.id!r})."
        )


@app.command()
def cancel(
    run_id: RunId, store: Where = None, temporal: Temporal = None, debug: Debug = False
) -> None:
    """End a run for good. A live attempt, in any process, stops within about a second."""
    from rath.runs.store import rows_of

    with opened_store(store, debug) as opened:
        opened.cancel_run(run_id)
        if rows_of(opened).info(run_id).status == "done":
            raise ConfigError(f"The run {run_id!r} is done, so it cannot be cancelled.")
        print(f"Cancelled: {exact(run_id)}")
        if temporal is not None:
            from rath._base.threads import block
            from rath.runs.temporal.client import Fleet

            block(lambda: Fleet(temporal, rows_of(opened)).wake(run_id))


@app.command()
def delete(run_id: RunId, store: Where = None, debug: Debug = False) -> None:
    """Remove a run, and the content that nothing else uses. Cancel a live one first."""
    with opened_store(store, debug) as opened:
        opened.delete_run(run_id)
    print(f"Deleted: {exact(run_id)}")


@app.command()
def export(
    run_id: RunId,
    out: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write here instead of to stdout.")
    ] = None,
    store: Where = None,
    debug: Debug = False,
) -> None:
    """Write a run's journal as one JSON file, for rath.testing.replay."""
    from rath.runs.store import rows_of

    with opened_store(store, debug) as opened:
        text = opened.export_run(run_id)
        own = os.path.realpath(rows_of(opened).database.label)
        if out is None:
            print(text, end="")
        elif os.path.realpath(out) in (own, f"{own}-wal", f"{own}-shm"):
            raise ConfigError(f"{out} is the store itself. Name another file.")
        else:
            try:
                out.write_text(text, encoding="utf-8")
            except OSError as error:
                raise ConfigError(f"{out} cannot be written: {error.strerror}.") from None
