"""Damaged and made-up input ends in a result or a RathError. RATH_FUZZ=N tries N of each kind."""

import json
import os
import random
import shutil
import sqlite3
from contextlib import closing, suppress
from functools import reduce
from operator import getitem

import pytest

import rath
from rath.runs.store.engines import locate
from rath.testing import replay
from tests.support.released import FOLDER, QUESTION, desk
from tests.support.stores import sql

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


def replay_text(text, file):
    file.write_text(text)
    with replay(file):
        *_, done = desk([]).stream(QUESTION)
    return done.session.to_json(), done.trace.to_json(), done.usage.total_tokens


def test_a_damaged_export_replays_or_is_refused(tmp_path):
    for seed in range(MANY or 80):
        chance = random.Random(seed)
        text = mutated(EXPORTED, chance)
        if seed % 10 == 0:
            at = chance.randrange(len(text))
            text = text[:at] + chance.choice(['"', "[" * 10**5, "e999", "\0", ""]) + text[at + 1 :]
        try:
            replay_text(text, tmp_path / "run.json")
        except rath.RathError:
            pass
        except Exception as error:  # The step that failed is recorded, and its class is data.
            recorded = json.loads(text)["steps"][2]["data"].get("error")
            assert recorded != json.loads(EXPORTED)["steps"][2]["data"]["error"], (seed, error)


@pytest.mark.parametrize(
    ("step", "where", "value"),
    [
        (0, "chunks", []),
        (0, "data value", {}),
        (0, "data last", []),
        (0, "data step usage input_tokens", "7"),
        (0, "data step seconds", 1e300),
        (1, "key", "/1/1"),
        (1, "data step detail", {}),
        (2, "data error", []),
        (2, "data error fields", ["a"]),
    ],
)
def test_a_damaged_export_is_refused_before_anything_runs(tmp_path, step, where, value):
    document, (*path, last) = json.loads(EXPORTED), where.split()
    reduce(getitem, path, document["steps"][step])[last] = value
    with pytest.raises(rath.DataError, match=f"damaged at step {step}"):
        replay_text(json.dumps(document), tmp_path / "run.json")


@pytest.mark.parametrize(
    "change",
    [
        "rath_entries SET data = replace(data, 'T-1', 'T-2')",
        "rath_entries SET key = key || '0'",
        "rath_runs SET status = 'over'",
        "rath_runs SET leased_until = 1e308",
        "rath_runs SET seconds = 'x'",
        "rath_runs SET input_head = head",
        "rath_approvals SET state = 'x'",
    ],
)
def test_a_damaged_run_does_not_go_on(tmp_path, change):
    path, ran = shutil.copy(NEWEST / "rath.db", tmp_path), []
    sql(f"sqlite:///{path}", f"UPDATE {change}")
    with rath.open_store(path) as store, pytest.raises(rath.StoreError, match="is damaged"):
        rath.Runner(desk(ran), store=store).resume("waiting", {FACTS["approval"]: True})
    assert not ran


def damage(path, chance):
    with closing(sqlite3.connect(path, isolation_level=None)) as connection:
        names = "SELECT name FROM sqlite_master WHERE type = 'table' AND name LIKE 'rath%'"
        tables = [name for (name,) in connection.execute(names) if name != "rath_released"]
        table = chance.choice([*tables, *["rath_runs"] * 4, "rath_approvals"])
        cursor = connection.execute(f"SELECT rowid, * FROM {table}")
        rows, at = cursor.fetchall(), chance.randrange(1, len(cursor.description))
        row, column, way = chance.choice(rows), cursor.description[at][0], chance.random()
        value = chance.choice(rows)[at] if way < 0.2 else chance.choice(CELLS)
        if way > 0.6 and str(row[at]).startswith('{"'):
            value = mutated(row[at], chance)
        if column == "leased_until" and isinstance(value, int | float):
            value = min(value, 0) or 1e308  # One that is just in the future is waited for.
        with suppress(sqlite3.IntegrityError):
            if way > 0.95:
                connection.execute(f"DELETE FROM {table} WHERE rowid = ?", row[:1])
            else:
                change = f'UPDATE {table} SET "{column}" = ? WHERE rowid = ?'
                connection.execute(change, (value, row[0]))
    return table, column


def use(store):
    runner = rath.Runner(desk([]), store=store)
    uses = [
        lambda: (store.load("every part").to_json(), store.list_sessions(), store.list_runs()),
        lambda: store.export_run("done"),
        lambda: store.get_run("waiting").trace.to_json(),
        lambda: runner.run(QUESTION, id="done").session.to_json(),
        lambda: runner.resume("waiting", {FACTS["approval"]: True}).session.to_json(),
        lambda: (store.delete_run("done"), store.delete_session("every part")),
    ]
    for each in uses:
        with suppress(rath.RathError):
            each()


def test_a_store_with_a_damaged_row_answers_or_is_refused(tmp_path):
    for seed in range(MANY or 6):
        path = shutil.copy(NEWEST / "rath.db", tmp_path / "rath.db")
        where = damage(path, random.Random(seed))
        try:
            with suppress(rath.StoreError), rath.open_store(path) as store:
                use(store)
        except Exception as error:
            error.add_note(f"Seed {seed}, in {where}.")
            raise


def spliced(pieces, chance):
    return "".join(chance.choices(pieces, k=chance.randrange(1, 9)))


def test_any_target_is_located_or_refused_without_its_password():
    starts = ["", "", "postgresql://", "postgresql://u:s3cret@", "postgres://u:s3cret", "sqlite://"]
    pieces = [*":/@?&=%#[]~+ \0\n\ud800é", "://", "sqlite", "h", "%zz", "9" * 5000, "password="]
    for seed in range(MANY * 20 or 2000):
        chance = random.Random(seed)
        try:
            locate(chance.choice(starts) + spliced(pieces, chance))  # This connects to nothing.
        except rath.StoreError as error:
            assert "s3cret" not in str(error), seed


@pytest.mark.parametrize("seed", range(1 + MANY // 50))
def test_any_name_or_cursor_is_kept_exactly_or_refused(store, seed):
    pieces = [*"\\\0\ud800\udc00%_'\"/ \né😀²٣-07", "\\u0041", "9" * 17, "\U0010ffff" * 127]
    chance, session = random.Random(seed), rath.Session().user("hi")
    for name in [*[spliced(pieces, chance) for _ in range(25)], *JUNK]:
        with suppress(rath.ConfigError):
            assert store._runs.create(name, "w", session, None, None, name).id == name
            assert [run.id for run in store.list_runs(owner=name)] == [name]
            store.save(session, name)
            assert store.list_sessions(prefix=name)[0].name == name
        with suppress(rath.ConfigError):
            store.list_runs(limit=1, after=name)
        for option in ("limit", "status"):
            with suppress(rath.ConfigError):
                store.list_runs(**{option: name})
