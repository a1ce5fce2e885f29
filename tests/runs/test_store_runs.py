from concurrent.futures import ThreadPoolExecutor

import pytest

from rath import Budget, Session
from rath.errors import ConfigError, NotFoundError, StoreError
from rath.journal.entry import Entry, Pause
from rath.runs.records import LeaseLost
from rath.session.approval import Approval
from tests.support.sessions import answer, grown
from tests.support.stores import create_run, sql, stored

ASKED = Session.from_user_message("refund order 7")
ANSWERED = grown(ASKED, answer("done"))
ODD = "\0\ud800\\é"


def started(store, id="r", seconds=60, owner=None):
    create_run(store, id, "desk", ASKED, None, None, owner)
    return store._runs.claim(id, seconds).result()


def pause(id, state="pending", path=("desk",)):
    data = {"name": "refund", "arguments": {"why": ODD}, "call_id": "c", "path": path}
    return Pause(id, "/1", data, state)


def test_creating_again_returns_the_first_run(store, store_url):
    first = create_run(store, ODD, ODD, ASKED, {ODD: [1]}, Budget(tokens=5), ODD)
    assert create_run(store, ODD, "other", ANSWERED, None, None, None) == first
    run = store.get_run(ODD)
    assert (run.id, run.workflow, run.owner, run.context) == (ODD, ODD, ODD, {ODD: [1]})
    assert (run.input, run.session, first.message_id) == (ASKED, ASKED, ASKED.id)
    assert (run.budget, stored(store_url)) == (Budget(tokens=5), (1, 1))


def test_entries_keep_their_order_and_a_key_is_written_once(store):
    lease = started(store)
    written = [Entry(ODD * 2000, {ODD: ODD}, (answer(ODD),)), Entry("a", {}, ())]
    for entry in (*written, written[0]):
        lease.append([entry]).result()
    with pytest.raises(StoreError, match="already has a step 'a'"):
        lease.append([Entry("a", {"other": 1}, ())]).result()
    (first, a), (last, b) = store._runs.entries("r")
    assert [a, b] == written
    assert store._runs.entries("r", first) == [(last, b)]
    lease.append([], replaced=["a"]).result()
    lease.finish("failed", None, ODD, 1.5).result()
    assert (store._runs.info("r").error, store._runs.info("r").seconds) == (ODD, 1.5)
    again = store._runs.claim("r", 60).result()
    again.append([Entry("a", {"other": 1}, ())]).result()
    assert (again.info.status, again.info.error) == ("running", None)
    assert len(store._runs.entries("r", last)) == 1


def test_one_of_many_claims_wins(store):
    create_run(store, "r", "desk", ASKED, None, None, None)
    with ThreadPoolExecutor(8) as pool:
        leases = list(pool.map(lambda _: store._runs.claim("r", 60).result(), range(8)))
    [lease] = filter(None, leases)
    lease.finish("done", ANSWERED, None, 1, ()).result()
    store.cancel_run("r")
    assert store._runs.claim("r", 60).result() is None
    assert (store.get_run("r").status, store.get_run("r").session) == ("done", ANSWERED)


@pytest.mark.parametrize("how", ["taken over", "cancelled", "finished", "made anew"])
def test_a_lost_lease_cannot_write(store, how):
    lease = started(store, seconds=-1)
    if how == "taken over":
        assert store._runs.claim("r", 60).result()
    elif how == "cancelled":
        store.cancel_run("r")
    elif how == "finished":
        lease.finish("running", None, None, 0, ()).result()
    else:
        store.delete_run("r")
        assert started(store).info.nonce != lease.info.nonce
    writes = [
        lambda: lease.append([Entry("k", {}, ())]).result(),
        lambda: lease.save([pause("a")]).result(),
        lambda: lease.save([pause("a", "used")]).result(),
        lambda: lease.confirm().result(),
    ]
    if how == "cancelled":
        assert lease.finish("done", ANSWERED, None, 1, ()).result().status == "cancelled"
        assert store.get_run("r").session == ANSWERED
    for write in [*writes, lambda: lease.finish("done", None, None, 0, ()).result()]:
        with pytest.raises(LeaseLost):
            write()


def test_a_cancel_stops_the_next_write_and_renewing_keeps_others_out(store, store_url):
    lease = started(store)
    sql(store_url, "UPDATE rath_runs SET leased_until = leased_until - 100")
    lease.renewed -= 100
    lease.confirm().result()
    assert lease.confirm() is None
    assert store._runs.claim("r", 60).result() is None
    assert store._runs.info("r").seconds >= 100
    store.cancel_run("r")
    with pytest.raises(LeaseLost, match="cancelled"):
        lease.append([Entry("k", {}, ())]).result()


def test_verdicts_are_atomic_and_final(store):
    lease = started(store)
    a, b = pause("a", path=("desk", "x")), pause(ODD, path=("desk", "y"))
    lease.save([b, a, b]).result()
    a, b = (Approval(p.id, "refund", {"why": ODD}, "c", p.data["path"]) for p in (a, b))
    lease.finish("waiting", ASKED, None, 0, ()).result()
    for bad in ({"a": True, "nope": True}, {"a": 1}, {"a": "Yes"}, {"a": None}, ["a"]):
        with pytest.raises(ConfigError):
            store.decide("r", bad)
    assert (store.get_run("r").pending, store._runs.unfinished()) == ((a, b), [])
    store.decide("r", {"a": True, ODD: ODD})
    assert [(info.id, info.ready) for info in store._runs.unfinished()] == [("r", True)]
    lease = store._runs.claim("r", 60).result()
    assert not lease.info.ready
    lease.save([pause("a", "used")]).result()
    for spent in ("a", ODD):
        with pytest.raises(StoreError, match="was denied, or was used"):
            lease.save([pause(spent, "used")]).result()
    states = {id: (p.state, p.answer) for id, p in lease.begin()[1].pauses["/1"].items()}
    assert states == {"a": ("used", None), ODD: ("denied", ODD)}
    lease.save([pause("late")]).result()
    lease.finish("done", ANSWERED, None, 0, ()).result()
    assert store.get_run("r").pending == ()
    store.decide("r", {"a": True, ODD: False})
    for contrary in ({"a": "no"}, {ODD: True}, {"late": True}):
        with pytest.raises(ConfigError):
            store.decide("r", contrary)


def test_deleting_a_run_keeps_only_what_others_use(store, store_url):
    lease = started(store)
    lease.append([Entry("k", {}, (answer("done"),))]).result()
    lease.append([Entry("forgotten", {}, (answer("draft"),))]).result()
    with pytest.raises(StoreError, match="is running"):
        store.delete_run("r")
    lease.append([], replaced=["forgotten"]).result()
    lease.finish("waiting", ASKED.user("replaced"), None, 0).result()
    store._runs.claim("r", 60).result().finish("done", ANSWERED, None, 0, ()).result()
    assert stored(store_url) == (2, 3)
    store.save(ASKED, "kept")
    store.delete_run("r")
    assert (stored(store_url), store.load("kept")) == ((1, 1), ASKED)
    for call in (store.get_run, store.delete_run, store.export_run, store.cancel_run):
        with pytest.raises(NotFoundError, match="no run 'r'"):
            call("r")


def test_runs_are_listed_by_status_and_owner(store):
    for id, owner in [("a", "x"), ("b", "y"), ("c", "x")]:
        started(store, id, owner=owner)
    store.cancel_run("b")
    first = store.list_runs(limit=1, owner="x")
    assert [run.id for run in (*first, *store.list_runs(after=first.next, owner="x"))] == ["c", "a"]
    assert [run.id for run in store.list_runs(status="cancelled")] == ["b"]
