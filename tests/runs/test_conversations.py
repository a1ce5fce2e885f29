import asyncio
import time

import pytest

import rath
from rath import ConfigError, ConflictError, NotFoundError
from rath.testing import call, scripted
from tests.support.stores import create_run, stored


class Echo(rath.Workflow):
    async def forward(self, session):
        if session.user_text == "fail":
            raise ValueError("made up")
        return session.assistant(f"got {session.user_text}")


def texts(session):
    return [chunk.text for chunk in session.chunk_table]


def pay(amount: int) -> str:
    """Pay."""
    return f"paid {amount}"


def broken(request):
    raise rath.ProviderError("made up", status=400)


@pytest.fixture
def runner(store):
    return rath.Runner(Echo(), store=store)


def test_each_owner_has_their_own_conversations(runner, store):
    for owner, name, text in [("ann", "a", "1"), ("ann", "b", " x\n y "), ("bob", "a", "2")]:
        runner.run(text, conversation=name, owner=owner)
    runner.run("3", conversation="a")
    run = runner.run("4", conversation="a", owner="ann")
    assert (run.owner, run.conversation) == ("ann", "a")
    assert texts(run.session) == ["1", "got 1", "4", "got 4"]
    assert store.conversation("a", owner="ann") == run.session
    assert texts(store.conversation("a")) == ["3", "got 3"]
    first = store.list_conversations(owner="ann", limit=1)
    rest = store.list_conversations(owner="ann", after=first.next)
    assert [(c.name, c.title) for c in (*first, *rest)] == [("a", "1"), ("b", "x y")]
    assert [c.title for c in store.list_conversations()] == ["3"]
    for method in (store.conversation, store.list_turns, store.delete_conversation):
        with pytest.raises(NotFoundError, match="no conversation 'b' of 'bob'"):
            method("b", owner="bob")


def test_the_longest_names_fit(runner, store):
    name, owner = ("".join(chr(0x10000 + n * step) for n in range(256)) for step in (3571, 3877))
    runner.run("\0\ud800", conversation=name, owner=owner)
    [found] = store.list_conversations(owner=owner)
    assert (found.name, found.title) == (name, "\0\ud800")


def test_a_turn_that_is_sent_again_with_its_id_is_added_once(runner, store):
    for id in ("1", "2", "1", "2"):
        runner.run(id, id=id, conversation="c", owner="ann")
    assert texts(store.conversation("c", owner="ann")) == ["1", "got 1", "2", "got 2"]
    for what, text, place in [
        ("input", "x", {"conversation": "c", "owner": "ann"}),
        ("conversation", "2", {"conversation": "d", "owner": "ann"}),
        ("owner", "2", {"conversation": "c", "owner": "bob"}),
        ("owner", "2", {"conversation": "c"}),
    ]:
        with pytest.raises(ConfigError, match=f"another {what}"):
            runner.run(text, id="2", **place)
    assert len(store.list_conversations(owner="ann")) == 1


def test_a_turn_can_branch_from_an_earlier_one(runner, store):
    for id, after in [("1", None), ("2", None), ("3", "1"), ("4", None)]:
        runner.run(id, id=id, conversation="c", after=after)
    assert texts(store.conversation("c"))[::2] == ["1", "3", "4"]
    assert texts(runner.run("5", id="5", conversation="c", after="").session) == ["5", "got 5"]
    assert [turn.parent for turn in store.list_turns("c")] == [None, "1", "1", "3", None]
    with pytest.raises(NotFoundError, match="has no turn '1'"):
        runner.run("x", conversation="c", owner="bob", after="1")
    with pytest.raises(ConfigError, match="pass conversation="):
        runner.run("x", after="1")


def test_a_waiting_or_live_turn_keeps_the_next_one_out(runner, store):
    agent = rath.Agent(tools=[rath.tool(pay, approval=True)])
    asker = rath.Runner(agent, store=store, provider=scripted(call("pay", amount=5), "Paid."))
    waiting = asker.run("pay", conversation="c")
    with pytest.raises(ConflictError, match="is waiting"):
        runner.run("hi", conversation="c")
    asker.resume(waiting.id, {waiting.pending[0].id: True})
    hello = rath.Session().user("hello")
    name = runner.workflow.name
    create_run(store, "queued", name, hello, None, None, None, conversation="c")
    with pytest.raises(ConflictError, match="is running"):
        runner.run("hi", conversation="c")
    assert texts(runner.resume("queued").session)[-3:] == ["Paid.", "hello", "got hello"]


def test_a_failed_request_without_calls_is_left_out(runner, store):
    runner.run("1", conversation="c")
    with pytest.raises(ValueError, match="made up"):
        runner.run("fail", id="f", conversation="c")
    assert texts(store.conversation("c")) == ["1", "got 1"]
    assert texts(runner.run("2", conversation="c").session)[::2] == ["1", "2"]
    with pytest.raises(ConflictError, match="has gone on"):
        runner.resume("f")
    assert store.get_run("f").status == "failed"


@pytest.mark.parametrize("how", ["failed", "cancelled", "interrupted"])
def test_the_calls_of_an_unfinished_request_stay_known_and_it_is_closed(store, how):
    async def hang() -> str:
        """Never end."""
        began.set()
        await asyncio.Event().wait()

    async def main():
        first = asyncio.create_task(runner.arun("pay 500", id="p", conversation="c"))
        if how != "failed":
            await began.wait()
            first.cancel() if how == "interrupted" else await runner.acancel("p")
        if how != "cancelled":
            await asyncio.wait([first])
        run = await runner.arun("hi", conversation="c")
        await asyncio.gather(first, return_exceptions=True)
        return run

    began = asyncio.Event()
    model = scripted(call("pay", amount=500), broken if how == "failed" else call("hang"), "Hello.")
    runner = rath.Runner(rath.Agent(tools=[pay, hang]), store=store, provider=model)
    *earlier, closing, asked = asyncio.run(main()).input.to_messages()
    assert "paid 500" in [message["content"] for message in earlier]
    assert (closing["role"], asked["content"]) == ("assistant", "hi")
    assert ("failed" if how == "failed" else "was stopped") in closing["content"]
    assert store.get_run("p").status == ("failed" if how == "failed" else "cancelled")


def test_deleting_turns_and_conversations(runner, store, store_url):
    for id in "123":
        runner.run(id, id=id, conversation="c")
    store.delete_run("2")
    assert [(t.id, t.parent) for t in store.list_turns("c")] == [("1", None), ("3", "1")]
    store.delete_run("3")
    assert texts(store.conversation("c")) == ["1", "got 1"]
    store.delete_run("1")
    runner.run("x", conversation="d")
    store.delete_conversation("d")
    assert (len(store.list_conversations()), len(store.list_runs())) == (0, 0)
    assert stored(store_url) == (0, 0)


def test_usage_is_summed_by_owner_and_time(store):
    def spend(owner):
        model = scripted(call("pay", amount=1), "Paid.")
        runner = rath.Runner(rath.Agent(tools=[pay]), store=store, provider=model)
        return runner.run("pay", conversation="c", owner=owner).trace.usage

    first, other, since, second = spend("ann"), spend("bob"), time.time(), spend("ann")
    assert first.total_tokens > 0
    assert store.usage(owner="ann") == first + second
    assert store.usage(owner="ann", since=since) == second
    assert store.usage() == first + other + second
    assert store.usage(owner="nobody").total_tokens == 0
    with pytest.raises(ConfigError, match="since the epoch"):
        store.usage(since="yesterday")


def test_every_method_of_the_store_has_an_async_form(runner, store):
    names = {name for name in vars(rath.runs.Store) if not name.startswith("_")}
    blocking = {name for name in names if not asyncio.iscoroutinefunction(getattr(store, name))}
    assert {f"a{name}" for name in blocking} == names - blocking
    run = runner.run("1", conversation="c", owner="ann")
    assert asyncio.run(store.aconversation("c", owner="ann")) == run.session


def test_the_title_does_not_keep_the_words_of_a_deleted_turn(store):
    runner = rath.Runner(Echo(), store=store)
    runner.run("regretted", id="first", conversation="c")
    runner.run("edited", id="branch", conversation="c", after="")
    runner.run("more", conversation="c")
    for id in "first", "branch":  # The last turn still has the branch in its history.
        store.delete_run(id)
        assert [each.title for each in store.list_conversations()] == ["edited"]
