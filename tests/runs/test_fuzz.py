"""Damaged and made-up input ends in a result or a RathError. RATH_FUZZ=N tries N of each kind."""

import json
import os
import random
import shutil
import sqlite3
from contextlib import closing, suppress

import pytest

import rath
from rath.runs.store.engines import locate
from rath.testing import replay
from tests.support.released import FOLDER, desk
from tests.support.stores import create_run, sql

MANY = int(os.environ.get("RATH_FUZZ", 0))
NEWEST = max(FOLDER.iterdir())
FACTS = json.loads((NEWEST / "facts.json").read_text())
EXPORTED = (NEWEST / "run.json").read_text()
DEEP = json.loads("[" * 300 + "]" * 300)
JUNK = [None, True, 0, -1, 1.5, 10**400, 1e308, "", "tool", "route", "/1", "\0\ud800", "x" * 10**5]
JUNK += [[], [None], ["a"], [[]], {}, {"a": {}}, DEEP]
CELLS = [None, 0, -1, 2**63 - 1, 1e308, "", "x", "\\", "\\u", "é", b"\xff", "null", "7", "[]", "{}"]
CELLS += ['{"a":1}', '{"path":[[]]}', "[" * 10**5, "done", "failed", "running", "granted", "used"]


def places(value):
    """Each container in a JSON value, with each of its keys."""
    for key in value if isinstance(value, dict) else range(len(value)):
        yield value, key
        if isinstance(value[key], dict | list):
            yield from places(value[key])


def mutated(text, chance):
    data = json.loads(text)
    spots = list(places(data))
    (holder, key), (other, at) = chance.choice(spots), chance.choice(spots)
    way = chance.random()
    if way < 0.2:
        del holder[key]
    else:
        holder[key] = json.loads(json.dumps(other[at])) if way < 0.4 else chance.choice(JUNK)
    return json.dumps(data)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (EXPORTED[:-50], "Not valid JSON"),
        (EXPORTED.replace('"steps"', '<<<<<<< HEAD\n"steps"'), "Not valid JSON"),
        (EXPORTED.replace('"chunks"', '"chunk"', 1), "step 0: 'chunks' is missing"),
        (EXPORTED.replace('"step"', '"stop"', 1), "step 0: 'step' is missing"),
    ],
    ids=["cut", "merge conflict", "no chunks", "no step"],
)
def test_a_damaged_export_is_refused_before_anything_runs(tmp_path, text, message):
    (tmp_path / "run.json").write_text(text)
    with pytest.raises(rath.DataError, match=message), replay(tmp_path / "run.json"):
        pytest.fail("The replay began.")


@pytest.mark.parametrize(
    "change",
    [
        "rath_entries SET data = replace(data, 'T-1', 'T-2')",
        "rath_entries SET key = key || '0'",
        "rath_runs SET input_head = head",
    ],
)
def test_a_damaged_run_does_not_go_on(tmp_path, change):
    path, ran = shutil.copy(NEWEST / "rath.db", tmp_path), []
    sql(f"sqlite:///{path}", f"UPDATE {change}")
    with rath.open_store(path) as store, pytest.raises(rath.StoreError, match="is damaged"):
        rath.Runner(desk(ran), store=store).resume("waiting", {FACTS["approval"]: True})
    assert not ran


HASHED = {
    "rath_contents": ["id", "body"],
    "rath_links": ["id", "parent", "content", "extras"],
    "rath_entries": ["key", "data", "head", "checksum"],
}


def damage(path, table, column, chance):
    """Changes one cell to another row's value, to other JSON, or to junk."""
    with closing(sqlite3.connect(path, isolation_level=None)) as connection:
        rows = connection.execute(f'SELECT rowid, "{column}" FROM {table}').fetchall()
        (row, old), way = chance.choice(rows), chance.random()
        value = chance.choice(rows)[1] if way < 0.4 else chance.choice(CELLS)
        if way > 0.6 and str(old).startswith('{"'):
            value = mutated(old, chance)
        with suppress(sqlite3.IntegrityError):
            connection.execute(f'UPDATE {table} SET "{column}" = ? WHERE rowid = ?', (value, row))


def answers(path):
    """What each reading of the store gives, or `None` where it is refused."""
    found = []
    with rath.open_store(path) as store:
        for read in [
            lambda: store.load("every part").to_json(),
            lambda: store.export_run("done"),
            lambda: store.export_run("waiting"),
            lambda: store.get_run("done").session.to_json(),
            lambda: store.get_run("waiting").session.to_json(),
        ]:
            try:
                found.append(read())
            except rath.StoreError:
                found.append(None)
    return found


@pytest.mark.parametrize(("table", "column"), [(t, c) for t in HASHED for c in HASHED[t]])
def test_a_damaged_chunk_or_step_gives_the_right_answer_or_is_refused(tmp_path, table, column):
    whole, refusals = shutil.copy(NEWEST / "rath.db", tmp_path / "whole.db"), 0
    right = answers(whole)
    assert all(right)
    for seed in range(MANY or 5):
        path = shutil.copy(whole, tmp_path / f"{seed}.db")
        damage(path, table, column, random.Random(seed))
        for answer, expected in zip(answers(path), right, strict=True):
            assert answer in (expected, None), seed
            refusals += answer is None
    assert refusals


def test_a_step_with_a_damaged_key_is_not_left_out_of_an_export(tmp_path):
    path = shutil.copy(NEWEST / "rath.db", tmp_path)
    sql(f"sqlite:///{path}", "UPDATE rath_entries SET key = '/r' WHERE key = '/1'")
    with rath.open_store(path) as store, pytest.raises(rath.StoreError, match="is damaged"):
        store.export_run("done")


def spliced(pieces, chance):
    return "".join(chance.choices(pieces, k=chance.randrange(1, 9)))


def test_any_target_is_located_or_refused_without_its_password():
    starts = ["", "", "postgresql://", "postgresql://u:s3cret@", "postgres://u:s3cret", "sqlite://"]
    pieces = [*":/@?&=%#[]~+ \0\n\ud800é", "://", "sqlite", "h", "%zz", "9" * 5000, "password="]
    for seed in range(MANY * 20 or 2000):
        chance = random.Random(seed)
        try:
            locate(chance.choice(starts) + spliced(pieces, chance))  # This connects to nothing.
        except (rath.StoreError, rath.ConfigError) as error:
            assert "s3cret" not in str(error), seed


@pytest.mark.parametrize("seed", range(1 + MANY // 50))
def test_any_name_or_cursor_is_kept_exactly_or_refused(store, seed):
    pieces = [*"\\\0\ud800\udc00%_'\"/ \né😀²٣-07", "\\u0041", "9" * 17, "\U0010ffff" * 127]
    chance, session = random.Random(seed), rath.Session().user("hi")
    for name in [*[spliced(pieces, chance) for _ in range(25)], *JUNK]:
        with suppress(rath.ConfigError):
            assert create_run(store, name, "w", session, None, None, name).id == name
            assert [run.id for run in store.list_runs(owner=name)] == [name]
            store.save(session, name)
            assert store.list_sessions(prefix=name)[0].name == name
        with suppress(rath.ConfigError):
            store.list_runs(limit=1, after=name)
        for option in ("limit", "status"):
            with suppress(rath.ConfigError):
                store.list_runs(**{option: name})
