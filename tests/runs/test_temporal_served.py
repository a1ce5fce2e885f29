import pytest

import rath
from rath.serve import Caller, create_app
from tests.support import temporal_app as app
from tests.support.served_protocols import AgUi
from tests.support.served_runs import Runs, refund_desk, served, up_to
from tests.support.serving import serving
from tests.support.temporal import Workers, temporal_server

pytestmark = pytest.mark.service
APP = "tests.support.temporal_app"


def test_workers_execute_what_the_server_starts_approves_resumes_and_cancels(postgres, tmp_path):
    url = postgres.new_database()
    with (
        temporal_server() as address,
        rath.open_store(url) as store,
        Workers(address, url, tmp_path) as workers,
    ):
        server = create_app(
            *(app.payer, app.flaky, app.holder),
            provider="unused-here",
            store=store,
            temporal=address,
            identify=lambda request: Caller("ann", {"folder": str(tmp_path)}, can_approve=True),
            max_runs=1,
        )
        with serving(server) as base, Runs(base) as runs:
            runs.start("pay", workflow="payer")
            runs.start("elsewhere", workflow="payer")
            runs.start("hold", workflow="holder")
            assert runs.start("flaky", str(tmp_path), app.flaky.name).status_code == 201
            [worker] = workers.start(f"{APP}:payer", f"{APP}:flaky", f"{APP}:holder")

            with runs.follow("pay") as events:
                [asked] = up_to(events, "waiting")[-1]["data"]["pending"]
                runs.decide("pay", {asked["id"]: True})
                assert [event["event"] for event in events] == ["tool", "reply", "done"]
            [asked] = runs.when("elsewhere", "waiting")["pending"]
            store.decide("ann/elsewhere", {asked["id"]: False})
            assert "denied" in runs.when("elsewhere", "done")["text"]

            assert runs.post("/runs/hold/cancel").json()["status"] == "cancelled"
            assert runs.when("flaky", "failed")["error"]["code"] == "rate_limit_exceeded"
            (tmp_path / "go").touch()
            runs.post("/runs/flaky/resume")
            assert [event["event"] for event in runs.events("flaky")] == ["step", "done"]
    steps = app.steps(tmp_path)
    assert {pid for _, _, pid in steps} == {str(worker.pid)}
    assert [step for step, _, _ in steps].count("attempt") == 2


def test_a_server_with_temporal_executes_and_resumes_a_clients_turn_itself(postgres):
    with (
        temporal_server() as address,
        served(refund_desk(), store=postgres.new_database(), temporal=address) as http,
    ):
        (client := AgUi(http)).say("Refund me.")
        assert client.resume({"approved": True, "editedArgs": {"amount": 9}}).text.startswith(
            "Paid 9"
        )
        client.say("Again.")
        client.resume(None, status="cancelled")
        assert [run["status"] for run in http.get("/runs").json()["data"]] == ["done", "done"]
