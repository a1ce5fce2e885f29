import gc
import os
import shutil
import sqlite3
import subprocess
import sys
import traceback
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from rath import Session
from rath.errors import ConfigError, StoreError
from rath.runs.store import migrations, open_store, schema
from rath.runs.store.engines import locate
from tests.support.stores import sql

HELLO = Session.from_user_message("hello")


def test_a_file_is_named_by_path_or_url_and_closed_when_collected(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for at, target in enumerate(["sqlite:///rath.db", "rath.db", tmp_path / "rath.db"]):
        open_store(target).save(HELLO, str(at))
    open_store("a?b#c%41.db")
    assert len(open_store().list_sessions()) == 3
    gc.collect()
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a?b#c%41.db", "rath.db"]


@pytest.mark.parametrize("target", [":memory:", "sqlite:///:memory:"])
def test_a_store_in_memory_is_private_and_shared_by_threads(target):
    with open_store(target) as store, open_store(target) as other, ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda name: store.save(HELLO, name), "abcdefgh"))
        assert (len(store.list_sessions()), len(other.list_sessions())) == (8, 0)
    with pytest.raises(StoreError, match="is closed"):
        store.load("a")


@pytest.mark.parametrize("target", ["sqlite:///", "sqlite://"])
def test_a_url_without_a_path_is_refused(target):
    with pytest.raises(ConfigError, match="has no path"):
        open_store(target)


def test_only_its_owner_can_read_a_new_store(tmp_path):
    usual = os.umask(0)
    try:
        with open_store(tmp_path / "a.db") as store:
            store.save(HELLO)
            modes = {path.name: path.stat().st_mode & 0o777 for path in tmp_path.iterdir()}
    finally:
        os.umask(usual)
    assert modes == dict.fromkeys(["a.db", "a.db-wal", "a.db-shm"], 0o600)


def newer(path):
    open_store(path).close()
    sql(f"sqlite:///{path}", "UPDATE rath_schema SET version = 99")


def overwritten(path):
    open_store(path).close()
    data = path.read_bytes()
    path.write_bytes(data[:-8192] + b"\xff" * 8192)


def cut(path):
    open_store(path).close()
    path.write_bytes(path.read_bytes()[:20_000])


def foreign_with_a_log(path):
    with closing(sqlite3.connect(f"{path}2")) as other:
        other.executescript("PRAGMA journal_mode = WAL; CREATE TABLE orders (id)")
        for suffix in ("", "-wal"):
            shutil.copy(f"{path}2{suffix}", f"{path}{suffix}")


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (newer, "version 99.*Upgrade rath"),
        (overwritten, "damaged"),
        (cut, "damaged"),
        (foreign_with_a_log, "not a rath store"),
        (lambda path: sql(f"sqlite:///{path}", "CREATE TABLE orders (id)"), "not a rath store"),
        (lambda path: path.write_text("some notes\n"), "not a database"),
        (lambda path: path.write_text("\n"), "not a database"),
    ],
)
def test_a_file_that_is_not_ours_to_use_is_left_untouched(tmp_path, make, message):
    def files():
        return {p.name: p.read_bytes() for p in tmp_path.iterdir() if not p.name.endswith("-shm")}

    make(tmp_path / "x.db")
    before = files()
    with pytest.raises(StoreError, match=message):
        open_store(tmp_path / "x.db")
    assert files() == before


def test_other_tables_and_newer_schemas_are_refused(store_url):
    sql(store_url, "CREATE TABLE orders (id integer)")
    with pytest.raises(StoreError, match="such as 'orders'"):
        open_store(store_url)
    sql(store_url, "DROP TABLE orders")
    open_store(store_url).close()
    sql(store_url, "UPDATE rath_schema SET version = 99")
    with pytest.raises(StoreError, match="Upgrade rath"):
        open_store(store_url)


def test_a_migration_runs_once_and_wholly_or_not_at_all(store_url, monkeypatch):
    def add(connection):
        connection.exec_driver_sql("ALTER TABLE rath_runs ADD COLUMN made_up integer")

    with open_store(store_url) as store:
        store.save(HELLO, "old")
    earlier = migrations.MIGRATIONS
    monkeypatch.setattr(migrations, "MIGRATIONS", [*earlier, add, add])
    with pytest.raises(StoreError, match="made_up"):
        open_store(store_url)
    monkeypatch.setattr(migrations, "MIGRATIONS", [*earlier, add])
    for _ in range(2):
        with open_store(store_url) as store:
            assert store.load("old") == HELLO
    assert sql(store_url, "SELECT version FROM rath_schema") == [(len(earlier) + 2,)]


def test_every_table_has_a_primary_key():
    assert all(table.primary_key for table in schema.metadata.tables.values())


def refusal(target):
    with pytest.raises(StoreError) as caught:
        open_store(target)
    assert caught.value.__context__ is None
    assert "s3cret" not in "".join(traceback.format_exception(caught.value))
    return str(caught.value)


def test_any_password_is_taken_once_it_is_escaped():
    assert locate("postgresql://u:12%2Fa%3Fb%3Dc%40@/db").password == "12/a?b=c@"


def test_a_bad_target_is_explained_without_its_password(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    os.mkfifo("pipe")
    for target, message in [
        ("mysql://u:s3cret@/db", "not mysql"),
        (f"postgresql://u:a@s3cret@/db?host={tmp_path}", "%40"),
        (f"postgresql://:5432/db?password=a@s3cret?host={tmp_path}", "%40"),
        ("~\ud800", "cannot be resolved"),
        ("pipe", "name a file"),
        ("postgresql:/u:s3cret@/db", "cannot be read"),
        ("dbname=db password=s3cret", "cannot be read"),
        ("sqlite://rath.db", "three slashes"),
        ("missing/rath.db", "folder that exists"),
        ("", "empty"),
        (None, "NoneType"),
    ]:
        assert message in refusal(target)
    assert os.listdir() == ["pipe"]


@pytest.mark.service
def test_a_refused_connection_shows_no_password(postgres):
    url = postgres.url("absent")
    for target in (url.replace("rath@", "rath:s3cret@"), f"{url}&password=s3cret"):
        assert "does not exist" in refusal(target)


@pytest.mark.service
def test_a_dropped_connection_raises_and_the_next_call_reconnects(postgres):
    with open_store(postgres.new_database().replace("postgresql:", "postgres:")) as store:
        store.save(HELLO, "s")
        postgres.restart()
        with pytest.raises(StoreError, match="failed"):
            store.load("s")
        assert store.load("s") == HELLO


FORKING = """
import os, sys, traceback
from rath import Session
from rath.runs.store import open_store
assert "sqlalchemy" not in sys.modules
import rath.runs.store.run_rows

def in_children(names, work, meanwhile=lambda: None):
    children = []
    for name in names:
        if not (pid := os.fork()):
            try:
                work(name)
            except BaseException:
                traceback.print_exc()
                os._exit(1)
            os._exit(0)
        children.append(pid)
    meanwhile()
    assert not any([os.waitpid(pid, 0)[1] for pid in children])

def write(store, name):
    for n in range(10):
        session = Session.from_user_message(f"{name}{n}")
        store.save(session, f"{name}{n}")
        assert store.load(f"{name}{n}") == session
    store.close()

in_children("abcdefgh", lambda name: write(open_store(sys.argv[1]), name))
store = open_store(sys.argv[1])
in_children("ij", lambda name: write(store, name))
assert len(store.list_sessions(limit=500)) == 100
in_children("kl", lambda name: write(store, name), store.close)
"""


@pytest.mark.slow
def test_processes_open_a_new_store_at_once_and_inherit_an_open_one(store_url):
    done = subprocess.run(
        [sys.executable, "-c", FORKING, store_url], capture_output=True, text=True
    )
    assert (done.returncode, done.stderr) == (0, "")
    assert sql(store_url, "SELECT count(*) FROM rath_sessions") == [(120,)]


@pytest.mark.service
def test_a_schema_of_its_own_lets_the_store_share_a_database(postgres):
    url = postgres.new_database()
    sql(url, "CREATE TABLE orders (id integer); CREATE SCHEMA agents")
    with open_store(f"{url}&options=-csearch_path%3Dagents") as store:
        store.save(HELLO, "s")
    assert sql(url, "SELECT name FROM agents.rath_sessions") == [("s",)]


@pytest.mark.service
def test_a_database_without_an_encoding_holds_any_text(postgres):
    sql(postgres.url("postgres"), "CREATE DATABASE plain ENCODING SQL_ASCII TEMPLATE template0")
    with open_store(postgres.url("plain")) as store:
        store.save(HELLO.user("é"), "é")
        assert store.load("é") == HELLO.user("é")


@pytest.mark.service
def test_a_replicated_database_can_be_migrated_and_swept(postgres, monkeypatch):
    open_store(url := postgres.new_database()).close()
    sql(url, "CREATE PUBLICATION everything FOR ALL TABLES")
    sql(url, "INSERT INTO rath_released (head) VALUES ('gone')")
    monkeypatch.setattr(migrations, "MIGRATIONS", [*migrations.MIGRATIONS, lambda connection: None])
    with open_store(url) as store:
        store.delete_session(store.save(HELLO))
    assert sql(url, "SELECT * FROM rath_released") == []
