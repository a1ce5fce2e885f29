import asyncio
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from contextlib import suppress

import pytest

import rath
from rath.events import Done, Failed, Waiting
from rath.testing import scripted
from tests.support import temporal_app as app
from tests.support.postgres import Cluster
from tests.support.stores import create_run, sql
from tests.support.temporal import ROOT, Workers, behind_tls, histories, temporal_server, until

pytestmark = [pytest.mark.service, pytest.mark.timeout(300)]
APP = "tests.support.temporal_app"


@pytest.fixture(scope="module")
def address():
    with temporal_server() as address:
        yield address


class Site:
    """A store of its own, and its workers."""

    def __init__(self, address, store, url, workers):
        self.address, self.store, self.url, self.workers = address, store, url, workers

    def runner(self, workflow, lease_seconds=10):
        return rath.Runner(
            workflow, store=self.store, temporal=self.address, lease_seconds=lease_seconds
        )

    def ended(self):
        """Wait until Temporal has closed every run's workflow, and give the histories."""

        def closed():
            found = histories(self.address, self.store)
            ends = [history.events[-1].WhichOneof("attributes") for history in found.values()]
            over = ("workflow_execution_completed", "workflow_execution_failed")
            return all(end.startswith(over) for end in ends) and found

        return until(closed)


def open_site(address, postgres, folder):
    url = postgres.new_database()
    with rath.open_store(url) as store, Workers(address, url, folder) as workers:
        yield Site(address, store, url, workers)


@pytest.fixture
def site(address, postgres, tmp_path):
    yield from open_site(address, postgres, tmp_path)


@pytest.fixture(scope="module")
def staffed(address, postgres, tmp_path_factory):
    """One worker for packer and payer, and another for the rest."""
    for site in open_site(address, postgres, tmp_path_factory.mktemp("workers")):
        site.workers.start(f"{APP}:packer", f"{APP}:payer", wait=False)
        site.workers.start(f"{APP}:flaky", f"{APP}:holder")
        yield site


@pytest.fixture
def context(tmp_path):
    return {"folder": str(tmp_path)}


def begun(folder):
    return [step for step, _, _ in app.steps(folder)]


def submit(runner, context, *ids):
    """Start runs whose input is their id, and do not wait for them."""

    async def each():
        for id in ids:
            asked = rath.Session().user(id)
            create_run(runner.store, id, runner.workflow.name, asked, context, None, None)
            await runner._fleet.dispatch(id)

    asyncio.run(each())


def test_two_callers_get_one_run_and_a_reused_id_a_new_one(staffed, context, tmp_path):
    runner = staffed.runner(app.packer)

    async def twice():
        return await asyncio.gather(*[runner.arun("a", id="a", context=context) for _ in "12"])

    one, other = asyncio.run(twice())
    assert one.session == other.session == runner.run("a", id="a").session
    assert one.session.text.split() == ["a", *[token for _, token, _ in app.steps(tmp_path)]]
    staffed.store.delete_run("a")
    *_, last = runner.stream("b", id="a", context=context)
    assert isinstance(last, Done) and last.session.text.startswith("b ")
    assert begun(tmp_path) == ["a-0", "a-1", "a-2", "b-0", "b-1", "b-2"]


def test_a_failure_is_raised_as_it_was_and_only_a_caller_retries_it(staffed, tmp_path, context):
    runner = staffed.runner(app.flaky)
    with pytest.raises(rath.ProviderError, match="classified-error") as caught:
        runner.run(str(tmp_path), id="f", context=context)
    assert (caught.value.status, caught.value.code) == (429, "slow_down")
    assert [step.kind for step in caught.value.trace] == ["step"]
    events = []
    with pytest.raises(rath.ProviderError):
        events.extend(runner.stream_resume("f"))
    assert isinstance(events[-1], Failed)
    (tmp_path / "go").touch()
    assert runner.resume("f").status == "done"
    assert begun(tmp_path) == ["first", "attempt", "attempt", "attempt"]


def test_a_store_error_is_retried_without_the_run_ever_failing(staffed, tmp_path, context):
    runner = staffed.runner(app.flaky)
    for name in ("outage", "go"):
        (tmp_path / name).touch()

    async def run():
        task = asyncio.create_task(runner.arun(str(tmp_path), context=context))
        await asyncio.to_thread(until, lambda: begun(tmp_path).count("attempt") > 1)
        (tmp_path / "outage").unlink()
        return await task

    assert asyncio.run(run()).status == "done"
    assert begun(tmp_path).count("first") == 1


def test_a_cancel_ends_a_live_and_a_waiting_run_and_no_content_crosses(staffed, tmp_path, context):
    holder, payer = staffed.runner(app.holder), staffed.runner(app.payer)
    submit(holder, context, "live")
    until(lambda: begun(tmp_path))
    *_, last = payer.stream("classified-input", id="waiting", context=context)
    assert isinstance(last, Waiting)
    assert holder.cancel("live").status == payer.cancel("waiting").status == "cancelled"
    paid = payer.run("classified-input", context=context)
    assert "classified-result" in payer.resume(paid.id, {paid.pending[0].id: True}).session.text
    with pytest.raises(rath.ProviderError):
        staffed.runner(app.flaky).run(str(tmp_path), context=context)
    kept = b"".join(e.SerializeToString() for h in staffed.ended().values() for e in h.events)
    assert paid.id.encode() in kept
    assert b"classified" not in kept and str(tmp_path).encode() not in kept


def test_the_server_hands_runs_and_verdicts_to_the_workers(staffed, tmp_path, context):
    import httpx

    from rath.serve import Caller, create_app

    served = create_app(
        app.payer,
        store=staffed.store,
        temporal=staffed.address,
        identify=lambda request: Caller("made-up-owner", context, can_approve=True),
    )

    async def main():
        client = httpx.AsyncClient(
            transport=httpx.ASGITransport(served), base_url="http://localhost"
        )
        async with served.router.lifespan_context(served), client:

            async def once(status):
                while (run := (await client.get("/runs/s")).json())["status"] != status:
                    await asyncio.sleep(0.05)
                return run

            await client.post("/runs", json={"workflow": "payer", "input": "s", "id": "s"})
            [approval] = (await once("waiting"))["pending"]
            await client.post("/runs/s/approvals", json={"verdicts": {approval["id"]: True}})
            return await once("done")

    assert asyncio.run(asyncio.wait_for(main(), 45))["text"] == "s classified-result"
    [(_, _, pid)] = app.steps(tmp_path)
    assert int(pid) != os.getpid()


def test_a_tool_that_blocks_the_loop_does_not_make_its_worker_look_dead(staffed, tmp_path, context):
    runner = staffed.runner(app.holder, lease_seconds=3)
    submit(runner, context, "block")
    until(lambda: begun(tmp_path))
    time.sleep(5)
    (tmp_path / "go").touch()
    assert runner.resume("block").session.text == "block released"
    starts = [e.activity_task_started_event_attributes for e in staffed.ended()["block"].events]
    assert max(start.attempt for start in starts) == 1


def test_a_waiting_run_holds_no_slot_and_outlives_every_worker(staffed, site, tmp_path, context):
    # `staffed` serves the same workflow on the same Temporal, for another store.
    runner = site.runner(app.payer)
    [old] = site.workers.start(f"{APP}:payer", "--concurrency=1")
    a, b, c = (runner.run(id, id=id, context=context) for id in "abc")
    assert {a.status, b.status, c.status} == {"waiting"}
    old.kill()
    [new] = site.workers.start(f"{APP}:payer", "--concurrency=1")
    assert runner.resume("a").status == "waiting"
    assert runner.resume("a", {a.pending[0].id: True}).session.text == "a classified-result"
    assert "Too much." in runner.resume("b", {b.pending[0].id: "Too much."}).session.text
    command = ["runs", "approve", "c", c.pending[0].id, "--store", site.url]
    main = [sys.executable, "-c", "import rath.cli; rath.cli.main()"]
    subprocess.run([*main, *command, "--temporal", site.address], check=True, cwd=ROOT)
    until(lambda: site.store.get_run("c").status == "done", 20)
    assert [(step, int(pid)) for step, _, pid in app.steps(tmp_path)] == [
        ("a-0", new.pid),
        ("c-0", new.pid),
    ]


def test_sigterm_finishes_what_it_can_and_hands_the_rest_back(site, tmp_path, context):
    runner = site.runner(app.holder, lease_seconds=600)
    [hasty] = site.workers.start(f"{APP}:holder", "--drain-seconds=0")
    submit(runner, context, "a")
    until(lambda: begun(tmp_path))
    hasty.terminate()
    assert hasty.wait(30) == 0
    [patient] = site.workers.start(f"{APP}:holder")
    until(lambda: len(begun(tmp_path)) == 2)  # Long before the lease could lapse.
    patient.terminate()
    time.sleep(1)
    (tmp_path / "go").touch()
    assert patient.wait(30) == 0
    assert site.store.get_run("a").session.text == "a released"


@pytest.fixture
def fragile(address, tmp_path):
    """A site on a cluster of its own, whose restart drops no other test's connections."""
    with Cluster() as cluster:
        for site in open_site(address, cluster, tmp_path):
            yield site, cluster


def test_200_runs_survive_kills_a_freeze_and_a_restart_of_postgres(fragile, tmp_path, context):
    site, postgres = fragile
    sql(
        site.url,
        """CREATE TABLE ends (id text, status text);
        CREATE FUNCTION note() RETURNS trigger LANGUAGE plpgsql AS
            'BEGIN INSERT INTO ends VALUES (NEW.id, NEW.status); RETURN NULL; END';
        CREATE TRIGGER noting AFTER UPDATE ON rath_runs FOR EACH ROW
            WHEN (NEW.status <> 'running') EXECUTE FUNCTION note()""",
    )
    runner, ids = site.runner(app.packer, lease_seconds=4), [f"r{n}" for n in range(200)]
    arguments = f"{APP}:packer", "--concurrency=4"

    def while_busy(worker):
        seen = len(app.steps(tmp_path))
        until(lambda: any(int(pid) == worker.pid for *_, pid in app.steps(tmp_path)[seen:]))
        return worker

    submit(runner, context, *ids)
    first, second, frozen = site.workers.start(*arguments, count=3)
    for worker in (first, second):
        while_busy(worker).kill()
        site.workers.start(*arguments, wait=False)
    while_busy(frozen).send_signal(signal.SIGSTOP)
    time.sleep(8)
    frozen.send_signal(signal.SIGCONT)
    while_busy(frozen)
    postgres.restart()
    until(lambda: len(sql(site.url, "SELECT * FROM ends")) >= len(ids), 200)
    with suppress(rath.StoreError):  # Its connections went with the restart.
        site.store.list_runs()
    assert site.ended().keys() == set(ids)

    assert sorted(sql(site.url, "SELECT * FROM ends")) == sorted((id, "done") for id in ids)
    steps = app.steps(tmp_path)
    assert len(steps) > 3 * len(ids), "No fault cut off a step."
    for id in ids:
        session = site.store.get_run(id).session
        said, *recorded = session.text.split()
        assert (said, len(recorded), len(session.chunk_table)) == (id, 3, 8)
        for number, token in enumerate(recorded):
            tokens = [token for step, token, _ in steps if step == f"{id}-{number}"]
            assert tokens[-1] == token, "A step began again after the one that was recorded."


@pytest.mark.parametrize("option", ["deps", "provider", "approve"])
def test_what_cannot_cross_is_refused_before_a_run_is_stored(site, option):
    runner = site.runner(app.payer)
    for start in (runner.run, runner.resume):
        with pytest.raises(rath.ConfigError, match=f"{option}= cannot be sent"):
            start("a", **{option: scripted()})
    assert not site.store.list_runs()


def test_settings_that_workers_would_ignore_or_break_on_are_refused(site):
    for name, value in [("make_deps", dict), ("provider", scripted()), ("lease_seconds", 0.5)]:
        with pytest.raises(rath.ConfigError, match=name):
            rath.Runner(app.payer, store=site.store, temporal=site.address, **{name: value})


def test_a_run_that_no_worker_takes_fails_until_it_is_resumed(site, monkeypatch, context):
    monkeypatch.setattr("rath.runs.temporal.client._UNTAKEN_SECONDS", 0.1)
    runner = site.runner(app.packer)
    with pytest.raises(rath.StoreError, match="No worker takes runs of 'packer'"):
        runner.run("a", id="a", context=context)
    assert site.store.get_run("a").status == "failed"
    site.workers.start(f"{APP}:packer")
    monkeypatch.undo()
    assert runner.resume("a").status == "done"


def test_a_run_waits_for_a_worker_that_is_busy(site, monkeypatch, tmp_path, context):
    monkeypatch.setattr("rath.runs.temporal.client._UNTAKEN_SECONDS", 0.1)
    runner = site.runner(app.holder)
    site.workers.start(f"{APP}:holder", "--concurrency=1")
    submit(runner, context, "first")
    until(lambda: begun(tmp_path))
    (release := threading.Timer(2, (tmp_path / "go").touch)).start()
    assert runner.run("second", context=context).status == "done"
    release.join()


def test_a_stream_has_each_step_once_it_is_recorded(staffed, context):
    def kinds(events):
        return [type(event).__name__ for event in events]

    runner = staffed.runner(app.payer)
    asked = list(runner.stream("streamed", id="streamed", context=context))
    assert kinds(asked) == ["ApprovalRequested", "Waiting"]
    events = list(runner.stream_resume("streamed", {asked[0].approval.id: True}))
    assert kinds(events) == ["ToolCallStarted", "ToolCallFinished", "TextDelta", "Done"]
    assert (events[1].result, events[2].text) == ("classified-result", events[3].session.text)
    assert {event.path for event in events} == {("payer",)}


def test_any_id_and_workflow_name_fit_temporals_limits(site):
    odd = "😀\0\ud800" * 85
    submit(site.runner(rath.Agent(name=odd * 10)), None, odd, "😀" * 256)
    assert len(histories(site.address, site.store)) == 2


def test_a_run_that_is_woken_often_goes_on_in_a_new_history(staffed, context):
    runner = staffed.runner(app.payer)
    run = runner.run("often", id="often", context=context)

    def continued():
        runner.resume("often")
        first = histories(staffed.address, staffed.store)["often"].events[0]
        return first.workflow_execution_started_event_attributes.continued_execution_run_id

    until(continued)
    assert runner.resume("often", {run.pending[0].id: True}).status == "done"


def test_tls_and_a_client_certificate_come_from_temporals_own_settings(
    staffed, tmp_path, context, monkeypatch
):
    async def main():
        async with behind_tls(staffed.address, tmp_path) as address:
            runner = rath.Runner(app.packer, store=staffed.store, temporal=address)
            monkeypatch.setenv("TEMPORAL_API_KEY", "made-up-key")
            with pytest.raises(rath.StoreError, match="Certificate"):
                await runner.arun("tls", id="tls", context=context)
            for name, file in [("SERVER_CA_CERT", "cert"), ("CLIENT_CERT", "cert")]:
                monkeypatch.setenv(f"TEMPORAL_TLS_{name}_PATH", f"{tmp_path}/{file}.pem")
            monkeypatch.setenv("TEMPORAL_TLS_CLIENT_KEY_PATH", f"{tmp_path}/key.pem")
            return await runner.aresume("tls")

    assert asyncio.run(main()).status == "done"


def test_a_bad_address_a_private_store_and_a_silent_server_are_named(site, monkeypatch):
    with pytest.raises(rath.ConfigError, match="HOST:PORT"):
        rath.Runner(app.payer, store=site.store, temporal=f"http://{site.address}")
    with pytest.raises(rath.ConfigError, match="in memory"):
        rath.Runner(app.payer, store=":memory:", temporal=site.address)
    monkeypatch.setenv("TEMPORAL_API_KEY", "made-up-key")
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        nobody = f"127.0.0.1:{closed.getsockname()[1]}"
        with pytest.raises(rath.StoreError, match=f"Temporal at {nobody} failed") as caught:
            rath.Runner(app.payer, store=site.store, temporal=nobody).run("a")
    assert "made-up-key" not in str(caught.value)


def test_the_namespace_comes_from_temporals_own_settings(site, monkeypatch):
    monkeypatch.setenv("TEMPORAL_NAMESPACE", "elsewhere")
    with pytest.raises(rath.StoreError, match="elsewhere"):
        site.runner(app.payer).run("a")
    [worker] = site.workers.start(f"{APP}:payer", wait=False)
    assert worker.wait(60) == 1
    assert "elsewhere" in site.workers.log(worker).splitlines()[-1]


def test_a_worker_has_the_middleware_and_a_caller_cannot_send_any(site, context):
    site.workers.start(f"{APP}:packer", "--middleware", f"{APP}:loud")
    runner = site.runner(app.packer)
    assert runner.run("quiet", context=context).session.text.startswith("QUIET ")
    with pytest.raises(rath.ConfigError, match="middleware= cannot be sent"):
        runner.run("quiet", context=context, middleware=app.loud)
