import sqlite3
from contextlib import closing

import pytest

import rath
from rath.events import Done, ToolCallFinished
from rath.examples.hr_desk import build_desk
from rath.examples.hr_desk.routes import EXAMPLES
from rath.examples.hr_records import sample_employee
from rath.routing import Classifier
from tests.support.llama_cpp import llama_server

# The first run downloads and converts the model.
pytestmark = [pytest.mark.real, pytest.mark.timeout(900)]


@pytest.fixture(scope="module")
def base_url(tmp_path_factory):
    with llama_server(tmp_path_factory.mktemp("llama") / "server.log") as url:
        yield url


@pytest.mark.parametrize(("api", "days"), [("chat", 17), ("responses", 23)])
def test_desk_answers_from_the_database(base_url, tmp_path, api, days):
    employee = sample_employee(tmp_path / "hr.db")
    with closing(sqlite3.connect(employee.database)) as db, db:
        db.execute("UPDATE balances SET days = ? WHERE kind = 'vacation'", [days])
    provider = rath.Provider(
        "smollm2", base_url=base_url, api_key="none", api=api, temperature=0, max_tokens=100
    )
    desk = build_desk(classifier=Classifier.fit(EXAMPLES), min_confidence=0)

    question = "How many vacation days do I have left?"
    events = list(desk.stream(question, provider=provider, deps=employee))

    calls = [(it.name, it.result) for it in events if isinstance(it, ToolCallFinished)]
    assert calls == [("leave_balance", f"{days} vacation days left")]
    assert isinstance(done := events[-1], Done)
    assert str(days) in done.session.text
    assert done.session.usage.output_tokens > 0


def test_a_router_holds_the_server_to_an_index_and_reads_its_probability(base_url):
    provider = rath.Provider("smollm2", base_url=base_url, temperature=0, max_tokens=4)
    rath.Agent().run("Say yes.", provider=provider)  # Shows that the server is llama.cpp.
    desk = rath.Router([rath.Agent(name="billing"), rath.Agent(name="poems")])
    decision = desk.select("Write a poem.", provider=provider)
    assert decision.reply in ("-1", "0", "1")
    assert 0 < decision.confidence < 1
