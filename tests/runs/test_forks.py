"""A forked child can use a store, whatever rath's threads were doing when it forked."""

import os
import signal
import threading
import time
from contextlib import contextmanager

import pytest
import sqlalchemy as sa

import rath
from rath._base import forks
from rath.runs.store import engines
from rath.search.keywords import Keywords
from tests.support.processes import in_child

HELLO = rath.Session().user("Hello")


class Lingering:
    """Stands for a moment inside SQLite, and stretches it so that a fork would fall into it."""

    def __init__(self):
        self.begun, self.ended = threading.Event(), False

    def __call__(self, *args):
        if not self.begun.is_set():
            self.begun.set()
            time.sleep(0.2)
            self.ended = True

    def ends_before_a_fork(self, work):
        thread = threading.Thread(target=work)
        thread.start()
        try:
            assert self.begun.wait(60)
            return in_child(lambda: self.ended)
        finally:
            thread.join()


def on_close(store, listener):
    sa.event.listen(store._database._connections.engine, "close", listener)


@pytest.mark.parametrize("name", ["rath.db", ":memory:"])
def test_a_fork_waits_for_a_store_that_another_thread_has_dropped(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    stores = [rath.open_store(name)]
    on_close(stores[0], closing := Lingering())
    assert closing.ends_before_a_fork(stores.clear)


def test_a_fork_waits_for_a_store_that_another_thread_is_opening(monkeypatch):
    opening, connect = Lingering(), engines.connect_sqlite
    monkeypatch.setattr(engines, "connect_sqlite", lambda uri: opening() or connect(uri))
    assert opening.ends_before_a_fork(lambda: rath.open_store(":memory:").close())


@pytest.mark.parametrize("method", ["add", "remove", "match"])
def test_a_fork_waits_for_a_memory_that_another_thread_is_searching(method, monkeypatch):
    inside, real = Lingering(), getattr(Keywords, method)
    monkeypatch.setattr(Keywords, method, lambda *args: inside() or real(*args))
    with rath.open_store(":memory:") as store:
        memory = rath.Memory(store, encoder=None)
        memory.add("ann", "Drinks tea.")
        assert inside.ends_before_a_fork(lambda: memory.search("ann", "tea"))


@pytest.mark.parametrize("name", ["rath.db", ":memory:"])
def test_a_store_that_is_dropped_during_a_fork_is_closed_in_both_processes(
    name, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    stores, closed_by = [rath.open_store(name)], []
    stores[0].save(HELLO, "s")
    connections = stores[0]._database._connections
    on_close(stores[0], lambda *args: closed_by.append(threading.get_ident()))

    @contextmanager
    def dropping():
        thread = threading.Thread(target=stores.clear)
        thread.start()
        thread.join()  # It would never end if the finalizer waited for the fork.
        yield

    def check():
        with pytest.raises(rath.StoreError, match="is closed"), connections.lend(0):
            pass
        return set(closed_by), os.listdir()

    forks.around_fork.add(dropping)
    try:
        in_the_child = in_child(check)
    finally:
        forks.around_fork.remove(dropping)
    files = [] if name == ":memory:" else [name]
    assert in_the_child == check() == ({threading.get_ident()}, files)


@pytest.mark.filterwarnings("ignore:This process .* is multi-threaded:DeprecationWarning")
def test_threads_can_fork_at_once_while_they_use_a_store(tmp_path):
    def save(name):
        signal.alarm(30)
        store.save(HELLO, name)

    def work(letter):
        for number in range(3):
            store.save(HELLO, f"{letter}{number}")
            if not (pid := os.fork()):
                try:
                    save(f"{letter}{number}-child")
                finally:
                    os._exit(0)
            os.waitpid(pid, 0)

    with rath.open_store(tmp_path / "rath.db") as store:
        threads = [threading.Thread(target=work, args=[letter]) for letter in "abc"]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
        assert len(store.list_sessions()) == 18
