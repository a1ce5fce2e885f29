from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rath import Artifact, Chunk, Session, Usage
from rath.errors import ConfigError, ConflictError, NotFoundError, StoreError
from rath.llm import ToolOutput
from rath.session import Route
from tests.support.sessions import answer, grown, sessions
from tests.support.stores import sql, stored

HELLO = Session.from_user_message("hello")
ODD = ["\0", "a\ud800", "\ud83d\ude00", "😀", "\\x00", "%_'", "é", "É", "a ", "\U0010ffff" * 256]


def test_any_sessions_come_back_whole_and_leave_nothing_behind(store, store_url):
    @settings(max_examples=15)
    @given(sessions, sessions, st.permutations(range(4)))
    def check(a, b, order):
        saved = [a, b, a.merge(b), a.user("more")]
        for at, session in enumerate(saved):
            assert store.save(session, str(at)) == session.id
        while order:
            assert all(store.load(str(at)).to_json() == saved[at].to_json() for at in order)
            store.delete_session(str(order.pop()))
        assert stored(store_url) == (0, 0)

    check()


def test_equal_sessions_keep_what_ids_ignore(store, store_url):
    def variant(n):
        note = Chunk("note", [Route("selected", "hr", "classifier", None, n / 10)])
        labels = {"model": f"m{n}", "response_id": f"r{n}", "first_id": f"f{n}"}
        return grown(HELLO, note, answer("hi", usage=Usage(n, n), receipt={"n": n}, **labels))

    assert store.save(variant(1), "one") == store.save(variant(2), "two")
    assert store.load("one").to_json() == variant(1).to_json()
    assert store.load("two").to_json() == variant(2).to_json()
    assert stored(store_url) == (3, 5)


def test_an_artifact_keeps_the_order_of_its_keys(store):
    tables = {"ab": {"a": 1, "b": 2}, "ba": {"b": 2, "a": 1}}
    made = {
        k: Session([Chunk("tool", [ToolOutput("c", ""), Artifact("t", v)])])
        for k, v in tables.items()
    }
    for name, session in made.items():
        store.save(session, name)
    assert all(store.load(name).to_json() == made[name].to_json() for name in made)


def test_a_fork_of_a_long_session_adds_one_chunk_and_outlives_it(store, store_url):
    base = Session([answer(str(n)) for n in range(2000)])
    store.save(base, "base")
    store.save(base.user("fork"), "fork")
    assert stored(store_url) == (2001, 2001)
    store.delete_session("base")
    assert store.load("fork") == base.user("fork")
    store.save(Session(base.chunk_table[:10]), "fork", replace=True)
    assert stored(store_url) == (10, 10)


def test_a_save_that_would_drop_messages_is_a_conflict(store):
    store.save(HELLO, "s")
    for _ in range(2):
        store.save(HELLO.user("a"), "s")
    for stale in (HELLO, HELLO.user("b"), HELLO.user("b").user("a"), Session()):
        with pytest.raises(ConflictError, match="replace=True"):
            store.save(stale, "s")
    assert store.load("s") == HELLO.user("a")
    store.save(HELLO.user("b"), "s", replace=True)
    assert store.load("s") == HELLO.user("b")


def test_writers_that_retry_after_a_conflict_keep_every_turn(store):
    def add(text):
        while True:
            try:
                return store.save(store.load("s").user(text), "s")
            except ConflictError:
                continue

    store.save(Session(), "s")
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(add, texts := [str(n) for n in range(40)]))
    assert sorted(chunk.text for chunk in store.load("s").chunk_table) == sorted(texts)


def test_any_name_survives_and_is_its_own_prefix(store):
    for name in ODD:
        store.save(HELLO.user(name), name)
    assert [saved.name for saved in store.list_sessions()] == ODD[::-1]
    for name in ODD:
        assert store.load(name) == HELLO.user(name)
        assert [saved.name for saved in store.list_sessions(prefix=name)] == [name]


def test_a_session_is_found_by_id_and_deleted_only_if_that_is_unambiguous(store):
    for name in (None, "a", "b"):
        store.save(HELLO, name)
    assert [(s.name, s.id, s.chunks) for s in store.list_sessions()][-1] == (None, HELLO.id, 1)
    store.delete_session(HELLO.id)
    assert store.load(HELLO.id) == HELLO
    with pytest.raises(ConfigError, match="several names"):
        store.delete_session(HELLO.id)
    store.delete_session("a")
    store.delete_session(HELLO.id)
    for missing in (store.load, store.delete_session):
        with pytest.raises(NotFoundError, match="no session 'b'"):
            missing("b")


def test_pages_do_not_shift_when_sessions_come_and_go(store):
    for n in range(4):
        store.save(HELLO, f"s{n}")
    first = store.list_sessions(limit=2)
    store.save(HELLO, "late")
    store.delete_session("s2")
    second = store.list_sessions(limit=2, after=first.next)
    assert [saved.name for saved in (*first, *second)] == ["s3", "s2", "s1", "s0"]
    assert second.next is None


def test_bad_arguments_are_named(store):
    for call, message in [
        (lambda: store.save("hello"), "takes a Session"),
        (lambda: store.save(HELLO, ""), "1 to 256"),
        (lambda: store.save(HELLO, "x" * 257), "1 to 256"),
        (lambda: store.load(7), "name or id"),
        (lambda: store.list_sessions(limit=0), "limit"),
        (lambda: store.list_sessions(after="x"), "earlier page"),
        (lambda: store.list_runs(status="over"), "waiting, done"),
    ]:
        with pytest.raises(ConfigError, match=message):
            call()


def test_deleting_beside_writers_takes_nothing_that_they_use(store, store_url):
    def churn(worker):
        for n in range(20):
            session = HELLO.user("shared").user(str(n % 3))
            store.save(session.user("replaced"), "contended", replace=True)
            store.save(session, f"w{worker}")
            assert store.load(f"w{worker}") == session
            store.delete_session(f"w{worker}")

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(churn, range(4)))
    store.delete_session("contended")
    assert stored(store_url) == (0, 0)


@pytest.mark.parametrize(
    "damage",
    [
        "UPDATE rath_contents SET body = replace(body, 'hello', 'jello')",
        "UPDATE rath_links SET parent = id",
        "DELETE FROM rath_links WHERE parent IS NULL",
    ],
)
def test_damaged_rows_never_load_as_another_session(store, store_url, damage):
    store.save(HELLO.user("again"), "s")
    sql(store_url, damage)
    with pytest.raises(StoreError, match="damaged"):
        store.load("s")
