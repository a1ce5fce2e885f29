"""No acknowledged turn is lost, and a deleted owner leaves nothing behind."""

import os
import random
import time
from collections import Counter
from contextlib import ExitStack, suppress

import pytest

import rath
from rath.runs.store import schema
from rath.testing import call, scripted
from tests.support.processes import Child
from tests.support.stores import create_run, sql


class Echo(rath.Workflow):
    async def forward(self, session):
        return session.assistant(rath.step(str.upper, session.user_text))


@pytest.mark.parametrize("each", [5, pytest.param(100, marks=pytest.mark.service)])
@pytest.mark.timeout(600)
@pytest.mark.slow
def test_eight_processes_that_are_killed_at_random_lose_no_turn(store, store_url, tmp_path, each):
    def acknowledged(number):
        return (tmp_path / f"{number}.txt").read_text().split()

    def write(number):
        runner = rath.Runner(Echo(), store=store, lease_seconds=0.5)
        notes = os.open(tmp_path / f"{number}.txt", os.O_WRONLY | os.O_APPEND)
        while len(acknowledged(number)) < each:
            text = f"t{number}-{os.urandom(6).hex()}"
            while True:
                try:
                    run = runner.run(text, conversation="c", owner="ann")
                    break
                except rath.ConflictError:
                    time.sleep(random.uniform(0, 0.05))
            if run.status == "done":  # Or this process was so slow that another took it for dead.
                os.write(notes, f"{text}\n".encode())

    chance, kills = random.Random(7), 0
    for number in range(8):
        (tmp_path / f"{number}.txt").touch()
    with ExitStack() as stack:
        children = [stack.enter_context(Child(write, number)) for number in range(8)]
        while busy := [n for n, child in enumerate(children) if child.process.is_alive()]:
            time.sleep(chance.uniform(0, 0.2))
            if kills < 1 + sum(len(acknowledged(n)) for n in range(8)) // 10:
                children[number := chance.choice(busy)].process.kill()
                children[number].process.join()
                children[number], kills = stack.enter_context(Child(write, number)), kills + 1
        assert [child.result() for child in children] == [None] * 8
    texts = [chunk.text for chunk in store.conversation("c", owner="ann").chunk_table]
    asked, counts = texts[::2], Counter(texts)
    assert texts[1::2] == [text.upper() for text in asked] and set(counts.values()) == {1}
    for number in range(8):
        mine = acknowledged(number)
        assert len(mine) == each and [text for text in asked if text in set(mine)] == mine
    assert kills >= each // 5 and len(asked) <= 8 * each + kills


def everything(url):
    """All the bytes of SQLite's files, or all the rows in PostgreSQL."""
    if not url.startswith("sqlite"):
        return repr([sql(url, f"SELECT * FROM {t}") for t in schema.metadata.tables]).encode()
    # Another process reads them, since closing a file would drop this one's locks on it.
    path = url.removeprefix("sqlite:///")
    with Child(lambda: b"".join(map(contents, (path, f"{path}-wal", f"{path}-shm")))) as child:
        return child.result()


def contents(path):
    with suppress(FileNotFoundError), open(path, "rb") as file:
        return file.read()
    return b""


@pytest.mark.parametrize("turns", [4, pytest.param(60, marks=pytest.mark.service)])
@pytest.mark.timeout(600)
def test_a_deleted_owner_leaves_nothing_and_takes_nothing_of_others(store, store_url, turns):
    def look(text: str) -> rath.ToolResult:
        return rath.ToolResult(f"found {text}", rath.Artifact("file", {"text": text}))

    def runner(*replies):
        tools = [look, rath.tool(look, name="pay", approval=True)]
        desk = rath.Router([rath.Agent(name="desk", tools=tools), rath.Agent(name="other")])
        return rath.Runner(desk, store=store, provider=scripted("0", *replies))

    chance, owners = random.Random(7), ["MARKED", "bob", "cy"]
    for number in range(turns):
        for owner in owners:
            # Every conversation begins alike, and later ones are of all sizes.
            text = "shared" if number < 2 else f"{owner} {number} " * chance.choice([1, 9, 40, 700])
            place = {"conversation": f"{owner}-{number % 2}", "owner": owner}
            runner(call("look", text=text), f"So: {text}").run(text, context=[owner], **place)
    place = {"conversation": "MARKED-0", "owner": "MARKED"}
    with pytest.raises(rath.ProviderError):
        runner(rath.ProviderError("MARKED is down")).run("MARKED fails", **place)
    waiting = runner(call("pay", text="MARKED")).run("MARKED pays", id="MARKED-run", **place)
    store.decide(waiting.id, {waiting.pending[0].id: "Not for MARKED."})
    runner("Hello, MARKED.").run("MARKED is in no conversation", owner="MARKED")

    def others(store):
        found = (c for owner in owners[1:] for c in store.list_conversations(owner=owner))
        sessions = [store.conversation(c.name, owner=c.owner).to_json() for c in found]
        return sessions, [store.export_run(r.id) for r in store.list_runs(owner="bob", limit=99)]

    before = others(store)
    assert b"MARKED" in everything(store_url)
    assert sql(store_url, "SELECT seq FROM rath_routes WHERE text LIKE '%MARKED%'")
    store.delete_owner("MARKED")
    assert everything(store_url).count(b"MARKED") == 0
    with rath.open_store(store_url) as again:
        assert others(again) == before and len(before[0]) == 4


@pytest.mark.slow
def test_no_copy_of_an_owners_rows_stays_in_a_page_that_sqlite_rearranged(tmp_path):
    chance, owners = random.Random(1), [f"OWNER{n:02}" for n in range(20)]
    with rath.open_store(url := f"sqlite:///{tmp_path / 'a.db'}") as store:
        for number in range(400):
            owner = chance.choice(owners)
            text = rath.Session().user(f"{owner} {number} " * chance.choice([1, 3, 9, 40, 100]))
            create_run(store, str(number), "echo", text, None, None, owner)
        for owner in owners:
            store.delete_owner(owner)
            assert everything(url).count(owner.encode()) == 0


def test_a_live_run_of_a_deleted_owner_writes_no_more(store, store_url):
    def forget() -> str:
        store.delete_owner("MARKED")
        return "MARKED"

    model = scripted(call("forget"), "MARKED")
    runner = rath.Runner(rath.Agent(tools=[forget]), store=store, provider=model)
    with pytest.raises(rath.StoreError, match="no longer holds"):
        runner.run("MARKED", conversation="c", owner="MARKED")
    assert b"MARKED" not in everything(store_url)


@pytest.mark.parametrize("how", ["session", "replace", "run", "conversation"])
def test_deleted_text_leaves_the_files_at_once(store, store_url, how):
    if how in ("session", "replace"):
        store.save(rath.Session().user("marked"), "s")
    else:
        rath.Runner(Echo(), store=store).run("marked", id="s", conversation="s")
    assert b"marked" in everything(store_url)
    if how == "replace":
        store.save(rath.Session(), "s", replace=True)
    else:
        getattr(store, f"delete_{how}")("s")
    assert b"marked" not in everything(store_url).lower()
