"""Forked processes, which pay for no imports, and a way to act at a database's commits."""

import faulthandler
import gc
import multiprocessing
import signal
import threading
import traceback

import sqlalchemy as sa

forking = multiprocessing.get_context("fork")


class Child:
    """Calls a function in a forked process, which ends with the `with` block at the latest."""

    def __init__(self, fn, *args):
        self._reader, writer = forking.Pipe(duplex=False)

        def main():
            gc.freeze()  # Other tests' garbage may belong to threads that the child lacks.
            # A child that crashes or hangs leaves its stack in the test's report.
            faulthandler.enable(file=2)
            faulthandler.register(signal.SIGTERM, file=2, chain=True)
            try:
                writer.send((fn(*args), None))
            except BaseException:
                writer.send((None, traceback.format_exc()))

        self.process = forking.Process(target=main)
        self.process.start()
        writer.close()

    def result(self):
        """What the function returned, or the exit code if the process died first."""
        try:
            value, failure = self._reader.recv()
        except EOFError:
            self.process.join()
            return self.process.exitcode
        assert failure is None, failure
        self.process.join()
        return value

    def __enter__(self):
        return self

    def __exit__(self, failed, *error):
        if failed:
            self.process.terminate()
            self.process.join(1)
        self.process.kill()
        self.process.join()
        self.process.close()
        self._reader.close()


def in_child(fn, *args):
    with Child(fn, *args) as child:
        return child.result()


def around_writes(act, *, renewals=False):
    """Call `act("before")` and `act("after")` around each commit that changes a database.

    It sees either a lease's renewals, whose number depends on the clock, or all the other writes.
    It lasts as long as the process, so it is for a `Child`.
    """
    state = threading.local()

    @sa.event.listens_for(sa.Engine, "before_cursor_execute")
    def executing(connection, cursor, statement, *rest):
        if statement.startswith(("INSERT", "UPDATE", "DELETE")):
            state.wrote = True

    def changes(connection):  # The store sends some statements straight to SQLite's driver.
        return getattr(connection.connection.dbapi_connection, "total_changes", 0)

    @sa.event.listens_for(sa.Engine, "begin")
    def beginning(connection):
        state.wrote, state.changes = False, changes(connection)

    @sa.event.listens_for(sa.Engine, "commit")
    def committing(connection):
        callers = (frame.f_code.co_name for frame, _ in traceback.walk_stack(None))
        wanted = ("_renew" in callers) == renewals
        if wanted and (state.wrote or changes(connection) != state.changes):
            state.committing = True
            act("before")

    def commit(dialect, connection):  # SQLAlchemy has no event after a commit.
        ours = vars(state).pop("committing", False)
        connection.commit()
        if ours:
            act("after")

    sa.engine.default.DefaultDialect.do_commit = commit
