"""The turns of `rath chat`. Each runs on a thread, and only the main one uses the terminal."""

import asyncio
import copy
import sys
import traceback
from collections.abc import Callable, Iterator
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from queue import SimpleQueue
from typing import Any, TextIO

import attrs

from rath._base.terminal import one_line, printable
from rath._base.threads import Job, call_user_function
from rath.cli.chat.prompts import ask_for_answer, ask_for_verdict
from rath.cli.exits import print_error
from rath.cli.printer import EventPrinter
from rath.engine.middleware import Middleware
from rath.engine.scope import partial_session
from rath.errors import ConfigError, DataError, NotFoundError, RunError, StopRun, describe
from rath.events import Done, Event, ToolCallFinished
from rath.flow.stream import EventStream
from rath.flow.workflow import RunOptions, Workflow
from rath.llm.provider import Provider
from rath.runs import Runner, Store
from rath.runs.turns import after_unfinished
from rath.session.approval import Approval, Question, Verdict
from rath.session.session import Session


@attrs.frozen
class _Request(Event):
    """A request for the user to approve a call or answer a question in the terminal.

    It is not sent if the workflow's own `approve=` or `answer=` callback decides.
    """

    asked: Approval | Question
    verdict: Future[Verdict]

    def settle(self, verdict: Verdict | StopRun) -> None:
        with suppress(InvalidStateError):  # The run has ended meanwhile.
            if isinstance(verdict, StopRun):
                self.verdict.set_exception(verdict)
            else:
                self.verdict.set_result(verdict)


@attrs.define
class Conversation:
    """One chat. If there is a file for `answers`, each answer also goes there as plain text."""

    workflow: Workflow
    provider: Provider | None
    make_deps: Callable[[Any], Any] | None
    middleware: tuple[Middleware, ...]
    context: Any
    answers: TextIO | None
    debug: bool
    _session: Session = attrs.field(init=False, factory=Session)
    _stored: tuple[Runner, str] | None = attrs.field(init=False, default=None)
    _failed: bool = attrs.field(init=False, default=False)

    def keep_in(self, store: Store, name: str) -> None:
        """Make each turn a durable run in the conversation of this name."""
        with suppress(NotFoundError):
            self._session = store.conversation(name)
        runner = Runner(self.workflow, store=store, provider=self.provider)
        self._stored = runner, name

    def attend(self) -> None:
        """Take turns from the keyboard until Ctrl-D."""
        with suppress(ImportError):  # Importing it gives `input` line editing and a history.
            import readline  # noqa: F401
        printer = EventPrinter()
        printer.line("chat", f"{self.workflow.name}. Ctrl-C stops a turn, and Ctrl-D ends.")
        if self.provider:
            printer.line("model", self.provider.model or "")
        if turns := sum(chunk.kind == "user" for chunk in self._session.chunk_table):
            printer.line("stored", f"Continuing after turn {turns:,}.")
        print()
        while True:
            text = ""
            try:
                if text := input("you>     ").strip():
                    self._turn(printable(text), EventPrinter())
            except EOFError:
                print()
                return
            except KeyboardInterrupt:
                print()
                said = "The conversation is kept." if text else "Ctrl-D ends the chat."
                printer.line("stopped", said, "yellow")
                print()

    def read_pipe(self) -> bool:
        """Take a turn from each line of stdin, and say whether all of them succeeded."""
        for number, line in enumerate(sys.stdin.buffer, 1):
            text = line.decode("utf-8-sig", "surrogateescape").strip()
            if any(c == "\0" or "\udc80" <= c <= "\udcff" for c in text):
                raise DataError(f"Line {number} of the input is not UTF-8 text. Save it as UTF-8.")
            if text:
                self._turn(text, None)
        return not self._failed

    def _turn(self, text: str, printer: EventPrinter | None) -> None:
        heard: SimpleQueue[Event | None] = SimpleQueue()
        job = Job(lambda: self._run(text, heard.put), start=False)
        try:
            job.start()
            job.outcome.add_done_callback(lambda _: heard.put(None))
            if printer:
                printer.show(_asking(iter(heard.get, None), printer))
            else:
                self._unattended(iter(heard.get, None))
        finally:
            job.stop()
            self._remember(job.outcome)
        if error := job.outcome.exception():
            self._failed = True
            if self.debug:
                traceback.print_exception(error)
            else:
                print_error(error)
        elif self.answers:
            print(printable(self._session.text), file=self.answers, flush=True)
        if printer and error:
            print()

    async def _run(self, text: str, hear: Callable[[Event], None]) -> Session:
        async def ask(asked: Approval | Question) -> Any:
            await asyncio.sleep(0)  # The events before it are passed on first.
            hear(request := _Request(asked, Future()))
            return await asyncio.wrap_future(request.verdict)

        deps = await self._deps()
        options = RunOptions(deps=deps, approve=ask, answer=ask, middleware=self.middleware)
        try:
            if self._stored:
                runner, name = self._stored
                return await _result(runner.stream(text, conversation=name, **options), hear)
            options["provider"] = self.provider
            # Not `stream`, which cannot tell what a cancelled run had done.
            return await self.workflow._run(self._session.user(text), options, hear)
        except SystemExit as error:
            raise RunError(f"The workflow called sys.exit({error.code!r}).") from error

    async def _deps(self) -> Any:
        if self.make_deps is None:
            return None
        try:
            return await call_user_function(self.make_deps, copy.deepcopy(self.context))
        except Exception as error:
            hint = " (--context sets its argument)" if self.context is None else ""
            call = f"make_deps({self.context!r:.80})"
            raise ConfigError(f"{call} failed: {describe(error)}{hint}") from error

    def _remember(self, outcome: Future[Session]) -> None:
        if (error := outcome.exception()) is None:
            self._session = outcome.result()
        elif not self._stored and (so_far := partial_session(error)):
            failed = isinstance(error, Exception)
            self._session = after_unfinished(self._session, so_far, failed=failed)

    def _unattended(self, heard: Iterator[Event]) -> None:
        warnings = []
        for event in heard:
            match event:
                case _Request(Question(text=text)):
                    why = f"The question {text!r:.200} needs a terminal to be answered in."
                    event.settle(StopRun(why))
                case _Request(Approval() as approval):
                    self._failed = True
                    print_error(RunError(f"{approval.name} was denied: approvals need a terminal."))
                    event.settle("Nobody is there to approve it.")
                case ToolCallFinished(is_error=True, denied=False):
                    warnings.append(one_line(f"{event.name}: {event.result}", 500))
                case Done():  # A failed turn prints only its error.
                    for warning in warnings:
                        print(f"warning: {warning}", file=sys.stderr)


async def _result(stream: EventStream, hear: Callable[[Event], None]) -> Session:
    async with stream:
        async for event in stream:
            hear(event)
    if not isinstance(event, Done):
        raise RunError("The turn waits for a person. See it with `rath runs`.")
    return event.session


def _asking(heard: Iterator[Event], printer: EventPrinter) -> Iterator[Event]:
    for event in heard:
        if not isinstance(event, _Request):
            yield event
        elif not event.verdict.cancelled():
            event.settle(_prompt(event.asked, printer))


def _prompt(asked: Approval | Question, printer: EventPrinter) -> Verdict | StopRun:
    try:
        if isinstance(asked, Question):
            return ask_for_answer(asked, printer)
        return ask_for_verdict(asked, printer)
    except EOFError:
        print()
        return StopRun("The question was not answered.") if isinstance(asked, Question) else False
